"""The forward and backward passes over a whole mesh, as each device sees them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from jaxcp.data.rows import Batch
from jaxcp.models.decoder import Decoder, Weights
from jaxcp.models.loss import Scores, token_scores, total_scores
from jaxcp.models.remat import Remat
from jaxcp.models.sharding import PIPELINE, POOL, TENSOR, placed
from jaxcp.parallel.dynamic import DynamicLayout
from jaxcp.parallel.forward import Forward
from jaxcp.parallel.layout import Layout
from jaxcp.parallel.pipeline import in_parts
from jaxcp.parallel.weights import as_shards, summed_over_copies


class Objective(NamedTuple):
    """The weights of what is trained beside the next token's mean loss."""

    mtp: float = 0.0  # of the mean over the depths
    balancing: float = 0.0  # of the mean over the layers with experts


class Figures(NamedTuple):
    """Of a whole step. The first three have an entry for the next token, and one for each depth after it."""

    targets: Any
    losses: Any  # their means
    acceptance: Any  # the share that is the likeliest token; not counted for the next token
    counts: Any  # each expert's tokens, in the order of the layers' tallies


@dataclass(frozen=True)
class Passes:
    """Its methods take weights placed as `shapes` are, and a batch that `layout` distributed."""

    model: Decoder  # blank
    layout: Layout | DynamicLayout
    microbatches: int = 1
    remat: Remat = "none"
    mlp_tile: int | None = None
    gradient_dtype: str = "float32"
    objective: Objective = field(default_factory=Objective)
    split_all: bool = False

    @cached_property
    def shapes(self) -> Weights:
        return placed(self.model.weights(), self.layout.mesh, self.split_all)

    @cached_property
    def _specs(self) -> Weights:
        return jax.tree.map(lambda x: x.sharding.spec, self.shapes)

    def scores(self, weights: Weights, batch: Batch) -> Scores:
        """Of each token, in the batch's order."""

        def own_scores(weights: Weights, batch: Batch) -> Scores:
            def score(part: Batch) -> Scores:
                return token_scores(*self._forward(weights)(part._replace(ahead=()))[0][0])

            scores = _stacked(score, *self._in_turn(batch))
            return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), scores)

        return self._on_each_device(own_scores, self.layout.token_spec)(weights, batch)

    def figures_and_gradients(self, weights: Weights, batch: Batch) -> tuple[Figures, Weights]:
        def own_part(weights: Weights, batch: Batch) -> tuple[Figures, Weights]:
            # One sum over one count: a mean of the devices' or the microbatches' means would depend on the layout.
            labels = [batch.segment_ids, batch.targets, *(each.targets for each in batch.ahead)]
            found = lax.psum(jnp.stack([jnp.sum(x.array >= 0) for x in labels]), POOL)
            tokens, targets = jnp.maximum(found[0], 1), jnp.maximum(found[1:], 1)

            def of_part(part: Batch) -> tuple[Any, Weights]:
                gradients, sums = jax.grad(self._share_of_objective, has_aux=True)(weights, part, tokens, targets)
                return sums, jax.tree.map(lambda x: x.astype(self.gradient_dtype), gradients)

            sums, gradients = _sum_over(of_part, *self._in_turn(batch))
            (losses, hits), counts = lax.psum(sums, (*POOL, PIPELINE))
            gradients = jax.tree.map(lambda x: x.astype(jnp.float32), summed_over_copies(gradients, self._specs))
            return Figures(found[1:], losses / targets, hits / targets, counts), gradients

        return self._on_each_device(own_part, (P(), self._specs))(weights, batch)

    def _share_of_objective(self, weights: Weights, part: Batch, tokens: Array, targets: Array) -> tuple[Array, Any]:
        predictions, tallies = self._forward(weights)(part)
        first, *later = (total_scores(*prediction) for prediction in predictions)
        scores = jax.tree.map(lambda *x: jnp.stack(x), first._replace(hits=jnp.zeros(())), *later)
        means, layers = scores.losses / targets, max(self.model.architecture.expert_layers, 1)
        total = means[0] + self.objective.mtp * means[1:].sum() / max(len(later), 1)
        total += self.objective.balancing * sum(tally.penalty.sum() for tally in tallies) / tokens / layers
        # The devices of a tensor group hold the same tokens, so each takes a share.
        return total / lax.axis_size(TENSOR), (scores, [tally.counts for tally in tallies])

    def _on_each_device(self, function: Callable[[Weights, Batch], Any], out_specs: Any) -> Callable[..., Any]:
        # Unchecked, JAX sums no gradient by itself, so that can wait until the last microbatch is done.
        in_specs = self._specs, self.layout.batch_sharding.spec
        return jax.shard_map(function, mesh=self.layout.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def _in_turn(self, batch: Batch) -> tuple[Batch, Any]:
        """The parts, and how many of them hold tokens. A pipeline takes all microbatches at once."""
        if isinstance(self.layout, DynamicLayout):
            return in_parts(batch, len(batch.tokens.array)), self.layout.microbatches_in(batch)
        count = 1 if lax.axis_size(PIPELINE) > 1 else self.microbatches
        return in_parts(batch, count), count

    def _forward(self, weights: Weights) -> Forward:
        model = self.model.with_weights(as_shards(weights, self._specs, self.model.dtype.name, self.gradient_dtype))
        return Forward(model, self.layout, self.microbatches, self.remat, self.mlp_tile)


def _sum_over(function: Callable[[Batch], Any], parts: Batch, count: Any) -> Any:
    if len(parts.tokens.array) == 1:
        return function(_part(parts, 0))
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function, _part(parts, 0)))
    return lax.fori_loop(0, count, lambda i, total: jax.tree.map(jnp.add, total, function(_part(parts, i))), zeros)


def _stacked(function: Callable[[Batch], Any], parts: Batch, count: Any) -> Any:
    """Zeros from `count` on."""

    def add(index: Array, stack: Any) -> Any:
        return jax.tree.map(lambda x, part: x.at[index].set(part), stack, function(_part(parts, index)))

    shapes = jax.eval_shape(function, _part(parts, 0))
    return lax.fori_loop(
        0, count, add, jax.tree.map(lambda x: jnp.zeros((len(parts.tokens.array), *x.shape), x.dtype), shapes)
    )


def _part(parts: Batch, index: Any) -> Batch:
    return jax.tree.map(lambda x: x[index], parts)
