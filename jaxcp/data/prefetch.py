"""Loads batches in a thread, while the devices work on earlier ones."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, Self, TypeVar

Loaded = TypeVar("Loaded")

_AHEAD = 2


class Prefetch(Generic[Loaded]):
    """Keeps the next batches loading. Call `top_up` after the step has been dispatched to the devices.

    Grain's iterators are not used, because they wake their thread as soon as a batch is taken. That thread then holds
    Python's global lock while the devices are idle.
    """

    def __init__(self, load: Callable[[int], Loaded], steps: Iterable[int]) -> None:
        self._load = load
        self._steps = iter(steps)
        self._thread = ThreadPoolExecutor(1)
        self._loading: deque[Future[Loaded]] = deque()

    def __enter__(self) -> Self:
        self.top_up()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def peek(self) -> Loaded:
        return self._loading[0].result()

    def take(self) -> Loaded:
        return self._loading.popleft().result()

    def top_up(self) -> None:
        for step in itertools.islice(self._steps, _AHEAD - len(self._loading)):
            self._loading.append(self._thread.submit(self._load, step))
