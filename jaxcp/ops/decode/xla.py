"""The decode kernel in plain JAX, which serves every call on every device."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import divisors_of
from jaxcp.attn.kernels.contract import AttentionOutput
from jaxcp.attn.merge import merged
from jaxcp.kernels.operation import Backend
from jaxcp.ops.decode.contract import CachedKeys, DecodeCall, DecodeKernel


@dataclass(frozen=True)
class XlaKernel(DecodeKernel):
    """Takes a block of slots of all rows at a time, and skips the blocks that no row sees."""

    name: ClassVar[str] = "xla"
    slot_multiple: ClassVar[int] = 8

    block_values: int = 2**17  # of the keys of one block; on a CPU they then stay in its cache

    def attend(self, q: Array, keys: CachedKeys, call: DecodeCall) -> AttentionOutput:
        _, rows, heads, slots, dim = keys.k.shape
        most = max(self.block_values // (rows * heads * dim), 64)
        size = max(each for each in divisors_of(slots) if each <= most)
        if size == slots:
            return _with_parts(_attend_to_block(q, keys, call, 0, size))

        def add_block(number: Array, so_far: AttentionOutput) -> AttentionOutput:
            block = _attend_to_block(q, keys, call, number * size, size)
            return merged(AttentionOutput(*map(jnp.stack, zip(so_far, block, strict=True))), axis=0)

        has_keys = keys.start < keys.stop
        first = keys.start.min(where=has_keys, initial=keys.stop.max()) // size
        end = -(-keys.stop.max(where=has_keys, initial=0) // size)
        end = jnp.minimum(end, first + slots // size)
        out = jnp.zeros((*q.shape[:3], call.value_dim), jnp.float32)
        lse = jnp.full(q.shape[:3], -jnp.inf, jnp.float32)
        return _with_parts(lax.fori_loop(first, end, add_block, AttentionOutput(out, lse)))


def _attend_to_block(q: Array, keys: CachedKeys, call: DecodeCall, index: Array | int, size: int) -> AttentionOutput:
    slots = keys.k.shape[3]
    first_slot = index % slots

    def block_of(x: Array) -> Array:
        corner = jnp.int32(keys.layer), *jnp.int32([0, 0, first_slot, 0])
        return lax.dynamic_slice(x, corner, (1, *x.shape[1:3], size, x.shape[4]))[0]

    k = block_of(keys.k)
    v = k[..., : call.value_dim] if keys.v is None else block_of(keys.v)
    logits = call.scale * jnp.einsum("rhqd,rhkd->rhqk", q, k, preferred_element_type=jnp.float32)
    if call.soft_cap:
        logits = call.soft_cap * jnp.tanh(logits / call.soft_cap)
    past_start = (first_slot + jnp.arange(size) - keys.start[:, None]) % slots
    is_seen = past_start < (keys.stop - keys.start)[:, None]
    logits = jnp.where(is_seen[:, None, None], logits, -jnp.inf)
    peak = logits.max(-1, keepdims=True)
    peak = jnp.where(jnp.isneginf(peak), 0, peak)
    weights = jnp.exp(logits - peak)
    total = weights.sum(-1, keepdims=True)
    out = jnp.einsum("rhqk,rhkd->rhqd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
    return AttentionOutput(out / jnp.where(total == 0, 1, total), (peak + jnp.log(total))[..., 0])


def _with_parts(result: AttentionOutput) -> AttentionOutput:
    return AttentionOutput(result.out[None], result.lse[None])


def _make(capability: object, _: object) -> XlaKernel:
    """A GPU launches several programs for each block, so there the blocks are large."""
    return XlaKernel(block_values=2**25) if capability else XlaKernel()


BACKENDS = {"xla": Backend(obstacle=lambda *_: None, make=_make)}
