"""The rows that snapshots deleted and inserted, in bounded memory."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import HistoryExpired
from ..kernels.arrays import Indices, repeated, single
from ..kernels.hashing import Hashes, row_hashes
from ..kernels.row_filter import matches
from ..kernels.row_keys import dense_codes
from ..spec.arrow_types import arrow_schema
from ..spec.binding import ALWAYS, Bound
from ..spec.history import is_first
from ..spec.manifests import ADDED, DATA, EQUALITY_DELETES, Entry
from ..spec.metadata import Snapshot
from ..spec.types import ROW_POSITION, Field
from ..storage.spill import Buckets, SpillFile, in_groups
from ..storage.state import TableState
from .deletes import deleted_positions
from .planning import FileTask, plan_files, plan_partitions
from .projection import narrow
from .reading import read_task, read_tasks
from .rows import Rows

# How much is compared at once. A comparison takes about 100 bytes for each row, however narrow, so both count.
_GROUP_BYTES = 32 << 20
_GROUP_ROWS = 500_000

_CHANGE_COLUMNS = [
    pa.field("_change_type", pa.string(), False),
    pa.field("_change_ordinal", pa.int32(), False),
    pa.field("_commit_snapshot_id", pa.int64(), False),
]


@dataclass(frozen=True, repr=False)
class Changelog(Rows):
    """The table's columns, then Spark's `_change_type`, `_change_ordinal` and `_commit_snapshot_id`."""

    _state: TableState
    _snapshots: tuple[Snapshot, ...]
    _entries: Callable[[], list[list[Entry]]]  # those that each snapshot changed
    _fields: tuple[Field, ...]
    _bound: Bound

    @property
    def schema(self) -> pa.Schema:
        return changelog_schema(self._fields)

    def _tables(self, bounded: bool) -> Iterator[pa.Table]:
        full = {f.id: f for f in self._state.metadata.schema.fields}
        fields, schema = tuple(full.values()) + tuple(f for f in self._fields if f.id not in full), self.schema
        for ordinal, (snapshot, entries) in enumerate(zip(self._snapshots, self._entries(), strict=True)):
            removed, added = map(self._passing, _removed_and_added(self._state, snapshot, entries, fields))
            for kind, rows in _net_changes(removed, added, len(full)):
                if rows.num_rows:
                    columns = [narrow(rows.column(f.name), full.get(f.id, f), f) for f in self._fields]
                    yield labelled(columns, schema, kind, ordinal, snapshot.id)

    def _passing(self, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        """Equal rows pass or fail together, so the filter may come before the comparison."""
        return tables if self._bound is ALWAYS else (rows.filter(matches(self._bound, rows)) for rows in tables)


def changelog_schema(fields: tuple[Field, ...]) -> pa.Schema:
    return pa.schema([*arrow_schema(fields), *_CHANGE_COLUMNS])


def labelled(columns: Sequence[Any], schema: pa.Schema, kind: str, ordinal: int, snapshot_id: int) -> pa.Table:
    values = zip((kind, ordinal, snapshot_id), _CHANGE_COLUMNS, strict=True)
    labels = [repeated(pa.array([value], field.type), len(columns[0])) for value, field in values]
    return pa.Table.from_arrays([*columns, *labels], schema=schema)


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


def _removed_and_added(
    state: TableState, snapshot: Snapshot, entries: list[Entry], fields: tuple[Field, ...]
) -> tuple[Iterator[pa.Table], Iterator[pa.Table]]:
    """A row that a rewrite carried over is in both."""
    if all(entry.status == ADDED and entry.file.content == DATA for entry in entries):
        return iter(()), read_tasks(state, map(FileTask, entries), fields)
    before, after = (tasks_touched(state, s, entries) for s in (parent_of(state, snapshot), snapshot))
    removed = (rows for path, task in before.items() for rows in _removed_from(state, task, after.get(path), fields))
    return removed, read_tasks(state, [task for path, task in after.items() if path not in before], fields)


def _removed_from(
    state: TableState, before: FileTask, after: FileTask | None, fields: tuple[Field, ...]
) -> Iterable[pa.Table]:
    if after is None:
        return read_task(state, before, fields)
    if before.fingerprint[2] == after.fingerprint[2]:
        return ()
    if all(delete.file.content != EQUALITY_DELETES for delete in after.deletes):
        return read_task(state, before, fields, only=deleted_positions(state, after))
    live = [rows.column(0).to_numpy() for rows in read_task(state, after, (ROW_POSITION,))]
    return read_task(state, before, fields, without=np.concatenate(live) if live else None)


def _net_changes(
    removed: Iterator[pa.Table], added: Iterator[pa.Table], compared: int
) -> Iterator[tuple[str, pa.Table]]:
    """All deletes, then all inserts. Rows whose first `compared` columns are equal cancel each other."""
    first_removed = list(itertools.islice(removed, 1))
    first_added = list(itertools.islice(added, 1))
    both_ways = bool(first_removed and first_added)
    removed, added = _resumed(first_removed, removed), _resumed(first_added, added)
    if not both_ways:
        yield from (("DELETE", rows) for rows in removed)
        yield from (("INSERT", rows) for rows in added)
        return
    (old, old_count), (new, new_count) = _in_buckets(removed, compared), _in_buckets(added, compared)
    size = old.size_bytes + new.size_bytes
    group_bytes = min(_GROUP_BYTES, size * _GROUP_ROWS // max(old_count + new_count, 1))
    groups = (_without_pairs(left, right, compared) for left, right in in_groups([old, new], group_bytes))
    if size <= group_bytes:
        yield from zip(("DELETE", "INSERT"), next(groups), strict=True)
        return
    with contextlib.closing(SpillFile()) as waiting:
        blocks = []
        for deleted, inserted in groups:
            blocks += waiting.write_rows(inserted) if inserted.num_rows else []
            yield "DELETE", deleted
        yield from (("INSERT", waiting.read_rows(block, new.schema)) for block in blocks)


def _resumed(first: list[pa.Table], rest: Iterator[pa.Table]) -> Iterator[pa.Table]:
    while first:
        yield first.pop()  # popped, to be freed
    yield from rest


def _in_buckets(tables: Iterator[pa.Table], compared: int) -> tuple[Buckets, int]:
    """The rows of one table or more, and their number."""

    def hashes(rows: pa.Table) -> Hashes:
        return row_hashes([single(column) for column in rows.columns[:compared]])

    buckets, count = None, 0
    for rows in tables:
        buckets = buckets or Buckets(rows.schema, hashes, _GROUP_BYTES)
        buckets.add(rows)
        count += rows.num_rows
    assert buckets
    return buckets, count


def _without_pairs(old: pa.Table, new: pa.Table, compared: int) -> tuple[pa.Table, pa.Table]:
    """The hash only brought the rows together. Their values say which are equal."""
    if not old.num_rows or not new.num_rows:
        return old, new
    codes, count = dense_codes([single(column) for column in pa.concat_tables([old, new]).columns[:compared]])
    old_codes, new_codes = codes[: old.num_rows], codes[old.num_rows :]
    return (
        old.filter(_occurrence(old_codes) >= np.bincount(new_codes, minlength=count)[old_codes]),
        new.filter(_occurrence(new_codes) >= np.bincount(old_codes, minlength=count)[new_codes]),
    )


def _occurrence(codes: Indices) -> Indices:
    """For each row, how many equal rows come before it: two equal deletes cancel two equal inserts, not all."""
    order = np.argsort(codes, kind="stable")
    ranks = np.empty_like(codes)
    ranks[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return ranks
