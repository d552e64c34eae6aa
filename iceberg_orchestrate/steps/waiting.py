"""What a step can wait for. It keeps no cursor: the same question can be asked from anywhere, at any time."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from ..api.table import Table
from ..catalog.abilities import keeps_history
from ..consume.watcher import TableEvent
from ..errors import HistoryExpired, InvalidArgument, NoSuchTable
from ..run import JOB, RUN_ID, STEP
from ..scan.changes import Changes
from ..scan.table_scan import new_scan
from ..spec.expressions import Expression, all_of
from ..spec.history import (
    PREVIOUS_WRITE,
    PREVIOUS_WRITE_MS,
    ancestry,
    changes_rows,
    last_write_id,
    previous_write_tags,
    snapshots_after,
)
from ..spec.metadata import MAIN, Snapshot, TableMetadata, to_ms
from ..storage.state import TableState
from .slices import Windows

logger = logging.getLogger("iceberg_orchestrate")


@dataclass(frozen=True, kw_only=True)
class Awaited:
    """All that is given has to hold."""

    branch: str = MAIN
    after: str | None = None  # a snapshot id, or an ISO time
    run_id: str | None = None
    job: str | None = None
    step: str | None = None  # "load" also stands for its mapped instances, such as "load[3]"
    where: Expression | None = None
    window: Windows | None = None

    def find(self, table: Table) -> TableEvent | None:
        start = None if self.after is None else _start(self.after)
        try:
            return table._handle.read(partial(self._find, table, start))
        except NoSuchTable:
            return None

    def _find(self, table: Table, start: int | datetime | None, state: TableState) -> TableEvent | None:
        metadata = state.metadata
        if (head := metadata.head(self.branch)) is None:
            return None
        parts = [] if self.where is None else [self.where]
        parts += [self.window.filter(table.schema)] if self.window else []
        where = all_of(parts) if parts else None
        if where is not None and not new_scan(state, where, ref=self.branch, limit=1).count():
            return None
        names_writer = any(name is not None for name in (self.run_id, self.job, self.step))
        if start is None and not names_writer:  # only the rows count, however old the commit that brought them
            return TableEvent(state.name, self.branch, head.id, "")
        if (names_writer or where is not None) and not keeps_history(state):
            logger.warning(
                "The catalog of %s shows only the current snapshot, so the awaited commit is missed if another "
                "follows it between two polls. Wait for its rows instead, with no writer and no `after`.",
                state.name,
            )
        counts = self._is_by_writer if names_writer else changes_rows
        found = [
            snapshot
            for snapshot in self._since(metadata, head, start)
            if counts(snapshot) and (where is None or Changes(state, (snapshot,)).may_touch(where))
        ]
        if not found:
            return None if names_writer else self._expired_write(state, head, start, where)
        changes = Changes(state, tuple(found))
        changes.partitions()  # read now, while the snapshots are there
        return TableEvent(state.name, self.branch, found[-1].id, "", changes=changes)

    def _expired_write(
        self, state: TableState, head: Snapshot, start: int | datetime | None, where: Expression | None
    ) -> TableEvent | None:
        """A commit that was compacted and expired between two looks. The compaction has kept its id and time."""
        tags = previous_write_tags(state.metadata, head)
        if where is not None or not isinstance(start, datetime) or PREVIOUS_WRITE_MS not in tags:
            return None
        is_after = int(tags[PREVIOUS_WRITE_MS]) > to_ms(start, "after")
        return TableEvent(state.name, self.branch, int(tags[PREVIOUS_WRITE]), "") if is_after else None

    def _is_by_writer(self, snapshot: Snapshot) -> bool:
        """An empty snapshot counts too: all that the run did may have been to advance a consumer."""
        summary = snapshot.summary
        step = summary.get(STEP, "")
        return (
            snapshot.operation != "replace"
            and self.run_id in (None, summary.get(RUN_ID))
            and self.job in (None, summary.get(JOB))
            and self.step in (None, step, step.partition("[")[0])
        )

    def _since(self, metadata: TableMetadata, head: Snapshot, start: int | datetime | None) -> list[Snapshot]:
        """Oldest first."""
        history = list(ancestry(metadata, head))[::-1]
        if start is None:
            return history
        if isinstance(start, datetime):
            # A published snapshot is as old as its staging, but main's log says when it arrived.
            limit, log = to_ms(start, "after"), metadata.entries("snapshot-log") if self.branch == MAIN else []
            arrived = {entry["snapshot-id"]: entry["timestamp-ms"] for entry in reversed(log)}
            return [s for s in history if arrived.get(s.id, s.timestamp_ms) > limit]
        if (between := snapshots_after(metadata, start, head, past_erasures=True)) is not None:
            return between
        if start in metadata.snapshots:  # it was rolled back, or is on another branch
            return [s for s in history if s.position > metadata.snapshots[start].position]
        if start == last_write_id(metadata, head):
            return []
        raise HistoryExpired(
            f"Snapshot {start} was expired, or never was this table's, so what came after it is not known. "
            "Wait for what comes after a time instead."
        )


def _start(after: str) -> int | datetime:
    if after.isdecimal():
        return int(after)
    try:
        if (moment := datetime.fromisoformat(after)).utcoffset() is not None:
            return moment
    except ValueError:
        pass
    raise InvalidArgument(f"after={after!r} is neither a snapshot id nor an ISO time with a zone. Give one of them.")
