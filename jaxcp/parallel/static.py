"""The static layout: every row is split over the same `parallel.context` devices.

Each kind of layer gets the strategy that sends the least, and one token order serves them all.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import P, lax
from jax.sharding import AbstractMesh, Mesh

from jaxcp._arrays import ceil_div
from jaxcp._errors import InputError
from jaxcp.attn.checks import checked_mask
from jaxcp.attn.orders import CHUNKS_PER_DEVICE, LARGEST_DEALT_TILE, TokenOrder, dealt_tile
from jaxcp.attn.placement import Names, Placement, device_of
from jaxcp.attn.plan import Plan, RowInfo, check_ulysses_size, halo_reach
from jaxcp.attn.strategies.base import Job
from jaxcp.attn.strategies.choice import LATENT_RING, Choice, Problem, choose
from jaxcp.kernels.operation import Replicas
from jaxcp.models.architecture import Architecture
from jaxcp.models.execution import Execution
from jaxcp.models.visibility import CAUSAL, LayerKind, MaskKind
from jaxcp.parallel.batch import Batch, Row, visibility_of
from jaxcp.parallel.config import check_execution_fits
from jaxcp.parallel.kernels import choose_kernels
from jaxcp.parallel.layout import Fetched, Layout, Overrides
from jaxcp.parallel.pipeline import in_parts
from jaxcp.parallel.sharding import TRAINER_AXES, MeshAxes, size_of


class Workload(NamedTuple):
    """A model's attention over rows of `length` on a mesh.

    The trainer, a loaded model and `jaxcp plan` all choose their strategies through it, so they cannot disagree.
    """

    architecture: Architecture
    length: int
    dtype: str
    execution: Execution
    mesh: Mesh | AbstractMesh
    devices_per_host: int  # of those that share a row
    mask_kind: MaskKind = CAUSAL
    axes: MeshAxes = TRAINER_AXES

    @property
    def devices(self) -> int:
        return size_of(self.mesh, self.axes.sequence)

    def problem(self, kind: LayerKind, order: str = "contiguous") -> Problem:
        chunks = CHUNKS_PER_DEVICE.get(order, 2)
        config = self.architecture.attention_config(kind)
        # The tokens per device are exact in contiguous and zigzag order, where the halo relies on them.
        tokens = chunks * ceil_div(self.length, chunks * self.devices)
        mask = checked_mask(self.mask_kind.is_causal, self.mask_kind.window(config.window))
        heads, kv_heads = config.heads_at_once(size_of(self.mesh, self.axes.tensor), self.execution.head_tile)
        return Problem(
            devices=self.devices,
            devices_per_host=self.devices_per_host,
            queries=tokens,
            keys=tokens,
            heads=heads,
            kv_heads=kv_heads,
            width=config.dim + config.value_dim,
            itemsize=jax.numpy.dtype(self.dtype).itemsize,
            halo=halo_reach(mask, RowInfo(order), self.devices, tokens, tokens),
            # FP8 rounds the expanded K and V, so with it those are sent in place of MLA's latent.
            latent_width=None if self.execution.quantize else config.latent_width,
        )

    def choice(self, kind: LayerKind, order: str = "contiguous") -> Choice:
        return choose(self.execution.strategy, self.execution.ulysses_size, self.problem(kind, order), within_host=True)

    def best_order(self, may_deal: bool = True) -> str:
        """Tiles are dealt on the host, so that order serves only batches that are known there."""
        choices = [self.choice(kind) for kind in self.architecture.attention_kinds]
        if not any(choice.needs_balance(self.devices) for choice in choices):
            return "contiguous"
        # Dealt order needs tiles of 512 tokens, since a kernel's tile would span several smaller ones. It also breaks
        # up the chunks that a halo or a recurrence needs.
        has_whole_tiles = dealt_tile(self.length, self.devices) == LARGEST_DEALT_TILE
        needs_chunks = self.architecture.recurrent_layers or any(choice.strategy == "halo" for choice in choices)
        return "dealt" if may_deal and has_whole_tiles and not needs_chunks else "zigzag"


@dataclass(frozen=True, kw_only=True)
class StaticLayout(Layout):
    """A batch is `[rows, slots]`. Its rows are split over `data` and `fsdp`, and its slots over `sequence`."""

    order: str
    problems: dict[LayerKind, Problem]
    choices: dict[LayerKind, Choice]

    @property
    def axis(self) -> Names:
        return self.axes.sequence

    @property
    def batch_spec(self) -> P:
        return P(self.axes.batch, self.axis)

    @property
    def score_spec(self) -> P:
        return P(self.axes.batch + self.axes.pipeline, self.axis)  # each stage scores some of the rows

    @property
    def devices(self) -> int:
        return size_of(self.mesh, self.axis)

    @property
    def has_ring(self) -> bool:
        return any(choice.needs_balance(self.devices) for choice in self.choices.values())

    def fetch(self, row: Callable[[int], Row], batch_size: int) -> Fetched:
        shards: Any = self.batch_sharding.addressable_devices_indices_map((batch_size, self.devices)).values()
        local = np.unique([np.arange(batch_size)[shard[0]] for shard in shards])
        if self.capacity > 1:  # the replicas take the rows in turn, so that the blank ones fill the last microbatches
            replicas = size_of(self.mesh, self.axes.batch)
            replica, place = np.divmod(local, batch_size // replicas)
            local = place * replicas + replica
        batch = self._arranged([row(index) for index in local.tolist()])
        return Fetched(self._on_devices(batch, (batch_size, batch.tokens.array.shape[1])), {})

    def reorder(self, batch: Batch) -> Batch:
        return self._arranged([Row.of(batch, index) for index in range(len(batch.tokens))])

    def _arranged(self, rows: list[Row]) -> Batch:
        batch = Batch.stack(self._for_model(row).whole() for row in rows)
        if self.order == "dealt":
            # The tiles are dealt by their work in the layers that see the most keys.
            kinds = self.architecture.kinds
            kind = "full_attention" if "full_attention" in kinds else kinds[0]
            visibility = visibility_of(batch, np.arange(self.seq_len), self.architecture.local_span)
            mask = visibility.of_layer(kind, self.architecture.window(kind))
            order = TokenOrder.dealt(batch.segment_ids, self.devices, **mask._asdict())
        else:
            order = getattr(TokenOrder, self.order)(batch.tokens.shape[1], self.devices)
        return jax.tree.map(order.reorder, batch, batch.fills)

    def describe_strategy(self) -> str:
        def name(kind: LayerKind) -> str:
            strategy, size = self.choices[kind]
            text = f"{strategy} in groups of {size}" if size else strategy
            return f"{text} for {kind}" if len(self.choices) > 1 else text

        return f"{' and '.join(map(name, self.choices)) or 'no attention'}, in {self.order} order"

    def tokens_at_once(self, batch_size: int) -> float:
        return batch_size * self.seq_len / size_of(self.mesh, self.axes.pool) / self.microbatches

    def scaled_down(self, batch_size: int, tokens_per_device: int) -> Overrides:
        """The length keeps its remainder modulo the devices, so that padding is still tested.

        Each pipeline stage keeps two microbatches.
        """
        replicas = size_of(self.mesh, self.axes.batch)
        length = min(self.seq_len, tokens_per_device * self.devices + self.seq_len % self.devices)
        microbatches = min(self.microbatches, 2 * size_of(self.mesh, self.axes.pipeline))
        rows = min(batch_size, replicas * max(microbatches, 2))
        if rows % (replicas * microbatches):
            rows = replicas * microbatches
        return {
            "data": {"seq_len": length, "batch_size": rows},
            "train": {"microbatches": microbatches},
            "parallel": {"order": self.order, "tokens_per_device": None},
        }

    def variants(self, full_size: Self) -> list[Self]:
        return [replace(self, choices={kind: full_size.choices[kind] for kind in self.choices})]

    def split(self, batch: Batch) -> tuple[Batch, Any]:
        # A pipeline takes all microbatches at once.
        count = 1 if lax.axis_size(self.axes.pipeline) > 1 else self.microbatches
        parts = in_parts(batch, count * self.capacity)
        return parts, count if self.capacity == 1 else self._count_used(parts)

    def plan(self, kind: LayerKind, job: Job) -> Plan:
        choice = self.choices[kind]
        lengths = self.seq_len, self.seq_len
        halo = self.problems[kind].halo
        return Plan(Placement(axis=self.axis), job, choice, lengths, halo, sends_latent=choice.strategy == LATENT_RING)


def static_layout(workload: Workload, order: str = "auto", replicas: Replicas = Replicas()) -> StaticLayout:
    """Chooses the order, and each kind of layer's strategy and kernel. It refuses options that do not fit."""
    architecture, length, dtype, execution, mesh, _, mask_kind, axes = workload
    check_execution_fits(architecture, execution, size_of(mesh, axes.tensor), size_of(mesh, axes.storage))
    if mask_kind.is_tree and execution.strategy == "halo":
        raise InputError(
            "parallel.strategy='halo' fetches only nearby tokens, but where samples share prefixes, a token's prompt "
            "may lie anywhere before it; use parallel.strategy='auto'."
        )
    order = workload.best_order() if order == "auto" else order
    problems = {kind: workload.problem(kind, order) for kind in architecture.attention_kinds}
    for problem in problems.values():
        _check_strategy(execution, problem, order)
    return StaticLayout(
        mesh=mesh,  # type: ignore[arg-type]
        axes=axes,
        architecture=architecture,
        seq_len=length,
        kernels=choose_kernels(architecture, device_of(mesh), dtype, execution, mask_kind.has_ranges, replicas),
        execution=execution,
        mask_kind=mask_kind,
        order=order,
        problems=problems,
        choices={kind: workload.choice(kind, order) for kind in problems},
    )


def _check_strategy(execution: Execution, problem: Problem, order: str) -> None:
    check_ulysses_size(execution.strategy, execution.ulysses_size, problem.devices, section="parallel.")
    if execution.strategy == "halo" and problem.halo is None:
        fault = "needs a window, but some layers have none; use another model"
        if order not in CHUNKS_PER_DEVICE:
            fault = f"needs a token's neighbours in unbroken chunks, not in {order} order; set parallel.order=zigzag"
        raise InputError(f"parallel.strategy='halo' {fault}, or use parallel.strategy='auto'.")
