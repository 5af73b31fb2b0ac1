"""Runs a recurrent block on one device's shards, whatever order attention wants its tokens in."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array, lax

from jaxcp.api.deltanet import gated_deltanet
from jaxcp.api.ordered import Ordered
from jaxcp.layout.detour import Detour
from jaxcp.layout.orders import CHUNKS_PER_DEVICE

Block = Callable[[Array, Callable[..., Array]], Array]


def in_sequence(axis: tuple[str, ...], ids: Ordered) -> Callable[[Block, Array], Array]:
    """From an order with no unbroken chunks the whole block makes a detour: its input is narrower than q, k and v."""
    if ids.order.kind in CHUNKS_PER_DEVICE:

        def in_place(*arrays: Any, **options: Any) -> Array:
            ordered: Any = map(ids.with_array, arrays)
            return gated_deltanet(*ordered, axis=axis, segment_ids=ids, **options).array

        return lambda block, x: block(x, in_place)
    if lax.axis_size(axis) == 1:  # every order leaves the documents whole
        return lambda block, x: block(x, partial(gated_deltanet, axis=axis, segment_ids=ids.array))
    detour = Detour.of(ids.order.places, axis)
    recur = partial(gated_deltanet, axis=axis, segment_ids=detour.there(ids.array))
    return lambda block, x: detour.back(block(detour.there(x), recur))
