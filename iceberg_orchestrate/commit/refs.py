"""Operations on branches and tags."""

from __future__ import annotations

import itertools
import logging
from datetime import timedelta

from ..catalog.abilities import require_history, require_ref
from ..errors import AlreadyExists, HistoryExpired, InvalidArgument, NoSuchSnapshot, Remedy, Setting, UnsafeOperation
from ..run import JOB, RUN_ID, WRITE_KEY, Run
from ..spec.history import COMMIT, ancestry, is_first, same_commit
from ..spec.metadata import MAIN, Ref, Snapshot, TableMetadata
from ..spec.updates import remove_ref, set_ref
from .attempt import Attempt
from .change import Change
from .checkpoints import mirror_updates
from .snapshots import move_branch, new_snapshot_id, require_ref_name, stage_snapshot, write_base
from .staged import is_write
from .undone import forget_branch, record_undone, start_branch

logger = logging.getLogger("iceberg_orchestrate")

_ROLLBACK = Setting("table.rollback()")
_INSTEAD_OF_GOING_BACK = "Go back with the catalog's own tools, or delete the rows."


def milliseconds(age: timedelta | None, argument: str) -> int | None:
    if age is not None and (not isinstance(age, timedelta) or age < timedelta(milliseconds=1)):
        raise InvalidArgument(f"{argument}={age!r} is not a positive timedelta. Give one, such as timedelta(days=7).")
    return None if age is None else age // timedelta(milliseconds=1)


def positive(count: int | None, argument: str) -> int | None:
    if count is not None and (not isinstance(count, int) or count < 1):
        raise InvalidArgument(f"{argument}={count!r} is not a positive number. Give 1 or more.")
    return count


def create_ref(
    attempt: Attempt, name: str, kind: str, at: int | str | None, replace: bool, **limits: int | None
) -> int:
    """Making a ref that is already there, on the same snapshot, is no error: a retried task does that."""
    metadata = attempt.metadata
    require_ref_name(name)
    require_ref(attempt.base, name)
    if name == MAIN:
        raise InvalidArgument(
            f"{MAIN!r} is the table's own branch.", Remedy("Choose another name, or move it with {}.", _ROLLBACK)
        )
    target = metadata.head() if at is None else metadata.snapshot(at)
    existing = metadata.refs.get(name)
    if existing and target is None:
        target = metadata.head(name)
    if existing and target and (existing.type != kind or (existing.snapshot_id != target.id and not replace)):
        raise AlreadyExists(
            f"{attempt.base.name} already has a {existing.type} {name!r}, at snapshot {existing.snapshot_id}.",
            Remedy("Choose another name, or move it with {}.", Setting("replace", True))
            if existing.type == kind
            else Remedy("Choose another name, or drop it first."),
        )
    if target is None:
        if kind == "tag":
            raise NoSuchSnapshot(f"{attempt.base.name} has no snapshot to tag. Write to it first.")
        target = stage_snapshot(attempt, name, Change(), new_snapshot_id(), {})  # a ref needs something to point to
    elif kind == "branch":
        attempt.apply(mirror_updates(metadata, name, target, _branch_with(metadata, target)))
        attempt.apply(forget_branch(metadata, name) if not existing or existing.snapshot_id != target.id else ())
        attempt.apply(start_branch(attempt.metadata, name, None if at is None else target))
    attempt.needs_receipt = True
    if (ref := Ref(target.id, kind, **limits)) != attempt.metadata.refs.get(name):
        attempt.apply([set_ref(name, ref)])
    return target.id


def drop_ref(attempt: Attempt, name: str, kind: str) -> None:
    metadata = attempt.metadata
    if name == MAIN:
        raise InvalidArgument(f"{MAIN!r} cannot be dropped. To empty the table, delete its rows.")
    metadata.existing_head(name)
    if (actual := metadata.refs[name].type) != kind:
        drop = Setting("table.drop_tag()") if actual == "tag" else Setting("table.drop_branch()")
        raise InvalidArgument(f"{name!r} is a {actual}, not a {kind}.", Remedy("Use {}.", drop))
    attempt.apply([remove_ref(name), *mirror_updates(metadata, name, None, name), *forget_branch(metadata, name)])
    attempt.needs_receipt = True


def roll_back(attempt: Attempt, branch: str, snapshot_id: int | str) -> int:
    """The write keys and watermarks of the later snapshots go away with their rows."""
    require_history(attempt.base, "a rollback", _INSTEAD_OF_GOING_BACK)
    metadata = attempt.metadata
    target, head = metadata.snapshot(snapshot_id), _existing_branch(metadata, branch)
    if all(snapshot.id != target.id for snapshot in ancestry(metadata, head)):
        raise InvalidArgument(
            f"Snapshot {target.id} is not an ancestor of {branch!r}.",
            Remedy(
                "Choose one from {}; or, to go forward again, make a branch at it and publish that.",
                Setting("table.inspect.history()"),
            ),
        )
    following = next((s for s in ancestry(metadata, head) if s.parent_id == target.id), None)
    if following and WRITE_KEY in target.summary and same_commit(target, following):
        raise UnsafeOperation(
            f"Snapshot {target.id} is the middle of a transaction or a publish. After a rollback to it, a retry of "
            "that run would be skipped, although some of its rows are gone.",
            Remedy("Go back to the snapshot before that commit, or use {}.", Setting("table.undo()")),
        )
    then = metadata.schemas.get(target.document.get("schema-id", -1), metadata.schema)
    if head != target and (lost := [field.name for field in then.fields if field.id not in metadata.schema.by_id]):
        logger.warning(
            "A rollback does not restore the schema, so %s stays without the old %s. Add those columns again if you "
            "need them.",
            attempt.base.name,
            lost,
        )
    if head != target:
        _move_back(attempt, branch, target)
    return target.id


def _move_back(attempt: Attempt, branch: str, target: Snapshot | None) -> None:
    metadata = attempt.metadata
    dropped = itertools.takewhile(lambda snapshot: snapshot != target, ancestry(metadata, metadata.head(branch)))
    attempt.apply([*mirror_updates(metadata, branch, target, branch), *record_undone(metadata, branch, dropped)])
    attempt.apply(forget_branch(attempt.metadata, branch) if target is None and branch != MAIN else ())
    move_branch(attempt, branch, target.id if target else None)


def undo_run(attempt: Attempt, branch: str, run: Run | str, job: str | None = None) -> int | None:
    """Roll back to just before a run, which is a Run (its write key) or a run's id (all its writes)."""
    require_history(attempt.base, "undoing a run", _INSTEAD_OF_GOING_BACK)
    metadata, name = attempt.metadata, attempt.base.name
    tag, value = (WRITE_KEY, run.write_key) if isinstance(run, Run) else (RUN_ID, run)
    history = list(ancestry(metadata, _existing_branch(metadata, branch)))

    def is_own(snapshot: Snapshot) -> bool:
        return snapshot.summary.get(tag) == value and job in (None, snapshot.summary.get(JOB, ""))

    own = [index for index, s in enumerate(history) if is_own(s) and s.operation != "replace"]
    if tag == RUN_ID and len(jobs := {history[index].summary.get(JOB, "") for index in own}) > 1:
        raise InvalidArgument(
            f"Several jobs wrote to {name} under the run id {value!r}: {', '.join(map(repr, sorted(jobs)))}. "
            "Nothing was undone.",
            Remedy("Say which to undo, as with {}.", Setting("job", history[own[0]].summary.get(JOB, ""))),
        )
    if not own:
        by = f"{value!r}" + ("" if job is None else f" of the job {job!r}")
        raise NoSuchSnapshot(
            f"{name} has no write by {by} on {branch!r}.",
            Remedy("{} lists the runs.", Setting("table.inspect.runs()")),
        )
    first = history[own[-1]]
    commits = {history[index].summary.get(COMMIT) for index in own} - {None}
    if any(s.summary.get(COMMIT) in commits and not is_own(s) and is_write(s) for s in history):
        raise UnsafeOperation(
            f"The rows of {value!r} were published to {name} as one change with those of other runs, so they cannot "
            "be undone alone.",
            Remedy("Use {} to go back to before that publish, or delete the run's rows.", _ROLLBACK),
        )
    later = [s for s in history[: own[-1]] if not is_own(s) and is_write(s)]
    if later:
        raise UnsafeOperation(
            f"Undoing {value!r} would also lose {len(later)} later write(s) to {name}, the first in snapshot "
            f"{later[-1].id} by {later[-1].summary.get(RUN_ID, 'another writer')!r}.",
            Remedy("Undo those first, or use {}.", _ROLLBACK),
        )
    if first.parent_id in metadata.snapshots:
        return roll_back(attempt, branch, history[own[-1] + 1].id)
    if not is_first(metadata, first):
        raise HistoryExpired(f"The snapshot of {name} before {value!r} was expired. Delete the run's rows instead.")
    _move_back(attempt, branch, None)
    if branch != MAIN and metadata.head():  # without a ref the branch would start from main again
        raise UnsafeOperation(f"{value!r} made the first snapshot of {branch!r}. Drop the branch instead.")
    return None


def _existing_branch(metadata: TableMetadata, branch: str) -> Snapshot | None:
    metadata.existing_head(branch)
    return write_base(metadata, branch)


def _branch_with(metadata: TableMetadata, snapshot: Snapshot) -> str:
    branches = metadata.branches
    return next((b for b in branches if any(s.id == snapshot.id for s in ancestry(metadata, metadata.head(b)))), MAIN)
