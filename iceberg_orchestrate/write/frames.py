"""The columns of pandas, Polars, NumPy and DuckDB as Arrow, where their own export would change a value."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import SchemaMismatch
from ..kernels.arrays import stored, unnest
from ..kernels.common_types import MAX_PRECISION
from ..spec.arrow_types import is_list, require_known_meaning
from .objects import Target, column_of
from .python_kinds import is_instance

# DuckDB exports these as a plain Arrow type that means something else, or not at all.
_DUCKDB_CASTS = {
    "time with time zone": "TIME, in the zone that you want, or to VARCHAR",
    "bit": "VARCHAR",
    "bignum": "DECIMAL(38, 0) or VARCHAR",
    "varint": "DECIMAL(38, 0) or VARCHAR",
    "variant": "JSON",
}
_DUCKDB_NESTED = ("list", "array", "struct", "map")


def arrow_column(values: Any, target: Target) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if is_instance(values, "polars", "Series"):
        return _from_polars(values, target)
    if any(is_instance(values, "pandas", name) for name in ("Series", "Index")):
        target = replace(target, from_pandas=True)
    dtype = getattr(values, "dtype", None)
    if dtype is None:
        return column_of(values if isinstance(values, list | tuple) else list(values), target)
    if not len(values) and str(dtype) in ("object", "float64"):  # what pandas and NumPy call a column of nothing
        return pa.nulls(0)
    of_values = getattr(getattr(dtype, "categories", None), "dtype", dtype)
    if not _arrow_misreads(of_values):
        try:
            return pa.array(values, from_pandas=target.nan_is_null)
        except (pa.ArrowException, TypeError, ValueError):
            pass
    return column_of(values.tolist() if of_values == np.dtype(object) else list(values), target)


def _arrow_misreads(dtype: Any) -> bool:
    """It guesses the type of objects, cuts NumPy's text at a NUL, and takes a step of 10 seconds for one."""
    return isinstance(dtype, np.dtype) and (
        dtype.kind in "OUS" or (dtype.kind == "M" and np.datetime_data(dtype)[1] > 1)
    )


def pandas_columns(frame: Any) -> tuple[list[tuple[Any, Any]], bool]:
    """The columns, with those of a named index; and whether an index that is more than row numbers is left out."""
    index, columns = frame.index, [(name, frame.iloc[:, number]) for number, name in enumerate(frame.columns)]
    named, loses_data = [], False
    for number, name in enumerate(index.names):
        level = index.get_level_values(number)
        if name is None:
            loses_data |= index.nlevels > 1 or level.inferred_type != "integer"
        elif name not in frame.columns:
            named.append((name, level))
        else:
            as_index = sys.modules["pandas"].Index
            loses_data |= not any(level.equals(as_index(values)) for own, values in columns if own == name)
    return named + columns, loses_data and len(frame) > 0


def _from_polars(series: Any, target: Target) -> pa.Array | pa.ChunkedArray:
    polars = sys.modules["polars"]
    if _holds_objects(series.dtype):  # whose export is their addresses
        return column_of(series.to_list(), target)
    try:
        exportable = _without_int128(series.dtype)
        rows = (series if exportable == series.dtype else series.cast(exportable)).to_frame().to_arrow()
    except (polars.exceptions.PolarsError, pa.ArrowException):
        raise target.refusal(
            f"is {series.dtype} in Polars, and no Iceberg type holds its values. Cast it to String."
        ) from None
    require_known_meaning(rows.field(0).with_name(target.name))
    return rows.column(0)


def _holds_objects(dtype: Any) -> bool:
    inner = [f.dtype for f in getattr(dtype, "fields", ())] + ([dtype.inner] if hasattr(dtype, "inner") else [])
    return dtype == sys.modules["polars"].Object or any(map(_holds_objects, inner))


def _without_int128(dtype: Any) -> Any:
    polars = sys.modules["polars"]
    if isinstance(dtype, polars.Struct):
        return polars.Struct({f.name: _without_int128(f.dtype) for f in dtype.fields})
    if isinstance(dtype, polars.List):
        return polars.List(_without_int128(dtype.inner))
    if isinstance(dtype, polars.Array):
        return polars.Array(_without_int128(dtype.inner), dtype.size)
    return polars.Decimal(MAX_PRECISION, 0) if str(dtype) in ("Int128", "UInt128") else dtype


def require_exportable(relation: Any) -> None:
    """Refuse the types of a DuckDB relation whose meaning does not reach Arrow."""
    for name, kind in zip(relation.columns, relation.types, strict=True):
        for leaf in _duckdb_leaves(kind):
            if leaf.id in _DUCKDB_CASTS:
                raise SchemaMismatch(
                    f"Column {name!r} holds DuckDB's {leaf}, which Iceberg has no type for. "
                    f"Cast it to {_DUCKDB_CASTS[leaf.id]}."
                )


def require_true_export(rows: pa.Table, kinds: Iterable[Any]) -> None:
    """Refuse the values that DuckDB exports as other values. `kinds` is the relation's types."""
    for name, column, kind in zip(rows.column_names, rows.columns, kinds, strict=True):
        for chunk in column.chunks:
            for values, leaf in zip(_arrow_leaves(chunk), _duckdb_leaves(kind), strict=True):
                if leaf.id == "uhugeint" and pa.types.is_decimal(values.type) and (pc.min(values).as_py() or 0) < 0:
                    raise SchemaMismatch(
                        f"Column {name!r} holds a UHUGEINT of more than {MAX_PRECISION} digits, which no Iceberg "
                        "number holds. Cast it to VARCHAR."
                    )
                if (pa.types.is_date(values.type) or pa.types.is_timestamp(values.type)) and _has_infinity(values):
                    raise SchemaMismatch(
                        f"Column {name!r} holds DuckDB's infinity, which Iceberg's dates and timestamps do not have. "
                        "Replace it with NULL, or with a day such as 9999-12-31."
                    )


def _has_infinity(values: pa.Array) -> bool:
    greatest = 2 ** (values.type.bit_width - 1) - 1
    return any(abs(end or 0) == greatest for end in pc.min_max(stored(values)).as_py().values())


def _duckdb_leaves(kind: Any) -> Iterator[Any]:
    if kind.id not in _DUCKDB_NESTED:
        yield kind
    else:
        for _, child in kind.children[:1] if kind.id == "array" else kind.children:  # an array's second is its size
            yield from _duckdb_leaves(child)


def _arrow_leaves(array: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_struct(array.type):
        members = array.flatten()
    elif is_list(array.type) or pa.types.is_map(array.type):
        members = unnest(array)[1]
    else:
        yield array
        return
    for member in members:
        yield from _arrow_leaves(member)
