"""The ranges that `jaxcp.masks` returns. The type of each says what kind of mask it belongs to.

A range is a pair `(start, stop)`, and these are named tuples. JAX keeps the type of a named tuple in the structure of a
pytree, so the meaning is static, and survives `jit`, `vmap`, `shard_map` and `jax.tree.map`. A plain pair has no
meaning beyond its values.
"""

from typing import Any, NamedTuple

import numpy as np

# A mask that is made under `jit` cannot refuse bad input. Every stop of such a row holds this value instead.
INVALID = np.iinfo(np.int32).min


class _Ends(NamedTuple):
    start: Any
    stop: Any


class MaskRange(_Ends):
    """A `key_range` or a `query_range` that knows its mask."""

    is_causal: bool  # whether no token sees a later one
    is_tree = False  # whether each token follows its parent, which need not be the token before it
    has_two_copies = False  # whether each document holds its text twice, with the same positions in both copies

    @property
    def indices_are_distances(self) -> bool:
        """Whether two tokens are as far apart in their text as in the row."""
        return not (self.is_tree or self.has_two_copies)


class CausalRange(MaskRange):
    is_causal = True


class TreeRange(CausalRange):
    is_tree = True


class BidirectionalRange(MaskRange):
    is_causal = False


class DiffusionRange(BidirectionalRange):
    has_two_copies = True


def mask_ranges(*ranges: Any) -> list[MaskRange]:
    """Returns those of the ranges that know their mask."""
    return [each for each in ranges if isinstance(each, MaskRange)]
