"""Flash attention in plain JAX, which runs on CPUs and on any other platform.

It splits the work into head groups, so that a tile of scores stays in the processor's cache. A head group is a few KV
heads of one row, with their query heads. The query heads that share a KV head are stacked as extra rows of a tile, so
keys are never repeated. Inside a head group, arrays are `[tiles, kv_heads, rows, width]` in float32, labels are
`[tiles, rows]`, and q has been scaled already.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import Tree, ceil_div, pad_to_multiple
from jaxcp._shapes import Float, Shaped
from jaxcp.attn.kernels.backend import Setting, Settings
from jaxcp.attn.kernels.contract import AttentionOutput, BackwardInputs, Gradients, Keys, Queries, Scoring, schedule_for
from jaxcp.attn.kernels.pairs import distance, is_kept
from jaxcp.attn.masks import Labels
from jaxcp.attn.schedule import TileRuns, Tiling, fold_tiles
from jaxcp.kernels.operation import Backend


@dataclass(frozen=True)
class XlaKernel:
    max_block: int = 512
    scores_per_step: int = 2 * 512 * 512
    name: ClassVar[str] = "xla"
    interpret: ClassVar[bool] = False

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def forward(
        self, queries: Queries, keys: Keys, scoring: Scoring, running: AttentionOutput | None = None
    ) -> AttentionOutput:
        sizes = self._sizes(queries, keys)
        rows = schedule_for(self.tilings(queries, keys, scoring)[0], queries, keys, scoring).rows

        def add_group(head_group: _HeadGroup, result: AttentionOutput) -> AttentionOutput:
            inputs = sizes.read(queries, keys, head_group, scoring.scale)
            part = forward_group(scoring, *inputs, take(rows, head_group.row))
            return jax.tree.map(partial(head_group.write, tile=sizes.block_q), result, part)

        blank = AttentionOutput(*(_blank(queries.q, (*queries.q.shape[:3], width)) for width in (keys.v.shape[-1], 1)))
        out, lse = sizes.fold_head_groups(add_group, blank)
        if running is None:
            return AttentionOutput(out.astype(queries.q.dtype), lse[..., 0])
        return merge(running, AttentionOutput(out, lse[..., 0]))

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def backward(
        self, queries: Queries, keys: Keys, bwd: BackwardInputs, scoring: Scoring, running: Array | None = None
    ) -> Gradients:
        sizes = self._sizes(queries, keys)
        columns = schedule_for(self.tilings(queries, keys, scoring)[1], queries, keys, scoring).rows
        bwd = BackwardInputs(bwd.dout, bwd.lse[..., None], bwd.delta[..., None])

        def add_group(head_group: _HeadGroup, result: Gradients) -> Gradients:
            own_bwd = jax.tree.map(partial(head_group.read, tile=sizes.block_q), bwd)
            inputs = sizes.read(queries, keys, head_group, scoring.scale)
            dqueries, dkeys = backward_group(scoring, *inputs, own_bwd, take(columns, head_group.row))
            dqueries = dqueries._replace(q=dqueries.q * scoring.scale)
            return Gradients(
                jax.tree.map(partial(head_group.write, tile=sizes.block_q), result.queries, dqueries),
                jax.tree.map(partial(head_group.write, tile=sizes.block_kv), result.keys, dkeys),
            )

        blank = jax.tree.map(lambda x: _blank(x, x.shape), Gradients.like(queries, keys))
        share = sizes.fold_head_groups(add_group, blank)
        if running is None:
            return share.with_matrices(lambda x: x.astype(queries.q.dtype))
        return share._replace(queries=share.queries._replace(q=running + share.queries.q))

    def tilings(self, queries: Queries, keys: Keys, scoring: Scoring) -> list[Tiling]:
        blocks = self._sizes(queries, keys)[-2:]
        return [Tiling(*blocks, owns_keys, blocks) for owns_keys in (False, True)]

    def tiles(self, queries: Queries, keys: Keys, scoring: Scoring) -> Settings:
        """This kernel has one tile size, which tuning reads from the last of the three settings."""
        return Settings(*[Setting(self.max_block, self.max_block, 0, 0)] * 3)

    def _sizes(self, queries: Queries, keys: Keys) -> "_Sizes":
        (batch, query_length, heads, _), (_, key_length, kv_heads, _) = queries.q.shape, keys.k.shape
        group = heads // kv_heads
        # Under GQA, `block_q` is divided by 2 or 4 and not by the group, since sizes like 512 / 3 are a quarter slower.
        block_q = _even_block(query_length, ceil_div(self.max_block, 4 if group >= 4 else min(group, 2)))
        block_kv = _even_block(key_length, self.max_block)
        fitting = max(1, self.scores_per_step // (group * block_q * block_kv))
        together = max(count for count in range(1, min(fitting, kv_heads) + 1) if kv_heads % count == 0)
        return _Sizes(batch, kv_heads // together, together, group, block_q, block_kv)


def _even_block(length: int, limit: int) -> int:
    """Cuts `length` into an even number of equal tiles, so that zigzag's two chunks meet between tiles."""
    return ceil_div(length, 2 * ceil_div(length, 2 * limit))


def _blank(like: Array, shape: tuple[int, ...]) -> Array:
    return jnp.zeros_like(like, jnp.float32, shape=shape)


class _HeadGroup(NamedTuple):
    row: Any
    number: Any  # within the row
    per_row: int
    kv_heads: int

    def read(self, x: Shaped[Array, "batch seq heads width"], tile: int) -> Shaped[Array, "tiles kv_heads rows width"]:
        _, length, heads, width = x.shape
        x = lax.dynamic_slice(x, self._corner(heads), (1, length, heads // self.per_row, width))
        x = pad_to_multiple(x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x, tile)
        x = x.reshape(x.shape[1] // tile, tile, self.kv_heads, -1, width).transpose(0, 2, 3, 1, 4)
        return x.reshape(len(x), self.kv_heads, -1, width)

    def write(
        self, x: Float[Array, "batch seq heads width"], tiles: Float[Array, "tiles kv_heads rows padded"], tile: int
    ) -> Float[Array, "batch seq heads width"]:
        _, length, heads, width = x.shape
        tiles = tiles[..., :width].reshape(len(tiles), -1, tile, width).swapaxes(1, 2)
        return lax.dynamic_update_slice(x, tiles.reshape(1, -1, *tiles.shape[2:])[:, :length], self._corner(heads))

    def _corner(self, heads: int) -> tuple[Any, ...]:
        return self.row, 0, self.number * (heads // self.per_row), 0


class _Sizes(NamedTuple):
    batch: int
    groups_per_row: int
    kv_heads: int  # in one head group
    group: int  # the query heads for each KV head
    block_q: int
    block_kv: int

    def fold_head_groups(self, visit: Callable[[_HeadGroup, Tree], Tree], carry: Tree) -> Tree:
        """Visits the head groups in a loop. A `vmap` would visit, in every row, each tile that is live in any row."""

        def step(index: Array, carry: Tree) -> Tree:
            count = self.groups_per_row
            return visit(_HeadGroup(index // count, index % count, count, self.kv_heads), carry)

        return lax.fori_loop(0, self.batch * self.groups_per_row, step, carry)

    def read(self, queries: Queries, keys: Keys, head_group: _HeadGroup, scale: float) -> tuple[Queries, Keys]:
        def tiles_of(tokens: Any, tile: int, copies: int) -> Any:
            labels = tokens.labels.padded(tile).map(lambda label: take(label, head_group.row).reshape(-1, tile))
            arrays = jax.tree.map(partial(head_group.read, tile=tile), tokens._replace(labels=None))
            return arrays._replace(labels=labels.map(lambda label: jnp.tile(label, copies)))

        queries = tiles_of(queries._replace(schedules=None), self.block_q, self.group)
        bias = jax.tree.map(partial(pad_to_multiple, multiple=self.block_kv, axis=-1), queries.bias)
        return queries._replace(q=queries.q * scale, bias=bias), tiles_of(keys, self.block_kv, 1)


def take(tree: Tree, index: Array) -> Tree:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False), tree)


def _add_at(total: Array, part: Array, tile: Array) -> Array:
    return lax.dynamic_update_index_in_dim(total, take(total, tile) + part, tile, 0, allow_negative_indices=False)


class _Tile(NamedTuple):
    """One tile of scores: `[heads, rows, keys]`, or `[heads, keys, rows]` if `keys_first`."""

    scoring: Scoring
    queries: Queries
    keys: Keys
    column: Array  # the number of the tile of keys
    keys_first: bool

    def oriented(self, x: Array) -> Array:
        return x.mT if self.keys_first else x

    @property
    def labels(self) -> tuple[Labels, Labels]:
        query = self.queries.labels.map(lambda label: self.oriented(label[:, None]))
        return query, self.keys.labels.map(lambda label: self.oriented(label[None, :]))

    def products(self, by_query: Array, by_key: Array) -> Array:
        return jnp.einsum("had,hbd->hab", *((by_key, by_query) if self.keys_first else (by_query, by_key)))

    def capped(self) -> Array:
        products, cap = self.products(self.queries.q, self.keys.k), self.scoring.soft_cap
        return products if cap is None else cap * jnp.tanh(products / cap)

    def logits(self, capped: Array) -> Array:
        (heads, rows, _), keys, logits = self.queries.q.shape, self.keys.k.shape[1], capped
        if self.queries.bias is not None:
            logits += self.oriented(lax.dynamic_slice_in_dim(self.queries.bias, self.column * keys, keys, axis=-1))
        if self.keys.bias is not None:
            by_head = self.keys.bias.reshape(heads, -1, keys)
            logits += self.oriented(jnp.repeat(by_head, rows // by_head.shape[1], axis=1))
        if self.queries.slopes is not None:
            logits -= self.oriented(self.queries.slopes) * self.distances()
        return logits

    def distances(self) -> Array:
        return distance(*(labels.token_index for labels in self.labels))

    def masked(self, x: Array, filler: float) -> Array:
        return jnp.where(self.scoring.mask.visible(*self.labels), x, filler)

    def dropped(self, x: Array) -> Array:
        if not (rate := self.scoring.dropout_rate):
            return x
        return jnp.where(is_kept(self.oriented(self.queries.seeds), self.labels[1].token_index, rate), x, 0.0)


def forward_group(scoring: Scoring, queries: Queries, keys: Keys, rows: TileRuns) -> AttentionOutput:
    """Runs an online softmax for each block of queries."""

    def attend(query_tile: tuple[Queries, TileRuns]) -> AttentionOutput:
        queries, row = query_tile

        def visit(column: Array, state: Any, masked: bool) -> Any:
            out, peak, total = state
            tile = _Tile(scoring, queries, take(keys, column), column, keys_first=False)
            logits = tile.logits(tile.capped())
            if masked:
                logits = tile.masked(logits, -jnp.inf)
            new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
            weights = jnp.exp(logits - new_peak)
            decay = jnp.exp(peak - new_peak)
            out = decay * out + tile.dropped(weights) @ tile.keys.v
            return out, new_peak, decay * total + weights.sum(-1, keepdims=True)

        out = jnp.zeros_like(queries.q, shape=(*queries.q.shape[:2], keys.v.shape[-1]))
        total = jnp.zeros_like(queries.q[..., :1])
        # The peak starts finite, so that a query that has seen nothing yet never computes inf - inf.
        peak = jnp.full_like(total, jnp.finfo(jnp.float32).min)
        out, peak, total = fold_tiles(row, visit, (out, peak, total))
        return AttentionOutput(out / jnp.where(total == 0, 1, total), peak + jnp.log(total))

    return lax.map(attend, (queries, rows))


def merge(a: AttentionOutput, b: AttentionOutput) -> AttentionOutput:
    """Combines attention over two disjoint sets of keys into attention over their union."""
    lse = jnp.logaddexp(a.lse, b.lse)
    finite_lse = jnp.where(jnp.isneginf(lse), 0, lse)
    share_a, share_b = (jnp.exp(part.lse - finite_lse)[..., None] for part in (a, b))
    return AttentionOutput(share_a * a.out + share_b * b.out, lse)


def backward_group(scoring: Scoring, queries: Queries, keys: Keys, bwd: BackwardInputs, columns: TileRuns) -> Gradients:
    """Computes all gradients in one pass over the tiles.

    Scores are held as keys by queries, and dq is held transposed, so that no product has to transpose a tile of scores.
    """

    def differentiate(dqueries: Queries, key_tile: tuple[Keys, TileRuns, Array]) -> tuple[Queries, Keys]:
        keys, live_rows, column = key_tile
        k_transposed = keys.k.mT

        def visit(row: Array, sums: Gradients, masked: bool) -> Gradients:
            tile = _Tile(scoring, take(queries, row), keys, column, keys_first=True)
            dout, lse, delta, _ = take(bwd, row)
            capped = tile.capped()
            weights = jnp.exp(tile.logits(capped) - lse.mT)
            if masked:
                weights = tile.masked(weights, 0.0)
            dlogits = weights * (tile.dropped(tile.products(dout, keys.v)) - delta.mT)
            dproducts = dlogits if scoring.soft_cap is None else dlogits * (1 - jnp.square(capped / scoring.soft_cap))

            dqueries, dkeys = _add_options(sums, tile, dlogits, row)
            return Gradients(
                dqueries._replace(q=_add_at(dqueries.q, k_transposed @ dproducts, row)),
                dkeys._replace(k=dkeys.k + dproducts @ tile.queries.q, v=dkeys.v + tile.dropped(weights) @ dout),
            )

        dkeys = jax.tree.map(jnp.zeros_like, keys._replace(labels=None))
        sums = fold_tiles(live_rows, visit, Gradients(dqueries, dkeys))
        return sums.queries, sums.keys

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x.mT), Gradients.like(queries, keys).queries)
    dqueries, dkeys = lax.scan(differentiate, zeros, (keys, columns, jnp.arange(len(keys.k))))
    return Gradients(jax.tree.map(jnp.matrix_transpose, dqueries), dkeys)


def _add_options(sums: Gradients, tile: _Tile, dlogits: Array, row: Array) -> Gradients:
    """Adds a tile's share to the gradients of the biases and the slopes."""
    (dqueries, dkeys), (heads, keys, _) = sums, dlogits.shape
    if dqueries.bias is not None:
        corner = tuple(map(jnp.int32, (row, 0, tile.column * keys, 0)))
        dqueries = dqueries._replace(bias=lax.dynamic_update_slice(dqueries.bias, dlogits[None], corner))
    if dqueries.slopes is not None:
        share = -jnp.sum(dlogits * tile.distances(), axis=1, keepdims=True)
        dqueries = dqueries._replace(slopes=_add_at(dqueries.slopes, share, row))
    if dkeys.bias is not None:
        by_head = dlogits.reshape(heads, keys, dkeys.bias.shape[1] // keys, -1).sum(-1).mT
        dkeys = dkeys._replace(bias=dkeys.bias + by_head.reshape(dkeys.bias.shape))
    return Gradients(dqueries, dkeys)


BACKENDS = {
    "xla": Backend(
        obstacle=lambda *_: None,
        make=lambda _, settings: XlaKernel(settings.key_gradients.block_own) if settings else XlaKernel(),
        variations=lambda setting, _: ({"block_own": n} for n in (setting.block_own // 2, 2 * setting.block_own)),
        tuned_programs=("key_gradients",),
    )
}
