"""Gated DeltaNet over chunks on several devices. What is sent does not grow with their length.

The convolution fetches a halo of a few tokens. A chunk turns the state S that it is given into `M S + E`, so each finds
its own `(M, E)`, the devices compose those of all chunks before theirs, and each runs on from its true state. JAX
derives the backward pass.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.kernels import delta
from jaxcp.layout.chunks import Chunks

_EPSILON = 1e-6  # under the root of a squared length, as in transformers


class Inputs(NamedTuple):
    """Each starts with `[batch, seq]`."""

    q: Any
    k: Any
    v: Any
    log_decay: Any
    beta: Any
    ids: Any


def recur(chunks: Chunks, inputs: Inputs, taps: tuple[Array, ...] | None, normalize: bool, scale: float) -> Array:
    """`taps` are q's, k's and v's, as `[width, heads, dim]`."""
    shape, (q, k, v, log_decay, beta, ids) = inputs.v.shape, map(chunks.as_rows, inputs)
    # Padding may hold anything. As zeros it neither reads nor writes the state.
    q, k, v = (jnp.where(ids[..., None, None] < 0, 0, x) for x in (q, k, v))
    log_decay, beta = (jnp.where(ids[..., None] < 0, 0, x.astype(jnp.float32)) for x in (log_decay, beta))

    reach = len(taps[0]) - 1 if taps else 0
    follows = _follows(chunks, ids, max(reach, 1))
    if taps:
        q, k, v = (_convolved(chunks.with_halo(x, reach), own, follows) for x, own in zip((q, k, v), taps, strict=True))
    if normalize:
        q, k = _of_unit_length(q), _of_unit_length(k)
    log_decay = jnp.where(follows[1][..., None], jnp.maximum(log_decay, delta.FORGET), delta.FORGET)

    prepared = delta.chunked(q, k, v, log_decay, beta)
    state = delta.empty_state(prepared) if chunks.count == 1 else _first_states(chunks, delta.effect(prepared))
    return (scale * delta.outputs(prepared, state)[:, : ids.shape[1]]).astype(v.dtype).reshape(shape)


def _follows(chunks: Chunks, ids: Array, reach: int) -> list[Array]:
    """For each lag from 0 to `reach`, whether a token's document goes back so far."""
    padded = ~chunks.with_halo(~ids, reach)  # the zeros before the row's start become padding
    follows = [ids >= 0]
    for lag in range(1, reach + 1):
        follows.append(follows[-1] & (padded[:, reach - lag : -lag] == ids))
    return follows


@partial(jax.checkpoint, prevent_cse=False)
def _convolved(padded: Array, taps: Array, follows: list[Array]) -> Array:
    """The last tap is for the token itself."""
    length, wide = follows[0].shape[1], padded.astype(jnp.float32)
    seen = (
        jnp.where(follows[len(taps) - 1 - i][..., None, None], wide[:, i : i + length], 0) for i in range(len(taps))
    )
    return jax.nn.silu(sum(x * tap for x, tap in zip(seen, taps, strict=True))).astype(padded.dtype)


@partial(jax.checkpoint, prevent_cse=False)
def _of_unit_length(x: Array) -> Array:
    """It stays float32: a key that rounding makes longer than 1 could make the state grow."""
    wide = x.astype(jnp.float32)
    return wide * lax.rsqrt(jnp.square(wide).sum(-1, keepdims=True) + _EPSILON)


def _first_states(chunks: Chunks, effect: delta.State) -> delta.State:
    """In each step the stretch that a chunk has composed doubles. Before the row's start, zeros mean an empty state."""
    value_dim = effect.shape[-1] - effect.shape[-2]
    before = chunks.from_before(effect, 1)
    for step in range((chunks.count - 2).bit_length()):
        added, multiplier = jnp.split(before, [value_dim], axis=-1)
        earlier = jnp.matmul(multiplier, chunks.from_before(before, 1 << step), precision="highest")
        before = earlier.at[..., :value_dim].add(added)
    return before[..., :value_dim]
