"""Ring attention: queries stay, and each block of keys visits every device in turn.

Each step sends its block on before it calls the kernel, and the kernel does not need what the step receives,
so the two run side by side. The barriers keep the compiler from moving an exchange away from its kernel.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp.kernels.contract import Attended, Kernel, Keys, Queries, Scoring
from jaxcp.layout import Axis
from jaxcp.strategies.parcel import Parcel
from jaxcp.strategies.softmax import finish, merge, upstream_of

Residuals = tuple[Queries, Keys, Attended]


def _pass_on(name: str, parcel: Parcel, axis: Axis) -> Parcel:
    devices = lax.axis_size(axis)
    with jax.named_scope(f"pass_{name}"):
        return lax.ppermute(parcel, axis, [(device, (device + 1) % devices) for device in range(devices)])


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def ring(axis: Axis, kernel: Kernel, scoring: Scoring, queries: Queries, keys: Keys) -> Attended:
    return _forward(axis, kernel, scoring, queries, keys)[0]


def _forward(axis: Axis, kernel: Kernel, scoring: Scoring, queries: Queries, keys: Keys) -> tuple[Attended, Residuals]:
    def step(_: Array, state: tuple[Parcel, Attended]) -> tuple[Parcel, Attended]:
        held, total = state
        arriving = _pass_on("keys", held, axis)
        total = merge(total, kernel.forward(queries, held.open(), scoring))
        return lax.optimization_barrier((arriving, total))

    if (devices := lax.axis_size(axis)) == 1:
        total = kernel.forward(queries, keys, scoring)
    else:
        queries, keys = lax.optimization_barrier((queries, keys))
        out = jnp.zeros_like(queries.q, jnp.float32, shape=(*queries.q.shape[:3], keys.v.shape[-1]))
        nothing = Attended(out, jnp.full_like(out[..., 0], -jnp.inf))
        held, total = lax.fori_loop(0, devices - 1, step, (Parcel.of(keys), nothing))
        total = merge(total, kernel.forward(queries, held.open(), scoring))
    result = finish(total, queries.q.dtype)
    return result, (queries, keys, result)


def _backward(
    axis: Axis, kernel: Kernel, scoring: Scoring, residuals: Residuals, cotangent: Attended
) -> tuple[Queries, Keys]:
    """The keys go round again. The sums of their gradients follow one step behind, in float32, and end at home."""
    queries, keys, result = residuals
    upstream, dtype = upstream_of(result, cotangent), queries.q.dtype

    def step(_: Array, state: tuple[Parcel, Array]) -> tuple[Parcel, Array]:
        held, dq = state
        arriving = _pass_on("keys", held, axis)
        share = kernel.backward(queries, held.open()[0], upstream, scoring)
        arriving, share = lax.optimization_barrier((arriving, share))
        block, dk, dv = arriving.open()
        return Parcel.of((block, dk + share.dk, dv + share.dv)), dq + share.dq

    if (devices := lax.axis_size(axis)) == 1:
        dq, dk, dv = kernel.backward(queries, keys, upstream, scoring)
    else:
        # The first step has no sums to send yet, and the last has no keys to send any more.
        queries, keys, upstream = lax.optimization_barrier((queries, keys, upstream))
        arriving = _pass_on("keys", Parcel.of(keys), axis)
        arriving, (dq, dk, dv) = lax.optimization_barrier((arriving, kernel.backward(queries, keys, upstream, scoring)))

        held, dq = lax.fori_loop(0, devices - 2, step, (Parcel.of((arriving.open(), dk, dv)), dq))

        block, *sums = held.open()
        arriving = _pass_on("sums", Parcel.of(sums), axis)
        arriving, share = lax.optimization_barrier((arriving, kernel.backward(queries, block, upstream, scoring)))
        dq, dk, dv = (total + part for total, part in zip((dq, *arriving.open()), share, strict=True))

        # The sums are complete, so rounding them before the last hop loses nothing.
        dk, dv = _pass_on("home", Parcel.of((dk.astype(dtype), dv.astype(dtype))), axis).open()
    return Queries(dq.astype(dtype), None), Keys(dk.astype(dtype), dv.astype(dtype), None)  # type: ignore[arg-type]


ring.defvjp(_forward, _backward)
