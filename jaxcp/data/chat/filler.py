"""Finds each message in a rendered conversation, in a way that the messages' content cannot mislead.

The conversation is rendered a second time, with each text overwritten by a filler character of its own:

    <user>Is </s> a token?</s><assistant>Yes.</s>      as it is
    <user>AAAAAAAAAAAAAAAA</s><assistant>BBBB</s>      filled

The fillers show where each message is, and how much of it the template left out. Everything between them is the
template's own text, so a marker that is found there is a real one.
"""

import bisect
import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from jaxcp.data.chat.template import Template
from jaxcp.data.fields import Fields
from jaxcp.data.messages import REASONING, function_of

# The fillers are rare ideographs, which `repr` and JSON print as they are. Answers' fields take them in order.
_ANSWER_FILLERS = range(0x20000, 0x28000)
_OTHER_FILLERS = range(0x28000, 0x2A000)
_RUN = re.compile(rf"([{chr(_ANSWER_FILLERS.start)}-{chr(_OTHER_FILLERS.stop - 1)}])\1*+")  # of one filler
_PLAIN_KEY = re.compile(r"[\w -]*")

FieldKind = Literal["text", "reasoning", "name", "arguments"]  # the last two are the parts of a tool call


class AnswerField(NamedTuple):
    """One text of an answer: its content, its reasoning, or the name or the arguments of a tool call."""

    message: int
    kind: FieldKind
    size: int  # how many fillers it was given
    tail: str = ""  # what follows its last filler

    @property
    def is_call(self) -> bool:
        return self.kind in ("name", "arguments")


class FillerRun(NamedTuple):
    """A range of the filled text in which one filler repeats."""

    start: int
    end: int
    field: AnswerField | None  # None in a message that is not the assistant's


class Filled:
    """A conversation that is rendered with fillers in place of its texts."""

    def __init__(
        self, template: Template, messages: Sequence[Fields], tools: Any = None, opens_answer: bool = False
    ) -> None:
        # Strings that the template searches for are not overwritten, so that it takes the same branches as before.
        self._sought = template.sought_pattern
        self.messages = messages
        self._fields: list[AnswerField] = []
        self._other_sizes: Counter[int] = Counter()
        self._other_numbers: dict[str, int] = {}
        filled = [self._message(index, message) for index, message in enumerate(messages)]
        self.pieces = template.untagged(template.render(filled, _without_fillers(tools), opens_answer, escapes=False))
        self.text = "".join(self.pieces)

        self.runs: list[FillerRun] = []
        shown = [0] * len(self._fields)
        others_shown: Counter[int] = Counter()
        index = None
        for run in _RUN.finditer(self.text):
            start, end = run.span()
            code = ord(run[1])
            if code in _OTHER_FILLERS:
                others_shown[code] += end - start
                self.runs.append(FillerRun(start, end, None))
                continue
            index = _field_index(code, index)
            if 0 <= index < len(shown) and shown[index] < self._fields[index].size:
                # A template may repeat a tool's name in the header of its result, which is no part of the answer.
                shown[index] += end - start
                self.runs.append(FillerRun(start, end, self._fields[index]))

        self.broken_calls: set[int] = set()  # the messages with a tool call that is not printed in full
        self.is_cut = bool(self._other_sizes - others_shown)
        for index, field in enumerate(self._fields):
            # Some templates name a call by its id alone. The arguments are the next field, and prove that it is there.
            if shown[index] < field.size and not (field.kind == "name" and shown[index + 1]):
                self.is_cut = True
                if field.is_call:
                    self.broken_calls.add(field.message)

    def _message(self, index: int, message: Fields) -> Fields:
        texts = [key for key in ("content", *REASONING) if isinstance(message.get(key), str)]
        filled = {key: value if key in texts else _without_fillers(value) for key, value in message.items()}
        if message["role"] != "assistant":
            # Equal messages stay equal, since a template may find the last question by comparing it with each.
            number = self._other_numbers.setdefault(str(message.get("content")), index)
            code = _OTHER_FILLERS[number % len(_OTHER_FILLERS)]
            filled |= {key: self._overwritten(message[key], chr(code)) for key in texts}
            if isinstance(result := filled.get("content"), dict | list):
                filled["content"] = self._tool_result(result)
            self._other_sizes[code] += sum(filled[key].count(chr(code)) for key in texts)
            return filled
        # The same reasoning may be stored under several keys, and the template prints only one of them.
        reasonings: dict[str, str] = {}
        for key in texts:
            if key != "content" and message[key] not in reasonings:
                reasonings[message[key]] = self._field(index, "reasoning", message[key])
            filled[key] = self._field(index, "text", message[key]) if key == "content" else reasonings[message[key]]
        if calls := filled.get("tool_calls"):
            filled["tool_calls"] = [self._call(index, call) for call in calls]
        if call := filled.get("function_call"):
            filled["function_call"] = self._call(index, call)
        if results := filled.get("tool_responses"):
            filled["tool_responses"] = self._tool_result(results)
        return filled

    def _tool_result(self, result: Any) -> Any:
        return _map_texts(lambda text: self._overwritten(text, chr(_OTHER_FILLERS[-1])), result)

    def _call(self, index: int, call: Fields) -> Fields:
        function = function_of(call)
        parts = {key: self._field(index, key, function.get(key)) for key in ("name", "arguments")}
        filled = function | {key: value for key, value in parts.items() if key in function}
        return filled if function is call else call | {"function": filled}

    def _field(self, message: int, kind: Any, value: Any) -> Any:
        filler = chr(_ANSWER_FILLERS[len(self._fields) % len(_ANSWER_FILLERS)])
        sizes = []

        def fill(text: str) -> str:
            filled = self._overwritten(text, filler)
            sizes.append(filled.count(filler))
            return filled

        # Keys must stay distinct, so they cannot be overwritten. A filler after a key puts the key inside the answer.
        filled = _map_texts(fill, value, lambda key: key if _PLAIN_KEY.fullmatch(key) else key + fill("?"))
        tail = filled.rpartition(filler)[2] if kind in ("text", "reasoning") else ""
        self._fields.append(AnswerField(message, kind, sum(sizes), tail))
        return filled

    def _overwritten(self, text: str, filler: str) -> str:
        """Overwrites a text with the filler. White space at the ends is kept, since the template may trim it."""
        parts = self._sought.split(text)
        for index in range(0, len(parts), 2):
            if core := parts[index].strip():
                parts[index] = parts[index].replace(core, filler * len(core), 1)
        return "".join(parts)

    def gaps(self) -> list[str]:
        """Returns the template's own text before, between and after the runs."""
        starts = [0, *(run.end for run in self.runs)]
        ends = [*(run.start for run in self.runs), len(self.text)]
        return [self.text[start:end] for start, end in zip(starts, ends, strict=True)]

    def locator(self, pieces: list[str]) -> Callable[[int], int]:
        """Returns a function that maps a position between the fillers to the same position in the real text.

        `pieces` is the real text. The two texts differ in length where the template escapes a message. If they differ
        in another way, `LookupError` is raised.
        """
        if len(pieces) != len(self.pieces):
            raise LookupError
        filled_starts, starts = ([0, *itertools.accumulate(map(len, each))] for each in (self.pieces, pieces))
        if filled_starts == starts:
            return int

        def locate(position: int) -> int:
            index = min(bisect.bisect_right(filled_starts, position), len(pieces)) - 1
            filled = self.pieces[index]
            piece = pieces[index]
            offset = position - filled_starts[index]
            if len(filled) == len(piece) or piece.startswith(filled[:offset]):
                return starts[index] + offset
            if piece.endswith(filled[offset:]):
                return starts[index + 1] - (len(filled) - offset)
            raise LookupError

        return locate


def _field_index(code: int, previous: int | None) -> int:
    """The fillers start again in a very long conversation, so the field is the one that is nearest the `previous`."""
    index = code - _ANSWER_FILLERS.start
    period = len(_ANSWER_FILLERS)
    return index if previous is None else index + period * round((previous - index) / period)


def _map_texts(change: Callable[[str], str], value: Any, change_key: Callable[[str], str] = str) -> Any:
    if isinstance(value, dict):
        return {change_key(str(key)): _map_texts(change, each, change_key) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_texts(change, each, change_key) for each in value]
    return change(value) if isinstance(value, str) else value


def _without_fillers(value: Any) -> Any:
    if isinstance(value, str):
        return value if value.isascii() else _RUN.sub(lambda run: "?" * len(run[0]), value)
    return _map_texts(_without_fillers, value, _without_fillers)
