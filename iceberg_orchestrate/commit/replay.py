"""Making a staged snapshot's change on another head, if running its write there would make the very same change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import orjson

from ..errors import CommitConflict, HistoryExpired, UnsupportedFeature
from ..run import GENERATION, WRITE_KEY, WRITE_MODE
from ..scan.changed_files import changed_entries
from ..scan.changes import Changes
from ..scan.planning import FileTask, plan_files
from ..scan.table_scan import count_rows
from ..spec.binding import ALWAYS, NEVER, AnyOf, Bound, bind
from ..spec.history import COMMIT, FIRST_SNAPSHOT, PREVIOUS_WRITE, ancestry, is_first
from ..spec.manifests import ADDED, EQUALITY_DELETES, DataFile, FileKey
from ..spec.metadata import MAIN, Snapshot, TableMetadata
from ..spec.row_counts import RowCounts, rows_changed
from ..spec.stored_filter import FILTER, filter_from_text, filter_to_text
from ..storage.manifest_reader import live_entries, read_manifest_list
from ..storage.state import TableState
from .attempt import Attempt
from .change import Change, ReadSet
from .checkpoints import MEMORY_PREFIX, keys_in, memory_keys, mirror_snapshot, same, state_of, stored_document
from .registered import REGISTERED, FileSearch
from .snapshots import new_snapshot_id, stage_snapshot
from .staged import SOURCE_SNAPSHOT, origin_of

_COUNTERS = ("added-", "deleted-", "removed-", "total-", "changed-", "manifests-")
_RECOMPUTED = ("operation", *_COUNTERS, PREVIOUS_WRITE, FIRST_SNAPSHOT)


class Replayer:
    """It lasts for all attempts of one commit, and keeps what it has read, so that a retry is quick."""

    def __init__(self) -> None:
        self._ids: dict[tuple[str, int], int] = defaultdict(new_snapshot_id)
        self._changes: dict[tuple[int, ...], Change] = {}
        self._added: dict[int, list[FileKey]] = {}
        self._reads: dict[tuple[int, ...], tuple[ReadSet, ReadSet]] = {}
        self._searches: dict[int, FileSearch] = {}
        self._unaffected: set[tuple[object, ...]] = set()

    def change_of(self, state: TableState, snapshots: Sequence[Snapshot]) -> Change:
        """What consecutive writes come to. A file that one adds and a later one removes is no part of it."""
        key = tuple(snapshot.id for snapshot in snapshots)
        if key not in self._changes:
            added: dict[FileKey, DataFile] = {}
            removed = []
            for entry in (entry for entries in changed_entries(state, snapshots) for entry in entries):
                if entry.status == ADDED:
                    # Row ids are given out again, by the commit that the rows reach the target in.
                    added[entry.file.key] = entry.file._replace(first_row_id=None)
                elif added.pop(entry.file.key, None) is None:
                    removed.append(entry.file)
            keeps_rows = all(snapshot.operation == "replace" for snapshot in snapshots)
            self._changes[key] = Change(tuple(added.values()), tuple(removed), keeps_rows)
        return self._changes[key]

    def files_added_by(self, state: TableState, snapshots: Sequence[Snapshot]) -> set[FileKey]:
        unread = [snapshot for snapshot in snapshots if snapshot.id not in self._added]
        for snapshot, entries in zip(unread, changed_entries(state, unread), strict=True):
            self._added[snapshot.id] = [entry.file.key for entry in entries if entry.status == ADDED]
        return {key for snapshot in snapshots for key in self._added[snapshot.id]}

    def doubled_file(self, state: TableState, head: Snapshot | None, staged: Snapshot) -> DataFile | None:
        """A file that the snapshot registered, and that `head` has or has had."""
        if REGISTERED not in staged.summary:
            return None
        if staged.id not in self._searches:
            self._searches[staged.id] = FileSearch(self.change_of(state, [staged]).added)
        return self._searches[staged.id].first_in(state, head)

    def is_disturbed(self, state: TableState, head: Snapshot | None, staged: Sequence[Snapshot]) -> bool:
        """Whether `head` and the snapshot that these were staged on differ in anything that they read or remove."""
        change = self.change_of(state, staged)
        if any(file.content == EQUALITY_DELETES for file in change.added):
            raise UnsupportedFeature(
                f"Snapshot {staged[0].id} adds equality deletes, so it can only be fast-forwarded, and the target "
                "branch has moved on. Make the change again on a new branch, or on the target itself."
            )
        if any(self.doubled_file(state, head, snapshot) for snapshot in staged):
            return True
        bound = _filter_of(state, staged)
        moves_rows = not change.is_empty and any(snapshot.operation == "replace" for snapshot in staged)
        if bound == NEVER and not moves_rows:
            return False
        parent = state.metadata.snapshots.get(staged[0].parent_id or -1)
        if parent is None and not is_first(state.metadata, staged[0]):
            raise HistoryExpired(f"The snapshot that {staged[0].id} was staged on was expired. Stage the work again.")
        if moves_rows and _disturbs_maintenance(state, parent, head, staged[-1], change):
            return True
        key = tuple(snapshot.id for snapshot in staged)
        then, now = self._reads.get(key) or (None, None)
        if then is None or now is None or not then.applies_to(state.metadata):
            then = now = ReadSet.of(state, parent, bound)
        self._reads[key] = then, now = then, now.at(state, head)
        for task in _differing(then.tasks, now.tasks):
            if (key, task.fingerprint) not in self._unaffected and count_rows(state, task, bound):
                return True
            self._unaffected.add((key, task.fingerprint))
        return False

    def replay(self, attempt: Attempt, onto: str, staged: Sequence[Snapshot]) -> list[Snapshot]:
        """Call it once `is_disturbed` has said no. The copies are given oldest first.

        Several snapshots are folded: the last copy makes the whole change, and the others only keep their keys.
        """
        change, copies = self.change_of(attempt.base, staged), []
        for snapshot in staged:
            _require_checkpoints(attempt, onto, snapshot)
            tags = {key: value for key, value in snapshot.summary.items() if not key.startswith(_RECOMPUTED)}
            tags[SOURCE_SNAPSHOT] = origin_of(attempt.base.metadata, snapshot)
            is_last = snapshot is staged[-1]
            if len(staged) > 1:
                tags |= _folded_tags(attempt.base, staged, is_last) | {COMMIT: str(self._ids[onto, staged[0].id])}
            own = change if is_last else Change(keeps_rows=snapshot.operation == "replace")
            copies.append(stage_snapshot(attempt, onto, own, self._ids[onto, snapshot.id], tags))
            attempt.apply(mirror_snapshot(attempt.metadata, onto, copies[-1]))
        return copies


def _filter_of(state: TableState, staged: Sequence[Snapshot]) -> Bound:
    """The rows that decided what these writes did. Where a snapshot does not say, that may be any row."""

    def of_one(snapshot: Snapshot) -> Bound:
        summary, schema = snapshot.summary, state.metadata.schema
        if FILTER in summary:
            return filter_from_text(summary[FILTER], schema)
        if summary.get(WRITE_MODE) == "overwrite_partitions" or summary.get("replace-partitions") == "true":
            return bind(Changes(state, (snapshot,)).partition_filter(), schema)
        only_adds = snapshot.operation == summary.get(WRITE_MODE, "append") == "append"
        return NEVER if only_adds or snapshot.operation == "replace" else ALWAYS

    return AnyOf(tuple(bound for bound in map(of_one, staged) if bound != NEVER))


def _disturbs_maintenance(
    state: TableState, parent: Snapshot | None, head: Snapshot | None, last: Snapshot, change: Change
) -> bool:
    added, removed = ({file.key for file in files} for files in (change.added, change.removed))
    # A copy gets a new sequence number, and so would escape an equality delete that still applies to it.
    outputs = (task for task in plan_files(state, last) if task.file.key in added)
    if any(delete.file.content == EQUALITY_DELETES for task in outputs for delete in task.deletes):
        return True
    if removed.difference(entry.file.key for entry in live_entries(state, read_manifest_list(state, head))):
        return True
    differing = _differing(plan_files(state, parent), plan_files(state, head))
    return any(entry.file.key in removed for task in differing for entry in (task.entry, *task.deletes))


def _differing(then: Sequence[FileTask], now: Sequence[FileTask]) -> Iterator[FileTask]:
    """Row ids do not count, since a copy of a file gets new ones."""
    if then is not now:
        old, new = ({(t.path, t.fingerprint[2]): t for t in tasks} for tasks in (then, now))
        yield from (task for key, task in (old | new).items() if key not in old or key not in new)


def _folded_tags(state: TableState, staged: Sequence[Snapshot], is_last: bool) -> dict[str, str]:
    if not is_last:
        return RowCounts().tags() | {FILTER: filter_to_text(NEVER)}
    newest = {s.summary[WRITE_KEY]: s.summary.get(GENERATION) for s in staged if WRITE_KEY in s.summary}
    final = rows_changed(s for s in staged if newest.get(s.summary.get(WRITE_KEY, "")) == s.summary.get(GENERATION))
    every = rows_changed(staged)
    gain = every.added - every.deleted
    added = max(final.added, gain)
    tags = {REGISTERED: "true"} if any(REGISTERED in s.summary for s in staged) else {}
    tags[FILTER] = filter_to_text(_filter_of(state, staged))
    return RowCounts(added, final.updated, added - gain).tags() | tags


def moved_checkpoint(attempt: Attempt, onto: str, staged: Snapshot) -> str | None:
    """The key of one that the snapshot has read, and that has another value on `onto`."""
    for key in keys_in(staged):
        previous = orjson.loads(staged.summary[key])["previous"]
        if not same(state_of(stored_document(attempt.metadata, onto, key)), previous):
            return key
    return _moved_memory(attempt.metadata, onto, staged) if onto != MAIN else None


def _moved_memory(metadata: TableMetadata, onto: str, staged: Snapshot) -> str | None:
    """A merge on main names what it remembers only if it changes that. What it read is then in its history."""
    if staged.summary.get(WRITE_MODE) != "merge" or any(key.startswith(MEMORY_PREFIX) for key in keys_in(staged)):
        return None
    for key in memory_keys(metadata):
        read = next((orjson.loads(s.summary[key]) for s in ancestry(metadata, staged) if key in s.summary), None)
        if not same(state_of(stored_document(metadata, onto, key)), state_of(read)):
            return key
    return None


def _require_checkpoints(attempt: Attempt, onto: str, staged: Snapshot) -> None:
    if key := moved_checkpoint(attempt, onto, staged):
        what = (
            "The record of keys that merges have deleted"
            if key.startswith(MEMORY_PREFIX)
            else f"The consumer or checkpoint {key}"
        )
        raise CommitConflict(f"{what} has also advanced on {onto!r}. Drop the staging branch, and stage again.")
