"""`attention`, `ring_attention` and `choose_strategy`, for arrays of `[batch, seq, heads, dim]`.

Each turns its arguments into a `Plan`, which holds what is static, and `Operands`, which hold the arrays.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh

from jaxcp._arrays import usual_promotion
from jaxcp._shapes import Bool, Float, Int
from jaxcp.attn import checks
from jaxcp.attn.checks import Options
from jaxcp.attn.kernels.registry import Implementation
from jaxcp.attn.masks import PADDING
from jaxcp.attn.orders import Ordered, are_ordered, check_devices, orders_agree, take_tokens, whole_rows
from jaxcp.attn.plan import Plan, RowInfo, hides_whole_keys, make_plan
from jaxcp.attn.run import Operands, TokenInfo, run
from jaxcp.attn.strategies.choice import Choice, StrategyName


def attention(
    q: Float[Array, "batch queries heads dim"] | Ordered,
    k: Float[Array, "batch keys kv_heads dim"] | Ordered,
    v: Float[Array, "batch keys kv_heads value_dim"] | Ordered,
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None,
    mask: Bool[Array, "#batch #heads #queries #keys"] | None = None,
    *,
    mesh: Mesh | AbstractMesh | None = None,
    axis: str | tuple[str, ...] = "sequence",
    strategy: StrategyName = "auto",
    ulysses_size: int | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    segment_ids: Int[Array, "batch queries"] | Ordered | tuple[Any, Any] | None = None,
    key_range: tuple[Any, Any] | None = None,
    query_range: tuple[Any, Any] | None = None,
    query_seq_lengths: Int[Array, " batch"] | None = None,
    key_value_seq_lengths: Int[Array, " batch"] | None = None,
    alibi_slopes: Float[Array, " heads"] | None = None,
    sinks: Float[Array, " heads"] | None = None,
    logits_soft_cap: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    quantize: Literal["fp8"] | None = None,
    return_lse: bool = False,
    implementation: Implementation | None = "auto",
) -> Any:
    """Computes attention with the sequence split over devices.

    The result is `softmax(soft_cap(scale * q.k) + bias + alibi) @ v` over the keys that each query sees. A query sees
    a key only if all the conditions that are given allow it.

    Plain arrays go in and come out in natural token order, at any length. `Ordered` ones stay in their order. A
    query that sees no key gives zeros, `lse = -inf` and zero gradients. Queries and keys of unequal length align at
    their ends, as in FlashAttention; `jax.nn.dot_product_attention` aligns their starts.

    Args:
        q: float32, bfloat16 or float16.
        k: It has q's type. `kv_heads` must divide `heads`, as in grouped-query attention (GQA).
        v: It has q's type.
        bias: It is added to the logits, and is always in natural order. `-inf` hides a key.
        mask: False hides a key from a query. It is always in natural order. Prefer the other options, which take no
            memory in the square of the length and let the kernels skip work.
        mesh: The default is the mesh in context, or else q's own mesh. Without either, one device computes.
        axis: The mesh axis, or axes, that the sequence is split over. Inside a `shard_map` over it, pass each
            device's shard.
        strategy: How devices communicate. It changes no result. `choose_strategy` tells what `"auto"` takes.
        ulysses_size: For `"hierarchical"`, the number of devices in each all-to-all group. The default is the number
            that sends the fewest bytes.
        is_causal: Whether a query sees only itself and earlier keys. It is refused beside a mask of `jaxcp.masks` that
            shows later ones.
        scale: By default `dim ** -0.5`.
        local_window_size: How far a query sees to its `(left, right)`, inclusive. `None` is no limit on that
            side, and one number serves for both.
        segment_ids: Tokens with equal ids see each other, and a negative id is padding. Pass a `(query, key)`
            pair where the two differ. New boundaries cause no compile. An id that does not fit int32 is refused,
            or under `jit` makes the output NaN. Without x64, `jit` itself cuts int64 arguments to 32 bits first.
        key_range: `(start, stop)`, each `[batch or 1, queries]` integers or None. Query i sees only the keys j with
            `start[i] <= j < stop[i]`, where j counts in natural order. Ranges are data, and `jaxcp.masks` makes them.
        query_range: The same for each key: key j is seen only by the queries i with `start[j] <= i < stop[j]`.
        query_seq_lengths: The number of queries in each row. The queries after those are padding.
        key_value_seq_lengths: The same for the keys. If q and k differ in length, each row's last real query aligns
            with its last real key, as decoding from a cache needs.
        alibi_slopes: Each head subtracts `slope * |distance|` from its logits.
        sinks: One more logit in each of a head's softmaxes, for a key whose value is zero.
        logits_soft_cap: It turns `x = scale * q.k` into `cap * tanh(x / cap)`.
        dropout_rate: The fraction of weights to drop after the softmax.
        dropout_key: The random key. Which weights are dropped depends on it, and not on the layout.
        quantize: `"fp8"` rounds q, k, v and the output's gradient to E4M3. K and V then travel in 8 bits.
        return_lse: Whether to return the log of the softmax's denominator too. It is differentiable.
        implementation: `"auto"` takes the kernel that `jaxcp doctor --tune` found fastest on this card. Untuned, it
            takes `"mosaic_fused"` on Hopper, `"pallas"` on other NVIDIA GPUs from Ampere on, and `"xla"` elsewhere.
            The gradients of `"mosaic_fused"` round differently from run to run. `"mosaic"` repeats bit for bit, and
            `"auto"` takes it when `XLA_FLAGS` asks for determinism. On a CPU `"pallas"` is interpreted.

    Returns:
        `[batch, queries, heads, value_dim]` in q's type, and with `return_lse` also `[batch, queries, heads]`
        in float32.
    """
    options = Options(
        mesh=mesh,
        axis=axis,
        strategy=strategy,
        ulysses_size=ulysses_size,
        is_causal=is_causal,
        scale=scale,
        local_window_size=local_window_size,
        segment_ids=segment_ids,
        key_range=key_range,
        query_range=query_range,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        bias=bias,
        mask=mask,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        logits_soft_cap=logits_soft_cap,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        quantize=quantize,
        return_lse=return_lse,
        implementation=implementation,
    )
    return call(q, k, v, options)


def ring_attention(q: Any, k: Any, v: Any, bias: Any = None, mask: Any = None, **options: Any) -> Any:
    """`attention` with `strategy="ring"`. It takes the same arguments."""
    shared = checks.options_for("ring_attention", options, without=("strategy",))
    return call(q, k, v, replace(shared, strategy="ring", bias=bias, mask=mask))


def choose_strategy(q: Any, k: Any, v: Any, bias: Any = None, mask: Any = None, **options: Any) -> Choice:
    """Returns the `(strategy, ulysses_size)` that `attention` would use with these arguments, and computes nothing.

    q, k and v may be `jax.ShapeDtypeStruct`s.
    """
    return plan_call(q, k, v, replace(checks.options_for("choose_strategy", options), bias=bias, mask=mask)).choice


def plan_call(q: Any, k: Any, v: Any, options: Options) -> Plan:
    if not are_ordered({"q": q, "k": k, "v": v}):
        checks.check_qkv(q, k, v)
        return make_plan(q, k, v, options, RowInfo())
    checks.check_qkv(q.array, k.array, v.array)
    if q.order.kind != k.order.kind:
        raise ValueError(f"q is in {q.order.kind} order and k in {k.order.kind} order; put both in the same.")
    plan = make_plan(q.array, k.array, v.array, options, RowInfo(q.order.kind, (q.order.length, k.order.length)))
    for name, x in zip("qkv", (q, k, v), strict=True):
        check_devices(name, x.order, plan.placement.devices, options.axis)
        x.with_array(x.array)  # checks its shape
    return plan


@checks.explaining_other_devices()
@usual_promotion()
def call(q: Any, k: Any, v: Any, options: Options, *, one_dropout_pattern: bool = False) -> Any:
    """Plans and runs a call. With `one_dropout_pattern`, all rows and heads drop the same pairs, as Flax may ask."""
    plan, ids = plan_call(q, k, v, options), options.segment_ids
    query_ids, key_ids = ids if isinstance(ids, tuple | list) and len(ids) == 2 else (ids, ids)
    key_range, query_range = ranges_of(options)
    tokens = tokens_of(q, query_ids, key_range), tokens_of(k, key_ids, query_range)
    is_valid = None
    arrays = q, k, v
    if isinstance(q, Ordered):
        with_q = {"q": q, "segment_ids": query_ids, **key_range}
        is_valid = orders_agree(with_q, {"k": k, "v": v, "segment_ids": key_ids, **query_range})
        arrays = q.array, k.array, v.array
    ready = operands(plan, options, *arrays, *tokens).checked_by(checks.with_ids_fitting(is_valid, ids))
    result = run(plan, ready, one_dropout_pattern)
    out, lse = map(q.with_array, result) if isinstance(q, Ordered) else result
    return (out, lse) if options.return_lse else out


def ranges_of(options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the ends of the range that each query has, and then those of the range that each key has."""
    return checks.range_ends("key_range", options.key_range), checks.range_ends("query_range", options.query_range)


def operands(plan: Plan, options: Options, q: Any, k: Any, v: Any, *tokens: TokenInfo) -> Operands:
    batch, length, heads, _ = q.shape
    query_tokens, key_tokens = (
        side._replace(lengths=checks.checked_lengths(name, getattr(options, name), batch))
        for side, name in zip(tokens, ("query_seq_lengths", "key_value_seq_lengths"), strict=True)
    )
    if options.has_lengths and plan.lengths[0] != plan.lengths[1]:  # the ends of the real tokens align, row by row
        sides = zip((query_tokens, key_tokens), plan.lengths, strict=True)
        query_ends, key_ends = (n if side.lengths is None else side.lengths.clip(0, n)[:, None] for side, n in sides)
        query_tokens, key_tokens = (side._replace(shifts=key_ends - query_ends) for side in (query_tokens, key_tokens))
    scores = batch, heads, length if plan.is_natural else plan.lengths[0], plan.lengths[1]
    bias = checks.checked_by_pair("bias", options.bias, np.floating, scores)
    mask = checks.checked_by_pair("mask", options.mask, np.bool_, scores)
    if mask is not None and hides_whole_keys(mask.shape, q, plan.placement):
        key_tokens = key_tokens._replace(is_present=mask[:, 0, 0])
    elif mask is not None:
        # On Explicit axes the two may be split in different ways, which `where` would refuse.
        bias = jnp.where(*((mask, jnp.bfloat16(0)) if bias is None else (whole_rows(mask), bias)), -jnp.inf)
    slopes = checks.checked_per_head("alibi_slopes", options.alibi_slopes, heads)
    sinks = checks.checked_per_head("sinks", options.sinks, heads)
    dropout_key = checks.checked_key(options.dropout_key, plan.job.scoring.dropout_rate)
    is_valid = checks.mask_is_valid(options.key_range, options.query_range)
    return Operands(q, k, v, query_tokens, key_tokens, bias, slopes, sinks, dropout_key, is_valid=is_valid)


def tokens_of(x: Any, ids: Any, ends: dict[str, Any] | None = None) -> TokenInfo:
    """Returns the ids, the token indices and the range of q or k, in the order that the array is in."""

    def in_order(name: str, label: Any, check: Callable[[Any, tuple[int, int]], Any]) -> Any:
        if label is None:
            return None
        if not isinstance(x, Ordered):
            if isinstance(label, Ordered):
                raise TypeError(f"{name} is Ordered, but q, k and v are plain; pass it in natural order too.")
            return check(label, x.shape[:2])
        indices = x.order.places
        if isinstance(label, Ordered):
            return check(label.array, indices.shape)
        return take_tokens(check(label, (len(indices), x.order.length)), indices, PADDING)

    tokens = TokenInfo(
        in_order("segment_ids", ids, checks.checked_ids), x.order.places if isinstance(x, Ordered) else None
    )
    if not ends:
        return tokens
    start, stop = (in_order(name, end, partial(checks.checked_range_end, name)) for name, end in ends.items())
    return tokens._replace(start=start, stop=stop)
