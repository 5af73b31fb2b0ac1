"""Elementwise arithmetic that the kernels share. It runs unchanged in XLA and inside Pallas programs.

ALiBi (Press et al., arXiv 2108.12409) and dropout depend only on each token's index in its original row, so they give
the same result in every layout.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp._shapes import Int
from jaxcp.attn.kernels.padding import LOG2_E


def normalised(peak: Array, total: Array, running_lse: Array | None) -> tuple[Array, Array, Array | None]:
    """Finishes an online softmax in base 2. `peak` must be finite.

    It returns the log-sum-exp, the factor for the weighted sum of values, and the factor for a running output over
    other keys. The running result is merged only here, at the end. If its log-sum-exp were used as the starting peak,
    float16 weights could become subnormal and lose their precision.
    """
    own: Array | float = 1.0
    other = None
    if running_lse is not None:
        joint_peak = jnp.maximum(peak, running_lse)
        own, other = jnp.exp2(peak - joint_peak), jnp.exp2(running_lse - joint_peak)
        peak, total = joint_peak, total * own + other
    inverse = 1 / jnp.where(total == 0, 1.0, total)
    return peak + jnp.log(total) * LOG2_E, own * inverse, None if other is None else other * inverse


def distance(query_index: Array, key_index: Array) -> Array:
    return jnp.abs(query_index - key_index).astype(jnp.float32)


def scramble(x: Array) -> Array:
    """The finaliser of MurmurHash3: a bijection of uint32 in which each input bit flips about half of the output."""
    x = (x ^ (x >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return x ^ (x >> np.uint32(16))


def dropout_seeds(key: Array, rows: Int[Array, " batch"], heads: Int[Array, " heads"], token_index: Array) -> Array:
    """Hashes the random key with each query's global row, head and index, into `[batch, queries, heads, 1]`."""

    def words(row: Array, head: Array) -> Array:
        return jax.random.bits(jax.random.fold_in(jax.random.fold_in(key, row), head), (2,), jnp.uint32)

    table = jax.vmap(jax.vmap(words, (None, 0)), (0, None))(rows, heads)[:, None]
    return scramble(scramble(table[..., :1] + token_index[..., None, None].astype(jnp.uint32)) ^ table[..., 1:])


def is_kept(seed: Array, key_index: Array, rate: float) -> Array:
    """Decides dropout for each pair, by hashing the query's seed with the key's index."""
    return scramble(seed + scramble(key_index.astype(jnp.uint32))) >= np.uint32(rate * 2**32)
