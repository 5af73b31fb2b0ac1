"""What several commands share."""

from typing import Annotated, Any

from typer import Argument, Option

PLAIN: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False, "rich_markup_mode": None}

ConfigFile = Annotated[str, Option("--config", metavar="FILE", help="A YAML file, such as configs/llama_cp4.yaml.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=100. Values are YAML.")
]
