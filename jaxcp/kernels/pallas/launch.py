"""Pads the inputs, and gives each program its blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from jaxcp._arrays import Tree, pad_to_multiple
from jaxcp.kernels.contract import Attended, Gradients, Keys, Queries, Scoring, Upstream, differentiable
from jaxcp.kernels.pallas import programs
from jaxcp.kernels.pallas.settings import Setting, Settings, padded_dim, settings_for
from jaxcp.mask import Labels
from jaxcp.tiles import Schedule, schedule, tile_map


@dataclass(frozen=True)
class PallasKernel:
    capability: tuple[int, int]
    interpret: bool = False
    settings: Settings | None = None  # in place of the card's own
    name: ClassVar[str] = "pallas"

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def forward(self, queries: Queries, keys: Keys, scoring: Scoring) -> Attended:
        length, value_dim = queries.q.shape[1], keys.v.shape[-1]
        setting = self._settings(queries, keys).forward
        queries, keys = _laid_out(queries, keys, setting.tile, setting.step)
        batch, padded_length, heads, _ = queries.q.shape
        result = Attended(
            _float32(queries.q, (batch, padded_length, heads, keys.v.shape[-1])),
            _float32(queries.q, (batch, heads, padded_length)),
        )
        out, lse = self._launch(programs.forward, scoring, setting, (queries, keys), result)
        return Attended(out[:, :length, :, :value_dim], lse.mT[:, :length] / programs.LOG2_E)

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def backward(self, queries: Queries, keys: Keys, upstream: Upstream, scoring: Scoring) -> Gradients:
        _, for_queries, for_keys = self._settings(queries, keys)
        multiple = max(for_queries.tile, for_keys.step)
        inputs = (
            *_laid_out(queries, keys, multiple, max(for_queries.step, for_keys.tile)),
            Upstream(
                _padded_heads(upstream.dout, multiple),
                pad_to_multiple(upstream.lse * programs.LOG2_E, multiple).mT,
                pad_to_multiple(upstream.delta, multiple).mT,
            ),
        )
        shapes = jax.tree.map(lambda x: _float32(x, x.shape), differentiable(*inputs[:2]))
        padded = Gradients(
            self._launch(programs.query_gradient, scoring, for_queries, inputs, shapes.queries),
            self._launch(programs.key_gradients, scoring, for_keys, inputs, shapes.keys),
        )
        of_queries, of_keys = jax.tree.map(_laid_out_as, padded, differentiable(queries, keys))
        if of_queries.bias is not None:  # its empty tiles were never written
            query = Labels(*(label[:, :, None, None] for label in queries.labels))
            key = Labels(*(label[:, None, None, :] for label in keys.labels))
            of_queries = of_queries._replace(bias=jnp.where(scoring.mask.visible(query, key), of_queries.bias, 0))
        return Gradients(of_queries, of_keys)

    def _settings(self, queries: Queries, keys: Keys) -> Settings:
        dim, itemsize = max(keys.k.shape[-1], keys.v.shape[-1]), keys.k.dtype.itemsize
        # Tiles of bias take shared memory, and so do float32 products at a precision above TF32.
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        frugal = queries.bias is not None or (itemsize == 4 and precision not in (None, "default"))
        return self.settings or settings_for(self.capability, dim, itemsize, frugal)

    def _launch(
        self, program: Callable[..., None], scoring: Scoring, setting: Setting, inputs: tuple, result: Tree
    ) -> Tree:
        """Runs one program for each tile, head and row of the side that `result` belongs to."""
        queries, keys = inputs[:2]
        owns_keys = isinstance(result, Keys)
        batch, length, heads, _ = (keys.k if owns_keys else queries.q).shape
        grid = _Grid(owns_keys, setting.tile, length // setting.tile, queries.q.shape[2] // keys.k.shape[2])
        if owns_keys:
            tiles = tile_map(scoring.mask, queries.labels, keys.labels, setting.step, setting.tile).transposed()
        else:
            tiles = tile_map(scoring.mask, queries.labels, keys.labels, setting.tile, setting.step)
        inputs = (*inputs, schedule(tiles))

        def run(*refs: Any) -> None:
            program(programs.Constants(scoring, setting.step, self.interpret, grid.own_tile(pl.program_id(0))), *refs)

        return pl.pallas_call(
            run,
            out_shape=[result],
            grid=(grid.tiles, heads, batch),  # tiles vary fastest, so that neighbours share the L2 cache
            in_specs=[grid.blocks(each) for each in inputs],
            out_specs=[grid.blocks(result)],
            compiler_params=pltriton.CompilerParams(num_warps=setting.warps, num_stages=setting.stages),
            interpret=self.interpret,
            name=f"jaxcp_{program.__name__}",
        )(*inputs)[0]


@dataclass(frozen=True)
class _Grid:
    """A program sees its own tile of its side, and all tokens of the other."""

    owns_keys: bool
    tile: int
    tiles: int
    group: int

    def own_tile(self, program: Array) -> Array:
        # Under a causal mask late queries and early keys have the most work, and should start first.
        return program if self.owns_keys else self.tiles - 1 - program

    def blocks(self, tree: Any) -> Any:
        if isinstance(tree, Schedule):
            return jax.tree.map(self._own_row, tree)
        is_keys = isinstance(tree, Keys)
        blocks = jax.tree.map(partial(self._block, of_keys=is_keys, by_key_head=is_keys), tree)
        if is_keys and tree.bias is not None:
            return blocks._replace(bias=self._block(tree.bias, of_keys=True, by_key_head=False))
        return blocks

    def _own_row(self, x: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, x.shape[2]), lambda program, _, row: (row, self.own_tile(program), 0))

    def _block(self, x: Array, of_keys: bool, by_key_head: bool) -> pl.BlockSpec:
        """An array's rank tells its layout: `[batch, seq]`, `[batch, heads, seq]` or `[batch, seq, heads, width]`."""
        is_own = of_keys == self.owns_keys

        def arrange(row: Any, token: Any, head: Any, width: Any) -> tuple:
            return {2: (row, token), 3: (row, head, token), 4: (row, token, head, width)}[x.ndim]

        def index(program: Array, head: Array, row: Array) -> tuple:
            if by_key_head and not self.owns_keys:
                head = lax.div(head, jnp.int32(self.group))
            return arrange(row, self.own_tile(program) if is_own else 0, head, 0)

        tokens = self.tile if is_own else x.shape[2 if x.ndim == 3 else 1]
        heads = self.group if self.owns_keys and not by_key_head else None  # None takes one and drops the axis
        return pl.BlockSpec(arrange(None, tokens, heads, x.shape[-1]), index)


def _float32(like: Array, shape: tuple[int, ...]) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32, manual_axis_type=jax.typeof(like).manual_axis_type)


def _padded_heads(x: Array, multiple: int) -> Array:
    return pad_to_multiple(pad_to_multiple(x, multiple), padded_dim(x.shape[-1]), axis=-1)


def _laid_out(queries: Queries, keys: Keys, query_multiple: int, key_multiple: int) -> tuple[Queries, Keys]:
    """Pads to whole tiles, and turns one value per token and head so that a tile's values lie together."""

    def by_head(tree: Tree, multiple: int) -> Tree:
        return jax.tree.map(lambda x: pad_to_multiple(x[..., 0], multiple).mT, tree)

    bias = jax.tree.map(
        lambda x: pad_to_multiple(pad_to_multiple(x, query_multiple), key_multiple, axis=-1), queries.bias
    )
    q, labels = _padded_heads(queries.q, query_multiple), queries.labels.padded(query_multiple)
    k, v = (_padded_heads(x, key_multiple) for x in (keys.k, keys.v))
    return (
        Queries(q, labels, bias, *by_head((queries.slopes, queries.seeds), query_multiple)),
        Keys(k, v, keys.labels.padded(key_multiple), by_head(keys.bias, key_multiple)),
    )


def _laid_out_as(gradient: Array, x: Array) -> Array:
    """Undoes `_laid_out`."""
    return (gradient.mT[..., None] if gradient.ndim == 3 else gradient)[:, : x.shape[1], :, : x.shape[3]]
