"""Drives a call of `generate` from the host: it runs each batch, and collects the answers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxcp._arrays import to_host, usual_promotion
from jaxcp._errors import RunError
from jaxcp.generation.batches import Row, RowBatch, fitted_layout, in_batches
from jaxcp.generation.decode import NO_TOKEN, Drawn, Rules, Samples, begin, decode
from jaxcp.generation.layout import GenerationLayout
from jaxcp.generation.prefill import padded_batch, prefill
from jaxcp.generation.request import Request
from jaxcp.generation.terms import Terms, agreed_terms
from jaxcp.generation.weights import decoding_weights
from jaxcp.models.decoder import Decoder, Weights
from jaxcp.models.lora import like
from jaxcp.parallel.mesh import explaining_lack_of_memory
from jaxcp.parallel.parallelism import Parallelism
from jaxcp.parallel.sharding import placed

Progress = Callable[[int, int], object]
Waiting = Callable[[], AbstractContextManager[object]]
_known_layout = lru_cache(maxsize=16)(GenerationLayout)  # a layout caches the model's shapes and its kernels


class Answer(NamedTuple):
    """One sample of one prompt.

    Attributes:
        tokens: The new tokens only, with the stop token if there was one.
        log_probs: Each token's log-probability at the temperature, or at 1 if greedy, before top-k and top-p.
        is_truncated: Whether it reached `max_new_tokens` with no stop token.
    """

    tokens: list[int]
    log_probs: list[float]
    is_truncated: bool


def generate(
    model: Decoder,
    parallelism: Parallelism,
    request: Request,
    progress: Progress | None,
    waiting: Waiting = nullcontext,
) -> list[Answer]:
    """Returns the answers prompt by prompt. All processes call it with the same request, and get all answers.

    `waiting` is entered for each wait for the devices, so that a watchdog can time it.
    """
    layout = layout_of(model, parallelism)
    terms = agreed_terms(layout, request)
    if not request.prompts:
        return []
    weights = like(model.weights(), layout.model.weights())  # without any that the user has added, such as a head
    longest = max(range(len(request.prompts)), key=lambda index: len(request.prompts[index]))
    remedies = f"the longest of the prompts is number {longest}, so shorten it, use more devices or fewer samples"
    with jax.set_mesh(layout.mesh), usual_promotion(), explaining_lack_of_memory(remedies):
        return _Call(terms, weights, request, progress, waiting).run()


def layout_of(model: Decoder, parallelism: Parallelism) -> GenerationLayout:
    """The mesh is the model's, or else the one in context, or that of its weights, or their one device."""
    weight = jax.numpy.asarray(model.norm.scale[...])
    meshes = parallelism.mesh, jax.sharding.get_mesh(), getattr(weight.sharding, "mesh", None)
    found = next((mesh for mesh in meshes if isinstance(mesh, Mesh) and not mesh.empty), None)
    mesh = Mesh(found.devices, found.axis_names) if found else Mesh(np.array([*weight.devices()]), parallelism.axis[:1])
    execution = parallelism.execution.model_copy(update={"gradient_dtype": "float32"})
    architecture = model.architecture.changed(mtp_depth=0) if model.architecture.mtp_depth else model.architecture
    parallelism = replace(parallelism, mesh=mesh, execution=execution)
    return _known_layout(architecture, model.dtype.name, model.lora, parallelism, execution.implementation)


class _Call:
    """The state of one call of `generate`."""

    def __init__(
        self, terms: Terms, weights: Weights, request: Request, progress: Progress | None, waiting: Waiting
    ) -> None:
        layout, key, free_bytes = terms
        self.request = request
        self.weights = weights
        self.free_bytes = free_bytes
        self.progress = progress
        self.waiting = waiting
        self.rope = layout.architecture.rope("full_attention")
        is_stop_token = np.isin(np.arange(layout.architecture.vocab_size), request.stop_tokens)
        self.rules = Rules(request.sampler, key, is_stop_token)  # type: ignore[arg-type]
        self.first_rows = [self._row(index, range(request.samples), []) for index in range(len(request.prompts))]
        # A row's limit may end at a change of RoPE, but the rest of its answers must fit too.
        whole_rows = [row._replace(limit=request.max_new_tokens) for row in self.first_rows]
        self.layout = fitted_layout(layout, whole_rows, free_bytes)
        self.tokens: list[list[int]] = [[] for _ in range(len(request.prompts) * request.samples)]
        self.log_probs: list[list[float]] = [[] for _ in self.tokens]
        self.done = 0  # the tokens that are drawn, or that a stop has made needless

    def run(self) -> list[Answer]:
        """Where RoPE's frequencies change with the length, the whole cache changes too. The text is then run again."""
        rows = self.first_rows
        while rows:
            for batch in in_batches(self.layout, rows, self.free_bytes):
                self._run_batch(batch)
            rows = list(self._unfinished())
        answers = zip(self.tokens, self.log_probs, strict=True)
        return [Answer(tokens, log_probs, not self._has_stopped(tokens)) for tokens, log_probs in answers]

    def _unfinished(self) -> Iterator[Row]:
        for index, tokens in enumerate(self.tokens):
            if not self._has_stopped(tokens) and len(tokens) < self.request.max_new_tokens:
                prompt, number = divmod(index, self.request.samples)
                yield self._row(prompt, range(number, number + 1), tokens)

    def _row(self, prompt: int, samples: range, drawn: list[int]) -> Row:
        tokens = np.concatenate([self.request.prompts[prompt], np.array(drawn, np.int32)])
        with_this_rope = self.rope.longest_alike(len(tokens)) - len(tokens) + 1
        limit = min(self.request.max_new_tokens - len(drawn), with_this_rope)
        return Row(tokens, prompt, samples, len(drawn), int(limit))

    def _has_stopped(self, tokens: list[int]) -> bool:
        return tokens[-1] in self.request.stop_tokens

    def _run_batch(self, batch: RowBatch) -> None:
        layout = self.layout
        shape = batch.shape
        # Prefill does not depend on the answers, so one program serves any of their sizes.
        prefill_shape = shape._replace(samples=0, new_tokens=0)
        tokens = layout.prefill_model(shape).layout.distribute(padded_batch([row.tokens for row in batch.rows], shape))
        prompts, logits = prefill(layout, prefill_shape, self._stored_weights(), tokens)
        samples = _samples_of(batch, self.request.first_index)
        state, drawn = begin(layout, shape, prompts, logits, samples, self.rules)
        while self._record(batch.rows, self._awaited(drawn)):
            state, drawn = decode(layout, shape, self._decoding_weights, prompts, state, samples, self.rules)

    def _awaited(self, drawn: Drawn) -> Drawn:
        with self.waiting():
            return to_host(drawn)

    def _stored_weights(self) -> Weights:
        """Weights that lie where prefill takes them, as those of a loaded model do, are not copied."""
        layout = self.layout
        shapes = placed(layout.model, layout.mesh, axes=layout.axes, expert=layout.parallelism.execution.expert)
        return jax.device_put(self.weights, jax.tree.map(lambda x: x.sharding, shapes))

    @cached_property
    def _decoding_weights(self) -> Weights:
        return decoding_weights(self.layout, self._stored_weights())

    def _record(self, rows: Sequence[Row], drawn: Drawn) -> bool:
        """Adds the tokens to their answers, and returns whether any sample of the batch goes on."""
        if np.isnan(drawn.log_probs[drawn.tokens != NO_TOKEN]).any():
            raise RunError(
                f"the model gives logits that are not finite in {self.layout.dtype}, so no token can be drawn; check "
                "its weights, or use a wider type."
            )
        request = self.request
        goes_on = False
        for place, row in enumerate(rows):
            for column, number in enumerate(row.samples):
                index = row.prompt * request.samples + number
                tokens = self.tokens[index]
                is_new = drawn.tokens[place, column] != NO_TOKEN
                if not is_new.any():
                    continue
                before = len(tokens)
                tokens += drawn.tokens[place, column, is_new].tolist()
                self.log_probs[index] += drawn.log_probs[place, column, is_new].tolist()
                has_stopped = self._has_stopped(tokens)
                self.done += (request.max_new_tokens if has_stopped else len(tokens)) - before
                goes_on |= not has_stopped and len(tokens) < row.drawn + row.limit
        if self.progress:
            with jax.set_mesh(None):  # the function may use JAX on other devices
                self.progress(self.done, len(self.tokens) * request.max_new_tokens)
        return goes_on


def _samples_of(batch: RowBatch, first_index: int) -> Samples:
    labels = np.zeros((len(Samples._fields), batch.shape.rows, batch.shape.samples), np.int32)
    samples = Samples(*labels)
    for place, row in enumerate(batch.rows):
        samples.prompts[place] = first_index + row.prompt
        samples.numbers[place] = row.samples
        samples.drawn[place] = row.drawn
        samples.limits[place] = row.limit
    return samples
