"""Cutting a stream of tables into pieces of a given size in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache

import pyarrow as pa

from ..kernels.sizes import ONE_ARRAY_BYTES, decoded_size, fitting, shares_values, slices
from ..spec.arrow_types import arrow_children

_BYTES_PER_ARRAY = 300  # what Arrow and Python spend on an array beside its values
_CONVERTED_BYTES = 32 << 20
_CRUMB_ROWS = 1000


def weight(rows: pa.Table) -> int:
    return _values_size(rows) + _arrays_size(rows)


def _values_size(rows: pa.Table) -> int:
    # The first is quick, but counts the whole of whatever the rows are a slice of, and a repeated chunk only once.
    size = rows.get_total_buffer_size()
    is_close = size < min(rows.num_rows * rows.num_columns * 16, 1 << 20) and len(rows.to_batches()) == 1
    return int(size if is_close else rows.nbytes)


def _arrays_size(rows: pa.Table) -> int:
    return int(_BYTES_PER_ARRAY * rows.num_columns * rows.column(0).num_chunks)


def pieces(tables: Iterable[pa.Table], size_bytes: int, max_rows: int = 1 << 62) -> Iterator[pa.Table]:
    """No row is copied, no piece is empty, and only a single row makes one much larger than asked."""
    held: list[pa.Table] = []
    size_bytes = min(size_bytes, ONE_ARRAY_BYTES)
    room, rows_left = float(size_bytes), max_rows
    for rows in tables:
        start, total = 0, weight(rows)
        while start < rows.num_rows:
            count, size = rows.num_rows, float(total)
            if start or size > room or count > rows_left:
                count, size = _next_rows(rows, total, start, room, rows_left)
                count = count or int(not held)
            held += [rows.slice(start, count)] if count else []
            start, room, rows_left = start + count, room - size, rows_left - count
            if start < rows.num_rows or room <= 0 or not rows_left:
                room, rows_left = size_bytes, max_rows
                yield drained(held)
    if held:
        yield drained(held)


def _next_rows(rows: pa.Table, total: int, start: int, room: float, max_rows: int) -> tuple[int, float]:
    """How many rows from `start` on fill the room, and their weight. Rows differ in size, so a mean is only a guess."""
    overhead = _arrays_size(rows) / rows.num_rows

    @cache
    def size_of(count: int) -> float:
        return float(rows.slice(start, count).nbytes + overhead * count)

    count = fitting(size_of, room, int(room * rows.num_rows / total), min(max_rows, rows.num_rows - start))
    return count, size_of(max(count, 1))


def convertible(rows: pa.Table) -> Iterator[pa.Table]:
    """A caller's rows in parts that can each be converted to a table's types, which have 32-bit offsets.

    A dictionary, a view or one of Arrow's large types may hold any amount in one array. There is at least one part.
    """
    if not any(map(_may_be_huge, rows.schema.types)):
        yield rows.combine_chunks() if _is_in_crumbs(rows) else rows
        return
    if decoded_size(rows) <= _CONVERTED_BYTES:
        yield rows
        return
    for part in slices(rows, _CONVERTED_BYTES):
        # A slice of a large type keeps its offsets into the whole, which Arrow refuses to narrow. So it is copied.
        columns = [
            pa.chunked_array([pa.concat_arrays([chunk]) for chunk in column.chunks], column.type)
            if column.get_total_buffer_size() > ONE_ARRAY_BYTES
            else column
            for column in part.columns
        ]
        yield pa.Table.from_arrays(columns, schema=rows.schema)


def _is_in_crumbs(rows: pa.Table) -> bool:
    """As a selective filter leaves them. Every later step has a cost for each chunk."""
    chunks = rows.column(0).num_chunks if rows.num_columns else 0
    are_many = chunks > 1 and rows.num_rows < chunks * _CRUMB_ROWS
    are_flat = are_many and not any(t.num_fields or isinstance(t, pa.BaseExtensionType) for t in rows.schema.types)
    return bool(are_flat and rows.nbytes <= _CONVERTED_BYTES)


def _may_be_huge(kind: pa.DataType) -> bool:
    is_large = kind in (pa.large_string(), pa.large_binary()) or pa.types.is_large_list(kind)
    return is_large or shares_values(kind) or any(_may_be_huge(child.type) for child in arrow_children(kind))


def drained(parts: list[pa.Table]) -> pa.Table:
    """The parts as one table. The list is emptied, so that it does not keep them alive."""
    whole = parts[0] if len(parts) == 1 else pa.concat_tables(parts)
    parts.clear()
    return whole
