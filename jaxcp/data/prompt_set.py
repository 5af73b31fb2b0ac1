"""Reads the prompts that a run samples answers to, checks them all, and gives them their order.

The order is a pure function of the seed, as that of `Batches` is. The prompts are held in memory.
"""

import contextlib
import hashlib
import json
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxcp._errors import InputError
from jaxcp._progress import byte_progress
from jaxcp.data.batches import Purpose, Start, mixed_order, shuffled
from jaxcp.data.cache import digests_of
from jaxcp.data.columns import snake_case
from jaxcp.data.config import DataConfig, Reading
from jaxcp.data.corpus import TOKEN
from jaxcp.data.dataset import HELD_OUT, Dataset, Sources, labelled
from jaxcp.data.documents import Conversation, TokenIds
from jaxcp.data.fields import Fields, RecordError
from jaxcp.data.generation_prompts import PromptReader
from jaxcp.data.held_out import split_by_files, split_by_share, split_key
from jaxcp.data.listing import Listing
from jaxcp.data.memory import as_in_a_file
from jaxcp.data.records import read_whole_records
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.objectives.config import ObjectiveConfig
from jaxcp.objectives.rewards import KEYWORDS


class Question(NamedTuple):
    """A prompt, with all that its record says about it."""

    ids: np.ndarray
    content: str | list[Fields] | None  # its text or its messages; None if the record has only `prompt_ids`
    columns: Fields  # the record's other columns, which only GRPO keeps, for its reward functions
    origin: str  # the record's file and place, in words

    def digest(self) -> bytes:
        columns = json.dumps(sorted(self.columns.items()), default=str, skipkeys=True)
        return hashlib.sha256(self.ids.tobytes() + columns.encode()).digest()


class _Entry(NamedTuple):
    pickled: bytes  # a `Question`; this form is compact, and whoever changes what it has read changes only a copy
    length: int
    key: int  # it decides whether the prompt is held out


@dataclass(frozen=True)
class Prompts:
    """The prompts of one source."""

    listing: Listing
    entries: list[_Entry]
    fingerprint: dict[str, int | str]  # it identifies the ids and the columns, wherever the files lie
    columns: list[str]
    has_texts: bool  # whether any prompt is a text, which may or may not go into the chat template
    notes: list[str]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Question:
        return pickle.loads(self.entries[index].pickled)

    @property
    def lengths(self) -> np.ndarray:
        return np.array([entry.length for entry in self.entries])

    @property
    def keys(self) -> np.ndarray:
        return np.array([entry.key for entry in self.entries], np.uint64)

    def only(self, is_kept: np.ndarray) -> "Prompts":
        return replace(self, entries=[self.entries[index] for index in np.flatnonzero(is_kept)])

    def describe(self) -> str:
        lengths = self.lengths
        return f"{self.listing.description}, {len(self):,} prompts of {lengths.min():,} to {lengths.max():,} tokens"


class PromptSet(Dataset):
    """The dataset of a run that samples its own answers. It has prompts, and no rows.

    Each prompt leaves room in `data.seq_len` for `objective.max_new_tokens`.
    """

    def __init__(
        self,
        config: DataConfig,
        sources: Sources,
        tokenizer: Tokenizer,
        vocab_size: int,
        purpose: Purpose,
        objective: ObjectiveConfig,
    ) -> None:
        super().__init__(config, {}, tokenizer, vocab_size, purpose)
        self.config = config  # in which `long_documents=auto` does not stand for `drop`
        self._objective = objective
        read = {key: self._read(*source) for key, source in sources.items()}
        chosen = [key for key, (_, reading) in sources.items() if reading.apply_chat_template != "auto"]
        if chosen and not any(read[key].has_texts for key in chosen):
            raise InputError(f"apply_chat_template has no effect on {chosen[0]}, where no prompt is a text; remove it.")
        self.columns = list(dict.fromkeys(name for prompts in read.values() for name in prompts.columns))
        self.held_out_prompts = [read.pop(HELD_OUT)] if HELD_OUT in read else []
        if config.held_out and read:
            keys = {key: prompts.keys for key, prompts in read.items()}
            share = config.held_out.share
            self.split = split_by_share(keys, share) if share else split_by_files(keys, self.held_out_prompts[0].keys)
            for key, is_held_out in self.split.is_held_out.items():
                if share and is_held_out.any():
                    self.held_out_prompts.append(replace(read[key].only(is_held_out), notes=[]))
                read[key] = read[key].only(~is_held_out)
        self.prompts = list(read.values())  # of each source that is trained on

    @property
    def sizes(self) -> list[int]:
        return list(map(len, self.prompts))

    @property
    def longest(self) -> int | None:
        """The tokens of the longest prompt that goes into rows, or None if the prompts come from memory.

        GRPO only rewards the answers to held-out prompts, while a teacher scores them in rows.
        """
        if not self.prompts:
            return None
        in_rows = self.prompts if self._objective.is_grpo else self.prompts + self.held_out_prompts
        return max(int(prompts.lengths.max()) for prompts in in_rows)

    def round_of(self, step: int, seed: int, start: Start) -> tuple[list[Question], int]:
        """Returns the prompts of this step's round, and how many steps of the round come before this one."""
        size = self._objective.prompts_per_round
        rounds, earlier_steps = divmod(start.steps_before(step), self._objective.steps_per_round)
        order = mixed_order(self.sizes, self.config.shares, seed)
        places = (order[start.row + rounds * size + index] for index in range(size))
        return [self.prompts[source][index] for source, index in places], earlier_steps

    def scored(self) -> list[Question]:
        """Returns all held-out prompts, or the same sample of `data.held_out.rows` of them in every run."""
        places = [(prompts, index) for prompts in self.held_out_prompts for index in range(len(prompts))]
        if self.config.held_out and (count := self.config.held_out.rows):
            places = [places[index] for index in shuffled(len(places), 0, 0)[:count]]
        return [prompts[index] for prompts, index in places]

    def from_memory(self, records: Sequence[Any]) -> list[Question]:
        """Reads records as those of `data.files` are read, and refuses one by its index."""
        named = ((f"records[{index}]", as_in_a_file(record)) for index, record in enumerate(records))
        questions = [question for question, _ in self._checked(named, self.config) if self._has_room(question)]
        if not questions:
            raise InputError(f"none of the {len(records):,} records has a prompt that leaves room for {self._room}.")
        return questions

    def file_digests(self) -> dict[str, str]:
        paths = [path for prompts in self.prompts for path in prompts.listing.paths]
        return dict(zip(map(str, paths), digests_of(paths, self.config), strict=True))

    def describe(self) -> list[str]:
        lines = super().describe()
        for prompts, share in zip(self.prompts, self.config.shares, strict=False):
            lines += labelled("data:", (f"{share:.1%} from " if share < 1 else "") + prompts.describe(), *prompts.notes)
        for prompts in self.held_out_prompts:
            lines += labelled("held out:", prompts.describe(), *prompts.notes)
        if self.config.held_out and self.config.held_out.files and self.split and (both := self.split.fingerprint):
            lines += labelled("", f"records: {both['documents']:,} left out of training, for being held out too")
        return lines

    def _read(self, listing: Listing, reading: Reading) -> Prompts:
        entries = []
        columns: dict[str, None] = {}
        passed_over: set[str] = set()
        dropped = []
        has_texts = False
        digest = hashlib.sha256()
        for question, unseen in self._checked(_records(listing, self._reader(reading)), reading):
            if not self._has_room(question):
                dropped.append(question.origin)
                continue
            entries.append(_Entry(pickle.dumps(question), len(question.ids), _key_of(question)))
            columns |= dict.fromkeys(question.columns)
            passed_over.update(unseen)
            has_texts |= isinstance(question.content, str)
            digest.update(question.digest())
        if not entries:
            raise InputError(f"{listing.key} has no prompt that leaves room for {self._room}; add some, or raise that.")

        notes = [f"files: {note}" for note in listing.notes]
        if dropped:
            notes.append(f"records: {len(dropped):,} dropped for being too long; the first is {dropped[0]}")
        if passed_over:
            notes.append(f"columns that only the rewards get, and not the model: {', '.join(sorted(passed_over))}")
        if taken := [name for name in columns if name in KEYWORDS]:
            notes.append(f"columns not read, since the rewards get other values by those names: {', '.join(taken)}")
        return Prompts(
            listing, entries, {"prompts": len(entries), "digest": digest.hexdigest()[:16]}, [*columns], has_texts, notes
        )

    def _reader(self, reading: Reading) -> PromptReader:
        variables = self.config.chat_template_kwargs
        return PromptReader(self.tokenizer, reading, variables, drops_answers=self._objective.is_distill)

    def _checked(self, records: Iterable[tuple[str, Any]], reading: Reading) -> Iterator[tuple[Question, list[str]]]:
        """Yields each prompt, with the columns that may be a part of it but that the model is not shown."""
        reader = self._reader(reading)
        left_out = set(map(snake_case, reading.ignore_columns))
        for origin, record in records:
            try:
                prompt = reader.read(record)
            except RecordError as error:
                raise InputError(f"{origin}: {error}") from None
            if prompt.passed_over and not self._objective.is_grpo:
                name = prompt.passed_over[0]
                raise InputError(
                    f"{origin}: the column {name!r} may be a part of the prompt, but the model would not see it. Join "
                    f"it to the prompt, or if it does not matter, set data.ignore_columns=[{name}]."
                )
            fields = record if isinstance(record, dict) and self._objective.is_grpo else {}
            columns = {name: x for name, x in fields.items() if name != "prompt" and snake_case(name) not in left_out}
            question = Question(np.array(prompt.ids, TOKEN), prompt.content, columns, origin)
            self._check(question)
            yield question, prompt.passed_over

    def _check(self, question: Question) -> None:
        ids = question.ids
        if not ids.size:
            raise InputError(f"{question.origin}: the prompt has no tokens, so there is nothing to answer; fill it.")
        if ids.max() >= self.vocab_size:
            raise InputError(
                f"{question.origin} has token {ids.max()}, but the model has vocab_size={self.vocab_size}; use the "
                "model's own tokenizer."
            )
        if not self._has_room(question) and self.config.long_documents != "drop":
            raise InputError(
                f"{question.origin}: a prompt of {len(ids):,} tokens leaves no room for {self._room}, and a prompt is "
                f"never cut. Raise data.seq_len to {len(ids) + self._objective.max_new_tokens} or more, or leave such "
                "prompts out with data.long_documents=drop."
            )

    def _has_room(self, question: Question) -> bool:
        return len(question.ids) + self._objective.max_new_tokens <= self.config.seq_len

    @property
    def _room(self) -> str:
        return f"objective.max_new_tokens={self._objective.max_new_tokens} in data.seq_len={self.config.seq_len}"


def _records(listing: Listing, reader: PromptReader) -> Iterator[tuple[str, Any]]:
    """Yields each record with its place in words. An empty record is refused by the reader."""
    size = sum(path.stat().st_size for path in listing.paths)
    with (
        byte_progress(f"tokenising {listing.key}", size) as show,
        contextlib.closing(read_whole_records(listing.paths, reader.columns.wanted, show)) as records,
    ):
        for origin, record in records:
            yield origin.among(listing.paths), "" if record is None else record


def _key_of(question: Question) -> int:
    """A prompt has the key that it has in a record with an answer, so both kinds of run hold out the same ones."""
    if question.content is None:
        return split_key(TokenIds(question.ids, np.zeros(len(question.ids), bool)))
    return split_key(question.content if isinstance(question.content, str) else Conversation(question.content))
