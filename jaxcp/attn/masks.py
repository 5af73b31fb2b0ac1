"""Which keys a query sees.

Every token carries its labels through every exchange between devices, and whether a query sees a key depends only on
the two tokens' labels. So neither the order of the tokens nor the order of the exchanges can change a result.

A mask answers three questions. `visible` decides one pair of tokens, `classify` decides a whole tile of pairs, and
`left` and `right` say how far a query can reach. Strategies move the labels as a pytree and never look inside a mask.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxcp._arrays import pad_to_multiple

PADDING = -1
# With dynamic groups, the bits of a document's id from this one up hold the base-2 logarithm of its group's size.
GROUP_BIT = 26
# A mask that is made under `jit` cannot refuse bad input. Every stop of such a row holds this value instead.
INVALID = -(2**31)


class Labels(NamedTuple):
    """What a mask knows about each token. The arrays are int32 and have one shape, usually `[batch, seq]`.

    `start` and `stop` are optional. For a query they bound the `token_index` of the keys that it sees, and for a key
    that of the queries that see it.
    """

    segment: Any  # the token's document; negative on padding
    token_index: Any  # the token's index in its original row
    start: Any = None
    stop: Any = None

    def map(self, function: Callable[[Any], Any]) -> "Labels":
        return Labels(*(None if label is None else function(label) for label in self))

    def padded(self, multiple: int) -> "Labels":
        return self.map(lambda label: pad_to_multiple(label, multiple, value=PADDING))

    @property
    def has_range(self) -> bool:
        return self.start is not None or self.stop is not None


class LabelRange(NamedTuple):
    """The smallest and the largest labels in each block of tokens, without counting padding."""

    least: Labels
    most: Labels
    one_document: Any = None  # whether the block holds one document and no padding


@dataclass(frozen=True)
class Mask:
    """A query sees the keys of its own document, from `left` tokens before it to `right` tokens after it.

    Both ends are inclusive, and `None` is no limit. Causal attention is `right=0`. If the labels have ranges, each of
    the two tokens must also be in the other's range.
    """

    left: int | None = None
    right: int | None = None

    def visible(self, query: Labels, key: Labels) -> Any:
        """Says whether each query sees each key. The labels broadcast against each other."""
        lag = query.token_index - key.token_index
        pairs = self._in_window((query.segment == key.segment) & (query.segment >= 0), lag, lag)
        return _in_ranges(pairs, LabelRange(query, query), LabelRange(key, key))

    def classify(self, query: LabelRange, key: LabelRange) -> tuple[Any, Any]:
        """Says for each tile whether it may hold a visible pair, and whether it certainly holds only visible pairs."""
        least_lag = query.least.token_index - key.most.token_index
        most_lag = query.most.token_index - key.least.token_index
        share_a_document = (query.least.segment <= key.most.segment) & (key.least.segment <= query.most.segment)
        live = self._in_window(share_a_document, least_lag, most_lag)
        full = self._in_window(share_a_document & query.one_document & key.one_document, most_lag, least_lag)
        # Swapping the extremes turns a test of the most favourable pair into a test of the least favourable one.
        swapped = (LabelRange(side.most, side.least) for side in (query, key))
        return _in_ranges(live, query, key), _in_ranges(full, *swapped)

    def _in_window(self, pairs: Any, left_lag: Any, right_lag: Any) -> Any:
        """Narrows `pairs` to the window. A lag is a query's index minus a key's, and each end tests its own lag."""
        if self.left is not None:
            pairs = pairs & (left_lag <= self.left)
        if self.right is not None:
            pairs = pairs & (right_lag >= -self.right)
        return pairs


def _in_ranges(pairs: Any, query: LabelRange, key: LabelRange) -> Any:
    """Narrows `pairs` to those in which each side's widest range reaches some token of the other side."""
    for own, other in ((query, key), (key, query)):
        if own.least.start is not None:
            pairs = pairs & (own.least.start <= other.most.token_index)
        if own.most.stop is not None:
            pairs = pairs & (other.least.token_index < own.most.stop)
    return pairs


class _Ends(NamedTuple):
    start: Any
    stop: Any


class MaskRange(_Ends):
    """A `key_range` or a `query_range` of `jaxcp.masks`, whose type says what kind of mask it belongs to.

    JAX keeps the type of a named tuple in the structure of a pytree, so the meaning is static, and survives `jit`,
    `vmap`, `shard_map` and `jax.tree.map`. A plain pair has no meaning beyond its values.
    """

    is_causal: bool  # whether no token sees a later one
    is_tree = False  # whether each token follows its parent, which need not be the token before it
    has_two_copies = False  # whether each document holds its text twice, with the same positions in both copies

    @property
    def indices_are_distances(self) -> bool:
        """Whether two tokens are as far apart in their text as in the row."""
        return not (self.is_tree or self.has_two_copies)


class CausalRange(MaskRange):
    is_causal = True


class TreeRange(CausalRange):
    is_tree = True


class BidirectionalRange(MaskRange):
    is_causal = False


class DiffusionRange(BidirectionalRange):
    has_two_copies = True


def mask_ranges(*ranges: Any) -> list[MaskRange]:
    """Returns those of the ranges that know their mask."""
    return [each for each in ranges if isinstance(each, MaskRange)]
