"""Changes to a table that are prepared but not committed: their data files are written, and nobody can see them."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from ..catalog.abilities import require_ref
from ..catalog.base import Handle
from ..commit.checkpoints import CHECKPOINT_PREFIX, mirrored_states
from ..commit.loop import Target, Together, commit_together
from ..commit.scratch import Scratch
from ..errors import (
    AlreadyWritten,
    InvalidArgument,
    Remedy,
    Setting,
    UnsafeOperation,
    UnsupportedFeature,
    require_choice,
)
from ..run import ON_RERUN, Run
from ..spec.binding import bind
from ..spec.expressions import TRUE, Expression
from ..spec.filter_parser import as_expression
from ..spec.metadata import MAIN
from ..spec.redefinition import replaced_schema
from ..storage.state import TableState
from .audit import Audited, Check, commit_audited
from .conform import require_timezone
from .merge.rules import Rules
from .merge.source import take_in
from .merge.step import Merge
from .new_rows import Conversion, NewRows, schema_updates, write_new_rows
from .results import WriteResult
from .sources import RemoteRows
from .steps import Append, Delete, Overwrite, WriteStep
from .unit_of_work import Alteration, Consumed, PartlyWritten, UnitOfWork, stage_together
from .update import Update, values_row

logger = logging.getLogger("iceberg_orchestrate")

REPLACE_SCHEMA = Setting("replace_schema", True)


def as_consumed(consumed: Consumed | Iterable[Consumed] | None) -> list[Consumed]:
    batches: list[Any] = [] if consumed is None else list(consumed) if isinstance(consumed, Iterable) else [consumed]
    for batch in batches:
        if not hasattr(batch, "advance"):
            raise InvalidArgument(
                f"consumed={batch!r:.80} is not a batch or a checkpoint. Pass what consumer.poll() or "
                "checkpoint.advanced_to() returned."
            )
    return batches


class PendingWrite:
    """Each method adds a step to `work`. Whoever makes one calls `discard` at the end, committed or not."""

    def __init__(
        self,
        handle: Handle,
        base: TableState,
        mode: str,
        run: Run | None,
        branch: str,
        on_rerun: str,
        audit: Check | Iterable[Check] | None,
    ) -> None:
        require_choice("value for on_rerun", on_rerun, ON_RERUN)
        if run is not None and not isinstance(run, Run):
            raise InvalidArgument(f"run={run!r} is not a Run. Pass Run({str(run)!r}).")
        require_ref(base, branch)
        self.checks = [] if audit is None else [audit] if callable(audit) else list(audit)
        self.target = Target(handle, Scratch(), base.metadata.uuid)
        self.work = UnitOfWork(mode, branch, run, on_rerun)
        self.base = self.preview = base  # the preview has the alterations so far
        self.is_open, self.alters = True, False
        self.warns = True  # of data that looks like a mistake

    def consume(self, batches: Iterable[Consumed]) -> None:
        here = self.base.name, self.work.branch
        for batch in batches:
            if batch.kept_in != here:
                raise InvalidArgument(
                    f"The {batch.advance.label} is kept in {batch.kept_in[0]} (branch {batch.kept_in[1]!r}), and this "
                    f"write is to {here[0]} (branch {here[1]!r}). Read it for the table and branch that get the rows."
                )
            if any(other.advance.key == batch.advance.key for other in self.work.consumed):
                raise InvalidArgument(
                    f"consumed holds the {batch.advance.label} twice: two batches of one consumer, or two values of "
                    "one checkpoint. Pass only one."
                )
            self.work.consumed.append(batch)

    def append(self, data: Any, conversion: Conversion, instead_of: Expression | None = None) -> None:
        """`instead_of` names rows that go in the same snapshot, as those of a file that is loaded anew do."""
        self._begin_append()
        if instead_of is None:
            self._add(lambda: Append(self.target.scratch, self._write(data, conversion)))
        else:
            self.work.files_tell_filter = False
            self.replace_rows(data, lambda _: instead_of, conversion)

    def note(self) -> None:
        """A write of no rows, to commit its checkpoints."""
        self._add(lambda: Append(self.target.scratch, self._write([], Conversion())))

    def append_files(self, make_step: Callable[[TableState, Scratch], WriteStep]) -> None:
        """An append of files that exist. A retry does not even look for them."""
        self._begin_append()
        self._add(lambda: make_step(self.preview, self.target.scratch))

    def overwrite(self, data: Any, where: str | Expression | None, conversion: Conversion) -> None:
        def step() -> WriteStep:
            expression = as_expression(where)
            if not conversion.evolve_schema:
                bind(expression, self.preview.metadata.schema)
            return Overwrite(self.target.scratch, self._write(data, conversion, expression), lambda _: expression)

        self._add(step)

    def replace_rows(self, data: Any, replaced: Callable[[NewRows], Expression], conversion: Conversion) -> None:
        """An overwrite whose filter depends on the rows that it is given."""
        self._add(lambda: Overwrite(self.target.scratch, self._write(data, conversion), replaced))

    def require_schema_replaceable(self) -> None:
        if self.work.branch != MAIN or self.checks:
            raise InvalidArgument(
                "A table has one schema for all its branches, so it cannot be replaced on a branch or behind an audit.",
                Remedy("Write straight to main, or leave out {}.", REPLACE_SCHEMA),
            )

    def replace_schema(self, data: Any, schema: pa.Schema, *, is_declared: bool) -> None:
        """Before an overwrite of all rows with `data`."""
        if isinstance(data, RemoteRows) and data.alters_table_first:
            raise UnsupportedFeature("Spark cannot replace a schema and its rows at once. Pass frame.toArrow().")
        self.alter(lambda metadata: schema_updates(metadata, replaced_schema(metadata, schema, is_declared)))

    def merge(self, data: Any, rules: Callable[[], Rules], conversion: Conversion) -> None:
        def step() -> WriteStep:
            marks = [batch.advance for batch in self.work.consumed if batch.advance.inputs]
            asked = replace(
                rules(),
                is_whole_batch=bool(marks) and all(mark.restarts or mark.start is None for mark in marks),
                follows_gap=any(mark.restarts for mark in marks) and not self.work.writes,
            )
            self.preview, source = take_in(self.preview, data, asked, conversion)
            return Merge(self.target.scratch, source, self.target.handle.backend)

        self._add(step)

    def update(self, values: Mapping[str, Any], where: str | Expression, timezone: str | None) -> None:
        def step() -> WriteStep:
            if where is None:
                raise InvalidArgument("update() needs a filter. To update every row, pass 'true'.")
            require_timezone(timezone)
            expression, schema = as_expression(where), self.preview.metadata.schema
            bind(expression, schema)
            return Update(self.target.scratch, values_row(values, schema, timezone), expression, timezone)

        self._add(step)

    def delete(self, where: str | Expression) -> None:
        def step() -> WriteStep:
            if where is None:
                raise InvalidArgument("delete() needs a filter. To delete every row, pass 'true'.")
            expression = as_expression(where)
            bind(expression, self.preview.metadata.schema)
            return Delete(self.target.scratch, expression)

        self._add(step)

    def alter(self, alteration: Alteration) -> None:
        self.require_open()
        if self.checks:
            self.is_open = False
            raise _alteration_behind_audit()
        if not self.is_done():  # a retry would find its own column there
            self.preview = self.preview.after(alteration(self.preview.metadata))
            self.work.steps.append(alteration)
            self.alters = True

    def require_open(self) -> None:
        if not self.is_open:
            raise InvalidArgument("This transaction has ended, or one of its steps failed. Start a new one.")

    def discard(self) -> None:
        self.is_open = False
        self.target.scratch.discard(self.base.storage)

    def is_done(self) -> bool:
        self.work.found_done = self.work.found_done or self.work.done_before(self.base)
        return self.work.found_done is not None

    def _begin_append(self) -> None:
        if any(batch.advance.restarts for batch in self.work.consumed) and not self.work.writes:
            raise UnsafeOperation(
                "A full refresh reads rows that the target already has, so an append would double them. Overwrite, "
                "do not append."
            )
        self.work.appends = True

    def _add(self, make_step: Callable[[], WriteStep]) -> None:
        """Look for the write key first, so that a retry does not even read its data."""
        self.require_open()
        self.is_open = False  # if this step fails and the caller goes on, the rest must not commit without it
        if not self.is_done():
            self.work.steps.append(make_step())
        self.is_open = True

    def _write(self, data: Any, conversion: Conversion, within: Expression = TRUE) -> NewRows:
        require_timezone(conversion.timezone)
        shared = self.base.metadata.last_column_id
        rows = write_new_rows(self.preview, shared, data, self.target.scratch, conversion, within, warns=self.warns)
        self.preview = rows.written_under
        return rows


def commit_pending(writes: Sequence[PendingWrite]) -> Together[list[WriteResult]]:
    """All in one commit, or none."""
    for write in writes:
        write.require_open()
    works = [write.work for write in writes]
    if len(found := [work.found_done for work in works if work.found_done]) == len(works):
        done = Together([write.base for write in writes], found)
    else:
        for work in works if len(works) > 1 else ():  # as in one table's transaction, an append's rules bind all
            work.appends, work.shares_commit = any(other.appends for other in works), True
        done = _commit(writes)
    for write, result in zip(writes, done.result, strict=True):
        _warn_of_surprises(write, result)
        for batch in write.work.consumed if write.work.has_write else ():
            batch.acknowledge()
    return done


def _commit(writes: Sequence[PendingWrite]) -> Together[list[WriteResult]]:
    def once() -> Together[list[WriteResult]]:
        if any(write.checks and write.work.writes for write in writes):
            if any(write.alters for write in writes):
                raise _alteration_behind_audit()
            return commit_audited([Audited(write.target, write.work, write.checks, write.base) for write in writes])
        works = [write.work for write in writes]
        return commit_together([write.target for write in writes], lambda attempts: stage_together(works, attempts))

    # The tables are loaded one after the other, so a twin's commit in between can look like half a transaction.
    with contextlib.suppress(PartlyWritten):
        return once()
    try:
        return once()
    except PartlyWritten as error:
        raise AlreadyWritten(str(error)) from None


def _alteration_behind_audit() -> InvalidArgument:
    return InvalidArgument(
        "A table's definition is shared by all its branches, so a change to it cannot wait for an audit. "
        "Make it outside the audited transaction."
    )


def _warn_of_surprises(write: PendingWrite, result: WriteResult) -> None:
    if result.skipped or not write.warns:
        return
    emptied = any(
        not step.rows.files if isinstance(step, Overwrite) else isinstance(step, Merge) and step.replaces_all
        for step in write.work.writes
    )
    if emptied and result.deleted_rows and not result.added_rows:  # more often a fault upstream than the truth
        logger.warning(
            "The data has no rows, so this overwrite of %s replaced %s row(s) with nothing. If that was not meant, "
            "roll back to the snapshot before %d.",
            write.base.name,
            f"{result.deleted_rows:,}",
            result.snapshot_id,
        )
    if result.deleted_rows and (loads := _other_loads(write)):
        logger.warning(
            "This write replaced rows of %s, but the incremental load %r keeps its position. So that load will not "
            "bring those rows back, and will add again any newer rows that this write has brought. If that was not "
            "meant, overwrite the table with that load's NewFiles or Query.",
            write.base.name,
            loads[0],
        )
    if write.work.consumed and not write.work.advances and write.work.appends and result.added_rows:
        logger.warning(
            "Rows were appended to %s and the %s did not move, so the next run may append them again.",
            write.base.name,
            write.work.consumed[0].advance.label,
        )


def _other_loads(write: PendingWrite) -> list[str]:
    """The names of the NewFiles and Query positions that an overwrite leaves."""
    work = write.work
    replaces = any(step.replaces_all or (isinstance(step, Overwrite) and not work.appends) for step in work.writes)
    if work.clears_checkpoints or not replaces:
        return []
    own = {batch.advance.key for batch in work.consumed if batch.advance.restarts or not work.appends}
    kept = mirrored_states(write.base.metadata, work.branch).keys() - own
    kinds = (f"{CHECKPOINT_PREFIX}files:", f"{CHECKPOINT_PREFIX}query:")
    return [unquote(key.partition(":")[2]) for key in sorted(kept) if key.startswith(kinds)]
