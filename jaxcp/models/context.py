"""All that a layer is told of the batch and of the layout."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxcp._shapes import Float
from jaxcp.models.architecture import LayerKind
from jaxcp.models.rope import Turns

Hidden = Float[Array, "batch seq width"]


def _unchanged(x: Array) -> Array:
    return x


class Context(NamedTuple):
    """Tokens may be in any order."""

    turns: dict[LayerKind, Turns]
    attend: Callable[..., Array]  # (kind, q, k, v, **options of the layer) -> causal attention within documents
    in_sequence: Any = None  # (block, x) -> block(x, recur), where `recur` is `gated_deltanet` for the tokens it gets
    is_token: Any = None  # [batch, seq]; false on padding
    enter: Callable[[Array], Array] = _unchanged  # from the residual stream to a block's input
    leave: Callable[[Array], Array] = _unchanged  # from this device's part of a block's output to the stream
    in_tiles: Callable[..., Array] = operator.call  # (block, x) -> block(x), for a block that treats each token alone
