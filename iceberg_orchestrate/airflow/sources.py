"""Where a write's rows come from: files, a query, or a function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa

from ..errors import InvalidArgument, SchemaMismatch
from ..files import ReadOptions, read_files
from .connections import required_connection


def file_rows(source: Any, schema: pa.Schema | None, options: ReadOptions | Mapping[str, Any] | None) -> Any:
    """Raises NoMatchingFiles at once, and reads the files only when the rows are asked for."""
    settings = options if isinstance(options, ReadOptions) else ReadOptions.from_mapping(options)
    return read_files(source, schema=schema, options=settings)


def query_rows(conn_id: str, sql: str, parameters: Any, chunk_rows: int) -> Iterator[list[dict[str, Any]]]:
    """Chunks of the driver's own values, which the write converts once it knows the table's types."""
    return _chunks(required_connection(conn_id).get_hook(), sql, parameters, chunk_rows)


def _chunks(hook: Any, sql: str, parameters: Any, chunk_rows: int) -> Iterator[list[dict[str, Any]]]:
    with closing(hook.get_conn()) as connection, closing(_cursor(connection)) as cursor:
        cursor.execute(sql, *([parameters] if parameters else []))
        rows = cursor.fetchmany(chunk_rows)  # a cursor on the server may have no description before that
        if not cursor.description:
            raise InvalidArgument("The statement in sql= gives no result. Give one query, such as a SELECT.")
        names = [column[0] for column in cursor.description]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise SchemaMismatch(f"The query gives the column {repeated[0]!r} twice. Rename one with AS.")
        while rows:
            values = (row.values() if isinstance(row, Mapping) else row for row in rows)
            yield [dict(zip(names, row, strict=True)) for row in values]
            rows = cursor.fetchmany(chunk_rows)


def _cursor(connection: Any) -> Any:
    """PostgreSQL's drivers fetch the whole result at once, unless the cursor has a name."""
    is_postgres = any(kind.__module__.startswith("psycopg") for kind in type(connection).__mro__)
    return connection.cursor("iceberg_orchestrate") if is_postgres else connection.cursor()


def call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], context: Any) -> Any:
    """As with any Airflow task, the function also gets the values of the context that it names."""
    parameters = inspect.signature(function).parameters.values()
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][: len(args)]
    wanted = context if any(p.kind == p.VAR_KEYWORD for p in parameters) else [p.name for p in parameters]
    from_context = {name: context[name] for name in wanted if name in context and name not in positional}
    return function(*args, **{**from_context, **kwargs})
