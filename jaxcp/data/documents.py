"""Reads documents: the user's text files, or else the source of Python's standard library."""

import glob
import hashlib
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jaxcp._errors import InputError
from jaxcp._files import read_text, user_path

# Read as text, these would teach a model their syntax and not their content.
_STRUCTURED = {".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".gz", ".zst", ".zip", ".pdf", ".docx"}
# Installations differ in whether they include these.
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}


class Corpus(NamedTuple):
    documents: list[bytes]  # UTF-8
    description: str

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for document in self.documents:
            digest.update(len(document).to_bytes(8) + document)
        return f"{sum(map(len, self.documents))} bytes with digest {digest.hexdigest()[:16]}"


def read_corpus(files: Sequence[str] | None, key: str = "data.files") -> Corpus:
    """Each file is one document. `key` is where the user named them."""
    if files is None:
        return _standard_library()
    if not files:
        raise InputError(f"{key}=[] names no file; list some, or leave it out to train on Python's own source.")
    documents, empty = [], 0
    for entry in files:
        texts = [read_document(path, key) for path in matching_files(entry, key)]
        filled = [text.encode() for text in texts if text.strip()]
        if not filled:
            raise InputError(f"{key}: {entry!r} is empty, but must hold text; fill it or take it off the list.")
        documents += filled
        empty += len(texts) - len(filled)
    skipped = f" ({empty} more are empty)" if empty else ""
    return Corpus(documents, f"{len(documents):,} of your files{skipped}")


def matching_files(entry: str, key: str) -> list[Path]:
    path = user_path(entry)
    if entry and os.path.isdir(path):  # noqa: PTH112  (pathlib's raises on a name that is too long)
        raise InputError(f"{key}: {entry!r} is a folder, but must be a file or a glob; try '{path}/*.txt'.")
    # A file's own name comes first, since names may hold a glob's brackets.
    for pattern in (glob.escape(str(path)), str(path)):
        found = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207
        if found := [match for match in found if not match.is_dir()]:
            return found
    raise InputError(f"{key}: {entry!r} matches no file; check the path, which starts from {Path.cwd()}.")


def read_document(path: Path, key: str) -> str:
    if path.suffix.lower() in _STRUCTURED:
        raise InputError(
            f"{key}: {str(path)!r} is a {path.suffix} file, but only plain text is read; "
            "save each document as a text file."
        )
    return read_text(path)


def _standard_library() -> Corpus:
    root, paths = Path(sysconfig.get_path("stdlib")), []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in _NOT_LIBRARY]
        paths += [Path(folder, name) for name in names if name.endswith(".py")]
    documents = [content for path in sorted(paths) if (content := path.read_bytes())]
    if not documents:
        raise InputError(f"data.files is not set and {str(root)!r} holds no Python source; set data.files=[FILE].")
    return Corpus(documents, f"{len(documents):,} source files of Python's standard library")
