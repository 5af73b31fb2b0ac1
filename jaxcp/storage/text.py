"""Reads UTF-8 text, with or without a byte-order mark. Every kind of line ending becomes a newline."""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from jaxcp._errors import InputError

MAX_CHARACTERS = 2**28  # the limit for one document or one record
BLOCK = 2**20
_BAD_BYTE = re.compile("[\0\udc80-\udcff]")
# `cat` leaves each file's byte-order mark at the start of a line, and Windows' `copy` ends its result with Ctrl-Z.
_LEFT_BY_JOINING = re.compile(r"^(\ufeff+|\x1a\Z)", re.MULTILINE)


def as_text(stream: BinaryIO) -> TextIO:
    """A byte that is not UTF-8 becomes a surrogate, so that `check_text` can refuse it with its line."""
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def check_text(text: str, name: str, first_line: int) -> None:
    if (text.isascii() and "\0" not in text) or not (found := _BAD_BYTE.search(text)):
        return
    line = first_line + text.count("\n", 0, found.start())
    byte = ord(found[0]) & 0xFF
    likely = "UTF-16" if byte in (0, 0xFE, 0xFF) else "WINDOWS-1252"
    raise InputError(
        f"{name!r}, line {line}: byte {byte:#04x} is not UTF-8 text; remove it, or save the file as UTF-8. If the "
        f"file is in {likely}, `iconv -f {likely} -t UTF-8` converts it."
    )


def whole_text(stream: TextIO, name: str, limit: int = MAX_CHARACTERS) -> str:
    blocks = []
    while block := stream.read(BLOCK):
        blocks.append(block)
        if sum(map(len, blocks)) > limit:
            raise InputError(f"{name!r} has over {limit:,} characters, the limit for its kind; give a smaller file.")
    text = "".join(blocks)
    check_text(text, name, 1)
    return _without_joints(text)


def line_blocks(stream: TextIO, name: str) -> Iterator[str]:
    """Yields the text in blocks of whole lines. Checking a block costs much less than checking each of its lines."""
    line = 1
    while block := stream.read(BLOCK):
        rest_of_line = stream.readline(MAX_CHARACTERS + 1)
        block += rest_of_line
        check_text(block, name, line)
        line += block.count("\n", 0, -1)
        if len(rest_of_line) > MAX_CHARACTERS:
            raise too_long(f"{name!r}, line {line}")
        line += 1
        yield _without_joints(block)


def _without_joints(text: str) -> str:
    return _LEFT_BY_JOINING.sub("", text) if "\ufeff" in text or text.endswith("\x1a") else text


def too_long(where: str) -> InputError:
    return InputError(f"{where}: over {MAX_CHARACTERS:,} characters, the limit for a record; split it.")
