"""Attention blocks, under transformers' names."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcp.kernels.latent import Latent
from jaxcp.models.architecture import Architecture, LatentSizes, LayerKind
from jaxcp.models.context import Context, Hidden
from jaxcp.models.parts import Norm, Parts

_LATENT_EPSILON = 1e-6  # transformers does not give these norms the config's


class SelfAttention(nnx.Module):
    def __init__(self, architecture: Architecture, kind: LayerKind, parts: Parts) -> None:
        width, self.dim, traits = architecture.hidden_size, architecture.dim, architecture.traits
        self.kind, self.window, self.is_gated = kind, architecture.window(kind), traits.has_attention_gate
        self.scale, self.soft_cap = traits.attention_scale, traits.attention_cap
        self.q_proj = parts.linear("q_proj", width, architecture.num_attention_heads * self.dim * (1 + self.is_gated))
        self.k_proj = parts.linear("k_proj", width, architecture.key_heads * self.dim)
        self.v_proj = parts.linear("v_proj", width, architecture.key_heads * self.dim)
        self.o_proj = parts.linear("o_proj", architecture.num_attention_heads * self.dim, width)
        self.q_norm, self.k_norm = (parts.norm(self.dim) if traits.has_qk_norm else None for _ in "qk")

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        tokens = x.shape[:2]
        q, k, v = (project(x).reshape(*tokens, -1, self.dim) for project in (self.q_proj, self.k_proj, self.v_proj))
        if self.is_gated:
            q, gate = q[:, :, ::2], q[:, :, 1::2]
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if turns := context.turns.get(self.kind):
            q, k = turns.apply(q), turns.apply(k)
        options = {"local_window_size": self.window, "scale": self.scale, "logits_soft_cap": self.soft_cap}
        out = context.attend(self.kind, q, k, v, **options)
        return self.o_proj((out * jax.nn.sigmoid(gate) if self.is_gated else out).reshape(*tokens, -1))


class LatentAttention(nnx.Module):
    """All heads' keys and values come from one small latent, and the keys share their rotary part."""

    def __init__(self, architecture: Architecture, sizes: LatentSizes, kind: LayerKind, parts: Parts) -> None:
        width, heads, value_dim = architecture.hidden_size, architecture.num_attention_heads, architecture.value_dim
        self.kind, self.sizes, self.scale = kind, sizes, architecture.traits.attention_scale
        self.dim, self.plain_dim = architecture.dim, architecture.dim - sizes.rotary_dim
        if sizes.query_rank:
            self.q_a_proj = parts.linear("q_a_proj", width, sizes.query_rank)
            self.q_a_layernorm = Norm(sizes.query_rank, _LATENT_EPSILON)
            self.q_b_proj = parts.linear("q_b_proj", sizes.query_rank, heads * self.dim)
        else:
            self.q_proj = parts.linear("q_proj", width, heads * self.dim)
        self.kv_a_proj_with_mqa = parts.linear("kv_a_proj_with_mqa", width, sizes.width)
        self.kv_a_layernorm = Norm(sizes.rank, _LATENT_EPSILON)
        self.kv_b_proj = parts.linear("kv_b_proj", sizes.rank, heads * (self.plain_dim + value_dim))
        self.o_proj = parts.linear("o_proj", heads * value_dim, width)

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        tokens, rank = x.shape[:2], self.sizes.rank

        def turned(x: Array) -> Array:
            if self.sizes.turns_neighbours:  # the same shuffle in q and k changes no product
                x = jnp.concatenate([x[..., ::2], x[..., 1::2]], axis=-1)
            return context.turns[self.kind].apply(x)

        q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))) if self.sizes.query_rank else self.q_proj(x)
        plain, rotary = jnp.split(q.reshape(*tokens, -1, self.dim), [self.plain_dim], axis=-1)
        q = jnp.concatenate([plain, turned(rotary)], axis=-1)

        values, shared = jnp.split(self.kv_a_proj_with_mqa(x)[:, :, None], [rank], axis=-1)
        expansion = self.kv_b_proj.kernel[...].astype(x.dtype).reshape(rank, q.shape[2], -1)
        latent = Latent(self.kv_a_layernorm(values), turned(shared), expansion)
        # The strategy takes the heads or the latent, and the compiler drops the other.
        out = context.attend(self.kind, q, *latent.heads(self.dim), scale=self.scale, latent=latent)
        return self.o_proj(out.reshape(*tokens, -1))
