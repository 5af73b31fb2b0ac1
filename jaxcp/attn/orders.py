"""Token orders, which balance the work between devices, and arrays that record which order they are in.

Under a causal mask, late queries see more keys than early ones. If each device held one contiguous part of the row, the
last device would do most of the work. An order rearranges the row so that each gets an equal part. Zigzag is the order
of Llama 3 (Grattafiori et al., arXiv 2407.21783), and striped is that of Brandon et al. (arXiv 2311.09431).

An order is an array that gives, for each slot, the index of its token in the original row. The slots are split into
equal contiguous parts, and device r holds part r. If the row must be padded, the extra slots have indices from the
row's length on.
"""

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P

from jaxcp._arrays import ceil_div, checked_count, is_known
from jaxcp.attn.block_map import count_live_tiles
from jaxcp.attn.checks import all_valid, checked_mask, clipped_to_int32, whole_row_labels
from jaxcp.attn.masks import PADDING, Labels, Mask

OrderKind = Literal["contiguous", "zigzag", "striped", "dealt"]
# In these orders a device holds unbroken chunks, so a token's neighbours are on known devices.
CHUNKS_PER_DEVICE = {"contiguous": 1, "zigzag": 2}

LARGEST_DEALT_TILE = 512  # a multiple of every kernel's tiles
LEAST_TILES_PER_DEVICE = 16
_KERNEL_TILES = 128, 512
_NEARLY_EVEN = 1.03


def contiguous_order(length: int, multiple: int) -> np.ndarray:
    return np.arange(length + -length % multiple, dtype=np.int32)


def zigzag_order(length: int, devices: int) -> np.ndarray:
    """Cuts the row into 2n chunks, and gives device r the chunks r and 2n - 1 - r: one cheap and one expensive."""
    chunks = contiguous_order(length, 2 * devices).reshape(2 * devices, -1)
    return np.concatenate([chunks[:devices], chunks[: devices - 1 : -1]], axis=1).ravel()


def striped_order(length: int, devices: int) -> np.ndarray:
    """Device r gets tokens r, r + n, r + 2n and so on."""
    return contiguous_order(length, devices).reshape(-1, devices).T.ravel()


def dealt_tile(length: int, devices: int) -> int:
    most = max(1, min(LARGEST_DEALT_TILE, ceil_div(length, devices) // LEAST_TILES_PER_DEVICE))
    return 1 << (most.bit_length() - 1)


def dealt_order(queries: Labels, keys: Labels, devices: int, mask: Mask) -> np.ndarray:
    """Cuts each row into tiles, and gives every device the same number of them and about the same work."""
    length = queries.segment.shape[1]
    tile = dealt_tile(length, devices)
    # Each device gets an even number of tiles, because the xla kernel always cuts a shard into an even number.
    indices = contiguous_order(length, 2 * tile * devices)

    def order_of(row: int) -> np.ndarray:
        row_queries, row_keys = (side.map(lambda label: label[row : row + 1]) for side in padded)
        live = (count_live_tiles(mask, row_queries, row_keys, min(tile, block)) for block in _KERNEL_TILES)
        counts = np.array([each.reshape(len(indices) // tile, -1).sum(1) for each in live])
        fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        return indices.reshape(-1, tile)[np.sort(_even_out(fractions, _deal(counts[0], devices)))].ravel()

    pad = partial(np.pad, pad_width=[(0, 0), (0, len(indices) - length)], constant_values=PADDING)
    padded = queries.map(pad), keys.map(pad)
    return np.array([order_of(row) for row in range(len(queries.segment))])


def _deal(work: np.ndarray, devices: int) -> np.ndarray:
    """Gives each tile, starting with the most expensive, to the least loaded device that still has room."""
    assigned: list[list[int]] = [[] for _ in range(devices)]
    with_room = [(0, device) for device in range(devices)]
    for tile in np.argsort(-work, kind="stable").tolist():
        load, device = heapq.heappop(with_room)
        assigned[device].append(tile)
        if len(assigned[device]) < len(work) // devices:
            heapq.heappush(with_room, (load + int(work[tile]), device))
    return np.array(assigned)


def _even_out(work: np.ndarray, assigned: np.ndarray) -> np.ndarray:
    """Swaps tiles between the busiest device and another, until the work is nearly even for every kernel's tile size.

    `work` is `[tile sizes, tiles]`, and each of its rows sums to 1. The search stops early, because swaps make the
    single steps of a ring less even.
    """
    stride = ceil_div(assigned.shape[1], 2 * LEAST_TILES_PER_DEVICE)  # a sample keeps the search linear
    for _ in range(4 * len(assigned)):
        loads = work[:, assigned].sum(-1, keepdims=True)
        busiest, offered = loads.max(0).argmax(), work[:, assigned[:, ::stride]]
        moved = offered[:, busiest, :, None, None] - offered[:, None]
        peak = np.maximum(loads[:, busiest, None, None] - moved, loads[:, None] + moved).max(0)
        if loads.max() * len(assigned) <= _NEARLY_EVEN or peak.min() >= loads.max():
            break
        own, other, theirs = np.multiply(np.unravel_index(peak.argmin(), peak.shape), (stride, 1, stride))
        assigned[busiest, own], assigned[other, theirs] = assigned[other, theirs], assigned[busiest, own]
    return assigned


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class TokenOrder:
    """An assignment of the tokens of rows of `length` to `devices`. Make one with a class method.

    It is a pytree in which only `places` is data, so orders of one kind and size share a compiled program.

    Attributes:
        places: `[batch or 1, slots]`. For each slot, it holds the index of the slot's token in the original row. There
            may be more slots than tokens. The extra ones have indices from `length` on, and count as padding.
    """

    places: Any
    kind: str = field(metadata={"static": True})
    devices: int = field(metadata={"static": True})
    length: int = field(metadata={"static": True})

    @classmethod
    def contiguous(cls, length: int, devices: int) -> "TokenOrder":
        """Makes the natural order, padded so that the devices divide it."""
        return cls._fixed("contiguous", contiguous_order, length, devices)

    @classmethod
    def zigzag(cls, length: int, devices: int) -> "TokenOrder":
        """Gives each device an early and a late chunk, which balances one causal document."""
        return cls._fixed("zigzag", zigzag_order, length, devices)

    @classmethod
    def striped(cls, length: int, devices: int) -> "TokenOrder":
        """Gives each device every n-th token, which balances any mask but leaves more tiles partial."""
        return cls._fixed("striped", striped_order, length, devices)

    @classmethod
    def dealt(
        cls,
        segment_ids: Any = None,
        devices: int | None = None,
        *,
        is_causal: bool | None = None,
        local_window_size: Any = None,
        key_range: Any = None,
        query_range: Any = None,
    ) -> "TokenOrder":
        """Assigns tiles of tokens by their work under this mask, which balances any rows. It runs on the host.

        It takes the arguments that `attention` will get, so `dealt(devices=8, **jaxcp.masks.tree(parents))` works.
        Without a range, `segment_ids` and `is_causal` are required.
        """
        queries, keys = whole_row_labels(segment_ids, key_range, query_range, "tiles are dealt on the host")
        if is_causal is None and not (queries.has_range or keys.has_range):
            raise TypeError("is_causal is missing, but it decides each tile's work; pass what attention will get.")
        mask = checked_mask(False if is_causal is None else is_causal, local_window_size, key_range, query_range)
        count = checked_count("devices", devices)
        return cls(dealt_order(queries, keys, count, mask), "dealt", count, queries.segment.shape[1])

    @classmethod
    def _fixed(cls, kind: str, indices: Callable[[int, int], np.ndarray], length: int, devices: int) -> "TokenOrder":
        length, devices = checked_count("length", length), checked_count("devices", devices)
        return cls(indices(length, devices)[None], kind, devices, length)

    def reorder(self, x: Any, fill: float = 0) -> "Ordered":
        """Puts `[batch, length, ...]` in this order, with `fill` in the extra slots. NumPy arrays stay on the host.

        Unsigned integers become int32 if `fill` is negative.
        """
        if not isinstance(x, Array | np.ndarray):
            raise TypeError(f"reorder got a {type(x).__name__}, but takes an array in natural order; pass one.")
        if x.shape[1:2] != (self.length,) or len(self.places) not in (1, len(x)):
            rows = "batch" if len(self.places) == 1 else len(self.places)
            raise ValueError(f"reorder got shape {x.shape}, but this order is for [{rows}, {self.length}, ...].")
        if jnp.issubdtype(x.dtype, jnp.unsignedinteger) and np.ndim(fill) == 0 and is_known(fill) and fill < 0:
            x = _signed(x)
        xp = _numpy_for(self.places)
        order = replace(self, places=xp.broadcast_to(self.places, (len(x), self.places.shape[1])))
        return Ordered(take_tokens(x, self.places, fill), order)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Ordered:
    """An `array` of `[batch, slots, ...]` that is in `order`. Attention takes a plain array to be in natural order."""

    array: Any
    order: TokenOrder

    def with_array(self, array: Any) -> "Ordered":
        """Wraps another array of the same tokens, such as a projection of this one."""
        if getattr(array, "shape", ())[:2] != self.order.places.shape:
            raise ValueError(
                f"with_array got shape {getattr(array, 'shape', None)}, but it must start with [batch, slots] = "
                f"{self.order.places.shape}; for an array in natural order, use order.reorder."
            )
        return Ordered(array, self.order)

    def restore(self) -> Any:
        """Returns the array in natural order, without the extra slots."""
        if (slots := self.order.places.shape[1]) < self.order.length:
            raise ValueError(
                f"restore got {slots} of a row's {self.order.length} tokens, but needs all; call it outside shard_map."
            )
        indices = whole_rows(self.order.places)
        return take_tokens(self.array, _numpy_for(indices).argsort(indices, axis=1)[:, : self.order.length], 0)


def _signed(x: Any) -> Any:
    """Converts unsigned integers to int32."""
    if not np.can_cast(x.dtype, np.int32) and is_known(x) and (largest := np.asarray(x).max()) >= 2**31:
        raise ValueError(f"reorder got {largest} as {x.dtype}, but with a negative fill all values must fit int32.")
    return clipped_to_int32(x)


def _numpy_for(*arrays: Any) -> Any:
    return np if all(isinstance(x, np.ndarray) for x in arrays) else jnp


def whole_rows(x: Any) -> Any:
    """Replicates an array over Explicit mesh axes, along which JAX cannot index."""
    if not isinstance(x, Array) or not any((sharding := jax.typeof(x).sharding).spec):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=P()))


def take_tokens(x: Any, indices: Any, fill: float) -> Any:
    """Returns `x[row, indices[row]]`, with `fill` where an index is past the end."""
    xp, length = _numpy_for(x, indices), x.shape[1]
    indices = whole_rows(indices).reshape(*indices.shape, *[1] * (x.ndim - 2))
    taken = xp.take_along_axis(whole_rows(x), xp.minimum(indices, length - 1), axis=1)
    return _split_like(xp.where(indices < length, taken, xp.asarray(fill, x.dtype)), x)


def _split_like(x: Any, original: Any) -> Any:
    """Shards `x` again over the Explicit axes of `original`, where they still divide its shape."""
    if not isinstance(original, Array) or not any((sharding := jax.typeof(original).sharding).spec):
        return x

    def divides(size: int, names: Any) -> bool:
        return size % math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names)) == 0

    spec = (names if divides(size, names) else None for size, names in zip(x.shape, sharding.spec, strict=False))
    return jax.sharding.reshard(x, sharding.update(spec=P(*spec)))


def check_devices(name: str, order: TokenOrder, devices: int, axis: Any) -> None:
    if order.devices != devices:
        raise ValueError(
            f"{name} is ordered for {order.devices} devices, but axis={axis!r} has {devices}; make the order "
            f"with devices={devices}, or check the mesh."
        )


def are_ordered(given: dict[str, Any]) -> bool:
    """Says whether all the arrays are `Ordered`, and refuses a mixture of ordered and plain ones."""
    ordered = [name for name, x in given.items() if isinstance(x, Ordered)]
    if ordered and (plain := [name for name in given if name not in ordered]):
        raise TypeError(
            f"{ordered[0]} is Ordered and {plain[0]} is a plain array, but {', '.join(given)} must be alike; use "
            "with_array for tokens that are in order already, and else order.reorder."
        )
    return bool(ordered)


def orders_agree(*groups: dict[str, Any]) -> Array | None:
    """Raises an error if the `Ordered` arrays of a group are not all in the order of its first.

    Under `jit` two dealt orders cannot be compared in Python. Then it returns a traced value that says whether they
    agree.
    """
    pairs = [(first, other) for first, *others in (group.items() for group in groups) for other in others]
    return all_valid(*(_agrees(*first, *other) for first, other in pairs if isinstance(other[1], Ordered)))


def _agrees(name: str, first: Ordered, other_name: str, other: Ordered) -> Any:
    a, b = first.order, other.order
    agrees: Any = (a.kind, a.devices, a.length) == (b.kind, b.devices, b.length)
    if agrees and a.kind == "dealt" and a.places is not b.places:
        agrees = (whole_rows(a.places) == whole_rows(b.places)).all()
    if isinstance(agrees, jax.core.Tracer):
        return agrees
    if not agrees:
        raise ValueError(
            f"{name} ({a.kind}, {a.length} tokens on {a.devices} devices) and {other_name} ({b.kind}, {b.length} on "
            f"{b.devices}) must be in one order; make one from the other with with_array."
        )
    return None
