"""Multiplies groups of rows, each by the matrix of its own expert, in one kernel launch on an NVIDIA GPU.

    out[row] = x[row] @ matrices[expert of the row]        [rows, inputs], [experts, inputs, outputs] -> [rows, outputs]

As in MegaBlocks (Gale et al., arXiv 2211.15841), the rows are sorted by expert, and each expert's rows are filled up
with zeros to a whole number of tiles. So a tile has one expert, and no program needs a mask. The tiles after the last
expert's are dead, and cost no product. The backward pass is two more launches, and uses no atomics.

`lax.ragged_dot` would cost in proportion to all experts, and tokamax's kernels do not compile on every JAX that jaxcp
supports.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl

from jaxcp._arrays import ceil_div, pad_to_multiple, power_of_two_from, take_rows, to_host, vary_together
from jaxcp._shapes import Float, Int
from jaxcp.kernels.accuracy import largest_error
from jaxcp.kernels.cards import HOPPER, Capability, Device, needs_triton_lowering
from jaxcp.kernels.operation import Backend, Operation, Replicas

# The name of the integers that say where each token goes. A remat policy that keeps them repeats no sort.
ROUTING = "routing"

_SMALLEST_BLOCK = 16  # of each side of a product on the tensor cores


@dataclass(frozen=True)
class GroupedKernel:
    """The sizes of the blocks. They have been compiled and not timed, and the card command times others beside them."""

    name: ClassVar[str] = "pallas"
    tile: int = 128  # rows
    block_n: int = 128  # columns of the result
    block_k: int = 64  # of the contracted axis, for 16-bit types
    warps: int = 8
    stages: int = 3
    interpret: bool = False
    is_only_for_cuda: bool = False  # whether the plain loop takes its place if JAX lowers for another platform

    def launch(
        self, program: Callable[..., None], grid: tuple[int, ...], shape: tuple[int, ...], *inputs: Any
    ) -> Array:
        """Every instance of the program sees all of each array. The result has the type of the last input."""
        from jax.experimental.pallas import triton

        result = jax.ShapeDtypeStruct(shape, inputs[-1].dtype, manual_axis_type=jax.typeof(inputs[-1]).manual_axis_type)
        return pl.pallas_call(
            partial(program, self),
            out_shape=result,
            grid=grid,
            compiler_params=triton.CompilerParams(num_warps=self.warps, num_stages=self.stages),
            interpret=self.interpret,
            name=f"jaxcp_grouped{program.__name__}",
        )(*inputs)

    def for_rows(self, rows: float) -> "GroupedKernel":
        """Returns the kernel for experts that get about so many rows each. In decoding those are far below a tile.

        Reading the matrices then takes all the time, so narrow blocks spread that over more multiprocessors.
        """
        tile = max(power_of_two_from(math.ceil(2 * rows)), _SMALLEST_BLOCK)
        return self if tile >= self.tile else replace(self, tile=tile, block_n=64, block_k=128, warps=4)

    def most_tiles(self, choices: int, experts: int) -> int:
        """Returns a number of tiles that is enough for any routing."""
        return ceil_div(choices + min(experts, choices) * (self.tile - 1), self.tile)

    def depth(self, size: int, dtype: Any) -> int:
        """Returns how much of a contracted axis one step takes. It divides `size`, which is a multiple of 16."""
        return min(self.block_k * 2 // jnp.dtype(dtype).itemsize, size & -size)


class GroupedCall(NamedTuple):
    dtype: str
    inputs: int
    outputs: int
    replicas: Replicas = Replicas()

    @property
    def problem(self) -> str:
        return f"grouped {self.dtype} {self.inputs}/{self.outputs}"


def _make(capability: Capability | None, _: None) -> GroupedKernel:
    return GroupedKernel(block_n=256) if capability == HOPPER else GroupedKernel()


BACKENDS = {
    "pallas": Backend(obstacle=lambda device, _: needs_triton_lowering(device), make=_make),
    "xla": Backend(obstacle=lambda *_: None, make=lambda *_: None),  # without a kernel, `moe` runs its plain loop
}
GROUPED_PRODUCTS: Operation[GroupedKernel | None] = Operation(
    modules={"pallas": __name__, "xla": __name__}, preferred=lambda _: ["pallas"]
)


def choose_grouped_kernel(implementation: str, device: Device | None, call: GroupedCall) -> GroupedKernel | None:
    """`implementation` names attention's kernel. With `xla` the experts take the plain loop, on any device."""
    target = device or jax.devices()[0]
    if implementation == "pallas" and target.platform == "cpu":
        return GroupedKernel(tile=16, interpret=True)
    name = "xla" if implementation == "xla" else GROUPED_PRODUCTS.usable(target, call)[0]
    kernel = GROUPED_PRODUCTS.make(name, target, call)
    return kernel and replace(kernel, is_only_for_cuda=device is None)


class Groups(NamedTuple):
    """Says which expert each tile of rows belongs to."""

    kernel: GroupedKernel
    tile_experts: Int[Array, " tiles"]  # in rising order; a dead tile has the number of experts

    def matmul(self, x: Float[Array, "rows inputs"], matrices: Float[Array, "experts inputs outputs"]) -> Array:
        padded = pad_to_multiple(pad_to_multiple(matrices, _SMALLEST_BLOCK, axis=1), _SMALLEST_BLOCK, axis=2)
        inputs = vary_together((self.tile_experts, pad_to_multiple(x, _SMALLEST_BLOCK), padded))
        return _matmul(self.kernel, *inputs)[:, : matrices.shape[2]]

    def rows_of(self, bias: Float[Array, "experts outputs"]) -> Float[Array, "rows outputs"]:
        """Gives each row its expert's bias. The gradient of a gather would be summed with atomics, so it multiplies."""
        which = jax.nn.one_hot(self.tile_experts, len(bias), dtype=bias.dtype)
        return jnp.matmul(which, bias, precision="highest").repeat(self.kernel.tile, axis=0)


def count_choices(ids: Array, experts: int, copies: Array | int = 1) -> Int[Array, " experts"]:
    """Counts how often each expert was chosen. Adding into the counts by index would take atomics on a GPU."""
    is_chosen = ids[..., None] == jnp.arange(experts)
    return jnp.sum(is_chosen * jnp.asarray(copies)[..., None], axis=tuple(range(ids.ndim)), dtype=jnp.int32)


def in_groups(kernel: GroupedKernel, ids: Int[Array, " choices"], experts: int) -> tuple[Groups, Array, Array]:
    """Sorts the choices into tiles. It returns the choice that each row holds, and the row that holds each choice.

    A negative id is no choice. Both results point past the end where there is nothing to point to.
    """
    tile = kernel.tile
    tiles = kernel.most_tiles(len(ids), experts)
    # Fillers are sorted with the choices. Each expert takes those that its last tile lacks, and the rest are dead.
    fillers_taken = jnp.cumsum(-count_choices(ids, experts) % tile)
    fillers = jnp.sum(fillers_taken <= jnp.arange(tiles * tile - len(ids))[:, None], axis=1, dtype=ids.dtype)
    keys = jnp.concatenate([jnp.where(ids < 0, experts, ids), fillers])
    every_row = jnp.arange(len(keys), dtype=jnp.int32)
    keys, order = lax.sort_key_val(keys, every_row)
    choices = jnp.where(keys < experts, order, len(ids))
    rows = jnp.full_like(order, len(keys), shape=len(ids)).at[choices].set(every_row, mode="drop")
    tile_experts, choices, rows = checkpoint_name((keys[::tile].astype(jnp.int32), choices, rows), ROUTING)
    return Groups(kernel, tile_experts), choices, rows


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(kernel: GroupedKernel, tile_experts: Array, x: Array, matrices: Array) -> Array:
    return _rows_by_matrices(kernel, _product, matrices.shape[2], tile_experts, x, matrices)


def _gradients(kernel: GroupedKernel, inputs: tuple[Array, Array, Array], dy: Array) -> tuple[None, Array, Array]:
    tile_experts, x, matrices = inputs
    experts, inputs_size, outputs_size = matrices.shape
    dx = _rows_by_matrices(kernel, _transposed_product, inputs_size, tile_experts, dy, matrices)
    first_tiles = jnp.sum(tile_experts < jnp.arange(experts + 1)[:, None], axis=1, dtype=jnp.int32)
    grid = _blocks(outputs_size, kernel.block_n), _blocks(inputs_size, kernel.tile), experts
    return None, dx, kernel.launch(_weight_gradient, grid, matrices.shape, first_tiles, x, dy)


_matmul.defvjp(lambda kernel, *inputs: (_matmul(kernel, *inputs), inputs), _gradients)


def _rows_by_matrices(kernel: GroupedKernel, program: Callable[..., None], width: int, *inputs: Array) -> Array:
    # The columns vary fastest, so that neighbouring instances find a tile's rows in the L2 cache.
    tiles = len(inputs[0])
    return kernel.launch(program, (_blocks(width, kernel.block_n), tiles), (tiles * kernel.tile, width), *inputs)


def _block_size(size: int, wanted: int) -> int:
    """Returns a power of two. Where blocks of 256 would overlap by much, those of 128 waste less."""
    block = min(wanted, 1 << size.bit_length() - 1)
    return block // 2 if block > 128 and -size % block > size // 32 else block


def _blocks(size: int, wanted: int) -> int:
    return ceil_div(size, _block_size(size, wanted))


def _own_block(grid_axis: int, size: int, wanted: int) -> Any:
    """The last block is moved back to end with the array. Where it overlaps the one before, both write equal values."""
    block = _block_size(size, wanted)
    return _slice(jnp.minimum(pl.program_id(grid_axis) * block, size - block), block)


def _slice(start: Array, size: int) -> Any:
    return pl.ds(pl.multiple_of(start, _SMALLEST_BLOCK), size)


def _dot(a: Array, b: Array, contracted: tuple[int, int]) -> Array:
    dimensions = ((contracted[0],), (contracted[1],)), ((), ())
    return lax.dot_general(a, b, dimensions, preferred_element_type=jnp.float32)


def _product(
    kernel: GroupedKernel, tile_experts: Any, x: Any, matrices: Any, out: Any, transposed: bool = False
) -> None:
    """Computes one tile's rows for one block of columns."""
    expert, depth = tile_experts[pl.program_id(1)], kernel.depth(x.shape[1], x.dtype)
    rows, columns = _slice(pl.program_id(1) * kernel.tile, kernel.tile), _own_block(0, out.shape[1], kernel.block_n)

    def add_step(step: Array, total: Array) -> Array:
        inner = _slice(step * depth, depth)
        if transposed:
            return total + _dot(x[rows, inner], matrices[expert, columns, inner], (1, 1))
        return total + _dot(x[rows, inner], matrices[expert, inner, columns], (1, 0))

    # The lowering would give the constants of a `jnp.where` the type of its condition.
    steps = (expert < matrices.shape[0]).astype(jnp.int32) * (x.shape[1] // depth)
    total = lax.fori_loop(0, steps, add_step, jnp.zeros((rows.size, columns.size), jnp.float32))
    out[rows, columns] = total.astype(out.dtype)


def _transposed_product(kernel: GroupedKernel, *refs: Any) -> None:
    _product(kernel, *refs, transposed=True)  # type: ignore[misc]


def _weight_gradient(kernel: GroupedKernel, first_tiles: Any, x: Any, dy: Any, out: Any) -> None:
    """Computes one block of `x.T @ dy`, over the rows of one expert."""
    expert, depth = pl.program_id(2), kernel.depth(kernel.tile, x.dtype)
    inputs, outputs = _own_block(1, x.shape[1], kernel.tile), _own_block(0, dy.shape[1], kernel.block_n)

    def add_step(step: Array, total: Array) -> Array:
        rows = _slice(step * depth, depth)
        return total + _dot(x[rows, inputs], dy[rows, outputs], (0, 0))

    first, stop = (first_tiles[each] * (kernel.tile // depth) for each in (expert, expert + 1))
    total = lax.fori_loop(first, stop, add_step, jnp.zeros((inputs.size, outputs.size), jnp.float32))
    out[expert, inputs, outputs] = total.astype(out.dtype)


def against_dense_products(call: GroupedCall) -> Callable[[GroupedKernel | None], float]:
    """Computes an expert's two shapes of product densely, and returns a function that measures a kernel's error.

    One expert gets no token, and some tokens get no expert.
    """
    rng = np.random.default_rng(0)
    ids = jnp.asarray(rng.choice([-1, 0, 1, 3], 640, p=[0.1, 0.6, 0.05, 0.25]))
    x, dout = jnp.asarray(rng.standard_normal((2, len(ids), call.inputs), np.float32), call.dtype)
    up = jnp.asarray(rng.standard_normal((4, call.inputs, call.outputs), np.float32) / call.inputs**0.5, call.dtype)

    def product(kernel: GroupedKernel | None, x: Array, matrices: Array) -> Array:
        if kernel is None:
            return jnp.einsum("re,reo->ro", jax.nn.one_hot(ids, len(matrices), dtype=x.dtype), jnp.dot(x, matrices))
        groups, choices, rows = in_groups(kernel, ids, len(matrices))
        return take_rows(groups.matmul(take_rows(x, choices), matrices), rows)

    @partial(jax.jit, static_argnums=0)
    def both_passes(kernel: GroupedKernel | None, x: Array, up: Array, dout: Array) -> tuple[Array, ...]:
        out, pull_back = jax.vjp(lambda x, up, down: product(kernel, product(kernel, x, up), down), x, up, up.mT)
        return out, *pull_back(dout)

    expected = to_host(both_passes(None, x, up, dout))
    return lambda kernel: largest_error(both_passes(kernel, x, up, dout), expected)
