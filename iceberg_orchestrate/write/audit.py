"""Write-audit-publish: stage on a branch, check exactly that snapshot, then publish it or leave the target alone."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from ..catalog.base import Handle
from ..commit.loop import Attempt, Scratch, commit
from ..commit.publish import fast_forward
from ..commit.refs import drop_ref
from ..commit.snapshots import write_base
from ..commit.watermarks import mirror_updates
from ..errors import AuditFailed, CommitConflict, NoSuchSnapshot
from ..scan.table_scan import Scan, new_scan
from ..spec.metadata import MAIN, Ref
from ..spec.updates import remove_ref, set_ref
from ..storage.state import TableState
from .results import WriteResult
from .unit_of_work import UnitOfWork

# A check gets the staged snapshot. It passes by returning None or something true.
Check: TypeAlias = Callable[[Scan], object]

BRANCH_PREFIX = "orchestrate-audit-"
STAGING_KEPT_FOR_MS = 7 * 86_400_000  # a staging branch that is left can be looked at, until expiry drops it
_MAX_AUDITS = 10


class _Stale(Exception):
    """The target changed in a way that gives the write another outcome than the one that was checked."""


def commit_audited(
    handle: Handle, work: UnitOfWork, checks: Sequence[Check], scratch: Scratch, table_uuid: str
) -> WriteResult:
    branch = f"{BRANCH_PREFIX}{uuid.uuid4().hex[:12]}"
    for _ in range(_MAX_AUDITS):
        work.forget_snapshot_ids()
        staged = commit(handle, partial(_stage, work, branch), scratch, table_uuid)
        start_id, result = staged.result
        is_staged = result.snapshot_id is not None and not result.skipped
        if not is_staged and branch in staged.state.metadata.refs:
            commit(handle, partial(drop_ref, name=branch, kind="branch"))
        if not result.skipped:
            _run_checks(staged.state, checks, result, branch if is_staged else "", work.branch)
        if not is_staged:
            return result
        try:
            # Without our scratch: a Change that this finds stale and computes anew is staged next, files and all.
            return commit(handle, partial(_publish, work, branch, start_id, result), None, table_uuid).result
        except _Stale:
            continue
    raise CommitConflict(
        f"Other writers changed the same rows of {handle.name} during each of {_MAX_AUDITS} audits, and nothing was "
        "published. Try again when they are quieter."
    )


def _stage(work: UnitOfWork, branch: str, attempt: Attempt) -> tuple[int | None, WriteResult]:
    metadata = attempt.metadata
    start = write_base(metadata, work.branch)
    attempt.read_refs.add(work.branch)
    if start:
        found_on = work.branch if work.branch in metadata.refs else MAIN
        attempt.apply([set_ref(branch, Ref(start.id, "branch")), *mirror_updates(metadata, branch, start, found_on)])
    elif branch in metadata.refs:
        attempt.apply([remove_ref(branch)])
    result = work.stage(attempt, onto=branch)
    if result.snapshot_id and not result.skipped:
        attempt.apply([set_ref(branch, Ref(result.snapshot_id, "branch", max_ref_age_ms=STAGING_KEPT_FOR_MS))])
    return start.id if start else None, result


def _publish(work: UnitOfWork, branch: str, start_id: int | None, staged: WriteResult, attempt: Attempt) -> WriteResult:
    metadata = attempt.metadata
    head, on_branch = write_base(metadata, work.branch), metadata.head(branch)
    if on_branch is None or on_branch.id != staged.snapshot_id:
        raise NoSuchSnapshot(f"The staging branch {branch!r} was dropped or moved during the audit. Write again.")
    if (head.id if head else None) == start_id:
        fast_forward(attempt, branch, work.branch)
        result = staged
    else:
        checked = [step.change for step in work.writes]
        result = work.stage(attempt)
        if any(step.change is not change for step, change in zip(work.writes, checked, strict=True)):
            raise _Stale
    drop_ref(attempt, branch, "branch")
    return result


def _run_checks(state: TableState, checks: Sequence[Check], result: WriteResult, branch: str, target: str) -> None:
    pinned = new_scan(state, snapshot_id=result.head_id) if result.head_id else new_scan(state)
    failures, cause = [], None
    for check in checks:
        name = getattr(check, "__name__", type(check).__name__)
        try:
            outcome = check(pinned)
        except Exception as error:
            failures.append(f"{name} raised {type(error).__name__}: {error}")
            cause = cause or error
        else:
            if outcome is not None and not outcome:
                failures.append(f"{name} returned {outcome!r}")
    if failures:
        look = f" The staged rows are on the branch {branch!r}: table.scan(ref={branch!r})." if branch else ""
        message = f"The audit of {state.name} failed, and {target!r} is untouched: {'; '.join(failures)}.{look}"
        raise AuditFailed(message, branch, result.snapshot_id) from cause
