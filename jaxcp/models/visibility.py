"""Derives which keys a layer's queries see, from the batch's mask and the kind of layer.

Every context, the choice of a strategy and the dealing of tiles ask this module, so they cannot disagree. A *local*
layer has a window or chunks. In a tree, those go along each token's path and not along the row.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

AttentionKind = Literal["full_attention", "sliding_attention"]
LayerKind = Literal[AttentionKind, "chunked_attention", "linear_attention"]
Window = tuple[int, int | None]  # how far a query sees to its left and to its right, as in `local_window_size`


class Range(NamedTuple):
    """Indices in the row, for each token. None is no limit."""

    start: Array | None = None
    stop: Array | None = None


class LocalSpan(NamedTuple):
    """How many tokens a model's local layers see."""

    size: int
    is_chunk: bool = False  # whether the span starts again at each multiple of its size, and does not slide


class MaskKind(NamedTuple):
    """What is known about a batch's mask when compiling."""

    is_causal: bool = True
    has_ranges: bool = False
    is_tree: bool = False  # whether a token may follow another than the one before it
    has_two_copies: bool = False  # whether each document holds its text twice, as in block diffusion

    def window(self, window: Window | None) -> Window | None:
        """Returns the part of a local layer's limit that the distance between two indices can express."""
        if window is None or self.is_tree or self.has_two_copies:
            return None
        return window[0], 0 if self.is_causal else None

    def has_ranges_in(self, kind: LayerKind) -> bool:
        """Whether the mask of this kind of layer has ranges. `Visibility.of_layer` expresses chunks through them."""
        return self.has_ranges or kind == "chunked_attention"


CAUSAL = MaskKind()
TREES = MaskKind(has_ranges=True, is_tree=True)


class LayerMask(NamedTuple):
    """The fields are those arguments of `attention` that, with the segment ids, make one layer's mask."""

    is_causal: bool
    local_window_size: Window | None
    key_range: Range
    query_range: Range


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Visibility:
    """A batch's mask. The arrays are `[batch, seq]` in the order of the tokens, on the devices or on the host."""

    indices: Any  # each token's index in its row
    depths: Any  # how many tokens of its document come before each token
    key_range: Range = field(default_factory=Range)
    query_range: Range = field(default_factory=Range)
    oldest_on_path: Any = None  # in a tree, the index of the oldest key that a query of a local layer sees
    kind: MaskKind = field(default=CAUSAL, metadata={"static": True})

    def of_layer(self, kind: LayerKind, window: Window | None) -> LayerMask:
        """In a chunked layer, `window` reaches as far back as a chunk's last token sees."""
        start = self.key_range.start
        if window and (self.kind.is_tree or kind == "chunked_attention"):
            oldest = self.oldest_on_path if self.kind.is_tree else self.indices - self.depths % (window[0] + 1)
            start = oldest if start is None else jnp.maximum(start, oldest)
        key_range = Range(start, self.key_range.stop)
        return LayerMask(self.kind.is_causal, self.kind.window(window), key_range, self.query_range)


def oldest_seen(positions: Array, kind: LayerKind, window: Window | None) -> Array:
    """Returns the position of the oldest key that a causal query at each of these positions sees in its document."""
    mask = Visibility(indices=positions, depths=positions).of_layer(kind, window)
    oldest = jnp.zeros_like(positions) if mask.key_range.start is None else mask.key_range.start
    return jnp.maximum(oldest, positions - mask.local_window_size[0]) if mask.local_window_size else oldest
