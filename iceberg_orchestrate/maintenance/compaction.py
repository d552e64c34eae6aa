"""Compaction: plan, run the units, and commit those that no concurrent write has touched."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from ..catalog.base import Handle
from ..commit.attempt import Attempt
from ..commit.change import Change
from ..commit.loop import commit
from ..commit.scratch import Scratch
from ..commit.snapshots import new_snapshot_id, stage_snapshot, write_base
from ..errors import MissingFile
from ..run import Run
from ..scan.changed_files import data_difference
from ..scan.planning import DeleteIndex, FileTask, holds_any_of, plan_partitions, target_of
from ..scan.table_scan import bind_filter
from ..spec.expressions import Expression
from ..spec.manifests import ADDED, DATA, EQUALITY_DELETES, DataFile, Entry, Manifest
from ..spec.metadata import Snapshot
from ..storage.files import Storage
from ..storage.manifest_reader import live_entries, read_manifest_list
from ..storage.state import TableState
from ..write.data_files import Layout
from .compaction_plan import CompactionOptions, CompactionUnit, choose_groups, files_to_consider, into_units
from .compaction_units import CompactedUnit, RewrittenGroup, delete_name, run_unit
from .results import Figures, MaintenanceResult, Progress
from .statistics import carry_statistics

# Runs units somewhere else, and gives their results in any order.
Executor: TypeAlias = Callable[[Handle, Sequence[CompactionUnit]], Iterable[CompactedUnit]]

_PARTIAL_COMMITS = 10
_REMOTE_UNITS = 256
_MAX_PASSES = 4


def candidates(state: TableState, where: str | Expression | None, options: CompactionOptions) -> list[FileTask]:
    metadata = state.metadata
    write_base(metadata, options.branch)
    return files_to_consider(
        state, metadata.existing_head(options.branch), options, bind_filter(where, metadata.schema)
    )


def plan(state: TableState, tasks: Sequence[FileTask], options: CompactionOptions) -> list[list[FileTask]]:
    groups = choose_groups(state.metadata, tasks, options)
    if groups:
        Layout.of(state, Scratch())  # refuse here, rather than on every worker, a table that we cannot write
    return groups


def compact(
    handle: Handle,
    where: str | Expression | None,
    options: CompactionOptions,
    *,
    partial_progress: bool,
    executor: Executor | None,
    dry_run: bool,
    run: Run | None,
    progress: Progress,
) -> MaintenanceResult:
    def survey(state: TableState) -> tuple[TableState, list[FileTask], Figures]:
        return state, candidates(state, where, options), Figures.of(state, options.branch)

    state, tasks, before = handle.read(survey)
    groups, at_the_start = plan(state, tasks, options), {task.fingerprint for task in tasks}
    result = MaintenanceResult(state.name, "compact", dry_run, before, before)
    if dry_run:
        return _estimate(result, groups, options.target_bytes(state.metadata))
    if not groups and before.delete_files:  # they may all be dangling
        return result.then(commit_units(handle, [], options.branch, run))
    written: set[str] = set()
    for _pass in range(_MAX_PASSES):
        unit_count = _REMOTE_UNITS if executor else _PARTIAL_COMMITS if partial_progress else 1
        units = into_units(state.metadata, groups, options, unit_count)
        if not units:
            break
        per_commit = math.ceil(len(units) / _PARTIAL_COMMITS) if partial_progress else len(units)
        skipped_before = result.skipped_files
        for start in range(0, len(units), per_commit):
            counted = partial(
                _overall, progress, sum(u.file_count for u in units[:start]), sum(u.file_count for u in units)
            )
            share = units[start : start + per_commit]
            outcome, outputs = _run_and_commit(handle, state.storage, share, executor, run, counted)
            result = result.then(outcome)
            written.update(outputs)
        # Files that moved to the current spec, or came from several groups of one partition, may combine further.
        partitions = {group[0].file.partition_key for group in groups}
        regrouped = len(partitions) < len(groups) or any(spec_id != state.metadata.spec.id for spec_id, _ in partitions)
        if not regrouped and result.skipped_files == skipped_before:
            break
        # A file that a writer keeps replacing would spoil its group every time, so go on with the quiet ones.
        state, tasks, _ = handle.read(survey)
        groups = plan(state, [t for t in tasks if t.fingerprint in at_the_start or t.path in written], options)
        result = replace(result, skipped_files=max(0, result.skipped_files - sum(map(len, groups))))
    return result


def _overall(progress: Progress, done_before: int, total: int, stage: str, done: int, _: int) -> None:
    progress(stage, done_before + done, total)


def _run_and_commit(
    handle: Handle,
    storage: Storage,
    units: Sequence[CompactionUnit],
    executor: Executor | None,
    run: Run | None,
    progress: Progress,
) -> tuple[MaintenanceResult, list[str]]:
    scratch, done = Scratch(), []
    try:
        for finished in executor(handle, units) if executor else ():
            done.append(finished)
            scratch.files.update(file.path for group in finished.rewritten for file in group.outputs)
            progress("rewriting files", sum(result.unit.file_count for result in done), 0)
        for unit in () if executor else units:
            done.append(handle.read(partial(run_unit, unit=unit, scratch=scratch, progress=progress)))
        outputs = list(scratch.files)
        return commit_units(handle, done, units[0].options.branch, run, scratch), outputs
    finally:
        scratch.discard(storage)


def commit_units(
    handle: Handle, done: Sequence[CompactedUnit], branch: str, run: Run | None, scratch: Scratch | None = None
) -> MaintenanceResult:
    """Without `scratch` the outputs are never deleted here: an earlier try of the caller may have committed them."""
    groups = [group for unit in done for group in unit.rewritten]
    snapshot_id, decided = new_snapshot_id(), None

    def operation(attempt: Attempt) -> MaintenanceResult:
        nonlocal decided
        state = attempt.base
        head, before = state.metadata.existing_head(branch), Figures.of(state, branch)
        manifests = read_manifest_list(state, head)
        if decided is None or not _still_holds(state, decided, manifests):
            decided = _decide(state, head, groups)
            _require_present(state, () if scratch else decided.change.added)
        decided = decided._replace(manifests=manifests)
        change = decided.change
        if not change.is_empty:
            stage_snapshot(attempt, branch, change, snapshot_id, run.tags() if run else {})
        return MaintenanceResult(
            state.name,
            "compact",
            False,
            before,
            Figures.of(attempt.state, branch),
            snapshot_ids=() if change.is_empty else (snapshot_id,),
            rewritten_files=len(change.removed),
            added_files=len(change.added),
            skipped_files=sum(unit.unit.file_count for unit in done) - len(decided.inputs),
        )

    committed = commit(handle, operation, scratch, done[0].unit.table_uuid if done else None)
    carry_statistics(handle, committed.state.metadata, committed.result.snapshot_ids)
    return committed.result


class _Decision(NamedTuple):
    change: Change
    inputs: frozenset[str]  # the data files that it replaces
    manifests: Sequence[Manifest]  # of the head that it is known to be right on


def _still_holds(state: TableState, decided: _Decision, manifests: Sequence[Manifest]) -> bool:
    """From only what other writers have changed since, so that a retry takes no longer than their commits do."""
    changed = data_difference(state, decided.manifests, manifests)
    return changed is not None and decided.inputs.isdisjoint(entry.file.path for entry in changed.gone)


def _decide(state: TableState, head: Snapshot | None, groups: Sequence[RewrittenGroup]) -> _Decision:
    live = {t.path: t for t in plan_partitions(state, head, (g.group.partition_key(state.metadata) for g in groups))}
    valid, removed = [], []
    for group in groups:
        if _is_untouched(group, live):
            valid.append(group)
            removed += [live.pop(path).file for path, _, _ in group.inputs]  # popped, so that no file is replaced twice
    numbers = {file.path: group.sequence_number for group in valid for file in group.outputs}
    added = tuple(file for group in valid for file in group.outputs)
    dangling = _dangling_deletes(state, head, removed, [Entry(ADDED, 0, numbers[f.path], 1 << 62, f) for f in added])
    change = Change(added, (*removed, *dangling), keeps_rows=True, sequence_numbers=numbers)
    return _Decision(change, frozenset(file.path for file in removed), read_manifest_list(state, head))


def _is_untouched(group: RewrittenGroup, live: dict[str, FileTask]) -> bool:
    """Newer equality deletes do no harm: the outputs keep the old sequence number, so those still reach them."""
    same_spec = all(file.spec_id == group.group.spec_id for file in group.outputs)
    for path, first_row_id, applied in group.inputs:
        task = live.get(path)
        if task is None or task.file.first_row_id != first_row_id:
            return False
        deletes = {
            delete_name(d.file)
            for d in task.deletes
            if not (
                same_spec and d.file.content == EQUALITY_DELETES and (d.sequence_number or 0) > group.sequence_number
            )
        }
        if deletes != set(applied):
            return False
    return True


def _dangling_deletes(
    state: TableState, head: Snapshot | None, removed: list[DataFile], added: list[Entry]
) -> list[DataFile]:
    """The delete files that apply to no data file once the compaction is committed."""
    manifests, metadata = read_manifest_list(state, head), state.metadata
    deletes = list(live_entries(state, (m for m in manifests if m.content != DATA)))
    if not deletes:
        return []
    anywhere = any(metadata.specs[d.file.spec_id].unpartitioned and not target_of(d.file) for d in deletes)
    holds = holds_any_of(metadata, (d.file.partition_key for d in deletes))
    gone, index = {file.path for file in removed}, DeleteIndex(metadata, deletes)
    data = live_entries(state, (m for m in manifests if m.content == DATA and (anywhere or holds(m))))
    needed = {d.file.key for entry in (*data, *added) if entry.file.path not in gone for d in index.applying_to(entry)}
    return [delete.file for delete in deletes if delete.file.key not in needed]


def _require_present(state: TableState, files: Sequence[DataFile]) -> None:
    paths = [file.path for file in files]
    for path, exists in zip(
        paths, state.storage.overlapped(state.storage.exists, paths, state.metadata.location), strict=True
    ):
        if not exists:
            raise MissingFile(f"{path} was written for this compaction, and is gone. Plan and run it again.")


def _estimate(result: MaintenanceResult, groups: list[list[FileTask]], target_bytes: int) -> MaintenanceResult:
    inputs = sum(map(len, groups))
    outputs = sum(math.ceil(sum(task.size_bytes for task in group) / target_bytes) for group in groups)
    deletes = len({delete.file.key for group in groups for task in group for delete in task.deletes})
    before = result.before
    after = replace(before, data_files=before.data_files - inputs + outputs, delete_files=before.delete_files - deletes)
    return replace(result, after=after, rewritten_files=inputs + deletes, added_files=outputs)
