"""A pipeline in which two warpgroups own the same 64 tokens, and each sums half of a result's columns.

The leader computes a step's left operand, and hands it to the follower through shared memory. Both then multiply it by
their half of the step's first matrix. A third warpgroup copies, as in `TmaPipeline`.

At head dim 512, the two own matrices take 128 KiB of shared memory, and 32 tokens of one streamed matrix take 32 KiB.
So the first matrix has two stages, the second has one, and no room is left for the operand. The leader therefore keeps
the first columns of the second own matrix in its registers, and their place holds one operand for each stage.

That slot needs no barrier to say that it is free. A stage is refilled only after the follower has released it, and the
leader writes the slot only after the stage has been refilled.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp._compat import load_in_layout
from jaxcp.attn.kernels.backend import Setting
from jaxcp.attn.kernels.mosaic.block import Block, Side, WideBlock
from jaxcp.attn.kernels.mosaic.pipeline import (
    COMPUTING_REGISTERS,
    COPYING_REGISTERS,
    OnBlock,
    State,
    StreamedTile,
    store_rows,
    wgmma_swizzle,
)
from jaxcp.kernels.mosaic.basics import MATRIX, WARPGROUP, Ref, shared_matrices
from jaxcp.kernels.mosaic.copies import Stream
from jaxcp.kernels.mosaic.products import PartlyLoaded

_LEADER, _FOLLOWER, _COPIER = range(3)


class RelayBlock(WideBlock):
    """Each warpgroup owns all the block's tokens."""

    @property
    def rows(self) -> int:
        return self.setting.block_own

    @property
    def own_tokens(self) -> slice | pl.Slice:
        return pl.ds(self.tile * self.rows, self.rows)

    def for_step(self, matrix: Ref | PartlyLoaded, step: Array) -> Ref | PartlyLoaded:
        if isinstance(matrix, PartlyLoaded):
            return matrix._replace(rest=super().for_step(matrix.rest, step))
        return super().for_step(matrix, step)


class RelayMemory(NamedTuple):
    own: list[Ref]  # each [tile, width]
    own_filled: Ref
    first: Stream  # with the vectors, which the leader still needs when it has released the second matrix
    second: Stream
    handed_over: Ref  # a barrier for each stage of `first`


@dataclass(frozen=True)
class RelayFeed:
    """Gives one block's tiles to the leader or to the follower. Like a `Feed`, it waits for each before it does so."""

    block: Block
    memory: RelayMemory
    half: int  # of the result's columns; the leader sums the first

    @property
    def leads(self) -> bool:
        return self.half == _LEADER

    def half_of(self, matrix: Ref) -> Ref:
        width = matrix.shape[-1] // 2
        return matrix.at[:, pl.ds(self.half * width, width)]

    def own_rows(self) -> tuple[Ref, PartlyLoaded]:
        """Returns the own matrices to the leader."""
        first, second = self.memory.own
        columns = self.block.setting.stages * self.block.setting.block_other
        loaded = load_in_layout(second.at[:, :columns], MATRIX, optimized=True)
        return first, PartlyLoaded(loaded, second.at[:, columns:])

    def lead(self, visit: Callable[[StreamedTile, Callable[[Array], None], State], State], state: State) -> State:
        """Calls `visit(step, hand_over, state)` on each live tile. It must not load a vector after it hands over."""
        first, second = self.memory.first, self.memory.second

        def take_step(number: Array, carry: tuple[Array, State], masked: bool) -> tuple[Array, State]:
            count, state = carry
            first_matrix, vectors = first.arrived(count)
            step = StreamedTile(
                number,
                masked,
                first_matrix,
                self.block.for_step(second.arrived(count), number),  # a single stage stays in one place
                vectors,
                release_first=partial(first.release, count, was_loaded=False),
                release_second=partial(second.release, count, was_loaded=False),
            )
            return count + 1, visit(step, partial(self._hand_over, count), state)

        return self.block.fold(take_step, (jnp.int32(0), state))[1]

    def follow(self, visit: Callable[[Ref, Ref, State], State], state: State) -> State:
        """Calls `visit(operand, first matrix, state)` on each live tile, and then releases both."""

        def take_step(_: Array, carry: tuple[Array, State], masked: bool) -> tuple[Array, State]:
            count, state = carry
            first_matrix, _ = self.memory.first.arrived(count)
            slot, barrier = self._slot(count)
            plgpu.barrier_wait(barrier)
            state = visit(slot, first_matrix, state)
            self.memory.first.release(count, was_loaded=False)
            return count + 1, state

        return self.block.fold(take_step, (jnp.int32(0), state))[1]

    def store(self, value: Array, result: Ref) -> None:
        """Writes this warpgroup's half through the first own matrix, which nothing reads after the last hand-over."""
        setting = self.block.setting
        buffer = self.half_of(self.memory.own[0])
        target = self.half_of(self.block.own_rows(result))
        store_rows(value, buffer, target, wgmma_swizzle(setting), setting.stores_by_tma)

    def _slot(self, count: Array) -> tuple[Ref, Ref]:
        """Returns the place of a step's operand, and the barrier that says when it has been written."""
        stage = lax.rem(count, jnp.int32(self.block.setting.stages))
        width = self.block.setting.block_other
        return self.memory.own[1].at[:, pl.ds(stage * width, width)], self.memory.handed_over.at[stage]

    def _hand_over(self, count: Array, operand: Array) -> None:
        slot, barrier = self._slot(count)
        slot[...] = operand
        plgpu.commit_smem()  # this also fences the loads of the step's vectors
        plgpu.barrier_arrive(barrier)


class RelayPipeline:
    threads = 3

    def memory(self, setting: Setting, own: Side, other: Side) -> RelayMemory:
        def buffer(matrix: Array, *rows: int) -> Ref:
            return shared_matrices((*rows, matrix.shape[-1]), matrix.dtype, wgmma_swizzle(setting))

        stages, step = setting.stages, setting.block_other
        first, second = other.matrices
        vectors = jax.tree.map(lambda x: plgpu.SMEM((stages, step), x.dtype), other.vectors)
        return RelayMemory(
            own=[buffer(matrix, setting.block_own) for matrix in own.matrices],
            own_filled=plgpu.Barrier(num_arrivals=len(own.matrices)),
            first=Stream.of((buffer(first, stages, step), vectors), stages, readers=2),
            second=Stream.of(buffer(second, stages - 1, step), stages - 1, readers=1),
            handed_over=plgpu.Barrier(num_arrivals=1, num_barriers=stages),
        )

    def run(self, memory: RelayMemory, on_block: OnBlock, program: Callable[[Block, RelayFeed], None]) -> None:
        """Runs the copier, and `program` for both the leader and the follower."""

        def copy() -> None:
            plgpu.set_max_registers(COPYING_REGISTERS, action="decrease")
            steps = on_block(partial(_copy, memory), jnp.int32(0))
            memory.first.drain(steps)
            memory.second.drain(steps)

        def compute(half: int) -> None:
            plgpu.set_max_registers(COMPUTING_REGISTERS, action="increase")
            on_block(partial(compute_block, half), None)

        def compute_block(half: int, block: Block) -> None:
            if half == _LEADER:
                for matrix, buffer in zip(block.own.matrices, memory.own, strict=True):
                    plgpu.copy_gmem_to_smem(block.own_rows(matrix), buffer, memory.own_filled)
            # The follower waits too. With no live tile, it would otherwise store into rows that are still arriving.
            plgpu.barrier_wait(memory.own_filled)
            program(block, RelayFeed(block, memory, half))

        pl.when(lax.axis_index(WARPGROUP) == _COPIER)(copy)
        for half in (_LEADER, _FOLLOWER):
            pl.when(lax.axis_index(WARPGROUP) == half)(partial(compute, half))


def _copy(memory: RelayMemory, block: Block) -> Array:
    """Copies every live tile, and returns the number of steps."""

    def visit(step: Array, count: Array, _: bool) -> Array:
        memory.first.fill(count, (block.other_rows(0, step), block.other_vectors(step)))
        memory.second.fill(count, block.other_rows(1, step))
        return count + 1

    return block.fold(visit, jnp.int32(0))
