"""Write-audit-publish: stage on a branch, check exactly that snapshot, then publish it or leave the target alone."""

from __future__ import annotations

import contextlib
import inspect
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..catalog.abilities import keeps_refs
from ..catalog.refusals import Refused
from ..commit.attempt import Attempt
from ..commit.change import Change
from ..commit.checkpoints import mirror_updates
from ..commit.loop import Target, Together, commit_together
from ..commit.publish import fast_forward
from ..commit.refs import drop_ref
from ..commit.snapshots import write_base
from ..commit.staged import AUDIT_BRANCH_PREFIX
from ..errors import (
    AuditFailed,
    CommitConflict,
    InvalidArgument,
    MissingFile,
    NoSuchSnapshot,
    Remedy,
    Setting,
    pass_on_if_interrupt,
)
from ..scan.table_scan import Scan, new_scan
from ..spec.metadata import MAIN, Ref, Snapshot, TableMetadata
from ..spec.updates import remove_ref, set_ref
from ..storage.state import TableState
from .results import WriteResult
from .unit_of_work import UnitOfWork, done_together, stage_together

# A check gets the staged snapshot. It passes by returning None or something true.
Check: TypeAlias = Callable[[Scan], object]

STAGING_KEPT_FOR_MS = 7 * 86_400_000  # a staging branch that is left can be looked at, until expiry drops it
_MAX_AUDITS = 10


class _Stale(Exception):
    """The target changed in a way that gives the write another outcome than the one that was checked."""


@dataclass(frozen=True)
class _Staged:
    start: Snapshot | None  # the target's head at the time
    head_id: int | None  # None if there is nothing to publish
    result: WriteResult
    changes: list[Change | None]  # what the checks saw. No other may reach the target


@dataclass(frozen=True)
class Audited:
    target: Target
    work: UnitOfWork
    checks: Sequence[Check]
    base: TableState


def commit_audited(writes: Sequence[Audited]) -> Together[list[WriteResult]]:
    """Several tables are staged in one commit, and published in one, if every check of every table passes."""
    targets, works = [write.target for write in writes], [write.work for write in writes]
    # The branch of a failed audit is left to expiry, which would delete a user's files along with it.
    registers = any(step.registers_files for work in works for step in work.writes)
    if registers or not all(keeps_refs(write.base) for write in writes):
        return _commit_without_branch(writes)
    branch = f"{AUDIT_BRANCH_PREFIX}{uuid.uuid4().hex[:12]}"
    staged_ids: list[int | None] = [None] * len(writes)
    for _ in range(_MAX_AUDITS):
        for work in works:
            work.forget_snapshot_ids()
        try:
            done = commit_together(targets, partial(_stage, works, branch, staged_ids))
        except Refused:  # if that was not for the branch, it is raised again
            if any(staged_ids):
                raise
            return _commit_without_branch(writes)
        staged_ids = [staged.head_id for staged in done.result]
        with contextlib.suppress(_Stale):
            outcomes = map(partial(_audit, branch), writes, done.states, done.result)
            if failures := [failure for failure in outcomes if failure]:
                raise _as_one(failures, len(writes))
            if not any(staged_ids):
                return Together(done.states, [staged.result for staged in done.result])
            return commit_together(targets, partial(_publish, works, branch, done.result))
    raise _outrun(writes)


def _commit_without_branch(writes: Sequence[Audited]) -> Together[list[WriteResult]]:
    """The checks read the snapshot before the catalog gets it. So a write that fails them leaves nothing to look at."""
    works = [write.work for write in writes]
    checked: list[list[Change | None]] = []

    def operation(attempts: Sequence[Attempt]) -> list[WriteResult]:
        results = stage_together(works, attempts)
        changes = [step.change for work in works for step in work.writes]
        if changes not in checked[-1:]:
            if len(checked) == _MAX_AUDITS:
                raise _outrun(writes)
            staged = (_Staged(None, None, result, []) for result in results)
            outcomes = map(partial(_audit, ""), writes, (attempt.state for attempt in attempts), staged)
            if failures := [failure for failure in outcomes if failure]:
                raise _as_one(failures, len(writes))
            checked.append(changes)
        return results

    return commit_together([write.target for write in writes], operation)


def _outrun(writes: Sequence[Audited]) -> CommitConflict:
    return CommitConflict(
        f"Other writers changed the same rows of {' and '.join(write.base.name for write in writes)} during each of "
        f"{_MAX_AUDITS} audits, and nothing was published. Try again when fewer writers are changing those rows."
    )


def _audit(branch: str, write: Audited, state: TableState, staged: _Staged) -> AuditFailed | None:
    if staged.result.skipped or not write.work.writes:
        return None
    try:
        _run_checks(state, write.checks, staged.result, branch if staged.head_id else "", write.work.branch)
    except AuditFailed as failure:
        # With nothing staged the checks read the target's own head, which no branch keeps from expiry.
        may_be_expired = branch and staged.head_id is None and isinstance(failure.__cause__, MissingFile)
        if may_be_expired and staged.result.head_id not in write.target.handle.load().metadata.snapshots:
            raise _Stale from None
        return failure
    return None


def _as_one(failures: Sequence[AuditFailed], tables: int) -> AuditFailed:
    if tables == 1:
        return failures[0]
    first, cause = failures[0], " ".join(failure.cause for failure in failures)
    whole = AuditFailed(
        f"None of the {tables} tables was published. {cause}", first.branch, first.snapshot_id, first.remedy
    )
    whole.__cause__ = first.__cause__
    return whole


def _stage(
    works: Sequence[UnitOfWork], branch: str, earlier_ids: Sequence[int | None], attempts: Sequence[Attempt]
) -> list[_Staged]:
    done: Sequence[WriteResult | None] | None = done_together(works, [attempt.base for attempt in attempts])
    return list(map(partial(_stage_one, branch), works, attempts, earlier_ids, done or [None] * len(works)))


def _stage_one(
    branch: str, work: UnitOfWork, attempt: Attempt, earlier_id: int | None, done: WriteResult | None
) -> _Staged:
    metadata = attempt.metadata
    _require_branch_at(metadata, branch, earlier_id)
    start = write_base(metadata, work.branch)
    attempt.read_refs.add(work.branch)
    if start:
        found_on = work.branch if work.branch in metadata.refs else MAIN
        attempt.apply([set_ref(branch, Ref(start.id, "branch")), *mirror_updates(metadata, branch, start, found_on)])
    elif branch in metadata.refs:
        attempt.apply([remove_ref(branch)])
    result = done or work.stage(attempt, onto=branch)
    head = attempt.metadata.head(branch)
    if head and head != start:
        attempt.apply([set_ref(branch, Ref(head.id, "branch", max_ref_age_ms=STAGING_KEPT_FOR_MS))])
    elif head:
        drop_ref(attempt, branch, "branch")
    return _Staged(start, head.id if head and head != start else None, result, [step.change for step in work.writes])


def _publish(
    works: Sequence[UnitOfWork], branch: str, all_staged: Sequence[_Staged], attempts: Sequence[Attempt]
) -> list[WriteResult]:
    tables = list(zip(works, all_staged, attempts, strict=True))
    moved = [write_base(attempt.metadata, work.branch) != staged.start for work, staged, attempt in tables]
    done = done_together(works, [attempt.base for attempt in attempts]) if any(moved) else None
    results = []
    for (work, staged, attempt), has_moved in zip(tables, moved, strict=True):
        _require_branch_at(attempt.metadata, branch, staged.head_id)
        results.append(work.stage(attempt) if has_moved and not done else staged.result)
        if not done and has_moved and [step.change for step in work.writes] != staged.changes:
            raise _Stale
        if staged.head_id and not done and not has_moved:
            fast_forward(attempt, branch, work.branch)
        if staged.head_id:
            drop_ref(attempt, branch, "branch")
    return done or results


def _require_branch_at(metadata: TableMetadata, branch: str, snapshot_id: int | None) -> None:
    """The branch is what keeps expiry from the write's files."""
    head = metadata.head(branch)
    if (head and head.id) != snapshot_id:
        raise NoSuchSnapshot(f"The staging branch {branch!r} was dropped or moved during the audit. Write again.")


def _run_checks(state: TableState, checks: Sequence[Check], result: WriteResult, branch: str, target: str) -> None:
    pinned = new_scan(state, snapshot_id=result.head_id) if result.head_id else new_scan(state)
    failures, cause = [], None
    for check in checks:
        name = getattr(check, "__name__", type(check).__name__)
        try:
            outcome = check(pinned)
            failures += [] if _passes(outcome) else [f"{name} returned {outcome!r:.200}"]
        except Exception as error:
            pass_on_if_interrupt(error)
            failures.append(f"{name} raised {type(error).__name__}: {error}")
            cause = cause or error
    if failures:
        look = f" The staged rows are on the branch {branch!r}." if branch else ""
        remedy = Remedy("To look at them, scan the table with {}.", Setting("ref", branch)) if branch else None
        message = f"The audit of {state.name} failed, and {target!r} is untouched: {'; '.join(failures)}.{look}"
        raise AuditFailed(message, branch, result.snapshot_id if branch else None, remedy) from cause


def _passes(outcome: Any) -> bool:
    """To Python, an array or a generator of verdicts is true whatever it holds, and so is a check that never ran."""
    if inspect.iscoroutine(outcome):
        outcome.close()
        raise InvalidArgument("An audit is called and not awaited. Make it a plain function")
    if isinstance(outcome, pa.Scalar):
        return _passes(outcome.as_py())
    if isinstance(outcome, pa.Array | pa.ChunkedArray) and pa.types.is_boolean(outcome.type):
        return len(outcome) > 0 and pc.all(outcome, min_count=0).as_py() is True
    items = outcome if isinstance(outcome, Iterator | list | tuple) else ()
    if not all(_passes(item) for item in items if isinstance(item, bool | np.bool_ | pa.BooleanScalar)):
        return False
    return outcome is None or bool(outcome)
