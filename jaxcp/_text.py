"""Decodes a file's bytes as text, one block at a time."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from jaxcp._errors import InputError

MAX_CHARACTERS = 2**28  # the limit for one document or one record
BLOCK = 2**20
# `cat` leaves each file's byte-order mark at the start of a line, and Windows' `copy` ends its result with Ctrl-Z.
_LEFT_BY_JOINING = re.compile(r"\n(?:\ufeff+|\x1a\Z)")


def text_blocks(stream: BinaryIO, name: str) -> Iterator[str]:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Every line ending becomes a newline."""
    content, line = stream.read(BLOCK), 1
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(json.detect_encoding(content))(), True)
    last = "\n"  # the character before the block
    while True:
        try:
            text = decoder.decode(content, final=not content)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
            raise InputError(
                f"{name!r}, line {line}: byte {error.object[error.start]:#04x} is not valid {error.encoding}; "
                "save the file as UTF-8 text."
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(f"{name!r}, line {line}: a zero byte, which text never holds; save it as UTF-8 text.")
        if "\ufeff" in text or text.endswith("\x1a"):
            text = _LEFT_BY_JOINING.sub("\n", last + text)[1:]
        last = text[-1:] or last
        line += text.count("\n")
        yield text
        if not content:
            return
        content = stream.read(BLOCK)


def whole_text(blocks: Iterable[str], name: str, limit: int = MAX_CHARACTERS) -> str:
    parts, size = [], 0
    for block in blocks:
        parts.append(block)
        if (size := size + len(block)) > limit:
            raise InputError(f"{name!r} has over {limit:,} characters, the limit for its kind; give a smaller file.")
    return "".join(parts)
