"""Reading Parquet files a row group at a time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..spec.arrow_types import FIELD_ID, arrow_children, arrow_type
from ..spec.pruning import Bounds
from ..spec.types import FLOATS, OPAQUE, Column, Primitive
from ..spec.values import from_bytes, scaled
from .parallel import cpu_count, in_parallel

_BATCH_BYTES = 16 << 20
_BATCH_ROWS = 131_072
_THREADS_FROM_ROWS = 50_000  # below this, handing columns to threads costs more than it saves


class ParquetRows:
    def __init__(self, source: Any) -> None:
        remote = not isinstance(source, pa.NativeFile)
        self._open = partial(
            pq.ParquetFile,
            source,
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
            pre_buffer=remote,
            buffer_size=0 if remote else 1 << 20,
        )
        self._file, self._threads = self._open(), 1 if remote else cpu_count()
        self.schema = self._file.schema_arrow
        self.row_count = int(self._file.metadata.num_rows)

    def read(
        self, names: Sequence[str], wanted: Callable[[int, int, Callable[[Column], Bounds]], bool] | None, bounded: bool
    ) -> Iterator[tuple[int, pa.Table]]:
        footer, end, groups = self._file.metadata, 0, []
        columns = None if len(names) == len(self.schema) else list(names)
        for index in range(footer.num_row_groups):
            group = footer.row_group(index)
            start, end = end, end + group.num_rows
            if start < end and (not wanted or wanted(start, end - start, partial(self._bounds, group))):
                groups.append((index, start, group.num_rows, group.total_byte_size))
        if not bounded and len(groups) > 1 and end >= _THREADS_FROM_ROWS:
            # One wide column would keep the other cores waiting. A reader is not thread-safe, so each group has one.
            read = (partial(self._open(metadata=footer).read_row_group, group[0], columns) for group in groups)
            yield from zip((group[1] for group in groups), in_parallel(operator.call, read, self._threads), strict=True)
            return
        for index, start, length, size in groups:
            threads = length >= _THREADS_FROM_ROWS
            step = max(1, min(_BATCH_ROWS, _BATCH_BYTES * length // max(size, 1)))
            if not bounded or not names or length <= step:
                yield start, self._file.read_row_group(index, columns, use_threads=threads)
                continue
            for batch in self._file.iter_batches(step, [index], columns, use_threads=threads):
                yield start, pa.Table.from_batches([batch])
                start += batch.num_rows

    @cached_property
    def _leaves(self) -> dict[int, tuple[int, pa.DataType]]:
        """For each field id, the index and type of its column in a row group."""

        def leaves(fields: Sequence[pa.Field]) -> Iterator[pa.Field]:
            for field in fields:
                inner = arrow_children(getattr(field.type, "storage_type", field.type))
                yield from leaves(inner) if inner else [field]

        numbered = enumerate(leaves(list(self.schema)))
        return {int(f.metadata[FIELD_ID]): (index, f.type) for index, f in numbered if FIELD_ID in (f.metadata or {})}

    def _bounds(self, group: Any, column: Column) -> Bounds:
        kind = column.field.type
        index, stored_as = self._leaves.get(column.id, (None, None))
        # Statistics in another unit or scale than the column's would mislead, so they are not used.
        if not isinstance(kind, Primitive) or kind.name in OPAQUE or stored_as != arrow_type(kind):
            return Bounds()
        chunk = group.column(index)
        statistics = chunk.statistics
        if statistics is None or chunk.physical_type == "INT96":
            return Bounds()
        nulls = statistics.null_count if statistics.has_null_count else None
        least, greatest = stored_range(statistics, kind) or (None, None)
        return Bounds(least, greatest, nulls != 0, kind.name in FLOATS, nulls != group.num_rows)


def stored_range(statistics: Any, kind: Primitive) -> tuple[Any, Any] | None:
    """A column chunk's minimum and maximum in stored form."""
    if not statistics.has_min_max:
        return None
    least, greatest = statistics.min_raw, statistics.max_raw
    if isinstance(least, bytes):
        try:
            return from_bytes(kind, least), from_bytes(kind, greatest)
        except UnicodeDecodeError:  # cut in the middle of a character
            return None
    if kind.name == "decimal":
        return scaled(least, kind.scale), scaled(greatest, kind.scale)
    return (least, greatest) if least <= greatest else None  # NaN bounds nothing
