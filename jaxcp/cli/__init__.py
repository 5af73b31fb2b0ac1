"""The `jaxcp` command."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from jaxcp._errors import InputError, RunError

_PLAIN: dict[str, Any] = {
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
}
app = typer.Typer(no_args_is_help=True, **_PLAIN)
train_app = typer.Typer(**_PLAIN)


@app.callback()
def _main() -> None:
    """Context parallelism for JAX."""


@app.command()
@train_app.command()
def train(
    config: Annotated[str, typer.Option(metavar="FILE", help="A YAML file, such as configs/llama_cp4.yaml.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=100. Values are YAML."),
    ] = None,
) -> None:
    """Train a model, or resume the run in output_dir."""
    with _plain_errors():
        from jaxcp.train.config import load_config

        settings = load_config(config, overrides or ())
        # Imported late, so that a bad config does not wait for Flax and Orbax.
        from jaxcp.train import loop

        _quiet_orbax()
        loop.train(settings)


def _quiet_orbax() -> None:
    """Its threads follow a failed save or load with pages of tracebacks. The trainer reports that in a line."""
    for logger in ("absl", "asyncio"):
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    usual_hook = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if str(lost.exc_value) == "Event loop is closed" else usual_hook(lost)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, RunError) as error:
        # A message may quote the user's text, whose control codes must not reach the terminal.
        printable = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(error))
        print(f"error: {printable}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
