"""A block's warpgroups: one copies tiles into shared memory by TMA, and the others multiply them.

Mosaic's interpreter misses two hazards, so this file rules both out by construction:
- A product must not read a tile before it has arrived. `Stream.arrived` and `own_rows` alone hand out shared memory,
  and each waits first.
- A tile must not be overwritten while a product reads it. `products` and `overlapped` alone start any, and hand
  out a result only when it is done. A stage is released only by code that holds the results of all its readers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp._compat import accumulator_when_done

Ref = Any
Used = TypeVar("Used")
Turn = Callable[[], AbstractContextManager]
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


class Turns(NamedTuple):
    """Lets two warpgroups start their products in turn, so that one multiplies while the other exponentiates."""

    barriers: Any

    @classmethod
    def of(cls, warpgroups: int) -> "Turns":
        assert warpgroups == 2, "one alone would wait for good"
        return cls(plgpu.Barrier(num_arrivals=1, num_barriers=2))

    @contextmanager
    def taken(self) -> Iterator[Turn]:
        """Gives the context of one turn. Both warpgroups must take as many."""
        warpgroup = lax.axis_index(WARPGROUP)

        def wait() -> None:
            plgpu.barrier_wait(self.barriers.at[warpgroup])

        def hand_over() -> None:
            plgpu.barrier_arrive(self.barriers.at[1 - warpgroup])

        @contextmanager
        def turn() -> Iterator[None]:
            wait()
            yield
            hand_over()

        pl.when(warpgroup == 1)(hand_over)
        yield turn
        # The first warpgroup waits for the last completion. As a `when`, this would spill a register.
        pl.loop(warpgroup, jnp.int32(1))(lambda _: wait())


class Product(NamedTuple):
    """`a @ b + addend`. `a` is in shared memory, or in registers and of `b`'s type."""

    a: Any
    b: Ref
    addend: Array | None = None

    @classmethod
    def of_rows(cls, a: Any, b: Ref, addend: Array | None = None) -> "Product":
        return cls(a, b.transpose((1, 0)), addend)


def products(*each: Product) -> list[Array]:
    return _in_flight(each, nullcontext, lambda *accumulators: [accumulator[...] for accumulator in accumulators])


def overlapped(
    first: Product, second: Product, use: Callable[[Array], Used], turn: Turn = nullcontext
) -> tuple[Used, Array]:
    """`use(first), second`, where `use` runs beside the second product."""
    return _in_flight((first, second), turn, lambda one, other: (use(accumulator_when_done(one, 1)), other[...]))


def _in_flight(each: Sequence[Product], turn: Turn, read: Callable[..., Used]) -> Used:
    def multiply(*accumulators: Ref) -> Used:
        for accumulator, product in zip(accumulators, each, strict=True):
            if product.addend is not None:
                accumulator[...] = product.addend
        with turn():
            for accumulator, product in zip(accumulators, each, strict=True):
                plgpu.wgmma(accumulator, product.a, product.b)
        return read(*accumulators)

    return pl.run_scoped(multiply, *(plgpu.WGMMAAccumulatorRef((ROWS, b.shape[1]), jnp.float32) for _, b, _ in each))
