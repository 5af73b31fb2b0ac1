"""The trainer's forward and backward passes. Both run inside one `shard_map` over the whole mesh.

Every collective is written out, so the compiler has no sharding to guess. `ShardedContext` supplies the collectives of
the forward pass, and `ShardedModel` loops over the microbatches and sums the gradients.

The next token's loss is a sum over tokens, so each device differentiates its own share. An `Objective` may be any
function of the whole step's log-probabilities. So all devices gather those and evaluate it, and each passes its own
tokens' part of the derivative back through the model. With several microbatches, that takes a forward pass over all of
them first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from jaxcp._arrays import ceil_div
from jaxcp.attn.orders import Ordered
from jaxcp.models.decoder import Decoder, Output, Weights
from jaxcp.models.lora import like, overlaid
from jaxcp.objectives import Objective, Targets, evaluate
from jaxcp.ops.cross_entropy import Head, Scores, token_scores, total_scores
from jaxcp.ops.log_probs import log_probs
from jaxcp.parallel.batch import Batch, sample_slots
from jaxcp.parallel.fsdp import as_shards, summed_over_copies
from jaxcp.parallel.layout import Layout
from jaxcp.parallel.pipeline import rows_of_stage
from jaxcp.parallel.sharded_context import ShardedContext, copies_in, describing
from jaxcp.parallel.sharding import PIPELINE, POOL, TENSOR, placed

_TOKEN_AXES = *POOL, PIPELINE  # the axes along which devices score different tokens


class LossWeights(NamedTuple):
    """The objective is the next token's mean loss plus these multiples of two other means."""

    mtp: float = 0.0  # of the MTP modules' losses
    balancing: float = 0.0  # of the MoE layers' load-balancing losses


class StepMetrics(NamedTuple):
    """Totals over a whole step. The first three have an entry for the next token, and then one for each MTP module."""

    targets: Any  # how many there are
    losses: Any  # their mean loss, or the value of an `Objective`
    acceptance: Any  # the top-1 accuracy, which is counted only for the MTP modules
    counts: Any  # how many tokens chose each expert, in the order of `Output.router_stats`
    of_objective: Any = None  # for an `Objective`: a dict of its own metrics, and the number of samples


@dataclass(frozen=True)
class ShardedModel:
    """Its methods take the trained weights, a batch that `layout` put on the devices, and the frozen base, if any.

    The weights and the base are sharded as `shapes` and `base_shapes` say.
    """

    model: Decoder  # a blank one
    layout: Layout
    loss_weights: LossWeights = field(default_factory=LossWeights)
    split_all: bool = False
    objective: Objective | None = None  # None is the next token's cross-entropy

    @cached_property
    def all_shapes(self) -> Weights:
        return placed(self.model, self.layout.mesh, self.split_all, expert=self.layout.execution.expert)

    @cached_property
    def shapes(self) -> Weights:
        return self.model.trained(self.all_shapes)

    @cached_property
    def base_shapes(self) -> Weights | None:
        return self.model.base(self.all_shapes, self.uses_reference)

    @property
    def uses_reference(self) -> bool:
        return bool(self.objective and self.objective.uses_reference)

    def scores(self, weights: Weights, batch: Batch, base: Weights | None = None) -> Scores:
        """Returns each token's loss, in the order in which the layout holds the tokens."""

        def on_device(weights: Weights, batch: Batch, base: Weights | None) -> Scores:
            def score(part: Batch) -> Scores:
                output, rows = self._forward(self.model, overlaid(base, weights), part)
                return token_scores(output.hidden[0], output.head, rows.targets.array)

            scores = _stack_over(score, *self.layout.split(batch._replace(ahead=())))
            return jax.tree.map(lambda x: lax.collapse(x, 0, 2), scores)

        return self._on_each_device(on_device, self.layout.score_spec)(weights, batch, base)

    def objective_value(self, weights: Weights, batch: Batch, base: Weights | None = None) -> StepMetrics:
        """Evaluates the `objective` with no backward pass."""

        def on_device(weights: Weights, batch: Batch, base: Weights | None) -> StepMetrics:
            parts, count = self.layout.split(batch)
            found = self._log_probs_of_parts(self.model, overlaid(base, weights), parts, count)
            return self._evaluated(found, parts, count, base)[0]

        return self._on_each_device(on_device, P())(weights, batch, base)

    def metrics_and_gradients(
        self, weights: Weights, batch: Batch, base: Weights | None = None
    ) -> tuple[StepMetrics, Weights]:
        specs = _specs(self.shapes)

        def on_device(weights: Weights, batch: Batch, base: Weights | None) -> tuple[StepMetrics, Weights]:
            metrics, gradients = (self._of_objective if self.objective else self._of_next_token)(weights, batch, base)
            return metrics, jax.tree.map(lambda x: x.astype(jnp.float32), summed_over_copies(gradients, specs))

        return self._on_each_device(on_device, (P(), specs))(weights, batch, base)

    def _of_next_token(self, weights: Weights, batch: Batch, base: Weights | None) -> tuple[StepMetrics, Weights]:
        # Every loss is divided by the whole step's count. A mean of the devices' means would depend on the layout.
        found = _count([batch.segment_ids, batch.targets, *(each.targets for each in batch.ahead)], batch)
        tokens, targets = jnp.maximum(found[0], 1), jnp.maximum(found[1:], 1)

        def share_of_loss(weights: Weights, part: Batch) -> tuple[Array, Any]:
            """The shares of all devices and microbatches add up to the loss."""
            (hidden, head, router_stats), rows = self._forward(self.model, overlaid(base, weights), part)
            both = zip(hidden, (rows.targets, *(each.targets for each in rows.ahead)), strict=True)
            first, *later = (total_scores(x, head, own.array, copies_in(rows)) for x, own in both)
            scores = jax.tree.map(lambda *x: jnp.stack(x), first._replace(hits=jnp.zeros(())), *later)
            means = scores.losses / targets
            total = means[0] + self.loss_weights.mtp * means[1:].sum() / max(len(later), 1)
            total += self._balancing_loss(router_stats, tokens)
            # The devices of a tensor group hold the same tokens, so each takes an equal part.
            return total / lax.axis_size(TENSOR), (scores, [stats.counts for stats in router_stats])

        def differentiate(part: Batch) -> tuple[Any, Weights]:
            gradients, sums = jax.grad(share_of_loss, has_aux=True)(weights, part)
            return sums, self._rounded(gradients)

        sums, gradients = _sum_over(differentiate, *self.layout.split(batch))
        (losses, hits), counts = lax.psum(sums, _TOKEN_AXES)
        return StepMetrics(found[1:], losses / targets, hits / targets, counts), gradients

    def _of_objective(self, weights: Weights, batch: Batch, base: Weights | None) -> tuple[StepMetrics, Weights]:
        (parts, count), tokens = self.layout.split(batch), jnp.maximum(_count([batch.segment_ids], batch)[0], 1)

        def forward(part: Batch) -> tuple[Array, Callable[[Array], tuple[Any, Weights]]]:
            def results(weights: Weights) -> tuple[Any, Any]:
                (hidden, head, stats), rows = self._forward(self.model, overlaid(base, weights), part)
                own = self._log_probs(hidden[0], head, rows)
                return (own, jnp.float32(self._balancing_loss(stats, tokens))), [each.counts for each in stats]

            (found, _), pull_back, counts = jax.vjp(results, weights, has_aux=True)
            share = jnp.float32(1 / lax.axis_size(TENSOR))  # a tensor group's devices hold the same tokens
            return found, lambda cotangent: (counts, self._rounded(pull_back((share * cotangent, share))[0]))

        if len(parts.tokens.array) == 1:
            found, backward = forward(_part(parts, 0))
            metrics, cotangents = self._evaluated(found[None], parts, count, base)
            counts, gradients = backward(cotangents[0])
        else:
            found = self._log_probs_of_parts(self.model, overlaid(base, weights), parts, count)
            metrics, cotangents = self._evaluated(found, parts, count, base)
            counts, gradients = _sum_over(lambda both: forward(both[0])[1](both[1]), (parts, cotangents), count)
        return metrics._replace(counts=lax.psum(counts, _TOKEN_AXES)), gradients

    def _evaluated(self, found: Array, parts: Batch, count: Any, base: Weights | None) -> tuple[StepMetrics, Array]:
        """Evaluates the objective on the whole step, and returns its derivative for this device's `found` too."""
        objective, reference = self.objective, None
        assert objective
        if objective.uses_reference:
            plain = Decoder.blank(self.model.architecture, self.model.dtype)
            reference = self._log_probs_of_parts(plain, base or {}, parts, count)
        rows = jax.vmap(rows_of_stage)(parts)
        columns = {name: rows.columns[name].array for name in objective.columns}
        own = found, rows.targets.array >= 0, columns, reference, rows.samples.array
        whole, *labels = jax.tree.map(lambda x: lax.all_gather(x.ravel(), _TOKEN_AXES, tiled=True), own)
        slots = sample_slots(self.layout.seq_len) * ceil_div(whole.size, self.layout.seq_len)
        targets = Targets(*labels, slots)  # type: ignore[call-arg]
        (loss, metrics), slopes = jax.value_and_grad(partial(evaluate, objective), has_aux=True)(whole, targets)
        cotangents = jnp.where(targets.is_target, slopes, 0).reshape(-1, *found.shape)[lax.axis_index(_TOKEN_AXES)]
        of_objective = metrics, targets.is_sample.sum()
        return StepMetrics(targets.is_target.sum()[None], loss[None], jnp.zeros(1), [], of_objective), cotangents

    def _log_probs_of_parts(self, model: Decoder, weights: Weights, parts: Batch, count: Any) -> Array:
        def score(part: Batch) -> Array:
            (hidden, head, _), rows = self._forward(model, weights, part)
            return self._log_probs(hidden[0], head, rows)

        return _stack_over(score, parts, count)

    def _log_probs(self, hidden: Array, head: Head, rows: Batch) -> Array:
        assert self.objective
        return log_probs(hidden, replace(head, temperature=self.objective.temperature), rows.targets.array)

    def _balancing_loss(self, router_stats: Sequence[Any], tokens: Array) -> Array:
        total = sum(stats.balancing_loss.sum() for stats in router_stats)
        return self.loss_weights.balancing * total / tokens / max(self.model.architecture.expert_layers, 1)

    def _rounded(self, gradients: Weights) -> Weights:
        return jax.tree.map(lambda x: x.astype(self.layout.execution.gradient_dtype), gradients)

    def _forward(self, model: Decoder, weights: Weights, part: Batch) -> tuple[Output, Batch]:
        """Returns the model's output for this pipeline stage's rows, and those rows."""
        specs = _specs(like(self.all_shapes, weights))
        shards = as_shards(model, weights, specs, self.layout.execution.gradient_dtype, self.layout.expert_group)
        rows = rows_of_stage(part)
        fields: dict[str, Any] = describing(rows, self.layout, model.dtype)
        context = ShardedContext(layout=self.layout, rows_of_all_stages=part, execution=self.layout.execution, **fields)
        later = [each.tokens.array for each in rows.ahead]
        return model.with_weights(shards).forward(context, rows.tokens.array, rows.positions.array, later), rows

    def _on_each_device(self, function: Callable[..., Any], out_specs: Any) -> Callable[..., Any]:
        # Without `check_vma` JAX sums no gradient by itself, so that sum can wait until the last microbatch is done.
        in_specs = _specs(self.shapes), self.layout.batch_spec, _specs(self.base_shapes)
        return jax.shard_map(function, mesh=self.layout.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def _specs(shapes: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding.spec, shapes)


def count_real(label: Ordered, batch: Batch) -> Array:
    """Counts the entries that are not negative. A shared token counts once for each of its documents."""
    return jnp.sum(label.array >= 0 if batch.tree is None else jnp.where(label.array >= 0, batch.tree.copies.array, 0))


def _count(labels: list[Ordered], batch: Batch) -> Array:
    return lax.psum(jnp.stack([count_real(x, batch) for x in labels]), POOL)


def _sum_over(function: Callable[[Any], Any], parts: Any, count: Any) -> Any:
    """Sums the function's results over the first `count` parts."""
    if len(jax.tree.leaves(parts)[0]) == 1:
        return function(_part(parts, 0))
    function = jax.jit(function, inline=True)  # the loop then reuses the trace that finds the results' shapes
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function, _part(parts, 0)))
    return lax.fori_loop(0, count, lambda i, total: jax.tree.map(jnp.add, total, function(_part(parts, i))), zeros)


def _stack_over(function: Callable[[Batch], Any], parts: Batch, count: Any) -> Any:
    """Stacks the function's results for the first `count` parts, and zeros for the others."""
    function = jax.jit(function, inline=True)

    def add_part(index: Array, results: Any) -> Any:
        return jax.tree.map(lambda x, own: x.at[index].set(own), results, function(_part(parts, index)))

    shapes, most = jax.eval_shape(function, _part(parts, 0)), len(parts.tokens.array)
    return lax.fori_loop(0, count, add_part, jax.tree.map(lambda x: jnp.zeros((most, *x.shape), x.dtype), shapes))


def _part(parts: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], parts)
