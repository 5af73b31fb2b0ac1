"""The rows and batches that `jaxcp.data` makes and a layout takes. They are NumPy arrays on the host."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcp.attn.masks import PADDING
from jaxcp.attn.orders import Ordered
from jaxcp.models.visibility import TREES, LocalSpan, Range, Visibility


class Ahead(NamedTuple):
    """The input of MTP module k: the token k positions further on, and its target. Both are negative past the end."""

    tokens: Any
    targets: Any


class TreeLabels(NamedTuple):
    """Describes each token's place in a tree of documents that share prefixes, which is laid out depth first.

    Distances count from the token itself, so they hold wherever a layout puts its tree.
    """

    subtree: Any  # how many tokens see this one, including itself
    copies: Any  # how many documents pass through it
    windows: dict[LocalSpan, Any]  # how far back the oldest token lies that it sees in a local layer of each span


class Batch(NamedTuple):
    """Its arrays are `[batch, seq]`, or `[seq]` for one row. On the devices each is an `Ordered`."""

    tokens: Any
    targets: Any  # the document's next token, even if that lies in another row; negative where there is none
    positions: Any
    segment_ids: Any
    ahead: tuple[Ahead, ...] = ()
    tree: Any = None  # a `TreeLabels`, if prefixes are shared; a whole tree then has one segment id
    samples: Any = None  # for an `Objective`: the number, within the step, of the sample that has the target
    columns: Any = None  # for an `Objective`: a dict of float32 arrays, which hold the values of the targets
    lengths: Any = None  # the length of each token's document, if the model's RoPE depends on it
    visibility: Visibility | None = None  # the mask, if a loaded model was given one; else it follows from the above
    inputs_embeds: Any = None  # `[batch, seq, width]`, if a loaded model was given them

    @classmethod
    def stack(cls, rows: Iterable["Batch"]) -> "Batch":
        return jax.tree.map(lambda *x: np.stack(x), *rows)

    @property
    def copies(self) -> Any:
        """Where prefixes are shared, how many documents each token stands for."""
        return self.tree and self.tree.copies

    @property
    def fills(self) -> "Batch":
        """The value that each array has on padding."""
        ahead = (Ahead(PADDING, PADDING),) * len(self.ahead)
        return jax.tree.map(lambda _: 0, self)._replace(targets=PADDING, segment_ids=PADDING, ahead=ahead)


def visibility_of(rows: Batch, indices: Any, span: LocalSpan | None) -> Visibility:
    """Returns the mask of rows that hold plain arrays, with the given index for each token, for a model of `span`."""
    if rows.visibility:
        return replace(rows.visibility, indices=indices)
    if rows.tree is None:
        return Visibility(indices, rows.positions)
    oldest = indices - rows.tree.windows[span] if span else None
    query_range = Range(stop=indices + rows.tree.subtree)
    return Visibility(indices, rows.positions, query_range=query_range, oldest_on_path=oldest, kind=TREES)


def without_order(rows: Batch) -> Batch:
    """Replaces each `Ordered` by its array."""
    return jax.tree.map(lambda x: x.array, rows, is_leaf=lambda x: isinstance(x, Ordered))


def sample_slots(seq_len: int) -> int:
    """Returns how many numbers each row has for its samples. It is even, so that every pair starts at an even one."""
    return seq_len + seq_len % 2


class Row(NamedTuple):
    """A row whose tokens are read only when they are asked for. Any padding is at its end."""

    length: int
    documents: np.ndarray  # their lengths, as attention sees them
    at: Callable[[np.ndarray], Batch]  # reads the given columns, which must lie before the padding
    texts: np.ndarray | None = None  # the lengths of its pieces of text, where attention sees several as one

    @classmethod
    def of(cls, batch: Batch, index: int) -> "Row":
        ids = batch.segment_ids[index]
        edges = np.flatnonzero(np.diff(ids[ids >= 0], prepend=PADDING, append=PADDING))
        branches = np.flatnonzero(np.diff(batch.positions[index][ids >= 0], prepend=0, append=0) != 1)
        texts = None if batch.tree is None else np.diff(np.union1d(edges, branches))
        return cls(len(ids), np.diff(edges), lambda columns: jax.tree.map(lambda x: x[index, columns], batch), texts)

    @classmethod
    def blank(cls, length: int) -> "Row":
        return cls(length, np.zeros(0, int), lambda _: Batch(*np.zeros((4, 0), np.int32)))

    def whole(self) -> Batch:
        start = self.at(np.arange(self.documents.sum()))
        missing = self.length - len(start.tokens)
        return jax.tree.map(lambda x, fill: np.pad(x, (0, missing), constant_values=fill), start, start.fills)

    def with_lengths(self) -> "Row":
        """Returns the same row with `Batch.lengths`."""

        def at(columns: np.ndarray) -> Batch:
            document = np.cumsum(self.documents).searchsorted(columns, side="right")
            return self.at(columns)._replace(lengths=self.documents[document].astype(np.int32))

        return self._replace(at=at)

    def looking_ahead(self, depth: int) -> "Row":
        """Returns the same row with inputs for `depth` MTP modules. They never reach into the next document."""

        def at(columns: np.ndarray) -> Batch:
            ends = np.cumsum(self.documents if self.texts is None else self.texts)
            last = ends[ends.searchsorted(columns, side="right")] - 1

            def ahead(tokens: int) -> Ahead:
                later = self.at(np.minimum(columns + tokens, last))
                return Ahead(*(np.where(columns + tokens <= last, x, PADDING) for x in (later.tokens, later.targets)))

            return self.at(columns)._replace(ahead=tuple(map(ahead, range(1, depth + 1))))

        return self._replace(at=at) if depth else self
