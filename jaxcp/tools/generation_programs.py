"""Compiles the programs of one batch of generation from shapes alone, so that the devices need not be there."""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import NamedSharding, P
from jax.stages import Compiled

from jaxcp.generation.decode import Rules, Samples, begin, decode
from jaxcp.generation.layout import GenerationLayout, Shape
from jaxcp.generation.prefill import padded_batch, prefill
from jaxcp.generation.sampling import Sampler
from jaxcp.generation.weights import decoding_model, decoding_weights
from jaxcp.tools.absent import compile_for


class Moments(NamedTuple):
    """The bytes that are alive on a device while each program runs, beside the model's stored weights."""

    prefill: int
    begin: int
    decoding_weights: int
    decode: int


class GenerationPrograms:
    """Each program is compiled when it is first read."""

    def __init__(self, layout: GenerationLayout, shape: Shape) -> None:
        self.layout = layout
        self.shape = shape
        self.stored = layout.prefill_model(shape).all_shapes
        self._samples = Samples(*np.zeros((len(Samples._fields), shape.rows, shape.samples), np.int32))
        key = np.zeros(2, np.uint32)
        is_stop_token = np.zeros(layout.architecture.vocab_size, bool)
        self._rules = Rules(Sampler(), key, is_stop_token)  # type: ignore[arg-type]

    @cached_property
    def prefill(self) -> Compiled:
        return compile_for(self.layout.mesh, prefill, *self._for_prefill)

    @cached_property
    def begin(self) -> Compiled:
        return compile_for(self.layout.mesh, begin, *self._for_begin)

    @cached_property
    def decoding_weights(self) -> Compiled:
        return compile_for(self.layout.mesh, decoding_weights, self.layout, self.stored)

    @cached_property
    def decode(self) -> Compiled:
        return compile_for(self.layout.mesh, decode, *self.for_decode)

    def moments(self) -> Moments:
        """The weights that decoding reads are made after the first batch's `begin`, and stay for the later batches."""
        of_prefill, of_begin, of_weights, of_decode = (
            _allocated(program) for program in (self.prefill, self.begin, self.decoding_weights, self.decode)
        )
        weights = of_weights.results
        all_results = weights + of_prefill.results + of_begin.results
        return Moments(
            prefill=weights + sum(of_prefill),
            begin=all_results + of_begin.temporary,
            decoding_weights=all_results + of_weights.temporary,
            decode=all_results + sum(of_decode),
        )

    @cached_property
    def _for_prefill(self) -> tuple[Any, ...]:
        tokens = self.layout.prefill_model(self.shape).layout
        batch = self._placed(tokens.reorder(padded_batch([], self.shape)), tokens.batch_spec)
        return self.layout, self.shape, self.stored, batch

    @cached_property
    def _for_begin(self) -> tuple[Any, ...]:
        layout = self.layout
        with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
            prompts, logits = prefill.eval_shape(*self._for_prefill)
        prompts = self._placed(prompts, layout.local_spec)
        return layout, self.shape, prompts, self._placed(logits, layout.row_spec), self._samples, self._rules

    @cached_property
    def for_decode(self) -> tuple[Any, ...]:
        layout, shape, prompts, _, samples, rules = self._for_begin
        with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
            state, _ = begin.eval_shape(*self._for_begin)
        state = self._placed(state, layout.local_spec)
        return layout, shape, decoding_model(layout).weights(), prompts, state, samples, rules

    def _placed(self, tree: Any, spec: P) -> Any:
        sharding = NamedSharding(self.layout.mesh, spec)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


class _Allocated(NamedTuple):
    results: int  # without those that take the place of an argument
    temporary: int


def _allocated(program: Compiled) -> _Allocated:
    analysis: Any = program.memory_analysis()
    return _Allocated(analysis.output_size_in_bytes - analysis.alias_size_in_bytes, analysis.temp_size_in_bytes)
