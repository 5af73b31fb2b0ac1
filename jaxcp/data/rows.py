"""A corpus as rows of one length, each read only when it is asked for."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxcp.data.config import DataConfig
from jaxcp.data.corpus import Corpus, ids_of
from jaxcp.data.packing import Pieces, kept_lengths, pack
from jaxcp.mask import PADDING


class Batch(NamedTuple):
    """int32 arrays of `[batch, seq]`, or `[seq]` for one row. A train step takes each as an `Ordered`."""

    tokens: Any
    targets: Any  # the document's next token, even if that lies in another row; negative where there is none
    positions: Any
    segment_ids: Any

    @classmethod
    def stack(cls, rows: Iterable["Batch"]) -> "Batch":
        return cls(*map(np.stack, zip(*rows, strict=True)))


FILLS = Batch(tokens=0, targets=PADDING, positions=0, segment_ids=PADDING)


class Rows:
    """Together they hold each target of the kept tokens once. A row with none would train nothing, and is left out."""

    def __init__(self, corpus: Corpus, config: DataConfig) -> None:
        self.corpus, self.seq_len, self._document_mask = corpus, config.seq_len, config.document_mask
        self.lengths = corpus.lengths
        self.kept = kept_lengths(self.lengths, config.seq_len, config.long_documents)
        self._starts = corpus.documents["end"] - self.lengths

        pieces = pack(self.kept, config.seq_len, config.packing)
        targets = np.bincount(pieces.row, self._count_targets(pieces)).astype(np.int64)
        self.pieces, self.targets = pieces.take(targets[pieces.row] > 0), int(targets.sum())
        self._bounds = np.append(np.flatnonzero(np.diff(self.pieces.row, prepend=-1)), len(self.pieces.row))
        is_idle = (targets[pieces.row] == 0) & (pieces.offset + 1 < self.kept[pieces.document])
        self.idle_tokens = int(pieces.length[is_idle].sum())  # a lone last token was a target in the row before

    def _count_targets(self, pieces: Pieces) -> np.ndarray:
        """Tokens are read only where a document is cut and has some that are no targets."""
        first = pieces.offset + 1
        counts = np.minimum(first + pieces.length, self.kept[pieces.document]) - first
        most, in_document = self.lengths[pieces.document] - 1, self.corpus.documents["targets"][pieces.document]
        unknown = np.flatnonzero((counts < most) & (in_document < most))
        for piece, start in zip(unknown, (self._starts[pieces.document] + first)[unknown], strict=True):
            counts[piece] = np.count_nonzero(self.corpus.tokens[start : start + counts[piece]] >= 0)
        return np.minimum(counts, in_document)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def pieces_of(self, row: int) -> Pieces:
        return self.pieces.take(slice(self._bounds[row], self._bounds[row + 1]))

    def __getitem__(self, row: int) -> Batch:
        _, documents, offsets, lengths = self.pieces_of(row)
        piece = np.repeat(np.arange(len(lengths)), lengths)
        place = np.arange(len(piece))
        in_piece = place - (np.cumsum(lengths) - lengths)[piece]
        in_document, document = offsets[piece] + in_piece, documents[piece]
        index = self._starts[document] + in_document

        following = self.corpus.tokens.take(index + 1, mode="clip")
        targets = np.where((following >= 0) & (in_document + 1 < self.kept[document]), following, PADDING)
        labels = (in_piece, piece) if self._document_mask else (place, np.zeros_like(place))
        return self._padded(Batch(ids_of(self.corpus.tokens[index]), targets, *labels))

    def blank(self) -> Batch:
        return self._padded(Batch([], [], [], []))

    def _padded(self, start: Batch) -> Batch:
        row = Batch(*(np.full(self.seq_len, fill, np.int32) for fill in FILLS))
        for whole, values in zip(row, start, strict=True):
            whole[: len(values)] = values
        return row
