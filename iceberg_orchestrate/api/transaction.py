"""Several changes as one atomic commit, to one table or to several. Each write of a Table is a transaction too."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any

from ..catalog.base import Backend, Handle, dotted, parse_identifier
from ..commit.checkpoints import key_after
from ..errors import InvalidArgument, Remedy
from ..run import Run
from ..spec.expressions import Expression
from ..write.alterations import Alterations
from ..write.audit import Check
from ..write.merge.rules import Rules
from ..write.new_rows import Conversion, first_schema
from ..write.pending import REPLACE_SCHEMA, PendingWrite, as_consumed, commit_pending
from ..write.results import WriteResult
from ..write.steps import partitions_written
from ..write.unit_of_work import Alteration, Consumed

Audit = Check | Iterable[Check] | None


class Transaction(Alterations):
    """Use it in a `with` block: it commits at the end, or leaves the table as it was. `result` is set after that."""

    def __init__(self, pending: PendingWrite, commits_itself: bool = True) -> None:
        self._pending, self._commits_itself = pending, commits_itself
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
        """Add rows."""
        self._pending.append(data, Conversion(evolve_schema, timezone))

    def overwrite(
        self,
        data: Any,
        where: str | Expression | None = None,
        *,
        evolve_schema: bool = False,
        timezone: str | None = None,
        replace_schema: bool = False,
    ) -> None:
        """Replace the rows that pass `where`, or all rows. With `replace_schema`, the table gets the data's columns."""
        if replace_schema and where is not None:
            raise InvalidArgument(
                "The rows outside the filter would lose their columns.",
                Remedy("Overwrite all rows, or leave out {}.", REPLACE_SCHEMA),
            )
        if replace_schema:
            self._pending.require_schema_replaceable()
        if replace_schema and not self._pending.is_done():
            schema, data = first_schema(data, None, timezone)
            self._pending.replace_schema(data, schema, is_declared=False)
        self._pending.overwrite(data, where, Conversion(evolve_schema or replace_schema, timezone))

    def overwrite_partitions(self, data: Any, *, evolve_schema: bool = False, timezone: str | None = None) -> None:
        """Replace the partitions that the data has rows in."""
        self._pending.replace_rows(data, partitions_written, Conversion(evolve_schema, timezone))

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
        """Update the rows whose key is in the data, and insert the rest."""
        rules = partial(Rules.of, on, update=update, insert=insert)
        self._pending.merge(data, rules, Conversion(evolve_schema, timezone))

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
        """Apply changes by key, as `Table.merge` does."""
        rules = partial(Rules.of, on, order_by, delete_when, exclude, delete_missing, history, track)
        self._pending.merge(data, rules, Conversion(evolve_schema, timezone))

    def update(self, values: Mapping[str, Any], where: str | Expression, *, timezone: str | None = None) -> None:
        """Set columns to these values, in the rows that pass the filter."""
        self._pending.update(values, where, timezone)

    def delete(self, where: str | Expression) -> None:
        """Delete the rows that pass the filter."""
        self._pending.delete(where)

    def _alter(self, alteration: Alteration) -> None:
        self._pending.alter(alteration)


class CatalogTransaction:
    """Use it in a `with` block: at the end all its tables change, or none does."""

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
                "committed. Write to that table, if only an empty list, or correct the name."
            )

    def table(self, name: str | Sequence[str]) -> Transaction:
        """This transaction's changes to one table, which has to exist. Its `result` is set at the end."""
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


def _end(transactions: Sequence[Transaction], commits: bool) -> None:
    with contextlib.ExitStack() as cleanup:
        for transaction in transactions:
            cleanup.callback(transaction._pending.discard)
        if commits and transactions:
            results = commit_pending([transaction._pending for transaction in transactions]).result
            for transaction, result in zip(transactions, results, strict=True):
                transaction.result = result
