"""The Gated DeltaNet block of Qwen3-Next and Qwen3.5 (Yang et al. 2024, arXiv 2412.06464).

It projects its input to q, k, v, a write strength, a decay and an output gate. `ops.deltanet` runs the recurrence, and
the block normalises the result, gates it and projects it back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcp.models.context import Context, Hidden
from jaxcp.models.execution import KEEPING_PRODUCTS, Execution
from jaxcp.models.layers.basic import COLUMN, ROW, Init, Norm, fused, param
from jaxcp.models.mixers.contract import Load, Mixer, MixerConfig, MixerState, StateShape
from jaxcp.ops.delta_rule.contract import CHUNK


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig(MixerConfig):
    heads: int  # of the values, each of which has a state
    key_heads: int  # of q and of k
    dim: int
    value_dim: int
    taps: int  # the width of the convolution

    is_recurrent: ClassVar[bool] = True

    @property
    def split_by_tensor(self) -> dict[str, int]:
        return {"linear_num_key_heads": self.key_heads}

    @property
    def state_shapes(self) -> dict[str, StateShape]:
        """A tail holds the last inputs of a convolution, oldest first."""
        return {
            "recurrent": StateShape((self.heads, self.dim, self.value_dim), is_per_token=False, is_float32=True),
            "q_tail": StateShape((self.taps - 1, self.key_heads, self.dim), is_per_token=False),
            "k_tail": StateShape((self.taps - 1, self.key_heads, self.dim), is_per_token=False),
            "v_tail": StateShape((self.taps - 1, self.heads, self.value_dim), is_per_token=False),
        }

    @property
    def token_flops(self) -> int:
        """A token takes three products with the state: to recall its key, to write, and to read for its query."""
        return 3 * 2 * self.heads * self.dim * self.value_dim

    def kept_bytes(self, execution: Execution, itemsize: int) -> int:
        if execution.remat not in KEEPING_PRODUCTS:
            return 0
        return itemsize * (self._all_values if execution.remat == "none" else self._product_values)

    def working_bytes(self, load: Load) -> float:
        """The factor adds the gradients that are alive at once. It is fitted to the compiler's counts."""
        return 1.55 * load.tokens * self._all_values * load.itemsize / load.tensor

    @property
    def _product_values(self) -> int:
        """For each token: the projections, the rule's output, and what `mosaic` keeps. The plain form keeps less."""
        values = self.heads * self.value_dim
        projections = 2 * (self.key_heads * self.dim + values + self.heads)
        by_kernel = values + self.heads * CHUNK + values * self.dim // CHUNK  # updates, inverses and states
        return projections + values + by_kernel

    @property
    def _all_values(self) -> int:
        """It adds the convolved q, k and v, and the gated output."""
        return self._product_values + 2 * (self.key_heads * self.dim + self.heads * self.value_dim)


class Projected(NamedTuple):
    """The inputs of the recurrence and of the output's gate, before any activation."""

    q: Array
    k: Array
    v: Array
    gate: Array
    write: Array  # the write strength
    forget: Array  # the rate of forgetting


class Convolution(nnx.Module):
    """Holds the weights of a depthwise convolution as `[channels, 1, taps]`, which is how transformers stores them."""

    def __init__(self, init: Init, channels: int, taps: int) -> None:
        self.taps = param(init.normal(channels, 1, taps), "features", None, None)

    def kernel_for(self, x: Array) -> Array:
        """Returns the weights as `[taps, heads, dim]`, with the heads and the dim of `x`."""
        return self.taps[...].T.reshape(-1, *x.shape[2:])


class GatedDeltaNet(Mixer):
    """The projections' outputs are grouped by key head, so tensor parallelism gives each device whole groups."""

    def __init__(self, init: Init, width: int, config: DeltaNetConfig, epsilon: float) -> None:
        self.config = config
        keys = config.key_heads * config.dim
        values = config.heads * config.value_dim
        self.make_projections(init, width, keys, values)
        self.q_conv, self.k_conv, self.v_conv = (Convolution(init, size, config.taps) for size in (keys, keys, values))
        rates = jax.random.uniform(init.next_key(), [config.heads], jnp.float32, 0.01, 16)
        self.A_log = param(jnp.log(rates), "features")
        self.dt_bias = param(jnp.ones(config.heads, jnp.float32), "features")
        self.norm = Norm(config.value_dim, epsilon)
        self.out_proj = init.linear(ROW, values, width)

    def make_projections(self, init: Init, width: int, keys: int, values: int) -> None:
        self.in_proj_qkvz = init.linear(COLUMN, width, 2 * keys + 2 * values)
        self.in_proj_ba = init.linear(COLUMN, width, 2 * self.config.heads, takes_fp8=False)

    def project(self, x: Hidden) -> Projected:
        dim = self.config.dim
        group = self.config.heads // self.config.key_heads
        values = group * self.config.value_dim
        by_key_head = self.in_proj_qkvz(x).reshape(*x.shape[:2], -1, 2 * (dim + values))
        q, k, v, gate = jnp.split(by_key_head, [dim, 2 * dim, 2 * dim + values], axis=-1)
        write, forget = jnp.unstack(self.in_proj_ba(x).reshape(*x.shape[:2], -1, 2, group), axis=3)
        return Projected(q, k, v, gate, write, forget)

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, MixerState]:
        out, state = context.recurrence(partial(self._block, keeps_state=context.keep_state is not None), x)
        return out, context.keep_state(self.config, state) if context.keep_state else {}

    def _block(self, x: Hidden, gated_deltanet: Callable[..., Any], keeps_state: bool) -> tuple[Hidden, MixerState]:
        tokens = x.shape[:2]
        projected = self.project(x)
        q, k = (each.reshape(*tokens, -1, self.config.dim) for each in (projected.q, projected.k))
        v, gate = (each.reshape(*tokens, -1, self.config.value_dim) for each in (projected.v, projected.gate))
        write, forget = (each.astype(jnp.float32).reshape(v.shape[:3]) for each in (projected.write, projected.forget))

        log_decay = -jnp.exp(self.A_log[...]) * jax.nn.softplus(forget + self.dt_bias[...])
        taps = self.q_conv.kernel_for(q), self.k_conv.kernel_for(k), self.v_conv.kernel_for(v)
        result = gated_deltanet(q, k, v, log_decay, jax.nn.sigmoid(write), convolution=taps, return_state=keeps_state)
        out, state = result if keeps_state else (result, {})
        return self.out_proj(self._gated(out, gate).reshape(*tokens, -1)), state

    def _gated(self, out: Array, gate: Array) -> Array:
        """Normalises and gates the output in float32, and rounds it once."""

        @fused
        def gated(out: Array, gate: Array) -> Array:
            normalised = self.norm(out.astype(jnp.float32))
            return (normalised * jax.nn.silu(gate.astype(jnp.float32))).astype(out.dtype)

        return gated(out, gate)


class UnfusedDeltaNet(GatedDeltaNet):
    """Qwen3.5's form, with a projection for each input of the recurrence."""

    def make_projections(self, init: Init, width: int, keys: int, values: int) -> None:
        self.in_proj_q, self.in_proj_k = (init.linear(COLUMN, width, keys) for _ in "qk")
        self.in_proj_v, self.in_proj_z = (init.linear(COLUMN, width, values) for _ in "vz")
        self.in_proj_b, self.in_proj_a = (init.linear(COLUMN, width, self.config.heads, takes_fp8=False) for _ in "ba")

    def project(self, x: Hidden) -> Projected:
        return Projected._make(getattr(self, f"in_proj_{letter}")(x) for letter in "qkvzba")
