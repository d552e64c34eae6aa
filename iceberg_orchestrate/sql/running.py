"""Running a query over given rows."""

from __future__ import annotations

import atexit
import copy
import re
import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import pyarrow as pa

from ..errors import IcebergError, InvalidArgument, NoSuchTable, UnknownColumn, import_extra, pass_on_if_interrupt
from ..scan.pushdown.duckdb_filters import UnclearFilter
from ..scan.pushdown.duckdb_source import folded
from ..scan.rows import NoRows, Rows
from ..write.frames import require_exportable, require_true_export
from .statement import Statement, TableName, connect
from .views import create_views

BATCH_ROWS = 65_536
NO_PUSHDOWN = {"disabled_optimizers": "filter_pushdown,join_filter_pushdown"}  # for after an UnclearFilter
# DuckDB has one type of error for all that it cannot bind, so only its words tell. Others are an InvalidArgument.
_NO_COLUMN = re.compile(r"Binder Error: .*(Referenced column|have a column named|Could not find key|Column .* not )")
_NO_PUSHDOWN = re.compile(r"Not implemented Error: .*Pushdown")
_NO_TABLE = re.compile(r"Catalog Error: Table with name (.*) does not exist")
_READS: WeakSet[Generator[pa.Table, None, None]] = WeakSet()


@atexit.register
def _end_reads() -> None:
    """The threads of a half-read query would go on calling Python while it shuts down, which aborts the process."""
    for read in list(_READS):
        with suppress(ValueError):  # another thread is reading it
            read.close()


@dataclass(frozen=True, repr=False, eq=False)
class QueryRows(Rows):
    """The result of a query. Each read runs it again on the same rows, in a DuckDB of its own."""

    _statement: Statement
    _sources: Mapping[TableName, Rows]
    _parameters: Mapping[str, Any]
    _schema: pa.Schema

    def __repr__(self) -> str:
        return f"QueryRows({self._statement.text!r})"

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def count(self) -> int:
        """The number of rows. This runs the query."""
        return sum(rows.num_rows for rows in self._tables(bounded=True))

    def _tables(self, bounded: bool) -> Iterator[pa.Table]:
        _READS.add(read := self._read())
        return read

    def _read(self) -> Generator[pa.Table, None, None]:
        has_begun = False
        try:
            with closing(self._run()) as tables:
                for rows in tables:
                    has_begun = True
                    yield rows
        except UnclearFilter:
            if has_begun:  # a second run would give those rows again
                raise
            yield from self._run(**NO_PUSHDOWN)

    def _run(self, **settings: str) -> Generator[pa.Table, None, None]:
        with database(**settings) as connection, session(connection, self._sources):
            result = connection.execute(self._statement.text, self._parameters)
            kinds = [column[1] for column in result.description]
            with result.to_arrow_reader(BATCH_ROWS) as batches:
                for batch in batches:
                    rows = pa.Table.from_batches([batch.rename_columns(self._schema.names)], self._schema)
                    require_true_export(rows, kinds)
                    yield rows


def run_query(
    statement: Statement,
    tables: Mapping[TableName, Rows],
    parameters: Mapping[str, Any] | None = None,
    connection: Any = None,
) -> QueryRows:
    """Checks the query's columns and parameters, and reads no row yet. `tables` has rows for `statement.tables`."""
    if missing := [name for name in statement.tables if name not in tables]:
        raise NoSuchTable(f"The query reads {'.'.join(missing[0])}, for which no rows were given. Add them.")
    sources, values = {name: tables[name] for name in statement.tables}, _values(statement, parameters)
    shapes = {id(rows): NoRows(rows.schema) for rows in sources.values()}
    with (
        nullcontext(connection) if connection else database() as checking,
        session(checking, {name: shapes[id(rows)] for name, rows in sources.items()}),
    ):
        empty = checking.sql(f"FROM ({statement.text}\n) LIMIT 0", params=values)
        require_exportable(empty)
        return QueryRows(statement, sources, values, empty.to_arrow_table().schema)


def _values(statement: Statement, parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy of those that the query uses, so that no later change reaches it."""
    if not isinstance(parameters, Mapping | None) or any(name.isdigit() for name in statement.parameters):
        raise InvalidArgument("Parameters go by name. Write $day in the query, and give its value under the key 'day'.")
    given, values = {folded(str(name)): value for name, value in (parameters or {}).items()}, {}
    for name in sorted(statement.parameters):
        if folded(name) not in given:
            raise InvalidArgument(f"The query has the parameter ${name}, which was given no value. Give it one.")
        values[name] = (parameters or {}).get(name, given[folded(name)])
        if getattr(values[name], "nanosecond", 0):
            raise InvalidArgument(f"DuckDB would drop the nanoseconds of ${name}. Give it as text, and cast that.")
    return copy.deepcopy(values)


@contextmanager
def database(**settings: str) -> Iterator[Any]:
    # What does not fit in memory would otherwise go to the working directory.
    with (
        tempfile.TemporaryDirectory(prefix="iceberg-sql-") as folder,
        connect(temp_directory=folder, **settings) as connection,
    ):
        yield connection


@contextmanager
def session(connection: Any, tables: Mapping[TableName, Rows]) -> Iterator[Any]:
    """Inside it the connection has the tables, and its errors become ours."""
    duckdb = import_extra("duckdb", "sql")
    failures: list[Exception] = []
    try:
        create_views(connection, tables, failures)
        yield connection
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        pass_on_if_interrupt(error)
        if failures:
            raise failures[0] from failures[0].__cause__
        raise _refusal(str(error)) from error


def _refusal(message: str) -> IcebergError:
    cause = message.partition("\n\nLINE ")[0]
    if table := _NO_TABLE.match(cause):
        return NoSuchTable(f"The query reads {table[1]}, which is no table or CTE. Name a table as namespace.table.")
    if _NO_PUSHDOWN.search(cause):
        return UnclearFilter(f"DuckDB cannot pass on a filter of the query. {cause}\nWord the filter another way.")
    if _NO_COLUMN.match(cause):
        return UnknownColumn(f"The query names a column that is not there. {cause}\nCorrect the name.")
    return InvalidArgument(f"DuckDB cannot run the query. {cause}\nCorrect the query or its parameters.")
