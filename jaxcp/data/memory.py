"""Turns the records of one step, which are in memory, into rows. They take the way of a file's, but for the cache."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxcp._arrays import ceil_div
from jaxcp._errors import InputError
from jaxcp.data.batches import Purpose, Rows
from jaxcp.data.config import DataConfig, Reading
from jaxcp.data.corpus import Corpus
from jaxcp.data.dataset import Dataset, notes_on_records, packed, refuse_turns_without_a_mask
from jaxcp.data.fields import Origin
from jaxcp.data.preparation import Extras, Preparation
from jaxcp.parallel.batch import Row

PLACE = "place"  # the column that `RecordPacker.pack_with_places` adds
# Each capacity costs a compile, and room that holds no tokens is not computed. So the capacities lie far apart.
_CAPACITY_FACTOR = 4


class RowsInOrder(NamedTuple):
    """Batches of `size` rows, which hold each row once. Blank rows fill the last."""

    rows: Rows
    size: int

    @property
    def steps(self) -> range:
        return range(1, ceil_div(len(self.rows), self.size) + 1)

    def row(self, step: int, index: int) -> Row:
        position = (step - 1) * self.size + index
        return self.rows.row(position, index) if position < len(self.rows) else self.rows.blank()


class StepRecords(NamedTuple):
    rows: Rows
    given: int  # the number of records
    notes: dict[str, str]  # what was left out or changed, by its kind
    stops: list[str]  # the tokens that end the trained answers

    @property
    def capacity(self) -> int:
        """How many times `data.batch_size` rows the step needs room for."""
        capacity = 1
        while capacity * self.rows.config.batch_size < len(self.rows):
            capacity *= _CAPACITY_FACTOR
        return capacity

    @property
    def has_trees(self) -> bool:
        return self.rows.purpose.sharing is not None

    def metrics(self) -> dict[str, int]:
        trained = len(np.unique(self.rows.corpus.documents["number"][self.rows.pieces.document]))
        return {"rows": len(self.rows)} | ({"records_left_out": self.given - trained} if trained < self.given else {})

    def digest(self) -> str:
        return self.rows.corpus.digest()[:16]

    def by_record(self, places: np.ndarray, values: np.ndarray) -> list[np.ndarray]:
        """Sorts the values of targets into one array for each record. `places` is the column `PLACE` of each value."""
        documents = self.rows.corpus.documents
        order = np.argsort(places)
        numbers = documents["number"][documents["end"].searchsorted(places[order], side="right")]
        return np.split(values[order], numbers.searchsorted(np.arange(2, self.given + 1)))


class RecordPacker(NamedTuple):
    """Packs records as the `dataset` would pack them from a file."""

    config: DataConfig
    dataset: Dataset
    vocab_size: int

    def pack(self, records: Sequence[Any], reading: Reading) -> StepRecords:
        """Refuses a record that cannot be trained as it is, by its index."""
        objective = self.dataset.purpose.objective
        corpus, summary = self._corpus(records, reading, tuple(objective.columns) if objective else ())
        return self._packed(corpus, summary, len(records), self.dataset.purpose)

    def pack_with_places(self, records: Sequence[Any], reading: Reading) -> StepRecords:
        """In place of the objective's columns, the rows get `PLACE`, which is each target's index in the corpus."""
        assert self.dataset.purpose.objective
        corpus, summary = self._corpus(records, reading, ())
        corpus = corpus._replace(columns=np.arange(len(corpus.tokens), dtype=np.int32)[:, None])
        purpose = self.dataset.purpose._replace(objective=replace(self.dataset.purpose.objective, columns=[PLACE]))
        return self._packed(corpus, summary, len(records), purpose)

    def _corpus(
        self, records: Sequence[Any], reading: Reading, columns: tuple[str, ...]
    ) -> tuple[Corpus, dict[str, Any]]:
        extras = Extras(self.dataset.purpose.on_pairs, columns)
        preparation = Preparation(self.dataset.tokenizer, reading, self.config.chat_template_kwargs, extras)
        numbered = ((Origin(0, number=number), as_in_a_file(each)) for number, each in enumerate(records, 1))
        parts = list(preparation.parts(numbered, _name))
        summary = preparation.summary()
        if not parts:
            raise InputError(
                f"none of the {len(records):,} records has a target, so no step was made. A text needs two tokens, and "
                "a conversation a turn of the assistant's."
                + "".join(f"\n  {note}" for note in notes_on_records(summary, _name).values())
            )
        corpus = Corpus.joined(parts)
        token, document = summary["largest_token"]
        if token >= self.vocab_size:
            raise InputError(
                f"{_name_of_document(corpus, document)} has token {token}, but the model has "
                f"vocab_size={self.vocab_size}; use the model's own tokenizer."
            )
        refuse_turns_without_a_mask("records", corpus, self.config)
        return corpus, summary

    def _packed(self, corpus: Corpus, summary: dict[str, Any], count: int, purpose: Purpose) -> StepRecords:
        if sharing := purpose.sharing or (self.dataset.sharing_of_turns if corpus.has_turns else None):
            purpose = purpose._replace(sharing=sharing._replace(is_one_step=True))
        rows = packed(corpus, self.config, corpus.has_prompt(len(self.dataset.tokenizer.opening)), purpose)
        notes = notes_on_records(summary, _name) | self._check_lengths(rows)
        if not len(rows):
            raise InputError(
                f"data.long_documents={self.config.long_documents} leaves no target of the {count:,} records in rows "
                f"of data.seq_len={self.config.seq_len}, so no step was made; raise that."
            )
        return StepRecords(rows, count, notes, summary["stops"])

    def _check_lengths(self, rows: Rows) -> dict[str, str]:
        """Refuses a record that would lose tokens, unless the config asks for that. It returns notes on long ones."""
        choice = self.config.long_documents
        length = self.config.seq_len
        if (losing := np.flatnonzero(rows.kept < rows.lengths)).size and choice not in ("truncate", "drop"):
            numbers = rows.corpus.documents["number"]
            tokens = rows.lengths[numbers == numbers[losing[0]]].sum()
            raise InputError(
                f"{_name_of_document(rows.corpus, losing[0])} has {tokens:,} tokens, but must fit a row of "
                f"data.seq_len={length}; shorten it, raise that, or set data.long_documents=drop to leave such out."
            )
        if not (long := np.flatnonzero((rows.lengths > length) | rows.is_too_long)).size:
            return {}
        fate = {"truncate": "truncated", "drop": "dropped"}.get(choice, "split between rows")
        first = _name_of_document(rows.corpus, long[0])
        return {"long": f"documents: {long.size:,} longer than a row, and {fate}; the first is {first}"}


def _name(origin: Origin) -> str:
    return f"records[{origin.number - 1}]"


def _name_of_document(corpus: Corpus, document: int) -> str:
    return _name(Origin(0, number=corpus.documents["number"][document]))


def as_in_a_file(value: Any) -> Any:
    """Turns arrays and tuples into lists, and NumPy's scalars into Python's."""
    if isinstance(value, Mapping):
        return {str(name): as_in_a_file(each) for name, each in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return list(value) if set(map(type, value)) <= {int, float, bool} else list(map(as_in_a_file, value))
    return value
