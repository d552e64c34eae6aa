"""The kinds of write. Each gives the Change to make on a head, and on a later head redoes only what has gone stale."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from ..commit.attempt import Attempt
from ..commit.change import Change
from ..commit.checkpoints import Advance
from ..commit.scratch import Scratch
from ..errors import CommitConflict
from ..spec.binding import ALWAYS, NEVER, Bound, bind
from ..spec.expressions import FALSE, TRUE, Expression, InPartitions
from ..spec.metadata import Snapshot
from ..spec.transforms import VOID
from ..storage.state import TableState
from .new_rows import NewRows
from .removal import Replacement
from .row_edits import RowEdit

_MAX_SETBACKS = 100


@dataclass
class WriteStep(ABC):
    scratch: Scratch
    plan: Change | RowEdit[Any] | None = field(default=None, init=False)  # a plain Change is right on any head
    registers_files: ClassVar[bool] = False  # it adds files of the user's, and none of its own

    def prepare(self, attempt: Attempt, branch: str) -> None:  # noqa: B027
        """Add the schema changes that the write needs to the attempt. The write is going to be made on `branch`."""

    def change_for(self, state: TableState, head: Snapshot | None) -> Change:
        """The very same object for as long as it is right."""
        if isinstance(self.plan, RowEdit):
            self.plan = self.plan.at(state, head) if self.plan.read.applies_to(state.metadata) else None
        self.plan = self.plan or self.compute(state, head)
        if isinstance(self.plan, RowEdit) and self.plan.setbacks > _MAX_SETBACKS:
            raise CommitConflict(
                f"Other writers changed the same rows of {state.name} {_MAX_SETBACKS} times while this write was "
                "being prepared, and nothing was written. Try again when fewer writers are changing those rows."
            )
        return self.plan.change if isinstance(self.plan, RowEdit) else self.plan

    @property
    def change(self) -> Change | None:
        return self.plan.change if isinstance(self.plan, RowEdit) else self.plan

    @property
    def bound(self) -> Bound:
        """The rows of the table that decide what it does."""
        return self.plan.read.bound if isinstance(self.plan, RowEdit) else NEVER

    @property
    def advances(self) -> Sequence[Advance]:
        """What it has read of the table's memory for the last `change_for`, and what it makes of that."""
        return ()

    @property
    def replaces_all(self) -> bool:
        """No row stays, whatever it holds."""
        return False

    @abstractmethod
    def compute(self, state: TableState, head: Snapshot | None) -> Change | RowEdit[Any]: ...


@dataclass
class Append(WriteStep):
    rows: NewRows

    def prepare(self, attempt: Attempt, branch: str) -> None:
        attempt.apply(self.rows.evolution(attempt.metadata))
        if (fitted := self.rows.fitted_to(attempt.state, self.scratch)) is not self.rows:
            self.rows, self.plan = replace(fitted, conversion=self.rows.conversion), None

    def compute(self, state: TableState, head: Snapshot | None) -> Change | RowEdit[Any]:
        return Change(added=self.rows.files)


@dataclass
class Overwrite(Append):
    where: Callable[[NewRows], Expression]

    @property
    def replaces_all(self) -> bool:
        return self.bound == ALWAYS

    def compute(self, state: TableState, head: Snapshot | None) -> RowEdit[Any]:
        bound = bind(self.where(self.rows), state.metadata.schema)
        return RowEdit.of(state, head, bound, Replacement(bound, self.rows.files, self.scratch, None))


@dataclass
class Delete(WriteStep):
    where: Expression

    @property
    def replaces_all(self) -> bool:
        return self.bound == ALWAYS

    def compute(self, state: TableState, head: Snapshot | None) -> RowEdit[Any]:
        bound = bind(self.where, state.metadata.schema)
        return RowEdit.of(state, head, bound, Replacement(bound, (), self.scratch, "write.delete.mode"))


def partitions_written(rows: NewRows) -> Expression:
    """As a filter on rows, so that it also reaches files that were written under another spec."""
    metadata = rows.written_under.metadata
    live = [(index, f) for index, f in enumerate(metadata.spec.fields) if f.transform != VOID]
    if not rows.files or not live:
        return TRUE if rows.files else FALSE
    terms = tuple((metadata.schema.by_id[f.source_id].name, f.transform) for _, f in live)
    return InPartitions(terms, frozenset(tuple(file.partition[index] for index, _ in live) for file in rows.files))
