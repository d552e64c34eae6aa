"""What happened between two snapshots: appended rows, changed partitions, or a changelog."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import HistoryExpired, NotAppendOnly, Remedy, Setting
from ..kernels.arrays import Indices, repeated, single
from ..kernels.row_filter import matches
from ..kernels.row_keys import dense_codes
from ..spec.arrow_types import arrow_schema
from ..spec.binding import Bound
from ..spec.expressions import FALSE, TRUE, Expression, InPartitions, any_of
from ..spec.history import changes_rows, is_first, snapshots_after
from ..spec.manifests import ADDED, DATA, EQUALITY_DELETES, DataFile, Entry
from ..spec.metadata import Snapshot
from ..spec.pruning import file_bounds, partition_bounds
from ..spec.transforms import VOID
from ..spec.types import ROW_POSITION, Field
from ..spec.values import to_python
from ..storage.state import TableState
from .changed_files import changed_entries
from .planning import FileTask, matching, plan_files, plan_partitions
from .projection import narrow
from .reading import read_task, read_tasks
from .rows import Rows
from .table_scan import Scan, bind_filter, select

_CHANGE_COLUMNS = [
    pa.field("_change_type", pa.string(), False),
    pa.field("_change_ordinal", pa.int32(), False),
    pa.field("_commit_snapshot_id", pa.int64(), False),
]


def new_changes(state: TableState, since: int | str | None, until: int | str | None, branch: str) -> Changes:
    metadata = state.metadata
    end = metadata.existing_head(branch) if until is None else metadata.snapshot(until)
    start = None if since is None else int(since) if str(since).isdecimal() else metadata.snapshot(since).id
    between = snapshots_after(metadata, start, end)
    if between is None:
        origin = "its first snapshot" if since is None else f"snapshot {since}"
        raise HistoryExpired(
            f"The history of {state.name} does not lead back to {origin}: it was expired or rolled back, or is on "
            "another branch.",
            Remedy("Start from a snapshot in {}, or scan the whole table.", Setting("table.inspect.history()")),
        )
    return Changes(state, tuple(filter(changes_rows, between)))


@dataclass(frozen=True, repr=False)
class Changes:
    """Maintenance contributes nothing. Rows are given under the table's current schema."""

    _state: TableState
    snapshots: tuple[Snapshot, ...]  # those that changed rows, oldest first

    def __repr__(self) -> str:
        return f"Changes({self._state.name!r}, {len(self.snapshots)} snapshots)"

    def __bool__(self) -> bool:
        return bool(self.snapshots)

    def appended(
        self, where: str | Expression | None = None, columns: Sequence[str] | None = None, *, skip_others: bool = False
    ) -> Scan:
        """The appended rows. An overwrite or delete in the range raises, unless `skip_others` passes over it."""
        state, schema = self._state, self._state.metadata.schema
        bound, tasks = bind_filter(where, schema), []
        for snapshot, entries in zip(self.snapshots, self._entries, strict=True):
            if all(entry.status == ADDED and entry.file.content == DATA for entry in entries):
                tasks += matching(state, [FileTask(entry) for entry in entries], bound)
            elif not skip_others:
                raise NotAppendOnly(
                    f"Snapshot {snapshot.id} of {state.name} ({snapshot.operation}) removes rows, so the appended rows "
                    "are not the whole change.",
                    Remedy(
                        "Read the changelog or the changed partitions; or rebuild the target with {}.",
                        Setting("full_refresh", True),
                    ),
                )
        last = self.snapshots[-1] if self.snapshots else None
        return Scan(state, last, select(schema, columns), bound, None, tuple(tasks))

    def changelog(self, where: str | Expression | None = None, columns: Sequence[str] | None = None) -> Rows:
        """Each snapshot's deleted and inserted rows, without those that a rewrite only carried over."""
        schema = self._state.metadata.schema
        return Changelog(self, select(schema, columns), bind_filter(where, schema))

    def partitions(self) -> list[dict[str, str]]:
        """The changed partitions, such as {"ts_day": "2026-03-01"}. An unpartitioned table has one: {}."""
        keys = dict.fromkeys(file.partition_key for file in self._files)
        return sorted((self._state.metadata.describe_partition(*key) for key in keys), key=lambda p: list(p.items()))

    def partition_filter(self) -> Expression:
        """A filter for all rows of the changed partitions. It works on any table that has their source columns."""
        metadata, parts = self._state.metadata, []
        columns = metadata.schema.by_id
        for spec_id in dict.fromkeys(file.spec_id for file in self._files):
            usable = [
                (index, (columns[f.source_id].name, f.transform))
                for index, f in enumerate(metadata.specs[spec_id].fields)
                if f.source_id in columns and f.transform.known and f.transform != VOID
            ]
            if not usable:
                return TRUE
            values = {tuple(f.partition[index] for index, _ in usable) for f in self._files if f.spec_id == spec_id}
            parts.append(InPartitions(tuple(term for _, term in usable), frozenset(values)))
        return any_of(parts) if parts else FALSE

    def may_touch(self, where: str | Expression | None) -> bool:
        """False only if metadata proves that no changed row passes the filter."""
        bound = bind_filter(where, self._state.metadata.schema)
        return bool(matching(self._state, [FileTask(Entry(ADDED, 0, 0, 0, file)) for file in self._files], bound))

    def value_ranges(self, *columns: str) -> list[tuple[tuple[Any, Any], ...]]:
        """For each changed file, inclusive (least, greatest) bounds on each column. None is no known bound."""
        metadata = self._state.metadata

        def bounds_of(file: DataFile, name: str) -> tuple[Any, Any]:
            column = metadata.schema.column(name)
            known = [file_bounds(file, column), *partition_bounds(file, metadata.specs[file.spec_id], column)]
            least = max((b.least for b in known if b.least is not None), default=None)
            greatest = min((b.greatest for b in known if b.greatest is not None), default=None)
            return to_python(column.primitive, least), to_python(column.primitive, greatest)

        return list(dict.fromkeys(tuple(bounds_of(file, name) for name in columns) for file in self._files))

    def _one_by_one(self) -> list[Changes]:
        """Each snapshot by itself, oldest first. What has been read is not read again."""
        parts = [Changes(self._state, (snapshot,)) for snapshot in self.snapshots]
        for part, entries in zip(parts, self._entries, strict=True):
            vars(part)["_entries"] = [entries]
        return parts

    @cached_property
    def _entries(self) -> list[list[Entry]]:
        return changed_entries(self._state, self.snapshots)

    @cached_property
    def _files(self) -> list[DataFile]:
        # A delete file's statistics are not about the rows that it deletes; only its partition is.
        files = (entry.file for entries in self._entries for entry in entries)
        return [f if f.content == DATA else DataFile(*f[:7]) for f in files]


@dataclass(frozen=True, repr=False)
class Changelog(Rows):
    """The table's columns, then Spark's `_change_type`, `_change_ordinal` and `_commit_snapshot_id`."""

    _changes: Changes
    _fields: tuple[Field, ...]
    _bound: Bound

    @property
    def schema(self) -> pa.Schema:
        return changelog_schema(self._fields)

    def _tables(self, bounded: bool) -> Iterator[pa.Table]:
        changes = self._changes
        full = {f.id: f for f in changes._state.metadata.schema.fields}
        fields = tuple(full.values()) + tuple(f for f in self._fields if f.id not in full)
        for ordinal, (snapshot, entries) in enumerate(zip(changes.snapshots, changes._entries, strict=True)):
            for kind, rows in _row_changes(changes._state, snapshot, entries, fields, len(full)):
                rows = rows.filter(matches(self._bound, rows))
                columns = [narrow(rows.column(f.name), full.get(f.id, f), f) for f in self._fields]
                if rows.num_rows:
                    yield labelled(columns, self.schema, kind, ordinal, snapshot.id)


def changelog_schema(fields: tuple[Field, ...]) -> pa.Schema:
    return pa.schema([*arrow_schema(fields), *_CHANGE_COLUMNS])


def labelled(columns: Sequence[Any], schema: pa.Schema, kind: str, ordinal: int, snapshot_id: int) -> pa.Table:
    values = zip((kind, ordinal, snapshot_id), _CHANGE_COLUMNS, strict=True)
    labels = [repeated(pa.array([value], field.type), len(columns[0])) for value, field in values]
    return pa.Table.from_arrays([*columns, *labels], schema=schema)


def _row_changes(
    state: TableState, snapshot: Snapshot, entries: list[Entry], fields: tuple[Field, ...], compared: int
) -> Iterator[tuple[str, pa.Table]]:
    """The first `compared` fields say whether two rows are the same."""
    if all(entry.status == ADDED and entry.file.content == DATA for entry in entries):
        yield from (("INSERT", rows) for rows in read_tasks(state, map(FileTask, entries), fields))
        return
    before, after = (tasks_touched(state, s, entries) for s in (parent_of(state, snapshot), snapshot))
    deleted: list[pa.Table] = []
    inserted = [task for path, task in after.items() if path not in before]
    for path, task in before.items():
        if path not in after:
            deleted += read_task(state, task, fields)
        elif task.fingerprint[2] != after[path].fingerprint[2]:
            deleted += read_task(state, task, fields, without=_live_positions(state, after[path]))
    new_rows = read_tasks(state, inserted, fields)
    if not deleted or not inserted:
        yield from (("DELETE", rows) for rows in deleted)
        yield from (("INSERT", rows) for rows in new_rows)
        return
    old_count = sum(rows.num_rows for rows in deleted)
    both = pa.concat_tables([*deleted, *new_rows])
    codes, count = dense_codes([single(column) for column in both.columns[:compared]])
    old, new = codes[:old_count], codes[old_count:]
    yield "DELETE", both.slice(0, old_count).filter(_occurrence(old) >= np.bincount(new, minlength=count)[old])
    yield "INSERT", both.slice(old_count).filter(_occurrence(new) >= np.bincount(old, minlength=count)[new])


def parent_of(state: TableState, snapshot: Snapshot) -> Snapshot | None:
    parent = state.metadata.snapshots.get(snapshot.parent_id or -1)
    if parent is None and not is_first(state.metadata, snapshot):
        raise HistoryExpired(
            f"The rows that snapshot {snapshot.id} of {state.name} removed were expired with its parent. "
            "Start from that snapshot, or scan the whole table."
        )
    return parent


def tasks_touched(state: TableState, snapshot: Snapshot | None, entries: list[Entry]) -> dict[str, FileTask]:
    specs = state.metadata.specs
    everywhere = any(e.file.content == EQUALITY_DELETES and specs[e.file.spec_id].unpartitioned for e in entries)
    keys = (entry.file.partition_key for entry in entries)
    return {t.path: t for t in (plan_files(state, snapshot) if everywhere else plan_partitions(state, snapshot, keys))}


def _live_positions(state: TableState, task: FileTask) -> Indices:
    parts = [rows.column(0).to_numpy() for rows in read_task(state, task, (ROW_POSITION,))]
    return np.concatenate(parts) if parts else np.empty(0, np.int64)


def _occurrence(codes: Indices) -> Indices:
    """For each row, how many equal rows come before it: two equal deletes cancel two equal inserts, not all."""
    order = np.argsort(codes, kind="stable")
    ranks = np.empty_like(codes)
    ranks[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return ranks
