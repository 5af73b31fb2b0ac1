"""Llama."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcp._shapes import Float, Int
from jaxcp.api.attention import attention
from jaxcp.models.architecture import Architecture, LayerKind
from jaxcp.models.layers import Context, Hidden, Parts, SelfAttention, SwiGlu
from jaxcp.models.loss import logits_of
from jaxcp.models.sharding import by_token
from jaxcp.models.stack import LayerStack


class LlamaLayer(nnx.Module):
    def __init__(self, architecture: Architecture, dtype: DTypeLike, kind: LayerKind, key: Array) -> None:
        parts = Parts(architecture, dtype, key)
        self.input_layernorm = parts.norm()
        self.self_attn = SelfAttention(architecture, kind, parts)
        self.post_attention_layernorm = parts.norm()
        self.mlp = SwiGlu(architecture, parts)

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        x += self.self_attn(self.input_layernorm(x), context)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nnx.Module):
    """Weights are float32, and `dtype` is the type of activations."""

    def __init__(self, architecture: Architecture, dtype: DTypeLike, key: Array) -> None:
        own_key, layers_key = jax.random.split(key)
        parts = Parts(architecture, dtype, own_key)
        self.dtype = jnp.dtype(dtype)
        self.embed_tokens = parts.embedding()
        self.layers = LayerStack(architecture.kinds, partial(LlamaLayer, architecture, dtype), layers_key)
        self.norm = parts.norm()
        self.lm_head = None if architecture.tie_word_embeddings else parts.embedding()

    @property
    def head(self) -> Float[Array, "vocab width"]:
        return (self.lm_head or self.embed_tokens).embedding[...]

    def hidden(self, tokens: Int[Array, "batch seq"], context: Context) -> Hidden:
        x = by_token(self.embed_tokens(tokens).astype(self.dtype))
        return self.norm(self.layers(x, context))

    def __call__(
        self,
        tokens: Int[Array, "batch seq"],
        segment_ids: Int[Array, "batch seq"] | None = None,
        positions: Int[Array, "batch seq"] | None = None,
    ) -> Float[Array, "batch seq vocab"]:
        """Logits for tokens in natural order. By default positions restart at each document."""
        if positions is None:
            positions = lax.broadcasted_iota(jnp.int32, tokens.shape, 1)
            if segment_ids is not None:
                starts = segment_ids != jnp.roll(segment_ids, 1, axis=1)
                positions -= lax.cummax(jnp.where(starts, positions, 0), axis=1)
        attend = partial(attention, is_causal=True, segment_ids=segment_ids)
        return logits_of(self.hidden(tokens, Context(positions, attend)), self.head)
