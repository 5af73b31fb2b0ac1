"""Moves tokens between the devices of a sequence axis. Everything here runs inside `shard_map`.

- `to_zigzag` and `from_zigzag` convert between contiguous and zigzag order.
- `Chunks` fetches data from the chunks that lie around a device's own in the row.
- `Reshard` converts between contiguous order and any other order.

In zigzag order every device holds one chunk with an even number and one with an odd number. So moving all even chunks,
or all odd ones, is a single `ppermute`.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcp._arrays import Tree, ceil_div
from jaxcp._shapes import Int, Shaped
from jaxcp.attn.masks import PADDING

Axis = tuple[Hashable, ...]


def permute(tree: Tree, axis: Axis, routes: Sequence[tuple[int, int]]) -> Tree:
    """`lax.ppermute`, with the devices numbered as `axis_index` and the other collectives number them.

    `ppermute` itself goes by the mesh's order of the axes, whatever order they are named in.
    """
    in_mesh_order = tuple(sorted(axis, key=jax.sharding.get_abstract_mesh().axis_names.index))
    numbers = np.arange(lax.axis_size(axis)).reshape([lax.axis_size(name) for name in in_mesh_order])
    number = numbers.transpose([in_mesh_order.index(name) for name in axis]).ravel().tolist()
    return lax.ppermute(tree, in_mesh_order, [(number[source], number[target]) for source, target in routes])


def groups_of(axis: Axis, size: int) -> list[list[int]]:
    """Cuts the axis into groups of `size` consecutive devices."""
    return np.arange(lax.axis_size(axis)).reshape(-1, size).tolist()


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2, 3))
def all_to_all(axis: Axis, size: int, split: int, join: int, x: Array) -> Array:
    """Runs `all_to_all` within each group.

    JAX cannot `vmap` that, so this uses `custom_vmap`, which in turn needs a `custom_vjp`.
    """
    exchange = jax.custom_batching.custom_vmap(
        lambda x: lax.all_to_all(x, axis, split, join, axis_index_groups=groups_of(axis, size), tiled=True)
    )

    @exchange.def_vmap
    def as_more_rows(count: int, _: list[bool], x: Array) -> tuple[Array, bool]:
        exchanged = exchange(lax.collapse(x, 0, 2))
        return exchanged.reshape(count, -1, *exchanged.shape[1:]), True

    return exchange(x)


all_to_all.defvjp(
    lambda axis, size, split, join, x: (all_to_all(axis, size, split, join, x), None),
    lambda axis, size, split, join, _, cotangent: (all_to_all(axis, size, join, split, cotangent),),
)


def exchange_parts(axis: Axis, x: Array) -> Array:
    """Cuts the sequence axis into one part for each device, and sends each device its part."""
    return all_to_all(axis, lax.axis_size(axis), 1, 1, x)


def holder(chunk: int, devices: int) -> int:
    """Returns the device that holds a chunk in zigzag order. It is also right for contiguous order."""
    return min(chunk, 2 * devices - 1 - chunk)


def swap_on_odd_devices(first: Tree, second: Tree, axis: Axis) -> tuple[Tree, Tree]:
    """Turns a device's early and late chunk into its even and odd one, and the other way round."""
    is_odd = lax.axis_index(axis) % 2 == 1

    def pick(on_odd: Tree, on_even: Tree) -> Tree:
        return jax.tree.map(lambda a, b: jnp.where(is_odd, a, b), on_odd, on_even)

    return pick(second, first), pick(first, second)


def _zigzag_routes(devices: int, half: int) -> list[tuple[int, int]]:
    """Lists where the first or the second half of each contiguous shard goes."""
    return [(chunk // 2, holder(chunk, devices)) for chunk in range(half, 2 * devices, 2)]


def to_zigzag(shard: Shaped[Array, "batch seq *rest"], axis: Axis) -> Shaped[Array, "batch seq *rest"]:
    """Moves contiguous shards, whose length must be even, into zigzag order."""
    devices = lax.axis_size(axis)
    even, odd = (permute(x, axis, _zigzag_routes(devices, half)) for half, x in enumerate(jnp.split(shard, 2, 1)))
    return jnp.concatenate(swap_on_odd_devices(even, odd, axis), axis=1)


def from_zigzag(shard: Shaped[Array, "batch seq *rest"], axis: Axis) -> Shaped[Array, "batch seq *rest"]:
    devices = lax.axis_size(axis)
    early, late = jnp.split(shard, 2, 1)
    halves = [
        permute(x, axis, [(source, home) for home, source in _zigzag_routes(devices, half)])
        for half, x in enumerate(swap_on_odd_devices(early, late, axis))
    ]
    return jnp.concatenate(halves, axis=1)


@dataclass(frozen=True)
class Chunks:
    """A row's unbroken chunks. A device holds one of them in contiguous order, and two in zigzag order."""

    axis: Axis
    per_device: int

    @property
    def count(self) -> int:
        return lax.axis_size(self.axis) * self.per_device

    def as_rows(self, shard: Array) -> Array:
        """Makes each chunk a row of its own, which is the form that the other methods take."""
        return shard.reshape(len(shard) * self.per_device, -1, *shard.shape[2:])

    def routes(self, slot: int, hops: int) -> list[tuple[int, int]]:
        """Lists the `ppermute` pairs that send chunk `c + hops` to chunk c, wherever `c % per_device == slot`."""
        devices = lax.axis_size(self.axis)
        receivers = (chunk for chunk in range(slot, self.count, self.per_device) if 0 <= chunk + hops < self.count)
        return [(holder(chunk + hops, devices), holder(chunk, devices)) for chunk in receivers]

    def by_remainder(self, own: Sequence[Tree]) -> Sequence[Tree]:
        """Reorders a device's chunks from early and late to even and odd, or the other way round."""
        return own if self.per_device == 1 else swap_on_odd_devices(own[0], own[1], self.axis)

    def from_before(self, x: Array, hops: int) -> Array:
        """Returns for each chunk the data of the chunk `hops` before it (after, if negative), or else zeros."""
        if abs(hops) >= self.count:
            return jnp.zeros_like(x)
        slots = range(self.per_device)
        own = self.by_remainder([x[slot :: self.per_device] for slot in slots])
        arrived = [permute(own[(slot - hops) % len(own)], self.axis, self.routes(slot, -hops)) for slot in slots]
        return lax.collapse(jnp.stack(self.by_remainder(arrived), axis=1), 0, 2)

    def with_halo(self, x: Array, tokens: int) -> Array:
        """Returns each chunk with the `tokens` that precede it in the row put in front."""
        length = x.shape[1]
        reach = range(ceil_div(tokens, length), 0, -1)
        halo = (self.from_before(x[:, -min(length, tokens - (hops - 1) * length) :], hops) for hops in reach)
        return jnp.concatenate([*halo, x], axis=1)


class _Scatter(NamedTuple):
    positions: Int[Array, "batch tokens"]  # where each token goes in a buffer; a position past the end drops it
    size: int  # the length of that buffer


class Reshard(NamedTuple):
    """Moves tokens from any order into contiguous order and back, with two calls of `all_to_all`.

    With a single call, all of a device's tokens might go to one destination, so every message would need room for all
    of them. So the first call spreads each device's tokens evenly over all devices, in the order of their destinations.
    Each device then holds about as many tokens for every destination, and the second call delivers them in small
    messages.
    """

    axis: Axis
    scatters: tuple[_Scatter, ...]  # an `all_to_all` runs between each two

    @classmethod
    def between(cls, indices: Int[Array, "batch slots"], axis: Axis) -> "Reshard":
        """Plans the moves from the token index of each slot. Slots with a negative index go last."""
        devices, slots = lax.axis_size(axis), indices.shape[1]
        row = lax.all_gather(indices.astype(jnp.uint32), axis, axis=1, tiled=True)
        targets = lax.dynamic_slice_in_dim(_ranks(row), lax.axis_index(axis) * slots, slots, axis=1)

        order, per_peer = _ranks(targets), ceil_div(slots, devices)
        spread = _Scatter(order % devices * per_peer + order // devices, devices * per_peer)
        targets = _all_to_all(_scattered(targets, spread, PADDING), axis)

        owners, room = jnp.where(targets < 0, devices, targets // slots), _room_in_delivery(slots, devices)
        firsts = jax.vmap(jnp.searchsorted)(jnp.sort(owners), owners)
        deliver = _Scatter(owners * room + _ranks(owners) - firsts, devices * room)
        targets = _all_to_all(_scattered(targets, deliver, PADDING), axis)
        return cls(axis, (spread, deliver, _Scatter(jnp.where(targets < 0, slots, targets % slots), slots)))

    def to_contiguous(self, x: Array) -> Array:
        for scatter in self.scatters[:-1]:
            x = _all_to_all(_scattered(x, scatter, 0), self.axis)
        return _scattered(x, self.scatters[-1], 0)

    def from_contiguous(self, x: Array) -> Array:
        for scatter in self.scatters[:0:-1]:
            x = _all_to_all(_gathered(x, scatter), self.axis)
        return _gathered(x, self.scatters[0])


def _room_in_delivery(slots: int, devices: int) -> int:
    """Bounds a message of the second `all_to_all`.

    Each source contributes at most `1 / devices` of its tokens for that destination, rounded up.
    """
    return min(slots, slots // devices + devices)


def _ranks(x: Array) -> Array:
    return jnp.argsort(jnp.argsort(x))


def _all_to_all(x: Array, axis: Axis) -> Array:
    return lax.all_to_all(x, axis, 1, 1, tiled=True)


def _scattered(x: Array, scatter: _Scatter, fill: int) -> Array:
    empty = jnp.full_like(x, fill, shape=(len(x), scatter.size, *x.shape[2:]))
    add = jax.vmap(lambda row, positions, values: row.at[positions].add(values - fill, mode="drop"))
    return add(empty, scatter.positions, x)


def _gathered(x: Array, scatter: _Scatter) -> Array:
    return jax.vmap(lambda row, positions: row.at[positions].get(mode="fill", fill_value=0))(x, scatter.positions)
