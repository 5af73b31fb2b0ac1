"""Runs a chat template in Jinja's sandbox, as transformers does."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxcp._errors import InputError
from jaxcp.data.documents import Span
from jaxcp.data.fields import Fields, RecordError
from jaxcp.data.messages import REASONING

# The generation tags print these marks. They are random, so that no conversation can contain them.
_OPEN, _CLOSE = (f"\ufdd0{secrets.randbits(64)}\ufdd1" for _ in range(2))
_MARKS = re.compile(f"{_OPEN}|{_CLOSE}")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_SEARCHING_METHODS = re.compile(r"r?(split|partition|find|index)|(starts|ends)with|remove(pre|suf)fix|replace|count")


class Template:
    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        tree, self._template, self.inputs = _compiled(source)
        self._variables = {"tools": None, "documents": None, "strftime_now": datetime.now().strftime} | variables
        self.has_tags = any(data.data == _OPEN for data in tree.find_all(nodes.TemplateData))
        self.words = frozenset(re.findall(r"\w+", source))
        # A template may also look a tool's name up in a list that it is given, such as Llama's `builtin_tools`.
        listed = (each for value in variables.values() if isinstance(value, list) for each in value)
        self.sought = frozenset((*_sought_texts(tree), *(each for each in listed if each and isinstance(each, str))))
        longest_first = sorted(self.sought, key=len, reverse=True)
        self.sought_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def render(
        self, messages: Sequence[Fields], tools: Any = None, opens_answer: bool = False, escapes: bool = True
    ) -> list[str]:
        """Returns the text, in the pieces that the template prints.

        The pieces still hold the marks of generation tags, which `untagged` and `tagged_spans` deal with. If `escapes`
        is false, `tojson` does not escape non-ASCII characters, so that fillers survive it.
        """
        given = {
            "messages": list(map(_with_reasoning_aliased, messages)),
            "add_generation_prompt": opens_answer,
            "_escapes": escapes,
        }
        try:
            return list(self._template.generate(self._variables | ({"tools": tools} if tools else {}) | given))
        except Exception as error:  # a template is a program, and may fail in any way
            raise RecordError(f"the chat template refuses it ({str(error)[:300]}); correct one of the two.") from None

    def untagged(self, pieces: list[str]) -> list[str]:
        return [_MARKS.sub("", piece) for piece in pieces] if self.has_tags else pieces


@lru_cache(maxsize=8)
def _compiled(source: str) -> tuple[nodes.Template, jinja2.Template, frozenset[str]]:
    """Returns a template's syntax tree, its program, and the names of the variables that it takes."""
    # Templates on the hub are written for these settings and helpers.
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
    sandbox.filters["tojson"] = _tojson
    sandbox.globals["raise_exception"] = _refuse
    try:
        tree = sandbox.parse(source)
        program = sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(
            f"the chat template, line {error.lineno}: {error.message}; give data.chat_template a correct one."
        ) from None
    program.globals = dict(program.globals)  # each rendering copies these, which is slow for Jinja's ChainMap
    return tree, program, frozenset(jinja2.meta.find_undeclared_variables(tree) - {"strftime_now"})


def tagged_spans(pieces: list[str]) -> list[Span]:
    """Returns where the `{% generation %}` blocks are in the text, once their marks are removed."""
    first, *blocks = "".join(pieces).split(_OPEN)
    spans = []
    size = len(first)
    for answer, _, rest in (block.partition(_CLOSE) for block in blocks):
        spans.append((size, size + len(answer)))
        size += len(answer) + len(rest.replace(_CLOSE, ""))
    return spans


class _GenerationTag(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        opening, closing = (nodes.Output([nodes.TemplateData(mark)]) for mark in (_OPEN, _CLOSE))
        return [opening, *parser.parse_statements(("name:endgeneration",), drop_needle=True), closing]


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja finds `message.role` by catching an `AttributeError`, which takes much of a rendering's time."""
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@jinja2.pass_context
def _tojson(context: jinja2.runtime.Context, value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii and context["_escapes"], **options)


def _sought_texts(tree: nodes.Template) -> Iterator[str]:
    """Yields the strings that the template searches a message for, such as the `</think>` at which it splits an answer.

    Single words are left out, since those are the names of roles and keys.
    """
    operands: list[nodes.Node] = []
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and _SEARCHING_METHODS.fullmatch(call.node.attr):
            operands += call.args[:1]
    operands += (each.args[0] for each in tree.find_all(nodes.Filter) if each.name == "replace" and each.args)
    for comparison in tree.find_all(nodes.Compare):
        operands += comparison.expr, *(each.expr for each in comparison.ops)

    names = {operand.name for operand in operands if isinstance(operand, nodes.Name)}
    operands += (each.node for each in tree.find_all(nodes.Assign) if getattr(each.target, "name", None) in names)
    for operand in operands:
        for each in operand.items if isinstance(operand, nodes.Tuple | nodes.List) else [operand]:
            if isinstance(each, nodes.Const) and isinstance(each.value, str) and re.search(r"\W", each.value):
                yield each.value


def _with_reasoning_aliased(message: Fields) -> Fields:
    for key in REASONING:
        if key in message:
            return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message
