"""Ring attention: queries stay, and each block of keys visits every device in turn.

Each step sends its block on before it calls the kernel, and nothing in the step waits for what it receives,
so the exchange runs beside the kernel. The barrier that ends a step keeps the compiler from moving exchanges
out of it where a short loop is unrolled.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import Tree
from jaxcp.kernels.contract import Attended, Gradients, Kernel, Keys, Queries, Scoring
from jaxcp.layout import Axis
from jaxcp.strategies.softmax import finish, merge, upstream_of

Residuals = tuple[Queries, Keys, Attended]


def _pass_on(tree: Tree, axis: Axis) -> Tree:
    devices = lax.axis_size(axis)
    return lax.ppermute(tree, axis, [(device, (device + 1) % devices) for device in range(devices)])


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def ring(axis: Axis, kernel: Kernel, scoring: Scoring, queries: Queries, keys: Keys) -> Attended:
    return _forward(axis, kernel, scoring, queries, keys)[0]


def _forward(axis: Axis, kernel: Kernel, scoring: Scoring, queries: Queries, keys: Keys) -> tuple[Attended, Residuals]:
    def step(_: Array, state: tuple[Keys, Attended]) -> tuple[Keys, Attended]:
        block, total = state
        next_block = _pass_on(block, axis)
        total = merge(total, kernel.forward(queries, block, scoring))
        return lax.optimization_barrier((next_block, total))

    if (devices := lax.axis_size(axis)) == 1:
        total = kernel.forward(queries, keys, scoring)
    else:
        out = jnp.zeros_like(queries.q, jnp.float32, shape=(*queries.q.shape[:3], keys.v.shape[-1]))
        nothing = Attended(out, jnp.full_like(out[..., 0], -jnp.inf))
        last_block, total = lax.fori_loop(0, devices - 1, step, (keys, nothing))
        total = merge(total, kernel.forward(queries, last_block, scoring))
    result = finish(total, queries.q.dtype)
    return result, (queries, keys, result)


def _backward(
    axis: Axis, kernel: Kernel, scoring: Scoring, residuals: Residuals, cotangent: Attended
) -> tuple[Queries, Keys]:
    """The keys go round again. Their gradients follow one step behind, in float32, and end at home."""
    queries, keys, result = residuals
    upstream = upstream_of(result, cotangent)

    def add_block(block: Keys, sums: Gradients) -> Gradients:
        arriving = Gradients(sums.dq, *_pass_on((sums.dk, sums.dv), axis))
        return jax.tree.map(jnp.add, arriving, kernel.backward(queries, block, upstream, scoring))

    def step(_: Array, state: tuple[Keys, Gradients]) -> tuple[Keys, Gradients]:
        block, sums = state
        next_block = _pass_on(block, axis)
        return lax.optimization_barrier((next_block, add_block(block, sums)))

    if (devices := lax.axis_size(axis)) == 1:
        dq, dk, dv = kernel.backward(queries, keys, upstream, scoring)
    else:
        # Without this barrier the first exchange, which needs only the keys, drifts away from its kernel.
        keys, upstream = lax.optimization_barrier((keys, upstream))
        state = lax.optimization_barrier((_pass_on(keys, axis), kernel.backward(queries, keys, upstream, scoring)))
        dq, dk, dv = add_block(*lax.fori_loop(0, devices - 2, step, state))
        # The sums are complete, so rounding them before the last hop loses nothing.
        dk, dv = _pass_on((dk.astype(keys.k.dtype), dv.astype(keys.v.dtype)), axis)
    dq, dk, dv = (gradient.astype(queries.q.dtype) for gradient in (dq, dk, dv))
    return Queries(dq, None), Keys(dk, dv, None)  # type: ignore[arg-type]


ring.defvjp(_forward, _backward)
