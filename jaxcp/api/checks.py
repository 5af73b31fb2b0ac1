"""Checks arguments before anything compiles. Each message gives the value, the rule and the remedy."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp.kernels.contract import Scoring
from jaxcp.mask import Mask

_FLOAT_TYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
_INT32 = np.iinfo(np.int32)


def check_qkv(q: Any, k: Any, v: Any) -> None:
    for name, x in zip("qkv", (q, k, v), strict=True):
        if not isinstance(x, Array | np.ndarray):
            raise TypeError(f"{name} is a {type(x).__name__}, but must be an array; use jnp.asarray({name}).")
        if x.ndim != 4 or 0 in x.shape:
            raise ValueError(
                f"{name} has shape {x.shape}, but must be [batch, seq, heads, dim] with no empty axis; "
                "reshape it, with a batch of 1 for a single sequence."
            )
        if x.dtype not in _FLOAT_TYPES:
            raise TypeError(
                f"{name} has type {x.dtype}, but must be float32, bfloat16 or float16; convert it with astype."
            )
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v have types {q.dtype}, {k.dtype} and {v.dtype}, but must share one; convert with astype."
        )
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"k has shape {k.shape} and v {v.shape}, but they may differ only in the last axis; "
            "pass both as [batch, seq, key_heads, dim]."
        )
    if q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise ValueError(
            f"q has shape {q.shape} and k {k.shape}, but their batch and dim must be equal; "
            "pass both as [batch, seq, heads, dim]."
        )
    if (heads := q.shape[2]) % k.shape[2]:
        divisors = [count for count in range(1, heads + 1) if heads % count == 0]
        raise ValueError(
            f"{k.shape[2]} key heads do not divide the {heads} query heads; use one of {divisors}, "
            "and check that the axes are [batch, seq, heads, dim]."
        )


def checked_segments(segment_ids: Any, q: Array, k: Array) -> tuple[Array, Array] | None:
    """The queries' and the keys' ids."""
    if segment_ids is None:
        return None
    is_pair = isinstance(segment_ids, tuple | list) and len(segment_ids) == 2
    query_ids, key_ids = segment_ids if is_pair else (segment_ids, segment_ids)
    return _checked_ids(query_ids, "q", q), _checked_ids(key_ids, "k", k)


def _checked_ids(ids: Any, name: str, x: Array) -> Array:
    if not isinstance(ids, Array | np.ndarray):
        raise TypeError(
            f"segment_ids holds a {type(ids).__name__}, but must be an array or a (query, key) pair of arrays; "
            "use jnp.asarray."
        )
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"segment_ids has type {ids.dtype}, but must be integers; number the documents, with -1 for padding."
        )
    if ids.shape != x.shape[:2]:
        raise ValueError(
            f"segment_ids has shape {ids.shape}, but must be [batch, seq] = {x.shape[:2]}, as {name} is; "
            "give one id per token, or a (query, key) pair if their lengths differ."
        )
    if not np.can_cast(ids.dtype, np.int32) and not isinstance(ids, jax.core.Tracer):
        for extreme in (int(ids.min()), int(ids.max())):
            if not _INT32.min <= extreme <= _INT32.max:
                raise ValueError(f"segment_ids holds {extreme}, but must fit int32; number the documents from 0.")
    return jnp.asarray(ids, jnp.int32)


def checked_scoring(head_dim: int, is_causal: Any, scale: Any, window: Any, soft_cap: Any) -> Scoring:
    if not isinstance(is_causal, bool | np.bool_):
        raise TypeError(f"is_causal={is_causal!r} must be True or False; under jit, make it a static argument.")
    left, right = _checked_window(window)
    scale = head_dim**-0.5 if scale is None else _checked_number("scale", scale)
    if soft_cap is not None and (soft_cap := _checked_number("logits_soft_cap", soft_cap)) <= 0:
        raise ValueError(f"logits_soft_cap={soft_cap} must be above 0; pass None for no cap.")
    return Scoring(Mask(left, 0 if is_causal else right), scale, soft_cap)


def _checked_number(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is a traced value, but must be known when compiling; compute it in Python, as in "
            "dim ** -0.5. For a learned scale, multiply q by it."
        )
    if isinstance(value, bool | str) or np.ndim(value) or not hasattr(value, "__float__"):
        raise TypeError(f"{name}={value!r} must be one number; pass a float, or None for the default.")
    if not math.isfinite(value):
        raise ValueError(f"{name}={value} must be finite; pass None for the default.")
    return float(value)


def _checked_window(window: Any) -> tuple[int | None, int | None]:
    sides = window if isinstance(window, tuple | list) else (window, window)
    advice = "pass (left, right), each a whole number from 0 on, or None for no limit on that side"
    try:
        left, right = (None if side is None else min(operator.index(side), _INT32.max) for side in sides)
    except (TypeError, ValueError):
        raise TypeError(f"local_window_size={window!r} is not a pair of static integers; {advice}.") from None
    if min(left or 0, right or 0) < 0:
        raise ValueError(f"local_window_size={window!r} has a negative reach; {advice}.")
    return left, right
