"""Streams the records of JSON Lines and of JSON arrays, so that memory holds one at a time."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from jaxcp._errors import InputError
from jaxcp.data.fields import Place, Record, RecordError
from jaxcp.storage.text import BLOCK, MAX_CHARACTERS, check_text, line_blocks, too_long

Event = tuple[str, Any]  # as ijson gives them, such as `("map_key", "text")`

# A file starts so if it holds an array, or objects that each take several lines.
_SPANS_LINES = re.compile(rb"(\xef\xbb\xbf)?\s*(\[|\{(.*[,\[{])?\s*\n)")


def json_records(stream: TextIO, name: str, start: bytes) -> Iterator[Record]:
    """A file with either suffix may hold either format, so its `start` decides."""
    return _Parser(name).records(stream) if _SPANS_LINES.match(start) else _line_records(stream, name)


def _line_records(stream: TextIO, name: str) -> Iterator[Record]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    number = 0
    blocks = (block.removesuffix("\n").split("\n") for block in line_blocks(stream, name))
    for line, text in enumerate(itertools.chain.from_iterable(blocks), 1):
        if not (text := text.strip()):
            continue
        number += 1
        try:
            record = decoder.decode(text)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{Place(line).within(name)}: {_cause(error)}; each line must be one whole JSON record."
            ) from None
        yield Place(line, number), record


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys: set[str] = set()
        for key, _ in pairs:
            _add_key(keys, key)
    return fields


def _add_key(keys: set[str], key: str) -> None:
    if key in keys:
        raise RecordError(f"key {key[:100]!r} is repeated")
    keys.add(key)


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "nested too deeply"
    if not isinstance(error, json.JSONDecodeError):
        return str(error).partition(";")[0]
    if error.doc.startswith(("//", "/*", "#", "```"), error.pos):
        return "a comment or a code fence"
    return f"{error.msg.removesuffix(' at')} at column {error.colno}"


class _Parser:
    """Reads JSON with ijson, and gives it one line at a time, so that each record's line is known."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._line = 1  # of the piece that ijson was given last
        self._place = Place(1)  # of the record that is being read
        self._size = 0  # the characters that were read since that record began

    def records(self, stream: TextIO) -> Iterator[Record]:
        import ijson  # only this format needs it

        parsed = ijson.sendable_list()
        # The compiled back ends would turn half of a surrogate pair into `?`, or merge it with the next character.
        parser = ijson.get_backend("python").basic_parse_coro(parsed, multiple_values=True, use_float=True)

        def events() -> Iterator[Event]:
            for piece in self._pieces(stream):
                parser.send(piece.encode())
                yield from parsed
                parsed.clear()
            parser.close()
            yield from parsed

        try:
            yield from self._values(events(), ijson.ObjectBuilder)
        except (ijson.JSONError, json.JSONDecodeError, RecordError) as error:
            cause = re.sub(r" at(:.*| \d+)$", "", str(error))[:200]  # ijson's position is not one within the line
            raise InputError(
                f"{Place(self._line, self._place.number).within(self._name)}: {cause}; correct the JSON there. It may "
                "not have comments, NaN, or a comma before a closing bracket."
            ) from None
        finally:
            with contextlib.suppress(ijson.JSONError):  # it complains if a refusal has stopped it inside a value
                parser.close()

    def _pieces(self, stream: TextIO) -> Iterator[str]:
        while text := stream.readline(BLOCK):
            check_text(text, self._name, self._line)
            # ijson keeps its text until a piece ends outside a string, so a long line is cut where an object starts.
            for piece in text.replace('{"', '{\0"').split("\0"):
                self._size += len(piece)
                if self._size > MAX_CHARACTERS:
                    raise too_long(self._place.within(self._name))
                yield piece
            self._line += text.endswith("\n")

    def _values(self, events: Iterator[Event], new_builder: Callable[[], Any]) -> Iterator[Record]:
        """Yields each element of an array, and each value outside one. Files that were joined have several arrays."""
        is_in_array = False
        may_follow = True
        record = None
        for event, value in events:
            if not may_follow:
                raise InputError(
                    f"{Place(self._place.line).within(self._name)}: a list that more JSON follows, which is no record; "
                    'write each list under a name, as in {"messages": [...]}.'
                )
            if event == "start_array" and not is_in_array:
                is_in_array = True
            elif event == "end_array":
                is_in_array = False
                # Several lists of texts or of messages are more likely to be one example each than joined arrays.
                may_follow = record is None or (isinstance(record, dict) and not record.keys() & {"role", "from"})
            else:
                self._place = Place(self._line, self._place.number + 1)
                self._size = 0
                record = _built(new_builder(), itertools.chain([(event, value)], events))
                yield self._place, record


def _built(builder: Any, events: Iterator[Event]) -> Any:
    """Takes the events of one value, and returns it. `ijson.items` would keep only the last of a repeated key."""
    nesting: list[set[str]] = []  # the keys so far of each object or list that is open
    for event, value in events:
        builder.event(event, value)
        if event == "map_key":
            _add_key(nesting[-1], value)
        elif event in ("start_map", "start_array"):
            nesting.append(set())
        elif event in ("end_map", "end_array"):
            nesting.pop()
        if not nesting:
            break
    return builder.value
