"""Moves shards into zigzag order and back, inside `shard_map`.

Zigzag gives every device one even and one odd chunk. So any move of all even chunks, or of all odd ones, is a
permutation of the devices.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import Tree
from jaxcp._shapes import Shaped
from jaxcp.layout.routes import Axis, permute


def holder(chunk: int, devices: int) -> int:
    """It also holds for the contiguous order, whose chunks are the first `devices`."""
    return min(chunk, 2 * devices - 1 - chunk)


def swap_on_odd_devices(first: Tree, second: Tree, axis: Axis) -> tuple[Tree, Tree]:
    """Turns a device's early and late chunk into its even and odd one, and the other way round."""
    is_odd = lax.axis_index(axis) % 2 == 1

    def pick(on_odd: Tree, on_even: Tree) -> Tree:
        return jax.tree.map(lambda a, b: jnp.where(is_odd, a, b), on_odd, on_even)

    return pick(second, first), pick(first, second)


def _routes(devices: int, half: int) -> list[tuple[int, int]]:
    """Where each device's first or second half goes."""
    return [(chunk // 2, holder(chunk, devices)) for chunk in range(half, 2 * devices, 2)]


def to_zigzag(shard: Shaped[Array, "batch seq *rest"], axis: Axis) -> Shaped[Array, "batch seq *rest"]:
    """Takes contiguous shards of even length."""
    devices = lax.axis_size(axis)
    even, odd = (permute(x, axis, _routes(devices, half)) for half, x in enumerate(jnp.split(shard, 2, 1)))
    return jnp.concatenate(swap_on_odd_devices(even, odd, axis), axis=1)


def from_zigzag(shard: Shaped[Array, "batch seq *rest"], axis: Axis) -> Shaped[Array, "batch seq *rest"]:
    devices = lax.axis_size(axis)
    early, late = jnp.split(shard, 2, 1)
    halves = [
        permute(x, axis, [(source, home) for home, source in _routes(devices, half)])
        for half, x in enumerate(swap_on_odd_devices(early, late, axis))
    ]
    return jnp.concatenate(halves, axis=1)
