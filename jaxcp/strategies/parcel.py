"""Several arrays as one message.

XLA on GPUs keeps one collective permute in flight at a time, and merges only small ones. Sent apart, just one
of K, V and their gradients would travel while the kernel runs.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Parcel:
    """The bits of a tree of arrays, end to end. It has no gradient."""

    words: Array
    structure: Any = field(metadata={"static": True})
    contents: tuple[tuple[tuple[int, ...], Any], ...] = field(metadata={"static": True})  # shapes and types

    @classmethod
    def of(cls, tree: Any) -> "Parcel":
        leaves, structure = jax.tree.flatten(tree)
        word = jnp.dtype(f"uint{8 * min(leaf.dtype.itemsize for leaf in leaves)}")
        words = jnp.concatenate([lax.bitcast_convert_type(leaf, word).ravel() for leaf in leaves])
        return cls(words, structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))

    def open(self) -> Any:
        leaves, start = [], 0
        for shape, dtype in self.contents:
            words_per_value = dtype.itemsize // self.words.dtype.itemsize
            stop = start + math.prod(shape) * words_per_value
            words = self.words[start:stop].reshape((*shape, words_per_value) if words_per_value > 1 else shape)
            leaves.append(lax.bitcast_convert_type(words, dtype))
            start = stop
        return self.structure.unflatten(leaves)
