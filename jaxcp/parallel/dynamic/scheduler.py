"""Plans steps in which each document has a group of devices of its own size.

A `Scheduler` makes a step's `Schedule`, which holds the microbatch and the group of each document. From those follows
each `Microbatch`, which says which token is in every slot.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcp._arrays import ceil_div, checked_count, power_of_two_from
from jaxcp.attn.masks import GROUP_BIT, PADDING
from jaxcp.parallel.costs import OVERHEAD, CostModel, Costs, XorRingCosts
from jaxcp.parallel.dynamic.grouping import Assignment, Grouper, on_first

MAX_DEVICES = 2**16
MAX_TOKENS = 2**31 - 2  # token indices are int32
MAX_DOCUMENTS = 2**GROUP_BIT

_NEARLY = 1.05
_WORTH_TRYING = 1.01


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Microbatch:
    """Which token is in each slot of the pool. It is a pytree.

    Its arrays are `[1, devices * tokens_per_device]`, and each device holds a consecutive part. All microbatches of one
    scheduler have the same shape, so they share a compiled program.

    Attributes:
        places: The token's index among the step's documents laid end to end, or -1 in an empty slot.
        positions: Its index in its document, for RoPE.
    """

    places: Any
    positions: Any
    _ids: Any
    _devices: int = field(metadata={"static": True})
    _ulysses_size: int = field(metadata={"static": True})

    def take(self, x: Any, fill: float = 0) -> Any:
        """Turns `[tokens, ...]`, which holds the step's documents laid end to end, into `[1, slots, ...]`."""
        if not isinstance(x, jax.Array | np.ndarray) or x.ndim == 0:
            raise TypeError(f"take got a {type(x).__name__}, but takes an array of [tokens, ...]; pass one.")
        is_short = isinstance(self.places, np.ndarray) and len(x) <= self.places.max()
        if is_short or (len(x) == 1 and x.ndim > 1 and not isinstance(self.places, np.ndarray)):
            raise ValueError(
                f"take got shape {x.shape}, but needs [tokens, ...]; pass all of the step's documents end to end, with "
                "no batch axis."
            )
        if fill < 0 and np.issubdtype(x.dtype, np.unsignedinteger):
            raise ValueError(f"fill={fill} does not fit {x.dtype}; convert the array with astype('int32').")
        xp = np if isinstance(x, np.ndarray) and isinstance(self.places, np.ndarray) else jax.numpy
        is_token = (self.places >= 0).reshape(*self.places.shape, *[1] * (x.ndim - 1))
        return xp.where(is_token, xp.take(x, xp.maximum(self.places, 0), axis=0), xp.asarray(fill, x.dtype))


class Group(NamedTuple):
    """Where a document is: on `size` devices from `first_device` on."""

    microbatch: int
    first_device: int
    size: int


class Schedule(Sequence[Microbatch]):
    """A step's microbatches, which `Scheduler.plan` makes.

    Attributes:
        groups: For each document a `(microbatch, first_device, size)`, or `None` if it is empty.
        padding: The share of all slots that is empty.
    """

    def __init__(
        self, lengths: Sequence[int], assignments: list[list[Assignment]], ranks: int, slots: int, cost_model: CostModel
    ) -> None:
        self._assignments, self._ranks, self._slots, self._cost_model = assignments, ranks, slots, cost_model
        self._starts, self._rank_size = np.cumsum([0, *lengths]), cost_model.ulysses_size
        self.padding = 1 - sum(lengths) / (len(assignments) * ranks * slots) if assignments else 0.0
        self.groups: list[Group | None] = [None] * len(lengths)
        for number, microbatch in enumerate(assignments):
            for document, first, size, _ in microbatch:
                self.groups[document.number] = Group(number, first * self._rank_size, size * self._rank_size)

    def __len__(self) -> int:
        return len(self._assignments)

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, slice):
            return [self[each] for each in range(len(self))[number]]
        places, positions, ids = self._labels(number, np.arange(self._ranks)).reshape(3, 1, -1)
        return Microbatch(places, positions, ids, self._ranks * self._rank_size, self._rank_size)

    @property
    def seconds(self) -> float:
        """The estimated time of both passes, by the scheduler's `Costs`."""
        return sum(float(self._seconds(assignments).max()) for assignments in self._assignments)

    @property
    def imbalance(self) -> float:
        """The busiest device's work divided by the mean, by the same estimate. Each microbatch has its own busiest."""
        works = [self._work(assignments) for assignments in self._assignments]
        return float(sum(work.max() for work in works) / sum(work.mean() for work in works)) if works else 1.0

    def _calls(self, assignments: list[Assignment]) -> dict[int, np.ndarray]:
        """Maps each size of group to the seconds that its documents take in one call of the kernel, for each rank."""
        largest = max(assignment.size for assignment in assignments)
        calls = {1 << level: np.zeros(self._ranks) for level in range(largest.bit_length())}
        for (length, attention, _), first, size, _ in assignments:
            calls[size][first : first + size] += self._cost_model.call(attention, length, size)
        return calls

    def _work(self, assignments: list[Assignment]) -> np.ndarray:
        attention = np.sum([size * call for size, call in self._calls(assignments).items()], 0)
        return self._cost_model.linear(self._slots) + attention

    def _seconds(self, assignments: list[Assignment]) -> np.ndarray:
        costs, calls, call = self._cost_model, self._calls(assignments), np.zeros(self._ranks)
        xor_ring = XorRingCosts(costs, self._slots)
        total = costs.linear(self._slots) + costs.all_to_alls(self._slots) + xor_ring.home(max(calls))
        for size in sorted(calls, reverse=True):
            call = call + calls[size]
            total += np.array([xor_ring.second_half(each, size) for each in call.tolist()]) if size > 1 else call
        return np.asarray(total)

    def _labels(self, number: int, ranks: np.ndarray) -> np.ndarray:
        """Returns the token indices, the positions and the ids of a microbatch, each as `[ranks, slots]`.

        Each rank of a group gets an early and a late chunk of the document, which balances every step of the XOR ring.
        """
        table = np.array([(document.number, document.length, *rest) for document, *rest in self._assignments[number]])
        assignment, row = _assignments_on(ranks, table[:, 2], table[:, 3])
        document, length, first, size, taken = table[assignment].T
        rank = ranks[row] - first
        before, after = (on_first(r, taken + length, size) - on_first(r, taken, size) for r in (rank, rank + 1))
        first_slot = on_first(rank + 1, taken, size) - on_first(rank, taken, size)

        part = np.repeat(np.arange(len(assignment)), after - before)
        offset = np.arange(len(part)) - (np.cumsum(after - before) - (after - before))[part]
        early, late = before // 2, length - after + before // 2
        positions = offset + np.where(offset < (after // 2 - early)[part], early[part], late[part])
        # The ids decrease along a rank's slots, so a tile's smallest and largest id tell which documents are in it.
        ids = (np.frexp(size)[1] - 1 << GROUP_BIT) + len(table) - 1 - assignment

        labels, indices = _empty(len(ranks), self._slots), self._starts[document][part] + positions
        labels[:, row[part], first_slot[part] + offset] = indices, positions, ids[part]
        return labels


def seconds_by_device(schedule: Schedule) -> np.ndarray:
    """Returns the estimated times as `[microbatches, devices]`."""
    return np.repeat([schedule._seconds(each) for each in schedule._assignments], schedule._rank_size, axis=1)


def labels_on(schedule: Schedule, devices: np.ndarray, microbatches: int) -> np.ndarray:
    """Returns the token indices, the positions and the ids on some devices, each as `[microbatches, slots]`.

    `devices` must be sorted. Microbatches beyond those of the schedule are empty.
    """
    size, slots = schedule._rank_size, schedule._slots
    ranks = np.unique(devices // size)
    labels = _empty(microbatches, len(devices) * slots // size)
    for number in range(len(schedule)):
        by_device = schedule._labels(number, ranks).reshape(3, -1, slots // size)
        labels[:, number] = by_device[:, ranks.searchsorted(devices // size) * size + devices % size].reshape(3, -1)
    return labels


def _empty(rows: int, slots: int) -> np.ndarray:
    return np.stack([np.full((rows, slots), fill, np.int32) for fill in (PADDING, 0, PADDING)])


def _assignments_on(ranks: np.ndarray, first: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lists each pair of an assignment and one of the sorted `ranks` that is in its group, as two index arrays."""
    start, stop = ranks.searchsorted(first), ranks.searchsorted(first + size)
    assignment = np.repeat(np.arange(len(first)), stop - start)
    return assignment, np.arange(len(assignment)) + (stop - np.cumsum(stop - start))[assignment]


@dataclass(frozen=True)
class Scheduler:
    """Sorts a step's documents into microbatches over a pool of devices. Equal arguments give equal plans anywhere.

    Attributes:
        devices: The number of devices in the pool, which must be a power of two.
        tokens_per_device: The slots that a device has in every microbatch.
        min_group: The fewest devices that a document gets; a power of two.
        ulysses_size: This many consecutive devices exchange tokens for heads by all-to-all, and then act as one.
        costs: The model's sizes and the machine's rates.
    """

    devices: int
    tokens_per_device: int
    _: KW_ONLY
    min_group: int = 1
    ulysses_size: int = 1
    costs: Costs = field(default_factory=Costs)

    def __post_init__(self) -> None:
        for name in ("devices", "tokens_per_device", "min_group", "ulysses_size"):
            object.__setattr__(self, name, checked_count(name, getattr(self, name)))
        for name, most in [("devices", MAX_DEVICES), ("min_group", self.devices), ("ulysses_size", self.devices)]:
            if (size := getattr(self, name)) > most or size != power_of_two_from(size):
                below = min(most, 1 << size.bit_length() - 1)
                raise ValueError(f"{name}={size} must be a power of two up to {most}; use {below}.")
        if self.devices * self.tokens_per_device > MAX_TOKENS:
            raise ValueError(
                f"tokens_per_device={self.tokens_per_device} on {self.devices} devices overflows int32; "
                f"use at most {MAX_TOKENS // self.devices}."
            )
        if not isinstance(self.costs, Costs):
            raise TypeError(f"costs={self.costs!r} must be a jaxcp.Costs; make one, or leave it out.")

    def plan(self, lengths: Any) -> Schedule:
        """Plans one step. `lengths` holds the number of tokens in each of its documents."""
        lengths, size = _checked_lengths(lengths), self.ulysses_size
        self._check_fits(max(lengths, default=0))
        ranks, slots, cost_model = self.devices // size, self.tokens_per_device * size, CostModel(self.costs, size)
        grouper = Grouper(ranks, slots, ceil_div(self.min_group, size), cost_model)

        def in_bins_from(least: int) -> Schedule:
            return Schedule(lengths, list(grouper.microbatches(lengths, least)), ranks, slots, cost_model)

        # The greedy search plans one microbatch at a time. If it needs too many, it is repeated with larger bins.
        tries, least = [in_bins_from(1)], power_of_two_from(ceil_div(max(lengths, default=1), slots))
        while len(tries[-1]) > _NEARLY * self._fewest_microbatches(lengths) and (least := 2 * least) <= ranks:
            tries.append(in_bins_from(least))
        return min(tries, key=_with_overhead) if len(tries) > 1 else tries[0]

    def fitted(self, steps: Sequence[Any], longest: int) -> "Scheduler":
        """Returns a scheduler with the `tokens_per_device`, up to this one's, that is fastest for these steps.

        Each of `steps` is a list of lengths. Empty slots cost as much as full ones, so the best size is one whose last
        microbatch is nearly full. `longest` bounds the length of the documents in all steps to come.
        """
        return fitted_with_seconds(self, steps, longest)[0]

    def _fewest_microbatches(self, lengths: list[int]) -> int:
        return ceil_div(sum(lengths), self.devices * self.tokens_per_device)

    def _snug_sizes(self, tokens: int) -> Iterator[int]:
        """Yields round sizes that hold a device's `tokens` in the fewest microbatches, or in one more."""
        fewest = ceil_div(tokens, self.tokens_per_device)
        for size in (ceil_div(tokens, count) for count in (fewest, fewest + 1)):
            step = min(128, max(1, power_of_two_from(size) // 64))
            yield from (size + -size % step + spare * step for spare in (0, 1, 2, 4, 8))

    def _check_fits(self, length: int) -> None:
        if length > self.devices * self.tokens_per_device:
            raise ValueError(
                f"a document of {length} tokens does not fit {self.devices} devices with tokens_per_device="
                f"{self.tokens_per_device}; use at least {ceil_div(length, self.devices)}, or split it."
            )


def fitted_with_seconds(scheduler: Scheduler, steps: Sequence[Any], longest: int) -> tuple[Scheduler, float]:
    """Does the work of `Scheduler.fitted`, and also returns the estimated seconds of `steps` under the result."""
    scheduler._check_fits(longest := checked_count("longest", longest))
    if not all(map(np.ndim, steps)):
        raise TypeError("steps holds a number, but must hold a list of lengths for each step; pass [lengths].")
    steps = [_checked_lengths(lengths) for lengths in steps]
    tokens, longest = max(map(sum, steps), default=0), max([longest, *(max(each, default=0) for each in steps)])
    if not tokens:
        raise ValueError(f"steps={steps!r} has no tokens; give the documents' lengths for each of a few steps.")
    shortest = ceil_div(longest, scheduler.devices)
    sizes = {max(size, shortest) for size in scheduler._snug_sizes(ceil_div(tokens, scheduler.devices))}
    tries = {replace(scheduler, tokens_per_device=min(size, scheduler.tokens_per_device)) for size in sizes}
    cost_model, best = CostModel(scheduler.costs), (math.inf, 0)
    attention = math.fsum(cost_model.attention(length) for lengths in steps for length in lengths) / scheduler.devices

    def least_seconds(each: Scheduler) -> tuple[float, int]:
        microbatches = sum(map(each._fewest_microbatches, steps))
        return attention + microbatches * cost_model.linear(each.tokens_per_device + OVERHEAD), each.tokens_per_device

    for each in sorted(tries, key=least_seconds):
        if _WORTH_TRYING * least_seconds(each)[0] < best[0]:
            seconds = math.fsum(_with_overhead(each.plan(lengths)) for lengths in steps)
            best = min(best, (seconds, each.tokens_per_device))
    return replace(scheduler, tokens_per_device=best[1]), best[0]


def _with_overhead(schedule: Schedule) -> float:
    return schedule.seconds + len(schedule) * CostModel(schedule._cost_model.costs).linear(OVERHEAD)


def _checked_lengths(given: Any) -> list[int]:
    lengths = np.asarray(given)
    if lengths.ndim != 1 or (lengths.size and not np.issubdtype(lengths.dtype, np.integer)):
        raise TypeError(
            f"lengths is {lengths.dtype}{list(lengths.shape)}, but must be whole numbers; give one per document."
        )
    if lengths.min(initial=0) < 0:
        raise ValueError(f"lengths holds {lengths.min()}, but a document has 0 tokens or more; correct it.")
    if lengths.sum(dtype=np.float64) > MAX_TOKENS or len(lengths) > MAX_DOCUMENTS:
        raise ValueError(
            f"lengths has {len(lengths):,} documents of {sum(lengths.tolist()):,} tokens, but a step takes at most "
            f"{MAX_DOCUMENTS:,} and {MAX_TOKENS:,}; plan fewer at a time."
        )
    return lengths.tolist()
