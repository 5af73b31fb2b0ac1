"""The `pallas` kernel's three programs, in Triton's own language.

Each owns one tile of one head, and loops over the live tiles of the other side: first the full ones, and then those
that need the mask. Softmax is done in base 2, and every `lse` here is in that base. Matrices are `[batch, seq, heads,
width]` and vectors `[batch, heads, seq]`, in whole tiles.

Triton's arrays have sizes that are powers of two, so keys of 192 are held as `dim` = 128 and `rest` = 64.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3.4028234663852886e38)


class Constants(NamedTuple):
    queries: int
    keys: int
    heads: int
    key_heads: int
    dim: int
    rest: int
    value_dim: int
    tile: int  # tokens that a program owns
    step: int  # tokens of the other side per turn of its loop
    scale: float
    soft_cap: float | None
    left: int | None
    right: int | None


@triton.jit
def _matrix(
    x: tl.tensor,
    row: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    length: tl.constexpr,
    heads: tl.constexpr,
    width: tl.constexpr,
) -> Any:
    """Where a token's head starts. Only this offset can pass int32."""
    return x + ((row.to(tl.int64) * length + token) * heads + head) * width


@triton.jit
def _block(start: tl.tensor, stride: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr) -> Any:
    return start + tl.arange(0, rows)[:, None] * stride + tl.arange(0, columns)[None, :]


@triton.jit
def _vector(x: tl.tensor, line: tl.tensor, token: tl.tensor, length: tl.constexpr, count: tl.constexpr) -> Any:
    return x + line.to(tl.int64) * length + token + tl.arange(0, count)


@triton.jit
def _load_pieces(start: tl.tensor, heads: tl.constexpr, rows: tl.constexpr, c: tl.constexpr) -> Any:
    """Of q or k. Where there is no rest, the second is never used."""
    first = tl.load(_block(start, heads * (c.dim + c.rest), rows, c.dim))
    return first, tl.load(_block(start + c.dim, heads * (c.dim + c.rest), rows, c.rest)) if c.rest else first


@triton.jit
def _store_pieces(start: tl.tensor, first: tl.tensor, rest: tl.tensor, heads: tl.constexpr, c: tl.constexpr) -> None:
    tl.store(_block(start, heads * (c.dim + c.rest), c.tile, c.dim), first * c.scale)
    if c.rest:
        tl.store(_block(start + c.dim, heads * (c.dim + c.rest), c.tile, c.rest), rest * c.scale)


@triton.jit
def _logits(a: tl.tensor, a_rest: tl.tensor, b: tl.tensor, b_rest: tl.tensor, c: tl.constexpr) -> Any:
    """The logits in base 2, and the slope of the soft cap."""
    scores = tl.dot(a, tl.trans(b))
    if c.rest:
        scores = tl.dot(a_rest, tl.trans(b_rest), scores)
    if c.soft_cap is None:
        logits, slope = scores * (c.scale * LOG2_E), 1.0
    else:
        squashed = 1 - 2 / (1 + tl.exp2(scores * (2 * LOG2_E * c.scale / c.soft_cap)))  # tanh
        logits, slope = squashed * (c.soft_cap * LOG2_E), 1 - squashed * squashed
    return logits, slope


@triton.jit
def _visible(
    query_ids: tl.tensor, query_places: tl.tensor, key_ids: tl.tensor, key_places: tl.tensor, c: tl.constexpr
) -> Any:
    """`Mask.visible`"""
    visible, lag = (query_ids == key_ids) & (query_ids >= 0), query_places - key_places
    if c.left is not None:
        visible &= lag <= c.left
    if c.right is not None:
        visible &= lag >= -c.right
    return visible


@triton.jit
def _sees(
    labels: tl.tuple, row: tl.tensor, query: tl.tensor, key: tl.tensor, keys_first: tl.constexpr, c: tl.constexpr
) -> Any:
    """Of the tile whose first tokens are `query` and `key`."""
    queries: tl.constexpr = c.step if keys_first else c.tile
    keys: tl.constexpr = c.tile if keys_first else c.step
    down: tl.constexpr = 0 if keys_first else 1
    return _visible(
        tl.expand_dims(tl.load(_vector(labels[0], row, query, c.queries, queries)), down),
        tl.expand_dims(tl.load(_vector(labels[1], row, query, c.queries, queries)), down),
        tl.expand_dims(tl.load(_vector(labels[2], row, key, c.keys, keys)), 1 - down),
        tl.expand_dims(tl.load(_vector(labels[3], row, key, c.keys, keys)), 1 - down),
        c,
    )


@triton.jit
def _runs(
    table: tl.tensor, row: tl.tensor, tile: tl.tensor, masked: tl.constexpr, tiles: tl.constexpr, others: tl.constexpr
) -> Any:
    """`tiles.Runs`, from a table of `[batch, tiles, full and partial, number and edges]`."""
    start = table + ((row.to(tl.int64) * tiles + tile) * 2 + masked) * (others + 2)
    return tl.load(start), start + 1


@triton.jit
def forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    query_ids: tl.tensor,
    query_places: tl.tensor,
    key_ids: tl.tensor,
    key_places: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    c: tl.constexpr,
) -> None:
    # Under a causal mask late queries have the most work, and should start first.
    tile, head, row = c.queries // c.tile - 1 - tl.program_id(0), tl.program_id(1), tl.program_id(2)
    labels = query_ids, query_places, key_ids, key_places
    query, key_head = tile * c.tile, head // (c.heads // c.key_heads)
    own, own_rest = _load_pieces(_matrix(q, row, query, head, c.queries, c.heads, c.dim + c.rest), c.heads, c.tile, c)

    # The peak starts finite, so that a query that has seen nothing yet never computes inf - inf.
    peak, total = tl.full([c.tile], LOWEST, tl.float32), tl.zeros([c.tile], tl.float32)
    sums = tl.zeros([c.tile, c.value_dim], tl.float32)
    for masked in tl.static_range(2):
        runs, edges = _runs(table, row, tile, masked, c.queries // c.tile, c.keys // c.step)
        for run in range(runs):
            start, stop = tl.load(edges + 2 * run), tl.load(edges + 2 * run + 1)
            for key in range(start * c.step, stop * c.step, c.step):
                of_k = _matrix(k, row, key, key_head, c.keys, c.key_heads, c.dim + c.rest)
                other, other_rest = _load_pieces(of_k, c.key_heads, c.step, c)
                logits = _logits(own, own_rest, other, other_rest, c)[0]
                if masked:
                    logits = tl.where(_sees(labels, row, query, key, False, c), logits, -float("inf"))
                new_peak = tl.maximum(peak, tl.max(logits, 1))
                weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
                of_v = _matrix(v, row, key, key_head, c.keys, c.key_heads, c.value_dim)
                values = tl.load(_block(of_v, c.key_heads * c.value_dim, c.step, c.value_dim))
                sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
                peak, total = new_peak, decay * total + tl.sum(weights, 1)

    of_out = _matrix(out, row, query, head, c.queries, c.heads, c.value_dim)
    tl.store(
        _block(of_out, c.heads * c.value_dim, c.tile, c.value_dim), sums / tl.where(total == 0, 1.0, total)[:, None]
    )
    tl.store(_vector(lse, row * c.heads + head, query, c.queries, c.tile), peak + tl.log2(total))


@triton.jit
def query_gradient(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    query_ids: tl.tensor,
    query_places: tl.tensor,
    key_ids: tl.tensor,
    key_places: tl.tensor,
    table: tl.tensor,
    dout: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    dq: tl.tensor,
    c: tl.constexpr,
) -> None:
    tile, head, row = c.queries // c.tile - 1 - tl.program_id(0), tl.program_id(1), tl.program_id(2)
    labels = query_ids, query_places, key_ids, key_places
    query, key_head = tile * c.tile, head // (c.heads // c.key_heads)
    own, own_rest = _load_pieces(_matrix(q, row, query, head, c.queries, c.heads, c.dim + c.rest), c.heads, c.tile, c)
    of_dout = _matrix(dout, row, query, head, c.queries, c.heads, c.value_dim)
    from_above = tl.load(_block(of_dout, c.heads * c.value_dim, c.tile, c.value_dim))
    own_lse = tl.load(_vector(lse, row * c.heads + head, query, c.queries, c.tile))[:, None]
    own_delta = tl.load(_vector(delta, row * c.heads + head, query, c.queries, c.tile))[:, None]

    sums, sums_rest = tl.zeros(own.shape, tl.float32), tl.zeros(own_rest.shape, tl.float32)
    for masked in tl.static_range(2):
        runs, edges = _runs(table, row, tile, masked, c.queries // c.tile, c.keys // c.step)
        for run in range(runs):
            start, stop = tl.load(edges + 2 * run), tl.load(edges + 2 * run + 1)
            for key in range(start * c.step, stop * c.step, c.step):
                of_k = _matrix(k, row, key, key_head, c.keys, c.key_heads, c.dim + c.rest)
                other, other_rest = _load_pieces(of_k, c.key_heads, c.step, c)
                logits, slope = _logits(own, own_rest, other, other_rest, c)
                weights = tl.exp2(logits - own_lse)
                if masked:
                    weights = tl.where(_sees(labels, row, query, key, False, c), weights, 0.0)
                of_v = _matrix(v, row, key, key_head, c.keys, c.key_heads, c.value_dim)
                values = tl.load(_block(of_v, c.key_heads * c.value_dim, c.step, c.value_dim))
                dscores = (weights * slope * (tl.dot(from_above, tl.trans(values)) - own_delta)).to(values.dtype)
                sums = tl.dot(dscores, other, sums)
                if c.rest:
                    sums_rest = tl.dot(dscores, other_rest, sums_rest)

    _store_pieces(_matrix(dq, row, query, head, c.queries, c.heads, c.dim + c.rest), sums, sums_rest, c.heads, c)


@triton.jit
def key_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    query_ids: tl.tensor,
    query_places: tl.tensor,
    key_ids: tl.tensor,
    key_places: tl.tensor,
    table: tl.tensor,
    dout: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    c: tl.constexpr,
) -> None:
    """Sums over the query heads of the group. Scores are keys by queries, so that none is transposed."""
    tile, key_head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    labels, key = (query_ids, query_places, key_ids, key_places), tile * c.tile
    of_k = _matrix(k, row, key, key_head, c.keys, c.key_heads, c.dim + c.rest)
    own, own_rest = _load_pieces(of_k, c.key_heads, c.tile, c)
    of_v = _matrix(v, row, key, key_head, c.keys, c.key_heads, c.value_dim)
    values = tl.load(_block(of_v, c.key_heads * c.value_dim, c.tile, c.value_dim))

    sums, sums_rest = tl.zeros(own.shape, tl.float32), tl.zeros(own_rest.shape, tl.float32)
    value_sums = tl.zeros(values.shape, tl.float32)
    for head in range(key_head * (c.heads // c.key_heads), (key_head + 1) * (c.heads // c.key_heads)):
        for masked in tl.static_range(2):
            runs, edges = _runs(table, row, tile, masked, c.keys // c.tile, c.queries // c.step)
            for run in range(runs):
                start, stop = tl.load(edges + 2 * run), tl.load(edges + 2 * run + 1)
                for query in range(start * c.step, stop * c.step, c.step):
                    of_q = _matrix(q, row, query, head, c.queries, c.heads, c.dim + c.rest)
                    other, other_rest = _load_pieces(of_q, c.heads, c.step, c)
                    logits, slope = _logits(own, own_rest, other, other_rest, c)
                    other_lse = tl.load(_vector(lse, row * c.heads + head, query, c.queries, c.step))[None, :]
                    weights = tl.exp2(logits - other_lse)
                    if masked:
                        weights = tl.where(_sees(labels, row, query, key, True, c), weights, 0.0)
                    of_dout = _matrix(dout, row, query, head, c.queries, c.heads, c.value_dim)
                    from_above = tl.load(_block(of_dout, c.heads * c.value_dim, c.step, c.value_dim))
                    value_sums = tl.dot(weights.to(values.dtype), from_above, value_sums)
                    other_delta = tl.load(_vector(delta, row * c.heads + head, query, c.queries, c.step))[None, :]
                    dscores = (weights * slope * (tl.dot(values, tl.trans(from_above)) - other_delta)).to(values.dtype)
                    sums = tl.dot(dscores, other, sums)
                    if c.rest:
                        sums_rest = tl.dot(dscores, other_rest, sums_rest)

    _store_pieces(_matrix(dk, row, key, key_head, c.keys, c.key_heads, c.dim + c.rest), sums, sums_rest, c.key_heads, c)
    of_dv = _matrix(dv, row, key, key_head, c.keys, c.key_heads, c.value_dim)
    tl.store(_block(of_dv, c.key_heads * c.value_dim, c.tile, c.value_dim), value_sums)
