"""The collectives of the forward pass, on any mesh. Each is written out, and JAX derives their transposes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout as MemoryLayout
from jax.experimental.layout import with_layout_constraint
from jax.typing import DTypeLike

from jaxcp._arrays import Tree, ceil_div, pad_to_multiple
from jaxcp.attn.checks import Options, checked_scoring
from jaxcp.attn.kernels.wrappers import Latent
from jaxcp.attn.orders import CHUNKS_PER_DEVICE, Ordered, TokenOrder
from jaxcp.attn.placement import Names
from jaxcp.attn.plan import Plan
from jaxcp.attn.reshard import Reshard
from jaxcp.attn.run import Operands, TokenInfo, run, schedules_for
from jaxcp.attn.strategies.base import Job
from jaxcp.models.context import Context, RecurrentBlock
from jaxcp.models.execution import KEEPING_PRODUCTS
from jaxcp.models.mixers.attention import AttentionConfig
from jaxcp.models.mixers.contract import MixerState
from jaxcp.models.visibility import LayerKind, Visibility
from jaxcp.ops.deltanet import gated_deltanet
from jaxcp.ops.head import Head
from jaxcp.ops.moe import Expert, routed_experts
from jaxcp.parallel.batch import Batch, visibility_of, without_order
from jaxcp.parallel.fsdp import gather, is_gathered
from jaxcp.parallel.layout import Layout
from jaxcp.parallel.pipeline import through_stages
from jaxcp.parallel.prefetch import scan_prefetching
from jaxcp.parallel.sharding import SEQUENCE


@dataclass(frozen=True)
class LayerAttention:
    """What all attention layers of one kind share on the same rows, with the strategy and kernel of their layout."""

    plan: Plan
    queries: TokenInfo
    keys: TokenInfo
    schedules: Any = None  # the kernel's lists of live tiles

    @classmethod
    def without_schedules(cls, layout: Layout, kind: LayerKind, segment_ids: Array, visibility: Visibility) -> Self:
        config = layout.architecture.attention_config(kind)
        mask = visibility.of_layer(kind, config.window)
        options = Options(
            is_causal=mask.is_causal,
            local_window_size=mask.local_window_size,
            scale=config.scale,
            logits_soft_cap=config.soft_cap,
            quantize=layout.execution.quantize,
        )
        scoring = checked_scoring(options, config.dim)
        # A NaN on padding spoils a train step anyway, through the weights' gradients. Under FP8, any value there
        # could set a scale.
        clears_padding = not layout.is_in_train_step or scoring.fp8
        job = Job(layout.axis, layout.kernels.attention(kind), scoring, clears_padding)
        plan = layout.plan(kind, job)
        queries = TokenInfo(segment_ids, visibility.indices, **mask.key_range._asdict())
        keys = TokenInfo(segment_ids, visibility.indices, **mask.query_range._asdict())
        return cls(plan, queries, keys)

    @classmethod
    def of(cls, layout: Layout, kind: LayerKind, segment_ids: Array, visibility: Visibility, dtype: DTypeLike) -> Self:
        layer = cls.without_schedules(layout, kind, segment_ids, visibility)
        config = layout.architecture.attention_config(kind)
        heads, kv_heads = config.heads_at_once(layout.tensor, layout.execution.head_tile)
        shapes = (heads, config.dim), (kv_heads, config.dim), (kv_heads, config.value_dim)
        q, k, v = (jnp.zeros((*segment_ids.shape, *shape), dtype) for shape in shapes)
        return replace(layer, schedules=schedules_for(layer.plan, Operands(q, k, v, layer.queries, layer.keys)))


def local_rows(table: Array, ids: Array, axes: Names) -> Array:
    """Looks up `ids` in a table that `axes` may split. A device gives zeros for the rows that another holds.

    If the table is replicated, only the first device returns rows, so that the sum which follows counts each once.
    """
    first_row = lax.axis_index(axes) * len(table)
    is_local = (ids >= first_row) & (ids < first_row + len(table))
    return jnp.where(is_local[..., None], table.take(ids - first_row, axis=0, mode="clip"), 0)


@dataclass(frozen=True, kw_only=True)
class ShardedContext(Context):
    """Runs a model on one device of the mesh.

    Tensor parallelism is Megatron's, with its sequence parallelism (Korthikanti et al. 2022, arXiv 2205.05198). Inside
    attention or the MLP, the activations are split by feature. Between the two, they are split by token.
    """

    layout: Layout
    order: TokenOrder
    attention_by_kind: dict[LayerKind, LayerAttention]
    reshard: Reshard | None  # the way to contiguous order, if a recurrent layer needs one
    rows_of_all_stages: Batch

    @classmethod
    def of(cls, layout: Layout, rows: Batch, rows_of_all_stages: Batch, dtype: DTypeLike) -> Self:
        """Computes all that depends on the rows once, for all layers."""
        architecture = layout.architecture
        order = rows.segment_ids.order
        arrays = without_order(rows)
        visibility = visibility_of(arrays, order.places, architecture.local_span)
        has_broken_chunks = order.kind not in CHUNKS_PER_DEVICE and lax.axis_size(layout.axis) > 1
        needs_reshard = architecture.recurrent_layers and has_broken_chunks
        return cls(
            cos_sin=architecture.cos_sin(arrays.positions, arrays.lengths),
            segment_ids=arrays.segment_ids,
            is_token=arrays.segment_ids >= 0,
            positions=arrays.positions,
            copies=arrays.copies,
            execution=layout.execution,
            unrolls_layers=layout.unrolls_layers,
            layout=layout,
            order=order,
            attention_by_kind={
                kind: LayerAttention.of(layout, kind, arrays.segment_ids, visibility, dtype)
                for kind in architecture.attention_kinds
            },
            reshard=Reshard.between(order.places, layout.axis) if needs_reshard else None,
            rows_of_all_stages=rows_of_all_stages,
        )

    def gather(self, module: Tree) -> Tree:
        return gather(module)

    def all_gather(self, x: Array) -> Array:
        if self.layout.tensor == 1:
            return x
        return lax.all_gather(x, self.layout.axes.tensor, axis=1, tiled=True)[:, : self.is_token.shape[1]]

    def reduce_scatter(self, x: Array) -> Array:
        if self.layout.tensor == 1:
            return x
        padded = pad_to_multiple(x, self.layout.tensor)
        return lax.psum_scatter(padded, self.layout.axes.tensor, scatter_dimension=1, tiled=True)

    def as_partial_sum(self, x: Array) -> Array:
        return jnp.where(lax.axis_index(self.layout.axes.tensor) == 0, x, 0)

    def mean_over_features(self, x: Array) -> Array:
        return lax.pmean(x, self.layout.axes.tensor)

    def look_up(self, table: Array, ids: Array, rows: int) -> Array:
        return local_rows(table, ids, self.layout.axes.tensor)

    def head(self, table: Array, rows: int, soft_cap: float | None) -> Head:
        return Head(table, soft_cap, self.layout.axes.tensor if len(table) < rows else ())

    def attention(
        self,
        config: AttentionConfig,
        q: Array,
        k: Array,
        v: Array,
        *,
        sinks: Array | None = None,
        latent: Latent | None = None,
    ) -> Array:
        layer = self.attention_by_kind[config.kind]
        operands = Operands(q, k, v, layer.queries, layer.keys, sinks=sinks, schedules=layer.schedules)
        if latent and layer.plan.sends_latent:
            operands = operands._replace(k=latent.values, v=latent.shared, expansion=latent.expansion)
        return run(layer.plan, operands).out

    def experts(self, expert: Expert, weights: Any, x: Array, topk_weights: Array, topk_ids: Array) -> Array:
        run = partial(routed_experts, kernel=self.layout.kernels.grouped, group=self.layout.expert_group)
        remat = self.execution.remat
        # A norm after the experts makes `layer` run them again. That run keeps its products, or there would be a third.
        runs_again = remat == "layer" and self.layout.architecture.layer_norms.after_mlp is not None
        keeps_products = remat in KEEPING_PRODUCTS or runs_again
        return run(expert, weights, x, topk_weights, topk_ids, keeps_products=keeps_products)

    def recurrence(self, block: RecurrentBlock, x: Array) -> tuple[Array, MixerState]:
        axis = self.layout.axis or SEQUENCE  # without a mesh, any name serves
        deltanet = partial(gated_deltanet, axis=axis, implementation=self.layout.kernels.delta_rule)

        def in_order(*arrays: Array, return_state: bool, **options: Any) -> Any:
            ordered = (Ordered(array, self.order) for array in arrays)
            ids = Ordered(self.segment_ids, self.order)
            result = deltanet(*ordered, segment_ids=ids, return_state=return_state, **options)
            return (result[0].array, result[1]) if return_state else result.array

        if self.order.kind in CHUNKS_PER_DEVICE:
            return block(x, in_order)
        if self.reshard is None:  # on one device, every order leaves each document in one piece
            return block(x, partial(deltanet, segment_ids=self.segment_ids))
        # From any other order the whole block moves to contiguous order, since x is narrower than q, k and v.
        contiguous = partial(deltanet, segment_ids=self.reshard.to_contiguous(self.segment_ids))
        out, state = block(self.reshard.to_contiguous(x), contiguous)
        return self.reshard.from_contiguous(out), state

    def stream_in_tiles(self, block: Callable[[Array, Context], Array], x: Array) -> Array:
        """Each device of a tensor group brings its share of a tile's tokens."""
        if not self.execution.mlp_tile:
            return block(x, self)
        devices = self.layout.tensor

        def run_tile(tile: Array) -> Array:
            is_token = jnp.ones((1, devices * tile.shape[1]), bool)
            return block(tile, replace(self._with_mlp_tile(None), is_token=is_token))

        return self._with_mlp_tile(ceil_div(self.execution.mlp_tile, devices)).in_tiles(run_tile, x)

    def scan_layers(self, x: Array, layers: Sequence[Any]) -> tuple[Array, list[Any]]:
        axis = self.layout.axes.pipeline
        if lax.axis_size(axis) == 1:
            return self._scan_local_layers(x, layers)
        assert not self.keep_state, "a pipeline sums its layers' byproducts over the microbatches"

        def run_stage(x: Array, labels: tuple[Batch, dict[str, Any]]) -> tuple[Array, Any]:
            rows, shared = labels
            context = ShardedContext.of(self.layout, rows, self.rows_of_all_stages, x.dtype)
            return replace(context, shared=shared)._scan_local_layers(x, layers)

        labels = self.rows_of_all_stages, lax.all_gather(self.shared, axis, tiled=True)
        return through_stages(run_stage, x, labels, self.layout.microbatches, axis)

    def _scan_local_layers(self, x: Array, layers: Sequence[Any]) -> tuple[Array, list[Any]]:
        if self.unrolls_layers:  # with no loop to fix it, XLA may store the whole residual stream transposed
            x = with_layout_constraint(x, MemoryLayout(major_to_minor=tuple(range(x.ndim))))
        if not (self.execution.prefetch_weights and is_gathered(layers) and len(jax.tree.leaves(layers)[0]) > 1):
            return super().scan_layers(x, layers)
        return scan_prefetching(lambda x, layer: self.run_layers(x, [layer]), x, layers, self.unrolls_layers)
