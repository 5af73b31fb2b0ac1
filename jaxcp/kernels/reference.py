"""Dense attention in float32: the definition that kernels and strategies are held to."""

import jax.numpy as jnp
from jax import lax

from jaxcp.kernels.contract import Attended, Keys, Queries, Scoring
from jaxcp.mask import Labels


def dense_attention(queries: Queries, keys: Keys, scoring: Scoring) -> Attended:
    """Builds the whole score matrix, and leaves the gradients to JAX."""
    group = queries.q.shape[2] // keys.k.shape[2]
    q = queries.q.astype(jnp.float32)
    k, v = (jnp.repeat(x.astype(jnp.float32), group, axis=2) for x in (keys.k, keys.v))

    logits = scoring.scale * jnp.einsum("bqhd,bkhd->bqhk", q, k, precision="highest")
    if scoring.soft_cap is not None:
        logits = scoring.soft_cap * jnp.tanh(logits / scoring.soft_cap)
    visible = scoring.mask.visible(
        Labels(*(label[:, :, None, None] for label in queries.labels)),
        Labels(*(label[:, None, None, :] for label in keys.labels)),
    )
    sees_any = visible.any(-1, keepdims=True)

    logits = jnp.where(visible, logits, -jnp.inf)
    peak = lax.stop_gradient(jnp.where(sees_any, logits.max(-1, keepdims=True), 0))
    weights = jnp.exp(logits - peak)
    total = jnp.where(sees_any, weights.sum(-1, keepdims=True), 1)
    out = jnp.einsum("bqhk,bkhd->bqhd", weights / total, v, precision="highest")
    return Attended(out, jnp.where(sees_any, peak + jnp.log(total), -jnp.inf)[..., 0])
