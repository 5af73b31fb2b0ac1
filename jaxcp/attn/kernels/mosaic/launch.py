"""The kernels `mosaic` and `mosaic_fused`. They pad their inputs, choose the tiles, and launch the programs."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxcp._arrays import fresh_zeros, vary_together
from jaxcp._compat import mosaic_call
from jaxcp.attn import fp8
from jaxcp.attn.kernels.backend import Setting, Settings, Tunable
from jaxcp.attn.kernels.contract import AttentionOutput, BackwardInputs, Gradients, Keys, Queries, Scoring, schedule_for
from jaxcp.attn.kernels.mosaic.block import RANK, Block, Side, Vectors, work_table
from jaxcp.attn.kernels.mosaic.fused import SQUARE, FusedMemory, all_gradients, from_register_order
from jaxcp.attn.kernels.mosaic.pipeline import CpAsyncPipeline, TmaPipeline, once_if
from jaxcp.attn.kernels.mosaic.programs import Programs
from jaxcp.attn.kernels.mosaic.relay import RelayBlock, RelayPipeline
from jaxcp.attn.kernels.mosaic.settings import (
    MOST_IN_REGISTERS,
    Load,
    for_fused,
    head_multiple,
    is_wide,
    settings_for,
    tiling_of_wide_dk,
    wide_dim,
)
from jaxcp.attn.kernels.mosaic.wide import HalfBlock, HalfPipeline, WidePrograms
from jaxcp.attn.kernels.padding import Padded, result_type
from jaxcp.attn.message import Message
from jaxcp.attn.schedule import Tiling
from jaxcp.kernels.cards import HOPPER
from jaxcp.kernels.mosaic.basics import WARPGROUP, Ref, interpreter_if
from jaxcp.kernels.mosaic.products import MmaSync, Wgmma

_GRID = "row", "head", RANK  # a head's tiles vary fastest, so that neighbours share the L2 cache
FUSED = "all_gradients"


@dataclass(frozen=True)
class MosaicKernel(Tunable):
    """Its backward pass has one program for dq and one for dk and dv, with seven matrix products per tile in all.

    Head dims above 256 take the programs in `wide`.
    """

    name: ClassVar[str] = "mosaic"
    capability: tuple[int, int] = HOPPER
    settings: Settings | None = None  # in place of the shipped ones
    interpret: bool = False

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def forward(
        self, queries: Queries, keys: Keys, scoring: Scoring, running: AttentionOutput | None = None
    ) -> AttentionOutput:
        """Under FP8, Hopper multiplies q by k in 8 bits. Every other product takes the same values in 16 bits."""
        settings = self.tiles(queries, keys, scoring)
        dtype = result_type(queries, running)
        if scoring.fp8 and self.capability == HOPPER:
            keys = keys._replace(k=keys.k.astype(fp8.E4M3), v=_widened(keys, queries).v)
            q, scales = fp8.encoded(queries.q)
            queries = queries._replace(q=q, scales=scales)
        else:
            keys = _widened(keys, queries)
        padded = Padded(queries, keys, settings.forward.blocks(), partial(self._padded_dim, keys))
        results = padded.running(running) or padded.output_shapes(dtype)
        launch = _launch_for(keys)(self, settings, scoring, padded, continues=running is not None)
        return padded.unpadded_output(AttentionOutput(**launch("forward", **results._asdict())))

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def backward(
        self, queries: Queries, keys: Keys, bwd: BackwardInputs, scoring: Scoring, running: Array | None = None
    ) -> Gradients:
        settings = self.tiles(queries, keys, scoring)
        padded = Padded(queries, _widened(keys, queries), settings.backward_blocks, partial(self._padded_dim, keys))
        launch = _launch_for(keys)(self, settings, scoring, padded, padded.bwd(bwd), continues=running is not None)
        shapes = padded.gradient_shapes(result_type(queries, running))

        dq = shapes.queries.q if running is None else padded.running_dq(running)
        found = launch("query_gradient", dq=dq, dslopes=shapes.queries.slopes)
        wanted = {"dk": shapes.keys.k, "dbias": jax.tree.map(jnp.zeros_like, padded.keys.bias)}
        if shapes.keys.k.shape[-1] + shapes.keys.v.shape[-1] <= MOST_IN_REGISTERS:
            wanted["dv"] = shapes.keys.v
        else:
            found |= launch("key_gradients", dv=shapes.keys.v)
        found |= launch("key_gradients", **wanted)

        dqueries = Queries(found["dq"], None, slopes=found["dslopes"])
        return padded.unpadded_gradients(Gradients(dqueries, Keys(found["dk"], found["dv"], None, found["dbias"])))

    def tiles(self, queries: Queries, keys: Keys, scoring: Scoring) -> Settings:
        has_ranges = queries.labels.has_range or keys.labels.has_range
        # Before Hopper, ranges take about as many registers as a soft cap.
        is_plain = scoring.soft_cap is None and not (has_ranges and self.capability < HOPPER)
        load: Load = "plain" if is_plain else "soft cap"
        if jax.tree.leaves((queries.slopes, queries.seeds, keys.bias)):
            load = "vectors"
        dim, value_dim = (self._padded_dim(keys, x.shape[-1]) for x in (keys.k, keys.v))
        return settings_for(self.capability, dim, value_dim, load, self.settings)

    def tilings(self, queries: Queries, keys: Keys, scoring: Scoring) -> list[Tiling]:
        settings = self.tiles(queries, keys, scoring)
        tilings = list(map(settings.tiling, Settings._fields))
        return [*tilings, tiling_of_wide_dk(settings)] if _is_wide(keys) else tilings

    def _padded_dim(self, keys: Keys, dim: int) -> int:
        if _is_wide(keys):
            return wide_dim(keys.k.shape[-1], keys.v.shape[-1])
        return dim + -dim % head_multiple(self.capability, keys.k.shape[-1], keys.v.shape[-1])


@dataclass(frozen=True)
class FusedKernel(MosaicKernel):
    """Its backward pass is the one program of `fused`, which adds all three gradients to float32 sums."""

    name: ClassVar[str] = "mosaic_fused"

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def backward(
        self, queries: Queries, keys: Keys, bwd: BackwardInputs, scoring: Scoring, running: Array | None = None
    ) -> Gradients:
        squares, dkeys = self._from_zeros(queries, keys, bwd, scoring, self.zero_dq(queries, keys, scoring))
        dq = self.sorted_dq(squares, queries, scoring)
        gradients = Gradients(Queries(dq if running is None else running + dq, None), dkeys)
        return gradients.with_matrices(lambda x: x.astype(result_type(queries, running)))

    def zero_dq(self, queries: Queries, keys: Keys, scoring: Scoring) -> Array:
        batch, length, heads, dim = self._padded(queries, keys, scoring).queries.q.shape
        shape = batch, heads, length // SQUARE, dim // SQUARE, SQUARE**2
        return fresh_zeros(queries.q, shape)

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def accumulate(
        self, queries: Queries, keys: Keys, bwd: BackwardInputs, scoring: Scoring, dq: Array, sums: Message
    ) -> tuple[Array, Message]:
        padded = self._padded(queries, keys, scoring)
        if keys.bias is not None or not padded.keys.k.shape == keys.k.shape == keys.v.shape:
            dq, dkeys = self._from_zeros(queries, keys, bwd, scoring, dq)
            return dq, sums.plus(dkeys)
        launch = Launch(self, self.tiles(queries, keys, scoring), scoring, padded, padded.bwd(bwd))
        found = launch(FUSED, dq=dq, dkv=sums.words)
        return found["dq"], replace(sums, words=found["dkv"])

    def sorted_dq(self, dq: Array, queries: Queries, scoring: Scoring) -> Array:
        _, length, _, dim = queries.q.shape
        return from_register_order(dq)[:, :length, :, :dim] * scoring.scale

    def tilings(self, queries: Queries, keys: Keys, scoring: Scoring) -> list[Tiling]:
        return list(map(self.tiles(queries, keys, scoring).tiling, ("forward", "key_gradients")))

    def tiles(self, queries: Queries, keys: Keys, scoring: Scoring) -> Settings:
        return super().tiles(queries, keys, scoring)._replace(key_gradients=for_fused(self._width(keys)))

    def _from_zeros(
        self, queries: Queries, keys: Keys, bwd: BackwardInputs, scoring: Scoring, dq: Array
    ) -> tuple[Array, Keys]:
        """Adds to dq, and returns with it the float32 gradients of these keys alone."""
        padded = self._padded(queries, keys, scoring)
        k = padded.keys.k
        launch = Launch(self, self.tiles(queries, keys, scoring), scoring, padded, padded.bwd(bwd))
        zeros = fresh_zeros(k, (2 * k.size,))
        found = launch(FUSED, dq=dq, dkv=zeros, dbias=jax.tree.map(jnp.zeros_like, padded.keys.bias))
        dk, dv = found["dkv"].reshape(2, *k.shape)
        return found["dq"], padded.unpadded_keys(Keys(dk, dv, None, found["dbias"]))

    def _padded(self, queries: Queries, keys: Keys, scoring: Scoring) -> Padded:
        blocks = self.tiles(queries, keys, scoring).backward_blocks
        return Padded(queries, _widened(keys, queries), blocks, lambda _: self._width(keys))

    def _width(self, keys: Keys) -> int:
        """The backward pass pads the keys and the values to the same head dim."""
        return self._padded_dim(keys, max(keys.k.shape[-1], keys.v.shape[-1]))


def _widened(keys: Keys, queries: Queries) -> Keys:
    """Under FP8, K and V may arrive in 8 bits."""
    return keys._replace(k=keys.k.astype(queries.q.dtype), v=keys.v.astype(queries.q.dtype))


def _is_wide(keys: Keys) -> bool:
    return is_wide(keys.k.shape[-1], keys.v.shape[-1])


def _launch_for(keys: Keys) -> type["Launch"]:
    return WideLaunch if _is_wide(keys) else Launch


class Task(NamedTuple):
    """What one launch runs."""

    program: Callable[..., None]
    setting: Setting
    tiling: Tiling
    pipeline: TmaPipeline | CpAsyncPipeline | RelayPipeline
    block: type[Block] = Block
    descends: bool = False  # see `Block`
    own_matrices: int = 2  # the most of the own side's matrices that the program reads


@dataclass(frozen=True)
class Launch:
    """Runs programs on one set of padded inputs, each with its grid, its table of work and its shared memory."""

    kernel: MosaicKernel
    settings: Settings
    scoring: Scoring
    padded: Padded
    bwd: BackwardInputs | None = None  # with its padding
    continues: bool = False  # whether `out` and `lse`, or `dq`, hold a running result

    def __call__(self, name: str, **results: Any) -> dict[str, Any]:
        """Runs one of `Programs`, or `FUSED`, which takes the setting of the program for dk and dv.

        A result that is given as a shape is written anew, and one given as an array is updated in place.
        """
        queries, keys = self.padded.queries, self.padded.keys
        is_fused = name == FUSED
        task = self._task(name, results)
        setting, pipeline = task.setting, task.pipeline
        table = work_table(schedule_for(task.tiling, queries, keys, self.scoring))

        own, other = self._sides()
        label_rows = _numbered(queries.labels), _numbered(keys.labels)
        if task.tiling.owns_keys:
            own, other, label_rows = other, own, label_rows[::-1]
        own = own._replace(matrices=own.matrices[: task.own_matrices])
        heads = own.matrices[0].shape[2], other.matrices[0].shape[2]
        if is_fused:  # with a block for each query head, fewer heads are at work at once, and dq stays in the L2 cache
            heads = heads[1], heads[1]

        memory = pipeline.memory(setting, own, other)
        fused_memory = FusedMemory.of(setting, keys.k.dtype) if is_fused else None
        if self.kernel.capability < HOPPER:
            own, other = own.with_heads_merged(), other.with_heads_merged()
        # A block with no live tile has nothing to do if all its results are running ones.
        skips_idle = all(isinstance(result, Array) for result in jax.tree.leaves(results))

        def run(inputs: tuple[Side, Side, Ref], results: dict[str, Ref], memory: Any, fused_memory: Any) -> None:
            own, other, table = inputs

            def on_block(work: Callable[[Block], Any], if_skipped: Any) -> Any:
                row, head, rank = map(lax.axis_index, _GRID)
                if task.block.per_tile > 1:
                    rank = lax.div(rank, jnp.int32(task.block.per_tile))
                line = table.at[row, rank]
                block = task.block(setting, heads, own, other, row, head, line, label_rows, task.descends)
                return once_if(block.live.runs[1], lambda _: work(block), if_skipped) if skips_idle else work(block)

            program = partial(task.program, fused_memory, memory.own) if is_fused else task.program
            pipeline.run(memory, on_block, partial(program, **results))

        def body(inputs: Any, results: Any) -> None:
            pl.run_scoped(partial(run, inputs, results), memory, fused_memory, collective_axes=WARPGROUP)

        found = mosaic_call(
            body,
            (own, other, table),
            results,
            mesh=plgpu.Mesh(
                grid=(len(table), heads[0], table.shape[1] * task.block.per_tile),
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
            interpret=interpreter_if(self.kernel.interpret),
        )
        return vary_together((found, queries.q))[0]

    def _task(self, name: str, results: Collection[str]) -> Task:
        setting_name = "key_gradients" if name == FUSED else name
        setting = getattr(self.settings, setting_name)
        programs = Programs(self.scoring, Wgmma() if self.kernel.capability == HOPPER else MmaSync(), self.continues)
        program = partial(all_gradients, self.scoring) if name == FUSED else getattr(programs, name)
        return Task(program, setting, self.settings.tiling(setting_name), self._pipeline(name, setting.warpgroups))

    def _pipeline(self, name: str, warpgroups: int) -> TmaPipeline | CpAsyncPipeline:
        lags = name == "forward"
        if self.kernel.capability < HOPPER:
            return CpAsyncPipeline(lags)
        wants_ping_pong = name in ("forward", "key_gradients")
        return TmaPipeline(lags, self.kernel.capability == HOPPER, wants_ping_pong, warpgroups)

    def _sides(self) -> tuple[Side, Side]:
        """Returns the arrays of the queries and of the keys."""
        queries, keys, bwd = self.padded.queries, self.padded.keys, self.bwd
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


class WideLaunch(Launch):
    """Runs the programs in `wide`, where dk and dv always have separate launches."""

    def __call__(self, name: str, **results: Any) -> dict[str, Any]:
        if name != "forward":
            return super().__call__(name, **results)
        lse = results["lse"]
        copies = jnp.stack([lse, lse]) if self.continues else lse.update(shape=(2, *lse.shape))
        found = super().__call__(name, out=results["out"], lse=copies)
        return found | {"lse": found["lse"][0]}

    def _task(self, name: str, results: Collection[str]) -> Task:
        programs = WidePrograms(self.scoring, self.continues)
        setting = getattr(self.settings, name)
        tiling = self.settings.tiling(name)
        if name == "forward":
            pipeline = HalfPipeline(lags=True, has_wgmma=True, wants_ping_pong=True, warpgroups=2)
            return Task(programs.forward, setting, tiling, pipeline, HalfBlock)
        if name == "query_gradient":
            return Task(programs.query_gradient, setting, tiling, RelayPipeline(), RelayBlock)
        # Under a causal mask, the blocks of keys begin at different queries and end at the same one. Wide queries would
        # leave the L2 cache before a neighbouring block reached them, so the blocks all start from the end.
        if "dv" in results:
            pipeline = HalfPipeline(lags=False, has_wgmma=True, wants_ping_pong=False, warpgroups=2)
            return Task(programs.value_gradient, setting, tiling, pipeline, HalfBlock, descends=True, own_matrices=1)
        setting = self.settings.query_gradient
        tiling = tiling_of_wide_dk(self.settings)
        return Task(programs.key_gradient, setting, tiling, RelayPipeline(), RelayBlock, descends=True)


def _numbered(tree: Any) -> Any:
    """Replaces each leaf by its number."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, range(len(leaves)))
