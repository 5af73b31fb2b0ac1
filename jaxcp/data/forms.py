"""Reads a record as documents. `RecordReader` is the one way in, for every objective.

A record's form is the set of columns that hold its content: a text, a conversation, a prompt with its answer, a pair of
answers, or token ids.
"""

import reprlib
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from jaxcp.data import columns
from jaxcp.data.columns import ANSWERS, CONTEXTS, CONVERSATIONS, GUARDED, PROMPTS, snake_case
from jaxcp.data.config import Reading
from jaxcp.data.documents import Content, Document, TokenIds
from jaxcp.data.fields import Fields, RecordError, as_flag, decoded, is_blank, text_in
from jaxcp.data.messages import BESIDE_MESSAGES, conversation_of, holds_turns, messages_in
from jaxcp.data.prompts import PAIR, PAIR_COLUMNS, answered, is_whole, pair_in, prompt_in, unanswered_turns_in
from jaxcp.data.token_records import TOKEN_COLUMNS, ids_in, token_documents

MOST_UNREAD = 20  # so many of the columns that were not read are named

_LARGEST_FLOAT32 = np.finfo(np.float32).max.item()
_ANSWER_IDS = ("completion_ids", "response_ids")
_USUAL_PAIRS = {"instruction": "output", "prompt": "completion"}.items()
# A record is read as the first of these forms whose last column it fills.
_FORMS = (
    ("input_ids",),
    *((name,) for name in CONVERSATIONS),
    *_USUAL_PAIRS,
    ("text",),
    *((prompt, answer) for answer in ANSWERS for prompt in (*PROMPTS, *CONTEXTS)),
    *(("prompt_ids", answer) for answer in _ANSWER_IDS),
)
_VERDICTS = ("label", "kto_tag", "loss_mask", "weight", "train")  # false in one of these marks the answer as bad
_KNOWN = frozenset().union(*_FORMS, PAIR_COLUMNS, TOKEN_COLUMNS, BESIDE_MESSAGES, _VERDICTS, GUARDED)


class RecordReader:
    def __init__(self, reading: Reading, on_pairs: bool, value_columns: Sequence[str]) -> None:
        self._on_pairs = on_pairs
        self._value_columns = value_columns
        self._prompt_column = reading.prompt_column
        self._column = reading.column
        self._plain_columns: set[str] | None = None  # those of the last record that was only a text
        self.unread: set[str] = set()  # the columns that some record so far had beside its content
        asked_for = {name: name for name in value_columns}
        if reading.prompt_column:
            asked_for[reading.prompt_column] = "prompt"
        if reading.column:
            self._column = _name_to_read_as(reading.column, has_prompt=bool(reading.prompt_column))
            asked_for[reading.column] = self._column
        self.columns = columns.Columns(_KNOWN, asked_for, reading.ignore_columns)

    def plain_text(self, record: Any) -> str | None:
        """Returns the text of a record that has the same harmless columns as an earlier text, or else None.

        Most records are one short text. Without this shortcut, the tokenizer would have to wait for `read`.
        """
        if type(record) is dict and record.keys() == self._plain_columns and type(text := record["text"]) is str:
            return text
        return None

    def read(self, given: Any) -> Content | None:
        """Returns None for an empty record."""
        if given is None or (isinstance(given, str) and is_blank(given)):
            return None
        record = self._as_fields(given)
        if self._prompt_column and record and "prompt" not in record:
            raise RecordError(f"no column {self._prompt_column!r}; correct prompt_column, or remove it.")
        content = pair_in(record) if self._on_pairs else _content_of(record, self._column)
        if content is None:
            return None
        content = _without_bad_answers(record, content, self._value_columns)
        unread = record.keys() - {*content.read, *self._value_columns}
        if len(self.unread) < MOST_UNREAD:
            self.unread |= unread
        if not content.documents:
            return content

        stands_alone = self._column in ("text", "input_ids")
        columns.refuse_passing_over(record, unread, content, stands_alone)
        if self._column and not stands_alone and isinstance(content.documents[0], str):
            columns.refuse_a_lone_answer(unread, self._column)
        if self._value_columns:
            return content._replace(values=_values_in(record, self._value_columns, content.documents))
        is_plain = content.form == "text" and isinstance(given, dict) and not any(map(columns.may_matter, unread))
        if is_plain and [name for name in given if snake_case(name) in self.columns.wanted] == ["text"]:
            self._plain_columns = set(given)
        return content

    def _as_fields(self, record: Any) -> Fields:
        if isinstance(record, dict):
            return self.columns.renamed(record)
        if not isinstance(record, str):
            raise RecordError(f'{reprlib.repr(record)} is no record; write {{"text": ...}} or {{"input_ids": [...]}}.')
        if self._column is not None:
            raise RecordError(
                f"a plain text, so column={self._column!r} does not apply; remove that, or use data.sources."
            )
        return {"text": record}


def _name_to_read_as(column: str, has_prompt: bool) -> str:
    usual = snake_case(column)
    if has_prompt and usual not in PAIR:
        return "completion"
    return usual if usual in _KNOWN else column


def _content_of(record: Fields, column: str | None) -> Content | None:
    """Finds the column that holds the record's content, unless `column` names it, and reads the record from there."""
    candidates = _candidates(tuple(record), column)
    # A table gives each row every column, with nulls in those that it does not use.
    filled = [name for name in candidates if not is_blank(record[name])]
    if not filled or (column is None and _lacks_its_answer(record, filled[0])):
        return _unanswered(record)
    name, *others = filled
    if name in CONVERSATIONS and column is None and (answers := [each for each in ANSWERS if record.get(each)]):
        prompt = unanswered_turns_in(record)
        if prompt:
            return answered(record, prompt, answers[0], may_hold_turns=False)
    if name == "input_ids" and others:
        raise RecordError(
            f"both input_ids and {others[0]}, which may be of two tokenizers; set `column` beside `files` to one."
        )
    if name in ANSWERS and name not in ("completion", "output") and others and others[0] in ANSWERS:
        raise RecordError(f"both {name} and {others[0]} may be the answer; set `column` beside `files` to one.")
    return _read(record, name)


@lru_cache
def _candidates(names: tuple[str, ...], column: str | None) -> tuple[str, ...]:
    """Returns the columns that may hold the content of a record with these `names`, the likeliest first."""
    if column is not None:
        found = [column] if column in names else []
    else:
        found = [form[-1] for form in _FORMS if all(name in names for name in form)]
    if found or not names:
        return tuple(dict.fromkeys(found))
    if column is None and {"chosen", "chosen_ids"}.intersection(names):
        raise RecordError(
            "a preference record; set objective.name=dpo, or set `column` beside `files` to train on one answer."
        )
    if column is None and "prompt" in names and (ids := set(_ANSWER_IDS).intersection(names)):
        raise RecordError(f"{min(ids)} needs the prompt as token ids too; give `prompt_ids` in place of `prompt`.")
    wanted = repr(column) if column else "of text, messages, conversations, prompt with completion, or input_ids"
    listed = ", ".join(repr(name[:40]) for name in names[:20])
    raise RecordError(
        f"no column {wanted}, but it has {listed}. Set `column` beside `files` to the one that holds the text or the "
        "answer, and `prompt_column` to the one that holds any prompt."
    )


def _lacks_its_answer(record: Fields, first_filled: str) -> bool:
    """Returns whether a usual prompt has a blank answer. Another column must not be trained in its place."""
    if first_filled in ("input_ids", *CONVERSATIONS):
        return False
    answers = [answer for prompt, answer in _USUAL_PAIRS if answer in record and not is_blank(record.get(prompt))]
    return bool(answers) and first_filled not in answers


def _unanswered(record: Fields) -> Content | None:
    prompt = prompt_in(record)
    if prompt is None or is_blank(prompt.content):
        return None
    return Content(f"{prompt.columns[0]} alone", [], (*prompt.columns, *ANSWERS), {"blank_answer", "no_targets"})


def _read(record: Fields, name: str) -> Content:
    """Reads the column `name` as token ids, an answer, a conversation or a text, with the columns that go with it."""
    value = record[name]
    if name in _ANSWER_IDS and "prompt_ids" in record:
        prompt_ids = ids_in(record, "prompt_ids")
        ids = np.append(prompt_ids, ids_in(record, name))
        document = TokenIds(ids, np.arange(len(ids)) >= len(prompt_ids))
        return Content(f"prompt_ids and {name}", [document], ("prompt_ids", name))
    if name == "input_ids" or (isinstance(value, list) and not isinstance(value[0], str | dict)):
        if name in ANSWERS and not is_blank(record.get("prompt")):
            raise RecordError(f"{name} holds token ids; give `prompt_ids` with `completion_ids`, or both as texts.")
        documents, unused = token_documents(record, name)
        return Content(name, documents, {name, *TOKEN_COLUMNS} - unused)

    has_turns = name in CONVERSATIONS or (holds_turns(value) and (name != "text" or isinstance(value, list)))
    is_chosen = name in PAIR
    is_answer = name in ANSWERS or (is_chosen and not (has_turns and is_whole(messages_in(record, name))))
    if is_answer and (prompt := prompt_in(record, first="instruction" if name == "output" else "prompt")):
        return answered(record, prompt, name, may_hold_turns=is_chosen)
    if has_turns:
        conversation, remarks = conversation_of(record, messages_in(record, name))
        return Content(name, [conversation], {name, *BESIDE_MESSAGES} - {"history"}, remarks)
    return Content(name, [text_in(record, name)], (name,))


def _without_bad_answers(record: Fields, content: Content, value_columns: Collection[str]) -> Content:
    """Drops the documents of a record whose answer is marked as bad, unless the objective itself reads the mark."""
    if not content.documents or isinstance(content.documents[0], str):
        return content
    for name in _VERDICTS:
        if name not in record or name in content.read or name in value_columns:
            continue
        # Outside KTO's own form, a `label` that is a number may as well be a class.
        is_word = str(record[name]).lower() in ("true", "false")
        is_class = name == "label" and content.form != "prompt and completion" and not is_word
        is_good = as_flag(record[name])
        if is_good is not None and not is_class:
            content = content._replace(read={*content.read, name})
            if not is_good:
                content = content._replace(documents=[], remarks={"marked_record"})
    return content


def _values_in(record: Fields, names: Sequence[str], documents: Sequence[Document]) -> np.ndarray:
    """Reads an objective's columns as `[tokens, columns]`, or as `[1, columns]` if each holds only one number."""
    if missing := [name for name in names if record.get(name) is None]:
        raise RecordError(f"no column {missing[0]!r}, which the objective needs; add it to every record.")
    return np.stack(np.broadcast_arrays(*(_numbers_in(record[name], name, documents) for name in names)), axis=1)


def _numbers_in(value: Any, name: str, documents: Sequence[Document]) -> np.ndarray:
    given = decoded(value.lower() if isinstance(value, str) else value)  # a CSV holds numbers and booleans as text
    items = given if isinstance(given, list) else [given]
    is_float32 = (isinstance(item, int | float) and abs(item) <= _LARGEST_FLOAT32 for item in items)
    if not all(is_float32):
        raise RecordError(f"{name}={reprlib.repr(value)} must be a finite number, or a list of those; correct it.")
    numbers = np.array(items, np.float32)
    if not isinstance(given, list):
        return numbers
    if len(documents) > 1 or not isinstance(document := documents[0], TokenIds):
        raise RecordError(
            f"{name} has a number for each token, which needs a record of one document's input_ids; save it so, or "
            "give one number for the whole record."
        )
    if len(numbers) == len(document.ids):
        return numbers
    if len(numbers) != (targets := document.is_target[1:].sum()):
        raise RecordError(
            f"{name} has {len(numbers)} numbers, but must have one for each of the {len(document.ids)} tokens without "
            f"padding, or for each of the {targets} targets; correct it."
        )
    by_token = np.zeros(len(document.ids), np.float32)  # the first token is never a target
    by_token[1:][document.is_target[1:]] = numbers
    return by_token
