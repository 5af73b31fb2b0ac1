"""The output head, and any loss on its logits, computed a chunk of tokens at a time.

Logits for all tokens would take `[tokens, vocab]`, and a chunk takes at most `[2048, vocab]`. Training takes each
chunk's gradients while its logits are at hand, as Liger Kernel does (Hsu et al., arXiv 2410.10989), so no logits are
computed twice. A `HeadLoss` scores one chunk, and knows neither of the others nor of a split vocabulary.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxcp._arrays import added, ceil_div, pad_to_multiple, power_of_two_from, take_rows
from jaxcp._shapes import Float, Int
from jaxcp.ops.logsumexp import logsumexp

CHUNK = 1024
_LEAST_CHUNK = 128
PerToken = TypeVar("PerToken")
Total = TypeVar("Total")
_in_float32 = partial(jnp.einsum, preferred_element_type=jnp.float32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Head:
    matrix: Any  # [vocab, width]
    soft_cap: float | None = field(default=None, metadata={"static": True})
    axis: tuple[str, ...] = field(default=(), metadata={"static": True})  # the mesh axes that split the vocabulary
    temperature: float = field(default=1.0, metadata={"static": True})

    def logits(self, hidden: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        return self.logits_from(self.products(hidden))

    def whole_logits(self, hidden: Float[Array, "tokens width"]) -> Array:
        """Returns the logits of the whole vocabulary, even if it is split."""
        return lax.all_gather(self.logits(hidden), self.axis, axis=1, tiled=True)

    def products(self, hidden: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        return _in_float32("...w,vw->...v", hidden, self.matrix.astype(hidden.dtype))

    def logits_from(self, products: Array) -> Array:
        """The soft cap is part of the model, and a sampler divides what the model returns. So the cap comes first."""
        capped = products if self.soft_cap is None else self.soft_cap * jnp.tanh(products / self.soft_cap)
        return capped if self.temperature == 1 else capped / self.temperature

    def rounded(self, dtype: DTypeLike) -> "Head":
        """Converts the matrix once, so that each chunk does not have to."""
        return replace(self, matrix=self.matrix.astype(dtype))


def checked_temperature(temperature: Any) -> float:
    if isinstance(temperature, jax.core.Tracer):
        raise TypeError(
            "temperature is traced, but must be known when compiling; under jit, make it a static argument."
        )
    is_number = isinstance(temperature, Real | Array | np.ndarray) and not isinstance(temperature, bool)
    if not (is_number and np.ndim(temperature) == 0 and 0 < float(temperature) < math.inf):
        raise ValueError(
            f"temperature={temperature!r} must be a finite number above 0; pass the sampler's, or 1 if it was greedy."
        )
    return float(temperature)


class Logits(NamedTuple):
    """One chunk's logits, in float32. If `axis` splits the vocabulary, the methods exchange a few numbers per token."""

    values: Float[Array, "tokens vocab"]  # this device's part of the vocabulary
    axis: tuple[str, ...] = ()

    @property
    def ids(self) -> Int[Array, " vocab"]:
        """The token of each column."""
        size = self.values.shape[-1]
        return lax.axis_index(self.axis) * size + jnp.arange(size)

    def log_prob(self, targets: Int[Array, " tokens"]) -> Float[Array, " tokens"]:
        lse = logsumexp(self.values)
        if not self.axis:
            return _target_logits(self.values, targets) - lse
        size = self.values.shape[-1]
        columns = targets - lax.axis_index(self.axis) * size
        is_local = (columns >= 0) & (columns < size)
        target_logit = jnp.where(is_local, _target_logits(self.values, columns), 0)
        lses, target_logits = lax.all_gather(jnp.stack([lse, target_logit]), self.axis, axis=1)
        return target_logits.sum(0) - jax.nn.logsumexp(lses, axis=0)

    def logsumexp(self) -> Float[Array, " tokens"]:
        local = logsumexp(self.values)
        return jax.nn.logsumexp(lax.all_gather(local, self.axis), axis=0) if self.axis else local

    def log_softmax(self) -> Float[Array, "tokens vocab"]:
        return self.values - self.logsumexp()[:, None]

    def sum(self, terms: Float[Array, "tokens vocab"]) -> Float[Array, " tokens"]:
        """Sums an array of the shape of `values` over the whole vocabulary."""
        return lax.psum(terms.sum(-1), self.axis)

    def likeliest(self) -> Int[Array, " tokens"]:
        values = lax.stop_gradient(self.values)
        if not self.axis:
            return values.argmax(-1)
        device = lax.all_gather(values.max(-1), self.axis).argmax(0)
        token = device * values.shape[-1] + values.argmax(-1)
        return lax.psum(jnp.where(device == lax.axis_index(self.axis), token, 0), self.axis)


@jax.custom_jvp
def _target_logits(logits: Array, targets: Array) -> Array:
    return jnp.take_along_axis(logits, targets[:, None], axis=-1, mode="clip")[:, 0]


@_target_logits.defjvp
def _target_logits_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Uses a mask, which XLA fuses with the softmax's gradient. A gather's gradient would be a large scatter."""
    logits, targets = primals
    is_target = targets[:, None] == jnp.arange(logits.shape[-1])
    return _target_logits(logits, targets), jnp.sum(tangents[0], axis=-1, where=is_target)


class HeadLabels(NamedTuple):
    """What a loss knows of each token. Every array starts with `[batch, seq]`, or in a chunk with `[tokens]`."""

    targets: Array  # a token whose target is negative has no loss
    weights: Array | None = None  # how many times each token counts in a total
    extras: Any = None  # any pytree that the loss reads, such as a teacher's hidden states


class TokenLosses(NamedTuple):
    """Each array has one value for each token of a chunk."""

    losses: Array
    metrics: dict[str, Array]  # further figures, whose means a run logs


# It must be a pytree, such as a `Partial`, whose arrays get no gradient.
HeadLoss = Callable[[Logits, HeadLabels], TokenLosses]


@jax.tree_util.Partial
def cross_entropy(logits: Logits, labels: HeadLabels) -> TokenLosses:
    return TokenLosses(-logits.log_prob(labels.targets), {})


class Scores(NamedTuple):
    """All are zero for a token that has no target."""

    losses: Array
    hits: Array  # whether the target is the likeliest token
    metrics: dict[str, Array]


def token_scores(loss: HeadLoss, hidden: Float[Array, "batch seq width"], head: Head, labels: HeadLabels) -> Scores:
    """Scores each of one device's tokens. Those that have no target cost nothing."""
    rounded = head.rounded(hidden.dtype)

    def visit(x: Array, labels: HeadLabels) -> tuple[Scores, None]:
        return chunk_scores(loss, rounded, rounded.products(x), labels), None

    return _over_targets(visit, hidden, labels)[0]


def total_scores(loss: HeadLoss, hidden: Float[Array, "batch seq width"], head: Head, labels: HeadLabels) -> Scores:
    """Sums `token_scores` in float32. The loss is differentiable in `hidden` and `head`."""
    return _total(loss, head, *_in_chunks(hidden, labels, _training_chunk(hidden, head)))


def chunk_scores(loss: HeadLoss, head: Head, products: Array, labels: HeadLabels) -> Scores:
    logits = Logits(head.logits_from(products), head.axis)
    found = jax.tree.map(lambda x: jnp.where(labels.targets < 0, 0, x), loss(logits, labels))
    return Scores(found.losses, logits.likeliest() == labels.targets, found.metrics)


class ChunkGradients(NamedTuple):
    total: Scores
    hidden: Array
    matrix: Array  # in float32


def chunk_gradients(loss: HeadLoss, head: Head, hidden: Array, labels: HeadLabels) -> ChunkGradients:
    """Differentiates the weighted sum of one chunk's losses."""

    def total_loss(products: Array) -> tuple[Array, Scores]:
        total = _summed(chunk_scores(loss, head, products, labels), labels.weights)
        return total.losses, total

    dproducts, total = jax.grad(total_loss, has_aux=True)(head.products(hidden))
    dproducts = dproducts.astype(hidden.dtype)  # or both products would be in float32, at a third of the rate
    dhidden = _in_float32("tv,vw->tw", dproducts, head.matrix).astype(hidden.dtype)
    return ChunkGradients(total, dhidden, _in_float32("tv,tw->vw", dproducts, hidden))


def _training_chunk(hidden: Array, head: Head) -> int:
    """Returns the most tokens in a chunk whose gradients are taken.

    Each chunk reads and writes the head's float32 gradient, which on an H100 takes as long as the bfloat16 product that
    adds 1,024 tokens to it. So chunks are doubled for a head that is trained in mixed precision, if there are so many
    tokens that the logits are small beside the layers' activations. A frozen head has the type of the hidden states.
    """
    is_mixed = head.matrix.dtype.itemsize > hidden.dtype.itemsize
    return 2 * CHUNK if is_mixed and math.prod(hidden.shape[:2]) >= 16 * CHUNK else CHUNK


def _in_chunks(hidden: Array, labels: HeadLabels, largest: int) -> tuple[Array, HeadLabels]:
    count = ceil_div(labels.targets.size, largest)

    def cut(x: Array, filler: int = 0) -> Array:
        x = pad_to_multiple(lax.collapse(x, 0, 2), count, axis=0, value=filler)
        return x.reshape(count, -1, *x.shape[1:])

    return cut(hidden), jax.tree.map(cut, labels)._replace(targets=cut(labels.targets, -1))


def _summed(scores: Scores, weights: Array | None = None) -> Scores:
    return jax.tree.map(lambda x: (x if weights is None else weights * x).sum().astype(jnp.float32), scores)


@jax.custom_vjp
def _total(loss: HeadLoss, head: Head, hidden: Array, labels: HeadLabels) -> Scores:
    return _summed(token_scores(loss, hidden, head, labels), labels.weights)


def _total_and_gradients(loss: HeadLoss, head: Head, hidden: Array, labels: HeadLabels) -> tuple[Scores, Any]:
    """Computes the gradients in the forward pass. The backward pass only multiplies them by its scalar cotangent."""
    rounded = head.rounded(hidden.dtype)

    def add_chunk(dmatrix: Array, chunk: tuple[Array, HeadLabels]) -> tuple[Array, Any]:
        gradients = chunk_gradients(loss, rounded, *chunk)
        return dmatrix + gradients.matrix, (gradients.total, gradients.hidden)

    dmatrix, (totals, dhidden) = lax.scan(add_chunk, jnp.zeros_like(head.matrix, jnp.float32), (hidden, labels))
    return _summed(totals), (None, replace(head, matrix=dmatrix.astype(head.matrix.dtype)), dhidden, None)


def _scaled(gradients: Any, factors: Scores) -> Any:
    return jax.tree.map(lambda x: (factors.losses * x).astype(x.dtype), gradients)


_total.defvjp(_total_and_gradients, _scaled)


@jax.custom_vjp
def total_of_targets(loss: HeadLoss, hidden: Float[Array, "batch seq width"], head: Head, labels: HeadLabels) -> Scores:
    """Gives what `total_scores` gives. It gathers the tokens that have a target, so that the others cost nothing."""
    return _summed(token_scores(loss, hidden, head, labels), labels.weights)


def _with_gradients_of_targets(loss: HeadLoss, hidden: Array, head: Head, labels: HeadLabels) -> tuple[Scores, Any]:
    rounded = head.rounded(hidden.dtype)

    def visit(x: Array, labels: HeadLabels) -> tuple[Array, tuple[Scores, Array]]:
        gradients = chunk_gradients(loss, rounded, x, labels)
        return gradients.hidden, (gradients.total, gradients.matrix)

    dhidden, sums = _over_targets(visit, hidden, labels)
    total, dmatrix = sums
    return total, (None, dhidden, replace(head, matrix=dmatrix.astype(head.matrix.dtype)), None)


total_of_targets.defvjp(_with_gradients_of_targets, _scaled)


@jax.custom_vjp
def log_probs(hidden: Float[Array, "batch seq width"], head: Head, targets: Int[Array, "batch seq"]) -> Array:
    """Returns the log-probability of each of one device's targets, with a gradient for any cotangent.

    The tokens that have no target cost nothing. A loss such as DPO's knows each token's cotangent only once all chunks
    are done, so the backward pass computes each chunk's logits again.
    """
    return 0 - token_scores(cross_entropy, hidden, head, HeadLabels(targets)).losses  # a minus sign would give -0


def _log_prob_gradients(inputs: tuple[Array, Head, Array], cotangent: Array) -> tuple[Array, Head, None]:
    hidden, head, targets = inputs
    labels = HeadLabels(targets, weights=-cotangent)
    _, (_, dhidden, dhead, _) = _with_gradients_of_targets(cross_entropy, hidden, head, labels)
    return dhidden, dhead, None


log_probs.defvjp(lambda *inputs: (log_probs(*inputs), inputs), _log_prob_gradients)


def _over_targets(
    visit: Callable[[Array, HeadLabels], tuple[PerToken, Total]], hidden: Array, labels: HeadLabels
) -> tuple[PerToken, Total]:
    """Visits the tokens that have a target, a chunk at a time. The last chunk is filled up with indices past the end.

    It puts each visit's first result into its tokens' places among zeros, and sums the second results.
    """
    shape = labels.targets.shape
    count = labels.targets.size
    hidden, labels = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (hidden, labels))
    size = min(max(power_of_two_from(ceil_div(count, 8)), _LEAST_CHUNK), CHUNK, count)
    wanted = jnp.flatnonzero(labels.targets >= 0, size=size * ceil_div(count, size), fill_value=count)

    @partial(jax.jit, inline=True)  # the loop then reuses the trace that finds the results' shapes
    def results_of(indices: Array) -> tuple[PerToken, Total]:
        chunk = jax.tree.map(lambda x: take_rows(x, indices), labels)
        return visit(take_rows(hidden, indices), chunk._replace(targets=take_rows(labels.targets, indices, -1)))

    def add_chunk(number: Array, so_far: tuple[PerToken, Total]) -> tuple[PerToken, Total]:
        indices = lax.dynamic_slice_in_dim(wanted, number * size, size)
        per_token, total = results_of(indices)
        placed = jax.tree.map(lambda x, new: x.at[indices].set(new, mode="drop"), so_far[0], per_token)
        return placed, added(so_far[1], total)

    per_token, total = jax.eval_shape(results_of, wanted[:size])
    zeros = partial(jnp.zeros_like, hidden)  # under `shard_map`, they then vary over the same axes
    per_token = jax.tree.map(lambda x: zeros(x.dtype, (count, *x.shape[1:])), per_token)
    total = jax.tree.map(lambda x: zeros(x.dtype, x.shape), total)
    chunks = (jnp.sum(labels.targets >= 0) + size - 1) // size
    per_token, total = lax.fori_loop(0, chunks, add_chunk, (per_token, total))
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), per_token), total
