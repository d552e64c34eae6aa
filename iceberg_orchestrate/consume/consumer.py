"""A consumer reads what is new in a source, and commits its watermark together with its output."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from ..catalog.abilities import LEASES, is_s3_tables, require_history, takes_leases
from ..catalog.base import Handle
from ..catalog.refusals import Refused
from ..commit.attempt import Attempt
from ..commit.checkpoints import REBUILD, Advance, state_of, stored_document, written_at
from ..commit.loop import commit
from ..commit.snapshots import write_base
from ..errors import ConsumerGap, IcebergError, InvalidArgument, NoSuchNamespace, NoSuchTable, require_choice
from ..run import READS, WRITE_MODE, Reads
from ..scan.changes import Changes, changelog_schema, labelled
from ..scan.pushdown.conditions import Condition
from ..scan.rows import Rows
from ..scan.table_scan import Scan, bind_filter, select
from ..spec.expressions import TRUE, Expression, all_of
from ..spec.filter_parser import as_expression
from ..spec.history import ERASURE, ancestry, changes_rows, same_commit, snapshots_after
from ..spec.leases import holding_point, lease_at, lease_name, leases_of, parse_lease_name
from ..spec.metadata import MAIN, Snapshot, TableMetadata
from ..spec.row_counts import rows_changed
from ..spec.updates import remove_ref, set_ref
from ..storage.state import TableState
from .watermarks import Watermark, mirrored_watermarks, watermark_key

logger = logging.getLogger("iceberg_orchestrate")


@dataclass(frozen=True)
class Consumer:
    """Reads what is new in a source table since its last batch was committed. Get it from `Table.consumer`.

    Attributes:
        name: The name under which the target stores how far this consumer has read.
        reads: What a batch holds, which is "rows", "changelog" or "partitions".
        columns: The columns that it reads. None for all.
        max_rows: The size at which a backlog is cut into batches, or None.
        branch: The source's branch.
        target_branch: The target's branch.
        where: The filter on the rows that it reads, or None.
    """

    name: str
    _source: Handle = field(repr=False)
    _target: Handle = field(repr=False)
    reads: Reads = "rows"
    columns: tuple[str, ...] | None = None
    max_rows: int | None = None
    branch: str = MAIN
    target_branch: str = MAIN
    where: str | Expression | None = field(default=None, compare=False)
    _holds_lease: bool = field(default=True, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip() or not self.name.isprintable():
            raise InvalidArgument(f"{self.name!r} cannot name a consumer. Give printable text.")
        require_choice("value for reads", self.reads, READS)
        if self.max_rows is not None and self.max_rows < 1:
            raise InvalidArgument(f"max_rows={self.max_rows} is not a positive number. Give 1 or more, or None.")

    @property
    def lease(self) -> str:
        """The name of the tag on the source that keeps unread snapshots from being expired."""
        return lease_name(self.name, self._target.name, self.target_branch)

    @property
    def watermark(self) -> int | None:
        """The id of the last source snapshot that was committed to the target. None before the first batch."""
        stored = self._stored(self._source.load(), self._target_metadata(), lenient=False)
        return stored.snapshot_id if stored else None

    def poll(self, full_refresh: bool = False) -> Batch | None:
        """Get what is new. The first batch is the whole table.

        Args:
            full_refresh: Get the whole table again, to overwrite the target with.

        Returns:
            A batch to pass as `consumed=` to the write of its output, or None if nothing is new.

        Raises:
            ConsumerGap: The source was rolled back, created again, or lost unread snapshots. Do a full refresh.
            NotAppendOnly: `reads` is "rows", and the source had rows deleted or overwritten.
        """
        return poll(self, full_refresh, self._target_metadata).batch

    def release(self) -> None:
        """Drop this consumer's lease, so that it no longer holds back the source's snapshot expiry.

        Its position stays, so it can go on for as long as the source keeps the snapshots since then.
        """
        commit(self._source, lambda a: a.apply([remove_ref(self.lease)] if self.lease in a.metadata.refs else []))

    def _next_batch(
        self, full_refresh: bool, target: TableMetadata | None, until: int | None, attempt: Attempt
    ) -> Polled:
        state, metadata = attempt.base, attempt.metadata
        if not full_refresh:
            require_history(state, "reading only what is new", "Read all of the table each time, and overwrite.")
        if self._holds_lease and not takes_leases(state):
            return replace(self, _holds_lease=False)._next_batch(full_refresh, target, until, attempt)
        head = metadata.existing_head(self.branch) if until is None else metadata.snapshot(until)
        start = self._stored(state, target, lenient=full_refresh)
        attempt.apply(map(remove_ref, self._left_behind(metadata, target, start)))

        goal = head.position if head else (0, 0)

        def polled(end: Snapshot, changes: Changes | None, restarts: bool = False) -> Polled:
            mark = Watermark(self.name, state.name, metadata.uuid, self.branch, end.id, end.sequence_number)
            key, label = watermark_key(self.name, metadata.uuid), f"watermark of consumer {self.name!r}"
            before = start.to_json() if start else None
            stored = stored_document(target, self.target_branch, key, lenient=True) if target else None
            read = {state.name: str(end.id)}
            advance = Advance(key, label, before, mark.to_json(), restarts, read, written_at(stored))
            batch = Batch(self, state, end, changes, advance)
            batch._rows()  # raises now if the range cannot be read as asked
            return Polled(state, start, batch, goal)

        if start is None or full_refresh:
            if head is None:
                return Polled(state, start, None, goal)
            # A lease on an ancestor covers the head too. It stays, in case an earlier batch is the one to commit.
            if metadata.head(self.lease) not in [*ancestry(metadata, head)]:
                self._hold(attempt, head.id)
            has_output = target is not None and write_base(target, self.target_branch) is not None
            return polled(head, None, restarts=full_refresh and (start is not None or has_output))
        since = snapshots_after(metadata, start.snapshot_id, head, past_erasures=True)
        if since is None:
            cause = "was rolled back past" if start.snapshot_id in metadata.snapshots else "no longer leads back to"
            if any(
                ERASURE in s.summary and s.sequence_number > start.sequence_number for s in ancestry(metadata, head)
            ):
                cause = "was partly removed by an erasure, and no longer leads back to"
            raise ConsumerGap(
                f"The history of {state.name} {cause} snapshot {start.snapshot_id}, which consumer {self.name!r} had "
                "read up to, so what is new since then is not known.",
                REBUILD,
            )
        if start.snapshot_id in metadata.snapshots or since:  # mends a lease that a crash left behind, or was released
            self._hold(attempt, holding_point(metadata, start.snapshot_id, since))
        taken = self._within_limit(metadata, since)
        if not any(map(changes_rows, taken)):
            return Polled(state, start, None, goal)
        return polled(taken[-1], Changes(state, tuple(filter(changes_rows, taken))))

    def _left_behind(
        self, source: TableMetadata, target: TableMetadata | None, start: Watermark | None
    ) -> Iterator[str]:
        """This consumer's leases that another engine's rename or drop, or a crash, has left without a target."""
        read = source.snapshots.get(start.snapshot_id) if start else None
        for lease, ref in leases_of(source).items():
            consumer, table, branch = parse_lease_name(lease)
            held = source.snapshots[ref.snapshot_id].position
            if lease == self.lease or consumer != self.name or read is None or target is None:
                is_gone = lease == self.lease and not self._holds_lease
            elif table == self._target.name:  # one at our watermark may be for a branch whose first batch is under way
                is_gone = branch != MAIN and branch not in target.refs and held < read.position
            else:
                was_renamed = self.lease not in source.refs and branch == self.target_branch and held <= read.position
                is_gone = was_renamed and _metadata_of(Handle(self._target.backend, tuple(table.split(".")))) is None
            yield from [lease] * is_gone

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
        if self._holds_lease and attempt.metadata.refs.get(self.lease) != lease_at(snapshot_id):
            if self.lease not in attempt.metadata.refs and is_s3_tables(attempt.base.storage.properties):
                logger.warning(
                    "A consumer keeps its unread snapshots with a tag (its lease), and S3 Tables stops its own "
                    "expiry of a table that has one. Expire %s with this library, or set %s=false.",
                    attempt.base.name,
                    LEASES,
                )
            attempt.read_refs.add(self.branch)
            attempt.apply([set_ref(self.lease, lease_at(snapshot_id))])

    def _target_metadata(self) -> TableMetadata | None:
        return _metadata_of(self._target)

    def _stored(self, source: TableState, target: TableMetadata | None, lenient: bool) -> Watermark | None:
        if target is None:
            return None
        key = watermark_key(self.name, source.metadata.uuid)
        stored = state_of(stored_document(target, self.target_branch, key, lenient=lenient))
        earlier = (w for w in mirrored_watermarks(target, self.target_branch) if w.source_uuid != source.metadata.uuid)
        if not stored and not lenient and any((w.consumer, w.source) == (self.name, source.name) for w in earlier):
            raise ConsumerGap(f"{source.name} was dropped and re-created since {self.name!r} read it.", REBUILD)
        return Watermark.from_json(stored) if stored else None


@dataclass(frozen=True)
class Polled:
    source: TableState
    start: Watermark | None
    batch: Batch | None
    head_position: tuple[int, int]

    @property
    def position(self) -> int | None:
        """The snapshot that the target has consumed."""
        return self.start.snapshot_id if self.start else None


def poll(
    consumer: Consumer, full_refresh: bool, target: Callable[[], TableMetadata | None], until: int | None = None
) -> Polled:
    """`target` may give a state that its caller has loaded anyway. `until` stands in for the source's head."""

    def poll_as(reader: Consumer, metadata: Callable[[], TableMetadata | None]) -> Polled:
        return commit(reader._source, lambda a: reader._next_batch(full_refresh, metadata(), until, a)).result

    def once(metadata: Callable[[], TableMetadata | None]) -> Polled:
        try:
            return poll_as(consumer, metadata)
        except Refused as refusal:  # without a lease an expiry can cause a gap, which is an error and never a wrong row
            logger.warning(
                "Consumer %r goes on without a lease, since the catalog refused one on %s (%s). Snapshot expiry may "
                "then remove what it has not read. Allow it to create tags there, or set %s=false.",
                *(consumer.name, consumer._source.name, refusal.words, LEASES),
            )
            return poll_as(replace(consumer, _holds_lease=False), metadata)

    # Source and target are loaded one after the other, so a twin's commit in between can look like a gap.
    with contextlib.suppress(ConsumerGap):
        return once(target)
    return once(consumer._target_metadata)


def _metadata_of(table: Handle) -> TableMetadata | None:
    try:
        return table.load().metadata
    except (NoSuchTable, NoSuchNamespace):
        return None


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
    """What is new for a consumer, from `Consumer.poll`. Read it with the methods of `Rows`.

    Pass it as `consumed=` to the write that stores its output. Until that commits, polls give these rows again.

    Attributes:
        changes: The source's `Changes` that it covers. None when the batch is the whole table.
    """

    _consumer: Consumer
    _state: TableState
    _end: Snapshot
    changes: Changes | None
    advance: Advance

    def __repr__(self) -> str:
        return f"Batch({self._state.name!r}, up to snapshot {self.snapshot_id}{', whole table' * self.is_full})"

    @property
    def table_name(self) -> str:
        """The source table's name."""
        return self._state.name

    @property
    def snapshot_id(self) -> int:
        """The last source snapshot that the batch covers."""
        return self._end.id

    @property
    def is_full(self) -> bool:
        """Whether the batch is the whole table, as the first one and a full refresh are."""
        return self.changes is None

    @property
    def where(self) -> Expression:
        """The changed partitions, as a filter for `target.overwrite(..., where=batch.where)`."""
        return TRUE if self.changes is None else self.changes.partition_filter()

    @property
    def schema(self) -> pa.Schema:
        """The batch's columns, as an Arrow schema."""
        rows = self._rows()
        return changelog_schema(rows._fields) if isinstance(rows, Scan) and self._is_changelog else rows.schema

    @property
    def _is_changelog(self) -> bool:
        return self._consumer.reads == "changelog"

    def _rows(self) -> Rows:
        consumer, schema = self._consumer, self._state.metadata.schema
        if self.changes is None or consumer.reads == "partitions":
            where = self.where if consumer.where is None else all_of([self.where, as_expression(consumer.where)])
            return Scan(self._state, self._end, select(schema, consumer.columns), bind_filter(where, schema))
        read = self.changes.changelog if self._is_changelog else self.changes.appended
        return read(consumer.where, consumer.columns)

    def _tables(self, bounded: bool) -> Iterator[Any]:
        tables = self._rows()._tables(bounded)
        if self._is_changelog and self.is_full:
            schema = self.schema
            return (labelled(rows.columns, schema, "INSERT", 0, self.snapshot_id) for rows in tables)
        return tables

    def _for_engine(self, names: Sequence[str], condition: Condition) -> Iterator[pa.Table]:
        if self._is_changelog:
            return super()._for_engine(names, condition)
        return self._rows()._for_engine(names, condition)

    @property
    def kept_in(self) -> tuple[str, str]:
        return self._consumer._target.name, self._consumer.target_branch

    def acknowledge(self) -> None:
        """Move the lease up. If that fails the lease only keeps more than it must, until the next poll."""
        consumer = self._consumer
        if not consumer._holds_lease:
            return

        def move_lease(attempt: Attempt) -> None:
            held = attempt.metadata.head(consumer.lease)
            is_behind = held is None or held.position < self._end.position or self.advance.restarts
            if is_behind and self._end.id in attempt.metadata.snapshots:
                attempt.apply([set_ref(consumer.lease, lease_at(self._end.id))] if held != self._end else [])

        try:
            commit(consumer._source, move_lease, table_uuid=self._state.metadata.uuid)
        except IcebergError as error:
            logger.warning(
                "The lease %r on %s was not advanced, so it keeps more snapshots than needed until the next poll: %s",
                consumer.lease,
                self._state.name,
                error,
            )
