"""Runs an attention block a few heads at a time, so that no whole q, k or v exists (Untied Ulysses, arXiv 2602.21196).

Heads do not mix until the output projection, which is a sum over them. So a block's output is the sum of the outputs of
narrower blocks, each of which has a slice of the weights. That is tensor parallelism, with its parts run in turn:

    out = sum(o_proj[tile](attention(q_proj[tile](x), k_proj[tile](x), v_proj[tile](x))) for tile in tiles)

Each tile is rematerialised, but keeps attention's output, so the backward pass repeats only the projections and the
exchanges before the kernel. A KV head whose query heads lie in several tiles is projected in each of them.
"""

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxcp._arrays import Tree
from jaxcp.attn.strategies.base import SAVED_NAMES
from jaxcp.models.context import Context, Hidden
from jaxcp.models.layers.basic import Linear
from jaxcp.models.mixers.contract import Mixer, MixerState

if TYPE_CHECKING:
    from jaxcp.models.mixers.attention import AttentionConfig

# Every other weight with a "features" axis has one part for each query head.
_KV_MODULES = "k_proj", "v_proj", "k_norm"


class HeadTile(NamedTuple):
    """Tile number `number` of `count`. Of the two counts, one divides the other."""

    number: Array | int = 0
    count: int = 1  # type: ignore[assignment]
    kv_heads: int = 1  # in all tiles together

    def query_part(self, x: Array, axis: int) -> Array:
        return self._part(x, axis, self.count)

    def kv_part(self, x: Array, axis: int) -> Array:
        return self._part(x, axis, min(self.count, self.kv_heads))

    def _part(self, x: Array, axis: int, parts: int) -> Array:
        size = x.shape[axis] // parts
        return x if parts == 1 else lax.dynamic_slice_in_dim(x, self.number // (self.count // parts) * size, size, axis)

    def narrowed(self, block: Tree) -> Tree:
        """Returns an attention block that has only this tile's heads."""

        def narrow(path: Any, variable: nnx.Variable) -> nnx.Variable:
            axes = variable.spec.axes
            if variable.spec.in_partial_sum:
                return jax.tree.map(lambda x: x / self.count, variable)
            if "features" not in axes:
                return variable
            part = self.kv_part if path[0].name in _KV_MODULES else self.query_part
            return jax.tree.map(lambda x: part(x, axes.index("features") - len(axes)), variable)

        return jax.tree.map_with_path(narrow, block, is_leaf=lambda x: isinstance(x, nnx.Variable))


class TiledMixer(Mixer):
    """A mixer whose heads do not meet before `o_proj`. It takes `context.execution.head_tile` of them at a time."""

    config: "AttentionConfig"
    o_proj: Linear

    def attend(self, x: Hidden, context: Context, tile: HeadTile) -> Hidden:
        """Returns the output of the heads whose weights this module holds."""
        raise NotImplementedError

    def state(self, x: Hidden, context: Context) -> MixerState:
        """Returns the state of all heads. Without tiles, the compiler shares its products with those of `attend`."""
        raise NotImplementedError

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, MixerState]:
        return self._sum_over_tiles(x, context), self.state(x, context) if context.keeps_states else {}

    def _sum_over_tiles(self, x: Hidden, context: Context) -> Hidden:
        config = self.config
        heads = self.o_proj.kernel.shape[0] // config.value_dim  # tensor parallelism leaves a device fewer than all
        count = heads // (context.execution.head_tile or heads)
        if count <= 1:
            return self.attend(x, context, HeadTile())

        @partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names(*SAVED_NAMES), prevent_cse=False)
        def attend_tile(number: Array) -> Array:
            tile = HeadTile(number, count, heads * config.kv_heads // config.heads)
            return tile.narrowed(self).attend(x, context, tile)

        out, _ = lax.scan(lambda out, number: (out + attend_tile(number), None), jnp.zeros_like(x), jnp.arange(count))
        return out
