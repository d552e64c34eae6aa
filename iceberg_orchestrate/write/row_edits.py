"""A write that reads the table, kept file by file, so that a retry redoes only what another writer has touched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from ..commit.change import Change, ReadSet
from ..scan.planning import FileTask
from ..spec.binding import Bound
from ..spec.metadata import Snapshot
from ..storage.state import TableState

F = TypeVar("F")  # what a write found in one file, with the files that it wrote for that one


class Editor(Protocol[F]):
    def examine(self, state: TableState, tasks: Sequence[FileTask]) -> Sequence[F | None]:
        """One for each task, from that file alone. None for a file that has no bearing on the write."""

    def assemble(self, state: TableState, findings: Sequence[F]) -> Change: ...


@dataclass(frozen=True)
class RowEdit(Generic[F]):
    editor: Editor[F]
    read: ReadSet
    findings: Mapping[object, F]  # by each task's fingerprint
    change: Change
    setbacks: int = 0  # how often another writer has replaced a file that this write had dealt with

    @staticmethod
    def of(state: TableState, head: Snapshot | None, bound: Bound, editor: Editor[F]) -> RowEdit[F]:
        read = ReadSet.of(state, head, bound)
        findings = _examined(editor, state, read.tasks)
        return RowEdit(editor, read, findings, editor.assemble(state, list(findings.values())))

    def at(self, state: TableState, head: Snapshot | None, *, is_stale: bool = False) -> RowEdit[F]:
        """The same write on another head. It has the very same `change` if that is still right.

        `is_stale` says that something other than a file has changed for the editor.
        """
        read = self.read.at(state, head)
        if read.tasks is self.read.tasks and not is_stale:
            return replace(self, read=read)
        known, live = ({task.fingerprint for task in tasks} for tasks in (self.read.tasks, read.tasks))
        kept = {fingerprint: found for fingerprint, found in self.findings.items() if fingerprint in live}
        new = _examined(self.editor, state, [task for task in read.tasks if task.fingerprint not in known])
        set_back = is_stale or len(kept) < len(self.findings)
        if not new and not set_back:
            return replace(self, read=read)
        change = self.editor.assemble(state, [*kept.values(), *new.values()])
        return RowEdit(self.editor, read, kept | new, change, self.setbacks + set_back)


def _examined(editor: Editor[F], state: TableState, tasks: Sequence[FileTask]) -> dict[object, F]:
    pairs = zip(tasks, editor.examine(state, tasks) if tasks else (), strict=True)
    return {task.fingerprint: found for task, found in pairs if found is not None}
