"""What manifests and manifest lists say, as values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from .partitioning import Partition

DATA, POSITION_DELETES, EQUALITY_DELETES = 0, 1, 2  # a file's content; a manifest's is DATA or DELETES
DELETES = 1
EXISTING, ADDED, DELETED = 0, 1, 2  # an entry's status

FileKey: TypeAlias = tuple[str, int | None]
PartitionKey: TypeAlias = tuple[int, Partition]

STATISTICS = ("column_sizes", "value_counts", "null_counts", "nan_counts", "lower_bounds", "upper_bounds")


@dataclass(slots=True, eq=False)
class Statistics:
    """What a manifest says of a file's columns, by field id. Nothing changes it once it is made."""

    column_sizes: Mapping[int, int] = field(default_factory=dict)
    value_counts: Mapping[int, int] = field(default_factory=dict)
    null_counts: Mapping[int, int] = field(default_factory=dict)
    nan_counts: Mapping[int, int] = field(default_factory=dict)
    lower_bounds: Mapping[int, bytes] = field(default_factory=dict)
    upper_bounds: Mapping[int, bytes] = field(default_factory=dict)

    def maps(self) -> tuple[Mapping[int, Any], ...]:
        return tuple(getattr(self, name) for name in STATISTICS)

    def without_bounds(self) -> Statistics:
        return Statistics(self.column_sizes, self.value_counts, self.null_counts, self.nan_counts)

    # A subclass that reads its maps on demand compares, and travels to other processes, as their values.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Statistics) and self.maps() == other.maps()

    def __reduce__(self) -> tuple[Any, ...]:
        return Statistics, self.maps()


class DataFile(NamedTuple):
    """A data file, a delete file or a deletion vector. A tuple, since scans build them by the ten thousand."""

    path: str
    format: str
    spec_id: int
    partition: Partition
    record_count: int
    size_bytes: int
    content: int = DATA
    statistics: Statistics = Statistics()
    key_metadata: bytes | None = None
    split_offsets: list[int] | None = None
    equality_ids: list[int] | None = None
    sort_order_id: int | None = None
    first_row_id: int | None = None
    referenced_data_file: str | None = None
    content_offset: int | None = None
    content_size: int | None = None

    def __repr__(self) -> str:
        return f"DataFile({self.path!r}, {self.record_count} rows, {self.size_bytes} bytes)"

    @property
    def key(self) -> FileKey:
        """One Puffin file holds many deletion vectors, so the path alone is no identity."""
        return self.path, self.content_offset

    @property
    def partition_key(self) -> PartitionKey:
        return self.spec_id, self.partition

    @property
    def is_deletion_vector(self) -> bool:
        return self.format == "PUFFIN"


class Entry(NamedTuple):
    """Read entries have every number filled in. In an entry to be written, None means "inherit it"."""

    status: int
    snapshot_id: int
    sequence_number: int | None
    file_sequence_number: int | None
    file: DataFile


class FieldSummary(NamedTuple):
    contains_null: bool
    contains_nan: bool | None
    lower_bound: bytes | None
    upper_bound: bytes | None


@dataclass(frozen=True)
class Manifest:
    """A row of a manifest list. In format v1 a count may be None, which means unknown."""

    path: str
    length: int
    spec_id: int
    content: int
    sequence_number: int
    min_sequence_number: int
    snapshot_id: int
    added_files: int | None = None
    existing_files: int | None = None
    deleted_files: int | None = None
    added_rows: int | None = None
    existing_rows: int | None = None
    deleted_rows: int | None = None
    partitions: tuple[FieldSummary, ...] | None = None
    key_metadata: bytes | None = None
    first_row_id: int | None = None
    # Its Avro bytes, by format version: each commit lists most manifests again, unchanged.
    encoded: dict[int, bytes] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def may_have_live_files(self) -> bool:
        return self.added_files != 0 or self.existing_files != 0

    @property
    def live_files(self) -> int:
        return (self.added_files or 0) + (self.existing_files or 0)
