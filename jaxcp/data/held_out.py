"""Decides which records are kept out of training.

A record's side follows from the hash of its prompt, or of its content if it has none. So the copies of a record, and
all answers to one prompt, are on the same side, in whichever source they are. Adding records moves none.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxcp._errors import InputError
from jaxcp.data.corpus import Corpus
from jaxcp.data.documents import Completion, Continuation, Conversation, Document, TokenIds
from jaxcp.data.fields import Fields

_GREETING = 16  # a first question of fewer characters, such as "Hi there", does not identify a conversation
# The prompt in a text ends with the last match of the first of these that has one.
_ENDS_OF_A_PROMPT = tuple(map(re.compile, (r"(?s).*\b(Assistant|Answer|Response|A):", r"(?s).*\?", r"(?s).*\S[.!:\n]")))


class Split(NamedTuple):
    is_held_out: dict[str, np.ndarray]  # for each source that is trained on, one flag for each document

    @property
    def fingerprint(self) -> dict[str, int | str] | None:
        """Identifies the documents that are kept out of training. It is None if there are none."""
        flags = np.concatenate(list(self.is_held_out.values()))
        digest = hashlib.sha256(np.packbits(flags).tobytes()).hexdigest()[:16]
        return {"documents": int(flags.sum()), "digest": digest} if flags.any() else None


def split_by_share(sources: Mapping[str, np.ndarray], share: float) -> Split:
    """Holds out the keys that lie in the lowest `share` of all possible ones, but at least one, and never all.

    `sources` has the `split_key` of each document that is to be trained on.
    """
    keys = np.concatenate(list(sources.values()))
    if keys.min() == keys.max():
        raise InputError(
            f"data.held_out.share={share} keeps the records of each prompt on one side, but "
            f"{' and '.join(sources)} has only one prompt or text; add others, or set data.held_out.files instead."
        )
    largest = min(max(int(share * 2**64), int(keys.min())), int(keys.max()) - 1)
    return _split({name: each <= np.uint64(largest) for name, each in sources.items()})


def split_by_files(sources: Mapping[str, np.ndarray], held_out: np.ndarray) -> Split:
    """Keeps out of training every record whose key is in the held-out files too."""
    return _split({name: np.isin(keys, held_out) for name, keys in sources.items()})


def _split(is_held_out: dict[str, np.ndarray]) -> Split:
    for name, flags in is_held_out.items():
        if flags.all():
            raise InputError(
                f"every record of {name} has the prompt or the content of a held-out one, which leaves nothing of it "
                "to train on; add other records to it, or change data.held_out."
            )
    return Split(is_held_out)


def keys_of(corpus: Corpus) -> np.ndarray:
    assert corpus.samples is not None, "the cache makes a new entry for a run with a held-out set"
    return corpus.samples["key"]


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
