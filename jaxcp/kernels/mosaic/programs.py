"""The three programs. A block owns one tile of one head, and streams the live tiles of the other side past it.

As in the `pallas` kernel, no two blocks write to the same place, and softmax is done in base 2. Every `lse` here is in
that base, and one value for each token and head is `[batch, heads, seq]`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp._compat import load_in_layout
from jaxcp.kernels.contract import Attended, Keys, Queries, Scoring, Upstream
from jaxcp.kernels.mosaic.pipeline import (
    ROWS,
    WARPGROUP,
    Own,
    Product,
    Ref,
    Stream,
    Turns,
    overlapped,
    own_rows,
    products,
    specialised,
)
from jaxcp.kernels.mosaic.settings import MOST_IN_REGISTERS
from jaxcp.kernels.padding import LOG2_E
from jaxcp.mask import Labels
from jaxcp.tiles import Runs, Schedule, fold_tiles

GRID = "row", "head", "rank"  # a head's tiles vary fastest, so that neighbours share the L2 cache
_MATRIX = plgpu.Layout.WGMMA
_DOWN, _ACROSS = _MATRIX.reduce(1), _MATRIX.reduce(0)


class Memory(NamedTuple):
    own: Own
    first: Stream  # K, or Q with its log-sum-exp
    second: Stream  # V, or the output's gradient with delta
    turns: Turns


@dataclass(frozen=True)
class Scalars:
    """Under `check_vma` a load is marked as varying, and nothing computed in a kernel is. A loop needs them alike."""

    ref: Ref
    factor: int = 1

    def __getitem__(self, index: Any) -> Array:
        return self.ref[index] * self.factor


@dataclass(frozen=True)
class Block:
    scoring: Scoring
    warpgroups: int  # that compute
    step: int  # tokens of the other side per turn of the loop
    row: Array
    head: Array
    tile: Array

    @property
    def own_tokens(self) -> Any:
        return pl.ds((self.tile * self.warpgroups + lax.axis_index(WARPGROUP)) * ROWS, ROWS)

    def tokens(self, number: Array) -> Any:
        return pl.ds(number * self.step, self.step)

    def live(self, schedule: Schedule, repeats: int = 1) -> Schedule:
        """Each tile counts as `repeats`. One loop takes fewer registers than two."""
        own = jax.tree.map(lambda ref: ref.at[self.row, self.tile], schedule)
        return Schedule(*(Runs(Scalars(runs.number), Scalars(runs.edges, repeats)) for runs in own))

    def visible(self, own: Labels, other: Labels, number: Array, keys_first: bool = False) -> Array:
        """Only partial tiles ask, so labels are read from global memory and take no stage."""
        down = Labels(*(_spread(load_in_layout(ref.at[self.row, self.own_tokens], _DOWN), 0, self.step) for ref in own))
        across = Labels(*(_across(ref.at[self.row, self.tokens(number)]) for ref in other))
        return self.scoring.mask.visible(*((across, down) if keys_first else (down, across)))

    def logits(self, scores: Array) -> tuple[Array, float, Array | None]:
        """The logits in base 2 as an array and a positive factor, and the slope of the soft cap if there is one.

        The factor costs nothing where it joins a subtraction.
        """
        scale, cap = self.scoring.scale, self.scoring.soft_cap
        if cap is None:
            return (scores, scale * LOG2_E, None) if scale > 0 else (scores * scale, LOG2_E, None)
        # The hardware's own tanh has 11 bits, and the cap multiplies its error.
        squashed = 1 - 2 / (1 + jnp.exp2(scores * (2 * LOG2_E * scale / cap)))
        return squashed, cap * LOG2_E, 1 - squashed * squashed


def _spread(vector: Array, axis: int, width: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (ROWS, width), (axis,)), _MATRIX)


def _across(ref: Ref) -> Array:
    return _spread(load_in_layout(ref, _ACROSS), 1, ref.shape[0])


def _zeros(width: int, dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, width), dtype), _MATRIX)


def _key_tile(block: Block, queries: Queries, of_keys: Ref, number: Array) -> list[Ref]:
    head = lax.div(block.head, jnp.int32(queries.q.shape[2] // of_keys.shape[2]))
    return [of_keys.at[block.row, block.tokens(number), head]]


def forward(block: Block, queries: Queries, keys: Keys, schedule: Schedule, result: Attended, memory: Memory) -> None:
    """V runs one tile behind K, so that a tile's softmax runs beside the product of the weights before it.

    The first weights are zeros. They meet the first live values, since those of an empty tile might be NaN.
    """

    def copy() -> None:
        def visit(number: Array, state: tuple[Array, Array], _: bool) -> tuple[Array, Array]:
            count, before = state
            memory.first.fill(count, _key_tile(block, queries, keys.k, number))
            memory.second.fill(count, _key_tile(block, queries, keys.v, jnp.where(count == 0, number, before)))
            return count + 1, number

        count, last = fold_tiles(block.live(schedule), visit, (jnp.int32(0), jnp.int32(0)))
        pl.when(count > 0)(lambda: memory.second.fill(count, _key_tile(block, queries, keys.v, last)))
        memory.first.drain(count)
        memory.second.drain(count + lax.min(count, jnp.int32(1)))

    def compute() -> None:
        own, width = (block.row, block.own_tokens, block.head), keys.v.shape[-1]
        (q,) = own_rows(memory.own, [queries.q.at[own]])

        def visit(number: Array, state: Any, masked: bool) -> Any:
            count, out, weights, peak, total = state
            (k,), (v,) = memory.first.arrived(count), memory.second.arrived(count)

            def softmax(scores: Array) -> tuple[Array, Array, Array, Array]:
                memory.first.release(count)
                logits, factor, _ = block.logits(scores)
                if masked:
                    logits = jnp.where(block.visible(queries.labels, keys.labels, number), logits, -jnp.inf)
                new_peak = jnp.maximum(peak, logits.max(1) * factor)
                weights, decay = jnp.exp2(logits * factor - _spread(new_peak, 0, block.step)), jnp.exp2(peak - new_peak)
                return weights, decay, new_peak, decay * total + weights.sum(1)

            (weights, decay, *sums), out = overlapped(Product.of_rows(q, k), Product(weights, v, out), softmax, turn)
            memory.second.release(count)
            return count + 1, out * _spread(decay, 0, width), weights.astype(v.dtype), *sums

        def add_last(_: Array, out: Array) -> Array:
            (v,) = memory.second.arrived(count)
            (out,) = products(Product(weights, v, out))
            memory.second.release(count)
            return out

        # The peak starts finite, so that a query that has seen nothing yet never computes inf - inf.
        peak, total = (plgpu.layout_cast(jnp.full(ROWS, x, jnp.float32), _DOWN) for x in (jnp.finfo("float32").min, 0))
        start = jnp.int32(0), _zeros(width), _zeros(block.step, keys.v.dtype), peak, total
        with memory.turns.taken() as turn:
            count, out, weights, peak, total = fold_tiles(block.live(schedule), visit, start)
        out = lax.fori_loop(jnp.int32(0), lax.min(count, jnp.int32(1)), add_last, out)
        result.out[own] = out * _spread(1 / jnp.where(total == 0, 1.0, total), 0, width)
        result.lse[block.row, block.head, block.own_tokens] = peak + jnp.log(total) * LOG2_E

    specialised(block.warpgroups, copy, compute)


def query_gradient(
    block: Block, queries: Queries, keys: Keys, upstream: Upstream, schedule: Schedule, result: Queries, memory: Memory
) -> None:
    def copy() -> None:
        def visit(number: Array, count: Array, _: bool) -> Array:
            memory.first.fill(count, _key_tile(block, queries, keys.k, number))
            memory.second.fill(count, _key_tile(block, queries, keys.v, number))
            return count + 1

        count = fold_tiles(block.live(schedule), visit, jnp.int32(0))
        memory.first.drain(count)
        memory.second.drain(count)

    def compute() -> None:
        own = block.row, block.own_tokens, block.head
        q, dout = own_rows(memory.own, [queries.q.at[own], upstream.dout.at[own]])
        # In short steps, shared memory cannot feed both sides of a product at full rate.
        if block.step <= ROWS and 2 * max(q.shape[-1], dout.shape[-1]) <= MOST_IN_REGISTERS:
            q, dout = (load_in_layout(ref, _MATRIX, optimized=True) for ref in (q, dout))
        lse, delta = (load_in_layout(ref.at[block.row, block.head, block.own_tokens], _DOWN) for ref in upstream[1:3])

        def visit(number: Array, state: tuple[Array, Array], masked: bool) -> tuple[Array, Array]:
            count, dq = state
            (k,), (v,) = memory.first.arrived(count), memory.second.arrived(count)

            def slopes_of(scores: Array) -> Array:
                logits, factor, cap_slope = block.logits(scores)
                weights = jnp.exp2(logits * factor - _spread(lse, 0, block.step))
                if masked:
                    weights = jnp.where(block.visible(queries.labels, keys.labels, number), weights, 0.0)
                return weights if cap_slope is None else weights * cap_slope

            less_delta = Product.of_rows(dout, v, _spread(-delta, 0, block.step))
            slopes, dweights = overlapped(Product.of_rows(q, k), less_delta, slopes_of)
            memory.second.release(count)
            (dq,) = products(Product((slopes * dweights).astype(k.dtype), k, dq))
            memory.first.release(count)
            return count + 1, dq

        _, dq = fold_tiles(block.live(schedule), visit, (jnp.int32(0), _zeros(result.q.shape[-1])))
        result.q[own] = dq * block.scoring.scale

    specialised(block.warpgroups, copy, compute)


def key_gradients(
    block: Block, queries: Queries, keys: Keys, upstream: Upstream, schedule: Schedule, result: Keys, memory: Memory
) -> None:
    """Sums over the query heads of the group. Scores are keys by queries, so that none is transposed.

    Where dk and dv together would not fit the registers, `result` asks for one at a time.
    """
    group = queries.q.shape[2] // keys.k.shape[2]

    def over_group(visit: Any, state: Any) -> Any:
        def visit_head(index: Array, *rest: Any) -> Any:
            size = jnp.int32(group)
            return visit(block.head * group + lax.rem(index, size), lax.div(index, size), *rest)

        return fold_tiles(block.live(schedule, repeats=group), visit_head, state)

    def copy() -> None:
        def visit(head: Array, number: Array, count: Array, _: bool) -> Array:
            matrix, vector = (block.row, block.tokens(number), head), (block.row, head, block.tokens(number))
            memory.first.fill(count, [queries.q.at[matrix], upstream.lse.at[vector]])
            memory.second.fill(count, [upstream.dout.at[matrix], upstream.delta.at[vector]])
            return count + 1

        count = over_group(visit, jnp.int32(0))
        memory.first.drain(count)
        memory.second.drain(count)

    def compute() -> None:
        own = block.row, block.own_tokens, block.head
        k, v = own_rows(memory.own, [keys.k.at[own], keys.v.at[own]])

        def visit(_: Array, number: Array, state: tuple[Array, Any, Any], masked: bool) -> tuple[Array, Any, Any]:
            count, dk, dv = state
            (q, lse), (dout, delta) = memory.first.arrived(count), memory.second.arrived(count)

            def weights_of(scores: Array) -> tuple[Array, Array]:
                logits, factor, cap_slope = block.logits(scores)
                weights = jnp.exp2(logits * factor - _across(lse))
                if masked:
                    visible = block.visible(keys.labels, queries.labels, number, keys_first=True)
                    weights = jnp.where(visible, weights, 0.0)
                return weights, weights if cap_slope is None else weights * cap_slope

            def less_delta() -> Product:
                return Product.of_rows(v, dout, -_across(delta))

            if masked or dk is None:  # beside the labels, the registers hold one product at a time
                weights, slopes = weights_of(*products(Product.of_rows(k, q)))
                if dv is not None:
                    (dv,) = products(Product(weights.astype(q.dtype), dout, dv))
                if dk is not None:
                    (dk,) = products(Product((slopes * products(less_delta())[0]).astype(q.dtype), q, dk))
            else:
                (weights, slopes), dweights = overlapped(Product.of_rows(k, q), less_delta(), weights_of, turn)
                of_k = Product((slopes * dweights).astype(q.dtype), q, dk)
                if dv is None:
                    (dk,) = products(of_k)
                else:
                    dv, dk = products(Product(weights.astype(q.dtype), dout, dv), of_k)
            memory.first.release(count)
            memory.second.release(count)
            return count + 1, dk, dv

        zeros = jax.tree.map(lambda ref: _zeros(ref.shape[-1]), (result.k, result.v))
        with memory.turns.taken() as turn:
            _, dk, dv = over_group(visit, (jnp.int32(0), *zeros))
        if dk is not None:
            result.k[own] = dk * block.scoring.scale
        if dv is not None:
            result.v[own] = dv

    specialised(block.warpgroups, copy, compute)
