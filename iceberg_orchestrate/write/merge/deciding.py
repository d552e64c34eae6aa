"""One share of a merge's keys, a group at a time: decide, and write the new rows."""

from __future__ import annotations

import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from pyroaring import BitMap64

from ...commit.scratch import Scratch
from ...kernels.row_filter import matches
from ...spec.arrow_types import arrow_schema
from ...spec.binding import bind
from ...spec.expressions import TRUE
from ...spec.manifests import DataFile
from ...spec.row_counts import RowCounts
from ...spec.types import ROW_ID
from ...storage.spill import Buckets, in_groups
from ...storage.state import TableState
from ..conform import conform
from ..data_files import Layout, memory_budget, rewritten_fields, write_files
from ..kept_patches import KeptPatches
from ..new_rows import describe_row
from ..patches import Patch
from ..removal import POSITION
from .group import Decision, Extracts, Group
from .history import decide_history
from .latest import decide_latest
from .shape import FILE, Shape


@dataclass
class Outcome:
    points: KeptPatches
    files: list[DataFile] = field(default_factory=list)
    gone: dict[int, BitMap64] = field(default_factory=lambda: defaultdict(BitMap64))  # positions, by file number
    counts: RowCounts = field(default_factory=RowCounts)
    spared: int = 0
    barred: int = 0
    taken_over: str | None = None  # the key of a changed row that the run does not own


@dataclass(frozen=True)
class Decider:
    """Called with events, stored rows and points. Only the stored rows of the `files` count."""

    state: TableState
    shape: Shape
    extracts: Extracts
    files: Sequence[int]
    writes: bool = True

    def __call__(self, sides: Sequence[Buckets], scratch: Scratch) -> Outcome:
        budget = memory_budget(self.state.metadata)
        outcome = Outcome(KeptPatches(budget // 16))
        fits = sum(side.size_bytes for side in sides) <= budget // 4
        # Deciding a group takes several times its size, and the writer holds rows meanwhile.
        rows = self._new_rows(in_groups(sides, budget // (4 if fits else 8)), outcome)
        if self.writes:
            layout = Layout.of(self.state, scratch, rewritten_fields(self.state.metadata))
            outcome.files = write_files(
                layout if fits else replace(layout, memory_bytes=budget // 2), rows, in_memory=fits
            )
        for _ in rows:
            pass
        return outcome

    def _new_rows(self, groups: Iterator[list[pa.Table]], outcome: Outcome) -> Iterator[pa.Table]:
        shape, decide = self.shape, decide_history if self.shape.rules.history else decide_latest
        for events, stored, points in groups:
            if not (is_live := np.isin(stored.column(FILE).to_numpy(), self.files)).all():
                stored = stored.filter(is_live)
            decision = decide(Group(shape, self.extracts, events, stored, points))
            self._note(decision, stored, outcome)
            rows = self._with_lineage(decision, stored)
            del events, stored, points, decision
            yield rows

    def _with_lineage(self, decision: Decision, stored: pa.Table) -> pa.Table:
        """An updated row keeps its id, and takes the sequence number of this commit."""
        shape, origins = self.shape, pa.array(decision.origins, mask=decision.origins < 0)
        lineage = [
            stored.column(f.name).take(origins) if f == ROW_ID else pa.nulls(len(origins), pa.int64())
            for f in shape.lineage
        ]
        rows = conform(decision.rows, shape.schema.fields)
        return pa.Table.from_arrays([*rows.columns, *lineage], schema=arrow_schema(shape.schema.fields + shape.lineage))

    def _note(self, decision: Decision, stored: pa.Table, outcome: Outcome) -> None:
        shape = self.shape
        numbers, positions = (stored.column(name).to_numpy()[decision.gone] for name in (FILE, POSITION.name))
        order = np.argsort(numbers, kind="stable")
        distinct, starts = np.unique(numbers[order], return_index=True)
        for number, own in zip(distinct.tolist(), np.split(positions[order], starts[1:]), strict=False):
            outcome.gone[number] |= BitMap64(array.array("Q", np.sort(own).tobytes()))
        outcome.counts = RowCounts(*map(sum, zip(outcome.counts, decision.counts, strict=True)))
        outcome.spared += decision.spared
        outcome.barred += decision.barred
        if decision.points.num_rows:
            outcome.points.add(Patch(decision.points))
        if shape.rules.reach != TRUE and shape.rules.match_outside != "allow" and not outcome.taken_over:
            outside = decision.gone[~matches(bind(shape.rules.reach, shape.schema), stored)[decision.gone]]
            outcome.taken_over = describe_row(stored, shape.keys, int(outside[0])) if len(outside) else None
