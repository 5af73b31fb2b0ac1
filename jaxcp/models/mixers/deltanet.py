"""The Gated DeltaNet block of Qwen3-Next and Qwen3.5 (Yang et al. 2024, arXiv 2412.06464).

It projects its input to q, k, v, a write strength, a decay and an output gate. `ops.deltanet` runs the recurrence, and
the block normalises the result, gates it and projects it back.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcp.models.context import Context, Hidden
from jaxcp.models.layers.basic import COLUMN, ROW, Init, Norm, fused, param


class DeltaNetConfig(NamedTuple):
    heads: int  # of the values, each of which has a state
    key_heads: int  # of q and of k
    dim: int
    value_dim: int
    taps: int  # the width of the convolution


class Convolution(nnx.Module):
    """Holds the weights of a depthwise convolution as `[channels, 1, taps]`, which is how transformers stores them."""

    def __init__(self, init: Init, channels: int, taps: int) -> None:
        self.taps = param(init.normal(channels, 1, taps), "features", None, None)

    def kernel_for(self, x: Array) -> Array:
        """Returns the weights as `[taps, heads, dim]`, with the heads and the dim of `x`."""
        return self.taps[...].T.reshape(-1, *x.shape[2:])


class GatedDeltaNet(nnx.Module):
    """The projections' outputs are grouped by key head, so tensor parallelism gives each device whole groups."""

    def __init__(self, init: Init, width: int, config: DeltaNetConfig, epsilon: float) -> None:
        self.config = config
        keys, values = config.key_heads * config.dim, config.heads * config.value_dim
        self.make_projections(init, width, keys, values)
        self.q_conv, self.k_conv, self.v_conv = (Convolution(init, size, config.taps) for size in (keys, keys, values))
        rates = jax.random.uniform(init.next_key(), [config.heads], jnp.float32, 0.01, 16)
        self.A_log = param(jnp.log(rates), "features")
        self.dt_bias = param(jnp.ones(config.heads, jnp.float32), "features")
        self.norm = Norm(config.value_dim, epsilon)
        self.out_proj = init.linear(ROW, values, width)

    def make_projections(self, init: Init, width: int, keys: int, values: int) -> None:
        self.in_proj_qkvz = init.linear(COLUMN, width, 2 * keys + 2 * values)
        self.in_proj_ba = init.linear(COLUMN, width, 2 * self.config.heads)

    def project(self, x: Hidden) -> tuple[Array, ...]:
        """Returns q, k, v, the output gate, the write strength and the rate of forgetting, before any activation."""
        tokens, dim, group = x.shape[:2], self.config.dim, self.config.heads // self.config.key_heads
        projected = self.in_proj_qkvz(x).reshape(*tokens, -1, 2 * (dim + group * self.config.value_dim))
        parts = jnp.split(projected, [dim, 2 * dim, 2 * dim + group * self.config.value_dim], axis=-1)
        return *parts, *jnp.unstack(self.in_proj_ba(x).reshape(*tokens, -1, 2, group), axis=3)

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        return context.recurrence(self._block, x)

    def _block(self, x: Hidden, gated_deltanet: Callable[..., Array]) -> Hidden:
        tokens, (q, k, v, gate, write, forget) = x.shape[:2], self.project(x)
        q, k = (each.reshape(*tokens, -1, self.config.dim) for each in (q, k))
        v, gate = (each.reshape(*tokens, -1, self.config.value_dim) for each in (v, gate))
        write, forget = (each.astype(jnp.float32).reshape(v.shape[:3]) for each in (write, forget))

        log_decay = -jnp.exp(self.A_log[...]) * jax.nn.softplus(forget + self.dt_bias[...])
        convolution = self.q_conv.kernel_for(q), self.k_conv.kernel_for(k), self.v_conv.kernel_for(v)
        out = gated_deltanet(q, k, v, log_decay, jax.nn.sigmoid(write), convolution=convolution)
        gated = fused(lambda out, gate: out * jax.nn.silu(gate))
        return self.out_proj(gated(self.norm(out), gate).reshape(*tokens, -1))


class UnfusedDeltaNet(GatedDeltaNet):
    """Qwen3.5's form, with a projection for each input of the recurrence."""

    def make_projections(self, init: Init, width: int, keys: int, values: int) -> None:
        self.in_proj_q, self.in_proj_k = (init.linear(COLUMN, width, keys) for _ in "qk")
        self.in_proj_v, self.in_proj_z = (init.linear(COLUMN, width, values) for _ in "vz")
        self.in_proj_b, self.in_proj_a = (init.linear(COLUMN, width, self.config.heads) for _ in "ba")

    def project(self, x: Hidden) -> tuple[Array, ...]:
        return tuple(getattr(self, f"in_proj_{letter}")(x) for letter in "qkvzba")
