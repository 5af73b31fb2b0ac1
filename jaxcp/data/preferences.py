"""Reads a preference record as two documents: the prompt with the chosen answer, and with the rejected one.

The three parts are texts, or lists of messages, or token ids. If there is no prompt, each answer starts with it, and it
is their common beginning.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcp.data.columns import snake_case
from jaxcp.data.documents import Content, Continuation, TokenIds
from jaxcp.data.fields import Fields, RecordError, is_blank, text_in
from jaxcp.data.messages import BESIDE_MESSAGES, conversation_of, holds_turns, messages_in
from jaxcp.data.prompts import Prompt, answered, prompt_in
from jaxcp.data.token_records import ids_in

ANSWERS = "chosen", "rejected"
_AS_IDS = "chosen_ids", "rejected_ids"
COLUMNS = frozenset((*ANSWERS, "prompt_ids", *_AS_IDS))

_FORM = " and ".join(ANSWERS)
_LONG_ENOUGH = 32  # two answers do not both start with a prompt of this many characters by chance
_DESCRIBES_THE_PAIR = re.compile(r"(^|_)(id|idx|index|source|split|subset|model|score|rating|margin|chosen|rejected)")
_NO_PROMPT = (
    "no prompt, and the two answers have no common beginning that could be one; rename the prompt's column to "
    "`prompt`, or start both answers with it."
)


def pair_in(record: Fields) -> Content | None:
    """Returns None for an empty record."""
    if not record:
        return None
    if not record.keys() & {*ANSWERS, *_AS_IDS}:
        found = ", ".join(repr(name[:40]) for name in list(record)[:20])
        raise RecordError(
            f"no chosen and rejected answer, which the objective needs; it has {found}. To train on this record's next "
            "tokens, set objective.name=next_token."
        )
    answers = ANSWERS if all(is_blank(record.get(name)) for name in _AS_IDS) else _AS_IDS
    if any(is_blank(record.get(name)) for name in answers):
        return Content(" and ".join(answers), [], record.keys(), {"lacks_an_answer"})
    if answers == _AS_IDS:
        return _pair_of_ids(record)

    if all(holds_turns(record[name]) for name in ANSWERS):
        chosen, rejected = (messages_in(record, name) for name in ANSWERS)
        if is_whole(chosen) and is_whole(rejected):
            return _pair_of_conversations(record, chosen, rejected)
    prompt = _prompt_of(record)
    if prompt is None:
        return _pair_of_texts(record)
    first, second = (answered(record, prompt, name, may_hold_turns=True) for name in ANSWERS)
    form = f"{prompt.columns[0]} with {_FORM}"
    documents = [*first.documents, *second.documents]
    return Content(form, documents, {*first.read, *second.read}, {*first.remarks, *second.remarks})


def is_whole(messages: Sequence[Fields]) -> bool:
    """Returns whether the messages of an answer start with its prompt, as they do in some data sets."""
    return any(message["role"] in ("system", "user") for message in messages[:1])


def _prompt_of(record: Fields) -> Prompt | None:
    prompt = prompt_in(record)
    if prompt is None:
        return None
    name = prompt.columns[0]
    text = prompt.content
    remedy = f"If the answers start with their prompt, set data.ignore_columns=[{name}]."
    if is_blank(text):
        raise RecordError(f"{name} is empty, so the answers would be compared with no question; fill it. {remedy}")
    is_long_text = isinstance(text, str) and len(text) >= _LONG_ENOUGH
    if is_long_text and all(str(record[answer]).startswith(str(text)) for answer in ANSWERS):
        raise RecordError(f"both answers repeat the whole {name}; take it off them. {remedy}")
    return prompt


def _pair_of_ids(record: Fields) -> Content:
    prompt, chosen, rejected = (ids_in(record, name) for name in ("prompt_ids", *_AS_IDS))
    length = len(prompt) or _prompt_length(chosen.tolist(), rejected.tolist())
    both = np.append(prompt, chosen), np.append(prompt, rejected)
    return Content(" and ".join(_AS_IDS), [TokenIds(ids, np.arange(len(ids)) >= length) for ids in both], COLUMNS)


def _pair_of_conversations(record: Fields, chosen: list[Fields], rejected: list[Fields]) -> Content:
    common = _prompt_length(chosen, rejected)
    first, first_remarks = conversation_of(record, chosen, common)
    second, second_remarks = conversation_of(record, rejected, common)
    read = {*ANSWERS, *BESIDE_MESSAGES} - {"history"}
    return Content(_FORM, [first, second], read, first_remarks | second_remarks)


def _pair_of_texts(record: Fields) -> Content:
    if any(holds_turns(record[name]) for name in ANSWERS):
        raise RecordError(_NO_PROMPT)
    chosen, rejected = (text_in(record, name) for name in ANSWERS)
    prompt = chosen[: _prompt_length(chosen.rstrip(), rejected.rstrip())]
    prompt = prompt.removesuffix(" ")  # a tokenizer joins a space to the next word
    # Two answers may begin alike by chance, so that does not prove that they hold their prompt.
    for name, value in record.items():
        may_be_prose = value is None or (isinstance(value, str) and " " in value.strip() and value not in chosen)
        if may_be_prose and not _DESCRIBES_THE_PAIR.search(snake_case(name)):
            raise RecordError(
                f"no prompt, but a column {name!r} that may be one. Rename it to `prompt`, or if both answers start "
                f"with their prompt, set data.ignore_columns=[{name}]."
            )
    return Content(_FORM, [Continuation(prompt, answer[len(prompt) :]) for answer in (chosen, rejected)], ANSWERS)


def _prompt_length(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """Returns the length of the two answers' common beginning. It leaves each of them at least one item."""
    if chosen[0] != rejected[0]:
        raise RecordError(_NO_PROMPT)
    most = min(len(chosen), len(rejected)) - 1
    return next((index for index in range(most) if chosen[index] != rejected[index]), most)
