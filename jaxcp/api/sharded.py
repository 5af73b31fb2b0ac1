"""Attention on whole arrays whose arguments have been checked."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import pad_to_multiple, vary_together
from jaxcp.api.placement import Placement
from jaxcp.kernels.contract import Attended, Kernel, Keys, Queries, Scoring
from jaxcp.layout import from_zigzag, to_zigzag
from jaxcp.mask import PADDING, Labels
from jaxcp.strategies.ring import ring


@dataclass(frozen=True)
class Plan:
    """All that is static about one call."""

    placement: Placement
    kernel: Kernel
    scoring: Scoring

    def map(self, attend: Callable[["Plan", Queries, Keys], Attended], queries: Queries, keys: Keys) -> Attended:
        keys = _share_key_heads(self.placement, keys)
        return self.placement.map(partial(attend, self), queries, keys, check_vma=not self.kernel.interpret)


@partial(jax.jit, static_argnames="plan")
def attend_in_any_order(plan: Plan, queries: Queries, keys: Keys) -> Attended:
    """Leaves the tokens where they are. The devices divide the length."""
    return plan.map(_attend_shard, queries, keys)


@partial(jax.jit, static_argnames="plan")
def attend_in_natural_order(plan: Plan, q: Array, k: Array, v: Array, segments: tuple[Array, Array] | None) -> Attended:
    """Takes any lengths, and balances a causal mask by going to zigzag order and back."""
    placement, length = plan.placement, q.shape[1]
    shards = placement.size(placement.seq)
    query_ids, key_ids = segments or (jnp.zeros(x.shape[:2], jnp.int32) for x in (q, k))
    queries = Queries(pad_to_multiple(q, shards), _labels(placement, query_ids, k.shape[1] - length))
    keys = Keys(pad_to_multiple(k, shards), pad_to_multiple(v, shards), _labels(placement, key_ids, 0))

    result = plan.map(_attend_balanced, queries, keys)
    if length % shards:  # such a length cannot stay split over an Explicit axis
        return Attended(*(replace(placement, seq=()).reshard(x)[:, :length] for x in result))
    return result


def _labels(placement: Placement, segment: Array, shift: int) -> Labels:
    """Labels tokens in natural order. `shift` aligns the last query with the last key."""
    place = lax.broadcasted_iota(jnp.int32, segment.shape, 1) + shift
    if placement.axis and not placement.seq:  # these arrays are one device's shards
        devices, device = lax.axis_size(placement.axis), lax.axis_index(placement.axis)
        place += device * segment.shape[1] + (devices - 1) * shift
    return Labels(segment, place).padded(placement.size(placement.seq))


def _share_key_heads(placement: Placement, keys: Keys) -> Keys:
    """Where devices split the query heads of one group, each needs the group's key head."""
    key_heads = keys.k.shape[2]
    copies = math.lcm(key_heads, placement.size(placement.heads)) // key_heads
    if copies == 1:
        return keys
    k, v = (jnp.repeat(replace(placement, heads=()).reshard(x), copies, axis=2) for x in (keys.k, keys.v))
    return Keys(k, v, keys.labels)


def _attend_balanced(plan: Plan, queries: Queries, keys: Keys) -> Attended:
    axis, length = plan.placement.axis, queries.q.shape[1]
    if plan.scoring.mask.right != 0 or lax.axis_size(axis) == 1:
        return _attend_shard(plan, queries, keys)

    def reorder(shard: Array) -> Array:
        filler = PADDING if jnp.issubdtype(shard.dtype, jnp.integer) else 0
        return to_zigzag(pad_to_multiple(shard, 2, value=filler), axis)

    result = _attend_shard(plan, *jax.tree.map(reorder, vary_together((queries, keys))))
    return Attended(*(from_zigzag(x, axis)[:, :length] for x in result))


def _attend_shard(plan: Plan, queries: Queries, keys: Keys) -> Attended:
    def without_padding(x: Array, labels: Labels) -> Array:
        # Padding may hold anything, and a weight of zero does not cancel a NaN.
        return jnp.where(labels.segment[..., None, None] < 0, 0, x)

    queries = queries._replace(q=without_padding(queries.q, queries.labels))
    keys = keys._replace(k=without_padding(keys.k, keys.labels), v=without_padding(keys.v, keys.labels))
    return ring(plan.placement.axis, plan.kernel, plan.scoring, *vary_together((queries, keys)))
