"""Dense attention, and the small problems on which the trainer, `jaxcp doctor` and `jaxcp bench` check a kernel."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp._arrays import to_host
from jaxcp.attn.fp8 import E4M3
from jaxcp.attn.kernels.backend import Needs
from jaxcp.attn.kernels.contract import AttentionOutput, Kernel, Keys, Queries, Scoring
from jaxcp.attn.kernels.pairs import is_kept
from jaxcp.attn.kernels.xla import XlaKernel
from jaxcp.attn.masks import PADDING, Labels
from jaxcp.attn.message import Message
from jaxcp.attn.strategies.base import Job, backward_inputs, nothing_seen, zero_sums
from jaxcp.kernels.accuracy import token_error


def random_inputs(length: int, heads: int, kv_heads: int, dim: int, value_dim: int, dtype: str) -> list[jax.Array]:
    """Returns q, k, v and the output's cotangent."""
    rng = np.random.default_rng(0)
    shapes = [(1, length, *each) for each in [(heads, dim), (kv_heads, dim), (kv_heads, value_dim), (heads, value_dim)]]
    return [jnp.asarray(rng.standard_normal(shape, np.float32), dtype) for shape in shapes]


class PackedRow(NamedTuple):
    queries: Queries
    keys: Keys
    dout: Array

    @classmethod
    def random(cls, needs: Needs, ids: np.ndarray, heads: int, kv_heads: int) -> "PackedRow":
        q, k, v, dout = random_inputs(len(ids), heads, kv_heads, needs.dim, needs.value_dim, needs.dtype)
        labels = Labels(jnp.asarray(ids, jnp.int32)[None], jnp.arange(len(ids), dtype=jnp.int32)[None])
        return cls(Queries(q, labels), Keys(k, v, labels), dout)

    def with_labels(self, queries: Labels, keys: Labels) -> "PackedRow":
        return PackedRow(self.queries._replace(labels=queries), self.keys._replace(labels=keys), self.dout)


def packed_ids(length: int) -> np.ndarray:
    """Returns the ids of three documents of different lengths, followed by some padding."""
    indices = np.arange(length)
    return np.where(indices < length - 9, indices**2 * 3 // length**2, PADDING)


@partial(jax.jit, static_argnames=("kernel", "scoring", "in_halves"))
def both_passes(kernel: Kernel, scoring: Scoring, row: PackedRow, in_halves: bool = False) -> tuple[Array, ...]:
    """Returns the output, dq, dk and dv. With `in_halves`, it visits the keys in two calls, as a ring of two does."""
    queries, keys, dout = row
    cotangent = AttentionOutput(dout, jnp.zeros(dout.shape[:3], jnp.float32))
    if not in_halves:
        result = kernel.forward(queries, keys, scoring)
        gradients = kernel.backward(queries, keys, backward_inputs(result, cotangent), scoring)
        return result.out, gradients.queries.q, gradients.keys.k, gradients.keys.v

    job = Job((), kernel, scoring)
    halves = [jax.tree.map(lambda x, half=half: jnp.split(x, 2, axis=1)[half], keys) for half in range(2)]
    result = nothing_seen(queries, keys)
    for half in halves:
        result = job.forward(queries, job.keys_to_send(half), result)
    dq = job.zero_dq(queries, halves[0])
    dkeys = []
    for half in halves:
        # With the barrier, the kernel reads K and V from the very message that it adds to.
        message = jax.lax.optimization_barrier(Message.pack((zero_sums(half), job.keys_to_send(half))))
        dq, message = job.accumulate(queries, message.unpack()[1], backward_inputs(result, cotangent), dq, message)
        dkeys.append(message.unpack()[0])
    dk, dv, *_ = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *dkeys)
    return result.out, job.sorted_dq(dq, queries).q, dk, dv


def against_xla(scoring: Scoring, row: PackedRow) -> Callable[[Kernel], float]:
    """Runs the `xla` kernel, and returns a function that measures another's error, in one call and as in a ring."""
    if scoring.fp8:  # a kernel is given values that have been rounded already
        row = jax.tree.map(lambda x: x.astype(E4M3).astype(x.dtype) if x.ndim == 4 else x, row)
    # Sharper logits than usual would magnify the rounding. A power of two leaves q's own rounding as it is.
    softening = 2.0 ** round(-math.log2(scoring.scale * row.queries.q.shape[-1] ** 0.5))
    row = row._replace(queries=row.queries._replace(q=softening * row.queries.q))
    expected = to_host(both_passes(XlaKernel(), scoring, row))
    return lambda kernel: max(token_error(both_passes(kernel, scoring, row, ring), expected) for ring in (False, True))


def dense_attention(queries: Queries, keys: Keys, scoring: Scoring) -> AttentionOutput:
    """The definition that kernels are checked against. It builds all scores in float32, and JAX differentiates it."""
    group = queries.q.shape[2] // keys.k.shape[2]
    q = queries.q.astype(jnp.float32)
    k, v = (jnp.repeat(x.astype(jnp.float32), group, axis=2) for x in (keys.k, keys.v))
    query = queries.labels.map(lambda label: label[:, :, None, None])
    key = keys.labels.map(lambda label: label[:, None, None, :])

    logits = scoring.scale * jnp.einsum("bqhd,bkhd->bqhk", q, k, precision="highest")
    if scoring.soft_cap is not None:
        logits = scoring.soft_cap * jnp.tanh(logits / scoring.soft_cap)
    if queries.bias is not None:
        logits += queries.bias
    if keys.bias is not None:
        logits += keys.bias.swapaxes(1, 3)
    if queries.slopes is not None:
        logits -= queries.slopes * jnp.abs(query.token_index - key.token_index)
    logits = jnp.where(scoring.mask.visible(query, key), logits, -jnp.inf)

    sees_any = (logits > -jnp.inf).any(-1, keepdims=True)
    peak = lax.stop_gradient(jnp.where(sees_any, logits.max(-1, keepdims=True), 0))
    weights = jnp.exp(logits - peak)
    total = jnp.where(sees_any, weights.sum(-1, keepdims=True), 1)
    if scoring.dropout_rate:
        weights *= is_kept(queries.seeds, key.token_index, scoring.dropout_rate)
    out = jnp.einsum("bqhk,bkhd->bqhd", weights / total, v, precision="highest")
    return AttentionOutput(out, jnp.where(sees_any, peak + jnp.log(total), -jnp.inf)[..., 0])
