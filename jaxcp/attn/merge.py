"""Combines attention over several disjoint sets of keys into attention over all of them.

lse = log(sum over parts of exp(lse_i))
out = sum over parts of exp(lse_i - lse) * out_i
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcp._arrays import nan_unless, usual_promotion
from jaxcp.attn.checks import check_kind
from jaxcp.attn.kernels.contract import AttentionOutput
from jaxcp.attn.orders import are_ordered, orders_agree


@usual_promotion()
def merge_attention(parts: Sequence[tuple[Any, Any]]) -> tuple[Any, Any]:
    """Merges the results of attention over disjoint sets of keys. It is differentiable.

    Args:
        parts: Pairs of `(out, lse)` for the same queries, as `attention` returns them with `return_lse=True`. `out` is
            `[..., value_dim]` and `lse` is `[...]`. They may all be `Ordered`. A part's `lse` includes its `sinks`, so
            only one part may have sinks. Every query must see a key in that part, or else its sink is lost.

    Returns:
        `(out, lse)` over all those keys. `out` has the type of the first part's, and `lse` is float32. A query that
        sees no key in any part gives zeros and `-inf`.
    """
    is_list = isinstance(parts, list | tuple) and len(parts) > 0
    if not is_list or not all(isinstance(part, list | tuple) and len(part) == 2 for part in parts):
        raise TypeError("parts must be a list of one or more (out, lse) pairs; get each with return_lse=True.")
    given = {
        f"parts[{i}]'s {name}": x for i, part in enumerate(parts) for name, x in zip(("out", "lse"), part, strict=True)
    }
    is_ordered = are_ordered(given)
    arrays = [x.array if is_ordered else x for x in given.values()]
    for index, (name, x) in enumerate(zip(given, arrays, strict=True)):
        check_kind(name, x, np.floating, "get it from attention with return_lse=True")
        if x.shape != (wanted := arrays[0].shape[: -1 if index % 2 else None]):
            raise ValueError(
                f"{name} has shape {x.shape}, but must be {wanted}; every out must have the first one's shape, and "
                "every lse that shape without its last axis."
            )
    outs, lses = (jnp.stack([jnp.asarray(x, jnp.float32) for x in arrays[side::2]]) for side in range(2))
    out, lse = merged(AttentionOutput(outs, lses), axis=0)
    out = out.astype(arrays[0].dtype)
    if not is_ordered:
        return out, lse
    is_valid, first = orders_agree(given), parts[0][0]
    return first.with_array(nan_unless(is_valid, out)), first.with_array(nan_unless(is_valid, lse))


def merged(parts: AttentionOutput, axis: int) -> AttentionOutput:
    """Merges float32 results that are stacked along `axis`. The output of a part that saw no key is never used."""
    peak = lax.stop_gradient(parts.lse.max(axis, keepdims=True))
    peak = jnp.where(jnp.isneginf(peak), 0, peak)
    weights = jnp.exp(parts.lse - peak)
    total = weights.sum(axis)
    divisor = jnp.where(total == 0, 1, total)
    out = (jnp.where(jnp.isneginf(parts.lse)[..., None], 0, parts.out) * weights[..., None]).sum(axis)
    return AttentionOutput(
        out / divisor[..., None], jnp.where(total == 0, -jnp.inf, peak.squeeze(axis) + jnp.log(divisor))
    )
