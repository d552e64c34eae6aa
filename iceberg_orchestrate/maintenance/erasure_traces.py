"""Finding the files, manifests and snapshots that hold rows which are to be erased, or values of such rows.

A file holds a row whether or not a delete file masks it. Where the answer cannot be known, it is yes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from urllib.parse import quote_plus

import pyarrow as pa

from ..errors import MissingFile
from ..kernels.arrays import values_of
from ..kernels.row_filter import matches
from ..scan.deletes import deleted_keys, key_fields
from ..scan.file_reader import read_file
from ..scan.planning import FileTask, target_of
from ..scan.projection import find_fields
from ..scan.reading import read_task
from ..spec.binding import NEVER, AllOf, AnyOf, Bound, PartitionTest, Test, columns_of
from ..spec.manifests import DATA, DELETED, EQUALITY_DELETES, DataFile, Entry
from ..spec.metadata import Snapshot, TableMetadata
from ..spec.pruning import ALL, NONE, Bounds, judge_files, verdict
from ..spec.stored_filter import FILTER, filter_from_text
from ..spec.transforms import IDENTITY
from ..spec.types import DELETED_PATH, Column, Field, Struct
from ..storage.batches import BATCH_BYTES
from ..storage.manifest_reader import read_all_entries, read_manifest_list
from ..storage.parallel import in_parallel
from ..storage.row_files import open_rows
from ..storage.state import TableState
from .reachability import manifests_of

_DELETED_ROW_ID = 2147483544  # the optional struct of a position delete file
_FOLDER_NAME_LIMIT = 200  # where our writer cuts a partition folder's name


@dataclass(frozen=True)
class Found:
    """What holds the rows or their values, in one version of a table."""

    files: frozenset[str]  # data and delete files
    stale_manifests: frozenset[str]  # by a DELETED entry
    snapshots: frozenset[int]


class Traces:
    """It remembers each file's verdict, so that after another writer's commit only the new files are read."""

    def __init__(self, bound: Bound, metadata: TableMetadata) -> None:
        self.bound = bound
        self._tests = [test for test in _tests(bound) if not test.operator.startswith("not ") and test.values]
        self._judge = cache(lambda spec: judge_files(bound, spec))
        self._verdicts: dict[str, bool] = {}
        self._holding: dict[str, Entry] = {}  # the data files
        self._compared: dict[str, set[str]] = {}  # for a delete file, the data files that it has no part in
        self._folders = set(_folders_of(self._tests, metadata))

    def find(self, state: TableState) -> Found:
        snapshots = _readable(state)
        listed = {m.path: held for m, held in read_all_entries(state, manifests_of(state, snapshots).values())}
        live = {e.file.key: e for entries in listed.values() for e in entries if e.status != DELETED}
        self._examine_data(state, [e for e in live.values() if e.file.content == DATA])
        self._examine_deletes(state, [e for e in live.values() if e.file.content != DATA], {p for p, _ in live})
        files = frozenset(path for path, _ in live if self._verdicts[path])
        stale = frozenset(
            path
            for path, entries in listed.items()
            if any(entry.status == DELETED and self.entry_shows(state.metadata, entry.file) for entry in entries)
        )
        holding = stale | {
            path
            for path, entries in listed.items()
            if any(e.status != DELETED and e.file.path in files for e in entries)
        }
        described = self._with_partition_statistics(state.metadata)
        doomed = (
            snapshot.id
            for snapshot in snapshots
            if snapshot.id in described
            or self._summary_shows(state.metadata, snapshot)
            or any(manifest.path in holding for manifest in read_manifest_list(state, snapshot))
        )
        return Found(files, stale, frozenset(state.metadata.snapshots.keys() - {s.id for s in snapshots}).union(doomed))

    def entry_shows(self, metadata: TableMetadata, file: DataFile) -> bool:
        """Any of its bounds may be a value of an erased row, in whichever column. Its file may be gone."""
        spec = metadata.specs[file.spec_id]
        judge, has_bounds = self._judge(spec), bool(file.statistics.lower_bounds or file.statistics.upper_bounds)
        if not spec.unpartitioned and judge(DataFile(*file[:7])) == ALL:
            return True
        return has_bounds and self._verdicts.get(file.path, judge(file) != NONE)

    def _summary_shows(self, metadata: TableMetadata, snapshot: Snapshot) -> bool:
        """In the stored filter of one of our writes, or in Java's counters for each partition."""
        summary = snapshot.summary
        if any(key.startswith("partitions.") and self.path_shows(key.removeprefix("partitions.")) for key in summary):
            return True
        stored = filter_from_text(summary[FILTER], metadata.schema) if FILTER in summary else NEVER
        return any(
            verdict(test, Bounds(value, value, nulls=False, nans=False)) == ALL
            for column, value in _values(stored)
            for test in self._tests
            if test.column.id == column.id and value is not None and value == value
        )

    def path_shows(self, path: str) -> bool:
        return not self._folders.isdisjoint(path.split("/"))

    def bytes_show(self, data: bytes) -> bool:
        """For a Puffin file, whose footer has the paths of data files."""
        return any(f"/{folder}/".encode() in data for folder in self._folders)

    def _partitions_by_filter(self, metadata: TableMetadata) -> bool:
        columns = {column.id for column in columns_of(self.bound)}
        fields = (f for spec in metadata.specs.values() for f in spec.fields)
        return any(f.source_id in columns and f.transform.name in ("identity", "truncate") for f in fields)

    def stray_holds(self, state: TableState, entry: Entry) -> bool:
        """For a file that no manifest describes, and so may be a data file or either kind of delete file."""
        self._verdicts[entry.file.path] = self._rows_show(state, entry)
        return self._verdicts[entry.file.path]

    def _examine_data(self, state: TableState, entries: Sequence[Entry]) -> None:
        metadata = state.metadata

        def holds(entry: Entry) -> bool:
            known = self._judge(metadata.specs[entry.file.spec_id])(entry.file)
            if known in (NONE, ALL):
                return known == ALL
            return any(rows.num_rows for rows in read_task(state, FileTask(entry, (), False), (), self.bound))

        unseen = [entry for entry in entries if entry.file.path not in self._verdicts]
        threads = state.storage.data_threads(metadata.location)
        for entry, found in zip(unseen, in_parallel(holds, unseen, threads), strict=True):
            self._verdicts[entry.file.path] = found
            if found:
                self._holding[entry.file.path] = entry
                self._folders.update(self._own_folders(metadata, entry.file))

    def _own_folders(self, metadata: TableMetadata, file: DataFile) -> Iterator[str]:
        """For a filter such as a range, whose values are known only from the files."""
        for f, value in zip(metadata.specs[file.spec_id].fields, file.partition, strict=True):
            tests = (test for test in self._tests if f.transform == IDENTITY and test.column.id == f.source_id)
            if value is not None and any(verdict(t, Bounds(value, value, False, False)) == ALL for t in tests):
                yield from _spellings(f.name, f.transform.describe(metadata.source_type(f), value))

    def _examine_deletes(self, state: TableState, entries: Sequence[Entry], live: Collection[str]) -> None:
        holding = {path: entry for path, entry in self._holding.items() if path in live}
        keys: dict[object, list[pa.Array]] = {}
        for entry in entries:
            file = entry.file
            if file.path not in self._verdicts:
                self._verdicts[file.path] = self._delete_shows(state, entry)
            if file.is_deletion_vector:  # it holds only positions, but the path of its data file names the partition
                is_named = target_of(file) in holding and not state.metadata.specs[file.spec_id].unpartitioned
                self._verdicts[file.path] |= is_named
            elif not self._verdicts[file.path] and holding.keys() - self._compared.get(file.path, set()):
                self._verdicts[file.path] = (
                    self._has_key_of(state, entry, holding.values(), keys)
                    if file.content == EQUALITY_DELETES
                    else not holding.keys().isdisjoint(_targets(state, entry))
                )
                self._compared[file.path] = set(holding)

    def _delete_shows(self, state: TableState, entry: Entry) -> bool:
        file = entry.file
        if file.is_deletion_vector:
            return self.path_shows(file.path) or (
                bool(self._folders) and self.bytes_show(state.storage.read(file.path))
            )
        spec = state.metadata.specs[file.spec_id]
        if not spec.unpartitioned and self._judge(spec)(DataFile(*file[:7])) == ALL:
            return True
        return self._rows_show(state, entry)

    def _rows_show(self, state: TableState, entry: Entry) -> bool:
        """A delete file has only some of the columns, so it is tested on those that it has."""
        with open_rows(state.storage, entry.file) as opened:
            present = find_fields(opened.schema, None, {})
        if DELETED_PATH.id not in present:
            bound = _on_columns(self.bound, present) if present else self.bound
            stretches = read_file(state, entry, key_fields(columns_of(bound)), None, BATCH_BYTES)
            return bound != NEVER and any(matches(bound, rows).any() for _, rows in stretches)
        if self._folders and any(map(self.path_shows, _targets(state, entry))):
            return True
        if _DELETED_ROW_ID not in present:
            return False
        bound = _on_columns(self.bound, find_fields(present[_DELETED_ROW_ID].field.type, None, {}))
        row = Field(_DELETED_ROW_ID, "row", Struct(key_fields(columns_of(bound))))
        stretches = read_file(state, entry, (row,), None, BATCH_BYTES) if bound != NEVER else iter(())
        return any(matches(bound, pa.Table.from_struct_array(rows.column(0))).any() for _, rows in stretches)

    def _has_key_of(
        self, state: TableState, delete: Entry, holding: Iterable[Entry], known: dict[object, list[pa.Array]]
    ) -> bool:
        """Whether an equality delete has the key of an erased row, which identifies the person as well."""
        ((columns, index),) = deleted_keys(state, FileTask(delete, (delete,)))
        if columns not in known:
            tasks = (FileTask(entry, (), False) for entry in holding)
            parts = [rows for task in tasks for rows in read_task(state, task, key_fields(columns), self.bound)]
            known[columns] = [values_of(pa.concat_tables(parts), column) for column in columns] if parts else []
        return bool(known[columns]) and len(index.find(known[columns])[0]) > 0

    def _with_partition_statistics(self, metadata: TableMetadata) -> set[int]:
        """Such a file may list a partition long after its last row."""
        files = metadata.entries("partition-statistics") if self._partitions_by_filter(metadata) else ()
        return {file["snapshot-id"] for file in files}


def _readable(state: TableState) -> list[Snapshot]:
    """An old snapshot that has lost its manifest list cannot be checked, and must not stand in the way."""
    heads = {ref.snapshot_id for ref in state.metadata.refs.values()}

    def checked(snapshot: Snapshot) -> Snapshot | None:
        with contextlib.suppress(*() if snapshot.id in heads else (MissingFile,)):
            read_manifest_list(state, snapshot)
            return snapshot
        return None

    return list(
        filter(None, state.storage.overlapped(checked, state.metadata.snapshots.values(), state.metadata.location))
    )


def _targets(state: TableState, delete: Entry) -> set[str]:
    """The data files that a position delete file names."""
    if target := target_of(delete.file):
        return {target}
    stretches = read_file(state, delete, (DELETED_PATH,), None, BATCH_BYTES)
    return {path for _, rows in stretches for path in rows.column(0).unique().to_pylist()}


def _tests(bound: Bound) -> Iterator[Test]:
    if isinstance(bound, Test):
        yield bound
    elif not isinstance(bound, PartitionTest):
        for operand in bound.operands:
            yield from _tests(operand)


def _values(bound: Bound) -> Iterator[tuple[Column, object]]:
    if isinstance(bound, Test):
        yield from ((bound.column, value) for value in bound.values)
    elif isinstance(bound, PartitionTest):
        for index, (column, transform) in enumerate(bound.terms):
            if transform.name in ("identity", "truncate"):
                yield from ((column, partition[index]) for partition in bound.partitions)
    else:
        for operand in bound.operands:
            yield from _values(operand)


def _on_columns(bound: Bound, present: Mapping[int, object]) -> Bound:
    """Without the tests of other columns. NEVER if none is left."""

    def kept(part: Bound) -> Bound | None:
        if not isinstance(part, AllOf | AnyOf):
            return part if all(column.trail[0].id in present for column in columns_of(part)) else None
        operands = tuple(filter(None, map(kept, part.operands)))
        return type(part)(operands) if operands or not part.operands else None

    return kept(bound) or NEVER


def _folders_of(tests: Iterable[Test], metadata: TableMetadata) -> Iterator[str]:
    """The names of the partition folders that spell out one of the filter's values."""
    fields = {
        f for spec in metadata.specs.values() for f in spec.fields if f.transform.name in ("identity", "truncate")
    }
    for test in (test for test in tests if test.operator == "in"):
        kind = test.column.primitive
        for f in (f for f in fields if f.source_id == test.column.id):
            for value in (value for value in test.values if f.transform.apply(kind, value) == value):
                yield from _spellings(f.name, f.transform.describe(kind, value))


def _spellings(name: str, text: str) -> tuple[str, ...]:
    quoted = f"{quote_plus(name)}={quote_plus(text)}"
    return quoted, quoted[:_FOLDER_NAME_LIMIT], f"{name}={text}"
