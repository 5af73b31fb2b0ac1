"""Holds tokenised documents as flat arrays, which may be mapped from disk.

A target is a token that the model is trained to predict. A target is stored as its id, and any other token as `~id`,
which is negative. So the loss mask needs no array of its own.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

TOKEN = np.dtype("<i4")  # a token's id, or `~id` if the token is not a target
VALUE = np.dtype("<f4")
DOCUMENT = np.dtype([(name, "<i8") for name in ("end", "targets", "file", "line", "number")])
# A sample is a text, or a prompt with its answers. It is one document, unless it is a conversation that is split into
# turns. Its key is the hash that decides whether it is held out.
SAMPLE = np.dtype([("number", "<i8"), ("key", "<u8")])


class Corpus(NamedTuple):
    tokens: np.ndarray  # the tokens of all documents, end to end
    documents: np.ndarray  # for each document: its end in `tokens`, its number of targets, and its origin
    columns: np.ndarray | None = None  # `[tokens, columns]`, if an objective asks for extra columns
    samples: np.ndarray | None = None  # for each document, its sample; without this, each is a sample of its own

    @classmethod
    def of(cls, documents: Sequence[Sequence[int] | np.ndarray]) -> "Corpus":
        """Builds a corpus in memory from each document's tokens, given as `id` or `~id`."""
        arrays = [np.array(list(document), TOKEN) for document in documents]
        for array in arrays:
            array[0] = min(array[0], ~array[0])
        table = np.zeros(len(arrays), DOCUMENT)
        table["end"] = np.cumsum(list(map(len, arrays)))
        table["targets"] = [(array >= 0).sum() for array in arrays]
        return cls(np.concatenate(arrays), table)

    @classmethod
    def joined(cls, parts: Sequence["Corpus"]) -> "Corpus":
        """Joins the parts that `Preparation` yields."""
        return cls._make(None if arrays[0] is None else np.concatenate(arrays) for arrays in zip(*parts, strict=True))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.documents["end"], prepend=0)

    @property
    def sample_numbers(self) -> np.ndarray:
        return np.arange(len(self.documents)) if self.samples is None else self.samples["number"]

    @property
    def has_turns(self) -> bool:
        """Whether any sample has several documents."""
        return self.samples is not None and bool(self.samples["number"][-1] + 1 < len(self.samples))

    def has_prompt(self, opening: int) -> np.ndarray:
        """Returns whether each document has non-target tokens, apart from the `opening` tokens that start any text."""
        return self.lengths - self.documents["targets"] > max(opening, 1)

    def digest(self) -> str:
        """Hashes the tokens, boundaries and columns. The result does not depend on which files they came from."""
        arrays = self.tokens, self.documents["end"].copy(), self.columns
        hashes = (hashlib.sha256(array.data).digest() for array in arrays if array is not None)
        return hashlib.sha256(b"".join(hashes)).hexdigest()


def ids_of(stored: np.ndarray) -> np.ndarray:
    return np.maximum(stored, ~stored)
