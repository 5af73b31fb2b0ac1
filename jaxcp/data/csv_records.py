"""Streams the records of CSV and TSV files. A cell is a text, unless its column holds lists.

Python's `csv` module splits the rows. This module finds the header, which may stand below a title, learns the delimiter
from it, and refuses whatever would make rows vanish or turn a header into a record.
"""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Set
from typing import NamedTuple, TextIO

from jaxcp._errors import InputError
from jaxcp.data.columns import present_columns, snake_case
from jaxcp.data.fields import Fields, Place, Record, RecordError, list_in
from jaxcp.storage.text import MAX_CHARACTERS, line_blocks

_DELIMITERS = ",;\t|"
# A file with one column is split at this character, since a spreadsheet leaves other locales' delimiters unquoted.
_NO_DELIMITER = "\x1f"
_QUOTED = re.compile(rf'(?<![^{_DELIMITERS}\n ])"(?:[^"]++|"")*+"')
_ROW = re.compile(rf"(?:{_QUOTED.pattern}|.)++")
# Excel reads a first line such as `sep=;` as the delimiter.
_STATED = re.compile(rf'"?sep=(?P<delimiter>[{_DELIMITERS}])"?\n')
_MOST_TITLE_ROWS = 10
_LONGEST_NAME = 100  # a row of longer cells is no header

_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from|value)\1""")
_IDS = re.compile(r"\s*\[\s*\d+(\s*,\s*\d+)++\s*\]\s*")
_ALWAYS_TEXT = {"text", "instruction", "input", "output", "system"}
_QUOTING = "put quotes round the whole cell, and double those inside it"


class _Header(NamedTuple):
    lines_above: int
    delimiter: str
    titles: Set[tuple[str, ...]] = frozenset()  # the filled cells of each row above it
    is_spaced: bool = False  # spaces follow each delimiter, and are no part of the next cell
    is_quoted: bool = False  # if so, the file is known to use quotes as CSV does


class _Candidate(NamedTuple):
    """One of the first rows, split at its own commonest delimiter."""

    lines_above: int
    text: str
    delimiter: str
    width: int
    filled: tuple[str, ...]
    known: int  # how many of its cells are names of columns that can be read


def csv_records(stream: TextIO, name: str, columns: Collection[str], usual_delimiter: str) -> Iterator[Record]:
    """Each record also has the unread columns, as nulls, so that messages can name them."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))  # one reader cannot have its own limit
    wanted = set(map(snake_case, columns))
    blocks = line_blocks(stream, name)
    first_block = next(blocks, "")
    header = _find_header(first_block, name, wanted, usual_delimiter)
    lines = itertools.chain.from_iterable(map(io.StringIO, itertools.chain([first_block], blocks)))
    rows = _rows(itertools.islice(lines, header.lines_above, None), header, name)
    _, cells = next(rows, (0, list[str]()))
    names = [cell.strip() for cell in cells]
    indices = {column: names.index(column) for column in present_columns(names, name, columns)}
    prompt_index = next((index for column, index in indices.items() if snake_case(column) == "prompt"), None)
    holds_lists: dict[str, bool] = {}
    for number, (line, cells) in enumerate(_data_rows(rows, header, names, wanted, name), 1):
        place = Place(line, number)
        record: Fields = dict.fromkeys(filter(None, names))
        for column, index in indices.items():
            cell = cells[index]
            record[column] = cell or None
            if cell and column not in holds_lists:
                prompt = "" if prompt_index is None else cells[prompt_index]
                holds_lists[column] = _holds_lists(snake_case(column), cell, prompt)
            if cell and holds_lists[column]:
                try:
                    record[column] = list_in(record, column)
                except RecordError as error:
                    raise InputError(f"{place.within(name)}: {error}") from None
        yield place, record


def _holds_lists(column: str, first_cell: str, prompt: str) -> bool:
    """Decides from a column's first cell whether the column holds lists, in JSON or as Python prints them.

    An answer's text may itself look like a list, so a completion is read as messages only if its prompt is.
    """
    if column in ("prompt", "completion"):
        return bool(_MESSAGES.match(first_cell) and _MESSAGES.match(prompt))
    return column not in _ALWAYS_TEXT and bool(_MESSAGES.match(first_cell) or _IDS.fullmatch(first_cell))


def _rows(lines: Iterable[str], header: _Header, name: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not empty, from the header on, each with the line on which it starts."""
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    line = header.lines_above + 1
    try:
        for cells in reader:
            last_line = header.lines_above + reader.line_num
            if last_line > line and not header.is_quoted and _may_be_rows(cells, header.delimiter):
                raise InputError(
                    f"{Place(line).within(name)}: a quote opens a cell that runs to line {last_line}, but each of "
                    f"those lines looks like a row; if they are rows, {_QUOTING}, and if not, quote every cell."
                )
            if any(map(str.strip, cells)):
                yield line, cells
            line = last_line + 1
    except csv.Error as error:
        within = f" within {MAX_CHARACTERS:,} characters" if "field limit" in str(error) else ""
        raise InputError(
            f"{Place(line).within(name)}: a cell starts with a quote, but does not end with one{within}; {_QUOTING}."
        ) from None


def _may_be_rows(cells: list[str], delimiter: str) -> bool:
    """Decides whether a row that spans lines may be several rows, of which one starts and one ends with a quote.

    Each line must then have as many cells as the row. With tabs that is reason enough, since many programs write TSV
    without any quoting, unless the tabs only indent. Commas are common in prose, so a column must also count the lines.
    """
    text = delimiter.join(cells)
    width = len(cells)
    if width == 1 or '"' in text or text.count(delimiter) < 2 * (width - 1):  # that is too few for two rows
        return False
    rows = []
    for line in filter(None, text.split("\n")):
        rows.append(line.split(delimiter))
        if len(rows[-1]) != width:
            return False
    if delimiter == "\t":
        return any(row[0].strip() for row in rows[1:])
    return any(map(_counts_up, zip(*rows, strict=True)))


def _counts_up(column: tuple[str, ...]) -> bool:
    if not all(re.fullmatch(r" *\d{1,18} *", cell) for cell in column):
        return False
    return all(int(after) == int(before) + 1 for before, after in itertools.pairwise(column))


def _data_rows(
    rows: Iterator[tuple[int, list[str]]], header: _Header, names: list[str], wanted: set[str], name: str
) -> Iterator[tuple[int, list[str]]]:
    """Checks each row's width, and leaves out the header and titles where they come again, as in joined files."""
    usual_names = _as_names(names)
    read = [index for index, column in enumerate(usual_names) if column in wanted]
    # With one column to read and no title, a row with one filled cell is an ordinary record.
    may_have_titles = len(_filled(names)) > 1 and (len(read) > 1 or bool(header.titles))
    previous = names
    for line, cells in rows:
        if header.titles and _filled(cells) in header.titles:
            previous = names
        elif _is_header(cells, usual_names, wanted):
            is_below_title = may_have_titles and len(_filled(previous)) == 1 and any(previous[at] for at in read)
            if is_below_title or _as_names(cells) != usual_names:
                raise InputError(
                    f"{Place(line).within(name)}: a second header, with other columns or another title than the "
                    "first; give the files that were joined here apart."
                )
        elif len(cells) != len(names):
            raise InputError(
                f"{Place(line).within(name)}: {len(cells)} cells, but the header has {len(names)}; the header must "
                f"name every column, and a cell that holds {header.delimiter!r} or a line break needs quotes."
            )
        else:
            previous = cells
            yield line, cells


def _is_header(cells: list[str], names: list[str], wanted: set[str]) -> bool:
    """One cell may equal a column's name by chance, so a header has all of the names, or several `wanted` ones."""
    if sum(map(len, cells)) > _LONGEST_NAME * len(cells):
        return False
    found = wanted.intersection(map(str.casefold, map(str.strip, cells)))
    return bool(found) and (len(found) > 1 or set(_as_names(cells)) - {""} == set(names) - {""})


def _as_names(cells: list[str]) -> list[str]:
    """Returns the cells in the usual spelling of columns, without the empty ones at the end."""
    names = list(map(snake_case, cells))
    while names and not names[-1]:
        names.pop()
    return names


def _filled(cells: list[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, cells)))


def _find_header(text: str, name: str, wanted: Set[str], usual_delimiter: str) -> _Header:
    """Looks among the first rows of `text` for the one that names some of the `wanted` columns."""
    stated = _STATED.match(text)
    rows = list(itertools.islice(_candidates(text, stated, wanted, usual_delimiter), _MOST_TITLE_ROWS + 2))
    if not rows:
        return _Header(text.count("\n") if stated else 0, usual_delimiter)
    index = _header_index(rows)
    header = rows[index]
    titles = {row.filled for row in rows[:index]}
    if header.known == 1 and any(len(title) >= max(len(header.filled), 2) for title in titles):
        raise InputError(
            f"{Place(header.lines_above + 1).within(name)} may be the header, but so may a row above it; delete the "
            "rows above the header, or set `column` beside `files` to a name in it."
        )
    if stated:
        titles.add(_filled(_split(stated[0], header.delimiter)))
    return _Header(header.lines_above, header.delimiter, titles, _is_spaced(rows[index:]), header.text.endswith('"'))


def _candidates(
    text: str, stated: re.Match[str] | None, wanted: Set[str], usual_delimiter: str
) -> Iterator[_Candidate]:
    for row in _ROW.finditer(text, stated.end() if stated else 0):
        unquoted = _QUOTED.sub("", row[0])
        commonest = max(usual_delimiter + _DELIMITERS, key=unquoted.count)
        found = commonest if commonest in unquoted else _NO_DELIMITER
        delimiter = stated["delimiter"] if stated else found
        cells = _split(row[0], delimiter)
        if filled := _filled(cells):
            known = len(wanted & set(map(snake_case, filled)))
            yield _Candidate(text.count("\n", 0, row.start()), row[0], delimiter, len(cells), filled, known)


def _split(row: str, delimiter: str) -> list[str]:
    return next(csv.reader(io.StringIO(row), delimiter=delimiter, skipinitialspace=True))


def _header_index(rows: list[_Candidate]) -> int:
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


def _heads_a_table(rows: list[_Candidate]) -> bool:
    """Decides whether rows follow the first, and the next three are as wide as it."""
    first, *below = rows[:4]
    return {len(_split(row.text, first.delimiter)) for row in below} == {first.width}


def _is_spaced(rows: list[_Candidate]) -> bool:
    """Decides whether the header and the rows below it were typed with a space after each delimiter."""
    delimiter = rows[0].delimiter
    unquoted = "\n".join(_QUOTED.sub("", row.text) for row in rows)
    return f"{delimiter} " in rows[0].text and not re.search(rf"[{delimiter}][^ \n{delimiter}]", unquoted)
