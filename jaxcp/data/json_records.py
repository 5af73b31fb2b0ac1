"""Streams the records of JSON Lines and of JSON arrays, so that memory holds one at a time.

Python's own decoder reads each record. A streaming parser such as ijson would not tell a record's line.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcp._errors import InputError
from jaxcp._text import BLOCK, MAX_CHARACTERS
from jaxcp.data.fields import Place, Record

_BLANK = " \t\n\ufeff"  # files joined with `cat` keep their byte-order marks
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_NOT_MARKS = bytes(byte for byte in range(256) if byte not in b'"[]{}')
_DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_LONGEST_WORD = len("\\ud83d\\ude00")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        seen: set[str] = set()
        repeated = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        raise ValueError(f"key {repeated[:100]!r} is repeated")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def json_records(blocks: Iterator[str], name: str, one_per_line: bool) -> Iterator[Record]:
    """A file with either suffix may hold either format, so an opening bracket decides whether it is an array."""
    cursor = _Cursor(blocks, name)
    if one_per_line and cursor.peek() != "[":
        yield from _lines(cursor.rest(), cursor.line, name)
        return
    while start := cursor.peek():  # arrays and objects may follow one another, each on any number of lines
        if start == "[":
            yield from _elements(cursor)
        else:
            yield cursor.take_record()


def _lines(blocks: Iterator[str], line: int, name: str) -> Iterator[Record]:
    pending: list[str] = []
    number, decode = 0, _DECODER.raw_decode  # `decode` itself would search each line twice for blanks
    for block in itertools.chain(blocks, "\n"):
        *lines, rest = block.split("\n")
        if sum(map(len, pending)) + len(lines[0] if lines else rest) > MAX_CHARACTERS:
            raise _too_long(Place(line), name)
        if lines:
            lines[0], pending = "".join([*pending, lines[0]]), []
        pending.append(rest)
        for text in lines:
            text = text.strip(_BLANK)
            start = 0
            while start < len(text):
                number += 1
                try:
                    value, start = decode(text, start)
                    if start < len(text):
                        start = _start_of_joined_file(text, start)
                except (ValueError, RecursionError) as error:
                    column = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
                    raise InputError(
                        f"{Place(line).within(name)}: {_cause(error)}{column}; each line must be one whole JSON record."
                    ) from None
                yield Place(line, number), value
            line += 1


def _start_of_joined_file(line: str, end: int) -> int:
    """If a file lacks its last line break, `cat` puts the next file's first record on the same line."""
    following = _NOT_BLANK.search(line, end)
    if not following or following[0] != "{":
        raise json.JSONDecodeError("Extra data", line, end)
    return following.start()


def _elements(cursor: "_Cursor") -> Iterator[Record]:
    cursor.take("[")
    if cursor.peek() == "]":
        cursor.take("]")
        return
    place, value = cursor.take_record()
    yield place, value
    while cursor.take(",", "]") == ",":
        yield cursor.take_record()
    # Joined arrays of records are read on. Lists of texts or of messages are more likely to be one example each.
    if cursor.peek() and (not isinstance(value, dict) or value.keys() & {"role", "from"}):
        raise InputError(
            f"{place.within(cursor.name)}: a list that more JSON follows, which is no record; write each list under "
            'a name, as in {"messages": [...]}.'
        )


class _Cursor:
    """A position in a text. Only the part of the text around that position is in memory."""

    def __init__(self, blocks: Iterator[str], name: str) -> None:
        self._blocks, self.name = blocks, name
        self._text, self._at, self.line, self._records = "", 0, 1, 0

    def rest(self) -> Iterator[str]:
        return itertools.chain([self._text[self._at :]], self._blocks)

    def peek(self) -> str:
        """Moves to the next character that is not blank, and returns it. At the end of the text it returns ""."""
        while not (found := _NOT_BLANK.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, *allowed: str) -> str:
        if (found := self.peek()) not in allowed:
            wanted = " or ".join(map(repr, allowed))
            seen = repr(found) if found else "the file's end"
            raise InputError(f"{self.name!r}, line {self.line}: expected {wanted}, but found {seen}; correct the JSON.")
        self._at += len(found)
        return found

    def take_record(self) -> Record:
        self.peek()
        self._records += 1
        place = Place(self.line, self._records)
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                if isinstance(error, json.JSONDecodeError):
                    if self._may_be_cut_short(error) and self._read_more_of_record(place):
                        continue
                    place = place._replace(line=self.line + error.doc.count("\n", self._at, error.pos))
                raise InputError(f"{place.within(self.name)}: {_cause(error)}; correct the JSON there.") from None
            self._move_to(end)
            return place, value

    def _may_be_cut_short(self, error: json.JSONDecodeError) -> bool:
        return error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_WORD

    def _move_to(self, at: int) -> None:
        self.line += self._text.count("\n", self._at, at)
        self._at = at

    def _read_more(self) -> bool:
        self._text = next(filter(None, self._blocks), "")
        self._at = 0
        return bool(self._text)

    def _read_more_of_record(self, place: Place) -> bool:
        """A long record is read to its end before it is parsed again, since its values take many times its memory."""
        parts = [self._text[self._at :]]
        size = len(parts[0])
        brackets = _Brackets()
        is_long = size > BLOCK and not brackets.close_in(parts[0])
        for block in filter(None, self._blocks):
            if size > MAX_CHARACTERS:
                raise _too_long(place, self.name)
            parts.append(block)
            size += len(block)
            if not is_long or brackets.close_in(block):
                break
        if len(parts) > 1:
            self._text = "".join(parts)
            self._at = 0
        return len(parts) > 1


class _Brackets:
    """Follows the nesting of one JSON value through the blocks of its text, without parsing it."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_in_string = False
        self._backslash = b""  # one that ended the last block, and escapes the next block's first character

    def close_in(self, block: str) -> bool:
        content = (self._backslash + block.encode()).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._backslash = b"\\" if content.endswith(b"\\") else b""
        marks = np.frombuffer(content.translate(None, _NOT_MARKS), np.uint8)
        if not marks.size:
            return False
        is_in_string = np.logical_xor.accumulate(marks == ord('"')) ^ self._is_in_string
        depths = self._depth + np.cumsum(_DEPTH_CHANGES[marks] * ~is_in_string)
        self._depth = int(depths[-1])
        self._is_in_string = bool(is_in_string[-1])
        return bool((~is_in_string & (depths <= 0)).any())


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "nested too deeply"
    if not isinstance(error, json.JSONDecodeError):
        return str(error).partition(";")[0]
    if error.doc.startswith(("//", "/*", "#", "```"), error.pos):
        return "a comment or a code fence"
    if error.doc.startswith(("]", "}"), error.pos) and error.doc[: error.pos].rstrip().endswith(","):
        return "a comma before a closing bracket"
    return error.msg.removesuffix(" at")


def _too_long(place: Place, name: str) -> InputError:
    return InputError(f"{place.within(name)}: over {MAX_CHARACTERS:,} characters, the limit for a record; split it.")
