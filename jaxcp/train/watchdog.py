"""Ends a run whose devices have stopped making progress, so that its launcher can start it again.

A collective that stalls raises no error, and blocks the main thread for good. So a second thread times each wait for
the devices. It does not time compiling, loading data, callbacks or saves.
"""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn, Self

from jaxcp._errors import STALLED
from jaxcp.distributed.hosts import Hosts

_TICK_SECONDS = 1.0
_MARGIN = 10  # a wait may be this many times as long as the slowest step that the run could have
_LEAST_SHARE_OF_PEAK = 0.01  # the rate that is assumed until a step has been timed


class Patience:
    """How long a healthy step can take.

    A batch of one long document takes far longer than one of many short ones. So the time of the steps so far is scaled
    up to the most work that a batch can hold.
    """

    def __init__(self, least_seconds: float, most_flops: float, peak_tflops: float | None) -> None:
        self._least_seconds = least_seconds
        self._most_flops = most_flops
        self._assumed_rate = _LEAST_SHARE_OF_PEAK * 1e12 * (peak_tflops or 0)
        self._best_rate = 0.0
        self._longest_seconds = 0.0

    def allow_for(self, most_flops: float) -> None:
        """From now on a batch may hold this much work."""
        self._most_flops = max(self._most_flops, most_flops)

    def learn(self, seconds: float, flops: float) -> None:
        self._best_rate = max(self._best_rate, flops / seconds)
        self._longest_seconds = max(self._longest_seconds, seconds)

    @property
    def seconds(self) -> float:
        rate = self._best_rate or self._assumed_rate
        heaviest = self._most_flops / rate if rate else math.inf
        return max(self._least_seconds, _MARGIN * heaviest, _MARGIN * self._longest_seconds)


class Watchdog:
    """Exits with code 75 once all processes have waited for their devices for longer than their patience.

    A process also waits while another one is busy with its data or a callback, so one long wait alone is no stall.
    """

    def __init__(self, patience: Patience, hosts: Hosts, finish_save: Callable[[], None]) -> None:
        self.patience = patience
        self._hosts = hosts
        self._finish_save = finish_save
        self._wait: object | None = None  # a new object for each wait
        self._has_ended = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Times a block that only waits for the devices."""
        self._wait = object()
        try:
            yield
        finally:
            self._wait = None

    def _watch(self) -> None:
        """It counts its own ticks and reads no clock, so that the time in which the job is suspended does not count."""
        wait = None
        waited = 0.0
        was_overdue = False
        while not self._has_ended.wait(_TICK_SECONDS):
            waited = waited + _TICK_SECONDS if wait is not None and wait is self._wait else 0.0
            wait = self._wait
            is_overdue = waited > self.patience.seconds
            if is_overdue != was_overdue:
                self._hosts.set_flag("overdue", is_overdue)
                was_overdue = is_overdue
            if is_overdue and self._hosts.all_have_flag("overdue"):
                with contextlib.suppress(Exception):
                    self._finish_save()
                if wait is self._wait:
                    self._exit(waited)
        if was_overdue:
            self._hosts.set_flag("overdue", False)

    def _exit(self, waited: float) -> NoReturn:
        print(
            f"error: the devices have not answered for {waited:,.0f} s, so a collective or a card has stalled. The "
            "checkpoints stand; run again to resume. If a step can take that long, raise watch.stall_seconds.",
            file=sys.stderr,
            flush=True,
        )
        if self._hosts.count > 1:  # all must see the stall before one goes, and the rest abort when the first goes
            time.sleep(3 if self._hosts.is_first else 1.5)
        os._exit(STALLED)
