"""Tokenised documents, as two flat arrays that may lie on disk."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

TOKEN = np.dtype("<i4")  # its id, or `~id` if it is no target
DOCUMENT = np.dtype([(name, "<i8") for name in ("end", "targets", "file", "line", "number")])


class Corpus(NamedTuple):
    tokens: np.ndarray  # of all documents, end to end
    documents: np.ndarray

    @classmethod
    def of(cls, documents: Sequence[Sequence[int] | np.ndarray]) -> "Corpus":
        """In memory, from each document's tokens as they are stored."""
        arrays = [np.array(list(document), TOKEN) for document in documents]
        for array in arrays:
            array[0] = min(array[0], ~array[0])
        table = np.zeros(len(arrays), DOCUMENT)
        table["end"], table["targets"] = np.cumsum(list(map(len, arrays))), [(x >= 0).sum() for x in arrays]
        return cls(np.concatenate(arrays), table)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.documents["end"], prepend=0)


def ids_of(stored: np.ndarray) -> np.ndarray:
    return np.maximum(stored, ~stored)
