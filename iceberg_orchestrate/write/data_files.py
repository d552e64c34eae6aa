"""From a stream of rows to data files: partitioned, sorted, and rolled at the target size on disk."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from urllib.parse import quote_plus

import numpy as np
import pyarrow as pa

from ..commit.scratch import Scratch
from ..errors import UnsupportedFeature
from ..kernels.arrays import values_of
from ..kernels.row_keys import partitions_of, transformed
from ..spec.arrow_types import arrow_schema
from ..spec.ignored_properties import unmet_demands
from ..spec.manifests import DataFile
from ..spec.metadata import TableMetadata
from ..spec.partitioning import Partition
from ..spec.transforms import VOID
from ..spec.types import LINEAGE_FIELDS, Field
from ..storage.chunks import pieces
from ..storage.data_locations import data_location
from ..storage.parallel import cpu_count, in_parallel
from ..storage.parquet_columns import positive_property
from ..storage.parquet_writer import ParquetFormat, write_parquet
from ..storage.state import TableState
from .ordering import Ordering, Sorted
from .shuffle import Shuffle

logger = logging.getLogger(__name__)

MEMORY_PROPERTY = "orchestrate.write.memory-bytes"
TARGET_SIZE_PROPERTY = "write.target-file-size-bytes"

_CORES_PER_FILE = 2
_TURNS_PER_THREAD = 32
_FOLDER_NAME_LIMIT = 200  # file systems allow 255 bytes; readers take partition values from manifests, not paths


def target_file_bytes(metadata: TableMetadata) -> int:
    return positive_property(metadata, TARGET_SIZE_PROPERTY, 512 << 20)


def memory_budget(metadata: TableMetadata) -> int:
    return positive_property(metadata, MEMORY_PROPERTY, 256 << 20)


def rewritten_fields(metadata: TableMetadata) -> tuple[Field, ...]:
    """The columns that a row takes along when it moves to another file."""
    lineage = LINEAGE_FIELDS if metadata.format_version > 2 else ()
    if taken := next((f.name for f in lineage if f.name in metadata.schema.names), None):
        raise UnsupportedFeature(
            f"Rows cannot be rewritten while the table has a column {taken!r}, since format 3 keeps their lineage "
            "under that name. Rename it with table.rename_column()."
        )
    return metadata.schema.fields + lineage


def require_writable_spec(metadata: TableMetadata) -> None:
    """Refuse if a row's partition cannot be worked out."""
    metadata.spec.require_known_transforms()
    for f in metadata.spec.fields:
        if f.transform != VOID and f.source_id not in metadata.schema.by_id:
            raise UnsupportedFeature(
                f"The source column of partition field {f.name!r} was dropped. Call set_partitioning()."
            )


@dataclass(frozen=True)
class Layout:
    """How one write lays out its files, always under the table's current spec."""

    state: TableState
    scratch: Scratch
    fields: tuple[Field, ...]
    form: ParquetFormat
    ordering: Ordering | None
    sort_order_id: int
    target_bytes: int
    memory_bytes: int
    threads: int
    write_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    @staticmethod
    def of(state: TableState, scratch: Scratch, fields: tuple[Field, ...] | None = None) -> Layout:
        metadata = state.metadata
        require_writable_spec(metadata)
        for message in unmet_demands(metadata):
            warn_once(metadata.uuid, f"{state.name}: {message}")
        fields = fields or metadata.schema.fields
        ordering = Sorted.of(metadata.sort_order, metadata.schema)
        return Layout(
            state,
            scratch,
            fields,
            ParquetFormat.of(metadata, fields),
            ordering,
            metadata.sort_order.id if ordering else 0,
            target_file_bytes(metadata),
            memory_budget(metadata),
            state.storage.data_threads(metadata.location),
        )

    def shared_by(self, workers: int) -> Layout:
        """For each of several writers that run at once."""
        return replace(self, memory_bytes=self.memory_bytes // workers, threads=max(1, self.threads // workers))


def write_files(
    layout: Layout, tables: Iterable[pa.Table], *, partition: Partition | None = None, in_memory: bool = False
) -> list[DataFile]:
    """`partition` says that all rows belong to it. `in_memory` says that the caller already holds them all."""
    files = _write_unflushed(layout, tables, partition, in_memory)
    layout.state.storage.flush((file.path for file in files), layout.state.metadata.location)
    return files


def _write_unflushed(
    layout: Layout, tables: Iterable[pa.Table], partition: Partition | None, in_memory: bool
) -> list[DataFile]:
    spec = layout.state.metadata.spec
    if spec.unpartitioned:
        partition = (None,) * len(spec.fields)
    if partition is not None and layout.ordering is None:
        return _write_shares(layout, partition, list(tables)) if in_memory else _roll(layout, partition, tables)

    def split(rows: pa.Table) -> list[tuple[Partition, pa.Table]]:
        return _split(layout.state.metadata, rows) if partition is None else [(partition, rows)]

    with contextlib.closing(Shuffle(arrow_schema(layout.fields), layout.ordering, layout.memory_bytes)) as shuffle:
        partitions = shuffle.fill(tables, split, hold_all=in_memory)
        threads = max(1, min(layout.threads, len(partitions)))
        each = layout.shared_by(threads)
        each = replace(each, memory_bytes=layout.memory_bytes) if in_memory else each

        def write(keys: list[Partition]) -> list[DataFile]:
            return [file for key in keys for file in _roll(each, key, shuffle.rows_of(key))]

        # Many partitions go to a thread several at a time: waking a thread costs much of what a tiny file does.
        step = max(1, len(partitions) // (threads * _TURNS_PER_THREAD))
        turns = [partitions[start : start + step] for start in range(0, len(partitions), step)]
        return [file for files in in_parallel(write, turns, threads) for file in files]


def _write_shares(layout: Layout, partition: Partition, tables: list[pa.Table]) -> list[DataFile]:
    """One file keeps only so many cores busy, so rows that are enough for several large files are written as such."""
    size = sum(rows.nbytes for rows in tables)
    shares = min(cpu_count() // _CORES_PER_FILE, size // layout.target_bytes)
    if shares < 2:
        return _roll(layout, partition, tables)
    whole = pa.concat_tables(tables)
    step = math.ceil(whole.num_rows / shares)
    slices = [whole.slice(start, step) for start in range(0, whole.num_rows, step)]
    each = replace(layout, threads=max(1, layout.threads // shares))
    return [
        file for files in in_parallel(lambda rows: _roll(each, partition, [rows]), slices, shares) for file in files
    ]


def partition_keys(metadata: TableMetadata, rows: pa.Table) -> list[pa.Array]:
    """Each row's value for each field of the current spec."""
    keys = []
    for f in metadata.spec.fields:
        if f.transform == VOID:
            keys.append(pa.nulls(rows.num_rows, pa.int32()))
        else:
            column = metadata.schema.by_id[f.source_id]
            keys.append(transformed(values_of(rows, column), f.transform, column.primitive))
    return keys


def _split(metadata: TableMetadata, rows: pa.Table) -> list[tuple[Partition, pa.Table]]:
    codes, partitions = partitions_of(partition_keys(metadata, rows))
    if np.any(codes[1:] < codes[:-1]):
        # NumPy sorts 16-bit numbers by radix, in linear time.
        rows = rows.take(np.argsort(codes.astype(np.uint16) if len(partitions) < 2**16 else codes, kind="stable"))
    counts = np.bincount(codes).tolist()
    starts = itertools.accumulate(counts, initial=0)
    return [(key, rows.slice(start, count)) for key, start, count in zip(partitions, starts, counts, strict=False)]


def _roll(layout: Layout, partition: Partition, tables: Iterable[pa.Table]) -> list[DataFile]:
    metadata = layout.state.metadata
    # A row group is no larger on disk than in memory, so a file ends within a quarter of its target.
    configured = positive_property(metadata, "write.parquet.row-group-size-bytes", 128 << 20)
    group_bytes = max(min(configured, layout.target_bytes // 4, layout.memory_bytes // 2), 1 << 12)
    groups = pieces(tables, group_bytes, positive_property(metadata, "write.parquet.row-group-limit", 1 << 20))
    values = metadata.describe_partition(metadata.spec.id, partition)
    folders = [f"{quote_plus(name)}={quote_plus(text)}"[:_FOLDER_NAME_LIMIT] for name, text in values.items()]
    storage, full_at, threads = layout.state.storage, layout.target_bytes * 9 // 10, min(layout.threads, cpu_count())
    files = []
    while first := list(itertools.islice(groups, 1)):
        name = f"00000-0-{layout.write_id}-{next(layout.numbers):05d}.parquet"
        location = layout.scratch.add(data_location(metadata, name, folders))
        rest = itertools.chain(map(list.pop, [first]), groups)  # popped, so that it is freed once written
        file = write_parquet(storage, location, layout.form, rest, full_at, metadata.spec.id, partition, threads)
        files.append(file._replace(sort_order_id=layout.sort_order_id))
    return files


@lru_cache(maxsize=256)
def warn_once(_table_uuid: str | None, message: str) -> None:
    """Once for each table in a process, since every attempt and every file of a write comes to the same point."""
    logger.warning("%s", message)
