"""Reads a conversation's messages from the many formats that data sets use, such as OpenAI's and ShareGPT's."""

import re
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

from jaxcp.data.columns import MEDIA, is_mask, snake_case
from jaxcp.data.documents import Conversation
from jaxcp.data.fields import Fields, RecordError, as_flag, decoded, is_blank, list_in, text_in

REASONING = "reasoning_content", "thinking", "reasoning"  # data sets and templates have three names for this
# Each trainer has its own key for whether a message is trained. Each key maps to the value that means yes.
_TRAINED_IF = dict.fromkeys(
    ("weight", "loss", "loss_mask", "loss_weight", "step_loss_mask", "train", "training", "trainable", "learn"), True
) | {"masked": False}
KNOWN_KEYS = frozenset(
    ("role", "content", "tool_calls", "function_call", "tool_call_id", "name", *REASONING, *_TRAINED_IF)
)

SYSTEM_COLUMNS = "system", "system_prompt", "system_message"
BESIDE_MESSAGES = frozenset((*SYSTEM_COLUMNS, "history", "tools", "loss_mask", "chat_template_kwargs"))

_TEXT_PARTS = {"text", "input_text", "output_text"}  # the types of those parts of a message's content that are read
_PART_KEYS = {"type", "text", "cache_control", *MEDIA}
_TURNS_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*["'](role|content|from|value|tool_calls|reasoning_content)["']\s*:""", re.I
)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
_ROLES |= {role: role for role in ("system", "user", "assistant", "tool")}


def function_of(call: Fields) -> Fields:
    """Returns the part of a tool call that holds `name` and `arguments`."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def spellings(messages: Sequence[Fields]) -> Iterator[Sequence[Fields]]:
    """Yields the messages with each way to write that a tool call has no text.

    One template wants no `content` key at all, another wants an empty text, and a third wants null.
    """
    yield messages
    is_bare = [bool(message.get("tool_calls")) and not message.get("content") for message in messages]
    if any(is_bare):
        for content in ("", None):
            yield [each | {"content": content} if bare else each for each, bare in zip(messages, is_bare, strict=True)]


def holds_turns(value: Any) -> bool:
    """Returns whether the value is a message, a list of messages, or such a list that was saved as text."""
    if isinstance(value, bytes):
        value = value[:256].decode(errors="replace")
    if isinstance(value, str):
        return bool(_TURNS_AS_TEXT.match(value))
    return isinstance(value, dict) or (isinstance(value, list) and bool(value) and isinstance(value[0], dict))


def messages_in(record: Fields, name: str) -> list[Fields]:
    messages = [record[name]] if isinstance(record[name], dict) else list_in(record, name)
    return [_message(message, f"{name}[{index}]") for index, message in enumerate(messages)]


def history_in(record: Fields) -> list[Fields]:
    """Reads the turns that come before a prompt, which are messages, or pairs of a question and its answer."""
    history = list_in(record, "history")
    if holds_turns(history):
        return messages_in(record, "history")
    if not all(isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in history):
        raise RecordError(f"history={reprlib.repr(history)} must be pairs of a question and its answer; correct it.")
    roles = "user", "assistant"
    return [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]


def conversation_of(record: Fields, messages: list[Fields], in_prompt: int = 0) -> tuple[Conversation, set[str]]:
    """Returns the conversation, and remarks on the record's own marks for what to train.

    The first `in_prompt` messages are context, and are never trained.
    """
    marks = [_mark(message) for message in messages]
    remarks = {"marked_prompt" for mark, each in zip(marks, messages, strict=True) if mark and _is_prompt(each)}
    untrained = {index for index, mark in enumerate(marks) if mark is False} | _left_out_by_column(record, messages)
    remarks |= {"marked_answer" for index in untrained if not _is_prompt(messages[index])}
    untrained |= set(range(in_prompt))
    if system := _system_prompt(record, messages):
        messages = [{"role": "system", "content": system}, *messages]
        untrained = {index + 1 for index in untrained}
    tools = list(map(decoded, list_in(record, "tools")))
    return Conversation(messages, tools or None, frozenset(untrained), _template_variables(record)), remarks


def _system_prompt(record: Fields, messages: list[Fields]) -> str | None:
    """Returns the system prompt that a column holds, unless the messages start with it already."""
    in_columns = {text_in(record, name) for name in SYSTEM_COLUMNS if name in record} - {""}
    in_messages = {message["content"] for message in messages[:1] if message["role"] == "system"}
    if len({text.strip() for text in in_columns | in_messages} - {""}) > 1:
        raise RecordError("two different system prompts; keep one, or name its column in data.ignore_columns.")
    return None if in_messages else min(in_columns, default=None)


def _template_variables(record: Fields) -> Fields | None:
    variables = decoded(record.get("chat_template_kwargs") or {})
    if not isinstance(variables, dict):
        raise RecordError(f"chat_template_kwargs={reprlib.repr(variables)} must be a JSON object; correct it.")
    return {name: value for name, value in variables.items() if value is not None} or None


def _is_prompt(message: Fields) -> bool:
    return message["role"] != "assistant"


def _mark(message: Fields) -> bool | None:
    """Returns whether the message asks to be trained, or None if it does not say."""
    said = [as_flag(message[key]) == _TRAINED_IF[key] for key in message if key in _TRAINED_IF]
    return all(said) if said else None


def _left_out_by_column(record: Fields, messages: list[Fields]) -> set[int]:
    if (mask := decoded(record.get("loss_mask"))) is None:
        return set()
    answers = [index for index, message in enumerate(messages) if not _is_prompt(message)]
    flags = list(map(as_flag, mask if isinstance(mask, list) else [mask] * len(messages)))
    if None in flags or len(flags) not in (len(messages), len(answers)):
        raise RecordError(
            f"loss_mask={reprlib.repr(mask)} must hold a 0 or a 1 for each of the {len(messages)} messages, or for "
            f"each of the {len(answers)} answers; correct it, or remove it."
        )
    indices = range(len(messages)) if len(flags) == len(messages) else answers
    return {index for index, flag in zip(indices, flags, strict=True) if not flag}


def _message(message: Any, name: str) -> Fields:
    given = _with_usual_keys(message, name) if isinstance(message, dict) else {}
    fields = {key: value for key, value in given.items() if value is not None}
    if "role" not in fields and "from" in fields and "value" in given:
        fields = _from_sharegpt(fields, name)
    has_call = "tool_calls" in fields or "function_call" in fields
    if not isinstance(fields.get("role"), str) or not ("content" in fields | given or has_call):
        raise RecordError(f"{name}={reprlib.repr(message)} must have role and content, or from and value; correct it.")
    if (meant := _ROLES.get(fields["role"].strip().lower(), fields["role"])) != fields["role"]:
        raise RecordError(f"{name} has role {fields['role']!r}, which chat templates do not know; write {meant!r}.")

    if "tool_calls" in fields:
        fields["tool_calls"] = _calls(fields.pop("tool_calls") or [], f"{name}.tool_calls")
        if not fields["tool_calls"]:  # most templates take the key itself for a call
            del fields["tool_calls"]
    if fields.get("function_call"):
        fields["function_call"] = _calls(fields["function_call"], f"{name}.function_call")[0]
    if fields["role"] == "tool" and _is_data(fields.get("content")):
        return fields  # the template decides how to print it
    if isinstance(parts := fields.get("content"), list):
        fields |= _joined_parts(parts, name)
    elif "content" in fields or "tool_calls" not in fields:
        fields["content"] = text_in(fields, "content")
    return fields


def _with_usual_keys(message: Fields, name: str) -> Fields:
    """Gives the known keys their usual spelling, and refuses a key that holds an image or an unclear mark."""
    usual = dict(message)
    for key in message.keys() - KNOWN_KEYS - {"from", "value"}:
        spelled = snake_case(key)
        if spelled in KNOWN_KEYS or spelled in ("from", "value"):
            usual.setdefault(spelled, usual.pop(key))
        elif is_blank(message[key]):
            continue
        elif spelled in MEDIA:
            raise RecordError(f"{name} has {key!r}, but only text is trained; take out the records that need it.")
        elif is_mask(spelled) or spelled.startswith("train_"):
            raise RecordError(f"{name} has {key!r}, which may say what is trained; mark it with `train`, or remove it.")
    if wrong := [key for key in _TRAINED_IF if usual.get(key) is not None and as_flag(usual[key]) is None]:
        raise RecordError(f"{name} has {wrong[0]}={reprlib.repr(usual[wrong[0]])}; use 0 or 1, or false or true.")
    return usual


def _joined_parts(content: list[Any], name: str) -> Fields:
    """Returns the `content` that a list of parts amounts to, and the mark that they share."""
    parts = []
    for index, part in enumerate(content):
        given = {key: value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
        is_text = str(given.get("type", "text")) in _TEXT_PARTS and isinstance(given.get("text"), str)
        if not is_text:
            raise RecordError(f"{name} has a part that is no text, such as an image; take it out.")
        parts.append(_with_usual_keys(given, f"{name}.content[{index}]"))
    are_trained = {_mark(part) is not False for part in parts if part["text"]}
    if len(are_trained) > 1:
        raise RecordError(
            f"only some parts of {name} are marked as not to be trained, but a message is trained whole or not at "
            "all; mark all of them, or save the record as input_ids with labels."
        )
    return {"content": "".join(part["text"] for part in parts)} | ({"train": False} if False in are_trained else {})


def _is_data(content: Any) -> bool:
    """Returns whether the content is a JSON object or a list, other than a list of parts such as texts and images."""
    if isinstance(content, list):
        objects = [part for part in content if isinstance(part, dict)]
        has_media = any(str(part.get("type")).removeprefix("input_") in MEDIA for part in objects)
        return not (has_media or (len(objects) == len(content) and all(part.keys() <= _PART_KEYS for part in objects)))
    return isinstance(content, dict)


def _from_sharegpt(fields: Fields, name: str) -> Fields:
    speaker = fields.pop("from")
    value = fields.pop("value", "")
    if str(speaker).lower() == "function_call":
        calls = [{"type": "function", "function": function_of(call)} for call in _calls(value, f"{name}.value")]
        return fields | {"role": "assistant", "tool_calls": calls}
    if (role := _ROLES.get(str(speaker).lower())) is None:
        raise RecordError(f"{name} is from {reprlib.repr(speaker)}; use one of {', '.join(_ROLES)}, function_call.")
    return fields | {"role": role, "content": value}


def _calls(value: Any, name: str) -> list[Fields]:
    given = decoded(value)
    calls = list(map(decoded, given if isinstance(given, list) else [given]))
    if not all(isinstance(call, dict) for call in calls):
        raise RecordError(f'{name}={reprlib.repr(value)} must be calls, as {{"name": ..., "arguments": ...}}; fix it.')
    return list(map(_with_arguments_encoded_once, calls))


def _with_arguments_encoded_once(call: Fields) -> Fields:
    """Logs hold the arguments as JSON in a string, and converters often encode that string again."""
    function = function_of(call)
    arguments = function.get("arguments")
    while isinstance(arguments, str) and isinstance(inner := decoded(arguments), str) and inner != arguments:
        arguments = inner
    if arguments is function.get("arguments"):
        return call
    function = function | {"arguments": arguments}
    return function if function_of(call) is call else call | {"function": function}
