"""Cross-entropy, a chunk of tokens at a time, so that the logits never exist whole."""

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from jaxcp._arrays import ceil_div, pad_to_multiple, vary_together
from jaxcp._shapes import Float, Int
from jaxcp.models.sharding import spec

MAX_CHUNK = 1024


def logits_of(
    hidden: Float[Array, "*tokens width"], head: Float[Array, "vocab width"]
) -> Float[Array, "*tokens vocab"]:
    return jnp.einsum("...w,vw->...v", hidden, head.astype(hidden.dtype), preferred_element_type=jnp.float32)


def token_losses(
    hidden: Float[Array, "batch seq width"],
    head: Float[Array, "vocab width"],
    targets: Int[Array, "batch seq"],
) -> Float[Array, "batch seq"]:
    """Each token's loss in nats, and zero where its target is negative."""
    tokens = spec("batch", "seq")
    if not any(tokens):
        return _own_losses(hidden, head, targets)
    # Each device cuts its own tokens into chunks. A chunk of the whole sequence would lie on one device.
    return jax.shard_map(_own_losses, in_specs=(tokens, P(), tokens), out_specs=tokens)(hidden, head, targets)


def _own_losses(hidden: Array, head: Array, targets: Array) -> Array:
    # Done here, the head's gradient is summed over devices once and not once per chunk.
    hidden, head, targets = vary_together((hidden, head, targets))
    chunks = ceil_div(targets.size, MAX_CHUNK)

    def cut(x: Array) -> Array:
        x = pad_to_multiple(x.reshape(targets.size, *x.shape[2:]), chunks, axis=0)
        return x.reshape(chunks, -1, *x.shape[1:])

    @jax.checkpoint
    def chunk_losses(chunk: tuple[Array, Array]) -> Array:
        hidden, targets = chunk
        logits = logits_of(hidden, head)
        is_target = targets[:, None] == jnp.arange(len(head))
        losses = jax.nn.logsumexp(logits, axis=-1) - jnp.sum(logits, axis=-1, where=is_target)
        return jnp.where(targets < 0, 0, losses)

    return lax.map(chunk_losses, (cut(hidden), cut(targets))).ravel()[: targets.size].reshape(targets.shape)
