"""Parses YAML into validated, frozen settings, and explains what is wrong with a bad setting."""

import difflib
import itertools
import json
import re
import reprlib
from types import NoneType
from typing import Any, ClassVar, TypeVar, get_args

import pydantic
import yaml

from jaxcp._errors import InputError
from jaxcp.storage.files import Location, read_text

MAX_NESTING = 32
_MAX_YAML_CHARACTERS = 2**22
_MAX_VALUES = 2**16  # each alias counts as all of the values that it stands for
_MAX_PROBLEMS = 20


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


SectionT = TypeVar("SectionT", bound=Section)


class Unquoted(str):
    """A word without quotes that YAML would take for a boolean or a number."""


class _LimitError(yaml.MarkedYAMLError):
    """The YAML is valid, but too large for settings."""


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert, since YAML itself reads `3e-4` as text and `010` as 8."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._values = 0
        self._characters = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            mark = self.peek_event().start_mark
            node = super().compose_node(parent, index)
            self._count_alias(node, self._depth + 1, mark)
            return node
        self._depth += 1
        event = self.peek_event()
        self._count(getattr(event, "value", ""), self._depth, event.start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _count_alias(self, node: yaml.Node, depth: int, mark: Any) -> None:
        """Counts an alias as if it were written out, since a few lines of aliases can stand for a billion values."""
        if node.end_mark is None:
            raise _LimitError(problem="an alias is inside the value that it stands for", problem_mark=mark)
        if isinstance(node, yaml.ScalarNode):
            self._count(node.value, depth, mark)
            return
        self._count("", depth, mark)
        for child in itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
            self._count_alias(child, depth + 1, mark)

    def _count(self, text: str, depth: int, mark: Any) -> None:
        self._values += 1
        self._characters += len(text)
        for amount, limit, unit in [
            (depth, MAX_NESTING, "levels of nesting"),
            (self._values, _MAX_VALUES, "values"),
            (self._characters, _MAX_YAML_CHARACTERS, "characters"),
        ]:
            if amount > limit:
                raise _LimitError(problem=f"over {limit:,} {unit}, with any aliases written out", problem_mark=mark)

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"key {key.value!r} is repeated", problem_mark=key.start_mark)
            seen.add(key.value)
        return node


_Loader.add_implicit_resolver("unquoted", re.compile(r"(?i:true|false)$|-?(0|[1-9]\d*)(\.\d+)?$", re.ASCII), None)
_Loader.add_constructor("unquoted", lambda loader, node: Unquoted(loader.construct_scalar(node)))  # type: ignore[arg-type]


def typed(value: Any) -> Any:
    """Converts unquoted booleans and numbers as YAML would, in a setting that has no schema. Quoted text stays text."""
    if isinstance(value, dict):
        return {str(key): typed(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    return json.loads(value.lower()) if isinstance(value, Unquoted) else value


def parse_yaml(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{origin}{line}: {problem}; {_remedy(error, text)}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin}: {str(error).splitlines()[0]}; correct the YAML.") from None
    except (KeyError, AttributeError):  # PyYAML raises these for `!!bool x` and `!!timestamp x`
        raise InputError(f"{origin}: a value does not fit the tag before it, such as !!bool; remove the tag.") from None


def _remedy(error: yaml.MarkedYAMLError, text: str) -> str:
    problem = f"{error.context} {error.problem}"
    if isinstance(error, _LimitError):
        return "use fewer aliases or values"
    if "alias" in problem:
        return "put a value that starts with * in quotes"
    if repr("\t") in problem:
        return "use spaces in place of tabs"
    if (position := text.find(":\N{NO-BREAK SPACE}")) >= 0:  # text that is copied from a web page has these
        line = 1 + text.count("\n", 0, position)
        return f"replace the no-break space after the colon on line {line} with an ordinary one"
    return "correct the YAML there"


def read_yaml_text(path: Location) -> str:
    return read_text(path, _MAX_YAML_CHARACTERS)


def read_mapping(path: Location) -> dict[str, Any]:
    return parse_mapping(read_yaml_text(path), path)


def parse_mapping(text: str, path: Location) -> dict[str, Any]:
    content = parse_yaml(text, repr(str(path)))
    if not isinstance(content, dict):
        found = "is empty" if content is None else f"holds {reprlib.repr(content)}"
        raise InputError(f"{str(path)!r} {found}, but must hold settings; write them as `key: value` lines.")
    return content


def validate(schema: type[SectionT], values: dict[str, Any], origin: str = "") -> SectionT:
    try:
        return schema.model_validate(values)
    except pydantic.ValidationError as error:
        lines = [origin + _describe(schema, problem) for problem in error.errors()[:_MAX_PROBLEMS]]
        if (more := error.error_count() - len(lines)) > 0:
            lines.append(f"{origin}{more:,} more settings are wrong.")
        raise InputError("\n".join(lines)) from None


def _describe(schema: type[Section], problem: Any) -> str:
    key, value = ".".join(map(str, problem["loc"])), reprlib.repr(problem["input"])
    match problem["type"]:
        case "extra_forbidden" if key in _keys(schema):
            return f"{key!r} has a dot, which only overrides may use; in a file, indent the key under its section."
        case "extra_forbidden":
            return f"{key!r} is not a setting; {_suggest(schema, problem['loc'])}"
        case "missing":
            return f"{key} is missing and has no default; set it."
        case "model_type":
            return f"{key}={value} must be a section; set its keys, as in {key}.KEY=VALUE."
        case "value_error":
            return str(problem["ctx"]["error"])
    rule = problem["msg"].removeprefix("Input ").removeprefix("String ").removeprefix("Tuple ").split(", unable")[0]
    is_optional = NoneType in get_args(_keys(schema).get(key))
    return f"{key}={value} {rule}; give such a value{', or null for none' if is_optional else ''}."


def _keys(schema: type[Section], prefix: str = "") -> dict[str, Any]:
    """Returns every dotted key of the schema, with its type."""
    keys = {}
    for name, field in schema.model_fields.items():
        keys[prefix + name] = field.annotation
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                keys |= _keys(kind, f"{prefix}{name}.")
    return keys


def _suggest(schema: type[Section], location: tuple[str | int, ...]) -> str:
    section, _, name = ".".join(part for part in location if isinstance(part, str)).rpartition(".")
    known = [key.rpartition(".") for key in _keys(schema)]
    siblings = {leaf: parent + dot + leaf for parent, dot, leaf in known if parent == section}
    elsewhere = [parent + dot + leaf for parent, dot, leaf in known if leaf == name]
    cutoff = 0.85 if elsewhere else 0.7  # `train.step` means `train.steps`, and not `model.step`
    if close := [siblings[leaf] for leaf in difflib.get_close_matches(name, siblings, n=1, cutoff=cutoff)] or elsewhere:
        return f"did you mean {close[0]}?"
    return f"use one of {', '.join(siblings.values())}."
