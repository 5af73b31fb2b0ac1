"""Reads a file of any kind as records. A text file is one record, and JSON, CSV, Parquet and Arrow files hold many."""

import contextlib
import re
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath
from typing import BinaryIO, Literal

import pyarrow as pa

from jaxcp._errors import InputError
from jaxcp.data import compression
from jaxcp.data.csv_records import csv_records
from jaxcp.data.fields import Place, Record
from jaxcp.data.json_records import json_records
from jaxcp.data.table_records import arrow_records, parquet_records
from jaxcp.storage.remote import File
from jaxcp.storage.text import as_text, whole_text

FileKind = Literal["text", "json", "jsonl", "csv", "tsv", "parquet", "arrow"]

RECORD_SUFFIXES: dict[str, FileKind] = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_STARTS_AS_JSON = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')
# Read as text, these would teach a model their syntax and not their content.
_REFUSED = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".tbz2", ".txz", ".7z"), "unpack it"),
    **dict.fromkeys((".xls", ".xlsx", ".ods", ".npy", ".pkl"), "save its rows as CSV, JSON Lines or Parquet"),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".epub", ".rtf"), "save it as plain text"),
}


def content_suffix(name: str) -> str:
    """Returns the suffix that says what a file holds, such as `.jsonl` for `Part.JSONL.gz`."""
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in compression.SUFFIXES else path).suffix


def kind_of(path: File) -> FileKind:
    suffix = content_suffix(path.name)
    if suffix in _REFUSED:
        raise InputError(f"{str(path)!r} is a {suffix} file, which is not read; {_REFUSED[suffix]}.")
    return RECORD_SUFFIXES.get(suffix, "text")


@contextlib.contextmanager
def opened(path: File) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except (OSError, pa.ArrowException, *compression.DAMAGE) as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"{str(path)!r} cannot be read: {reason}; give a readable file.") from None
        raise InputError(
            f"{str(path)!r} is truncated, damaged or not what its name says ({str(error).strip()[:200]}); "
            "copy it again."
        ) from None


def read_records(path: File, file: BinaryIO, columns: Collection[str]) -> Iterator[Record]:
    """Yields the file's records. From a table it reads only the named `columns`, whatever their letter case."""
    name = str(path)
    kind = kind_of(path)
    start = file.read(64)
    file.seek(0)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{name!r} is a Git LFS pointer and not the data; run `git lfs pull`.")
    if not start:
        yield Place(), None
    elif kind == "parquet":
        yield from parquet_records(file, name, columns)
    elif kind == "arrow":
        yield from arrow_records(file, name, columns)
    else:
        content = compression.unpacked(file)
        with as_text(content) as stream:
            if kind == "text":
                yield Place(), _plain(whole_text(stream, name), path)
            elif kind in ("csv", "tsv"):
                yield from csv_records(stream, name, columns, usual_delimiter="," if kind == "csv" else "\t")
            else:
                yield from json_records(stream, name, content.peek())


def read_document(path: File) -> str:
    """Returns the content of a text file, and refuses a file of records."""
    if kind_of(path) != "text":
        raise InputError(f"{str(path)!r} holds records, but one long text is needed; save it as a text file.")
    with opened(path) as file:
        return next(read_records(path, file, ()))[1] or ""


def _plain(text: str, path: File) -> str:
    if _STARTS_AS_JSON.match(text) and (".txt" not in path.name.lower() or ".json" in path.name.lower()):
        raise InputError(f"{str(path)!r} looks like JSON; end its name in .jsonl, or in .txt if it is one text.")
    return text
