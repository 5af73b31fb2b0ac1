"""Reads a record as the token ids that a model is to go on from.

A prompt gets the treatment that it would get in training, where an answer follows it. So a model is asked in the form
in which it has learned to answer.
"""

import reprlib
from collections.abc import Collection
from typing import Any, NamedTuple

from jaxcp.data.columns import CONVERSATIONS, MEDIA, PROMPT_LIKE, Columns, is_held_by
from jaxcp.data.config import Reading
from jaxcp.data.documents import Completion, Conversation
from jaxcp.data.encode import Drafter, Encoder
from jaxcp.data.fields import Fields, RecordError, is_blank
from jaxcp.data.messages import BESIDE_MESSAGES, SYSTEM_COLUMNS, conversation_of, history_in, messages_in
from jaxcp.data.prompts import Prompt, prompt_in, unanswered_turns_in
from jaxcp.data.token_records import ids_in
from jaxcp.hf.tokenizer import Tokenizer

_BESIDE_A_PROMPT = BESIDE_MESSAGES - {"loss_mask"}
_MAY_BE_ASKED = PROMPT_LIKE | MEDIA | {*SYSTEM_COLUMNS, "tools"}


class GenerationPrompt(NamedTuple):
    ids: list[int]
    content: str | list[Fields] | None  # the record's text or messages; None if it has only `prompt_ids`
    passed_over: list[str]  # the columns that may be a part of the prompt, but that the model is not shown


class PromptReader:
    def __init__(
        self,
        tokenizer: Tokenizer,
        reading: Reading,
        template_variables: Fields,
        system: str | None = None,
        drops_answers: bool = False,
    ) -> None:
        """`system` is the system prompt of the records that have none.

        With `drops_answers`, a conversation that ends with the assistant's answer is read without that answer.
        """
        self._drops_answers = drops_answers
        self._system = system
        self._drafter = Drafter(tokenizer, reading, template_variables)
        self._encoder = Encoder(tokenizer, reading)
        self._prompt_column = reading.prompt_column
        asked_for = {reading.prompt_column: "prompt"} if reading.prompt_column else {}
        self.columns = Columns(_MAY_BE_ASKED | _BESIDE_A_PROMPT, asked_for, reading.ignore_columns)

    def read(self, given: Any) -> GenerationPrompt:
        """Reads a text, or a record with `prompt_ids`, `messages` or a `prompt`. The ids count if it has both kinds.

        It raises `RecordError`, to which the caller adds the record's place.
        """
        if not isinstance(given, str | dict):
            raise RecordError(f'{reprlib.repr(given)} is no record; write {{"prompt": ...}} or {{"messages": [...]}}.')
        record = {"prompt": given} if isinstance(given, str) else self.columns.renamed(given)
        if self._prompt_column and "prompt" not in record:
            raise RecordError(f"no column {self._prompt_column!r}; correct data.prompt_column, or remove it.")
        if self._drops_answers:
            record = _without_last_answer(record)

        ids = ids_in(record, "prompt_ids")
        if ids.size and self._system is not None:
            raise RecordError("prompt_ids has no place for a system prompt; leave that out, or give a text.")

        prompt = prompt_in(record) if self._prompt_column else unanswered_turns_in(record) or prompt_in(record)
        if prompt is not None and not _is_empty(prompt):
            document = _document_of(record, prompt, self._system)
            if not ids.size:
                ids = self._encoder.encode_prompt(self._drafter.draft_prompt(document))
            unread = _unread(record, {*prompt.columns, *_BESIDE_A_PROMPT})
            passed_over = [name for name in unread if not is_held_by(record[name], [document])]
            return GenerationPrompt(ids.tolist(), prompt.content, passed_over)
        if not ids.size:
            raise _nothing_to_answer(record, prompt)
        return GenerationPrompt(ids.tolist(), None, _unread(record, ()))


def _without_last_answer(record: Fields) -> Fields:
    shortened = dict(record)
    for name in CONVERSATIONS:
        messages = [] if is_blank(record.get(name)) else messages_in(record, name)
        while messages and messages[-1]["role"] == "assistant":
            messages = shortened[name] = messages[:-1]
    return shortened


def _is_empty(prompt: Prompt) -> bool:
    return all(is_blank(message.get("content")) and not message.get("tool_calls") for message in prompt.messages)


def _document_of(record: Fields, prompt: Prompt, system: str | None) -> Completion | Conversation:
    """A text becomes a `Completion` that lacks its answer, since it may or may not go into the chat template."""
    history = history_in(record)
    if history and not isinstance(prompt.content, str):
        raise RecordError(f"both history and messages in {prompt.columns[0]}; put all turns into one of them.")
    if prompt.messages[-1]["role"] == "assistant":
        raise _answered_already(prompt.columns[0])
    beside = {name: record[name] for name in _BESIDE_A_PROMPT & record.keys()}
    messages = [*history, *prompt.messages, {"role": "assistant", "content": ""}]
    conversation, _ = conversation_of(beside, messages)
    if system is not None and conversation.messages[0]["role"] != "system":
        conversation = conversation._replace(messages=[{"role": "system", "content": system}, *conversation.messages])
    if not isinstance(prompt.content, str):
        return conversation
    is_alone = len(conversation.messages) == 2 and not conversation.tools and not conversation.variables
    return Completion(prompt.content, "", None if is_alone else conversation)


def _nothing_to_answer(record: Fields, prompt: Prompt | None) -> RecordError:
    for name in CONVERSATIONS:
        messages = [] if is_blank(record.get(name)) else messages_in(record, name)
        if messages and messages[-1]["role"] == "assistant":
            return _answered_already(name)
    if prompt is not None or record.keys() & {"prompt_ids", *CONVERSATIONS}:
        return RecordError("the prompt is empty, so there is nothing to answer; fill it.")
    listed = ", ".join(repr(name[:40]) for name in list(record)[:20]) or "no columns"
    return RecordError(
        f"no column prompt, messages or prompt_ids, but it has {listed}; name the prompt's in data.prompt_column."
    )


def _answered_already(name: str) -> RecordError:
    return RecordError(f"{name} ends with the assistant's answer, so there is nothing to answer; take that off.")


def _unread(record: Fields, read: Collection[str]) -> list[str]:
    unread = (record.keys() & _MAY_BE_ASKED) - {*read, "prompt_ids"}
    return sorted(name for name in unread if not is_blank(record[name]))
