"""Pads the inputs, and launches each program with the blocks that it reads and writes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxcp._arrays import Tree
from jaxcp._compat import widen_8_bit_offsets
from jaxcp.attn import fp8
from jaxcp.attn.kernels.backend import Setting, Settings, Tunable
from jaxcp.attn.kernels.contract import AttentionOutput, BackwardInputs, Gradients, Keys, Queries, Scoring, schedule_for
from jaxcp.attn.kernels.padding import Padded, result_type
from jaxcp.attn.kernels.pallas import programs
from jaxcp.attn.kernels.pallas.settings import padded_dim, settings_for, with_room_for_ranges
from jaxcp.attn.schedule import TileRuns
from jaxcp.kernels.cards import AMPERE


@dataclass(frozen=True)
class PallasKernel(Tunable):
    capability: tuple[int, int]
    interpret: bool = False
    settings: Settings | None = None  # in place of the card's own
    name: ClassVar[str] = "pallas"

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def forward(
        self, queries: Queries, keys: Keys, scoring: Scoring, running: AttentionOutput | None = None
    ) -> AttentionOutput:
        settings, dtype = self.tiles(queries, keys, scoring), result_type(queries, running)
        queries, keys = self._typed(queries, keys, scoring)
        padded = Padded(queries, keys, settings.forward.blocks(), padded_dim)
        inputs, shapes, start = (padded.queries, padded.keys), padded.output_shapes(dtype), padded.running(running)
        return padded.unpadded_output(self._launch(programs.forward, scoring, settings, inputs, shapes, start))

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def backward(
        self, queries: Queries, keys: Keys, bwd: BackwardInputs, scoring: Scoring, running: Array | None = None
    ) -> Gradients:
        settings, dtype = self.tiles(queries, keys, scoring), result_type(queries, running)
        queries, keys = self._typed(queries, keys, scoring)
        if queries.scales is not None:
            dout, scales = fp8.encoded(bwd.dout)
            bwd = bwd._replace(dout=dout, scales=scales)
        padded = Padded(queries, keys, settings.backward_blocks, padded_dim)
        inputs = padded.queries, padded.keys, padded.bwd(bwd)
        shapes, dq = padded.gradient_shapes(dtype), padded.running_dq(running)
        if self.capability == AMPERE:  # rounding dk and dv in their program would spill registers there
            shapes = shapes._replace(keys=padded.gradient_shapes(jnp.float32).keys)
        found = Gradients(
            self._launch(programs.query_gradient, scoring, settings, inputs, shapes.queries, dq),
            self._launch(programs.key_gradients, scoring, settings, inputs, shapes.keys),
        )
        dqueries, dkeys = padded.unpadded_gradients(found).with_matrices(lambda x: x.astype(dtype))
        if dqueries.bias is not None:  # its empty tiles were never written
            query = queries.labels.map(lambda label: label[:, :, None, None])
            key = keys.labels.map(lambda label: label[:, None, None, :])
            dqueries = dqueries._replace(bias=jnp.where(scoring.mask.visible(query, key), dqueries.bias, 0))
        return Gradients(dqueries, dkeys)

    def _typed(self, queries: Queries, keys: Keys, scoring: Scoring) -> tuple[Queries, Keys]:
        """Encodes q in 8 bits if the card can multiply it so, and converts k and v to the type of q."""
        if self._multiplies_8_bits(keys, scoring):
            q, scales = fp8.encoded(queries.q)
            queries = queries._replace(q=q, scales=scales)
        return queries, keys._replace(k=keys.k.astype(queries.q.dtype), v=keys.v.astype(queries.q.dtype))

    def _multiplies_8_bits(self, keys: Keys, scoring: Scoring) -> bool:
        """An FP8 product needs head dims that are multiples of 32."""
        is_deep = all(padded_dim(x.shape[-1]) % 32 == 0 for x in (keys.k, keys.v))
        return scoring.fp8 and self.capability >= fp8.MIN_CAPABILITY and is_deep

    def tiles(self, queries: Queries, keys: Keys, scoring: Scoring) -> Settings:
        dim, itemsize = max(keys.k.shape[-1], keys.v.shape[-1]), queries.q.dtype.itemsize
        # Tiles of bias take shared memory, and so do float32 products at a precision above TF32.
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        frugal = queries.bias is not None or (itemsize == 4 and precision not in (None, "default"))
        is_plain = not jax.tree.leaves((scoring.soft_cap, queries.slopes, queries.seeds, keys.bias))
        shipped = settings_for(self.capability, dim, itemsize, frugal, is_plain)
        if queries.labels.has_range or keys.labels.has_range:
            shipped = with_room_for_ranges(shipped, self.capability, dim)
        if self._multiplies_8_bits(keys, scoring):  # a tile is then held in both 8 and 16 bits
            shipped = Settings(*(setting.halved() for setting in shipped))
            if self.capability < (9, 0):
                shipped = shipped._replace(key_gradients=shipped.key_gradients._replace(block_other=16))
        return self.settings or shipped

    def _launch(
        self,
        program: Callable[..., None],
        scoring: Scoring,
        settings: Settings,
        inputs: tuple,
        result: Tree,
        running: Any = None,
    ) -> Tree:
        """Runs one instance of the program for each block, head and row of the side that `result` belongs to.

        The first arrays of the result reuse the memory of those in `running`, and so start with their values.
        """
        queries, keys, *bwd = inputs
        setting, owns_keys = getattr(settings, program.__name__), isinstance(result, Keys)
        batch, length, heads, _ = (keys.k if owns_keys else queries.q).shape
        grid = _Grid(owns_keys, setting.block_own, length // setting.block_own, queries.q.shape[2] // keys.k.shape[2])
        live = schedule_for(settings.tiling(program.__name__), queries, keys, scoring).rows
        inputs = queries._replace(schedules=None), keys, *bwd, live
        running = jax.tree.leaves(running)
        if queries.q.dtype.itemsize == 1 and not self.interpret:
            widen_8_bit_offsets()

        def run(_: Any, *refs: Any) -> None:
            own_tile = grid.own_tile(pl.program_id(0))
            program(programs.Invocation(scoring, setting.block_other, self.interpret, bool(running), own_tile), *refs)

        return pl.pallas_call(
            run,
            out_shape=[result],
            grid=(grid.tiles, heads, batch),  # tiles vary fastest, so that neighbours share the L2 cache
            in_specs=[grid.blocks(each) for each in (running, *inputs)],
            out_specs=[grid.blocks(result)],
            input_output_aliases={index: index for index in range(len(running))},
            compiler_params=None if self.interpret else _compiler_params(setting),
            interpret=self.interpret,
            name=f"jaxcp_{program.__name__}",
        )(running, *inputs)[0]


def _compiler_params(setting: Setting) -> Any:
    from jax.experimental.pallas import triton  # the interpreter also runs on a JAX that has no such module

    return triton.CompilerParams(num_warps=setting.warps, num_stages=setting.stages)


@dataclass(frozen=True)
class _Grid:
    """An instance of a program sees one block of its own side, and all tokens of the other side."""

    owns_keys: bool
    block_own: int
    tiles: int
    group: int

    def own_tile(self, program: Array) -> Array:
        # Under a causal mask late queries and early keys have the most work, and should start first.
        return program if self.owns_keys else self.tiles - 1 - program

    def blocks(self, tree: Any) -> Any:
        if isinstance(tree, TileRuns):
            return jax.tree.map(self._own_row, tree)
        is_keys = isinstance(tree, Keys)
        blocks = jax.tree.map(partial(self._block, belongs_to_keys=is_keys, by_kv_head=is_keys), tree)
        if is_keys and tree.bias is not None:
            return blocks._replace(bias=self._block(tree.bias, belongs_to_keys=True, by_kv_head=False))
        return blocks

    def _own_row(self, x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, x.shape[2]), lambda program, _, row: (row, self.own_tile(program), 0))

    def _block(self, x: Array, belongs_to_keys: bool, by_kv_head: bool) -> pl.BlockSpec:
        """An array's rank tells its layout: `[batch, seq]`, `[batch, heads, seq]` or `[batch, seq, heads, width]`."""
        is_own = belongs_to_keys == self.owns_keys

        def arrange(row: Any, token: Any, head: Any, width: Any) -> tuple:
            return {2: (row, token), 3: (row, head, token), 4: (row, token, head, width)}[x.ndim]

        def index(program: Array, head: Array, row: Array) -> tuple:
            if by_kv_head and not self.owns_keys:
                head = lax.div(head, jnp.int32(self.group))
            return arrange(row, self.own_tile(program) if is_own else 0, head, 0)

        tokens = self.block_own if is_own else x.shape[2 if x.ndim == 3 else 1]
        heads = self.group if self.owns_keys and not by_kv_head else None  # None takes one and drops the axis
        return pl.BlockSpec(arrange(None, tokens, heads, x.shape[-1]), index)
