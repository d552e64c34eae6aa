"""The Table facade. It holds no state and no logic: each call loads the table and hands over to the layers below."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import cast

import pyarrow as pa

from ..catalog.base import Handle, parse_identifier
from ..commit import refs
from ..commit.attempt import Attempt
from ..commit.bookkeeping import shown_properties
from ..commit.loop import commit
from ..commit.publish import Publication
from ..consume import leases
from ..consume.checkpoint import Checkpoint, read_checkpoint
from ..consume.consumer import Consumer
from ..consume.watcher import OPERATIONS, Watcher
from ..errors import NoSuchSnapshot, NoSuchTable, did_you_mean
from ..ingest.load_logs import follow_main, move_branch
from ..inspect.tables import Inspect
from ..run import Operation, Reads, Run
from ..scan.changes import Changes, new_changes
from ..scan.table_scan import Scan, new_scan
from ..spec.arrow_types import arrow_schema
from ..spec.leases import leases_of, parse_lease_name
from ..spec.metadata import MAIN, Snapshot
from ..spec.partitioning import as_list, describe_sort_order, describe_spec
from ..spec.updates import remove_ref
from ..storage.state import TableState
from ..write.alterations import Alterations
from ..write.results import WriteResult, result_of
from ..write.unit_of_work import Alteration
from .upkeep import Filter, Upkeep
from .writes import Writes


class Table(Alterations, Upkeep, Writes):
    """An Iceberg table. Get one from `Catalog.create_table` or `Catalog.load_table`.

    It is a live handle: every call sees the table as it is at that moment. It can be pickled, and shared by threads.
    Each write is atomic, and is retried if another writer commits first. A filter is text, such as "amount > 10", or an
    `Expression`.

    Any call may raise `NoSuchTable`, `CatalogError` or `StorageError`. Any write may also raise `CommitConflict` (it
    did not happen), `CommitUnknown` (retry it with the same `Run`), `AuditFailed`, `AlreadyWritten` or
    `HistoryExpired`.

    Example:
        >>> import pyarrow as pa
        >>> from iceberg_orchestrate import load_catalog
        >>> catalog = load_catalog()
        >>> rows = pa.table({"id": [1, 2], "region": ["north", "south"], "amount": [30, 12]})
        >>> orders = catalog.create_table("shop.orders", rows.schema)
        >>> orders.append(rows).added_rows
        2
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def __repr__(self) -> str:
        return f"Table({self.name!r})"

    @property
    def name(self) -> str:
        """The table's full name, such as "shop.orders"."""
        return self._handle.name

    @property
    def uuid(self) -> str:
        """The table's unique id. A rename keeps it, and a table that is dropped and created again gets another."""
        return self._handle.load().metadata.uuid

    @property
    def location(self) -> str:
        """The table's folder in storage."""
        return self._handle.load().metadata.location

    @property
    def metadata_location(self) -> str:
        """The current metadata file."""
        return self._handle.load().metadata_location

    @property
    def format_version(self) -> int:
        """The Iceberg format version, which is 1, 2 or 3."""
        return self._handle.load().metadata.format_version

    @property
    def schema(self) -> pa.Schema:
        """The current columns, as an Arrow schema."""
        return arrow_schema(self._handle.load().metadata.schema.fields)

    @property
    def partition_by(self) -> list[str]:
        """The current partitioning, such as `["day(at)"]`. Empty if there is none."""
        metadata = self._handle.load().metadata
        return describe_spec(metadata.spec, metadata.schema)

    @property
    def sort_by(self) -> list[str]:
        """The current sort order. Empty if there is none."""
        metadata = self._handle.load().metadata
        return describe_sort_order(metadata.sort_order, metadata.schema)

    @property
    def properties(self) -> Mapping[str, str]:
        """The table's properties. Change them with `set_properties`."""
        return shown_properties(self._handle.load().metadata)

    @property
    def inspect(self) -> Inspect:
        """The metadata tables, such as `table.inspect.snapshots()`."""
        return Inspect(self._handle)

    def snapshot(self, snapshot_id: int | str | None = None, *, ref: str = MAIN) -> Snapshot | None:
        """Get a snapshot: by default the current one on main.

        Args:
            snapshot_id: The snapshot's id.
            ref: The branch or tag whose current snapshot to get, if no id is given.

        Returns:
            The snapshot. None before the first write, and for a branch or tag that does not exist.

        Raises:
            NoSuchSnapshot: No snapshot has that id. It may have been expired.
        """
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
        """Choose rows to read: by default all that main has now. They are read when you call `to_arrow` or the like.

        Args:
            where: A filter on the rows.
            columns: The columns to read. A struct's field is named like "address.city".
            snapshot_id: Read this snapshot.
            as_of: Read the table as it was at this time, which needs a time zone.
            ref: Read this branch or tag.
            limit: The most rows to read.

        Raises:
            InvalidFilter: The filter does not parse, or compares a column with a value of another type.
            UnknownColumn: The table has no such column.
            NoSuchSnapshot: There is no such snapshot, branch or tag.
            InvalidArgument: More than one of `snapshot_id`, `as_of` and `ref` is given.

        Example:
            >>> orders.scan("amount > 20", columns=["id", "region"]).to_arrow().to_pylist()
            [{'id': 1, 'region': 'north'}]
        """
        return new_scan(self._handle.load(), where, columns, snapshot_id, as_of, ref, limit)

    def changes(self, since: int | str | None = None, until: int | str | None = None, *, branch: str = MAIN) -> Changes:
        """What changed between two snapshots. To keep track of what you have processed, use a `consumer`.

        Args:
            since: The snapshot after which to start. By default, the table's beginning.
            until: The last snapshot to include. By default, the branch's current one.
            branch: The branch to follow.

        Raises:
            HistoryExpired: `since` was expired or rolled back, or is on another branch.
            NoSuchSnapshot: There is no such branch, or no snapshot `until`.

        Example:
            >>> before = orders.snapshot().id
            >>> _ = orders.delete("id = 2")
            >>> orders.changes(before).changelog(columns=["id"]).to_arrow()["_change_type"].to_pylist()
            ['DELETE']
        """
        return new_changes(self._handle.load(), since, until, branch)

    def consumer(
        self,
        name: str,
        into: Table | str,
        *,
        reads: Reads = "rows",
        columns: Sequence[str] | None = None,
        max_rows: int | None = None,
        branch: str = MAIN,
        target_branch: str = MAIN,
        where: Filter = None,
    ) -> Consumer:
        """Read this table incrementally into another, so that each change is processed exactly once.

        Args:
            name: The name under which the target stores how far this consumer has read.
            into: The target: a table, or the name of one in this catalog, which need not exist yet.
            reads: What a batch holds. "rows" is the appended rows, "changelog" the inserted and deleted ones, and
                "partitions" all rows of the partitions that changed.
            columns: The columns to read.
            max_rows: Cut a backlog into batches of about this size. A commit is never split, nor is the first batch.
            branch: The branch of this table to read.
            target_branch: The branch of the target that is written.
            where: A filter on the rows to read.

        Raises:
            InvalidArgument: `name` is empty, `reads` is none of its choices, or `max_rows` is below 1.

        Example:
            >>> copy = catalog.create_table("shop.copy", orders.schema)
            >>> consumer = orders.consumer("copy", into=copy)
            >>> batch = consumer.poll()
            >>> copy.append(batch.to_arrow(), consumed=batch).added_rows
            2
            >>> consumer.poll() is None
            True
        """
        target = into._handle if isinstance(into, Table) else Handle(self._handle.backend, parse_identifier(into))
        chosen = None if columns is None else tuple(as_list(columns))
        return Consumer(name, self._writable, target, reads, chosen, max_rows, branch, target_branch, where)

    def checkpoint(self, name: str, *, branch: str = MAIN, full_refresh: bool = False) -> Checkpoint:
        """Read a named JSON value that is committed together with rows, such as an API's page token.

        Args:
            name: The checkpoint's name. Neither it nor the table need exist yet.
            branch: The branch that it belongs to.
            full_refresh: Start again from None. The write that commits it then has to be an overwrite.

        Example:
            >>> page = orders.checkpoint("api")
            >>> page.value is None
            True
            >>> _ = orders.append([{"id": 3}], consumed=page.advanced_to({"next": 7}))
            >>> orders.checkpoint("api").value
            {'next': 7}
        """
        try:
            metadata = self._handle.load().metadata
        except NoSuchTable:
            metadata = None
        return read_checkpoint(self.name, metadata, name, branch, full_refresh)

    def release_lease(self, name: str) -> None:
        """Let expiry remove the snapshots that a retired consumer of this table never read.

        Args:
            name: The consumer's name, which releases all its leases, or the name of one lease.

        Raises:
            NoSuchSnapshot: The table has no such lease.
        """

        def operation(attempt: Attempt) -> None:
            owners = {lease: parse_lease_name(lease)[0] for lease in leases_of(attempt.metadata)}
            if not (found := [lease for lease, owner in owners.items() if name in (lease, owner)]):
                raise NoSuchSnapshot(f"{self.name} has no lease of {name!r}. {did_you_mean(name, owners.values())}")
            attempt.apply(map(remove_ref, found))
            attempt.needs_receipt = True

        commit(self._writable, operation)

    def watcher(
        self,
        *,
        branch: str = MAIN,
        operations: Sequence[Operation] = OPERATIONS,
        where: Filter = None,
        min_rows: int = 0,
    ) -> Watcher:
        """Watch for commits that change rows, as a sensor does.

        Args:
            branch: The branch to watch.
            operations: The snapshot operations that count, of "append", "overwrite" and "delete".
            where: Count only commits whose files may hold rows that pass this filter.
            min_rows: Hold events back until this many rows have been added or updated.

        Raises:
            InvalidArgument: An operation is none of those three.

        Example:
            >>> watcher = orders.watcher()
            >>> cursor = watcher.cursor_now()
            >>> _ = orders.append([{"id": 3}])
            >>> watcher.poll(cursor).event.added_rows
            1
        """
        watched = cast("list[Operation]", as_list(operations))  # the watcher checks them
        return Watcher(self._handle, branch, tuple(watched), where, min_rows)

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
        """Name a snapshot, so that it can be read by that name and expiry keeps it.

        Args:
            name: The tag's name.
            snapshot_id: The snapshot. By default, the current one on main.
            max_age: Expiry drops the tag once its snapshot is older than this.
            replace: Move the tag if it points to another snapshot.

        Returns:
            The id of the tagged snapshot.

        Raises:
            AlreadyExists: A branch has that name, or the tag points to another snapshot and `replace` is false.
            NoSuchSnapshot: There is no such snapshot, or the table has none yet.
        """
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
        """Start a branch. A write with `branch=` also does that, from main.

        Args:
            name: The branch's name.
            snapshot_id: Where it starts. By default, the current snapshot on main.
            max_age: Expiry drops the branch once its newest snapshot is older than this.
            retain_last: The fewest snapshots that expiry keeps of this branch.
            retain_for: How much of this branch's history expiry keeps.
            replace: Move the branch if it points to another snapshot.

        Returns:
            The id of the snapshot that the branch points to.

        Raises:
            AlreadyExists: A tag has that name, or the branch points to another snapshot and `replace` is false.
            NoSuchSnapshot: There is no such snapshot.
        """
        limits = {
            "max_ref_age_ms": refs.milliseconds(max_age, "max_age"),
            "max_snapshot_age_ms": refs.milliseconds(retain_for, "retain_for"),
            "min_snapshots_to_keep": refs.positive(retain_last, "retain_last"),
        }
        return commit(
            self._writable, lambda a: refs.create_ref(a, name, "branch", snapshot_id, replace, **limits)
        ).result

    def drop_tag(self, name: str) -> None:
        """Remove a tag. Its snapshot stays until it is expired.

        Args:
            name: The tag's name.

        Raises:
            NoSuchSnapshot: There is no such tag.
            InvalidArgument: The name is a branch's.
        """
        commit(self._writable, partial(refs.drop_ref, name=name, kind="tag"))

    def drop_branch(self, name: str) -> None:
        """Remove a branch, and release the leases of the consumers that wrote to it.

        Args:
            name: The branch's name.

        Raises:
            NoSuchSnapshot: There is no such branch.
            InvalidArgument: The name is "main", or a tag's.
        """

        def operation(attempt: Attempt) -> TableState:
            refs.drop_ref(attempt, name, "branch")
            return attempt.base

        leases.end_leases(self._handle.backend, commit(self._writable, operation).result, name)

    def publish(self, branch: str, *, into: str = MAIN, snapshot_id: int | str | None = None) -> WriteResult:
        """Apply a branch's new writes to another branch, in one commit. The branch itself stays.

        Args:
            branch: The branch that has the writes.
            into: The branch that gets them.
            snapshot_id: Publish only if `branch` still points to this snapshot, such as the one that you checked.

        Raises:
            CommitConflict: `into` has since changed rows that those writes replace, or `branch` has moved on.
            HistoryExpired: The snapshot at which the branches parted was expired.
            NoSuchSnapshot: There is no such branch.

        Example:
            >>> _ = orders.append([{"id": 3}], branch="staging")
            >>> orders.scan().count()
            2
            >>> orders.publish("staging").added_rows
            1
        """
        publication = Publication(branch, into, snapshot_id)
        done = commit(self._writable, lambda attempt: (attempt.base, publication.stage(attempt)))
        before, gained = done.result
        leases.follow_publish(self._handle.backend, before, done.state, into)
        follow_main(self._handle, done.state)
        return result_of(gained, done.state.metadata.head(into), skipped=not gained)

    def rollback(self, snapshot_id: int | str, *, branch: str = MAIN) -> int:
        """Move a branch back to an earlier snapshot. Checkpoints go back with the rows; the schema does not.

        Args:
            snapshot_id: The snapshot to go back to.
            branch: The branch to move.

        Returns:
            That snapshot's id.

        Raises:
            NoSuchSnapshot: There is no such snapshot or branch.
            InvalidArgument: The snapshot is not in the branch's history.
            UnsafeOperation: The snapshot is in the middle of a transaction or a publish.
        """
        return move_branch(self._writable, lambda attempt: refs.roll_back(attempt, branch, snapshot_id))

    def undo(self, run: Run | str, *, branch: str = MAIN, job: str | None = None) -> int | None:
        """Roll a branch back to just before a run.

        Args:
            run: A `Run`, to undo its write; or a run id, to undo all writes with that id.
            branch: The branch to move.
            job: The job or DAG that is meant, if several have used the run id.

        Returns:
            The id of the snapshot that the branch now points to, or None if the run made its first.

        Raises:
            NoSuchSnapshot: The branch has no write by that run.
            UnsafeOperation: Another run's write would be lost too.
            InvalidArgument: Several jobs have used the run id, and `job` is not given.
            HistoryExpired: The snapshot before the run was expired.

        Example:
            >>> from iceberg_orchestrate import Run
            >>> _ = orders.delete("true", run=Run("mistake"))
            >>> _ = orders.undo("mistake")
            >>> orders.scan().count()
            2
        """
        return move_branch(self._writable, lambda attempt: refs.undo_run(attempt, branch, run, job))
