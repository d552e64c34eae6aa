"""What a step did on an earlier try, and the steps that need to know it to be safe to repeat."""

from __future__ import annotations

import contextlib
from datetime import datetime

from ..api.catalog import Catalog
from ..api.table import Table
from ..commit.attempt import Attempt
from ..commit.loop import commit
from ..commit.publish import Publication
from ..commit.refs import drop_ref
from ..commit.replay import Replayer
from ..commit.rerun import generations_of, own_key
from ..commit.restage import restaging
from ..commit.snapshots import write_base
from ..commit.staged import is_write, origin_of, origins
from ..commit.undone import undone_on
from ..errors import NoSuchTable, UnsafeOperation
from ..run import GENERATION, RUN_ID, WRITE_KEY, Run
from ..spec.history import ancestry, changes_rows, snapshots_after
from ..spec.metadata import MAIN, Snapshot, TableMetadata, to_ms
from ..write.results import WriteResult, result_of
from ..write.unit_of_work import UnitOfWork
from .writing import Destination, Written


def history_of(catalog: Catalog, table: str, branch: str) -> list[Snapshot]:
    """The snapshots that a write to the branch would build on, newest first."""
    try:
        metadata = catalog.table(table)._handle.load().metadata
    except NoSuchTable:
        return []
    return list(ancestry(metadata, write_base(metadata, branch)))


def written_before(catalog: Catalog, to: Destination, run: Run) -> Written | None:
    """What `write` would answer without writing, for a caller whose data is costly even to name."""
    table = catalog.table(to.table)
    try:
        state = table._handle.load()
    except NoSuchTable:
        return None
    result = UnitOfWork(to.mode, to.branch, run, to.on_rerun, (), appends=to.mode == "append").done_before(state)
    return Written(table.name, table, to.branch, result) if result else None


def drop_earlier_tries(catalog: Catalog, to: Destination, run: Run) -> None:
    """Before a consumer's re-run polls: its staged batches go, watermarks and all, so that it is given them again."""

    def operation(attempt: Attempt) -> None:
        again = restaging(attempt.metadata, to.branch, run, replaces=True, consumes=True)
        if again and not again.after:  # batch after batch goes on top, so it cannot come before another step
            again.begin(attempt, to.branch, Replayer())

    if to.branch != MAIN:
        with contextlib.suppress(NoSuchTable):
            commit(catalog.table(to.table)._writable, operation)


def publish_once(table: Table, branch: str, into: str, snapshot_id: int | str | None, drop: bool) -> Written:
    """With `snapshot_id`, a branch that is gone is no error if that snapshot has been published."""
    publication = Publication(branch, into, snapshot_id)

    def operation(attempt: Attempt) -> WriteResult:
        metadata = attempt.metadata
        is_gone = snapshot_id is not None and branch not in metadata.refs
        if is_gone and (published := _as_published(metadata, str(snapshot_id), into)):
            return result_of([published], published, skipped=True)
        gained = publication.stage(attempt)
        if drop:  # in the same commit, so that no write to the branch can come in between
            drop_ref(attempt, branch, "branch")
        return result_of(gained, attempt.metadata.head(into), skipped=not gained)

    return Written(table.name, table, into, commit(table._writable, operation).result)


def _as_published(metadata: TableMetadata, snapshot_id: str, into: str) -> Snapshot | None:
    """The target's snapshot for a staged one: itself, its copy, or the write whose key made it needless."""
    staged = metadata.snapshots.get(int(snapshot_id)) if snapshot_id.isdecimal() else None
    origin = origin_of(metadata, staged) if staged else snapshot_id
    history = list(ancestry(metadata, metadata.head(into)))
    if copy := next((s for s in history if origin in (str(s.id), origin_of(metadata, s))), None):
        return copy
    if staged is None or (key := own_key(staged, [staged])) is None:
        return None
    tries = (s for s in history if s.summary.get(WRITE_KEY) == key)
    return next((s for s in tries if staged.summary.get(GENERATION) in generations_of(s)), None)


def roll_back_once(table: Table, branch: str, snapshot_id: int | str, first_attempt_at: datetime | None) -> None:
    """A retry never takes away what others have committed since the first attempt."""
    if first_attempt_at is not None:
        metadata = table._handle.load().metadata
        above = snapshots_after(metadata, metadata.snapshot(snapshot_id).id, metadata.existing_head(branch)) or []
        writes = list(filter(changes_rows, above))
        newer = [s for s in writes if s.timestamp_ms >= to_ms(first_attempt_at, "first_attempt_at")]
        if newer and newer == writes:  # all that was to go is gone
            return
        if newer:
            raise UnsafeOperation(
                f"{table.name} was written to after this rollback was first tried, in snapshot {newer[0].id}, and "
                "those rows would be lost too. If they should be, start the rollback anew."
            )
    table.rollback(snapshot_id, branch=branch)


def undo_once(table: Table, branch: str, run_id: str) -> None:
    """A run whose writes the table still knows of, but no longer has on the branch, is undone already."""
    metadata = table._handle.load().metadata
    own = origins(metadata, (s for s in metadata.snapshots.values() if s.summary.get(RUN_ID) == run_id and is_write(s)))
    held = origins(metadata, (s for name in metadata.branches for s in ancestry(metadata, metadata.head(name))))
    if not own or (own & held) - undone_on(metadata, branch):
        table.undo(run_id, branch=branch)
