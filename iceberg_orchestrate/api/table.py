"""The Table facade. It holds no state and no logic: each call loads the table and hands over to the layers below."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import pyarrow as pa

from ..catalog.base import Handle, parse_identifier
from ..commit import refs
from ..commit.attempt import Attempt
from ..commit.bookkeeping import shown_properties
from ..commit.loop import commit
from ..commit.publish import Publication
from ..consume import leases
from ..consume.checkpoint import Checkpoint, read_checkpoint
from ..consume.consumer import Batch, Consumer
from ..consume.watcher import OPERATIONS, Watcher
from ..errors import NoSuchSnapshot, NoSuchTable, did_you_mean
from ..ingest.add_files import Paths
from ..ingest.load_logs import follow_main, move_branch
from ..inspect.tables import Inspect
from ..run import Run
from ..scan.changes import Changes, new_changes
from ..scan.table_scan import Scan, new_scan
from ..spec.arrow_types import arrow_schema
from ..spec.expressions import Expression
from ..spec.leases import leases_of, parse_lease_name
from ..spec.metadata import MAIN, Snapshot
from ..spec.partitioning import as_list, describe_sort_order, describe_spec
from ..spec.updates import remove_ref
from ..storage.state import TableState
from ..write.alterations import Alterations
from ..write.pending import PendingWrite, as_consumed
from ..write.results import WriteResult, result_of
from ..write.unit_of_work import Alteration
from .transaction import Audit, Transaction, write_alone
from .upkeep import Filter, Upkeep

Consumed = Batch | Checkpoint | Iterable[Batch | Checkpoint] | None


class Table(Alterations, Upkeep):
    """A live handle: every call sees the table as it is at that moment. It can be pickled and shared by threads."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def __repr__(self) -> str:
        return f"Table({self.name!r})"

    @property
    def name(self) -> str:
        return self._handle.name

    @property
    def uuid(self) -> str:
        return self._handle.load().metadata.uuid

    @property
    def location(self) -> str:
        return self._handle.load().metadata.location

    @property
    def metadata_location(self) -> str:
        return self._handle.load().metadata_location

    @property
    def format_version(self) -> int:
        return self._handle.load().metadata.format_version

    @property
    def schema(self) -> pa.Schema:
        return arrow_schema(self._handle.load().metadata.schema.fields)

    @property
    def partition_by(self) -> list[str]:
        metadata = self._handle.load().metadata
        return describe_spec(metadata.spec, metadata.schema)

    @property
    def sort_by(self) -> list[str]:
        metadata = self._handle.load().metadata
        return describe_sort_order(metadata.sort_order, metadata.schema)

    @property
    def properties(self) -> Mapping[str, str]:
        return shown_properties(self._handle.load().metadata)

    @property
    def inspect(self) -> Inspect:
        """Metadata tables, as Arrow tables with Spark's columns."""
        return Inspect(self._handle)

    def snapshot(self, snapshot_id: int | str | None = None, *, ref: str = MAIN) -> Snapshot | None:
        """By id, or else the head of a branch or tag, which is None before the first write."""
        metadata = self._handle.load().metadata
        return metadata.head(ref) if snapshot_id is None else metadata.snapshot(snapshot_id)

    # Reading

    def scan(
        self,
        where: Filter = None,
        columns: Sequence[str] | None = None,
        snapshot_id: int | str | None = None,
        as_of: datetime | None = None,
        ref: str | None = None,
        *,
        limit: int | None = None,
    ) -> Scan:
        return new_scan(self._handle.load(), where, columns, snapshot_id, as_of, ref, limit)

    def changes(self, since: int | str | None = None, until: int | str | None = None, *, branch: str = MAIN) -> Changes:
        """What happened after the snapshot `since`, up to and with `until`. By default: all history, to the head."""
        return new_changes(self._handle.load(), since, until, branch)

    def consumer(
        self,
        name: str,
        into: Table | str,
        *,
        reads: str = "rows",
        columns: Sequence[str] | None = None,
        max_rows: int | None = None,
        branch: str = MAIN,
        target_branch: str = MAIN,
        where: Filter = None,
    ) -> Consumer:
        """`reads` is "rows" (appended), "changelog" or "partitions" (all rows of those that changed).

        `into` may be the name of a table in this catalog that does not exist yet.
        """
        target = into._handle if isinstance(into, Table) else Handle(self._handle.backend, parse_identifier(into))
        chosen = None if columns is None else tuple(as_list(columns))
        return Consumer(name, self._writable, target, reads, chosen, max_rows, branch, target_branch, where)

    def checkpoint(self, name: str, *, branch: str = MAIN, full_refresh: bool = False) -> Checkpoint:
        """A named JSON value that is committed with rows, such as a page token. The table need not exist yet.

        With `full_refresh` its value is None, and the write that it is given to has to be an overwrite.
        """
        try:
            metadata = self._handle.load().metadata
        except NoSuchTable:
            metadata = None
        return read_checkpoint(self.name, metadata, name, branch, full_refresh)

    def release_lease(self, name: str) -> None:
        """Drop the leases of a consumer that is gone, by its name or the lease's, so that expiry can go on."""

        def operation(attempt: Attempt) -> None:
            owners = {lease: parse_lease_name(lease)[0] for lease in leases_of(attempt.metadata)}
            if not (found := [lease for lease, owner in owners.items() if name in (lease, owner)]):
                raise NoSuchSnapshot(f"{self.name} has no lease of {name!r}. {did_you_mean(name, owners.values())}")
            attempt.apply(map(remove_ref, found))
            attempt.needs_receipt = True

        commit(self._writable, operation)

    def watcher(
        self, *, branch: str = MAIN, operations: Sequence[str] = OPERATIONS, where: Filter = None, min_rows: int = 0
    ) -> Watcher:
        return Watcher(self._handle, branch, tuple(as_list(operations)), where, min_rows)

    # Writing

    def transaction(
        self,
        *,
        run: Run | None = None,
        branch: str = MAIN,
        on_rerun: str = "skip",
        consumed: Consumed = None,
        audit: Audit = None,
    ) -> Transaction:
        return self._transaction("transaction", run, branch, on_rerun, consumed, audit)

    def append(
        self,
        data: Any,
        *,
        run: Run | None = None,
        branch: str = MAIN,
        on_rerun: str = "skip",
        consumed: Consumed = None,
        audit: Audit = None,
        evolve_schema: bool = False,
        timezone: str | None = None,
    ) -> WriteResult:
        """Add rows. Of a `NewFiles` or a `Query` with a cursor, only those that are new."""
        add = partial(Transaction.append, evolve_schema=evolve_schema, timezone=timezone)
        return self._write("append", data, add, run, branch, consumed, audit, on_rerun)

    def add_files(
        self,
        paths: Paths,
        *,
        run: Run | None = None,
        branch: str = MAIN,
        on_rerun: str = "skip",
        consumed: Consumed = None,
        audit: Audit = None,
    ) -> WriteResult:
        """Append existing Parquet files, given as paths, folders or globs, without copying them.

        Each is read once, and refused if the table has had it, if it does not fit, or if it spans partitions.
        From then on the files are the table's: expiry, erase and purge may delete them.
        """
        with self._transaction("append", run, branch, on_rerun, consumed, audit) as write:
            write.add_files(paths)
        return write.result

    def overwrite(
        self,
        data: Any,
        where: Filter = None,
        *,
        run: Run | None = None,
        branch: str = MAIN,
        consumed: Consumed = None,
        audit: Audit = None,
        evolve_schema: bool = False,
        timezone: str | None = None,
        replace_schema: bool = False,
    ) -> WriteResult:
        """Replace the rows that pass `where`, or all rows. Every new row has to pass it too.

        With `replace_schema`, the table gets the data's columns in the same commit, and loses the others.
        """
        options: dict[str, Any] = {"evolve_schema": evolve_schema, "replace_schema": replace_schema}
        add = partial(Transaction.overwrite, where=where, timezone=timezone, **options)
        return self._write("overwrite", data, add, run, branch, consumed, audit)

    def overwrite_partitions(
        self,
        data: Any,
        *,
        run: Run | None = None,
        branch: str = MAIN,
        consumed: Consumed = None,
        audit: Audit = None,
        evolve_schema: bool = False,
        timezone: str | None = None,
    ) -> WriteResult:
        """Replace the partitions that the data has rows in."""
        add = partial(Transaction.overwrite_partitions, evolve_schema=evolve_schema, timezone=timezone)
        return self._write("overwrite_partitions", data, add, run, branch, consumed, audit)

    def upsert(
        self,
        data: Any,
        on: Sequence[str] | None = None,
        *,
        update: bool = True,
        insert: bool = True,
        run: Run | None = None,
        branch: str = MAIN,
        consumed: Consumed = None,
        audit: Audit = None,
        evolve_schema: bool = False,
        timezone: str | None = None,
    ) -> WriteResult:
        """Update the rows whose key is in the data, and insert the rest."""
        add = partial(
            Transaction.upsert, on=on, update=update, insert=insert, evolve_schema=evolve_schema, timezone=timezone
        )
        return self._write("upsert", data, add, run, branch, consumed, audit)

    def merge(
        self,
        data: Any,
        on: str | Sequence[str] | None = None,
        *,
        order_by: str | Sequence[str] | None = None,
        delete_when: str | Expression | None = None,
        exclude: str | Sequence[str] | None = None,
        delete_missing: bool | str | Expression = False,
        history: bool = False,
        track: str | Sequence[str] | None = None,
        run: Run | None = None,
        branch: str = MAIN,
        consumed: Consumed = None,
        audit: Audit = None,
        evolve_schema: bool = False,
        timezone: str | None = None,
    ) -> WriteResult:
        """Apply changes by the key `on`, in one snapshot. The outcome does not depend on the order they come in.

        For each key, the row with the greatest `order_by` wins. Rows that pass `delete_when` delete their key.
        `exclude` names columns of the data that are not stored. `delete_missing` deletes the table's rows, or those
        that pass a filter, whose key is not in the data. `history` keeps every version of a row, between `valid_from`
        and `valid_to`; `track` names the columns whose change opens a version.
        """
        add = partial(
            Transaction.merge,
            on=on,
            order_by=order_by,
            delete_when=delete_when,
            exclude=exclude,
            delete_missing=delete_missing,
            history=history,
            track=track,
            evolve_schema=evolve_schema,
            timezone=timezone,
        )
        return self._write("merge", data, add, run, branch, consumed, audit)

    def update(
        self,
        values: Mapping[str, Any],
        where: str | Expression,
        *,
        run: Run | None = None,
        branch: str = MAIN,
        consumed: Consumed = None,
        audit: Audit = None,
        timezone: str | None = None,
    ) -> WriteResult:
        """Set columns to these values, in the rows that pass the filter. A struct's field is named like "a.b"."""
        with self._transaction("update", run, branch, "skip", consumed, audit) as write:
            write.update(values, where, timezone=timezone)
        return write.result

    def delete(
        self,
        where: str | Expression,
        *,
        run: Run | None = None,
        branch: str = MAIN,
        consumed: Consumed = None,
        audit: Audit = None,
    ) -> WriteResult:
        with self._transaction("delete", run, branch, "skip", consumed, audit) as write:
            write.delete(where)
        return write.result

    def _write(
        self,
        mode: str,
        data: Any,
        add: Callable[[Transaction, Any], None],
        run: Run | None,
        branch: str,
        consumed: Consumed,
        audit: Audit,
        on_rerun: str = "skip",
    ) -> WriteResult:
        checks = audit if audit is None or callable(audit) else list(audit)  # each commit of a backlog makes them
        batches: list[Any] = as_consumed(consumed)
        begin = partial(self._transaction, mode, run, branch, on_rerun, batches, checks)
        return write_alone(begin, data, add, may_repeat=not batches)

    def _transaction(
        self, mode: str, run: Run | None, branch: str, on_rerun: str, consumed: Consumed, audit: Audit
    ) -> Transaction:
        batches, handle = as_consumed(consumed), self._writable
        pending = PendingWrite(handle, handle.load(), mode, run, branch, on_rerun, audit)
        pending.consume(batches)
        return Transaction(pending)

    def _alter(self, alteration: Alteration) -> None:
        def operation(attempt: Attempt) -> None:
            attempt.apply(alteration(attempt.metadata))
            attempt.needs_receipt = True

        commit(self._writable, operation)

    # Branches and tags

    def create_tag(
        self,
        name: str,
        snapshot_id: int | str | None = None,
        *,
        max_age: timedelta | None = None,
        replace: bool = False,
    ) -> int:
        """Returns the tagged snapshot's id. Expiry drops the tag once that snapshot is older than `max_age`."""
        limit = refs.milliseconds(max_age, "max_age")
        return commit(
            self._writable, lambda a: refs.create_ref(a, name, "tag", snapshot_id, replace, max_ref_age_ms=limit)
        ).result

    def create_branch(
        self,
        name: str,
        snapshot_id: int | str | None = None,
        *,
        max_age: timedelta | None = None,
        retain_last: int | None = None,
        retain_for: timedelta | None = None,
        replace: bool = False,
    ) -> int:
        """`retain_last` and `retain_for` are the branch's own rules for expiry."""
        limits = {
            "max_ref_age_ms": refs.milliseconds(max_age, "max_age"),
            "max_snapshot_age_ms": refs.milliseconds(retain_for, "retain_for"),
            "min_snapshots_to_keep": refs.positive(retain_last, "retain_last"),
        }
        return commit(
            self._writable, lambda a: refs.create_ref(a, name, "branch", snapshot_id, replace, **limits)
        ).result

    def drop_tag(self, name: str) -> None:
        commit(self._writable, partial(refs.drop_ref, name=name, kind="tag"))

    def drop_branch(self, name: str) -> None:
        """The leases of consumers that wrote to it end too."""

        def operation(attempt: Attempt) -> TableState:
            refs.drop_ref(attempt, name, "branch")
            return attempt.base

        leases.end_leases(self._handle.backend, commit(self._writable, operation).result, name)

    def publish(self, branch: str, *, into: str = MAIN, snapshot_id: int | str | None = None) -> WriteResult:
        """Bring a branch's new snapshots to `into`. With `snapshot_id`, only if the branch is still at that one."""
        publication = Publication(branch, into, snapshot_id)
        done = commit(self._writable, lambda attempt: (attempt.base, publication.stage(attempt)))
        before, gained = done.result
        leases.follow_publish(self._handle.backend, before, done.state, into)
        follow_main(self._handle, done.state)
        return result_of(gained, done.state.metadata.head(into), skipped=not gained)

    def rollback(self, snapshot_id: int | str, *, branch: str = MAIN) -> int:
        return move_branch(self._writable, lambda attempt: refs.roll_back(attempt, branch, snapshot_id))

    def undo(self, run: Run | str, *, branch: str = MAIN, job: str | None = None) -> int | None:
        """Roll back to just before a Run, or all writes of a run id. Refuses if that would lose later writes.

        If several jobs have used the id, as scheduled DAGs do, `job` has to say which is meant.
        """
        return move_branch(self._writable, lambda attempt: refs.undo_run(attempt, branch, run, job))
