"""Reading an ORC file in batches of a bounded size once decoded."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from ..kernels.sizes import ONE_ARRAY_BYTES
from ..spec.arrow_types import arrow_children
from .batches import BATCH_BYTES, CAUTIOUS_ROWS, LARGE_BATCH_BYTES, SLACK_BYTES, gathered, rows_within

# Field numbers in ORC's Protocol Buffers messages: of the file's tail, its footer, and a column's statistics.
_FOOTER, _STATISTICS, _VALUE_COUNT = 2, 7, 1
_TOTAL_LENGTH = {pa.string(): (4, 3), pa.binary(): (8, 1)}
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def orc_batches(file: Any) -> Iterator[pa.RecordBatch]:
    """All of a file, as a stream."""
    return (batch for rows in orc_tables(file, file.schema.names, BATCH_BYTES) for batch in rows.to_batches())


def orc_tables(file: Any, names: list[str], batch_bytes: int | None) -> Iterator[pa.Table]:
    """`file` is Arrow's ORCFile. Without `batch_bytes` the tables are large, but each can be made one array."""
    # Arrow takes a dot in a name for a step into a struct.
    columns = None if any("." in name for name in names) else names
    total, limit = _decoded_size(file, columns or file.schema.names), batch_bytes or LARGE_BATCH_BYTES
    fits = total is not None and total <= (batch_bytes or ONE_ARRAY_BYTES)
    if fits or not hasattr(file, "iter_batches"):  # older versions of Arrow read only whole stripes
        stripes = (file.read_stripe(index, columns) for index in range(file.nstripes))
        return (pa.Table.from_batches([stripe]) for stripe in stripes) if fits else gathered(stripes, limit)
    return gathered(file.iter_batches(_step(file, columns, total, limit), columns=columns), limit)


def _step(file: Any, columns: list[str] | None, total: int | None, batch_bytes: int) -> int:
    """The rows in a read, which Arrow fixes for the file: few, unless the first rows account for the total."""
    step = rows_within(batch_bytes, (total or 0) / max(file.nrows, 1))
    if total is not None and total <= SLACK_BYTES:
        return step
    first = next(file.iter_batches(1 if total is None else min(step, CAUTIOUS_ROWS), columns=columns), None)
    row_bytes = first.nbytes / first.num_rows if first else 0
    is_even = total is not None and total - row_bytes * file.nrows <= max(SLACK_BYTES, total // 8)
    return min(step, rows_within(batch_bytes, row_bytes), step if is_even else CAUTIOUS_ROWS)


def _decoded_size(file: Any, names: list[str]) -> int | None:
    """By the footer's statistics, which Arrow does not expose. None if the writer left them out."""
    footer = _message(file.reader.serialized_file_tail()).get(_FOOTER, [b""])[0]
    statistics = _message(footer).get(_STATISTICS, [])[1:]  # of each type, parents first; the first is the root's
    types = ((field.name, kind) for field in file.schema for kind in _types_in(field.type))
    total, chosen = 0, set(names)
    for (name, kind), encoded in zip(types, itertools.chain(statistics, itertools.repeat(b"")), strict=False):
        if name in chosen:
            column = _message(encoded)
            if _VALUE_COUNT not in column:
                return None
            count, (part, number) = column[_VALUE_COUNT][0], _TOTAL_LENGTH.get(kind, (None, 0))
            width = 4 if part or kind.num_fields else max(1, kind.bit_width // 8)
            total += max(count, file.nrows) * width  # the count leaves out nulls
            if part and count:
                if not (length := _message(column.get(part, [b""])[0]).get(number)):
                    return None
                total += length[0] >> 1  # zigzag
    return total


def _types_in(kind: pa.DataType) -> Iterator[pa.DataType]:
    yield kind
    for child in arrow_children(kind) or (kind.field(index) for index in range(kind.num_fields)):  # or a union's
        yield from _types_in(child.type)


def _message(data: bytes) -> dict[int, list[Any]]:
    """A Protocol Buffers message's values by field number: integers as such, and all else as bytes."""
    fields: dict[int, list[Any]] = {}
    position = 0
    while position < len(data):
        key, position = _varint(data, position)
        number, position = (_FIXED_BYTES[key & 7], position) if key & 7 in _FIXED_BYTES else _varint(data, position)
        fields.setdefault(key >> 3, []).append(data[position : position + number] if key & 7 else number)
        position += number if key & 7 else 0
    return fields


def _varint(data: bytes, position: int) -> tuple[int, int]:
    number = shift = 0
    while data[position] & 0x80:
        number, shift, position = number | (data[position] & 0x7F) << shift, shift + 7, position + 1
    return number | data[position] << shift, position + 1
