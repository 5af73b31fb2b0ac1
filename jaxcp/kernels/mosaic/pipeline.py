"""A block's warpgroups: one copies tiles into shared memory by TMA, and the others multiply them.

Mosaic's interpreter misses two hazards, so this file rules both out by construction:
- A product must not read a tile before it has arrived. `Stream.arrived` and `own_rows` alone hand out shared memory,
  and each waits first.
- A tile must not be overwritten while a product reads it. `products` and `accumulated` alone start any, and each
  returns only when all of its own are done. So none is in flight when a stage is released.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any
ROWS = 64  # of one warpgroup's products
WARPGROUP = "warpgroup"
# A multiprocessor has 65,536 registers, and a warpgroup 128 threads.
_COPYING_REGISTERS, _COMPUTING_REGISTERS = 24, 240


class Stream(NamedTuple):
    """A ring of stages, through which the tiles of some arrays pass together. `count` is how many came before."""

    buffers: Any  # each [stages, ...]
    filled: Any
    emptied: Any

    @classmethod
    def of(cls, tiles: Sequence[tuple[tuple[int, ...], Any]], stages: int, readers: int, swizzle: int) -> "Stream":
        return cls(
            [shared((stages, *shape), dtype, swizzle) for shape, dtype in tiles],
            plgpu.Barrier(num_arrivals=len(tiles), num_barriers=stages),
            plgpu.Barrier(num_arrivals=readers, num_barriers=stages),
        )

    @property
    def _stages(self) -> Array:
        return jnp.int32(self.buffers[0].shape[0])

    def fill(self, count: Array, sources: Sequence[Ref]) -> None:
        stage = lax.rem(count, self._stages)
        pl.when(count >= self._stages)(lambda: plgpu.barrier_wait(self.emptied.at[stage]))
        for source, buffer in zip(sources, self.buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[stage], self.filled.at[stage])

    def drain(self, count: Array) -> None:
        """Every completion of a barrier must be waited for before the block ends."""
        pl.loop(jnp.int32(0), lax.min(count, self._stages))(lambda stage: plgpu.barrier_wait(self.emptied.at[stage]))

    def arrived(self, count: Array) -> list[Ref]:
        stage = lax.rem(count, self._stages)
        plgpu.barrier_wait(self.filled.at[stage])
        return [buffer.at[stage] for buffer in self.buffers]

    def release(self, count: Array) -> None:
        if any(len(buffer.shape) == 2 for buffer in self.buffers):
            plgpu.commit_smem()  # plain loads read a vector, and TMA is not ordered after those by itself
        plgpu.barrier_arrive(self.emptied.at[lax.rem(count, self._stages)])


class Own(NamedTuple):
    """The rows that stay in shared memory while the streams pass."""

    buffers: Any  # each [warpgroups, ROWS, width]
    filled: Any

    @classmethod
    def of(cls, widths: Sequence[int], dtype: Any, warpgroups: int, swizzle: int) -> "Own":
        buffers = [shared((warpgroups, ROWS, width), dtype, swizzle) for width in widths]
        return cls(buffers, plgpu.Barrier(num_arrivals=len(widths), num_barriers=warpgroups))


def shared(shape: tuple[int, ...], dtype: Any, swizzle: int) -> Any:
    """A stack of vectors, or of matrices in the arrangement that wgmma reads."""
    tiling = plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)) if len(shape) == 3 else ())


def own_rows(own: Own, sources: Sequence[Ref]) -> list[Ref]:
    warpgroup = lax.axis_index(WARPGROUP)
    for source, buffer in zip(sources, own.buffers, strict=True):
        plgpu.copy_gmem_to_smem(source, buffer.at[warpgroup], own.filled.at[warpgroup])
    plgpu.barrier_wait(own.filled.at[warpgroup])
    return [buffer.at[warpgroup] for buffer in own.buffers]


def specialised(computing: int, copy: Callable[[], None], compute: Callable[[], None]) -> None:
    """The last warpgroup copies, and gives its registers to the others."""

    @pl.when(lax.axis_index(WARPGROUP) == computing)
    def _() -> None:
        plgpu.set_max_registers(_COPYING_REGISTERS, action="decrease")
        copy()

    @pl.when(lax.axis_index(WARPGROUP) < computing)
    def _() -> None:
        plgpu.set_max_registers(_COMPUTING_REGISTERS, action="increase")
        compute()


def products(*pairs: tuple[Ref, Ref]) -> list[Array]:
    """`a @ b.T` of each pair."""

    def multiply(*accumulators: Ref) -> list[Array]:
        for accumulator, (a, b) in zip(accumulators, pairs, strict=True):
            plgpu.wgmma(accumulator, a, b.transpose((1, 0)))
        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(multiply, *(plgpu.WGMMAAccumulatorRef((ROWS, b.shape[0]), jnp.float32) for _, b in pairs))


def accumulated(total: Array, weights: Array, values: Ref) -> Array:
    """`total + weights @ values`"""
    rounded = weights.astype(values.dtype)

    def add(accumulator: Ref) -> None:
        plgpu.wgmma(accumulator, rounded, values)
        plgpu.wgmma_wait(0)

    return pl.run_state(add)(plgpu.WGMMAAccumulatorRef.init(total))
