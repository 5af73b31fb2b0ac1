"""The three GPU programs. Each owns one tile of one head, and loops over the live tiles on the other side.

No two programs write to the same place, so there are no atomics and the gradients are deterministic. The price
is that the dq and the dk-dv programs each compute the scores.

Softmax is done in base 2, which the hardware computes directly. Every `lse` here is in that base.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from jaxcp.kernels.contract import Attended, Keys, Queries, Scoring, Upstream
from jaxcp.mask import Labels
from jaxcp.tiles import Schedule, fold_tiles

LOG2_E = math.log2(math.e)
_ALL = slice(None)

Ref = Any
# Triton's arrays have sizes that are powers of two, so a head of 80 is held as pieces of 64 and 16.
Pieces = tuple[Array, ...]


@dataclass(frozen=True)
class Constants:
    scoring: Scoring
    step: int  # tokens of the other side per turn of the loop
    interpret: bool

    def tokens(self, tile: Array) -> Any:
        return pl.ds(tile * self.step, self.step)

    def exp2(self, x: Array) -> Array:
        """The bare instruction. `jnp.exp2` also keeps results under 2^-126, which a softmax can lose."""
        if self.interpret:
            return jnp.exp2(x)
        like_x = [jax.ShapeDtypeStruct(x.shape, x.dtype)]
        return pltriton.elementwise_inline_asm(
            "ex2.approx.ftz.f32 $0, $1;", args=[x], constraints="=f,f", pack=1, result_shape_dtypes=like_x
        )[0]


def _piece_slices(dim: int) -> list[slice]:
    first = 1 << (dim.bit_length() - 1)
    return [slice(0, first)] + ([slice(first, dim)] if first < dim else [])


def _load(ref: Ref, *index: Any) -> Pieces:
    return tuple(ref[*index, piece] for piece in _piece_slices(ref.shape[-1]))


def _store(ref: Ref, pieces: Pieces, factor: Array | float) -> None:
    for where, piece in zip(_piece_slices(ref.shape[-1]), pieces, strict=True):
        ref[:, where] = piece * factor


def _zeros(ref: Ref) -> Pieces:
    rows, dim = ref.shape
    return tuple(jnp.zeros((rows, piece.stop - piece.start), jnp.float32) for piece in _piece_slices(dim))


def _row_products(a: Pieces, b: Pieces) -> Array:
    """`a @ b.T`"""
    contract = ((1,), (1,)), ((), ())
    products = (lax.dot_general(x, y, contract, preferred_element_type=jnp.float32) for x, y in zip(a, b, strict=True))
    return reduce(jnp.add, products)


def _accumulate(totals: Pieces, weights: Array, values: Pieces) -> Pieces:
    """`totals + weights @ values`"""
    weights = weights.astype(values[0].dtype)
    return tuple(
        total + jnp.dot(weights, value, preferred_element_type=jnp.float32)
        for total, value in zip(totals, values, strict=True)
    )


def _logits(scoring: Scoring, products: Array) -> tuple[Array, Array | None]:
    """The logits in base 2, and the slope of the soft cap if there is one."""
    if scoring.soft_cap is None:
        return products * (scoring.scale * LOG2_E), None
    squashed = jnp.tanh(products * (scoring.scale / scoring.soft_cap))
    return squashed * (scoring.soft_cap * LOG2_E), 1 - squashed * squashed


def _down(labels: Labels) -> Labels:
    return Labels(*(ref[:][:, None] for ref in labels))


def _across(labels: Labels, tokens: Any) -> Labels:
    return Labels(*(ref[tokens][None, :] for ref in labels))


def _dlogits(weights: Array, dweights: Array, delta: Array, slope: Array | None) -> Array:
    dlogits = weights * (dweights - delta)
    return dlogits if slope is None else dlogits * slope


def forward(queries: Queries, keys: Keys, row: Schedule, result: Attended, *, given: Constants) -> None:
    q = _load(queries.q, _ALL)

    def visit(tile: Array, state: tuple[Pieces, Array, Array], masked: bool) -> tuple[Pieces, Array, Array]:
        out, peak, total = state
        tokens = given.tokens(tile)
        logits, _ = _logits(given.scoring, _row_products(q, _load(keys.k, tokens)))
        if masked:
            visible = given.scoring.mask.visible(_down(queries.labels), _across(keys.labels, tokens))
            logits = jnp.where(visible, logits, -jnp.inf)
        new_peak = jnp.maximum(peak, logits.max(1))
        weights = given.exp2(logits - new_peak[:, None])
        decay = given.exp2(peak - new_peak)
        out = _accumulate(tuple(piece * decay[:, None] for piece in out), weights, _load(keys.v, tokens))
        return out, new_peak, decay * total + weights.sum(1)

    # The peak starts finite, so that a query that has seen nothing yet never computes inf - inf.
    peak = jnp.full(result.lse.shape, jnp.finfo(jnp.float32).min, jnp.float32)
    out, peak, total = fold_tiles(row, visit, (_zeros(result.out), peak, jnp.zeros_like(peak)))
    _store(result.out, out, 1 / jnp.where(total == 0, 1, total)[:, None])
    result.lse[:] = peak + jnp.log(total) * LOG2_E


def query_gradient(
    queries: Queries, keys: Keys, upstream: Upstream, row: Schedule, dq_ref: Ref, *, given: Constants
) -> None:
    q, dout = _load(queries.q, _ALL), _load(upstream.dout, _ALL)
    lse, delta = upstream.lse[:][:, None], upstream.delta[:][:, None]

    def visit(tile: Array, dq: Pieces, masked: bool) -> Pieces:
        tokens = given.tokens(tile)
        k = _load(keys.k, tokens)
        logits, slope = _logits(given.scoring, _row_products(q, k))
        weights = given.exp2(logits - lse)
        if masked:
            visible = given.scoring.mask.visible(_down(queries.labels), _across(keys.labels, tokens))
            weights = jnp.where(visible, weights, 0)
        dweights = _row_products(dout, _load(keys.v, tokens))
        return _accumulate(dq, _dlogits(weights, dweights, delta, slope), k)

    _store(dq_ref, fold_tiles(row, visit, _zeros(dq_ref)), given.scoring.scale)


def key_gradients(
    queries: Queries,
    keys: Keys,
    upstream: Upstream,
    column: Schedule,
    dk_ref: Ref,
    dv_ref: Ref,
    *,
    given: Constants,
) -> None:
    """Sums over the query heads of the group. Scores are keys by queries, so that none is transposed."""
    k, v = _load(keys.k, _ALL), _load(keys.v, _ALL)

    def add_head(head: Array, gradients: tuple[Pieces, Pieces]) -> tuple[Pieces, Pieces]:
        def visit(tile: Array, gradients: tuple[Pieces, Pieces], masked: bool) -> tuple[Pieces, Pieces]:
            dk, dv = gradients
            tokens = given.tokens(tile)
            q, dout = _load(queries.q, tokens, head), _load(upstream.dout, tokens, head)
            logits, slope = _logits(given.scoring, _row_products(k, q))
            weights = given.exp2(logits - upstream.lse[head, tokens][None, :])
            if masked:
                visible = given.scoring.mask.visible(_across(queries.labels, tokens), _down(keys.labels))
                weights = jnp.where(visible, weights, 0)
            dv = _accumulate(dv, weights, dout)
            dlogits = _dlogits(weights, _row_products(v, dout), upstream.delta[head, tokens][None, :], slope)
            return _accumulate(dk, dlogits, q), dv

        return fold_tiles(column, visit, gradients)

    group = jnp.int32(queries.q.shape[1])
    dk, dv = lax.fori_loop(jnp.int32(0), group, add_head, (_zeros(dk_ref), _zeros(dv_ref)))
    _store(dk_ref, dk, given.scoring.scale)
    _store(dv_ref, dv, 1.0)
