"""A merge as a step of a write: its Change, and what it remembers, on whichever head the commit meets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ...catalog.base import Backend
from ...commit.attempt import Attempt
from ...commit.change import Change
from ...commit.checkpoints import Advance
from ...kernels.arrays import single
from ...kernels.hashing import row_hashes
from ...spec.metadata import MAIN, Snapshot
from ...storage.state import TableState
from ..row_edits import RowEdit
from ..steps import WriteStep
from .editor import MergeEditor
from .memory import Batch, Memory, Recalled
from .shape import WHOLE_TABLE
from .source import Source
from .versions import require_no_history_in


@dataclass
class Merge(WriteStep):
    source: Source
    backend: Backend
    _branch: str = MAIN
    _memory: Memory | None = None
    _recalled: Recalled | None = None
    _digest: tuple[object, ...] = ()  # of the part of that which bears on this merge
    _written: tuple[Change, Batch | None] | None = None
    _advances: list[Advance] = field(default_factory=list)

    def prepare(self, attempt: Attempt, branch: str) -> None:
        self._branch = branch
        for updates in self.source.evolve(attempt.state):
            attempt.apply(updates)

    @property
    def advances(self) -> Sequence[Advance]:
        return self._advances

    @property
    def replaces_all(self) -> bool:
        return self.source.rules.afresh

    def compute(self, state: TableState, head: Snapshot | None) -> RowEdit[Any]:
        require_no_history_in(state, head, self.source)
        editor = MergeEditor(state, self.source, self.scratch)
        self._memory = Memory(self.backend, state, editor.shape) if editor.shape.order else None
        self._recalled, self._digest = None, ()
        self._recall(editor, state, head)
        return RowEdit.of(state, head, editor.bound, editor)

    def change_for(self, state: TableState, head: Snapshot | None) -> Change:
        """A rival's delete of a key without a row changes no file. Only the memory shows it."""
        plan = self.plan
        is_planned = isinstance(plan, RowEdit) and plan.read.applies_to(state.metadata)
        if is_planned and isinstance(plan, RowEdit) and isinstance(plan.editor, MergeEditor):
            self.plan = plan.at(state, head, is_stale=self._recall(plan.editor, state, head))
        change = super().change_for(state, head)
        if self._memory and self._recalled:
            self._advances = [self._memory.advance(self._recalled, self._batch(self._memory, self._recalled, change))]
        return change

    def _recall(self, editor: MergeEditor, state: TableState, head: Snapshot | None) -> bool:
        """Whether what is remembered of this merge's keys has changed."""
        memory = self._memory
        if memory is None or (recalled := memory.at(state, self._branch, head)) == self._recalled:
            return False
        self._recalled, totals, name = recalled, [0, 0], editor.shape.scope_name

        def counted() -> Iterator[pa.Table]:
            for points in memory.points(recalled, editor.keys) if editor.event_count else ():
                totals[0] += points.num_rows
                totals[1] = (totals[1] + int(row_hashes(list(map(single, points.columns))).sum())) % 2**64
                yield points

        extracts = [memory.extracts(recalled, scope) for scope in (WHOLE_TABLE, None if name == WHOLE_TABLE else name)]
        editor.recall(counted(), *extracts)
        before, self._digest = self._digest, (*totals, *extracts)
        return before != self._digest

    def _batch(self, memory: Memory, recalled: Recalled, change: Change) -> Batch | None:
        """What this Change has to remember. It is written once, unless the Change is made again."""
        if self._written is None or self._written[0] is not change or not memory.is_written_beside(recalled):
            assert isinstance(self.plan, RowEdit) and isinstance(self.plan.editor, MergeEditor)
            editor = self.plan.editor
            stamp = None if editor.knows_stamp else editor.stamp
            points = (patch.rows for outcome in editor.outcomes for patch in outcome.points)
            has_any = stamp is not None or any(outcome.points.rows for outcome in editor.outcomes)
            self._written = change, memory.write(recalled, points, stamp) if has_any and memory.retention_ms else None
        return self._written[1]
