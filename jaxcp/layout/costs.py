"""What a forward and a backward pass take, by the model's sizes and the machine's rates.

It sticks to Python's own arithmetic, which gives every host the same bits.
"""

import math
from collections import Counter
from dataclasses import dataclass, fields
from numbers import Integral, Real

from jaxcp._arrays import ceil_div


@dataclass(frozen=True, kw_only=True)
class Costs:
    """A scheduler's estimates. They decide its plans' speed, and never a result.

    The defaults are Llama 3 8B in bfloat16, on H100s in hosts of 8. Give the sizes that one device computes.

    Attributes:
        weights: In the matrices that a token passes, the head's included.
        windows: For each layer, how many keys a query sees at most, or `None`.
        itemsize: Bytes in a value of K or V.
        linear_rate: FLOP/s in those matrices.
        attention_rate: FLOP/s in attention.
        bandwidth_inside: Bytes a second that a device sends inside its host.
        bandwidth_between: The same, to another host.
        devices_per_host: How many consecutive devices of the pool share one.
        tile: The keys that a query is scored against in vain, at the edges of tiles, in each call of the kernel.
        overlaps: Whether exchanges run beside the kernel.
    """

    weights: float = 7_504_658_432
    heads: int = 32
    key_heads: int = 8
    dim: int = 128
    windows: tuple[int | None, ...] = (None,) * 32
    itemsize: int = 2
    linear_rate: float = 500e12
    attention_rate: float = 400e12
    bandwidth_inside: float = 450e9
    bandwidth_between: float = 50e9
    devices_per_host: int = 8
    tile: int = 128
    overlaps: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.windows, tuple | list) or not self.windows:
            raise ValueError(f"windows={self.windows!r} must have an entry for each layer; try (None,) * layers.")
        object.__setattr__(self, "windows", tuple(self.windows))
        numbers = [(each.name, getattr(self, each.name)) for each in fields(self) if each.type in (int, float)]
        for name, value in numbers + [("windows", window) for window in self.windows if window is not None]:
            if not (isinstance(value, Real) and 0 <= float(value) < math.inf) or (value == 0 and name != "tile"):
                raise ValueError(f"{name}={value!r} must be a finite number above 0; correct it.")
        if not isinstance(self.devices_per_host, Integral):
            raise ValueError(f"devices_per_host={self.devices_per_host!r} must be a whole number; correct it.")


class Clock:
    """Seconds, over all layers and both passes, of a member of a group.

    A member is `ulysses_size` devices that have traded their split of its tokens for a split of the heads.
    """

    def __init__(self, costs: Costs, ulysses_size: int = 1) -> None:
        self.costs, self.ulysses_size, self._layers = costs, ulysses_size, Counter(costs.windows)
        self._heads, self._key_heads = (ceil_div(count, ulysses_size) for count in (costs.heads, costs.key_heads))
        self._per_pair = 12 * self._heads * costs.dim / costs.attention_rate
        # Under a window few calls of the kernel have any work: they waste no edges, and hide no traffic.
        self._per_query = self._layers[None] * costs.tile * self._per_pair
        self._hidden_share = costs.overlaps * self._layers[None] / len(costs.windows)

    def linear(self, tokens: float) -> float:
        return 6 * self.costs.weights * tokens / self.ulysses_size / self.costs.linear_rate

    def attention(self, length: int) -> float:
        """Of a causal document, on one member."""
        pairs = 0.0
        for window, layers in self._layers.items():
            reach = min(window or length, length)
            pairs += layers * (reach * (length - (reach - 1) / 2) + (self.costs.tile * length if window else 0))
        return pairs * self._per_pair

    def call(self, attention: float, tokens: float, size: int) -> float:
        """One of a member's `size` calls of the kernel, for documents with these sums in a group of `size`."""
        return (attention / size + tokens * self._per_query) / size

    def send(self, tokens: float, heads: float, is_inside: bool) -> float:
        """Of two arrays in each layer, such as K and V."""
        costs = self.costs
        bandwidth = costs.bandwidth_inside if is_inside else costs.bandwidth_between
        return 2 * tokens * heads * costs.dim * costs.itemsize * len(costs.windows) / bandwidth

    def trip(self, tokens: float, is_inside: bool) -> float:
        """Of a member's K and V to another."""
        return self.send(tokens, self._key_heads, is_inside)

    def trade(self, tokens: float) -> float:
        """Of all the all-to-alls within a member."""
        size, heads = self.ulysses_size, 2 * (self._heads + self._key_heads)
        near = math.gcd(size, self.costs.devices_per_host)
        return self.send(tokens / size, heads * (near - 1), True) + self.send(
            tokens / size, heads * (size - near), False
        )

    def beside(self, call: float, traffic: float) -> float:
        return max(call, self._hidden_share * traffic) + (1 - self._hidden_share) * traffic


class Walk:
    """Seconds of the steps of `strategies.dynamic`, for members that hold `slots` tokens."""

    def __init__(self, clock: Clock, slots: int) -> None:
        self._clock, hosts = clock, clock.costs.devices_per_host
        self._host = max(1, (hosts & -hosts) // clock.ulysses_size)  # the largest group that is sure to lie in one
        self._inside, self._between = clock.trip(slots, True), clock.trip(slots, False)
        self._hidden_trips = 1 + 4 / clock.costs.itemsize  # the forward pass's keys, and the float32 sums

    def whole(self, call: float, size: int) -> float:
        far = max(size // self._host - 1, 0)
        return call + (size - 1 - far) * self._step(call, self._inside) + far * self._step(call, self._between)

    def second_half(self, call: float, size: int) -> float:
        """The steps that a group of `size` makes and one of half that size does not."""
        far = size // 2 // self._host
        return (size // 2 - far) * self._step(call, self._inside) + far * self._step(call, self._between)

    def home(self, size: int) -> float:
        return 0 if size == 1 else self._inside if size <= self._host else self._between

    def _step(self, call: float, trip: float) -> float:
        return trip + self._clock.beside(call, self._hidden_trips * trip)
