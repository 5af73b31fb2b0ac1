"""Runs an attention block a few heads at a time, so that no whole q, k or v exists (Untied Ulysses, arXiv 2602.21196).

Heads do not mix until the output projection, which is a sum over them. So a block's output is the sum of the outputs of
narrower blocks, each of which has a slice of the weights. That is tensor parallelism, with its parts run in turn:

    out = sum(o_proj[tile](attention(q_proj[tile](x), k_proj[tile](x), v_proj[tile](x))) for tile in tiles)

Each tile is rematerialised, but keeps attention's output, so the backward pass repeats only the projections and the
exchanges before the kernel. A KV head whose query heads lie in several tiles is projected in each of them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxcp.attn.strategies.base import SAVED_NAMES
from jaxcp.models.context import Context, Hidden

# Every other weight with a "features" axis has one part for each query head.
_OF_KV_HEADS = "k_proj", "v_proj", "k_norm"


class HeadTile(NamedTuple):
    """Tile number `number` of `count`. Of the two counts, one divides the other."""

    number: Any = 0
    count: int = 1  # type: ignore[assignment]
    kv_heads: int = 1  # in all tiles together

    def of_query_heads(self, x: Array, axis: int) -> Array:
        return self._part(x, axis, self.count)

    def of_kv_heads(self, x: Array, axis: int) -> Array:
        return self._part(x, axis, min(self.count, self.kv_heads))

    def _part(self, x: Array, axis: int, parts: int) -> Array:
        size = x.shape[axis] // parts
        return x if parts == 1 else lax.dynamic_slice_in_dim(x, self.number // (self.count // parts) * size, size, axis)

    def narrowed(self, block: Any) -> Any:
        """Returns an attention block that has only this tile's heads."""

        def narrow(path: Any, variable: nnx.Variable) -> nnx.Variable:
            axes = variable.spec.axes
            if variable.spec.in_partial_sum:
                return jax.tree.map(lambda x: x / self.count, variable)
            if "features" not in axes:
                return variable
            part = self.of_kv_heads if path[0].name in _OF_KV_HEADS else self.of_query_heads
            return jax.tree.map(lambda x: part(x, axes.index("features") - len(axes)), variable)

        return jax.tree.map_with_path(narrow, block, is_leaf=lambda x: isinstance(x, nnx.Variable))


def in_head_tiles(block: Any, x: Hidden, context: Context) -> Hidden:
    """Sums `block.attend` over the tiles of `context.execution.head_tile` query heads."""
    config = block.config
    heads = block.o_proj.kernel.shape[0] // config.value_dim  # tensor parallelism leaves this device fewer than all
    if (count := heads // (context.execution.head_tile or heads)) <= 1:
        return block.attend(x, context, HeadTile())

    def of_tile(number: Array) -> Array:
        tile = HeadTile(number, count, heads * config.kv_heads // config.heads)
        return tile.narrowed(block).attend(x, context, tile)

    keeps_output = jax.checkpoint_policies.save_only_these_names(*SAVED_NAMES)
    of_tile = jax.checkpoint(of_tile, policy=keeps_output, prevent_cse=False)
    return lax.scan(lambda total, number: (total + of_tile(number), None), jnp.zeros_like(x), jnp.arange(count))[0]
