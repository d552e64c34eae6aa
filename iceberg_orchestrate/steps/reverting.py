"""Rollback and undo that lose no more than was meant: by a person who has seen the plan, or by a task's first try."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from ..api.overview import Commit, commits_of
from ..api.table import Table
from ..catalog.base import Handle
from ..commit import refs
from ..commit.attempt import Attempt
from ..commit.staged import is_write, origins
from ..commit.undone import undone_on
from ..errors import CommitConflict, UnsafeOperation
from ..ingest.load_logs import move_branch
from ..run import JOB, RUN_ID
from ..spec.history import ancestry, changes_rows, snapshots_after
from ..spec.metadata import Snapshot, to_ms


@dataclass(frozen=True)
class Reversal:
    branch: str
    head_id: int | None
    target_id: int | None  # None leaves the table with no rows
    dropped: tuple[Commit, ...]  # newest first
    _handle: Handle = field(repr=False)
    _table_uuid: str = field(repr=False)
    _move: Callable[[Attempt], int | None] = field(repr=False)

    def apply(self) -> None:
        """Raises CommitConflict, and changes nothing, if the branch has moved since the plan was made."""

        def operation(attempt: Attempt) -> None:
            head = attempt.metadata.head(self.branch)
            if (head_id := head.id if head else None) == self.target_id:
                return
            if head_id != self.head_id:
                raise CommitConflict(
                    f"{self._handle.name} was written to in the meantime, and that write would be lost too. "
                    "Nothing was changed. Look at its history and try again."
                )
            self._move(attempt)

        move_branch(self._handle, operation, self._table_uuid)


def plan_rollback(table: Table, snapshot_id: int | str, branch: str) -> Reversal:
    return _plan(table, branch, lambda attempt: refs.roll_back(attempt, branch, snapshot_id))


def plan_undo(table: Table, run_id: str, branch: str, job: str | None = None) -> Reversal:
    return _plan(table, branch, lambda attempt: refs.undo_run(attempt, branch, run_id, job))


def _plan(table: Table, branch: str, move: Callable[[Attempt], int | None]) -> Reversal:
    state = table._writable.load()
    target_id = move(Attempt(state, {}))  # never committed
    metadata = state.metadata
    head, commits = metadata.head(branch), commits_of(metadata)
    lost = itertools.takewhile(lambda snapshot: snapshot.id != target_id, ancestry(metadata, head))
    dropped = tuple(commits[snapshot.id] for snapshot in lost)
    return Reversal(branch, head.id if head else None, target_id, dropped, table._handle, metadata.uuid, move)


def roll_back_once(table: Table, branch: str, snapshot_id: int | str, first_attempt_at: datetime | None) -> None:
    metadata = table._handle.load().metadata
    above = snapshots_after(metadata, metadata.snapshot(snapshot_id).id, metadata.existing_head(branch)) or []
    if not _are_all_newer(table, list(filter(changes_rows, above)), first_attempt_at):
        table.rollback(snapshot_id, branch=branch)


def undo_once(
    table: Table, branch: str, run_id: str, job: str | None = None, first_attempt_at: datetime | None = None
) -> None:
    """A run whose writes the table still knows of, but no longer has on the branch, is undone already."""
    metadata = table._handle.load().metadata
    by_run = (s for s in metadata.snapshots.values() if s.summary.get(RUN_ID) == run_id and is_write(s))
    writes = [snapshot for snapshot in by_run if job in (None, snapshot.summary.get(JOB, ""))]
    if _are_all_newer(table, [s for s in ancestry(metadata, metadata.head(branch)) if s in writes], first_attempt_at):
        return
    own = origins(metadata, writes)
    held = origins(metadata, (s for name in metadata.branches for s in ancestry(metadata, metadata.head(name))))
    if not own or (own & held) - undone_on(metadata, branch):
        table.undo(run_id, branch=branch, job=job)


def _are_all_newer(table: Table, doomed: Sequence[Snapshot], first_attempt_at: datetime | None) -> bool:
    """If so, all that was to go is gone. A retry never takes away what was committed since the first attempt."""
    newer = [s for s in doomed if first_attempt_at and s.timestamp_ms >= to_ms(first_attempt_at, "first_attempt_at")]
    if newer and len(newer) < len(doomed):
        raise UnsafeOperation(
            f"{table.name} was written to after this rollback was first tried, in snapshot {newer[0].id}, and those "
            "rows would be lost too. If they should be, start the rollback again, as a new run or by clearing the "
            "task."
        )
    return bool(newer)
