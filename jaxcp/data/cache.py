"""Keeps tokenised files on disk, so that they are tokenised only once.

An entry is a folder with a `.bin` file for each array of a `Corpus`, and `summary.json`. The folder's name is a hash of
all that decides the tokens: the files' kinds and content, the settings for reading them, the tokenizer, the chat
template, and `RULES`.

Hashing the content would mean reading every file at every start. So the files' digests are remembered under their
stamps, which change whenever a file is touched.
"""

import contextlib
import hashlib
import io
import json
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import filelock
import numpy as np

from jaxcp._errors import InputError, RunError
from jaxcp._progress import byte_progress
from jaxcp._terminal import say
from jaxcp.data.config import DataConfig, Reading
from jaxcp.data.corpus import DOCUMENT, SAMPLE, TOKEN, VALUE, Corpus, Digest
from jaxcp.data.listing import Listing
from jaxcp.data.plain_entries import still_holds
from jaxcp.data.preparation import Extras, Preparation
from jaxcp.data.records import kind_of, opened, read_files
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.storage.files import cache_home, clear_partials, read_json, user_path, whole_or_nothing, write_json
from jaxcp.storage.remote import File, RemoteFile

FORMAT = 1
# The version of the rules by which records become tokens. Every version but 1 is part of an entry's key.
RULES = 3
_SUMMARY = "summary.json"
_ARRAYS = {"tokens": TOKEN, "documents": DOCUMENT, "columns": VALUE, "samples": SAMPLE}
_IN_EVERY_ENTRY = "tokens", "documents"

# A stamp holds a file's name, its size, its remote version or local `mtime`, and its local `ctime`.
Stamp = tuple[str, int, int | str, int]

_CLOCK_TICK_NS = 2 * 10**9  # the coarsest file systems keep times to 2 seconds


class Cached(NamedTuple):
    folder: Path
    corpus: Corpus
    summary: dict[str, Any]
    file_digests: list[str]

    @property
    def fingerprint(self) -> dict[str, int | str]:
        """Identifies the tokens. It stays the same if the files move, or are saved in another format."""
        summary = self.summary
        return {"documents": summary["documents"], "tokens": summary["tokens"], "digest": summary["digest"][:16]}


def cached(listing: Listing, reading: Reading, tokenizer: Tokenizer, config: DataConfig, extras: Extras) -> Cached:
    """Returns the tokens of the files, and tokenises them first if the cache lacks them."""
    root = user_path(config.cache_dir) if config.cache_dir else cache_home()
    kinds = list(map(kind_of, listing.paths))
    stamps = stamps_of(listing.paths)
    digests = file_digests(listing.paths, stamps, root / "digests")
    choices = reading.model_dump(include=Reading.model_fields.keys() - {"files"})
    variables = config.chat_template_kwargs
    entry = _Entry(root / key_of(kinds, digests, choices, tokenizer.behaviour, variables, RULES, extras))

    # Entries of earlier rules have no keys for a held-out set.
    if not (entry.folder.exists() or any(extras) or config.held_out or reading.parse_special_tokens is True):
        parts = kinds, digests, reading.column, False, tokenizer.behaviour
        for earlier in (_Entry(root / key_of(*parts, variables, 2)), _Entry(root / key_of(*parts))):
            if earlier.holds_under_present_rules(listing, tokenizer):
                return earlier.open(digests)

    if not entry.is_intact():
        with _locked(entry.folder):
            if not entry.is_intact():  # another process may have made it meanwhile
                if entry.folder.exists():
                    say(f"note: {entry.folder} is damaged, so it is made again.")
                with _written_atomically(entry.folder) as partial:
                    _fill(partial, listing, tokenizer, reading, variables, extras)
                    pairs = zip(stamps, stamps_of(listing.paths), strict=True)
                    if changed := [old[0] for old, new in pairs if old != new]:
                        raise InputError(f"{changed[0]!r} changed while it was read; run again once it is complete.")
    return entry.open(digests)


@dataclass(frozen=True)
class _Entry:
    folder: Path

    @property
    def files(self) -> list[Path]:
        paths = (self.folder / f"{name}.bin" for name in _ARRAYS)
        return [path for path in paths if path.stem in _IN_EVERY_ENTRY or path.exists()]

    def summary(self) -> dict[str, Any] | None:
        """Returns None if the entry is missing, or if its arrays have the wrong sizes."""
        try:
            summary = read_json(self.folder / _SUMMARY)
        except InputError:
            return None
        if summary.get("format", FORMAT) != FORMAT:
            raise InputError(
                f"{self.folder} has cache format {summary['format']}, but this jaxcp reads {FORMAT}; upgrade jaxcp, "
                "or set data.cache_dir to another folder."
            )
        with contextlib.suppress(OSError, KeyError):
            sizes = [summary[name] * _ARRAYS[name].itemsize for name in _IN_EVERY_ENTRY]
            if [path.stat().st_size for path in self.files[: len(sizes)]] == sizes:
                return summary
        return None

    def corpus(self) -> Corpus:
        arrays = {
            # A file of no bytes cannot be mapped.
            path.stem: np.asarray(np.memmap(path, _ARRAYS[path.stem], "r"))
            for path in self.files
            if path.stat().st_size
        }
        corpus = Corpus(**{name: np.zeros(0, _ARRAYS[name]) for name in _IN_EVERY_ENTRY} | arrays)
        if corpus.columns is None:
            return corpus
        return corpus._replace(columns=corpus.columns.reshape(len(corpus.tokens), -1))

    def open(self, file_digests: list[str]) -> Cached:
        return Cached(self.folder, self.corpus(), read_json(self.folder / _SUMMARY), file_digests)

    def checksums(self) -> list[str]:
        """The arrays are read again only if one of them was touched."""
        return file_digests(self.files, stamps_of(self.files), self.folder.parent / "digests")

    def is_intact(self) -> bool:
        if (summary := self.summary()) is None:
            return False
        if "checksums" in summary:
            return summary["checksums"] == self.checksums()
        # An entry of version 1 has only a digest. Checksums are added to it, so that it is read in full only once.
        if Digest().update(self.corpus()).hex() != summary.get("digest"):
            return False
        self._add_to_summary(checksums=self.checksums())
        return True

    def holds_under_present_rules(self, listing: Listing, tokenizer: Tokenizer) -> bool:
        """Checks an entry of earlier rules. The result is stored in it, since the check visits every document."""
        if not self.is_intact():
            return False
        summary = read_json(self.folder / _SUMMARY)
        if summary.get("holds_under") != RULES:
            if not still_holds(self.corpus(), summary, listing, tokenizer):
                return False
            self._add_to_summary(holds_under=RULES)
        return True

    def _add_to_summary(self, **fields: Any) -> None:
        summary = read_json(self.folder / _SUMMARY)
        with contextlib.suppress(OSError), whole_or_nothing(self.folder / _SUMMARY) as new:  # it may be read-only
            write_json(new, summary | fields)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder.with_suffix(".lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        say(f"waiting for another process, which is making {folder}")
        lock.acquire()
    except OSError as error:
        raise InputError(
            f"the cache {str(folder.parent)!r} cannot be written ({error.strerror}); set data.cache_dir to a folder "
            "that can."
        ) from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _written_atomically(folder: Path) -> Iterator[Path]:
    try:
        clear_partials(folder)
        shutil.rmtree(folder, ignore_errors=True)  # an old entry is damaged, and its space may be needed
        with whole_or_nothing(folder) as partial:
            partial.mkdir()
            yield partial
    except OSError as error:
        raise RunError(f"writing {folder} failed ({error.strerror}); make room, or set data.cache_dir.") from None


def _fill(
    folder: Path, listing: Listing, tokenizer: Tokenizer, reading: Reading, variables: dict[str, Any], extras: Extras
) -> None:
    names = [name for name in _ARRAYS if name != "columns" or extras.columns]
    size = sum(path.stat().st_size for path in listing.paths)
    preparation = Preparation(tokenizer, reading, variables, extras)
    with contextlib.ExitStack() as stack, byte_progress(f"tokenising {listing.key}", size) as show:
        outputs = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in names}
        records = stack.enter_context(contextlib.closing(read_files(listing.paths, preparation.columns, show)))
        for part in preparation.parts(records, list(map(str, listing.paths))):
            for name, output in outputs.items():
                output.write(getattr(part, name).tobytes())
    checksums = list(map(file_digest, _Entry(folder).files))
    write_json(folder / _SUMMARY, {"format": FORMAT, "checksums": checksums} | preparation.summary())


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def stamps_of(paths: Sequence[File]) -> list[Stamp]:
    """A stamp includes the file's `ctime`, because unlike `mtime` it cannot be set back."""

    def stamp(path: File) -> Stamp:
        if isinstance(path, RemoteFile):  # reading it raises an error if its version has changed
            return path.url, path.size, path.version, 0
        with opened(path) as file:
            status = os.fstat(file.fileno())
        return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return list(map(stamp, paths))


def file_digest(path: File) -> str:
    with opened(path) as file:
        return hashlib.file_digest(cast(io.BufferedIOBase, file), "sha256").hexdigest()[:32]


def file_digests(paths: Sequence[File], stamps: list[Stamp], memos: Path) -> list[str]:
    """Returns the files' digests. They are stored in `memos`, and reused for as long as no file is touched."""
    memo = memos / f"{key_of(stamps)}.json"
    with contextlib.suppress(InputError, KeyError):  # the memo may be missing, or half written
        return read_json(memo)["digests"]
    # A file written within the clock's last tick could change again and keep its stamp.
    are_settled = all(time.time_ns() - changed > _CLOCK_TICK_NS for *_, changed in stamps)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        digests = list(pool.map(file_digest, paths))
    if are_settled:
        with contextlib.suppress(OSError):  # a finished cache may be shared read-only
            memos.mkdir(parents=True, exist_ok=True)
            write_json(memo, {"digests": digests})
    return digests
