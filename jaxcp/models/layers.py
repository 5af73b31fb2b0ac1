"""The layers that model families share."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxcp._shapes import Float, Int
from jaxcp.models.architecture import Architecture, LayerKind

Hidden = Float[Array, "batch seq width"]


class Context(NamedTuple):
    """What a layer needs to know of the batch, in whatever order its tokens are."""

    positions: Array  # [batch, seq], within each document
    attend: Callable[..., Array]  # (q, k, v, local_window_size=...) -> causal attention within documents


class Parts:
    """Makes Flax layers with float32 weights that compute in `dtype`."""

    def __init__(self, architecture: Architecture, dtype: DTypeLike, key: Array) -> None:
        rngs, width = nnx.Rngs(params=key), architecture.hidden_size
        normal = nnx.initializers.normal(architecture.initializer_range)
        self.linear: Any = partial(nnx.Linear, use_bias=False, dtype=dtype, kernel_init=normal, rngs=rngs)
        self.norm: Any = partial(nnx.RMSNorm, width, epsilon=architecture.rms_norm_eps, dtype=dtype, rngs=rngs)
        # Rows are looked up in float32, so that the gradients of a frequent token add up in it.
        self.embedding: Any = partial(nnx.Embed, architecture.vocab_size, width, embedding_init=normal, rngs=rngs)


def rope(
    x: Float[Array, "batch seq heads dim"], positions: Int[Array, "batch seq"], theta: float
) -> Float[Array, "batch seq heads dim"]:
    """Turns each pair `(x[i], x[i + dim / 2])` by `position * theta ** (-2 i / dim)`, in float32."""
    dim = x.shape[-1]
    frequencies = 1 / np.float32(theta) ** (np.arange(0, dim, 2, dtype=np.float32) / dim)
    angles = positions[..., None, None].astype(jnp.float32) * frequencies
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class SelfAttention(nnx.Module):
    def __init__(self, architecture: Architecture, kind: LayerKind, parts: Parts) -> None:
        width, self.dim = architecture.hidden_size, architecture.dim
        self.theta, self.window = architecture.rope_theta, architecture.window(kind)
        self.q_proj = parts.linear(width, architecture.num_attention_heads * self.dim)
        self.k_proj = parts.linear(width, architecture.key_heads * self.dim)
        self.v_proj = parts.linear(width, architecture.key_heads * self.dim)
        self.o_proj = parts.linear(architecture.num_attention_heads * self.dim, width)

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        tokens = x.shape[:2]
        q, k, v = (project(x).reshape(*tokens, -1, self.dim) for project in (self.q_proj, self.k_proj, self.v_proj))
        q, k = rope(q, context.positions, self.theta), rope(k, context.positions, self.theta)
        return self.o_proj(context.attend(q, k, v, local_window_size=self.window).reshape(*tokens, -1))


class SwiGlu(nnx.Module):
    def __init__(self, architecture: Architecture, parts: Parts) -> None:
        self.gate_proj = parts.linear(architecture.hidden_size, architecture.intermediate_size)
        self.up_proj = parts.linear(architecture.hidden_size, architecture.intermediate_size)
        self.down_proj = parts.linear(architecture.intermediate_size, architecture.hidden_size)

    def __call__(self, x: Hidden) -> Hidden:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))
