"""Reading manifest lists and manifests, each at most once while the cache holds it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

from ..errors import CorruptFile
from ..spec.manifests import DATA, DELETED, DataFile, Entry, FieldSummary, Manifest
from ..spec.metadata import Snapshot, TableMetadata
from .avro import Container, open_container
from .cache import Cache
from .file_set import FileSet, StatisticsColumns
from .locations import is_written_once
from .manifest_decoding import Decoded, decode_columns, decode_entries, decoding, file_set, no_files
from .manifest_schemas import manifest_list_schema
from .native_avro import can_decode_natively
from .parallel import cpu_count
from .state import TableState

R = TypeVar("R")

Files: TypeAlias = FileSet | Sequence[Entry]  # a manifest's entries

# Columns pay from this many entries in a manifest, as each call to Arrow has its cost; and from this many files in a
# table, as the first one imports Polars or pandas.
COLUMNS_FROM_ENTRIES, COLUMNS_FROM_FILES = 64, 1500

_LISTS: Cache[Sequence[Manifest]] = Cache(64 << 20)
_FILES: Cache[Files] = Cache(192 << 20)
_STATISTICS: Cache[StatisticsColumns] = Cache(128 << 20)
_WRITTEN: Cache[bytes] = Cache(16 << 20)

# What these take in memory, about.
_BYTES_PER_MANIFEST, _BYTES_PER_ENTRY, _BYTES_PER_STATISTIC = 1200, 1200, 65
_FILES_WORTH_THREADS = 4000


def read_manifest_list(state: TableState, snapshot: Snapshot | None) -> Sequence[Manifest]:
    if snapshot is None:
        return ()
    location = snapshot.manifest_list
    if location is None:
        return [_describe_inline(state, snapshot, path) for path in snapshot.document["manifests"]]
    manifests = _LISTS.get(location)
    if manifests is None:
        container = open_container(state.storage.read(location), location)
        with decoding(location):
            manifests = _manifests(container, snapshot, state.metadata.format_version)
        _require_whole_list(location, snapshot, manifests)
        remember_manifest_list(location, manifests)
    return manifests


def read_files(state: TableState, manifest: Manifest, expect_statistics: bool = False) -> Files:
    """`expect_statistics` only saves time: a FileSet can always decode its statistics later."""
    key = manifest.path, manifest.sequence_number, manifest.snapshot_id, manifest.first_row_id
    files = _FILES.get(key)
    if files is None:
        data, container = _open(state, manifest)
        if not _suits_columns(state.metadata, container):
            files = decode_entries(state.metadata, manifest, container)
            size = sum(_BYTES_PER_ENTRY + _BYTES_PER_STATISTIC * sum(map(len, e.file.statistics.maps())) for e in files)
        else:
            files = _file_set(state.metadata, manifest, data, container, expect_statistics)
            arrays = [*files.columns.values(), *(array for _, array in files.partition_columns)]
            size = len(data) + sum(array.get_total_buffer_size() + _BYTES_PER_ENTRY for array in arrays)
        if is_written_once(manifest.path):
            _FILES.put(key, files, size)
    return files


def read_file_set(state: TableState, manifest: Manifest) -> FileSet:
    """As columns, however few the entries are."""
    data, container = _open(state, manifest)
    return _file_set(state.metadata, manifest, data, container, True) if container.count else no_files(state.metadata)


def read_entries(state: TableState, manifest: Manifest) -> Sequence[Entry]:
    """All of a manifest's entries, with inherited numbers filled in."""
    files = read_files(state, manifest)
    return files.entries() if isinstance(files, FileSet) else files


def for_manifests(state: TableState, function: Callable[[Manifest], R], manifests: Iterable[Manifest]) -> Iterator[R]:
    """`map`, on threads where reading means waiting or there is much to decode."""
    listed = list(manifests)
    is_much = sum(manifest.live_files for manifest in listed) >= _FILES_WORTH_THREADS
    threads = cpu_count() if is_much and can_decode_natively() else 1  # fastavro holds Python's lock
    return state.storage.overlapped(function, listed, state.metadata.location, threads)


def read_all_entries(state: TableState, manifests: Iterable[Manifest]) -> Iterator[tuple[Manifest, Sequence[Entry]]]:
    return for_manifests(state, lambda manifest: (manifest, read_entries(state, manifest)), manifests)


def live_entries(state: TableState, manifests: Iterable[Manifest]) -> Iterator[Entry]:
    for _, entries in read_all_entries(state, (m for m in manifests if m.may_have_live_files)):
        yield from (entry for entry in entries if entry.status != DELETED)


def live_sizes(files: Files) -> Iterable[tuple[str, int]]:
    """The path and the size of each live file."""
    if not isinstance(files, FileSet):
        return [(entry.file.path, entry.file.size_bytes) for entry in files if entry.status != DELETED]
    rows = files.live_rows()
    return zip(files.column("path", rows).to_pylist(), files.column("size_bytes", rows).to_pylist(), strict=True)


def decode_files(metadata: TableMetadata, data: bytes) -> tuple[DataFile, ...]:
    """The reverse of `encode_files`."""
    if not data:
        return ()
    container = open_container(data, "A worker's list of files")
    unlisted = Manifest(container.location, len(data), int(container.header["partition-spec-id"]), DATA, 0, 0, 0)
    return tuple(entry.file for entry in decode_entries(metadata, unlisted, container))


def remember_manifest_list(location: str, manifests: Sequence[Manifest]) -> None:
    if is_written_once(location):
        _LISTS.put(location, manifests, _BYTES_PER_MANIFEST * len(manifests))


def remember_manifest(path: str, data: bytes) -> None:
    """A new manifest as it was written, whichever manifest list comes to name it."""
    _WRITTEN.put(path, data, len(data))


def _open(state: TableState, manifest: Manifest) -> tuple[bytes, Container]:
    data = _WRITTEN.get(manifest.path) or state.storage.read(manifest.path)
    container = open_container(data, manifest.path)
    counts = (manifest.added_files, manifest.existing_files, manifest.deleted_files)
    with decoding(manifest.path):
        if None not in counts and container.count < sum(filter(None, counts)):
            raise ValueError(f"it has {container.count} entries, fewer than its manifest list says")
    return data, container


def _suits_columns(metadata: TableMetadata, container: Container) -> bool:
    if container.count < COLUMNS_FROM_ENTRIES:
        return False
    head = metadata.head()
    files = max(container.count, head.count("total-data-files") if head else 0)
    return files >= COLUMNS_FROM_FILES or sys.modules.get("polars") is not None


def _file_set(
    metadata: TableMetadata, manifest: Manifest, data: bytes, container: Container, with_statistics: bool
) -> FileSet:
    """It keeps the manifest's bytes: an expiry may have deleted the file by the time that statistics are needed."""
    natively = _suits_columns(metadata, container)
    decoded = _decode(container, with_statistics, natively)
    return file_set(metadata, manifest, decoded, partial(_statistics, manifest.path, data, natively))


def _statistics(path: str, data: bytes, natively: bool) -> StatisticsColumns:
    found = _STATISTICS.get(path) or _decode(open_container(data, path), True, natively).statistics
    assert found is not None
    return found


def _decode(container: Container, with_statistics: bool, natively: bool) -> Decoded:
    decoded = decode_columns(container, with_statistics, natively)
    if decoded.statistics and is_written_once(container.location):
        _STATISTICS.put(container.location, decoded.statistics, sum(m.nbytes for m in decoded.statistics.values()))
    return decoded


def _require_whole_list(location: str, snapshot: Snapshot, manifests: Sequence[Manifest]) -> None:
    """An Avro file that is cut right after its header is valid and empty. It must not read as an empty table."""
    if not manifests and snapshot.count("total-data-files") > 0:
        raise CorruptFile(f"{location} lists no manifest, though its snapshot has files. Restore it, or roll back.")


def _manifests(container: Container, snapshot: Snapshot, version: int) -> list[Manifest]:
    """The rows of a list that we wrote go into the next one as they are."""
    if container.header.get("avro.schema", "").encode() != manifest_list_schema(version).text:
        return [_manifest(record, snapshot) for record in container.records()]
    manifests = []
    for record, encoded in container.records_with_bytes():
        manifests.append(_manifest(record, snapshot))
        manifests[-1].encoded[version] = encoded
    return manifests


def _manifest(record: Any, snapshot: Snapshot) -> Manifest:
    get = record.get
    summaries = get("507")
    return Manifest(
        path=record["500"],
        length=record["501"],
        spec_id=record["502"],
        content=get("517") or DATA,
        sequence_number=get("515") or 0,
        min_sequence_number=get("516") or 0,
        snapshot_id=get("503") or snapshot.id,
        added_files=get("504"),
        existing_files=get("505"),
        deleted_files=get("506"),
        added_rows=get("512"),
        existing_rows=get("513"),
        deleted_rows=get("514"),
        partitions=None if summaries is None else tuple(map(_field_summary, summaries)),
        key_metadata=get("519"),
        first_row_id=get("520"),
    )


def _field_summary(record: Any) -> FieldSummary:
    return FieldSummary(record["509"], record.get("518"), record["510"], record["511"])


def _describe_inline(state: TableState, snapshot: Snapshot, path: str) -> Manifest:
    """Format v1 may name manifests in the snapshot itself, and say nothing about them."""
    data = state.storage.read(path)
    header = open_container(data, path).header
    return Manifest(
        path, len(data), int(header.get("partition-spec-id", state.metadata.spec.id)), DATA, 0, 0, snapshot.id
    )
