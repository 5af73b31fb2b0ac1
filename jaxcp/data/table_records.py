"""Streams the rows of Parquet and Arrow files. Each row becomes the record that JSON Lines would hold."""

import io
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from jaxcp._errors import InputError
from jaxcp.data.columns import present_columns
from jaxcp.data.fields import Place, Record
from jaxcp.storage.text import BLOCK, MAX_CHARACTERS

_MOST_ROWS = 256
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType

Restorer = Callable[[Any], Any]


def parquet_records(file: BinaryIO, name: str, columns: Collection[str]) -> Iterator[Record]:
    table = pq.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False)
    present = present_columns(table.schema_arrow.names, name, columns)
    _refuse_joined(file, name, _end_of_pages(table.metadata), b"PAR1")
    size = sum(table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups))
    rows = min(_MOST_ROWS, 1 + BLOCK * table.metadata.num_rows // (size + 1))
    batches = table.iter_batches(rows, columns=present, use_threads=False)
    return _batch_records(batches, table.schema_arrow, present, name)


def arrow_records(file: BinaryIO, name: str, columns: Collection[str]) -> Iterator[Record]:
    """Reads both Arrow's stream format, which `datasets` writes, and its file format, which is Feather."""
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
    batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    present = present_columns(reader.schema.names, name, columns)
    yield from _batch_records((batch.select(present) for batch in batches), reader.schema, present, name)
    if present and is_stream and file.read(1):
        raise _joined(name)
    if present and not is_stream:
        _refuse_joined(file, name, file.tell(), b"ARROW1")


def _end_of_pages(metadata: pq.FileMetaData) -> int:
    if not metadata.num_row_groups or not metadata.num_columns:
        return 0
    last = metadata.row_group(metadata.num_row_groups - 1).column(metadata.num_columns - 1)
    return (last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size


def _refuse_joined(file: BinaryIO, name: str, end_of_data: int, magic: bytes) -> None:
    """Refuses Parquet or Feather files that `cat` has joined, of which Arrow may read the first and miss the rest.

    Each file starts and ends with `magic`. The last footer accounts for one file's data, so the place where two files
    meet is no further from the start than the number of bytes after `end_of_data`. In a sound file those are few.
    """
    seam = b"\0" + magic + magic  # the zero is the high byte of a footer's length
    furthest = file.seek(0, io.SEEK_END) - end_of_data
    for start in range(0, furthest, BLOCK):
        file.seek(start)
        if seam in file.read(min(BLOCK, furthest - start) + len(seam)):
            raise _joined(name)


def _joined(name: str) -> InputError:
    return InputError(f"{name!r} is several files joined into one, which its format does not allow; give them apart.")


def _batch_records(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, present: list[str], name: str
) -> Iterator[Record]:
    """Each record also has the unread columns, as nulls, so that messages can name them."""
    restore = _restorer(pa.struct(map(schema.field, present)))
    nulls = dict.fromkeys(schema.names)
    if not present:
        yield Place(number=1), nulls
        return
    number = 1  # of the next row
    for block in itertools.chain.from_iterable(map(_in_blocks, batches)):
        where = Place(number=number).within(name)
        if block.nbytes > MAX_CHARACTERS:
            raise InputError(f"{where}: over {MAX_CHARACTERS:,} bytes, the limit for a record; split it.")
        try:
            rows = block.to_pylist()
        except UnicodeDecodeError:
            raise InputError(f"{where} or soon after: a string is not valid UTF-8; write the file again.") from None
        for row in rows:
            place = Place(number=number)
            try:
                record = _restored(row, restore)
            except (ValueError, RecursionError):
                raise InputError(
                    f"{place.within(name)}: a value of Arrow's JSON type is not valid JSON; write the file again."
                ) from None
            yield place, nulls | record
            number += 1


def _in_blocks(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Halves a batch until it is small or one row, since Python objects take many times Arrow's memory."""
    if len(batch) > 1 and batch.nbytes > BLOCK:
        yield from _in_blocks(batch.slice(0, len(batch) // 2))
        yield from _in_blocks(batch.slice(len(batch) // 2))
    else:
        yield batch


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
