"""Defines what a record is read as, before it is tokenised."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcp.data.fields import Fields

Span = tuple[int, int]  # a range of characters


class Conversation(NamedTuple):
    messages: list[Fields]
    tools: list[Any] | None = None
    untrained: frozenset[int] = frozenset()  # the indices of the messages that are not trained, whatever their role
    variables: Fields | None = None  # the record's own variables for the chat template


class Completion(NamedTuple):
    """Two texts, which either go through the chat template or are joined as they stand."""

    prompt: str
    completion: str
    conversation: Conversation | None = None  # the same with the record's system prompt, history or tools, if any


class Instruction(Completion):
    """A completion whose prompt does not lead into it, so that by default it needs a chat template."""


class Continuation(Completion):
    """A completion that was cut from one text, and so is always joined again."""


class TokenIds(NamedTuple):
    ids: np.ndarray
    is_target: np.ndarray


Document = str | Conversation | Completion | TokenIds


class Content(NamedTuple):
    form: str  # the columns that hold the content, as in "prompt and completion"
    documents: Sequence[Document]  # a packed record has several, and one that is marked as bad has none
    read: Collection[str] = ()  # all columns that went into it
    remarks: Collection[str] = ()
    values: np.ndarray | None = None  # of the columns that the objective asks for


class Draft(NamedTuple):
    """A text that is ready for the tokenizer."""

    text: str
    spans: list[Span] | None = None  # the parts to train on, in order; None stands for the whole text
    cuts: Sequence[int] = ()  # no token may reach across these, since each ends a generation prompt
    is_rendered: bool = True  # if so, it spells out its special tokens, and otherwise it gets those that frame a text
