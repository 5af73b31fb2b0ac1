"""Checksums of trees of arrays, which are the same on the host and on any mesh.

An *ordered* checksum mixes each 32-bit word with its index, so it changes when rows or whole arrays are swapped. The
oldest checkpoints have only a *plain* one, which is the sum of the words.
"""

import math
import zlib
from functools import partial
from typing import TypeVar

import jax
import numpy as np

from jaxcp._arrays import to_host
from jaxcp.models.decoder import Weights
from jaxcp.runs.streaming import DiskArray

Array = TypeVar("Array", np.ndarray, jax.Array)

_CHUNK = 2**16  # words that NumPy mixes at a time, so that they stay in the processor's cache
# These three odd numbers are part of the checkpoint's format.
_SPREAD = 0x9E3779B1
_FIRST = np.uint32(0x85EBCA6B)
_SECOND = np.uint32(0xC2B2AE35)


def checksum(tree: Weights, is_ordered: bool = True) -> int:
    leaves = jax.tree.leaves(tree)
    if isinstance(leaves[0], np.ndarray | DiskArray):
        sums = [_sum_on_host(x, is_ordered) for x in leaves]
    elif any(map(is_offloaded, leaves)):  # the devices may have room for only one of them at a time
        sums = [to_host(_sums_on_devices([on_device(x)], is_ordered))[0] for x in leaves]
    else:
        sums = to_host(_sums_on_devices(leaves, is_ordered))
    words = np.array(sums, "<u4")
    return zlib.crc32(words.tobytes()) if is_ordered else int(words.sum(dtype=np.uint32))


def is_offloaded(array: object) -> bool:
    return isinstance(array, jax.Array | jax.ShapeDtypeStruct) and array.sharding.memory_kind == "pinned_host"


def on_device(array: jax.Array) -> jax.Array:
    """It uses `jit`, because on a CPU JAX 0.12 cannot otherwise move an array that a step has offloaded."""
    return jax.jit(jax.device_put, static_argnums=1)(array, array.sharding.with_memory_kind("device"))


def _words(array: Array) -> Array:
    """Returns one 32-bit word for each element, or more for a wider one."""
    if (size := array.dtype.itemsize) >= 4:
        return array.reshape(array.shape or (1,)).view(np.uint32)
    return array.view(np.uint16 if size == 2 else np.uint8).astype(np.uint32)


def _mixed(words: Array) -> Array:
    words = (words ^ (words >> 16)) * _FIRST
    words = (words ^ (words >> 13)) * _SECOND
    return words ^ (words >> 16)


def _sum_on_host(array: np.ndarray | DiskArray, is_ordered: bool) -> int:
    """It holds one of the array's matrices at a time."""
    offsets = np.arange(_CHUNK, dtype=np.uint32) * np.uint32(_SPREAD)
    total = 0
    for number, index in enumerate(np.ndindex(array.shape[:-2])):
        matrix = array[index].ravel()
        for start in range(0, matrix.size, _CHUNK):
            words = _words(matrix[start : start + _CHUNK])
            if is_ordered:
                first = number * matrix.size + start
                words = _mixed(words + offsets[: words.size] + np.uint32(first * _SPREAD % 2**32))
            total += int(words.sum(dtype=np.uint32))
    return total % 2**32


@partial(jax.jit, static_argnums=1)
def _sums_on_devices(leaves: list[jax.Array], is_ordered: bool) -> list[jax.Array]:
    def indexed(words: jax.Array) -> jax.Array:
        # The index is added one axis at a time, since flattening a sharded array would gather it.
        for axis, size in enumerate(words.shape):
            stride = np.uint32(math.prod(words.shape[axis + 1 :]) * _SPREAD % 2**32)
            shape = [size if each == axis else 1 for each in range(words.ndim)]
            words += jax.lax.broadcasted_iota(np.uint32, shape, axis) * stride
        return words

    return [(_mixed(indexed(words)) if is_ordered else words).sum(dtype=np.uint32) for words in map(_words, leaves)]
