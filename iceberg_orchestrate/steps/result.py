"""What a step did to one table. It keeps the table as the commit left it, so that reporting asks no catalog."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ..errors import IcebergError
from ..scan.changes import Changes
from ..scan.table_scan import Scan, new_scan
from ..spec.expressions import TRUE, Expression
from ..spec.metadata import MAIN, Snapshot
from ..storage.state import TableState
from ..write.merge.step import Merge
from ..write.results import WriteResult
from ..write.steps import Append, WriteStep
from .versions import TableVersion

_MAX_LISTED_PARTITIONS = 100


@dataclass(frozen=True, eq=False)
class StepResult:
    table: str
    branch: str
    state: TableState | None  # None if there was neither a table nor data to make one from
    result: WriteResult
    inputs: Mapping[str, TableVersion] = field(default_factory=dict)
    owned: Expression = TRUE
    written: WriteStep | None = None
    snapshots: tuple[Snapshot, ...] = ()  # if it made several, batch after batch
    figures: Mapping[str, int] = field(default_factory=dict)  # what a feed has counted, such as files and bad rows
    notes: Mapping[str, str] = field(default_factory=dict)  # such as a refresh's strategy and reason
    is_idle: bool = False  # its inputs had nothing new

    @property
    def version(self) -> TableVersion | None:
        return TableVersion(self.state, self.result.head_id) if self.state else None

    def summary(self) -> str:
        """One line, for the end of a log."""
        result, place = self.result, self.table + ("" if self.branch == MAIN else f" (branch {self.branch})")
        counts = {"added": result.added_rows, "updated": result.updated_rows, "deleted": result.deleted_rows}
        rows = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) or "none changed"
        if result.skipped:
            then = f", in snapshot {result.snapshot_id}. Rows then: {rows}" if result.snapshot_id else ""
            return f"{place}: skipped, since it was already written{then}. Nothing was written now."
        if self.state is None:
            return f"{place}: not created, since the data has no rows."
        counted = "".join(f" {name.replace('_', ' ').capitalize()}: {n:,}." for name, n in self.figures.items() if n)
        how = " Strategy: {strategy}. {reason}".format(**self.notes) if "strategy" in self.notes else ""
        return (
            f"{place}: snapshot {result.snapshot_id}. Rows: {rows}.{counted}{how}"
            if result.snapshot_id
            else f"{place}: nothing changed.{how}"
        )

    def to_json(self) -> dict[str, Any]:
        """For an XCom or an event. `snapshot_id` is the snapshot that shows the outcome, as text."""
        result, partitions = self.result, self.partitions()
        return {
            "table": self.table,
            "branch": self.branch,
            "snapshot_id": None if result.head_id is None else str(result.head_id),
            "changed": result.snapshot_id is not None,
            "skipped": result.skipped,
            "added_rows": result.added_rows,
            "updated_rows": result.updated_rows,
            "deleted_rows": result.deleted_rows,
            "added_files": result.added_files,
            "added_bytes": result.added_bytes,
            **self.figures,
            **self.notes,
            "partition_count": len(partitions),
            "partitions": partitions[:_MAX_LISTED_PARTITIONS],
        }

    def partitions(self) -> list[dict[str, str]]:
        # The write is committed, so a report must not fail it, even if its snapshot is already expired.
        with contextlib.suppress(IcebergError):
            return self._changes().partitions() if self.state and self.result.snapshot_id else []
        return []

    def owned_row_count(self) -> int:
        assert self.state
        return new_scan(self.state, self.owned, snapshot_id=self.result.head_id).count()

    def sample(self, limit: int) -> pa.Table | None:
        """Some of the rows that this run wrote, in the table's types. None if they are not known."""
        if self.state is None:
            return None
        fields, step = self.state.metadata.schema.fields, None if self.result.skipped else self.written
        if isinstance(step, Append):
            return Scan(self.state, None, fields, _limit=limit, _only_files=tuple(step.rows.tasks)).to_arrow()
        if isinstance(step, Merge):
            return step.source.sample(self.state, limit)
        if not self.result.snapshot_id or not self.result.added_rows:
            return None
        appended = self._changes().appended(skip_others=True)
        return Scan(self.state, None, fields, _limit=limit, _only_files=tuple(appended._tasks())).to_arrow() or None

    def _changes(self) -> Changes:
        assert self.state and self.result.snapshot_id
        return Changes(self.state, self.snapshots or (self.state.metadata.snapshot(self.result.snapshot_id),))
