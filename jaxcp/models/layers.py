"""The layers that model families share, under transformers' names."""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxcp._shapes import Float
from jaxcp.models.architecture import ACTIVATIONS, Architecture, LayerKind
from jaxcp.models.linear import Linear
from jaxcp.models.rope import Turns

Hidden = Float[Array, "batch seq width"]

# As a fused kernel does, such a function keeps only its inputs for the backward pass.
_fused = partial(jax.checkpoint, prevent_cse=False)


class Context(NamedTuple):
    """What a layer needs to know of the batch, in whatever order its tokens are."""

    turns: dict[LayerKind, Turns]
    attend: Callable[..., Array]  # (kind, q, k, v, **options of the layer) -> causal attention within documents
    around_attention: Callable[..., Array] = operator.call  # (block, x) -> block(x), however that is spread out
    around_mlp: Callable[..., Array] = operator.call


class RmsNorm(nnx.Module):
    """`x / rms(x) * (offset + scale)`, in float32."""

    def __init__(self, width: int, epsilon: float, offset: int) -> None:
        self.epsilon, self.offset = epsilon, offset
        self.scale = nnx.Param(jnp.full(width, 1 - offset, jnp.float32))

    def __call__(self, x: Array) -> Array:
        @_fused
        def normalise(x: Array, scale: Array) -> Array:
            wide = x.astype(jnp.float32)
            return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon) * scale).astype(x.dtype)

        return normalise(x, self.offset + self.scale[...])


class Parts:
    """Makes a family's layers, with fresh weights in float32."""

    def __init__(self, architecture: Architecture, key: Array) -> None:
        self.architecture, self.traits = architecture, architecture.traits
        self.rngs, self.normal = nnx.Rngs(params=key), nnx.initializers.normal(architecture.initializer_range)

    def linear(self, name: str, inputs: int, outputs: int) -> Linear:
        return Linear(self.normal(self.rngs.params(), (inputs, outputs), jnp.float32), name in self.traits.biased)

    def norm(self, width: int | None = None) -> RmsNorm:
        return RmsNorm(width or self.architecture.hidden_size, self.architecture.rms_norm_eps, self.traits.norm_offset)

    def embedding(self) -> nnx.Embed:
        sizes = self.architecture.vocab_size, self.architecture.hidden_size
        return nnx.Embed(*sizes, embedding_init=self.normal, rngs=self.rngs)


class SelfAttention(nnx.Module):
    def __init__(self, architecture: Architecture, kind: LayerKind, parts: Parts) -> None:
        width, self.dim, traits = architecture.hidden_size, architecture.dim, architecture.traits
        self.kind, self.window = kind, architecture.window(kind)
        self.scale, self.soft_cap = traits.attention_scale, traits.attention_cap
        self.q_proj = parts.linear("q_proj", width, architecture.num_attention_heads * self.dim)
        self.k_proj = parts.linear("k_proj", width, architecture.key_heads * self.dim)
        self.v_proj = parts.linear("v_proj", width, architecture.key_heads * self.dim)
        self.o_proj = parts.linear("o_proj", architecture.num_attention_heads * self.dim, width)
        self.q_norm, self.k_norm = (parts.norm(self.dim) if traits.has_qk_norm else None for _ in "qk")

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        tokens, turns = x.shape[:2], context.turns[self.kind]
        q, k, v = (project(x).reshape(*tokens, -1, self.dim) for project in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        options = {"local_window_size": self.window, "scale": self.scale, "logits_soft_cap": self.soft_cap}
        out = context.attend(self.kind, turns.apply(q), turns.apply(k), v, **options)
        return self.o_proj(out.reshape(*tokens, -1))


class GatedMlp(nnx.Module):
    def __init__(self, architecture: Architecture, parts: Parts) -> None:
        self.activation = architecture.traits.activation
        self.gate_proj = parts.linear("gate_proj", architecture.hidden_size, architecture.intermediate_size)
        self.up_proj = parts.linear("up_proj", architecture.hidden_size, architecture.intermediate_size)
        self.down_proj = parts.linear("down_proj", architecture.intermediate_size, architecture.hidden_size)

    def __call__(self, x: Hidden) -> Hidden:
        gated = _fused(lambda gate, up: ACTIVATIONS[self.activation](gate) * up)
        return self.down_proj(gated(self.gate_proj(x), self.up_proj(x)))


class PreNormLayer(nnx.Module):
    def __init__(self, architecture: Architecture, kind: LayerKind, parts: Parts) -> None:
        self.input_layernorm, self.post_attention_layernorm = parts.norm(), parts.norm()
        self.self_attn = SelfAttention(architecture, kind, parts)
        self.mlp = GatedMlp(architecture, parts)

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        x += context.around_attention(partial(self.self_attn, context=context), self.input_layernorm(x))
        return x + context.around_mlp(self.mlp, self.post_attention_layernorm(x))


class SandwichLayer(nnx.Module):
    def __init__(self, architecture: Architecture, kind: LayerKind, parts: Parts) -> None:
        self.input_layernorm, self.post_attention_layernorm = parts.norm(), parts.norm()
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = parts.norm(), parts.norm()
        self.self_attn = SelfAttention(architecture, kind, parts)
        self.mlp = GatedMlp(architecture, parts)

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        attended = context.around_attention(partial(self.self_attn, context=context), self.input_layernorm(x))
        x += self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(context.around_mlp(self.mlp, self.pre_feedforward_layernorm(x)))


def make_layer(architecture: Architecture, kind: LayerKind, key: Array) -> nnx.Module:
    layer = SandwichLayer if architecture.traits.has_output_norms else PreNormLayer
    return layer(architecture, kind, Parts(architecture, key))
