"""Reads a file of any kind as records: a text is one, and JSON, Parquet and Arrow hold many."""

import contextlib
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO, Literal

import pyarrow as pa

from jaxcp._errors import InputError
from jaxcp._text import text_blocks, whole_text
from jaxcp.data.json_records import json_records
from jaxcp.data.place import Place, Record
from jaxcp.data.table_records import arrow_records, parquet_records

Kind = Literal["text", "json", "jsonl", "parquet", "arrow"]

_KINDS: dict[str, Kind] = {
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_STARTS_AS_JSON = re.compile(r'[\s\[]*\{\s*"[^"\n]*"\s*:')
_COMPRESSED = {".gz", ".gzip", ".zst", ".zstd"}
# Browsers unpack a download and keep its name, so the first bytes decide. The last is how parallel zstd starts.
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
# Read as text, these would teach a model their syntax and not their content.
_REFUSED = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".xz", ".bz2"), "unpack it"),
    **dict.fromkeys((".csv", ".tsv", ".xlsx", ".npy", ".pkl"), "save its rows as JSON Lines or Parquet"),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".epub", ".rtf"), "save it as plain text"),
}


def kind_of(path: Path) -> Kind:
    suffix = (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()
    if suffix in _REFUSED:
        raise InputError(f"{str(path)!r} is a {suffix} file, which is not read; {_REFUSED[suffix]}.")
    return _KINDS.get(suffix, "text")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"{str(path)!r} cannot be read: {reason}; give a readable file.") from None
        raise InputError(
            f"{str(path)!r} is truncated, damaged or not what its name says ({str(error).strip()[:200]}); "
            "copy it again."
        ) from None


def read_records(path: Path, file: BinaryIO, columns: Collection[str]) -> Iterator[Record]:
    """Of a table, only the `columns` that it has are read."""
    kind, start = kind_of(path), file.read(64)
    file.seek(0)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{str(path)!r} is a Git LFS pointer and not the data; run `git lfs pull`.")
    if not start:
        yield Place(), None
    elif kind in ("parquet", "arrow"):
        yield from (parquet_records if kind == "parquet" else arrow_records)(file, str(path), columns)
    else:
        codec = next((codec for magic, codec in _CODECS.items() if start.startswith(magic)), None)
        blocks = text_blocks(pa.CompressedInputStream(_Unclosable(file), codec) if codec else file, str(path))
        if kind == "text":
            yield Place(), _plain(whole_text(blocks, str(path)), path)
        else:
            yield from json_records(blocks, str(path), one_per_line=kind == "jsonl")


def read_document(path: Path) -> str:
    """A file that is one text."""
    if kind_of(path) != "text":
        raise InputError(f"{str(path)!r} holds records, but one long text is needed; save it as a text file.")
    with opened(path) as file:
        return next(read_records(path, file, ()))[1] or ""


def _plain(text: str, path: Path) -> str:
    if _STARTS_AS_JSON.match(text) and (".txt" not in path.name.lower() or ".json" in path.name.lower()):
        raise InputError(f"{str(path)!r} looks like JSON; end its name in .jsonl, or in .txt if it is one text.")
    return text


class _Unclosable:
    """Arrow closes the file under a stream when it lets go of the stream."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self.read = file.read

    def close(self) -> None:
        pass
