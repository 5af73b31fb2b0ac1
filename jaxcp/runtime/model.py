"""The model that `jaxcp.hf.load` returns: a `Decoder` that users call on their own mesh, under their own `jit`.

Each call enters one `shard_map`, and runs the trainer's forward pass in it. JAX derives the backward pass, which has
the trainer's collectives too.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, NamedSharding, P, lax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxcp._arrays import nan_unless, pad_to_multiple
from jaxcp.attn.checks import explaining_other_devices
from jaxcp.attn.masks import PADDING
from jaxcp.attn.orders import Ordered, TokenOrder
from jaxcp.attn.placement import find_mesh
from jaxcp.attn.reshard import from_zigzag, to_zigzag
from jaxcp.attn.trees import follow, indices_like
from jaxcp.generation.engine import Answer, Progress, generate
from jaxcp.generation.request import checked_request
from jaxcp.hf.stops import StopTokens
from jaxcp.models.architecture import Architecture
from jaxcp.models.decoder import Decoder, Output, Weights
from jaxcp.models.layers.basic import Buffer
from jaxcp.models.lora import LoraConfig, like, overlaid
from jaxcp.ops.head import checked_temperature, log_probs
from jaxcp.parallel.batch import Batch
from jaxcp.parallel.parallelism import NO_MESH, Parallelism
from jaxcp.parallel.sharded_model import Frozen, ShardedModel
from jaxcp.parallel.sharding import size_of
from jaxcp.runtime.inputs import Inputs, checked_inputs, checked_tokens


class LanguageModel(Decoder):
    """With no `mesh` of its own, it runs on the mesh in context, or else on one device.

    A call of the model, `hidden_states` and `log_probs` take the same arguments. `tokens` is `[batch, seq]` integers.
    If it is `Ordered`, the result is in the same order.

    Either of `segment_ids` and `positions` follows from the other. Positions restart at each document, and a new
    document starts wherever the positions stop rising. A position that jumps ahead stays in its document.

    `key_range`, `query_range` and `is_causal` are those of `attention`. The model is causal by default, unless a mask
    of `jaxcp.masks` says that it is not. With `masks.tree`, each token follows its parent: positions, windows and
    `log_probs` go along its path, and only a position of 0 starts a document. With `masks.block_diffusion`, the
    positions count from 0 in each copy.

    `inputs_embeds` is `[batch, seq, width]` floats in the order of `tokens`, which take the place of `embed(tokens)`.
    They are not read on padding. `tokens` still gives the targets of `log_probs`, and Gemma 4's per-layer embeddings.
    """

    def __init__(
        self,
        architecture: Architecture,
        dtype: DTypeLike,
        key: Array,
        lora: LoraConfig | None = None,
        parallelism: Parallelism = Parallelism(),
    ) -> None:
        super().__init__(architecture, dtype, key, lora)
        self.parallelism = parallelism
        self.stops = StopTokens()
        if lora:
            self._freeze_base(lora)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The ids that end an answer by default. It is a ValueError if a file that names some was unreadable."""
        return self.stops.complete()

    @stop_tokens.setter
    def stop_tokens(self, ids: Sequence[int]) -> None:
        self.stops = StopTokens(tuple(ids))

    def _freeze_base(self, lora: LoraConfig) -> None:
        """Turns the weights that LoRA does not train into buffers, which no optimizer decays."""
        for path, module in nnx.iter_modules(self):
            for name, weight in list(vars(module).items()):
                if isinstance(weight, nnx.Param) and not lora.trains((*path, name)):
                    setattr(module, name, Buffer(weight.get_value(), spec=weight.spec))

    @explaining_other_devices()
    def __call__(
        self, tokens: Any, segment_ids: Any = None, positions: Any = None, *, inputs_embeds: Any = None, **mask: Any
    ) -> Any:
        """Returns the logits, as `[batch, seq, vocab]` in float32."""
        inputs = checked_inputs(self.architecture, tokens, segment_ids, positions, inputs_embeds=inputs_embeds, **mask)
        return self._run(partial(_states, as_logits=True), tokens, inputs)

    @explaining_other_devices()
    def hidden_states(
        self, tokens: Any, segment_ids: Any = None, positions: Any = None, *, inputs_embeds: Any = None, **mask: Any
    ) -> Any:
        """Returns the output of the final norm, as `[batch, seq, width]` in the model's `dtype`."""
        inputs = checked_inputs(self.architecture, tokens, segment_ids, positions, inputs_embeds=inputs_embeds, **mask)
        return self._run(partial(_states, as_logits=False), tokens, inputs)

    @explaining_other_devices()
    def log_probs(
        self,
        tokens: Any,
        segment_ids: Any = None,
        positions: Any = None,
        *,
        inputs_embeds: Any = None,
        temperature: float = 1.0,
        **mask: Any,
    ) -> Any:
        """Returns the log-probability of each token, given those before it, as `[batch, seq]` in float32.

        It is 0 at a document's first token and on padding. No whole logits exist in either pass. `temperature` divides
        the logits, as a sampler's does.
        """
        inputs = checked_inputs(self.architecture, tokens, segment_ids, positions, inputs_embeds=inputs_embeds, **mask)
        return self._run(partial(_log_probs, temperature=checked_temperature(temperature)), tokens, inputs)

    @explaining_other_devices()
    def embed(self, tokens: Any) -> Any:
        """Returns the usual `inputs_embeds`, as `[batch, seq, width]` in the model's `dtype`.

        They are those of transformers' `get_input_embeddings()`. Under `jit`, an id outside the vocabulary gets NaN.
        """
        return self._run(_embeddings, tokens, checked_tokens(self.architecture, tokens))

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_new_tokens: int,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        key: Array | None = None,
        stop_tokens: Sequence[int] | None = None,
        samples: int = 1,
        progress: Progress | None = None,
    ) -> list[Answer]:
        """Continues each prompt, with its cache split over the mesh. The answers come prompt by prompt.

        With several processes, all must make the same call, and all get all answers.

        Args:
            prompts: Lists of token ids, of any lengths.
            max_new_tokens: The most tokens of an answer.
            temperature: It divides the logits. 0 is greedy.
            top_k: Only this many of the likeliest tokens can be drawn.
            top_p: Of those, only the likeliest that together have this probability can be drawn.
            key: A JAX random key. With it, a sample depends only on its prompt, that prompt's index and its own number.
                Without it, each call draws anew.
            stop_tokens: The ids that end an answer. None takes the model's `stop_tokens`, and `[]` means none.
            samples: How many answers each prompt gets. They share its cache.
            progress: It is called every few tokens, with the number of tokens that are done and their total.
        """
        check_has_weights(self)
        request = checked_request(
            self.architecture,
            prompts,
            max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            key=key,
            stop_tokens=self.stop_tokens if stop_tokens is None else stop_tokens,
            samples=samples,
        )
        if not (progress is None or callable(progress)):
            raise TypeError(f"progress={progress!r} must be a function of (done, total); pass one, or leave it out.")
        return generate(self, self.parallelism, request, progress)

    def trained_weights(self) -> Weights:
        """Returns the weights that get a gradient, in nested dicts. With adapters, the other weights are frozen."""
        return nnx.to_pure_dict(nnx.state(self, nnx.Param))

    def with_weights(self, weights: Weights) -> Self:
        """Returns a model that has these weights in place of its own. They may be a part, as `trained_weights` is."""

        def checked(variable: nnx.Variable, x: Array) -> Array:
            if x.shape != variable.shape:
                raise ValueError(f"with_weights got shape {x.shape} for a weight of {variable.shape}; pass that shape.")
            return x

        state = nnx.state(self)
        given = nnx.to_pure_dict(weights) if isinstance(weights, nnx.State) else weights
        nnx.replace_by_pure_dict(state, given, checked)
        return super().with_weights(nnx.to_pure_dict(state))

    def _run(self, function: Callable[..., Array], tokens: Any, inputs: Inputs) -> Any:
        check_has_weights(self)
        if any(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves((inputs, self))):
            raise ValueError(
                "the model is called in a shard_map with check_vma, where JAX would sum its gradients wrongly; pass "
                "check_vma=False to that, or call the model outside, since it splits the rows over the mesh by itself."
            )
        found = find_mesh(self.parallelism.mesh, inputs.tokens, self.norm.scale[...], inputs.inputs_embeds)
        mesh = NO_MESH if found is None else found.abstract_mesh
        if mesh.explicit_axes:  # the model runs with all axes Auto, and the result is then split as `tokens` is
            spec = jax.typeof(tokens.array if inputs.order else inputs.tokens).sharding.spec
            function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=NamedSharding(mesh, spec))
        with jax.sharding.use_abstract_mesh(mesh):
            result = function(inputs, self)
        return tokens.with_array(result) if inputs.order else result


def check_has_weights(model: LanguageModel) -> None:
    arrays = [x for x in jax.tree.leaves(model) if isinstance(x, Array) and not isinstance(x, jax.core.Tracer)]
    if any(x.is_deleted() for x in arrays):
        raise RuntimeError(
            "this model's weights were donated to a later step, which has overwritten them; take trainer.model anew "
            "after each step, or keep a copy made with jax.tree.map(jnp.copy, model)."
        )


@jax.jit(static_argnames="as_logits")
def _states(inputs: Inputs, model: LanguageModel, as_logits: bool) -> Array:
    call = _Call(inputs, model)
    layout = call.layout
    has_split_vocabulary = as_logits and model.architecture.vocab_size % layout.tensor == 0

    def read(output: Output, _: Batch) -> Array:
        hidden = call.in_callers_order(output.hidden[0])
        return output.head.logits(hidden) if as_logits else hidden

    found = call.run(read, P(*layout.batch_spec, layout.axes.tensor if has_split_vocabulary else None))
    return found if inputs.order else found[:, : layout.seq_len]


@jax.jit
def _embeddings(inputs: Inputs, model: LanguageModel) -> Array:
    call = _Call(inputs, model)

    def look_up(weights: Weights, rows: Batch) -> Array:
        embeddings = call.sharded.embeddings(call.sharded.model, weights, rows)
        is_token = (rows.tokens.array >= 0) & (rows.tokens.array < model.architecture.vocab_size)
        return call.in_callers_order(jnp.where(is_token[..., None], embeddings, jnp.nan))

    found = call.on_each_device(look_up, call.layout.batch_spec, call.batch())
    return found if inputs.order else found[:, : call.layout.seq_len]


@jax.jit(static_argnames="temperature")
def _log_probs(inputs: Inputs, model: LanguageModel, temperature: float) -> Array:
    call = _Call(inputs, model)
    layout = call.layout
    targets = jnp.where(inputs.parents != indices_like(inputs.parents), inputs.tokens, PADDING)

    def score(hidden: Array, output: Output, rows: Batch) -> Array:
        return log_probs(hidden, replace(output.head, temperature=temperature), rows.targets)

    if inputs.mask_kind.is_tree:  # a fork has several targets, so each token fetches its parent's hidden state

        def score_from_parents(output: Output, rows: Batch) -> Array:
            whole_rows = lax.all_gather(output.hidden[0], layout.axis, axis=1, tiled=True)
            return score(follow(whole_rows, rows.columns["parent_slots"][..., None]), output, rows)

        slots = follow(jnp.argsort(call.order.places), inputs.parents)
        found = call.run(score_from_parents, layout.batch_spec, targets, parent_slots=slots)
        return found if inputs.order else Ordered(found, call.order).restore()

    # Elsewhere only numbers move: the targets one token back, and their results one token on.
    next_targets = jnp.roll(targets, -1, axis=1)
    found = call.run(lambda output, rows: score(output.hidden[0], output, rows), layout.batch_spec, next_targets)
    found = jnp.roll(Ordered(found, call.order).restore(), 1, axis=1)
    return call.order.reorder(found).array if inputs.order else found


class _Call:
    """One call of a model, with its layout on the mesh in context. It reorders the tokens once, for all layers."""

    def __init__(self, inputs: Inputs, model: LanguageModel) -> None:
        self.inputs = inputs
        self.model = model
        rows, length = inputs.tokens.shape
        mesh = jax.sharding.get_abstract_mesh()
        self.layout = model.parallelism.layout(
            mesh, model.architecture, model.dtype.name, length, inputs.mask_kind, inputs.order
        )
        order = inputs.order or getattr(TokenOrder, self.layout.order)(length, self.layout.devices)
        self.order = replace(order, places=jnp.broadcast_to(order.places, (rows, order.places.shape[1])))
        self.sharded = ShardedModel(Decoder.blank(model.architecture, model.dtype, lora=model.lora), self.layout)

    def run(
        self, read: Callable[[Output, Batch], Array], spec: P, targets: Array | None = None, **columns: Array
    ) -> Array:
        """Runs the model, and returns what `read` makes of each device's output. `spec` says how that is split."""

        def forward(weights: Weights, rows: Batch) -> Array:
            if self._is_reordered and (given := rows.inputs_embeds):
                rows = rows._replace(inputs_embeds=given.with_array(to_zigzag(given.array, self.layout.axis)))
            return read(*self.sharded.forward(self.sharded.model, weights, rows))

        return self.on_each_device(forward, spec, self.batch(targets, **columns))

    def on_each_device(self, function: Callable[[Weights, Batch], Array], spec: P, batch: Batch) -> Array:
        model = self.sharded.model
        weights = like(self.model.weights(), model.weights())  # without any that the user has added, such as a head

        def on_device(weights: Weights, batch: Batch, frozen: Frozen) -> Array:
            return function(overlaid(frozen.base, weights), batch)

        frozen = Frozen(lax.stop_gradient(model.frozen(weights)))
        found = self.sharded.on_each_device(on_device, spec, model.trained(weights), batch, frozen)
        return nan_unless(self.inputs.is_valid, self._on_the_models_devices(found)[: len(self.inputs.tokens)])

    def _on_the_models_devices(self, x: Array) -> Array:
        """A `jit` that closes over the model has no argument on the mesh, and learns its devices only from this."""
        mesh = self.model.parallelism.mesh
        if not isinstance(mesh, Mesh) or self.layout.mesh.manual_axes:
            return x
        with_auto_axes = Mesh(mesh.devices, mesh.axis_names)
        return lax.with_sharding_constraint(x, NamedSharding(with_auto_axes, P(*[P.UNCONSTRAINED] * x.ndim)))

    def in_callers_order(self, x: Array) -> Array:
        """Runs on one device. If the caller's tokens are a plain array, the result may have extra slots at its end."""
        return from_zigzag(x, self.layout.axis) if self._is_reordered else x

    @property
    def _is_reordered(self) -> bool:
        return self.inputs.order is None and self.layout.order == "zigzag"

    def batch(self, targets: Array | None = None, **columns: Array) -> Batch:
        """Where the devices do not divide the rows, the spare devices repeat the last row, and nothing reads theirs.

        Only the labels are reordered here, which takes whole rows. `run` moves the embeddings from device to device.
        """
        inputs = self.inputs
        batch = Batch(
            inputs.tokens,
            inputs.tokens if targets is None else targets,
            inputs.filled_positions,
            inputs.documents,
            columns=columns,
            lengths=inputs.lengths if self.model.architecture.fixed_rope_length < math.inf else None,
            visibility=inputs.visibility(self.model.architecture),
        )
        row_groups = size_of(self.layout.mesh, self.layout.axes.batch)
        spare_rows = -len(inputs.tokens) % row_groups
        batch = jax.tree.map(self.order.reorder, batch, batch.fills)
        batch = jax.tree.map(lambda x: jnp.pad(x, ((0, spare_rows), (0, 0)), mode="edge"), batch)
        if inputs.inputs_embeds is None:
            return batch
        embeddings = pad_to_multiple(inputs.inputs_embeds.astype(self.model.dtype), self.order.places.shape[1])
        return batch._replace(inputs_embeds=batch.tokens.with_array(pad_to_multiple(embeddings, row_groups, axis=0)))
