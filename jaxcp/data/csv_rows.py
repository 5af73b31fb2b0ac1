"""Splits the text of a CSV or TSV file into rows of cells, and refuses quotes that would make rows vanish."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxcp._errors import InputError
from jaxcp._text import MAX_CHARACTERS
from jaxcp.data.fields import Place

_QUOTING = "put quotes round the whole cell, and double those inside it"


class Dialect(NamedTuple):
    delimiter: str
    is_spaced: bool = False  # spaces follow each delimiter, and are no part of the next cell
    trusts_quotes: bool = False  # the file is known to use quotes as CSV does

    def reader(self, lines: Iterable[str], strict: bool) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))  # one reader cannot have its own limit
        return csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.is_spaced, strict=strict)


class Rows:
    """The rows that are not empty, each with the line on which it starts. The text itself starts on `line`."""

    def __init__(self, blocks: Iterator[str], line: int, name: str, dialect: Dialect) -> None:
        self._name = name
        self._dialect = dialect
        self._lines_above = line - 1
        self._line = line  # where the row that is being read starts
        texts = self._within_limit(self._whole_lines(blocks))
        self._reader = dialect.reader(itertools.chain.from_iterable(map(_lines_of, texts)), strict=True)

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        try:
            for cells in self._reader:
                last_line = self._lines_above + self._reader.line_num
                if last_line > self._line and _may_be_rows(cells, self._dialect):
                    raise self._error(
                        f"a quote opens a cell that runs to line {last_line}, but each of those lines looks like a "
                        f"row; if they are rows, {_QUOTING}, and if not, quote every cell of the file."
                    )
                if any(map(str.strip, cells)):
                    yield self._line, cells
                self._line = last_line + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise self._too_long() from None
            raise self._error(f"a cell starts with a quote, but does not end with one; {_QUOTING}.") from None

    def _whole_lines(self, blocks: Iterator[str]) -> Iterator[str]:
        """Cuts the text anew, so that each piece ends a line."""
        pending: list[str] = []
        for block in itertools.chain(blocks, "\n"):
            if sum(map(len, pending)) + len(block.partition("\n")[0]) > MAX_CHARACTERS:
                raise self._too_long()
            lines, line_end, rest = block.rpartition("\n")
            if line_end:
                yield "".join([*pending, lines, line_end])
                pending.clear()
            pending.append(rest)

    def _within_limit(self, texts: Iterator[str]) -> Iterator[str]:
        """Holds back a row that spans texts until its end is found, so that one over the limit is never parsed."""
        held: list[str] = []
        row_size = 0  # the characters so far of a row that is inside quotes, or else 0
        for text in texts:
            held.append(text)
            if row_size:
                inside = _length_inside_quotes(text, self._dialect.delimiter)
                if row_size + inside > MAX_CHARACTERS:
                    raise self._too_long()
                row_size += len(text)
                if inside == len(text):
                    continue
            line_before = self._line
            yield from held
            held.clear()
            if self._line > line_before or not row_size:
                open_lines = self._lines_above + self._reader.line_num + 1 - self._line
                row_size = sum(len(line) + 1 for line in text.rsplit("\n", open_lines + 1)[-open_lines - 1 : -1])

    def _too_long(self) -> InputError:
        return self._error(f"over {MAX_CHARACTERS:,} characters, the limit for a record; split it, or close its quote.")

    def _error(self, problem: str) -> InputError:
        return InputError(f"{Place(self._line).within(self._name)}: {problem}")


def _lines_of(text: str) -> list[str]:
    """`splitlines` would also split at form feeds and other separators, which a cell may hold."""
    return [f"{line}\n" for line in text[:-1].split("\n")]


def _length_inside_quotes(text: str, delimiter: str) -> int:
    """For a text that starts inside a quoted cell, returns how much of it comes before the row's last closing quote."""
    if '"' not in text.replace('""', ""):  # this is several times faster than the pattern
        return len(text)
    between_cells = rf'"[{delimiter}](?:(?! *")[^{delimiter}\n]*+[{delimiter}])*+"'
    inside = re.match(rf'(?:[^"]++|""|{between_cells})*+', text)
    assert inside
    return inside.end()


def _may_be_rows(cells: list[str], dialect: Dialect) -> bool:
    """Decides whether a row that spans lines may be several rows, of which one starts and one ends with a quote.

    Each line must then have as many cells as the row. With tabs that is reason enough, since many programs write TSV
    without any quoting, unless the tabs only indent. Commas are common in prose, so a column must also count the lines.
    """
    delimiter = dialect.delimiter
    text = delimiter.join(cells)
    if dialect.trusts_quotes or len(cells) == 1 or '"' in text:
        return False
    rows = []
    for line in filter(None, text.split("\n")):
        rows.append(line.split(delimiter))
        if len(rows[-1]) != len(cells):
            return False
    if len(rows) < 2:
        return False
    if delimiter == "\t":
        return any(row[0].strip() for row in rows[1:])
    return any(map(_counts_up, zip(*rows, strict=True)))


def _counts_up(column: tuple[str, ...]) -> bool:
    if not all(re.fullmatch(r" *\d{1,18} *", cell) for cell in column):
        return False
    return all(int(after) == int(before) + 1 for before, after in itertools.pairwise(column))
