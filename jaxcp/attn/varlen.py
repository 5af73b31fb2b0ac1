"""Attention over documents laid end to end, with their boundaries given as cumulative lengths."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp._arrays import usual_promotion
from jaxcp._shapes import Float, Int
from jaxcp.attn.api import operands, ranges_of, tokens_of
from jaxcp.attn.checks import check_qkv, explaining_other_devices, options_for
from jaxcp.attn.masks import PADDING
from jaxcp.attn.plan import RowInfo, make_plan
from jaxcp.attn.run import TokenInfo, run


@explaining_other_devices()
@usual_promotion()
def varlen_attention(
    q: Float[Array, "queries heads dim"],
    k: Float[Array, "keys kv_heads dim"],
    v: Float[Array, "keys kv_heads value_dim"],
    cu_seqlens_q: Int[Array, " documents+1"],
    cu_seqlens_k: Int[Array, " documents+1"] | None = None,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    **options: Any,
) -> Any:
    """Computes `attention` within each document. It takes the same keyword arguments, with these differences.

    It refuses `segment_ids` and the two `*_seq_lengths`. The ends of a range are `[tokens]` or `[1, tokens]`, and count
    over the whole sequence.

    Args:
        q: `[tokens, heads, dim]`, with no batch axis. Neither have k, v, the output and the log-sum-exp.
        cu_seqlens_q: 0, and then where each document ends. Tokens past the last are padding, and a repeated
            boundary is an empty document. They count over the whole sequence, also inside a `shard_map`.
        cu_seqlens_k: The keys' boundaries, by default the queries'. Each document's queries and keys align at
            their ends. Leave it out if it equals `cu_seqlens_q`. Under `jit` the two cannot be compared, so the
            halo strategy would fetch all keys.
        max_seqlen_q: A static bound on one document's queries. It changes no result, and lets `"halo"` and
            `"auto"` fetch only the keys that are that near.
        max_seqlen_k: The same for the keys.

    Boundaries that are out of order or break a bound raise an error. Where they are traced and so cannot be
    read, they make every output NaN.
    """
    shared = options_for(
        "varlen_attention", options, without=("segment_ids", "query_seq_lengths", "key_value_seq_lengths")
    )
    for name, x in zip("qkv", (q, k, v), strict=True):
        if not isinstance(x, Array | np.ndarray) or x.ndim != 3:
            raise ValueError(
                f"{name} has shape {getattr(x, 'shape', None)}, but must be an array of [tokens, heads, dim]; "
                "for a batch of rows, use attention."
            )
    q, k, v = q[None], k[None], v[None]
    check_qkv(q, k, v)
    bounds = _checked_bound("max_seqlen_q", max_seqlen_q), _checked_bound("max_seqlen_k", max_seqlen_k)
    drifts = cu_seqlens_k is not None and not _known_to_be_equal(cu_seqlens_q, cu_seqlens_k)
    known = [bound for bound in bounds if bound is not None]
    longest = (max if drifts else min)(known, default=None)
    plan = make_plan(q, k, v, shared, RowInfo(longest_document=longest, drifts=drifts or q.shape[1] != k.shape[1]))

    query_ends, queries_fit = _checked_boundaries("q", cu_seqlens_q, plan.lengths[0], bounds[0])
    key_ends, keys_fit = _checked_boundaries("k", cu_seqlens_k if drifts else cu_seqlens_q, plan.lengths[1], bounds[1])
    if len(query_ends) != len(key_ends):
        raise ValueError(
            f"cu_seqlens_q has {len(query_ends)} documents and cu_seqlens_k {len(key_ends)}, but they must pair up; "
            "repeat a boundary for an empty one."
        )

    def tokens_in(x: Array, ends: Array, range_ends: dict[str, Any]) -> TokenInfo:
        found = jnp.searchsorted(ends, plan.placement.natural_indices(x.shape[1]), side="right")
        ids = jnp.where(found < len(ends), found, PADDING)[None]
        as_rows = {name: end[None] if getattr(end, "ndim", 0) == 1 else end for name, end in range_ends.items()}
        return tokens_of(x, None, as_rows)._replace(ids=ids, shifts=(key_ends - query_ends)[ids])

    tokens = map(tokens_in, (q, k), (query_ends, key_ends), ranges_of(shared))
    out, lse = run(plan, operands(plan, shared, q, k, v, *tokens).checked_by(queries_fit & keys_fit))
    return (out[0], lse[0]) if shared.return_lse else out[0]


def _known_to_be_equal(a: Any, b: Any) -> bool:
    return a is b or (not any(isinstance(x, jax.core.Tracer) for x in (a, b)) and np.array_equal(a, b))


def _checked_bound(name: str, bound: Any) -> int | None:
    if bound is None:
        return None
    if isinstance(bound, jax.core.Tracer) or not hasattr(bound, "__index__") or operator.index(bound) < 0:
        raise TypeError(f"{name}={bound!r} must be a whole number that is known when compiling; or leave it out.")
    return operator.index(bound)


def _checked_boundaries(side: str, given: Any, tokens: int, bound: int | None) -> tuple[Array, Any]:
    """Returns each document's end, and whether the boundaries are valid. Traced ones cannot raise an error."""
    name, is_traced = f"cu_seqlens_{side}", isinstance(given, jax.core.Tracer)
    boundaries: Any = given if is_traced else np.asarray(given)
    if boundaries.ndim != 1 or len(boundaries) < 2 or not jnp.issubdtype(boundaries.dtype, jnp.integer):
        raise ValueError(
            f"{name} is {boundaries.dtype} of shape {boundaries.shape}, but must be two or more integers; "
            "give 0, and then where each document ends."
        )
    starts, ends = boundaries[:-1], boundaries[1:]
    faults = {
        "does not start at 0; put a 0 first": starts[:1] != 0,
        "decreases; give cumulative lengths": ends < starts,
        f"passes the end of the {tokens} tokens; correct it": ends > tokens,
        f"is longer than max_seqlen_{side}={bound}; raise that or leave it out": (
            ends - starts > min(tokens, tokens if bound is None else bound)
        ),
    }
    if is_traced:
        return ends.astype(jnp.int32), ~jnp.concatenate(list(faults.values())).any()
    for fault, where in faults.items():
        if where.any():
            document = where.argmax()
            raise ValueError(f"{name}: document {document}, from {starts[document]} to {ends[document]}, {fault}.")
    return jnp.asarray(ends, jnp.int32), True
