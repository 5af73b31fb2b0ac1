"""The static layout: every row is split over the same `parallel.context` devices.

Each kind of layer gets the strategy that sends the least, and one token order serves them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from jax import Array, P, lax
from jax.sharding import Mesh

from jaxcp._arrays import ceil_div, divisors_of, one_of
from jaxcp._errors import InputError
from jaxcp.attn.masks import Mask
from jaxcp.attn.orders import CHUNKS_PER_DEVICE, LARGEST_DEALT_TILE, TokenOrder, dealt_tile
from jaxcp.attn.placement import Placement
from jaxcp.attn.plan import Plan, RowInfo, halo_reach
from jaxcp.attn.strategies.base import Job
from jaxcp.attn.strategies.choice import LATENT_RING, Choice, Problem, choose
from jaxcp.models.architecture import Architecture
from jaxcp.models.context import LayerKind
from jaxcp.models.execution import Execution
from jaxcp.parallel.batch import Batch, Row
from jaxcp.parallel.kernels import Kernels
from jaxcp.parallel.layout import Fetched, Layout, Overrides, heads_at_once
from jaxcp.parallel.mesh import neighbours_along
from jaxcp.parallel.pipeline import in_parts
from jaxcp.parallel.sharding import DATA, FSDP, MESH_AXES, PIPELINE, SEQUENCE, TENSOR


class Workload(NamedTuple):
    """A model's attention over rows of `length` that `devices` share.

    The trainer and `jaxcp plan` choose their strategies through it, so they cannot disagree. A loaded model takes only
    its token order from it, and leaves the strategy to `attention`.
    """

    architecture: Architecture
    length: int
    dtype: str
    devices: int
    devices_per_host: int
    tensor: int = 1
    quantize: str | None = None
    has_trees: bool = False  # in a tree, a window may reach any earlier index
    head_tile: int | None = None

    def problem(self, kind: LayerKind, order: str = "contiguous") -> Problem:
        architecture, chunks = self.architecture, CHUNKS_PER_DEVICE.get(order, 2)
        config = architecture.attention_config(kind)
        # The tokens per device are exact in contiguous and zigzag order, where the halo relies on them.
        tokens = chunks * ceil_div(self.length, chunks * self.devices)
        mask = Mask(None, 0) if self.has_trees else Mask(*architecture.window(kind) or (None, 0))
        heads, kv_heads = heads_at_once(config, self.tensor, self.head_tile)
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
            latent_width=architecture.mla.width if architecture.mla and not self.quantize else None,
        )

    def choice(
        self, kind: LayerKind, order: str = "contiguous", strategy: str = "auto", ulysses_size: int | None = None
    ) -> Choice:
        return choose(strategy, ulysses_size, self.problem(kind, order), within_host=True)

    def best_order(self, strategy: str = "auto", ulysses_size: int | None = None) -> str:
        choices = [
            self.choice(kind, "contiguous", strategy, ulysses_size) for kind in self.architecture.attention_kinds
        ]
        if not any(choice.needs_balance(self.devices) for choice in choices):
            return "contiguous"
        # Dealt order needs tiles of 512 tokens, since a kernel's tile would span several smaller ones. It also breaks
        # up the chunks that a halo or a recurrence needs.
        has_whole_tiles = dealt_tile(self.length, self.devices) == LARGEST_DEALT_TILE
        needs_chunks = self.architecture.recurrent_layers or any(choice.strategy == "halo" for choice in choices)
        return "dealt" if has_whole_tiles and not needs_chunks else "zigzag"


@dataclass(frozen=True, kw_only=True)
class StaticLayout(Layout):
    """A batch is `[rows, slots]`. Its rows are split over `data` and `fsdp`, and its slots over `sequence`."""

    order: str
    problems: dict[LayerKind, Problem]
    choices: dict[LayerKind, Choice]

    axis: ClassVar = (SEQUENCE,)
    batch_spec: ClassVar = P(MESH_AXES["batch"], MESH_AXES["seq"])
    score_spec: ClassVar = P((*MESH_AXES["batch"], PIPELINE), MESH_AXES["seq"])  # each stage scores some of the rows

    @property
    def devices(self) -> int:
        return self.mesh.shape[SEQUENCE]

    def fetch(self, row: Callable[[int], Row], batch_size: int) -> Fetched:
        sharding, rows = self.batch_sharding, np.arange(batch_size)
        shards: Any = sharding.addressable_devices_indices_map((batch_size, self.devices)).values()
        own = np.unique([rows[shard[0]] for shard in shards])

        def place(x: np.ndarray) -> Array:
            def part(shard: Any) -> np.ndarray:
                return x[:, shard[1]][own.searchsorted(rows[shard[0]])]

            return jax.make_array_from_callback((batch_size, x.shape[1]), sharding, part)

        return Fetched(jax.tree.map(place, self._arranged([row(index) for index in own.tolist()])), {})

    def reorder(self, batch: Batch) -> Batch:
        return self._arranged([Row.of(batch, index) for index in range(len(batch.tokens))])

    def _arranged(self, rows: list[Row]) -> Batch:
        batch = Batch.stack(self._for_model(row).whole() for row in rows)
        if self.order == "dealt":
            # The tiles are dealt by their work in the layers that see the most keys.
            kinds = self.architecture.kinds
            window = self.architecture.window("full_attention" if "full_attention" in kinds else kinds[0])
            mask: dict[str, Any] = {"local_window_size": window}
            if tree := batch.tree:
                index = np.arange(batch.tokens.shape[1])
                mask = {
                    "key_range": (window and index - tree.window, None),
                    "query_range": (None, index + tree.subtree),
                }
            order = TokenOrder.dealt(batch.segment_ids, self.devices, is_causal=True, **mask)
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
        devices = self.mesh.shape[DATA] * self.mesh.shape[FSDP] * self.devices
        return batch_size * self.seq_len / devices / self.microbatches

    def scaled_down(self, batch_size: int, tokens_per_device: int) -> Overrides:
        """The length keeps its remainder modulo the devices, so that padding is still tested.

        Each pipeline stage keeps two microbatches.
        """
        replicas = self.mesh.shape[DATA] * self.mesh.shape[FSDP]
        length = min(self.seq_len, tokens_per_device * self.devices + self.seq_len % self.devices)
        microbatches = min(self.microbatches, 2 * self.mesh.shape[PIPELINE])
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
        count = 1 if lax.axis_size(PIPELINE) > 1 else self.microbatches  # a pipeline takes all microbatches at once
        return in_parts(batch, count), count

    def plan(self, kind: LayerKind, job: Job) -> Plan:
        choice, halo, lengths = self.choices[kind], self.problems[kind].halo, (self.seq_len, self.seq_len)
        return Plan(Placement(axis=self.axis), job, choice, lengths, halo, sends_latent=choice.strategy == LATENT_RING)


def static_layout(
    architecture: Architecture,
    mesh: Mesh,
    execution: Execution,
    length: int,
    dtype: str,
    kernels: Kernels,
    order: str = "auto",
    machines: Sequence[str] | None = None,
    has_trees: bool = False,
) -> StaticLayout:
    """`machines` names the machine of each process, which tells which devices share a host."""
    neighbours, asked = neighbours_along((SEQUENCE,), mesh, machines), (execution.strategy, execution.ulysses_size)
    devices = mesh.shape[SEQUENCE], neighbours, mesh.shape[TENSOR]
    workload = Workload(architecture, length, dtype, *devices, execution.quantize, has_trees, execution.head_tile)
    if has_trees and execution.strategy == "halo":
        raise InputError(
            "parallel.strategy='halo' fetches only nearby tokens, but with data.share_prefixes=true a token's prompt "
            "may lie anywhere before it; use parallel.strategy='auto'."
        )
    order = workload.best_order(*asked) if order == "auto" else order
    problems = {kind: workload.problem(kind, order) for kind in architecture.attention_kinds}
    for problem in problems.values():
        _check_strategy(execution, problem, order)
    return StaticLayout(
        mesh=mesh,
        architecture=architecture,
        seq_len=length,
        kernels=kernels,
        execution=execution,
        has_trees=has_trees,
        order=order,
        problems=problems,
        choices={kind: workload.choice(kind, order, *asked) for kind in problems},
    )


def _check_strategy(execution: Execution, problem: Problem, order: str) -> None:
    strategy, size = execution.strategy, execution.ulysses_size
    if size and strategy != "hierarchical":
        raise InputError(
            f"parallel.ulysses_size={size} has no effect with parallel.strategy={strategy!r}; "
            "use parallel.strategy='hierarchical', or leave it out."
        )
    if size and problem.devices % size:
        raise InputError(
            f"parallel.ulysses_size={size} does not divide parallel.context={problem.devices}; "
            f"use {one_of(divisors_of(problem.devices))}."
        )
    if strategy == "halo" and problem.halo is None:
        fault = "needs a window, but some layers have none; use another model"
        if order not in CHUNKS_PER_DEVICE:
            fault = f"needs a token's neighbours in unbroken chunks, not in {order} order; set parallel.order=zigzag"
        raise InputError(f"parallel.strategy='halo' {fault}, or use parallel.strategy='auto'.")
