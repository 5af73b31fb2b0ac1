"""Finds the tiles of the score matrix that a kernel can skip. `schedule` lists the others.

A tile is empty if it holds no visible pair, full if it holds only visible pairs, and partial otherwise. Full and
partial tiles are called live, and only partial ones need the mask. FlexAttention (Dong et al., arXiv 2412.05496)
classifies tiles in the same way. Here the map is computed on the device from the labels, so document boundaries are
data and never cause a compile.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcp.attn.masks import LabelRange, Labels, Mask


class BlockMap(NamedTuple):
    """Two boolean arrays of `[batch, query_tiles, key_tiles]`. A tile that is in neither is empty."""

    partial: Array  # may hold visible pairs, and needs the mask
    full: Array  # holds visible pairs only

    def transposed(self) -> "BlockMap":
        return BlockMap(self.partial.mT, self.full.mT)


def label_range(labels: Labels, shape: tuple[int, int, int]) -> LabelRange:
    """Cuts each row into `shape`, and returns the extremes along its last axis."""
    tiled = labels.map(lambda label: label.reshape(len(label), *shape))
    real = tiled.segment >= 0
    least = tiled.map(lambda label: label.min(-1, where=real, initial=jnp.iinfo(jnp.int32).max))
    most = tiled.map(lambda label: label.max(-1, where=real, initial=-1))
    return LabelRange(least, most, real.all(-1) & (least.segment == most.segment))


def block_map(mask: Mask, queries: Labels, keys: Labels, block_q: int, block_kv: int) -> BlockMap:
    """Classifies the tiles by the ranges of their labels. If the ranges cannot decide, a tile counts as partial.

    With NumPy labels it runs on the host.
    """
    query, key = label_range(queries, (-1, 1, block_q)), label_range(keys, (1, -1, block_kv))
    live, full = mask.classify(query, key)
    return BlockMap(live & ~full, full)
