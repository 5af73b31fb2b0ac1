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
import re
import shutil
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, cast

import filelock
import numpy as np

from jaxcp._errors import InputError, RunError
from jaxcp._progress import byte_progress
from jaxcp._terminal import say
from jaxcp.data.columns import may_matter
from jaxcp.data.config import DataConfig, Reading
from jaxcp.data.corpus import DOCUMENT, SAMPLE, TOKEN, VALUE, Corpus, ids_of
from jaxcp.data.encode import SpecialTokens
from jaxcp.data.forms import MOST_UNREAD
from jaxcp.data.listing import Listing
from jaxcp.data.preparation import Extras, Preparation
from jaxcp.data.records import kind_of, opened, read_files, read_records
from jaxcp.hf.tokenizer import Tokenizer
from jaxcp.storage.files import cache_home, clear_partials, read_json, replace_json, user_path, whole_or_nothing
from jaxcp.storage.remote import File, RemoteFile

FORMAT = 1
# The version of the rules by which records become tokens. Every version but 1 is part of an entry's key.
RULES = 3
_SUMMARY = "summary.json"
_ARRAYS = {"tokens": TOKEN, "documents": DOCUMENT, "columns": VALUE, "samples": SAMPLE}
_EDGE_TOKENS = 48  # enough to spell a special token, with some white space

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
    root = _root(config)
    kinds = list(map(kind_of, listing.paths))
    stamps = list(map(_stamp, listing.paths))
    digests = file_digests(listing.paths, stamps, root / "digests")
    choices = reading.model_dump(include=Reading.model_fields.keys() - {"files"})
    variables = config.chat_template_kwargs
    folder = root / key_of(kinds, digests, choices, tokenizer.behaviour, variables, RULES, extras)

    # Entries of earlier rules have no keys for a held-out set.
    if not (folder.exists() or any(extras) or config.held_out or reading.parse_special_tokens is True):
        parts = kinds, digests, reading.column, False, tokenizer.behaviour
        for key in (key_of(*parts, variables, 2), key_of(*parts)):
            if (earlier := _if_intact(root / key, digests)) and _holds_under_present_rules(earlier, listing, tokenizer):
                return earlier

    if entry := _if_intact(folder, digests):
        return entry
    with _locked(folder):
        if entry := _if_intact(folder, digests):  # another process has made it meanwhile
            return entry
        if folder.exists():
            say(f"note: {folder} is damaged, so it is made again.")
        try:
            clear_partials(folder)
            shutil.rmtree(folder, ignore_errors=True)  # the space of a damaged entry may be needed
            with whole_or_nothing(folder) as partial:
                _fill(partial, listing, Preparation(tokenizer, reading, variables, extras))
                if changed := [old[0] for old, path in zip(stamps, listing.paths, strict=True) if old != _stamp(path)]:
                    raise InputError(f"{changed[0]!r} changed while it was read; run again once it is complete.")
        except OSError as error:
            raise RunError(f"writing {folder} failed ({error.strerror}); make room, or set data.cache_dir.") from None
    return Cached(folder, _mapped(folder), read_json(folder / _SUMMARY), digests)


def digests_of(paths: Sequence[File], config: DataConfig) -> list[str]:
    """Returns the digests of files that get no entry of their own."""
    return file_digests(paths, list(map(_stamp, paths)), _root(config) / "digests")


def _root(config: DataConfig) -> Path:
    return user_path(config.cache_dir) if config.cache_dir else cache_home()


def _if_intact(folder: Path, digests: list[str]) -> Cached | None:
    """Opens an entry, unless it is missing or damaged. Its arrays are hashed again only if one of them was touched."""
    try:
        summary = read_json(folder / _SUMMARY)
    except InputError:
        return None
    if summary.get("format", FORMAT) != FORMAT:
        raise InputError(
            f"{folder} has cache format {summary['format']}, but this jaxcp reads {FORMAT}; upgrade jaxcp, or set "
            "data.cache_dir to another folder."
        )
    arrays = _arrays_in(folder)
    checksums = file_digests(arrays, list(map(_stamp, arrays)), folder.parent / "digests")
    # An entry of the first rules has only a digest. Checksums are added to it, so that it is read in full only once.
    with contextlib.suppress(ValueError):  # an array that was cut inside an item cannot be mapped
        if "checksums" not in summary and _mapped(folder).digest() == summary.get("digest"):
            _add_to_summary(folder, summary, checksums=checksums)
    return Cached(folder, _mapped(folder), summary, digests) if summary.get("checksums") == checksums else None


def _arrays_in(folder: Path) -> list[Path]:
    return [path for name in _ARRAYS if (path := folder / f"{name}.bin").exists()]


def _mapped(folder: Path) -> Corpus:
    paths = [path for path in _arrays_in(folder) if path.stat().st_size]  # a file of no bytes cannot be mapped
    arrays = {path.stem: np.asarray(np.memmap(path, _ARRAYS[path.stem], "r")) for path in paths}
    if "columns" in arrays:
        arrays["columns"] = arrays["columns"].reshape(len(arrays["tokens"]), -1)
    return Corpus(np.zeros(0, TOKEN), np.zeros(0, DOCUMENT))._replace(**arrays)


def _add_to_summary(folder: Path, summary: dict[str, Any], **fields: Any) -> None:
    summary.update(fields)
    with contextlib.suppress(OSError):  # a finished cache may be shared read-only
        replace_json(folder / _SUMMARY, summary)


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


def _fill(folder: Path, listing: Listing, preparation: Preparation) -> None:
    names = [name for name in _ARRAYS if name != "columns" or preparation.extras.columns]
    size = sum(path.stat().st_size for path in listing.paths)
    folder.mkdir()
    with contextlib.ExitStack() as stack, byte_progress(f"tokenising {listing.key}", size) as show:
        outputs = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in names}
        records = stack.enter_context(contextlib.closing(read_files(listing.paths, preparation.columns, show)))
        for part in preparation.parts(records, lambda origin: origin.among(listing.paths)):
            for name, output in outputs.items():
                output.write(getattr(part, name).tobytes())
    hashes = {"checksums": list(map(file_digest, _arrays_in(folder))), "digest": _mapped(folder).digest()}
    replace_json(folder / _SUMMARY, {"format": FORMAT} | hashes | preparation.summary())


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _stamp(path: File) -> Stamp:
    """A stamp includes the file's `ctime`, because unlike `mtime` it cannot be set back."""
    if isinstance(path, RemoteFile):  # reading it raises an error if its version has changed
        return path.url, path.size, path.version, 0
    with opened(path) as file:
        status = os.fstat(file.fileno())
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def file_digest(path: File) -> str:
    with opened(path) as file:
        return hashlib.file_digest(cast(io.BufferedIOBase, file), "sha256").hexdigest()[:32]


def file_digests(paths: Sequence[File], stamps: list[Stamp], memos: Path) -> list[str]:
    """Returns the files' digests. They are stored in `memos`, and reused for as long as no file is touched."""
    memo = memos / f"{key_of(stamps)}.json"
    with contextlib.suppress(InputError, KeyError):  # the memo may be missing or damaged
        return read_json(memo)["digests"]
    # A file written within the clock's last tick could change again and keep its stamp.
    are_settled = all(time.time_ns() - changed > _CLOCK_TICK_NS for *_, changed in stamps)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        digests = list(pool.map(file_digest, paths))
    if are_settled:
        with contextlib.suppress(OSError):  # a finished cache may be shared read-only
            replace_json(memo, {"digests": digests})
    return digests


def _holds_under_present_rules(entry: Cached, listing: Listing, tokenizer: Tokenizer) -> bool:
    """Tells whether an entry of earlier rules has the tokens that the present ones would give, as most plain texts do.

    That spares a large corpus from being tokenised again. The result is stored, since the check visits every document.
    """
    unread = entry.summary["unread"]
    if entry.summary.get("holds_under") != RULES and (
        entry.summary["forms"].keys() <= {"text", "text files"}
        and len(unread) < MOST_UNREAD
        and not any(may_matter(name) or name != name.lower() for name in unread)
        and not entry.corpus.has_prompt(len(tokenizer.opening)).any()
        and all(map(_is_read_as_before, listing.paths))
        and not _has_a_special_token_at_an_edge(entry.corpus, tokenizer)
    ):
        _add_to_summary(entry.folder, entry.summary, holds_under=RULES)
    return entry.summary.get("holds_under") == RULES


def _is_read_as_before(path: File) -> bool:
    """Earlier rules could lose records of a spreadsheet or an xz file, and kept what joining files leaves in a text."""
    kind = kind_of(path)
    with opened(path) as file:
        if kind in ("parquet", "arrow"):
            deque(read_records(path, file, ["text"]), maxlen=0)  # this refuses joined tables
            return True
        if kind == "text":  # a compressed file, or one in another encoding, has characters that are replaced
            return not re.search("\n\ufeff|\x1a|\ufffd", file.read().decode(errors="replace"))
        return kind not in ("csv", "tsv") and file.read(6) != b"\xfd7zXZ\x00"


def _has_a_special_token_at_an_edge(corpus: Corpus, tokenizer: Tokenizer) -> bool:
    specials = SpecialTokens(tokenizer)
    ends = corpus.documents["end"]
    for start, end in zip(ends - corpus.lengths, ends, strict=True) if tokenizer.spelled_out else ():
        ids = corpus.tokens[start:end]
        for edge in (ids[:_EDGE_TOKENS], ids[-_EDGE_TOKENS:]):
            ordinary = [token for token in ids_of(edge).tolist() if token not in tokenizer.spelled_out]
            if specials.at_an_edge(tokenizer.decode(np.array(ordinary, int))):
                return True
    return False
