"""How many rows to decode at a time. Readers count rows, and what has to be bounded is their bytes once decoded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from ..kernels.sizes import decoded_size, leaf_fields, slices

BATCH_BYTES = 16 << 20
LARGE_BATCH_BYTES = 128 << 20  # for a caller who keeps all rows, where they are too many for one array
BATCH_ROWS = 131_072
# A footer gives totals, and not which rows hold them. This much may lie anywhere, and so arrive in one read.
SLACK_BYTES = 32 << 20
# The rows in one read while the next ones may be of any size. Short rows then take up to twice as long.
CAUTIOUS_ROWS = 128

_ENOUGH_ROWS = 8192  # for the cost of handling a batch not to matter


def rows_within(size_bytes: int, row_bytes: float) -> int:
    return max(1, min(BATCH_ROWS, int(size_bytes / max(row_bytes, 1))))


def measure_for(schema: pa.Schema) -> Callable[[pa.RecordBatch], int]:
    """The quickest way to the decoded size of batches that come straight from a reader."""
    has_dictionary = any(pa.types.is_dictionary(leaf.type) for field in schema for leaf, _ in leaf_fields(field))
    return decoded_size if has_dictionary else pa.RecordBatch.get_total_buffer_size


def gathered(reads: Iterable[pa.RecordBatch], batch_bytes: int) -> Iterator[pa.Table]:
    """Tables of at most about this size. Small reads are copied together, and one that is too large is cut."""
    held: list[pa.RecordBatch] = []
    size, count, measure = 0, 0, None
    for batch in reads:
        measure = measure or measure_for(batch.schema)
        more, shared = measure(batch), measure is decoded_size
        if held and (batch.num_rows >= _ENOUGH_ROWS or size + more > batch_bytes):
            yield _joined(held)
            size = count = 0
        held.append(batch)
        size, count = size + more, count + batch.num_rows
        if shared or count >= _ENOUGH_ROWS or size >= batch_bytes // 4:  # joining would have to merge dictionaries
            yield from slices(_joined(held), batch_bytes) if size > batch_bytes * 3 // 2 else [_joined(held)]
            size = count = 0
    if held:
        yield _joined(held)


def _joined(held: list[pa.RecordBatch]) -> pa.Table:
    rows = pa.Table.from_batches(held)
    held.clear()
    return rows.combine_chunks()
