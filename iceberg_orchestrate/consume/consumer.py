"""A consumer reads what is new in a source, and commits its watermark together with its output."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

from ..catalog.base import Handle
from ..commit.attempt import Attempt
from ..commit.loop import commit
from ..commit.snapshots import write_base
from ..commit.watermarks import Advance, Watermark, mirrored_watermarks, stored_watermark, watermark_key
from ..errors import ConsumerGap, IcebergError, InvalidArgument, NoSuchTable, require_choice
from ..run import WRITE_MODE
from ..scan.changes import Changes, changelog_schema, labelled
from ..scan.rows import Rows
from ..scan.table_scan import Scan, bind_filter, select
from ..spec.expressions import TRUE, Expression
from ..spec.history import ancestry, changes_rows, same_commit, snapshots_after
from ..spec.leases import lease_at, lease_name
from ..spec.metadata import MAIN, Snapshot, TableMetadata
from ..spec.row_counts import rows_changed
from ..spec.updates import remove_ref, set_ref
from ..storage.state import TableState

logger = logging.getLogger("iceberg_orchestrate")

READS = ("rows", "changelog", "partitions")
_REFRESH = "Rebuild the target: poll(full_refresh=True), and overwrite the target with that batch."


@dataclass(frozen=True)
class Consumer:
    name: str
    _source: Handle = field(repr=False)
    _target: Handle = field(repr=False)
    reads: str = "rows"
    columns: tuple[str, ...] | None = None
    max_rows: int | None = None
    branch: str = MAIN
    target_branch: str = MAIN

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip() or not self.name.isprintable():
            raise InvalidArgument(f"{self.name!r} cannot name a consumer. Give printable text.")
        require_choice("value for reads", self.reads, READS)
        if self.max_rows is not None and self.max_rows < 1:
            raise InvalidArgument(f"max_rows={self.max_rows} lets no row through. Give 1 or more, or None.")

    @property
    def lease(self) -> str:
        """The name of the tag on the source that keeps expiry from what this consumer has not read."""
        return lease_name(self.name, self._target.name, self.target_branch)

    @property
    def watermark(self) -> int | None:
        """The source snapshot that the target reflects."""
        stored = self._stored(self._source.load(), lenient=False)
        return stored.snapshot_id if stored else None

    def poll(self, full_refresh: bool = False) -> Batch | None:
        """What is new, or None. The first batch, like a full refresh, is the whole table."""
        # Source and target are loaded one after the other, so a twin's commit in between can look like a gap.
        with contextlib.suppress(ConsumerGap):
            return commit(self._source, partial(self._next_batch, full_refresh)).result
        return commit(self._source, partial(self._next_batch, full_refresh)).result

    def release(self) -> None:
        """Give up the lease. The watermark stays, so the consumer can go on for as long as the history does."""
        commit(self._source, lambda a: a.apply([remove_ref(self.lease)] if self.lease in a.metadata.refs else []))

    def _next_batch(self, full_refresh: bool, attempt: Attempt) -> Batch | None:
        state, metadata = attempt.base, attempt.metadata
        head = metadata.existing_head(self.branch)
        start = self._stored(state, lenient=full_refresh)
        if start is None or full_refresh:
            if head is None:
                return None
            # A lease on an ancestor covers the head too. It stays, in case an earlier batch is the one to commit.
            if metadata.head(self.lease) not in [*ancestry(metadata, head)]:
                self._hold(attempt, head.id)
            restarts = full_refresh and (start is not None or self._has_output())
            return Batch(self, state, head, None, Advance(start, self._watermark_at(state, head), restarts))
        since = snapshots_after(metadata, start.snapshot_id, head)
        if since is None:
            cause = "was rolled back past" if start.snapshot_id in metadata.snapshots else "no longer leads back to"
            raise ConsumerGap(
                f"The history of {state.name} {cause} snapshot {start.snapshot_id}, which consumer {self.name!r} had "
                f"read up to, so what is new since then is not known. {_REFRESH}"
            )
        if start.snapshot_id in metadata.snapshots or since:  # mends a lease that a crash left behind, or was released
            self._hold(attempt, start.snapshot_id if start.snapshot_id in metadata.snapshots else since[0].id)
        taken = self._within_limit(metadata, since)
        if not any(map(changes_rows, taken)):
            return None
        changes = Changes(state, tuple(filter(changes_rows, taken)))
        batch = Batch(self, state, taken[-1], changes, Advance(start, self._watermark_at(state, taken[-1])))
        batch._rows()  # raises now if the range cannot be read as asked
        return batch

    def _within_limit(self, metadata: TableMetadata, snapshots: list[Snapshot]) -> list[Snapshot]:
        """Whole commits only, and always one, since the table's readers never saw the state inside a commit."""
        if self.max_rows is None:
            return snapshots
        taken: list[Snapshot] = []
        rows = 0
        for whole in _whole_commits(metadata, self.branch, snapshots):
            more = rows_changed(whole).written
            if rows and more and rows + more > self.max_rows:
                break
            taken += whole
            rows += more
        return taken

    def _hold(self, attempt: Attempt, snapshot_id: int) -> None:
        if attempt.metadata.refs.get(self.lease) != lease_at(snapshot_id):
            attempt.read_refs.add(self.branch)
            attempt.apply([set_ref(self.lease, lease_at(snapshot_id))])

    def _watermark_at(self, state: TableState, snapshot: Snapshot) -> Watermark:
        return Watermark(self.name, state.name, state.metadata.uuid, self.branch, snapshot.id, snapshot.sequence_number)

    def _target_metadata(self) -> TableMetadata | None:
        try:
            return self._target.load().metadata
        except NoSuchTable:
            return None

    def _has_output(self) -> bool:
        target = self._target_metadata()
        return target is not None and write_base(target, self.target_branch) is not None

    def _stored(self, source: TableState, lenient: bool) -> Watermark | None:
        target = self._target_metadata()
        if target is None:
            return None
        branch = self.target_branch if self.target_branch in target.refs else MAIN
        key = watermark_key(self.name, source.metadata.uuid)
        try:
            stored = stored_watermark(target, branch, write_base(target, branch), key)
            earlier = (w for w in mirrored_watermarks(target, branch) if w.source_uuid != source.metadata.uuid)
            if stored is None and any((w.consumer, w.source) == (self.name, source.name) for w in earlier):
                raise ConsumerGap(f"{source.name} was dropped and made anew since {self.name!r} read it. {_REFRESH}")
        except ConsumerGap:
            if not lenient:
                raise
            return None
        return stored


def _whole_commits(metadata: TableMetadata, branch: str, snapshots: list[Snapshot]) -> Iterator[list[Snapshot]]:
    """Main's log has only the last snapshot of a publish or of a transaction, whichever engine made it."""
    log = metadata.entries("snapshot-log") if branch == MAIN else []
    logged, since = {entry["snapshot-id"] for entry in log}, log and metadata.snapshots.get(log[0]["snapshot-id"])
    start = 0
    for end, (earlier, later) in enumerate(itertools.pairwise(snapshots), 1):
        passed_through = since and earlier.position > since.position and earlier.id not in logged
        # PyIceberg's overwrite is a delete and then an append, with nothing to say that they belong together.
        removes = WRITE_MODE not in earlier.summary and earlier.operation in ("delete", "overwrite")
        if not (same_commit(earlier, later) or passed_through or (removes and later.operation == "append")):
            yield snapshots[start:end]
            start = end
    yield snapshots[start:]


@dataclass(frozen=True, repr=False)
class Batch(Rows):
    """Pass it as `consumed=` to the write that stores its output. Until that commits, polls give it again."""

    _consumer: Consumer
    _state: TableState
    _end: Snapshot
    changes: Changes | None  # None when the batch is the whole table
    advance: Advance

    def __repr__(self) -> str:
        return f"Batch({self._state.name!r}, up to snapshot {self.snapshot_id}{', whole table' * self.is_full})"

    @property
    def table_name(self) -> str:
        return self._state.name

    @property
    def snapshot_id(self) -> int:
        return self._end.id

    @property
    def is_full(self) -> bool:
        return self.changes is None

    @property
    def where(self) -> Expression:
        """The changed partitions, as a filter for `target.overwrite(..., where=batch.where)`."""
        return TRUE if self.changes is None else self.changes.partition_filter()

    @property
    def schema(self) -> pa.Schema:
        rows = self._rows()
        return changelog_schema(rows._fields) if isinstance(rows, Scan) and self._is_changelog else rows.schema

    @property
    def _is_changelog(self) -> bool:
        return self._consumer.reads == "changelog"

    def _rows(self) -> Rows:
        reads, columns, schema = self._consumer.reads, self._consumer.columns, self._state.metadata.schema
        if self.changes is None or reads == "partitions":
            return Scan(self._state, self._end, select(schema, columns), bind_filter(self.where, schema))
        return self.changes.changelog(columns=columns) if self._is_changelog else self.changes.appended(columns=columns)

    def _tables(self, bounded: bool) -> Iterator[Any]:
        tables = self._rows()._tables(bounded)
        if self._is_changelog and self.is_full:
            schema = self.schema
            return (labelled(rows.columns, schema, "INSERT", 0, self.snapshot_id) for rows in tables)
        return tables

    def require_target(self, name: str, branch: str) -> None:
        consumer = self._consumer
        if (name, branch) != (consumer._target.name, consumer.target_branch):
            raise InvalidArgument(
                f"This batch is for {consumer._target.name} (branch {consumer.target_branch!r}), where its consumer "
                f"looks for the watermark, not for {name} (branch {branch!r}). Make a consumer with that target."
            )

    def acknowledge(self) -> None:
        """Move the lease up. If that fails the lease only keeps more than it must, until the next poll."""
        consumer = self._consumer

        def move_lease(attempt: Attempt) -> None:
            held = attempt.metadata.head(consumer.lease)
            is_behind = held is None or held.position < self._end.position or self.advance.restarts
            if is_behind and self._end.id in attempt.metadata.snapshots:
                attempt.apply([set_ref(consumer.lease, lease_at(self._end.id))] if held != self._end else [])

        try:
            commit(consumer._source, move_lease, table_uuid=self._state.metadata.uuid)
        except IcebergError as error:
            logger.warning("The lease %r on %s was not advanced: %s", consumer.lease, self._state.name, error)
