"""What one block of the Mosaic decode kernel does: it streams a part of one KV head's keys past that head's queries.

A *step* is an aligned run of key indices. The slots are a multiple of its length, so it never straddles the end of the
circular buffer. A row's range covers some steps, which its parts share evenly. The softmax is done in base 2.

Mosaic's interpreter would not notice a product that reads a tile before it has arrived. So only the two pipelines give
out tiles, and they wait first.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp._compat import load_in_layout
from jaxcp.attn.kernels.padding import LOG2_E
from jaxcp.attn.kernels.pairs import normalised
from jaxcp.kernels.cards import HOPPER, Capability
from jaxcp.kernels.mosaic import copies
from jaxcp.kernels.mosaic.basics import (
    DOWN,
    MATRIX,
    WARPGROUP,
    WIDEST_SWIZZLE,
    Ref,
    along_rows,
    opaque_zero,
    shared_matrices,
)
from jaxcp.kernels.mosaic.products import MmaSync, Product, Wgmma
from jaxcp.ops.decode.contract import DecodeCall
from jaxcp.ops.decode.settings import ROWS, STORED_COLUMNS, Setting

BLOCK = "block"  # the grid's one axis, which goes through the tiles of queries, then the heads, then the parts


class Inputs(NamedTuple):
    q: Ref  # [rows * kv_heads * padded queries, dim], and enough rows after those that each group can read `ROWS`
    matrices: tuple[Ref, ...]  # k and perhaps v, each [layers * rows * kv_heads, slots, width]
    layer: Ref  # [1]
    start: Ref  # [rows]
    stop: Ref


class Results(NamedTuple):
    out: Ref  # [blocks, groups, group size, value_dim]
    lse: Ref  # [blocks, warpgroups, ROWS]


class Memory(NamedTuple):
    q: Ref  # [groups, ROWS, dim]
    stages: tuple[Ref, ...]  # of k and perhaps v
    outgoing: Ref  # [warpgroups, ROWS, STORED_COLUMNS]


class Part(NamedTuple):
    """The work of one block. Each of its steps has a visible key."""

    inputs: Inputs
    first_query: Array  # its row of `Inputs.q`
    matrix: Array  # its head's index in `Inputs.matrices`
    start: Array
    stop: Array
    first_step: Array
    steps: Array  # not positive if it has none


class Softmax(NamedTuple):
    sums: Array  # of the weighted values
    peak: Array
    total: Array


Visit = Callable[[Array, tuple[Ref, ...], Softmax], Softmax]  # takes a step's number within the part, and its tiles


@dataclass(frozen=True)
class Program:
    """The kernel's body. A part with no steps writes only its `lse`."""

    capability: Capability
    call: DecodeCall
    setting: Setting
    kv_heads: int
    parts: int

    def __call__(self, inputs: Inputs, results: Results) -> None:
        setting = self.setting
        # A wgmma's contracted dimension, which for the values is the step, must be a multiple of the swizzle.
        swizzle = 2 * setting.step if self.capability == HOPPER else WIDEST_SWIZZLE
        stages = tuple(
            shared_matrices((setting.stages, setting.step, x.shape[-1]), x.dtype, swizzle) for x in inputs.matrices
        )
        memory = Memory(
            q=shared_matrices((setting.groups, ROWS, self.call.dim), inputs.q.dtype, swizzle),
            stages=stages,
            outgoing=plgpu.SMEM((setting.warpgroups, ROWS, STORED_COLUMNS), jnp.float32),
        )
        pipeline = _TmaPipeline if self.capability >= HOPPER else _CpAsyncPipeline

        def run(memory: Memory, barriers: Any) -> None:
            part = self._part(inputs)
            lse = results.lse.at[lax.axis_index(BLOCK), lax.axis_index(WARPGROUP)]

            @pl.when(part.steps > 0)
            def _() -> None:
                softmax = self._attend(part, memory, pipeline(self, part, memory, barriers).fold)
                base_2_lse, factor, _ = normalised(softmax.peak, softmax.total, None)
                self._store(softmax.sums * along_rows(factor, self._columns), memory.outgoing, results.out)
                lse[...] = base_2_lse * math.log(2)

            @pl.when(part.steps <= 0)
            def _() -> None:
                lse[...] = _for_each_row(-jnp.inf)

        pl.run_scoped(run, memory, pipeline.barriers(setting, stages), collective_axes=WARPGROUP)

    @property
    def _columns(self) -> int:
        return self.call.value_dim // self.setting.spans

    @property
    def _group(self) -> Array | int:
        return lax.axis_index(WARPGROUP) if self.setting.groups > 1 else 0

    @property
    def _first_column(self) -> Array | int:
        return lax.axis_index(WARPGROUP) * self._columns if self.setting.spans > 1 else 0

    def _part(self, inputs: Inputs) -> Part:
        setting = self.setting
        heads = inputs.start.shape[0] * self.kv_heads
        number = _div(lax.axis_index(BLOCK), heads * setting.tiles)
        tile = _rem(lax.axis_index(BLOCK), heads * setting.tiles)
        head = _div(tile, setting.tiles)
        row = _div(head, self.kv_heads)
        start = inputs.start[row]
        stop = inputs.stop[row]

        first_step = _div(start, setting.step)
        steps = jnp.where(start < stop, _div(stop - 1, setting.step) + 1 - first_step, jnp.int32(0))
        # A short range takes fewer parts, each of which fetches all its keys at once.
        share = jnp.maximum(_div(steps + (self.parts - 1), self.parts), setting.stages)
        return Part(
            inputs,
            first_query=tile * (setting.groups * setting.group_size),
            matrix=inputs.layer[0] * heads + head,
            start=start,
            stop=stop,
            first_step=first_step + number * share,
            steps=jnp.minimum(steps - number * share, share),
        )

    def _attend(self, part: Part, memory: Memory, fold: Callable[[Visit, Softmax], Softmax]) -> Softmax:
        multiply = Wgmma() if self.capability == HOPPER else MmaSync()
        step = self.setting.step

        def visit(number: Array, tiles: tuple[Ref, ...], so_far: Softmax) -> Softmax:
            q = memory.q.at[self._group + opaque_zero(number)]
            values = tiles[-1].at[:, pl.ds(self._first_column, self._columns)]
            (products,) = multiply(Product.of_rows(q, tiles[0]))

            first_index = (part.first_step + number) * step
            column = plgpu.broadcasted_iota(jnp.int32, (ROWS, step), 1, layout=MATRIX)
            is_seen = (column >= part.start - first_index) & (column < part.stop - first_index)
            logits = jnp.where(is_seen, self._logits(products), jnp.float32(-jnp.inf))

            peak = jnp.maximum(so_far.peak, logits.max(1))
            weights = jnp.exp2(logits - along_rows(peak, step))
            decay = jnp.exp2(so_far.peak - peak)
            kept = so_far.sums * along_rows(decay, self._columns)
            (sums,) = multiply(Product(weights.astype(values.dtype), values, kept))
            return Softmax(sums, peak, decay * so_far.total + weights.sum(1))

        zeros = plgpu.layout_cast(jnp.zeros((ROWS, self._columns), jnp.float32), MATRIX)
        return fold(visit, Softmax(zeros, _for_each_row(jnp.finfo(jnp.float32).min), _for_each_row(0)))

    def _logits(self, products: Array) -> Array:
        scale = self.call.scale
        cap = self.call.soft_cap
        if not cap:
            return products * (scale * LOG2_E)
        # The hardware's own tanh has 11 bits, and the cap multiplies its error.
        return (1 - 2 / (1 + jnp.exp2(products * (2 * LOG2_E * scale / cap)))) * (cap * LOG2_E)

    def _store(self, out: Array, outgoing: Ref, result: Ref) -> None:
        """Registers cannot be sliced by rows, so the rows that hold queries are picked out in shared memory."""
        buffer = outgoing.at[lax.axis_index(WARPGROUP)]
        rows = buffer.at[: self.setting.group_size]
        in_rows = plgpu.Layout.WG_STRIDED(rows.shape, vec_size=1)
        for column in range(0, self._columns, STORED_COLUMNS):
            buffer[...] = out[:, column : column + STORED_COLUMNS]
            columns = pl.ds(self._first_column + column, STORED_COLUMNS)
            result[lax.axis_index(BLOCK), self._group, :, columns] = load_in_layout(rows, in_rows)


@dataclass(frozen=True)
class _Pipeline:
    """Brings the queries into shared memory, and then visits each step's tiles there."""

    program: Program
    part: Part
    memory: Memory
    barrier_refs: Any

    def _queries(self, group: int) -> Ref:
        return self.part.inputs.q.at[pl.ds(self.part.first_query + group * self.program.setting.group_size, ROWS)]

    def _sources(self, number: Array | int) -> tuple[Ref, ...]:
        step = self.program.setting.step
        matrices = self.part.inputs.matrices
        first_slot = _rem(self.part.first_step + number, matrices[0].shape[1] // step) * step
        return tuple(x.at[self.part.matrix, pl.ds(first_slot, step)] for x in matrices)


class _TmaPipeline(_Pipeline):
    """The first warpgroup also starts the copies. It refills a stage as soon as all have released it."""

    @staticmethod
    def barriers(setting: Setting, stages: tuple[Ref, ...]) -> Any:
        stream = copies.Stream.of(stages, setting.stages, setting.warpgroups)
        return plgpu.Barrier(num_arrivals=setting.groups), stream.filled, stream.emptied

    def fold(self, visit: Visit, softmax: Softmax) -> Softmax:
        setting = self.program.setting
        steps = self.part.steps
        q_filled, filled, emptied = self.barrier_refs
        stream = copies.Stream(self.memory.stages, filled, emptied)
        is_first = lax.axis_index(WARPGROUP) == 0

        def fill(number: Array) -> None:
            stream.fill(number, self._sources(number))

        def take_step(number: Array, softmax: Softmax) -> Softmax:
            softmax = visit(number, stream.arrived(number), softmax)
            stream.release(number, was_loaded=self.program.capability != HOPPER)
            ahead = number + setting.stages
            pl.when(is_first & (ahead < steps))(lambda: fill(ahead))
            return softmax

        @pl.when(is_first)
        def _() -> None:
            for group in range(setting.groups):
                plgpu.copy_gmem_to_smem(self._queries(group), self.memory.q.at[group], q_filled)
            pl.loop(jnp.int32(0), jnp.minimum(steps, setting.stages))(fill)

        plgpu.barrier_wait(q_filled)
        softmax = lax.fori_loop(jnp.int32(0), steps, take_step, softmax)
        pl.when(is_first)(lambda: stream.drain(steps))
        return softmax


class _CpAsyncPipeline(_Pipeline):
    """The one warpgroup copies the next step into one stage while it computes on the other.

    A wait covers all copies, and is also a barrier. After it, no warp reads the old stage any more.
    """

    @staticmethod
    def barriers(setting: Setting, stages: tuple[Ref, ...]) -> Any:
        return ()

    def fold(self, visit: Visit, softmax: Softmax) -> Softmax:
        def stage(number: Array) -> tuple[Ref, ...]:
            return tuple(buffer.at[_rem(number, 2)] for buffer in self.memory.stages)

        def fill(number: Array) -> None:
            for source, buffer in zip(self._sources(number), stage(number), strict=True):
                copies.copy_async(source, buffer)

        def take_step(number: Array, softmax: Softmax) -> Softmax:
            copies.wait_for_copies()
            pl.when(number + 1 < self.part.steps)(lambda: fill(number + 1))
            return visit(number, stage(number), softmax)

        copies.copy_async(self._queries(0), self.memory.q.at[0])
        fill(jnp.int32(0))
        return lax.fori_loop(jnp.int32(0), self.part.steps, take_step, softmax)


def _for_each_row(value: Any) -> Array:
    return plgpu.layout_cast(jnp.full(ROWS, value, jnp.float32), DOWN)


def _div(x: Array, divisor: int) -> Array:
    return lax.div(x, jnp.int32(divisor))


def _rem(x: Array, divisor: int) -> Array:
    return lax.rem(x, jnp.int32(divisor))
