"""Renders a conversation with a chat template, and finds what the assistant wrote in the result."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxcp._errors import InputError
from jaxcp.data.forms import Conversation, Fields
from jaxcp.data.place import RecordError
from jaxcp.hf.tokenizer import Tokenizer

Span = tuple[int, int]

# Unicode keeps these code points out of text, for a program's own use.
_OPEN, _CLOSE = "\ufdd0\ufdd1", "\ufdd1\ufdd2"
_PROBE = [{"role": role, "content": "\ufdd3"} for role in ("user", "assistant", "user", "assistant")]
_REASONING = "reasoning_content", "thinking", "reasoning"  # data sets and templates have three names for it
_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython"}
_PLAIN_WORDS = re.compile(r"(?<![<\w])\w[\w ]{1,40}\w", re.ASCII)
_ADD_TAGS = "give data.chat_template a copy with {% generation %} and {% endgeneration %} around them"


class Marked(NamedTuple):
    text: str
    spans: list[Span]  # of the characters to train on


class _GenerationTag(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        opening, closing = (jinja2.nodes.Output([jinja2.nodes.TemplateData(mark)]) for mark in (_OPEN, _CLOSE))
        return [opening, *parser.parse_statements(("name:endgeneration",), drop_needle=True), closing]


def _sandbox() -> jinja2.Environment:
    """With the settings and helpers that templates on the hub are written for."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    extensions = [_GenerationTag, jinja2.ext.loopcontrols]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = lambda x, ensure_ascii=False, **more: json.dumps(x, ensure_ascii=ensure_ascii, **more)
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return sandbox


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        try:
            self._template = _sandbox().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"the chat template, line {error.lineno}: {error.message}; give data.chat_template a correct one."
            ) from None
        self._has_tags = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        self._tokenizer = tokenizer

    def mark(self, conversation: Conversation) -> Marked:
        text, messages = self._render(*conversation), conversation.messages
        answers = [message for message in messages if message["role"] == "assistant"]
        text, spans = _untagged(text) if self._has_tags else (text, self._find_answers(text, messages))
        if all(is_trained := [answer.get("weight", 1) and not is_blank(answer) for answer in answers]):
            return Marked(text, spans)
        if len(spans) != len(answers):
            raise RecordError(
                "only some answers are trained, so each needs one {% generation %} block in the template."
            )
        return Marked(text, [span for span, trained in zip(spans, is_trained, strict=True) if trained])

    def _render(self, messages: Sequence[Fields], tools: Any = None) -> str:
        try:
            return self._template.render(
                messages=list(map(_with_reasoning_aliased, messages)),
                tools=tools,
                documents=None,
                add_generation_prompt=False,
                **self._tokenizer.special_tokens,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise RecordError(f"the chat template refuses it ({str(error)[:300]}); correct one of the two.") from None

    @cached_property
    def _delimiters(self) -> tuple[str, str]:
        """What the template puts before an answer, and what ends one."""
        parts = self._render(_PROBE).split(_PROBE[0]["content"])
        if len(parts) != 1 + len(_PROBE) or not parts[1]:
            raise RecordError(f"the chat template does not set the assistant's turns apart; {_ADD_TAGS}.")
        end_of_question = self._render(_PROBE[:1]).partition(_PROBE[0]["content"])[2]
        # Without the end of the user's turn, it is also found after a tool's.
        header = parts[1].removeprefix(_shared_start(parts[1], end_of_question))
        ending = _shared_start(parts[2], parts[4])
        # A model stops at its end-of-turn token, so a line break after that is not its own.
        stops = [ending.index(token) + len(token) for token in self._tokenizer.added_tokens if token in ending]
        return header if header.strip() else parts[1], ending[: min(stops, default=None)]

    def _find_answers(self, text: str, messages: Sequence[Fields]) -> list[Span]:
        """In one pass. Rendering each prefix would take quadratic time, and some templates rewrite earlier turns."""
        header, ending = self._delimiters
        starts = [match.end() for match in re.finditer(re.escape(header), text)]
        answers, headers = [], 0
        for message in messages:
            content, is_answer = message.get("content", "").strip(), message["role"] == "assistant"
            following = headers + is_answer + content.count(header)  # a message may quote the header
            if is_answer:
                answers.append((content, headers, following))
            headers = following
        # After a last question, some templates open the answer unasked.
        is_left_open = text.endswith(header) and messages[-1]["role"] != "assistant"
        unclear = RecordError(f"the assistant's turns cannot be told from the rest in this template; {_ADD_TAGS}.")
        if len(starts) not in (headers, headers + is_left_open):
            raise unclear

        starts, spans = [*starts, len(text)], []
        for content, own, following in answers:
            start, limit = starts[own], starts[following]
            found = text.find(content, start, limit)  # a template may leave out the reasoning in it
            if (end := text.find(ending, start if found < 0 else found + len(content), limit)) < 0:
                raise unclear
            spans.append((start, end + len(ending)))
        return spans


def remarks(conversation: Conversation, text: str) -> Iterator[str]:
    """What a user would want to know of how the conversation became this text."""
    messages = conversation.messages
    if any(message["role"] == "assistant" and is_blank(message) for message in messages):
        yield "blank_answer"
    if any(message["role"] not in _USUAL_ROLES for message in messages):
        yield "unusual_role"
    # A template may trim or escape a text, so only its first plain words are looked for.
    parts = (part for message in messages for part in _texts_in(message))
    if any((words := _PLAIN_WORDS.search(part)) and words[0] not in text for part in parts):
        yield "cut_by_template"


def is_blank(answer: Fields) -> bool:
    return not any(part.strip() for part in _texts_in(answer))


def _texts_in(message: Fields) -> list[str]:
    """Its content, its reasoning, and the names of the tools that it calls."""
    texts = [message[key] for key in ("content", *_REASONING) if isinstance(message.get(key), str)]
    calls = [message[key] for key in ("tool_calls", "function_call") if message.get(key)]
    return texts + (re.findall(r'"name": "([^"]*)"', json.dumps(calls, default=str)) or ["call"] if calls else [])


def _shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071  (by character, as wanted)


def _with_reasoning_aliased(message: Fields) -> Fields:
    reasoning = next((message[key] for key in _REASONING if key in message), None)
    return message if reasoning is None else {"thinking": reasoning} | message | {"reasoning_content": reasoning}


def _untagged(tagged: str) -> Marked:
    first, *blocks = tagged.split(_OPEN)
    parts, spans, size = [first], [], len(first)
    for answer, _, rest in (block.partition(_CLOSE) for block in blocks):
        parts += answer, rest
        spans.append((size, size + len(answer)))
        size += len(answer) + len(rest)
    return Marked("".join(parts), spans)
