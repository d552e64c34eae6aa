"""Writing Parquet data files, with field ids and the statistics that manifests carry."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..errors import ConfigurationError, did_you_mean
from ..spec.arrays import nested, single, unnest, values_of
from ..spec.arrow_types import arrow_children, arrow_schema
from ..spec.manifests import DataFile
from ..spec.metadata import TableMetadata
from ..spec.partitioning import Partition
from ..spec.transforms import after_prefix
from ..spec.types import FLOATS, OPAQUE, Column, Field, List, Map, Primitive, walk
from ..spec.values import to_bytes
from .files import Storage
from .parquet_reader import stored_range
from .parquet_variants import VariantSink

_CODECS = {"zstd": "zstd", "gzip": "gzip", "snappy": "snappy", "brotli": "brotli", "lz4_raw": "lz4", "lz4": "lz4"}
_CODECS |= {"uncompressed": "none"}
_NONE, _COUNTS, _FULL = -1, 0, 1 << 30  # metrics modes; any other is the length to truncate bounds to
_FOOTER_BYTES_PER_CHUNK = 100


@dataclass(frozen=True)
class ParquetFormat:
    """All that is the same for the files of one write."""

    schema: pa.Schema
    leaves: tuple[tuple[Column, int], ...]  # in the file's order, each with its metrics mode
    options: dict[str, Any]

    @staticmethod
    def of(metadata: TableMetadata, fields: tuple[Field, ...]) -> ParquetFormat:
        leaves = [c for c in walk(fields) if isinstance(c.field.type, Primitive) and c.primitive.name != "unknown"]
        codec = metadata.properties.get("write.parquet.compression-codec", "zstd").lower()
        if codec not in _CODECS:
            raise ConfigurationError(f"write.parquet.compression-codec is {codec!r}. {did_you_mean(codec, _CODECS)}")
        has_level = "write.parquet.compression-level" in metadata.properties and codec in ("zstd", "gzip", "brotli")
        options: dict[str, Any] = {
            "compression": _CODECS[codec],
            "compression_level": metadata.number("write.parquet.compression-level", 0) if has_level else None,
            "data_page_size": metadata.number("write.parquet.page-size-bytes", 1 << 20),
            "dictionary_pagesize_limit": metadata.number("write.parquet.dict-size-bytes", 1 << 20),
            "data_page_version": "1.0",  # Spark's vectorized reader lacks some encodings of version 2
            "store_decimal_as_integer": True,
            "store_schema": False,
            "write_page_checksum": True,
        }
        # Java orders UUIDs as signed numbers, and would skip row groups that hold a match by Parquet's own statistics.
        if any(column.primitive.name == "uuid" for column in leaves):
            options["write_statistics"] = [_path_in_file(c) for c in leaves if c.primitive.name != "uuid"]
        modes = tuple((column, _metrics_mode(metadata, column, index)) for index, column in enumerate(leaves))
        return ParquetFormat(arrow_schema(fields, for_file=True), modes, options)


class _Chunk(NamedTuple):
    """What a row group holds in one column."""

    nulls: int
    has_values: bool
    range: tuple[Any, Any] | None


def write_parquet(
    storage: Storage,
    location: str,
    form: ParquetFormat,
    row_groups: Iterator[pa.Table],
    full_at_bytes: int,
    spec_id: int,
    partition: Partition,
) -> DataFile:
    """Write row groups until they run out or the file is full on disk. There is at least one."""
    footers: list[Any] = []
    nans: Counter[int] = Counter()
    floats = [column for column, _ in form.leaves if column.primitive.name in FLOATS and not column.repeated]
    uuids: dict[Column, list[_Chunk]] = {c: [] for c, _ in form.leaves if c.primitive.name == "uuid" and not c.repeated}
    variants = [column.field for column, _ in form.leaves if column.primitive.name == "variant"]
    with storage.open_output(location) as sink:
        annotated = VariantSink(sink, variants) if variants else None
        with storage.failures("write", location):
            writer = pq.ParquetWriter(annotated or sink, form.schema, metadata_collector=footers, **form.options)
        with writer:
            for count, rows in enumerate(row_groups, 1):
                nans.update({column.id: pc.is_nan(values_of(rows, column)).true_count for column in floats})
                for column, chunks in uuids.items():
                    chunks.append(_measure(values_of(rows, column)))
                with storage.failures("write", location):
                    writer.write_table(_as_written(rows, form.schema), row_group_size=rows.num_rows)
                del rows
                if sink.tell() + count * len(form.leaves) * _FOOTER_BYTES_PER_CHUNK >= full_at_bytes:
                    break
            with storage.failures("write", location), annotated.annotating() if annotated else contextlib.nullcontext():
                writer.close()
        size = sink.tell()
    file = DataFile(location, "PARQUET", spec_id, partition, footers[0].num_rows, size)
    return _with_metrics(file, footers[0], form, nans, uuids)


def _measure(values: pa.Array) -> _Chunk:
    least, greatest = (end.as_py() for end in pc.min_max(values).values())
    return _Chunk(values.null_count, least is not None, None if least is None else (least, greatest))


def _path_in_file(column: Column) -> str:
    steps: dict[type, str] = {List: ".list", Map: ".key_value"}
    return ".".join(f.name + steps.get(type(f.type), "") for f in column.trail)


def _as_written(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Annotate spatial columns, and leave out fields of type unknown."""

    def convert(array: pa.Array, kind: pa.DataType) -> pa.Array:
        if array.type == kind:
            return array
        if isinstance(kind, pa.BaseExtensionType):
            return pa.ExtensionArray.from_storage(kind, array)
        inner = arrow_children(kind)
        is_struct = pa.types.is_struct(kind)
        offsets, members = (None, [array.field(f.name) for f in inner]) if is_struct else unnest(array)
        return nested(kind, [convert(m, f.type) for m, f in zip(members, inner, strict=True)], offsets, array.is_null())

    if rows.schema.equals(schema):
        return rows
    return pa.Table.from_arrays([convert(single(rows.column(f.name)), f.type) for f in schema], schema=schema)


def _metrics_mode(metadata: TableMetadata, column: Column, index: int) -> int:
    properties = metadata.properties
    inferred = index < metadata.number("write.metadata.metrics.max-inferred-column-defaults", 100)
    default = properties.get("write.metadata.metrics.default", "truncate(16)" if inferred else "none")
    if default in ("none", "counts") and any(f.source_id == column.id for f in metadata.sort_order.fields):
        default = "truncate(16)"
    mode = properties.get(f"write.metadata.metrics.column.{column.name}", default).strip().lower()
    length = mode.removeprefix("truncate(").removesuffix(")")
    if mode.startswith("truncate(") and length.isdecimal() and int(length) > 0:
        return int(length)
    if mode not in ("none", "counts", "full"):
        raise ConfigurationError(
            f"The metrics mode of {column.name!r} is {mode!r}. Use none, counts, truncate(N) or full."
        )
    return {"none": _NONE, "counts": _COUNTS, "full": _FULL}[mode]


def _with_metrics(
    file: DataFile, footer: Any, form: ParquetFormat, nans: Counter[int], uuids: dict[Column, list[_Chunk]]
) -> DataFile:
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    sizes, values, nulls, nan_counts, lower, upper = {}, {}, {}, {}, {}, {}
    indices = itertools.count()
    for column, mode in form.leaves:
        number, kind = column.id, column.primitive
        own = list(itertools.islice(indices, 2 if kind.name == "variant" else 1))
        if mode == _NONE:
            continue
        chunks = [group.column(index) for group in groups for index in own]
        sizes[number] = sum(chunk.total_compressed_size for chunk in chunks)
        statistics = [chunk.statistics for chunk in chunks]
        if kind.name in OPAQUE or column.repeated or (column not in uuids and any(s is None for s in statistics)):
            continue
        held = uuids.get(column) or [_Chunk(s.null_count, s.num_values > 0, stored_range(s, kind)) for s in statistics]
        values[number] = file.record_count
        nulls[number] = sum(chunk.nulls for chunk in held)
        if kind.name in FLOATS:
            nan_counts[number] = nans[number]
        # Parquet leaves out the range of a chunk with a very long value, and then the file has none.
        ranges = [chunk.range for chunk in held if chunk.has_values]
        known = [found for found in ranges if found]
        if mode == _COUNTS or not known or (len(known) < len(ranges) and kind.name not in FLOATS):
            continue
        least, greatest = min(low for low, _ in known), max(high for _, high in known)
        if kind.name in FLOATS:
            least, greatest = least or -0.0, greatest or 0.0
        elif kind.name in ("string", "binary"):
            least, greatest = least[:mode], after_prefix(greatest[:mode]) if len(greatest) > mode else greatest
        elif kind.name == "uuid" and least[0] < 0x80 <= greatest[0]:
            continue  # Java compares UUIDs as signed numbers, and would skip rows by these bounds
        lower[number] = to_bytes(kind, least)
        if greatest is not None:
            upper[number] = to_bytes(kind, greatest)
    firsts = [group.column(0) for group in groups]
    return file._replace(
        column_sizes=sizes,
        value_counts=values,
        null_counts=nulls,
        nan_counts=nan_counts,
        lower_bounds=lower,
        upper_bounds=upper,
        split_offsets=[c.dictionary_page_offset if c.has_dictionary_page else c.data_page_offset for c in firsts],
    )
