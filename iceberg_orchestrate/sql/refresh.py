"""A refresh as a feed: the rows that bring a table up to its query, and the sources' snapshots that it then equals."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from ..commit.snapshots import write_base
from ..consume.checkpoint import Checkpoint
from ..errors import ConsumerGap, HistoryExpired, InvalidArgument, SchemaMismatch, UnknownColumn, did_you_mean
from ..ingest.feeds import Destination, Feed, Reading, SourceMoved, Taken
from ..scan.pushdown.duckdb_filters import UnclearFilter
from ..scan.rows import NoRows, Rows
from ..scan.table_scan import Scan
from ..spec.arrow_types import arrow_schema
from ..spec.expressions import TRUE, col
from ..spec.history import last_write_id
from ..spec.metadata import MAIN
from ..spec.types import Json
from ..storage.state import TableState
from ..write.merge.rules import Rules
from ..write.new_rows import Conversion
from ..write.pending import PendingWrite
from . import touched
from .columns import conversions, wanted_columns
from .computing import GONE, STORED, Work
from .running import NO_PUSHDOWN, database, run_query, session
from .shapes import Opaque, Shape, shape_of
from .sources import Following, Source
from .statement import Statement, TableName
from .strategy import Choice, Method, choose, converted_column, full, was_written_since
from .syntax import Node, nodes, tree_of, unstable_part
from .tables import pin_tables

logger = logging.getLogger("iceberg_orchestrate")

_Opener = Callable[[Mapping[TableName, Rows]], Work]
_KIND, _NAME = "sql", "refresh"  # of the checkpoint


@dataclass(frozen=True, eq=False)
class Refresh(Feed):
    statement: Statement
    parameters: Mapping[str, Any] | None = None
    on: tuple[str, ...] = ()
    home_branch: str = MAIN  # of each source that has it
    holds_leases: bool = field(default=True, repr=False)

    def _open(self, into: Destination) -> Refreshing:
        return self._begin(into, is_dry=False)

    def _begin(self, into: Destination, *, is_dry: bool) -> Refreshing:
        with contextlib.ExitStack() as unless_ready:
            refreshing = Refreshing(self, into, unless_ready.enter_context(contextlib.ExitStack()), is_dry=is_dry)
            if not is_dry:
                refreshing.compute()
            unless_ready.pop_all()
        return refreshing


class Refreshing(Reading):
    """Making one chooses the strategy, and reads no row."""

    start: Checkpoint
    knows_table = True

    def __init__(self, asked: Refresh, into: Destination, owned: contextlib.ExitStack, *, is_dry: bool) -> None:
        if not into.owns_all:
            raise InvalidArgument("A refresh makes the whole table, so it cannot be limited to some of its rows.")
        self._asked, self._into, self._open, self._writes = asked, into, owned, True
        self._only_adds = False
        self._following = Following(into, asked.home_branch, asked.holds_leases, is_dry)
        try:
            self.start = into.checkpoint(_KIND, _NAME, restarts=False)
        except ConsumerGap:
            self.start = into.checkpoint(_KIND, _NAME, restarts=True)
        last: Json = self.start.value or {}
        pinned = pin_tables(into.handle.backend, asked.statement.tables)
        self._spare = owned.enter_context(database())  # it checks the query, and then serves the first attempt
        # First, so that a mistake leaves no lease behind.
        query = run_query(asked.statement, pinned, asked.parameters, self._spare)
        _require_columns(query.schema, asked.on)
        scans, restarts = {id(scan): scan for scan in pinned.values()}, into.taken is Taken.WHOLE
        found = {n: self._following.source(s._state, last.get("sources"), restarts=restarts) for n, s in scans.items()}
        self._sources, self._by_name = list(found.values()), {name: found[id(scan)] for name, scan in pinned.items()}
        if any(found[n].now.schema != scan.schema for n, scan in scans.items()):
            raise SourceMoved(
                "The columns of a source changed as the refresh began. Nothing was written. Refresh again."
            )
        self.schema, self._parameters = query.schema, query._parameters
        self._tree = tree_of(asked.statement.text)
        self._shape = self._find_shape()
        self.choice = full(cause) if (cause := self._cause_to_start_anew(last)) else self._choose()
        self._new_columns = self._columns_to_take(last) if self.choice.method is Method.FULL else None
        self.rows, self.is_empty = self.schema.empty_table(), self.choice.method is Method.NOTHING

    # Choosing

    def _find_shape(self) -> Shape | Opaque:
        if self._tree is None:
            return Opaque("has a part that is not understood")
        columns = [name for source in self._sources for name in source.state.metadata.schema.names]
        try:
            shape = shape_of(self._tree, self.schema.names, self._asked.on, columns)
        except Opaque as cause:
            return cause
        return shape if all(use.name in self._by_name for use in shape.uses) else Opaque("reads something unknown")

    def _cause_to_start_anew(self, last: Json) -> str | None:
        into, advance = self._into, self.start.advance
        if into.taken is Taken.WHOLE:
            return "A full refresh was asked for."
        if into.state is None or not last:
            return "The table has no record of an earlier refresh."
        if last["query"] != self._query_digest:
            return "The query, its parameters or its key have changed."
        if last["read"] != self._sources_digest or last["table"] != _columns_digest(into.state):
            return "The columns of a source, or of the table, have changed."
        head = write_base(into.state.metadata, into.branch)
        if was_written_since(into.state.metadata, head, advance.key, advance.started_at):
            return "Something else may have written to the table."
        if self._tree is None or (part := unstable_part(self._tree)):
            return f"The query has {part if self._tree else 'a part that is not understood'}, whose value can change."
        return None

    def _choose(self) -> Choice:
        uses = () if isinstance(self._shape, Opaque) else self._shape.uses
        source_of = {use: self._by_name[use.name] for use in uses}
        choice = choose(self._shape, self._sources, source_of, self.schema, self._stored.schema)
        probes = self._probes() if choice.method is Method.RECOMPUTE else []
        old = (self._sources[_number(table)] for place, table in _tables_in(probes) if place == touched.OLD)
        if lost := next((source for source in old if source.before is None), None):
            return full(f"The snapshot of {lost.state.name} that was read last is expired.")
        return choice

    def _columns_to_take(self, last: Json) -> pa.Schema | None:
        """None if the table has the right ones."""
        if (state := self._into.state) is None:
            return None
        wanted = wanted_columns(self.schema, state, last.get("converted"), anew=self._into.taken is Taken.WHOLE)
        return None if wanted.equals(self._stored.schema) else wanted

    @property
    def _stored(self) -> Scan:
        state = self._into.state
        assert state
        return Scan(state, write_base(state.metadata, self._into.branch), state.metadata.schema.fields)

    @property
    def _query_digest(self) -> str:
        values = sorted((name, type(value).__name__, repr(value)) for name, value in self._parameters.items())
        return _digest(self._asked.statement.text.strip(), values, self._asked.on)

    @property
    def _sources_digest(self) -> str:
        return _digest([(source.state.name, _columns_digest(source.state)) for source in self._sources])

    # Computing

    def compute(self) -> None:
        if self.choice.method not in (Method.NOTHING, Method.FULL):
            try:
                self._attempt(self._compute_part)
            except (InvalidArgument, HistoryExpired) as error:  # as for a row that came and went, and fails a cast
                self.choice = full(f"The changes could not be computed by themselves. {str(error).splitlines()[0]}")
        if self.choice.method is Method.FULL:
            self._attempt(self._compute_all)

    def _attempt(self, compute: Callable[[_Opener], None]) -> None:
        """The DuckDB of the attempt that succeeds stays open, with the rows in it."""

        def once(**settings: str) -> None:
            def opened(tables: Mapping[TableName, Rows]) -> Work:
                stored = {STORED: self._stored} if self._into.state else {}
                connection = attempt.enter_context(self._spare or database(**settings))
                self._spare = None
                attempt.enter_context(session(connection, {**tables, **stored}))
                return Work(connection, self._asked.statement, self._parameters, self.schema)

            with contextlib.ExitStack() as attempt:
                compute(opened)
                self._open.enter_context(attempt.pop_all())

        try:
            once()
        except UnclearFilter:
            once(**NO_PUSHDOWN)

    def _compute_all(self, opened: _Opener) -> None:
        work = opened({name: source.now for name, source in self._by_name.items()})
        work.compute_all()
        if self._asked.on:
            work.require_unique(self._asked.on)
        if self._into.state and self._new_columns is None and self._into.taken is not Taken.WHOLE:
            is_alike = not converted_column(self.schema, self._stored.schema) and self._stored.count() == work.count()
            self._writes = not (is_alike and work.equals_table())
        self.rows = work.fresh_rows() if self._writes else self.rows

    def _compute_part(self, opened: _Opener) -> None:
        shape = self._shape
        assert isinstance(shape, Shape)
        if self.choice.method is Method.RECOMPUTE:
            tables: dict[TableName, Rows] = {name: source.now for name, source in self._by_name.items()}
            probes = self._probes()
            work = opened(tables | {name: self._state_named(*name) for name in _tables_in(probes)})
            work.compute_touched(shape.unit, probes)
        else:
            work = opened({name: self._gained(source) for name, source in self._by_name.items()})
            if self.choice.method is Method.APPEND:
                work.compute_all()
                self.rows, self._only_adds = work.fresh_rows(), True
                return
            assert shape.key is not None and shape.combined_by is not None
            work.combine(shape.key, shape.combined_by)
        if shape.key:
            work.require_unique(shape.key)
        if work.differs():
            self._only_adds = not work.has_stored()
            self.rows = work.changes(shape.key) if shape.key and not self._only_adds else work.fresh_rows()
        else:
            self._writes = False

    def _gained(self, source: Source) -> Rows:
        """A table that is joined to the new rows is needed whole."""
        assert isinstance(self._shape, Shape)
        return source.changed if source.has_changed or not self._shape.joins else source.now

    def _probes(self) -> list[Node]:
        assert isinstance(self._shape, Shape)
        source_of = {use: self._by_name[use.name] for use in self._shape.uses}
        numbers = {use: self._sources.index(source) for use, source in source_of.items()}
        changed = {use: source.appended is not None for use, source in source_of.items() if source.has_changed}
        return list(touched.probes(self._shape, numbers, changed))

    def _state_named(self, place: str, table: str) -> Rows:
        source = self._sources[_number(table)]
        if place == touched.CHANGED:
            return source.changed
        rows = {touched.OLD: source.before, touched.NEW: source.now, touched.NONE: NoRows(source.now.schema)}[place]
        assert rows is not None
        return rows

    # Writing

    def add_to(self, write: PendingWrite, rows: Any, conversion: Conversion) -> bool:
        work, key = write.work, self._shape.key if isinstance(self._shape, Shape) else None
        replaces_all = self._writes and (self.choice.method is Method.FULL or key == ())
        write.warns = False  # an empty result, or a column of nulls, is what the query gives
        write.consume(source.batch for source in self._sources if source.batch)
        if not self._writes:
            write.note()
        elif replaces_all:
            work.mode = "overwrite"
            if self._new_columns is not None and work.branch == MAIN and not write.checks:
                write.replace_schema(rows, self._new_columns, is_declared=False)
            elif self._new_columns is not None:
                self._require_only_additions(self._new_columns)
                conversion = replace(conversion, evolve_schema=True)
            write.overwrite(rows, TRUE, conversion)
        elif self._only_adds:
            write.append(rows, conversion)
        else:
            work.mode = "merge"
            rules = Rules(key or (), delete_when=col(GONE) == True, exclude=(GONE,), matches_nulls=True)  # noqa: E712
            write.merge(rows, lambda: rules, conversion)
        if self.choice.method is not Method.FULL or not self._writes:
            work.guards.append(self._require_unwritten)
            work.depends_on.append(TRUE)
        return True

    def _require_only_additions(self, wanted: pa.Schema) -> None:
        """All branches share the schema, so a write that may never reach main only adds to it."""
        table, name = self._stored.schema, self._into.handle.name
        if retyped := next(iter(conversions(wanted, table)), None):
            raise SchemaMismatch(
                f"The query gives {retyped!r} another type than {name} has, and a type cannot change on a branch or "
                "behind an audit. Nothing was written. Refresh it once on main without an audit, or cast the column."
            )
        if extra := [column for column in table.names if column not in wanted.names]:
            logger.warning("%s keeps %s as nulls, since a branch or an audit cannot drop a column.", name, extra)

    def _require_unwritten(self, state: TableState) -> None:
        read, branch = self._stored._state.metadata, self._into.branch
        if last_write_id(state.metadata, write_base(state.metadata, branch)) != last_write_id(
            read, write_base(read, branch)
        ):
            raise SourceMoved(
                f"Another writer changed {state.name} during its refresh. Nothing was written. Refresh again."
            )

    def finish(self, state: TableState) -> Json:
        return {
            "id": secrets.token_hex(8),
            "query": self._query_digest,
            "read": self._sources_digest,
            "converted": sorted(conversions(self.schema, arrow_schema(state.metadata.schema.fields)).values()),
            "table": _columns_digest(state),
            "sources": {s.state.name: {"uuid": s.state.metadata.uuid, "snapshot": s.position} for s in self._sources},
        }

    def inputs(self) -> Mapping[str, str]:
        return {source.state.name: source.position for source in self._sources if source.position}

    def tables(self) -> Sequence[TableState]:
        return [source.state for source in self._sources]

    def notes(self) -> Mapping[str, str]:
        return {"strategy": self.choice.strategy, "reason": self.choice.reason}

    def committed(self) -> None:
        if not self.is_empty:
            self._following.release_all_but(self._sources)
        elif self._into.state and self._into.branch not in (MAIN, *self._into.state.metadata.refs):
            # The branch was not made, so nothing would ever drop it, and end its leases.
            self._following.release(source.state.identifier for source in self._sources)

    def close(self) -> None:
        self._open.close()


def _tables_in(probes: Sequence[Node]) -> set[tuple[str, str]]:
    return {
        (node["schema_name"], node["table_name"]) for node in nodes(list(probes)) if node.get("type") == "BASE_TABLE"
    }


def _number(table: str) -> int:
    return int(table.removeprefix("t"))


def _require_columns(schema: pa.Schema, on: Sequence[str]) -> None:
    if missing := next((name for name in on if name not in schema.names), None):
        raise UnknownColumn(f"The query gives no column {missing!r} for the key. {did_you_mean(missing, schema.names)}")


def _columns_digest(state: TableState) -> str:
    """A column that is dropped and added again has another id, and none of its values."""
    columns = state.metadata.schema.by_id.values()
    return _digest([(column.id, column.name, str(column.field.type)) for column in columns])


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
