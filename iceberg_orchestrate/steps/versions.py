"""Which state of a table a step sees, in terms that maintenance does not change."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from ..api.table import Table
from ..errors import NoSuchTable
from ..spec.history import PREVIOUS_WRITE, PREVIOUS_WRITE_MS, previous_write_tags
from ..spec.metadata import MAIN, from_ms


@dataclass(frozen=True)
class LastWrite:
    snapshot_id: int
    committed_at: datetime | None  # None if the snapshot is expired, and no later one has kept its time


def last_write(table: Table, branch: str = MAIN, snapshot_id: int | None = None) -> LastWrite | None:
    """The newest snapshot that changed rows, up to `snapshot_id` or else the branch's head."""
    metadata = table._handle.load().metadata
    head = metadata.head(branch) if snapshot_id is None else metadata.snapshot(snapshot_id)
    tags = previous_write_tags(metadata, head)
    time = from_ms(int(tags[PREVIOUS_WRITE_MS])) if PREVIOUS_WRITE_MS in tags else None
    return LastWrite(int(tags[PREVIOUS_WRITE]), time) if tags else None


def readable_branch(table: Table, branch: str) -> str:
    """A branch starts from main with its first write, so until then it has main's rows."""
    try:
        return branch if branch == MAIN or table.snapshot(ref=branch) else MAIN
    except NoSuchTable:
        return MAIN
