"""Presents a corpus as rows of `seq_len` tokens, and picks the rows that each step trains on.

The choice is a pure function of the seed and the step. A row's tokens are read only when they are asked for.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import grain
import jax
import numpy as np

from jaxcp._arrays import ceil_div
from jaxcp.attn.masks import PADDING
from jaxcp.data.config import DataConfig, HeldOut
from jaxcp.data.corpus import Corpus, ids_of
from jaxcp.data.packing import Pieces, kept_lengths, pack
from jaxcp.data.sharing import Groups, Sharing, tree_labels, trees, turns, whole_samples
from jaxcp.objectives import Objective
from jaxcp.parallel.batch import Batch, Row, sample_slots


class Purpose(NamedTuple):
    """What a run needs of its rows, beyond the next tokens of separate documents."""

    objective: Objective | None = None
    sharing: Sharing | None = None
    obstacle_to_sharing: str | None = None  # the part of the model that rules it out

    @property
    def on_pairs(self) -> bool:
        return bool(self.objective and self.objective.on_pairs)


PLAIN = Purpose()


class Rows:
    """The packed rows of a corpus. Each target among the kept tokens is in exactly one row.

    A row without targets would train nothing, so it is left out. `unsplittable` marks the documents that must stay in
    one row, and `is_used` those that are packed at all.
    """

    def __init__(
        self,
        corpus: Corpus,
        config: DataConfig,
        unsplittable: np.ndarray | None = None,
        purpose: Purpose = PLAIN,
        is_used: np.ndarray | bool = True,
    ) -> None:
        self.corpus = corpus
        self.seq_len = config.seq_len
        self.config = config
        self.purpose = purpose
        self.lengths = corpus.lengths * is_used
        self.unsplittable = np.zeros(len(self.lengths), bool) if unsplittable is None else unsplittable
        self.kept = kept_lengths(self.lengths, config.seq_len, config.long_documents, self.unsplittable)
        self._starts = corpus.documents["end"] - corpus.lengths
        self.shared = np.broadcast_to(0, len(self.lengths))  # how many first tokens a document takes from another
        self.samples = corpus.sample_numbers
        self.is_too_long = np.zeros(len(self.lengths), bool)  # marks the groups that an objective cannot get whole

        if groups := self._groups():
            self.shared = groups.shared
            pieces = self._pack_groups(groups)
        else:
            pieces = pack(self.kept, config.seq_len, config.packing, self.unsplittable)
        targets = np.bincount(pieces.row, self._count_targets(pieces)).astype(np.int64)
        self.pieces = pieces.take(targets[pieces.row] > 0)
        self.targets = int(targets.sum())
        self._bounds = np.append(np.flatnonzero(np.diff(self.pieces.row, prepend=-1)), len(self.pieces.row))
        is_idle = (targets[pieces.row] == 0) & (pieces.offset + 1 < self.kept[pieces.document])
        self.idle_tokens = int(pieces.length[is_idle].sum())  # a lone last token was a target in the row before

    def _groups(self) -> Groups | None:
        """Returns the documents that stay together in a row, or None if each is packed by itself."""
        purpose = self.purpose
        sharing = purpose.sharing
        groups = None
        if purpose.on_pairs or (purpose.objective and self.corpus.has_turns):
            groups = whole_samples(self.corpus, self.lengths, self.samples // (2 if purpose.on_pairs else 1), sharing)
            is_too_long = (groups.lengths(self.lengths) > self.seq_len) & (groups.sizes > 1)
            self.is_too_long = np.repeat(is_too_long, groups.sizes)
            self.kept = self.kept * ~self.is_too_long
            groups = groups._replace(shared=groups.shared * ~self.is_too_long)
        if sharing and sharing.across_records and not purpose.on_pairs:
            return trees(self.corpus, self.lengths, self.seq_len, sharing, groups)
        return groups or (sharing and turns(self.corpus, self.lengths, self.seq_len, sharing))

    def _pack_groups(self, groups: Groups) -> Pieces:
        """Packs each group like one document, and then replaces it by its documents. Only a lone one may be split."""
        unsplittable = (groups.sizes > 1) | self.unsplittable[groups.order[groups.starts]]
        packed = pack(groups.lengths(self.kept), self.seq_len, self.config.packing, unsplittable)
        sizes = groups.sizes[packed.document]
        row, group, offset, length = (np.repeat(x, sizes) for x in packed)
        document = groups.order[groups.starts[group] + np.arange(len(row)) - np.repeat(np.cumsum(sizes) - sizes, sizes)]
        shared = groups.shared[document]
        is_alone = groups.sizes[group] == 1
        return Pieces(row, document, offset + shared, np.where(is_alone, length, self.kept[document] - shared))

    def _count_targets(self, pieces: Pieces) -> np.ndarray:
        """Counts each piece's targets. It reads tokens only for a document that is cut and has non-targets."""
        first = pieces.offset + 1
        counts = np.minimum(first + pieces.length, self.kept[pieces.document]) - first
        most = self.lengths[pieces.document] - 1
        in_document = self.corpus.documents["targets"][pieces.document]
        unknown = np.flatnonzero((counts < most) & (in_document < most))
        for piece, start in zip(unknown, (self._starts[pieces.document] + first)[unknown], strict=True):
            counts[piece] = np.count_nonzero(self.corpus.tokens[start : start + counts[piece]] >= 0)
        return np.minimum(counts, in_document)

    @property
    def is_continued(self) -> np.ndarray:
        """Whether each piece is split from its document's start."""
        return self.pieces.offset > self.shared[self.pieces.document]

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def pieces_of(self, row: int) -> Pieces:
        return self.pieces.take(slice(self._bounds[row], self._bounds[row + 1]))

    def __getitem__(self, row: int) -> Batch:
        return self.row(row).whole()

    def row(self, row: int, index: int = 0) -> Row:
        """`index` is the row's place in its batch, which gives its samples their numbers."""
        pieces = self.pieces_of(row)
        sharing = self.purpose.sharing
        shared = self.shared[pieces.document]
        documents = np.add.reduceat(pieces.length, np.flatnonzero(shared == 0) if self.config.document_mask else [0])
        tree = cache(lambda: tree_labels(shared, pieces.length, sharing) if sharing else None)

        def at(columns: np.ndarray) -> Batch:
            labels = jax.tree.map(lambda x: x[columns].astype(np.int32), tree())
            return self._read(pieces, index, columns)._replace(tree=labels)

        return Row(self.seq_len, documents, at, pieces.length)

    def blank(self) -> Row:
        """Returns a row of padding, with the same arrays as the others."""
        return self.row(0)._replace(documents=np.zeros(0, int), texts=None)

    def _read(self, pieces: Pieces, index: int, columns: np.ndarray) -> Batch:
        """Reads the tokens at some columns of the row that holds `pieces`, and is at `index` in its batch."""
        ends = np.cumsum(pieces.length)
        piece = ends.searchsorted(columns, side="right")
        document = pieces.document[piece]
        in_piece = columns - (ends - pieces.length)[piece]
        in_document = pieces.offset[piece] + in_piece
        in_corpus = self._starts[document] + in_document

        following = self.corpus.tokens.take(in_corpus + 1, mode="clip")
        has_target = (following >= 0) & (in_document + 1 < self.kept[document])
        shared = self.shared[pieces.document]
        positions = shared[piece] + in_piece if self.config.document_mask else columns
        ids = np.cumsum(shared == 0)[piece] - 1 if self.config.document_mask else np.zeros_like(columns)
        batch = Batch(ids_of(self.corpus.tokens[in_corpus]), np.where(has_target, following, PADDING), positions, ids)
        batch = jax.tree.map(lambda x: x.astype(np.int32), batch)
        if self.purpose.objective is None:
            return batch

        values = {
            name: np.where(has_target, self.corpus.columns[in_corpus + has_target, number], 0)  # type: ignore[index]
            for number, name in enumerate(self.purpose.objective.columns)
        }
        samples = self.samples[pieces.document]
        in_row = np.cumsum(np.diff(samples, prepend=samples[0]) != 0)
        numbers = index * sample_slots(self.seq_len) + in_row[piece]
        return batch._replace(samples=numbers.astype(np.int32), columns=values)


class Start(NamedTuple):
    """Where a run took up its present data. A run that has never changed its data started at 0 and 0."""

    step: int = 0  # the last step before that
    row: int = 0  # how many rows of the data's order had been trained on by then
    other_steps: int = 0  # how many steps since then have trained on records from memory, and so took none of its rows

    def position(self, step: int, batch_size: int) -> int:
        """Returns the place in the data's order of a step's first row."""
        return self.row + self.steps_before(step) * batch_size

    def steps_before(self, step: int) -> int:
        """Counts the steps on this data that come before a step."""
        return step - 1 - self.step - self.other_steps


FROM_THE_BEGINNING = Start()


class Batches:
    """An endless sequence of batches.

    Each source supplies its share of the rows, and is shuffled again in each of its epochs.
    """

    def __init__(
        self,
        sources: Sequence[Rows],
        shares: Sequence[float],
        batch_size: int,
        seed: int,
        start: Start = FROM_THE_BEGINNING,
    ) -> None:
        self.size = batch_size
        self._sources = sources
        self._start = start
        self._order = mixed_order(list(map(len, sources)), shares, seed)

    def locate(self, step: int, index: int) -> tuple[int, int]:
        """Returns the source of a batch's row, and the row's index in that source. Steps count from 1.

        A step before the start, which only an estimate asks for, gets the rows that it would have in a new run.
        """
        start = self._start if step > self._start.step + self._start.other_steps else FROM_THE_BEGINNING
        return self._order[start.position(step, self.size) + index]

    def row(self, step: int, index: int) -> Row:
        source, row = self.locate(step, index)
        return self._sources[source].row(row, index)

    def documents(self, step: int) -> list[np.ndarray]:
        """Returns the lengths of the documents in each of the step's rows."""
        return [self.row(step, index).documents for index in range(self.size)]

    def read(self, step: int) -> Batch:
        return Batch.stack(self.row(step, index).whole() for index in range(self.size))


class HeldOutBatches:
    """The batches that are scored but not trained on.

    They hold each row once, or the same sample of `config.rows` rows in every run. Blank rows fill the last batch.
    """

    def __init__(self, sources: Sequence[Rows], batch_size: int, config: HeldOut) -> None:
        self._sources = sources
        self._starts = np.cumsum([0, *map(len, sources)])
        rows = int(self._starts[-1])
        self.size = batch_size
        self.every = config.every
        self.rows_scored = min(rows, config.rows or rows)
        self.steps = range(1, ceil_div(self.rows_scored, batch_size) + 1)
        self._order = shuffled(rows, 0, 0)

    def row(self, step: int, index: int) -> Row:
        if (position := (step - 1) * self.size + index) >= self.rows_scored:
            return self._sources[0].blank()
        row = self._order[position]
        source = self._starts.searchsorted(row, side="right") - 1
        return self._sources[source].row(row - self._starts[source], index)


def mixed_order(sizes: Sequence[int], shares: Sequence[float], seed: int) -> grain.MapDataset:
    """Returns an endless sequence of pairs, each of a source and an index in that source."""
    streams = [
        shuffled(size, seed, source).repeat().map(partial(lambda source, index: (source, index), source))
        for source, size in enumerate(sizes)
    ]
    return grain.MapDataset.mix(streams, shares)


def shuffled(rows: int, seed: int, source: int) -> grain.MapDataset:
    # Grain adds the epoch to its seed, so with seeds as given, seed 1 would replay the second epoch of seed 0.
    return grain.MapDataset.range(rows).shuffle(int(np.random.SeedSequence([seed, source]).generate_state(1)[0]))
