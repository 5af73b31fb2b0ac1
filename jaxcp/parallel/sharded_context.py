"""The collectives of the trainer's forward pass. Each is written out, and JAX derives their transposes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import Tree, ceil_div, pad_to_multiple
from jaxcp.attn.orders import CHUNKS_PER_DEVICE, Ordered
from jaxcp.attn.reshard import Reshard
from jaxcp.models.context import Context, LayerKind, RecurrentBlock
from jaxcp.ops.cross_entropy import Head
from jaxcp.ops.deltanet import gated_deltanet
from jaxcp.ops.moe import Expert, routed_experts
from jaxcp.parallel.batch import Batch, TreeLabels
from jaxcp.parallel.fsdp import gather, is_gathered
from jaxcp.parallel.layout import Layout, RowLabels
from jaxcp.parallel.pipeline import through_stages
from jaxcp.parallel.prefetch import scan_prefetching
from jaxcp.parallel.sharding import PIPELINE, TENSOR


@dataclass(frozen=True, kw_only=True)
class ShardedContext(Context):
    """Runs a model on one device of the mesh.

    Tensor parallelism is Megatron's, with its sequence parallelism (Korthikanti et al. 2022, arXiv 2205.05198). Inside
    attention or the MLP, the activations are split by feature. Between the two, they are split by token.
    """

    segment_ids: Ordered
    tree: TreeLabels | None
    layout: Layout
    rows_of_all_stages: Batch
    reshard: Reshard | None  # the way to contiguous order, if a recurrent layer needs one
    schedules: dict[LayerKind, Any]

    def gather(self, module: Tree) -> Tree:
        return gather(module)

    def all_gather(self, x: Array) -> Array:
        if lax.axis_size(TENSOR) == 1:
            return x
        return lax.all_gather(x, TENSOR, axis=1, tiled=True)[:, : self.is_token.shape[1]]

    def reduce_scatter(self, x: Array) -> Array:
        if (devices := lax.axis_size(TENSOR)) == 1:
            return x
        return lax.psum_scatter(pad_to_multiple(x, devices), TENSOR, scatter_dimension=1, tiled=True)

    def mean_over_features(self, x: Array) -> Array:
        return lax.pmean(x, TENSOR)

    def look_up(self, table: Array, ids: Array, rows: int) -> Array:
        """A device gives zeros for the rows that another holds.

        If the table is replicated, only the first device returns rows, so that the sum which follows counts each once.
        """
        first_row = lax.axis_index(TENSOR) * len(table)
        is_own = (ids >= first_row) & (ids < first_row + len(table))
        return jnp.where(is_own[..., None], table.take(ids - first_row, axis=0, mode="clip"), 0)

    def head(self, table: Array, rows: int, soft_cap: float | None) -> Head:
        return Head(table, soft_cap, TENSOR if len(table) < rows else None)

    def attention(self, kind: LayerKind, q: Array, k: Array, v: Array, **options: Any) -> Array:
        labels = RowLabels(self.segment_ids, self.tree, self.positions)
        return self.layout.attention(kind, q, k, v, labels, self.schedules[kind], **options)

    def experts(self, expert: Expert, weights: Any, x: Array, topk_weights: Array, topk_ids: Array) -> Array:
        kernel, group = self.layout.kernels.grouped, self.layout.expert_group
        return routed_experts(expert, weights, x, topk_weights, topk_ids, kernel, group)

    def recurrence(self, block: RecurrentBlock, x: Array) -> Array:
        ids, axis = self.segment_ids, self.layout.axis
        deltanet = partial(gated_deltanet, axis=axis)
        if ids.order.kind in CHUNKS_PER_DEVICE:
            return block(x, partial(self._in_token_order, deltanet, segment_ids=ids))
        if self.reshard is None:  # on one device, every order leaves each document in one piece
            return block(x, partial(deltanet, segment_ids=ids.array))
        # From any other order the whole block moves to contiguous order, since x is narrower than q, k and v.
        deltanet = partial(deltanet, segment_ids=self.reshard.to_contiguous(ids.array))
        return self.reshard.from_contiguous(block(self.reshard.to_contiguous(x), deltanet))

    def stream_in_tiles(self, block: Callable[[Array, Context], Array], x: Array) -> Array:
        """Each device of a tensor group brings its share of a tile's tokens."""
        if not self.execution.mlp_tile:
            return block(x, self)
        devices = lax.axis_size(TENSOR)

        def of_tile(tile: Array) -> Array:
            return block(
                tile, replace(self._with_mlp_tile(None), is_token=jnp.ones((1, devices * tile.shape[1]), bool))
            )

        return self._with_mlp_tile(ceil_div(self.execution.mlp_tile, devices)).in_tiles(of_tile, x)

    def scan_layers(self, x: Array, layers: Sequence[Any]) -> tuple[Array, list[Any]]:
        if lax.axis_size(PIPELINE) == 1:
            return self._scan_own_layers(x, layers)

        def run_stage(x: Array, labels: tuple[Batch, dict[str, Any]]) -> tuple[Array, Any]:
            context = replace(self, shared=labels[1], **describing(labels[0], self.layout, x.dtype))
            return context._scan_own_layers(x, layers)

        labels = self.rows_of_all_stages, lax.all_gather(self.shared, PIPELINE, tiled=True)
        return through_stages(run_stage, x, labels, self.layout.microbatches)

    def _scan_own_layers(self, x: Array, layers: Sequence[Any]) -> tuple[Array, list[Any]]:
        if not (self.execution.prefetch_weights and is_gathered(layers) and len(jax.tree.leaves(layers)[0]) > 1):
            return super().scan_layers(x, layers)
        return scan_prefetching(lambda x, layer: self.run_layers(x, [layer]), x, layers)


def describing(rows: Batch, layout: Layout, dtype: Any) -> dict[str, Any]:
    """The fields of a `ShardedContext` that depend on its rows. They are computed once, for all layers."""
    ids, architecture = rows.segment_ids, layout.architecture
    needs_reshard = architecture.recurrent_layers and ids.order.kind not in CHUNKS_PER_DEVICE
    is_split = lax.axis_size(layout.axis) > 1
    reshard = Reshard.between(ids.order.places, layout.axis) if needs_reshard and is_split else None
    labels = {"segment_ids": ids, "is_token": ids.array >= 0, "tree": rows.tree, "copies": copies_in(rows)}
    cos_sin = architecture.cos_sin(rows.positions.array, None if rows.lengths is None else rows.lengths.array)
    seen = RowLabels(ids, rows.tree, rows.positions.array)
    schedules = {kind: layout.schedules(kind, seen, dtype) for kind in architecture.attention_kinds}
    return labels | {"cos_sin": cos_sin, "positions": rows.positions.array, "reshard": reshard, "schedules": schedules}


def copies_in(rows: Batch) -> Array | None:
    return rows.tree and rows.tree.copies.array
