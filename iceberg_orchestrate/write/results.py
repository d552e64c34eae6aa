"""What a write reports. It is read from the snapshots, so that a retry reports the same as the first attempt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..commit.checkpoints import carries_checkpoint
from ..run import WRITE_MODE
from ..spec.history import changes_rows
from ..spec.metadata import Snapshot
from ..spec.row_counts import rows_changed

_COUNTS = ("added_rows", "updated_rows", "deleted_rows", "added_files", "added_bytes")


@dataclass(frozen=True)
class WriteResult:
    """What a write did. The counts leave out rows that were only copied into a rewritten file.

    Attributes:
        snapshot_id: The snapshot that it made. None if it changed nothing.
        added_rows: The number of rows inserted.
        updated_rows: The number of rows updated.
        deleted_rows: The number of rows deleted.
        skipped: True if an earlier attempt had already committed this write. The figures are that attempt's.
        added_files: The number of data files written.
        added_bytes: The size of the files written.
        head_id: The snapshot to read for the outcome. It is `snapshot_id`, or else the branch's current one.
    """

    snapshot_id: int | None
    added_rows: int = 0
    updated_rows: int = 0
    deleted_rows: int = 0
    skipped: bool = False
    added_files: int = 0
    added_bytes: int = 0
    head_id: int | None = None


def result_of(snapshots: Sequence[Snapshot], head: Snapshot | None, skipped: bool = False) -> WriteResult:
    """`snapshots` are those of one write, newest first."""
    if all(map(_only_notes_a_write, snapshots)):
        head = snapshots[0] if snapshots else head
        return WriteResult(None, skipped=skipped, head_id=head.id if head else None)
    rows = rows_changed(snapshots)
    return WriteResult(
        snapshots[0].id,
        added_rows=rows.added,
        updated_rows=rows.updated,
        deleted_rows=rows.deleted,
        skipped=skipped,
        added_files=sum(snapshot.count("added-data-files") for snapshot in snapshots),
        added_bytes=sum(snapshot.count("added-files-size") for snapshot in snapshots),
        head_id=snapshots[0].id,
    )


def total_of(results: Sequence[WriteResult]) -> WriteResult:
    """Of the commits of one backlog, oldest first."""
    written = [result for result in results if result.snapshot_id is not None] or results[-1:]
    sums: dict[str, Any] = {name: sum(getattr(result, name) for result in written) for name in _COUNTS}
    return replace(written[-1], **sums)


def _only_notes_a_write(snapshot: Snapshot) -> bool:
    """On a branch, a write that changed nothing leaves an empty snapshot, for publishing to check its filter."""
    return WRITE_MODE in snapshot.summary and not changes_rows(snapshot) and not carries_checkpoint(snapshot)
