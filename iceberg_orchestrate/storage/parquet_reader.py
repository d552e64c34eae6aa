"""Reading Parquet files: whole row groups, or batches of a bounded size once decoded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..kernels.sizes import ONE_ARRAY_BYTES, slices
from ..spec.arrow_types import FIELD_ID, arrow_type
from ..spec.arrow_versions import ARROW
from ..spec.pruning import Bounds
from ..spec.types import FLOATS, OPAQUE, Column, Primitive
from ..spec.values import from_bytes, scaled
from .batches import BATCH_BYTES, BATCH_ROWS, LARGE_BATCH_BYTES, gathered
from .parallel import cpu_count, in_parallel
from .parquet_sizes import FileLeaf, byte_range, file_leaves, group_size, paced_reads
from .prefetch import Prefetched

_THREADS_FROM_ROWS = 50_000  # below this, handing columns to threads costs more than it saves


class ParquetRows:
    def __init__(self, source: Any, prefetch: bool = False) -> None:
        """`prefetch` is for a source where each read is a request: a row group's columns are then fetched together."""
        self._remote = Prefetched(source) if prefetch else None
        self._open = partial(
            pq.ParquetFile,
            self._remote or source,
            # Spark's INT96 timestamps wrap round, as nanoseconds, outside the years 1677 to 2262.
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
            pre_buffer=False,
            buffer_size=0 if prefetch else 1 << 20,
        )
        self._file, self._threads = self._open(), cpu_count() if isinstance(source, pa.NativeFile) else 1
        self.schema, self.footer = self._file.schema_arrow, self._file.metadata
        self.row_count = int(self._file.metadata.num_rows)

    def read(
        self,
        names: Sequence[str],
        wanted: Callable[[int, int, Callable[[Column], Bounds]], bool] | None,
        batch_bytes: int | None,
    ) -> Iterator[tuple[int, pa.Table]]:
        footer, end, groups = self._file.metadata, 0, []
        for index in range(footer.num_row_groups):
            group = footer.row_group(index)
            start, end = end, end + group.num_rows
            if start < end and (not wanted or wanted(start, end - start, partial(self._bounds, group))):
                groups.append((index, start))
        chosen = set(names)
        leaves = [leaf for leaf in self._leaves if leaf.top in chosen]
        parts: Iterator[Any]
        if batch_bytes is None and len(groups) > 1 and end >= _THREADS_FROM_ROWS and self._threads > 1:
            # One wide column would keep the other cores waiting. A reader is not thread-safe, so each group has one.
            lazy = (self._group(self._open(metadata=footer), index, leaves, None) for index, _ in groups)
            parts = in_parallel(list, lazy, self._threads)
        else:
            parts = (self._group(self._file, index, leaves, batch_bytes) for index, _ in groups)
        for (_, start), tables in zip(groups, parts, strict=True):
            for rows in tables:
                yield start, rows
                start += rows.num_rows

    def batches(self) -> Iterator[pa.RecordBatch]:
        """All of the file, as a stream."""
        return (batch for _, rows in self.read(self.schema.names, None, BATCH_BYTES) for batch in rows.to_batches())

    def _group(self, file: Any, index: int, leaves: list[FileLeaf], batch_bytes: int | None) -> Iterator[pa.Table]:
        group, columns = file.metadata.row_group(index), [leaf.number for leaf in leaves]
        threads = group.num_rows >= _THREADS_FROM_ROWS
        if self._remote:
            self._remote.fetch(byte_range(group.column(column)) for column in columns)
        limit = batch_bytes or ONE_ARRAY_BYTES
        measure = partial(group_size, partial(self._open, metadata=file.metadata), index, group, limit=limit)
        size = measure([leaf for leaf in leaves if batch_bytes or not leaf.any_size_is_readable])
        if size.most <= limit and (batch_bytes is None or group.num_rows <= BATCH_ROWS or not leaves):
            names = None if len(leaves) == len(self._leaves) else list(dict.fromkeys(leaf.top for leaf in leaves))
            rows = file.read_row_group(index, names, use_threads=threads)
            may_exceed = any(leaf.is_dictionary for leaf in leaves) or rows.get_total_buffer_size() > limit
            yield from slices(rows, limit) if may_exceed else [rows]
            return
        if batch_bytes is None:
            size, limit = measure(leaves), LARGE_BATCH_BYTES
        yield from gathered(paced_reads(file.reader, index, columns, size, limit, threads), limit)

    @cached_property
    def _leaves(self) -> list[FileLeaf]:
        return file_leaves(self.schema)

    @cached_property
    def _by_id(self) -> dict[int, tuple[int, pa.DataType]]:
        """For each field id, the index and type of its column in a row group."""
        fields = ((leaf.number, leaf.field) for leaf in self._leaves)
        return {int(f.metadata[FIELD_ID]): (index, f.type) for index, f in fields if FIELD_ID in (f.metadata or {})}

    def _bounds(self, group: Any, column: Column) -> Bounds:
        kind = column.field.type
        index, stored_as = self._by_id.get(column.id, (None, None))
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
        if ARROW < 18 and not (least and greatest):  # it gives an end that was too long to store as empty
            return None
        try:
            return from_bytes(kind, least), from_bytes(kind, greatest)
        except UnicodeDecodeError:  # cut in the middle of a character
            return None
    if kind.name == "decimal":
        return scaled(least, kind.scale), scaled(greatest, kind.scale)
    return (least, greatest) if least <= greatest else None  # NaN bounds nothing
