"""What a write reports. It is read from the snapshots, so that a retry reports the same as the first attempt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..spec.metadata import Snapshot

# Java's counters include the rows that a rewritten file only carries over. These do not.
_ROWS = {name: f"orchestrate.{name}-rows" for name in ("added", "updated", "deleted")}


@dataclass(frozen=True)
class WriteResult:
    snapshot_id: int | None  # None if the write changed nothing, and so made no snapshot
    added_rows: int = 0
    updated_rows: int = 0
    deleted_rows: int = 0
    skipped: bool = False  # the work was done before; the figures are those of that time
    added_files: int = 0
    added_bytes: int = 0
    head_id: int | None = None  # the snapshot that shows the outcome: the one above, or else the branch's head


def row_counts(added: int = 0, updated: int = 0, deleted: int = 0) -> dict[str, str]:
    return dict(zip(_ROWS.values(), map(str, (added, updated, deleted)), strict=True))


def result_of(snapshots: Sequence[Snapshot], head: Snapshot | None, skipped: bool = False) -> WriteResult:
    """`snapshots` are those of one write, newest first."""
    if not snapshots:
        return WriteResult(None, skipped=skipped, head_id=head.id if head else None)

    def total(key: str, fallback: str = "") -> int:
        return sum(s.count(key if _ROWS["added"] in s.summary else fallback or key) for s in snapshots)

    return WriteResult(
        snapshots[0].id,
        added_rows=total(_ROWS["added"], "added-records"),
        updated_rows=total(_ROWS["updated"]),
        deleted_rows=total(_ROWS["deleted"], "deleted-records"),
        skipped=skipped,
        added_files=total("added-data-files"),
        added_bytes=total("added-files-size"),
        head_id=snapshots[0].id,
    )
