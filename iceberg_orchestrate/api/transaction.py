"""Several changes as one atomic commit, to one table or to several. Each write of a Table is a transaction too."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any

from ..catalog.base import Backend, Handle, dotted, parse_identifier
from ..commit.checkpoints import key_after
from ..commit.snapshots import write_base
from ..errors import InvalidArgument, Remedy
from ..ingest.add_files import AddFiles, Paths
from ..ingest.feeds import Destination, Feed, Position, Reading, Taken, drain
from ..run import Run
from ..spec.arrow_types import arrow_schema
from ..spec.expressions import TRUE, Expression
from ..write.alterations import Alterations
from ..write.audit import Check
from ..write.merge.rules import HISTORY_COLUMNS, Rules
from ..write.new_rows import Conversion, first_schema
from ..write.pending import REPLACE_SCHEMA, PendingWrite, as_consumed, commit_pending
from ..write.results import WriteResult, result_of, total_of
from ..write.steps import partitions_written
from ..write.unit_of_work import Alteration, Consumed

Audit = Check | Iterable[Check] | None


class _NothingNew(Exception):
    """Ends a single write without a commit. One of no rows would count as a new try of the run's earlier batch."""


class Transaction(Alterations):
    """Several changes to one table, as one commit. Get it from `Table.transaction`, and use it in a `with` block.

    It commits at the end of the block, or leaves the table as it was if the block raises. Its methods work and fail as
    those of `Table` do.

    Attributes:
        result: The `WriteResult` of all its writes. It is set at the end of the block.
    """

    def __init__(self, pending: PendingWrite, commits_itself: bool = True) -> None:
        self._pending, self._commits_itself = pending, commits_itself
        self._readings: list[Reading] = []
        self._is_single = pending.work.mode != "transaction" and not pending.work.consumed  # its data is all there is
        self.result = WriteResult(None)

    def __enter__(self) -> Transaction:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._commits_itself:
            _end([self], commits=kind is None)
        elif kind is not None:
            self._pending.is_open = False

    def append(self, data: Any, *, evolve_schema: bool = False, timezone: str | None = None) -> None:
        """Add rows, as `Table.append` does.

        Args:
            data: The rows.
            evolve_schema: Add new columns and widen types as the data needs, in the same commit.
            timezone: The zone of timestamps that have none, such as "Europe/Berlin".
        """
        with self._rows(data, Taken.ADDED, timezone) as (rows, reading):
            self._pending.append(rows, Conversion(evolve_schema, timezone), reading.replaces if reading else None)

    def add_files(self, paths: Paths) -> None:
        """Append existing Parquet files without copying them, as `Table.add_files` does.

        Args:
            paths: Files, folders or globs.
        """
        self._pending.append_files(partial(AddFiles.of, paths))

    def overwrite(
        self,
        data: Any,
        where: str | Expression | None = None,
        *,
        evolve_schema: bool = False,
        timezone: str | None = None,
        replace_schema: bool = False,
    ) -> None:
        """Replace rows, as `Table.overwrite` does.

        Args:
            data: The new rows.
            where: The rows to replace. By default, all of them.
            evolve_schema: Add new columns and widen types as the data needs, in the same commit.
            timezone: The zone of timestamps that have none, such as "Europe/Berlin".
            replace_schema: Give the table the data's columns, and drop the others.
        """
        if replace_schema and where is not None:
            raise InvalidArgument(
                "The schema cannot be replaced by an overwrite with a filter: the rows outside the filter would lose "
                "their columns.",
                Remedy("Overwrite all rows, or leave out {}.", REPLACE_SCHEMA),
            )
        if replace_schema:
            self._pending.require_schema_replaceable()
        owns_all = where is None or where is TRUE
        with self._rows(data, Taken.WHOLE, timezone, owns_all=owns_all, keeps_types=not replace_schema) as (rows, _):
            if replace_schema and not self._pending.is_done():
                schema, rows = first_schema(rows, None, timezone)
                self._pending.replace_schema(rows, schema, is_declared=False)
            self._pending.overwrite(rows, where, Conversion(evolve_schema or replace_schema, timezone))

    def overwrite_partitions(self, data: Any, *, evolve_schema: bool = False, timezone: str | None = None) -> None:
        """Replace the partitions that the data has rows in, as `Table.overwrite_partitions` does.

        Args:
            data: The new rows.
            evolve_schema: Add new columns and widen types as the data needs, in the same commit.
            timezone: The zone of timestamps that have none, such as "Europe/Berlin".
        """
        with self._rows(data, Taken.WHOLE, timezone, owns_all=False, by_partitions=True) as (rows, _):
            self._pending.replace_rows(rows, partitions_written, Conversion(evolve_schema, timezone))

    def upsert(
        self,
        data: Any,
        on: Sequence[str] | None = None,
        *,
        update: bool = True,
        insert: bool = True,
        evolve_schema: bool = False,
        timezone: str | None = None,
    ) -> None:
        """Update the rows whose key is in the data and insert the rest, as `Table.upsert` does.

        Args:
            data: The rows.
            on: The key columns. By default, the table's identifier columns.
            update: Whether rows with a known key are updated.
            insert: Whether rows with a new key are inserted.
            evolve_schema: Add new columns and widen types as the data needs, in the same commit.
            timezone: The zone of timestamps that have none, such as "Europe/Berlin".
        """
        self._merge(data, partial(Rules.of, on, update=update, insert=insert), Conversion(evolve_schema, timezone))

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
        evolve_schema: bool = False,
        timezone: str | None = None,
    ) -> None:
        """Apply changes by key, as `Table.merge` does.

        Args:
            data: The changes.
            on: The key columns. By default, the table's identifier columns.
            order_by: Stored columns that order the changes of one key. The greatest wins, also against the table's row.
            delete_when: A filter on the data. Rows that pass it delete their key.
            exclude: Columns of the data that are not stored.
            delete_missing: Delete the table's rows whose key is not in the data: all of them, or those that pass a
                filter.
            history: Keep every version of a row, between `valid_from` and `valid_to`. It needs one `order_by` column.
            track: The columns whose change opens a new version. By default, all but the key and `order_by`.
            evolve_schema: Add new columns and widen types as the data needs, in the same commit.
            timezone: The zone of timestamps that have none, such as "Europe/Berlin".
        """
        rules = partial(Rules.of, on, order_by, delete_when, exclude, delete_missing, history, track)
        self._merge(data, rules, Conversion(evolve_schema, timezone))

    def update(self, values: Mapping[str, Any], where: str | Expression, *, timezone: str | None = None) -> None:
        """Set columns to constant values, as `Table.update` does.

        Args:
            values: The new value of each column.
            where: The rows to update.
            timezone: The zone of timestamps that have none, such as "Europe/Berlin".
        """
        self._pending.update(values, where, timezone)

    def delete(self, where: str | Expression) -> None:
        """Delete rows, as `Table.delete` does.

        Args:
            where: The rows to delete.
        """
        self._pending.delete(where)

    def _alter(self, alteration: Alteration) -> None:
        self._pending.alter(alteration)

    def _merge(self, data: Any, rules: Callable[[], Rules], conversion: Conversion) -> None:
        asked = rules() if isinstance(data, Feed) else Rules()
        with self._rows(data, Taken.by_merge(asked), conversion.timezone, rules=asked) as (rows, reading):
            untracked = reading.untracked if reading else ()
            self._pending.merge(rows, lambda: replace(rules(), untracked=untracked), conversion)

    @contextlib.contextmanager
    def _rows(
        self,
        data: Any,
        taken: Taken,
        timezone: str | None,
        *,
        owns_all: bool = True,
        keeps_types: bool = True,
        rules: Rules | None = None,
        by_partitions: bool = False,
    ) -> Iterator[tuple[Any, Reading | None]]:
        """The data as it is; or the rows that a feed has for this write, and its reading."""
        write, work = self._pending, self._pending.work
        # A retry of a transaction or an overwrite has to be skipped whole, whatever a feed has gained since.
        goes_by_key = not self._is_single or taken is Taken.WHOLE
        if not isinstance(data, Feed) or ((goes_by_key or not data._keeps_position) and write.is_done()):
            yield data, None
            return
        write.require_open()
        has_history = rules is not None and rules.history
        fields = [f for f in write.preview.metadata.schema.fields if not (has_history and f.name in HISTORY_COLUMNS)]
        schema = arrow_schema(tuple(fields)) if keeps_types else None
        into = Destination(write.target.handle, write.base, work.branch, taken, schema, work.run, owns_all)
        into = replace(into, timezone=timezone, rules=rules, by_partitions=by_partitions)
        try:
            with contextlib.closing(data._open(into)) as reading:
                self._readings.append(reading)
                position = Position.held_by(write, reading)
                if reading.is_empty and self._is_single:
                    raise _NothingNew
                yield reading.rows, reading
                if position:
                    position.finish(write)
                    work.clears_checkpoints |= taken is Taken.WHOLE and owns_all
        except BaseException:
            write.is_open = False
            raise


class CatalogTransaction:
    """Changes to several tables, as one commit. Get it from `Catalog.transaction`, and use it in a `with` block.

    At the end of the block all its tables change, or none does.
    """

    def __init__(
        self,
        backend: Backend,
        run: Run | None,
        branch: str,
        on_rerun: str,
        consumed: Consumed | Iterable[Consumed] | None,
        audit: Audit | Mapping[str, Audit],
    ) -> None:
        backend.require_transactions()
        self._backend, self._run, self._branch, self._on_rerun = backend, run, branch, on_rerun
        self._consumed = as_consumed(consumed)
        self._audits = dict(audit) if isinstance(audit, Mapping) else {}
        self._for_all = None if isinstance(audit, Mapping) else audit if audit is None or callable(audit) else [*audit]
        self._tables: dict[str, Transaction] = {}
        self._has_ended = False

    def __enter__(self) -> CatalogTransaction:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._has_ended = True
        written = [name for name, table in self._tables.items() if table._pending.work.has_write]
        named = [*self._audits, *(batch.kept_in[0] for batch in self._consumed)]
        unwritten = next((name for name in named if name not in written), None)
        _end(list(self._tables.values()), commits=kind is None and unwritten is None)
        if kind is None and unwritten is not None:
            raise InvalidArgument(
                f"This transaction has an audit or a checkpoint for {unwritten}, and no write to it. Nothing was "
                "committed. Write to that table (an empty list will do), or correct the name."
            )

    def table(self, name: str | Sequence[str]) -> Transaction:
        """This transaction's changes to one table. Their `result` is set at the end of the block.

        Args:
            name: The table, as "namespace.table".

        Raises:
            NoSuchTable: The table does not exist. Create it before the transaction.
        """
        handle = Handle(self._backend, parse_identifier(name))
        if (key := dotted(handle.identifier)) not in self._tables:
            if self._has_ended:
                raise InvalidArgument("This transaction has ended. Start a new one.")
            own = [batch for batch in self._consumed if batch.kept_in[0] == key]
            run = self._run if any(batch.advance.moves for batch in own) else self._run_beside_checkpoints()
            audit = self._audits.get(key, self._for_all)
            pending = PendingWrite(handle, handle.load(), "transaction", run, self._branch, self._on_rerun, audit)
            pending.consume(own)
            self._tables[key] = Transaction(pending, commits_itself=False)
        return self._tables[key]

    def _run_beside_checkpoints(self) -> Run | None:
        """One Run may commit batch after batch, so a table without a checkpoint is keyed by the batch."""
        if not (advances := [batch.advance for batch in self._consumed if batch.advance.moves]):
            return self._run
        key = key_after(advances)
        return replace(self._run or Run(key), key=key, generation=0, first_attempt_at=None)


def write_alone(
    begin: Callable[[], Transaction], data: Any, add: Callable[[Transaction, Any], None], *, may_repeat: bool
) -> WriteResult:
    """One call of a Table. A feed may need several commits, and a second look after it has lost a race."""

    def commit_next(source: Any) -> tuple[WriteResult, Feed | None]:
        write = begin()
        try:
            with write:
                add(write, source)
        except _NothingNew:
            write._readings[0].committed()
            return result_of([], write_base(write._pending.base.metadata, write._pending.work.branch)), None
        return write.result, write._readings[0].rest if write._readings else None

    return total_of(drain(data, commit_next)) if isinstance(data, Feed) and may_repeat else commit_next(data)[0]


def _end(transactions: Sequence[Transaction], commits: bool) -> None:
    with contextlib.ExitStack() as cleanup:
        for transaction in transactions:
            cleanup.callback(transaction._pending.discard)
        if commits and transactions:
            results = commit_pending([transaction._pending for transaction in transactions]).result
            for transaction, result in zip(transactions, results, strict=True):
                transaction.result = result
                for reading in transaction._readings:
                    reading.committed()
