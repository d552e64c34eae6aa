"""The methods of a Table that write rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from ..catalog.base import Handle
from ..catalog.pinned import require_writable
from ..consume.checkpoint import Checkpoint
from ..consume.consumer import Batch
from ..ingest.add_files import Paths
from ..run import OnRerun, Run
from ..spec.expressions import Expression
from ..spec.metadata import MAIN
from ..write.pending import PendingWrite, as_consumed
from ..write.results import WriteResult
from .transaction import Audit, Transaction, write_alone
from .upkeep import Filter

Consumed = Batch | Checkpoint | Iterable[Batch | Checkpoint] | None


class Writes:
    """Methods of a Table."""

    _handle: Handle

    def transaction(
        self,
        *,
        run: Run | None = None,
        branch: str = MAIN,
        on_rerun: OnRerun = "skip",
        consumed: Consumed = None,
        audit: Audit = None,
    ) -> Transaction:
        """Make several changes to this table in one commit. Use it in a `with` block.

        Args:
            run: Identifies the write, so that a retry with the same `Run` is skipped.
            branch: The branch to write to. A new one starts from main.
            on_rerun: What a re-run (the same `Run` in another `generation`) does: "skip", "append" or "error".
            consumed: Consumer batches or checkpoints whose position is committed together with the rows.
            audit: Checks that each get a `Scan` of the staged table. If one fails, nothing is published.

        Example:
            >>> with orders.transaction() as change:
            ...     change.add_column("channel", "string")
            ...     change.append([{"id": 3, "channel": "web"}])
            >>> change.result.added_rows
            1
        """
        return self._transaction("transaction", run, branch, on_rerun, consumed, audit)

    def append(
        self,
        data: Any,
        *,
        run: Run | None = None,
        branch: str = MAIN,
        on_rerun: OnRerun = "skip",
        consumed: Consumed = None,
        audit: Audit = None,
        evolve_schema: bool = False,
        timezone: str | None = None,
    ) -> WriteResult:
        """Add rows. Of a `NewFiles`, or a `Query` with a cursor, only those that the table has not loaded.

        Args:
            data: An Arrow table or reader, a pandas or Polars frame, a DuckDB relation, a list of dicts, an iterator of
                these, a `Scan`, a `NewFiles` or a `Query`.
            run: Identifies the write, so that a retry with the same `Run` is skipped.
            branch: The branch to write to. A new one starts from main.
            on_rerun: What a re-run (the same `Run` in another `generation`) does: "skip", "append" or "error".
            consumed: Consumer batches or checkpoints whose position is committed together with the rows.
            audit: Checks that each get a `Scan` of the staged table. If one fails, nothing is published.
            evolve_schema: Add new columns and widen types as the data needs, in the same commit.
            timezone: The zone of timestamps that have none, such as "Europe/Berlin".

        Raises:
            SchemaMismatch: The data does not fit the table's schema.
            AlreadyWritten: This is a re-run, and `on_rerun` is "error".
            HistoryExpired: The snapshots that would show whether this `Run` has written were expired.

        Example:
            >>> from iceberg_orchestrate import Run
            >>> orders.append([{"id": 3, "region": "west", "amount": 7}], run=Run("2026-03-01")).added_rows
            1
        """
        add = partial(Transaction.append, evolve_schema=evolve_schema, timezone=timezone)
        return self._write("append", data, add, run, branch, consumed, audit, on_rerun)

    def add_files(
        self,
        paths: Paths,
        *,
        run: Run | None = None,
        branch: str = MAIN,
        on_rerun: OnRerun = "skip",
        consumed: Consumed = None,
        audit: Audit = None,
    ) -> WriteResult:
        """Append existing Parquet files without copying them.

        From then on the files belong to the table: snapshot expiry, `erase` and a purge may delete them.

        Args:
            paths: Files, folders or globs. Each file is read once, for its statistics.
            run: Identifies the write, so that a retry with the same `Run` is skipped.
            branch: The branch to write to. A new one starts from main.
            on_rerun: What a re-run (the same `Run` in another `generation`) does: "skip", "append" or "error".
            consumed: Consumer batches or checkpoints whose position is committed together with the rows.
            audit: Checks that each get a `Scan` of the staged table. If one fails, nothing is published.

        Raises:
            AlreadyWritten: The branch has one of the files, or once had it.
            SchemaMismatch: A file's columns do not fit the table's.
            InvalidRows: A file has rows of several partitions.
            UnsafeOperation: A file is in the data folder of another Iceberg table.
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
        """Replace the rows that pass a filter, or all rows, in one snapshot.

        Args:
            data: An Arrow table or reader, a pandas or Polars frame, a DuckDB relation, a list of dicts, an iterator of
                these, a `Scan`, a `NewFiles` or a `Query`.
            where: The rows to replace. By default, all of them.
            run: Identifies the write, so that a retry with the same `Run` is skipped.
            branch: The branch to write to. A new one starts from main.
            consumed: Consumer batches or checkpoints whose position is committed together with the rows.
            audit: Checks that each get a `Scan` of the staged table. If one fails, nothing is published.
            evolve_schema: Add new columns and widen types as the data needs, in the same commit.
            timezone: The zone of timestamps that have none, such as "Europe/Berlin".
            replace_schema: Give the table the data's columns, and drop the others. Not with `where`, a branch or an
                audit.

        Raises:
            InvalidRows: A new row does not pass `where`, so running this again would double it.
            SchemaMismatch: The data does not fit the table's schema.

        Example:
            >>> result = orders.overwrite([{"id": 3, "region": "north", "amount": 5}], where="region = 'north'")
            >>> result.added_rows, result.deleted_rows
            (1, 1)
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
        """Replace the partitions that the data has rows in, and leave the others alone.

        Args:
            data: An Arrow table or reader, a pandas or Polars frame, a DuckDB relation, a list of dicts, an iterator of
                these, a `Scan`, a `NewFiles` or a `Query`.
            run: Identifies the write, so that a retry with the same `Run` is skipped.
            branch: The branch to write to. A new one starts from main.
            consumed: Consumer batches or checkpoints whose position is committed together with the rows.
            audit: Checks that each get a `Scan` of the staged table. If one fails, nothing is published.
            evolve_schema: Add new columns and widen types as the data needs, in the same commit.
            timezone: The zone of timestamps that have none, such as "Europe/Berlin".

        Raises:
            SchemaMismatch: The data does not fit the table's schema.
        """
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
        """Update the rows whose key is in the data, and insert the rest. Columns that the data lacks keep their values.

        Args:
            data: An Arrow table or reader, a pandas or Polars frame, a DuckDB relation, a list of dicts, an iterator of
                these, a `Scan`, a `NewFiles` or a `Query`.
            on: The key columns. By default, the table's identifier columns.
            update: Whether rows with a known key are updated.
            insert: Whether rows with a new key are inserted.
            run: Identifies the write, so that a retry with the same `Run` is skipped.
            branch: The branch to write to. A new one starts from main.
            consumed: Consumer batches or checkpoints whose position is committed together with the rows.
            audit: Checks that each get a `Scan` of the staged table. If one fails, nothing is published.
            evolve_schema: Add new columns and widen types as the data needs, in the same commit.
            timezone: The zone of timestamps that have none, such as "Europe/Berlin".

        Raises:
            InvalidRows: A key in the data is null, or is repeated.
            SchemaMismatch: The data does not fit the table's schema.

        Example:
            >>> result = orders.upsert([{"id": 2, "amount": 15}, {"id": 3, "amount": 7}], on=["id"])
            >>> result.updated_rows, result.added_rows
            (1, 1)
        """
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
        """Apply a change feed or a full extract by key, in one snapshot.

        With `order_by`, changes may arrive late or twice, and the table still ends up the same.

        Args:
            data: An Arrow table or reader, a pandas or Polars frame, a DuckDB relation, a list of dicts, an iterator of
                these, a `Scan`, a `NewFiles` or a `Query`.
            on: The key columns. By default, the table's identifier columns.
            order_by: Stored columns that order the changes of one key. The greatest wins, also against the table's row.
            delete_when: A filter on the data. Rows that pass it delete their key.
            exclude: Columns of the data that are not stored.
            delete_missing: Delete the table's rows whose key is not in the data: all of them, or those that pass a
                filter.
            history: Keep every version of a row, between `valid_from` and `valid_to`. It needs one `order_by` column.
            track: The columns whose change opens a new version. By default, all but the key and `order_by`.
            run: Identifies the write, so that a retry with the same `Run` is skipped.
            branch: The branch to write to. A new one starts from main.
            consumed: Consumer batches or checkpoints whose position is committed together with the rows.
            audit: Checks that each get a `Scan` of the staged table. If one fails, nothing is published.
            evolve_schema: Add new columns and widen types as the data needs, in the same commit.
            timezone: The zone of timestamps that have none, such as "Europe/Berlin".

        Raises:
            InvalidRows: A key or an `order_by` value is null, or a key is repeated and there is no `order_by`.
            SchemaMismatch: The data does not fit the table's schema.

        Example:
            >>> columns = [{"name": "id", "type": "long"}, {"name": "lsn", "type": "long"}]
            >>> people = catalog.create_table("crm.people", columns)
            >>> feed = {"on": ["id"], "order_by": "lsn", "delete_when": "op = 'd'", "exclude": ["op"]}
            >>> _ = people.merge([{"id": 1, "lsn": 20, "op": "u"}, {"id": 2, "lsn": 21, "op": "d"}], **feed)
            >>> _ = people.merge([{"id": 2, "lsn": 11, "op": "c"}], **feed)  # older than its delete
            >>> people.scan().to_arrow().to_pylist()
            [{'id': 1, 'lsn': 20}]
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
        """Set columns to constant values in the rows that pass a filter.

        Args:
            values: The new value of each column. A struct's field is named like "address.city".
            where: The rows to update.
            run: Identifies the write, so that a retry with the same `Run` is skipped.
            branch: The branch to write to. A new one starts from main.
            consumed: Consumer batches or checkpoints whose position is committed together with the rows.
            audit: Checks that each get a `Scan` of the staged table. If one fails, nothing is published.
            timezone: The zone of timestamps that have none, such as "Europe/Berlin".

        Raises:
            UnknownColumn: The table has no such column.
            SchemaMismatch: A value does not fit its column.

        Example:
            >>> orders.update({"region": "east"}, where="id = 2").updated_rows
            1
        """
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
        """Delete the rows that pass a filter. Older snapshots still have them; `erase` removes them for good.

        Args:
            where: The rows to delete. The filter "true" deletes all.
            run: Identifies the write, so that a retry with the same `Run` is skipped.
            branch: The branch to write to. A new one starts from main.
            consumed: Consumer batches or checkpoints whose position is committed together with the rows.
            audit: Checks that each get a `Scan` of the staged table. If one fails, nothing is published.

        Raises:
            InvalidFilter: The filter does not parse, or compares a column with a value of another type.

        Example:
            >>> orders.delete("amount < 20").deleted_rows
            1
        """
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
        on_rerun: OnRerun = "skip",
    ) -> WriteResult:
        checks = audit if audit is None or callable(audit) else list(audit)  # each commit of a backlog makes them
        batches: list[Any] = as_consumed(consumed)
        begin = partial(self._transaction, mode, run, branch, on_rerun, batches, checks)
        return write_alone(begin, data, add, may_repeat=not batches)

    def _transaction(
        self, mode: str, run: Run | None, branch: str, on_rerun: OnRerun, consumed: Consumed, audit: Audit
    ) -> Transaction:
        batches, handle = as_consumed(consumed), self._handle
        require_writable(handle.backend)
        pending = PendingWrite(handle, handle.load(), mode, run, branch, on_rerun, audit)
        pending.consume(batches)
        return Transaction(pending)
