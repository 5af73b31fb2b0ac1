"""Mixture of experts (MoE): a router picks the top k of many MLPs for each token, and their outputs are summed.

    out = sum(topk_weights[i] * experts[topk_ids[i]](x) for i in range(k)) + shared_expert(x)

A router also keeps the experts' loads even. For that it uses the last step's counts, summed over all devices, so
neither the layout nor the number of microbatches changes what it does.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxcp._arrays import keeping
from jaxcp._shapes import Float, Int
from jaxcp.models.context import Context, Hidden
from jaxcp.models.layers.basic import REPLICATED, Buffer, Init, Mlp, param
from jaxcp.ops.activations import ACTIVATIONS, Activation
from jaxcp.ops.grouped_matmul import ROUTING, Groups, count_choices
from jaxcp.ops.linear import PRODUCT

ByExpert = Float[Array, "batch seq experts"]


class MoeConfig(NamedTuple):
    num_experts: int
    top_k: int
    intermediate_size: int  # of each routed expert
    shared_intermediate_size: int  # of the expert that every token passes, or 0 if there is none
    normalises: bool  # whether a token's top-k weights are scaled to a sum of 1
    scale: float = 1  # multiplies the top-k weights after that
    balancing: float = 0.001  # in pretraining, the weight of the load-balancing loss or the step of the balancing bias
    gates_shared: bool = False  # whether a sigmoid gate of each token multiplies the shared expert's output
    asks_for_loss: bool = False  # whether transformers adds a load-balancing loss when it trains this model

    def share_chosen(self, tokens: int) -> float:
        """Returns the share of the experts that at least one of so many tokens chooses, if they choose at random."""
        return 1 - (1 - self.top_k / self.num_experts) ** tokens


class RouterStats(NamedTuple):
    """Sums over one layer's tokens, without the padding."""

    counts: Array  # how many tokens chose each expert
    balancing_loss: Array


def chosen(values: Array, ids: Int[Array, "batch seq k"]) -> Float[Array, "batch seq k"]:
    """Picks the values of each token's experts. A gather's gradient would be a scatter, which fuses with nothing."""
    is_chosen = ids[..., None] == jnp.arange(values.shape[-1])
    return jnp.where(is_chosen, values[..., None, :], 0).sum(-1)


class Router(nnx.Module):
    """Scores the experts for each token, and picks the top k. A subclass says how to score and how to balance."""

    def __init__(self, init: Init, width: int, config: MoeConfig) -> None:
        self.config = config
        self.kernel = param(init.normal(width, config.num_experts), *REPLICATED)

    def __call__(self, x: Hidden, is_token: Array, copies: Array | None) -> tuple[Array, Array, RouterStats]:
        """Returns the top-k weights and ids, each `[batch, seq, k]`, and the statistics. Padding gets ids of -1."""
        logits = self.logits(x.astype(jnp.float32))
        scores = self.scores(logits)
        ids = checkpoint_name(lax.top_k(self.ranking(lax.stop_gradient(scores)), self.config.top_k)[1], ROUTING)
        weights = self.topk_weights(logits, scores, ids)
        ids = jnp.where(is_token[..., None], ids, -1)
        counts = count_choices(ids, self.config.num_experts, 1 if copies is None else copies[..., None])
        losses = self.balancing_loss(scores)
        stats = RouterStats(counts, (losses if copies is None else copies * losses).sum(where=is_token))
        return weights, ids, stats

    def logits(self, x: Hidden) -> ByExpert:
        # This product is in full float32, since rounding here could change which experts a token gets.
        return checkpoint_name(jnp.matmul(x, self.kernel[...], precision="highest"), PRODUCT)

    def topk_weights(self, logits: ByExpert, scores: ByExpert, ids: Array) -> Array:
        weights = chosen(scores, ids)
        if self.config.normalises:
            weights /= weights.sum(-1, keepdims=True) + 1e-20
        return weights * self.config.scale

    def scores(self, logits: ByExpert) -> ByExpert:
        raise NotImplementedError

    def ranking(self, scores: ByExpert) -> ByExpert:
        """The values that the top k are picked by. The weights of the picked experts still come from `scores`."""
        return scores

    def balancing_loss(self, scores: ByExpert) -> Float[Array, "batch seq"]:
        return jnp.zeros_like(scores[..., 0])

    def rebalance(self, counts: Int[Array, "*layers experts"], rate: float) -> None:
        """Updates the router's state from the number of tokens that chose each expert in the step just made."""
        raise NotImplementedError

    def _new_state(self) -> Buffer:
        return Buffer.of(jnp.zeros(self.config.num_experts, jnp.float32))


class SoftmaxRouter(Router):
    """The usual router, with the load-balancing loss of Switch Transformers (Fedus et al. 2021, arXiv 2101.03961).

    A token's loss is `num_experts * sum(load * probability)`, where an expert's load is the share of the last step's
    tokens that chose it. At an even load the loss is `top_k`.
    """

    def __init__(self, init: Init, width: int, config: MoeConfig) -> None:
        super().__init__(init, width, config)
        self.load = self._new_state()

    def scores(self, logits: ByExpert) -> ByExpert:
        return jax.nn.softmax(logits)

    def balancing_loss(self, scores: ByExpert) -> Float[Array, "batch seq"]:
        return self.config.num_experts * jnp.sum(scores * self.load.read(), axis=-1)

    def rebalance(self, counts: Array, rate: float) -> None:
        self.load.set_value(self.config.top_k * counts / jnp.maximum(counts.sum(-1, keepdims=True), 1))


class GroupedRouter(Router):
    """DeepSeek-V3's router (arXiv 2412.19437), which balances with a bias and needs no loss.

    The experts form `groups` equal groups. A token picks its experts from the `topk_groups` groups whose two best
    scores have the largest sums. The bias is added for the picking alone, and rises for experts with too few tokens.
    """

    def __init__(self, init: Init, width: int, config: MoeConfig, groups: int, topk_groups: int) -> None:
        super().__init__(init, width, config)
        self.groups = groups
        self.topk_groups = topk_groups
        self.e_score_correction_bias = self._new_state()

    def scores(self, logits: ByExpert) -> ByExpert:
        return jax.nn.sigmoid(logits)

    def ranking(self, scores: ByExpert) -> ByExpert:
        biased = scores + self.e_score_correction_bias.read()
        by_group = biased.reshape(*scores.shape[:2], self.groups, -1)
        best = lax.top_k(lax.top_k(by_group, 2)[0].sum(-1), self.topk_groups)[1]
        is_kept = (best[..., None] == jnp.arange(self.groups)).any(-2)
        return jnp.where(is_kept[..., None], by_group, -jnp.inf).reshape(scores.shape)

    def rebalance(self, counts: Int[Array, "*layers experts"], rate: float) -> None:
        # The mean is kept in integers, because float32 could not tell a large count from a mean next to it.
        mean, remainder = jnp.divmod(counts.sum(-1, keepdims=True), self.config.num_experts)
        direction = jnp.where(counts == mean, jnp.sign(remainder), jnp.sign(mean - counts))
        self.e_score_correction_bias.set_value(self.e_score_correction_bias[...] + rate * direction)


class Experts(Mlp):
    """The gated MLPs of a layer's routed experts. Its weights are stacked along a first axis."""

    def weighted(self, x: Float[Array, "rows width"], topk_weights: Array, groups: Groups | None) -> Array:
        """An `Expert` of `ops.moe`. The weights come before the last product, so no gradient needs its result."""
        # These names cover the adapter's term and the bias too, so that a policy keeps one array for each.
        gate = checkpoint_name(self.gate_proj(x, groups), PRODUCT)  # type: ignore[misc]
        up = checkpoint_name(self.up_proj(x, groups), PRODUCT)
        hidden = self.gated(gate.astype(jnp.float32), up.astype(jnp.float32))
        return self.down_proj((hidden * topk_weights).astype(x.dtype), groups, bias_factor=topk_weights)

    def gated(self, gate: Array, up: Array) -> Array:
        return ACTIVATIONS[self.activation](gate) * up


class Moe(nnx.Module):
    def __init__(
        self, init: Init, width: int, router: Router, activation: Activation, experts: Callable[..., Experts] = Experts
    ) -> None:
        config = router.config
        shared = config.shared_intermediate_size
        self.gate = router
        self.experts = experts(init, width, config.intermediate_size, activation, config.num_experts)
        self.shared_expert = Mlp(init, width, shared, activation) if shared else None
        self.shared_expert_gate = init.linear(REPLICATED, width, 1, takes_fp8=False) if config.gates_shared else None

    def __call__(self, x: Hidden, context: Context, router_input: Hidden | None = None) -> tuple[Hidden, RouterStats]:
        router_input = x if router_input is None else router_input
        route = keeping(partial(self.gate, is_token=context.is_token, copies=context.copies), ROUTING, PRODUCT)
        topk_weights, topk_ids, stats = route(router_input)
        experts = jax.tree.map(lambda weight: weight.astype(x.dtype), self.experts)
        out = context.experts(type(experts).weighted, experts, x, topk_weights, topk_ids)
        out = checkpoint_name(out, PRODUCT)  # a norm that follows needs this sum, and not the rows that make it
        if self.shared_expert:
            shared, _ = self.shared_expert(x, context)
            out += shared * jax.nn.sigmoid(self.shared_expert_gate(x)) if self.shared_expert_gate else shared
        return out, stats
