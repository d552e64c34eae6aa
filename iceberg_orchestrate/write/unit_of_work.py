"""Several steps as one commit that happens once: the write key, the consumers' watermarks, and the snapshots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

import orjson

from ..commit.loop import Attempt
from ..commit.rerun import earlier_write, key_tags
from ..commit.snapshots import new_snapshot_id, stage_snapshot, write_base
from ..commit.watermarks import Advance, mirror_snapshot, stored_watermark
from ..errors import CommitConflict, ConsumerGap
from ..spec.history import ancestry
from ..spec.metadata import MAIN, Snapshot, TableMetadata
from ..spec.run import INPUTS, WRITE_MODE, Run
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
    _snapshot_ids: dict[tuple[str, int], int] = field(default_factory=dict)

    @property
    def writes(self) -> list[WriteStep]:
        return [step for step in self.steps if isinstance(step, WriteStep)]

    def done_before(self, state: TableState) -> WriteResult | None:
        head = write_base(state.metadata, self.branch)
        if self.consumed:  # the watermarks decide, so that one Run can commit batch after batch
            return self._consumed_before(state, head)
        if self.run is None:
            return None
        earlier = earlier_write(state, head, self.run, self.mode, self.appends, self.on_rerun)
        return result_of(earlier, head, skipped=True) if earlier else None

    def stage(self, attempt: Attempt, onto: str | None = None) -> WriteResult:
        """`onto` is a branch that stands in for ours, and starts at its head."""
        branch = onto or self.branch
        if self.writes and (done := self.done_before(attempt.base)):
            return done
        snapshots: list[Snapshot] = []
        last_write = self.writes[-1] if self.writes else None
        for index, step in enumerate(self.steps):
            if not isinstance(step, WriteStep):
                attempt.apply(step(attempt.metadata))
                continue
            step.prepare(attempt)
            change = step.change_for(attempt.state, write_base(attempt.metadata, branch))
            advances = [batch.advance for batch in self.consumed] if step is last_write else []
            if advances or not change.is_empty:
                snapshot_id = self._snapshot_ids.setdefault((branch, index), new_snapshot_id())
                snapshots.insert(0, stage_snapshot(attempt, branch, change, snapshot_id, self._tags(advances)))
                if advances:
                    attempt.apply(mirror_snapshot(attempt.metadata, branch, snapshots[0]))
        return result_of(snapshots, write_base(attempt.base.metadata, self.branch))

    def forget_snapshot_ids(self) -> None:
        self._snapshot_ids.clear()

    def _tags(self, advances: Sequence[Advance]) -> dict[str, str]:
        tags = self.run.tags() | key_tags(self.run, self.mode) if self.run else {WRITE_MODE: self.mode}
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
