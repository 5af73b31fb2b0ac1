"""Shows the progress of long work, as a bar on a terminal and as plain lines anywhere else."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from jaxcp._terminal import say

SECONDS_BETWEEN_LINES = 5


def can_show(bar: Progress) -> bool:
    return sys.stdout.isatty() and bar.console.is_interactive


@contextlib.contextmanager
def byte_progress(work: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that the caller calls with the number of bytes done so far."""
    label, speed = TextColumn(work, markup=False), TransferSpeedColumn()
    columns = label, BarColumn(), DownloadColumn(), speed, TimeRemainingColumn()
    if can_show(bar := Progress(*columns, refresh_per_second=2, transient=True)):
        task = bar.add_task(work, total=total)
        with bar:
            yield lambda done: bar.update(task, completed=done)
        return
    printed_at = time.monotonic()

    def show(done: int) -> None:
        nonlocal printed_at
        if time.monotonic() - printed_at >= SECONDS_BETWEEN_LINES:
            printed_at = time.monotonic()
            say(f"{work}: {done / total:.0%} of {total / 1e6:,.0f} MB")

    yield show


@contextlib.contextmanager
def ticking(work: str, is_shown: bool = True) -> Iterator[Callable[[str], None]]:
    """Shows on standard error how long the block has run, and yields a function that says how far it has come.

    A thread does the showing, so it goes on while the block waits for a compiler or for the devices.
    """
    console = Console(stderr=True)
    is_drawn = is_shown and sys.stderr.isatty() and console.is_interactive
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    task = bar.add_task(work, total=None)
    has_ended = threading.Event()

    def print_lines() -> None:
        while not has_ended.wait(SECONDS_BETWEEN_LINES):
            print(f"{bar.tasks[0].description} ({bar.tasks[0].elapsed:,.0f} s)", file=sys.stderr, flush=True)

    if is_shown and not is_drawn:
        threading.Thread(target=print_lines, daemon=True).start()
    try:
        with bar if is_drawn else contextlib.nullcontext():
            yield lambda state: bar.update(task, description=f"{work}: {state}")
    finally:
        has_ended.set()
