"""The files that snapshots reach."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from ..errors import MissingFile
from ..spec.manifests import Manifest
from ..spec.metadata import Snapshot, TableMetadata
from ..storage.locations import Location, parse_location
from ..storage.manifest_reader import for_manifests, live_sizes, read_files, read_manifest_list
from ..storage.state import TableState

V = TypeVar("V")


def manifests_of(state: TableState, snapshots: Iterable[Snapshot], missing_ok: bool = False) -> dict[str, Manifest]:
    def read(snapshot: Snapshot) -> Sequence[Manifest]:
        with contextlib.suppress(MissingFile) if missing_ok else contextlib.nullcontext():
            return read_manifest_list(state, snapshot)
        return ()

    return {m.path: m for listed in state.storage.overlapped(read, snapshots, state.metadata.location) for m in listed}


def content_of(state: TableState, manifests: Iterable[Manifest], missing_ok: bool = False) -> dict[str, int]:
    """The live data and delete files, each with its size."""
    return dict(_content(state, manifests, missing_ok))


def _content(state: TableState, manifests: Iterable[Manifest], missing_ok: bool = False) -> Iterator[tuple[str, int]]:
    def read(manifest: Manifest) -> Iterable[tuple[str, int]]:
        with contextlib.suppress(MissingFile) if missing_ok else contextlib.nullcontext():
            return live_sizes(read_files(state, manifest))
        return ()

    return itertools.chain.from_iterable(for_manifests(state, read, (m for m in manifests if m.may_have_live_files)))


def statistics_of(metadata: TableMetadata) -> dict[str, int]:
    entries = metadata.entries("statistics") + metadata.entries("partition-statistics")
    return {entry["statistics-path"]: entry.get("file-size-in-bytes", 0) for entry in entries}


def metadata_files_of(state: TableState) -> list[str]:
    return [state.metadata_location, *(entry["metadata-file"] for entry in state.metadata.entries("metadata-log"))]


def every_file(state: TableState, missing_ok: bool = False) -> list[str]:
    """All that the table's metadata leads to, with the metadata files last."""
    snapshots = state.metadata.snapshots.values()
    manifests = manifests_of(state, snapshots, missing_ok)
    lists = [snapshot.manifest_list for snapshot in snapshots if snapshot.manifest_list]
    content = content_of(state, manifests.values(), missing_ok)
    return [*content, *manifests, *lists, *statistics_of(state.metadata), *metadata_files_of(state)]


def only_reached_by(state: TableState, expired: Sequence[Snapshot], earlier: TableMetadata) -> dict[str, int]:
    """The files, with sizes, that `expired` reach and the snapshots of `state` do not.

    What is gone already is passed over on the expired side. On the retained side any failure raises: a file may be
    deleted only when all that could need it has been read.
    """
    retained = manifests_of(state, state.metadata.snapshots.values())
    dead = _unless_in(manifests_of(state, expired, missing_ok=True), retained)
    content = content_of(state, dead.values(), missing_ok=True)
    if content:
        content = _unless_in(content, (path for path, _ in _content(state, retained.values())))
    kept_lists = [snapshot.manifest_list or "" for snapshot in state.metadata.snapshots.values()]
    lists = _unless_in({s.manifest_list: 0 for s in expired if s.manifest_list}, kept_lists)
    statistics = _unless_in(statistics_of(earlier), statistics_of(state.metadata))
    return content | {path: manifest.length for path, manifest in dead.items()} | lists | statistics


def _unless_in(files: dict[str, V], kept: Iterable[str]) -> dict[str, V]:
    """Two engines may spell one file differently, so those with the same name are compared in parsed form."""
    names = {path.rpartition("/")[2] for path in files}
    needed: set[Location] = {parse_location(path) for path in kept if path.rpartition("/")[2] in names}
    return {path: value for path, value in files.items() if parse_location(path) not in needed}
