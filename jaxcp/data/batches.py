"""Packs documents into rows, and rows into batches that depend only on the seed and the step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import grain
import numpy as np

from jaxcp._arrays import ceil_div
from jaxcp._errors import InputError
from jaxcp.mask import PADDING


class Batch(NamedTuple):
    """int32 arrays of `[batch, seq]`, or `[seq]` for one row. A train step takes each as an `Ordered`."""

    tokens: Any
    targets: Any  # the next token of the same document and row; negative where there is none
    positions: Any  # within the document, or from the start of the row if the document began earlier
    segment_ids: Any


class PackedRows:
    """The documents end to end, cut into rows. Only the last row has padding."""

    def __init__(self, documents: Sequence[Any], seq_len: int) -> None:
        """A document is an array of token ids, or `bytes`."""
        self.stream = np.concatenate([np.asarray(memoryview(document)) for document in documents])
        self.bounds = np.cumsum([0, *map(len, documents)])
        self.seq_len = seq_len
        # A last row of one token would hold no target.
        self.rows = ceil_div(len(self.stream) - 1, seq_len)
        if not any(self[row].targets.max() >= 0 for row in range(self.rows)):
            raise InputError(
                f"data.files hold {len(self.stream)} tokens, and none follows another in its file and row, so there "
                "is nothing to predict; give longer text."
            )

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> Batch:
        place = np.arange(self.seq_len)
        offset = row * self.seq_len + place
        is_real = offset < len(self.stream)
        document = np.searchsorted(self.bounds, offset, side="right") - 1
        tokens = np.where(is_real, self.stream.take(offset, mode="clip").astype(np.int32), 0)
        has_next = is_real & (offset + 1 < self.bounds.take(document + 1, mode="clip")) & (place + 1 < self.seq_len)
        targets = np.where(has_next, np.roll(tokens, -1), PADDING)
        positions = np.minimum(offset - self.bounds[document], place)
        segment = np.where(is_real, document - document[0], PADDING)
        return Batch(*(x.astype(np.int32) for x in (tokens, targets, positions, segment)))


def shuffled_batches(rows: PackedRows, batch_size: int, seed: int) -> grain.MapDataset:
    """An endless sequence of batches with random access, shuffled anew in each epoch."""
    return grain.MapDataset.source(rows).shuffle(seed).repeat().batch(batch_size)
