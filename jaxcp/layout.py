"""Token orders. An order decides how evenly the devices are loaded, and never the result.

Zigzag cuts a row into two chunks per device and gives device r of n the chunks r and 2n - 1 - r. Under a
causal mask an early chunk sees little and a late one much, so each device gets the same work.
"""

from collections.abc import Hashable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp._shapes import Shaped

Axis = Hashable | tuple[Hashable, ...]


def zigzag_order(length: int, devices: int) -> np.ndarray:
    """The place of each token in zigzag order. It is padded to whole chunks, by places from `length` on."""
    chunks = np.arange(length + -length % (2 * devices), dtype=np.int32).reshape(2 * devices, -1)
    return np.concatenate([chunks[:devices], chunks[: devices - 1 : -1]], axis=1).ravel()


def _routes(devices: int, half: int) -> list[tuple[int, int]]:
    """Where zigzag puts each device's first or second half, which is an even or an odd chunk.

    Zigzag pairs an even chunk with an odd one, so each of the two routings is a permutation.
    """
    chunks = range(half, 2 * devices, 2)
    return [(chunk // 2, min(chunk, 2 * devices - 1 - chunk)) for chunk in chunks]


def _swap_on_odd_devices(first: Array, second: Array, axis: Axis) -> tuple[Array, Array]:
    is_odd = lax.axis_index(axis) % 2 == 1
    return jnp.where(is_odd, second, first), jnp.where(is_odd, first, second)


def to_zigzag(shard: Shaped[Array, "batch seq *rest"], axis: Axis) -> Shaped[Array, "batch seq *rest"]:
    """Inside `shard_map`, turns contiguous shards of even length into zigzag ones."""
    devices = lax.axis_size(axis)
    even, odd = (lax.ppermute(x, axis, _routes(devices, half)) for half, x in enumerate(jnp.split(shard, 2, 1)))
    return jnp.concatenate(_swap_on_odd_devices(even, odd, axis), axis=1)


def from_zigzag(shard: Shaped[Array, "batch seq *rest"], axis: Axis) -> Shaped[Array, "batch seq *rest"]:
    """The inverse of `to_zigzag`."""
    devices = lax.axis_size(axis)
    early, late = jnp.split(shard, 2, 1)
    halves = [
        lax.ppermute(x, axis, [(holder, home) for home, holder in _routes(devices, half)])
        for half, x in enumerate(_swap_on_odd_devices(early, late, axis))
    ]
    return jnp.concatenate(halves, axis=1)
