"""The kinds of write. Each gives the Change to make on a head, and computes it anew only when it has gone stale."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from ..commit.change import Change, ReadSet
from ..commit.loop import Attempt, Scratch
from ..errors import CommitConflict
from ..scan.planning import plan_files
from ..spec.binding import bind
from ..spec.expressions import FALSE, TRUE, Expression, InPartitions
from ..spec.manifests import DataFile
from ..spec.metadata import Snapshot
from ..spec.transforms import VOID
from ..storage.state import TableState
from .new_rows import Conversion, NewRows, evolution_for
from .removal import find_rows, remove_rows
from .results import row_counts
from .upsert import Upsert, plan_upsert

_MAX_RECOMPUTATIONS = 100


@dataclass
class WriteStep(ABC):
    scratch: Scratch
    change: Change | None = field(default=None, init=False)
    computations: int = field(default=0, init=False)

    def prepare(self, attempt: Attempt) -> None:  # noqa: B027
        """Add the schema changes that the write needs to the attempt."""

    def change_for(self, state: TableState, head: Snapshot | None) -> Change:
        if self.change is None or (self.change.read and not self.change.read.holds_at(state, head)):
            if self.computations > _MAX_RECOMPUTATIONS:
                raise CommitConflict(
                    f"Other writers changed the same rows of {state.name} {_MAX_RECOMPUTATIONS} times while this write "
                    "was being prepared, and nothing was written. Try again when they are quieter."
                )
            self.change, self.computations = None, self.computations + 1
            self.change = self.compute(state, head)
        return self.change

    @abstractmethod
    def compute(self, state: TableState, head: Snapshot | None) -> Change: ...


@dataclass
class Append(WriteStep):
    rows: NewRows

    def prepare(self, attempt: Attempt) -> None:
        attempt.apply(self.rows.evolution(attempt.metadata))
        if (fitted := self.rows.fitted_to(attempt.state, self.scratch)) is not self.rows:
            self.rows = NewRows(fitted.written_under, fitted.last_shared_id, self.rows.conversion, fitted.files)
            self.change = None

    def compute(self, state: TableState, head: Snapshot | None) -> Change:
        return Change(added=self.rows.files)


@dataclass
class Overwrite(Append):
    where: Callable[[NewRows], Expression]

    def compute(self, state: TableState, head: Snapshot | None) -> Change:
        return _replace_rows(state, head, self.where(self.rows), self.rows.files, self.scratch, None)


@dataclass
class Delete(WriteStep):
    where: Expression

    def compute(self, state: TableState, head: Snapshot | None) -> Change:
        return _replace_rows(state, head, self.where, (), self.scratch, "write.delete.mode")


@dataclass
class Merge(WriteStep):
    upsert: Upsert
    conversion: Conversion

    def prepare(self, attempt: Attempt) -> None:
        for schema in (
            dict.fromkeys(rows.schema for rows in self.upsert.tables) if self.conversion.evolve_schema else ()
        ):
            attempt.apply(evolution_for(attempt.metadata, schema, self.conversion))

    def compute(self, state: TableState, head: Snapshot | None) -> Change:
        return plan_upsert(state, head, self.upsert, self.scratch)


def partitions_written(rows: NewRows) -> Expression:
    """As a filter on rows, so that it also reaches files that were written under another spec."""
    metadata = rows.written_under.metadata
    live = [(index, f) for index, f in enumerate(metadata.spec.fields) if f.transform != VOID]
    if not rows.files or not live:
        return TRUE if rows.files else FALSE
    terms = tuple((metadata.schema.by_id[f.source_id].name, f.transform) for _, f in live)
    return InPartitions(terms, frozenset(tuple(file.partition[index] for index, _ in live) for file in rows.files))


def _replace_rows(
    state: TableState,
    head: Snapshot | None,
    where: Expression,
    files: tuple[DataFile, ...],
    scratch: Scratch,
    mode_property: str | None,
) -> Change:
    bound = bind(where, state.metadata.schema)
    tasks = plan_files(state, head, bound)
    removal = remove_rows(state, find_rows(state, tasks, bound), scratch, mode_property)
    counts = row_counts(added=sum(file.record_count for file in files), deleted=removal.row_count)
    return Change(removal.added + files, removal.removed, ReadSet.of(state, bound, tasks), summary=counts)
