"""What keeps a step from losing or doubling rows, whichever host runs it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

import orjson

from ..commit.checkpoints import carries_checkpoint, mirrored_states
from ..commit.snapshots import write_base
from ..consume.consumer import Batch
from ..errors import CommitConflict, InvalidArgument, InvalidFilter, Remedy, Setting, UnknownColumn, UnsafeOperation
from ..ingest.file_record import RECORD_PREFIX
from ..run import INPUTS, JOB, ORCHESTRATOR, PARTITION, RUN_ID, STEP, WRITE_MODE
from ..scan.changes import Changes
from ..scan.planning import plan_files
from ..scan.table_scan import Scan
from ..spec.arrow_types import arrow_schema
from ..spec.binding import bind
from ..spec.expressions import FALSE, TRUE, Expression, all_of, col
from ..spec.filter_parser import as_expression
from ..spec.history import ancestry, changes_rows, last_write_id, snapshots_after
from ..spec.metadata import Snapshot
from ..spec.row_counts import rows_changed
from ..spec.types import Schema
from ..storage.state import TableState
from ..write.merge.rules import CHANGE_TYPE, VALID_TO
from ..write.pending import REPLACE_SCHEMA, PendingWrite
from ..write.steps import Overwrite
from ..write.unit_of_work import Guard
from .actions import Merge, ReplacePartitions
from .output import Output

logger = logging.getLogger("iceberg_orchestrate")

FULL_REFRESH = Setting("full_refresh", True)


def require_own_table(to: Output, state: TableState | None, *, warns: bool = True) -> None:
    """Names that differ only in what the table's name leaves out lead to one table, which nobody has asked for."""
    writers = to.sharing.writers
    history = ancestry(state.metadata, write_base(state.metadata, to.branch)) if state and writers else ()
    last = next((s.summary for s in history if changes_rows(s) and s.summary.get(STEP) != (to.run and to.run.step)), {})
    if (other := next(iter(to.sharing.sources), None) or last.get(STEP)) not in (*to.sharing.sources, *writers):
        return
    problem = f"{to.run and to.run.step} and {other} are both stored in the table {to.table}"
    if writers.get(str(other)):
        if warns and to.chosen.replaces_all and to.owns_all:
            logger.warning("%s, and this overwrite replaces the rows of both.", problem)
        return
    remedy = Remedy("Give one of them its own {}. To share a table on purpose, name it there.", Setting("table"))
    if to.sharing.sources or not (to.chosen.appends and last.get(WRITE_MODE) == to.chosen.mode):
        raise InvalidArgument(f"{problem}. Nothing was written.", remedy)
    if warns:
        logger.warning("%s. %s", problem, remedy)


def require_known_origin(
    to: Output, state: TableState | None, sources: Sequence[str], has_position: bool, to_keep: str | None = None
) -> None:
    """For a step that starts from nothing: in `sources`, or with no position at all. It must not add what is there."""
    if state is None or not to.chosen.appends:
        return
    head, schema = write_base(state.metadata, to.branch), state.metadata.schema
    last = next(filter(changes_rows, ancestry(state.metadata, head)), None)
    was_read = last is not None and not orjson.loads(last.summary.get(INPUTS, "{}")).keys().isdisjoint(sources)
    owned = bind(to.owned_rows(arrow_schema(schema.fields)), schema)
    if (has_position and not was_read) or not Scan(state, head, schema.fields[:1], owned, 1).count():
        return
    problem = (
        f"{state.name} has rows, but no record of how far this step has read its input, so loading the whole input "
        "could double them."
    )
    seeding = "" if sources else " To keep them, first commit the checkpoint's value with an append of no rows."
    seeding = seeding if to_keep is None else f" {to_keep}".rstrip()
    if to.sharing.is_exclusive or (to_keep and _wrote_without_position(to, ancestry(state.metadata, head))):
        advice = "Rebuild it once, in a run with {}. That also removes rows that other steps wrote.{}"
        raise UnsafeOperation(problem, Remedy(advice, FULL_REFRESH, seeding))
    logger.warning("%s %s", problem, Remedy("If it does, rebuild the table in a run with {}.", FULL_REFRESH))


def _wrote_without_position(to: Output, history: Iterable[Snapshot]) -> bool:
    """Then the rows are not some other writer's: this step, or an instance of it, made them before it kept a record."""
    run = to.run
    if run is None or not (run.job and run.step):
        return False
    own = run.job, run.step.partition("[")[0]
    plain = (s.summary for s in history if changes_rows(s) and not carries_checkpoint(s))
    return any((summary.get(JOB), summary.get(STEP, "").partition("[")[0]) == own for summary in plain)


def require_whole_overwrite(to: Output) -> None:
    if not to.chosen.replaces_all or not to.owns_all:
        raise InvalidArgument(
            f"This write keeps some rows of {to.table}, and they would lose their columns if its schema were replaced.",
            Remedy("Overwrite the whole table, or leave out {}.", REPLACE_SCHEMA),
        )


def require_no_extract(to: Output) -> None:
    """For a step that reads a changelog. One that names the rows at stake may have fetched all of those."""
    if isinstance(to.chosen, Merge) and to.chosen.rules.delete_missing is TRUE and to.owns_all:
        raise InvalidArgument(
            f"A changelog has only the rows that changed, so all others would be deleted from {to.table}.",
            Remedy("Drop {}: a merge applies a changelog's deletes anyway.", Setting("delete_missing")),
        )


def deleted_if_missing(to: Output, schema: Schema) -> Expression | None:
    """The rows that a merge deletes, or whose version it closes, if the data lacks their key."""
    if not isinstance(to.chosen, Merge) or to.chosen.rules.delete_missing is None:
        return None
    scope = replace(to.chosen.rules, owned=to.owned_rows(arrow_schema(schema.fields))).scope
    is_current = col(VALID_TO).is_null() if to.chosen.rules.history and VALID_TO in schema.names else TRUE
    return None if scope is None else scope & is_current


def within_changed_partitions(to: Output, state: TableState | None, batch: Batch, *, got_all: bool) -> Output:
    """A step that is given the changed partitions owns just those, also the ones that have no rows any more.

    With `got_all`, it was given the whole source instead of the batch.
    """
    if to.chosen.appends:
        raise InvalidArgument(
            "The incremental input reads whole partitions, and appending those again would double their rows. Leave "
            "the write mode out."
        )
    narrowed = to if got_all else replace(to, where=all_of([as_expression(to.where), batch.where]))
    if to.chosen.replaces_all or (isinstance(to.chosen, Merge) and to.chosen.replaces):
        return narrowed
    if to.chosen.replaces and not got_all:
        return replace(narrowed, action=ReplacePartitions(also=TRUE))
    if to.chosen.replaces and state and batch.changes:
        with contextlib.suppress(UnknownColumn, InvalidFilter):
            bind(batch.where, state.metadata.schema)
            return replace(to, action=ReplacePartitions(also=batch.where))
    if batch.changes and rows_changed(batch.changes.snapshots).deleted:
        leaves = (
            "partitions without new rows stay as they are" if to.chosen.replaces else "an upsert leaves their copies"
        )
        logger.warning(
            "Rows were deleted from %s, and %s in %s. To remove them there too, run a full refresh.",
            batch.table_name,
            leaves,
            to.table,
        )
    return to


def with_lost_partitions(to: Output, state: TableState) -> Output:
    """A run of a time window or a key also replaces its partitions that the data has no rows for any more.

    Where several steps share the table, those are the ones that this step wrote for the same window or key.
    """
    if not isinstance(to.chosen, ReplacePartitions) or not to.slices or to.run is None:
        return to
    if to.sharing.is_exclusive:
        return replace(to, action=ReplacePartitions(also=TRUE))
    writer = {tag: value for tag, value in to.run.tags().items() if tag in (ORCHESTRATOR, JOB, STEP, PARTITION)}
    history = filter(changes_rows, ancestry(state.metadata, write_base(state.metadata, to.branch)))
    last = next((snapshot for snapshot in history if writer.items() <= snapshot.summary.items()), None)
    return replace(to, action=ReplacePartitions(Changes(state, (last,)).partition_filter() if last else FALSE))


def apart_from_siblings(to: Output, write: PendingWrite) -> Guard:
    """The instances of a mapped step run in any order, so none may replace another's rows or take its checkpoint."""
    # A record of files is shared safely: each instance adds its own files to it.
    keys = [a.key for a in write.work.advances if a.restarts or not a.key.startswith(RECORD_PREFIX)]
    overwrites = [step for step in write.work.writes if isinstance(step, Overwrite)]

    def guard(state: TableState) -> None:
        run, head = to.run, write_base(state.metadata, to.branch)
        scope = deleted_if_missing(to, write.preview.metadata.schema)
        if not (run and to.sharing.siblings):
            return
        same_run = (
            s
            for s in ancestry(state.metadata, head)
            if (s.summary.get(JOB), s.summary.get(RUN_ID)) == (run.job, run.id)
        )
        steps = (s for s in same_run if s.summary.get(STEP, "").startswith(to.sharing.siblings))
        others = [s for s in steps if s.summary[STEP] != run.step]
        met = [s.summary for s in others if any(key in s.summary for key in keys)]
        # One that rewrote a file has carried older rows over, so its files do not show which rows are its own.
        owners = {s.id: s.summary for s in others if s.count("added-records") == rows_changed([s]).written}
        for step in overwrites if owners else ():
            tasks = plan_files(state, head, bind(step.where(step.rows), write.preview.metadata.schema))
            met += [owners[number] for t in tasks if t.all_match and (number := t.entry.snapshot_id or 0) in owners]
        if scope is not None:
            met += [s.summary for s in others if _has_written(state, s, scope)]
        if met:
            raise InvalidArgument(
                f"{run.step} would replace the rows, or take the checkpoint, of {met[0][STEP]} in {state.name}. "
                "Nothing was written. Give each instance its own rows with where=, and its own name for a checkpoint."
            )

    return guard


def _has_written(state: TableState, snapshot: Snapshot, where: Expression) -> bool:
    """Whether it added or updated a row that passes the filter. Rows that it only carried over do not count."""
    changes = Changes(state, (snapshot,))
    if not changes_rows(snapshot) or not changes.may_touch(where):
        return False
    return any("INSERT" in part[CHANGE_TYPE].unique().to_pylist() for part in changes.changelog(where).to_batches())


def _other_positions(to: Output, state: TableState, own_keys: Sequence[str]) -> set[str]:
    """The keys of the consumers and checkpoints that the table keeps for other steps."""
    return mirrored_states(state.metadata, to.branch).keys() - set(own_keys)


def require_own_share(to: Output, state: TableState | None, own_keys: Sequence[str]) -> None:
    """For a step that recomputes partitions from only some of their rows."""
    if state and to.owns_all and _other_positions(to, state, own_keys):
        raise InvalidArgument(
            f"Other consumers write {state.name} too, and this one would replace their rows in each partition.",
            Remedy("Say which rows are its own, with {}.", Setting("where")),
        )


def warn_of_other_writers(to: Output, state: TableState, own_keys: Sequence[str]) -> None:
    if not to.owns_all:
        if not to.slices and _other_positions(to, state, own_keys):
            logger.warning(
                "If other consumers of %s wrote rows that pass `%s`, refresh them too.", state.name, to.where
            )
        return
    if others := _other_positions(to, state, own_keys):
        logger.warning(
            "This step replaces all rows of %s, so %d other consumer(s) or checkpoint(s) of it start again "
            "from nothing. Their rows are gone until they run, which may have to be in one run with this step.",
            state.name,
            len(others),
        )


def unchanged_since(to: Output, read: TableState | None, where: str | Expression | None) -> Guard:
    """For a step that has read its own table: a twin that read the same rows would otherwise add the same rows."""
    start = write_base(read.metadata, to.branch) if read else None
    last_write = last_write_id(read.metadata, start) if read else None

    def guard(state: TableState) -> None:
        head = write_base(state.metadata, to.branch)
        if last_write_id(state.metadata, head) == last_write:
            return
        since = snapshots_after(state.metadata, start.id if start else None, head)
        if since is None or Changes(state, tuple(filter(changes_rows, since))).may_touch(where):
            raise CommitConflict(
                f"Another writer changed {state.name} after this step had read it, so its output may be out of date. "
                "Nothing was written. Run the step again."
            )

    return guard
