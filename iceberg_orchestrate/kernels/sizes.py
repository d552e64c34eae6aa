"""What rows take in memory once decoded, and how many of them fit in a given size."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from ..spec.arrow_types import arrow_children, is_bytes, is_list, is_text, plain_type

# Text, bytes and lists have 32-bit offsets. Rows of this size can be made one array, with room to spare.
ONE_ARRAY_BYTES = 1 << 30

_VIEWS = (pa.string_view().id, pa.binary_view().id)
_SHARING = (pa.dictionary(pa.int8(), pa.int8()).id, pa.run_end_encoded(pa.int32(), pa.int8()).id, *_VIEWS)


def decoded_size(rows: pa.Table | pa.RecordBatch) -> int:
    return sum(map(column_size, rows.columns)) if any(map(shares_values, rows.schema.types)) else int(rows.nbytes)


def column_size(column: pa.Array | pa.ChunkedArray) -> int:
    """With each value counted as often as it occurs."""
    kind = column.type
    if not shares_values(kind):
        return int(column.nbytes)
    if isinstance(column, pa.ChunkedArray):
        return sum(map(column_size, column.chunks))
    if members := members_of(column):
        return 4 * len(column) + sum(map(column_size, members))
    if pa.types.is_run_end_encoded(kind):  # at most
        return len(column) * int(pc.max(value_sizes(column.values)).as_py() or 1)
    sizes = value_sizes(column.dictionary).take(column.indices) if pa.types.is_dictionary(kind) else value_sizes(column)
    return int(pc.sum(sizes, min_count=0).as_py())


def shares_values(kind: pa.DataType) -> bool:
    """Whether many rows may point to the same bytes, as in a dictionary. Then Arrow's own sizes say too little."""
    if isinstance(kind, pa.BaseExtensionType):
        return shares_values(kind.storage_type)
    return kind.id in _SHARING or any(shares_values(child.type) for child in arrow_children(kind))


def value_sizes(array: pa.Array) -> pa.Array:
    """The bytes of each value: exact for text and bytes, and otherwise their mean."""
    if array.type.id in _VIEWS:  # each is four 32-bit numbers, of which the first is the length
        views = np.frombuffer(array.buffers()[1] or b"", np.int32, 4 * len(array), 16 * array.offset)
        return pa.array(views[::4].astype(np.int64) + 4, mask=array.is_null().to_numpy(zero_copy_only=False))
    if is_text(array.type) or is_bytes(array.type):
        return pc.add(pc.binary_length(array), pa.scalar(4, pa.int64()))
    return pa.repeat(column_size(array) // max(len(array), 1) + 1, len(array))


def members_of(array: pa.Array) -> list[pa.Array]:
    """The arrays right inside a nested or extension array, as far as its rows reach."""
    if isinstance(array, pa.ExtensionArray):
        return [array.storage]
    if pa.types.is_struct(array.type):
        return [array.field(index) for index in range(array.type.num_fields)]
    if pa.types.is_map(array.type):
        first, last = (array.offsets[0].as_py(), array.offsets[-1].as_py()) if len(array) else (0, 0)
        return members_of(array.values.slice(first, last - first))
    return [elements_of(array)] if is_list(array.type) else []


def elements_of(lists: pa.Array) -> pa.Array:
    """Where there are none, Arrow's `flatten` builds an empty array, which it cannot do for a struct with a UUID."""
    return lists.values.slice(0, 0) if lists.null_count and not list_lengths(lists).any() else lists.flatten()


def list_lengths(lists: pa.Array) -> npt.NDArray[np.int64]:
    """A null has none."""
    is_view = isinstance(lists, pa.ListViewArray | pa.LargeListViewArray)  # which an old Arrow cannot measure
    sizes = pc.if_else(lists.is_valid(), lists.sizes, None) if is_view else pc.list_value_length(lists)
    return np.asarray(sizes.fill_null(0), np.int64)


def leaf_arrays(array: pa.Array) -> list[pa.Array]:
    return [leaf for member in members_of(array) for leaf in leaf_arrays(member)] or [array]


def leaf_fields(field: pa.Field, repeated: bool = False) -> Iterator[tuple[pa.Field, bool]]:
    """In the order of `leaf_arrays` and of a Parquet file's columns, each with whether it lies in a list or map."""
    kind = plain_type(field.type)
    if not kind.num_fields:
        yield field, repeated
        return
    for child in arrow_children(kind):
        yield from leaf_fields(child, repeated or not pa.types.is_struct(kind))


def fits_one_array(column: pa.ChunkedArray) -> bool:
    """Whether its chunks can be joined, as `take` does too. A list of booleans has eight elements in a byte."""
    size = column.nbytes
    return size < ONE_ARRAY_BYTES // 8 or (
        size < 2**31 - 1
        and all(sum(map(len, leaf)) < 2**31 - 1 for leaf in zip(*map(leaf_arrays, column.chunks), strict=True))
    )


def fitting(size_of: Callable[[int], float], room: float, guess: int, most: int) -> int:
    """How many first rows fill `room` to within a sixteenth, given the size of any number of them. It may be none."""
    fits, too_many, count = 0, most + 1, max(1, min(guess, most))
    while too_many - fits > 1:
        size = size_of(count)
        if abs(size - room) <= room / 16:
            return count
        fits, too_many = (count, too_many) if size < room else (fits, count)
        count = min(2 * count, (fits + too_many) // 2)
    return fits


def slices(rows: pa.Table, size_bytes: int) -> Iterator[pa.Table]:
    """Parts of about this decoded size at most, unless one row is more. No row is copied."""
    start, count = 0, rows.num_rows

    def size_of(length: int) -> int:
        return decoded_size(rows.slice(start, length))

    while start < rows.num_rows:
        count = max(1, fitting(size_of, size_bytes, count, rows.num_rows - start))
        yield rows.slice(start, count)
        start += count
