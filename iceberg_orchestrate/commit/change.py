"""A Change: what one snapshot does to a table's files, and what it read to decide that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..scan.planning import FileTask, plan_files
from ..spec.binding import Bound
from ..spec.manifests import DATA, DataFile
from ..spec.metadata import Snapshot
from ..spec.types import Schema
from ..storage.state import TableState


@dataclass(frozen=True)
class ReadSet:
    """The files that could hold rows of interest when a Change was computed.

    Comparing it with the same question on a later head is the serializable conflict check: it notices new data,
    removed data and new deletes alike. Unlike a walk through the snapshots between, it survives their expiry.
    """

    schema: Schema
    format_version: int
    bound: Bound
    files: frozenset[tuple[object, ...]]

    @staticmethod
    def of(state: TableState, bound: Bound, tasks: list[FileTask]) -> ReadSet:
        metadata = state.metadata
        files = frozenset(task.fingerprint for task in tasks)
        return ReadSet(metadata.schema, metadata.format_version, bound, files)

    def holds_at(self, state: TableState, head: Snapshot | None) -> bool:
        if (self.schema, self.format_version) != (state.metadata.schema, state.metadata.format_version):
            return False
        return self.files == {task.fingerprint for task in plan_files(state, head, self.bound)}


@dataclass(frozen=True)
class Change:
    added: tuple[DataFile, ...] = ()
    removed: tuple[DataFile, ...] = ()
    read: ReadSet | None = None  # None for a change that is right on any head, as an append is
    keeps_rows: bool = False  # maintenance: the files change, and the rows do not
    # For files that hold rows of an earlier sequence number, so that later equality deletes still reach them.
    sequence_numbers: Mapping[str, int] = field(default_factory=dict)
    recluster: bool = False  # also rewrite the manifests, by partition
    summary: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not self.added and not self.removed

    @property
    def operation(self) -> str:
        if self.keeps_rows:
            return "replace"
        if not self.removed and all(file.content == DATA for file in self.added):
            return "append"
        return "overwrite" if any(file.content == DATA for file in self.added) else "delete"
