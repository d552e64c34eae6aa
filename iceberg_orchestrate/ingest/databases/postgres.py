"""PostgreSQL through psycopg or psycopg2, which describe the result. ADBC fetches it if it can."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from ...errors import InvalidArgument, pass_on_if_interrupt
from .columns import Column
from .database import Chunk, Database, Request, Result, Window, require_column, require_distinct
from .postgres_types import PgType, Types
from .statements import POSTGRESQL, Bound, Part, rendered

logger = logging.getLogger("iceberg_orchestrate")

_BATCH_BYTES = 8 << 20
_TYPES = """
WITH RECURSIVE used(id) AS (
    SELECT unnest('{{{}}}'::oid[])
    UNION SELECT unnest(ARRAY[typelem, typbasetype]) FROM pg_catalog.pg_type JOIN used ON oid = id
)
SELECT oid::int8 AS id, CASE WHEN typnamespace = 'pg_catalog'::regnamespace THEN typname::text ELSE '' END AS name,
    format_type(oid, -1) AS spelling,
    CASE WHEN typoutput = 'array_out'::regproc THEN typelem::int8 ELSE 0 END AS element,
    typbasetype::int8 AS base, typtypmod
FROM pg_catalog.pg_type JOIN used ON oid = id
"""
_DEPTHS = """
SELECT attrelid::int8 AS id, attnum, greatest(attndims, typndims) AS depth
FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type t ON t.oid = atttypid
WHERE attrelid = ANY('{{{}}}'::oid[]) AND greatest(attndims, typndims) > 1
"""


class _Field(NamedTuple):
    oid: int
    modifier: int
    origin: tuple[int, int]  # the table and the column that it is taken from


def is_postgres_itself(connection: Any) -> bool:
    """Redshift and CockroachDB take its drivers, but lack its functions."""
    return bool(connection.info.server_version >= 90600 and not connection.info.parameter_status("crdb_version"))


class Postgres(Database):
    lexer = POSTGRESQL

    def __init__(self, connection: Any, request: Request, uri: str | None = None) -> None:
        """`uri` lets ADBC make a connection of its own."""
        super().__init__(connection, request)
        self._uri = uri
        self._is_psycopg2 = self.driver.__name__ == "psycopg2"
        if self._is_psycopg2:
            connection.set_client_encoding("UTF8")
        elif connection.info.encoding != "utf-8":
            connection.execute("SET LOCAL client_encoding = 'UTF8'")
        self._fields = self._describe()
        oids = ",".join(str(field.oid) for field in self._fields.values())
        tables = ",".join(str(field.origin[0]) for field in self._fields.values())
        by_oid = {oid: PgType(*rest) for oid, *rest in self.fetch([_TYPES.format(oids)])}
        self._types = Types(by_oid, self.fetch(["SELECT scale(0::money::numeric)"])[0][0], request.timezone)
        self._depths = {(table, number): depth for table, number, depth in self.fetch([_DEPTHS.format(tables)])}

    def read(self, window: Window | None = None) -> Result:
        return self.read_columns([self._column(name, self.request.wanted(name)) for name in self._fields], window)

    def cursor_kind(self, name: str) -> str:
        require_column(name, list(self._fields))
        if (kind := self._column(name, None).kind).startswith("array"):
            raise InvalidArgument(
                f"The cursor {name!r} is an array. Take a column that grows, such as a time or an id."
            )
        return kind

    def greatest(self, name: str, start: Any) -> Any:
        """Not every type that sorts has a max()."""
        column, last = self._column(name, None), f" ORDER BY {self.column(name)} DESC LIMIT 1"
        parts = self.select([f"{column.sql} AS c0"], [*self.since(name, start), last])
        for (values,) in list(self.stream(parts, [column.wire])):
            return Decimal(values[0].as_py()) if column.kind == "decimal" else column.decode(values)[0].as_py()
        return None

    def at_least(self, name: str, value: Any) -> list[Part]:
        text = f"\\x{value.hex()}" if isinstance(value, bytes) else str(value)
        kind = self._types.by_oid[self._fields[name].oid].spelling
        return [f"{self.column(name)} >= CAST(CAST(", Bound(text), f" AS text) AS {kind})"]

    def streaming_cursor(self) -> Any:
        return self.connection.cursor("iceberg_orchestrate", **({} if self._is_psycopg2 else {"binary": True}))

    def stream(self, parts: Sequence[Part], wires: Sequence[pa.DataType | None]) -> Iterator[Chunk]:
        return super().stream(parts, wires) if self._adbc is None else self._through_adbc(parts, wires)

    def _describe(self) -> dict[str, _Field]:
        cursor = self.execute(self.select(["*"], [" LIMIT 0"]), self.connection.cursor())
        names = [entry.name for entry in cursor.description or ()]
        require_distinct(names)
        if not names:
            raise InvalidArgument("The query gives no columns. Select at least one.")
        if self._is_psycopg2:
            fields = [
                _Field(c.type_code, _modifier(c), (c.table_oid or 0, c.table_column or 0)) for c in cursor.description
            ]
        else:
            found = cursor.pgresult
            fields = [
                _Field(found.ftype(n), found.fmod(n), (found.ftable(n), found.ftablecol(n))) for n in range(len(names))
            ]
        return dict(zip(names, fields, strict=True))

    def _column(self, name: str, wanted: pa.DataType | None) -> Column:
        oid, modifier, origin = self._fields[name]
        return self._types.column(name, self.column(name), oid, modifier, self._depths.get(origin, 1), wanted)

    @cached_property
    def _adbc(self) -> Any:
        """None for a query with parameters, whose result ADBC would hold in memory whole."""
        if self._uri is None or self.request.parameters:
            return None
        try:
            connection = importlib.import_module("adbc_driver_postgresql.dbapi").connect(self._uri)
        except ImportError:
            return None
        except Exception as error:  # it has a libpq of its own, which may lack a way to log in
            pass_on_if_interrupt(error)
            logger.warning("ADBC could not connect (%s), so the query is read more slowly.", type(error).__name__)
            return None
        self.opened.callback(connection.close)
        self.connection.rollback()  # or an ALTER TABLE would wait for this connection, and ADBC's behind it for ever
        return connection

    def _through_adbc(self, parts: Sequence[Part], wires: Sequence[pa.DataType | None]) -> Iterator[Chunk]:
        """It streams by COPY, which takes no parameters. So ours are bound to settings of the transaction."""
        cursor, parts = self._adbc.cursor(), list(parts)
        self.opened.callback(cursor.close)
        settings = {"client_encoding": "UTF8"}
        for number, part in enumerate(parts):
            if isinstance(part, Bound):
                settings[f"iceberg_orchestrate.value{number}"] = part.value
                parts[number] = f"current_setting('iceberg_orchestrate.value{number}')"
        for setting in settings.items():
            with self._adbc.cursor() as setter:
                setter.execute("SELECT set_config($1, $2, true)", setting)
                setter.fetchall()
        cursor.adbc_statement.set_options(**{"adbc.postgresql.batch_size_hint_bytes": str(_BATCH_BYTES)})
        cursor.execute(rendered(parts, "qmark", doubles_percent=False)[0])
        for batch in cursor.fetch_record_batch():
            if batch.num_rows:
                typed = [values.cast(wire) for values, wire in zip(batch.columns, wires, strict=False)]
                yield typed + batch.columns[len(typed) :]
        cursor.close()


def _modifier(entry: Any) -> int:
    """psycopg2 gives a numeric's in two parts, and that of an array as its size."""
    if entry.precision is not None:
        return -1 if entry.precision == 0xFFFF else int((entry.precision << 16 | entry.scale) + 4)
    return int(entry.internal_size + 4) if entry.internal_size > 0 else -1
