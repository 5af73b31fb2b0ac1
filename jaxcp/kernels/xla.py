"""Blockwise attention in plain JAX, for CPUs and any other platform.

The work is cut into lanes, each a few key heads of one row, so that a tile of scores stays in the cache. The
query heads of a group are stacked as extra rows of a tile, so keys are never repeated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import Tree, ceil_div, pad_to_multiple
from jaxcp._shapes import Float
from jaxcp.kernels.contract import Attended, Gradients, Keys, Queries, Scoring, Upstream
from jaxcp.mask import Labels
from jaxcp.tiles import Schedule, TileMap, fold_tiles, schedule, tile_map

_Sums = tuple[Array, Array, Array]


@dataclass(frozen=True)
class XlaKernel:
    max_tile: int = 512
    scores_per_step: int = 2 * 512 * 512
    name: ClassVar[str] = "xla"
    interpret: ClassVar[bool] = False

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def forward(self, queries: Queries, keys: Keys, scoring: Scoring) -> Attended:
        rows, columns, tiles = self._cut(queries, keys, scoring)
        per_row = rows.tiled_labels(queries.labels), columns.tiled_labels(keys.labels), schedule(tiles)

        def add_lane(lane: _Lane, result: Attended) -> Attended:
            q, k, v = rows.read(queries.q, lane), columns.read(keys.k, lane), columns.read(keys.v, lane)
            out, lse = _forward_lane(scoring, q * scoring.scale, k, v, *lane.row_of(per_row))
            return Attended(rows.write(result.out, out, lane), rows.write(result.lse, lse, lane))

        blank = Attended(_blank(queries.q, keys.v.shape[-1]), _blank(queries.q, 1))
        out, lse = columns.fold_lanes(keys.k, add_lane, blank)
        return Attended(out, lse[..., 0])

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def backward(self, queries: Queries, keys: Keys, upstream: Upstream, scoring: Scoring) -> Gradients:
        rows, columns, tiles = self._cut(queries, keys, scoring)
        per_row = rows.tiled_labels(queries.labels), columns.tiled_labels(keys.labels), schedule(tiles.transposed())

        def add_lane(lane: _Lane, result: Gradients) -> Gradients:
            q, k, v = rows.read(queries.q, lane), columns.read(keys.k, lane), columns.read(keys.v, lane)
            lse, delta = (rows.read(x[..., None], lane).mT for x in (upstream.lse, upstream.delta))
            from_above = Upstream(rows.read(upstream.dout, lane), lse, delta)
            dq, dk, dv = _backward_lane(scoring, q * scoring.scale, k, v, from_above, *lane.row_of(per_row))
            return Gradients(
                rows.write(result.dq, dq * scoring.scale, lane),
                columns.write(result.dk, dk, lane),
                columns.write(result.dv, dv, lane),
            )

        blank = Gradients(*(_blank(x, x.shape[-1]) for x in (queries.q, keys.k, keys.v)))
        return columns.fold_lanes(keys.k, add_lane, blank)

    def _cut(self, queries: Queries, keys: Keys, scoring: Scoring) -> tuple["_Tiling", "_Tiling", TileMap]:
        (_, query_length, heads, _), (_, key_length, key_heads, _) = queries.q.shape, keys.k.shape
        group = heads // key_heads
        query_tile = _even_tile(query_length, ceil_div(self.max_tile, min(group, 4)))
        key_tile = _even_tile(key_length, self.max_tile)
        fitting = max(1, self.scores_per_step // (group * query_tile * key_tile))
        lane_heads = max(count for count in range(1, min(fitting, key_heads) + 1) if key_heads % count == 0)
        labels = queries.labels.padded(query_tile), keys.labels.padded(key_tile)
        tiles = tile_map(scoring.mask, *labels, query_tile, key_tile)
        return _Tiling(query_tile, lane_heads, group), _Tiling(key_tile, lane_heads, 1), tiles


def _even_tile(length: int, limit: int) -> int:
    """Cuts `length` into an even number of equal tiles, so that zigzag's two chunks meet between tiles."""
    return ceil_div(length, 2 * ceil_div(length, 2 * limit))


def _blank(like: Array, dim: int) -> Array:
    return jnp.zeros_like(like, jnp.float32, shape=(*like.shape[:3], dim))


class _Lane(NamedTuple):
    row: Array
    number: Array  # within the row

    def row_of(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: _take(x, self.row), tree)


@dataclass(frozen=True)
class _Tiling:
    """How the queries, or the keys, are cut into lanes and tiles."""

    tile: int
    lane_heads: int
    group: int

    def fold_lanes(self, x: Array, visit: Callable[[_Lane, Tree], Tree], carry: Tree) -> Tree:
        """A loop, since a `vmap` would visit every tile that is live in any row."""
        lanes = x.shape[2] // (self.lane_heads * self.group)
        return lax.fori_loop(0, len(x) * lanes, lambda i, carry: visit(_Lane(*divmod(i, lanes)), carry), carry)

    def read(self, x: Float[Array, "batch seq heads dim"], lane: _Lane) -> Float[Array, "tiles lane_heads rows dim"]:
        _, length, _, dim = x.shape
        x = lax.dynamic_slice(x, self._corner(lane), (1, length, self.lane_heads * self.group, dim))
        x = pad_to_multiple(x.astype(jnp.float32), self.tile).reshape(-1, self.tile, self.lane_heads, self.group, dim)
        return x.transpose(0, 2, 3, 1, 4).reshape(-1, self.lane_heads, self.group * self.tile, dim)

    def write(
        self, x: Float[Array, "batch seq heads dim"], tiles: Float[Array, "tiles lane_heads rows dim"], lane: _Lane
    ) -> Float[Array, "batch seq heads dim"]:
        _, length, _, dim = x.shape
        tiles = tiles.reshape(-1, self.lane_heads * self.group, self.tile, dim).swapaxes(1, 2)
        return lax.dynamic_update_slice(x, tiles.reshape(1, -1, *tiles.shape[2:])[:, :length], self._corner(lane))

    def tiled_labels(self, labels: Labels) -> Labels:
        tiled = (label.reshape(len(label), -1, self.tile) for label in labels.padded(self.tile))
        return Labels(*(jnp.tile(label, self.group) for label in tiled))

    def _corner(self, lane: _Lane) -> tuple[Any, ...]:
        return lane.row, 0, lane.number * self.lane_heads * self.group, 0


def _take(tiles: Array, tile: Array) -> Array:
    return lax.dynamic_index_in_dim(tiles, tile, keepdims=False, allow_negative_indices=False)


def _capped(logits: Array, soft_cap: float | None) -> Array:
    return logits if soft_cap is None else soft_cap * jnp.tanh(logits / soft_cap)


def _forward_lane(
    scoring: Scoring,
    q: Float[Array, "query_tiles heads rows dim"],
    k: Float[Array, "key_tiles heads keys dim"],
    v: Float[Array, "key_tiles heads keys value_dim"],
    query_labels: Labels,
    key_labels: Labels,
    rows: Schedule,
) -> tuple[Array, Array]:
    """An online softmax for each tile of queries."""

    def attend(query_tile: tuple[Array, Labels, Schedule]) -> tuple[Array, Array]:
        q, labels, row = query_tile

        def visit(tile: Array, state: _Sums, masked: bool) -> _Sums:
            out, peak, total = state
            logits = _capped(jnp.einsum("hqd,hkd->hqk", q, _take(k, tile)), scoring.soft_cap)
            if masked:
                visible = scoring.mask.visible(
                    Labels(*(label[:, None] for label in labels)),
                    Labels(*(_take(label, tile) for label in key_labels)),
                )
                logits = jnp.where(visible, logits, -jnp.inf)
            new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
            weights = jnp.exp(logits - new_peak)
            decay = jnp.exp(peak - new_peak)
            out = decay * out + jnp.einsum("hqk,hkd->hqd", weights, _take(v, tile))
            return out, new_peak, decay * total + weights.sum(-1, keepdims=True)

        out = jnp.zeros_like(q, shape=(*q.shape[:2], v.shape[-1]))
        total = jnp.zeros_like(q[..., :1])
        # The peak starts finite, so that a query that has seen nothing yet never computes inf - inf.
        peak = jnp.full_like(total, jnp.finfo(jnp.float32).min)
        out, peak, total = fold_tiles(row, visit, (out, peak, total))
        return out / jnp.where(total == 0, 1, total), peak + jnp.log(total)

    return lax.map(attend, (q, query_labels, rows))


def _backward_lane(
    scoring: Scoring,
    q: Float[Array, "query_tiles heads rows dim"],
    k: Float[Array, "key_tiles heads keys dim"],
    v: Float[Array, "key_tiles heads keys value_dim"],
    upstream: Upstream,
    query_labels: Labels,
    key_labels: Labels,
    columns: Schedule,
) -> tuple[Array, Array, Array]:
    """One pass for all three gradients.

    Scores are held as keys by queries and dq transposed, so that no product transposes a tile of scores.
    """

    def differentiate(dq: Array, key_tile: tuple[Array, Array, Labels, Schedule]) -> tuple[Array, Any]:
        k, v, labels, column = key_tile
        k_transposed = k.mT

        def visit(tile: Array, state: _Sums, masked: bool) -> _Sums:
            dq, dk, dv = state
            q_tile, dout, lse, delta = (_take(x, tile) for x in (q, *upstream))
            logits = _capped(jnp.einsum("hkd,hqd->hkq", k, q_tile), scoring.soft_cap)
            weights = jnp.exp(logits - lse)
            if masked:
                visible = scoring.mask.visible(
                    Labels(*(_take(label, tile) for label in query_labels)),
                    Labels(*(label[:, None] for label in labels)),
                )
                weights = jnp.where(visible, weights, 0)
            dlogits = weights * (jnp.einsum("hkd,hqd->hkq", v, dout) - delta)
            if scoring.soft_cap is not None:
                dlogits *= 1 - jnp.square(logits / scoring.soft_cap)
            dq_tile = _take(dq, tile) + jnp.einsum("hdk,hkq->hdq", k_transposed, dlogits)
            return (
                lax.dynamic_update_index_in_dim(dq, dq_tile, tile, 0, allow_negative_indices=False),
                dk + jnp.einsum("hkq,hqd->hkd", dlogits, q_tile),
                dv + jnp.einsum("hkq,hqd->hkd", weights, dout),
            )

        dq, dk, dv = fold_tiles(column, visit, (dq, jnp.zeros_like(k), jnp.zeros_like(v)))
        return dq, (dk, dv)

    dq, (dk, dv) = lax.scan(differentiate, jnp.zeros_like(q.mT), (k, v, key_labels, columns))
    return dq.mT, dk, dv
