"""Renders a conversation with a chat template, and finds the assistant's answers in the text.

Only the answers are trained, each with the stop token that ends it. But a template is a Jinja program that returns one
string, and most templates do not say where the answers are. Searching that string for a header or a stop token is
unsafe, because a message may quote one. Rendering ever longer prefixes is unsafe too, because some templates print an
earlier turn differently once another follows it. So the answers are found in three steps:

    <user>Is </s> a token?</s><assistant>Yes.</s>      1. the conversation
    <user>AAAAAAAAAAAAAAAA</s><assistant>BBBB</s>      2. the same, with fillers
                                         ^^^^^^^^      3. the span that is trained

1. `template` renders the conversation.
2. `filler` renders it again, with each text overwritten by a filler character of its own. The fillers show where each
   message is, and everything between them is the template's own text.
3. `markers` has learned from a few tiny conversations that this template opens an answer with `<assistant>` and ends it
   with `</s>`. It looks for those in the template's own text before and after the answer's fillers.

If the template has `{% generation %}` blocks, they decide the spans instead. The same steps then add any stop token
that a block leaves out, and detect answers that the template dropped.

`turns` then makes sure that each answer follows the text that generation would show it.
"""

import bisect
import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxcp.data.chat.filler import Filled
from jaxcp.data.chat.markers import UNCLEAR, Markers
from jaxcp.data.chat.template import Template, tagged_spans
from jaxcp.data.documents import Conversation, Span
from jaxcp.data.fields import Fields, RecordError, decoded
from jaxcp.data.messages import KNOWN_KEYS, REASONING, function_of, spellings
from jaxcp.hf.tokenizer import Tokenizer

_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}


class Answer(NamedTuple):
    """Where a trained answer is in the rendered text."""

    start: int
    end: int  # just after its stop token, if it has one
    stop: str | None
    spans: list[Span]  # the ranges of characters to train on, in order
    merges: bool = False  # whether its first token would merge with its prompt's last, if they were tokenised together


class Rendered(NamedTuple):
    text: str
    answers: dict[int, Answer]  # by the index of the message
    remarks: set[str]  # notes for the user on how the conversation became this text
    conversation: Conversation  # in the spelling that the template wants


class _Turn(NamedTuple):
    """The span of an answer in the text. An answer has two turns if the template puts a tool's result inside it."""

    message: int
    start: int | None  # None if no header was found
    end: int
    stop: str | None
    first_text: int = 0  # where the message's own text starts


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, variables: dict[str, Any]) -> None:
        self._template = Template(source, tokenizer.special_tokens | variables)
        self.markers = Markers(self._template, tokenizer)
        self.inputs = self._template.inputs
        self.sought = self._template.sought  # the strings that it searches a message for, such as `</think>`

    def unread_keys(self, conversation: Conversation) -> set[str]:
        """Returns the keys of the messages that neither jaxcp nor the template knows."""
        return set().union(*conversation.messages) - KNOWN_KEYS - self._template.words

    def render(self, conversation: Conversation) -> Rendered:
        converted = list(map(self._with_wanted_arguments, conversation.messages))
        messages, pieces, filled = self._render_twice(converted, conversation.tools)
        untagged = self._template.untagged(pieces)
        text = "".join(untagged)
        turns = self._turns(filled, untagged, messages) if filled else None

        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        shown = set(answers)
        if filled and turns is not None:
            shown = {turn.message for turn in turns} - filled.broken_calls
        flaws = {index: self._flaw(messages[index], index in shown) for index in answers}
        trained = {index for index in answers if not flaws[index] and index not in conversation.untrained}
        trained_turns = [turn for turn in turns or () if turn.message in trained]
        is_located = turns is not None and all(turn.start is not None for turn in trained_turns)

        blocks = tagged_spans(pieces) if self._template.has_tags else None
        if blocks is None and (self.markers.refusal or not is_located):
            raise RecordError(self.markers.refusal or UNCLEAR)
        if blocks is not None and not is_located:
            trained_turns = self._turns_of_blocks(text, blocks, answers, trained)

        facts = {
            "cut_by_template": filled and filled.is_cut,
            "tools_not_shown": conversation.tools and not self.markers.shows_tools,
            "unusual_role": any(message["role"] not in _USUAL_ROLES for message in messages),
        }
        remarks = {*filter(None, flaws.values()), *(remark for remark, holds in facts.items() if holds)}
        located = _answers(trained_turns, blocks, answers)
        return Rendered(text, located, remarks, conversation._replace(messages=list(messages)))

    def generation_prompt(self, conversation: Conversation) -> str:
        """Returns the text that a model is shown when it is to write the conversation's next answer."""
        messages: Sequence[Fields] = list(map(self._with_wanted_arguments, conversation.messages))
        if any(message.get("tool_calls") for message in messages):
            messages, _, _ = self._render_twice(list(messages), conversation.tools)
        pieces = self._template.render(messages, conversation.tools, opens_answer=True)
        return "".join(self._template.untagged(pieces))

    def text_of(self, conversation: Conversation, length: int, opens_answer: bool = False) -> str | None:
        """Renders the first `length` messages of a `Rendered.conversation`. It returns None if the template refuses."""
        if length:
            with contextlib.suppress(RecordError):
                pieces = self._template.render(conversation.messages[:length], conversation.tools, opens_answer)
                return "".join(self._template.untagged(pieces))
        return None

    def _turns_of_blocks(self, text: str, blocks: list[Span], answers: list[int], trained: set[int]) -> list[_Turn]:
        """Locates the answers by the generation blocks alone, for a template that the fillers cannot follow."""
        if len(blocks) != len(answers):
            raise RecordError(
                "the answers cannot be located, so each needs one {% generation %} block in the template."
            )
        turns = []
        for index, (start, end) in zip(answers, blocks, strict=True):
            if index in trained:
                turns.append(_Turn(index, start, *self.markers.stop_around(text, start, end)))
        return turns

    def _with_wanted_arguments(self, message: Fields) -> Fields:
        """Converts the arguments of a message's tool calls to the type that the template expects.

        Logs hold the arguments as JSON in a string, which most templates would encode a second time.
        """

        def converted(call: Fields) -> Fields:
            wanted = self.markers.wanted_arguments
            function = function_of(call)
            arguments = function.get("arguments")
            if wanted is str and isinstance(arguments, dict):
                function = function | {"arguments": json.dumps(arguments, ensure_ascii=False)}
            elif isinstance(arguments, str):
                text = arguments if arguments.strip() else "{}"
                function = function | {"arguments": decoded(text) if wanted is dict else text}
            return function if function_of(call) is call else call | {"function": function}

        calls = message.get("tool_calls")
        return message | {"tool_calls": list(map(converted, calls))} if calls else message

    def _render_twice(self, messages: list[Fields], tools: Any) -> tuple[Sequence[Fields], list[str], Filled | None]:
        """Renders the conversation as it is, and with fillers.

        It uses the first of the `spellings` under which the template prints all tool calls, and returns that too.
        """
        results = []
        refusals = []
        for spelled in spellings(messages):
            try:
                pieces = self._template.render(spelled, tools)
            except RecordError as refusal:
                refusals.append(refusal)
                continue
            try:
                filled = Filled(self._template, spelled, tools)
            except RecordError:
                return spelled, pieces, None
            if not filled.broken_calls:
                return spelled, pieces, filled
            results.append((spelled, pieces, filled))
        if not results:
            raise refusals[:2][-1]  # prefers the second refusal, since the first may only say that content is missing
        return results[0]

    def _turns(self, filled: Filled, pieces: list[str], messages: Sequence[Fields]) -> list[_Turn] | None:
        """Locates the answers. It returns None if the template treats the fillers differently from the real content."""
        groups = [list(runs) for _, runs in itertools.groupby(filled.runs, lambda run: run.field and run.field.message)]
        text = filled.text
        turns: list[_Turn] = []
        floor = 0  # where the previous turn ends
        try:
            locate = filled.locator(pieces)
            for index, runs in enumerate(groups):
                if (field := runs[-1].field) is None:
                    continue
                before = groups[index - 1][-1].end if index else 0
                after = groups[index + 1][0].start if index + 1 < len(groups) else len(text)
                role = messages[field.message - 1]["role"] if field.message else None
                is_resumed = bool(turns) and turns[-1].message == field.message
                start = self.markers.start(text[before : runs[0].start], "tool" if is_resumed else role)
                if start is None and index and groups[index - 1][0].field:  # this answer continues the previous one
                    start = 0
                end, stop = self.markers.end(text[runs[-1].end : after], field)
                first = None if start is None else locate(max(before + start, floor))
                floor = runs[-1].end + end
                first_text = locate(runs[0].start) if self._template.has_tags else 0
                turns.append(_Turn(field.message, first, locate(floor), stop, first_text))
        except LookupError:
            return None
        return turns

    def _flaw(self, answer: Fields, is_shown: bool) -> str | None:
        """Returns the reason why the answer cannot be trained, or None if it can be."""
        calls = answer.get("tool_calls") or ()
        texts = (answer.get(key) for key in ("content", *REASONING))
        if not (calls or answer.get("function_call") or any(isinstance(text, str) and text.strip() for text in texts)):
            return "blank_answer"
        if not is_shown:
            return "lost_answer"
        is_broken = any(isinstance(decoded(function_of(call).get("arguments")), str) for call in calls)
        return "broken_arguments" if is_broken else None


def _answers(turns: list[_Turn], blocks: list[Span] | None, messages: list[int]) -> dict[int, Answer]:
    """Gathers the turns of each trained answer. `blocks` has the generation blocks of the assistant's `messages`."""
    one_each = dict(zip(messages, blocks, strict=True)) if blocks and len(blocks) == len(messages) else None
    answers = {}
    for index, group in itertools.groupby(turns, lambda turn: turn.message):
        parts = list(group)
        spans = [(turn.start or 0, turn.end) for turn in parts]
        start = spans[0][0]
        if blocks is not None:
            spans = _with_stops([one_each[index]] if one_each else _within(blocks, spans), parts)
            if spans and start < spans[0][0] <= parts[0].first_text:  # the model must write the template's text too
                spans[0] = start, spans[0][1]
        answers[index] = Answer(start, parts[-1].end, parts[-1].stop, spans)
    return answers


def _within(blocks: list[Span], limits: list[Span]) -> list[Span]:
    """Returns the parts of the blocks that lie inside the limits."""
    found = []
    for first, last in limits:
        after = bisect.bisect_right(blocks, first, key=lambda block: block[1])
        before = bisect.bisect_left(blocks, last, key=lambda block: block[0])
        found += [(max(start, first), min(end, last)) for start, end in blocks[after:before]]
    return found


def _with_stops(blocks: list[Span], turns: list[_Turn]) -> list[Span]:
    """Adds each turn's stop token to the blocks.

    A template may close its block before the stop token, and a model that never learns that token never stops.
    """
    spans: list[Span] = []
    for start, end in sorted([*blocks, *((turn.end - len(turn.stop), turn.end) for turn in turns if turn.stop)]):
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(spans[-1][1], end)
        else:
            spans.append((start, end))
    return spans
