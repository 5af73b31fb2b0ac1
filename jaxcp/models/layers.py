"""A layer puts its blocks around the residual stream. It returns that, and its router's tally if it has one."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcp.models.architecture import Architecture, Blocks
from jaxcp.models.attention import LatentAttention, SelfAttention
from jaxcp.models.context import Context, Hidden
from jaxcp.models.deltanet import GatedDeltaNet
from jaxcp.models.mlp import Mixture, Mlp
from jaxcp.models.parts import Parts
from jaxcp.models.routers import Tally


class Layer(nnx.Module):
    """A norm comes before each block, and in some families another after it."""

    def __init__(self, architecture: Architecture, blocks: Blocks, key: Array) -> None:
        parts, self.has_output_norms = Parts(architecture, key), architecture.traits.has_output_norms
        self.input_layernorm, self.post_attention_layernorm = parts.norm(), parts.norm()
        if self.has_output_norms:
            self.pre_feedforward_layernorm, self.post_feedforward_layernorm = parts.norm(), parts.norm()
        self.self_attn = _mixer(architecture, blocks, parts)
        self.mlp = _feed_forward(architecture, blocks, parts)

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Tally | None]:
        mixed = context.leave(self.self_attn(context.enter(self.input_layernorm(x)), context))
        if not self.has_output_norms:
            x += mixed
            out, tally = self.mlp(context.enter(self.post_attention_layernorm(x)), context)
            return x + context.leave(out), tally
        x += self.post_attention_layernorm(mixed)
        out, tally = self.mlp(context.enter(self.pre_feedforward_layernorm(x)), context)
        return x + self.post_feedforward_layernorm(context.leave(out)), tally


def _mixer(architecture: Architecture, blocks: Blocks, parts: Parts) -> GatedDeltaNet | LatentAttention | SelfAttention:
    if architecture.delta and blocks.kind == "linear_attention":
        return GatedDeltaNet(architecture, architecture.delta, parts)
    if architecture.latent:
        return LatentAttention(architecture, architecture.latent, blocks.kind, parts)
    return SelfAttention(architecture, blocks.kind, parts)


def _feed_forward(architecture: Architecture, blocks: Blocks, parts: Parts) -> Mixture | Mlp:
    if architecture.experts and blocks.has_experts:
        return Mixture(architecture, architecture.experts, parts)
    return Mlp(architecture.hidden_size, architecture.intermediate_size, parts)


class Predictor(nnx.Module):
    """One depth of multi-token prediction. It takes the depth before and one more token, and predicts the next."""

    def __init__(self, architecture: Architecture, keys: Array) -> None:
        parts, width = Parts(architecture, keys[0]), architecture.hidden_size
        self.enorm, self.hnorm, self.norm = parts.norm(), parts.norm(), parts.norm()
        self.eh_proj = parts.linear("eh_proj", 2 * width, width)
        self.layer = Layer(architecture, architecture.predictor_blocks, keys[1])

    def __call__(self, inputs: tuple[Hidden, Hidden], context: Context) -> tuple[Hidden, Tally | None]:
        embedded, hidden = inputs
        x, tally = self.layer(self.eh_proj(jnp.concatenate([self.enorm(embedded), self.hnorm(hidden)], -1)), context)
        return self.norm(x), tally
