"""Small operations on Arrow columns that readers and writers share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from ..spec.arrow_types import arrow_children, arrow_type, is_list, member_names
from ..spec.types import Column, Field, List, Map, Primitive, Struct, Type
from ..spec.values import from_json
from .sizes import elements_of, fits_one_array, list_lengths

Indices = npt.NDArray[np.int64]
Absent = dict[tuple[str, ...], npt.NDArray[np.bool_]]  # for a column's path, the rows that do not give its value

_LARGE = {pa.string().id: pa.large_string(), pa.binary().id: pa.large_binary()}


def single(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array. Text or bytes beyond the reach of 32-bit offsets come back in Arrow's large type."""
    if isinstance(column, pa.Array):
        return column
    if column.num_chunks == 1:
        return column.chunk(0)
    if column.type.id in _LARGE and not fits_one_array(column):
        column = column.cast(_LARGE[column.type.id])
    return pa.concat_arrays(column.chunks) if column.num_chunks else pa.nulls(0, column.type)


def stored_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    return (pa.int32() if kind.bit_width == 32 else pa.int64()) if pa.types.is_temporal(kind) else kind


def stored(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The column's values in stored form: times as integers, UUIDs as bytes."""
    array = single(column)
    if isinstance(array, pa.ExtensionArray):
        return array.storage
    return array.view(stored_type(array.type)) if pa.types.is_temporal(array.type) else array


def from_stored(values: Sequence[Any], of: Primitive) -> pa.Array:
    return as_type(pa.array(values, stored_type(arrow_type(of))), arrow_type(of))


def as_type(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """The reverse of `stored`."""
    return pa.ExtensionArray.from_storage(kind, array) if isinstance(kind, pa.BaseExtensionType) else array.view(kind)


def values_of(rows: pa.Table, column: Column) -> pa.Array:
    """A column's stored values. A struct's field is null where the struct is."""
    array = rows.column(column.path[0])
    for name in column.path[1:]:
        array = pc.struct_field(array, [array.type.get_field_index(name)])
    return stored(array)


def marked(positions: Indices, length: int) -> npt.NDArray[np.bool_]:
    """A mask that is true at these positions."""
    mask = np.zeros(length, np.bool_)
    mask[positions] = True
    return mask


def numpy_view(array: pa.Array) -> npt.NDArray[Any]:
    """The integers of an array, in place, with any value under a null.

    Arrow's own conversions import pandas where it is installed, which takes longer than most plans do.
    """
    kind = np.dtype(f"i{array.type.bit_width // 8}")
    return np.frombuffer(array.buffers()[1] or b"", kind, array.offset + len(array))[array.offset :]


def arrow_view(numbers: Indices, valid: npt.NDArray[np.bool_] | None = None) -> pa.Array:
    """The reverse of `numpy_view`."""
    bits = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(
        pa.int64(), len(numbers), [bits, pa.py_buffer(np.ascontiguousarray(numbers, np.int64))]
    )


def validity(array: pa.Array) -> npt.NDArray[np.bool_]:
    """A mask that is true where the array is not null."""
    return numpy_view(array.is_valid().cast(pa.int8())).view(np.bool_)


def repeated(one: pa.Array, length: int) -> pa.Array:
    return one.take(np.zeros(length, np.int32))


def default_array(of: Type, default: Any, length: int, kind_of_default: str) -> pa.Array:
    """A column that holds a default, given in JSON form; or nulls, if there is none."""
    if default is None:
        return pa.nulls(length, arrow_type(of))
    return repeated(_from_json([default], of, kind_of_default), length)


def with_default(values: pa.Array, field: Field, lacking: npt.NDArray[np.bool_]) -> pa.Array:
    """The values, which have the field's type, with its write default where they are lacking."""
    both = pa.concat_arrays([values, default_array(field.type, field.write_default, 1, "write-default")])
    return both.take(np.where(lacking, len(values), np.arange(len(values))))


def _from_json(values: list[Any], of: Type, kind_of_default: str) -> pa.Array:
    if isinstance(of, Primitive):
        return from_stored([None if value is None else from_json(of, value) for value in values], of)
    nulls = pa.array([value is None for value in values], pa.bool_())
    if isinstance(of, Struct):
        members = [
            _from_json(
                [(v or {}).get(str(f.id), f.extras.get(kind_of_default)) for v in values], f.type, kind_of_default
            )
            for f in of.fields
        ]
        return nested(of, members, None, nulls)
    parts = (
        [[v or [] for v in values]]
        if isinstance(of, List)
        else [[(v or {}).get(part, []) for v in values] for part in ("keys", "values")]
    )
    members = [
        _from_json([item for items in part for item in items], f.type, kind_of_default)
        for f, part in zip(of.fields, parts, strict=True)
    ]
    return nested(of, members, np.cumsum([0, *map(len, parts[0])]), nulls)


def unnest(array: pa.Array) -> tuple[Indices, list[pa.Array]]:
    """A list or map column as offsets from zero, and its elements (or keys and values) without those under nulls."""
    if pa.types.is_map(array.type):
        entries = pa.struct([array.type.key_field, array.type.item_field])
        offsets, (pairs,) = unnest(array.view(pa.list_(pa.field("entries", entries, False))))
        return offsets, list(pairs.flatten())
    return np.concatenate([[0], np.cumsum(list_lengths(array))]), [elements_of(array)]


def nested(of: Type | pa.DataType, members: Sequence[pa.Array], offsets: Indices | None, nulls: pa.Array) -> pa.Array:
    """Put a struct, list or map column together again."""
    kind = arrow_type(of) if isinstance(of, Primitive | Struct | List | Map) else of
    mask = nulls if nulls.true_count else None
    if offsets is None:
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=mask)
    if not pa.types.is_map(kind):
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), *members, type=kind, mask=mask)
    # An old Arrow takes no mask for a map. A null offset means the same, since no entry lies under a null.
    is_null = None if mask is None else np.append(mask.to_numpy(zero_copy_only=False), False)
    return pa.MapArray.from_arrays(pa.array(offsets, pa.int32(), mask=is_null), *members, type=kind)


def cast_by_name(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """A cast in which structs may gain fields or change their order, which an old Arrow's own refuses."""
    if array.type == kind:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if pa.types.is_struct(kind) and pa.types.is_struct(array.type):
        given = dict(zip(member_names(array.type), array.flatten(), strict=True))
        members = [cast_by_name(given.get(f.name, pa.nulls(len(array))), f.type) for f in kind]
        return nested(kind, members, None, array.is_null())
    if (pa.types.is_list(kind) and is_list(array.type)) or (pa.types.is_map(kind) and pa.types.is_map(array.type)):
        offsets, parts = unnest(array)
        members = [cast_by_name(part, f.type) for part, f in zip(parts, arrow_children(kind), strict=True)]
        return nested(kind, members, offsets, array.is_null())
    return array.cast(kind)


def table_of(columns: Sequence[pa.Array | pa.ChunkedArray], schema: pa.Schema, length: int) -> pa.Table:
    """Unlike Table.from_arrays, this keeps the row count when there are no columns."""
    if not columns:
        return pa.table([pa.nulls(length)], names=["rows"]).select([])
    return pa.Table.from_arrays(columns, schema=schema)
