"""Finds a record's prompt, and joins it with one answer, or with each answer of a preference.

The parts of a preference are texts, or lists of messages, or token ids. If it has no prompt, each answer starts with
that, and it is their common beginning.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcp.data.columns import CONTEXTS, CONVERSATIONS, PROMPTS, snake_case
from jaxcp.data.documents import Completion, Content, Continuation, Instruction, TokenIds
from jaxcp.data.fields import Fields, RecordError, is_blank, text_in
from jaxcp.data.messages import BESIDE_MESSAGES, conversation_of, history_in, holds_turns, messages_in
from jaxcp.data.token_records import ids_in

PAIR = "chosen", "rejected"
_AS_IDS = "chosen_ids", "rejected_ids"
PAIR_COLUMNS = frozenset((*PAIR, "prompt_ids", *_AS_IDS))

_MAKE_A_CONVERSATION = BESIDE_MESSAGES - {"loss_mask"}  # with any of these, two texts become a conversation
_FORM = " and ".join(PAIR)
_LONG_ENOUGH = 32  # two answers do not both start with a prompt of this many characters by chance
_DESCRIBES_THE_PAIR = re.compile(r"(^|_)(id|idx|index|source|split|subset|model|score|rating|margin|chosen|rejected)")
_NO_PROMPT = (
    "no prompt, and the two answers have no common beginning that could be one; rename the prompt's column to "
    "`prompt`, or start both answers with it."
)


class Prompt(NamedTuple):
    content: str | list[Fields]  # a text, or messages
    columns: tuple[str, ...]  # the first is the one that it is named after

    @property
    def messages(self) -> list[Fields]:
        return [{"role": "user", "content": self.content}] if isinstance(self.content, str) else self.content


def prompt_in(record: Fields, first: str = "prompt") -> Prompt | None:
    """Returns None if the record has no column for a prompt. The column named `first` is preferred."""
    present = [name for name in dict.fromkeys((first, *PROMPTS, *CONTEXTS)) if name in record]
    filled = [name for name in present if not is_blank(record[name])]
    if not filled and (turns := unanswered_turns_in(record)):
        return turns
    if not present:
        return None
    name = (filled or present)[0]
    if name != "instruction" and holds_turns(record[name]):
        return Prompt(messages_in(record, name), (name,))
    text = text_in(record, name)
    # A column `prompt` is often made from the others. Anything that it lacks is refused later, as not read.
    contexts = [each for each in filled if each in CONTEXTS and each != name and name != "prompt"]
    return Prompt("\n\n".join([text, *(text_in(record, each) for each in contexts)]), (name, *contexts))


def unanswered_turns_in(record: Fields) -> Prompt | None:
    """Returns the record's conversation, if it still waits for an answer."""
    for name in CONVERSATIONS:
        messages = [] if is_blank(record.get(name)) else messages_in(record, name)
        if messages and messages[-1]["role"] != "assistant":
            return Prompt(messages, (name,))
    return None


def answered(record: Fields, prompt: Prompt, name: str, may_hold_turns: bool) -> Content:
    """Joins the prompt with the answer in the column `name`.

    A text that spells out a list of messages may be what the model is to write. So it is read as messages only if the
    prompt is, or under `may_hold_turns`.
    """
    form = f"{prompt.columns[0]} and {name}"
    value = record[name]
    has_messages = not isinstance(prompt.content, str)
    is_turns = holds_turns(value) and (may_hold_turns or has_messages or isinstance(value, list | dict))
    texts = None
    if isinstance(prompt.content, str) and not is_turns:
        kind = Completion if prompt.columns == ("prompt",) else Instruction
        texts = kind(prompt.content, text_in(record, name))
        if all(is_blank(record[each]) or record[each] == "[]" for each in _MAKE_A_CONVERSATION & record.keys()):
            return Content(form, [texts], (*prompt.columns, name))

    answer = messages_in(record, name) if is_turns else [{"role": "assistant", "content": text_in(record, name)}]
    history = history_in(record)
    if history and has_messages:
        raise RecordError(f"both history and messages in {prompt.columns[0]}; put all turns into one of them.")
    # The answers in an instruction's history are trained too, as in the data sets that have this column.
    trains_history = prompt.columns[0] == "instruction" and name == "output"
    in_prompt = 0 if trains_history else len(history) + len(prompt.messages)
    conversation, remarks = conversation_of(record, [*history, *prompt.messages, *answer], in_prompt)
    document = texts._replace(conversation=conversation) if texts else conversation
    return Content(form, [document], (*prompt.columns, name, *BESIDE_MESSAGES), remarks)


def pair_in(record: Fields) -> Content | None:
    """Returns None for an empty record."""
    if not record:
        return None
    if not record.keys() & {*PAIR, *_AS_IDS}:
        found = ", ".join(repr(name[:40]) for name in list(record)[:20])
        raise RecordError(
            f"no chosen and rejected answer, which the objective needs; it has {found}. To train on this record's next "
            "tokens, set objective.name=next_token."
        )
    answers = PAIR if all(is_blank(record.get(name)) for name in _AS_IDS) else _AS_IDS
    if any(is_blank(record.get(name)) for name in answers):
        return Content(" and ".join(answers), [], record.keys(), {"lacks_an_answer"})
    if answers == _AS_IDS:
        return _pair_of_ids(record)

    if all(holds_turns(record[name]) for name in PAIR):
        chosen, rejected = (messages_in(record, name) for name in PAIR)
        if is_whole(chosen) and is_whole(rejected):
            return _pair_of_conversations(record, chosen, rejected)
    prompt = _prompt_of(record)
    if prompt is None:
        return _pair_of_texts(record)
    first, second = (answered(record, prompt, name, may_hold_turns=True) for name in PAIR)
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
    if is_long_text and all(str(record[answer]).startswith(str(text)) for answer in PAIR):
        raise RecordError(f"both answers repeat the whole {name}; take it off them. {remedy}")
    return prompt


def _pair_of_ids(record: Fields) -> Content:
    prompt, chosen, rejected = (ids_in(record, name) for name in ("prompt_ids", *_AS_IDS))
    length = len(prompt) or _prompt_length(chosen.tolist(), rejected.tolist())
    both = np.append(prompt, chosen), np.append(prompt, rejected)
    return Content(" and ".join(_AS_IDS), [TokenIds(ids, np.arange(len(ids)) >= length) for ids in both], PAIR_COLUMNS)


def _pair_of_conversations(record: Fields, chosen: list[Fields], rejected: list[Fields]) -> Content:
    common = _prompt_length(chosen, rejected)
    first, first_remarks = conversation_of(record, chosen, common)
    second, second_remarks = conversation_of(record, rejected, common)
    read = {*PAIR, *BESIDE_MESSAGES} - {"history"}
    return Content(_FORM, [first, second], read, first_remarks | second_remarks)


def _pair_of_texts(record: Fields) -> Content:
    if any(holds_turns(record[name]) for name in PAIR):
        raise RecordError(_NO_PROMPT)
    chosen, rejected = (text_in(record, name) for name in PAIR)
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
    return Content(_FORM, [Continuation(prompt, answer[len(prompt) :]) for answer in (chosen, rejected)], PAIR)


def _prompt_length(chosen: Sequence[Any], rejected: Sequence[Any]) -> int:
    """Returns the length of the two answers' common beginning. It leaves each of them at least one item."""
    if chosen[0] != rejected[0]:
        raise RecordError(_NO_PROMPT)
    most = min(len(chosen), len(rejected)) - 1
    return next((index for index in range(most) if chosen[index] != rejected[index]), most)
