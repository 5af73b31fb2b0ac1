"""Chooses the decode kernel, and measures how far one is from plain JAX."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcp._arrays import to_host
from jaxcp._terminal import printable
from jaxcp.attn.kernels.contract import AttentionOutput
from jaxcp.attn.merge import merged
from jaxcp.kernels.accuracy import fault_of, largest_error, most_apart
from jaxcp.kernels.cards import Device
from jaxcp.kernels.operation import Operation
from jaxcp.ops.decode.contract import CachedKeys, DecodeCall, DecodeKernel
from jaxcp.ops.decode.xla import XlaKernel

DECODE: Operation[DecodeKernel] = Operation(
    modules={name: f"{__package__}.{name}" for name in ("mosaic", "xla")}, preferred=lambda _: ["mosaic"]
)
_CHECKED_QUERIES = 4, 136  # a block has more warpgroups for many queries, and these also need two blocks


def choose_decode_kernel(implementation: str, device: Device, call: DecodeCall) -> DecodeKernel:
    """Returns the plain form if `implementation` is `xla`, and otherwise the best kernel that can serve the call.

    If the device is a real one, the kernel must also pass its check in this process. Nothing runs for an absent card.
    Processes may thus choose differently, and their caller must make them agree.
    """
    name = "xla" if implementation == "xla" else DECODE.usable(device, call)[0]
    kernel = DECODE.make(name, device, call)
    if name == "xla" or not _is_present(device) or passes(kernel, call):
        return kernel
    return DECODE.make("xla", device, call)


def _is_present(device: Device) -> bool:
    return isinstance(device, jax.Device) and device in jax.devices()


@cache
def passes(kernel: DecodeKernel, call: DecodeCall) -> bool:
    """Compares the kernel with the plain form on this process's first device, and prints a note if it fails."""
    with ThreadPoolExecutor(1) as thread:  # which is outside any trace or mesh that the caller is in
        fault = thread.submit(lambda: fault_of(kernel, against_plain_decoding(call), most_apart(call.dtype))).result()
    if fault:
        finding = f"the {kernel.name} kernel for decoding {fault} on the {jax.local_devices()[0].device_kind}"
        note = f"note: {finding}, so plain JAX decodes, which is slower. `jaxcp doctor` checks every kernel."
        print(printable(note), file=sys.stderr)  # the standard output may be a command's answers
    return not fault


def random_cache(call: DecodeCall, ranges: list[tuple[int, int]], slots: int, kv_heads: int = 2) -> CachedKeys:
    """Makes two layers, of which the second is read, with a row for each range."""
    rng = np.random.default_rng(0)

    def matrix(width: int) -> Array:
        return jnp.asarray(rng.standard_normal((2, len(ranges), kv_heads, slots, width), np.float32), call.dtype)

    start, stop = jnp.asarray(ranges, jnp.int32).T
    v = None if call.values_are_in_keys else matrix(call.value_dim)
    return CachedKeys(matrix(call.dim), v, jnp.int32(1), start, stop)


def random_queries(call: DecodeCall, keys: CachedKeys, queries: int) -> Array:
    """Their logits have a standard deviation of 2, whatever the scale."""
    q = np.random.default_rng(1).standard_normal((*keys.k.shape[1:3], queries, call.dim), np.float32)
    return jnp.asarray(q * 2 / (call.scale * call.dim**0.5), call.dtype)


@partial(jax.jit, static_argnums=(0, 3))
def whole_attention(kernel: DecodeKernel, q: Array, keys: CachedKeys, call: DecodeCall) -> AttentionOutput:
    """Merges the kernel's parts."""
    return merged(kernel.attend(q, keys, call), axis=0)


def against_plain_decoding(call: DecodeCall, slots: int = 8192) -> Callable[[DecodeKernel], float]:
    """Attends in plain JAX, and returns a function that measures a kernel's error.

    One row's range fills the circular buffer and starts inside it, one is short, and one is empty. Each row's output is
    measured by itself, since that of a long range is small. The error of the log-sum-exp is absolute.
    """
    keys = random_cache(call, [(slots + 70, 2 * slots + 70), (61, 66), (9, 9)], slots)
    cases = [random_queries(call, keys, queries) for queries in _CHECKED_QUERIES]
    expected = [to_host(whole_attention(XlaKernel(block_values=2**25), q, keys, call)) for q in cases]

    def error_of(kernel: DecodeKernel, q: Array, plain: AttentionOutput) -> float:
        found = to_host(whole_attention(kernel, q, keys, call))
        if not (np.isneginf(found.lse[2]).all() and np.isfinite(found.lse[:2]).all()):
            return 1e30
        lse_error = float(np.abs(found.lse[:2] - plain.lse[:2]).max())
        return max(largest_error(list(found.out[:2]), list(plain.out[:2])), lse_error)

    return lambda kernel: max(map(partial(error_of, kernel), cases, expected))
