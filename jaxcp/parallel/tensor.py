"""Tensor parallelism. Inside a block each device has some features of all its group's tokens; between blocks, all
features of some tokens."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import pad_to_multiple
from jaxcp.models.sharding import TENSOR


def all_tokens(x: Array, length: int) -> Array:
    return lax.all_gather(x, TENSOR, axis=1, tiled=True)[:, :length] if lax.axis_size(TENSOR) > 1 else x


def own_tokens_of_sum(part: Array) -> Array:
    if (devices := lax.axis_size(TENSOR)) == 1:
        return part
    return lax.psum_scatter(pad_to_multiple(part, devices), TENSOR, scatter_dimension=1, tiled=True)


def around_block(length: int, block: Callable[[Array], Array], x: Array) -> Array:
    return own_tokens_of_sum(block(all_tokens(x, length)))


def own_rows(table: Array, tokens: Array) -> Array:
    """Of an embedding split by vocabulary. Another device's token gives zeros."""
    own = tokens - lax.axis_index(TENSOR) * len(table)
    return jnp.where(((own >= 0) & (own < len(table)))[..., None], table.take(own, axis=0, mode="clip"), 0)
