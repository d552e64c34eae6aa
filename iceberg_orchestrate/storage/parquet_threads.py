"""Encoding one Parquet file on several cores, which pyarrow's own writer does not do.

Arrow encodes a row group's columns, a few at a time, as files in memory. Their pages are then written one after the
other, under one footer. The result is the file that Arrow would have written by itself, byte for byte.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..spec.arrow_versions import ARROW
from .parallel import in_parallel
from .parquet_footer import MAGIC, Struct, file_ending, list_of, split_file, structs_in

# Field ids in parquet.thrift: of FileMetaData, RowGroup, ColumnChunk and ColumnMetaData.
_NUM_ROWS, _ROW_GROUPS = 3, 4
_COLUMNS, _TOTAL_BYTE_SIZE, _FILE_OFFSET, _TOTAL_COMPRESSED_SIZE, _ORDINAL = 1, 2, 5, 6, 7
_META_DATA = 3
_PAGE_OFFSETS = (9, 10, 11)

_WORTH_THREADS_BYTES = 4 << 20
_SHARES_PER_THREAD = 16


def suits_threads(first: pa.Table, options: Mapping[str, Any]) -> bool:
    """Bloom filters lie outside the pages. So does a copy of each column's metadata, before Arrow 18."""
    is_plain = ARROW >= 18 and "bloom_filter_options" not in options
    is_large = first.get_total_buffer_size() >= _WORTH_THREADS_BYTES and first.nbytes >= _WORTH_THREADS_BYTES
    return is_plain and first.num_columns > 1 and is_large


class ThreadedWriter:
    """What we use of pq.ParquetWriter. Each table becomes one row group."""

    def __init__(
        self, sink: Any, schema: pa.Schema, threads: int, metadata_collector: list[Any], **options: Any
    ) -> None:
        self._sink, self._schema, self._threads, self._options = sink, schema, threads, options
        self._footers = metadata_collector
        self._groups: list[Struct] = []
        self._rows, self._position = 0, len(MAGIC)
        sink.write(MAGIC)

    def __enter__(self) -> ThreadedWriter:
        return self

    def __exit__(self, *_: object) -> None:
        """A file that was not closed is of no use, and holds nothing that must be freed."""

    def write_table(self, rows: pa.Table, row_group_size: int) -> None:
        assert row_group_size == rows.num_rows
        step = -(-rows.num_columns // (self._threads * _SHARES_PER_THREAD))
        shares = [rows.select(range(n, min(n + step, rows.num_columns))) for n in range(0, rows.num_columns, step)]
        # The largest first, or one core would be left alone with it at the end.
        order = sorted(range(len(shares)), key=lambda index: -shares[index].nbytes)
        work = (shares[index] for index in order)
        files = dict(zip(order, in_parallel(self._encode, work, self._threads, ahead=len(order)), strict=True))
        groups, start = [], self._position
        for index in range(len(shares)):
            pages, footer = split_file(files.pop(index))
            (group,) = structs_in(footer, _ROW_GROUPS)
            for chunk in structs_in(group, _COLUMNS):
                for number in _PAGE_OFFSETS:
                    _add(chunk[_META_DATA].content, number, self._position - len(MAGIC))
            self._sink.write(pages)
            self._position += len(pages)
            groups.append(group)
        self._groups.append(_joined(groups, start, len(self._groups)))
        self._rows += rows.num_rows

    def close(self) -> None:
        _, footer = split_file(self._encode(None))
        footer[_ROW_GROUPS] = list_of(self._groups)
        _add(footer, _NUM_ROWS, self._rows)
        ending = file_ending(footer)
        self._footers.append(pq.read_metadata(pa.BufferReader(MAGIC + ending)))
        self._sink.write(ending)

    def _encode(self, rows: pa.Table | None) -> memoryview:
        """Without rows, a file that has only the whole schema."""
        sink = pa.BufferOutputStream()
        schema = self._schema if rows is None else pa.schema(map(self._schema.field, rows.column_names))
        with pq.ParquetWriter(sink, schema, **self._options) as writer:
            if rows is not None:
                writer.write_table(rows, row_group_size=rows.num_rows)
        return memoryview(sink.getvalue()).cast("B")


def _joined(groups: list[Struct], start: int, ordinal: int) -> Struct:
    whole = groups[0]
    whole[_COLUMNS] = list_of(list(itertools.chain.from_iterable(structs_in(group, _COLUMNS) for group in groups)))
    for number in (_TOTAL_BYTE_SIZE, _TOTAL_COMPRESSED_SIZE):
        _add(whole, number, sum(group[number].content for group in groups[1:]))
    _add(whole, _FILE_OFFSET, start - len(MAGIC))
    _add(whole, _ORDINAL, ordinal)
    return whole


def _add(struct: Struct, field_id: int, amount: int) -> None:
    if field_id in struct:
        struct[field_id] = struct[field_id]._replace(content=struct[field_id].content + amount)
