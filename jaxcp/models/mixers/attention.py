"""Grouped-query attention (GQA).

A block projects its input to q, k and v, applies RoPE, and hands the attention itself to its `Context`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcp.models.context import Context, Hidden
from jaxcp.models.layers.basic import COLUMN, ROW, Init, Norm, param
from jaxcp.models.mixers.head_tiles import HeadTile, in_head_tiles
from jaxcp.models.visibility import LayerKind


class Temperature(NamedTuple):
    """Sharpens attention at far positions. Queries are multiplied by `1 + strength * log(1 + periods passed)`."""

    strength: float
    period: int
    offset: int = 0  # is added to each position

    def apply(self, q: Array, positions: Array) -> Array:
        factor = 1 + self.strength * jnp.log1p(((positions + self.offset) // self.period).astype(jnp.float32))
        return (q * factor[..., None, None]).astype(q.dtype)


class AttentionConfig(NamedTuple):
    kind: LayerKind
    width: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    window: tuple[int, int] | None
    scale: float | None
    soft_cap: float | None
    has_rope: bool = True
    temperature: Temperature | None = None


class Attention(nnx.Module):
    """GQA (Ainslie et al. 2023, arXiv 2305.13245): several query heads share each KV head.

    `qk_norm` makes a norm of a given width, for each head of q and of k. With `is_gated`, `q_proj` also gives a gate
    for each head, and the sigmoid of that gate multiplies the head's output. With `has_sinks`, each head learns one
    more logit for its softmax, which takes weight from the keys and adds no value.
    """

    def __init__(
        self,
        init: Init,
        config: AttentionConfig,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: Callable[[int], Norm] | None = None,
        is_gated: bool = False,
        has_sinks: bool = False,
    ) -> None:
        self.config, self.is_gated = config, is_gated
        width, heads, kv_heads = config.width, config.heads * config.dim, config.kv_heads * config.dim
        self.q_proj = init.linear(COLUMN, width, 2 * heads if is_gated else heads, bias=qkv_bias)
        self.k_proj = init.linear(COLUMN, width, kv_heads, bias=qkv_bias)
        self.v_proj = init.linear(COLUMN, width, kv_heads, bias=qkv_bias)
        self.o_proj = init.linear(ROW, heads, width, bias=out_bias)
        self.q_norm: Any = qk_norm(config.dim) if qk_norm else None
        self.k_norm: Any = qk_norm(config.dim) if qk_norm else None
        self.sinks = param(init.normal(config.heads), "features") if has_sinks else None

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        return in_head_tiles(self, x, context)

    def attend(self, x: Hidden, context: Context, tile: HeadTile) -> Hidden:
        config, q = self.config, self.heads(self.q_proj(x))
        if self.is_gated:
            q, gate = q[:, :, ::2], q[:, :, 1::2]
        q, (k, v) = self.prepared(q, self.q_norm, context), self.keys_and_values(x, context, tile)
        if config.temperature:
            q = config.temperature.apply(q, context.positions)
        options = {"local_window_size": config.window, "scale": config.scale, "logits_soft_cap": config.soft_cap}
        options |= {} if self.sinks is None else {"sinks": self.sinks[...]}
        out = context.attention(config.kind, q, k, v, **options)
        return self.o_proj((out * jax.nn.sigmoid(gate) if self.is_gated else out).reshape(*x.shape[:2], -1))

    def heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, self.config.dim)

    def keys_and_values(self, x: Hidden, context: Context, tile: HeadTile) -> tuple[Array, Array]:
        return self.prepared(self.heads(self.k_proj(x)), self.k_norm, context), self.heads(self.v_proj(x))

    def prepared(self, x: Array, norm: Any, context: Context) -> Array:
        """Applies the norm and RoPE to the heads of q or of k, where the layer has them."""
        x = norm(x) if norm else x
        return context.cos_sin[self.config.kind].apply(x) if self.config.has_rope else x
