"""What a Parquet row group takes once decoded, and reading it in steps that follow from that.

A footer's sizes are those of the encoded values. They hide a long value that a dictionary or a shared prefix repeats,
the elements of lists, and which of the rows are the large ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ..kernels.sizes import column_size, leaf_arrays, leaf_fields
from ..spec.arrow_types import is_bytes, is_text, plain_type
from ..spec.arrow_versions import ARROW
from .batches import CAUTIOUS_ROWS, SLACK_BYTES, measure_for, rows_within
from .cache import Cache

_OFFSET_BYTES = 4
_GROWTH = 4  # of one read over the last
_OPAQUE_ROWS = 512  # in a read. More than is cautious, since some ordinary files are read this way throughout
_WITHOUT_EXTENSIONS = {"arrow_extensions_enabled": False} if ARROW >= 21 else {}


class FileLeaf(NamedTuple):
    """A column of a row group."""

    number: int
    top: str  # the name of the top-level field that it is part of
    field: pa.Field
    repeated: bool
    width: int  # the bytes of a value; 0 for text and bytes of any length
    is_dictionary: bool  # to Arrow, which then reads only indices. They are cut to size afterwards
    any_size_is_readable: bool  # Arrow starts a new chunk at 2 GiB only in a plain top-level column


class _Uneven(NamedTuple):
    """What a column holds in all, where any of its rows may hold most of that."""

    place: int  # among the columns that are read
    encoded: int  # bytes of text that is stored in full
    elements: int  # of lists
    element_bytes: int


class GroupSize(NamedTuple):
    rows: int
    most: int  # the decoded size is no more than this
    row_bytes: float  # what to expect of a row
    uneven: list[_Uneven]
    uneven_bytes: int
    opaque: bool  # nothing short of decoding bounds the rows


_LEAVES: Cache[list[FileLeaf]] = Cache(8 << 20)  # the many files of a table have few schemas


def file_leaves(schema: pa.Schema) -> list[FileLeaf]:
    key = schema.serialize().to_pybytes()
    if (leaves := _LEAVES.get(key)) is None:
        leaves = _find_leaves(schema)
        _LEAVES.put(key, leaves, len(key) + 400 * len(leaves))
    return leaves


def _find_leaves(schema: pa.Schema) -> list[FileLeaf]:
    leaves: list[FileLeaf] = []
    for top in schema:
        for field, repeated in leaf_fields(top):
            kind, is_dictionary = plain_type(field.type), pa.types.is_dictionary(field.type)
            varies = is_text(kind) or (is_bytes(kind) and not pa.types.is_fixed_size_binary(kind))
            is_small = is_dictionary or pa.types.is_null(kind)
            width = _OFFSET_BYTES if is_small else 0 if varies else max(1, kind.bit_width // 8)
            readable = field is top and (width > 0 or field.type in (pa.string(), pa.binary()))
            leaves.append(FileLeaf(len(leaves), top.name, field, repeated, width, is_dictionary, readable))
    return leaves


def group_size(reopen: Callable[..., Any], index: int, group: Any, leaves: list[FileLeaf], limit: int) -> GroupSize:
    """From the footer, and from dictionaries where the footer cannot show that the group stays within `limit`."""
    rows, most, prefixed, uneven = group.num_rows, 0, 0, []
    allowance = limit // (2 * max(1, sum(not leaf.width for leaf in leaves)))
    for place, leaf in enumerate(leaves):
        if leaf.width and not leaf.repeated:
            most += rows * leaf.width
            continue
        chunk = group.column(leaf.number)
        count, encoded, each = chunk.num_values, 0, leaf.width
        if not leaf.width:
            encoded, encodings, each = chunk.total_uncompressed_size, chunk.encodings, _OFFSET_BYTES
            if "DELTA_BYTE_ARRAY" in encodings:
                prefixed += count * encoded  # no value is longer than all of them encoded
            elif "RLE_DICTIONARY" in encodings or "PLAIN_DICTIONARY" in encodings:
                each = _dictionary_bytes(chunk)
                each = each if count * each <= allowance else _longest_entry(reopen, index, leaf, chunk)
        most += encoded + count * each
        uneven.append(_Uneven(place, encoded, count if leaf.repeated else 0, each))
    uneven_bytes = sum(part.encoded + part.elements * part.element_bytes for part in uneven)
    return GroupSize(rows, most + prefixed, most / rows, uneven, uneven_bytes, prefixed > SLACK_BYTES)


def _dictionary_bytes(chunk: Any) -> int:
    """At most: the chunk less its data pages, which a codec may have made a little larger than they were."""
    start, end = byte_range(chunk)
    data_pages = end - chunk.data_page_offset if start < chunk.data_page_offset else 0
    return int(max(chunk.total_uncompressed_size - data_pages * 7 // 8, _OFFSET_BYTES))


def byte_range(chunk: Any) -> tuple[int, int]:
    has_dictionary = chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < chunk.data_page_offset
    start = chunk.dictionary_page_offset if has_dictionary else chunk.data_page_offset
    return start, start + chunk.total_compressed_size


def _longest_entry(reopen: Callable[..., Any], index: int, leaf: FileLeaf, chunk: Any) -> int:
    """Arrow gives the whole dictionary with the first value that it reads."""
    statistics = chunk.statistics
    if statistics is not None and statistics.has_null_count and statistics.null_count == chunk.num_values:
        return _OFFSET_BYTES
    reader = reopen(read_dictionary=[leaf.number], **_WITHOUT_EXTENSIONS).reader
    for batch in reader.iter_batches(1, [index], [leaf.number], False):
        (values,) = leaf_arrays(batch.column(0))
        if not pa.types.is_dictionary(values.type):
            return int(chunk.total_uncompressed_size)
        if len(values.dictionary):
            return int(pc.max(pc.binary_length(values.dictionary)).as_py()) + _OFFSET_BYTES
        reader.set_batch_size(CAUTIOUS_ROWS)
    return _OFFSET_BYTES


def paced_reads(
    reader: Any, index: int, columns: list[int], size: GroupSize, batch_bytes: int, threads: bool
) -> Iterator[pa.RecordBatch]:
    """Where sizes may be uneven, reads start small, and grow only while their rows account for the totals."""
    full = rows_within(batch_bytes, size.row_bytes)
    watched = size.opaque or size.uneven_bytes > SLACK_BYTES
    step = 1 if size.opaque else min(full, CAUTIOUS_ROWS) if watched else full
    measure = None
    for batch in reader.iter_batches(step, [index], columns, threads and not size.opaque):
        if watched:
            measure = measure or measure_for(batch.schema)
            most = CAUTIOUS_ROWS if _is_misleading(batch, size) else _OPAQUE_ROWS if size.opaque else full
            step = min(step * _GROWTH, rows_within(batch_bytes, measure(batch) / batch.num_rows), most, full)
            reader.set_batch_size(step)
            reader.set_use_threads(threads and step > CAUTIOUS_ROWS * _GROWTH)
        yield batch


def _is_misleading(batch: pa.RecordBatch, size: GroupSize) -> bool:
    """Whether much would be left over if all rows of the group were like these."""
    if size.uneven_bytes <= SLACK_BYTES:
        return False
    arrays = [leaf for column in batch.columns for leaf in leaf_arrays(column)]
    scale, left = size.rows / batch.num_rows, 0.0
    for place, encoded, elements, element_bytes in size.uneven:
        left += max(0, encoded - column_size(arrays[place]) * scale)
        left += max(0, elements - max(len(arrays[place]), batch.num_rows) * scale) * element_bytes
    return left > SLACK_BYTES
