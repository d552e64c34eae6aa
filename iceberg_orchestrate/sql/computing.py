"""Computing what a refresh writes, in one DuckDB. The user's query runs as it was written; only its tables differ."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import InvalidRows, import_extra
from ..write.frames import require_true_export
from .running import BATCH_ROWS
from .statement import Statement, TableName
from .syntax import Node, nodes, text_of

GONE = "_refresh_deletes"  # a column of the changes, true where the key has no row any more
STORED: TableName = ("refresh target", "t")

_FRESH, _STORED, _TOUCHED = (f'temp."refresh {name}"' for name in ("fresh", "stored", "touched"))
_TARGET = ".".join(f'"{part}"' for part in STORED)


@dataclass(frozen=True)
class Work:
    """An open DuckDB with the query's tables, and the refreshed table as STORED."""

    connection: Any
    statement: Statement
    parameters: Mapping[str, Any]
    schema: pa.Schema  # of the query

    def compute_all(self) -> None:
        self.connection.execute(f"CREATE TEMP TABLE {_FRESH} AS FROM ({self.statement.text}\n)", self.parameters)

    def compute_touched(self, unit: Sequence[str], probes: Sequence[Node]) -> None:
        """The rows of the result, and the stored ones, that have a probe's values in the columns `unit`."""
        used = {node["identifier"].lower() for node in nodes(list(probes)) if node.get("class") == "PARAMETER"}
        found = " UNION ".join(f"SELECT DISTINCT {_list(unit)} FROM ({text_of(self.connection, p)})" for p in probes)
        values = {name: value for name, value in self.parameters.items() if name.lower() in used}
        self.connection.execute(f"CREATE TEMP TABLE {_TOUCHED} AS {found}", values)
        where, bounds = self._is_touched(unit)
        query = f"CREATE TEMP TABLE {_FRESH} AS FROM ({self.statement.text}\n) AS r WHERE {where}"
        self.connection.execute(query, {**self.parameters, **bounds})
        self._read_stored(where, bounds)

    def combine(self, key: Sequence[str], combined_by: Mapping[str, str]) -> None:
        """Where the query's tables hold only the appended rows."""
        self.compute_all()
        if key:
            self.connection.execute(f"CREATE TEMP TABLE {_TOUCHED} AS SELECT {_list(key)} FROM {_FRESH}")
        self._read_stored(*(self._is_touched(key) if key else ("true", {})))
        if not self.has_stored():
            return
        items = (f"{combined_by[n]}({_name(n)})" if n in combined_by else _name(n) for n in self.schema.names)
        self.connection.execute(f'CREATE TEMP TABLE "refresh parts" AS FROM {_FRESH} UNION ALL FROM {_STORED}')
        self.connection.execute(f"DELETE FROM {_FRESH}")
        groups = f"GROUP BY {_list(key)}" if key else ""
        self.connection.execute(f'INSERT INTO {_FRESH} SELECT {", ".join(items)} FROM "refresh parts" {groups}')

    def equals_table(self) -> bool:
        """After `compute_all`."""
        try:
            self._read_stored("true", {})
        except import_extra("duckdb", "sql").ConversionException:  # a value that the query's type cannot hold
            return False
        return not self.differs()

    def require_unique(self, key: Sequence[str]) -> None:
        query = f"SELECT count(*), {_list(key, '{}::VARCHAR')} FROM {_FRESH} GROUP BY {_list(key)} HAVING count(*) > 1"
        if repeated := self.connection.execute(f"{query} LIMIT 1").fetchone():
            values = ", ".join(f"{name}={value}" for name, value in zip(key, repeated[1:], strict=True))
            raise InvalidRows(
                f"The query gives {repeated[0]:,} rows for the key ({values}). Nothing was written. Look for a join "
                "that repeats rows, or choose a key that tells them apart."
            )

    def count(self, table: str = _FRESH) -> int:
        return int(self.connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0])

    def has_stored(self) -> bool:
        """Whether the table has a row with a touched key."""
        return self.count(_STORED) > 0

    def differs(self) -> bool:
        if self.count() != self.count(_STORED):
            return True
        one, other = f"FROM {_FRESH} EXCEPT ALL FROM {_STORED}", f"FROM {_STORED} EXCEPT ALL FROM {_FRESH}"
        return bool(self.connection.execute(f"SELECT EXISTS ({one}) OR EXISTS ({other})").fetchone()[0])

    def fresh_rows(self) -> Iterator[pa.Table]:
        return self._stream(f"FROM {_FRESH}", self.schema)

    def changes(self, key: Sequence[str]) -> Iterator[pa.Table]:
        """The rows that are new or differ, and the stored ones whose key is gone."""
        gone = f"FROM {_STORED} AS r WHERE NOT EXISTS (FROM {_FRESH} AS t WHERE {_same(key)})"
        query = f"SELECT *, false FROM (FROM {_FRESH} EXCEPT ALL FROM {_STORED}) UNION ALL SELECT *, true FROM ({gone})"
        return self._stream(query, self.schema.append(pa.field(GONE, pa.bool_())))

    def _read_stored(self, where: str, bounds: Mapping[str, Any]) -> None:
        """In the query's own types."""
        self.connection.execute(f"CREATE TEMP TABLE {_STORED} AS FROM {_FRESH} LIMIT 0")
        query = f"INSERT INTO {_STORED} SELECT {_list(self.schema.names)} FROM {_TARGET} AS r WHERE {where}"
        self.connection.execute(query, bounds)

    def _is_touched(self, unit: Sequence[str]) -> tuple[str, dict[str, Any]]:
        """A filter on `r`. The ranges add nothing to it, but DuckDB can push them down to the tables' files."""
        tests, bounds = [f"EXISTS (FROM {_TOUCHED} AS t WHERE {_same(unit)})"], {}
        for number, name in enumerate(unit):
            column, low, high = _name(name), f"refresh_low_{number}", f"refresh_high_{number}"
            if not _is_plain(kind := self.schema.field(name).type):
                continue
            query = f"SELECT [min({column}), max({column})] FROM {_TOUCHED} HAVING count(*) = count({column})"
            ends = pc.list_flatten(self.connection.execute(query).to_arrow_table().column(0))
            with contextlib.suppress(OverflowError, ValueError):  # such as a date that Python cannot hold
                if len(ends) and ends.type == kind:
                    bounds[low], bounds[high] = ends.to_pylist()
                    tests.append(f"r.{column} >= ${low} AND r.{column} <= ${high}")
        return " AND ".join(tests), bounds

    def _stream(self, query: str, schema: pa.Schema) -> Iterator[pa.Table]:
        yield schema.empty_table()
        result = self.connection.execute(query)
        kinds = [column[1] for column in result.description]
        with result.to_arrow_reader(BATCH_ROWS) as batches:
            for batch in batches:
                require_true_export(rows := pa.Table.from_arrays(batch.columns, schema.names), kinds)
                yield rows


def _is_plain(kind: pa.DataType) -> bool:
    """Whether its values go to Python and back unchanged."""
    is_time = pa.types.is_date(kind) or (pa.types.is_timestamp(kind) and kind.unit == "us")
    return bool(is_time or pa.types.is_integer(kind) or pa.types.is_decimal(kind) or pa.types.is_string(kind))


def _name(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


def _list(columns: Sequence[str], form: str = "{}") -> str:
    return ", ".join(form.format(_name(column)) for column in columns)


def _same(columns: Sequence[str]) -> str:
    return " AND ".join(f"t.{_name(column)} IS NOT DISTINCT FROM r.{_name(column)}" for column in columns)
