"""Defines what a record is read as, before it is tokenised, and the key that decides whether it is held out."""

import hashlib
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcp.data.fields import Fields

_GREETING = 16  # a first question of fewer characters, such as "Hi there", does not identify a conversation
# The prompt in a text ends with the last match of the first of these that has one.
_ENDS_OF_A_PROMPT = tuple(map(re.compile, (r"(?s).*\b(Assistant|Answer|Response|A):", r"(?s).*\?", r"(?s).*\S[.!:\n]")))


class Conversation(NamedTuple):
    messages: list[Fields]
    tools: list[Any] | None = None
    untrained: frozenset[int] = frozenset()  # the indices of the messages that are not trained, whatever their role
    variables: Fields | None = None  # the record's own variables for the chat template


class Completion(NamedTuple):
    """Two texts, which either go through the chat template or are joined as they stand."""

    prompt: str
    completion: str
    conversation: Conversation | None = (
        None  # the same with the record's system prompt, history or tools, if it has any
    )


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
        return "\n".join(map(_text_of, _prompt_messages(document)))
    if document.conversation:
        return _identifying_text(document.conversation)
    prompt = document.prompt
    if isinstance(document, Continuation):
        # Its prompt is what two answers have in common, which may include the first words of both.
        matches = (pattern.match(prompt) for pattern in _ENDS_OF_A_PROMPT)
        prompt = next((match[0] for match in matches if match), prompt)
    return prompt if prompt.strip() else document.prompt + document.completion


def _prompt_messages(conversation: Conversation) -> list[Fields]:
    """Returns the messages before the first trained answer to a question. After a greeting it adds the next one."""
    messages = conversation.messages
    asked = 0
    for index, message in enumerate(messages):
        asked += len(_text_of(message)) if message["role"] == "user" else 0
        if asked and message["role"] == "assistant" and index not in conversation.untrained:
            later = [each for each in messages[index:] if each["role"] == "user"]
            return messages[:index] + (later[:1] if asked < _GREETING else [])
    return messages


def _text_of(message: Fields) -> str:
    return str(message.get("content") or "").strip()
