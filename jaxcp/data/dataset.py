"""A config's data, from its files to its batches, with an account of all that was left out."""

from dataclasses import dataclass

import numpy as np

from jaxcp._errors import InputError
from jaxcp.data.batches import Batches, HeldOutBatches
from jaxcp.data.cache import Cached, cached
from jaxcp.data.chat import ChatTemplate
from jaxcp.data.config import DataConfig, Reading
from jaxcp.data.listing import Listing, list_files
from jaxcp.data.place import Place
from jaxcp.data.rows import Rows
from jaxcp.hf.tokenizer import Tokenizer

Sources = dict[str, tuple[Listing, Reading]]  # by the key that names their files

HELD_OUT = "data.held_out.files"
_NOTES = {
    "empty": "empty, and left out",
    "no_targets": "left out for having no target, such as an assistant's turn or a second token",
    "blank_answer": "with a blank answer, which is not trained",
    "unusual_role": "with a role that is not a usual one; only `assistant` is trained",
    "cut_by_template": "of which the chat template leaves out some text, reasoning or tool call",
    "mended": "with half of a surrogate pair, which became U+FFFD",
}


@dataclass(frozen=True)
class Tokenised:
    listing: Listing
    cache: Cached

    def origin(self, document: int) -> str:
        entry = self.cache.corpus.documents[document]
        return self._where(*entry[["file", "line", "number"]].tolist())

    def _where(self, file: int, line: int, number: int) -> str:
        return Place(line, number).within(self.listing.paths[file])

    @property
    def fingerprint(self) -> str:
        """The same for files that moved, or were saved in another form."""
        summary = self.cache.summary
        return f"{summary['documents']} documents, {summary['tokens']} tokens, digest {summary['digest'][:16]}"

    def notes(self) -> list[str]:
        summary = self.cache.summary
        notes = [f"files: {note}" for note in self.listing.notes]
        if summary["unread"]:
            notes.append(f"columns not read: {', '.join(summary['unread'])}")
        for kind, (count, first) in summary["notes"].items():
            notes.append(f"records: {count:,} {_NOTES[kind]}; the first is {self._where(*first)}")
        return notes


def tokenised(
    listing: Listing, reading: Reading, tokenizer: Tokenizer, vocab_size: int, cache_dir: str | None
) -> Tokenised:
    data = Tokenised(listing, cached(listing, reading, tokenizer, cache_dir))
    summary = data.cache.summary
    documents_in = np.diff(np.searchsorted(data.cache.corpus.documents["file"], range(len(listing.paths) + 1)))
    for entry, files in listing.entries.items():
        if documents_in[files].any():
            continue
        if "no_targets" not in summary["notes"]:
            raise InputError(f"{listing.key}: {entry!r} is empty, but must hold text; fill it or take it off the list.")
        raise InputError(
            f"{listing.key}: {entry!r} has no targets, so there is nothing to predict. A text needs two tokens, and a "
            "conversation a turn of the assistant's."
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
    rows: Rows
    long_documents: str

    def describe(self) -> str:
        forms, rows = self.cache.summary["forms"], self.rows
        read_as = ", ".join(f"{count:,} as {form}" for form, count in forms.items())
        return (
            f"{self.listing.description} (records: {read_as}), {len(rows.corpus.tokens):,} tokens, packed as "
            f"{len(rows):,} x {rows.seq_len:,}"
        )

    def notes(self) -> list[str]:
        rows, notes = self.rows, super().notes()
        if (long := np.flatnonzero(rows.lengths > rows.seq_len)).size:
            fate = {"split": "split", "truncate": "truncated", "drop": "dropped"}[self.long_documents]
            lost = f", which loses {lost:,} tokens" if (lost := (rows.lengths - rows.kept).sum()) else ""
            notes.append(f"documents: {len(long):,} longer than a row, and {fate}{lost}")
        if rows.idle_tokens:
            notes.append(f"tokens: {rows.idle_tokens:,} left out, in rows that would hold no target")
        return notes


def list_sources(config: DataConfig) -> Sources:
    """It is quick, so a wrong path is found before a model is fetched."""
    readings = config.training | ({HELD_OUT: config.held_out} if config.held_out else {})
    return {key: (list_files(reading.files, key), reading) for key, reading in readings.items()}


class Dataset:
    def __init__(self, config: DataConfig, sources: Sources, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.config, self.tokenizer = config, tokenizer
        if config.chat_template:  # it is exported even if no record needs it
            ChatTemplate(tokenizer.chat_templates["default"], tokenizer)
        self.parts = {
            key: _packed(tokenised(*source, tokenizer, vocab_size, config.cache_dir), config)
            for key, source in sources.items()
        }
        self.training = [self.parts[key] for key in config.training]

    def batches(self, seed: int) -> Batches:
        return Batches([part.rows for part in self.training], self.config.shares, self.config.batch_size, seed)

    def held_out_batches(self) -> HeldOutBatches | None:
        if self.config.held_out is None:
            return None
        return HeldOutBatches(self.parts[HELD_OUT].rows, self.config.batch_size, self.config.held_out)

    def file_digests(self) -> dict[str, str]:
        """Of the files that are trained on."""
        return {
            str(path): digest
            for part in self.training
            for path, digest in zip(part.listing.paths, part.cache.file_digests, strict=True)
        }

    def describe(self) -> list[str]:
        lines = [f"tokens:   {self.tokenizer.name}"]
        for part, share in zip(self.training, self.config.shares, strict=True):
            lines += _lines("data:     " + f"{share:.1%} from " * (share < 1), part)
        if held_out := self.parts.get(HELD_OUT):
            lines += _lines("held out: ", held_out)
            if shared := set(held_out.cache.file_digests) & set(self.file_digests().values()):
                lines.append(f"          files: {len(shared):,} are trained on too, so their loss will flatter")
        return lines


def _lines(label: str, part: Part) -> list[str]:
    return [label + part.describe(), *(" " * 10 + note for note in part.notes())]


def _packed(data: Tokenised, config: DataConfig) -> Part:
    rows = Rows(data.cache.corpus, config)
    if not len(rows):
        raise InputError(
            f"{data.listing.key}: data.long_documents={config.long_documents} leaves no targets in rows of "
            f"data.seq_len={config.seq_len}; raise that, or set data.long_documents=split."
        )
    return Part(data.listing, data.cache, rows, config.long_documents)
