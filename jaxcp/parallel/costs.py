"""Estimates how long a forward and a backward pass take, from a model's sizes and the machine's rates.

The scheduler of dynamic groups, `jaxcp plan` and `jaxcp schedule` all take their times from here, and `counts` gives
them the sizes. The bytes come from the formulas that `strategy="auto"` chooses by. All arithmetic is Python's own, so
every host gets the same bits.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import groupby
from numbers import Integral, Real
from typing import NamedTuple

from jaxcp._arrays import ceil_div
from jaxcp.attn.strategies.choice import traffic

# A microbatch reads the weights and adds up their gradients, which takes about as long as this many tokens do.
OVERHEAD = 256


class AttentionLayer(NamedTuple):
    """One layer's entries in the fields of `Costs`."""

    heads: int
    key_heads: int
    dim: int
    window: int | None


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The sizes and rates that a `Scheduler` estimates times from. They decide its plans' speed, never a result.

    The defaults are for Llama 3 8B in bfloat16, on H100s in hosts of 8. Give the sizes that one device computes.

    Attributes:
        weights: How many weights a token is multiplied by, including the output head's.
        heads: The number of query heads. Like the next two, it may be a tuple with an entry for each layer.
        key_heads: The number of KV heads.
        dim: The head dim.
        windows: For each layer, how many keys a query sees at most, or `None` for all.
        itemsize: The bytes in one value of K or V.
        linear_rate: The FLOP/s that a device reaches in the products with weights.
        attention_rate: The FLOP/s that it reaches in attention.
        bandwidth_inside: The bytes a second that a device sends inside its host.
        bandwidth_between: The bytes a second that it sends to another host.
        devices_per_host: How many consecutive devices of the pool share a host.
        tile: The wasted work for each query and call of the kernel, counted in keys. Kernels compute whole tiles, so
            they also score some masked keys.
        overlaps: Whether exchanges run while the kernel does.
    """

    weights: float = 7_504_658_432
    heads: int | tuple[int, ...] = 32
    key_heads: int | tuple[int, ...] = 8
    dim: int | tuple[int, ...] = 128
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
        numbers += [("windows", window) for window in self.windows if window is not None]
        for name in ("heads", "key_heads", "dim"):
            if len(sizes := self._by_layer(getattr(self, name))) != len(self.windows):
                raise ValueError(f"{name} has {len(sizes)} entries, but windows has {len(self.windows)}; correct it.")
            numbers += [(name, size) for size, _ in groupby(sizes)]
        for name, value in numbers:
            if not (isinstance(value, Real) and 0 <= float(value) < math.inf) or (value == 0 and name != "tile"):
                raise ValueError(f"{name}={value!r} must be a finite number above 0; correct it.")
        if not isinstance(self.devices_per_host, Integral):
            raise ValueError(f"devices_per_host={self.devices_per_host!r} must be a whole number; correct it.")

    def _by_layer(self, size: int | tuple[int, ...]) -> tuple[int, ...]:
        return size if isinstance(size, tuple) else (size,) * len(self.windows)

    @cached_property
    def _layers(self) -> Counter[AttentionLayer]:
        return Counter(map(AttentionLayer, *map(self._by_layer, (self.heads, self.key_heads, self.dim)), self.windows))


class CostModel:
    """Gives the seconds that one rank of a ring needs, summed over all layers and both passes.

    A rank is one device, or `ulysses_size` devices that hold the same tokens and different heads after an all-to-all.
    With `skips_windows`, it leaves out the layers that have a window.
    """

    def __init__(self, costs: Costs, ulysses_size: int = 1, skips_windows: bool = False) -> None:
        self.costs = costs
        self.ulysses_size = ulysses_size
        self._pair_seconds: dict[int | None, float] = defaultdict(float)  # of all layers that have each window
        self._hop_bytes: dict[int | None, float] = defaultdict(float)  # the same, for each of a device's tokens
        self._all_to_all_bytes = 0.0
        for layer, count in costs._layers.items():
            if layer.window and skips_windows:
                continue
            heads = ceil_div(layer.heads, ulysses_size)
            kv_heads = ceil_div(layer.key_heads, ulysses_size)
            sent = traffic(1, 1, heads, kv_heads, 2 * layer.dim, costs.itemsize, ulysses_size)
            self._pair_seconds[layer.window] += count * 12 * heads * layer.dim / costs.attention_rate
            self._hop_bytes[layer.window] += count * sent.kv
            self._all_to_all_bytes += count * sent.all_to_all
        # In a layer with a window most steps of a ring are empty, so it gets no tile overhead per step and no overlap.
        self._per_query = costs.tile * self._pair_seconds.get(None, 0)
        self._hidden_share = costs.overlaps * self._hop_bytes.get(None, 0) / sum(self._hop_bytes.values())

    def linear(self, tokens: float) -> float:
        """The time of the products with weights."""
        return 6 * self.costs.weights * tokens / self.ulysses_size / self.costs.linear_rate

    def attention(self, length: int) -> float:
        """The time of causal attention over one document, if a single rank did all of it."""
        seconds = 0.0
        for window, per_pair in self._pair_seconds.items():
            reach = min(window or length, length)
            seconds += per_pair * (reach * (length - (reach - 1) / 2) + (self.costs.tile * length if window else 0))
        return seconds

    def call(self, attention: float, tokens: float, size: int) -> float:
        """Returns the time of one step of a ring of `size` ranks.

        `attention` is the time that its documents would take on one rank, and `tokens` is their total length.
        """
        return (attention / size + tokens * self._per_query) / size

    def hop(self, tokens: float, is_inside: bool) -> float:
        """The time to send a rank's K and V to another rank, inside its host or outside."""
        return self._sending(tokens / self.ulysses_size * sum(self._hop_bytes.values()), is_inside)

    def all_to_alls(self, tokens: float) -> float:
        """The time of all the all-to-alls among a rank's devices."""
        to_each = tokens / self.ulysses_size * self._all_to_all_bytes
        near = math.gcd(self.ulysses_size, self.costs.devices_per_host)
        return self._sending((near - 1) * to_each, True) + self._sending((self.ulysses_size - near) * to_each, False)

    def overlapped(self, call: float, sending: float) -> float:
        """The time of a kernel call and an exchange that start together."""
        return max(call, self._hidden_share * sending) + (1 - self._hidden_share) * sending

    def ring(self, lengths: Sequence[int], slots: float, context: int, has_backward: bool = True) -> float:
        """The time of a static layout's microbatch, in which `context` devices share these documents and `slots`.

        The estimate is optimistic: it assumes perfect balance, and no traffic in layers with a window. A teacher has no
        backward pass, which its `Costs` reflect only in their rates.
        """
        costs = self.costs
        ranks = context // self.ulysses_size
        slots /= ranks
        call = self.call(math.fsum(map(self.attention, lengths)), sum(lengths), ranks)
        if context == 1 or None not in self._pair_seconds:
            return self.linear(slots) + ranks * call
        full_layers = CostModel(costs, self.ulysses_size, skips_windows=True)
        hop = full_layers.hop(slots, is_inside=costs.devices_per_host % context == 0)
        if not has_backward:
            hops = (ranks - 1) * full_layers.overlapped(call, hop)
            return self.linear(slots) + full_layers.all_to_alls(slots) / 2 + call + hops
        hops = (ranks - 1) * full_layers.overlapped(call, (2 + 4 / costs.itemsize) * hop) + (hop if ranks > 1 else 0)
        return self.linear(slots) + full_layers.all_to_alls(slots) + call + hops

    def _sending(self, size: float, is_inside: bool) -> float:
        return size / (self.costs.bandwidth_inside if is_inside else self.costs.bandwidth_between)


class XorRingCosts:
    """Gives the seconds of the steps of `attn.strategies.xor_ring`, for ranks that hold `slots` tokens each."""

    def __init__(self, model: CostModel, slots: int) -> None:
        self._model = model
        hosts = model.costs.devices_per_host
        self._host = max(1, (hosts & -hosts) // model.ulysses_size)  # the largest group that is sure to lie in one host
        self._inside = model.hop(slots, is_inside=True)
        self._between = model.hop(slots, is_inside=False)
        # K and V travel in both passes, and the float32 sums in the backward pass. All do so while the kernel runs.
        self._hops = 2 + 4 / model.costs.itemsize

    def all_steps(self, call: float, size: int) -> float:
        """The time of a group of `size` ranks, each of whose kernel calls takes `call`."""
        far = max(size // self._host - 1, 0)
        return call + (size - 1 - far) * self._step(call, self._inside) + far * self._step(call, self._between)

    def second_half(self, call: float, size: int) -> float:
        """The time of the steps that a group of `size` makes, and a group of half that size does not."""
        far = size // 2 // self._host
        return (size // 2 - far) * self._step(call, self._inside) + far * self._step(call, self._between)

    def home(self, size: int) -> float:
        """The time of the last hop, which takes dk and dv back to their rank."""
        return 0 if size == 1 else self._inside if size <= self._host else self._between

    def _step(self, call: float, hop: float) -> float:
        return self._model.overlapped(call, self._hops * hop)
