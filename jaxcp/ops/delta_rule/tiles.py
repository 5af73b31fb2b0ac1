"""The arrays of the delta rule's Mosaic programs, and the way of their tiles to and from shared memory.

A thread block is one warpgroup, which starts its own copies. Pallas puts a barrier around each of its stores to shared
memory. Mosaic's interpreter would not notice a product that reads a tile before it has arrived, so only `Inbox` gives
out tiles, and it waits first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp._compat import load_in_layout
from jaxcp.kernels.mosaic.basics import ACROSS, DOWN, MATRIX, Ref, along_rows, opaque_zero, shared_matrices
from jaxcp.ops.delta_rule.contract import CHUNK

COLUMNS = 64  # of the state, in one thread block of a pass


class Arrays(NamedTuple):
    """A program's inputs or results, or one chunk's tiles of them. Those that it does not use are None.

    In the backward pass `out` holds the output's gradient, and the results hold the gradients of the inputs.
    """

    q: Any = None  # [rows, seq, key_heads, dim]
    k: Any = None
    v: Any = None  # [rows, seq, heads, value_dim]
    out: Any = None
    residuals: Any = None  # the updates without their factor beta
    derrors: Any = None  # the gradient of `beta * (V - since_start * K @ S)`, which the inverse turns into the updates
    states: Any = None  # [rows, chunks, heads, dim, value_dim]; each chunk's first state
    dstates: Any = None  # the gradient of each chunk's last state
    inverse: Any = None  # [rows, chunks, heads, tokens, 2 * tokens]; the `Split` of N, in `inverse = I + beta * N`
    vectors: Any = None  # [rows, chunks, heads, vectors, tokens]
    boundary: Any = None  # [rows, heads, dim, columns] in float32; the state with which a pass starts or ends

    def used(self) -> dict[str, Any]:
        return {name: x for name, x in self._asdict().items() if x is not None}


class Vectors(NamedTuple):
    """The float32 numbers of each token and head."""

    log_since: Array  # the sum of the log decays from the chunk's start
    beta: Array
    key_factor: Array  # which brings k to unit length
    query_factor: Array
    read: Array  # the query's factor times the output's scale
    write: Array  # the key's factor times beta

    @classmethod
    def load(cls, tile: Ref, layout: Any) -> "Vectors":
        return cls._make(load_in_layout(tile.at[index], layout) for index in range(len(cls._fields)))


class Gates(NamedTuple):
    """One chunk's vectors. Those for the columns of a matrix take many registers, so they are loaded where needed."""

    tile: Ref
    rows: Vectors
    log_whole: Array  # the sum of all the chunk's log decays

    @classmethod
    def load(cls, tile: Ref) -> "Gates":
        return cls(tile, Vectors.load(tile, DOWN), tile[0, CHUNK - 1])

    @property
    def columns(self) -> Vectors:
        return Vectors.load(self.tile, ACROSS)

    @property
    def since_start(self) -> Array:
        return jnp.exp(self.rows.log_since)

    @property
    def until_end(self) -> Array:
        return jnp.exp(self.log_whole - self.rows.log_since)

    def decay(self, is_transposed: bool = False) -> Array:
        """Returns the decay from each column's token to each row's, or zero if the column's comes later."""
        gap = down(self.rows.log_since) - across(self.columns.log_since)
        row, column = indices()
        row += _zero_from(self.tile)  # or a pass would hold the mask in registers throughout its loop
        return where(row <= column, jnp.exp(-gap)) if is_transposed else where(row >= column, jnp.exp(gap))


def down(vector: Array, width: int = CHUNK) -> Array:
    return along_rows(vector, width)


def across(vector: Array) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (CHUNK, CHUNK), (1,)), MATRIX)


def scaled(factors: Array, matrix: Array) -> Array:
    """Multiplies each row by its factor."""
    return down(factors, matrix.shape[1]) * matrix


def indices() -> tuple[Array, Array]:
    row, column = (plgpu.broadcasted_iota(jnp.int32, (CHUNK, CHUNK), axis, layout=MATRIX) for axis in (0, 1))
    return row, column


def where(condition: Array, matrix: Array) -> Array:
    return jnp.where(condition, matrix, jnp.float32(0))


def widened(tile: Ref) -> Array:
    return load_in_layout(tile, MATRIX, optimized=True).astype(jnp.float32)


def side_by_side(tile: Ref, count: int) -> list[Ref]:
    width = tile.shape[1] // count
    return [tile.at[:, pl.ds(index * width, width)] for index in range(count)]


def as_operand(buffer: Ref, *columns: Array) -> Ref:
    """Rounds a matrix, or its groups of columns, into shared memory, where a product or a copy may then read it."""
    for target, matrix in zip(side_by_side(buffer, len(columns)), columns, strict=True):
        target[...] = matrix.astype(buffer.dtype)
    plgpu.commit_smem()
    return buffer


def _zero_from(vectors: Ref, use: int = 0) -> Array:
    """Returns an `opaque_zero` that differs for each use."""
    return opaque_zero(vectors[Vectors._fields.index("key_factor"), use])


class Split(NamedTuple):
    """A matrix as the sum of two in bfloat16, which together have 16 bits of precision."""

    high: Any
    low: Any

    @classmethod
    def of(cls, matrix: Array) -> "Split":
        high = matrix.astype(jnp.bfloat16)
        return cls(high, (matrix - high.astype(jnp.float32)).astype(jnp.bfloat16))

    @classmethod
    def in_tile(cls, tile: Ref) -> "Split":
        return cls._make(side_by_side(tile, 2))


@dataclass(frozen=True)
class Place:
    """The part of the arrays that one thread block works on."""

    row: Array
    head: Array
    heads: int
    part: Array | None = None  # which `COLUMNS` of the values it takes, if not all

    def tile(self, name: str, array: Ref, chunk: Array | int) -> Ref:
        if name in ("inverse", "vectors"):
            return array.at[self.row, chunk, self.head]
        tokens = pl.ds(chunk * CHUNK, CHUNK)
        if name in ("q", "k"):
            return array.at[self.row, tokens, lax.div(self.head, jnp.int32(self.heads // array.shape[2]))]
        if name in ("states", "dstates"):
            return array.at[self.row, chunk, self.head, :, self._columns(array)]
        return array.at[self.row, tokens, self.head, self._columns(array)]

    def boundary(self, array: Ref) -> Ref:
        return array.at[self.row, self.head, :, self._columns(array)]

    def buffers(self, arrays: Arrays, *stages: int) -> dict[str, Any]:
        """Declares shared memory for the tiles of these arrays."""

        def declare(name: str, array: Ref) -> Any:
            shape = *stages, *self.tile(name, array, 0).shape
            return plgpu.SMEM(shape, array.dtype) if name == "vectors" else shared_matrices(shape, array.dtype)

        return {name: declare(name, x) for name, x in arrays._replace(boundary=None).used().items()}

    def _columns(self, array: Ref) -> Any:
        """A transition has more columns than v. Their blocks read v's last columns, and ignore them."""
        if self.part is None:
            return slice(None)
        return pl.ds(lax.min(self.part, jnp.int32(array.shape[-1] // COLUMNS - 1)) * COLUMNS, COLUMNS)


@dataclass(frozen=True)
class Inbox:
    """A circular buffer for the tiles of a program's inputs."""

    place: Place
    inputs: Arrays
    buffers: dict[str, Ref]  # each [stages, ...]
    filled: Ref  # a barrier for each stage

    def fetch(self, stage: Array | int, chunk: Array | int) -> None:
        for name, buffer in self.buffers.items():
            source = self.place.tile(name, getattr(self.inputs, name), chunk)
            plgpu.copy_gmem_to_smem(source, buffer.at[stage], self.filled.at[stage])

    def arrived(self, stage: Array | int) -> Arrays:
        plgpu.barrier_wait(self.filled.at[stage])
        return self._tiles(stage)

    def again(self, use: int) -> Arrays:
        """Returns the tiles that have arrived in stage 0, through an `opaque_zero`."""
        return self._tiles(_zero_from(self.buffers["vectors"].at[0], use))

    def _tiles(self, stage: Array | int) -> Arrays:
        return Arrays(**{name: buffer.at[stage] for name, buffer in self.buffers.items()})


@dataclass(frozen=True)
class Outbox:
    """A buffer for each of a program's results. Every chunk must send them all, in the same order."""

    place: Place
    results: Arrays
    buffers: dict[str, Ref]

    def send(self, name: str, chunk: Array, *columns: Array) -> Ref:
        """Stores a matrix in its buffer, and starts its copy if the program has a result of that name."""
        result = getattr(self.results, name)
        if result is None:
            return as_operand(self.buffers[name], *columns)
        # The copy that last read this buffer is older than one copy of each other result.
        plgpu.wait_smem_to_gmem(len(self.results._replace(boundary=None).used()) - 1, wait_read_only=True)
        buffer = as_operand(self.buffers[name], *columns)
        plgpu.copy_smem_to_gmem(buffer, self.place.tile(name, result, chunk))
        return buffer


def with_tiles(
    place: Place, inputs: Arrays, stages: int, scratch: dict[str, Any]
) -> Callable[[Callable[[Inbox, dict[str, Ref]], None]], None]:
    """Calls the function that it decorates with an `Inbox`, and with the shared memory that `scratch` declares."""
    buffers = place.buffers(inputs, stages)
    filled = plgpu.Barrier(num_arrivals=len(buffers), num_barriers=stages)

    def call(work: Callable[[Inbox, dict[str, Ref]], None]) -> None:
        def scoped(buffers: dict[str, Ref], filled: Ref, scratch: dict[str, Ref]) -> None:
            work(Inbox(place, inputs, buffers, filled), scratch)
            plgpu.wait_smem_to_gmem(0)

        pl.run_scoped(scoped, buffers, filled, scratch)

    return call
