"""Pads the inputs, and gives each program its blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from jaxcp._arrays import pad_to_multiple
from jaxcp.kernels.contract import Attended, Gradients, Keys, Queries, Scoring, Upstream
from jaxcp.kernels.pallas import programs
from jaxcp.kernels.pallas.settings import Setting, Settings, padded_dim, settings_for
from jaxcp.tiles import schedule, tile_map


@dataclass(frozen=True)
class PallasKernel:
    capability: tuple[int, int]
    interpret: bool = False
    settings: Settings | None = None  # in place of the card's own
    name: ClassVar[str] = "pallas"

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def forward(self, queries: Queries, keys: Keys, scoring: Scoring) -> Attended:
        length, value_dim = queries.q.shape[1], keys.v.shape[-1]
        setting = self._settings(keys).forward
        queries, keys = _pad_queries(queries, setting.tile), _pad_keys(keys, setting.step)
        rows = schedule(tile_map(scoring.mask, queries.labels, keys.labels, setting.tile, setting.step))

        grid = _Grid.over_queries(queries, keys, setting)
        batch, padded_length, heads, _ = queries.q.shape
        result = Attended(
            _float32_like(queries.q, (batch, padded_length, heads, keys.v.shape[-1])),
            _float32_like(queries.q, (batch, heads, padded_length)),
        )
        inputs = [(queries, grid.own), (keys, grid.other), (rows, grid.row)]
        ((out, lse),) = self._launch(programs.forward, scoring, grid, inputs, [result])
        return Attended(out[:, :length, :, :value_dim], lse.mT[:, :length] / programs.LOG2_E)

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def backward(self, queries: Queries, keys: Keys, upstream: Upstream, scoring: Scoring) -> Gradients:
        originals = queries.q, keys.k, keys.v
        _, for_dq, for_dkv = self._settings(keys)
        query_multiple = max(for_dq.tile, for_dkv.step)
        queries, keys = _pad_queries(queries, query_multiple), _pad_keys(keys, max(for_dq.step, for_dkv.tile))
        upstream = Upstream(
            _pad_heads(upstream.dout, query_multiple),
            pad_to_multiple(upstream.lse * programs.LOG2_E, query_multiple).mT,
            pad_to_multiple(upstream.delta, query_multiple).mT,
        )
        tiles = partial(tile_map, scoring.mask, queries.labels, keys.labels)
        dq, dk, dv = (_float32_like(x, x.shape) for x in (queries.q, keys.k, keys.v))

        grid = _Grid.over_queries(queries, keys, for_dq)
        rows = schedule(tiles(for_dq.tile, for_dq.step))
        inputs = [(queries, grid.own), (keys, grid.other), (upstream, grid.own), (rows, grid.row)]
        gradients = self._launch(programs.query_gradient, scoring, grid, inputs, [dq])

        grid = _Grid.over_keys(queries, keys, for_dkv)
        columns = schedule(tiles(for_dkv.step, for_dkv.tile).transposed())
        inputs = [(queries, grid.other), (keys, grid.own), (upstream, grid.other), (columns, grid.row)]
        gradients += self._launch(programs.key_gradients, scoring, grid, inputs, [dk, dv])

        return Gradients(*(g[:, : x.shape[1], :, : x.shape[3]] for g, x in zip(gradients, originals, strict=True)))

    def _settings(self, keys: Keys) -> Settings:
        dim = max(keys.k.shape[-1], keys.v.shape[-1])
        return self.settings or settings_for(self.capability, dim, keys.k.dtype.itemsize)

    def _launch(
        self,
        program: Callable[..., None],
        scoring: Scoring,
        grid: "_Grid",
        inputs: Sequence[tuple[Any, Callable[[Array], pl.BlockSpec]]],
        outputs: list[Any],
    ) -> tuple[Any, ...]:
        call = pl.pallas_call(
            partial(program, given=programs.Constants(scoring, grid.setting.step, self.interpret)),
            out_shape=tuple(outputs),
            grid=(grid.tiles, grid.heads, grid.batch),
            in_specs=[jax.tree.map(block_of, arrays) for arrays, block_of in inputs],
            out_specs=jax.tree.map(grid.own, tuple(outputs)),
            compiler_params=pltriton.CompilerParams(num_warps=grid.setting.warps, num_stages=grid.setting.stages),
            interpret=self.interpret,
            name=f"jaxcp_{program.__name__}",
        )
        return call(*(arrays for arrays, _ in inputs))


@dataclass(frozen=True)
class _Grid:
    """One program per tile, head and row of one side. Tiles vary fastest, so neighbours share the L2 cache.

    An array's rank tells its layout: `[batch, seq]`, `[batch, heads, seq]` or `[batch, seq, heads, dim]`.
    """

    setting: Setting
    tiles: int
    heads: int
    batch: int
    group: int
    owns_queries: bool

    @classmethod
    def over_queries(cls, queries: Queries, keys: Keys, setting: Setting) -> "_Grid":
        batch, length, heads, _ = queries.q.shape
        return cls(setting, length // setting.tile, heads, batch, heads // keys.k.shape[2], True)

    @classmethod
    def over_keys(cls, queries: Queries, keys: Keys, setting: Setting) -> "_Grid":
        batch, length, heads, _ = keys.k.shape
        return cls(setting, length // setting.tile, heads, batch, queries.q.shape[2] // heads, False)

    def _tile(self, program: Array) -> Array:
        # Under a causal mask late queries and early keys have the most work, and should start first.
        return self.tiles - 1 - program if self.owns_queries else program

    def own(self, x: Array) -> pl.BlockSpec:
        """The program's tile of its head."""
        return _block(x, self.setting.tile, None, lambda tile, head: (self._tile(tile), head))

    def other(self, x: Array) -> pl.BlockSpec:
        """All tokens of the other side: a query head's key head, or a key head's group of query heads."""
        if self.owns_queries:
            return _block(x, None, None, lambda _, head: (0, jax.lax.div(head, jnp.int32(self.group))))
        return _block(x, None, self.group, lambda _, head: (0, head))

    def row(self, x: Array) -> pl.BlockSpec:
        """The program's row of a `Schedule`."""
        return pl.BlockSpec((None, None, x.shape[2]), lambda tile, _, row: (row, self._tile(tile), 0))


def _block(x: Array, tokens: int | None, heads: int | None, locate: Callable[..., tuple]) -> pl.BlockSpec:
    """`tokens=None` takes them all, and `heads=None` takes one and drops its axis."""
    tokens = tokens or x.shape[2 if x.ndim == 3 else 1]

    def arrange(row: Any, token: Any, head: Any, dim: Any) -> tuple:
        return {2: (row, token), 3: (row, head, token), 4: (row, token, head, dim)}[x.ndim]

    def index(tile: Array, head: Array, row: Array) -> tuple:
        token_block, head_block = locate(tile, head)
        return arrange(row, token_block, head_block, 0)

    return pl.BlockSpec(arrange(None, tokens, heads, x.shape[-1]), index)


def _float32_like(x: Array, shape: tuple[int, ...]) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32, manual_axis_type=jax.typeof(x).manual_axis_type)


def _pad_heads(x: Array, multiple: int) -> Array:
    return pad_to_multiple(pad_to_multiple(x, multiple), padded_dim(x.shape[-1]), axis=-1)


def _pad_queries(queries: Queries, multiple: int) -> Queries:
    return Queries(_pad_heads(queries.q, multiple), queries.labels.padded(multiple))


def _pad_keys(keys: Keys, multiple: int) -> Keys:
    return Keys(_pad_heads(keys.k, multiple), _pad_heads(keys.v, multiple), keys.labels.padded(multiple))
