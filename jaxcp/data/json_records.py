"""Streams the records of JSON Lines and of JSON arrays, so that memory holds only a block of text or one record."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from jaxcp._errors import InputError
from jaxcp.data.fields import Place, Record
from jaxcp.storage.text import BLOCK, MAX_CHARACTERS, check_text, too_long

_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # joining files leaves byte-order marks and Ctrl-Z between their records
_LONGEST_WORD = 16  # a block that ends inside `-Infinity` or an escape gives an error no further from its end than this


def json_records(stream: TextIO, name: str) -> Iterator[Record]:
    """Yields the elements of the arrays that the file starts with, and then each value that follows them."""
    reader = _Reader(stream, name)
    while reader.takes("["):
        last = None
        while not reader.takes("]"):
            if last and not reader.takes(","):
                raise reader.refusal("a comma or a closing bracket is missing")
            yield (last := reader.record())
        # Several lists of texts or of messages are more likely to be one example each than joined arrays.
        if last and (not isinstance(last[1], dict) or last[1].keys() & {"role", "from"}) and reader.has_more():
            raise InputError(
                f"{last[0].within(name)}: a list that more JSON follows, which is no record; write each list under a "
                'name, as in {"messages": [...]}.'
            )
    while reader.has_more():
        yield reader.record()


class _Reader:
    """Decodes one value at a time from a window of text, which slides over the stream."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream = stream
        self._name = name
        self._decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
        self._text = ""
        self._at = 0  # the first character of `_text` that has not been taken
        self._line = 1  # of that character
        self._count = 0  # of the records so far

    def has_more(self) -> bool:
        """Skips white space, and returns whether anything follows it."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text):
                return True
            if not self._slide():
                return False

    def takes(self, symbol: str) -> bool:
        """Skips the symbol if it comes next, with the white space around it."""
        if is_next := self.has_more() and self._text[self._at] == symbol:
            self._at += 1
            self.has_more()
        return is_next

    def record(self) -> Record:
        while True:
            try:
                record, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < _LONGEST_WORD
                if not (may_be_cut and self._slide()):
                    found = error.doc[error.pos : error.pos + 20]
                    raise self.refusal(f"{error.msg.removesuffix(' at')} at {found!r}") from None
            except (ValueError, RecursionError) as error:
                cause = "nested too deeply" if isinstance(error, RecursionError) else str(error).partition(";")[0]
                raise self.refusal(cause) from None
            else:
                self._count += 1
                place = Place(self._line, self._count)
                self._advance(end)
                return place, record

    def refusal(self, cause: str) -> InputError:
        where = Place(self._line, self._count + 1).within(self._name)
        return InputError(f"{where}: {cause}; correct it. JSON has no comments, and no comma before a closing bracket.")

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _slide(self) -> bool:
        """Reads on, unless the stream has ended. The window doubles, so that a long record takes linear time."""
        rest = self._text[self._at :]
        if len(rest) > MAX_CHARACTERS:
            raise too_long(Place(self._line, self._count + 1).within(self._name))
        block = self._stream.read(min(max(BLOCK, len(rest)), MAX_CHARACTERS + 1 - len(rest)))
        check_text(block, self._name, self._line + rest.count("\n"))
        self._text = rest + block
        self._at = 0
        return bool(block)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"key {key[:100]!r} is repeated")
    return fields
