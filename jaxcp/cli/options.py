"""The options and the checks that several commands share."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from jaxcp._errors import InputError

if TYPE_CHECKING:
    from jaxcp.train.config import Config

MAX_TOKENS = 2**30
MAX_DEVICES = 2**16
MODEL_HELP = (
    "A run, a hub id or a Hugging Face folder; or, in YAML's braces, its source with any of step, revision, name, "
    "tokenizer, rope_scaling and replace_rope_scaling, as in "
    "'{source: base, rope_scaling: {rope_type: yarn, factor: 4}}'."
)
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=100. Values are YAML.")
]
DevicesPerHost = Annotated[int, Option(min=1, metavar="N", help="Devices that share the fast links.")]


def _step_or_best(text: str) -> int | str:
    if text != "best" and not (text.isdecimal() and int(text)):
        raise typer.BadParameter(f"{text!r} must be a step from 1 on, or best for the lowest held-out loss.")
    return text if text == "best" else int(text)


Step = Annotated[
    Any, Option(parser=_step_or_best, metavar="N|best", help="The checkpoint of a run; by default the newest.")
]


def at_step(models: list[str], step: int | str | None) -> list[str]:
    """Gives `--step` to each of the models that is a run, and has no step of its own in its braces."""
    if step is None:
        return models
    from jaxcp._schema import parse_yaml
    from jaxcp.hf.repository import is_run

    def with_step(model: str) -> str:
        keys = parse_yaml(model, repr(model)) if model.startswith("{") else {"source": model}
        if not isinstance(keys, dict) or keys.get("step") or not is_run(str(keys.get("source"))):
            return model
        return json.dumps(keys | {"step": step}, ensure_ascii=False)

    if (chosen := list(map(with_step, models))) == models:
        raise InputError(f"--step={step} has no effect, since no model is a run without a step of its own; remove it.")
    return chosen


def stay_on_cpu() -> None:
    """A command that computes nothing leaves the accelerators free for a trainer."""
    import jax

    jax.config.update("jax_platforms", "cpu")


def config_on_cpu(file: str, overrides: Overrides) -> "Config":
    from jaxcp.train.config import load_config

    stay_on_cpu()
    return load_config(file, overrides or ())


def numbers(flag: str, text: str, parse: Callable[[str], Any], least: int, most: int) -> list[Any]:
    try:
        found = [parse(part) for part in text.split(",")]
        if all(least <= number <= most for number in found):
            return found
    except ValueError:
        pass
    raise InputError(f"{flag}={text!r} must be numbers from {least} to {most:,}, with commas between them.")


def refuse_idle(options: typer.Context, have_effect: bool, needed: str, *names: str) -> None:
    for name in names:
        source = options.get_parameter_source(name)
        if not have_effect and source and source.name == "COMMANDLINE":
            value = options.params[name]
            given = "--" + name.replace("_", "-") + ("" if value is True else f"={value}")
            raise InputError(f"{given} has no effect without {needed}; add that, or remove it.")
