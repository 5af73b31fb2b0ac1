"""Multi-head latent attention (MLA)."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx

from jaxcp.attn.kernels.wrappers import Latent
from jaxcp.models.context import Context, Hidden
from jaxcp.models.layers.basic import COLUMN, REPLICATED, ROW, Init, Norm
from jaxcp.models.mixers.attention import AttentionConfig
from jaxcp.models.mixers.head_tiles import HeadTile, in_head_tiles

_LATENT_EPSILON = 1e-6  # transformers gives the latents' norms this epsilon, whatever the config says


class MlaConfig(NamedTuple):
    rank: int  # of the latent that K and V are expanded from
    rotary_dim: int
    query_rank: int | None  # of the queries' own latent, if they have one
    is_interleaved: bool  # whether RoPE pairs each dim with the next, and not with the one half a head away

    @property
    def width(self) -> int:
        """The values that stand for one token's keys and values."""
        return self.rank + self.rotary_dim


class LatentAttention(nnx.Module):
    """MLA (DeepSeek-V2, arXiv 2405.04434): the keys and values of all heads are expanded from one small latent.

    latent, k_rope = kv_a_proj(x)            [batch, seq, 1, rank] and [batch, seq, 1, rotary_dim]
    k_plain, v = kv_b_proj(norm(latent))     [batch, seq, heads, dim - rotary_dim] and [..., value_dim]
    k = concatenate(k_plain, rope(k_rope))   all heads share the rotary part
    """

    def __init__(self, init: Init, config: AttentionConfig, mla: MlaConfig, *, bias: bool) -> None:
        self.config, self.mla = config, mla
        width, heads = config.width, config.heads
        if mla.query_rank:
            self.q_a_proj = init.linear(REPLICATED, width, mla.query_rank, bias=bias)
            self.q_a_layernorm = Norm(mla.query_rank, _LATENT_EPSILON)
            self.q_b_proj = init.linear(COLUMN, mla.query_rank, heads * config.dim)
        else:
            self.q_proj = init.linear(COLUMN, width, heads * config.dim)
        self.kv_a_proj_with_mqa = init.linear(REPLICATED, width, mla.width, bias=bias)
        self.kv_a_layernorm = Norm(mla.rank, _LATENT_EPSILON)
        self.kv_b_proj = init.linear(COLUMN, mla.rank, heads * (config.dim - mla.rotary_dim + config.value_dim))
        self.o_proj = init.linear(ROW, heads * config.value_dim, width, bias=bias)

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        return in_head_tiles(self, x, context)

    def attend(self, x: Hidden, context: Context, tile: HeadTile) -> Hidden:
        config, mla, tokens = self.config, self.mla, x.shape[:2]

        rope = partial(context.cos_sin[config.kind].apply, is_interleaved=mla.is_interleaved)
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if mla.query_rank else self.q_proj(x)
        q_plain, q_rope = jnp.split(q.reshape(*tokens, -1, config.dim), [config.dim - mla.rotary_dim], axis=-1)
        q = jnp.concatenate([q_plain, rope(q_rope)], axis=-1)

        compressed, k_rope = jnp.split(self.kv_a_proj_with_mqa(x)[:, :, None], [mla.rank], axis=-1)
        up_projection = self.kv_b_proj.matrix().astype(x.dtype).reshape(mla.rank, q.shape[2], -1)
        latent = Latent(self.kv_a_layernorm(compressed), rope(k_rope), up_projection)
        # The strategy sends either the expanded heads or the latent, and the compiler removes the one that is unused.
        out = context.attention(config.kind, q, *latent.heads(config.dim), scale=config.scale, latent=latent)
        return self.o_proj(out.reshape(*tokens, -1))
