"""Matrix products, by Hopper's asynchronous wgmma or by the `mma.sync` that every card from Ampere on has.

Both return a result only when its product is complete. So once a program holds the results of all products that read a
tile, it may release that tile. This rule matters because Mosaic's interpreter would not notice a tile that is
overwritten while a product reads it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import FragmentedArray
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp._compat import accumulator_when_done, load_in_layout
from jaxcp.kernels.mosaic.basics import MATRIX, Ref

Used = TypeVar("Used")
# The context within which a warpgroup starts its products.
PingPongTurn = Callable[[], AbstractContextManager]


class PartlyLoaded(NamedTuple):
    """A left operand of wgmma whose first columns are in registers, and whose others are in shared memory."""

    loaded: Array
    rest: Ref


class Product(NamedTuple):
    """`a @ b + addend`. `b` is in shared memory. `a` is there too, or in registers and of `b`'s type."""

    a: Any
    b: Ref
    addend: Array | None = None
    rest: "Product | None" = None  # a further product, which wgmma adds to the same accumulator

    @classmethod
    def of_rows(cls, a: Any, b: Ref, addend: Array | None = None) -> "Product":
        """Describes `a @ b.T + addend`."""
        if isinstance(a, PartlyLoaded):
            columns = a.loaded.shape[1]
            rest = cls.of_rows(a.rest, b.at[:, columns:])
            return cls.of_rows(a.loaded, b.at[:, :columns], addend)._replace(rest=rest)
        return cls(a, b.transpose((1, 0)), addend)

    @property
    def shape(self) -> tuple[int, int]:
        return self.a.shape[0], self.b.shape[1]


class Wgmma:
    """The tensor cores read shared memory themselves, and the warpgroup goes on with other work meanwhile."""

    def __call__(self, *products: Product) -> list[Array]:
        return self._in_flight(products, nullcontext, lambda *accumulators: [each[...] for each in accumulators])

    def overlapped(
        self, first: Product, second: Product, use: Callable[[Array], Used], turn: PingPongTurn = nullcontext
    ) -> tuple[Used, Array]:
        """Returns `use(first)` and `second`, and runs `use` while the second product is in flight."""
        return self._in_flight((first, second), turn, lambda a, b: (use(accumulator_when_done(a, 1)), b[...]))

    def _in_flight(self, products: Sequence[Product], turn: PingPongTurn, read: Callable[..., Used]) -> Used:
        def multiply(*accumulators: Ref) -> Used:
            for accumulator, product in zip(accumulators, products, strict=True):
                if product.addend is not None:
                    accumulator[...] = product.addend
            with turn():
                for accumulator, product in zip(accumulators, products, strict=True):
                    term: Product | None = product
                    while term is not None:
                        plgpu.wgmma(accumulator, term.a, term.b)
                        term = term.rest
            return read(*accumulators)

        return pl.run_scoped(multiply, *(plgpu.WGMMAAccumulatorRef(each.shape, jnp.float32) for each in products))


class MmaSync:
    """Both operands pass through registers. The hardware overlaps the warps, so no ping-pong is needed."""

    def __call__(self, *products: Product) -> list[Array]:
        return [self._multiply(product) for product in products]

    def overlapped(
        self, first: Product, second: Product, use: Callable[[Array], Used], turn: PingPongTurn = nullcontext
    ) -> tuple[Used, Array]:
        """Returns `use(first)` and `second`. It computes `second` first, to free the registers of its left operand."""
        other = self._multiply(second)
        return use(self._multiply(first)), other

    def _multiply(self, product: Product) -> Array:
        a, b, addend, _ = product
        layouts: Any = plgpu.Layout
        left = as_left_operand(a) if isinstance(a, Array) else load_in_layout(a, layouts.MMA_LHS(a.dtype), True)
        right = load_in_layout(b, layouts.MMA_RHS(b.dtype), optimized=True)
        if addend is None:
            addend = plgpu.layout_cast(jnp.zeros(product.shape, jnp.float32), MATRIX)
        return plgpu.mma(addend, left, right)  # type: ignore[attr-defined]


def as_left_operand(x: Array) -> Array:
    """Gives a 16-bit matrix the layout of `mma.sync`'s left operand, a cast that Mosaic lacks.

    Each thread holds the same elements in the same order under both layouts, so nothing moves.
    """
    layout = plgpu.Layout.MMA_LHS(x.dtype)  # type: ignore[attr-defined]

    @plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=layout))
    def relabel(_: Any, fragments: Any) -> Any:
        target = layout.to_mgpu()
        registers = fragments.registers.reshape(target.registers_shape(x.shape))
        return FragmentedArray(_registers=registers, _layout=target, _is_signed=None)

    return relabel(x)
