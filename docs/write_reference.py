"""Writes reference.md from the public names and the config's schema.

python docs/write_reference.py
"""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_type_hints

import jaxcp
from jaxcp.objectives.config import ON_POLICY_DEFAULTS
from jaxcp.train.config import RATES_ON_OWN_SAMPLES, RATES_ON_OWN_SAMPLES_UNDER_LORA, Config

_KINDS = {"string": "text"}
_BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "to", "exclusiveMaximum": "below"}
# The schema does not know these.
_OTHER_VALUES = {"data.batch_size": " or `auto`"}
_OTHER_DEFAULTS = {
    "data.batch_size": "; under GRPO or `on_policy`, the fewest rows that the layout takes",
    "optimizer.learning_rate": "".join(
        f"; under {label} `{RATES_ON_OWN_SAMPLES[name]}`, or `{RATES_ON_OWN_SAMPLES_UNDER_LORA[name]}` with LoRA"
        for name, label in [("grpo", "GRPO"), ("distill", "`on_policy`")]
    ),
    **{f"objective.{key}": f"; under `on_policy` `{value}`" for key, value in ON_POLICY_DEFAULTS.items()},
}


def _call(name: str, function: Any) -> str:
    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        return parameter.replace(annotation=parameter.empty)

    given = inspect.signature(function).parameters.values()
    public = [plain(each) for each in given if each.name != "self" and not each.name.startswith("_")]
    return f"`{name}{inspect.Signature(public)}`"


def _summary(member: Any) -> str:
    return " ".join((member.__doc__ or "").partition("\n\n")[0].split())


def _names(module: Any) -> Iterator[str]:
    for name in module.__all__:
        member = getattr(module, name)
        if not inspect.isclass(member):
            yield f"- {_call(name, member)}  \n  {_summary(member)}"
            continue
        title = _call(name, member) if name == "Trainer" else f"`{name}`"
        yield f"- {title}  \n  {_summary(member)}"
        fields = [each.name for each in dataclasses.fields(member)] if dataclasses.is_dataclass(member) else []
        properties = [key for key, value in vars(member).items() if isinstance(value, property)]
        described = re.findall(r"^ +(\w+): ", member.__doc__.partition("Attributes:")[2], re.MULTILINE)
        everything = dict.fromkeys([*getattr(member, "_fields", fields), *described, *properties])
        if attributes := [key for key in everything if key[0] != "_"]:
            yield f"  - {', '.join(f'`.{key}`' for key in attributes)}"
        for key, value in vars(member).items():
            if key[0] != "_" and (inspect.isfunction(value) or isinstance(value, classmethod)):
                yield f"  - {_call(f'.{key}', getattr(member, key))} {_summary(getattr(member, key))}".rstrip()


def _model_methods() -> Iterator[str]:
    """Lists the methods of the model that `load` returns, whose class has no public name."""
    model_class = get_type_hints(jaxcp.hf.load)["return"]
    for key, method in vars(model_class).items():
        if inspect.isfunction(method) and (key == "__call__" or key[0] != "_"):
            name = "model" if key == "__call__" else f"model.{key}"
            yield f"- {_call(name, method)}  \n  {_summary(method)}"


def _values(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_values, schema["anyOf"]))
    if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
        return ", ".join(f"`{choice}`" for choice in choices)
    if "$ref" in schema:
        return "section"
    if schema["type"] == "array":
        return f"list of {_values(schema.get('items') or schema['prefixItems'][0])}"
    bounds = (f"{word} {schema[key]:,.10g}" for key, word in _BOUNDS.items() if key in schema)
    return " ".join([_KINDS.get(schema["type"], schema["type"]), *bounds])


def _keys(section: dict[str, Any], sections: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, schema in section["properties"].items():
        if "$ref" not in schema:
            default = "required" if name in section.get("required", ()) else f"`{json.dumps(schema['default'])}`"
            key = prefix + name
            values = _values(schema) + _OTHER_VALUES.get(key, "")
            yield f"| `{key}` | {values} | {default}{_OTHER_DEFAULTS.get(key, '')} |"
        for inner in (schema, schema.get("items", {}), *schema.get("anyOf", ())):
            if "$ref" in inner:
                start = f"{prefix}{name}.{'N.' * ('items' in schema)}"
                yield from _keys(sections[inner["$ref"].rpartition("/")[2]], sections, start)


def page() -> str:
    lines = [
        "# Reference",
        "",
        "`docs/write_reference.py` writes this page from the source. `jaxcp COMMAND --help` lists a command's options.",
    ]
    for module in (jaxcp, jaxcp.masks, jaxcp.objectives, jaxcp.hf, jaxcp.train):
        lines += ["", f"## `{module.__name__}`", "", *_names(module)]
        if module is jaxcp.hf:
            lines += ["", "### The loaded model", "", "[Models](models.md#the-loaded-model) explains its arguments."]
            lines += ["", *_model_methods()]
    schema = Config.model_json_schema()
    lines += ["", "## Config keys", "", "[Training](training.md#settings) says what they mean.", ""]
    return "\n".join([*lines, "| Key | Values | Default |", "|---|---|---|", *_keys(schema, schema["$defs"]), ""])


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(page(), "utf-8")
