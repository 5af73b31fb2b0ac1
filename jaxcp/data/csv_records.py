"""Streams the records of CSV and TSV files. A cell is a text, unless its column holds lists."""

import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

from jaxcp._errors import InputError
from jaxcp.data.columns import snake_case
from jaxcp.data.csv_header import Header, filled, find_header
from jaxcp.data.csv_rows import Rows
from jaxcp.data.fields import Place, Record, RecordError, list_in
from jaxcp.data.table_records import present_columns

_LONGEST_NAME = 100  # a row of longer cells is no header
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from|value)\1""")
_IDS = re.compile(r"\s*\[\s*\d+(\s*,\s*\d+)++\s*\]\s*")
_ALWAYS_TEXT = {"text", "instruction", "input", "output", "system"}


def csv_records(blocks: Iterator[str], name: str, columns: Collection[str], usual_delimiter: str) -> Iterator[Record]:
    """The first record also has the unread columns, as nulls, so that messages can name them."""
    first = next(blocks, "")
    wanted = set(map(snake_case, columns))
    header = find_header(first, name, wanted, usual_delimiter)
    text = itertools.chain([first[header.start :]], blocks)
    rows = iter(Rows(text, 1 + first.count("\n", 0, header.start), name, header.dialect))
    names = [cell.strip() for _, cells in itertools.islice(rows, 1) for cell in cells]
    indices = {column: names.index(column) for column in present_columns(names, name, columns)}
    prompt_index = next((index for column, index in indices.items() if snake_case(column) == "prompt"), None)
    holds_lists: dict[str, bool] = {}
    for number, (line, cells) in enumerate(_data_rows(rows, header, names, wanted, name), 1):
        place = Place(line, number)
        record: dict[str, Any] = dict.fromkeys(filter(None, names)) if number == 1 else {}
        for column, index in indices.items():
            if (cell := cells[index] or None) and column not in holds_lists:
                prompt = "" if prompt_index is None else cells[prompt_index]
                holds_lists[column] = _holds_lists(snake_case(column), cell, prompt)
            record[column] = _list_in(cell, column, place, name) if cell and holds_lists[column] else cell
        yield place, record


def _data_rows(
    rows: Iterator[tuple[int, list[str]]], header: Header, names: list[str], wanted: set[str], name: str
) -> Iterator[tuple[int, list[str]]]:
    """Checks each row's width, and leaves out the header and titles where they come again, as in joined files."""
    folded_names = _without_last_empty(list(map(snake_case, names)))
    read = [index for index, column in enumerate(folded_names) if column in wanted]
    may_have_titles = len(read) > 1 or bool(header.above)  # or else one filled cell makes an ordinary record
    previous = names
    for line, cells in rows:
        if header.above and filled(cells) in header.above:
            previous = names
            continue
        if _is_header(cells, folded_names, wanted):
            is_below_title = len(filled(previous)) == 1 < len(filled(names)) and any(previous[at] for at in read)
            if (may_have_titles and is_below_title) or _without_last_empty(
                list(map(snake_case, cells))
            ) != folded_names:
                raise InputError(
                    f"{Place(line).within(name)}: a second header, with other columns or another title than the "
                    "first; give the files that were joined here apart."
                )
            continue
        if len(cells) != len(names):
            raise InputError(
                f"{Place(line).within(name)}: {len(cells)} cells, but the header has {len(names)}; the header must "
                f"name every column, and a cell that holds {header.dialect.delimiter!r} or a line break needs quotes."
            )
        previous = cells
        yield line, cells


def _is_header(cells: list[str], names: list[str], wanted: set[str]) -> bool:
    """One cell may equal a column's name by chance, so a header has all of the names, or several `wanted` ones."""
    if len("".join(cells)) > _LONGEST_NAME * len(cells):
        return False
    found = wanted.intersection(map(str.casefold, map(str.strip, cells)))
    return len(found) > 1 or (len(found) == 1 and set(map(snake_case, filled(cells))) == set(filter(None, names)))


def _without_last_empty(cells: list[str]) -> list[str]:
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


def _holds_lists(column: str, first_cell: str, prompt: str) -> bool:
    """Decides from a column's first cell whether the column holds lists, in JSON or as Python prints them.

    An answer's text may itself look like a list, so a completion is read as messages only if its prompt is.
    """
    if column in ("prompt", "completion"):
        return bool(_MESSAGES.match(first_cell) and _MESSAGES.match(prompt))
    return column not in _ALWAYS_TEXT and bool(_MESSAGES.match(first_cell) or _IDS.fullmatch(first_cell))


def _list_in(cell: str, column: str, place: Place, name: str) -> list[Any]:
    try:
        return list_in({column: cell}, column)
    except RecordError as error:
        raise InputError(f"{place.within(name)}: {error}") from None
