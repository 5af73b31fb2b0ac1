"""Turns failures into a line and an exit code."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator

import typer

from jaxcp._errors import InputError, RunError
from jaxcp._terminal import printable


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    _quiet_orbax()
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    try:
        yield
    except (InputError, RunError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None


def _quiet_orbax() -> None:
    """Its threads follow a failed save or load with pages of tracebacks. The commands report that in a line."""
    import absl.logging  # noqa: F401  (it must make its own logger)

    for logger in ("absl", "asyncio"):
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    usual_hook = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if str(lost.exc_value) == "Event loop is closed" else usual_hook(lost)
