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

from ..catalog.base import Handle
from ..commit.attempt import Attempt
from ..commit.change import Change
from ..commit.loop import commit
from ..commit.publish import fast_forward
from ..commit.refs import drop_ref
from ..commit.scratch import Scratch
from ..commit.snapshots import write_base
from ..commit.staged import AUDIT_BRANCH_PREFIX
from ..commit.watermarks import mirror_updates
from ..errors import AuditFailed, CommitConflict, InvalidArgument, MissingFile, NoSuchSnapshot, pass_on_if_interrupt
from ..scan.table_scan import Scan, new_scan
from ..spec.metadata import MAIN, Ref, Snapshot, TableMetadata
from ..spec.updates import remove_ref, set_ref
from ..storage.state import TableState
from .results import WriteResult
from .unit_of_work import UnitOfWork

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


def commit_audited(
    handle: Handle, work: UnitOfWork, checks: Sequence[Check], scratch: Scratch, table_uuid: str
) -> WriteResult:
    branch, staged_id = f"{AUDIT_BRANCH_PREFIX}{uuid.uuid4().hex[:12]}", None
    for _ in range(_MAX_AUDITS):
        work.forget_snapshot_ids()
        done = commit(handle, partial(_stage, work, branch, staged_id), scratch, table_uuid)
        staged, staged_id = done.result, done.result.head_id
        try:
            if not staged.result.skipped:
                _run_checks(done.state, checks, staged.result, branch if staged_id else "", work.branch)
        except AuditFailed as failure:
            # With nothing staged the checks read the target's own head, which no branch keeps from expiry.
            may_be_expired = staged_id is None and isinstance(failure.__cause__, MissingFile)
            if not may_be_expired or staged.result.head_id in handle.load().metadata.snapshots:
                raise
            continue
        if staged_id is None:
            return staged.result
        with contextlib.suppress(_Stale):
            return commit(handle, partial(_publish, work, branch, staged), scratch, table_uuid).result
    raise CommitConflict(
        f"Other writers changed the same rows of {handle.name} during each of {_MAX_AUDITS} audits, and nothing was "
        "published. Try again when they are quieter."
    )


def _stage(work: UnitOfWork, branch: str, earlier_id: int | None, attempt: Attempt) -> _Staged:
    metadata = attempt.metadata
    _require_branch_at(metadata, branch, earlier_id)
    start = write_base(metadata, work.branch)
    attempt.read_refs.add(work.branch)
    if start:
        found_on = work.branch if work.branch in metadata.refs else MAIN
        attempt.apply([set_ref(branch, Ref(start.id, "branch")), *mirror_updates(metadata, branch, start, found_on)])
    elif branch in metadata.refs:
        attempt.apply([remove_ref(branch)])
    result = work.stage(attempt, onto=branch)
    head = attempt.metadata.head(branch)
    if head and head != start:
        attempt.apply([set_ref(branch, Ref(head.id, "branch", max_ref_age_ms=STAGING_KEPT_FOR_MS))])
    elif head:
        drop_ref(attempt, branch, "branch")
    return _Staged(start, head.id if head and head != start else None, result, [step.change for step in work.writes])


def _publish(work: UnitOfWork, branch: str, staged: _Staged, attempt: Attempt) -> WriteResult:
    _require_branch_at(attempt.metadata, branch, staged.head_id)
    if write_base(attempt.metadata, work.branch) == staged.start:
        fast_forward(attempt, branch, work.branch)
        result = staged.result
    else:
        result = work.stage(attempt)
        if not result.skipped and [step.change for step in work.writes] != staged.changes:
            raise _Stale
    drop_ref(attempt, branch, "branch")
    return result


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
        look = f" The staged rows are on the branch {branch!r}: table.scan(ref={branch!r})." if branch else ""
        message = f"The audit of {state.name} failed, and {target!r} is untouched: {'; '.join(failures)}.{look}"
        raise AuditFailed(message, branch, result.snapshot_id) from cause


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
