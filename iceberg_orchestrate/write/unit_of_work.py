"""Several steps as one commit that happens once: the write key, the checkpoints, and the snapshots."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeAlias

import orjson

from ..commit.attempt import Attempt
from ..commit.checkpoints import (
    Advance,
    is_lost,
    memory_keys,
    mirror_snapshot,
    mirrored_states,
    same,
    state_of,
    stored_document,
)
from ..commit.replay import Replayer
from ..commit.rerun import earlier_write, key_tags
from ..commit.restage import Restaging, restaging
from ..commit.snapshots import new_snapshot_id, stage_snapshot, write_base
from ..commit.staged import AUDIT_BRANCH_PREFIX
from ..errors import AlreadyWritten, CommitConflict
from ..run import INPUTS, ON_RERUN_KEY, WRITE_KEY, WRITE_MODE, Run
from ..spec.binding import NEVER, AnyOf, Bound, bind
from ..spec.expressions import Expression
from ..spec.history import COMMIT, ancestry
from ..spec.metadata import MAIN, Snapshot, TableMetadata
from ..spec.stored_filter import FILTER, filter_to_text
from ..spec.updates import Update
from ..storage.state import TableState
from .results import WriteResult, result_of
from .retake import REVERTS, Revert, repeats
from .steps import WriteStep

Alteration: TypeAlias = Callable[[TableMetadata], list[Update]]
Guard: TypeAlias = Callable[[TableState], None]  # raises if the write may not be made on the table as it is now


class Consumed(Protocol):
    """A consumer's batch or a checkpoint, as a write sees it."""

    @property
    def advance(self) -> Advance: ...

    @property
    def kept_in(self) -> tuple[str, str]:
        """The table and branch that keep it."""

    def acknowledge(self) -> None:
        """Called once the output is committed. It must not raise."""


class PartlyWritten(AlreadyWritten):
    """Some tables of a transaction have its write, and others do not."""


class PositionMoved(CommitConflict):
    """Another write has moved a checkpoint since it was read."""


@dataclass
class UnitOfWork:
    mode: str
    branch: str
    run: Run | None
    on_rerun: str
    consumed: list[Consumed] = field(default_factory=list)
    steps: list[WriteStep | Alteration] = field(default_factory=list)
    appends: bool = False
    found_done: WriteResult | None = None  # before its data was read, so it has no steps
    guards: list[Guard] = field(default_factory=list)
    depends_on: list[Expression] = field(default_factory=list)  # rows of the table that its data was made from
    shares_commit: bool = False  # with other tables, so its key must be stored even if no row changes
    files_tell_filter: bool = True  # an append replaces nothing, overwrite_partitions just its files' partitions
    clears_checkpoints: bool = False  # it replaces all rows, also those that other checkpoints stand for
    retakes: bool = False  # it takes the place of an earlier write with its key, rather than be skipped
    # Kept across attempts, so that a commit whose answer was lost can be recognised.
    _snapshot_ids: dict[tuple[str, int], int] = field(default_factory=lambda: defaultdict(new_snapshot_id))
    _replayer: Replayer = field(default_factory=Replayer)
    _reverts: dict[int, Revert | None] = field(default_factory=dict)

    @property
    def writes(self) -> list[WriteStep]:
        return [step for step in self.steps if isinstance(step, WriteStep)]

    @property
    def has_write(self) -> bool:
        return bool(self.writes or self.found_done)

    @property
    def advances(self) -> list[Advance]:
        return [batch.advance for batch in self.consumed if batch.advance.moves]

    def done_before(self, state: TableState) -> WriteResult | None:
        """Checkpoints that move decide, so that one Run can commit batch after batch. Otherwise the write key does."""
        head = write_base(state.metadata, self.branch)
        if self.run and not self.advances and not self._retaken(state.metadata):
            start = again.start if (again := self._restaging(state.metadata)) else head
            if earlier := earlier_write(state, start, self.run, self.mode, self.appends, self.on_rerun):
                return result_of([s for s in earlier if s.id in state.metadata.snapshots], head, skipped=True)
        return self._consumed_before(state, head) if self.consumed else None

    def stage(self, attempt: Attempt, onto: str | None = None) -> WriteResult:
        """Call it once `done_together` has said no. `onto` stands in for our branch, and starts at its head."""
        branch, base = onto or self.branch, attempt.base.metadata
        for guard in self.guards:
            guard(attempt.base)
        tags, steps = self._tags(branch), list(enumerate(self.steps))
        if again := self._restaging(base) if self.writes else None:
            again.begin(attempt, branch, self._replayer)
            tags |= again.tags()
        if earlier := self._retaken(base) if self.writes else None:
            if (revert := self._revert_of(attempt, earlier)) is None:
                return result_of([earlier], write_base(base, self.branch), skipped=True)
            if self.mode != "overwrite":  # which replaces all that the earlier attempt wrote anyway
                steps.insert(0, (-2, revert))
                tags[COMMIT] = str(self._snapshot_ids[branch, -1])
        snapshots: list[Snapshot] = []
        read: list[Bound] = []  # by the steps since the last snapshot
        for index, step in steps:
            if not isinstance(step, WriteStep):
                attempt.apply(step(attempt.metadata))
                continue
            step.prepare(attempt, branch)
            change = step.change_for(attempt.state, write_base(attempt.metadata, branch))
            read += [] if step.bound == NEVER else [step.bound]
            is_last = step is self.writes[-1]
            read += [bind(where, attempt.metadata.schema) for where in self.depends_on] if is_last else []
            advances = [*self.advances, *self._cleared(base)] if is_last else []
            advances += self._memory_advances(step, attempt.metadata, branch)
            # What changes nothing on this branch may have something to change by the time that it is published.
            is_noted = is_last and self.branch != MAIN and bool(read or (again and not snapshots))
            is_noted |= is_last and self.shares_commit and bool(self.run) and not snapshots
            if advances or is_noted or not change.is_empty:
                own = tags | self._input_tags(advances) | self._filter_tags(base, read)
                snapshots.insert(0, stage_snapshot(attempt, branch, change, self._snapshot_ids[branch, index], own))
                attempt.apply(mirror_snapshot(attempt.metadata, branch, snapshots[0]) if advances else ())
                read = []
        attempt.needs_receipt |= not snapshots
        attempt.catches_up = any(step.bound != NEVER for step in self.writes)
        result = result_of(snapshots, write_base(base, self.branch))
        if again and again.after:
            again.finish(attempt, branch, self._replayer)
            return replace(result, head_id=attempt.metadata.refs[branch].snapshot_id)
        return result

    def forget_snapshot_ids(self) -> None:
        self._snapshot_ids.clear()
        self._replayer = Replayer()

    def _restaging(self, metadata: TableMetadata) -> Restaging | None:
        if self.run is None or self.advances or self.branch == MAIN:
            return None
        replaces = not self.appends or self.on_rerun == "skip"
        return restaging(metadata, self.branch, self.run, replaces=replaces, consumes=False)

    def _retaken(self, metadata: TableMetadata) -> Snapshot | None:
        """The newest snapshot of an earlier attempt."""
        if not self.retakes or self.run is None or self.advances or self._restaging(metadata):
            return None
        history, key = ancestry(metadata, write_base(metadata, self.branch)), self.run.write_key
        return next((snapshot for snapshot in history if snapshot.summary.get(WRITE_KEY) == key), None)

    def _revert_of(self, attempt: Attempt, earlier: Snapshot) -> Revert | None:
        """None if this attempt has the same rows."""
        if earlier.id not in self._reverts:
            step, trial = self.writes[-1], Attempt(attempt.state, {})
            step.prepare(trial, self.branch)
            is_same = REVERTS not in earlier.summary and repeats(trial.state, earlier, step)
            self._reverts[earlier.id] = None if is_same else Revert(step.scratch, earlier)
        return self._reverts[earlier.id]

    def _cleared(self, metadata: TableMetadata) -> list[Advance]:
        """Their rows are gone, so whoever keeps them has to start again from nothing."""
        if not self.clears_checkpoints:
            return []
        others = mirrored_states(metadata, self.branch).keys() - {batch.advance.key for batch in self.consumed}
        stored = {key: state_of(stored_document(metadata, self.branch, key, lenient=True)) for key in sorted(others)}
        return [Advance(key, key, start, None) for key, start in stored.items() if start]

    def _memory_advances(self, step: WriteStep, metadata: TableMetadata, branch: str) -> list[Advance]:
        """On a branch, also a memory that was only read is noted, so that publishing can check that it still holds."""
        own = {advance.key: advance for advance in step.advances}
        for key in memory_keys(metadata) if step.replaces_all else ():
            document = stored_document(metadata, branch, key, lenient=True)
            own.setdefault(key, Advance(key, key, state_of(document), None, restarts=is_lost(document)))
        return [advance for advance in own.values() if advance.moves or self.branch != MAIN]

    def _tags(self, branch: str) -> dict[str, str]:
        tags = self.run.tags() | key_tags(self.run, self.mode) if self.run else {WRITE_MODE: self.mode}
        if self.run and self.appends and (self.mode, self.on_rerun) != ("append", "skip"):
            tags[ON_RERUN_KEY] = self.on_rerun
        has_parts = self.mode == "transaction" or len(self.writes) > 1
        return tags | ({COMMIT: str(self._snapshot_ids[branch, -1])} if has_parts else {})

    def _filter_tags(self, metadata: TableMetadata, read: Sequence[Bound]) -> dict[str, str]:
        """A filter holds users' values, so it is stored only where there is a branch that it could be replayed on."""
        branches = {self.branch, *(name for name in metadata.branches if not name.startswith(AUDIT_BRANCH_PREFIX))}
        files_tell = self.files_tell_filter and self.mode in ("append", "overwrite_partitions")
        if len(branches) == 1 or (files_tell and not self.depends_on):
            return {}
        return {FILTER: filter_to_text(AnyOf(tuple(read)))}

    def _input_tags(self, advances: Sequence[Advance]) -> dict[str, str]:
        tags: dict[str, str] = {}
        inputs = {name: str(snapshot_id) for name, snapshot_id in (self.run.inputs if self.run else {}).items()}
        for advance in advances:
            tags |= advance.tags()
            inputs |= advance.inputs
        return tags | ({INPUTS: orjson.dumps(inputs).decode()} if inputs else {})

    def _consumed_before(self, state: TableState, head: Snapshot | None) -> WriteResult | None:
        metadata, advances = state.metadata, [batch.advance for batch in self.consumed]
        stored = [(a, stored_document(metadata, self.branch, a.key, lenient=a.restarts)) for a in advances]
        if not (moved := [advance for advance, document in stored if not same(state_of(document), advance.start)]):
            return None
        if all(advance.is_stored_in(document) for advance, document in stored):
            carrier = next((s for s in ancestry(metadata, head) if moved[0].key in s.summary), None)
            return result_of([carrier] if carrier else [], head, skipped=True)
        raise PositionMoved(
            f"The {moved[0].label} in {state.name} has moved since it was read, because another run committed or the "
            "table was rolled back, so these rows may be there already. Nothing was written. "
            f"{'Poll' if moved[0].inputs else 'Read it'} again."
        )


def stage_together(works: Sequence[UnitOfWork], attempts: Sequence[Attempt]) -> list[WriteResult]:
    done = done_together(works, [attempt.base for attempt in attempts])
    return done or [work.stage(attempt) for work, attempt in zip(works, attempts, strict=True)]


def done_together(works: Sequence[UnitOfWork], states: Sequence[TableState]) -> list[WriteResult] | None:
    """What an earlier attempt of the whole commit reported. To add a part to that would mix two attempts."""
    found = {
        index: work.found_done or work.done_before(state)
        for index, (work, state) in enumerate(zip(works, states, strict=True))
        if work.has_write
    }
    if not any(found.values()):
        return None
    if not all(found.values()):
        have, lack = ([states[i].name for i, done in found.items() if bool(done) is side] for side in (True, False))
        raise PartlyWritten(
            f"This run's write is in {' and '.join(have)}, but not in {' and '.join(lack)}. It was undone, replaced or "
            "expired there, or the run made a separate write before. Nothing was written. Undo the run in every table; "
            "on a staging branch, drop the branch in every table; or give this transaction a run of its own."
        )
    heads = (write_base(state.metadata, work.branch) for work, state in zip(works, states, strict=True))
    return [found.get(index) or result_of([], head, skipped=True) for index, head in enumerate(heads)]
