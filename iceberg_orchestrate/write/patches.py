"""Whatever users pass as data, as Arrow tables, together with the values that it does not give."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import InvalidArgument, SchemaMismatch
from ..files.batches import FileBatches, absent_from
from ..kernels.arrays import Absent
from ..kernels.common_types import common_schema
from ..kernels.pandas_index import PandasIndex, range_column, warn_of_dropped_index
from ..scan.rows import Rows
from ..spec.arrow_types import arrow_schema, require_distinct_names, require_known_meaning
from ..spec.types import Schema, Struct
from ..storage.chunks import convertible, pieces
from .frames import arrow_column, pandas_columns, require_exportable, require_true_export
from .objects import Target, by_key, name_of, note_absent
from .python_kinds import is_instance

logger = logging.getLogger("iceberg_orchestrate")

_ROWS_PER_TABLE = 50_000
_PIECE_BYTES = 16 << 20
_Warn = Callable[[str | None], None]  # of a dropped index, by its name: once for each write


@dataclass(frozen=True)
class Patch:
    """A column or a struct's field that `rows` lacks is given by no row.

    `absent` has, for the path of one that `rows` does have, the rows that do not give it. Their value is null.
    """

    rows: pa.Table
    absent: Mapping[tuple[str, ...], npt.NDArray[np.bool_]] = field(default_factory=dict)

    def cut(self, parts: Iterable[pa.Table]) -> Iterator[Patch]:
        """`parts` are consecutive slices of the rows, from the first on."""
        start = 0
        for rows in parts:
            end = start + rows.num_rows
            yield Patch(rows, {path: mask[start:end] for path, mask in self.absent.items()})
            start = end

    def in_pieces(self) -> Iterator[Patch]:
        """Of a size that can be copied without thought. None is empty."""
        return self.cut(pieces([self.rows], _PIECE_BYTES) if self.rows.num_columns else ())

    def without(self, columns: Collection[str]) -> Patch:
        if not (dropped := [name for name in self.rows.column_names if name in columns]):
            return self
        absent = {path: mask for path, mask in self.absent.items() if path[0] not in dropped}
        return Patch(self.rows.drop_columns(dropped), absent)


def patches_of(
    data: Any, schema: Schema | None = None, timezone: str | None = None, *, with_absent: bool = True
) -> Iterator[Patch]:
    """An empty input with known columns gives one empty table.

    `schema` is the table's, if it exists. It and `timezone` settle what Python values leave open, such as whether a
    dict is a map; the rows still have to be conformed. Without `with_absent`, that is left empty, which is quicker.
    """
    top = Target((), Struct(schema.fields) if schema else None, timezone, absent={} if with_absent else None)
    whole = _patches(data, top, cache(partial(warn_of_dropped_index, "The data")))
    patches = (part for patch in whole for part in _in_parts(_checked(patch, top)))
    if isinstance(data, list | tuple) and is_in_memory(data):
        held = list(patches)
        if len(schemas := list(dict.fromkeys(patch.rows.schema for patch in held if patch.rows.num_rows))) > 1:
            yield Patch(_no_rows(reduce(common_schema, schemas)))  # first, so that all parts type a new column
        patches = (patch for patch in held)
    yield from patches


def is_in_memory(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return all(issubclass(cls, Mapping) for cls in set(map(type, data))) or all(map(is_in_memory, data))
    frames = is_instance(data, "pandas", "DataFrame") or is_instance(data, "polars", "DataFrame")
    return frames or isinstance(data, pa.Table | pa.RecordBatch | Mapping | Patch)


def _patches(data: Any, top: Target, warn: _Warn) -> Iterator[Patch]:
    if isinstance(data, Patch):
        yield data
    elif isinstance(data, pa.Table):
        yield Patch(_with_pandas_index(data, top, warn, is_whole=True))
    elif isinstance(data, pa.RecordBatch):
        yield Patch(_with_pandas_index(pa.Table.from_batches([data]), top, warn, is_whole=False), absent_from(data))
    elif isinstance(data, FileBatches):
        table = arrow_schema(top.type.fields) if isinstance(top.type, Struct) else None
        for batch, absent in data.for_write(table, with_absent=top.absent is not None):
            yield Patch(pa.Table.from_batches([batch]), absent)
    elif is_instance(data, "pandas", "DataFrame"):
        columns, loses_index = pandas_columns(data)
        if loses_index:
            warn(None)
        yield _from_columns(columns, _fresh(top))
    elif is_instance(data, "polars", "LazyFrame"):
        yield from _patches(data.collect(), top, warn)
    elif is_instance(data, "polars", "DataFrame"):
        yield _from_columns([(series.name, series) for series in data.get_columns()], _fresh(top))
    elif is_instance(data, "duckdb", "DuckDBPyRelation"):
        require_exportable(data)
        kinds = data.types
        for rows in _from_stream(data):
            require_true_export(rows, kinds)
            yield Patch(rows)
    elif is_instance(data, "ray.data", "Dataset"):
        raise InvalidArgument(
            "A Ray Dataset is written by its workers. Wrap it: iceberg_orchestrate.ray.on_workers(data)."
        )
    elif hasattr(data, "__arrow_c_stream__"):
        yield from (Patch(_with_pandas_index(rows, top, warn, is_whole=False)) for rows in _from_stream(data))
    elif isinstance(data, Mapping) and all(_is_column(values) for values in data.values()):
        _warn_of_unaligned(data)
        yield _from_columns(list(data.items()), _fresh(top))
    elif isinstance(data, Mapping):
        name = next(name for name, values in data.items() if not _is_column(values))
        raise InvalidArgument(
            f"A dict is taken as columns, and {name!r} is not a list of values. Make it one; or, if the dict is one "
            "row, put it in a list."
        )
    elif isinstance(data, list | tuple) and set(map(type, data)) == {dict}:
        yield _from_records(data, _fresh(top))
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes):
        size = None if isinstance(data, list | tuple) else _ROWS_PER_TABLE
        for are_records, items in itertools.groupby(data, key=lambda item: isinstance(item, Mapping)):
            if are_records:
                while records := [dict(item) for item in itertools.islice(items, size)]:  # a generator may reuse one
                    yield _from_records(records, _fresh(top))
            else:
                for item in items:
                    yield from _patches(item, top, warn)
    elif hasattr(data, "_keeps_position"):
        raise InvalidArgument(
            f"A {type(data).__name__} has to be all of a write's data. Give it by itself, not in a list."
        )
    else:
        raise InvalidArgument(
            f"A {type(data).__name__} cannot be written to a table. Give an Arrow table or reader, a pandas or Polars "
            "frame, a DuckDB relation, a list of dicts, or an iterator of those."
        )


def _checked(patch: Patch, top: Target) -> Patch:
    """Also makes room in a new column for a uint64 that a long would not hold."""
    rows = patch.rows
    require_distinct_names(rows.column_names)
    for number, column in enumerate(rows.schema):
        require_known_meaning(column)
        is_new_uint64 = column.type == pa.uint64() and top.member(column.name).type is None
        if is_new_uint64 and (pc.max(rows.column(number)).as_py() or 0) >= 2**63:
            wide = column.with_type(pa.decimal128(20))
            rows = rows.set_column(number, wide, rows.column(number).cast(wide.type))
    return Patch(rows, patch.absent)


def _in_parts(patch: Patch) -> Iterator[Patch]:
    return patch.cut(convertible(patch.rows))


def _no_rows(schema: pa.Schema) -> pa.Table:
    return pa.Table.from_arrays([pa.nulls(0, f.type) for f in schema], schema=schema)


def _fresh(top: Target) -> Target:
    absent: Absent | None = None if top.absent is None else {}
    return replace(top, absent=absent)


def _warn_of_unaligned(columns: Mapping[Any, Any]) -> None:
    indexes = [(name, values.index) for name, values in columns.items() if is_instance(values, "pandas", "Series")]
    if other := next((name for name, index in indexes[1:] if not index.equals(indexes[0][1])), None):
        logger.warning(
            "The columns %r and %r are pandas Series with different indexes, and are paired by position. To pair "
            "them by index, pass a DataFrame of them.",
            indexes[0][0],
            other,
        )


def _is_column(values: Any) -> bool:
    has_length = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
    return has_length and not isinstance(values, str | bytes | bytearray | Mapping)


def _from_stream(data: Any) -> Iterator[pa.Table]:
    # Through the C interface an error would lose its type, so our own and Arrow's readers are read directly.
    reader = data.to_batches() if isinstance(data, Rows) else data
    try:
        reader = reader if isinstance(reader, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(reader)
    except pa.ArrowInvalid:
        raise InvalidArgument(f"A {type(data).__name__} is one column, not a table. Put it in a frame.") from None
    empty = True
    for batch in reader:
        empty = False
        yield pa.Table.from_batches([batch])
    if empty:
        yield _no_rows(reader.schema)


def _with_pandas_index(rows: pa.Table, top: Target, warn: _Warn, *, is_whole: bool) -> pa.Table:
    """Arrow data that came from pandas, perhaps by way of a file. A batch does not say where in a range it starts."""
    if b"pandas" not in (rows.schema.metadata or {}):
        return rows
    known = [f.name for f in top.type.fields] if isinstance(top.type, Struct) else None
    index = PandasIndex.of(rows.schema, known or ())
    if index.with_data and rows.num_rows:
        warn(None)
    rows = rows.drop_columns(list(index.unnamed)).replace_schema_metadata()
    for name, numbers in index.ranges.items():
        if is_whole and len(numbers) == rows.num_rows and (known is None or name in known):
            logger.warning(
                "The column %r is made from a pandas index that is only a range, and is right only if the rows are "
                "still in pandas' order. To be sure, call reset_index() on the frame.",
                name,
            )
            rows = rows.add_column(0, name, range_column(numbers))
        elif rows.num_rows:
            warn(name)
    return rows


def _from_records(records: Sequence[dict[Any, Any]], top: Target) -> Patch:
    columns = by_key(records)
    if not columns:
        raise SchemaMismatch("The rows are dicts without any key, so there is nothing to write. Give them values.")
    note_absent(records, {key: name_of(key) for key in columns}, top)
    return _from_columns(list(columns.items()), top)


def _from_columns(columns: list[tuple[Any, Any]], top: Target) -> Patch:
    if len({len(values) for _, values in columns}) > 1:
        lengths = ", ".join(f"{name}: {len(values)}" for name, values in columns)
        raise SchemaMismatch(f"The columns differ in length ({lengths}). Give each the same number of values.")
    names = [name_of(key) for key, _ in columns]
    arrays = [arrow_column(values, top.member(name)) for name, (_, values) in zip(names, columns, strict=True)]
    return Patch(pa.Table.from_arrays(arrays, names=names), top.absent or {})
