"""Packs documents into rows of `seq_len` tokens, from their lengths alone.

There are two methods. Here they pack documents A, B, C and D of 5, 10, 4 and 3 tokens into rows of 8:

    concatenate     best_fit
    AAAAABBB        BBBBBBBB
    BBBBBBBC        AAAAADDD
    CCCDDD..        BBCCCC..

`concatenate` lays the documents end to end, and cuts wherever a row ends. That wastes no space, but it cuts C although
C would fit a row. The tokens after a cut cannot attend to those before it.

`best_fit` cuts only documents that are longer than a row, at multiples of `seq_len`. It then packs the pieces by
best-fit decreasing: it takes them from the longest to the shortest, and puts each into the row with the least free
space that can still hold it. If there is no such row, it opens a new one. Above, A and C each open a row. D fits both,
and goes to A's because that has less room left. This is the method of "Fewer Truncations Improve Language Modeling"
(Ding et al. 2024, arXiv 2404.10830).
"""

import bisect
import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from jaxcp.data.config import LongDocuments, PackingMethod


class Pieces(NamedTuple):
    """A table with one entry for each piece, sorted by row. A piece is a document, or the part of one in a row."""

    row: np.ndarray
    document: np.ndarray
    offset: np.ndarray  # where the piece starts in its document
    length: np.ndarray

    def take(self, which: np.ndarray | slice) -> "Pieces":
        return Pieces(*(x[which] for x in self))


def kept_lengths(
    lengths: np.ndarray, seq_len: int, long_documents: LongDocuments, unsplittable: np.ndarray
) -> np.ndarray:
    """Returns how many tokens each document keeps. `unsplittable` marks the documents that must stay in one row."""
    if long_documents in ("auto", "split"):
        return np.where(unsplittable, np.minimum(lengths, seq_len), lengths)
    return np.where(lengths <= seq_len, lengths, seq_len if long_documents == "truncate" else 0)


def pack(lengths: np.ndarray, seq_len: int, method: PackingMethod, unsplittable: np.ndarray | None = None) -> Pieces:
    """`unsplittable` marks the documents that must stay in one row. None of them may be longer than a row."""
    starts = np.cumsum(lengths) - lengths
    if method == "concatenate" and unsplittable is not None and unsplittable.any():
        starts += _padding_before(starts, lengths, seq_len, unsplittable)
    # `concatenate` first cuts a document where its row ends, and `best_fit` only after `seq_len` tokens.
    lead = starts % seq_len if method == "concatenate" else np.zeros_like(starts)
    counts = np.where(lengths > 0, (lead + lengths + seq_len - 1) // seq_len, 0)
    document = np.repeat(np.arange(len(lengths)), counts)
    cut = (np.arange(len(document)) - (np.cumsum(counts) - counts)[document]) * seq_len - lead[document]
    offset = np.maximum(cut, 0)
    length = np.minimum(cut + seq_len, lengths[document]) - offset
    if method == "concatenate":
        return Pieces((starts[document] + offset) // seq_len, document, offset, length)
    row = _best_fit(length, seq_len)
    return Pieces(row, document, offset, length).take(np.argsort(row, kind="stable"))


def _padding_before(starts: np.ndarray, lengths: np.ndarray, seq_len: int, unsplittable: np.ndarray) -> np.ndarray:
    """Returns the total padding before each document.

    Padding arises where an unsplittable document does not fit the rest of its row, and so starts the next one.
    """
    gaps = []
    total = 0
    for start, length in zip(starts[unsplittable].tolist(), lengths[unsplittable].tolist(), strict=True):
        room = -(start + total) % seq_len
        gaps.append(room if room < length else 0)
        total += gaps[-1]
    padding = np.zeros_like(starts)
    padding[unsplittable] = gaps
    return np.cumsum(padding)


def _best_fit(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """Returns each piece's row, by best-fit decreasing."""
    rooms: list[int] = []  # the distinct amounts of free space among the rows, in ascending order
    rows_with: dict[int, list[int]] = defaultdict(list)
    rows = []  # `rows[i]` takes the next `counts[i]` pieces
    counts = []
    new_rows = itertools.count()
    sizes, size_counts = np.unique(lengths, return_counts=True)
    for size, left in zip(sizes[::-1].tolist(), size_counts[::-1].tolist(), strict=True):
        while left:
            if (index := bisect.bisect_left(rooms, size)) == len(rooms):
                room = seq_len
                row = next(new_rows)
            else:
                room = rooms[index]
                row = rows_with[room].pop()
                if not rows_with[room]:
                    del rooms[index]
            # This row stays the best fit for pieces of this size until no more fit, so they all go in at once.
            count = min(left, room // size)
            rows.append(row)
            counts.append(count)
            left -= count
            room -= count * size
            if room:
                if not rows_with[room]:
                    bisect.insort(rooms, room)
                rows_with[room].append(row)
    row_of = np.empty_like(lengths)
    row_of[np.argsort(-lengths, kind="stable")] = np.repeat(rows, counts)
    return row_of
