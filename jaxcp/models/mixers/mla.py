"""Multi-head latent attention (MLA: DeepSeek-V2, arXiv 2405.04434). K and V of all heads come from one small latent.

latent, k_rope = kv_a_proj(x)            [batch, seq, 1, rank] and [batch, seq, 1, rotary_dim]
k_plain, v = kv_b_proj(norm(latent))     [batch, seq, heads, dim - rotary_dim] and [..., value_dim]
k = concatenate(k_plain, rope(k_rope))   all heads share the rotary part
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxcp.attn.kernels.wrappers import Latent
from jaxcp.models.context import Context, Hidden
from jaxcp.models.layers.basic import COLUMN, REPLICATED, ROW, Init, Norm
from jaxcp.models.mixers.attention import AttentionConfig, HeadTile, TiledMixer
from jaxcp.models.mixers.contract import MixerState, StateShape
from jaxcp.ops.linear import PRODUCT

_LATENT_EPSILON = 1e-6  # transformers gives the latents' norms this epsilon, whatever the config says


@dataclass(frozen=True, kw_only=True)
class MlaConfig(AttentionConfig):
    rank: int  # of the latent that K and V are expanded from
    rotary_dim: int
    query_rank: int | None  # of the queries' own latent, if they have one
    is_interleaved: bool  # whether RoPE pairs each dim with the next, and not with the one half a head away

    @property
    def latent_width(self) -> int:
        return self.rank + self.rotary_dim

    @property
    def expanded_width(self) -> int:
        return self.heads * (self.dim - self.rotary_dim + self.value_dim)

    @property
    def projected_width(self) -> int:
        expanded = self.heads * (2 * self.dim + self.value_dim)  # q, k and v
        return (self.query_rank or 0) + self.latent_width + expanded

    @property
    def state_shapes(self) -> dict[str, StateShape]:
        return {
            "latent": StateShape((1, self.rank), is_per_token=True),
            "k_rope": StateShape((1, self.rotary_dim), is_per_token=True),
        }


def latent_state(latent: Array, k_rope: Array) -> MixerState:
    return {"latent": latent, "k_rope": k_rope}


class LatentAttention(TiledMixer):
    config: MlaConfig

    def __init__(self, init: Init, config: MlaConfig) -> None:
        self.config = config
        if config.query_rank:
            self.q_a_proj = init.linear(REPLICATED, config.width, config.query_rank, bias=config.has_qkv_bias)
            self.q_a_layernorm = Norm(config.query_rank, _LATENT_EPSILON)
            self.q_b_proj = init.linear(COLUMN, config.query_rank, config.heads * config.dim)
        else:
            self.q_proj = init.linear(COLUMN, config.width, config.heads * config.dim)
        self.kv_a_proj_with_mqa = init.linear(REPLICATED, config.width, config.latent_width, bias=config.has_qkv_bias)
        self.kv_a_layernorm = Norm(config.rank, _LATENT_EPSILON)
        self.kv_b_proj = init.linear(COLUMN, config.rank, config.expanded_width, takes_fp8=False)
        self.o_proj = init.linear(ROW, config.heads * config.value_dim, config.width, bias=config.has_out_bias)

    def attend(self, x: Hidden, context: Context, tile: HeadTile) -> Hidden:
        config = self.config
        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if config.query_rank else self.q_proj(x)
        q = q.reshape(*x.shape[:2], -1, config.dim)
        q_plain, q_rope = jnp.split(q, [config.dim - config.rotary_dim], axis=-1)
        q = jnp.concatenate([q_plain, self._rotated(q_rope, context)], axis=-1)

        state = self.state(x, context)
        up_projection = self.kv_b_proj.matrix().astype(x.dtype).reshape(config.rank, q.shape[2], -1)
        latent = Latent(state["latent"], state["k_rope"], up_projection)
        # The strategy sends either the expanded heads or the latent, and the compiler removes the one that is unused.
        k, v = checkpoint_name(latent.heads(config.dim), PRODUCT)
        out = context.attention(config, q, k, v, latent=latent)
        return self.o_proj(out.reshape(*x.shape[:2], -1))

    def state(self, x: Hidden, context: Context) -> MixerState:
        latent, k_rope = jnp.split(self.kv_a_proj_with_mqa(x)[:, :, None], [self.config.rank], axis=-1)
        return latent_state(self.kv_a_layernorm(latent), self._rotated(k_rope, context))

    def _rotated(self, x: Array, context: Context) -> Array:
        return context.cos_sin[self.config.kind].apply(x, is_interleaved=self.config.is_interleaved)
