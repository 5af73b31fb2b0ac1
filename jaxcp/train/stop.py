"""Turns SIGTERM and Ctrl-C into a request to stop, which the loop honours at the end of a step."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from jaxcp._errors import Interrupted


class Signals:
    def __init__(self) -> None:
        self.came = self._stops_at_once = False

    @contextlib.contextmanager
    def caught(self) -> Iterator["Signals"]:
        """Installs the handlers for the duration of the block."""
        before = {number: signal.signal(number, self._note) for number in _catchable()}
        try:
            yield self
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Makes a signal interrupt the block at once. It is for long work that changes nothing to be saved."""
        self._stops_at_once = True
        try:
            self._raise_if_due()
            yield
        finally:
            self._stops_at_once = False

    def _note(self, number: int, _: object) -> None:
        self.came = True
        if number == signal.SIGINT:  # so that a second Ctrl-C ends the process
            signal.signal(number, signal.SIG_DFL)
        self._raise_if_due()

    def _raise_if_due(self) -> None:
        if self.came and self._stops_at_once:
            self._stops_at_once = False
            raise Interrupted("stopped by a signal before the first step; nothing is lost.")


@contextlib.contextmanager
def deferring_signals() -> Iterator[None]:
    """Lets the program's own handler of Ctrl-C or SIGTERM run only after the block. A second signal reaches it at once.

    An exception from that handler in the middle of a step would lose the state, which the step overwrites. It
    would also take this process out of step with the others, so that they could not save together.
    """
    came = []

    def note(number: int, _: object) -> None:
        came.append(number)
        signal.signal(number, handlers[number])

    handlers = {number: signal.getsignal(number) for number in _catchable() if callable(signal.getsignal(number))}
    for number in handlers:
        signal.signal(number, note)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in came:
            signal.raise_signal(number)


def _let_a_child_be_terminated() -> None:
    """A forked process inherits the handlers. A pool of workers would then wait forever for those that it has ended."""
    if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), Signals):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_let_a_child_be_terminated)


def _catchable() -> tuple[int, ...]:
    """Python allows handlers only in the main thread."""
    return (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
