"""Which state of a table a step sees, in terms that maintenance does not change."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from ..api.table import Table
from ..errors import NoSuchTable
from ..scan.table_scan import new_scan
from ..spec.history import PREVIOUS_WRITE, PREVIOUS_WRITE_MS, previous_write_tags
from ..spec.metadata import MAIN, from_ms
from ..spec.types import Field
from ..storage.redaction import redact
from ..storage.state import TableState


@dataclass(frozen=True)
class LastWrite:
    snapshot_id: int
    committed_at: datetime | None  # None if the snapshot is expired, and no later one has kept its time


@dataclass(frozen=True, eq=False)
class TableVersion:
    """A table at one snapshot, as hosts describe it. Nothing here asks the catalog."""

    state: TableState
    snapshot_id: int | None

    @property
    def name(self) -> str:
        return self.state.name

    @property
    def location(self) -> str:
        return redact(self.state.metadata.location, {})

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.state.metadata.schema.fields

    @property
    def key_ids(self) -> tuple[int, ...]:
        return self.state.metadata.schema.identifier_ids

    @property
    def last_write(self) -> LastWrite | None:
        """The newest snapshot up to this one that changed rows."""
        metadata = self.state.metadata
        tags = previous_write_tags(metadata, metadata.snapshots.get(self.snapshot_id or -1))
        time = from_ms(int(tags[PREVIOUS_WRITE_MS])) if PREVIOUS_WRITE_MS in tags else None
        return LastWrite(int(tags[PREVIOUS_WRITE]), time) if tags else None

    def row_count(self, *, may_read: bool) -> int | None:
        """None if the summary does not tell, and files may not be read."""
        snapshot = self.state.metadata.snapshots.get(self.snapshot_id or -1)
        if snapshot is None:
            return 0 if self.snapshot_id is None else None
        if "total-records" in snapshot.summary and not snapshot.count("total-delete-files"):
            return snapshot.count("total-records")
        return new_scan(self.state, snapshot_id=snapshot.id).count() if may_read else None


def version_of(table: Table, branch: str = MAIN, snapshot_id: int | None = None) -> TableVersion:
    """At `snapshot_id`, or else at the head of the branch. That starts from main, so until it exists it is main."""
    state = table._handle.load()
    head = state.metadata.head(branch) or state.metadata.head()
    return TableVersion(state, snapshot_id or (head.id if head else None))


def last_write(table: Table, branch: str = MAIN) -> LastWrite | None:
    return version_of(table, branch).last_write


def readable_branch(table: Table, branch: str) -> str:
    try:
        return branch if branch == MAIN or table.snapshot(ref=branch) else MAIN
    except NoSuchTable:
        return MAIN
