"""Learns how a template opens and closes the assistant's turns, by rendering a few tiny conversations.

A gap is the template's own text between the texts of two messages. An answer's header is the start that the gaps before
all kinds of answer have in common. Its stop token is found among the tokenizer's added tokens in the gap after it.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from jaxcp.data.chat.filler import AnswerField, Filled
from jaxcp.data.chat.template import Template
from jaxcp.data.fields import Fields, RecordError
from jaxcp.data.messages import spellings
from jaxcp.hf.tokenizer import Tokenizer

ADD_TAGS = "give data.chat_template a copy with {% generation %} and {% endgeneration %} around them"
UNCLEAR = f"the assistant's turns cannot be told from the rest in this template; {ADD_TAGS}."

_QUESTION, _ANSWER = ({"role": role, "content": "text"} for role in ("user", "assistant"))
_REASONED = _ANSWER | {"reasoning_content": "thought"}
_CALL_ID = "abcdefghi"  # Mistral's templates want nine characters
_TOOL = {"name": "name", "description": "text", "parameters": {"type": "object", "properties": {}}}
_LONGEST_MARKER = 256
_UNIT = re.compile(r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]|\w+|.", re.DOTALL)


class Opening(NamedTuple):
    """The text that a template prints between a message and the answer to it."""

    header: str  # every kind of answer has this before it
    prompted: str = ""  # what the generation prompt adds after the header, such as `<think>`


class _Closing(NamedTuple):
    """The text that a template prints after an answer."""

    always: str  # the start that the other two have in common
    last: str  # at the end of a conversation
    inner: str  # in the middle of one


class Markers:
    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._opening = lru_cache(self._opening_after)
        self.ending = lru_cache(self._ending)

    def start(self, gap: str, role: str | None) -> int | None:
        """Returns where an answer starts in the gap before it. `role` is the role of the previous message."""
        starts: list[int] = []
        for header, prompted in filter(None, dict.fromkeys((self._opening(role), self._opening("user")))):
            # After a tool's result, some templates print the usual header for one kind of answer and not for another.
            if (not starts or header in gap) and (found := _end_of_marker(gap, header, last=True)):
                starts.append(found + (len(_shared_start(prompted, gap[found:])) if prompted else 0))
        return max(starts, default=None if gap else 0)

    def end(self, gap: str, last: AnswerField) -> tuple[int, str | None]:
        """Returns where an answer ends in the gap after its `last` field, and its stop token if it has one."""
        # An answer of reasoning alone still has the marker that would start its text.
        skipped = self._after_reasoning if last.kind == "reasoning" and gap.startswith(self._after_reasoning) else ""
        rest = gap.removeprefix(skipped)
        if stops := [(len(skipped) + rest.index(stop) + len(stop), stop) for stop in self._stops if stop in rest]:
            return min(stops)
        closing = self._closings[last.is_call].always
        if gap.startswith(last.tail + closing):
            return len(last.tail + closing), None
        return _end_of_marker(gap, closing, last=False) or 0, None

    def stop_around(self, text: str, start: int, end: int) -> tuple[int, str | None]:
        """Returns the end and the stop token of a generation block, which may hold that token or be followed by it."""
        block = text[start:end].rstrip()
        for stop in sorted(self._stops):
            if block.endswith(stop):
                return start + len(block), stop
            if text.startswith(stop, end):
                return end + len(stop), stop
        return end, None

    def _ending(self, is_call: bool) -> tuple[str, str] | None:
        """Returns a stop token for an answer that has none, after the text that the template would put before it.

        Where the next role's header ends a turn, a conversation's last answer lacks it. A template that has no stop
        token at all leaves only the tokenizer's EOS token.
        """
        closing = self._closings[is_call]
        rest = closing.inner.removeprefix(closing.always)
        stop = next(self._tokens_in(rest), None)
        if stop and stop in self._stops:
            return rest[: rest.index(stop)], stop
        eos = self._tokenizer.special_tokens.get("eos_token")
        return ("", eos) if eos else None

    @cached_property
    def gives_prompts(self) -> bool:
        """A template that has a header for answers, but never prints it last, leaves it to whoever generates."""
        if "add_generation_prompt" in self._template.inputs:
            return True
        opening = self._opening("user")
        return opening is not None and "".join(self._gaps([_QUESTION])[-1:]).rstrip() == opening.header.rstrip()

    def prompted(self, role: str) -> str:
        """Returns what the generation prompt adds to the header after a message of this role, such as `<think>`."""
        opening = self._opening(role) or self._opening("user")
        return opening.prompted if opening else ""

    def is_rendered(self, text: str) -> bool:
        """Returns whether a text starts as the template's output does, and has the header of an answer."""
        opening = self._opening("user")
        header = opening.header.strip() if opening else ""
        return bool(header) and self._without_bos(text).startswith(self._first_units) and header in text

    def prompt_of(self, rendered: str) -> str:
        """Returns what comes before the last answer of a text that `is_rendered`."""
        opening = self._opening("user")
        return self._without_bos(rendered).rpartition(opening.header.strip())[0] if opening else rendered

    def ends_with_a_header(self, text: str) -> bool:
        """Returns whether a rendered text ends with a generation prompt."""
        opening = self._opening("user")
        return opening is not None and text.rstrip().endswith("".join(opening).strip())

    @cached_property
    def bos(self) -> str:
        """The BOS token if the template starts with it, and otherwise nothing."""
        bos = self._tokenizer.special_tokens.get("bos_token", "")
        return bos if "".join(self._gaps([_QUESTION])[:1]).startswith(bos) else ""

    @cached_property
    def last_stop(self) -> str | None:
        """The token that ends a plain answer at the end of a conversation."""
        stops = [token for token in self._tokens_in(self._closings[False].last) if token in self._stops]
        ending = self.ending(is_call=False)
        return stops[0] if stops else ending and ending[1]

    def stops_in(self, text: str) -> set[str]:
        return {stop for stop in self._stops if stop in text and self.ends_generation(stop)}

    def _without_bos(self, text: str) -> str:
        return text.lstrip().removeprefix(self._tokenizer.special_tokens.get("bos_token", "")).lstrip()

    @cached_property
    def _first_units(self) -> tuple[str, ...]:
        """The first word or tag of a conversation, with and without a system prompt."""
        gaps = ("".join(self._gaps(messages)[:1]) for messages in ([_QUESTION], [_message("system"), _QUESTION]))
        units = (_UNIT.match(self._without_bos(gap)) for gap in gaps)
        return tuple(unit[0] for unit in units if unit)

    @cached_property
    def refusal(self) -> str | None:
        """The reason why a model could not learn from this template whose turn it is, if there is one."""
        if not ((opening := self._opening("user")) and opening.header):
            return f"the chat template does not set the assistant's turns apart; {ADD_TAGS}."
        return UNCLEAR if opening.header == self._after(_ANSWER, _QUESTION) else None

    def ends_generation(self, stop: str) -> bool:
        """A stop token does not end generation if it also separates the reasoning from the rest of an answer."""
        return stop not in self._after_reasoning

    @cached_property
    def _after_reasoning(self) -> str:
        gaps = self._gaps([_QUESTION, _REASONED])
        return gaps[2] if len(gaps) == 4 else ""

    @cached_property
    def shows_tools(self) -> bool:
        tools = [{"type": "function", "function": _TOOL}]
        return self._text([_QUESTION, _ANSWER], tools) != self._text([_QUESTION, _ANSWER])

    @cached_property
    def wanted_arguments(self) -> type | None:
        """The type that the template needs for a call's arguments, `str` or `dict`. None means no conversion."""
        as_object, as_text = (self._text([_QUESTION, _call(each)]) for each in ({"key": "value"}, '{"key": "value"}'))
        if as_object is None:
            return None if as_text is None else str
        return None if as_object == as_text or "{'key': 'value'}" in as_object else dict

    @cached_property
    def _call(self) -> Fields:
        bare = _call('{"key": "value"}' if self.wanted_arguments is str else {"key": "value"})
        # Some templates end a call's turn only if the message has a content.
        return max(bare, bare | {"content": ""}, key=lambda call: len(self._after(call) or ""))

    def _text(self, messages: Sequence[Fields], tools: Any = None) -> str | None:
        if (filled := self._filled(messages)) is not None:
            with contextlib.suppress(RecordError):
                return "".join(self._template.render(filled.messages, tools))
        return None

    def _filled(self, messages: Sequence[Fields], opens_answer: bool = False) -> Filled | None:
        """Returns None if the template refuses the messages, or leaves out a tool call."""
        for spelled in spellings(messages):
            with contextlib.suppress(RecordError):
                if not (filled := Filled(self._template, spelled, None, opens_answer)).broken_calls:
                    return filled
        return None

    def _gaps(self, messages: Sequence[Fields], opens_answer: bool = False) -> list[str]:
        """Returns the gaps before, between and after the messages' texts, or none if the template refuses them."""
        filled = self._filled(messages, opens_answer)
        return filled.gaps() if filled else []

    def _around(self, messages: Sequence[Fields], index: int) -> tuple[str, str] | None:
        """Returns the gaps before and after the answer at `index`."""
        if (filled := self._filled(messages)) is None:
            return None
        in_answer = [at for at, run in enumerate(filled.runs) if run.field and run.field.message == index]
        gaps = filled.gaps()
        return (gaps[in_answer[0]], gaps[in_answer[-1] + 1]) if in_answer else None

    def _after(self, answer: Fields, *following: Fields) -> str | None:
        around = self._around([_QUESTION, answer, *following], 1)
        return around and around[1]

    def _opening_after(self, role: str | None) -> Opening | None:
        before = [] if role is None else [_message(role)]
        if role in ("tool", "function", "ipython"):
            before = [_QUESTION, self._call, *before]
        elif role not in (None, "user"):
            before = [_QUESTION, *before]
        answers = [_ANSWER], [_ANSWER, _QUESTION, _ANSWER], [_REASONED], [self._call]
        gaps = [around[0] for each in answers if (around := self._around([*before, *each], len(before)))]
        if not gaps:
            return None
        closed, opened = (self._gaps(before, opens_answer)[-1:] for opens_answer in (False, True))
        # Some templates ignore the request for a generation prompt, and some always print one.
        header = _shared_start(*gaps) if opened == closed else _shared_start(*opened, *gaps)
        prompted = opened[0][len(header) :] if opened and opened[0].startswith(header) else ""
        return Opening(header, prompted) if header else Opening(prompted)

    @cached_property
    def _closings(self) -> list[_Closing]:
        """The text that follows a plain answer, and the text that follows a tool call."""

        def closings(answer: Fields, following: Fields) -> _Closing:
            last = self._after(answer) or ""
            inner = self._after(answer, following) or self._after(answer, _QUESTION) or last
            return _Closing(_shared_start(last, inner), last, inner)

        return [closings(_ANSWER, _QUESTION), closings(self._call, _message("tool"))]

    @cached_property
    def _stops(self) -> set[str]:
        """The tokens at which a model that was trained with this template stops."""
        eos = self._tokenizer.special_tokens.get("eos_token")
        stops = set()
        turn_endings = {eos, *self._tokens_in("".join(self._gaps([_QUESTION])[-1:]))}
        closes_its_turns = any(self._tokens_in(self._closings[False].last))
        two_calls = self._call | {"tool_calls": self._call["tool_calls"] * 2}
        between_calls = "".join(self._gaps([_QUESTION, two_calls])[2:-1])
        for always, last, inner in self._closings:
            if eos and eos in always:
                stops.add(eos)
            elif closes_its_turns:
                for gap in (last, inner):
                    usual = [token for token in self._tokens_in(gap) if token in turn_endings]
                    final = [token for token in list(self._tokens_in(last))[-1:] if token not in between_calls]
                    only_ends_a_part = usual and not self.ends_generation(usual[0]) and final and final[0] in gap
                    stops.update(final if only_ends_a_part else usual[:1] or final)
            else:  # the next role's header ends the turn
                stops.update(list(self._tokens_in(inner[len(always) :]))[:1])
        return stops

    def _tokens_in(self, text: str) -> Iterator[str]:
        """Yields the tokenizer's added tokens that occur in the text, in order."""
        ids = self._tokenizer.encode([text], special_tokens=False, parse=True)[0].tolist()
        return (self._tokenizer.added_tokens[token] for token in ids if token in self._tokenizer.added_tokens)


def _call(arguments: Any) -> Fields:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "name", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def _message(role: str) -> Fields:
    return {"role": role, "content": "text"} | ({"tool_call_id": _CALL_ID, "name": "name"} if role == "tool" else {})


def _end_of_marker(gap: str, marker: str, last: bool) -> int | None:
    """Returns where the marker ends in the gap. The marker's start need not match, since it may hold a call's id."""
    marker = marker[-_LONGEST_MARKER:]
    for skipped in range(len(marker)):
        if (found := (gap.rfind if last else gap.find)(rest := marker[skipped:])) >= 0:
            # A partial match of a header counts only if it has a letter, since punctuation could come from anywhere.
            return found + len(rest) if not (last and skipped) or any(map(str.isalpha, rest)) else None
    return None


def _shared_start(*texts: str) -> str:
    """Returns the common prefix of the texts, in whole words and tags. So `<think>` and `</think>` share nothing."""
    columns = zip(*(_UNIT.finditer(text) for text in texts), strict=False)
    shared = itertools.takewhile(lambda units: len({unit[0] for unit in units}) == 1, columns)
    return "".join(units[0][0] for units in shared)
