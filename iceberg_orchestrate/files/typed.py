"""Parquet, ORC and Avro, whose files state their own types."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import Remedy, SchemaMismatch, UnreadableFile
from ..kernels.pandas_index import PandasIndex, range_column, warn_of_dropped_index
from ..spec.arrow_types import arrow_children, plain_type, require_known_meaning
from ..spec.arrow_versions import ARROW, UUID
from ..storage.avro_reader import avro_blocks, record_batches
from ..storage.orc_batches import orc_batches
from ..storage.parquet_reader import ParquetRows
from .chunks import MAX_NESTING
from .sources import InputFile

TYPED_FORMATS = ("parquet", "orc", "avro")
_AVRO_TYPES = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "string": pa.string(),
    "enum": pa.string(),
}
_AVRO_LOGICAL_TYPES = {
    "date": pa.date32(),
    "time-millis": pa.time64("us"),
    "time-micros": pa.time64("us"),
    **{
        f"{prefix}timestamp-{name}": pa.timestamp(unit, zone)
        for prefix, zone in (("", "UTC"), ("local-", None))
        for name, unit in (("millis", "us"), ("micros", "us"), ("nanos", "ns"))
    },
}


@dataclass(frozen=True)
class TypedFile:
    source: InputFile
    format: str
    schema: pa.Schema
    rows: int | None  # if the footer says
    ranges: Mapping[str, range]  # the columns of `schema` that only the footer has

    @staticmethod
    def of(source: InputFile, format: str, wanted: Container[str]) -> TypedFile:
        """`wanted` is the table's columns."""
        schema, rows = typed_schema(source, format)
        index = PandasIndex.of(schema, wanted)
        fields = [f for f in schema if f.name not in index.unnamed]
        if rows == 0 and b"pandas" in (schema.metadata or {}):  # float64 is what pandas calls a column of nothing
            fields = [f.with_type(pa.null()) if f.type == pa.float64() else f for f in fields]
        # The parts of a partitioned frame all have the range of the whole.
        ranges = {name: numbers for name, numbers in index.ranges.items() if len(numbers) == rows}
        for name in [*[None] * index.with_data, *index.ranges.keys() - ranges.keys()] if rows != 0 else ():
            warn_of_dropped_index(source.name, name)
        return TypedFile(source, format, pa.schema([(name, pa.int64()) for name in ranges] + fields), rows, ranges)

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def names(self) -> list[str]:
        return list(self.schema.names)

    def batches(self) -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in typed_batches(self.source, self.format):
            end = start + batch.num_rows
            for name, numbers in self.ranges.items():
                batch = batch.append_column(name, range_column(numbers[start:end]))
            start = end
            yield batch


def typed_schema(file: InputFile, format: str) -> tuple[pa.Schema, int | None]:
    """The file's columns and, for Parquet, its number of rows."""
    with file.open(seekable=format != "avro") as stream:
        schema, _ = _open(file.name, stream, format)
        footer = pq.read_metadata(stream) if format == "parquet" else None
    if len(set(schema.names)) < len(schema.names):
        raise UnreadableFile(f"{file.name} has two columns of the same name. Rename one.")
    if footer:
        _require_true_reading(file.name, footer)
    try:
        for field in schema:
            require_known_meaning(field)
    except SchemaMismatch as error:
        raise UnreadableFile(f"{file.name}: {error.cause}", _then_write_again(error.remedy)) from None
    return schema, footer.num_rows if footer else None


def _then_write_again(first: Remedy | None) -> Remedy:
    again = "Then write the file again."
    return Remedy(f"{first.template} {again}", *first.parts) if first else Remedy(again)


def _require_true_reading(name: str, footer: pq.FileMetaData) -> None:
    """Refuse the Parquet types that Arrow reads as something else."""
    # Older writers mark every time of day as adjusted to UTC. DuckDB marks those whose offset it has left out.
    marks_offsets = (footer.created_by or "").startswith("DuckDB version")
    for column in footer.schema:
        is_interval = column.converted_type == "INTERVAL"
        if is_interval or (marks_offsets and str(column.logical_type).startswith("Time(isAdjustedToUTC=true")):
            raise _no_such_type(name, column.path, "an interval" if is_interval else "a time of day with a zone")


def _no_such_type(name: str, column: str, what: str) -> UnreadableFile:
    return UnreadableFile(f"{name}, column {column!r}: Iceberg has no type for {what}. Export it as text or a number.")


def typed_batches(file: InputFile, format: str) -> Iterator[pa.RecordBatch]:
    with file.open(seekable=format != "avro") as stream:
        yield from _open(file.name, stream, format)[1]()


def _open(name: str, stream: IO[bytes], format: str) -> tuple[pa.Schema, Callable[[], Iterator[pa.RecordBatch]]]:
    if format == "parquet":
        parquet = ParquetRows(stream)
        if ARROW >= 21:
            return parquet.schema, parquet.batches
        annotations = (column.logical_type.type for column in pq.read_metadata(stream).schema)
        schema = pa.schema([_as_annotated(field, annotations) for field in parquet.schema], parquet.schema.metadata)
        return schema, lambda: (batch if batch.schema == schema else batch.cast(schema) for batch in parquet.batches())
    if format == "orc":
        from pyarrow.orc import ORCFile  # not in every build of pyarrow

        orc = ORCFile(stream)
        return orc.schema, lambda: orc_batches(orc)
    reader = avro_blocks(stream)
    record = _avro_type(name, reader.writer_schema, {}, 0)
    if not pa.types.is_struct(record):
        raise UnreadableFile(f"{name} holds Avro values that are not records, so it has no columns.")

    def batches() -> Iterator[pa.RecordBatch]:
        for records in record_batches(reader):
            if b"uuid" in reader.metadata["avro.schema"].encode():
                records = _uuids_as_text(records)
            yield pa.RecordBatch.from_struct_array(pa.array(records, record))

    return pa.schema(record), batches


def _as_annotated(field: pa.Field, annotations: Iterator[str]) -> pa.Field:
    """An old Arrow reads Parquet's UUID and JSON as bytes. `annotations` has one entry for each leaf, in order."""
    kind = field.type
    if not plain_type(kind).num_fields:
        meant = {("UUID", pa.binary(16).id): UUID, ("JSON", pa.binary().id): pa.string()}
        return field.with_type(meant.get((next(annotations), kind.id), kind))
    before = arrow_children(plain_type(kind))
    inner = [_as_annotated(child, annotations) for child in before]
    if inner == before:
        return field
    return field.with_type(
        pa.struct(inner) if pa.types.is_struct(kind) else pa.map_(*inner) if pa.types.is_map(kind) else pa.list_(*inner)
    )


def _avro_type(name: str, schema: Any, named: dict[str, pa.DataType], depth: int, column: str = "") -> pa.DataType:
    def inner(child: Any, member: str = "") -> pa.DataType:
        return _avro_type(name, child, named, depth + 1, ".".join(filter(None, (column, member))))

    if depth > 2 * MAX_NESTING:
        raise UnreadableFile(f"{name}: types are nested deeper than the limit of {MAX_NESTING} levels.")
    if isinstance(schema, list):
        types = {inner(branch) for branch in schema} - {pa.null()}
        for family in ({pa.int32(), pa.int64()}, {pa.float32(), pa.float64()}):
            types = {max(family, key=lambda member: member.bit_width)} if types == family else types
        if len(types) > 1:
            listed = " and ".join(sorted(map(str, types)))
            raise UnreadableFile(f"{name} has a union of {listed}, which no column can hold. Export it as one type.")
        return types.pop() if types else pa.null()
    if isinstance(schema, str):
        if schema not in _AVRO_TYPES and schema not in named:
            raise UnreadableFile(f"{name}: the type {schema!r} contains itself, which no column can. Flatten it.")
        return (_AVRO_TYPES | named)[schema]
    kind, logical = schema["type"], schema.get("logicalType")
    if logical in ("duration", "big-decimal"):
        raise _no_such_type(name, column, f"Avro's {logical}")
    if logical == "decimal":
        decimal = pa.decimal128 if schema["precision"] <= 38 else pa.decimal256
        result = decimal(schema["precision"], schema.get("scale", 0))
    elif logical in _AVRO_LOGICAL_TYPES:
        result = _AVRO_LOGICAL_TYPES[logical]
    elif kind == "record":
        result = pa.struct([(field["name"], inner(field["type"], field["name"])) for field in schema["fields"]])
    elif kind == "array":
        result = pa.list_(inner(schema["items"]))
    elif kind == "map":
        result = pa.map_(pa.string(), inner(schema["values"]))
    else:
        result = pa.binary(schema["size"]) if kind == "fixed" else inner(kind)
    if "name" in schema:
        named[schema["name"]] = result
    return result


def _uuids_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _uuids_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_uuids_as_text(item) for item in value]
    return str(value) if isinstance(value, uuid.UUID) else value
