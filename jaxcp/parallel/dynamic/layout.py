"""The dynamic layout: each document gets its own group from a pool of the `data`, `fsdp` and `sequence` devices."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np
from jax import P

from jaxcp._arrays import ceil_div
from jaxcp.attn.orders import Ordered, TokenOrder
from jaxcp.attn.placement import Placement
from jaxcp.attn.plan import Plan
from jaxcp.attn.strategies.base import Job
from jaxcp.attn.strategies.choice import Choice
from jaxcp.models.visibility import LayerKind
from jaxcp.parallel.batch import Batch, Row
from jaxcp.parallel.dynamic.attention import ANY_LENGTHS
from jaxcp.parallel.dynamic.scheduler import Schedule, Scheduler, fitted_with_seconds, labels_on
from jaxcp.parallel.layout import DocumentLengths, Fetched, Layout, Overrides
from jaxcp.parallel.pipeline import in_parts

# A layout is fitted to the run's first steps: as many as hold this many documents, within these bounds.
_SAMPLE_DOCUMENTS, _FEWEST_SAMPLE_STEPS, _MOST_SAMPLE_STEPS = 2000, 2, 16


@dataclass(frozen=True, kw_only=True)
class DynamicLayout(Layout):
    """A batch is `[microbatches, slots of the pool]`, with room for the most microbatches that any step can need."""

    schedulers: tuple[Scheduler, ...]  # all that the config allows; the first is in use
    may_send_latent: bool  # whether MLA's latent travels in place of K and V, unless an all-to-all needs the heads

    @property
    def axis(self) -> tuple[str, ...]:
        return self.axes.pool

    @property
    def batch_spec(self) -> P:
        return P(None, self.axis)

    @property
    def scheduler(self) -> Scheduler:
        return self.schedulers[0]

    @property
    def has_ring(self) -> bool:
        return self.scheduler.ulysses_size < self.scheduler.devices

    @property
    def sends_latent(self) -> bool:
        return self.may_send_latent and self.scheduler.ulysses_size == 1 < self.scheduler.devices

    def fitted(self, documents: DocumentLengths) -> Self:
        return replace(self, schedulers=(quickest(self.schedulers, documents, self.seq_len),))

    def following(self, student: Self) -> Self:
        return replace(super().following(student), schedulers=student.schedulers)

    def fetch(self, row: Callable[[int], Row], batch_size: int) -> Fetched:
        """Every host plans the whole step from the documents' lengths, and all arrive at the same plan."""
        devices = self.scheduler.devices
        shards: Any = self.batch_sharding.addressable_devices_indices_map((1, devices)).values()
        local = np.unique([shard[1].start or 0 for shard in shards])
        schedule, batch = self._arranged([row(index) for index in range(batch_size)], local)
        shape = len(batch.tokens.array), devices * self.scheduler.tokens_per_device
        return Fetched(self._on_devices(batch, shape), _metrics(schedule))

    def reorder(self, batch: Batch) -> Batch:
        rows = [Row.of(batch, index) for index in range(len(batch.tokens))]
        return self._arranged(rows, np.arange(self.scheduler.devices))[1]

    def _arranged(self, rows: list[Row], devices: np.ndarray) -> tuple[Schedule, Batch]:
        scheduler, tokens = self.scheduler, len(rows) * self.seq_len
        schedule = scheduler.plan(np.concatenate([row.documents for row in rows]))
        indices, _, ids = labels_on(schedule, devices, self.most_microbatches(len(rows)))
        order = TokenOrder(indices, "dynamic", scheduler.devices, tokens)
        batch = _read(list(map(self._for_model, rows)), indices)
        return schedule, jax.tree.map(lambda x: Ordered(x, order), batch._replace(segment_ids=ids))

    def describe_strategy(self) -> str:
        return describe(self.scheduler) + (", sending the latent" if self.sends_latent else "")

    def tokens_at_once(self, batch_size: int) -> float:
        return self.scheduler.tokens_per_device

    def most_microbatches(self, batch_size: int) -> int:
        """All microbatches but the last are over half full, which bounds their number."""
        return ceil_div(2 * batch_size * self.seq_len, self.scheduler.devices * self.scheduler.tokens_per_device)

    def scaled_down(self, batch_size: int, tokens_per_device: int) -> Overrides:
        """A row still needs as many devices as at full size, and the rows hold at most twice what the pool holds."""
        budget = min(self.scheduler.tokens_per_device, tokens_per_device)
        length = max(2, self.seq_len * budget // self.scheduler.tokens_per_device)
        return {
            "data": {"seq_len": length, "batch_size": min(batch_size, 2 * self.scheduler.devices * budget // length)},
            "train": {"microbatches": None},
            "parallel": {"tokens_per_device": budget},
        }

    def variants(self, full_size: Self) -> list[Self]:
        """The data decides which scheduler a run takes, so each of them is a variant."""
        return [replace(self, schedulers=(each,)) for each in self.schedulers]

    def split(self, batch: Batch) -> tuple[Batch, Any]:
        parts = in_parts(batch, len(batch.tokens.array))
        return parts, self._count_used(parts)

    def plan(self, kind: LayerKind, job: Job) -> Plan:
        choice = Choice("dynamic", self.scheduler.ulysses_size)
        return Plan(Placement(axis=self.axis), job, choice, ANY_LENGTHS, sends_latent=self.sends_latent)


def quickest(schedulers: Sequence[Scheduler], documents: DocumentLengths, longest: int) -> Scheduler:
    """Fits each scheduler to the run's first steps, and returns the quickest. So a resumed run finds the same one."""
    steps: list[np.ndarray] = []
    while len(steps) < _FEWEST_SAMPLE_STEPS or (
        len(steps) < _MOST_SAMPLE_STEPS and sum(map(len, steps)) < _SAMPLE_DOCUMENTS
    ):
        steps.append(np.concatenate(documents(len(steps) + 1)))
    return min((fitted_with_seconds(each, steps, longest) for each in schedulers), key=lambda each: each[1])[0]


def describe(scheduler: Scheduler) -> str:
    least, size = max(scheduler.min_group, scheduler.ulysses_size), scheduler.ulysses_size
    sizes = f"{least} to {scheduler.devices}" if least < scheduler.devices else scheduler.devices
    all_to_all = f", with an all-to-all in each {size}" if size > 1 else ""
    return f"dynamic, in groups of {sizes}{all_to_all}, and {scheduler.tokens_per_device:,} tokens a device"


def _read(rows: list[Row], indices: np.ndarray) -> Batch:
    """Reads the tokens that have these indices among the rows' documents, laid end to end."""
    starts = np.cumsum([0, *(row.documents.sum() for row in rows)])
    slots = np.argsort(indices, axis=None, kind="stable")
    wanted = indices.ravel()[slots]
    bounds = wanted.searchsorted(starts)
    parts = [row.at(wanted[bounds[index] : bounds[index + 1]] - starts[index]) for index, row in enumerate(rows)]

    def spread(fill: int, *by_row: np.ndarray) -> np.ndarray:
        x = np.full(indices.size, fill, by_row[0].dtype)
        x[slots[bounds[0] :]] = np.concatenate(by_row)
        return x.reshape(indices.shape)

    return jax.tree.map(spread, parts[0].fills, *parts)


def _metrics(schedule: Schedule) -> dict[str, Any]:
    sizes = Counter(group.size for group in schedule.groups if group)
    return {
        "microbatches": len(schedule),
        "group_sizes": {str(size): sizes[size] for size in sorted(sizes)},
        "imbalance": schedule.imbalance,
        "padding": schedule.padding,
    }
