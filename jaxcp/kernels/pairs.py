"""What ALiBi and dropout make of a pair of tokens. Both go by the tokens' places, and so ignore the layout.

These are elementwise, and run unchanged in XLA and inside Pallas programs.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp._shapes import Int


def distance(query_place: Array, key_place: Array) -> Array:
    return jnp.abs(query_place - key_place).astype(jnp.float32)


def _scramble(x: Array) -> Array:
    """A bijection of uint32 in which each bit of the input flips about half of the output's (MurmurHash3's)."""
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return x ^ (x >> np.uint32(16))


def dropout_seeds(key: Array, rows: Int[Array, " batch"], heads: Int[Array, " heads"], place: Array) -> Array:
    """`[batch, queries, heads, 1]`, from the random key and each query's global row, global head and place."""

    def words(row: Array, head: Array) -> Array:
        return jax.random.bits(jax.random.fold_in(jax.random.fold_in(key, row), head), (2,), jnp.uint32)

    table = jax.vmap(jax.vmap(words, (None, 0)), (0, None))(rows, heads)[:, None]
    return _scramble(_scramble(table[..., :1] + place[..., None, None].astype(jnp.uint32)) ^ table[..., 1:])


def is_kept(seed: Array, key_place: Array, rate: float) -> Array:
    return _scramble(seed + _scramble(key_place.astype(jnp.uint32))) >= np.uint32(rate * 2**32)
