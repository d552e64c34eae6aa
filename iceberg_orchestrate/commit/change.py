"""A Change: what one snapshot does to a table's files. A ReadSet: what was read to decide that."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from ..scan.changed_files import data_difference
from ..scan.planning import FileTask, manifests_for, matching, plan_files
from ..spec.binding import Bound
from ..spec.manifests import DATA, DataFile, Manifest, PartitionKey
from ..spec.metadata import Snapshot, TableMetadata
from ..storage.state import TableState

R = TypeVar("R")


@dataclass(frozen=True)
class ReadSet:
    """The files that could hold rows of interest when a Change was computed.

    Comparing it with the same question on a later head is the serializable conflict check: it notices new data,
    removed data and new deletes alike. Unlike a walk through the snapshots between, it survives their expiry.
    """

    definition: tuple[object, ...]
    bound: Bound
    manifests: Sequence[Manifest]
    tasks: Sequence[FileTask]

    @staticmethod
    def of(state: TableState, head: Snapshot | None, bound: Bound) -> ReadSet:
        manifests = manifests_for(state, head, bound)
        return ReadSet(_definition(state.metadata), bound, manifests, plan_files(state, head, bound))

    def applies_to(self, metadata: TableMetadata) -> bool:
        return self.definition == _definition(metadata)

    def at(self, state: TableState, head: Snapshot | None) -> ReadSet:
        """The same question on another head. It keeps the very same `tasks` if nothing that arrived bears on them."""
        manifests = manifests_for(state, head, self.bound)
        if (changed := data_difference(state, self.manifests, manifests)) is None:
            return ReadSet.of(state, head, self.bound)
        gone = {entry.file.path for entry in changed.gone}
        kept = [task for task in self.tasks if task.path not in gone] if gone else self.tasks
        new = matching(state, [FileTask(entry) for entry in changed.new], self.bound)
        tasks = [*kept, *new] if new or len(kept) < len(self.tasks) else self.tasks
        return replace(self, manifests=manifests, tasks=tasks)


def _definition(metadata: TableMetadata) -> tuple[object, ...]:
    """With the ids, which files carry: a transaction's new spec gets another id if a rival has taken the first."""
    spec, order = metadata.spec, metadata.sort_order
    return metadata.schema, metadata.format_version, spec.id, spec, order.id, order


@dataclass(frozen=True)
class Scrub:
    """How an erasure keeps the values of removed files out of its manifests."""

    manifests: frozenset[str]  # to write again without their DELETED entries
    partitions: frozenset[PartitionKey]  # that keep rows. A file of any other leaves no entry: it would show the value


@dataclass(frozen=True, eq=False)
class Change:
    added: tuple[DataFile, ...] = ()
    removed: tuple[DataFile, ...] = ()
    keeps_rows: bool = False  # maintenance: the files change, and the rows do not
    # For files that hold rows of an earlier sequence number, so that later equality deletes still reach them.
    sequence_numbers: Mapping[str, int] = field(default_factory=dict)
    recluster: frozenset[str] = frozenset()  # manifests to rewrite, by partition
    summary: Mapping[str, str] = field(default_factory=dict)
    scrub: Scrub | None = None
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def is_empty(self) -> bool:
        return not self.added and not self.removed

    @cached_property
    def operation(self) -> str:
        if self.keeps_rows:
            return "replace"
        if not self.removed and all(file.content == DATA for file in self.added):
            return "append"
        return "overwrite" if any(file.content == DATA for file in self.added) else "delete"

    def once(self, key: Hashable, derive: Callable[[], R]) -> R:
        """Work that grows with the files is kept for the next attempt, or a quicker writer would win every race."""
        if key not in self._derived:
            self._derived[key] = derive()
        derived: R = self._derived[key]
        return derived
