"""Prints lines that may quote users' text, and shows progress."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

SECONDS_BETWEEN_LINES = 5


def printable(text: str) -> str:
    """Control codes are spelled out, so that none takes effect."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError:  # Ctrl-C ends `tee` too, and the run has yet to save
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """The first column is flush left, and the others flush right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows)


def can_show(bar: Progress) -> bool:
    return sys.stdout.isatty() and bar.console.is_interactive


@contextlib.contextmanager
def byte_progress(work: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function to call with the bytes done: a bar on a terminal, and plain lines anywhere else."""
    columns = (
        TextColumn(work, markup=False),
        BarColumn(),
        DownloadColumn(),
        TransferSpeedColumn(),
        TimeRemainingColumn(),
    )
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
