"""The writes that were taken off a branch, so that publishing another branch that still has them leaves them out.

Table properties keep them, by their origin. docs/reference.md gives the stored form.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from ..spec.history import ancestry
from ..spec.leases import leases_of
from ..spec.metadata import MAIN, Snapshot, TableMetadata
from ..spec.updates import Update, change_properties
from .staged import is_write, origin_of, origins

_UNDONE = "orchestrate.undone@"
_RESTORES = "orchestrate.restores@"
_PINNED = "orchestrate.pinned@"


def undone_on(metadata: TableMetadata, branch: str) -> set[str]:
    """Main's log also shows the rollbacks of other engines, for as long as their snapshots are kept."""
    history = list(ancestry(metadata, metadata.head(branch)))
    undone, seen = _read(metadata, _UNDONE + branch), {snapshot.id for snapshot in history}
    for entry in metadata.entries("snapshot-log") if branch == MAIN else ():
        past = ancestry(metadata, metadata.snapshots.get(entry["snapshot-id"]))
        for snapshot in itertools.takewhile(lambda s: s.id not in seen, past):
            seen.add(snapshot.id)
            undone |= {origin_of(metadata, snapshot)} if is_write(snapshot) else set()
    return undone and undone - origins(metadata, history)


def kept_out(metadata: TableMetadata, source: str, target: str) -> set[str]:
    """What publishing `source` must not bring back to `target`."""
    return undone_on(metadata, target if target in metadata.refs else MAIN) - _read(metadata, _RESTORES + source)


def record_undone(metadata: TableMetadata, branch: str, dropped: Iterable[Snapshot]) -> list[Update]:
    """Only what another branch or tag holds can come back by accident, so only that is kept."""
    others = metadata.refs.keys() - leases_of(metadata).keys() - {branch}
    held = origins(metadata, (s for name in others for s in ancestry(metadata, metadata.head(name))))
    undone = _read(metadata, _UNDONE + branch) | origins(metadata, filter(is_write, dropped))
    return _write(metadata, {_UNDONE + branch: undone & held})


def start_branch(metadata: TableMetadata, branch: str, chosen: Snapshot | None) -> list[Update]:
    """A branch that is made at an undone write, by its id, is a person's way to say that it should come back."""
    writes = [snapshot for snapshot in ancestry(metadata, chosen) if is_write(snapshot)]
    restores: set[str] = set()
    for other in metadata.branches if writes else ():
        if origin_of(metadata, writes[0]) in (undone := undone_on(metadata, other)):
            restores |= undone & origins(metadata, writes)
    pinned = {str(chosen.id)} if chosen and chosen != metadata.head() else set()
    return _write(metadata, {_RESTORES + branch: restores, _PINNED + branch: pinned})


def keeps_own_start(metadata: TableMetadata, branch: str) -> bool:
    """Whether a person chose what the branch has of main: by making it at a snapshot, or by an undo on it."""
    undone = undone_on(metadata, branch)
    left_out = undone and undone & origins(metadata, ancestry(metadata, metadata.head()))
    return bool(left_out) or _PINNED + branch in metadata.properties


def end_restoring(metadata: TableMetadata, branch: str) -> list[Update]:
    return _write(metadata, {_RESTORES + branch: set()})


def forget_branch(metadata: TableMetadata, branch: str) -> list[Update]:
    return _write(metadata, {prefix + branch: set() for prefix in (_UNDONE, _RESTORES, _PINNED)})


def _read(metadata: TableMetadata, key: str) -> set[str]:
    return set(metadata.properties.get(key, "").split())


def _write(metadata: TableMetadata, wanted: dict[str, set[str]]) -> list[Update]:
    return change_properties(metadata, {key: " ".join(sorted(ids)) or None for key, ids in wanted.items()})
