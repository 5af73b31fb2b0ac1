"""Pads the inputs, and hands them to jax-triton."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax_triton import triton_call
from triton.language import constexpr

from jaxcp._arrays import Tree, pad_to_multiple, power_of_two_from, vary_together
from jaxcp.kernels.contract import Attended, Gradients, Keys, Queries, Scoring, Upstream
from jaxcp.kernels.padding import Padding, attended_shapes, gradient_shapes, unpadded_gradients, unpadded_result
from jaxcp.kernels.settings import Setting, Settings, live_tiles
from jaxcp.kernels.triton import programs
from jaxcp.kernels.triton.settings import padded_dim, settings_for


@dataclass(frozen=True)
class TritonKernel:
    capability: tuple[int, int]
    settings: Settings | None = None  # in place of the card's own
    name: ClassVar[str] = "triton"
    interpret: ClassVar[bool] = False

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def forward(self, queries: Queries, keys: Keys, scoring: Scoring) -> Attended:
        setting = self.tiles(queries, keys, scoring).forward
        padding = Padding(setting.tile, setting.step, padded_dim)
        inputs = padding.queries(queries), _with_whole_values(padding.keys(keys))
        result = self._launch("forward", scoring, setting, inputs, attended_shapes(*inputs))
        return unpadded_result(result, queries, keys)

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def backward(self, queries: Queries, keys: Keys, upstream: Upstream, scoring: Scoring) -> Gradients:
        settings = self.tiles(queries, keys, scoring)
        padding = Padding(*settings.backward_multiples, padded_dim)
        padded, above = _with_whole_values(padding.keys(keys)), padding.upstream(upstream)
        dout = pad_to_multiple(above.dout, padded.v.shape[-1], axis=-1)
        inputs = padding.queries(queries), padded, above._replace(dout=dout)
        shapes = gradient_shapes(*inputs[:2])
        gradients = Gradients(
            self._launch("query_gradient", scoring, settings.query_gradient, inputs, shapes.queries),
            self._launch("key_gradients", scoring, settings.key_gradients, inputs, shapes.keys),
        )
        return unpadded_gradients(gradients, queries, keys)

    def tiles(self, queries: Queries, keys: Keys, scoring: Scoring) -> Settings:
        dim = max(keys.k.shape[-1], power_of_two_from(keys.v.shape[-1]))
        return self.settings or settings_for(self.capability, dim, scoring.soft_cap is not None)

    def _launch(self, program: str, scoring: Scoring, setting: Setting, inputs: tuple, result: Tree) -> Tree:
        """Runs one program for each tile, head and row of the side that `result` belongs to."""
        (queries, keys, *upstream), owns_keys = inputs, isinstance(result, Keys)
        batch, length, heads, width = (keys.k if owns_keys else queries.q).shape
        live = live_tiles(scoring, queries, keys, setting, owns_keys)
        table = jnp.stack([jnp.concatenate(runs, axis=-1) for runs in (live.full, live.partial)], axis=2)
        dim, (shapes, of_result) = 1 << width.bit_length() - 1, jax.tree.flatten(result)
        constants = programs.Constants(
            *(queries.q.shape[1], keys.k.shape[1], queries.q.shape[2], keys.k.shape[2]),
            *(dim, width - dim, keys.v.shape[-1], setting.tile, setting.step),
            *(scoring.scale, scoring.soft_cap, scoring.mask.left, scoring.mask.right),
        )

        @jax.custom_batching.sequential_vmap
        def call(*arrays: Any) -> Any:
            return triton_call(
                *arrays,
                kernel=getattr(programs, program),
                out_shape=[jax.ShapeDtypeStruct(shape.shape, shape.dtype) for shape in shapes],
                grid=(
                    length // setting.tile,
                    heads,
                    batch,
                ),  # tiles vary fastest, so that neighbours share the L2 cache
                name=f"jaxcp_{program}",
                num_warps=setting.warps,
                num_stages=setting.stages,
                compute_capability=10 * self.capability[0] + self.capability[1],
                c=programs.Constants._make(map(constexpr, constants)),
            )

        results = call(queries.q, keys.k, keys.v, *queries.labels, *keys.labels, table, *jax.tree.leaves(upstream))
        return vary_together((jax.tree.unflatten(of_result, results), queries.q))[0]


def _with_whole_values(keys: Keys) -> Keys:
    """Values are held in one piece."""
    return keys._replace(v=pad_to_multiple(keys.v, power_of_two_from(keys.v.shape[-1]), axis=-1))
