"""The language model: an embedding, a stack of layers and a head. Its `forward` is the only forward pass in jaxcp."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict
from jax import Array
from jax.typing import DTypeLike

from jaxcp._shapes import Float, Int
from jaxcp.models.architecture import Architecture, LayerSpec
from jaxcp.models.context import Context
from jaxcp.models.layers.basic import Embedding, Init, ParamSpec, look_up, with_fp8
from jaxcp.models.layers.moe import Router, RouterStats
from jaxcp.models.layers.stack import DecoderLayer, LayerStack, MtpModule
from jaxcp.models.lora import (
    ContinuedLora,
    LoraConfig,
    add_adapters,
    like,
    overlaid,
    select,
    with_lent_adapters,
    without_adapters,
)
from jaxcp.models.mixers.contract import MixerState
from jaxcp.ops.head import Head

Weights = dict[Any, Any]  # a model's float32 arrays, in nested dicts
_ADAPTERS_SEED = 2**16  # no layer's number is this large
Model = TypeVar("Model", bound="Decoder")


class Output(NamedTuple):
    """The head is returned unapplied, so that a loss can apply it to a few tokens at a time."""

    hidden: list[Array]  # what the head reads: first for the next token, and then for each MTP module
    head: Head
    router_stats: list[RouterStats]
    # With `Context.keep_state`, the state of each of `LayerStack.members`, stacked as its weights are.
    states: list[MixerState]


class Decoder(nnx.Module):
    """Its weights are float32 unless they are frozen, and `dtype` is the type of its activations."""

    def __init__(
        self, architecture: Architecture, dtype: DTypeLike, key: Array, lora: LoraConfig | None = None
    ) -> None:
        self.architecture = architecture
        self.dtype = jnp.dtype(dtype)
        self.lora = lora
        width = architecture.hidden_size
        std = architecture.initializer_range
        outer_key, layers_key = jax.random.split(key)

        def make_layer(spec: LayerSpec, key: Array) -> DecoderLayer:
            return architecture.make_layer(Init(key, std), spec)

        def make_mtp_module(index: int) -> MtpModule:
            keys = jax.random.split(jax.random.fold_in(layers_key, architecture.num_hidden_layers + index))
            layer = make_layer(architecture.mtp_layer, keys[1])
            return MtpModule(Init(keys[0], std), width, layer, architecture.make_norm)

        init = Init(outer_key, std)
        positions = architecture.max_position_embeddings
        self.embed_tokens = Embedding(init, architecture.vocab_size, width)
        self.embed_positions = None if architecture.rotary_dim else Embedding(init, positions, width, row_axis=None)
        self.layers = LayerStack(architecture.layers, make_layer, layers_key)
        self.norm = architecture.make_norm()
        self.lm_head = None if architecture.tie_word_embeddings else Embedding(init, architecture.vocab_size, width)
        self.for_layers = architecture.make_inputs_of_layers()
        self.mtp = nnx.List(map(make_mtp_module, range(architecture.mtp_depth)))
        if lora:
            add_adapters(self.layers, architecture.tensor_names, lora, jax.random.fold_in(layers_key, _ADAPTERS_SEED))

    def forward(
        self,
        context: Context,
        tokens: Int[Array, "batch seq"],
        positions: Int[Array, "batch seq"],
        later_tokens: Sequence[Array] = (),
        inputs_embeds: Float[Array, "batch seq width"] | None = None,
    ) -> Output:
        """Runs the model, and one MTP module for each array of `later_tokens`.

        `later_tokens[k - 1]` holds the token k positions further on, or a negative id past the end of the document.
        `inputs_embeds` takes the place of `embeddings`, except on padding, where it may hold anything.
        """
        architecture = self.architecture
        table = context.gather(self.embed_tokens).embedding[...]
        x = self._scaled_rows(context, table, tokens)
        if inputs_embeds is not None:
            x = jnp.where(context.is_token[..., None], context.as_partial_sum(inputs_embeds), x)
        x = context.reduce_scatter(x)
        if self.embed_positions:
            learned = context.gather(self.embed_positions).embedding[...]
            x += context.reduce_scatter(context.look_up(learned, positions, len(learned)).astype(self.dtype))
        context = replace(context, shared=context.gather(self.for_layers)(tokens, x) if self.for_layers else {})
        model = with_lent_adapters(self, self.lora)
        model = with_fp8(model) if context.execution.quantize_linear else model
        x, byproducts = model.layers(x, context)
        states = [layer.state for layer in byproducts]

        hidden = [context.gather(self.norm)(x)]
        for module, later in zip(model.mtp, later_tokens, strict=False):
            inputs = context.reduce_scatter(self._scaled_rows(context, table, jnp.maximum(later, 0))), hidden[-1]
            x, added = replace(context, is_token=later >= 0).run_layers(inputs, [module])
            hidden.append(x)
            byproducts += added
        router_stats = [layer.router_stats for layer in byproducts if layer.router_stats is not None]

        matrix = table if self.lm_head is None else context.gather(self.lm_head).embedding[...]
        head = context.head(matrix, architecture.vocab_size, architecture.logit_cap)
        return Output([context.all_gather(x) for x in hidden], head, router_stats, states)

    def embeddings(self, context: Context, tokens: Int[Array, "batch seq"]) -> Float[Array, "batch seq width"]:
        """As in transformers, they include Gemma's scale, and do not include GPT-2's learned positions."""
        table = context.gather(self.embed_tokens).embedding[...]
        return context.all_gather(context.reduce_scatter(self._scaled_rows(context, table, tokens)))

    def _scaled_rows(self, context: Context, table: Array, tokens: Array) -> Array:
        """Returns the tokens' embeddings, ready for `reduce_scatter`."""
        architecture = self.architecture
        padding_id = None if architecture.trains_padding else architecture.pad_token_id
        rows = look_up(table, tokens, context, architecture.vocab_size, padding_id, self.dtype)
        return (rows * architecture.embedding_scale).astype(self.dtype)

    @classmethod
    def blank(cls: type[Model], architecture: Architecture, dtype: DTypeLike = "float32", **options: Any) -> Model:
        """Makes a model that has shapes in place of its weights, and so takes no memory."""
        return jax.eval_shape(lambda: cls(architecture, dtype, jax.random.key(0), **options))

    def weights(self) -> Weights:
        return nnx.to_pure_dict(nnx.state(self))

    def param_specs(self) -> Weights:
        """Returns the `ParamSpec` of each weight, in a tree like that of `weights`."""
        return nnx.to_pure_dict(nnx.state(self), lambda variable: variable.spec.of_rank(variable.get_value().ndim))

    def trained(self, tree: Weights) -> Weights:
        """Returns the part of a tree like that of `weights` which is trained."""
        return select(tree, self.lora.trains) if self.lora else tree

    def frozen(self, tree: Weights) -> Weights:
        """Returns the part that `trained` leaves out."""
        return select(tree, lambda path: self.lora is not None and not self.lora.trains(path))

    @property
    def lora_at_start(self) -> LoraConfig | None:
        """The adapters of the model that a run starts from, which is also an objective's reference."""
        return self.lora if isinstance(self.lora, ContinuedLora) else None

    def at_start(self, tree: Weights) -> Weights:
        """Returns the part of a tree like that of `weights` which the model that a run starts from has."""
        return tree if self.lora_at_start else without_adapters(tree)

    def base(self, shapes: Weights, is_reference: bool) -> Weights | None:
        """Returns the shapes of the frozen weights, with the matrices in `dtype`, or None if there are none.

        They are those that LoRA does not train. A base that is also an objective's reference holds the whole model.
        """

        def stored(x: jax.ShapeDtypeStruct, spec: ParamSpec) -> jax.ShapeDtypeStruct:
            return x if spec.needs_float32 else x.update(dtype=self.dtype)

        narrow = jax.tree.map(stored, shapes, self.param_specs())
        return (self.at_start(narrow) if is_reference else self.frozen(narrow)) or None

    def completed(self, weights: Weights, shapes: Weights, seed: int) -> Weights:
        """Adds fresh weights for those of `shapes` that `weights` lacks. They are made directly on their shards."""
        given = flatten_dict(weights)
        missing = select(shapes, lambda path: path not in given)

        def fresh() -> Weights:
            whole = Decoder(self.architecture, self.dtype, jax.random.key(seed), self.lora).weights()
            return jax.tree.map(lambda x, shape: x.astype(shape.dtype), like(whole, missing), missing)

        shardings = jax.tree.map(lambda shape: shape.sharding, missing)
        return overlaid(weights, jax.jit(fresh, out_shardings=shardings)()) if missing else weights

    def with_weights(self: Model, weights: Weights) -> Model:
        return nnx.merge(nnx.graphdef(self), weights)

    def rebalanced(self, weights: Weights, counts: Sequence[Array], rate: float) -> Weights:
        """Returns `weights` with each router's state updated. `counts` are in the order of `Output.router_stats`."""
        if not counts:
            return weights
        model = self.with_weights(weights)
        layers = *model.layers.members, *model.mtp
        routers = (module for layer in layers for _, module in nnx.iter_modules(layer) if isinstance(module, Router))
        for router, router_counts in zip(routers, counts, strict=True):
            router.rebalance(router_counts, rate)
        return model.weights()
