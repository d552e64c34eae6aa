"""Upserts: a hash join of the new rows with the key columns of the files that can hold their keys."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..commit.change import Change
from ..commit.scratch import Scratch
from ..errors import InvalidArgument, InvalidRows, Remedy, Setting
from ..kernels.arrays import Indices, marked, single, values_of
from ..kernels.row_filter import matches
from ..kernels.row_keys import KeyIndex, dense_codes
from ..scan.deletes import key_fields
from ..scan.planning import FileTask
from ..scan.reading import read_task
from ..spec.arrow_types import arrow_schema
from ..spec.binding import NEVER, AllOf, Bound, Test, bind
from ..spec.expressions import Expression
from ..spec.metadata import Snapshot
from ..spec.row_counts import RowCounts
from ..spec.types import LAST_UPDATED, OPAQUE, ROW_POSITION, Column, Field, Primitive, Schema
from ..storage.chunks import weight
from ..storage.parallel import in_parallel
from ..storage.state import TableState
from .data_files import Layout, rewritten_fields, write_files
from .kept_values import GivenRows
from .new_rows import describe_row
from .patches import Patch
from .removal import Hit, Removal, change_of, remove_rows, uses_vectors
from .row_edits import RowEdit

logger = logging.getLogger("iceberg_orchestrate")

_MODE_PROPERTY = "write.merge.mode"
_USUAL_COMPRESSION = 4
_MAX_LISTED_KEYS = 100_000  # beyond this many distinct values, files are pruned by the keys' range alone


@dataclass(frozen=True)
class Ownership:
    """The rows that a run owns. A key may also match a row of another run's, which the update would take over."""

    rows: Expression
    refuses: bool  # or else warns


@dataclass(frozen=True)
class Upsert:
    patches: tuple[Patch, ...]  # as the caller gave them, since the schema may change between attempts
    on: tuple[str, ...]
    update: bool
    insert: bool
    timezone: str | None
    ownership: Ownership | None = None


class _Match(NamedTuple):
    """What an upsert found in one file."""

    matched: Indices  # rows of the new data
    updated: pa.Table | None = None
    removal: Removal | None = None  # of the rows that are updated
    taken_over: str | None = None  # the key of one that the run does not own


def key_columns(schema: Schema, on: Sequence[str]) -> list[Column]:
    columns = [schema.column(name) for name in on] or [schema.by_id[number] for number in schema.identifier_ids]
    if not columns:
        raise InvalidArgument(
            "An upsert needs a key, and the table has no identifier columns.",
            Remedy("Give {}, say.", Setting("on", ["id"])),
        )
    for column in columns:
        if column.repeated or not isinstance(column.field.type, Primitive) or column.field.type.name in OPAQUE:
            raise InvalidArgument(f"{column.name!r}, of type {column.field.type}, cannot be a key. Use plain columns.")
    return columns


def plan_upsert(state: TableState, head: Snapshot | None, upsert: Upsert, scratch: Scratch) -> RowEdit[_Match]:
    schema = state.metadata.schema
    keys = key_columns(schema, upsert.on)
    given = GivenRows.of(upsert.patches, schema.fields, upsert.timezone)
    editor = _Editor(upsert, given, keys, index_keys(given.rows, keys), scratch)
    bound = AllOf(tuple(_could_hold(values_of(given.rows, key), key) for key in keys)) if given.rows.num_rows else NEVER
    return RowEdit.of(state, head, bound, editor)


@dataclass(frozen=True)
class _Editor:
    upsert: Upsert
    given: GivenRows
    keys: list[Column]
    index: KeyIndex
    scratch: Scratch

    def examine(self, state: TableState, tasks: Sequence[FileTask]) -> list[_Match | None]:
        layout = self._layout(state)
        # A file that is read to compare rows, and then written again, is decoded only once if it fits in memory.
        room = 0 if uses_vectors(state.metadata, _MODE_PROPERTY) else layout.memory_bytes // (2 * len(tasks))
        found = list(in_parallel(lambda task: self._match(layout, task, room), tasks, layout.threads))
        removals = remove_rows(state, [hit for _, hit in found], self.scratch, _MODE_PROPERTY)
        return [
            match._replace(removal=removal) if len(match.matched) else None
            for (match, _), removal in zip(found, removals, strict=True)
        ]

    def assemble(self, state: TableState, findings: Sequence[_Match]) -> Change:
        layout, is_new = self._layout(state), np.full(self.given.rows.num_rows, self.upsert.insert)
        if key := next((match.taken_over for match in findings if match.taken_over), None):
            self._report_taking_over(state, key)
        for match in findings:
            is_new[match.matched] = False
        inserted = self.given.inserted(is_new)
        lineage = [pa.nulls(inserted.num_rows, pa.int64())] * (len(layout.fields) - inserted.num_columns)
        fresh = [match.updated for match in findings if match.updated is not None]
        fresh.append(pa.table([*inserted.columns, *lineage], schema=arrow_schema(layout.fields)))
        removals = [match.removal for match in findings if match.removal]
        counts = RowCounts(inserted.num_rows, sum(removal.row_count for removal in removals))
        return change_of(removals, write_files(layout, fresh, in_memory=True), counts)

    def _report_taking_over(self, state: TableState, key: str) -> None:
        assert self.upsert.ownership
        problem = f"The key {key} matches a row of {state.name} outside this run's rows, `{self.upsert.ownership.rows}`"
        allow, refuse = (Setting("match_outside", choice) for choice in ("allow", "error"))
        if self.upsert.ownership.refuses:
            remedy = Remedy("Add the partition's column to the key or, to move such rows, use {}.", allow)
            raise InvalidRows(f"{problem}. Nothing was written.", remedy)
        remedy = Remedy("Use {} if that is meant, or {} to refuse it.", allow, refuse)
        logger.warning("%s. That row is moved, and a re-run of its old partition moves it back. %s", problem, remedy)

    def _layout(self, state: TableState) -> Layout:
        return Layout.of(state, self.scratch, rewritten_fields(state.metadata))

    def _match(self, layout: Layout, task: FileTask, room: int) -> tuple[_Match, Hit | None]:
        state = layout.state
        positions, matched = _find_keys(state, task, self.keys, self.index)
        if not self.upsert.update or not len(matched):
            return _Match(matched), None
        whole = _whole_file(state, task, layout.fields, room)
        if whole is None:
            old = pa.concat_tables(read_task(state, task, layout.fields, only=positions))
        else:
            old = whole.filter(marked(positions, whole.num_rows))
        new = self.given.over(old.select(range(len(self.given.fields))), matched)
        changed = _differ(old, new, self.given.names)
        if not changed.any():
            return _Match(matched), None
        lineage = [  # an updated row keeps its id, and takes the sequence number of this commit
            pa.nulls(len(matched), pa.int64()) if f == LAST_UPDATED else old.column(f.name)
            for f in layout.fields[new.num_columns :]
        ]
        gone = positions[changed]
        survivors = None if whole is None else whole.filter(~marked(gone, whole.num_rows))
        updated = pa.table([*new.columns, *lineage], schema=old.schema).filter(changed)
        return _Match(matched, updated, None, self._not_owned(state, old)), Hit(task, gone, survivors)

    def _not_owned(self, state: TableState, old: pa.Table) -> str | None:
        if self.upsert.ownership is None:
            return None
        outside = ~matches(bind(self.upsert.ownership.rows, state.metadata.schema), old)
        return describe_row(old, self.keys, int(outside.argmax())) if outside.any() else None


def index_keys(rows: pa.Table, keys: list[Column]) -> KeyIndex:
    for key in keys:
        gaps = values_of(rows, key).is_null(nan_is_null=True)
        if gaps.true_count:
            raise InvalidRows(
                f"The key column {key.name!r} is missing, null or NaN in {gaps.true_count:,} row(s), such as "
                f"{describe_row(rows, keys, pc.index(gaps, True).as_py())}. Nothing was written. Fill or drop them."
            )
    index = KeyIndex([values_of(rows, key) for key in keys])
    if len(index.repeated_rows):
        sample = describe_row(rows, keys, int(index.repeated_rows[0]))
        raise InvalidRows(
            f"{len(index.repeated_rows):,} row(s) repeat a key, such as {sample}, "
            "so it is not clear which should win. Nothing was written. Keep one row for each key."
        )
    return index


def _could_hold(values: pa.Array, key: Column) -> Bound:
    distinct = values.unique()
    if len(distinct) <= _MAX_LISTED_KEYS:
        return Test("in", key, tuple(sorted(distinct.to_pylist())))
    least, greatest = pc.min_max(distinct).values()
    return AllOf((Test(">=", key, (least.as_py(),)), Test("<=", key, (greatest.as_py(),))))


def _find_keys(state: TableState, task: FileTask, keys: list[Column], index: KeyIndex) -> tuple[Indices, Indices]:
    """The positions in the file whose keys are in the new data, and the row of the new data for each."""
    positions, matched = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for rows in read_task(state, task, (*key_fields(keys), ROW_POSITION), bounded=False):
        own, theirs = index.find([values_of(rows, key) for key in keys])
        positions.append(rows.columns[-1].to_numpy()[own])
        matched.append(theirs)
    return np.concatenate(positions), np.concatenate(matched)


def _whole_file(state: TableState, task: FileTask, fields: tuple[Field, ...], room: int) -> pa.Table | None:
    """None if the rows take more than `room` bytes, or if deletes keep a row's index from being its position."""
    if task.deletes or task.size_bytes * _USUAL_COMPRESSION > room:
        return None
    parts = []
    for rows in read_task(state, task, fields):
        parts.append(rows)
        if (room := room - weight(rows)) < 0:
            return None
    return pa.concat_tables(parts)


def _differ(old: pa.Table, new: pa.Table, names: list[str]) -> np.ndarray:
    changed = np.zeros(old.num_rows, bool)
    for name in names:
        codes, _ = dense_codes([single(pa.chunked_array(old.column(name).chunks + new.column(name).chunks))])
        changed |= codes[: old.num_rows] != codes[old.num_rows :]
        if changed.all():
            break
    return changed
