"""Comparing two branches: what one has that the other lacks, and which snapshots are the same write."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..run import WRITE_MODE
from ..spec.history import ancestry, changes_rows, is_first, same_commit
from ..spec.metadata import Snapshot, TableMetadata

SOURCE_SNAPSHOT = "source-snapshot-id"  # Java's key, on a copy of a snapshot. We name the first of a chain of copies
AUDIT_BRANCH_PREFIX = "orchestrate-audit-"
SPARK_BRANCH_PREFIX = "orchestrate_spark_"


@dataclass(frozen=True)
class Divergence:
    staged: Sequence[Snapshot]  # only on the source, oldest first
    gained: Sequence[Snapshot]  # only on the target, oldest first
    target: Sequence[Snapshot]  # all that is kept of it, newest first
    is_known: bool  # False if an expiry has cut either side's history before the two meet

    @staticmethod
    def of(metadata: TableMetadata, source_head: Snapshot | None, target_head: Snapshot | None) -> Divergence:
        source, target = list(ancestry(metadata, source_head)), list(ancestry(metadata, target_head))
        shared = {s.id for s in source} & {s.id for s in target}
        staged, gained = ([s for s in reversed(side) if s.id not in shared] for side in (source, target))
        meet = bool(shared or not staged)
        if not meet and gained and staged[0].parent_id is not None:
            meet = staged[0].parent_id == gained[0].parent_id
        unrelated = not meet and all(is_first(metadata, side[0]) for side in (staged, gained) if side)
        return Divergence(staged, gained, target, meet or unrelated)


def origin_of(metadata: TableMetadata, snapshot: Snapshot) -> str:
    """The id that a write had where it was first made. All its copies on other branches share that."""
    origin = str(snapshot.id)
    for _ in metadata.snapshots:  # bounded, so that damaged metadata with a cycle cannot hang us
        origin = snapshot.summary.get(SOURCE_SNAPSHOT, origin)
        source = metadata.snapshots.get(int(origin)) if origin.isdecimal() else None
        if source is None or source.id == snapshot.id:
            break
        snapshot = source
    return origin


def origins(metadata: TableMetadata, snapshots: Iterable[Snapshot]) -> set[str]:
    return {origin_of(metadata, snapshot) for snapshot in snapshots}


def is_write(snapshot: Snapshot) -> bool:
    """False for maintenance and for a branch's empty start. A write that changed no row still has a key or a filter."""
    return changes_rows(snapshot) or WRITE_MODE in snapshot.summary


def commits_in(snapshots: Iterable[Snapshot]) -> list[list[Snapshot]]:
    """Consecutive snapshots, with those of one transaction together."""
    commits: list[list[Snapshot]] = []
    for snapshot in snapshots:
        if commits and same_commit(commits[-1][-1], snapshot):
            commits[-1].append(snapshot)
        else:
            commits.append([snapshot])
    return commits
