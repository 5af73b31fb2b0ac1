"""Defines what a record is read as, before it is tokenised, and the key that decides whether it is held out."""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcp.data.fields import Fields


class Conversation(NamedTuple):
    messages: list[Fields]
    tools: list[Any] | None = None
    untrained: frozenset[int] = frozenset()  # the indices of the messages that are not trained, whatever their role
    variables: Fields | None = None  # the record's own variables for the chat template


class Completion(NamedTuple):
    """Two texts, which either go through the chat template or are joined as they stand."""

    prompt: str
    completion: str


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


def split_key(document: Document) -> int:
    """Returns a 64-bit hash of the document's prompt, or of its content if it has none.

    It is taken before the chat template and the tokenizer, so a prompt has one key in every form of record and for
    every model. It decides which records a run holds out, so it must never change.
    """
    if isinstance(document, TokenIds):
        first_target = int(document.is_target.argmax())
        has_prompt = first_target > 1
        content = (document.ids[:first_target] if has_prompt else document.ids).astype("<i4").tobytes()
    else:
        content = _identifying_text(document).strip().encode(errors="surrogatepass")
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def _identifying_text(document: str | Conversation | Completion) -> str:
    if isinstance(document, str):
        return document
    if isinstance(document, Conversation):
        texts = (str(message.get("content") or "").strip() for message in _before_first_answer(document))
        return "\n".join(texts)
    prompt = document.prompt
    if isinstance(document, Continuation):
        # The prompt is what two answers have in common, which may include the first words of both.
        ends = [prompt.rfind("\n"), max(map(prompt.rfind, ".?!:")), len(prompt)]
        prompt = next(filter(str.strip, (prompt[: end + 1] for end in ends)), "")
    return prompt if prompt.strip() else document.prompt + document.completion


def _before_first_answer(conversation: Conversation) -> list[Fields]:
    """A greeting that comes before any question is no answer, and neither is an example that is not trained."""
    is_asked = False
    for index, message in enumerate(conversation.messages):
        is_asked = is_asked or (message["role"] == "user" and bool(str(message.get("content")).strip()))
        if is_asked and message["role"] == "assistant" and index not in conversation.untrained:
            return conversation.messages[:index]
    return conversation.messages
