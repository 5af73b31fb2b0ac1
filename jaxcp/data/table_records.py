"""Streams the rows of Parquet and Arrow files."""

import itertools
import reprlib
from collections.abc import Collection, Iterable, Iterator
from typing import BinaryIO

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
    return _rows(table.iter_batches(rows, columns=present, use_threads=False), name)


def arrow_records(file: BinaryIO, name: str, columns: Collection[str]) -> Iterator[Record]:
    """`datasets` writes the stream format, and Feather is the file format."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    present = _present(reader.schema, name, columns)
    return _rows((batch.select(present) for batch in batches), name)


def _present(schema: pa.Schema, name: str, columns: Collection[str]) -> list[str]:
    present = [column for column in schema.names if column in columns]
    if len(set(present)) < len(present):
        raise InputError(f"{name!r} repeats a name among its columns {reprlib.repr(present)}; rename one.")
    # With none, the others are read so that the first row's error can name them.
    return present or schema.names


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
            yield from ((Place(number=next(numbers)), row) for row in rows)

    return itertools.chain.from_iterable(map(rows_of, batches))
