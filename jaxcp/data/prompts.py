"""Finds a record's prompt, and joins it with an answer. Every objective reads its records through these two steps."""

from typing import NamedTuple

from jaxcp.data.columns import CONTEXTS, CONVERSATIONS, PROMPTS
from jaxcp.data.documents import Completion, Content, Instruction
from jaxcp.data.fields import Fields, RecordError, is_blank, text_in
from jaxcp.data.messages import BESIDE_MESSAGES, conversation_of, history_in, holds_turns, messages_in

# With any of these, two texts become a conversation.
_MAKE_A_CONVERSATION = BESIDE_MESSAGES - {"loss_mask"}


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
        if not _makes_a_conversation(record):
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


def _makes_a_conversation(record: Fields) -> bool:
    return any(not is_blank(record[name]) and record[name] != "[]" for name in _MAKE_A_CONVERSATION & record.keys())
