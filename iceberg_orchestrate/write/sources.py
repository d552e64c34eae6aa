"""Whatever users pass as data, as a stream of Arrow tables."""

from __future__ import annotations

import itertools
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime
from typing import Any

import pyarrow as pa

from ..commit.loop import Scratch
from ..errors import InvalidArgument, SchemaMismatch
from ..scan.rows import Rows
from ..spec.expressions import TRUE, Expression
from ..spec.manifests import DataFile
from ..spec.types import Field, List, Map, Schema, Struct, Type, walk
from ..storage.state import TableState

_ROWS_PER_TABLE = 50_000
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


class RemoteRows(ABC):
    """Rows that other machines can write into data files themselves. Iterating brings them here instead."""

    within: Expression = TRUE  # a filter that every row has to pass, beside an overwrite's own

    @property
    @abstractmethod
    def schema(self) -> pa.Schema: ...

    @abstractmethod
    def __iter__(self) -> Iterator[pa.Table]: ...

    @abstractmethod
    def write_files(
        self, state: TableState, scratch: Scratch, timezone: str | None, within: Expression
    ) -> list[DataFile]:
        """Uncommitted files, under the schema and spec of `state`."""


def tables_of(data: Any, schema: Schema | None = None) -> Iterator[pa.Table]:
    """An empty input with known columns gives one empty table. `schema` only tells dicts that are maps from structs."""
    if isinstance(data, pa.Table):
        yield data
    elif isinstance(data, pa.RecordBatch):
        yield pa.Table.from_batches([data])
    elif is_instance(data, "pandas", "DataFrame"):
        yield _from_pandas(data, schema)
    elif is_instance(data, "polars", "LazyFrame"):
        yield data.collect().to_arrow()
    elif is_instance(data, "polars", "DataFrame"):
        yield data.to_arrow()
    elif is_instance(data, "ray.data", "Dataset"):
        raise InvalidArgument(
            "A Ray Dataset is written by its workers. Wrap it: iceberg_orchestrate.ray.on_workers(data)."
        )
    elif hasattr(data, "__arrow_c_stream__"):
        yield from _from_stream(data)
    elif isinstance(data, Mapping) and all(_is_column(values) for values in data.values()):
        yield _from_columns(data, schema)
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping):
        for are_rows, items in itertools.groupby(data, key=lambda item: isinstance(item, Mapping)):
            if are_rows:
                while rows := list(itertools.islice(items, _ROWS_PER_TABLE)):
                    names = dict.fromkeys(itertools.chain.from_iterable(rows))  # of all rows, not only the first
                    yield _from_columns({name: [row.get(name) for row in rows] for name in names}, schema)
            else:
                for item in items:
                    yield from tables_of(item, schema)
    else:
        raise InvalidArgument(
            f"A {type(data).__name__} cannot be written to a table. Give an Arrow table or reader, a pandas or Polars "
            "frame, a DuckDB relation, a list of dicts, or an iterator of those."
        )


def is_in_memory(data: Any) -> bool:
    frames = is_instance(data, "pandas", "DataFrame") or is_instance(data, "polars", "DataFrame")
    return frames or isinstance(data, pa.Table | pa.RecordBatch)


def is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing the module: if it is not loaded, the value cannot be one of its classes."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def _is_column(values: Any) -> bool:
    return hasattr(values, "__len__") and not isinstance(values, str | bytes | Mapping)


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
        yield reader.schema.empty_table()


def _from_pandas(frame: Any, schema: Schema | None) -> pa.Table:
    """A named index is data. An unnamed one is only pandas' row numbering."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(level=levels) if levels else frame
    columns = [(str(name), _column(str(name), frame.iloc[:, i], schema)) for i, name in enumerate(frame.columns)]
    return pa.Table.from_arrays([values for _, values in columns], names=[name for name, _ in columns])


def _from_columns(columns: Mapping[str, Any], schema: Schema | None) -> pa.Table:
    if len({len(values) for values in columns.values()}) > 1:
        lengths = ", ".join(f"{name}: {len(values)}" for name, values in columns.items())
        raise SchemaMismatch(f"The columns differ in length ({lengths}). Give each the same number of values.")
    return pa.table({str(name): _column(str(name), values, schema) for name, values in columns.items()})


def _column(name: str, values: Any, schema: Schema | None) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    field = next((f for f in schema.fields if f.name == name), None) if schema else None
    from_pandas = is_instance(values, "pandas", "Series")
    try:
        if isinstance(values, list | tuple) or str(getattr(values, "dtype", "")) == "object":
            return _from_objects(list(values), field, from_pandas)
        return pa.array(values, from_pandas=from_pandas)
    except _CONVERSION_ERRORS as error:
        raise SchemaMismatch(
            f"The values of column {name!r} do not share one type: {error}. Convert them to "
            f"{field.type if field else 'one type'} first."
        ) from None


def _from_objects(values: Sequence[Any], field: Field | None, from_pandas: bool) -> pa.Array:
    """Arrow takes the type from the first value, and would quietly bend later ones to it."""
    kinds = set(map(type, values))
    if any(issubclass(kind, datetime) for kind in kinds):
        moments = [value for value in values if isinstance(value, date) and value == value]  # NaT is a datetime too
        if len({(isinstance(v, datetime), getattr(v, "tzinfo", None) is None) for v in moments}) > 1:
            raise ValueError("dates, naive times and times with a zone are mixed")
        if any(getattr(value, "nanosecond", 0) for value in moments):
            return pa.array(
                values, pa.timestamp("ns", "UTC" if getattr(moments[0], "tzinfo", None) else None), from_pandas=True
            )
    if bool in kinds and kinds & {int, float} and any(type(v) in (int, float) and v == v for v in values):
        raise ValueError("booleans and numbers are mixed")
    if uuid.UUID in kinds:
        raw = [value.bytes if isinstance(value, uuid.UUID) else value for value in values]
        return pa.ExtensionArray.from_storage(pa.uuid(), pa.array(raw, pa.binary(16), from_pandas=from_pandas))
    if field and any(isinstance(column.field.type, Map) for column in walk((field,))):
        values = [_maps_as_pairs(value, field.type) for value in values]
    return pa.array(values, from_pandas=from_pandas)


def _maps_as_pairs(value: Any, kind: Type) -> Any:
    """Arrow takes a dict for a struct. Telling it the type instead would convert the values without our checks."""
    if isinstance(kind, Struct) and isinstance(value, Mapping):
        types = {f.name: f.type for f in kind.fields}
        return {name: _maps_as_pairs(item, types[name]) if name in types else item for name, item in value.items()}
    if isinstance(kind, List) and _is_column(value):
        return [_maps_as_pairs(item, kind.fields[0].type) for item in value]
    if isinstance(kind, Map) and (isinstance(value, Mapping) or _is_column(value)):
        pairs = value.items() if isinstance(value, Mapping) else value
        pairs = (pair.values() if isinstance(pair, Mapping) else pair for pair in pairs)
        return [
            {f.name: _maps_as_pairs(item, f.type) for f, item in zip(kind.fields, pair, strict=True)} for pair in pairs
        ]
    return value
