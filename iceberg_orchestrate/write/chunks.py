"""Cutting a stream of tables into pieces of a given size in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pyarrow as pa

_BYTES_PER_ARRAY = 300  # what Arrow and Python spend on an array beside its values


def weight(rows: pa.Table) -> int:
    # The first is quick, but counts the whole of whatever the rows are a slice of.
    size = rows.get_total_buffer_size()
    size = size if size < min(rows.num_rows * rows.num_columns * 16, 1 << 20) else rows.nbytes
    return int(size + _BYTES_PER_ARRAY * rows.num_columns * rows.column(0).num_chunks)


def pieces(tables: Iterable[pa.Table], size_bytes: int, max_rows: int = 1 << 62) -> Iterator[pa.Table]:
    """No row is copied, and no piece is empty."""
    held: list[pa.Table] = []
    room, rows_left = float(size_bytes), max_rows
    for rows in tables:
        row_bytes = weight(rows) / max(rows.num_rows, 1)
        while rows.num_rows:
            count = max(1, min(rows.num_rows, rows_left, int(room / row_bytes)))
            held.append(rows.slice(0, count))
            rows = rows.slice(count)
            room, rows_left = room - count * row_bytes, rows_left - count
            if room < row_bytes or not rows_left:
                room, rows_left = size_bytes, max_rows
                yield drained(held)
    if held:
        yield drained(held)


def drained(parts: list[pa.Table]) -> pa.Table:
    """The parts as one table. The list is emptied, so that it does not keep them alive."""
    whole = parts[0] if len(parts) == 1 else pa.concat_tables(parts)
    parts.clear()
    return whole
