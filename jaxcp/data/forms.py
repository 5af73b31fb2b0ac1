"""Tells what a record holds: a text, a conversation or ready token ids."""

import json
import re
import reprlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxcp.data.place import RecordError

Fields = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}
_TURNS_AS_JSON = re.compile(r'\[\s*\{\s*"(role|content|from|value)"')
_MASKS = ("assistant_masks", "completion_mask", "loss_mask")
# A record that has the columns of several forms is read as the first.
_FORMS = (
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("instruction", "output"),
    ("prompt", "completion"),
    ("text",),
)
_COMPANIONS = ("labels", "attention_mask", *_MASKS, "tools", "system")
_EVERY_COLUMN = frozenset((*(column for form in _FORMS for column in form), *_COMPANIONS, "input", "history"))


class Conversation(NamedTuple):
    messages: list[Fields]  # an assistant's with a weight of 0 is no target
    tools: list[Any] | None = None


class Completion(NamedTuple):
    prompt: str
    completion: str


class Tokens(NamedTuple):
    ids: np.ndarray
    is_target: np.ndarray


Document = str | Conversation | Completion | Tokens


def columns_to_read(column: str | None) -> frozenset[str]:
    return _EVERY_COLUMN if column is None else frozenset((column, *_COMPANIONS))


def document_of(record: Any, column: str | None) -> tuple[str, Document] | None:
    """The name of its form, and its content. An empty record has neither."""
    if isinstance(record, str) and column is not None:
        raise RecordError(f"a plain text, so column={column!r} does not apply; remove that, or use data.sources.")
    if record is None or isinstance(record, str):
        return None if _is_blank(record) else ("text", str(record))
    if not isinstance(record, dict):
        raise RecordError(f'{reprlib.repr(record)} is no record; write {{"text": ...}} or {{"input_ids": [...]}}.')

    # A table gives each row every column, with nulls in those that it does not use.
    forms = [form for form in _forms_with(tuple(record), column) if not all(map(_is_blank, map(record.get, form)))]
    if not forms:
        return None
    if forms[0] == ("input_ids",) and len(forms) > 1:
        raise RecordError(
            f"both input_ids and {forms[1][0]}, which may be of two tokenizers; set `column` beside `files` to one."
        )
    return " and ".join(forms[0]), _read(record, *forms[0])


@lru_cache
def _forms_with(names: tuple[str, ...], column: str | None) -> Sequence[tuple[str, ...]]:
    forms = [form for form in (_FORMS if column is None else [(column,)]) if all(name in names for name in form)]
    if names and not forms:
        wanted = repr(column) if column else "of " + ", ".join(" with ".join(form) for form in _FORMS)
        found = ", ".join(repr(name[:40]) for name in names[:20])
        raise RecordError(f"no column {wanted}, but it has {found}; set `column` beside `files` to the one to read.")
    return forms


@lru_cache
def unread_columns(names: tuple[str, ...], form: str, column: str | None) -> set[str]:
    read = {*form.split(" and "), *_COMPANIONS, column}
    return set(names) - read - ({"input", "history"} if "instruction" in read else set())


def _is_blank(value: Any) -> bool:
    return not value or value.isspace() if isinstance(value, (str, bytes)) else value is None or value == []


def _read(record: Fields, first: str, second: str | None = None) -> Document:
    value = record[first]
    if first == "instruction" and second:
        return _instruction(record)
    if second:
        if isinstance(value, list) or isinstance(record[second], list) or record.get("system"):
            prompt = [turn | {"weight": 0} for turn in _turns(record, first, "user")]
            return _conversation(record, prompt + _turns(record, second, "assistant"))
        return Completion(_text(record, first), _text(record, second))
    if first in ("messages", "conversations") or _holds_turns(value, first):
        return _conversation(record, _turns(record, first))
    if first == "input_ids" or (isinstance(value, list) and not isinstance(value[0], str)):
        return _tokens(record, first)
    return _text(record, first)


def _holds_turns(value: Any, name: str) -> bool:
    if isinstance(value, str):
        return name != "text" and bool(_TURNS_AS_JSON.match(value))
    return isinstance(value, list) and isinstance(value[0], dict)


def _text(fields: Fields, name: str) -> str:
    value = fields.get(name)
    try:
        value = value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise RecordError(f"{name} holds bytes that are not UTF-8; save it as text.") from None
    if value is not None and not isinstance(value, str):
        raise RecordError(f"{name}={reprlib.repr(value)} must be a text; correct it, or choose another column.")
    return value or ""


def _listed(record: Fields, name: str) -> list[Any]:
    """Tables often hold nested values as JSON in a string."""
    value = record.get(name) or []
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = record[name]
    if not isinstance(value, list):
        raise RecordError(f"{name}={reprlib.repr(value)} must be a list; correct it.")
    return value


def _turns(record: Fields, name: str, speaker: str | None = None) -> list[Fields]:
    """With a `speaker`, a text is one turn of theirs."""
    if speaker and not isinstance(record[name], list):
        return [{"role": speaker, "content": _text(record, name)}]
    return [_turn(message, f"{name}[{index}]") for index, message in enumerate(_listed(record, name))]


def _turn(message: Any, name: str) -> Fields:
    fields = {key: value for key, value in message.items() if value is not None} if isinstance(message, dict) else {}
    if "role" not in fields and "from" in fields and "value" in message:
        if (role := _ROLES.get(str(speaker := fields.pop("from")).lower())) is None:
            raise RecordError(f"{name} is from {reprlib.repr(speaker)}; use one of {', '.join(_ROLES)}.")
        fields |= {"role": role, "content": fields.pop("value", "")}
    if not isinstance(fields.get("role"), str) or not ("content" in fields | message or "tool_calls" in fields):
        raise RecordError(f"{name}={reprlib.repr(message)} must have role and content, or from and value; correct it.")
    if (meant := _ROLES.get(fields["role"].strip().lower(), fields["role"])) != fields["role"]:
        raise RecordError(f"{name} has role {fields['role']!r}, which chat templates do not know; write {meant!r}.")
    if fields.get("weight", 1) not in (0, 1):
        raise RecordError(f"{name} has weight={reprlib.repr(fields['weight'])}; use 0 to leave it untrained, or 1.")
    if isinstance(parts := fields.get("content"), list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise RecordError(f"{name} has a part that is no text, such as an image; take it out.")
        return fields | {"content": "".join(part["text"] for part in parts)}
    return (
        fields | {"content": _text(fields, "content")} if "content" in fields or "tool_calls" not in fields else fields
    )


def _conversation(record: Fields, turns: list[Fields]) -> Conversation:
    if (system := _text(record, "system")) and not any(turn["role"] == "system" for turn in turns[:1]):
        turns = [{"role": "system", "content": system}, *turns]
    return Conversation(turns, _listed(record, "tools") or None)


def _instruction(record: Fields) -> Conversation:
    history = _listed(record, "history")
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in history):
        raise RecordError(f"history={reprlib.repr(history)} must be pairs of a question and its answer; correct it.")
    question = "\n\n".join(filter(None, (_text(record, "instruction"), _text(record, "input"))))
    pairs = [*history, (question, _text(record, "output"))]
    roles = "user", "assistant"
    return _conversation(
        record, [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
    )


def _tokens(record: Fields, name: str) -> Tokens:
    ids = _integers(record, name)
    is_real, is_target = np.ones((2, len(ids)), bool)
    if record.get("attention_mask") is not None:
        is_real = _integers(record, "attention_mask", len(ids)) != 0
    for mask in (mask for mask in _MASKS if record.get(mask) is not None):
        is_target &= _integers(record, mask, len(ids)) != 0
    if record.get("labels") is not None:
        is_target &= (labels := _integers(record, "labels", len(ids))) >= 0
        if (differing := np.flatnonzero(is_target & is_real & (labels != ids))).size:
            raise RecordError(f"labels[{differing[0]}] is neither its token nor -100; save the labels unshifted.")
    if (outside := ids[is_real & ((ids < 0) | (ids >= 2**31))]).size:
        raise RecordError(f"{name} holds {outside[0]}, which is outside any vocabulary; correct it.")
    return Tokens(ids[is_real].astype(np.int32), is_target[is_real])


def _integers(record: Fields, name: str, length: int | None = None) -> np.ndarray:
    values = _listed(record, name)
    if not set(map(type, values)) <= ({int} if length is None else {int, bool}):
        wrong = next(value for value in values if type(value) is not int)
        raise RecordError(f"{name} holds {reprlib.repr(wrong)}, but must be a flat list of whole numbers; correct it.")
    if length not in (None, len(values)):
        raise RecordError(f"{name} has {len(values)} entries for {length} tokens; give one for each, or remove it.")
    try:
        return np.array(values, np.int64)
    except OverflowError:
        raise RecordError(f"{name} holds a number that is outside any vocabulary; correct it.") from None
