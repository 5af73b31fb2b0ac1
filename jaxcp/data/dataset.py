"""Takes a config's data from files to batches, and reports everything that was left out on the way."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxcp._errors import InputError
from jaxcp.data.batches import FROM_THE_BEGINNING, PLAIN, Batches, HeldOutBatches, Purpose, Rows, Start
from jaxcp.data.cache import Cached, cached
from jaxcp.data.chat import ChatTemplate
from jaxcp.data.config import STANDARD_LIBRARY, DataConfig, Reading
from jaxcp.data.corpus import Corpus
from jaxcp.data.encode import IN_TEMPLATE, JOINED, RENDERED
from jaxcp.data.fields import NameOf, Origin
from jaxcp.data.held_out import Split, keys_of, split_by_files, split_by_share
from jaxcp.data.listing import Listing, list_files
from jaxcp.data.preparation import Extras
from jaxcp.hf.tokenizer import Tokenizer

Sources = dict[str, tuple[Listing, Reading]]  # each source is under the config key that names its files

HELD_OUT = "data.held_out.files"
_NOTES = {
    "empty": "empty, and left out",
    "no_targets": "left out for having no target, such as an assistant's turn or a second token",
    "lacks_an_answer": "left out for lacking a chosen or a rejected answer that can be trained",
    "equal_answers": "left out for having two equal answers",
    "split_into_turns": "trained turn by turn, since the chat template rewrites an answer once another turn follows",
    "many_merges": "with many answers that start with white space, which later turns see as they were written",
    "reasoning_off": "trained without reasoning, which the generation prompt rules out; see data.chat_template_kwargs",
    "marked_record": "marked as bad, and left out",
    "marked_answer": "with an answer that is marked as not to be trained",
    "marked_prompt": "that ask to train a turn which is not the assistant's; only `assistant` is trained",
    "blank_answer": "with a blank answer, which is not trained",
    "lost_answer": "with an answer that is not trained, since the chat template leaves out its text or its tool call",
    "broken_arguments": "with a tool call that is not trained, since its arguments are no JSON object",
    "no_stop": "with an answer that ends in no stop token, since neither the chat template nor the tokenizer has one",
    "unusual_role": "with a role that is not a usual one; only `assistant` is trained",
    "cut_by_template": "of which the chat template leaves out some text, reasoning or tool call",
    "tools_not_shown": "with tools, which the chat template leaves out",
    "mended": "with half of a surrogate pair, which became U+FFFD",
}


@dataclass(frozen=True)
class Tokenised:
    """The files of one source, and their tokens in the cache."""

    listing: Listing
    cache: Cached

    def origin(self, document: int) -> str:
        entry = self.cache.corpus.documents[document]
        return Origin(*entry[["file", "line", "number"]].tolist()).among(self.listing.paths)

    def count_records(self, documents: np.ndarray | slice) -> int:
        """Counts the records that the chosen documents came from."""
        origins = self.cache.corpus.documents[["file", "line", "number"]][documents]
        return 1 + int(np.count_nonzero(origins[1:] != origins[:-1]))

    def notes(self) -> list[str]:
        on_records = notes_on_records(self.cache.summary, lambda origin: origin.among(self.listing.paths))
        return [*(f"files: {note}" for note in self.listing.notes), *on_records.values()]


def notes_on_records(summary: dict[str, Any], name_of: NameOf) -> dict[str, str]:
    """Says, for each kind of note, what `Preparation` has left out or changed."""
    notes = {}
    if summary["unread"]:
        notes["unread"] = f"columns not read: {', '.join(summary['unread'])}"
    if summary.get("unread_keys"):
        notes["unread_keys"] = f"keys of messages not read: {', '.join(summary['unread_keys'])}"
    for kind, (count, first) in summary["notes"].items():
        notes[kind] = f"records: {count:,} {_NOTES[kind]}; the first is {name_of(Origin(*first))}"
    return notes


def tokenised(
    listing: Listing,
    reading: Reading,
    tokenizer: Tokenizer,
    vocab_size: int,
    config: DataConfig | None,
    purpose: Purpose = PLAIN,
) -> Tokenised:
    extras = Extras(purpose.on_pairs, tuple(purpose.objective.columns) if purpose.objective else ())
    if purpose.on_pairs and reading.column:
        raise InputError(f"{listing.key}: column={reading.column!r} has no effect on preference data; remove it.")
    data = Tokenised(listing, cached(listing, reading, tokenizer, config or DataConfig(), extras))
    summary = data.cache.summary
    documents_in = np.diff(np.searchsorted(data.cache.corpus.documents["file"], range(len(listing.paths) + 1)))
    for entry, files in listing.entries.items():
        if documents_in[files].any():
            continue
        if not summary["notes"].keys() & {"no_targets", "marked_record", "lacks_an_answer", "equal_answers"}:
            raise InputError(f"{listing.key}: {entry!r} is empty, but must hold text; fill it or take it off the list.")
        raise InputError(
            f"{listing.key}: {entry!r} has no targets, so there is nothing to predict. A text needs two tokens, and a "
            "conversation a turn of the assistant's." + "".join(f"\n  {note}" for note in data.notes())
        )
    token, document = summary["largest_token"]
    if token >= vocab_size:
        raise InputError(
            f"{data.origin(document)} has token {token} in {tokenizer.name}, but the model has "
            f"vocab_size={vocab_size}; use the model's own tokenizer, or a model with a larger vocabulary."
        )
    return data


@dataclass(frozen=True)
class Part(Tokenised):
    """One source, for training or held out, with its documents packed into rows."""

    rows: Rows
    has_prompt: np.ndarray  # one flag for each document

    def describe(self) -> str:
        read_as = ", ".join(f"{count:,} as {form}" for form, count in self.cache.summary["forms"].items())
        return f"{self.listing.description} (records: {read_as}), {self.rows.lengths.sum():,} tokens, {self.packed_as}"

    @property
    def packed_as(self) -> str:
        return f"packed as {len(self.rows):,} x {self.rows.seq_len:,}"

    def notes(self) -> list[str]:
        return super().notes() + self.packing_notes()

    def packing_notes(self) -> list[str]:
        rows = self.rows
        notes = []
        if saved := rows.shared.sum():
            notes.append(f"tokens: {saved:,} saved by sharing prefixes, which is {saved / rows.kept.sum():.1%}")
        elif rows.purpose.sharing and rows.purpose.sharing.across_records:
            notes.append("tokens: none saved by sharing prefixes, since no documents have a long common prefix")
        if (too_long := np.flatnonzero(rows.is_too_long)).size:
            kind, size = ("pairs", 2) if rows.purpose.on_pairs else ("conversations", 1)
            count = len(np.unique(rows.samples[too_long])) // size
            notes.append(
                f"{kind}: {count:,} left out for being longer than a row; the first is {self.origin(too_long[0])}"
            )
        is_long = (rows.lengths > rows.seq_len) & ~rows.is_too_long
        fates = {"truncate": "truncated", "drop": "dropped"}
        fate = fates.get(rows.config.long_documents, "split")
        groups = [(is_long, fate)]
        if rows.config.long_documents == "auto":
            kept_whole = "truncated so that no answer is trained without its prompt"
            groups = [(is_long & ~rows.unsplittable, fate), (is_long & rows.unsplittable, kept_whole)]
        for which, fate in groups:
            if which.any():
                loss = f", which loses {lost:,} tokens" if (lost := (rows.lengths - rows.kept)[which].sum()) else ""
                notes.append(f"documents: {which.sum():,} longer than a row, and {fate}{loss}")
        if parted := self.has_prompt[np.unique(rows.pieces.document[rows.is_continued])].sum():
            notes.append(f"documents: {parted:,} split between rows, so an answer may be trained without its prompt")
        if rows.idle_tokens:
            notes.append(f"tokens: {rows.idle_tokens:,} left out, in rows that would hold no target")
        return notes


def packed(
    corpus: Corpus, config: DataConfig, has_prompt: np.ndarray, purpose: Purpose, is_used: np.ndarray | bool = True
) -> Rows:
    config = _for_purpose(config, purpose)
    unsplittable = None if config.long_documents == "split" else has_prompt
    if purpose.objective:  # it would take each part for a sample
        unsplittable = (corpus.lengths <= config.seq_len) | (config.long_documents == "truncate")
    return Rows(corpus, config, unsplittable, purpose, is_used)


def _for_purpose(config: DataConfig, purpose: Purpose) -> DataConfig:
    if purpose.objective and config.long_documents == "auto":  # it would see a part as if it were the whole
        return config.model_copy(update={"long_documents": "drop"})
    return config


def list_sources(config: DataConfig, has_default: bool = True) -> Sources:
    """Lists the files without tokenising them. Call it first, to report a wrong path before a model is fetched.

    Without `has_default`, a config that names no files has none to train on.
    """
    readings = config.training
    if config.files is None and not config.sources:
        if not has_default:
            readings = {}
        elif keys := [key for key in ("column", "prompt_column") if getattr(config, key)]:
            name = getattr(config, keys[0])
            raise InputError(f"data.{keys[0]}={name!r} has no effect without data.files; set them, or remove it.")
    if config.held_out and config.held_out.share and not readings:
        raise InputError("data.held_out.share is a share of data.files, which is not set; set data.held_out.files.")
    if config.held_out and not config.held_out.share:
        readings[HELD_OUT] = config.held_out.under(config)
    return {
        key: (list_files(None if reading.files == (STANDARD_LIBRARY,) else reading.files, key), reading)
        for key, reading in readings.items()
    }


class Dataset:
    """All sources of a config, tokenised and packed. For a run on records from memory, `training` may be empty.

    Under `data.share_prefixes=auto`, `purpose.sharing` applies only if some conversation is split into turns.
    """

    def __init__(
        self, config: DataConfig, sources: Sources, tokenizer: Tokenizer, vocab_size: int, purpose: Purpose = PLAIN
    ) -> None:
        check_templates(config, tokenizer)
        if purpose.on_pairs and config.long_documents in ("split", "truncate"):
            raise InputError(
                f"data.long_documents={config.long_documents} would compare answers that were cut; preference data "
                "leaves out a pair that is too long, so remove the setting."
            )
        data = {key: tokenised(*source, tokenizer, vocab_size, config, purpose) for key, source in sources.items()}
        _check_choices(config, sources, data)
        self.has_turns = any(each.cache.corpus.has_turns for each in data.values())
        self.sharing_of_turns = purpose.sharing and purpose.sharing._replace(across_records=False)
        if config.share_prefixes == "auto":
            purpose = purpose._replace(sharing=self.sharing_of_turns if self.has_turns else None)
        self.config = _for_purpose(config, purpose)
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size  # a record may hold only the ids below it
        self.purpose = purpose
        self.start = FROM_THE_BEGINNING  # a resumed run replaces it

        corpora = {key: data[key].cache.corpus for key in data if key != HELD_OUT}
        self.split: Split | None = None
        if config.held_out and corpora:
            keys = {key: keys_of(corpus) for key, corpus in corpora.items()}
            share = config.held_out.share
            self.split = (
                split_by_share(keys, share) if share else split_by_files(keys, keys_of(data[HELD_OUT].cache.corpus))
            )
        self.parts: dict[str, Part] = {}
        for key, each in data.items():
            if self.split is None or key == HELD_OUT:
                self.parts[key] = self._packed(each, key)
                continue
            is_held_out = self.split.is_held_out[key]
            self.parts[key] = self._packed(each, f"{key} without its held-out records", ~is_held_out)
            if HELD_OUT not in data and is_held_out.any():
                name = f"the held-out share of {key}"
                self.parts[name] = self._packed(each, name, is_held_out)
        self.training = [self.parts[key] for key in corpora]
        self.held_out = [part for key, part in self.parts.items() if key not in corpora]

    def _packed(self, data: Tokenised, name: str, is_used: np.ndarray | bool = True) -> Part:
        config = self.config
        corpus = data.cache.corpus
        has_prompt = corpus.has_prompt(len(self.tokenizer.opening))
        rows = packed(corpus, config, has_prompt, self.purpose, is_used)
        if not len(rows) and self.purpose.on_pairs:
            raise InputError(f"{name}: no pair fits a row of data.seq_len={config.seq_len}; raise that.")
        if not len(rows):
            raise InputError(
                f"{name}: data.long_documents={config.long_documents} leaves no targets in rows of "
                f"data.seq_len={config.seq_len}; raise that, or set data.long_documents=split."
            )
        return Part(data.listing, data.cache, rows, has_prompt)

    @property
    def sizes(self) -> list[int]:
        """How many rows each source that is trained on has."""
        return [len(part.rows) for part in self.training]

    @property
    def stop_tokens(self) -> list[int]:
        """The ids of the tokens that end the trained answers."""
        return self.ids_of_stops({stop for part in self.training for stop in part.cache.summary.get("stops", ())})

    def ids_of_stops(self, stops: Collection[str]) -> list[int]:
        return [index for index, token in self.tokenizer.added_tokens.items() if token in stops]

    def batches(self, seed: int, start: Start | None = None) -> Batches:
        rows = [part.rows for part in self.training]
        return Batches(rows, self.config.shares, self.config.batch_size, seed, start or self.start)

    def held_out_batches(self) -> HeldOutBatches | None:
        if not (self.config.held_out and self.held_out):
            return None
        return HeldOutBatches([part.rows for part in self.held_out], self.config.batch_size, self.config.held_out)

    def file_digests(self) -> dict[str, str]:
        """Maps the path of each file that is trained on to the digest of its content."""
        return {
            str(path): digest
            for part in self.training
            for path, digest in zip(part.listing.paths, part.cache.file_digests, strict=True)
        }

    def describe(self) -> list[str]:
        lines = [f"tokens:   {self.tokenizer.name}"]
        for part, share in zip(self.training, self.config.shares, strict=False):
            lines += labelled("data:", (f"{share:.1%} from " if share < 1 else "") + part.describe(), *part.notes())
        for part in self.held_out if HELD_OUT not in self.parts else ():
            tokens = f"{part.rows.lengths.sum():,} tokens of {part.listing.key}"
            records = f"{part.count_records(part.rows.lengths > 0):,} of its {part.count_records(slice(None)):,}"
            lines += labelled("held out:", f"{tokens} ({records} records), {part.packed_as}", *part.packing_notes())
        asks_to_share = self.has_turns if self.config.share_prefixes == "auto" else self.config.share_prefixes
        if asks_to_share and (obstacle := self.purpose.obstacle_to_sharing):
            lines.append(f"note: this model's {obstacle} cannot share a prefix, so each sample is stored whole.")
        if held_out := self.parts.get(HELD_OUT):
            overlaps = [
                f"records: {part.count_records(left_out):,} of {part.listing.key} left out of training, for having the "
                f"prompt or the content of a held-out one; the first is {part.origin(left_out[0])}"
                for part in self.training
                if (left_out := np.flatnonzero(part.rows.lengths == 0)).size
            ]
            lines += labelled("held out:", held_out.describe(), *held_out.notes(), *overlaps)
        return lines


def _check_choices(config: DataConfig, sources: Sources, data: dict[str, Tokenised]) -> None:
    """Refuses the settings that the records turn out not to fit."""
    chosen = [key for key, (_, reading) in sources.items() if reading.apply_chat_template != "auto"]
    forms = [form for key in chosen for form in data[key].cache.summary["forms"]]
    if chosen and not any(form.endswith((IN_TEMPLATE, JOINED, RENDERED)) for form in forms):
        raise InputError(
            f"apply_chat_template has no effect on {chosen[0]}, in which no prompt and answer are two texts; remove it."
        )
    for key, each in data.items():
        refuse_turns_without_a_mask(key, each.cache.corpus, config)


def refuse_turns_without_a_mask(name: str, corpus: Corpus, config: DataConfig) -> None:
    if corpus.has_turns and not config.document_mask:
        raise InputError(
            f"{name} has conversations that are trained turn by turn, and with data.document_mask=false one turn "
            "could read its answer from another; set that to true."
        )


def labelled(label: str, first: str, *notes: str) -> list[str]:
    return [label.ljust(10) + first, *(" " * 10 + note for note in notes)]


def check_templates(config: DataConfig, tokenizer: Tokenizer) -> None:
    """Checks a template that the config gives even if no record needs it, because it is exported with the model."""
    if not (config.chat_template or config.chat_template_kwargs):
        return
    templates = [ChatTemplate(source, tokenizer, {}) for source in tokenizer.chat_templates.values()]
    taken = set().union(*(template.inputs for template in templates)) - {"messages", "add_generation_prompt"}
    if unknown := sorted(config.chat_template_kwargs.keys() - taken):
        others = f", or use one of {', '.join(sorted(taken))}" if taken else ""
        raise InputError(
            f"data.chat_template_kwargs.{unknown[0]} is not a variable that the chat template takes; remove it{others}."
        )
