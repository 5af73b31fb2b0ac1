"""Launches a program with its grid, its table of work and its shared memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp._arrays import vary_together
from jaxcp._compat import mosaic_call
from jaxcp.attn.kernels.contract import BackwardInputs, Keys, Queries, Scoring, schedule_for
from jaxcp.attn.kernels.mosaic.block import WARPGROUP, Block, Ref, Side, Vectors, work_table
from jaxcp.attn.kernels.mosaic.fused import FusedMemory, all_gradients
from jaxcp.attn.kernels.mosaic.pipeline import CpAsyncPipeline, TmaPipeline, once_if
from jaxcp.attn.kernels.mosaic.products import MmaSync, Wgmma
from jaxcp.attn.kernels.mosaic.programs import Programs
from jaxcp.attn.kernels.settings import Settings
from jaxcp.kernels.cards import HOPPER

_GRID = "row", "head", "rank"  # a head's tiles vary fastest, so that neighbours share the L2 cache
FUSED = "all_gradients"


@dataclass(frozen=True)
class Launch:
    """Runs programs on one set of padded inputs."""

    capability: tuple[int, int]
    interpret: bool
    settings: Settings
    scoring: Scoring
    queries: Queries
    keys: Keys
    bwd: BackwardInputs | None = None
    continues: bool = False  # whether `out` and `lse`, or `dq`, hold a running result

    def __call__(self, name: str, **results: Any) -> dict[str, Any]:
        """Runs one of `Programs`, or `FUSED`, which takes the setting of the program for dk and dv.

        A result that is given as a shape is written anew, and one given as an array is updated in place.
        """
        is_fused = name == FUSED
        setting_name = "key_gradients" if is_fused else name
        setting = getattr(self.settings, setting_name)
        table = work_table(schedule_for(self.settings.tiling(setting_name), self.queries, self.keys, self.scoring))

        own, other = self._sides()
        label_rows = _numbered(self.queries.labels), _numbered(self.keys.labels)
        if setting_name == "key_gradients":
            own, other, label_rows = other, own, label_rows[::-1]
        heads = own.matrices[0].shape[2], other.matrices[0].shape[2]
        if is_fused:  # with a block for each query head, fewer heads are at work at once, and dq stays in the L2 cache
            heads = heads[1], heads[1]

        pipeline = self._pipeline(name, setting.warpgroups)
        memory = pipeline.memory(setting, own, other)
        fused_memory = FusedMemory.of(setting, self.keys.k.dtype) if is_fused else None
        if self.capability < HOPPER:
            own, other = own.with_heads_merged(), other.with_heads_merged()
        # A block with no live tile has nothing to do if all its results are running ones.
        skips_idle = all(isinstance(result, Array) for result in jax.tree.leaves(results))

        def run(inputs: tuple[Side, Side, Ref], results: dict[str, Ref], memory: Any, fused_memory: Any) -> None:
            own, other, table = inputs

            def on_block(work: Callable[[Block], Any], if_skipped: Any) -> Any:
                row, head, rank = map(lax.axis_index, _GRID)
                block = Block(setting, heads, own, other, row, head, table.at[row, rank], label_rows)
                return once_if(block.live.runs[1], lambda _: work(block), if_skipped) if skips_idle else work(block)

            if is_fused:
                program = partial(all_gradients, self.scoring, fused_memory, memory.own)
            else:
                multiply = Wgmma() if self.capability == HOPPER else MmaSync()
                program = getattr(Programs(self.scoring, multiply, self.continues), name)
            pipeline.run(memory, on_block, partial(program, **results))

        def body(inputs: Any, results: Any) -> None:
            pl.run_scoped(partial(run, inputs, results), memory, fused_memory, collective_axes=WARPGROUP)

        found = mosaic_call(
            body,
            (own, other, table),
            results,
            mesh=plgpu.Mesh(
                grid=(len(table), heads[0], table.shape[1]),
                grid_names=_GRID,
                num_threads=pipeline.threads,
                thread_name=WARPGROUP,
                kernel_name=f"jaxcp_{name}",
            ),
            compiler_params=plgpu.CompilerParams(
                approx_math=True,
                reduction_scratch_bytes=0,
                lowering_semantics=plgpu.LoweringSemantics.Lane,
                unsafe_no_auto_barriers=is_fused,
            ),
            interpret=plgpu.InterpretGPUParams(detect_races=True) if self.interpret else False,  # type: ignore[attr-defined]
        )
        return vary_together((found, self.queries.q))[0]

    def _pipeline(self, name: str, warpgroups: int) -> TmaPipeline | CpAsyncPipeline:
        lags = name == "forward"
        if self.capability < HOPPER:
            return CpAsyncPipeline(lags)
        wants_ping_pong = name in ("forward", "key_gradients")
        return TmaPipeline(lags, self.capability == HOPPER, wants_ping_pong, warpgroups)

    def _sides(self) -> tuple[Side, Side]:
        """Returns the arrays of the queries and of the keys."""
        queries, keys, bwd = self.queries, self.keys, self.bwd
        query_vectors = Vectors(slopes=queries.slopes, seeds=queries.seeds, scales=queries.scales)
        key_vectors = Vectors(bias=keys.bias)
        if queries.slopes is not None:
            query_vectors = query_vectors._replace(token_index=queries.labels.token_index)
        if queries.slopes is not None or queries.seeds is not None:
            key_vectors = key_vectors._replace(token_index=keys.labels.token_index)
        if bwd:
            query_vectors = query_vectors._replace(lse=bwd.lse, delta=bwd.delta)
        matrices = (queries.q, bwd.dout) if bwd else (queries.q,)
        query_labels, key_labels = (jnp.stack(jax.tree.leaves(side.labels), axis=1) for side in (queries, keys))
        return Side(matrices, query_labels, query_vectors), Side((keys.k, keys.v), key_labels, key_vectors)


def _numbered(tree: Any) -> Any:
    """Replaces each leaf by its number."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, range(len(leaves)))
