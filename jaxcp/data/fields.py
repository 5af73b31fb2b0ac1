"""Says where a record is in its file, and reads its fields as the expected types, however the file spelled them."""

import ast
import json
import re
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxcp.storage.remote import File

Fields = dict[str, Any]

_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_MOST_LITERALS = 10**6  # Python's parser takes about 1 KB for each


class Place(NamedTuple):
    """A record's line and its number in the file, for messages about it.

    Both count from 1, and are 0 where they do not apply. A table has no lines, and a text file has neither.
    """

    line: int = 0
    number: int = 0

    def within(self, file: File | str) -> str:
        if not self.line:
            return repr(str(file)) + (f", row {self.number}" if self.number else "")
        # A JSON array is often written on one line, and then only the number identifies the record.
        return f"{str(file)!r}, line {self.line}" + (f" (record {self.number})" if self.number > self.line else "")


class Origin(NamedTuple):
    """A record's `Place`, with the index of its file. The cache stores one for each document."""

    file: int
    line: int = 0
    number: int = 0

    def among(self, files: Sequence[File | str]) -> str:
        return Place(self.line, self.number).within(files[self.file])


Record = tuple[Place, Any]
NameOf = Callable[[Origin], str]  # names a record in a message


class RecordError(ValueError):
    """Says what is wrong with a record, and the remedy. The caller that knows the record's `Place` adds it."""


def text_in(fields: Fields, name: str) -> str:
    value = fields.get(name)
    try:
        value = value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise RecordError(f"{name} holds bytes that are not UTF-8; save it as text.") from None
    if value is not None and not isinstance(value, str):
        raise RecordError(f"{name}={reprlib.repr(value)} must be a text; correct it, or choose another column.")
    return value or ""


def decoded(value: Any) -> Any:
    """Parses a string that holds JSON, as tables often store nested values. Any other value is returned as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def list_in(fields: Fields, name: str) -> list[Any]:
    """Reads a list, which a table may hold as JSON or as Python's `repr` of it."""
    value = fields.get(name) or []
    if isinstance(value, bytes):
        value = text_in(fields, name)
    value = decoded(value)
    if isinstance(value, str):
        value = _python_literal(value)
    if not isinstance(value, list):
        raise RecordError(f"{name}={reprlib.repr(value)} must be a list; correct it, or save it as JSON.")
    return value


def _python_literal(text: str) -> Any:
    """Returns the text as it is, unless it spells a value that JSON could hold too."""
    if text.count(",") > _MOST_LITERALS:
        return text
    # NumPy prints a line break in place of the comma between two dicts. A string's own line breaks are escaped.
    with_commas = re.sub(r"\}\n *\{", "}, {", text.strip())
    try:
        return json.loads(json.dumps(ast.literal_eval(with_commas)))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def is_blank(value: Any) -> bool:
    if isinstance(value, (str, bytes)):
        return not value or value.isspace()
    return value is None or value == []


def as_flag(value: Any) -> bool | None:
    """Reads a boolean, 0 or 1, or a spreadsheet's text for one of those. Any other value gives None."""
    if isinstance(value, str):
        return _FLAGS.get(value.strip().lower())
    return bool(value) if value in (0, 1) else None
