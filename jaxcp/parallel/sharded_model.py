"""A model's forward and backward passes on a mesh. Both run inside one `shard_map` over all of its axes.

Every collective is written out, so the compiler has no sharding to guess. `ShardedContext` supplies the collectives of
the forward pass, and `ShardedModel` loops over the microbatches and sums the gradients.

The next token's loss and a teacher's are sums over tokens, so each device differentiates its own share. An `Objective`
may be any function of the whole step's log-probabilities. So all devices gather those and evaluate it, and each passes
its own tokens' part of the derivative back through the model. With several microbatches, that takes a forward pass over
all of them first, unless the objective is a `SumOverTokens`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from jaxcp._arrays import Tree, added, ceil_div
from jaxcp.attn.orders import Ordered
from jaxcp.models.context import KeepState
from jaxcp.models.decoder import Decoder, Output, Weights
from jaxcp.models.execution import Remat
from jaxcp.models.lora import like, overlaid
from jaxcp.objectives import Objective, SumOverTokens, Targets, evaluate
from jaxcp.ops.head import (
    Head,
    HeadLabels,
    HeadLoss,
    Scores,
    cross_entropy,
    log_probs,
    token_scores,
    total_of_targets,
    total_scores,
)
from jaxcp.parallel.batch import Batch, sample_slots, without_order
from jaxcp.parallel.fsdp import as_shards, summed_over_copies
from jaxcp.parallel.layout import Layout
from jaxcp.parallel.pipeline import rows_of_stage
from jaxcp.parallel.sharded_context import ShardedContext
from jaxcp.parallel.sharding import placed
from jaxcp.parallel.teacher import Teacher, TeacherOutput


class Frozen(NamedTuple):
    """The weights that a step reads and does not train."""

    base: Weights | None = None  # what LoRA leaves frozen, or an objective's reference model
    teacher: Weights | None = None


Result = TypeVar("Result")
OnDevice = Callable[[Weights, Batch, Frozen], Result]  # its first argument is the trained weights
Count = int | Array  # a layout may know its number of microbatches only when the step runs


class LossWeights(NamedTuple):
    """The objective is the next token's mean loss plus these multiples of two other means."""

    mtp: float = 0.0  # of the MTP modules' losses
    balancing: float = 0.0  # of the MoE layers' load-balancing losses


class StepMetrics(NamedTuple):
    """Totals over a whole step. The first three have an entry for the next token, and then one for each MTP module."""

    targets: Array  # how many there are
    losses: Array  # their mean loss, or the value of an `Objective`
    acceptance: Array  # the top-1 accuracy, which is counted only for the MTP modules
    counts: list[Array]  # how many tokens chose each expert, in the order of `Output.router_stats`
    objective_metrics: dict[str, Array]
    samples: Array | None = None  # how many an `Objective` saw


class LogProbs(NamedTuple):
    """Flat arrays with an entry for each slot of a batch, in the order in which an `Objective` gets them."""

    log_probs: Array
    is_target: Array
    columns: dict[str, Array]


class _Entries(NamedTuple):
    """What an `Objective` reads of each slot."""

    log_probs: Array
    is_target: Array
    columns: dict[str, Array]
    reference: Array | None
    samples: Array


@dataclass(frozen=True)
class ShardedModel:
    """Its methods take the trained weights, a batch that `layout` put on the devices, and the frozen weights.

    The weights are sharded as `shapes` and `frozen_shapes` say.
    """

    model: Decoder  # only the shapes of its weights are read
    layout: Layout
    loss_weights: LossWeights = field(default_factory=LossWeights)
    objective: Objective | None = None  # None is the mean loss of the targets
    teacher: Teacher | None = None  # with one, that loss is distillation's, and not the cross-entropy
    split_all: bool = False

    @cached_property
    def all_shapes(self) -> Weights:
        return placed(self.model, self.layout.mesh, self.split_all, self.layout.axes, self.layout.execution.expert)

    @cached_property
    def shapes(self) -> Weights:
        return self.model.trained(self.all_shapes)

    @cached_property
    def frozen_shapes(self) -> Frozen:
        base = self.model.base(self.all_shapes, self.uses_reference)
        teacher = self.sharded_teacher
        # All of a teacher is frozen, as all of a reference model is.
        return Frozen(base, teacher.model.base(teacher.all_shapes, is_reference=True) if teacher else None)

    @cached_property
    def sharded_teacher(self) -> "ShardedModel | None":
        if self.teacher is None:
            return None
        return ShardedModel(self.teacher.model, self.teacher.layout.following(self.layout), split_all=self.split_all)

    @property
    def uses_reference(self) -> bool:
        return bool(self.objective and self.objective.uses_reference)

    def under(self, remat: Remat) -> "ShardedModel":
        """Changes only the remat policy, so the same batches and the same state serve both."""
        return replace(self, layout=replace(self.layout, execution=self.layout.execution.under(remat)))

    def on_each_device(
        self, function: OnDevice[Result], out_specs: Any, weights: Weights, batch: Batch, frozen: Frozen
    ) -> Result:
        mesh = self.layout.mesh
        if mesh.empty:
            return function(weights, batch, frozen)
        # JAX gives the residuals of a nested `shard_map` shardings that do not lower, so keep none.
        if mesh.manual_axes:
            function = jax.checkpoint(function)
        return jax.shard_map(
            function,
            mesh=mesh,
            in_specs=(self._specs(weights), self.layout.batch_spec, self._frozen_specs(frozen)),
            out_specs=out_specs,
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=False,  # JAX then sums no gradient inside, so that sum can wait until the last microbatch is done
        )(weights, batch, frozen)

    def forward(
        self, model: Decoder, weights: Weights, part: Batch, keep_state: KeepState | None = None
    ) -> tuple[Output, Batch]:
        """Runs on one device. It returns the model's output for this pipeline stage's rows, and those rows."""
        shards = as_shards(model, weights, self._specs(weights), self.layout)
        rows = rows_of_stage(part, self.layout.axes.pipeline)
        context = replace(ShardedContext.of(self.layout, rows, part, model.dtype), keep_state=keep_state)
        rows = without_order(rows)
        later_tokens = [each.tokens for each in rows.ahead]
        model = model.with_weights(shards)
        return model.forward(context, rows.tokens, rows.positions, later_tokens, rows.inputs_embeds), rows

    def embeddings(self, model: Decoder, weights: Weights, rows: Batch) -> Array:
        """Runs on one device, and returns the embeddings of its tokens."""
        shards = as_shards(model, weights, self._specs(weights), self.layout)
        context = ShardedContext.of(self.layout, rows, rows, model.dtype)
        return model.with_weights(shards).embeddings(context, rows.tokens.array)

    def scores(self, weights: Weights, batch: Batch, frozen: Frozen = Frozen()) -> Scores:
        """Returns each token's loss, in the order in which the layout holds the tokens."""

        def on_device(weights: Weights, batch: Batch, frozen: Frozen) -> Scores:
            def score(part: Batch) -> Scores:
                teacher_output, part = self._run_teacher(frozen, part)
                output, rows = self.forward(self.model, overlaid(frozen.base, weights), part)
                loss, labels = self._head_loss(output.head, rows, teacher_output)
                return token_scores(loss, output.hidden[0], output.head, labels)

            scores = _stack_over(score, *self.layout.split(batch._replace(ahead=())))
            return jax.tree.map(lambda x: lax.collapse(x, 0, 2), scores)

        return self.on_each_device(on_device, self.layout.score_spec, weights, batch, frozen)

    def objective_value(self, weights: Weights, batch: Batch, frozen: Frozen = Frozen()) -> StepMetrics:
        """Evaluates the `objective` with no backward pass."""

        def on_device(weights: Weights, batch: Batch, frozen: Frozen) -> StepMetrics:
            parts, count = self.layout.split(batch)
            found = self._log_probs_of_parts(self.model, overlaid(frozen.base, weights), parts, count)
            return self._evaluated(found, parts, self._reference(parts, count, frozen.base))[0]

        return self.on_each_device(on_device, P(), weights, batch, frozen)

    def log_probs(self, weights: Weights, batch: Batch, frozen: Frozen = Frozen()) -> LogProbs:
        """Returns what the `objective` would get, on every device."""

        def on_device(weights: Weights, batch: Batch, frozen: Frozen) -> LogProbs:
            parts, count = self.layout.split(batch)
            found = self._log_probs_of_parts(self.model, overlaid(frozen.base, weights), parts, count)
            rows = self._scored_rows(parts)
            return self._of_whole_step(LogProbs(found, rows.targets >= 0, rows.columns))

        return self.on_each_device(on_device, P(), weights, batch, frozen)

    def metrics_and_gradients(
        self, weights: Weights, batch: Batch, frozen: Frozen = Frozen()
    ) -> tuple[StepMetrics, Weights]:
        step = replace(self, layout=replace(self.layout, is_in_train_step=True))
        differentiate = step._differentiate_objective if self.objective else step._differentiate_mean_loss
        return self.on_each_device(differentiate, (P(), self._specs(weights)), weights, batch, frozen)

    def _differentiate_mean_loss(self, weights: Weights, batch: Batch, frozen: Frozen) -> tuple[StepMetrics, Weights]:
        # Every loss is divided by the whole step's count. A mean of the devices' means would depend on the layout.
        found = self._count([batch.segment_ids, batch.targets, *(each.targets for each in batch.ahead)], batch)
        tokens = jnp.maximum(found[0], 1)
        targets = jnp.maximum(found[1:], 1)
        # Dividing the loss would take a pass over the head's gradient, which `total_scores` has computed by then.
        # Dividing the gradients is fused with whatever reads them. A tensor group's devices hold the same tokens.
        divisor = targets[0].astype(jnp.float32) * self.layout.tensor

        def share_of_loss(
            weights: Weights, part: Batch, teacher_output: TeacherOutput | None
        ) -> tuple[Array, tuple[Scores, list[Array]]]:
            """The shares of all devices and microbatches add up to the loss times `divisor`."""
            output, rows = self.forward(self.model, overlaid(frozen.base, weights), part)
            loss, labels = self._head_loss(output.head, rows, teacher_output)
            # Distillation computes two models' logits, so it is worth gathering the targets to skip those of prompts.
            total = total_of_targets if teacher_output else total_scores
            first = total(loss, output.hidden[0], output.head, labels)
            later = [
                total_scores(cross_entropy, hidden, output.head, HeadLabels(ahead.targets, weights=rows.copies))
                for hidden, ahead in zip(output.hidden[1:], rows.ahead, strict=True)
            ]
            scores = jax.tree.map(lambda *x: jnp.stack(x), Scores(first.losses, jnp.zeros(()), {}), *later)
            scores = scores._replace(metrics=first.metrics)
            mtp_loss = sum(each.losses / count for each, count in zip(later, targets[1:], strict=True))
            others = self.loss_weights.mtp * mtp_loss / max(len(later), 1) + self._balancing_loss(output, tokens)
            return first.losses + targets[0] * others, (scores, [stats.counts for stats in output.router_stats])

        def differentiate(part: Batch) -> tuple[tuple[Scores, list[Array]], Weights]:
            teacher_output, part = self._run_teacher(frozen, part)
            gradients, sums = jax.grad(share_of_loss, has_aux=True)(weights, part, teacher_output)
            return sums, self._rounded(gradients)

        sums, gradients = _sum_over(differentiate, *self.layout.split(batch))
        gradients = jax.tree.map(lambda x: x * (1 / divisor), self._completed(gradients))
        scores, counts = lax.psum(sums, self._scoring_axes)
        means = {name: total / targets[0] for name, total in scores.metrics.items()}
        return StepMetrics(found[1:], scores.losses / targets, scores.hits / targets, counts, means), gradients

    def _run_teacher(self, frozen: Frozen, part: Batch) -> tuple[TeacherOutput | None, Batch]:
        """Runs the teacher, if there is one, and returns the part for the student's pass.

        The barrier makes the student wait, or the teacher could run while the student's activations fill the memory.
        """
        if not (teacher := self.sharded_teacher):
            return None, part
        assert frozen.teacher
        output, _ = teacher.forward(teacher.model, frozen.teacher, part)
        return lax.optimization_barrier((TeacherOutput(output.hidden[0], output.head), part))

    def _head_loss(self, head: Head, rows: Batch, teacher_output: TeacherOutput | None) -> tuple[HeadLoss, HeadLabels]:
        labels = HeadLabels(rows.targets, weights=rows.copies)
        if not (self.teacher and teacher_output):
            return cross_entropy, labels
        return self.teacher.loss(teacher_output.head, head), labels._replace(extras=teacher_output.hidden)

    def _differentiate_objective(self, weights: Weights, batch: Batch, frozen: Frozen) -> tuple[StepMetrics, Weights]:
        parts, count = self.layout.split(batch)
        tokens = jnp.maximum(self._count([batch.segment_ids], batch)[0], 1)

        def forward(part: Batch) -> tuple[Array, Callable[[Array], tuple[list[Array], Weights]]]:
            """Returns the part's log-probabilities, and the backward pass from their cotangents."""

            def results(weights: Weights) -> tuple[Any, Any]:
                output, rows = self.forward(self.model, overlaid(frozen.base, weights), part)
                balancing_loss = jnp.float32(self._balancing_loss(output, tokens))
                return (self._log_probs(output, rows), balancing_loss), [stats.counts for stats in output.router_stats]

            (found, _), pull_back, counts = jax.vjp(results, weights, has_aux=True)

            def backward(cotangents: Array) -> tuple[list[Array], Weights]:
                share = jnp.float32(1 / self.layout.tensor)  # a tensor group's devices hold the same tokens
                (gradients,) = pull_back((share * cotangents, share))
                return counts, self._rounded(gradients)

            return found, backward

        def both_passes(part_and_cotangents: tuple[Batch, Array]) -> tuple[list[Array], Weights]:
            part, cotangents = part_and_cotangents
            _, backward = forward(part)
            return backward(cotangents)

        def passes_of_a_sum(numbered: tuple[Array, Batch, Array | None]) -> tuple[tuple[list[Array], Weights], Array]:
            """It also returns the log-probabilities in their place among zeros, for the whole step's metrics."""
            number, part, reference = numbered
            found, backward = forward(part)
            rows = without_order(rows_of_stage(part, self.layout.axes.pipeline))
            _, slopes = self._value_and_slopes(jax.tree.map(jnp.ravel, self._entries(found, rows, reference)))
            in_place = jnp.zeros((room, *found.shape), found.dtype).at[number].set(found)
            return backward(slopes.reshape(found.shape)), in_place

        room = len(parts.tokens.array)
        reference = self._reference(parts, count, frozen.base)
        if room == 1:
            found, backward = forward(_part(parts, 0))
            metrics, cotangents = self._evaluated(found[None], parts, reference)
            counts, gradients = backward(cotangents[0])
        elif isinstance(self.objective, SumOverTokens):
            (counts, gradients), found = _sum_over(passes_of_a_sum, (jnp.arange(room), parts, reference), count)
            metrics, _ = self._evaluated(found, parts, reference)
        else:
            found = self._log_probs_of_parts(self.model, overlaid(frozen.base, weights), parts, count)
            metrics, cotangents = self._evaluated(found, parts, reference)
            counts, gradients = _sum_over(both_passes, (parts, cotangents), count)
        return metrics._replace(counts=lax.psum(counts, self._scoring_axes)), self._completed(gradients)

    def _reference(self, parts: Batch, count: Count, base: Weights | None) -> Array | None:
        if not self.uses_reference:
            return None
        at_start = Decoder.blank(self.model.architecture, self.model.dtype, lora=self.model.lora_at_start)
        return self._log_probs_of_parts(at_start, base or {}, parts, count)

    def _evaluated(self, found: Array, parts: Batch, reference: Array | None) -> tuple[StepMetrics, Array]:
        """Evaluates the objective on the whole step, and returns its derivative for this device's `found` too."""
        entries = self._of_whole_step(self._entries(found, self._scored_rows(parts), reference))
        totals, slopes = self._value_and_slopes(entries)
        return totals, slopes.reshape(-1, *found.shape)[lax.axis_index(self._scoring_axes)]

    def _entries(self, found: Array, rows: Batch, reference: Array | None) -> _Entries:
        assert self.objective
        columns = {name: rows.columns[name] for name in self.objective.columns}
        return _Entries(found, rows.targets >= 0, columns, reference, rows.samples)

    def _value_and_slopes(self, entries: _Entries) -> tuple[StepMetrics, Array]:
        """Takes flat arrays, and returns the objective's derivative for each of them too."""
        assert self.objective
        slots = sample_slots(self.layout.seq_len) * ceil_div(entries.log_probs.size, self.layout.seq_len)
        targets = Targets(entries.is_target, entries.columns, entries.reference, entries.samples, slots)
        differentiate = jax.value_and_grad(partial(evaluate, self.objective), has_aux=True)
        (loss, metrics), slopes = differentiate(entries.log_probs, targets)
        totals = StepMetrics(
            targets=targets.is_target.sum()[None],
            losses=loss[None],
            acceptance=jnp.zeros(1),
            counts=[],
            objective_metrics=metrics,
            samples=targets.is_sample.sum(),
        )
        return totals, jnp.where(targets.is_target, slopes, 0)

    def _scored_rows(self, parts: Batch) -> Batch:
        return without_order(jax.vmap(partial(rows_of_stage, axis=self.layout.axes.pipeline))(parts))

    def _of_whole_step(self, local: Tree) -> Tree:
        return jax.tree.map(lambda x: lax.all_gather(x.ravel(), self._scoring_axes, tiled=True), local)

    def _log_probs_of_parts(self, model: Decoder, weights: Weights, parts: Batch, count: Count) -> Array:
        return _stack_over(lambda part: self._log_probs(*self.forward(model, weights, part)), parts, count)

    def _log_probs(self, output: Output, rows: Batch) -> Array:
        assert self.objective
        return log_probs(output.hidden[0], replace(output.head, temperature=self.objective.temperature), rows.targets)

    def _balancing_loss(self, output: Output, tokens: Array) -> Array:
        total = sum(stats.balancing_loss.sum() for stats in output.router_stats)
        return self.loss_weights.balancing * total / tokens / max(self.model.architecture.expert_layers, 1)

    def _rounded(self, gradients: Weights) -> Weights:
        return jax.tree.map(lambda x: x.astype(self.layout.execution.gradient_dtype), gradients)

    def _completed(self, gradients: Weights) -> Weights:
        """Sums one device's gradients with those of the devices that store the same shards, and widens them."""
        return jax.tree.map(lambda x: x.astype(jnp.float32), summed_over_copies(gradients, self._specs(gradients)))

    def _specs(self, weights: Weights) -> Weights:
        return jax.tree.map(lambda x: x.sharding.spec, like(self.all_shapes, weights))

    def _frozen_specs(self, frozen: Frozen) -> Frozen:
        base = self._specs(frozen.base) if frozen.base else None
        teacher = self.sharded_teacher
        return Frozen(base, teacher._specs(teacher.all_shapes) if teacher else None)

    def _count(self, labels: list[Ordered], batch: Batch) -> Array:
        return lax.psum(jnp.stack([count_real(x, batch) for x in labels]), self.layout.axes.pool)

    @property
    def _scoring_axes(self) -> tuple[str, ...]:
        """The axes along which devices score different tokens."""
        return self.layout.axes.pool + self.layout.axes.pipeline


def count_real(label: Ordered, batch: Batch) -> Array:
    """Counts the entries that are not negative. A shared token counts once for each of its documents."""
    return jnp.sum(label.array >= 0 if batch.tree is None else jnp.where(label.array >= 0, batch.copies.array, 0))


def _sum_over(function: Callable[[Tree], Result], parts: Tree, count: Count) -> Result:
    """Sums the function's results over the first `count` parts."""
    if len(jax.tree.leaves(parts)[0]) == 1:
        return function(_part(parts, 0))
    function = jax.jit(function, inline=True)  # the loop then reuses the trace that finds the results' shapes
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function, _part(parts, 0)))
    return lax.fori_loop(0, count, lambda index, total: added(total, function(_part(parts, index))), zeros)


def _stack_over(function: Callable[[Batch], Result], parts: Batch, count: Count) -> Result:
    """Stacks the function's results for the first `count` parts, and zeros for the others."""
    function = jax.jit(function, inline=True)

    def add_part(index: Array, results: Result) -> Result:
        return jax.tree.map(lambda x, result: x.at[index].set(result), results, function(_part(parts, index)))

    shapes = jax.eval_shape(function, _part(parts, 0))
    zeros = jax.tree.map(lambda x: jnp.zeros((len(parts.tokens.array), *x.shape), x.dtype), shapes)
    return lax.fori_loop(0, count, add_part, zeros)


def _part(parts: Tree, index: Count) -> Tree:
    return jax.tree.map(lambda x: x[index], parts)
