"""Turns a user's files into batches of tokens.

`config` defines the settings. `dataset` runs the stages below, except that `cache` runs 2 to 6 when it lacks an entry.

From files to records. A record is a dict as JSON Lines would hold it, or a text.

1. `listing` expands paths, folders and globs into the files of one split.
2. `records` unpacks each file, and streams it through `json_records`, `csv_records` or `table_records`.

From records to a corpus. `preparation` runs these stages, and does not know where its records come from.

3. `forms` reads each record as the `documents` that it holds. `columns` finds the columns, `prompts` joins a prompt
   with its answers, and `messages` and `token_records` each read one kind of content. `fields` has their helpers.
4. `encode` decides whether the chat template applies. `chat` runs it, and finds the assistant's answers in the text.
5. `encode` then tokenises the texts and marks the targets, which are the tokens that the loss is taken on.
6. The result is the flat arrays of `corpus`, which `cache` keeps on disk.

From a corpus to batches.

7. `held_out` decides which records are kept out of training.
8. `packing` assigns the documents to rows of `data.seq_len` tokens. `sharing` first groups those that stay together.
9. `batches` picks and reads the rows of each step, and `prefetch` loads them while the devices work.

`memory` runs stages 3 to 5 and 8 on the records of one step, which a program gives.

`generation_prompts` reads a record that has no answer yet, as the ids that a model is to go on from.
`prompt_set` holds the prompts of a run that samples its own answers.

`train.loop` takes the batches from there. `inspection` prints a dataset for the `jaxcp data` commands.
"""
