"""Several steps as one commit that happens once: the write key, the consumers' watermarks, and the snapshots."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeAlias

import orjson

from ..commit.attempt import Attempt
from ..commit.replay import Replayer
from ..commit.rerun import earlier_write, key_tags
from ..commit.restage import Restaging, restaging
from ..commit.snapshots import new_snapshot_id, stage_snapshot, write_base
from ..commit.staged import AUDIT_BRANCH_PREFIX
from ..commit.watermarks import Advance, mirror_snapshot, stored_watermark
from ..errors import CommitConflict, ConsumerGap
from ..run import INPUTS, ON_RERUN_KEY, WRITE_MODE, Run
from ..spec.binding import NEVER, AnyOf, Bound
from ..spec.history import COMMIT, ancestry
from ..spec.metadata import MAIN, Snapshot, TableMetadata
from ..spec.stored_filter import FILTER, filter_to_text
from ..spec.updates import Update
from ..storage.state import TableState
from .results import WriteResult, result_of
from .steps import WriteStep

Alteration: TypeAlias = Callable[[TableMetadata], list[Update]]


class Consumed(Protocol):
    """A consumer's batch, as a write sees it."""

    @property
    def advance(self) -> Advance: ...

    def require_target(self, name: str, branch: str) -> None: ...

    def acknowledge(self) -> None:
        """Called once the output is committed. It must not raise."""


@dataclass
class UnitOfWork:
    mode: str
    branch: str
    run: Run | None
    on_rerun: str
    consumed: Sequence[Consumed]
    steps: list[WriteStep | Alteration] = field(default_factory=list)
    appends: bool = False
    # Kept across attempts, so that a commit whose answer was lost can be recognised.
    _snapshot_ids: dict[tuple[str, int], int] = field(default_factory=lambda: defaultdict(new_snapshot_id))
    _replayer: Replayer = field(default_factory=Replayer)

    @property
    def writes(self) -> list[WriteStep]:
        return [step for step in self.steps if isinstance(step, WriteStep)]

    def done_before(self, state: TableState) -> WriteResult | None:
        head = write_base(state.metadata, self.branch)
        if self.consumed:  # the watermarks decide, so that one Run can commit batch after batch
            return self._consumed_before(state, head)
        if self.run is None:
            return None
        start = again.start if (again := self._restaging(state.metadata)) else head
        earlier = earlier_write(state, start, self.run, self.mode, self.appends, self.on_rerun)
        return result_of(earlier, head, skipped=True) if earlier else None

    def stage(self, attempt: Attempt, onto: str | None = None) -> WriteResult:
        """`onto` is a branch that stands in for ours, and starts at its head."""
        branch, base = onto or self.branch, attempt.base.metadata
        if self.writes and (done := self.done_before(attempt.base)):
            return done
        tags = self._tags(branch)
        if again := self._restaging(base) if self.writes else None:
            again.begin(attempt, branch, self._replayer)
            tags |= again.tags()
        snapshots: list[Snapshot] = []
        read: list[Bound] = []  # by the steps since the last snapshot
        for index, step in enumerate(self.steps):
            if not isinstance(step, WriteStep):
                attempt.apply(step(attempt.metadata))
                continue
            step.prepare(attempt)
            change = step.change_for(attempt.state, write_base(attempt.metadata, branch))
            read += [] if step.bound == NEVER else [step.bound]
            is_last = step is self.writes[-1]
            advances = [batch.advance for batch in self.consumed] if is_last else []
            # What changes nothing on this branch may have something to change by the time that it is published.
            is_noted = is_last and self.branch != MAIN and bool(read or (again and not snapshots))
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
        if self.run is None or self.consumed or self.branch == MAIN:
            return None
        replaces = not self.appends or self.on_rerun == "skip"
        return restaging(metadata, self.branch, self.run, replaces=replaces, consumes=False)

    def _tags(self, branch: str) -> dict[str, str]:
        tags = self.run.tags() | key_tags(self.run, self.mode) if self.run else {WRITE_MODE: self.mode}
        if self.run and self.appends and (self.mode, self.on_rerun) != ("append", "skip"):
            tags[ON_RERUN_KEY] = self.on_rerun
        return tags | ({COMMIT: str(self._snapshot_ids[branch, -1])} if self.mode == "transaction" else {})

    def _filter_tags(self, metadata: TableMetadata, read: Sequence[Bound]) -> dict[str, str]:
        """A filter holds users' values, so it is stored only where there is a branch that it could be replayed on."""
        branches = {self.branch, *(name for name in metadata.branches if not name.startswith(AUDIT_BRANCH_PREFIX))}
        if len(branches) == 1 or self.mode in ("append", "overwrite_partitions"):  # their files tell what they read
            return {}
        return {FILTER: filter_to_text(AnyOf(tuple(read)))}

    def _input_tags(self, advances: Sequence[Advance]) -> dict[str, str]:
        tags: dict[str, str] = {}
        inputs = {name: str(snapshot_id) for name, snapshot_id in (self.run.inputs if self.run else {}).items()}
        for advance in advances:
            tags |= advance.tags()
            inputs[advance.end.source] = str(advance.end.snapshot_id)
        return tags | ({INPUTS: orjson.dumps(inputs).decode()} if inputs else {})

    def _consumed_before(self, state: TableState, head: Snapshot | None) -> WriteResult | None:
        metadata, advances = state.metadata, [batch.advance for batch in self.consumed]
        branch = self.branch if self.branch in metadata.refs else MAIN
        stored = []
        for advance in advances:
            try:
                stored.append(stored_watermark(metadata, branch, head, advance.key))
            except ConsumerGap:
                if not advance.restarts:
                    raise
                stored.append(None)
        if stored == [advance.start for advance in advances]:
            return None
        if stored == [advance.end for advance in advances]:
            carrier = next((s for s in ancestry(metadata, head) if advances[0].key in s.summary), None)
            return result_of([carrier] if carrier else [], head, skipped=True)
        raise CommitConflict(
            f"The watermark of consumer {advances[0].end.consumer!r} in {state.name} has moved since this batch was "
            "polled, so its rows may be there already. Nothing was written. Poll again."
        )
