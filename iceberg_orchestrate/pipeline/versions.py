"""Which state of a table a step sees, in terms that maintenance does not change."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from ..errors import NoSuchTable
from ..spec.history import ancestry, last_write_id
from ..spec.metadata import MAIN
from ..table import Table


@dataclass(frozen=True)
class LastWrite:
    snapshot_id: int
    committed_at: datetime  # if the snapshot is expired, the time of the oldest one that is kept


def last_write(table: Table, branch: str = MAIN, snapshot_id: int | None = None) -> LastWrite | None:
    """The newest snapshot that changed rows, up to `snapshot_id` or else the branch's head."""
    metadata = table._handle.load().metadata
    head = metadata.head(branch) if snapshot_id is None else metadata.snapshot(snapshot_id)
    found = last_write_id(metadata, head)
    if found is None:
        return None
    dated_by = metadata.snapshots.get(found) or list(ancestry(metadata, head))[-1]
    return LastWrite(found, dated_by.committed_at)


def readable_branch(table: Table, branch: str) -> str:
    """A branch starts from main with its first write, so until then it has main's rows."""
    try:
        return branch if branch == MAIN or table.snapshot(ref=branch) else MAIN
    except NoSuchTable:
        return MAIN
