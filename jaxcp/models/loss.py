"""The head and its cross-entropy, a chunk of tokens at a time, so that the logits never exist whole."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import ceil_div, pad_to_multiple
from jaxcp._shapes import Float, Int

MAX_CHUNK = 1024


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Head:
    matrix: Any  # [vocab, width]
    soft_cap: float | None = field(default=None, metadata={"static": True})
    axis: str | None = field(default=None, metadata={"static": True})  # of the devices that split the vocabulary

    def logits(self, hidden: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        x = jnp.einsum("...w,vw->...v", hidden, self.matrix.astype(hidden.dtype), preferred_element_type=jnp.float32)
        return x if self.soft_cap is None else self.soft_cap * jnp.tanh(x / self.soft_cap)


class Scores(NamedTuple):
    """`[batch, seq]` each, and zero where the target is negative."""

    losses: Any  # in nats
    hits: Any  # whether the target is the likeliest token


def token_scores(hidden: Float[Array, "batch seq width"], head: Head, targets: Int[Array, "batch seq"]) -> Scores:
    """Of one device's tokens."""
    scores = lax.map(lambda chunk: _scores(head, *chunk), _chunks(hidden, targets))
    return jax.tree.map(lambda x: x.ravel()[: targets.size].reshape(targets.shape), scores)


def total_scores(hidden: Float[Array, "batch seq width"], head: Head, targets: Int[Array, "batch seq"]) -> Scores:
    """The sums of `token_scores`, in float32. The loss has a gradient."""
    return _total(head, *_chunks(hidden, targets))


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
        return jnp.where(targets < 0, 0, lse - _of_targets(logits, targets))
    own = targets - lax.axis_index(axis) * size
    of_own = jnp.where((own >= 0) & (own < size), _of_targets(logits, own), 0)
    lses, of_targets = lax.all_gather(jnp.stack([lse, of_own]), axis, axis=1)  # two numbers for each token
    return jnp.where(targets < 0, 0, jax.nn.logsumexp(lses, axis=0) - of_targets.sum(0))


@jax.custom_jvp
def _of_targets(logits: Array, targets: Array) -> Array:
    return jnp.take_along_axis(logits, targets[:, None], axis=-1, mode="clip")[:, 0]


@_of_targets.defjvp
def _of_targets_by_mask(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """A mask fuses into the softmax's gradient, where a gather's would be a scatter into zeros of the logits' size."""
    logits, targets = primals
    is_target = targets[:, None] == jnp.arange(logits.shape[-1])
    return _of_targets(logits, targets), jnp.sum(tangents[0], axis=-1, where=is_target)


def _scores(head: Head, hidden: Array, targets: Array) -> Scores:
    logits = head.logits(hidden)
    hits = _likeliest(lax.stop_gradient(logits), head.axis) == targets
    return Scores(_cross_entropy(logits, targets, head.axis), hits)


def _summed(scores: Scores) -> Scores:
    return Scores(*(x.sum().astype(jnp.float32) for x in scores))


@jax.custom_vjp
def _total(head: Head, hidden: Array, targets: Array) -> Scores:
    return _summed(lax.map(lambda chunk: _summed(_scores(head, *chunk)), (hidden, targets)))


def _total_and_gradients(head: Head, hidden: Array, targets: Array) -> tuple[Scores, Any]:
    """A sum's gradients are known up to a factor, so each chunk's are taken while its logits are there."""
    differentiate = jax.value_and_grad(lambda *inputs: tuple(_summed(_scores(*inputs))), (0, 1), has_aux=True)

    def add_chunk(of_head: Head, chunk: tuple[Array, Array]) -> tuple[Head, Any]:
        total, (share, of_hidden) = differentiate(head, *chunk)
        return jax.tree.map(jnp.add, of_head, share), (Scores(*total), of_hidden)

    of_head, (totals, of_hidden) = lax.scan(add_chunk, jax.tree.map(jnp.zeros_like, head), (hidden, targets))
    return _summed(totals), (of_head, of_hidden, None)


def _scaled(gradients: Any, factors: Scores) -> Any:
    return jax.tree.map(lambda x: (factors.losses * x).astype(x.dtype), gradients)


_total.defvjp(_total_and_gradients, _scaled)
