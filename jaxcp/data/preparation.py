"""Streams records through `forms.RecordReader`, `encode.Drafter` and `encode.Encoder`, into a `Corpus`.

The records may come from anywhere. The work in Python, such as rendering a conversation, runs while the tokenizer's
threads encode the previous batch. Only two batches are in memory at a time.
"""

import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from jaxcp._errors import InputError
from jaxcp.data.config import Reading
from jaxcp.data.corpus import DOCUMENT, SAMPLE, VALUE, Corpus, ids_of
from jaxcp.data.documents import Draft, TokenIds
from jaxcp.data.encode import JOINED, RENDERED, Drafter, Encoder
from jaxcp.data.fields import Fields, NameOf, Origin, RecordError
from jaxcp.data.forms import MOST_UNREAD, RecordReader
from jaxcp.data.held_out import split_key
from jaxcp.data.sharing import common_length
from jaxcp.hf.tokenizer import Tokenizer

_CHARACTERS_PER_BATCH = 2**19 * min(os.cpu_count() or 1, 32)
_CHARACTERS_PER_DOCUMENT = 256  # stands for the memory of a document's Python objects, apart from its text


class Extras(NamedTuple):
    """What an objective needs of the records. A plain run needs nothing."""

    on_pairs: bool = False  # each record is a preference, and becomes two samples in a row
    columns: tuple[str, ...] = ()


class _Sample(NamedTuple):
    """A text, or a prompt with its answer. It has several drafts if it is a conversation that is split into turns."""

    origin: Origin
    key: int  # it decides whether the sample is held out
    drafts: Sequence[Draft | TokenIds]
    values: np.ndarray | None = None  # of the objective's columns
    is_joined: bool = False  # whether it is a prompt and an answer that were tokenised as one text


class Preparation:
    """Turns records into a corpus, and counts what it reads and leaves out."""

    def __init__(self, tokenizer: Tokenizer, reading: Reading, template_variables: Fields, extras: Extras) -> None:
        self._reader = RecordReader(reading, extras.on_pairs, extras.columns)
        self._drafter = Drafter(tokenizer, reading, template_variables)
        self._encoder = Encoder(tokenizer, reading)
        self.extras = extras
        self.columns = self._reader.columns.wanted  # a table need not supply any others
        self._tokens = self._documents = self._samples = 0
        self._largest: tuple[int, int] = (0, 0)  # the largest token id, and the document that has it
        self._forms: Counter[str] = Counter()
        self._notes: dict[str, tuple[int, Origin]] = {}  # each note's count, and its first occurrence

    def parts(self, records: Iterable[tuple[Origin, Any]], name_of: NameOf) -> Iterator[Corpus]:
        """Yields the corpus in parts, whose arrays are to be joined. Messages name a record by `name_of`."""
        under_way: deque[tuple[list[_Sample], Future[tuple[np.ndarray, np.ndarray]]]] = deque()
        with ThreadPoolExecutor(1) as pool:
            for samples in self._batches(records, name_of):
                drafts = [draft for sample in samples for draft in sample.drafts]
                under_way.append((samples, pool.submit(self._encoder.encode, drafts)))
                if len(under_way) > 1:
                    earlier, encoding = under_way.popleft()
                    yield from self._finished(earlier, *encoding.result())
            for samples, encoding in under_way:
                yield from self._finished(samples, *encoding.result())

    def summary(self) -> dict[str, Any]:
        return {
            "tokens": self._tokens,
            "documents": self._documents,
            "largest_token": self._largest,
            "forms": self._forms,
            "unread": sorted(name[:40] for name in self._reader.unread)[:MOST_UNREAD],
            "unread_keys": sorted(str(key)[:40] for key in self._drafter.unread_keys)[:MOST_UNREAD],
            "stops": sorted(self._drafter.stops),
            "notes": self._notes,
        }

    def _batches(self, records: Iterable[tuple[Origin, Any]], name_of: NameOf) -> Iterator[list[_Sample]]:
        """A batch holds the samples of whole records."""
        batch: list[_Sample] = []
        size = 0
        for origin, record in records:
            try:
                samples = self._samples_of(record, origin)
            except RecordError as error:
                raise InputError(f"{name_of(origin)}: {error}") from None
            batch += samples
            for sample in samples:
                for draft in sample.drafts:
                    size += len(draft.text if isinstance(draft, Draft) else draft.ids) + _CHARACTERS_PER_DOCUMENT
            if size >= _CHARACTERS_PER_BATCH:
                yield batch
                batch = []
                size = 0
        if batch:
            yield batch

    def _samples_of(self, record: Any, origin: Origin) -> list[_Sample]:
        if (text := self._reader.plain_text(record)) and (draft := self._drafter.as_it_stands(text)):
            self._forms["text"] += 1
            return [_Sample(origin, split_key(text), [draft])]
        content = self._reader.read(record)
        if content is None:
            self._note("empty", origin)
            return []
        samples: list[_Sample] = []
        treatment = ""
        remarks = set(content.remarks)
        for document in content.documents:
            drafted = self._drafter.draft(document)
            treatment = drafted.treatment
            remarks.update(drafted.remarks)
            key = samples[0].key if samples and self.extras.on_pairs else split_key(drafted.prompt or document)
            samples.append(_Sample(origin, key, drafted.drafts, content.values, treatment in (JOINED, RENDERED)))

        is_text_file = origin.line == origin.number == 0
        self._forms["text files" if is_text_file and not treatment else content.form + treatment] += 1
        for remark in sorted(remarks):
            self._note(remark, origin)
        return samples

    def _note(self, kind: str, origin: Origin) -> None:
        count, first = self._notes.get(kind, (0, origin))
        self._notes[kind] = count + 1, first

    def _finished(self, samples: list[_Sample], tokens: np.ndarray, lengths: np.ndarray) -> Iterator[Corpus]:
        """Yields the documents of a batch that have a target, if there are any, and counts the others."""
        sizes = np.array([len(sample.drafts) for sample in samples])
        sample_of = np.repeat(np.arange(len(samples)), sizes)  # for each document
        starts = (np.cumsum(lengths) - lengths)[lengths > 0]
        tokens[starts] = np.minimum(tokens[starts], ~tokens[starts])  # a first token has no context, so it is no target
        is_wanted = self._kept_pairs(samples, tokens, lengths, sizes) if self.extras.on_pairs else sizes > 0
        targets = np.zeros_like(lengths)
        targets[lengths > 0] = np.add.reduceat(tokens >= 0, starts, dtype=np.int64)
        for index in np.flatnonzero(is_wanted & (np.bincount(sample_of, targets) == 0)):
            self._note("no_targets", samples[index].origin)
        is_kept = is_wanted[sample_of] & (targets > 0)
        if is_kept.any():
            kept = tokens if is_kept.all() else tokens[np.repeat(is_kept, lengths)]
            yield self._next_part(samples, sample_of[is_kept], kept, lengths[is_kept], targets[is_kept])

    def _kept_pairs(
        self, samples: list[_Sample], tokens: np.ndarray, lengths: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        """Says which samples are kept, and counts the others. A pair is kept or left out as a whole."""
        answers = np.split(tokens, np.cumsum(lengths)[np.cumsum(sizes) - 1][:-1])
        is_kept = np.zeros(len(samples), bool)
        for index in range(0, len(samples), 2):
            chosen, rejected = answers[index : index + 2]
            if not ((chosen >= 0).any() and (rejected >= 0).any()):
                self._note("lacks_an_answer", samples[index].origin)
            elif np.array_equal(chosen, rejected):
                self._note("equal_answers", samples[index].origin)
            else:
                is_kept[index : index + 2] = True
                if samples[index].is_joined:
                    _start_together(chosen, rejected)
        return is_kept

    def _next_part(
        self,
        samples: list[_Sample],
        sample_of: np.ndarray,
        tokens: np.ndarray,
        lengths: np.ndarray,
        targets: np.ndarray,
    ) -> Corpus:
        """The part's ends and its samples' numbers go on from those of the parts before it."""
        starts = np.cumsum(lengths) - lengths
        origins = np.array([sample.origin for sample in samples])[sample_of]
        table = np.column_stack((self._tokens + starts + lengths, targets, origins))
        labels = np.zeros(len(lengths), SAMPLE)
        labels["number"] = self._samples + np.cumsum(np.diff(sample_of, prepend=sample_of[0]) > 0)
        labels["key"] = np.array([sample.key for sample in samples], np.uint64)[sample_of]
        part = Corpus(tokens, table.astype("<i8").view(DOCUMENT).ravel(), samples=labels)
        if count := len(self.extras.columns):
            shaped = zip(sample_of, lengths, strict=True)
            values = [np.broadcast_to(samples[index].values, (length, count)) for index, length in shaped]
            part = part._replace(columns=np.concatenate(values, dtype=VALUE).copy("C"))

        largest = np.maximum(np.maximum.reduceat(tokens, starts), ~np.minimum.reduceat(tokens, starts))
        if largest.max() > self._largest[0]:
            self._largest = int(largest.max()), self._documents + int(largest.argmax())
        self._tokens += len(tokens)
        self._documents += len(lengths)
        self._samples = int(labels["number"][-1]) + 1
        return part


def _start_together(chosen: np.ndarray, rejected: np.ndarray) -> None:
    """Makes both answers start at the same token, and no later than their first difference. It works in place.

    A prompt's last characters can merge with one answer's first, as the space does in `Fare: ` and `free`. The choice
    between the two answers is then made in a token that would be a target of only one.
    """
    firsts = int(np.argmax(chosen >= 0)), int(np.argmax(rejected >= 0))
    length = min(firsts)
    start = max(common_length(chosen[:length], rejected[:length]), 1)
    for answer, first in zip((chosen, rejected), firsts, strict=True):
        answer[start:first] = ids_of(answer[start:first])
