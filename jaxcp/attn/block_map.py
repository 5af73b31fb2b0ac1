"""Finds the tiles of the score matrix that a kernel can skip. `schedule` lists the others.

A tile is empty if it holds no visible pair, full if it holds only visible pairs, and partial otherwise. Full and
partial tiles are called live, and only partial ones need the mask. FlexAttention (Dong et al., arXiv 2412.05496)
classifies tiles in the same way. Here the map is computed on the device from the labels, so document boundaries are
data and never cause a compile.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp.attn.masks import LabelRange, Labels, Mask

_FAN_OUT = 4  # a block of tiles splits into this many along each side
_PAIRS_AT_ONCE = 2**14  # this bounds the memory of `count_live_tiles`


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


class _Blocks(NamedTuple):
    """Describes blocks of consecutive tiles. Each label is `[blocks]`."""

    widest: LabelRange  # covers the range of every tile in the block
    narrowest: LabelRange  # is covered by the range of every tile in the block


def count_live_tiles(mask: Mask, queries: Labels, keys: Labels, size: int) -> np.ndarray:
    """Returns how many key tiles are live for each query tile. The labels are one row of self-attention.

    It runs on the host, and never makes the map, whose size is quadratic. Most masks have large regions in which all
    tiles are live or none is, so it judges whole blocks of tiles first, and splits only those that are mixed. The time
    then follows the length of the mask's outline.
    """
    tiles = queries.segment.shape[1] // size
    levels = 1
    while _FAN_OUT**levels < tiles:
        levels += 1
    query_blocks = _blocks_by_level(queries, size, levels)
    key_blocks = _blocks_by_level(keys, size, levels)
    counts = [np.zeros(_FAN_OUT ** (levels - level), np.int64) for level in range(levels)]

    def split(level: int, rows: np.ndarray, columns: np.ndarray) -> None:
        """Judges the blocks of `level` that make up these pairs of blocks of the level above."""
        rows = _FAN_OUT * rows[:, None, None] + np.arange(_FAN_OUT)[:, None]
        columns = _FAN_OUT * columns[:, None, None] + np.arange(_FAN_OUT)
        query, key = query_blocks[level], key_blocks[level]
        any_live, _ = mask.classify(_take(query.widest, rows), _take(key.widest, columns))
        all_live, _ = mask.classify(_take(query.narrowest, rows), _take(key.narrowest, columns))
        np.add.at(counts[level], rows[..., 0], all_live.sum(-1) * _FAN_OUT**level)
        pair, row, column = np.nonzero(any_live & ~all_live)  # a single tile is never mixed
        for first in range(0, len(pair), _PAIRS_AT_ONCE):
            some = slice(first, first + _PAIRS_AT_ONCE)
            split(level - 1, rows[pair[some], row[some], 0], columns[pair[some], 0, column[some]])

    split(levels - 1, np.zeros(1, int), np.zeros(1, int))
    return np.sum([np.repeat(count, _FAN_OUT**level)[:tiles] for level, count in enumerate(counts)], axis=0)


def _blocks_by_level(labels: Labels, size: int, levels: int) -> list[_Blocks]:
    """A block of level n has `_FAN_OUT ** n` tiles. The row is filled up with tiles of padding."""
    tiles = label_range(labels, (-1, 1, size))
    padding = 0, _FAN_OUT**levels - tiles.least.segment.size
    least = tiles.least.map(lambda label: np.pad(label.ravel(), padding, constant_values=np.iinfo(np.int32).max))
    most = tiles.most.map(lambda label: np.pad(label.ravel(), padding, constant_values=-1))

    def blocks(tiles_in_block: int) -> _Blocks:
        def smallest(label: np.ndarray) -> np.ndarray:
            return label.reshape(-1, tiles_in_block).min(1)

        def largest(label: np.ndarray) -> np.ndarray:
            return label.reshape(-1, tiles_in_block).max(1)

        widest = LabelRange(least.map(smallest), most.map(largest))
        narrowest = LabelRange(least.map(largest), most.map(smallest))
        return _Blocks(widest, narrowest)

    return [blocks(_FAN_OUT**level) for level in range(levels)]


def _take(blocks: LabelRange, indices: np.ndarray) -> LabelRange:
    least, most = (labels.map(lambda label: label[indices]) for labels in (blocks.least, blocks.most))
    return LabelRange(least, most, one_document=False)
