"""The kernels `mosaic` and `mosaic_fused`. They pad their inputs, choose the tiles, and launch the programs."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxcp.attn import fp8
from jaxcp.attn.kernels.contract import AttentionOutput, BackwardInputs, Gradients, Keys, Queries, Scoring
from jaxcp.attn.kernels.mosaic.atomics import SQUARE, from_register_order
from jaxcp.attn.kernels.mosaic.launch import FUSED, Launch
from jaxcp.attn.kernels.mosaic.settings import MOST_IN_REGISTERS, Load, for_fused, head_multiple, settings_for
from jaxcp.attn.kernels.padding import Padded, result_type
from jaxcp.attn.kernels.settings import Settings
from jaxcp.attn.message import Message
from jaxcp.attn.schedule import Tiling
from jaxcp.kernels.cards import HOPPER


@dataclass(frozen=True)
class MosaicKernel:
    """Its backward pass has one program for dq and one for dk and dv, with seven matrix products per tile in all."""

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
        launch = self._launch(settings, scoring, padded, continues=running is not None)
        return padded.unpadded_output(AttentionOutput(**launch("forward", **results._asdict())))

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def backward(
        self, queries: Queries, keys: Keys, bwd: BackwardInputs, scoring: Scoring, running: Array | None = None
    ) -> Gradients:
        settings = self.tiles(queries, keys, scoring)
        padded = Padded(queries, _widened(keys, queries), settings.backward_blocks, partial(self._padded_dim, keys))
        launch = self._launch(settings, scoring, padded, bwd, continues=running is not None)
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

    def tilings(self, queries: Queries, keys: Keys, scoring: Scoring) -> list[Tiling]:
        return self.tiles(queries, keys, scoring).tilings()

    def tiles(self, queries: Queries, keys: Keys, scoring: Scoring) -> Settings:
        has_ranges = queries.labels.has_range or keys.labels.has_range
        # Before Hopper, ranges take about as many registers as a soft cap.
        is_plain = scoring.soft_cap is None and not (has_ranges and self.capability < HOPPER)
        load: Load = "plain" if is_plain else "soft cap"
        if jax.tree.leaves((queries.slopes, queries.seeds, keys.bias)):
            load = "vectors"
        dim, value_dim = (self._padded_dim(keys, x.shape[-1]) for x in (keys.k, keys.v))
        return settings_for(self.capability, dim, value_dim, load, self.settings)

    def _padded_dim(self, keys: Keys, dim: int) -> int:
        return dim + -dim % head_multiple(self.capability, keys.k.shape[-1], keys.v.shape[-1])

    def _launch(
        self,
        settings: Settings,
        scoring: Scoring,
        padded: Padded,
        bwd: BackwardInputs | None = None,
        continues: bool = False,
    ) -> Launch:
        padded_bwd = padded.bwd(bwd) if bwd else None
        return Launch(
            self.capability, self.interpret, settings, scoring, padded.queries, padded.keys, padded_bwd, continues
        )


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
        return jnp.zeros_like(queries.q, jnp.float32, shape=shape)

    @partial(jax.jit, static_argnames=("self", "scoring"))
    def accumulate(
        self, queries: Queries, keys: Keys, bwd: BackwardInputs, scoring: Scoring, dq: Array, sums: Message
    ) -> tuple[Array, Message]:
        padded = self._padded(queries, keys, scoring)
        if keys.bias is not None or not padded.keys.k.shape == keys.k.shape == keys.v.shape:
            dq, dkeys = self._from_zeros(queries, keys, bwd, scoring, dq)
            return dq, sums.plus(dkeys)
        launch = self._launch(self.tiles(queries, keys, scoring), scoring, padded, bwd)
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
        launch = self._launch(self.tiles(queries, keys, scoring), scoring, padded, bwd)
        zeros = jnp.zeros_like(k, jnp.float32, shape=(2 * k.size,))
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
