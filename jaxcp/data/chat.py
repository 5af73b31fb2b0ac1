"""Renders a conversation with a chat template, and finds what the assistant wrote in the result."""

import json
import os
import re
from collections.abc import Sequence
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
        if all(is_trained := [answer.get("weight", 1) for answer in answers]):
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
        spans, passed = [], 0
        for message in messages:
            content = message.get("content", "").strip()
            if message["role"] == "assistant":
                own = passed, (passed := passed + 1 + content.count(header))
                if passed <= len(starts):
                    start, limit = starts[own[0]], starts[passed] if passed < len(starts) else len(text)
                    found = text.find(content, start, limit)  # a template may leave out the reasoning in it
                    end = text.find(ending, start if found < 0 else found + len(content), limit)
                    spans.append((start, end + len(ending) if end >= 0 else -1))
            else:
                passed += content.count(header)
        # After a last question, some templates open the answer unasked.
        unanswered = text.endswith(header) and messages[-1]["role"] != "assistant"
        if len(starts) not in (passed, passed + unanswered) or any(end < 0 for _, end in spans):
            raise RecordError(f"the assistant's turns cannot be told from the rest in this template; {_ADD_TAGS}.")
        return spans


def _shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071  (by character, as wanted)


def _with_reasoning_aliased(message: Fields) -> Fields:
    """Data sets and templates have three names for it."""
    reasoning = next((message[key] for key in ("reasoning_content", "thinking", "reasoning") if key in message), None)
    return message if reasoning is None else {"thinking": reasoning} | message | {"reasoning_content": reasoning}


def _untagged(tagged: str) -> Marked:
    first, *blocks = tagged.split(_OPEN)
    parts, spans, size = [first], [], len(first)
    for answer, _, rest in (block.partition(_CLOSE) for block in blocks):
        parts += answer, rest
        spans.append((size, size + len(answer)))
        size += len(answer) + len(rest)
    return Marked("".join(parts), spans)
