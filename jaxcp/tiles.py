"""Which tiles of the score matrix are empty, partial or full, and a loop over those that are not empty.

The map is computed on the device from the labels, so document boundaries are data and never cause a compile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxcp._shapes import Bool
from jaxcp.mask import Labels, Mask

Carry = TypeVar("Carry")


class TileMap(NamedTuple):
    """Two boolean arrays of `[batch, query_tiles, key_tiles]`. A tile that is in neither is empty."""

    partial: Array  # may hold visible pairs, and needs the mask
    full: Array  # holds visible pairs only

    def transposed(self) -> "TileMap":
        return TileMap(self.partial.mT, self.full.mT)


class _Extent(NamedTuple):
    """The range of the labels in each tile, padding aside."""

    least: Labels
    most: Labels
    one_document: Array  # and no padding


def _extent(labels: Labels, shape: tuple[int, int, int]) -> _Extent:
    tiled = [label.reshape(len(label), *shape) for label in labels]
    real = tiled[0] >= 0
    least = Labels(*(label.min(-1, where=real, initial=jnp.iinfo(jnp.int32).max) for label in tiled))
    most = Labels(*(label.max(-1, where=real, initial=-1) for label in tiled))
    return _Extent(least, most, real.all(-1) & (least.segment == most.segment))


def tile_map(mask: Mask, queries: Labels, keys: Labels, query_tile: int, key_tile: int) -> TileMap:
    """Classifies tiles by the ranges of their labels. Where ranges cannot tell, a tile is partial.

    With NumPy labels it runs on the host.
    """
    query, key = _extent(queries, (-1, 1, query_tile)), _extent(keys, (1, -1, key_tile))
    least_lag = query.least.place - key.most.place
    most_lag = query.most.place - key.least.place

    share_a_document = (query.least.segment <= key.most.segment) & (key.least.segment <= query.most.segment)
    live = mask.within_reach(share_a_document, least_lag, most_lag)
    full = mask.within_reach(share_a_document & query.one_document & key.one_document, most_lag, least_lag)
    return TileMap(live & ~full, full)


class Runs(NamedTuple):
    """The stretches of consecutive tiles of one kind in each row of a map.

    A loop over a stretch has addresses that a GPU compiler can prefetch. A loop over a list would not.
    No cursor is carried from one stretch to the next, since Triton 3.7 drops a value that only bounds an inner loop.
    """

    number: Any  # [..., 1]
    edges: Any  # [..., tiles + 1]: each stretch's start and stop in turn, and then `tiles`


class Schedule(NamedTuple):
    partial: Runs
    full: Runs


def _runs(selected: Bool[Array, "batch rows tiles"]) -> Runs:
    tiles = selected.shape[-1]
    fenced = jnp.pad(selected, [(0, 0), (0, 0), (1, 1)])
    is_edge = fenced[..., 1:] != fenced[..., :-1]
    edges = jnp.where(is_edge, jnp.arange(tiles + 1, dtype=jnp.int32), tiles)
    return Runs(is_edge.sum(-1, keepdims=True, dtype=jnp.int32) // 2, jnp.sort(edges, stable=False))


def schedule(tiles: TileMap) -> Schedule:
    return Schedule(_runs(tiles.partial), _runs(tiles.full))


def busiest_first(rows: Schedule) -> Array:
    """The numbers of the rows, by how many live tiles they have."""
    lengths = (runs.edges[..., 1::2] - runs.edges[..., :-1:2] for runs in rows)
    return jnp.argsort(-jnp.concatenate(list(lengths), axis=-1).sum(-1), dtype=jnp.int32)


def fold_tiles(row: Schedule, visit: Callable[[Array, Carry, bool], Carry], carry: Carry) -> Carry:
    """Calls `visit(tile, carry, masked)` on each live tile of one row, given as arrays or as Pallas refs."""

    def fold_runs(runs: Runs, carry: Carry, masked: bool) -> Carry:
        def fold_run(run: Array, carry: Carry) -> Carry:
            start, stop = runs.edges[2 * run], runs.edges[2 * run + 1]
            return lax.fori_loop(start, stop, lambda tile, carry: visit(tile, carry, masked), carry)

        return lax.fori_loop(jnp.int32(0), runs.number[0], fold_run, carry)

    return fold_runs(row.partial, fold_runs(row.full, carry, masked=False), masked=True)
