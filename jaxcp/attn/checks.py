"""Checks the arguments of the public functions before anything compiles.

Each message gives the value, the rule and the remedy.
"""

import contextlib
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp._arrays import divisors_of, is_known, to_host
from jaxcp.attn.kernels.contract import Scoring
from jaxcp.attn.masks import INVALID, Labels, Mask, mask_ranges


@dataclass(frozen=True)
class Options:
    """The keyword arguments that the public functions share. `attention` documents them."""

    mesh: Any = None
    axis: Any = "sequence"
    strategy: str = "auto"
    ulysses_size: int | None = None
    is_causal: bool = False
    scale: float | None = None
    local_window_size: Any = None
    segment_ids: Any = None
    key_range: Any = None
    query_range: Any = None
    query_seq_lengths: Any = None
    key_value_seq_lengths: Any = None
    bias: Any = None
    mask: Any = None
    alibi_slopes: Any = None
    sinks: Any = None
    logits_soft_cap: float | None = None
    dropout_rate: float = 0.0
    dropout_key: Any = None
    quantize: str | None = None
    return_lse: bool = False
    implementation: str | None = "auto"

    @property
    def has_ranges(self) -> bool:
        return bool(jax.tree.leaves((self.key_range, self.query_range)))

    @property
    def has_lengths(self) -> bool:
        return self.query_seq_lengths is not None or self.key_value_seq_lengths is not None


def options_for(function: str, given: dict[str, Any], *, without: tuple[str, ...] = ()) -> Options:
    known = [field.name for field in fields(Options) if field.name not in without]
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"{function} has no argument {unknown[0]!r}; it takes {', '.join(known)}.")
    return Options(**given)


_FLOAT_TYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
_KINDS: dict[type, str] = {np.floating: "floats", np.integer: "integers", np.bool_: "booleans"}
_INT32 = np.iinfo(np.int32)
_GOES_BY_INDICES = "goes by indices in the row, but in a tree and in block diffusion those are not distances"


def check_array(name: str, x: Any, axes: tuple[str, ...]) -> None:
    if not isinstance(x, Array | np.ndarray | jax.ShapeDtypeStruct):
        raise TypeError(f"{name} is a {type(x).__name__}, but must be an array; use jnp.asarray({name}).")
    if x.ndim != len(axes) or 0 in x.shape:
        raise ValueError(
            f"{name} has shape {x.shape}, but must be [{', '.join(axes)}] with no empty axis; "
            f"reshape it{', with a batch of 1 for a single sequence' if 'batch' in axes else ''}."
        )
    if x.dtype not in _FLOAT_TYPES:
        raise TypeError(f"{name} has type {x.dtype}, but must be float32, bfloat16 or float16; convert it with astype.")


def check_kind(name: str, x: Any, kind: type, remedy: str = "convert it with jnp.asarray") -> None:
    if not isinstance(x, Array | np.ndarray) or not jnp.issubdtype(x.dtype, kind):
        found = getattr(x, "dtype", type(x).__name__)
        raise TypeError(f"{name} is {found}, but must be an array of {_KINDS[kind]}; {remedy}.")


def check_qkv_types(q: Any, k: Any, v: Any) -> None:
    for name, x in zip("qkv", (q, k, v), strict=True):
        check_array(name, x, ("batch", "seq", "heads", "dim"))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            f"q, k and v have types {q.dtype}, {k.dtype} and {v.dtype}, but must share one; convert with astype."
        )


def check_qkv(q: Any, k: Any, v: Any) -> None:
    check_qkv_types(q, k, v)
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"k has shape {k.shape} and v {v.shape}, but they may differ only in the last axis; "
            "pass both as [batch, seq, kv_heads, dim]."
        )
    if q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise ValueError(
            f"q has shape {q.shape} and k {k.shape}, but their batch and dim must be equal; "
            "pass both as [batch, seq, heads, dim]."
        )
    if (heads := q.shape[2]) % k.shape[2]:
        raise ValueError(
            f"{k.shape[2]} KV heads do not divide the {heads} query heads; use one of {divisors_of(heads)}, "
            "and check that the axes are [batch, seq, heads, dim]."
        )


def checked_ids(ids: Any, shape: tuple[int, ...] | None) -> Any:
    """Returns the ids as int32. `shape` is the `[batch, seq]` that they must have, if that is known."""
    if not isinstance(ids, Array | np.ndarray):
        raise TypeError(
            f"segment_ids holds a {type(ids).__name__}, but must be an array or a (query, key) pair of arrays; "
            "use jnp.asarray."
        )
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"segment_ids has type {ids.dtype}, but must be integers; number the documents, with -1 for padding."
        )
    if ids.ndim != 2 or ids.size == 0 or ids.shape != (shape or ids.shape):
        raise ValueError(
            f"segment_ids has shape {ids.shape}, but must be [batch, seq]{f' = {shape}' if shape else ''}; "
            "give one id per token, or a (query, key) pair if their lengths differ."
        )
    check_ids_fit(ids)
    return ids.astype(np.int32)


def check_ids_fit(ids: Any) -> None:
    """Refuses ids that do not fit int32. Traced ids cannot be read here, so `with_ids_fitting` checks those."""
    if not np.can_cast(ids.dtype, np.int32) and not isinstance(ids, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            extremes = int(ids.min()), int(ids.max())
        for extreme in extremes:
            if not _INT32.min <= extreme <= _INT32.max:
                raise ValueError(f"segment_ids holds {extreme}, but must fit int32; number the documents from 0.")


def with_ids_fitting(is_valid: Any, *given: Any) -> Any:
    """Extends the run-time check `is_valid`, which may be None, by whether the traced ids in `given` fit int32."""
    for ids in jax.tree.leaves(given):
        if isinstance(ids, jax.core.Tracer) and not np.can_cast(ids.dtype, np.int32):
            fits = ids <= _INT32.max
            if jnp.issubdtype(ids.dtype, jnp.signedinteger):
                fits &= ids >= _INT32.min
            is_valid = all_valid(is_valid, fits.all())
    return is_valid


def all_valid(*checks: Any) -> Any:
    """Combines checks that are made while the program runs. None stands for no check."""
    made = [check for check in checks if check is not None]
    return reduce(operator.and_, made) if made else None


def clipped_to_int32(x: Any) -> Any:
    """Converts integers to int32. One that does not fit becomes the nearest that does, so it keeps its sign."""
    if np.can_cast(x.dtype, np.int32):
        return x.astype(np.int32)
    least = max(np.iinfo(x.dtype).min, _INT32.min)
    return x.clip(least, _INT32.max).astype(np.int32)


@contextlib.contextmanager
def explaining_other_devices() -> Iterator[None]:
    """Explains JAX's error about arrays that are committed to other devices.

    Under the caller's own `jit`, JAX raises that error later, where this cannot catch it.
    """
    try:
        yield
    except ValueError as error:
        if not str(error).startswith("Received incompatible devices"):
            raise
        raise ValueError(
            "an array is committed to other devices than the mesh's, but all must be on the mesh; move each with "
            "jax.device_put(x, jax.NamedSharding(mesh, jax.P())), or with a spec that splits its sequence axis."
        ) from error


def checked_mask(is_causal: Any, window: Any, *ranges: Any) -> Mask:
    """Refuses the options that contradict what the `ranges` say about their mask."""
    if not isinstance(is_causal, bool | np.bool_):
        raise TypeError(f"is_causal={is_causal!r} must be True or False; under jit, make it a static argument.")
    left, right = _checked_window(window)
    for meaning in mask_ranges(*ranges):
        if not meaning.is_causal and (is_causal or right == 0):
            option = "is_causal=True" if is_causal else f"local_window_size={window!r}"
            remedy = "leave is_causal out" if is_causal else "pass None as the window's right side"
            raise ValueError(f"{option} would hide the later tokens that this mask of jaxcp.masks shows; {remedy}.")
        if not meaning.indices_are_distances and (left, right) != (None, None):
            remedy = "pass window to masks.tree instead" if meaning.is_tree else "leave it out"
            raise ValueError(f"local_window_size={window!r} {_GOES_BY_INDICES}; {remedy}.")
    return Mask(left, 0 if is_causal else right)


def mask_is_valid(*ranges: Any) -> Any:
    """Refuses a mask that was made from bad input under `jit`. If it is traced, this returns whether it is valid."""
    stops = jax.tree.leaves([getattr(each.stop, "array", each.stop) for each in mask_ranges(*ranges)])
    if any((to_host(stop) == INVALID).any() for stop in stops if is_known(stop)):
        raise ValueError(
            "this mask of jaxcp.masks was made under jit from input that breaks its function's rules; make it outside "
            "jit to see which."
        )
    return all_valid(*((stop != INVALID).all() for stop in stops if not is_known(stop)))


def checked_scoring(options: Options, head_dim: int) -> Scoring:
    scale = head_dim**-0.5 if options.scale is None else checked_number("scale", options.scale)
    soft_cap = options.logits_soft_cap
    if soft_cap is not None and (soft_cap := checked_number("logits_soft_cap", soft_cap)) <= 0:
        raise ValueError(f"logits_soft_cap={soft_cap} must be above 0; pass None for no cap.")
    if not 0 <= (rate := checked_number("dropout_rate", options.dropout_rate)) < 1:
        raise ValueError(f"dropout_rate={rate} must be at least 0 and below 1; pass 0.0 for no dropout.")
    if not (options.quantize is None or (isinstance(options.quantize, str) and options.quantize == "fp8")):
        raise ValueError(f"quantize={options.quantize!r} is not a format; use 'fp8', or None.")
    ranges = options.key_range, options.query_range
    if options.alibi_slopes is not None and not all(each.indices_are_distances for each in mask_ranges(*ranges)):
        raise ValueError(f"alibi_slopes {_GOES_BY_INDICES}; pass a bias that you compute from the positions instead.")
    mask = checked_mask(options.is_causal, options.local_window_size, *ranges)
    return Scoring(mask, scale, soft_cap, rate, fp8=options.quantize is not None)


def checked_key(key: Any, rate: float) -> Array | None:
    if not rate:
        return None
    if isinstance(key, Array | np.ndarray) and key.dtype == np.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(jnp.asarray(key))
    if not (isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0):
        raise TypeError(f"dropout_rate={rate} needs one random key, not dropout_key={key!r}; pass jax.random.key(0).")
    return key


def checked_by_pair(name: str, x: Any, kind: type, shape: tuple[int, int, int, int]) -> Any:
    """Returns a bias or a dense mask with four axes."""
    if x is None:
        return None
    remedy = "pass booleans as mask, floats as bias, and the result of a function of jaxcp.masks as **keywords"
    check_kind(name, x, kind, remedy)
    if x.ndim > 4 or any(size not in (1, full) for size, full in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(
            f"{name} has shape {x.shape}, but must broadcast to [batch, heads, queries, keys] = {shape}; "
            "give each axis that size or 1."
        )
    return x.reshape(*[1] * (4 - x.ndim), *x.shape)


def range_ends(name: str, given: Any) -> dict[str, Any]:
    """Returns a range's start and stop under the names that messages use for them. Either may be None."""
    if given is not None and not (isinstance(given, tuple | list) and len(given) == 2):
        raise TypeError(
            f"{name} is a {type(given).__name__}, but must be a pair (start, stop); pass None for an end that has "
            "no limit."
        )
    return dict(zip((f"{name}'s start", f"{name}'s stop"), given or (None, None), strict=True))


def checked_range_end(name: str, x: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(x, int):
        raise TypeError(f"{name} is {x}, but must be an array with one index per token; for no limit, pass None.")
    rule = f"[batch, seq] = {shape}; give one index for each token, in each row or in one row for all"
    return _checked_indices(name, x, (shape, (1, *shape[1:])), rule)


def whole_row_labels(segment_ids: Any, key_range: Any, query_range: Any, reason: str) -> tuple[Labels, Labels]:
    """Returns the labels of the queries and of the keys of self-attention, on the host. `reason` says why there."""
    ends = range_ends("key_range", key_range) | range_ends("query_range", query_range)
    given = {name: x for name, x in ({"segment_ids": segment_ids} | ends).items() if x is not None}
    if not given:
        raise TypeError(
            "there are no segment_ids and no ranges to tell the rows' length; for one document, pass zeros."
        )
    if traced := [name for name, x in given.items() if isinstance(x, jax.core.Tracer)]:
        raise TypeError(f"{traced[0]} is traced, but {reason}; call this outside jit.")
    mask_is_valid(key_range, query_range)
    given = {name: np.asarray(x) for name, x in given.items()}
    shape = max((x.shape for x in given.values() if x.ndim == 2), default=(1, next(iter(given.values())).size))
    ids = np.zeros(shape, np.int32) if segment_ids is None else checked_ids(given["segment_ids"], None)
    labels = [ids, np.arange(ids.shape[1], dtype=np.int32)]
    labels += [checked_range_end(name, given[name], ids.shape) if name in given else None for name in ends]
    sides = Labels(*labels[:4]), Labels(*labels[:2], *labels[4:])
    queries, keys = (side.map(lambda label: np.broadcast_to(label, ids.shape)) for side in sides)
    return queries, keys


def checked_lengths(name: str, x: Any, batch: int) -> Any:
    return None if x is None else _checked_indices(name, x, ((batch,),), f"[batch] = ({batch},); give one for each row")


def _checked_indices(name: str, x: Any, shapes: tuple[tuple[int, ...], ...], rule: str) -> Any:
    """Returns them as int32. Values below 0 or above int32's largest are clipped."""
    check_kind(name, x, np.integer, "convert it with jnp.asarray(..., jnp.int32)")
    if x.shape not in shapes:
        raise ValueError(f"{name} has shape {x.shape}, but must be {rule}.")
    return clipped_to_int32(x).clip(0, None)


def checked_per_head(name: str, values: Any, heads: int) -> Array | None:
    if values is None:
        return None
    if np.shape(values) != (heads,):
        raise ValueError(f"{name} has shape {np.shape(values)}, but must be [heads] = ({heads},); give one per head.")
    return jnp.asarray(values, jnp.float32)


def checked_number(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer):
        remedy = "compute it in Python, as in dim ** -0.5."
        remedy += " For a learned scale, multiply q by it." if name == "scale" else ""
        raise TypeError(f"{name} is a traced value, but must be known when compiling; {remedy}")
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
