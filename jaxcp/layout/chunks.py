"""A row's unbroken chunks, of which a device holds one in contiguous order and two in zigzag, inside `shard_map`."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxcp._arrays import Tree, ceil_div
from jaxcp.layout.routes import Axis, permute
from jaxcp.layout.zigzag import holder, swap_on_odd_devices


@dataclass(frozen=True)
class Chunks:
    axis: Axis
    per_device: int

    @property
    def count(self) -> int:
        return lax.axis_size(self.axis) * self.per_device

    def as_rows(self, shard: Array) -> Array:
        """Each chunk becomes a row of its own, which is how the other methods take them."""
        return shard.reshape(len(shard) * self.per_device, -1, *shard.shape[2:])

    def routes(self, slot: int, hops: int) -> list[tuple[int, int]]:
        """To the chunks whose numbers leave the remainder `slot`, from those `hops` after them."""
        devices = lax.axis_size(self.axis)
        takers = (chunk for chunk in range(slot, self.count, self.per_device) if 0 <= chunk + hops < self.count)
        return [(holder(chunk + hops, devices), holder(chunk, devices)) for chunk in takers]

    def by_remainder(self, own: Sequence[Tree]) -> Sequence[Tree]:
        """Turns a device's early and late chunk into its even and odd one, and the other way round."""
        return own if self.per_device == 1 else swap_on_odd_devices(own[0], own[1], self.axis)

    def from_before(self, x: Array, hops: int) -> Array:
        """What the chunk `hops` before each holds, or zeros where there is none."""
        if hops >= self.count:
            return jnp.zeros_like(x)
        slots = range(self.per_device)
        own = self.by_remainder([x[slot :: self.per_device] for slot in slots])
        arrived = [permute(own[(slot - hops) % len(own)], self.axis, self.routes(slot, -hops)) for slot in slots]
        return lax.collapse(jnp.stack(self.by_remainder(arrived), axis=1), 0, 2)

    def with_halo(self, x: Array, tokens: int) -> Array:
        """Each chunk after the `tokens` that come before it."""
        length = x.shape[1]
        reach = range(ceil_div(tokens, length), 0, -1)
        halo = (self.from_before(x[:, -min(length, tokens - (hops - 1) * length) :], hops) for hops in reach)
        return jnp.concatenate([*halo, x], axis=1)
