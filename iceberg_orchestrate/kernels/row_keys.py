"""Grouping, matching and ordering rows by columns, without a Python loop over rows. Null equals null here."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from ..spec.partitioning import Partition
from ..spec.transforms import CALENDAR_UNITS, Transform
from ..spec.types import Primitive
from ..spec.values import NAN, ticks_per_day
from .arrays import Indices, single, stored, unnest


def dense_codes(columns: Sequence[pa.Array]) -> tuple[Indices, int]:
    """A number from zero for each row, equal for equal rows, and how many there are. Nested columns work too."""
    codes, count = _column_codes(columns[0])
    for column in columns[1:]:
        more, width = _column_codes(column)
        codes, count = _column_codes(pa.array(codes * width + more))
    return codes, count


def _column_codes(column: pa.Array) -> tuple[Indices, int]:
    array = stored(column)
    if pa.types.is_null(array.type):
        return np.zeros(len(array), np.int64), min(len(array), 1)
    if pa.types.is_struct(array.type):
        return dense_codes([array.is_null(), *array.flatten()])
    if pa.types.is_nested(array.type):
        # A list's element codes, read as bytes, identify the list.
        offsets, members = unnest(array)
        buffers = [None, pa.py_buffer(offsets.astype(np.int64) * 8), pa.py_buffer(dense_codes(members)[0])]
        return dense_codes([array.is_null(), pa.Array.from_buffers(pa.large_binary(), len(array), buffers)])
    encoded = pc.dictionary_encode(array, null_encoding="encode")
    return encoded.indices.to_numpy().astype(np.int64), len(encoded.dictionary)


def differing(old: pa.Table, new: pa.Table) -> npt.NDArray[np.bool_]:
    """For each row, whether the two tables differ there. Floats are compared by their bits."""
    differs = np.zeros(old.num_rows, bool)
    for before, after in zip(old.columns, new.columns, strict=True):
        if differs.all():
            break
        if pa.types.is_nested(before.type) or pa.types.is_null(before.type) or pa.types.is_floating(before.type):
            codes, _ = dense_codes([single(pa.chunked_array(before.chunks + after.chunks))])
            differs |= codes[: old.num_rows] != codes[old.num_rows :]
        else:
            one, other = stored(before), stored(after)
            unequal = pc.coalesce(pc.not_equal(one, other), pc.xor(one.is_null(), other.is_null()))
            differs |= unequal.to_numpy(zero_copy_only=False)
    return differs


def first_rows(codes: Indices, count: int) -> Indices:
    """For each code, the first row that has it."""
    first = np.empty(count, np.int64)
    first[codes[::-1]] = np.arange(len(codes) - 1, -1, -1)
    return first


class KeyIndex:
    """Finds, for rows of one table, the first row of another with the same key: a hash join on primitive columns."""

    def __init__(self, keys: Sequence[pa.Array]) -> None:
        self._steps: list[tuple[pa.Array, pa.Array]] = []
        codes = np.zeros(len(keys[0]), np.int64)
        for key in keys:
            values = pc.dictionary_encode(comparable(key), null_encoding="encode")
            pairs = pa.array(codes * len(values.dictionary) + values.indices.to_numpy()).dictionary_encode()
            codes = pairs.indices.to_numpy().astype(np.int64)
            self._steps.append((values.dictionary, pairs.dictionary))
        self._rows = first_rows(codes, len(self._steps[-1][1]))

    @property
    def nbytes(self) -> int:
        return int(self._rows.nbytes + sum(array.nbytes for step in self._steps for array in step))

    def find(self, keys: Sequence[pa.Array]) -> tuple[Indices, Indices]:
        """The rows of `keys` that match, and the indexed row that each one matches."""
        rows = np.arange(len(keys[0]))
        codes = np.zeros(len(rows), np.int64)
        for key, (values, pairs) in zip(keys, self._steps, strict=True):
            candidates = comparable(key if len(rows) == len(key) else key.take(rows))
            hit, code = _lookup(candidates, values)
            paired, codes = _lookup(pa.array(codes[hit] * len(values) + code), pairs)
            rows = rows[hit][paired]
        return rows, self._rows[codes]


def _lookup(values: pa.Array, among: pa.Array) -> tuple[Indices, Indices]:
    found = pc.index_in(values, value_set=among).fill_null(-1).to_numpy()
    hit = np.flatnonzero(found >= 0)
    return hit, found[hit].astype(np.int64)


def comparable(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Hashing sees bits, so make -0.0 and 0.0 one value, and all NaNs another."""
    array = stored(column)
    if not pa.types.is_floating(array.type):
        return array
    return pc.if_else(pc.is_nan(array), pa.scalar(NAN, array.type), pc.add(array, pa.scalar(0, array.type)))


def transformed(values: pa.Array, transform: Transform, source: Primitive) -> pa.Array:
    """`Transform.apply` on a whole column of stored values."""
    if transform.name == "identity":
        return values
    if transform.name == "void":
        return pa.nulls(len(values), pa.int32())
    if pa.types.is_integer(values.type):
        nulls = values.is_null().to_numpy(zero_copy_only=False) if values.null_count else None
        return pa.array(_transform_integers(values.fill_null(0).to_numpy(), transform, source), mask=nulls)
    if transform.name == "truncate" and source.name != "decimal":
        return (pc.utf8_slice_codeunits if source.name == "string" else pc.binary_slice)(values, 0, transform.size)
    distinct = values.dictionary_encode()
    kind = pa.int32() if transform.name == "bucket" else pa.decimal256(76, source.scale)
    return pa.array([transform.apply(source, v) for v in distinct.dictionary.to_pylist()], kind).take(distinct.indices)


def _transform_integers(numbers: Indices, transform: Transform, source: Primitive) -> Indices:
    if transform.name == "truncate":
        return numbers - numbers % transform.size
    wide = numbers.astype(np.int64, copy=False)
    if transform.name == "bucket":
        return _hash_longs(wide // 1000 if source.name.endswith("_ns") else wide) % transform.size
    if transform.name == "hour":
        return wide // (ticks_per_day(source) // 24)
    days = wide // ticks_per_day(source)
    if transform.name == "day":
        return days
    return days.view("datetime64[D]").astype(CALENDAR_UNITS[transform.name]).view(np.int64)


def _hash_longs(numbers: Indices) -> Indices:
    """Murmur3 (x86, 32 bits, seed 0) of each number's eight bytes, less the sign bit. mmh3 takes one value a call."""
    state = np.zeros(len(numbers), np.uint32)
    for word in (numbers.astype(np.uint32), (numbers >> 32).astype(np.uint32)):
        word *= np.uint32(0xCC9E2D51)
        state ^= ((word << 15) | (word >> 17)) * np.uint32(0x1B873593)
        state = ((state << 13) | (state >> 19)) * np.uint32(5) + np.uint32(0xE6546B64)
    state ^= np.uint32(8)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ (state >> shift)) * np.uint32(factor)
    return ((state ^ (state >> 16)) & np.uint32(0x7FFFFFFF)).astype(np.int64)


def partitions_of(columns: Sequence[pa.Array]) -> tuple[Indices, list[Partition]]:
    """The distinct tuples in transformed columns, and for each row the index of its tuple."""
    columns = [comparable(column) for column in columns]
    codes, count = dense_codes(columns)
    first = first_rows(codes, count)
    values = ([v if v == v else NAN for v in column.take(first).to_pylist()] for column in columns)
    return codes, list(zip(*values, strict=True))


def sort_indices(keys: Sequence[tuple[pa.Array, bool, bool]]) -> pa.Array:
    """A stable order by (values, descending, nulls first) keys, with NaN above every number as in Iceberg."""
    columns: list[tuple[pa.Array, bool]] = []
    for values, descending, nulls_first in keys:
        if values.null_count and nulls_first:
            columns.append((values.is_null(), True))
        if descending and pa.types.is_floating(values.type):
            columns.append((pc.is_nan(values), True))
        columns.append((values, descending))
    table = pa.table({str(index): values for index, (values, _) in enumerate(columns)})
    order = [(str(index), "descending" if down else "ascending") for index, (_, down) in enumerate(columns)]
    return pc.sort_indices(table, sort_keys=order).view(pa.int64())  # NumPy 1 computes with unsigned ones as floats
