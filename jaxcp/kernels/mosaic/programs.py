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
    Ref,
    Stream,
    accumulated,
    own_rows,
    products,
    specialised,
)
from jaxcp.kernels.padding import LOG2_E
from jaxcp.mask import Labels
from jaxcp.tiles import Schedule, fold_tiles

GRID = "row", "head", "tile"  # tiles vary fastest, so that neighbours share the L2 cache
_MATRIX = plgpu.Layout.WGMMA
_DOWN, _ACROSS = _MATRIX.reduce(1), _MATRIX.reduce(0)


class Memory(NamedTuple):
    own: Own
    first: Stream  # K, or Q with its log-sum-exp
    second: Stream  # V, or the output's gradient with delta


@dataclass(frozen=True)
class _Scalars:
    """Under `check_vma` a load is marked as varying, and nothing computed in a kernel is. A loop needs them alike."""

    ref: Ref

    def __getitem__(self, index: Any) -> Array:
        return self.ref[index] + 0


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

    def live(self, schedule: Schedule) -> Schedule:
        return jax.tree.map(lambda ref: _Scalars(ref.at[self.row, self.tile]), schedule)

    def visible(self, own: Labels, other: Labels, number: Array, keys_first: bool = False) -> Array:
        """Only partial tiles ask, so labels are read from global memory and take no stage."""
        down = Labels(*(_spread(load_in_layout(ref.at[self.row, self.own_tokens], _DOWN), 0, self.step) for ref in own))
        across = Labels(*(_across(ref.at[self.row, self.tokens(number)]) for ref in other))
        return self.scoring.mask.visible(*((across, down) if keys_first else (down, across)))

    def logits(self, scores: Array) -> tuple[Array, Array | None]:
        """The logits in base 2, and the slope of the soft cap if there is one."""
        scale, cap = self.scoring.scale, self.scoring.soft_cap
        if cap is None:
            return scores * (scale * LOG2_E), None
        # The hardware's own tanh has 11 bits, and the cap multiplies its error.
        squashed = 1 - 2 / (1 + jnp.exp2(scores * (2 * LOG2_E * scale / cap)))
        return squashed * (cap * LOG2_E), 1 - squashed * squashed


def _spread(vector: Array, axis: int, width: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (ROWS, width), (axis,)), _MATRIX)


def _across(ref: Ref) -> Array:
    return _spread(load_in_layout(ref, _ACROSS), 1, ref.shape[0])


def _zeros(like: Ref) -> Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, like.shape[-1]), jnp.float32), _MATRIX)


def _copy_keys(block: Block, queries: Queries, keys: Keys, schedule: Schedule, memory: Memory) -> None:
    head = lax.div(block.head, jnp.int32(queries.q.shape[2] // keys.k.shape[2]))

    def visit(number: Array, count: Array, _: bool) -> Array:
        memory.first.fill(count, [keys.k.at[block.row, block.tokens(number), head]])
        memory.second.fill(count, [keys.v.at[block.row, block.tokens(number), head]])
        return count + 1

    count = fold_tiles(block.live(schedule), visit, jnp.int32(0))
    memory.first.drain(count)
    memory.second.drain(count)


def forward(block: Block, queries: Queries, keys: Keys, schedule: Schedule, result: Attended, memory: Memory) -> None:
    def compute() -> None:
        own, width = (block.row, block.own_tokens, block.head), keys.v.shape[-1]
        (q,) = own_rows(memory.own, [queries.q.at[own]])

        def visit(number: Array, state: Any, masked: bool) -> Any:
            count, out, peak, total = state
            logits, _ = block.logits(*products((q, *memory.first.arrived(count))))
            memory.first.release(count)
            if masked:
                logits = jnp.where(block.visible(queries.labels, keys.labels, number), logits, -jnp.inf)
            new_peak = jnp.maximum(peak, logits.max(1))
            weights, decay = jnp.exp2(logits - _spread(new_peak, 0, block.step)), jnp.exp2(peak - new_peak)
            total = decay * total + weights.sum(1)
            out = accumulated(out * _spread(decay, 0, width), weights, *memory.second.arrived(count))
            memory.second.release(count)
            return count + 1, out, new_peak, total

        # The peak starts finite, so that a query that has seen nothing yet never computes inf - inf.
        peak, total = (plgpu.layout_cast(jnp.full(ROWS, x, jnp.float32), _DOWN) for x in (jnp.finfo("float32").min, 0))
        _, out, peak, total = fold_tiles(block.live(schedule), visit, (jnp.int32(0), _zeros(result.out), peak, total))
        result.out[own] = out * _spread(1 / jnp.where(total == 0, 1.0, total), 0, width)
        result.lse[block.row, block.head, block.own_tokens] = peak + jnp.log(total) * LOG2_E

    specialised(block.warpgroups, lambda: _copy_keys(block, queries, keys, schedule, memory), compute)


def query_gradient(
    block: Block, queries: Queries, keys: Keys, upstream: Upstream, schedule: Schedule, result: Queries, memory: Memory
) -> None:
    def compute() -> None:
        own = block.row, block.own_tokens, block.head
        q, dout = own_rows(memory.own, [queries.q.at[own], upstream.dout.at[own]])
        lse, delta = (load_in_layout(ref.at[block.row, block.head, block.own_tokens], _DOWN) for ref in upstream[1:3])

        def visit(number: Array, state: tuple[Array, Array], masked: bool) -> tuple[Array, Array]:
            count, dq = state
            (k,), (v,) = memory.first.arrived(count), memory.second.arrived(count)
            scores, dweights = products((q, k), (dout, v))
            memory.second.release(count)
            logits, cap_slope = block.logits(scores)
            weights = jnp.exp2(logits - _spread(lse, 0, block.step))
            if masked:
                weights = jnp.where(block.visible(queries.labels, keys.labels, number), weights, 0.0)
            dlogits = weights * (dweights - _spread(delta, 0, block.step))
            dq = accumulated(dq, dlogits if cap_slope is None else dlogits * cap_slope, k)
            memory.first.release(count)
            return count + 1, dq

        _, dq = fold_tiles(block.live(schedule), visit, (jnp.int32(0), _zeros(result.q)))
        result.q[own] = dq * block.scoring.scale

    specialised(block.warpgroups, lambda: _copy_keys(block, queries, keys, schedule, memory), compute)


def key_gradients(
    block: Block, queries: Queries, keys: Keys, upstream: Upstream, schedule: Schedule, result: Keys, memory: Memory
) -> None:
    """Sums over the query heads of the group. Scores are keys by queries, so that none is transposed.

    Where dk and dv together would not fit the registers, `result` asks for one at a time.
    """
    group = queries.q.shape[2] // keys.k.shape[2]

    def over_group(visit_head: Any, state: Any) -> Any:
        def add_head(index: Array, state: Any) -> Any:
            return fold_tiles(block.live(schedule), lambda *rest: visit_head(block.head * group + index, *rest), state)

        return lax.fori_loop(jnp.int32(0), jnp.int32(group), add_head, state)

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
            logits, cap_slope = block.logits(*products((k, q)))
            weights = jnp.exp2(logits - _across(lse))
            if masked:
                weights = jnp.where(block.visible(keys.labels, queries.labels, number, keys_first=True), weights, 0.0)
            slopes = weights if cap_slope is None else weights * cap_slope
            if dv is not None:
                dv = accumulated(dv, weights, dout)
            if dk is not None:
                dk = accumulated(dk, slopes * (products((v, dout))[0] - _across(delta)), q)
            memory.first.release(count)
            memory.second.release(count)
            return count + 1, dk, dv

        _, dk, dv = over_group(visit, (jnp.int32(0), *jax.tree.map(_zeros, (result.k, result.v))))
        if dk is not None:
            result.k[own] = dk * block.scoring.scale
        if dv is not None:
            result.v[own] = dv

    specialised(block.warpgroups, copy, compute)
