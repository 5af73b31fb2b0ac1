"""Gated DeltaNet for one more token of each sample, from the state that `gated_deltanet` returned."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.attn.placement import Names
from jaxcp.ops.delta_rule.contract import Tokens

State = dict[str, Array]


def deltanet_step(
    state: State, tokens: Tokens, convolution: tuple[Array, ...], value_axes: Names = ()
) -> tuple[Array, State]:
    """Returns the output and the next state. The arrays of `tokens` are `[samples, 1, ...]`, before the convolution.

    The columns of a recurrent state evolve independently, so each device of `value_axes` holds only some of them.
    """
    inputs = {"q_tail": tokens.q, "k_tail": tokens.k, "v_tail": tokens.v}
    windows = {name: jnp.concatenate([state[name], x], axis=1) for name, x in inputs.items()}
    q, k, v = (_convolved(window, taps) for window, taps in zip(windows.values(), convolution, strict=True))
    group = v.shape[1] // k.shape[1]
    q, k = (jnp.repeat(x * tokens.factor(x)[..., None], group, axis=1)[..., None] for x in (q, k))
    v = local_columns(v, value_axes)[:, :, None]

    decayed = state["recurrent"] * jnp.exp(tokens.log_decay)[:, 0, :, None, None]
    update = tokens.beta[:, 0, :, None, None] * (v - (k * decayed).sum(axis=2, keepdims=True))
    recurrent = decayed + k * update
    out = (tokens.scale * (q * recurrent).sum(axis=2)).astype(tokens.v.dtype)
    out = lax.all_gather(out, value_axes, axis=2, tiled=True)
    return out[:, None], {"recurrent": recurrent} | {name: window[:, 1:] for name, window in windows.items()}


def local_columns(x: Array, axes: Names) -> Array:
    size = x.shape[-1] // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(axes) * size, size, axis=-1)


def _convolved(window: Array, taps: Array) -> Array:
    """The result is rounded to the inputs' type, as it is for a whole row, and then widened."""
    return jax.nn.silu((window.astype(jnp.float32) * taps).sum(axis=1)).astype(window.dtype).astype(jnp.float32)
