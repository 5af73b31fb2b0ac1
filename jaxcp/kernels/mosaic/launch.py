"""Pads the inputs, and gives each block its place and its shared memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp._arrays import Tree, vary_together
from jaxcp.kernels.contract import Attended, Gradients, Keys, Queries, Scoring, Upstream
from jaxcp.kernels.mosaic import programs
from jaxcp.kernels.mosaic.pipeline import ROWS, WARPGROUP, Own, Stream, Turns
from jaxcp.kernels.mosaic.settings import MOST_IN_REGISTERS, padded_dim, settings_for
from jaxcp.kernels.padding import Padding, attended_shapes, gradient_shapes, unpadded_gradients, unpadded_result
from jaxcp.kernels.settings import Setting, Settings, live_tiles
from jaxcp.tiles import busiest_first


@dataclass(frozen=True)
class MosaicKernel:
    settings: Settings | None = None  # in place of the shipped ones
    interpret: bool = False
    name: ClassVar[str] = "mosaic"

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def forward(self, queries: Queries, keys: Keys, scoring: Scoring) -> Attended:
        setting = self.tiles(queries, keys, scoring).forward
        padding = Padding(setting.tile, setting.step, padded_dim)
        inputs = padding.queries(queries), padding.keys(keys)
        result = self._launch(programs.forward, scoring, setting, inputs, attended_shapes(*inputs))
        return unpadded_result(result, queries, keys)

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def backward(self, queries: Queries, keys: Keys, upstream: Upstream, scoring: Scoring) -> Gradients:
        settings = self.tiles(queries, keys, scoring)
        padding = Padding(*settings.backward_multiples, padded_dim)
        inputs = padding.queries(queries), padding.keys(keys), padding.upstream(upstream)
        shapes = gradient_shapes(*inputs[:2])
        of_queries = self._launch(programs.query_gradient, scoring, settings.query_gradient, inputs, shapes.queries)
        launch = partial(self._launch, programs.key_gradients, scoring, settings.key_gradients, inputs)
        if shapes.keys.k.shape[-1] + shapes.keys.v.shape[-1] <= MOST_IN_REGISTERS:
            of_keys = launch(shapes.keys)
        else:
            none: Any = None
            of_keys = Keys(launch(shapes.keys._replace(v=none)).k, launch(shapes.keys._replace(k=none)).v, None)
        return unpadded_gradients(Gradients(of_queries, of_keys), queries, keys)

    def tiles(self, queries: Queries, keys: Keys, scoring: Scoring) -> Settings:
        return settings_for(keys.k.shape[-1], keys.v.shape[-1], scoring.soft_cap is not None, self.settings)

    def _launch(
        self, program: Callable[..., None], scoring: Scoring, setting: Setting, inputs: tuple, result: Tree
    ) -> Tree:
        """Runs one block for each tile, head and row of the side that `result` belongs to."""
        (queries, keys, *_), owns_keys, warpgroups = inputs, isinstance(result, Keys), setting.tile // ROWS
        batch, length, heads, _ = (keys.k if owns_keys else queries.q).shape
        live = live_tiles(scoring, queries, keys, setting, owns_keys)
        operands = busiest_first(live), *inputs, live  # so that no long block is left to run alone at the end
        (arrays, structure), (shapes, of_result) = jax.tree.flatten(operands), jax.tree.flatten(result)
        tiles, memory = length // setting.tile, _memory(program, keys, setting)

        def run(*refs: Any) -> None:
            order, *given = jax.tree.unflatten(structure, refs[: len(arrays)])
            row, head, rank = map(lax.axis_index, programs.GRID)
            block = programs.Block(scoring, warpgroups, setting.step, row, head, programs.Scalars(order.at[row])[rank])
            program(block, *given, jax.tree.unflatten(of_result, refs[len(arrays) : -1]), refs[-1])

        results = plgpu.kernel(
            run,
            out_type=[jax.ShapeDtypeStruct(shape.shape, shape.dtype) for shape in shapes],
            scratch_types=[memory],
            grid=(batch, heads, tiles),
            grid_names=programs.GRID,
            num_threads=warpgroups + 1,
            thread_name=WARPGROUP,
            kernel_name=f"jaxcp_{program.__name__}",
            compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if self.interpret else None,  # type: ignore[attr-defined]
        )(*arrays)
        return vary_together((jax.tree.unflatten(of_result, results), queries.q))[0]


def _memory(program: Callable[..., None], keys: Keys, setting: Setting) -> programs.Memory:
    widths, dtype, warpgroups = [keys.k.shape[-1], keys.v.shape[-1]], keys.k.dtype, setting.tile // ROWS
    swizzle = min(128, setting.step * dtype.itemsize)  # a product's depth is a whole number of swizzled rows
    vectors = [((setting.step,), jnp.float32)] * (program is programs.key_gradients)
    own = Own.of(widths[:1] if program is programs.forward else widths, dtype, warpgroups, swizzle)
    first, second = (
        Stream.of([((setting.step, width), dtype), *vectors], setting.stages, warpgroups, swizzle) for width in widths
    )
    return programs.Memory(own, first, second, Turns.of(warpgroups))
