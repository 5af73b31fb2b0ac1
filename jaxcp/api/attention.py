"""The public attention functions."""

from typing import Any

from jax import Array
from jax.sharding import AbstractMesh, Mesh

from jaxcp._shapes import Float, Int
from jaxcp.api.checks import check_qkv, checked_scoring, checked_segments
from jaxcp.api.placement import find_device, find_mesh, place
from jaxcp.api.sharded import Plan, attend_in_natural_order
from jaxcp.kernels.select import Implementation, choose_kernel


def ring_attention(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys key_heads dim"],
    v: Float[Array, "batch keys key_heads value_dim"],
    *,
    mesh: Mesh | AbstractMesh | None = None,
    axis: str | tuple[str, ...] = "sequence",
    is_causal: bool = False,
    scale: float | None = None,
    local_window_size: int | tuple[int | None, int | None] | None = None,
    segment_ids: Int[Array, "batch queries"] | tuple[Array, Array] | None = None,
    logits_soft_cap: float | None = None,
    return_lse: bool = False,
    implementation: Implementation = "auto",
) -> Any:
    """Computes `softmax(soft_cap(scale * q.k)) @ v` over the visible keys, with the sequence split over devices.

    Arrays go in and come out in natural token order, at any length. A query that sees no key gives zeros,
    `lse = -inf` and zero gradients. Queries and keys of unequal length align at their ends, as in
    FlashAttention; `jax.nn.dot_product_attention` aligns their starts.

    Args:
        q: float32, bfloat16 or float16.
        k: Of q's type. `key_heads` divides `heads`.
        v: Of q's type.
        mesh: By default the mesh in context, else q's own, else one device.
        axis: The mesh axis, or axes, that the sequence is split over. Inside a `shard_map` over it, pass each
            device's contiguous shard.
        is_causal: Whether a query sees only itself and earlier keys.
        scale: By default `dim ** -0.5`.
        local_window_size: How far a query sees to its `(left, right)`, inclusive. `None` is no limit on that
            side, and one number serves for both.
        segment_ids: Tokens with equal ids see each other, and a negative id is padding. Pass a `(query, key)`
            pair where the two differ. New boundaries cause no compile.
        logits_soft_cap: Turns a logit `x` into `cap * tanh(x / cap)`.
        return_lse: Whether to return the log of the softmax's denominator too. It is differentiable.
        implementation: `"auto"` takes `"pallas"` on NVIDIA GPUs from Ampere on, and `"xla"` elsewhere. On a CPU
            `"pallas"` runs in Pallas's interpreter.

    Returns:
        `[batch, queries, heads, value_dim]` in q's type, and with `return_lse` also `[batch, queries, heads]`
        in float32.
    """
    check_qkv(q, k, v)
    segments = checked_segments(segment_ids, q, k)
    scoring = checked_scoring(q.shape[-1], is_causal, scale, local_window_size, logits_soft_cap)
    mesh = find_mesh(mesh, q)
    kernel = choose_kernel(implementation, find_device(mesh, q), max(q.shape[-1], v.shape[-1]))
    out, lse = attend_in_natural_order(Plan(place(mesh, axis, q), kernel, scoring), q, k, v, segments)
    return (out, lse) if return_lse else out
