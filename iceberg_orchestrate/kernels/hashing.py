"""A 64-bit hash of each row, the same in every process. It spreads rows over buckets, and is never stored."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from .arrays import Indices, unnest
from .row_keys import comparable

Hashes = npt.NDArray[np.uint64]

_STEP_ITEMS = 1 << 16  # that are hashed at once, since each takes several words meanwhile
_SHORT_BYTES = 48  # beyond this, a call for each value is quicker than arithmetic on each byte


def row_hashes(columns: Sequence[pa.Array]) -> Hashes:
    """Equal for rows that are equal, as `KeyIndex` or `dense_codes` see them. The columns may be of any type."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = _mixed(hashes * np.uint64(31) + _column_hashes(comparable(column)))
    return hashes


def _mixed(numbers: Hashes) -> Hashes:
    """The last step of SplitMix64, after which every bit depends on every other."""
    numbers = (numbers ^ (numbers >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))


_WEIGHTS = _mixed(np.arange(1, 4097, dtype=np.uint64)) | np.uint64(1)


def _column_hashes(array: pa.Array) -> Hashes:
    if array.null_count == len(array):
        return np.zeros(len(array), np.uint64)
    if not array.null_count:
        return _value_hashes(array)
    hashes = np.zeros(len(array), np.uint64)
    hashes[array.is_valid().to_numpy(zero_copy_only=False)] = _value_hashes(array.drop_null())
    return hashes


def _value_hashes(array: pa.Array) -> Hashes:
    kind, types = array.type, pa.types
    if types.is_struct(kind):
        return row_hashes(array.flatten()) if kind.num_fields else np.ones(len(array), np.uint64)
    if types.is_nested(kind):
        offsets, members = unnest(array)
        return _sequence_hashes(row_hashes(members), offsets)
    if types.is_floating(kind):
        return np.asarray(array.cast(pa.float64()).to_numpy().view(np.uint64))
    if types.is_integer(kind) or types.is_boolean(kind):
        return np.asarray(array.cast(pa.int64()).to_numpy().view(np.uint64))
    if types.is_decimal(kind) or types.is_fixed_size_binary(kind):
        offsets = (np.arange(len(array) + 1) + array.offset) * kind.byte_width
        return _sequence_hashes(np.frombuffer(array.buffers()[1], np.uint8), offsets)
    array = pc.cast(array, pa.large_binary())
    offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)
    data, is_long = memoryview(array.buffers()[2] or b""), np.diff(offsets) > _SHORT_BYTES
    if not is_long.any():
        return _sequence_hashes(np.frombuffer(data, np.uint8), offsets)
    hashes = np.empty(len(array), np.uint64)
    hashes[~is_long] = _column_hashes(array.filter(pa.array(~is_long)))
    spans = zip(offsets[:-1][is_long].tolist(), offsets[1:][is_long].tolist(), strict=True)
    hashes[is_long] = [(end - start) << 32 | zlib.crc32(data[start:end]) for start, end in spans]
    return hashes


def _sequence_hashes(items: npt.NDArray[np.uint8] | Hashes, offsets: Indices) -> Hashes:
    """For each stretch of items, their sum, with each weighted by its place."""
    hashes, first = np.diff(offsets).astype(np.uint64), 0
    while first < len(hashes):
        last = max(first + 1, int(np.searchsorted(offsets, offsets[first] + _STEP_ITEMS, side="right")) - 1)
        ends = offsets[first : last + 1] - offsets[first]
        places = np.arange(ends[-1]) - np.repeat(ends[:-1], np.diff(ends))
        sums = np.zeros(ends[-1] + 1, np.uint64)
        np.cumsum(items[offsets[first] : offsets[last]] * _WEIGHTS[places & (len(_WEIGHTS) - 1)], out=sums[1:])
        hashes[first:last] += np.diff(sums[ends])
        first = last
    return hashes
