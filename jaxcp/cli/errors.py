"""Turns a failure into one line of text and an exit code."""

import logging
import os
import sys
import time
import traceback
import warnings
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from jaxcp._errors import BAD_INPUT, FAILED, UNREACHABLE, InputError, RunError, UnreachableError
from jaxcp._terminal import printable


class PlainErrors(TyperGroup):
    """The group that every command runs in."""

    def invoke(self, ctx: Any) -> Any:
        _quiet_storage()
        warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
        try:
            return super().invoke(ctx)
        except (InputError, RunError) as error:
            print(f"error: {printable(str(error))}", file=sys.stderr, flush=True)
            if isinstance(error, UnreachableError):
                _exit(UNREACHABLE)
            _exit(BAD_INPUT if isinstance(error, InputError) else FAILED)
        except Exception as error:
            if isinstance(error, typer.Exit) or not _has_joined_others():
                raise
            traceback.print_exc()
            _exit(FAILED)


def _has_joined_others() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def _exit(code: int) -> NoReturn:
    if not _has_joined_others():
        raise typer.Exit(code) from None
    from jaxcp._compat import coordination_client

    # An orderly exit waits for all other processes, and some may be dead or in the middle of a step.
    if coordination_client()[1] == 0:  # the others abort when it goes, so they get time to say their own error
        time.sleep(3)
    os._exit(code)


def _quiet_storage() -> None:
    """Orbax and the buckets' clients follow a failure with pages of tracebacks. The commands report it in a line."""
    import absl.logging  # noqa: F401  (it must make its own logger)

    for logger in ("absl", "asyncio", "gcsfs", "s3fs", "google.auth"):
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    usual_hook = sys.unraisablehook
    sys.unraisablehook = lambda lost: None if str(lost.exc_value) == "Event loop is closed" else usual_hook(lost)
