"""Finds a record's columns however they are spelled, and refuses to pass over one that could change what is trained."""

import contextlib
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from jaxcp._errors import InputError
from jaxcp.data.documents import Completion, Content, Conversation, Document, TokenIds
from jaxcp.data.fields import Fields, RecordError, is_blank, list_in
from jaxcp.data.token_records import MASKS

PROMPTS = ("prompt", "instruction", "question", "query", "problem")
CONTEXTS = ("input", "context")  # these follow a prompt, or are the prompt if there is no other
CONVERSATIONS = ("messages", "conversations")
ANSWERS = ("completion", "output", "response", "answer", "solution")
MEDIA = frozenset(
    f"{kind}{suffix}"
    for kind in ("image", "img", "video", "audio")
    for suffix in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files")
) | {"pixel_values"}
# Any of these may hold what an answer responds to. Only some forms of record read them.
PROMPT_LIKE = frozenset(
    (
        *(f"{name}{suffix}" for name in (*PROMPTS, *CONTEXTS) for suffix in ("", "s", "_text", "_ids")),
        *("system", "system_prompt", "system_message", "user_prompt", "history", "passage", "documents"),
        *(*CONVERSATIONS, "conversation", "dialogue", "chat", "options", "choices"),
    )
) - {"input_ids"}
_WEIGHTS = ("labels", "weights", "loss_weights", "token_weights")  # masks, if they hold a list
GUARDED = frozenset((*MEDIA, *PROMPT_LIKE, *_WEIGHTS, *MASKS, "mask"))

_WORD_BREAK = re.compile(r"[\s-]+|(?<=[a-z])(?=[A-Z])")


@lru_cache(maxsize=4096)
def snake_case(name: str) -> str:
    """Returns the one spelling of `Input IDs`, `inputIds` and `input_ids`."""
    return _WORD_BREAK.sub("_", name.strip()).casefold()


def present_columns(names: Sequence[str], name: str, columns: Collection[str]) -> list[str]:
    """Returns those of a table's `names` that are among `columns`, as the table spells them."""
    wanted = set(map(snake_case, columns))
    present = [column for column in names if snake_case(column) in wanted]
    if len(set(present)) < len(present):
        raise InputError(f"{name!r} repeats a name among its columns {reprlib.repr(present)}; rename one.")
    return present


def is_mask(name: str) -> bool:
    """Two masks that tokenizers return say nothing about the loss."""
    return bool({"mask", "masks"}.intersection(name.split("_"))) and name not in (
        "attention_mask",
        "special_tokens_mask",
    )


class Columns:
    """Renames the columns of records to the spellings that the readers look for."""

    def __init__(self, known: Collection[str], asked_for: Mapping[str, str], ignored: Iterable[str]) -> None:
        """`asked_for` maps each name that the user gave to the name under which that column is to be read."""
        self._new_names = dict(asked_for)
        self._asked_for = {snake_case(name): name for name in asked_for}
        self._ignored = set(map(snake_case, ignored))
        self._known = {*known, *self._asked_for}
        self._renamings = lru_cache(self._renaming)
        self.wanted = frozenset(self._known - self._ignored)  # the columns whose cells a table's reader must supply

    def renamed(self, record: Fields) -> Fields:
        renaming = self._renamings(tuple(record))
        if renaming is None:
            return record
        fields: Fields = {}
        for old, new in renaming.items():
            if is_blank(fields.get(new)):
                fields[new] = record[old]
            elif not is_blank(record[old]):
                raise RecordError(f"two columns would be read as {new!r}, one of which is {old!r}; rename one.")
        return fields

    def _renaming(self, names: tuple[str, ...]) -> dict[str, str] | None:
        """Maps each column that is not ignored to its new name. It returns None if nothing changes."""
        renaming = {}
        for name in names:
            usual = snake_case(name)
            asked_for = self._asked_for.get(usual, usual)
            if usual in self._asked_for and asked_for != name and asked_for in names:  # the exact spelling wins
                renaming[name] = name
            elif usual not in self._ignored:
                renaming[name] = self._new_names.get(asked_for, usual) if usual in self._known else name
        return None if tuple(renaming.values()) == names else renaming


@lru_cache
def may_matter(name: str) -> bool:
    usual = snake_case(name)
    return usual in GUARDED or is_mask(usual)


def refuse_passing_over(record: Fields, unread: Iterable[str], content: Content, stands_alone: bool) -> None:
    """Refuses an unread column that may be a prompt, a mask or an image, unless it adds nothing to the content.

    If the content `stands_alone`, as the user has said by naming its column, only a mask is refused.
    """
    for name in filter(may_matter, sorted(unread)):
        usual = snake_case(name)
        value = _as_list_if_one(record, name)
        remedy = f"If it does not matter, set data.ignore_columns=[{name}]."
        if usual in GUARDED and is_blank(value):  # a table gives a null for each column that is not guarded
            continue
        if usual in MEDIA:
            if not stands_alone:
                raise RecordError(f"the record may depend on the column {name!r}, but only text is trained. {remedy}")
        elif usual in PROMPT_LIKE:
            if not stands_alone and not is_held_by(value, content.documents):
                raise RecordError(
                    f"the column {name!r} may be a prompt or a part of one, but a record of {content.form} would be "
                    f"trained without it. Join it to the prompt, or name it in data.prompt_column. {remedy}"
                )
        elif _may_mask(usual, value):
            raise RecordError(
                f"the column {name!r} may say what is trained, but a record of {content.form} has no such column. Mark "
                f"the targets with a `loss_mask` of 0 and 1, beside input_ids or messages. {remedy}"
            )


def refuse_a_lone_answer(unread: Iterable[str], column: str) -> None:
    """Refuses to train a named column as a text beside one such as `Customer Question`, which it probably answers."""
    for name in sorted(unread):
        if snake_case(name).rpartition("_")[2].removesuffix("s") in PROMPTS:
            raise RecordError(
                f"the column {name!r} may be the prompt that {column!r} answers. If it is, name it in "
                "data.prompt_column, and otherwise in data.ignore_columns."
            )


def _as_list_if_one(record: Fields, name: str) -> Any:
    if isinstance(record[name], str) and record[name].startswith("["):
        with contextlib.suppress(RecordError):
            return list_in(record, name)
    return record[name]


def _may_mask(name: str, value: Any) -> bool:
    if not isinstance(value, list):
        return name not in _WEIGHTS
    return -100 in value if name == "labels" else any(each != 1 for each in value)


def is_held_by(prompt: Any, documents: Iterable[Document]) -> bool:
    """Returns whether the documents' prompts contain this one already, as in data sets that repeat it in a column."""
    texts: list[str] = []
    for document in documents:
        if isinstance(document, TokenIds):
            return not document.is_target[1:].all()  # the ids mark a prompt of their own
        if isinstance(document, Conversation):
            texts += _asked_in(document.messages)
        else:
            texts.append(document.prompt if isinstance(document, Completion) else document)
    held = "".join(texts)
    parts = list(_asked_in(prompt))
    missing = [_letters(part) for part in parts if part not in held]
    held_letters = _letters(held) if missing else ""
    return bool(parts) and all(part and part in held_letters for part in missing)


def _asked_in(value: Any) -> Iterator[str]:
    """Yields the texts in a value, apart from the assistant's."""
    if isinstance(value, dict):
        if value.get("role", value.get("from")) not in ("assistant", "gpt"):
            yield from _asked_in(value.get("content", value.get("value", value.get("text"))))
    elif isinstance(value, list):
        for each in value:
            yield from _asked_in(each)
    elif isinstance(value, str):
        yield value


def _letters(text: str) -> str:
    return re.sub(r"\W", "", text).casefold()
