"""What a manifest has to say of a foreign Parquet file: its partition and its statistics.

Both come from its rows, as our scan reads them. A footer may lack statistics, or have them from a writer that ordered
values differently, and it never counts NaNs. Reading also shows that the file is whole.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from ..errors import InvalidRows, SchemaMismatch, UnreadableFile, pass_on_if_interrupt
from ..kernels.arrays import table_of, unnest
from ..kernels.pandas_index import PandasIndex
from ..kernels.row_keys import partitions_of
from ..scan.projection import absent, find_fields, project
from ..spec.arrow_types import arrow_schema
from ..spec.manifests import DataFile
from ..spec.metadata import TableMetadata
from ..spec.name_mapping import NameMapping
from ..spec.partitioning import Partition
from ..spec.transforms import IDENTITY, VOID
from ..spec.types import Column, Field, Primitive, Struct
from ..spec.values import locate, value_range
from ..storage.batches import BATCH_BYTES
from ..storage.parquet_metrics import RowMetrics, leaves_of
from ..storage.parquet_reader import ParquetRows
from ..storage.state import TableState
from ..write.data_files import partition_keys
from .parquet_fit import APPEND_INSTEAD, fitted_columns, needs_value

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_FOLDER_TYPES = ("string", "int", "long", "date", "boolean")  # writers differ in how they spell any other


@dataclass(frozen=True)
class Candidate:
    """A file to add."""

    name: str  # as the user's path led to it, with the folders that may hold partition values
    location: str  # as the table will know it
    size_bytes: int


def survey(state: TableState, mapping: NameMapping, candidate: Candidate) -> DataFile | None:
    """None for a file without rows, which belongs to no partition. Raises if the table cannot take the file."""
    with state.storage.open_input(candidate.location, candidate.size_bytes) as source:
        try:
            rows = ParquetRows(source, prefetch=not isinstance(source, pa.NativeFile))
            return _described(state.metadata, mapping, candidate, rows) if rows.row_count else None
        except (pa.ArrowException, OSError) as error:
            pass_on_if_interrupt(error)
            if isinstance(error, MemoryError):
                raise
            if getattr(error, "errno", None) or isinstance(error, FileNotFoundError):  # storage, not content
                with state.storage.failures("read", candidate.location):
                    raise
            raise UnreadableFile(
                f"{candidate.name} cannot be read as Parquet: {str(error).strip().rstrip('.')}. Nothing was added. "
                "Check that it is whole, or leave it out."
            ) from None


def _described(metadata: TableMetadata, mapping: NameMapping, candidate: Candidate, rows: ParquetRows) -> DataFile:
    name, fields = candidate.name, metadata.schema.fields
    places = fitted_columns(name, rows.footer, rows.schema, metadata.schema, mapping)
    found = find_fields(rows.schema, mapping, {})
    constants = _folder_values(metadata, name, [f for f in fields if f.id not in found])
    _require_no_range_index(name, rows.footer, [f.name for f in fields if f.id not in found])
    _require_partition_columns(metadata, name, {*places, *constants})
    metrics, count = RowMetrics(leaves_of(metadata, fields)), 0
    partitions: dict[Partition, None] = {}
    for _, batch in rows.read(rows.schema.names, None, BATCH_BYTES):
        columns = [
            project(batch.column(found[f.id].index), found[f.id], f, constants)
            if f.id in found
            else absent(f, batch.num_rows, constants)
            for f in fields
        ]
        table = table_of(columns, arrow_schema(fields), batch.num_rows)
        _require_valid(name, table, fields)
        partitions |= dict.fromkeys(_partitions(metadata, table))
        _require_one_partition(metadata, name, list(partitions))
        metrics.add(table)
        count += table.num_rows
    if count != rows.row_count:
        raise pa.ArrowInvalid(f"it holds {count} rows, and its footer says {rows.row_count}")
    file = DataFile(
        candidate.location, "PARQUET", metadata.spec.id, next(iter(partitions)), count, candidate.size_bytes
    )
    return metrics.describe(file, rows.footer, places)


def _require_no_range_index(name: str, footer: Any, lacking: Sequence[str]) -> None:
    """pandas stores an index such as 1, 2, 3 as a note, and not as a column."""
    noted = footer.schema.to_arrow_schema().with_metadata(footer.metadata or {})
    ranges = PandasIndex.of(noted, lacking).ranges if b"pandas" in (footer.metadata or {}) else {}
    if column := next((column for column in lacking if column in ranges), None):
        raise SchemaMismatch(
            f"{name} has {column!r} only as a pandas index, so every reader would see nulls. Nothing was added. Save "
            "the frame again after reset_index()."
        )


def _partitions(metadata: TableMetadata, rows: pa.Table) -> Sequence[Partition]:
    if metadata.spec.unpartitioned:
        return [(None,) * len(metadata.spec.fields)]
    return partitions_of(partition_keys(metadata, rows))[1][:2]


def _require_one_partition(metadata: TableMetadata, name: str, partitions: Sequence[Partition]) -> None:
    if len(partitions) > 1:
        values = (metadata.describe_partition(metadata.spec.id, partition) for partition in partitions[:2])
        shown = " and ".join("/".join(f"{key}={text}" for key, text in each.items()) for each in values)
        raise InvalidRows(
            f"{name} has rows of several partitions, such as {shown}, and a data file belongs to one. Nothing was "
            "added. Append its rows instead, which splits them."
        )


def _require_partition_columns(metadata: TableMetadata, name: str, present: set[int]) -> None:
    for f in metadata.spec.fields:
        if f.transform != VOID and f.source_id not in present:
            column = metadata.schema.by_id[f.source_id].name
            folder = f", or put the file in a folder named {column}=<value>" if f.transform == IDENTITY else ""
            raise SchemaMismatch(
                f"{name} lacks the column {column!r}, which the table is partitioned by. Nothing was added. "
                f"Append its rows with that column{folder}."
            )


def _folder_values(metadata: TableMetadata, name: str, lacking: Sequence[Field]) -> Mapping[int, Any]:
    """By field id, the stored values that Hive-style folders give for columns that the file lacks."""
    folders = (folder.partition("=") for folder in name.split("/")[:-1])
    texts = {unquote(key).lower(): text for key, equals, text in folders if equals}  # Hive writes names in lower case
    identities = {f.source_id for f in metadata.spec.fields if f.transform == IDENTITY}
    values = {}
    for field in lacking:
        if (text := texts.get(field.name.lower())) is None:
            if needs_value(field):
                raise SchemaMismatch(f"{name} lacks the required column {field.name!r}. {APPEND_INSTEAD}")
        elif field.id in identities:
            values[field.id] = _folder_value(name, Column((field,)), text)
        else:
            raise SchemaMismatch(
                f"{name} has {field.name!r} only in a folder's name, where readers would not find it. Nothing was "
                "added. Partition the table by that column, or append the file's rows with it."
            )
    return values


def _folder_value(name: str, column: Column, text: str) -> Any:
    kind = column.primitive
    if text == _HIVE_NULL:
        return None
    try:
        # Some writers spell a null so, and others that very text.
        if kind.name not in _FOLDER_TYPES or text in ("", "null", "NULL"):
            raise ValueError(text)
        plain = unquote(text, errors="strict")
        truth = {"true": True, "false": False}.get(plain.lower())
        value, is_exact = locate(kind, truth if kind.name == "boolean" else plain)
        least, greatest = value_range(kind) or (value, value)
        if not is_exact or not least <= value <= greatest:
            raise ValueError(text)
    except ValueError:
        raise SchemaMismatch(
            f"{name}: the folder's value {text!r} for {column.name!r} cannot be read with certainty as the type "
            f"{kind}. Nothing was added. Rename the folder (a null is {_HIVE_NULL}), or append the file's rows with "
            "that column."
        ) from None
    return value


def _require_valid(name: str, rows: pa.Table, fields: Sequence[Field]) -> None:
    for field, column in zip(fields, rows.columns, strict=True):
        for chunk in column.chunks:
            if path := next(_required_with_nulls(chunk, field, field.name), None):
                raise SchemaMismatch(
                    f"{name} has nulls in the required column {path!r}. Nothing was added. Fill them in, or make the "
                    "column optional."
                )


def _required_with_nulls(array: pa.Array, field: Field, path: str) -> Iterator[str]:
    if field.required and array.null_count:
        yield path
    if isinstance(field.type, Primitive):
        array.validate(full=True)  # Parquet's reader takes text that is not UTF-8, and decimals with too many digits
        return
    members = array.drop_null().flatten() if isinstance(field.type, Struct) else unnest(array)[1]
    for member, inner in zip(members, field.type.fields, strict=True):
        yield from _required_with_nulls(member, inner, f"{path}.{inner.name}")
