"""Pads the inputs, and launches the programs through jax-triton."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import jax_triton
from jax import Array
from jax_triton import triton_call
from triton.language import constexpr

from jaxcp._arrays import Tree, pad_to_multiple, power_of_two_from, vary_together
from jaxcp._compat import adapt_jax_triton, guarded_call
from jaxcp.attn.kernels.backend import Setting, Settings, Tunable
from jaxcp.attn.kernels.contract import AttentionOutput, BackwardInputs, Gradients, Keys, Queries, Scoring, schedule_for
from jaxcp.attn.kernels.padding import Padded, result_type
from jaxcp.attn.kernels.triton import programs
from jaxcp.attn.kernels.triton.settings import padded_dim, settings_for
from jaxcp.attn.masks import Labels

adapt_jax_triton()


@dataclass(frozen=True)
class TritonKernel(Tunable):
    capability: tuple[int, int]
    settings: Settings | None = None  # in place of the card's own
    name: ClassVar[str] = "triton"
    interpret: ClassVar[bool] = False

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def forward(
        self, queries: Queries, keys: Keys, scoring: Scoring, running: AttentionOutput | None = None
    ) -> AttentionOutput:
        settings = self.tiles(queries, keys, scoring)
        padded = _padded(queries, keys, settings.forward.blocks())
        inputs, shapes = (padded.queries, padded.keys), padded.output_shapes(result_type(queries, running))
        if (running := padded.running(running)) is not None:
            running = running._replace(out=_in_one_piece(running.out))
        result = self._launch("forward", scoring, settings, inputs, shapes, running or (None, None))
        return padded.unpadded_output(result)

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def backward(
        self, queries: Queries, keys: Keys, bwd: BackwardInputs, scoring: Scoring, running: Array | None = None
    ) -> Gradients:
        settings = self.tiles(queries, keys, scoring)
        padded = _padded(queries, keys, settings.backward_blocks)
        bwd = padded.bwd(bwd)
        inputs = padded.queries, padded.keys, bwd._replace(dout=_in_one_piece(bwd.dout))
        shapes, dq = padded.gradient_shapes(result_type(queries, running)), padded.running_dq(running)
        gradients = Gradients(
            self._launch("query_gradient", scoring, settings, inputs, shapes.queries, (dq,)),
            self._launch("key_gradients", scoring, settings, inputs, shapes.keys),
        )
        return padded.unpadded_gradients(gradients)

    def tiles(self, queries: Queries, keys: Keys, scoring: Scoring) -> Settings:
        dim = max(keys.k.shape[-1], power_of_two_from(keys.v.shape[-1]))
        return self.settings or settings_for(self.capability, dim, scoring.soft_cap is not None)

    def _launch(
        self, program: str, scoring: Scoring, settings: Settings, inputs: tuple, result: Tree, running: tuple = ()
    ) -> Tree:
        """Runs one instance of the program for each block, head and row of the side that `result` belongs to.

        `running` has an entry for each result that the program can continue from. The entries are `None` in a call that
        stands alone.
        """
        (queries, keys, *bwd), owns_keys = inputs, isinstance(result, Keys)
        batch, length, heads, width = (keys.k if owns_keys else queries.q).shape
        setting: Setting = getattr(settings, program)
        live = schedule_for(settings.tiling(program), queries, keys, scoring).rows
        labels = *_packed(queries.labels), *_packed(keys.labels)
        arrays = [queries.q, keys.k, keys.v, *labels, *live, *jax.tree.leaves(bwd)]
        starts = jax.tree.leaves(running)
        # Tiles vary fastest, so that neighbours share the L2 cache.
        grid = length // setting.block_own, heads, batch
        dim, (shapes, structure) = 1 << width.bit_length() - 1, jax.tree.flatten(result)
        constants = programs.Constants(
            *(queries.q.shape[1], keys.k.shape[1], queries.q.shape[2], keys.k.shape[2]),
            *(dim, width - dim, keys.v.shape[-1], *setting.blocks(owns_keys)),
            *(scoring.scale, scoring.soft_cap, scoring.mask.left, scoring.mask.right),
            has_key_range=queries.labels.has_range,
            has_query_range=keys.labels.has_range,
            edges=live.edges.shape[-1],
            continues=bool(starts),
            wide_rows=max(live.edges.size, batch * queries.q.shape[2]) >= 2**31,
        )

        def call(starts: list[Array], arrays: list[Array]) -> Any:
            operands, aliases = _with_aliases(arrays, starts, len(running))
            return triton_call(
                *operands,
                kernel=getattr(programs, program),
                out_shape=[jax.ShapeDtypeStruct(shape.shape, shape.dtype) for shape in shapes],
                input_output_aliases=aliases,
                grid=grid,
                name=f"jaxcp_{program}",
                num_warps=setting.warps,
                num_stages=setting.stages,
                compute_capability=10 * self.capability[0] + self.capability[1],
                c=programs.Constants._make(map(constexpr, constants)),
            )

        return vary_together((jax.tree.unflatten(structure, guarded_call(call, starts, arrays)), queries.q))[0]


def _packed(labels: Labels) -> tuple[Array, Array]:
    """Returns the ids and the token indices. With a range, the latter is `[batch, 3, seq]`: index, start and stop."""
    segment, index, start, stop = labels
    if not labels.has_range:
        return segment, index
    limits = jnp.iinfo(jnp.int32)
    start, stop = (
        jnp.full_like(index, end) if x is None else x for x, end in [(start, limits.min), (stop, limits.max)]
    )
    return segment, jnp.stack([index, start, stop], axis=1)


def _with_aliases(inputs: list[Array], running: list[Array], parameters: int) -> tuple[list[Array], dict[int, int]]:
    """Returns a program's operands, and which result reuses the memory of which operand.

    jax-triton 0.3 passes such an array twice, as an input and as a result, and 0.4 passes it once. The programs have
    parameters for both. Where the input pointer is not passed, another input fills its position and is never read.
    """
    stand_ins = [inputs[-1]] * parameters
    if not running:
        return inputs + stand_ins, {}
    if jax_triton.__version_info__ >= (0, 4):
        inputs = inputs + stand_ins
    return [*inputs, *running], {len(inputs) + index: index for index in range(len(running))}


def _padded(queries: Queries, keys: Keys, blocks: tuple[int, int]) -> Padded:
    padded = Padded(queries, keys, blocks, padded_dim)
    padded.keys = padded.keys._replace(v=_in_one_piece(padded.keys.v))
    return padded


def _in_one_piece(x: Array) -> Array:
    """The programs hold values, outputs and their gradients in one piece, whose width is a power of two."""
    return pad_to_multiple(x, power_of_two_from(x.shape[-1]), axis=-1)
