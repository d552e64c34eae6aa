"""A later attempt in place of an earlier one, for a step whose outputs must all come from one attempt.

If both give the same rows, which is usual, nothing is written and no consumer is disturbed.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import orjson
import pyarrow as pa

from ..commit.attempt import Attempt
from ..commit.change import Change
from ..commit.checkpoints import MEMORY_PREFIX, Advance, document_at, same, state_of
from ..commit.replay import Replayer
from ..errors import UnsafeOperation
from ..kernels.arrays import single
from ..kernels.row_keys import dense_codes
from ..scan.changed_files import changed_entries
from ..scan.changes import parent_of, tasks_touched
from ..scan.planning import FileTask
from ..scan.reading import read_tasks
from ..scan.table_scan import count_rows
from ..spec.binding import ALWAYS, Bound
from ..spec.history import is_first
from ..spec.manifests import ADDED, DATA, DataFile, Entry
from ..spec.metadata import MAIN, Snapshot
from ..spec.row_counts import RowCounts
from ..storage.state import TableState
from .data_files import Layout, rewritten_fields, write_files
from .removal import own_deletes
from .steps import Append, WriteStep

REVERTS = "orchestrate.reverts"  # the id of the snapshot that this one takes back

_MAX_COMPARED_BYTES = 64 << 20  # of files that differ as bytes, and are compared row by row in memory


def repeats(state: TableState, earlier: Snapshot, step: WriteStep) -> bool:
    """Whether the write, had it been made in the place of `earlier`, would have made the same change."""
    parent = state.metadata.snapshots.get(earlier.parent_id or -1)
    if parent is None and not is_first(state.metadata, earlier) and type(step) is not Append:
        return False
    then, now = Replayer().change_of(state, [earlier]), step.change_for(state, parent)
    if _remembered_by(earlier) or any(advance.moves for advance in step.advances):  # the files do not show that part
        return False
    removed, vectors = (
        [{file.key for file in change.removed} for change in (then, now)],
        [{(f.referenced_data_file, f.record_count) for f in c.added if f.content != DATA} for c in (then, now)],
    )
    old, new = ([file for file in change.added if file.content == DATA] for change in (then, now))
    return removed[0] == removed[1] and vectors[0] == vectors[1] and _same_rows(state, old, new)


def _remembered_by(snapshot: Snapshot) -> list[Advance]:
    """The advances that would take back what it added to the table's memory."""
    documents = {key: orjson.loads(text) for key, text in snapshot.summary.items() if key.startswith(MEMORY_PREFIX)}
    backward = (Advance(key, key, state_of(document), document["previous"]) for key, document in documents.items())
    return [advance for advance in backward if advance.moves]


def _same_rows(state: TableState, old: Sequence[DataFile], new: Sequence[DataFile]) -> bool:
    count = sum(file.record_count for file in old)
    if count != sum(file.record_count for file in new):
        return False
    if sum(file.size_bytes for file in (*old, *new)) > _MAX_COMPARED_BYTES or not count:
        return Counter(_digest(state, file) for file in old) == Counter(_digest(state, file) for file in new)
    tasks = [FileTask(Entry(ADDED, 0, 0, 0, file)) for file in (*old, *new)]
    both = pa.concat_tables(read_tasks(state, tasks, state.metadata.schema.fields))
    codes, _ = dense_codes([single(column) for column in both.columns])
    return bool(np.array_equal(np.sort(codes[:count]), np.sort(codes[count:])))


def _digest(state: TableState, file: DataFile) -> bytes:
    return hashlib.sha256(state.storage.read(file.path)).digest()


@dataclass
class Revert(WriteStep):
    """Takes one snapshot's change back. What that removed is written anew: Java's expiry deletes a removed file."""

    earlier: Snapshot
    _branch: str = MAIN

    def prepare(self, attempt: Attempt, branch: str) -> None:
        self._branch = branch

    @property
    def advances(self) -> Sequence[Advance]:
        return [] if REVERTS in self.earlier.summary else _remembered_by(self.earlier)

    @property
    def bound(self) -> Bound:
        """It goes by files and not by a filter, so it cannot be published where any rows differ."""
        return ALWAYS

    def change_for(self, state: TableState, head: Snapshot | None) -> Change:
        (entries,) = changed_entries(state, [self.earlier])
        live = {_rows_of(task) for task in tasks_touched(state, head, entries).values()}
        memory = ((a.start, state_of(document_at(state.metadata, self._branch, head, a.key))) for a in self.advances)
        if not live.issuperset(map(_rows_of, self._sides(state)[1])) or not all(same(*pair) for pair in memory):
            raise UnsafeOperation(
                f"An earlier attempt wrote other rows to {state.name} than this one has, in snapshot "
                f"{self.earlier.id}, and they have been compacted or changed since. Nothing was written. Delete those "
                "rows, or roll the table back, and start a new run."
            )
        return super().change_for(state, head)

    def compute(self, state: TableState, head: Snapshot | None) -> Change:
        lost, gained = self._sides(state)
        layout = Layout.of(state, self.scratch, rewritten_fields(state.metadata))
        restored = write_files(layout, read_tasks(state, lost, layout.fields)) if lost else []
        counts = RowCounts(sum(f.record_count for f in restored), 0, sum(count_rows(state, task) for task in gained))
        removed = tuple(file for task in gained for file in (task.file, *own_deletes(task)))
        return Change(tuple(restored), removed, summary=counts.tags() | {REVERTS: str(self.earlier.id)})

    def _sides(self, state: TableState) -> tuple[list[FileTask], list[FileTask]]:
        """What the table lost and gained by the earlier snapshot."""
        if REVERTS in self.earlier.summary:  # that attempt had no rows of its own
            return [], []
        (entries,) = changed_entries(state, [self.earlier])
        if self.earlier.operation == "append":
            return [], list(map(FileTask, entries))
        ends = (parent_of(state, self.earlier), self.earlier)
        before, after = ({_rows_of(t): t for t in tasks_touched(state, end, entries).values()} for end in ends)
        return [t for key, t in before.items() if key not in after], [t for k, t in after.items() if k not in before]


def _rows_of(task: FileTask) -> tuple[object, ...]:
    return task.path, task.fingerprint[2]
