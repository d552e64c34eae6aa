"""Erasure, for a person's right to be forgotten: check every table, then commit, sweep and verify each."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..catalog.abilities import require_history
from ..catalog.base import Handle
from ..commit.attempt import Attempt
from ..commit.loop import commit
from ..errors import CommitConflict, InvalidFilter, Remedy, Setting, UnknownColumn, UnsafeOperation
from ..run import Run
from ..spec.expressions import Expression
from ..spec.leases import Position, leases_of, parse_lease_name
from ..storage.state import TableState
from ..write.companions import QUARANTINE, companions_of, follow_owner, logs_of
from .erasure_commit import ErasureCommit, Removed
from .erasure_filter import PrivateFilter
from .erasure_plan import ErasurePlan, plan_erasure
from .erasure_result import ErasureResult
from .erasure_sweep import Sweep
from .erasure_traces import Found, Traces
from .expiry import require_gc

logger = logging.getLogger("iceberg_orchestrate")

_FORCE = Remedy(
    "Drop the tags, let the consumers catch up and stop the Flink jobs for good; or use {}, which drops the tags, and "
    "leaves the consumers in need of a full refresh.",
    Setting("force", True),
)


@dataclass(frozen=True)
class Erasing:
    """How to erase. `positions` gives, for each lease on a table, the snapshot that its consumer has read up to."""

    force: bool
    dry_run: bool
    run: Run | None
    positions: Callable[[TableState], Mapping[str, Position]]


def erase_table(handle: Handle, where: str | Expression, how: Erasing) -> ErasureResult:
    private = PrivateFilter.of(where)
    with private.kept_private():
        private.bound_to(state := handle.load())
        return _erase([(handle, state)], private, how)[0]


def erase_tables(handles: Sequence[Handle], where: str | Expression, how: Erasing) -> list[ErasureResult]:
    """A companion is reported with its owner, if that is among the tables."""
    private = PrivateFilter.of(where)
    with private.kept_private():
        tables = [(handle, handle.load()) for handle in handles]
        if not any(_lacking(state, private) is None for _, state in tables):
            raise UnknownColumn(
                f"None of the {len(tables):,} table(s) has all of the filter's columns: "
                f"{', '.join(map(repr, private.columns))}. Nothing was erased. Check their names, and the namespace."
            )
        return _erase(tables, private, how)


def _erase(tables: Sequence[tuple[Handle, TableState]], private: PrivateFilter, how: Erasing) -> list[ErasureResult]:
    companions = {state.name: companions_of(handle, state) for handle, state in tables}
    owned = {handle.name for handles in companions.values() for handle in handles}
    owners = [(handle, state) for handle, state in tables if handle.name not in owned]
    erasures = [_TableErasure.of(handle, state, private, how) for handle, state in owners]
    _require_unheld(erasures, how)
    of_companions = [
        [_of_companion(each, state, private, how) for each in companions[state.name]] for _, state in owners
    ]
    _require_unheld([erasure for group in of_companions for erasure in group], how)
    results = []
    for erasure, group in zip(erasures, of_companions, strict=True):
        results.append(replace(erasure.carry_out(), companions=tuple(each.carry_out() for each in group)))
        if not results[-1].complete and not how.dry_run:
            logger.warning("%s", results[-1])
    return results


def _of_companion(handle: Handle, owner: TableState, private: PrivateFilter, how: Erasing) -> _TableErasure:
    """Its columns are its owner's, so any part of the filter that fits means there what it means in the owner."""
    state = handle.load() if how.dry_run else follow_owner(handle, owner.metadata.schema)
    part = None if _lacking(owner, private) else private.part_on(state.metadata.schema.by_name)
    return _TableErasure.of(handle, state, part or private, how)


def _doubts(state: TableState, private: PrivateFilter) -> tuple[str, ...]:
    """For a table that is skipped. A column of the same name may mean something else here, so nothing is erased."""
    names = state.metadata.schema.by_name
    folded = {name.casefold(): name for name in names}
    if all(column.casefold() in folded for column in private.columns):
        other = next(folded[column.casefold()] for column in private.columns if column not in names)
        return (f"It has the column {other!r}. Erase this table with a filter that spells the column that way.",)
    with contextlib.suppress(InvalidFilter):
        if (part := private.part_on(names)) and Traces(part.bound_to(state), state.metadata).find(state).snapshots:
            columns = ", ".join(map(repr, part.columns))
            return (f"It has rows that pass the filter's tests of {columns}. Erase with a filter of only those.",)
    return ()


def _lacking(state: TableState, private: PrivateFilter) -> str | None:
    missing = [name for name in private.columns if name not in state.metadata.schema.by_name]
    return f"It has no column {', '.join(map(repr, missing))}." if missing else None


def _require_unheld(erasures: Sequence[_TableErasure], how: Erasing) -> None:
    if not how.dry_run:
        _refuse({erasure.handle.name: erasure.held_by() for erasure in erasures}, how)


def _refuse(held: Mapping[str, Sequence[str]], how: Erasing) -> None:
    causes = [
        f"Snapshots of {name} that hold the rows are needed by {'; '.join(by)}." for name, by in held.items() if by
    ]
    if causes and not how.force:
        raise UnsafeOperation(f"{' '.join(causes)} Nothing was erased there.", _FORCE)


@dataclass(frozen=True)
class _TableErasure:
    handle: Handle
    first: TableState
    private: PrivateFilter
    how: Erasing
    traces: Traces | None = field(repr=False)  # None for a table that lacks a column of the filter

    @staticmethod
    def of(handle: Handle, state: TableState, private: PrivateFilter, how: Erasing) -> _TableErasure:
        traces = None if _lacking(state, private) else Traces(private.bound_to(state), state.metadata)
        return _TableErasure(handle, state, private, how, traces)

    def held_by(self) -> tuple[str, ...]:
        traces = self.traces
        return self.handle.read(lambda state: self._survey(traces, state)[1].held_by) if traces else ()

    def carry_out(self) -> ErasureResult:
        name, how, traces = self.handle.name, self.how, self.traces
        if traces is None:
            doubts = self.handle.read(lambda state: _doubts(state, self.private))
            return ErasureResult(name, how.dry_run, remaining=doubts, skipped=_lacking(self.first, self.private))
        base, found, plan, removed = self._commit(traces)
        sweep = Sweep(traces, how.dry_run, set(found.files) if how.dry_run else set())
        if self._sweep(traces, sweep, base).snapshots and not how.dry_run:
            sweep.remaining.append("Another writer has committed such rows or values during the erasure.")
        copies = {parse_lease_name(lease)[1] for lease in leases_of(base.metadata)}
        if (quarantine := logs_of(self.handle.backend, base).get(QUARANTINE)) and quarantine.load().metadata.snapshots:
            copies.add(quarantine.name)
        return ErasureResult(
            name,
            how.dry_run,
            erased_rows=removed.rows,
            rewritten_files=removed.files,
            expired_snapshots=len(found.snapshots),
            deleted_files=len(sweep.deleted),
            snapshot_ids=removed.snapshot_ids,
            held_by=tuple(map(self.private.masked, plan.held_by)),
            remaining=tuple(dict.fromkeys(map(self.private.masked, sweep.remaining))),
            copies=tuple(sorted(copies)),
        )

    def _survey(self, traces: Traces, state: TableState) -> tuple[Found, ErasurePlan]:
        self._require_same(traces, state)
        require_history(state, "erasure", "Delete the rows, and use the catalog's own garbage collection.")
        require_gc(state, "erasure")
        found = traces.find(state)
        positions = self.how.positions(state) if found.snapshots else {}
        return found, plan_erasure(state.metadata, found.snapshots, positions)

    def _require_same(self, traces: Traces, state: TableState) -> None:
        if state.metadata.uuid != self.first.metadata.uuid or self.private.bound_to(state) != traces.bound:
            raise CommitConflict(
                f"{state.name} or the filter's columns were replaced during the erasure. Run it again."
            )

    def _commit(self, traces: Traces) -> tuple[TableState, Found, ErasurePlan, Removed]:
        tags = self.how.run.tags() if self.how.run else {}
        unnamed = {key: value for key, value in tags.items() if not self.private.shows_in(f"{key} {value}")}
        work = ErasureCommit(traces.bound, unnamed)

        def operation(attempt: Attempt) -> tuple[TableState, Found, ErasurePlan, Removed]:
            found, plan = self._survey(traces, attempt.base)
            if self.how.dry_run:
                return attempt.base, found, plan, work.estimate(attempt.base, found, plan)
            _refuse({self.handle.name: plan.held_by}, self.how)
            return attempt.base, found, plan, work.stage(attempt, found, plan) if found.snapshots else Removed()

        try:
            return commit(self.handle, operation, work.scratch).result
        finally:
            work.scratch.discard(self.first.storage)

    def _sweep(self, traces: Traces, sweep: Sweep, base: TableState) -> Found:
        """On fresh loads, since a file may be deleted only when all that could need it has been read."""

        def expired(state: TableState) -> TableState:
            self._require_same(traces, state)
            sweep.expired_files(state, base.metadata)
            return state

        def others(state: TableState) -> Found:
            self._require_same(traces, state)
            found = traces.find(state)
            sweep.strays(listed_from, listing, state)
            sweep.folders(state, listing)
            return found

        listed_from = self.handle.read(expired)
        listing = listed_from.storage.list_files(listed_from.metadata.location)
        return self.handle.read(others)
