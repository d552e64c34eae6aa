"""MySQL and MariaDB. The server is asked for text wherever a driver would change a value, or drop it."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cached_property, partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidArgument
from ...spec.arrow_types import is_text
from .columns import Column, as_booleans, cannot_keep, decimals, parsed, unchanged, widened
from .database import Database, Request, Result, Window, require_column
from .statements import MYSQL, Bound, Part

DRIVERS = ("pymysql", "MySQLdb", "mysql.connector", "mariadb")

# The protocol's codes.
_DECIMALS, _SMALL_INTEGERS, _DATES = (0, 246), (1, 2, 9, 13), (10, 14)
_INT, _FLOAT, _DOUBLE, _NULL, _TIMESTAMP, _BIGINT, _TIME, _DATETIME, _BIT, _JSON = 3, 4, 5, 6, 7, 8, 11, 12, 16, 245
_STRINGS = (15, 247, 248, 249, 250, 251, 252, 253, 254, 255)
_UNSIGNED = 32
_NO_SUBQUERY = (1060, 1064, 1166)  # a column twice, a statement such as SHOW or CALL, a name that is too long

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_ZERO_DATES = "replace zero dates, as with nullif()"


class _Field(NamedTuple):
    code: int
    length: int | None
    scale: int | None
    is_unsigned: bool
    is_binary: bool = False


class MySQL(Database):
    lexer, quote_mark = MYSQL, "`"

    def __init__(self, connection: Any, request: Request) -> None:
        super().__init__(connection, request)
        self.doubles_percent &= self.driver.__name__ != "mysql.connector"
        # The server gives up on a client that takes no rows for a minute, as one that uploads a file may.
        with contextlib.suppress(self.driver.Error):  # other servers speak its protocol too
            self.execute(["SET SESSION net_write_timeout = 3600"], connection.cursor())

    def read(self, window: Window | None = None) -> Result:
        try:
            fields = self._fields
        except self.driver.Error as error:
            if window or (getattr(error, "errno", None) not in _NO_SUBQUERY and error.args[0] not in _NO_SUBQUERY):
                raise
            return super().read()
        return self.read_columns([self._column(name, self.request.wanted(name)) for name in fields], window)

    def cursor_kind(self, name: str) -> str:
        require_column(name, list(self._fields))
        if self._fields[name].code in (_BIT, _JSON):
            raise InvalidArgument(
                f"The cursor {name!r} has no order. Take a column that grows, such as a time or an id."
            )
        return self._column(name, None).kind

    def greatest(self, name: str, start: Any) -> Any:
        field, sql = self._fields[name], self.column(name)
        # Clock times repeat when summer time ends, and the server compares a TIMESTAMP by them.
        last = f"max(UNIX_TIMESTAMP({sql}))" if field.code == _TIMESTAMP else f"max({sql})"
        column = self._column(name, None, last)
        what = _text(last) if field.code == _TIMESTAMP else column.sql
        ((value,),) = self.fetch(self.select([what], self.since(name, start)))
        if value is None:
            return None
        values = pa.array([value], column.wire)
        return Decimal(values[0].as_py()) if column.kind == "decimal" else _as_py(column, values)

    def at_least(self, name: str, value: Any) -> list[Part]:
        if self._fields[name].code != _TIMESTAMP:
            return super().at_least(name, value)
        seconds, sql = Decimal((value - _EPOCH) // _MICROSECOND).scaleb(-6), self.column(name)
        by_index: list[Part] = [f"{sql} >= FROM_UNIXTIME(", Bound(int(seconds) - 86_400), ") AND "]
        return ["(", *(by_index if seconds > 86_400 else []), f"UNIX_TIMESTAMP({sql}) >= ", Bound(seconds), ")"]

    def streaming_cursor(self) -> Any:
        if self.driver.__name__ in ("pymysql", "MySQLdb"):
            return self.connection.cursor(importlib.import_module(f"{self.driver.__name__}.cursors").SSCursor)
        return self.connection.cursor(buffered=False)

    @cached_property
    def _fields(self) -> dict[str, _Field]:
        nothing = self.select(["*"], [" LIMIT 0"])
        cursor = self.execute(nothing, self.connection.cursor())
        described = zip(cursor.description, _flags(cursor), strict=True)
        fields = {entry[0]: _Field(entry[1], entry[3], entry[5], bool(flags & _UNSIGNED)) for entry, flags in described}
        cursor.fetchall()
        # Text and bytes have the same codes, and not every driver tells the character set.
        if strings := [name for name, field in fields.items() if field.code in _STRINGS]:
            what = ", ".join(f"CHARSET({self.column(name)}) = 'binary' AS c{n}" for n, name in enumerate(strings))
            (found,) = self.fetch([f"SELECT {what} FROM (SELECT 1) one LEFT JOIN (", *nothing, ") q ON TRUE"])
            fields |= {name: fields[name]._replace(is_binary=bool(b)) for name, b in zip(strings, found, strict=True)}
        return fields

    def _column(self, name: str, wanted: pa.DataType | None, sql: str = "") -> Column:
        field, sql = self._fields[name], sql or self.column(name)
        code, wants_text = field.code, wanted is not None and is_text(wanted)
        text = partial(Column, name, _text(sql), wire=pa.string())
        if field.is_binary or code == _BIT:
            return Column(name, f"CAST({sql} AS BINARY)" if code == _BIT else sql, "bytes", pa.binary(), unchanged)
        if code in _DECIMALS:
            scale = field.scale or 0
            precision = max(field.length - bool(scale) - (not field.is_unsigned), scale, 1) if field.length else None
            return text("decimal", decode=unchanged if wants_text else decimals(name, precision, scale, wanted))
        if code in (_FLOAT, _DOUBLE):  # a FLOAT is printed with six digits, and needs up to nine
            kind = pa.float32() if code == _FLOAT else pa.float64()
            return Column(name, f"{sql} + 0e0", str(kind), kind, partial(_floats, wanted))
        if code in (*_SMALL_INTEGERS, _INT, _BIGINT):
            wire = pa.uint64() if code == _BIGINT and field.is_unsigned else pa.int64()
            is_small = code in _SMALL_INTEGERS or (code == _INT and not field.is_unsigned)
            kind = pa.decimal128(20) if wire == pa.uint64() else pa.int32() if is_small else wire
            if wanted == pa.bool_():
                return Column(name, sql, "integer", wire, partial(as_booleans, name))
            return Column(name, sql, "integer", wire, lambda values: values.cast(pa.string() if wants_text else kind))
        if code == _TIMESTAMP and not wants_text and wanted != pa.timestamp("us"):
            seconds = f"CASE WHEN {sql} IS NOT NULL THEN coalesce(UNIX_TIMESTAMP({sql}), 0) END"  # null for a zero date
            return Column(name, _text(seconds), "instant", pa.string(), partial(_instants, name))
        if code in (_TIMESTAMP, _DATETIME, *_DATES) and not wants_text:
            kind = pa.date32() if code in _DATES else pa.timestamp("us")
            return text("clock", decode=partial(parsed, name, kind, advice=_ZERO_DATES))
        if code == _TIME and wanted == pa.time64("us"):
            return text("text", decode=partial(parsed, name, wanted))
        if code == _NULL and wanted is not None:
            return text("text", decode=lambda values: pa.nulls(len(values)))
        return text("text", decode=unchanged)


def _text(sql: str) -> str:
    """As bytes, since a connection with a smaller character set would put "?" for what it lacks."""
    return f"CAST(CONVERT({sql} USING utf8mb4) AS BINARY)"


def _flags(cursor: Any) -> Sequence[int]:
    """Each driver has them in another place."""
    if hasattr(cursor, "description_flags"):
        return list(cursor.description_flags)
    if len(cursor.description[0]) > 7:
        return [entry[7] for entry in cursor.description]
    return [field.flags for field in cursor._result.fields]


def _as_py(column: Column, values: pa.Array) -> Any:
    return values[0].as_py() if column.kind == "integer" else column.decode(values)[0].as_py()


def _floats(wanted: pa.DataType | None, values: pa.Array) -> pa.Array:
    if wanted is not None and is_text(wanted):
        return values.cast(pa.string())
    return widened(values, wanted) if values.type == pa.float32() else values


def _instants(name: str, seconds: pa.Array) -> pa.Array:
    micros = pc.multiply(seconds.cast(pa.decimal128(18, 6)), pa.scalar(Decimal(1_000_000))).cast(pa.int64())
    if pc.equal(micros, 0).true_count:
        raise cannot_keep(name, "0000-00-00 00:00:00", "a timestamp", _ZERO_DATES)
    return micros.view(pa.timestamp("us", "UTC"))
