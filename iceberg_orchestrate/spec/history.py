"""Questions about a table's ancestry."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from datetime import datetime

from ..errors import HistoryExpired, NoSuchSnapshot
from ..run import GENERATION, WRITE_KEY, WRITE_MODE
from .metadata import Snapshot, TableMetadata, from_ms, now_ms, to_ms

logger = logging.getLogger("iceberg_orchestrate")

# On maintenance, and on the snapshot after it: the id and time of the nearest ancestor that changed rows.
PREVIOUS_WRITE = "orchestrate.previous-write"
PREVIOUS_WRITE_MS = "orchestrate.previous-write-ms"
# On an erasure: the ids of the snapshots from which only maintenance and erasures lead to it, with spaces between.
ERASURE = "orchestrate.erasure"
PREVIOUS_WRITE_IDS = "orchestrate.previous-write-ids"  # the same ids, on the snapshots that name that erasure
# On a snapshot that had no parent when it was made.
FIRST_SNAPSHOT = "orchestrate.first-snapshot"
# The same on all snapshots that only make sense together, as those of a transaction do.
COMMIT = "orchestrate.commit"

_CLOCK_TOLERANCE_MS = 3_600_000

_FILE_COUNTERS = ("added-data-files", "deleted-data-files", "added-delete-files", "removed-delete-files")


def ancestry(metadata: TableMetadata, head: Snapshot | None) -> Iterator[Snapshot]:
    """`head` and its ancestors, newest first, as far as they are kept."""
    snapshots = metadata.snapshots
    for _ in snapshots:  # bounded, so that damaged metadata with a cycle cannot hang us
        if head is None:
            return
        yield head
        head = snapshots.get(head.document.get("parent-snapshot-id", -1))


def is_first(metadata: TableMetadata, snapshot: Snapshot) -> bool:
    """Whether nothing came before it on its branch.

    A missing parent id does not prove that, since PyIceberg's expiry removes the id along with the parent.
    """
    if snapshot.parent_id is not None:
        return False
    if FIRST_SNAPSHOT in snapshot.summary:
        return True
    if snapshot.sequence_number == 0:
        return snapshot.count("total-data-files") == snapshot.count("added-data-files") and not snapshot.count(
            "deleted-data-files"
        )
    earlier = {s.sequence_number for s in metadata.snapshots.values() if s.sequence_number < snapshot.sequence_number}
    return len(earlier - {0}) == snapshot.sequence_number - 1


def changes_rows(snapshot: Snapshot) -> bool:
    """False for maintenance, and for a snapshot whose summary shows that it is empty.

    False for an erasure too: what it removed cannot be read, and the files that it adds hold no new row.
    """
    if snapshot.operation == "replace" or ERASURE in snapshot.summary:
        return False
    return "total-data-files" not in snapshot.summary or any(snapshot.count(key) for key in _FILE_COUNTERS)


def erases_rows(snapshot: Snapshot) -> bool:
    """Whether it is an erasure that removed live rows, and not only traces of deleted ones."""
    return ERASURE in snapshot.summary and snapshot.operation != "replace"


def ids_leading_to(snapshot: Snapshot) -> list[str]:
    """Snapshots from before an erasure, after which there is nothing to read until this one."""
    return [*snapshot.summary.get(ERASURE, "").split(), *snapshot.summary.get(PREVIOUS_WRITE_IDS, "").split()]


def same_commit(earlier: Snapshot, later: Snapshot) -> bool:
    """For two consecutive snapshots. Format 1 marked a transaction's only by their mode and key."""
    if COMMIT in earlier.summary or COMMIT in later.summary:
        return earlier.summary.get(COMMIT) == later.summary.get(COMMIT)
    alike = all(earlier.summary.get(key) == later.summary.get(key) for key in (WRITE_MODE, WRITE_KEY, GENERATION))
    return alike and later.summary.get(WRITE_MODE) == "transaction"


def clock_problem(metadata: TableMetadata) -> str | None:
    """Java refuses a log whose times run backward, so one writer's fast clock dates every later commit too."""
    latest = metadata.document.get("last-updated-ms", 0)
    if latest <= now_ms() + _CLOCK_TOLERANCE_MS:
        return None
    return (
        f"The table's last commit is dated {from_ms(latest):%Y-%m-%d %H:%M} UTC, which is in the future: a writer's "
        "clock was ahead, or this machine's is behind. Commits are dated no earlier than that, so reading as of a "
        "time misses them, and expiry keeps them. Correct the clock, and read by snapshot id until then."
    )


def previous_write_tags(metadata: TableMetadata, head: Snapshot | None) -> dict[str, str]:
    """What is known of the newest snapshot up to `head` that changed rows. That snapshot may be expired."""
    for snapshot in ancestry(metadata, head):
        if changes_rows(snapshot):
            return {PREVIOUS_WRITE: str(snapshot.id), PREVIOUS_WRITE_MS: str(snapshot.timestamp_ms)}
        if erases_rows(snapshot):
            own = {PREVIOUS_WRITE: str(snapshot.id), PREVIOUS_WRITE_MS: str(snapshot.timestamp_ms)}
            return own | {PREVIOUS_WRITE_IDS: snapshot.summary[ERASURE]}
        if PREVIOUS_WRITE in snapshot.summary:
            keys = (PREVIOUS_WRITE, PREVIOUS_WRITE_MS, PREVIOUS_WRITE_IDS)
            return {key: snapshot.summary[key] for key in keys if key in snapshot.summary}
        if snapshot.parent_id is not None and snapshot.parent_id not in metadata.snapshots:
            return {PREVIOUS_WRITE: str(snapshot.parent_id)}
    return {}


def last_write_id(metadata: TableMetadata, head: Snapshot | None) -> int | None:
    found = previous_write_tags(metadata, head).get(PREVIOUS_WRITE)
    return None if found is None else int(found)


def snapshots_after(
    metadata: TableMetadata, start_id: int | None, head: Snapshot | None, *, past_erasures: bool = False
) -> list[Snapshot] | None:
    """The snapshots after `start_id` up to `head`, oldest first; None if the way between them is not known.

    The start itself may be expired, and so may maintenance that came right after it. Nobody can learn which rows an
    erasure removed, so the way ends at one, except for a reader that only wants what is new: `past_erasures`.
    """
    found: list[Snapshot] = []
    for snapshot in ancestry(metadata, head):
        if snapshot.id == start_id:
            return found[::-1]
        found.append(snapshot)
        if past_erasures and str(start_id) in ids_leading_to(snapshot):
            return found[::-1]
        if not past_erasures and erases_rows(snapshot):
            return None
    if not found:
        return [] if start_id is None else None
    oldest = found[-1]
    if start_id is None:
        return found[::-1] if is_first(metadata, oldest) else None
    return found[::-1] if start_id == oldest.parent_id or str(start_id) == oldest.summary.get(PREVIOUS_WRITE) else None


def snapshot_as_of(metadata: TableMetadata, moment: datetime) -> Snapshot:
    limit = to_ms(moment, "as_of")
    log = metadata.entries("snapshot-log")
    current = [entry for entry in log if entry["timestamp-ms"] <= limit]
    if not current:
        oldest = f"Its history starts at {from_ms(log[0]['timestamp-ms']).isoformat()}" if log else "It has no history"
        raise NoSuchSnapshot(f"The table has no snapshot as of {moment.isoformat()}. {oldest}; choose a later time.")
    if len(current) < len(log) and (problem := clock_problem(metadata)):
        logger.warning("%s", problem)
    if current[-1]["snapshot-id"] not in metadata.snapshots:
        raise HistoryExpired(f"The snapshot that was current at {moment.isoformat()} was expired. Choose a later time.")
    found = metadata.snapshots[current[-1]["snapshot-id"]]
    following = metadata.snapshots.get(log[len(current)]["snapshot-id"]) if len(current) < len(log) else None
    if following and limit > current[-1]["timestamp-ms"] and _was_cut_off(metadata, following, found):
        raise HistoryExpired(
            f"Snapshots from around {moment.isoformat()} were expired, so it is not known which was current then. "
            "Choose a later time, or read by tag or snapshot id."
        )
    return found


def _was_cut_off(metadata: TableMetadata, later: Snapshot, earlier: Snapshot) -> bool:
    """PyIceberg's expiry takes entries out of the middle of the log. All that shows it is a parent id that is gone."""
    *_, oldest = ancestry(metadata, later)
    return oldest.position > earlier.position and oldest.parent_id is None and not is_first(metadata, oldest)
