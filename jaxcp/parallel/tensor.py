"""Tensor parallelism. Inside a block each device has some features of all its group's tokens; between blocks, all
features of some tokens."""

import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import pad_to_multiple
from jaxcp.models.sharding import TENSOR


def all_tokens(length: int, x: Array) -> Array:
    return lax.all_gather(x, TENSOR, axis=1, tiled=True)[:, :length] if lax.axis_size(TENSOR) > 1 else x


def own_tokens_of_sum(part: Array) -> Array:
    if (devices := lax.axis_size(TENSOR)) == 1:
        return part
    return lax.psum_scatter(pad_to_multiple(part, devices), TENSOR, scatter_dimension=1, tiled=True)


def own_rows(table: Array, vocab_size: int, tokens: Array) -> Array:
    """This device's part of a sum that gives the tokens' embeddings. Another device's token gives zeros."""
    device = lax.axis_index(TENSOR)
    own = tokens - device * len(table) * (len(table) < vocab_size)
    is_own = (own >= 0) & (own < len(table)) if len(table) < vocab_size else jnp.broadcast_to(device == 0, own.shape)
    return jnp.where(is_own[..., None], table.take(own, axis=0, mode="clip"), 0)


def own_tokens(x: Array) -> Array:
    """Of an array that all devices of the group hold."""
    x = pad_to_multiple(x, devices := lax.axis_size(TENSOR))
    return lax.dynamic_slice_in_dim(x, lax.axis_index(TENSOR) * (x.shape[1] // devices), x.shape[1] // devices, axis=1)
