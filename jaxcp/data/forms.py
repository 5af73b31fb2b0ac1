"""Reads a record as documents. `RecordReader` is the one way in, for every objective.

A record's form is the set of columns that hold its content: a text, a conversation, a prompt with its answer, a pair of
answers, or token ids.
"""

import reprlib
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxcp.data import preferences
from jaxcp.data.columns import (
    ANSWERS,
    CONTEXTS,
    CONVERSATIONS,
    GUARDED,
    PROMPTS,
    Columns,
    may_matter,
    refuse_a_lone_answer,
    refuse_passing_over,
    snake_case,
)
from jaxcp.data.config import Reading
from jaxcp.data.documents import Content, TokenIds
from jaxcp.data.fields import Fields, RecordError, as_flag, is_blank, text_in
from jaxcp.data.messages import BESIDE_MESSAGES, conversation_of, holds_turns, messages_in
from jaxcp.data.prompts import answered, prompt_in, unanswered_turns_in
from jaxcp.data.token_records import TOKEN_COLUMNS, integers_in, token_documents, token_ids
from jaxcp.data.values import values_in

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
_KNOWN = frozenset().union(*_FORMS, preferences.COLUMNS, TOKEN_COLUMNS, BESIDE_MESSAGES, _VERDICTS, GUARDED)


class ReadRecord(NamedTuple):
    content: Content
    unread: Collection[str] = ()  # the record's other columns
    values: np.ndarray | None = None  # of the columns that the objective asks for


class RecordReader:
    def __init__(self, reading: Reading, on_pairs: bool, value_columns: Sequence[str]) -> None:
        self._on_pairs = on_pairs
        self._value_columns = value_columns
        self._prompt_column = reading.prompt_column
        self._column = reading.column
        self._plain_columns: set[str] | None = None
        self._unchecked: Fields = {}
        asked_for = {name: name for name in value_columns}
        if reading.prompt_column:
            asked_for[reading.prompt_column] = "prompt"
        if reading.column:
            self._column = _name_to_read_as(reading.column, has_prompt=bool(reading.prompt_column))
            asked_for[reading.column] = self._column
        self.columns = Columns(_KNOWN, asked_for, reading.ignore_columns)

    def plain_text(self, record: Any) -> str | None:
        """Returns the text of a record that has the same harmless columns as an earlier text, or else None.

        Most records are one short text. Without this shortcut, the tokenizer would have to wait for `read`.
        """
        if type(record) is dict and record.keys() == self._plain_columns and type(text := record["text"]) is str:
            return text
        return None

    def read(self, given: Any) -> ReadRecord | None:
        """Returns None for an empty record."""
        if given is None or (isinstance(given, str) and is_blank(given)):
            return None
        record = self._as_fields(given)
        # Only a table's first row names the columns that are not read. If it is left out, the next is checked for them.
        record = self._unchecked | record if self._unchecked else record
        self._unchecked = {name: None for name, x in record.items() if x is None and name not in self.columns.wanted}
        if self._prompt_column and record and "prompt" not in record:
            raise RecordError(f"no column {self._prompt_column!r}; correct prompt_column, or remove it.")
        content = preferences.pair_in(record) if self._on_pairs else _content_of(record, self._column)
        if content is None:
            return None
        unread = record.keys() - {*content.read, *self._value_columns}
        if unread:
            content = _judged(record, unread, content)
            unread.difference_update(content.read)
        if not content.documents:
            return ReadRecord(content, unread)
        self._unchecked = {}
        stands_alone = self._column in ("text", "input_ids")
        refuse_passing_over(record, unread, content, stands_alone)
        if self._column and not stands_alone and isinstance(content.documents[0], str):
            refuse_a_lone_answer(unread, self._column)
        is_plain = content.form == "text" and record is given and not self._value_columns
        if is_plain and not any(name in _KNOWN or may_matter(name) for name in unread):
            self._plain_columns = set(record)
        values = values_in(record, self._value_columns, content.documents) if self._value_columns else None
        return ReadRecord(content, unread, values)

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
    if has_prompt and usual not in preferences.ANSWERS:
        return "completion"
    return usual if usual in _KNOWN else column


def _content_of(record: Fields, column: str | None) -> Content | None:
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
    value = record[name]
    if name in _ANSWER_IDS and "prompt_ids" in record:
        return _of_prompt_ids(record, name)
    if name == "input_ids" or (isinstance(value, list) and not isinstance(value[0], str | dict)):
        documents, unused = token_documents(record, name)
        return Content(name, documents, {name, *TOKEN_COLUMNS} - unused)

    has_turns = name in CONVERSATIONS or (holds_turns(value) and (name != "text" or isinstance(value, list)))
    is_chosen = name in preferences.ANSWERS
    is_answer = name in ANSWERS or (is_chosen and not (has_turns and preferences.is_whole(messages_in(record, name))))
    if is_answer and (prompt := prompt_in(record, first="instruction" if name == "output" else "prompt")):
        return answered(record, prompt, name, may_hold_turns=is_chosen)
    if has_turns:
        conversation, remarks = conversation_of(record, messages_in(record, name))
        return Content(name, [conversation], {name, *BESIDE_MESSAGES} - {"history"}, remarks)
    return Content(name, [text_in(record, name)], (name,))


def _of_prompt_ids(record: Fields, name: str) -> Content:
    prompt, answer = (token_ids(integers_in(record, each), each) for each in ("prompt_ids", name))
    ids = np.append(prompt, answer)
    document = TokenIds(ids, np.arange(len(ids)) >= len(prompt))
    return Content(f"prompt_ids and {name}", [document], ("prompt_ids", name))


def _judged(record: Fields, unread: Collection[str], content: Content) -> Content:
    """Drops the documents of a record whose answer is marked as bad."""
    if len(content.documents) == 0 or isinstance(content.documents[0], str):
        return content
    for name in (name for name in _VERDICTS if name in unread):
        # Outside KTO's own form, a `label` that is a number may as well be a class.
        is_word = str(record[name]).lower() in ("true", "false")
        is_class = name == "label" and content.form != "prompt and completion" and not is_word
        is_good = as_flag(record[name])
        if is_good is not None and not is_class:
            content = content._replace(read={*content.read, name})
            if not is_good:
                content = content._replace(documents=[], remarks={"marked_record"})
    return content
