"""The layout in which each document has its own group of the data, fsdp and context devices."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, NamedSharding, P, lax
from jax.sharding import Mesh

from jaxcp._arrays import ceil_div
from jaxcp.api.dynamic import call_dynamic
from jaxcp.api.options import Options
from jaxcp.api.ordered import Ordered, TokenOrder
from jaxcp.data.rows import Batch, Row
from jaxcp.kernels.contract import Kernel
from jaxcp.layout.schedule import Microbatch, Schedule, labels_on
from jaxcp.layout.scheduler import Scheduler, seconds_for
from jaxcp.models.architecture import LayerKind
from jaxcp.models.sharding import POOL
from jaxcp.parallel.layout import Fetched, KernelOptions


@dataclass(frozen=True)
class DynamicLayout:
    """A batch is `[microbatches, slots of the pool]`, with room for the most microbatches that a step can need."""

    mesh: Mesh
    kernel_options: KernelOptions
    kernel: Kernel
    schedulers: tuple[Scheduler, ...]  # those that the config allows; the first is in use
    seq_len: int
    mtp_depth: int
    sends_latent: bool  # where there is no all-to-all

    axis: ClassVar = POOL  # the devices that may share a document
    token_spec: ClassVar = P(None, POOL)

    @property
    def scheduler(self) -> Scheduler:
        return self.schedulers[0]

    @property
    def batch_sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, self.token_spec)

    def fitted(self, steps: Sequence[np.ndarray]) -> "DynamicLayout":
        return replace(self, schedulers=(quickest(self.schedulers, steps, self.seq_len),))

    def distribute(self, batch: Batch) -> Batch:
        return self.fetch(partial(Row.of, batch), len(batch.tokens)).batch

    def fetch(self, row: Callable[[int], Row], batch_size: int) -> Fetched:
        """Every host plans the whole step, from its lengths alone, and reads only its own devices' tokens."""
        sharding, devices, slots = self.batch_sharding, self.scheduler.devices, self.scheduler.tokens_per_device
        shards: Any = sharding.addressable_devices_indices_map((1, devices)).values()
        own = np.unique([shard[1].start or 0 for shard in shards])
        schedule, batch = self._arranged([row(index) for index in range(batch_size)], own)

        def place(x: np.ndarray) -> Array:
            def part(shard: Any) -> np.ndarray:
                return x.reshape(len(x), -1, slots)[:, own.searchsorted((shard[1].start or 0) // slots)]

            return jax.make_array_from_callback((len(x), devices * slots), sharding, part)

        return Fetched(jax.tree.map(place, batch), _figures(schedule))

    def reorder(self, batch: Batch) -> Batch:
        rows = [Row.of(batch, index) for index in range(len(batch.tokens))]
        return self._arranged(rows, np.arange(self.scheduler.devices))[1]

    def _arranged(self, rows: list[Row], devices: np.ndarray) -> tuple[Schedule, Batch]:
        scheduler, tokens = self.scheduler, len(rows) * self.seq_len
        schedule = scheduler.plan(np.concatenate([row.documents for row in rows]))
        most = ceil_div(2 * tokens, scheduler.devices * scheduler.tokens_per_device)  # all but one are over half full
        places, _, ids = labels_on(schedule, devices, most)
        order = TokenOrder(places, "dynamic", scheduler.devices, tokens)
        batch = _read([row.looking_ahead(self.mtp_depth) for row in rows], places)._replace(segment_ids=ids)
        return schedule, jax.tree.map(lambda x: Ordered(x, order), batch)

    def microbatches_in(self, batch: Batch) -> Array:
        """On one device's shards."""
        is_used = (batch.segment_ids.array >= 0).any(1)
        return lax.pmax(jnp.max(jnp.arange(len(is_used)) + 1, where=is_used, initial=0), POOL)

    def attend(self, ids: Ordered, _: LayerKind, q: Array, k: Array, v: Array, **of_layer: Any) -> Array:
        """On one device's shards."""
        microbatch = Microbatch(ids.order.places, None, ids.array, self.scheduler.devices, self.scheduler.ulysses_size)
        options = Options(axis=POOL, is_causal=True, **of_layer, **self.kernel_options._asdict())
        return call_dynamic(q, k, v, microbatch, options if self.sends_latent else replace(options, latent=None))

    def describe_strategy(self) -> str:
        is_latent = self.sends_latent and self.scheduler.ulysses_size == 1
        return describe(self.scheduler) + ", sending the latent" * is_latent


def quickest(schedulers: Sequence[Scheduler], steps: Sequence[np.ndarray], longest: int) -> Scheduler:
    fitted = (scheduler.fitted(steps, longest) for scheduler in schedulers)
    return min(fitted, key=lambda scheduler: seconds_for(scheduler, steps))


def describe(scheduler: Scheduler) -> str:
    least, size = max(scheduler.min_group, scheduler.ulysses_size), scheduler.ulysses_size
    sizes = f"{least} to " * (least < scheduler.devices) + str(scheduler.devices)
    trades = f", with an all-to-all in each {size}" * (size > 1)
    return f"dynamic, in groups of {sizes}{trades}, and {scheduler.tokens_per_device:,} tokens a device"


def _read(rows: list[Row], places: np.ndarray) -> Batch:
    """The tokens at these places among the rows' documents laid end to end."""
    starts = np.cumsum([0, *(row.documents.sum() for row in rows)])
    slots = np.argsort(places, axis=None, kind="stable")
    wanted = places.ravel()[slots]
    bounds = wanted.searchsorted(starts)
    parts = [row.at(wanted[bounds[index] : bounds[index + 1]] - starts[index]) for index, row in enumerate(rows)]

    def spread(fill: int, *of_rows: np.ndarray) -> np.ndarray:
        x = np.full(places.size, fill, of_rows[0].dtype)
        x[slots[bounds[0] :]] = np.concatenate(of_rows)
        return x.reshape(places.shape)

    return jax.tree.map(spread, parts[0].fills, *parts)


def _figures(schedule: Schedule) -> dict[str, Any]:
    sizes = Counter(group.size for group in schedule.groups if group)
    return {
        "microbatches": len(schedule),
        "group_sizes": {str(size): sizes[size] for size in sorted(sizes)},
        "imbalance": schedule.imbalance,
        "padding": schedule.padding,
    }
