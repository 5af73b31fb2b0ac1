"""Turns a user's files into batches of tokens.

`config` defines the settings, and `dataset` runs the stages. Data flows through the modules in this order:

1. `listing` expands paths, folders and globs into files, and `splits` keeps those of one split.
2. `records` reads each file as a stream of records, with `compression` and the parsers in `json_records`,
   `csv_records` and `table_records`. `csv_header` and `csv_rows` find a CSV file's header and its rows.
3. `forms` decides whether a record holds a text, a conversation or token ids. `messages` reads conversations, and
   `fields` has the types and helpers that all readers of records share. `preferences` reads pairs of answers, and
   `columns` the extra numbers that an objective asks for.
4. `chat` renders a conversation with the chat template, and finds the assistant's answers in the text.
5. `encode` tokenises the documents and marks the targets, which are the tokens that the loss is taken on.
6. `cache` keeps the result on disk, as the two arrays that `corpus` defines. It skips stages 2 to 5 when it can.
7. `packing` assigns the documents to rows of `data.seq_len` tokens. `sharing` first groups those that stay together.
8. `batches` picks and reads the rows of each step, and `prefetch` loads them while the devices work.

`inspection` prints a dataset for the `jaxcp data` commands.
"""
