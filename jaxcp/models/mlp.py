"""Blocks that treat each token alone: an MLP, or a mixture of many. Names are transformers'."""

import jax
from flax import nnx

from jaxcp.api.experts import mix_experts
from jaxcp.models.architecture import ACTIVATIONS, Architecture, ExpertSizes
from jaxcp.models.context import Context, Hidden
from jaxcp.models.parts import Parts, fused
from jaxcp.models.routers import GroupedRouter, SoftmaxRouter, Tally


class Mlp(nnx.Module):
    """With `stacked`, the weights of that many."""

    def __init__(self, width: int, units: int, parts: Parts, *stacked: int) -> None:
        self.activation = parts.traits.activation
        self.gate_proj = parts.linear("gate_proj", *stacked, width, units) if parts.traits.has_mlp_gate else None
        self.up_proj = parts.linear("up_proj", *stacked, width, units)
        self.down_proj = parts.linear("down_proj", *stacked, units, width)

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Tally | None]:
        return context.in_tiles(self.apply, x), None

    def apply(self, x: Hidden) -> Hidden:
        activation = ACTIVATIONS[self.activation]
        if self.gate_proj is None:
            return self.down_proj(fused(activation)(self.up_proj(x)))
        return self.down_proj(fused(lambda gate, up: activation(gate) * up)(self.gate_proj(x), self.up_proj(x)))


class Mixture(nnx.Module):
    """Each token passes the experts that its router chose, and the shared one."""

    def __init__(self, architecture: Architecture, sizes: ExpertSizes, parts: Parts) -> None:
        width = architecture.hidden_size
        self.gate = (GroupedRouter if sizes.groups else SoftmaxRouter)(width, sizes, parts)
        self.experts = Mlp(width, sizes.units, parts, sizes.total)
        self.shared_expert = Mlp(width, sizes.shared_units, parts) if sizes.shared_units else None
        self.shared_expert_gate = parts.linear("shared_expert_gate", width, 1) if sizes.gates_shared else None

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Tally | None]:
        shares, chosen, tally = self.gate(x, context.is_token)
        experts = jax.tree.map(lambda weight: weight.astype(x.dtype), self.experts)
        out = mix_experts(_run_expert, experts, x, shares, chosen)
        if self.shared_expert:
            shared, _ = self.shared_expert(x, context)
            out += shared * jax.nn.sigmoid(self.shared_expert_gate(x)) if self.shared_expert_gate else shared
        return out, tally


def _run_expert(expert: Mlp, x: jax.Array) -> jax.Array:
    return expert.apply(x[None])[0]
