"""The files that came and went between snapshots, from only the manifests that differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..errors import MissingFile
from ..spec.manifests import DATA, EXISTING, Entry, Manifest
from ..spec.metadata import Snapshot
from ..storage.manifest_reader import live_entries, read_all_entries, read_manifest_list
from ..storage.state import TableState


class Difference(NamedTuple):
    gone: list[Entry]
    new: list[Entry]


def data_difference(state: TableState, before: Sequence[Manifest], after: Sequence[Manifest]) -> Difference | None:
    """The live data files that only one side has, for a retry that need not plan everything again.

    None if that is not the whole story: delete files differ too, or may apply to a new file, or an expiry has deleted
    a manifest that would tell.
    """
    shared = {(m.path, m.first_row_id) for m in before} & {(m.path, m.first_row_id) for m in after}

    def own_files(manifests: Sequence[Manifest]) -> dict[object, Entry]:
        entries = live_entries(state, (m for m in reversed(manifests) if (m.path, m.first_row_id) not in shared))
        return {(entry.file.key, entry.file.first_row_id): entry for entry in entries}

    try:
        old, new = own_files(before), own_files(after)
    except MissingFile:
        return None
    found = Difference([old[key] for key in old if key not in new], [new[key] for key in new if key not in old])
    newest_delete = max((m.sequence_number for m in after if m.content != DATA), default=-1)
    if any(entry.file.content != DATA for entry in (*found.gone, *found.new)):
        return None
    return None if any((entry.sequence_number or 0) <= newest_delete for entry in found.new) else found


def changed_entries(state: TableState, snapshots: Sequence[Snapshot]) -> list[list[Entry]]:
    """For each of a branch's snapshots, given oldest first, the files that it added and removed."""
    own = _own_manifests(state, snapshots)
    entries: dict[int, list[Entry]] = {snapshot.id: [] for snapshot in snapshots}
    for manifest, held in read_all_entries(state, (m for snapshot in snapshots for m in own[snapshot.id])):
        writer = manifest.snapshot_id
        entries[writer] += (entry for entry in held if entry.status != EXISTING and entry.snapshot_id == writer)
    return [entries[snapshot.id] for snapshot in snapshots]


def _own_manifests(state: TableState, snapshots: Sequence[Snapshot]) -> dict[int, list[Manifest]]:
    """A manifest list also names what earlier appends wrote, until that is merged. So most lists need no reading."""

    def from_own_list(snapshot: Snapshot) -> tuple[int, list[Manifest]]:
        return snapshot.id, _by_writer(read_manifest_list(state, snapshot))[snapshot.id]

    others = (snapshot for snapshot in snapshots if snapshot.operation != "append")
    own = dict(state.storage.overlapped(from_own_list, others, state.metadata.location))
    listed = _by_writer(())
    for snapshot in reversed(snapshots):
        if snapshot.id not in own:
            if not _hold_whole_append(listed[snapshot.id], snapshot):
                listed = _by_writer(read_manifest_list(state, snapshot))
            own[snapshot.id] = listed[snapshot.id]
    return own


def _by_writer(manifests: Iterable[Manifest]) -> dict[int, list[Manifest]]:
    found = defaultdict(list)
    for manifest in manifests:
        if manifest.added_files != 0 or manifest.deleted_files != 0:
            found[manifest.snapshot_id].append(manifest)
    return found


def _hold_whole_append(manifests: list[Manifest], append: Snapshot) -> bool:
    """Whether these are all of the append's, by its own summary. A count that is missing proves nothing."""
    only_adds = all(m.content == DATA and m.deleted_files == 0 and m.added_files for m in manifests)
    counts = sum(m.added_files or 0 for m in manifests), sum(m.added_rows or 0 for m in manifests)
    return bool(manifests) and only_adds and counts == (append.count("added-data-files"), append.count("added-records"))
