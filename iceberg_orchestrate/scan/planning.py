"""From a snapshot and a filter to the data files to read, each with the delete files that apply to it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from ..kernels.arrays import numpy_view
from ..spec.binding import ALWAYS, Bound
from ..spec.manifests import DATA, DELETED, EQUALITY_DELETES, DataFile, Entry, Manifest, PartitionKey
from ..spec.metadata import Snapshot, TableMetadata
from ..spec.partitioning import Partition
from ..spec.pruning import ALL, NONE, judge_files, judge_manifests, may_hold
from ..spec.types import DELETED_PATH
from ..storage.collector import collector_paused
from ..storage.file_set import FileSet
from ..storage.manifest_reader import for_manifests, live_entries, read_files, read_manifest_list
from ..storage.state import TableState
from .file_pruning import judge_file_sets

_Judged: TypeAlias = list[tuple[Entry, int]]  # the live entries of a manifest that may match, each with its verdict


class FileTask(NamedTuple):
    entry: Entry
    deletes: tuple[Entry, ...] = ()
    all_match: bool = True  # metadata proves that every row passes the filter

    @property
    def file(self) -> DataFile:
        return self.entry.file

    @property
    def path(self) -> str:
        return self.entry.file.path

    @property
    def record_count(self) -> int:
        return self.entry.file.record_count

    @property
    def size_bytes(self) -> int:
        return self.entry.file.size_bytes

    @property
    def fingerprint(self) -> tuple[object, ...]:
        """Equal for two tasks exactly when they give the same rows."""
        return self.path, self.file.first_row_id, frozenset(delete.file.key for delete in self.deletes)


def plan_files(
    state: TableState, snapshot: Snapshot | None, bound: Bound = ALWAYS, except_sizes: range = range(0)
) -> list[FileTask]:
    """The files that may hold a matching row, oldest first.

    `except_sizes` leaves out the files of the current spec that have such a size in bytes.
    """
    by_file = _file_judge(state, bound)
    by_columns = cache(lambda spec_id: judge_file_sets(bound, state.metadata.specs[spec_id]))

    def survivors(manifest: Manifest) -> _Judged:
        files = read_files(state, manifest, expect_statistics=bound != ALWAYS)
        unwanted = except_sizes if manifest.spec_id == state.metadata.spec.id else range(0)
        if not isinstance(files, FileSet):
            live = (e for e in files if e.status != DELETED and e.file.size_bytes not in unwanted)
            return [(entry, verdict) for entry in live if (verdict := by_file(entry.file)) != NONE]
        verdicts, rows = by_columns(manifest.spec_id)(files), files.live_rows()
        sizes = numpy_view(files.column("size_bytes", rows))
        rows = rows[(verdicts[rows] != NONE) & ((sizes < unwanted.start) | (sizes >= unwanted.stop))]
        return list(zip(files.entries(rows), verdicts[rows].tolist(), strict=True))

    return _tasks(state, manifests_for(state, snapshot, bound), survivors)


def manifests_for(state: TableState, snapshot: Snapshot | None, bound: Bound) -> Sequence[Manifest]:
    state.storage.require_client_planning()
    judge = cache(lambda spec_id: judge_manifests(bound, state.metadata.specs[spec_id]))
    manifests = read_manifest_list(state, snapshot)
    return manifests if bound is ALWAYS else [m for m in manifests if judge(m.spec_id)(m) != NONE]


def matching(state: TableState, tasks: Iterable[FileTask], bound: Bound) -> list[FileTask]:
    """Those of the tasks that may hold a matching row."""
    judge = _file_judge(state, bound)
    return [task._replace(all_match=verdict == ALL) for task in tasks if (verdict := judge(task.file)) != NONE]


def _file_judge(state: TableState, bound: Bound) -> Callable[[DataFile], int]:
    judge = cache(lambda spec_id: judge_files(bound, state.metadata.specs[spec_id]))
    return (lambda _: ALL) if bound is ALWAYS else lambda file: judge(file.spec_id)(file)


def plan_partitions(state: TableState, snapshot: Snapshot | None, keys: Iterable[PartitionKey]) -> list[FileTask]:
    """The files of these partitions, each under its own spec."""
    wanted = set(keys)
    holds = holds_any_of(state.metadata, wanted)
    specs = state.metadata.specs
    manifests = [
        m
        for m in read_manifest_list(state, snapshot)
        if holds(m) or (m.content != DATA and specs[m.spec_id].unpartitioned)
    ]

    def survivors(manifest: Manifest) -> _Judged:
        files = read_files(state, manifest)
        if not isinstance(files, FileSet):
            return [(e, ALL) for e in files if e.status != DELETED and e.file.partition_key in wanted]
        rows = files.live_rows()
        inside = np.array([(manifest.spec_id, partition) in wanted for partition in files.partitions(rows)], np.bool_)
        return [(entry, ALL) for entry in files.entries(rows[inside])]

    return _tasks(state, manifests, survivors)


def holds_any_of(metadata: TableMetadata, keys: Iterable[PartitionKey]) -> Callable[[Manifest], bool]:
    by_spec: dict[int, set[Partition]] = defaultdict(set)
    for spec_id, partition in keys:
        by_spec[spec_id].add(partition)
    types = {spec_id: metadata.partition_types(metadata.specs[spec_id]) for spec_id in by_spec}
    return lambda m: m.spec_id in by_spec and may_hold(m, types[m.spec_id], by_spec[m.spec_id])


def _tasks(
    state: TableState, manifests: Sequence[Manifest], survivors: Callable[[Manifest], _Judged]
) -> list[FileTask]:
    data = (m for m in reversed(manifests) if m.content == DATA and m.may_have_live_files)
    delete_manifests = (m for m in manifests if m.content != DATA)
    tasks: list[FileTask] = []
    deletes = None
    with collector_paused():
        for judged in filter(None, for_manifests(state, survivors, data)):
            # Deletes are never pruned by their statistics: a rewrite of a file needs all of them, whatever its filter.
            deletes = deletes or DeleteIndex(state.metadata, live_entries(state, delete_manifests))
            parts = [(entry, deletes.applying_to(entry), verdict == ALL) for entry, verdict in judged]
            tasks += map(partial(tuple.__new__, FileTask), parts)  # twice as fast as calling the class
    tasks.sort(key=lambda task: task.entry.sequence_number or 0)
    return tasks


def target_of(delete: DataFile) -> str | None:
    """The one data file that a position delete file or a deletion vector is about, if that is known."""
    if delete.referenced_data_file or delete.content == EQUALITY_DELETES:
        return delete.referenced_data_file
    lower = delete.statistics.lower_bounds.get(DELETED_PATH.id)
    return lower.decode() if lower and lower == delete.statistics.upper_bounds.get(DELETED_PATH.id) else None


class DeleteIndex:
    def __init__(self, metadata: TableMetadata, deletes: Iterable[Entry]) -> None:
        # Each delete is filed under its scope: a data file's path, a partition, or None for the whole table.
        self._scopes: dict[str | PartitionKey | None, list[Entry]] = defaultdict(list)
        for entry in deletes:
            file = entry.file
            is_global = file.content == EQUALITY_DELETES and metadata.specs[file.spec_id].unpartitioned
            self._scopes[None if is_global else target_of(file) or file.partition_key].append(entry)

    def applying_to(self, data: Entry) -> tuple[Entry, ...]:
        if not self._scopes:
            return ()
        found = list(self._newer_in_scope(data))
        if any(delete.file.is_deletion_vector for delete in found):  # it has absorbed all earlier position deletes
            found = [d for d in found if d.file.is_deletion_vector or d.file.content == EQUALITY_DELETES]
        return tuple(found)

    def _newer_in_scope(self, data: Entry) -> Iterator[Entry]:
        written, added = data.sequence_number or 0, data.file_sequence_number or 0
        for scope in (data.file.path, data.file.partition_key, None):
            for delete in self._scopes.get(scope, ()):
                deleted = delete.sequence_number or 0
                if delete.file.content == EQUALITY_DELETES:
                    if written < deleted:
                        yield delete
                # A position delete cannot name a file that was added after it, as a compaction's output is.
                elif written <= deleted and added <= (delete.file_sequence_number or added):
                    yield delete
