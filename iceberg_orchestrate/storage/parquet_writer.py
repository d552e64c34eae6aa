"""Writing Parquet data files, with field ids."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import ConfigurationError, did_you_mean
from ..kernels.arrays import nested, numpy_view, unnest, values_of
from ..kernels.sizes import slices
from ..spec.arrow_types import arrow_children, arrow_schema
from ..spec.arrow_versions import ARROW, PAGE_ROW_LIMIT_FROM, newer_arrow_needed
from ..spec.column_properties import DICTIONARY, STATISTICS
from ..spec.manifests import DataFile
from ..spec.metadata import TableMetadata
from ..spec.partitioning import Partition
from ..spec.types import OPAQUE, Field
from .batches import rows_within
from .files import Storage
from .parquet_annotations import AnnotatingSink, lacks_annotation
from .parquet_columns import BloomFilter, bloom_filters, path_in_file, positive_property
from .parquet_metrics import Leaf, Metrics, leaves_of
from .parquet_threads import ThreadedWriter, suits_threads

_CODECS = {"zstd": "zstd", "gzip": "gzip", "snappy": "snappy", "brotli": "brotli", "lz4_raw": "lz4", "lz4": "lz4"}
_CODECS |= {"uncompressed": "none"}
_TINY_FILE_ROWS, _FEW_ROWS, _SMALL_FILE_ROWS, _SAMPLE_ROWS = 128, 8192, 250_000, 4096
_FEW_BYTES, _SAMPLE_BYTES = 2 << 20, 8 << 20
_FOOTER_BYTES_PER_CHUNK = 100
# Arrow sees whether a page or a dictionary is full only after this many values, and a reader holds a page whole.
_VALUES_PER_CHECK = 256


@dataclass(frozen=True)
class ParquetFormat:
    """All that is the same for the files of one write."""

    schema: pa.Schema
    leaves: tuple[Leaf, ...]
    options: dict[str, Any]
    bloom_filters: tuple[BloomFilter, ...]
    has_dictionary: dict[int, bool]  # by field id, where a property says
    _dictionaries: dict[tuple[bool, int], list[str]] = field(default_factory=dict)

    @staticmethod
    def of(metadata: TableMetadata, fields: tuple[Field, ...]) -> ParquetFormat:
        leaves = leaves_of(metadata, fields)
        if ARROW < 21 and (newer := next((leaf for leaf in leaves if leaf.kind.name in OPAQUE), None)):
            raise newer_arrow_needed(f"Column {newer.column.name!r} is a {newer.kind.name}", 21)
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
            "store_schema": False,
            "write_page_checksum": True,
        }
        if ARROW >= 17:  # before that a decimal is stored as bytes, which every reader takes too
            options["store_decimal_as_integer"] = True
        if ARROW >= PAGE_ROW_LIMIT_FROM:
            options["max_rows_per_page"] = positive_property(metadata, "write.parquet.page-row-limit", 20_000)
        # Java orders UUIDs as signed numbers, and would skip row groups that hold a match by Parquet's own statistics.
        described = [
            leaf for leaf in leaves if leaf.kind.name != "uuid" and metadata.flag(STATISTICS + leaf.column.name, True)
        ]
        if len(described) < len(leaves):
            options["write_statistics"] = [path_in_file(leaf.column) for leaf in described]
        keys = {leaf.id: DICTIONARY + leaf.column.name for leaf in leaves}
        stated = {number: metadata.flag(key, True) for number, key in keys.items() if key in metadata.properties}
        return ParquetFormat(
            arrow_schema(fields, for_file=True), leaves, options, bloom_filters(metadata, leaves), stated
        )

    @cached_property
    def has_required_member(self) -> bool:
        return any(map(_has_required_member, self.schema.types))

    @cached_property
    def unannotated(self) -> list[Field]:
        return [leaf.column.field for leaf in self.leaves if lacks_annotation(leaf.column.field)]

    def dictionary_columns(self, rows: pa.Table) -> list[str]:
        """Arrow keeps a dictionary even where it only adds time and bytes. A sample decides, once for each size."""
        count = rows.num_rows
        # Within one page, the codec finds most repeats by itself.
        is_one_page = count < _FEW_ROWS and (rows.get_total_buffer_size() < _FEW_BYTES or rows.nbytes < _FEW_BYTES)
        size_class = is_one_page, count.bit_length() // 2 if count < _SMALL_FILE_ROWS else -1
        if size_class not in self._dictionaries:
            is_tiny = is_one_page and count < _TINY_FILE_ROWS
            most_distinct = 0.15 if is_one_page else 0.9 if count < _SMALL_FILE_ROWS else 1  # they may yet repeat
            sample = rows if is_tiny else next(slices(rows.slice(0, _SAMPLE_ROWS), _SAMPLE_BYTES))

            def gets_one(leaf: Leaf) -> bool:
                if leaf.id in self.has_dictionary or is_tiny:
                    return self.has_dictionary.get(leaf.id, False)
                return not leaf.measured or _suits_dictionary(values_of(sample, leaf.column), most_distinct)

            self._dictionaries[size_class] = [path_in_file(leaf.column) for leaf in self.leaves if gets_one(leaf)]
        return self._dictionaries[size_class]


def write_parquet(
    storage: Storage,
    location: str,
    form: ParquetFormat,
    row_groups: Iterator[pa.Table],
    full_at_bytes: int,
    spec_id: int,
    partition: Partition,
    threads: int = 1,
) -> DataFile:
    """Write row groups until they run out or the file is full on disk. There is at least one."""
    footers: list[Any] = []
    metrics, first = Metrics(form.leaves), [next(row_groups)]
    row_bytes = first[0].nbytes // first[0].num_rows if first[0].get_total_buffer_size() > _SAMPLE_BYTES else 1
    options = form.options | {
        "use_dictionary": form.dictionary_columns(first[0]),
        "write_batch_size": min(_VALUES_PER_CHECK, rows_within(_SAMPLE_BYTES, row_bytes)),
    }
    if form.bloom_filters:  # no later row group is much longer than the first
        options["bloom_filter_options"] = {each.path: each.option(first[0].num_rows) for each in form.bloom_filters}
    is_threaded = threads > 1 and suits_threads(first[0], options)
    new_writer: Any = partial(ThreadedWriter, threads=threads) if is_threaded else pq.ParquetWriter
    with storage.open_output(location) as sink:
        annotated = AnnotatingSink(sink, form.unannotated) if form.unannotated else None
        with storage.failures("write", location):
            writer = new_writer(annotated or sink, form.schema, metadata_collector=footers, **options)
        with writer:
            for count, rows in enumerate(itertools.chain(map(list.pop, [first]), row_groups), 1):  # popped, to be freed
                metrics.add_row_group(rows)
                with storage.failures("write", location):
                    writer.write_table(_as_written(rows, form), row_group_size=rows.num_rows)
                del rows
                if sink.tell() + count * len(form.leaves) * _FOOTER_BYTES_PER_CHUNK >= full_at_bytes:
                    break
            with storage.failures("write", location), annotated.annotating() if annotated else contextlib.nullcontext():
                writer.close()
        size = sink.tell()
    file = DataFile(location, "PARQUET", spec_id, partition, footers[0].num_rows, size)
    return metrics.describe(file, footers[0])


def _suits_dictionary(sample: pa.Array, most_distinct: float) -> bool:
    distinct = len(sample.unique()) / len(sample)
    if distinct > most_distinct:
        return False
    if distinct < 0.02 or not pa.types.is_integer(sample.type):
        return True
    # Rising ids and times share their high bytes, which the codec sees only in plain values.
    numbers = numpy_view(sample.drop_null())
    return bool((numbers[1:] < numbers[:-1]).any())


def _as_written(rows: pa.Table, form: ParquetFormat) -> pa.Table:
    """Annotate spatial columns, leave out fields of type unknown, and unmark the nulls of required fields.

    A required field is null where its struct is. Nothing is stored for it there, but Arrow 22 to 24 refuses the mark.
    """

    def convert(array: pa.Array, wanted: pa.Field) -> pa.Array:
        kind, unmark = wanted.type, not wanted.nullable and array.null_count
        if array.type == kind and not unmark and not _has_required_member(kind):
            return array
        if isinstance(kind, pa.BaseExtensionType):
            storage = array.storage if isinstance(array, pa.ExtensionArray) else array
            return pa.ExtensionArray.from_storage(kind, convert(storage, wanted.with_type(kind.storage_type)))
        if not (inner := arrow_children(kind)):
            return pa.Array.from_buffers(kind, len(array), [None, *array.buffers()[1:]], 0, array.offset)
        is_struct = pa.types.is_struct(kind)
        offsets, members = (None, [array.field(f.name) for f in inner]) if is_struct else unnest(array)
        nulls = pa.repeat(False, len(array)) if unmark else array.is_null()
        return nested(kind, [convert(m, f) for m, f in zip(members, inner, strict=True)], offsets, nulls)

    schema = form.schema
    if not form.has_required_member and rows.schema.equals(schema):
        return rows
    columns = [pa.chunked_array([convert(chunk, f) for chunk in rows.column(f.name).chunks], f.type) for f in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def _has_required_member(kind: pa.DataType) -> bool:
    return any(
        (pa.types.is_struct(kind) and not f.nullable) or _has_required_member(f.type) for f in arrow_children(kind)
    )
