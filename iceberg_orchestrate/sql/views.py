"""Giving DuckDB each table under the name that a query has for it, so that the query's text need not change."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from ..errors import InvalidArgument, UnsupportedFeature
from ..scan.pushdown.duckdb_source import Source, folded, quoted
from ..scan.rows import Rows
from .statement import TableName

_DEFAULT_PLACES = ("main", "memory", "temp")  # DuckDB looks in these for each other's tables


class _Table(Source):
    """Keeps its errors, of which DuckDB would pass on only the text."""

    def __init__(self, rows: Rows, failures: list[Exception]) -> None:
        super().__init__(rows)
        self._failures = failures

    def _batches(self, schema: pa.Schema, expression: Any) -> Iterator[pa.RecordBatch]:
        try:
            for batch in super()._batches(schema, expression):
                for field, values in zip(schema, batch.columns, strict=True):
                    _require_whole_microseconds(field.name, values)
                yield batch
        except Exception as error:
            self._failures.append(error)
            raise


def create_views(connection: Any, tables: Mapping[TableName, Rows], failures: list[Exception]) -> None:
    """They replace earlier ones of their names. An error in reading a table is added to `failures`."""
    # DuckDB's names are [database.]schema.table. If `a` is a database, `a.t` is in its schema `main`.
    databases = {folded(name[0]) for name in tables if len(name) > 2} | {"memory", "temp"}
    taken: dict[TableName, TableName] = {}
    for number, (name, rows) in enumerate(tables.items()):
        first, *middle, last = map(folded, name)
        place = ("main" if first in _DEFAULT_PLACES else first, *(middle or ["main"]), last)
        if (other := taken.setdefault(place, name)) != name:
            if tables[other] is not rows or list(map(folded, other)) != [first, *middle, last]:
                raise InvalidArgument(
                    f"DuckDB cannot tell {'.'.join(other)} from {'.'.join(name)}. Rename one of the tables."
                )
            continue
        if len(name) > 3 or first in ("system", "information_schema", "pg_catalog"):
            raise InvalidArgument(f"DuckDB cannot have a table named {'.'.join(name)}. Rename its namespace.")
        if len(set(map(folded, rows.schema.names))) < len(rows.schema):
            raise UnsupportedFeature(
                f"{'.'.join(name)} has columns whose names differ only by case, which SQL cannot tell apart. "
                "Rename one of them."
            )
        if first in databases - {"memory", "temp"}:
            connection.execute(f"ATTACH IF NOT EXISTS ':memory:' AS {quoted(*name[:1])}")
        if middle or first not in databases:
            connection.execute(f"CREATE SCHEMA IF NOT EXISTS {quoted(*name[:-1])}")
        connection.register(source := f"iceberg source {number}", _Table(rows, failures).relation(connection))
        view = f"TEMP VIEW {quoted(*name[1:])}" if first == "temp" else f"VIEW {quoted(*name)}"
        connection.execute(f'CREATE OR REPLACE {view} AS FROM temp.main."{source}"')


def _require_whole_microseconds(column: str, values: pa.Array) -> None:
    if "timestamp[ns, tz" not in str(values.type):
        return
    if pa.types.is_nested(values.type):
        for member in values.flatten() if pa.types.is_struct(values.type) else [values.values]:
            _require_whole_microseconds(column, member)
    elif (values.drop_null().cast(pa.int64()).to_numpy() % 1000).any():
        raise UnsupportedFeature(
            f"Column {column!r} holds nanoseconds with a time zone, which DuckDB would cut to microseconds. "
            "Leave it out of the query, or read it with a scan."
        )
