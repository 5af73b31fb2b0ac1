"""Streams the rows of tables: Parquet, Arrow, CSV and TSV files.

Each row becomes the record that JSON Lines would hold. A cell of a CSV or TSV file is a text, unless its column holds
JSON lists.
"""

import io
import itertools
import json
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from jaxcp._errors import InputError
from jaxcp._text import BLOCK, MAX_CHARACTERS
from jaxcp.data.fields import Place, Record

_MOST_ROWS = 256
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType

Restorer = Callable[[Any], Any]

_DELIMITERS = ",;\t|"
# A file with one column is split at this character, since a spreadsheet leaves other locales' delimiters unquoted.
_NO_DELIMITER = "\x1f"
_QUOTED = r'"(?:[^"]++|"")*+"'
# Excel reads a first line such as `sep=;` as the delimiter. Empty rows may come before the header.
_START = re.compile(
    rf'(?P<above>(?:"?sep=(?P<stated>[{_DELIMITERS}])"?\n)?(?:[{_DELIMITERS} ]*\n)*)(?P<header>(?:{_QUOTED}|.)*)'
)
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from|value)\1""")
_IDS = re.compile(r"\s*\[\s*\d+(\s*,\s*\d+)++\s*\]\s*")
_ALWAYS_TEXT = {"text", "instruction", "input", "output", "system"}


def parquet_records(file: BinaryIO, name: str, columns: Collection[str]) -> Iterator[Record]:
    table = pq.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
    present = present_columns(table.schema_arrow.names, name, columns)
    size = sum(table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups))
    rows = min(_MOST_ROWS, 1 + BLOCK * table.metadata.num_rows // (size + 1))
    return _batch_records(
        table.iter_batches(rows, columns=present, use_threads=False), table.schema_arrow, present, name
    )


def arrow_records(file: BinaryIO, name: str, columns: Collection[str]) -> Iterator[Record]:
    """Reads both Arrow's stream format, which `datasets` writes, and its file format, which is Feather."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    present = present_columns(reader.schema.names, name, columns)
    return _batch_records((batch.select(present) for batch in batches), reader.schema, present, name)


def folded(column: str) -> str:
    """Returns the spelling under which the names of columns are compared."""
    return column.strip().casefold()


def present_columns(names: Sequence[str], name: str, columns: Collection[str]) -> list[str]:
    """Returns those of a table's `names` that are among `columns`, as the table spells them."""
    wanted = set(map(folded, columns))
    present = [column for column in names if folded(column) in wanted]
    if len(set(present)) < len(present):
        raise InputError(f"{name!r} repeats a name among its columns {reprlib.repr(present)}; rename one.")
    return present


def _batch_records(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, present: list[str], name: str
) -> Iterator[Record]:
    """The first record also has the unread columns, as nulls, so that messages can name them."""
    restore = _restorer(pa.struct(map(schema.field, present)))
    rows = _arrow_rows(batches, restore, name) if present else iter([(Place(number=1), {})])
    for place, row in itertools.islice(rows, 1):
        yield place, dict.fromkeys(schema.names) | row
    yield from rows


def _restorer(kind: pa.DataType, in_tools: bool = False) -> Restorer | None:
    """Returns a function that turns a non-null value of this type into what JSON Lines would hold.

    It returns None if such values need no change.
    """
    if isinstance(kind, pa.JsonType):
        return json.loads
    if isinstance(kind, pa.MapType):
        item = _restorer(kind.item_type, in_tools)
        return lambda pairs: {key: _restored(value, item) for key, value in pairs}
    if isinstance(kind, _LISTS) and (item := _restorer(kind.value_type, in_tools)):
        return lambda values: [_restored(value, item) for value in values]
    return _struct_restorer(kind, in_tools) if isinstance(kind, pa.StructType) else None


def _struct_restorer(kind: pa.StructType, in_tools: bool) -> Restorer | None:
    """Returns a function that also removes the nulls with which a table pads tools and tool calls.

    A column has one type, so each tool and each call gets the fields of all the others, as nulls. A field whose type is
    null is kept. No row has a value in it, so it cannot come from another tool, and is a real `"default": null`.
    """
    fields = {field.name: _restorer(field.type, in_tools or field.name in ("tools", "tool_calls")) for field in kind}
    padded = {field.name for field in kind if in_tools and field.type != pa.null()}
    if not in_tools and fields.get("content") is json.loads:
        fields["content"] = _content
    if not padded and not any(fields.values()):
        return None
    return lambda struct: {
        key: _restored(value, fields[key]) for key, value in struct.items() if value is not None or key not in padded
    }


def _restored(value: Any, restore: Restorer | None) -> Any:
    return value if value is None or restore is None else restore(value)


def _content(stored: str) -> Any:
    """Decodes a message's content.

    `datasets` stores a text that happens to be valid JSON, such as `42` or a tool's result, without quotes.
    """
    value = json.loads(stored)
    are_parts = isinstance(value, list) and value and all(isinstance(part, dict) and "type" in part for part in value)
    return value if are_parts or isinstance(value, str) else stored


def _arrow_rows(batches: Iterable[pa.RecordBatch], restore: Restorer | None, name: str) -> Iterator[Record]:
    numbers = itertools.count(1)

    def rows_of(batch: pa.RecordBatch) -> Iterator[Record]:
        """Converts one block of rows at a time, since Python objects take many times Arrow's memory."""
        if len(batch) > 1 and batch.nbytes > BLOCK:
            yield from rows_of(batch.slice(0, len(batch) // 2))
            yield from rows_of(batch.slice(len(batch) // 2))
        elif batch.nbytes > MAX_CHARACTERS:
            place = Place(number=next(numbers)).within(name)
            raise InputError(f"{place}: over {MAX_CHARACTERS:,} bytes, the limit for a record; split it.")
        else:
            try:
                rows = batch.to_pylist()
            except UnicodeDecodeError:
                place = Place(number=next(numbers)).within(name)
                raise InputError(f"{place} or soon after: a string is not valid UTF-8; write the file again.") from None
            yield from map(record_of, rows)

    def record_of(row: dict[str, Any]) -> Record:
        place = Place(number=next(numbers))
        try:
            return place, _restored(row, restore)
        except (ValueError, RecursionError):
            raise InputError(
                f"{place.within(name)}: a value of Arrow's JSON type is not valid JSON; write the file again."
            ) from None

    return itertools.chain.from_iterable(map(rows_of, batches))


def csv_records(blocks: Iterator[str], name: str, columns: Collection[str], usual_delimiter: str) -> Iterator[Record]:
    """The first row names the columns. The first record also has the unread columns, so that messages can name them."""
    rows = _csv_rows(blocks, name, usual_delimiter)
    names = [cell.strip() for _, header in itertools.islice(rows, 1) for cell in header]
    indices = {column: names.index(column) for column in present_columns(names, name, columns)}
    prompt_index = next((index for column, index in indices.items() if folded(column) == "prompt"), None)
    holds_lists: dict[str, bool] = {}
    for number, (line, cells) in enumerate(rows, 1):
        place = Place(line, number)
        record: dict[str, Any] = dict.fromkeys(filter(None, names)) if number == 1 else {}
        for column, index in indices.items():
            if (cell := cells[index] or None) and column not in holds_lists:
                prompt = "" if prompt_index is None else cells[prompt_index]
                holds_lists[column] = _holds_lists(folded(column), cell, prompt)
            record[column] = _list_in(cell, column, place, name) if cell and holds_lists[column] else cell
        yield place, record


def _holds_lists(column: str, first_cell: str, prompt: str) -> bool:
    """Decides from a column's first cell whether the column holds JSON lists.

    An answer's text may itself look like a list, so a completion is read as messages only if its prompt is.
    """
    if column in ("prompt", "completion"):
        return bool(_MESSAGES.match(first_cell) and _MESSAGES.match(prompt))
    return column not in _ALWAYS_TEXT and bool(_MESSAGES.match(first_cell) or _IDS.fullmatch(first_cell))


def _list_in(cell: str, column: str, place: Place, name: str) -> list[Any]:
    try:
        value = json.loads(cell)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise InputError(
            f"{place.within(name)}: {column}={reprlib.repr(cell)} must be a list in JSON, with double quotes; write "
            "the column with json.dumps, or save the rows as JSON Lines."
        )
    return value


def _csv_rows(blocks: Iterator[str], name: str, usual_delimiter: str) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yields each row that is not empty, with the line on which it starts."""
    first = next(blocks, "")
    start = _START.match(first)
    assert start
    header = re.sub(_QUOTED, "", start["header"])
    commonest = max(usual_delimiter + _DELIMITERS, key=header.count)
    delimiter = start["stated"] or (commonest if commonest in header else _NO_DELIMITER)
    rest = itertools.chain([first[start.end("above") :]], blocks)
    for line, text in whole_rows(rest, 1 + start["above"].count("\n"), name, delimiter):
        yield from _parse_csv(text, line, name, delimiter, header.count(delimiter) + 1)


def whole_rows(blocks: Iterator[str], line: int, name: str, delimiter: str) -> Iterator[tuple[int, str]]:
    """Cuts the text between rows, and checks its quotes, since Arrow lets a stray quote swallow the rows after it."""
    between = re.escape(delimiter)
    cell = rf'(?:{_QUOTED}|(?!")[^{between}\n]*+)'
    rows = re.compile(rf"(?:{cell}(?:{between}{cell})*+\n)*+")
    unfinished_row = re.compile(rf'(?:{cell}{between})*+(?:{cell}|"(?:[^"]++|"")*+)')
    text, tried = "", 0
    for block in itertools.chain(blocks, [None]):
        text += "\n" if block is None else block
        if block is not None and len(text) < min(2 * tried, MAX_CHARACTERS):  # keeps a long row's cost linear
            continue
        whole = rows.match(text)[0]  # type: ignore[index]
        if whole:
            yield line, whole
        line, text = line + whole.count("\n"), text[len(whole) :]
        if text and (block is None or not unfinished_row.fullmatch(text)):
            raise InputError(
                f"{Place(line).within(name)}: a cell starts with a quote, but does not end with one; put quotes round "
                "the whole cell, and double those inside it."
            )
        if (tried := len(text)) > MAX_CHARACTERS:
            raise InputError(
                f"{Place(line).within(name)}: over {MAX_CHARACTERS:,} characters, the limit for a record; split it, or "
                "close its quote."
            )


def _parse_csv(text: str, line: int, name: str, delimiter: str, width: int) -> Iterator[tuple[int, tuple[str, ...]]]:
    # Arrow skips one byte-order mark. One is added here, so that Arrow never takes it from the first cell.
    content, names = text.encode("utf-8-sig"), list(map(str, range(width)))
    misfits: dict[int, Any] = {}

    def set_aside(row: Any) -> str:
        misfits[row.number] = row
        return "skip"

    table = pyarrow.csv.read_csv(
        io.BytesIO(content),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    rows = zip(*table.to_pydict().values(), strict=True)
    for number in range(1, len(table) + len(misfits) + 1):
        if (misfit := misfits.get(number)) and misfit.text.strip(f"{delimiter} \t"):
            raise InputError(
                f"{Place(line).within(name)}: {misfit.actual_columns} cells, but the header has {width}; the first row "
                f"must name every column, and a cell that holds {delimiter!r} or a line break needs quotes."
            )
        cells = () if misfit else next(rows)
        if (joined := "".join(cells)) and not joined.isspace():
            yield line, cells
        line += 1 + joined.count("\n")
