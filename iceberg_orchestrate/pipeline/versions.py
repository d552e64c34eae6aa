"""Which state of a table a step sees, in terms that maintenance does not change."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from ..errors import NoSuchTable
from ..spec.history import ancestry, last_write_id
from ..spec.metadata import MAIN, from_ms
from ..table import Table

_PREVIOUS_WRITE_MS = "orchestrate.previous-write-ms"


@dataclass(frozen=True)
class LastWrite:
    snapshot_id: int
    committed_at: datetime | None  # None if the snapshot is expired, and no later one has kept its time


def last_write(table: Table, branch: str = MAIN, snapshot_id: int | None = None) -> LastWrite | None:
    """The newest snapshot that changed rows, up to `snapshot_id` or else the branch's head."""
    metadata = table._handle.load().metadata
    head = metadata.head(branch) if snapshot_id is None else metadata.snapshot(snapshot_id)
    found = last_write_id(metadata, head)
    if found is None:
        return None
    if found in metadata.snapshots:
        return LastWrite(found, metadata.snapshots[found].committed_at)
    kept = (s.summary.get(_PREVIOUS_WRITE_MS) for s in ancestry(metadata, head))
    return LastWrite(found, next((from_ms(int(time)) for time in kept if time), None))


def readable_branch(table: Table, branch: str) -> str:
    """A branch starts from main with its first write, so until then it has main's rows."""
    try:
        return branch if branch == MAIN or table.snapshot(ref=branch) else MAIN
    except NoSuchTable:
        return MAIN
