"""SQLite, where a column's declared type is a hint: any column may hold any value, and an expression has no type."""

from __future__ import annotations

import contextlib
import re
import sqlite3
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from ...errors import SchemaMismatch
from ...kernels.arrays import single
from ...kernels.common_types import MAX_PRECISION
from ...spec.arrow_types import field_from_arrow, is_text
from ...write.conform import convert
from .columns import Column, as_booleans, cannot_keep, from_objects, parsed
from .database import Database, Result, Window, require_column, require_distinct
from .statements import SQLITE, Part, without_parameters

# SQLite's own rules for a column's affinity, in its order; then the names that it leaves numeric.
_DECLARED = {
    "INT": pa.int64(),
    "CHAR|CLOB|TEXT": pa.string(),
    "REAL|FLOA|DOUB": pa.float64(),
    "BOOL": pa.bool_(),
    "NUMERIC|DEC": pa.float64(),
}
_CLASSES = {"blob": pa.binary(), "text": pa.string(), "real": pa.float64(), "integer": pa.int64()}  # widest first


class SQLite(Database):
    lexer = SQLITE

    def select(self, what: Sequence[Part], rest: Sequence[Part] = ()) -> list[Part]:
        """The user's parameters come first, since they may be numbered."""
        return ["WITH orchestrate_rows AS (\n", self.given, "\n) SELECT ", *what, " FROM orchestrate_rows q", *rest]

    def read(self, window: Window | None = None) -> Result:
        try:
            declared = self._declared
        except sqlite3.OperationalError as error:
            if window or "syntax error" not in str(error):
                raise
            return super().read()  # such as a PRAGMA
        types = {
            name: _declared_type(text) if (t := self.request.wanted(name)) is None else t
            for name, text in declared.items()
        }
        types |= self._stored_types([name for name, kind in types.items() if kind is None])
        columns = [
            Column(name, self.column(name), "object", None, partial(self._decode, name, kind))
            for name, kind in types.items()
        ]
        return self.read_columns(columns, window)

    def cursor_kind(self, name: str) -> str:
        require_column(name, list(self._declared))
        return "object"

    @cached_property
    def _declared(self) -> dict[str, str]:
        """Python's driver tells no types, but a view does."""
        cursor = self.execute(self.select(["*"], [" LIMIT 0"]), self.connection.cursor())
        names = [entry[0] for entry in cursor.description]
        require_distinct([first if (first := re.sub(r":\d+$", "", name)) in names else name for name in names])
        try:
            self.fetch([f"CREATE TEMP VIEW orchestrate_types AS {without_parameters(self.given.sql)}"])
        except sqlite3.OperationalError as error:
            if "readonly" not in str(error):  # PRAGMA query_only
                raise
            return dict.fromkeys(names, "")
        types = [row[2].upper() for row in self.fetch(["PRAGMA temp.table_info(orchestrate_types)"])]
        self.fetch(["DROP VIEW temp.orchestrate_types"])
        return dict(zip(names, types, strict=True))

    def _stored_types(self, names: list[str]) -> dict[str, pa.DataType]:
        """Of the whole result, so that they do not depend on which rows come first."""
        if not names:
            return {}
        what = ", ".join(f"group_concat(DISTINCT typeof({self.column(name)}))" for name in names)
        types = {}
        for name, found in zip(names, self.fetch(self.select([what]))[0], strict=True):
            otherwise = pa.binary() if "BLOB" in self._declared[name] else pa.string()
            if found is None and not self._declared[name]:  # no rows, so a new table waits for some
                otherwise = pa.null()
            types[name] = next((kind for word, kind in _CLASSES.items() if word in (found or "")), otherwise)
        return types

    def _decode(self, name: str, kind: pa.DataType, values: Sequence[Any]) -> Any:
        if pa.types.is_null(kind):
            return from_objects(name, None, self.request.timezone, values)
        classes = set(map(type, values)) - {type(None)}
        if is_text(kind) and classes & {int, float}:
            values = [repr(value) if isinstance(value, int | float) else value for value in values]
        if pa.types.is_temporal(kind) and classes == {str}:
            return self._moments(name, kind, pa.array(values, pa.string()))
        if kind == pa.bool_() and classes == {int}:
            return as_booleans(name, pa.array(values, pa.int64()))
        with contextlib.suppress(SchemaMismatch):
            return self._converted(name, kind, values)
        for value in values:
            try:
                self._converted(name, kind, [value])
            except SchemaMismatch:
                if self.request.wanted(name) is None or isinstance(value, str | bytes):
                    raise cannot_keep(name, repr(value), kind, "cast it") from None
                break
        return from_objects(
            name, kind, self.request.timezone, values
        )  # the write may widen the column, or says why not

    def _converted(self, name: str, kind: pa.DataType, values: Sequence[Any]) -> pa.Array:
        array = single(from_objects(name, kind, self.request.timezone, values))
        return convert(array, field_from_arrow(pa.field(name, kind), 3).type, name, self.request.timezone)

    def _moments(self, name: str, kind: pa.DataType, text: pa.Array) -> pa.Array:
        """Times without an offset are left for the write to give a zone."""
        if getattr(kind, "tz", None):
            with contextlib.suppress(pa.ArrowInvalid):
                return text.cast(pa.timestamp(kind.unit))
        return parsed(name, kind, text)


def _declared_type(declared: str) -> pa.DataType | None:
    if size := re.fullmatch(r"(?:NUMERIC|DECIMAL)\s*\(\s*(\d+)\s*(?:,\s*(\d+)\s*)?\)", declared):
        precision, scale = int(size[1]), int(size[2] or 0)
        if max(scale, 1) <= precision <= MAX_PRECISION:
            return pa.decimal128(precision, scale)
    return next((kind for words, kind in _DECLARED.items() if re.search(words, declared)), None)
