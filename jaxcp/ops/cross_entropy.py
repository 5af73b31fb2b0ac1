"""The output head and its cross-entropy, computed a chunk of tokens at a time, so that the logits never exist whole.

For each token, `logits = hidden @ matrix.T` and `loss = logsumexp(logits) - logits[target]`. Logits for all tokens
would take `[tokens, vocab]`, and a chunk takes at most `[1024, vocab]`. Training takes each chunk's gradients while its
logits are at hand, as Liger Kernel does (Hsu et al., arXiv 2410.10989), so no logits are computed twice. If tensor
parallelism splits the vocabulary, the devices exchange only a few numbers per token.
"""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp._arrays import ceil_div, pad_to_multiple
from jaxcp._shapes import Float, Int

MAX_CHUNK = 1024
_in_float32 = partial(jnp.einsum, preferred_element_type=jnp.float32)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Head:
    matrix: Any  # [vocab, width]
    soft_cap: float | None = field(default=None, metadata={"static": True})
    axis: str | None = field(default=None, metadata={"static": True})  # the mesh axis that splits the vocabulary
    temperature: float = field(default=1.0, metadata={"static": True})

    def logits(self, hidden: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        return self.logits_from(self.products(hidden))

    def products(self, hidden: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        return _in_float32("...w,vw->...v", hidden, self.matrix.astype(hidden.dtype))

    def logits_from(self, products: Array) -> Array:
        """The soft cap is part of the model, and a sampler divides what the model returns. So the cap comes first."""
        capped = products if self.soft_cap is None else self.soft_cap * jnp.tanh(products / self.soft_cap)
        return capped if self.temperature == 1 else capped / self.temperature

    def rounded(self, dtype: Any) -> "Head":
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


class Scores(NamedTuple):
    """Both arrays are `[batch, seq]`, and zero where the target is negative."""

    losses: Any  # in nats
    hits: Any  # whether the target is the likeliest token


def token_scores(hidden: Float[Array, "batch seq width"], head: Head, targets: Int[Array, "batch seq"]) -> Scores:
    """Scores each of one device's tokens."""
    scores = _chunks_scores(head, *_chunks(hidden, targets))
    return jax.tree.map(lambda x: x.ravel()[: targets.size].reshape(targets.shape), scores)


def total_scores(
    hidden: Float[Array, "batch seq width"], head: Head, targets: Int[Array, "batch seq"], copies: Array | None = None
) -> Scores:
    """Sums `token_scores` in float32, with each token counted `copies` times. The loss is differentiable."""
    return _total(head, *_chunks(hidden, targets), None if copies is None else _chunks(hidden, copies)[1].clip(0))


def _chunks(hidden: Array, targets: Array) -> tuple[Array, Array]:
    count = ceil_div(targets.size, MAX_CHUNK)

    def cut(x: Array, filler: int) -> Array:
        x = pad_to_multiple(x.reshape(targets.size, *x.shape[2:]), count, axis=0, value=filler)
        return x.reshape(count, -1, *x.shape[1:])

    return cut(hidden, 0), cut(targets, -1)


def _likeliest(logits: Array, axis: str | None) -> Array:
    if axis is None:
        return logits.argmax(-1)
    best = lax.all_gather(logits.max(-1), axis).argmax(0)
    return lax.psum(jnp.where(best == lax.axis_index(axis), best * logits.shape[-1] + logits.argmax(-1), 0), axis)


def _cross_entropy(logits: Array, targets: Array, axis: str | None) -> Array:
    lse, size = jax.nn.logsumexp(logits, axis=-1), logits.shape[-1]
    if axis is None:
        return jnp.where(targets < 0, 0, lse - _target_logits(logits, targets))
    own = targets - lax.axis_index(axis) * size
    own_logit = jnp.where((own >= 0) & (own < size), _target_logits(logits, own), 0)
    lses, target_logits = lax.all_gather(jnp.stack([lse, own_logit]), axis, axis=1)  # two numbers for each token
    return jnp.where(targets < 0, 0, jax.nn.logsumexp(lses, axis=0) - target_logits.sum(0))


@jax.custom_jvp
def _target_logits(logits: Array, targets: Array) -> Array:
    return jnp.take_along_axis(logits, targets[:, None], axis=-1, mode="clip")[:, 0]


@_target_logits.defjvp
def _target_logits_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Uses a mask, which XLA fuses with the softmax's gradient. A gather's gradient would be a large scatter."""
    logits, targets = primals
    is_target = targets[:, None] == jnp.arange(logits.shape[-1])
    return _target_logits(logits, targets), jnp.sum(tangents[0], axis=-1, where=is_target)


def chunk_scores(head: Head, products: Array, targets: Array) -> Scores:
    logits = head.logits_from(products)
    hits = _likeliest(lax.stop_gradient(logits), head.axis) == targets
    return Scores(_cross_entropy(logits, targets, head.axis), hits)


def _chunks_scores(head: Head, hidden: Array, targets: Array) -> Scores:
    rounded = head.rounded(hidden.dtype)
    return lax.map(lambda chunk: chunk_scores(rounded, rounded.products(chunk[0]), chunk[1]), (hidden, targets))


def _summed(scores: Scores, copies: Array | None = None) -> Scores:
    return Scores(*((x if copies is None else copies * x).sum().astype(jnp.float32) for x in scores))


@jax.custom_vjp
def _total(head: Head, hidden: Array, targets: Array, copies: Array | None) -> Scores:
    return _summed(_chunks_scores(head, hidden, targets), copies)


def _total_and_gradients(head: Head, hidden: Array, targets: Array, copies: Array | None) -> tuple[Scores, Any]:
    """Computes the gradients in the forward pass. The backward pass only multiplies them by its scalar cotangent."""
    rounded = head.rounded(hidden.dtype)

    def add_chunk(dmatrix: Array, chunk: tuple[Any, ...]) -> tuple[Array, Any]:
        total, dx, share = chunk_gradients(rounded, *chunk)
        return dmatrix + share, (total, dx)

    zeros = jnp.zeros_like(head.matrix, jnp.float32)
    dmatrix, (totals, dhidden) = lax.scan(add_chunk, zeros, (hidden, targets, copies))
    return _summed(totals), (replace(head, matrix=dmatrix.astype(head.matrix.dtype)), dhidden, None, None)


def chunk_gradients(head: Head, x: Array, targets: Array, weights: Array | None) -> tuple[Scores, Array, Array]:
    """Returns the weighted sums of one chunk's scores, and the loss's gradients for `x` and, in float32, the matrix."""
    differentiate = jax.value_and_grad(lambda y: tuple(_summed(chunk_scores(head, y, targets), weights)), has_aux=True)
    total, dproducts = differentiate(head.products(x))
    dproducts = dproducts.astype(x.dtype)  # or both products would be in float32, at a third of the rate
    dx = _in_float32("tv,vw->tw", dproducts, head.matrix).astype(x.dtype)
    return Scores(*total), dx, _in_float32("tv,tw->vw", dproducts, x)


def _scaled(gradients: Any, factors: Scores) -> Any:
    return jax.tree.map(lambda x: (factors.losses * x).astype(x.dtype), gradients)


_total.defvjp(_total_and_gradients, _scaled)
