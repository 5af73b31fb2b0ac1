"""What several commands share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from jaxcp._errors import InputError

if TYPE_CHECKING:
    from jaxcp.train.config import Config

PLAIN: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}

ConfigFile = Annotated[str, Option("--config", metavar="FILE", help="A YAML file, such as configs/llama_cp4.yaml.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=100. Values are YAML.")
]


def config_on_cpu(file: str, overrides: Overrides) -> "Config":
    """For a command that computes nothing, while a trainer may be using the accelerators."""
    import jax

    from jaxcp.train.config import load_config

    jax.config.update("jax_platforms", "cpu")
    return load_config(file, overrides or ())


def numbers(flag: str, text: str, parse: Callable[[str], Any], least: int, most: int) -> list[Any]:
    try:
        found = [parse(part) for part in text.split(",")]
        if all(least <= number <= most for number in found):
            return found
    except ValueError:
        pass
    raise InputError(f"{flag}={text!r} must be numbers from {least} to {most:,}, with commas between them.")
