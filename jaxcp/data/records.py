"""Reads files of any kind as records. A text file is one record, and JSON, CSV, Parquet and Arrow files hold many.

A text, JSON or CSV file may be compressed, and may hold several compressed streams, as `cat` and parallel compressors
write it. All of them are read, and damage anywhere in the file is refused.
"""

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any, BinaryIO, Literal

import pyarrow as pa

from jaxcp._errors import InputError
from jaxcp.data.csv_records import csv_records
from jaxcp.data.fields import Origin, Place, Record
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
_TABLES = "csv", "tsv", "parquet", "arrow"
_COMPRESSED = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
_PACKED_BLOCK = 2**16
_RECORDS_PER_REPORT = 64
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
    return (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix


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
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"{str(path)!r} cannot be read: {reason}; give a readable file.") from None
        raise InputError(
            f"{str(path)!r} is truncated, damaged or not what its name says ({str(error).strip()[:200]}); "
            "copy it again."
        ) from None


def read_files(
    paths: Sequence[File], columns: Collection[str], show_bytes_read: Callable[[int], None]
) -> Generator[tuple[Origin, Any], None, None]:
    """Yields the records of one file after another. A file that has none gives one empty record, which is None."""
    bytes_before = 0
    for index, path in enumerate(paths):
        place = None
        with opened(path) as file:
            for place, record in read_records(path, file, columns):
                yield Origin(index, *place), record
                if record and place.number % _RECORDS_PER_REPORT == 0:
                    show_bytes_read(bytes_before + file.tell())
        if place is None:
            yield Origin(index), None
        bytes_before += path.stat().st_size


def read_whole_records(
    paths: Sequence[File], columns: Collection[str], show_bytes_read: Callable[[int], None]
) -> Generator[tuple[Origin, Any], None, None]:
    """Does what `read_files` does, but reads all columns of a table. `columns` only help to find its header."""
    names = set(columns)
    for path in paths:
        if kind_of(path) in _TABLES:
            with opened(path) as file, contextlib.closing(read_records(path, file, columns)) as records:
                _, first = next(records, (None, None))
            names.update(first or ())
    yield from read_files(paths, names, show_bytes_read)


def read_records(path: File, file: BinaryIO, columns: Collection[str]) -> Generator[Record, None, None]:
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
        with as_text(io.BufferedReader(_unpacked(file), _PACKED_BLOCK)) as stream:
            if kind == "text":
                yield Place(), _plain(whole_text(stream, name), path)
            elif kind in ("csv", "tsv"):
                yield from csv_records(stream, name, columns, usual_delimiter="," if kind == "csv" else "\t")
            else:
                yield from json_records(stream, name)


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


def _unpacked(file: BinaryIO) -> Any:
    """A browser may unpack a download and keep its name, so the first bytes decide whether a file is compressed."""
    start = file.read(16)
    file.seek(0)
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file, mode="rb")
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", start):  # the second is a frame that holds no data
        return pa.CompressedInputStream(file, "zstd")
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", start):
        import bz2  # some builds of Python lack this module and the next

        return _Streams(file, bz2.BZ2Decompressor, OSError)
    if start.startswith(b"\xfd7zXZ\x00"):
        import lzma

        return _Streams(file, lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError)
    return file


class _Streams(io.RawIOBase):
    """Reads one compressed stream after another. Zero bytes may follow each, as the xz format allows.

    `lzma.open` and `bz2.open` would take such padding, or a damaged later stream, for the end of the file.
    """

    def __init__(self, file: BinaryIO, new_decompressor: Callable[[], Any], damage: type[Exception]) -> None:
        self._file = file
        self._new_decompressor = new_decompressor
        self._damage = damage
        self._decompressor = new_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not content:
            packed = b""
            if self._decompressor.eof:
                if not (packed := self._start_of_next_stream()):
                    return 0
                self._decompressor = self._new_decompressor()
            elif self._decompressor.needs_input and not (packed := self._file.read(_PACKED_BLOCK)):
                raise OSError("it ends inside a compressed stream")
            try:
                content = self._decompressor.decompress(packed, len(buffer))
            except self._damage as error:
                raise OSError(str(error)) from None
        buffer[: len(content)] = content
        return len(content)

    def _start_of_next_stream(self) -> bytes:
        packed = self._decompressor.unused_data.lstrip(b"\0")
        while not packed and (block := self._file.read(_PACKED_BLOCK)):
            packed = block.lstrip(b"\0")
        return packed
