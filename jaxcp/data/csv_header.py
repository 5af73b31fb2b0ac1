"""Finds the header of a CSV or TSV file, which may stand below a title, and learns the file's dialect from it."""

import io
import itertools
import re
from collections.abc import Iterator, Set
from typing import NamedTuple

from jaxcp._errors import InputError
from jaxcp.data.columns import snake_case
from jaxcp.data.csv_rows import Dialect
from jaxcp.data.fields import Place

_DELIMITERS = ",;\t|"
# A file with one column is split at this character, since a spreadsheet leaves other locales' delimiters unquoted.
_NO_DELIMITER = "\x1f"
_QUOTED = re.compile(rf'(?<![^{_DELIMITERS}\n ])"(?:[^"]++|"")*+"')
_ROW = re.compile(rf"(?:{_QUOTED.pattern}|.)++")
# Excel reads a first line such as `sep=;` as the delimiter.
_STATED = re.compile(rf'"?sep=(?P<delimiter>[{_DELIMITERS}])"?\n')
_MOST_TITLE_ROWS = 10


class Header(NamedTuple):
    start: int  # its position in the text
    dialect: Dialect
    above: set[tuple[str, ...]]  # the filled cells of each row above it


class _Row(NamedTuple):
    start: int
    text: str
    delimiter: str
    cells: list[str]
    known: int  # how many of its cells are names of columns that can be read

    @property
    def filled(self) -> tuple[str, ...]:
        return filled(self.cells)


def filled(cells: list[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, cells)))


def find_header(text: str, name: str, columns: Set[str], usual_delimiter: str) -> Header:
    """Looks among the first rows of `text` for the one that names some of the folded `columns`."""
    stated = _STATED.match(text)
    rows = list(itertools.islice(_rows(text, stated, columns, usual_delimiter), _MOST_TITLE_ROWS + 2))
    if not rows:
        return Header(len(text) if stated else 0, Dialect(usual_delimiter), set())
    index = _header_index(rows)
    header, titles = rows[index], rows[:index]
    if header.known == 1 and any(len(title.filled) >= max(len(header.filled), 2) for title in titles):
        place = Place(1 + text.count("\n", 0, header.start)).within(name)
        raise InputError(
            f"{place} may be the header, but so may a row above it; delete the rows above the header, or set `column` "
            "beside `files` to a name in it."
        )
    is_spaced = _is_spaced(rows[index:])
    dialect = Dialect(header.delimiter, is_spaced, trusts_quotes=header.text.endswith('"'))
    above = {title.filled for title in titles}
    if stated:
        above.add(filled(_split(stated[0], header.delimiter)))
    return Header(header.start, dialect, above)


def _rows(text: str, stated: re.Match[str] | None, columns: Set[str], usual_delimiter: str) -> Iterator[_Row]:
    """Yields the rows that are not empty, each split at its own commonest delimiter."""
    for row in _ROW.finditer(text, stated.end() if stated else 0):
        unquoted = _QUOTED.sub("", row[0])
        commonest = max(usual_delimiter + _DELIMITERS, key=unquoted.count)
        delimiter = stated["delimiter"] if stated else commonest if commonest in unquoted else _NO_DELIMITER
        cells = _split(row[0], delimiter)
        if filled(cells):
            yield _Row(row.start(), row[0], delimiter, cells, known=len(columns & set(map(snake_case, cells))))


def _split(row: str, delimiter: str) -> list[str]:
    return next(Dialect(delimiter, is_spaced=True).reader(io.StringIO(row), strict=False))


def _header_index(rows: list[_Row]) -> int:
    naming = [index for index, row in enumerate(rows) if row.known]
    if not naming:
        # No column can be read, and the message about that should list the header's names rather than the title.
        wide = next((index for index, row in enumerate(rows) if len(row.filled) > 1), 0)
        return wide if _heads_a_table(rows[wide:]) else 0
    first = rows[naming[0]]
    for index in naming[1:]:  # a title such as `Messages` may itself be a column's name
        is_better = rows[index].known > first.known or len(rows[index].filled) > len(first.filled) == 1
        if is_better and _heads_a_table(rows[index:]):
            return index
    return naming[0]


def _heads_a_table(rows: list[_Row]) -> bool:
    """Decides whether rows follow the first, and the next three are as wide as it."""
    first, *below = rows[:4]
    return {len(_split(row.text, first.delimiter)) for row in below} == {len(first.cells)}


def _is_spaced(rows: list[_Row]) -> bool:
    """Decides whether the header and the rows below it were typed with a space after each delimiter."""
    delimiter = rows[0].delimiter
    unquoted = "\n".join(_QUOTED.sub("", row.text) for row in rows)
    return f"{delimiter} " in rows[0].text and not re.search(rf"[{delimiter}][^ \n{delimiter}]", unquoted)
