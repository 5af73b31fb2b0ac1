"""Grouped-query attention (GQA). It makes q, k and v, applies RoPE, and hands the attention itself to its `Context`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxcp._arrays import Tree, ceil_div
from jaxcp.attn.strategies.base import SAVED_NAMES
from jaxcp.models.context import Context, Hidden
from jaxcp.models.execution import Execution, Remat
from jaxcp.models.layers.basic import COLUMN, ROW, Init, Linear, Norm, param
from jaxcp.models.mixers.contract import Load, Mixer, MixerConfig, MixerState, StateShape
from jaxcp.models.visibility import LayerKind

REPEATING_ATTENTION: tuple[Remat, ...] = "full", "offload_inputs"  # the others keep its output
_KV_MODULES = "k_proj", "v_proj", "k_norm"  # every other weight with a "features" axis has a part for each query head


class Temperature(NamedTuple):
    """Sharpens attention at far positions. Queries are multiplied by `1 + strength * log(1 + periods passed)`."""

    strength: float
    period: int
    offset: int = 0  # is added to each position

    def apply(self, q: Array, positions: Array) -> Array:
        factor = 1 + self.strength * jnp.log1p(((positions + self.offset) // self.period).astype(jnp.float32))
        return (q * factor[..., None, None]).astype(q.dtype)


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(MixerConfig):
    """All layers of one kind agree in the fields up to `soft_cap`, so one strategy and one kernel serve them."""

    kind: LayerKind
    width: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    window: tuple[int, int] | None
    scale: float | None = None
    soft_cap: float | None = None
    has_rope: bool = True
    has_qkv_bias: bool = False
    has_out_bias: bool = False
    has_qk_norm: bool = False  # whether each head of q and of k has a norm
    is_gated: bool = False  # whether `q_proj` also gives each head a gate, whose sigmoid multiplies the head's output
    has_sinks: bool = False  # whether each head learns one more logit, which takes weight from the keys
    temperature: Temperature | None = None
    computes_kv: bool = True  # if not, it reads the K and V of an earlier layer

    @property
    def split_by_tensor(self) -> dict[str, int]:
        return {"num_key_value_heads": self.kv_heads}

    @property
    def latent_width(self) -> int | None:
        """How many values for each token a ring may send in place of K and V, if they come from a latent."""
        return None

    def heads_at_once(self, tensor: int, head_tile: int | None) -> tuple[int, int]:
        """Returns the query heads and the KV heads in one device's call of attention."""
        heads = min(ceil_div(self.heads, tensor), head_tile or self.heads)
        return heads, ceil_div(heads * self.kv_heads, self.heads)

    @property
    def state_shapes(self) -> dict[str, StateShape]:
        if not self.computes_kv:
            return {}
        limit = self.window[0] if self.window else None
        return {
            "k": StateShape((self.kv_heads, self.dim), is_per_token=True, limit=limit),
            "v": StateShape((self.kv_heads, self.value_dim), is_per_token=True, limit=limit),
        }

    @property
    def pair_flops(self) -> int:
        """The forward pass's FLOPs for one query and one key that it sees."""
        return 2 * self.heads * (self.dim + self.value_dim)

    @property
    def projection_flops(self) -> int:
        """The FLOPs for one token's q, k and v, which tiles of heads compute again."""
        return 2 * self.width * (self.heads * self.dim + self.kv_heads * (self.dim + self.value_dim))

    @property
    def mean_reach(self) -> int | None:
        """How many keys a query sees on average far into a document, or None for all."""
        return self.window and ceil_div(self.window[0] + 1, 2 if self.kind == "chunked_attention" else 1)

    def keys_seen(self, prefixes: Array) -> Array:
        """Returns how many keys each query sees of its prefix, which is its document up to it. Padding has none."""
        if self.window is None:
            return prefixes
        size = self.window[0] + 1
        return jnp.minimum(prefixes, (prefixes - 1) % size + 1 if self.kind == "chunked_attention" else size)

    @property
    def projected_width(self) -> int:
        """The values for each token that the products before attention give."""
        keys_and_values = self.kv_heads * (self.dim + self.value_dim) if self.computes_kv else 0
        return (1 + self.is_gated) * self.heads * self.dim + keys_and_values

    def kept_bytes(self, execution: Execution, itemsize: int) -> int:
        if execution.remat in REPEATING_ATTENTION:
            return 0
        values = self.heads * self.value_dim  # the output
        if execution.remat == "products":
            tiles = ceil_div(self.heads, execution.head_tile or self.heads)
            values += self.projected_width + (tiles - 1) * self.width  # each tile has an output projection
        if execution.remat == "none" and not execution.head_tile:  # q, k and v, q before its norm, and the gate
            values += self.projection_flops // (2 * self.width)
            values += (self.has_qk_norm + self.is_gated) * self.heads * self.dim
        return values * itemsize

    def working_bytes(self, load: Load) -> float:
        """The factors are how many copies are alive. They are fitted to the counts of `benchmarks.plan_memory`."""
        all_heads, _ = self.heads_at_once(load.tensor, None)
        heads, kv_heads = self.heads_at_once(load.tensor, load.execution.head_tile)
        per_token = (7.8 if load.is_split else 6.4) * heads * self.dim * load.itemsize  # q, and others of its size
        if heads < all_heads:  # all tiles share the output and the sums, to which LoRA adds its own
            per_token += (7.4 if load.has_adapters else 4.3) * all_heads * self.value_dim * load.itemsize
        if load.has_ring:  # the running results in float32
            per_token += 0.2 * 4 * heads * self.dim
        elif load.has_fused_kernel:  # dq, dk and dv in float32
            per_token += 0.5 * 4 * (heads + 2 * kv_heads) * self.dim
        return load.tokens * per_token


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

        def narrow(path: jax.tree_util.KeyPath, variable: nnx.Variable) -> nnx.Variable:
            axes = variable.spec.axes
            if variable.spec.in_partial_sum:
                return jax.tree.map(lambda x: x / self.count, variable)
            if "features" not in axes:
                return variable
            part = self.kv_part if path[0].name in _KV_MODULES else self.query_part
            return jax.tree.map(lambda x: part(x, axes.index("features") - len(axes)), variable)

        return jax.tree.map_with_path(narrow, block, is_leaf=lambda x: isinstance(x, nnx.Variable))


class TiledMixer(Mixer):
    """Runs `head_tile` heads at a time, so that no whole q, k or v exists (Untied Ulysses, arXiv 2602.21196).

    Heads do not mix until the output projection, which is a sum over them. So the output is the sum of the outputs of
    narrower blocks, each of which has a slice of the weights. That is tensor parallelism, with its parts run in turn:

        out = sum(o_proj[tile](attention(q_proj[tile](x), k_proj[tile](x), v_proj[tile](x))) for tile in tiles)

    Each tile is rematerialised, but keeps attention's output, so the backward pass repeats only the projections and the
    exchanges before the kernel. A KV head whose query heads lie in several tiles is projected in each of them.
    """

    config: AttentionConfig
    o_proj: Linear

    def attend(self, x: Hidden, context: Context, tile: HeadTile) -> Hidden:
        """Returns the output of the heads whose weights this module holds."""
        raise NotImplementedError

    def state(self, x: Hidden, context: Context) -> MixerState:
        """Returns the state of all heads. Without tiles, the compiler shares its products with those of `attend`."""
        raise NotImplementedError

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, MixerState]:
        out = self._sum_over_tiles(x, context)
        return out, context.keep_state(self.config, self.state(x, context)) if context.keep_state else {}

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


class Attention(TiledMixer):
    """GQA (Ainslie et al. 2023, arXiv 2305.13245): several query heads share each KV head."""

    def __init__(self, init: Init, config: AttentionConfig, make_norm: Callable[[int], Norm]) -> None:
        self.config = config
        q_size = config.heads * config.dim
        kv_size = config.kv_heads * config.dim
        bias = config.has_qkv_bias
        self.q_proj = init.linear(COLUMN, config.width, 2 * q_size if config.is_gated else q_size, bias=bias)
        self.k_proj = init.linear(COLUMN, config.width, kv_size, bias=bias)
        self.v_proj = init.linear(COLUMN, config.width, kv_size, bias=bias)
        self.o_proj = init.linear(ROW, q_size, config.width, bias=config.has_out_bias)
        self.q_norm: Callable[..., Array] | None = make_norm(config.dim) if config.has_qk_norm else None
        self.k_norm: Callable[..., Array] | None = make_norm(config.dim) if config.has_qk_norm else None
        self.sinks = param(init.normal(config.heads), "features") if config.has_sinks else None

    def attend(self, x: Hidden, context: Context, tile: HeadTile) -> Hidden:
        config = self.config
        q = self.heads(self.q_proj(x))
        if config.is_gated:
            q, gate = q[:, :, ::2], q[:, :, 1::2]
        q = self.prepared(q, self.q_norm, context)
        k, v = self.keys_and_values(x, context, tile)
        if config.temperature:
            q = config.temperature.apply(q, context.positions)
        out = context.attention(config, q, k, v, sinks=None if self.sinks is None else self.sinks[...])
        return self.o_proj((out * jax.nn.sigmoid(gate) if config.is_gated else out).reshape(*x.shape[:2], -1))

    def state(self, x: Hidden, context: Context) -> MixerState:
        k, v = self.keys_and_values(x, context, HeadTile())
        return {"k": k, "v": v} if self.config.computes_kv else {}

    def heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, self.config.dim)

    def keys_and_values(self, x: Hidden, context: Context, tile: HeadTile) -> tuple[Array, Array]:
        return self.prepared(self.heads(self.k_proj(x)), self.k_norm, context), self.heads(self.v_proj(x))

    def prepared(self, x: Array, norm: Callable[..., Array] | None, context: Context) -> Array:
        """Applies the norm and RoPE to the heads of q or of k, where the layer has them."""
        x = norm(x) if norm else x
        return context.cos_sin[self.config.kind].apply(x) if self.config.has_rope else x
