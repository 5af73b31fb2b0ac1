"""Streams the rows of Parquet and Arrow files."""

import itertools
import reprlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from jaxcp._errors import InputError
from jaxcp._text import BLOCK, MAX_CHARACTERS
from jaxcp.data.place import Place, Record

_MOST_ROWS = 256


def parquet_records(file: BinaryIO, name: str, columns: Collection[str]) -> Iterator[Record]:
    table = pq.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
    present = _present(table.schema_arrow, name, columns)
    size = sum(table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups))
    rows = min(_MOST_ROWS, 1 + BLOCK * table.metadata.num_rows // (size + 1))
    return _records(table.iter_batches(rows, columns=present, use_threads=False), table.schema_arrow, present, name)


def arrow_records(file: BinaryIO, name: str, columns: Collection[str]) -> Iterator[Record]:
    """`datasets` writes the stream format, and Feather is the file format."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    present = _present(reader.schema, name, columns)
    return _records((batch.select(present) for batch in batches), reader.schema, present, name)


def _present(schema: pa.Schema, name: str, columns: Collection[str]) -> list[str]:
    present = [column for column in schema.names if column in columns]
    if len(set(present)) < len(present):
        raise InputError(f"{name!r} repeats a name among its columns {reprlib.repr(present)}; rename one.")
    return present


def _records(batches: Iterable[pa.RecordBatch], schema: pa.Schema, present: list[str], name: str) -> Iterator[Record]:
    """The first row has the other columns too, as nulls, so that messages can name them."""
    rows = _rows(batches, name) if present else iter([(Place(number=1), {})])
    for place, row in itertools.islice(rows, 1):
        yield place, dict.fromkeys(schema.names) | row
    yield from rows


def _without_padding(value: Any, is_free_form: bool = False) -> Any:
    """A table gives each tool, and each call of one, the fields of all others as nulls."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_padding(each, is_free_form) for each in value]
    if not isinstance(value, dict):
        return value
    fields = {key: each for key, each in value.items() if each is not None or not is_free_form}
    return {key: _without_padding(each, is_free_form or key in ("tools", "tool_calls")) for key, each in fields.items()}


def _rows(batches: Iterable[pa.RecordBatch], name: str) -> Iterator[Record]:
    numbers = itertools.count(1)

    def rows_of(batch: pa.RecordBatch) -> Iterator[Record]:
        """Python's objects take many times Arrow's memory, so only a block of rows becomes those at a time."""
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
            yield from ((Place(number=next(numbers)), _without_padding(row)) for row in rows)

    return itertools.chain.from_iterable(map(rows_of, batches))
