"""Routers choose each token's experts, and keep the experts' loads even.

What they remember is of the last step's counts over all devices, so no layout changes it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxcp._shapes import Float, Int
from jaxcp.kernels.grouped import count_choices
from jaxcp.models.architecture import ExpertSizes
from jaxcp.models.context import Hidden
from jaxcp.models.parts import Parts

ByExpert = Float[Array, "batch seq experts"]


class Balance(nnx.Variable):
    """It lies among the weights, but counts change it and gradients do not."""


class Tally(NamedTuple):
    """Sums over a layer's tokens, without the padding."""

    counts: Any  # of each expert's
    penalty: Any  # the balancing loss


class Router(nnx.Module):
    def __init__(self, width: int, sizes: ExpertSizes, parts: Parts) -> None:
        self.sizes, self.kernel = sizes, nnx.Param(parts.random(width, sizes.total))

    def __call__(self, x: Hidden, is_token: Array) -> tuple[Array, Array, Tally]:
        """Each choice's share, and its expert. Padding chooses none."""
        # Rounding here would change a choice, and not only the last digits.
        scores = self.scores(jnp.matmul(x.astype(jnp.float32), self.kernel[...], precision="highest"))
        chosen = lax.top_k(self.ranking(lax.stop_gradient(scores)), self.sizes.active)[1]
        shares = jnp.take_along_axis(scores, chosen, axis=-1)
        if self.sizes.normalises:
            shares /= shares.sum(-1, keepdims=True) + 1e-20
        chosen = jnp.where(is_token[..., None], chosen, -1)
        tally = Tally(count_choices(chosen, self.sizes.total), self.penalties(scores).sum(where=is_token))
        return shares * self.sizes.scale, chosen, tally

    def scores(self, logits: ByExpert) -> ByExpert:
        raise NotImplementedError

    def ranking(self, scores: ByExpert) -> ByExpert:
        return scores

    def penalties(self, scores: ByExpert) -> Float[Array, "batch seq"]:
        return jnp.zeros_like(scores[..., 0])

    def rebalance(self, counts: Int[Array, "*layers experts"], rate: float) -> None:
        raise NotImplementedError


class SoftmaxRouter(Router):
    """Qwen's. Its loss is `experts * sum(load * probability)`, which is `active` at an even load."""

    def __init__(self, width: int, sizes: ExpertSizes, parts: Parts) -> None:
        super().__init__(width, sizes, parts)
        self.load = Balance(jnp.zeros(sizes.total, jnp.float32))  # the share of tokens that chose each

    def scores(self, logits: ByExpert) -> ByExpert:
        return jax.nn.softmax(logits)

    def penalties(self, scores: ByExpert) -> Float[Array, "batch seq"]:
        return self.sizes.total * jnp.sum(scores * lax.stop_gradient(self.load[...]), axis=-1)

    def rebalance(self, counts: Int[Array, "*layers experts"], rate: float) -> None:
        self.load.set_value(self.sizes.active * counts / jnp.maximum(counts.sum(-1, keepdims=True), 1))


class GroupedRouter(Router):
    """DeepSeek's. It chooses among the best groups of experts, with a bias that favours the less busy ones."""

    def __init__(self, width: int, sizes: ExpertSizes, parts: Parts) -> None:
        super().__init__(width, sizes, parts)
        self.e_score_correction_bias = Balance(jnp.zeros(sizes.total, jnp.float32))

    def scores(self, logits: ByExpert) -> ByExpert:
        return jax.nn.sigmoid(logits)

    def ranking(self, scores: ByExpert) -> ByExpert:
        assert self.sizes.groups
        groups, kept = self.sizes.groups
        biased = (scores + lax.stop_gradient(self.e_score_correction_bias[...])).reshape(*scores.shape[:2], groups, -1)
        best = lax.top_k(lax.top_k(biased, 2)[0].sum(-1), kept)[1]
        is_kept = (best[..., None] == jnp.arange(groups)).any(-2)
        return jnp.where(is_kept[..., None], biased, -jnp.inf).reshape(scores.shape)

    def rebalance(self, counts: Int[Array, "*layers experts"], rate: float) -> None:
        mean, remainder = jnp.divmod(counts.sum(-1, keepdims=True), self.sizes.total)  # exact, as floats are not
        direction = jnp.where(counts == mean, jnp.sign(remainder), jnp.sign(mean - counts))
        self.e_score_correction_bias.set_value(self.e_score_correction_bias[...] + rate * direction)
