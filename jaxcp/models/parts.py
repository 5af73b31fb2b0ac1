"""Norms, and the maker of a layer's parts."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxcp.models.architecture import Architecture
from jaxcp.models.linear import Linear

# As a fused kernel does, such a function keeps only its inputs for the backward pass.
fused = partial(jax.checkpoint, prevent_cse=False)


class Norm(nnx.Module):
    """`x / rms(x) * (offset + scale)`, in float32. A layer norm centres x first, and shifts the result."""

    def __init__(self, width: int, epsilon: float, offset: int = 0, is_layer_norm: bool = False) -> None:
        self.epsilon, self.offset = epsilon, offset
        self.scale = nnx.Param(jnp.full(width, 1 - offset, jnp.float32))
        self.shift = nnx.Param(jnp.zeros(width, jnp.float32)) if is_layer_norm else None

    def __call__(self, x: Array) -> Array:
        @fused
        def normalise(x: Array, scale: Array, shift: Array | None) -> Array:
            wide = x.astype(jnp.float32)
            wide = wide if shift is None else wide - wide.mean(-1, keepdims=True)
            scaled = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.epsilon) * scale
            return (scaled if shift is None else scaled + shift).astype(x.dtype)

        return normalise(x, self.offset + self.scale[...], None if self.shift is None else self.shift[...])


class Parts:
    """Makes a family's parts, with fresh weights in float32."""

    def __init__(self, architecture: Architecture, key: Array) -> None:
        self.architecture, self.traits = architecture, architecture.traits
        self.rngs, self._normal = nnx.Rngs(params=key), nnx.initializers.normal(architecture.initializer_range)

    def random(self, *shape: int) -> Array:
        return self._normal(self.rngs.params(), shape, jnp.float32)

    def linear(self, name: str, *shape: int) -> Linear:
        """The shape ends with the inputs and the outputs."""
        return Linear(self.random(*shape), name in self.traits.biased)

    def norm(self, width: int | None = None) -> Norm:
        architecture, traits = self.architecture, self.traits
        return Norm(
            width or architecture.hidden_size, architecture.rms_norm_eps, traits.norm_offset, traits.has_layer_norms
        )

    def embedding(self, rows: int) -> nnx.Embed:
        return nnx.Embed(rows, self.architecture.hidden_size, embedding_init=self._normal, rngs=self.rngs)
