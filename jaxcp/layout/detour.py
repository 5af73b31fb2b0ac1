"""Brings tokens from any order into contiguous order and back, inside `shard_map`.

One all-to-all would need room for all of a device's tokens in each message. Two need little more than an even share:
in the first a device deals its tokens out in the order of their destinations, so that each device holds about as
many for every destination, and the second delivers them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import ceil_div
from jaxcp._shapes import Int
from jaxcp.layout.routes import Axis
from jaxcp.mask import PADDING


class _Leg(NamedTuple):
    seats: Int[Array, "batch tokens"]  # in the buffer that the leg fills; past its end for none
    size: int  # of that buffer


class Detour(NamedTuple):
    axis: Axis
    legs: tuple[_Leg, ...]  # an all-to-all lies between each two

    @classmethod
    def of(cls, places: Int[Array, "batch slots"], axis: Axis) -> "Detour":
        """Slots with a negative place go last."""
        devices, slots = lax.axis_size(axis), places.shape[1]
        row = lax.all_gather(places.astype(jnp.uint32), axis, axis=1, tiled=True)
        goals = lax.dynamic_slice_in_dim(_ranks(row), lax.axis_index(axis) * slots, slots, axis=1)

        turns, hand = _ranks(goals), ceil_div(slots, devices)
        deal = _Leg(turns % devices * hand + turns // devices, devices * hand)
        goals = _exchanged(_seated(goals, deal, PADDING), axis)

        owners, room = jnp.where(goals < 0, devices, goals // slots), _room_in_delivery(slots, devices)
        firsts = jax.vmap(jnp.searchsorted)(jnp.sort(owners), owners)
        deliver = _Leg(owners * room + _ranks(owners) - firsts, devices * room)
        goals = _exchanged(_seated(goals, deliver, PADDING), axis)
        return cls(axis, (deal, deliver, _Leg(jnp.where(goals < 0, slots, goals % slots), slots)))

    def there(self, x: Array) -> Array:
        for leg in self.legs[:-1]:
            x = _exchanged(_seated(x, leg, 0), self.axis)
        return _seated(x, self.legs[-1], 0)

    def back(self, x: Array) -> Array:
        for leg in self.legs[:0:-1]:
            x = _exchanged(_unseated(x, leg), self.axis)
        return _unseated(x, self.legs[0])


def _room_in_delivery(slots: int, devices: int) -> int:
    """Of each device's tokens for one destination, another device is dealt an even share, rounded up."""
    return min(slots, slots // devices + devices)


def _ranks(x: Array) -> Array:
    return jnp.argsort(jnp.argsort(x))


def _exchanged(x: Array, axis: Axis) -> Array:
    return lax.all_to_all(x, axis, 1, 1, tiled=True)


def _seated(x: Array, leg: _Leg, fill: int) -> Array:
    empty = jnp.full_like(x, fill, shape=(len(x), leg.size, *x.shape[2:]))
    return jax.vmap(lambda row, seats, values: row.at[seats].add(values - fill, mode="drop"))(empty, leg.seats, x)


def _unseated(x: Array, leg: _Leg) -> Array:
    return jax.vmap(lambda row, seats: row.at[seats].get(mode="fill", fill_value=0))(x, leg.seats)
