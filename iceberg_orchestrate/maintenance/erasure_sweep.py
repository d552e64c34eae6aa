"""After an erasure's commit: deleting from storage what holds the rows, and saying what is left.

It needs nothing from the commit, so a second run finishes what a crash interrupted. The table's earlier metadata
files are its journal: they lead to the files that were committed once, which no write under way can need.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import CorruptFile, MissingFile, UnsafeOperation, UnsupportedFeature
from ..spec.manifests import ADDED, DataFile, Entry
from ..spec.metadata import Snapshot, TableMetadata, now_ms
from ..spec.stored_filter import FILTER
from ..storage.avro import open_container
from ..storage.files import FileInfo
from ..storage.locations import local_path, parse_location
from ..storage.manifest_reader import decode_files
from ..storage.metadata_files import data_folder, metadata_folder, read_metadata
from ..storage.state import TableState
from .erasure_traces import Traces
from .flink import spent_manifests, uncommitted_files
from .orphans import other_tables_metadata, unreferenced
from .reachability import every_file, manifests_of, only_reached_by

_UNDER_WAY_MS = 86_400_000  # as in orphan removal: a younger file may belong to a write that has yet to commit
_CONTENT = (".parquet", ".orc", ".puffin", ".stats", ".tmp")
_STATISTICS = ("statistics", "partition-statistics")


@dataclass
class Sweep:
    traces: Traces = field(repr=False)
    dry_run: bool
    deleted: set[str] = field(default_factory=set, repr=False)
    remaining: list[str] = field(default_factory=list, repr=False)

    def expired_files(self, state: TableState, before: TableMetadata) -> None:
        """Each kind of file goes before the kind that leads to it, and only if all of those went."""
        metadata, storage = state.metadata, state.storage
        logged = [entry["metadata-file"] for entry in metadata.entries("metadata-log")]
        versions = dict(
            zip(logged, storage.overlapped(lambda p: _read(state, p), logged, metadata.location), strict=True)
        )
        earlier = [before, *filter(None, versions.values())]
        gone = {s.id: s for version in earlier for s in version.snapshots.values() if s.id not in metadata.snapshots}
        present = storage.overlapped(lambda s: any(map(storage.exists, _roots(s))), gone.values(), metadata.location)
        unswept = [snapshot for snapshot, is_there in zip(gone.values(), present, strict=True) if is_there]
        statistics = {
            key: [e for v in earlier for e in v.entries(key) if e["snapshot-id"] in gone] for key in _STATISTICS
        }
        files = set(only_reached_by(state, unswept, TableMetadata(statistics)) if unswept else ())
        manifests = files.intersection(manifests_of(state, unswept, missing_ok=True))
        lists = files.intersection(snapshot.manifest_list for snapshot in unswept)
        # An expired snapshot's summary may have another column of the rows, and nothing is left to tell that by.
        suspect = gone.keys() if unswept else {s.id for s in gone.values() if _may_have_values(s)}
        outdated = [path for path, version in versions.items() if version and not suspect.isdisjoint(version.snapshots)]
        content = (files - manifests - lists).union(spent_manifests(state, unswept))
        for stage in (content, manifests, lists, outdated):
            if not self._delete(state, stage):
                return

    def strays(self, listed_from: TableState, listing: Sequence[FileInfo], state: TableState) -> None:
        """`state` was loaded after the listing, so whatever was committed before that ended is known to be in use."""
        metadata, now = state.metadata, now_ms()
        used = [
            *every_file(state, missing_ok=self.dry_run),
            f"{metadata_folder(metadata)}/version-hint.text",
            *self.deleted,
        ]
        try:
            strays = unreferenced(state, listing, used)
            foreign = other_tables_metadata(state, strays)
        except UnsafeOperation as refusal:
            self.remaining.append(f"Files that the metadata does not name were not checked. {refusal}")
            return
        awaited = set(map(parse_location, uncommitted_files(listed_from, listing, now)))
        # Data files first, then manifests, then their lists: each kind is judged by what it names.
        ordered = sorted(strays, key=lambda f: (f.location.endswith(".avro"), "/snap-" in f.location, f.location))
        clean, doomed = set(used), []
        for file in (file for file in ordered if file.location not in foreign):
            if (holds := self._holds(state, file, clean)) is False:
                clean.add(file.location)
                continue
            is_old = file.modified_ms is not None and now - file.modified_ms >= _UNDER_WAY_MS
            if (is_old and parse_location(file.location) not in awaited) or _is_superseded(state, file.location):
                doomed.append(file.location)
            else:
                self.remaining.append(
                    f"{file.location} {'holds the values' if holds else 'cannot be checked'}, and may belong to a "
                    "write that is under way."
                )
        self._delete(state, doomed)

    def folders(self, state: TableState, listing: Sequence[FileInfo]) -> None:
        """On a file system a partition's folder outlives its files, and its name is a value."""
        metadata = state.metadata
        if self.dry_run or all(spec.unpartitioned for spec in metadata.specs.values()):
            return
        present = {file.location for file in listing} - self.deleted
        parts = (file.location.rpartition("/") for file in listing)
        checksums = ((folder, name) for folder, _, name in parts if name.startswith(".") and name.endswith(".crc"))
        self._delete(state, [f"{f}/{name}" for f, name in checksums if "=" in f and f"{f}/{name[1:-4]}" not in present])
        root = data_folder(metadata)
        for name in state.storage.list_names(root) if local_path(root) else ():
            if "=" in name or name.isdecimal():  # the object storage layout puts hashes above the partitions
                state.storage.remove_empty_folders(f"{root}/{name}")

    def _delete(self, state: TableState, paths: Iterable[str]) -> bool:
        wanted = set(paths)
        failed = [] if self.dry_run else state.storage.delete_all(sorted(wanted))
        self.deleted |= wanted.difference(failed)
        self.remaining += (f"{path} could not be deleted." for path in failed)
        return not failed

    def _holds(self, state: TableState, file: FileInfo, clean: set[str]) -> bool | None:
        """None if that cannot be told, as of half a file."""
        path, metadata, traces = file.location, state.metadata, self.traces
        if traces.path_shows(path):
            return True
        is_metadata = ".metadata.json" in path.rpartition("/")[2]
        if not file.size_bytes or not (is_metadata or path.endswith((*_CONTENT, ".avro"))):
            return False
        try:
            if is_metadata:
                snapshots = read_metadata(state.storage, path).snapshots.values()
                return any(s.id not in metadata.snapshots and _may_have_values(s) for s in snapshots)
            if path.endswith(".parquet"):
                with state.storage.open_input(path, file.size_bytes) as source:
                    return self._rows_hold(state, file, "PARQUET", pq.read_metadata(source).num_rows)
            if path.endswith((".puffin", ".stats")):
                return traces.bytes_show(state.storage.read(path))
            return self._avro_holds(state, file, clean) if path.endswith(".avro") else None
        except MissingFile:
            return False
        except (CorruptFile, UnsupportedFeature, pa.ArrowException, OSError, KeyError, ValueError, TypeError):
            return None

    def _avro_holds(self, state: TableState, file: FileInfo, clean: set[str]) -> bool:
        data, metadata = state.storage.read(file.location), state.metadata
        container = open_container(data, file.location)
        header, records = container.header, container.records()
        if "partition-spec" in header:
            return any(self.traces.entry_shows(metadata, listed) for listed in decode_files(metadata, data))
        if records and "500" in records[0] and "501" in records[0]:  # a manifest list has bounds of partition values
            return any(r["500"] not in clean and any(s["510"] for s in r.get("507") or ()) for r in records)
        return bool(records) and self._rows_hold(state, file, "AVRO", len(records))

    def _rows_hold(self, state: TableState, file: FileInfo, form: str, count: int) -> bool:
        spec = state.metadata.spec
        described = DataFile(file.location, form, spec.id, (None,) * len(spec.fields), count, file.size_bytes)
        return self.traces.stray_holds(state, Entry(ADDED, 0, 0, 0, described))


def _read(state: TableState, location: str) -> TableMetadata | None:
    """An earlier version of this table, unless it is gone. The cache would not know that."""
    with contextlib.suppress(MissingFile):
        if state.storage.exists(location):
            version = read_metadata(state.storage, location)
            return version if version.uuid == state.metadata.uuid else None
    return None


def _may_have_values(snapshot: Snapshot) -> bool:
    return any(key == FILTER or key.startswith("partitions.") for key in snapshot.summary)


def _roots(snapshot: Snapshot) -> list[str]:
    return [snapshot.manifest_list] if snapshot.manifest_list else list(snapshot.document["manifests"])


def _is_superseded(state: TableState, location: str) -> bool:
    """A metadata file can become current only in the place of the version that it was made from."""
    if ".metadata.json" not in location.rpartition("/")[2]:
        return False
    with contextlib.suppress(MissingFile, CorruptFile):
        log = read_metadata(state.storage, location).entries("metadata-log")
        return bool(log) and parse_location(log[-1]["metadata-file"]) != parse_location(state.metadata_location)
    return False
