"""Rollback and undo in two steps, so that a person can see what would be lost and then lose no more than that."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from ..api.overview import Commit, commits_of
from ..api.table import Table
from ..catalog.base import Handle
from ..commit import refs
from ..commit.attempt import Attempt
from ..commit.loop import commit
from ..errors import CommitConflict
from ..spec.history import ancestry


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

        commit(self._handle, operation, table_uuid=self._table_uuid)


def plan_rollback(table: Table, snapshot_id: int | str, branch: str) -> Reversal:
    return _plan(table, branch, lambda attempt: refs.roll_back(attempt, branch, snapshot_id))


def plan_undo(table: Table, run_id: str, branch: str) -> Reversal:
    return _plan(table, branch, lambda attempt: refs.undo_run(attempt, branch, run_id))


def _plan(table: Table, branch: str, move: Callable[[Attempt], int | None]) -> Reversal:
    state = table._writable.load()
    target_id = move(Attempt(state, {}))  # never committed
    metadata = state.metadata
    head, commits = metadata.head(branch), commits_of(metadata)
    lost = itertools.takewhile(lambda snapshot: snapshot.id != target_id, ancestry(metadata, head))
    dropped = tuple(commits[snapshot.id] for snapshot in lost)
    return Reversal(branch, head.id if head else None, target_id, dropped, table._handle, metadata.uuid, move)
