"""Walks trees of tokens on the device, in a number of rounds that grows with the logarithm of the row's length.

`parents` is `[batch, seq]`, and holds the index of each token's parent. A root is its own parent.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


def indices_like(x: Array) -> Array:
    return lax.broadcasted_iota(jnp.int32, x.shape, 1)


def follow(values: Array, pointers: Array) -> Array:
    return jnp.take_along_axis(values, pointers, axis=1, mode="clip")


def _doublings(parents: Array) -> int:
    """Following a pointer to its own target doubles its reach, so this many rounds cross any tree in the row."""
    return parents.shape[1].bit_length()


def depths(parents: Array) -> Array:
    found = (parents != indices_like(parents)).astype(jnp.int32)
    for _ in range(_doublings(parents)):
        found, parents = found + follow(found, parents), follow(parents, parents)
    return found


def ancestors(parents: Array, generations: int) -> Array:
    """Returns the ancestor that is so many generations above each token, or else the root."""
    found = indices_like(parents)
    for bit in range(generations.bit_length()):
        found = follow(parents, found) if generations >> bit & 1 else found
        parents = follow(parents, parents)
    return found


def subtree_stops(parents: Array) -> Array:
    """Returns the index at which each token's subtree ends. The tokens must be in depth-first order."""
    # A subtree ends after its last leaf, which is reached by going to the last child again and again.
    last = jax.vmap(lambda index, up: index.at[up].max(index))(indices_like(parents), parents)
    for _ in range(_doublings(parents)):
        last = follow(last, last)
    return last + 1


def is_depth_first(parents: Array, stops: Array) -> Array:
    """Says for each row whether its tokens are in depth-first order. `stops` is the result of `subtree_stops`.

    They are if each token's span up to its stop lies in its parent's, and holds just itself and its children's spans.
    """
    index = indices_like(parents)
    sizes = stops - index
    as_child = jnp.where(parents == index, 0, sizes)
    below = jax.vmap(lambda size, up: jnp.zeros_like(size).at[up].add(size))(as_child, parents)
    return ((parents <= index) & (stops <= follow(stops, parents)) & (sizes == 1 + below)).all(axis=1)


def parents_of(stops: Array) -> Array:
    """Undoes `subtree_stops`. A token's parent is the nearest earlier token whose subtree has not ended yet."""
    index = indices_like(stops)
    # `furthest[level][j]` is the largest stop among the `2 ** level` tokens that end with token j.
    furthest = [stops]
    for level in range(_doublings(stops) - 1):
        furthest.append(jnp.maximum(furthest[-1], follow(furthest[-1], jnp.maximum(index - 2**level, 0))))
    found = index - 1
    for level, table in reversed(list(enumerate(furthest))):
        found = jnp.where((found >= 0) & (follow(table, jnp.maximum(found, 0)) <= index), found - 2**level, found)
    return jnp.where(found < 0, index, found)
