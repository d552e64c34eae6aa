"""An erasure's one commit: new heads without the rows, and the expiry of every snapshot that holds them.

No version of the table has the one without the other, so no publish or rollback can bring the rows back.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..commit.attempt import Attempt
from ..commit.change import Change, Scrub
from ..commit.expired_keys import remember_erased, remember_keys
from ..commit.rerun import generations_of, is_append, own_key
from ..commit.scratch import Scratch
from ..commit.snapshots import move_branch, new_snapshot_id, stage_snapshot
from ..commit.staged import AUDIT_BRANCH_PREFIX
from ..kernels.arrays import Indices
from ..scan.planning import FileTask, matching, plan_files
from ..scan.reading import read_task
from ..scan.table_scan import count_rows
from ..spec.binding import Bound
from ..spec.history import ERASURE, ancestry, snapshots_after
from ..spec.leases import holding_point, lease_at
from ..spec.manifests import DATA, DataFile
from ..spec.metadata import Snapshot, TableMetadata
from ..spec.row_counts import RowCounts
from ..spec.types import ROW_POSITION
from ..spec.updates import apply_updates, remove_ref, remove_snapshots, set_ref
from ..storage.manifest_reader import live_entries, read_manifest_list
from ..storage.state import TableState
from ..write.removal import Hit, Removal, remove_rows
from .erasure_plan import ErasurePlan
from .erasure_traces import Found
from .expiry import Expiry


@dataclass(frozen=True)
class Removed:
    rows: int = 0
    files: int = 0
    snapshot_ids: tuple[int, ...] = ()


@dataclass
class ErasureCommit:
    """It lasts for all attempts, so that a retry rewrites only the files that another writer has changed."""

    bound: Bound = field(repr=False)
    tags: Mapping[str, str]
    scratch: Scratch = field(default_factory=Scratch)
    _ids: dict[str, int] = field(default_factory=lambda: defaultdict(new_snapshot_id))
    _removals: dict[object, Removal | None] = field(default_factory=dict)

    def estimate(self, state: TableState, found: Found, plan: ErasurePlan) -> Removed:
        heads = [state.metadata.head(branch) for branch in plan.branches]
        affected = [_affected(state, head, found) for head in heads]
        rows = (sum(count_rows(state, t, self.bound) for t in matching(state, tasks, self.bound)) for tasks in affected)
        files = {task.path for tasks in affected for task in tasks}
        files.update(file.path for head in heads for file in _deletes(state, head, found))
        return Removed(max(rows, default=0), len(files))

    def stage(self, attempt: Attempt, found: Found, plan: ErasurePlan) -> Removed:
        base = attempt.base.metadata
        successors: dict[int, int] = {}  # branches that share a head go on sharing one, and so can still be published
        rows = 0
        files: set[str] = set()
        for branch in plan.branches:
            head = base.snapshots[base.refs[branch].snapshot_id]
            if head.id in successors:
                move_branch(attempt, branch, successors[head.id])
                continue
            removals = self._rewrite(attempt.base, _affected(attempt.base, head, found))
            change = _change(removals, _deletes(attempt.base, head, found), found)
            tags = {**self.tags, ERASURE: plan.ids_before(base, branch)}
            successors[head.id] = stage_snapshot(attempt, branch, change, self._ids[branch], tags).id
            rows = max(rows, sum(removal.row_count for _, removal in removals))
            files.update(file.path for file in change.removed)
        self._expire(attempt, found, plan)
        return Removed(rows, len(files), tuple(successors.values()))

    def _expire(self, attempt: Attempt, found: Found, plan: ErasurePlan) -> None:
        attempt.apply(map(remove_ref, plan.dropped_refs))
        metadata = attempt.metadata
        remaining = apply_updates(metadata, [remove_snapshots(found.snapshots)])
        for lease, (branch, read) in plan.followers.items():
            unread = snapshots_after(remaining, read, remaining.head(branch), past_erasures=True) or []
            if (ref := lease_at(holding_point(remaining, read, unread))) != metadata.refs[lease]:
                attempt.apply([set_ref(lease, ref)])
        expired = tuple(metadata.snapshots[number] for number in found.snapshots)
        writes = _keyed_writes_lost(attempt.metadata, found.snapshots)
        attempt.apply(remember_erased(attempt.metadata, ((key, g) for key, s in writes for g in generations_of(s))))
        attempt.apply(remember_keys(attempt.metadata, (key for key, snapshot in writes if is_append(snapshot))))
        attempt.apply(Expiry(expired, ()).updates(attempt.metadata))

    def _hits(self, state: TableState, tasks: Sequence[FileTask]) -> list[Hit]:
        def positions(task: FileTask) -> Indices:
            parts = (read_task(state, t, (ROW_POSITION,), self.bound) for t in matching(state, [task], self.bound))
            return np.concatenate([np.empty(0, np.int64), *(rows.column(0).to_numpy() for p in parts for rows in p)])

        return [Hit(task, positions(task)) for task in tasks]

    def _rewrite(self, state: TableState, tasks: Sequence[FileTask]) -> list[tuple[FileTask, Removal]]:
        """Always by copy-on-write: a deletion vector would leave the rows on disk."""
        metadata = state.metadata
        layout = metadata.schema.id, metadata.spec.id, metadata.format_version
        new = [task for task in tasks if (task.fingerprint, layout) not in self._removals]
        for task, removal in zip(new, remove_rows(state, self._hits(state, new), self.scratch, None), strict=True):
            self._removals[task.fingerprint, layout] = removal
        return [(task, done) for task in tasks if (done := self._removals[task.fingerprint, layout])]


def _keyed_writes_lost(metadata: TableMetadata, doomed: Collection[int]) -> list[tuple[str, Snapshot]]:
    """Those that a branch will no longer lead back to, oldest first. One that failed its audit may be tried again."""
    heads = (metadata.head(name) for name in metadata.branches if not name.startswith(AUDIT_BRANCH_PREFIX))
    cut_off = (itertools.dropwhile(lambda s: s.id not in doomed, ancestry(metadata, head)) for head in heads)
    lost = sorted({s.id: s for history in cut_off for s in history}.values(), key=lambda snapshot: snapshot.position)
    return [(key, snapshot) for snapshot in lost if (key := own_key(snapshot, [snapshot]))]


def _affected(state: TableState, head: Snapshot | None, found: Found) -> list[FileTask]:
    """The data files that hold the rows, and those that would get rows back once the delete files are gone."""

    def is_affected(task: FileTask) -> bool:
        going = tuple(delete for delete in task.deletes if delete.file.path in found.files)
        return task.path in found.files or (
            bool(going) and count_rows(state, task._replace(deletes=going)) < task.record_count
        )

    return list(filter(is_affected, plan_files(state, head)))


def _deletes(state: TableState, head: Snapshot | None, found: Found) -> list[DataFile]:
    entries = live_entries(state, (m for m in read_manifest_list(state, head) if m.content != DATA))
    return [entry.file for entry in entries if entry.file.path in found.files]


def _change(removals: Sequence[tuple[FileTask, Removal]], deletes: Sequence[DataFile], found: Found) -> Change:
    """The new files have every delete applied, so they need no earlier sequence number."""
    added = tuple(file for _, removal in removals for file in removal.added)
    removed = {file.key: file for file in (*deletes, *(f for _, removal in removals for f in removal.removed))}
    count = sum(removal.row_count for _, removal in removals)
    surviving = frozenset(task.file.partition_key for task, removal in removals if removal.added)
    return Change(
        added,
        tuple(removed.values()),
        keeps_rows=not count,
        summary=RowCounts(deleted=count).tags(),
        scrub=Scrub(found.stale_manifests, surviving),
    )
