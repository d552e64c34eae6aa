"""A query on an open connection of any DB-API driver. The databases that we know refine it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, ClassVar

import pyarrow as pa

from ...errors import InvalidArgument, SchemaMismatch, UnknownColumn, did_you_mean
from ...kernels.arrays import single
from ...kernels.common_types import MAX_PRECISION
from .columns import UNSCALED, Column, Values, from_objects
from .statements import STANDARD, Bound, Given, Parameters, Part, rendered, without_ending

Chunk = list[Values]
Result = tuple[list[Column], Iterator[Chunk]]

BEHIND, IN_WINDOW, NO_CURSOR = 0, 1, 2  # the marks that a read with a Window gives to rows, as its last column

_TOLD = {
    pa.string(): (str, "varchar", "text", "string", "char"),
    pa.int64(): (int, "bigint", "integer", "int", "smallint", "tinyint"),
    pa.float64(): (float, "double", "real", "float"),
    pa.bool_(): (bool, "boolean"),
    pa.binary(): (bytes, bytearray, "blob", "varbinary", "binary"),
    pa.date32(): (date, "date"),
    pa.time64("us"): (time, "time"),
    pa.timestamp("us"): (datetime, "timestamp"),
    pa.timestamp("us", "UTC"): ("timestamp with time zone",),
    UNSCALED: (Decimal, "decimal", "numeric"),
}


@dataclass(frozen=True)
class Request:
    sql: str
    parameters: Parameters
    chunk_rows: int
    schema: pa.Schema | None  # of the table that the rows are for
    timezone: str | None

    def wanted(self, name: str) -> pa.DataType | None:
        kind = self.schema.field(name).type if self.schema is not None and name in self.schema.names else pa.null()
        return None if pa.types.is_null(kind) else kind


@dataclass(frozen=True)
class Window:
    """Read the rows from `start` on, and mark those from `next_start` on. None is before all values.

    Only the database compares values of the cursor, since only it knows their collation.
    """

    cursor: str
    start: Any
    next_start: Any


class Database:
    lexer: ClassVar = STANDARD
    quote_mark = '"'

    def __init__(self, connection: Any, request: Request) -> None:
        self.connection, self.request = connection, request
        self.driver = driver_of(connection)
        self.style = getattr(self.driver, "paramstyle", "qmark")
        self.doubles_percent = self.style in ("format", "pyformat")
        self.given = Given(without_ending(request.sql, self.lexer), request.parameters)
        self.opened = contextlib.ExitStack()

    def close(self) -> None:
        with contextlib.suppress(Exception):  # all rows are read, or another error is on its way
            self.opened.close()

    def read(self, window: Window | None = None) -> Result:
        """With the types that the driver tells, and else those of its values."""
        parts = [Given(self.request.sql, self.request.parameters)] if window is None else self.windowed("q.*", window)
        cursor = self.execute(parts, self.streaming_cursor())
        is_lazy = bool(getattr(cursor, "name", None))  # a cursor on the server may have no description before a fetch
        first = cursor.fetchmany(self.request.chunk_rows) if is_lazy or cursor.description else []
        if not cursor.description:
            raise InvalidArgument("The statement in sql= gives no result. Give one query, such as a SELECT.")
        described = list(cursor.description)[: -1 if window else None]
        require_distinct([entry[0] for entry in described])
        return [self._told_column(entry) for entry in described], self.chunks(cursor, first=first)

    def cursor_kind(self, name: str) -> str:
        """See `Column.kind`."""
        return "object"

    def greatest(self, name: str, start: Any) -> Any:
        """The cursor's greatest value, if it is not before `start`."""
        return self.fetch(self.select([f"max({self.column(name)})"], self.since(name, start)))[0][0]

    def at_least(self, name: str, value: Any) -> list[Part]:
        return [f"{self.column(name)} >= ", Bound(value)]

    def since(self, name: str, start: Any) -> list[Part]:
        return [" WHERE ", *([f"{self.column(name)} IS NOT NULL"] if start is None else self.at_least(name, start))]

    def column(self, name: str) -> str:
        return f"q.{self.quote_mark}{name.replace(self.quote_mark, self.quote_mark * 2)}{self.quote_mark}"

    def select(self, what: Sequence[Part], rest: Sequence[Part] = ()) -> list[Part]:
        return ["SELECT ", *what, " FROM (\n", self.given, "\n) q", *rest]

    def windowed(self, what: str, window: Window | None) -> list[Part]:
        if window is None:
            return self.select([what])
        is_null = f"{self.column(window.cursor)} IS NULL"
        is_kept = ["1 = 1"] if window.next_start is None else self.at_least(window.cursor, window.next_start)
        mark = [f", CASE WHEN {is_null} THEN {NO_CURSOR} WHEN ", *is_kept, f" THEN {IN_WINDOW} ELSE {BEHIND} END"]
        where = [] if window.start is None else [*self.since(window.cursor, window.start), f" OR {is_null}"]
        return self.select([what, *mark, " AS orchestrate_mark"], where)

    def read_columns(self, columns: list[Column], window: Window | None) -> Result:
        what = ", ".join(f"{column.sql} AS c{number}" for number, column in enumerate(columns))
        return columns, self.stream(self.windowed(what, window), [column.wire for column in columns])

    def stream(self, parts: Sequence[Part], wires: Sequence[pa.DataType | None]) -> Iterator[Chunk]:
        return self.chunks(self.execute(parts, self.streaming_cursor()), wires)

    def streaming_cursor(self) -> Any:
        """PostgreSQL's drivers fetch the whole result at once, unless the cursor has a name."""
        is_postgres = getattr(self.driver, "__name__", "").startswith("psycopg")
        return self.connection.cursor("iceberg_orchestrate") if is_postgres else self.connection.cursor()

    def execute(self, parts: Sequence[Part], cursor: Any) -> Any:
        self.opened.callback(cursor.close)
        text, parameters = rendered(parts, self.style, self.doubles_percent)
        cursor.execute(text, *([parameters] if parameters else []))
        return cursor

    def fetch(self, parts: Sequence[Part]) -> list[Sequence[Any]]:
        """A small result."""
        return list(_plain(self.execute(parts, self.connection.cursor()).fetchall()))

    def chunks(self, cursor: Any, wires: Sequence[pa.DataType | None] = (), first: Any = None) -> Iterator[Chunk]:
        rows = cursor.fetchmany(self.request.chunk_rows) if first is None else first
        while rows:
            chunk: Chunk = list(zip(*_plain(rows), strict=True))
            for number, wire in enumerate(wires):
                chunk[number] = chunk[number] if wire is None else single(pa.array(chunk[number], wire))
            yield chunk
            rows = cursor.fetchmany(self.request.chunk_rows)
        cursor.close()

    def _told_column(self, entry: Sequence[Any]) -> Column:
        name, wanted, told = entry[0], self.request.wanted(entry[0]), self._told_type(entry)
        exact = told if told is not None and pa.types.is_decimal(told) and told != UNSCALED else None

        def decode(values: Values) -> Any:
            array = from_objects(name, exact if wanted is None else wanted, self.request.timezone, values)
            is_untyped = pa.types.is_null(array.type) and wanted is None and told is not None
            return pa.nulls(len(array), told) if is_untyped else array

        return Column(name, "", "object", None, decode)

    def _told_type(self, entry: Sequence[Any]) -> pa.DataType | None:
        code = entry[1] if len(entry) > 1 else None
        word, _, size = str(code).lower().removesuffix(")").partition("(")
        told = next(
            (kind for kind, codes in _TOLD.items() if (code if isinstance(code, type) else word) in codes), None
        )
        if told is None and code is not None:
            standard = {"STRING": pa.string(), "BINARY": pa.binary()}
            return next((kind for name, kind in standard.items() if getattr(self.driver, name, None) == code), None)
        digits = [str(number).strip() for number in (size.split(",") if size else entry[4:6])]
        if told == UNSCALED and len(digits) == 2 and all(number.isdigit() for number in digits):
            precision, scale = map(int, digits)
            return pa.decimal128(precision, scale) if max(scale, 1) <= precision <= MAX_PRECISION else told
        return told


def driver_of(connection: Any) -> Any:
    """The DB-API module of a connection, which may be of a subclass."""
    for kind in type(connection).__mro__:
        path = kind.__module__.lstrip("_").split(".")
        for length in range(1, len(path) + 1):
            if hasattr(module := sys.modules.get(".".join(path[:length])), "paramstyle"):
                return module
    return None


def require_distinct(names: Sequence[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise SchemaMismatch(f"The query gives the column {repeated[0]!r} twice. Rename one with AS.")


def require_column(name: str, names: Sequence[str]) -> None:
    if name not in names:
        raise UnknownColumn(f"The cursor {name!r} is not a column of the query. {did_you_mean(name, names)}")


def _plain(rows: Sequence[Any]) -> Sequence[Any]:
    return [tuple(row.values()) for row in rows] if rows and isinstance(rows[0], Mapping) else rows
