"""Turns a user's files into batches of tokens.

`config` defines the settings, and `dataset` runs the stages. Data flows through the modules in this order:

1. `listing` expands paths, folders and globs into files, and `splits` keeps those of one split.
2. `records` reads each file as a stream of records, with `compression` and the parsers in `json_records`,
   `csv_records` and `table_records`. `csv_header` and `csv_rows` find a CSV file's header and its rows.
3. `forms` reads each record as the `documents` that it holds, for every objective. `columns` finds the columns,
   `prompts` joins a prompt with its answer, and `messages`, `preferences`, `token_records` and `values` each read one
   kind of content. `fields` has the helpers that they share.
4. `drafts` decides whether the chat template applies. `chat` runs it, and finds the assistant's answers in the text.
5. `encode` tokenises the drafts and marks the targets, which are the tokens that the loss is taken on.
6. `preparation` streams the files through stages 2 to 5, into the arrays that `corpus` defines. `cache` keeps those on
   disk, and `plain_entries` says whether an entry of earlier rules still holds.
7. `held_out` decides which records are kept out of training.
8. `packing` assigns the documents to rows of `data.seq_len` tokens. `sharing` first groups those that stay together.
9. `batches` picks and reads the rows of each step, and `prefetch` loads them while the devices work.

`inspection` prints a dataset for the `jaxcp data` commands.
"""
