"""A scan: one snapshot, a filter and some columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

import pyarrow as pa

from ..errors import InvalidArgument, Remedy, Setting, UnknownColumn
from ..kernels.arrays import table_of
from ..kernels.row_filter import matches
from ..spec.arrow_types import arrow_schema
from ..spec.binding import ALWAYS, AllOf, Bound, bind, columns_of
from ..spec.expressions import Expression
from ..spec.filter_parser import as_expression
from ..spec.history import snapshot_as_of
from ..spec.manifests import EQUALITY_DELETES
from ..spec.metadata import MAIN, Snapshot
from ..spec.partitioning import as_list
from ..spec.types import METADATA_FIELDS, Field, Schema, Struct, children
from ..storage.collector import collector_paused
from ..storage.state import TableState
from .deletes import deleted_positions, key_fields
from .planning import FileTask, matching, plan_files
from .projection import narrow
from .pushdown.conditions import Condition, weaker_filter
from .reading import read_task, read_tasks
from .rows import Rows


@dataclass(frozen=True, slots=True)
class PlannedFile:
    """A data file that a scan has to read.

    Attributes:
        path: The file's location.
        record_count: Its number of rows, including those that deletes or the filter leave out.
        size_bytes: Its size.
    """

    path: str
    record_count: int
    size_bytes: int
    _task: FileTask = field(repr=False, compare=False)


@dataclass(frozen=True, repr=False)
class Scan(Rows):
    """Some rows and columns of one snapshot. Get it from `Table.scan`, and read it with the methods of `Rows`.

    Later commits do not change it. Reading raises `MissingFile` if the snapshot's files have been expired since.

    Example:
        >>> orders.scan().filter("amount > 20").select(["id"]).to_arrow().to_pylist()
        [{'id': 1}]
    """

    _state: TableState
    _snapshot: Snapshot | None
    _fields: tuple[Field, ...]
    _bound: Bound = ALWAYS
    _limit: int | None = None
    _only_files: tuple[FileTask, ...] | None = None
    _read_under: Schema | None = None  # by default the table's current schema
    _after_limit: Bound | None = None  # a filter that came later, and so has no say in which rows the limit takes

    def __repr__(self) -> str:
        return f"Scan({self._state.name!r}, snapshot_id={self.snapshot_id})"

    @property
    def table_name(self) -> str:
        """The table's name."""
        return self._state.name

    @property
    def snapshot_id(self) -> int | None:
        """The snapshot that is read. None for a table that has never been written."""
        return self._snapshot.id if self._snapshot else None

    @property
    def schema(self) -> pa.Schema:
        """The selected columns, as an Arrow schema."""
        return arrow_schema(self._fields)

    def filter(self, where: str | Expression) -> Scan:
        """A scan of those of this scan's rows that pass a filter. After a limit, it chooses among the limit's rows.

        Args:
            where: The filter. It may name columns that are not selected.

        Raises:
            InvalidFilter: The filter does not parse, or compares a column with a value of another type.
            UnknownColumn: The table has no such column.
        """
        return self._filtered(bind(as_expression(where), self._table_schema))

    def select(self, columns: Sequence[str]) -> Scan:
        """A scan of the same rows with fewer columns.

        Args:
            columns: The columns, in the order wanted.

        Raises:
            UnknownColumn: This scan does not have one of them.
        """
        own = Schema(self._fields)
        for name in as_list(columns):
            if name not in own.by_name and (name in self._table_schema.by_name or name in METADATA_FIELDS):
                raise UnknownColumn(
                    f"This scan has left out the column {name!r}. Add it to the columns of the first scan."
                )
        return replace(self, _fields=select(own, columns))

    def plan_files(self) -> list[PlannedFile]:
        """The data files that the scan reads, without those that metadata shows to have no matching row."""
        with collector_paused():
            pairs = ((task.entry.file, task) for task in self._tasks())
            return [PlannedFile(file.path, file.record_count, file.size_bytes, task) for file, task in pairs]

    def of_files(self, files: Sequence[PlannedFile]) -> Scan:
        """The same scan of only some of its files. It can be pickled, to be read on another machine.

        Args:
            files: Some of the files from `plan_files`.
        """
        return replace(self, _only_files=tuple(file._task for file in files))

    def count(self) -> int:
        """The number of rows, from metadata where that is enough."""
        if self._after_limit is not None:
            return sum(rows.num_rows for rows in self._tables(bounded=True))
        total = sum(count_rows(self._state, task, self._bound) for task in self._tasks())
        return total if self._limit is None else min(total, self._limit)

    @property
    def _table_schema(self) -> Schema:
        return self._read_under or self._state.metadata.schema

    def _filtered(self, bound: Bound) -> Scan:
        if self._limit is not None:
            return replace(self, _after_limit=_both(self._after_limit or ALWAYS, bound))
        return replace(self, _bound=_both(self._bound, bound))

    def _for_engine(self, names: Sequence[str], condition: Condition) -> Iterator[pa.Table]:
        by_name = {f.name: f for f in self._fields}
        scan = replace(self, _fields=tuple(by_name[name] for name in names))
        bound = weaker_filter(condition, self._table_schema)
        return (scan if bound == ALWAYS else scan._filtered(bound))._tables(bounded=True)

    def _tasks(self) -> Sequence[FileTask]:
        if self._only_files is None:
            return plan_files(self._state, self._snapshot, self._bound)
        # They may have been planned for a wider filter, which all their rows were known to pass.
        return self._only_files if self._bound == ALWAYS else matching(self._state, self._only_files, self._bound)

    def _tables(self, bounded: bool) -> Iterator[pa.Table]:
        if self._after_limit is None:
            yield from self._up_to_limit(self._fields, bounded)
            return
        whole = {f.name: f for f in (*self._fields, *key_fields(columns_of(self._after_limit)))}
        for rows in self._up_to_limit(tuple(whole.values()), bounded):
            columns = [narrow(rows.column(f.name), whole[f.name], f) for f in self._fields]
            yield table_of(columns, self.schema, rows.num_rows).filter(matches(self._after_limit, rows))

    def _up_to_limit(self, fields: tuple[Field, ...], bounded: bool) -> Iterator[pa.Table]:
        left = self._limit
        if left == 0:
            return
        for rows in read_tasks(self._state, self._tasks(), fields, self._bound, bounded or left is not None):
            yield rows if left is None else rows.slice(0, left)
            if left is not None and (left := left - rows.num_rows) <= 0:
                return


def _both(first: Bound, second: Bound) -> Bound:
    """Flat, so that a long chain of filters is no deeper than one."""
    return AllOf((*first.operands, second) if isinstance(first, AllOf) else (first, second))


def count_rows(state: TableState, task: FileTask, bound: Bound = ALWAYS) -> int:
    if task.all_match and all(delete.file.content != EQUALITY_DELETES for delete in task.deletes):
        return task.record_count - len(deleted_positions(state, task))
    return sum(rows.num_rows for rows in read_task(state, task, (), bound))


def new_scan(
    state: TableState,
    where: str | Expression | None = None,
    columns: Sequence[str] | None = None,
    snapshot_id: int | str | None = None,
    as_of: datetime | None = None,
    ref: str | None = None,
    limit: int | None = None,
) -> Scan:
    metadata = state.metadata
    if sum(choice is not None for choice in (snapshot_id, as_of, ref)) > 1:
        raise InvalidArgument(
            "The snapshot to read is chosen twice.",
            Remedy("Give only one of {}, {} and {}.", *map(Setting, ("snapshot_id", "as_of", "ref"))),
        )
    if limit is not None and (not isinstance(limit, int) or limit < 0):
        raise InvalidArgument(f"limit={limit!r} is not a number of rows. Give zero or more.")
    if snapshot_id is not None:
        snapshot: Snapshot | None = metadata.snapshot(snapshot_id)
    else:
        snapshot = snapshot_as_of(metadata, as_of) if as_of is not None else metadata.existing_head(ref or MAIN)
    # As in Spark, the past is read under the schema of its time, and a branch under today's.
    in_the_past = (
        snapshot_id is not None or as_of is not None or (ref in metadata.refs and metadata.refs[ref].type == "tag")
    )
    schema_id = snapshot.document.get("schema-id") if snapshot and in_the_past else None
    schema = metadata.schemas.get(-1 if schema_id is None else schema_id, metadata.schema)
    return Scan(state, snapshot, select(schema, columns), bind_filter(where, schema), limit, _read_under=schema)


def bind_filter(where: str | Expression | None, schema: Schema) -> Bound:
    return ALWAYS if where is None else bind(as_expression(where), schema)


def select(schema: Schema, columns: Sequence[str] | None) -> tuple[Field, ...]:
    """The fields to give, in the order asked for. "a.b" gives the struct `a` with only its field `b`."""
    if columns is None:
        return schema.fields
    names = [name for asked in as_list(columns) for name in (schema.names if asked == "*" else [asked])]
    if not names:
        raise InvalidArgument("columns=[] selects nothing. Name a column, or count rows with scan.count().")
    tops: dict[int, Field] = {}
    chosen: set[int] = set()
    for name in names:
        if name in METADATA_FIELDS and name not in schema.by_name:
            trail: tuple[Field, ...] = (METADATA_FIELDS[name],)
        else:
            column = schema.column(name)
            if column.repeated:
                raise InvalidArgument(f"{name!r} lies inside a list or map. Select {column.path[0]!r} instead.")
            trail = column.trail
        tops[trail[0].id] = trail[0]
        chosen.add(trail[-1].id)

    def prune(part: Field) -> Field | None:
        if part.id in chosen:
            return part
        kept = tuple(filter(None, map(prune, children(part.type))))
        return replace(part, type=Struct(kept)) if kept else None

    return tuple(filter(None, map(prune, tops.values())))
