"""Arrow rows as a pandas or Polars frame."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from ..errors import import_extra
from ..spec.arrow_versions import is_uuid


def pandas_frame(table: pa.Table) -> Any:
    """Integers and booleans beside a null get pandas' nullable types, since a float cannot hold every long."""
    pandas = import_extra("pandas", "pandas")
    nullable = {pa.int32(): pandas.Int32Dtype(), pa.int64(): pandas.Int64Dtype(), pa.bool_(): pandas.BooleanDtype()}
    special = {
        name: pandas.Series(column.to_pylist(), dtype=object)  # Arrow would turn the integers inside into floats
        if pa.types.is_nested(column.type)
        else column.to_pandas(types_mapper=nullable.get)
        for name, column in zip(table.column_names, table.columns, strict=True)
        if _nests_null_long(column) or _nests_uuid(column.type) or (column.null_count and column.type in nullable)
    }
    frame = table.drop_columns(list(special)).to_pandas()
    for name, series in special.items():
        frame.insert(table.schema.get_field_index(name), name, series.array)
    return frame


def polars_frame(table: pa.Table) -> Any:
    """A UUID becomes its bytes, which is all that Polars makes of it. Older versions refuse Arrow's type."""
    if "arrow.uuid" in str(pa.struct(table.schema)):
        table = table.cast(pa.schema(map(_uuids_as_bytes, table.schema)))
    return import_extra("polars", "polars").from_arrow(table, rechunk=False)


def _uuids_as_bytes(field: pa.Field) -> pa.Field:
    kind = field.type
    if pa.types.is_map(kind):
        return field.with_type(pa.map_(_uuids_as_bytes(kind.key_field), _uuids_as_bytes(kind.item_field)))
    if pa.types.is_list(kind):
        return field.with_type(pa.list_(_uuids_as_bytes(kind.value_field)))
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct(map(_uuids_as_bytes, kind)))
    return field.with_type(kind.storage_type) if is_uuid(kind) else field


def _nests_uuid(kind: pa.DataType) -> bool:
    """Arrow cannot convert one inside a list."""
    return bool(pa.types.is_nested(kind)) and "arrow.uuid" in str(kind)


def _nests_null_long(column: pa.ChunkedArray) -> bool:
    def holds(array: pa.Array) -> bool:
        if pa.types.is_struct(array.type):
            return any(map(holds, array.flatten()))
        if pa.types.is_nested(array.type):
            return holds(array.values)
        return bool(array.type == pa.int64() and array.null_count)

    return bool(pa.types.is_nested(column.type)) and any(map(holds, column.chunks))
