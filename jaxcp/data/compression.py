"""Unpacks gzip, zstd, bzip2 and xz files as they are read.

A file may hold several compressed streams, as `cat` and parallel compressors write it. All of them are read. Damage
anywhere in the file raises an `OSError`.
"""

import gzip
import io
import re
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

import pyarrow as pa

SUFFIXES = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
DAMAGE = (OSError, EOFError, zlib.error)  # what reading an unpacked file may raise

_BLOCK = 2**16


def unpacked(file: BinaryIO) -> io.BufferedReader:
    return io.BufferedReader(_decompressing(file), _BLOCK)


def _decompressing(file: BinaryIO) -> Any:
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
            elif self._decompressor.needs_input and not (packed := self._file.read(_BLOCK)):
                raise OSError("it ends inside a compressed stream")
            try:
                content = self._decompressor.decompress(packed, len(buffer))
            except self._damage as error:
                raise OSError(str(error)) from None
        buffer[: len(content)] = content
        return len(content)

    def _start_of_next_stream(self) -> bytes:
        packed = self._decompressor.unused_data.lstrip(b"\0")
        while not packed and (block := self._file.read(_BLOCK)):
            packed = block.lstrip(b"\0")
        return packed
