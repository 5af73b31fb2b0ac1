"""Halo attention, for sliding windows: each chunk of the row fetches only the keys that its queries can reach.

With a window of w tokens, a device receives about w keys from its neighbours, however long the sequence is. It puts
them around its own keys and calls the kernel once. The gradient of a fetch is the opposite fetch, so JAX derives the
backward pass.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import rounded_like
from jaxcp.attn.kernels.contract import AttentionOutput, Keys, Queries
from jaxcp.attn.reshard import Chunks
from jaxcp.attn.strategies.base import Job
from jaxcp.attn.strategies.ring import ring


class Reach(NamedTuple):
    """How many keys query chunk i needs from before and from after key chunk i."""

    before: int
    after: int
    chunks_per_device: int  # 1 in contiguous order, and 2 in zigzag


def halo(job: Job, reach: Reach, queries: Queries, keys: Keys) -> AttentionOutput:
    chunks = Chunks(job.axis, reach.chunks_per_device)
    batch = len(queries.q)

    def as_rows(x: Array) -> Array:
        return chunks.as_rows(jnp.broadcast_to(x, (batch, *x.shape[1:])))

    if chunks.per_device > 1:  # each of zigzag's chunks becomes a row of its own, since their halos may overlap
        queries, keys = jax.tree.map(as_rows, (queries, keys))
    result = ring(job, lax.axis_size(job.axis), queries, _with_halos(job, reach, chunks, keys))  # each device alone
    return AttentionOutput(*(x.reshape(batch, -1, *x.shape[2:]) for x in result))


def _with_halos(job: Job, reach: Reach, chunks: Chunks, keys: Keys) -> Keys:
    length = keys.k.shape[1]
    # The keys are widened before they are sliced, so that the gradients of overlapping slices add up in float32.
    wide = jax.tree.map(lambda x: x.astype(jnp.float32) if x.ndim == 4 else x, keys)

    def fetch(hops: int) -> Keys:
        """Fetches the reachable part of the chunk that is `hops` later, or earlier if that is negative."""
        tokens = min(length, (reach.after if hops > 0 else reach.before) - (abs(hops) - 1) * length)
        start = length - tokens if hops < 0 else 0
        part = rounded_like(jax.tree.map(lambda x: x[:, start : start + tokens], wide), keys)
        if hops == 0:
            return part
        # Past the ends of the row a device receives zeros. The ids travel inverted, so a zero becomes -1, or padding.
        return _invert_ids(job.keys_moved(partial(chunks.from_before, hops=-hops), _invert_ids(part)))

    all_hops = range(-reach.before // length, 1 - -reach.after // length)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *map(fetch, all_hops))


def _invert_ids(keys: Keys) -> Keys:
    return keys._replace(labels=keys.labels._replace(segment=~keys.labels.segment))
