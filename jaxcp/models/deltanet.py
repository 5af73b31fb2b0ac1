"""The Gated DeltaNet block, under transformers' names."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcp.models.architecture import Architecture, DeltaSizes
from jaxcp.models.context import Context, Hidden
from jaxcp.models.parts import Norm, Parts, fused


class Convolution(nnx.Module):
    """The weights of a depthwise one, as `[channels, 1, taps]`."""

    def __init__(self, channels: int, taps: int, parts: Parts) -> None:
        self.taps = nnx.Param(parts.random(channels, 1, taps))

    def over(self, x: Array) -> Array:
        return self.taps[...].T.reshape(-1, *x.shape[2:])


class GatedDeltaNet(nnx.Module):
    """The projections' outputs are grouped by key head, so a device may have any number of whole groups."""

    def __init__(self, architecture: Architecture, sizes: DeltaSizes, parts: Parts) -> None:
        self.sizes, width = sizes, architecture.hidden_size
        keys, values = sizes.key_heads * sizes.dim, sizes.heads * sizes.value_dim
        self.in_proj_qkvz = parts.linear("in_proj_qkvz", width, 2 * keys + 2 * values)
        self.in_proj_ba = parts.linear("in_proj_ba", width, 2 * sizes.heads)
        self.q_conv, self.k_conv, self.v_conv = (Convolution(size, sizes.taps, parts) for size in (keys, keys, values))
        self.A_log = nnx.Param(jnp.log(jax.random.uniform(parts.rngs.params(), [sizes.heads], jnp.float32, 0.01, 16)))
        self.dt_bias = nnx.Param(jnp.ones(sizes.heads, jnp.float32))
        self.norm = Norm(sizes.value_dim, architecture.rms_norm_eps)
        self.out_proj = parts.linear("out_proj", values, width)

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        return context.in_sequence(self._in_sequence, x)

    def _in_sequence(self, x: Hidden, recur: Callable[..., Array]) -> Hidden:
        tokens, dim, value_dim = x.shape[:2], self.sizes.dim, self.sizes.value_dim
        group = self.sizes.heads // self.sizes.key_heads
        projected = self.in_proj_qkvz(x).reshape(*tokens, -1, 2 * (dim + group * value_dim))
        q, k, v, gate = jnp.split(projected, [dim, 2 * dim, 2 * dim + group * value_dim], axis=-1)
        v, gate = (each.reshape(*tokens, -1, value_dim) for each in (v, gate))
        rates = self.in_proj_ba(x).astype(jnp.float32).reshape(*tokens, -1, 2, group)
        write, forget = (each.reshape(v.shape[:3]) for each in jnp.unstack(rates, axis=3))

        log_decay = -jnp.exp(self.A_log[...]) * jax.nn.softplus(forget + self.dt_bias[...])
        convolution = self.q_conv.over(q), self.k_conv.over(k), self.v_conv.over(v)
        out = recur(q, k, v, log_decay, jax.nn.sigmoid(write), convolution=convolution)
        gated = fused(lambda out, gate: out * jax.nn.silu(gate))
        return self.out_proj(gated(self.norm(out), gate).reshape(*tokens, -1))
