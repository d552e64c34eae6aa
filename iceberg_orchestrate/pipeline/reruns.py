"""What a step did on an earlier try, and the steps that need to know it to be safe to repeat."""

from __future__ import annotations

from datetime import datetime

from ..catalogs import Catalog
from ..commit.publish import SOURCE_SNAPSHOT
from ..commit.snapshots import write_base
from ..errors import NoSuchTable, UnsafeOperation
from ..spec.history import ancestry, changes_rows, snapshots_after
from ..spec.metadata import Snapshot, to_ms
from ..spec.run import RUN_ID, Run
from ..table import Table
from ..write.results import result_of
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


def publish_once(table: Table, branch: str, into: str, snapshot_id: int | str | None, drop: bool) -> Written:
    """With `snapshot_id`, a branch that is gone is no error if that snapshot has been published."""
    metadata = table._handle.load().metadata
    if snapshot_id is not None and branch not in metadata.refs:
        for snapshot in ancestry(metadata, metadata.head(into)):
            if str(snapshot_id) in (str(snapshot.id), snapshot.summary.get(SOURCE_SNAPSHOT)):
                return Written(table.name, table, into, result_of([snapshot], snapshot, skipped=True))
    staged = metadata.existing_head(branch)
    result = table.publish(branch, into=into, snapshot_id=snapshot_id)
    # A branch that has been written to meanwhile may hold rows that were not published.
    if drop and table.snapshot(ref=branch) == staged:
        table.drop_branch(branch)
    return Written(table.name, table, into, result)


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
    own = {s.id for s in metadata.snapshots.values() if s.summary.get(RUN_ID) == run_id and changes_rows(s)}
    held = {s.id for name in metadata.refs for s in ancestry(metadata, metadata.head(name))}
    if not own or own & held:
        table.undo(run_id, branch=branch)
