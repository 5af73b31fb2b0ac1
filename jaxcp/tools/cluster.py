"""What the plans of training and of generation share: the cards, and the searches over their meshes and sizes."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxcp._arrays import divisors_of
from jaxcp.parallel.hardware import Hardware
from jaxcp.train.host_memory import USABLE_SHARE

MOST_DEVICES = 2**16


class Cluster(NamedTuple):
    card: Hardware
    devices: int
    devices_per_host: int = 8
    host_gib: float | None = None  # of each machine

    @property
    def host_gib_per_device(self) -> float:
        """What one device may offload. The default is the usual machine, which has 2 TiB for 8 cards."""
        return USABLE_SHARE * (self.host_gib / min(self.devices, self.devices_per_host) if self.host_gib else 256)


class Listing(NamedTuple):
    """The options of `jaxcp plan` that say what it prints."""

    gpu: str  # the name that the user gave
    top: int
    confirms: bool  # whether it compiles each layout
    as_json: bool
    wants_longest: bool


def factorings(number: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield (number,)
        return
    yield from ((first, *rest) for first in divisors_of(number) for rest in factorings(number // first, count - 1))


def more_devices_that(fits: Callable[[int], bool], cluster: Cluster) -> int | None:
    """Returns the first power of two above the cluster's devices that fits."""
    sizes = (2**power for power in range(cluster.devices.bit_length(), MOST_DEVICES.bit_length()))
    return next(filter(fits, sizes), None)


def longest_that(fits: Callable[[int], bool], most: float) -> int | None:
    """Bisects over lengths that have at most five binary digits, which are at most 6% apart, up to 2**30."""
    every = (digits << power for power in range(3, 27) for digits in range(16, 32))
    lengths = [length for length in every if length <= min(most, 2**30)]
    count = bisect_left(lengths, True, key=lambda length: not fits(length))
    return lengths[count - 1] if count else None
