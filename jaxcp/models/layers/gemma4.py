"""The layer of Gemma 4. To Gemma 3's attention and MLP it can add MoE, an embedding of its own, and shared K and V.

x += norm(attention(norm(x)))
x += norm(mlp(norm(x)))          with MoE, the sum of the MLP's and the experts' outputs, each after its own norm
x += norm(up(activation(gate(x)) * the token's embedding for this layer))
x *= layer_scalar
"""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcp.models.context import Context, Hidden
from jaxcp.models.layers.basic import (
    ACTIVATIONS,
    REPLICATED,
    Activation,
    Buffer,
    Embedding,
    Init,
    Mlp,
    Norm,
    look_up,
    param,
    rms_normalised,
)
from jaxcp.models.layers.moe import ByExpert, Moe, MoeConfig, RouterStats, SoftmaxRouter
from jaxcp.models.layers.stack import Byproducts, SandwichLayer
from jaxcp.models.mixers.contract import Mixer


class ScaledRouter(SoftmaxRouter):
    """It has a norm of its own, and learns a factor for each expert's output."""

    def __init__(self, init: Init, width: int, config: MoeConfig, epsilon: float) -> None:
        super().__init__(init, width, config)
        self.norm = Norm(width, epsilon)
        self.per_expert_scale = param(jnp.ones(config.num_experts, jnp.float32), None)

    def logits(self, x: Hidden) -> ByExpert:
        return super().logits(self.norm(x) * x.shape[-1] ** -0.5)

    def topk_weights(self, logits: ByExpert, scores: ByExpert, ids: Array) -> Array:
        # A gather from the factors alone would sum its gradient with atomics on a GPU.
        factors = jnp.broadcast_to(self.per_expert_scale[...], scores.shape)
        return super().topk_weights(logits, scores, ids) * jnp.take_along_axis(factors, ids, axis=-1)


class InputsOfLayers(nnx.Module):
    """Gives every layer the tokens, their embeddings, and the weight of the norm that all `LayerEmbedding`s share."""

    def __init__(self, size: int) -> None:
        self.scale = param(jnp.ones(size, jnp.float32), None)

    def __call__(self, tokens: Array, embedded: Hidden) -> dict[str, Array]:
        scale = jnp.broadcast_to(self.scale[...], (len(tokens), 1, len(self.scale[...])))
        return {"tokens": tokens, "embedded": embedded, "scale": scale}


class _Projection(nnx.Module):
    """It is a slice of one matrix for all layers, so unlike a `Linear` it takes no adapter."""

    def __init__(self, init: Init, width: int, size: int) -> None:
        self.kernel = param(init.normal(width, size), *REPLICATED, needs_float32=False)


class LayerEmbedding(nnx.Module):
    """A token's embedding for one layer: a row of the layer's table, plus a projection of the model's own embedding.

    The files hold one table for all layers. Here each layer has its slice, so FSDP never gathers more than that.
    """

    def __init__(
        self,
        init: Init,
        rows: int,
        width: int,
        size: int,
        activation: Activation,
        epsilon: float,
        padding_id: int | None,
    ) -> None:
        self.rows = rows
        self.activation = activation
        self.padding_id = padding_id
        self.embed_tokens_per_layer = Embedding(init, rows, size)
        self.per_layer_model_projection = _Projection(init, width, size)
        self.per_layer_input_gate = init.linear(REPLICATED, width, size)
        self.per_layer_projection = init.linear(REPLICATED, size, width)
        self.post_per_layer_input_norm = Norm(width, epsilon)

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        shared = context.shared
        table = self.embed_tokens_per_layer.embedding[...]
        norm = self.post_per_layer_input_norm
        rows = look_up(table, shared["tokens"], context, self.rows, self.padding_id, x.dtype) * table.shape[1] ** 0.5
        projected = shared["embedded"] @ self.per_layer_model_projection.kernel[...].astype(x.dtype)
        projected = rms_normalised(projected * x.shape[-1] ** -0.5, norm.epsilon) * shared["scale"]
        embedding = (context.reduce_scatter(rows.astype(x.dtype)) + projected) * 0.5**0.5
        gate = ACTIVATIONS[self.activation](self.per_layer_input_gate(x))
        return norm(self.per_layer_projection(gate * embedding.astype(x.dtype)))


class Gemma4Layer(SandwichLayer):
    def __init__(
        self, mixer: Mixer, mlp: Mlp, moe: Moe | None, embedding: LayerEmbedding | None, make_norm: Callable[[], Norm]
    ) -> None:
        super().__init__(mixer, mlp, make_norm)
        self.moe = moe
        self.own_embedding = embedding
        self.layer_scalar = Buffer.of(jnp.ones(1, jnp.float32))
        if moe:
            self.post_feedforward_layernorm_1 = make_norm()
            self.pre_feedforward_layernorm_2 = make_norm()
            self.post_feedforward_layernorm_2 = make_norm()

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Byproducts]:
        x, byproducts = super().__call__(x, context)
        if self.own_embedding:
            x += self.own_embedding(x, context)
        return (x * self.layer_scalar.read()).astype(x.dtype), byproducts

    @property
    def has_experts(self) -> bool:
        return self.moe is not None

    def add_mlp(self, x: Hidden, context: Context) -> tuple[Hidden, RouterStats | None]:
        gathered = context.all_gather(x)
        out, stats = self.mlp(self.pre_feedforward_layernorm(gathered), context)
        out = context.reduce_scatter(out)
        if self.moe:
            routed, stats = self.moe(self.pre_feedforward_layernorm_2(gathered), context, router_input=gathered)
            routed = self.post_feedforward_layernorm_2(context.reduce_scatter(routed))
            out = self.post_feedforward_layernorm_1(out) + routed
        return x + self.post_feedforward_layernorm(out), stats
