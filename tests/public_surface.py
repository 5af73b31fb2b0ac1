"""Lists all that a program may rely on, one item to a line: names, parameters, command options and config keys.

After adding something public, store the new list with: python -m tests.public_surface > tests/public_surface.txt
"""

import dataclasses
import inspect
import json
import re
from typing import Literal, get_args, get_origin

import typer

import jaxcp
from jaxcp.cli import app
from jaxcp.train.config import Config


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [value for inner in get_args(annotation) for value in choices(inner)]


def parameters(name, function):
    """A parameter that may be given by position is listed with that position."""
    given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(given):
        if not each.name.startswith("_") and each.kind != each.VAR_KEYWORD:
            place = "keyword" if each.kind == each.KEYWORD_ONLY else f"position {position}"
            default = "" if each.default is each.empty else f", default {each.default!r}"
            yield f"{name}({each.name}): {place}{default}"
            yield from (f"{name}({each.name}) takes {value}" for value in choices(each.annotation))


def names(module):
    for short in module.__all__:
        name, member = f"{module.__name__}.{short}", getattr(module, short)
        yield name
        if not inspect.isclass(member):
            yield from parameters(name, member)
            continue
        if short in (
            "Costs",
            "Scheduler",
            "Ordered",
            "Objective",
            "Trainer",
        ):  # users get the other classes from functions
            yield from parameters(name, member)
        fields = [each.name for each in dataclasses.fields(member)] if dataclasses.is_dataclass(member) else []
        described = re.findall(r"^ +(\w+): ", member.__doc__.partition("Attributes:")[2], re.MULTILINE)
        for key in (key for key in (*fields, *described, *vars(member)) if not key.startswith("_")):
            yield f"{name}.{key}"
            if inspect.isroutine(getattr(member, key, None)) and key not in getattr(member, "_fields", ()):
                yield from parameters(f"{name}.{key}", getattr(member, key))


def options(name, command):
    yield name
    for each in command.params:
        annotation = inspect.signature(command.callback).parameters[each.name].annotation
        for spelling in (*each.opts, *each.secondary_opts):
            yield f"{name} {spelling}: default {each.default!r}"
            yield from (f"{name} {spelling} takes {value}" for value in choices(annotation))
    for word, inner in getattr(command, "commands", {}).items():
        yield from options(f"{name} {word}", inner)


def keys(name, schema, sections):
    if "default" in schema and "$ref" not in schema:
        yield f"config {name}: default {json.dumps(schema['default'])}"
    yield from (f"config {name} takes {value}" for value in schema.get("enum", [schema.get("const")]) if value)
    inner = [sections[schema["$ref"].rpartition("/")[2]]] if "$ref" in schema else schema.get("anyOf", [])
    for each in (*inner, *filter(None, [schema.get("items")])):
        yield from keys(name, each, sections)
    for key, each in schema.get("properties", {}).items():
        yield f"config {(whole := f'{name}.{key}'.lstrip('.'))}"
        yield from keys(whole, each, sections)


def surface():
    schema = Config.model_json_schema()
    return {
        *(line for module in (jaxcp, jaxcp.masks, jaxcp.objectives, jaxcp.hf, jaxcp.train) for line in names(module)),
        *options("jaxcp", typer.main.get_command(app)),
        *options("python -m jaxcp.train", typer.main.get_command(app).commands["train"]),
        *keys("", schema, schema["$defs"]),
    }


if __name__ == "__main__":
    print("\n".join(sorted(surface())))
