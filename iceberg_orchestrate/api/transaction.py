"""Several changes to one table as one atomic commit. Each write of a Table is a transaction of one step."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any

from ..catalog.base import Handle
from ..catalog.pinned import require_writable
from ..commit.loop import commit
from ..commit.scratch import Scratch
from ..errors import InvalidArgument, UnsafeOperation, require_choice
from ..run import ON_RERUN, Run
from ..spec.binding import bind
from ..spec.expressions import Expression
from ..spec.filter_parser import as_expression
from ..spec.partitioning import as_list
from ..write.alterations import Alterations
from ..write.audit import Check, commit_audited
from ..write.conform import require_timezone
from ..write.new_rows import Conversion, NewRows, upsert_patches, write_new_rows
from ..write.results import WriteResult
from ..write.steps import Append, Delete, Merge, Overwrite, WriteStep, partitions_written
from ..write.unit_of_work import Alteration, Consumed, UnitOfWork
from ..write.upsert import Upsert, key_columns

logger = logging.getLogger("iceberg_orchestrate")


class Transaction(Alterations):
    """Use it in a `with` block: it commits at the end, or leaves the table as it was. `result` is set after that."""

    def __init__(
        self,
        handle: Handle,
        mode: str,
        run: Run | None,
        branch: str,
        on_rerun: str,
        consumed: Consumed | Iterable[Consumed] | None,
        audit: Check | Iterable[Check] | None,
    ) -> None:
        require_writable(handle.backend)
        require_choice("value for on_rerun", on_rerun, ON_RERUN)
        if run is not None and not isinstance(run, Run):
            raise InvalidArgument(f"run={run!r} is not a Run. Pass Run({str(run)!r}).")
        batches: list[Any] = (
            [] if consumed is None else list(consumed) if isinstance(consumed, Iterable) else [consumed]
        )
        for batch in batches:
            if not hasattr(batch, "advance"):
                raise InvalidArgument(f"consumed={batch!r:.80} is not a batch. Pass what consumer.poll() returned.")
            batch.require_target(handle.name, branch)
        if len({batch.advance.key for batch in batches}) < len(batches):
            raise InvalidArgument("consumed holds two batches of one consumer, whose rows overlap. Pass only one.")
        self._checks = [] if audit is None else [audit] if callable(audit) else list(audit)
        self._handle, self._scratch = handle, Scratch()
        self._work = UnitOfWork(mode, branch, run, on_rerun, batches)
        self._base = self._preview = handle.load()  # the preview has this transaction's alterations
        self._open = True
        self._done_before: WriteResult | None = None
        self.result = WriteResult(None)

    def __enter__(self) -> Transaction:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if kind is None:
                self._require_open()
                self.result = self._done_before or self._commit()
                self._warn_if_emptied()
                for batch in self._work.consumed if self._work.writes or self._done_before else ():
                    batch.acknowledge()
        finally:
            self._open = False
            self._scratch.discard(self._base.storage)

    def append(self, data: Any, *, evolve_schema: bool = False, timezone: str | None = None) -> None:
        if any(batch.advance.restarts for batch in self._work.consumed) and not self._work.writes:
            raise UnsafeOperation("A full refresh holds rows that the target has already. Overwrite, do not append.")
        self._work.appends = True
        self._add(lambda: Append(self._scratch, self._write(data, Conversion(evolve_schema, timezone))))

    def overwrite(
        self,
        data: Any,
        where: str | Expression | None = None,
        *,
        evolve_schema: bool = False,
        timezone: str | None = None,
    ) -> None:
        def step() -> WriteStep:
            expression = as_expression(where)
            if not evolve_schema:
                bind(expression, self._preview.metadata.schema)
            rows = self._write(data, Conversion(evolve_schema, timezone), expression)
            return Overwrite(self._scratch, rows, lambda _: expression)

        self._add(step)

    def overwrite_partitions(self, data: Any, *, evolve_schema: bool = False, timezone: str | None = None) -> None:
        self._add(
            lambda: Overwrite(self._scratch, self._write(data, Conversion(evolve_schema, timezone)), partitions_written)
        )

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
        def step() -> WriteStep:
            if not update and not insert:
                raise InvalidArgument("An upsert with update=False and insert=False can do nothing. Allow one of them.")
            require_timezone(timezone)
            conversion = Conversion(evolve_schema, timezone)
            self._preview, patches = upsert_patches(self._preview, data, conversion)
            key_columns(self._preview.metadata.schema, as_list(on))
            return Merge(self._scratch, Upsert(patches, tuple(as_list(on)), update, insert, timezone), conversion)

        self._add(step)

    def delete(self, where: str | Expression) -> None:
        def step() -> WriteStep:
            if where is None:
                raise InvalidArgument("delete() needs a filter. To delete every row, pass 'true'.")
            expression = as_expression(where)
            bind(expression, self._preview.metadata.schema)
            return Delete(self._scratch, expression)

        self._add(step)

    def _add(self, make_step: Callable[[], WriteStep]) -> None:
        """Look for the write key first, so that a retry does not even read its data."""
        self._require_open()
        self._open = False  # if this step fails and the caller goes on, the rest must not commit without it
        self._done_before = self._done_before or self._work.done_before(self._base)
        if self._done_before is None:
            self._work.steps.append(make_step())
        self._open = True

    def _alter(self, alteration: Alteration) -> None:
        self._require_open()
        if self._checks:
            self._open = False
            raise InvalidArgument(
                "A table's definition is shared by all its branches, so a change to it cannot wait for an audit. "
                "Make it outside the audited transaction."
            )
        work = self._work
        if self._done_before is None and (work.run or work.consumed):  # a retry would find its own column there
            self._done_before = work.done_before(self._base)
        if self._done_before is None:
            self._preview = self._preview.after(alteration(self._preview.metadata))
            work.steps.append(alteration)

    def _write(self, data: Any, conversion: Conversion, within: Expression | None = None) -> NewRows:
        require_timezone(conversion.timezone)
        shared = self._base.metadata.last_column_id
        rows = write_new_rows(self._preview, shared, data, self._scratch, conversion, as_expression(within))
        self._preview = rows.written_under
        return rows

    def _commit(self) -> WriteResult:
        table_uuid = self._base.metadata.uuid
        if self._checks and self._work.writes:
            return commit_audited(self._handle, self._work, self._checks, self._scratch, table_uuid)
        return commit(self._handle, self._work.stage, self._scratch, table_uuid).result

    def _warn_if_emptied(self) -> None:
        """An extract that came back empty is more often a fault upstream than the truth."""
        emptied = any(isinstance(step, Overwrite) and not step.rows.files for step in self._work.writes)
        if emptied and self.result.deleted_rows and not (self.result.skipped or self.result.added_rows):
            logger.warning(
                "The data has no rows, so this overwrite of %s replaced %s row(s) with nothing. If that was not meant, "
                "roll back to the snapshot before %d.",
                self._handle.name,
                f"{self.result.deleted_rows:,}",
                self.result.snapshot_id,
            )

    def _require_open(self) -> None:
        if not self._open:
            raise InvalidArgument("This transaction has ended, or one of its steps failed. Start a new one.")
