"""Tables as DuckDB views, each at one snapshot for a whole dbt invocation.

A view outlives the invocation, but the rows behind it are registered with one cursor. So the name that they are
registered under says which table they are, and any later cursor or invocation can register them again.
"""

from __future__ import annotations

import contextlib
import json
import re
import threading
from collections.abc import Mapping
from typing import Any

from ..api.catalog import Catalog
from ..errors import InvalidArgument, NoSuchNamespace, NoSuchSnapshot, NoSuchTable, UnsupportedFeature
from ..scan.pushdown.duckdb_source import Source
from ..scan.table_scan import Scan
from ..spec.partitioning import as_list
from .words import in_dbts_words, options_in

_OPTIONS = ("table", "branch", "snapshot_id", "columns")
_CREATION = re.compile(r"(CREATE OR REPLACE \w+ .+) AS SELECT \* FROM .+_df")  # as dbt-duckdb words it for a source


class Views:
    """The tables that one invocation has pinned. All its threads share them."""

    def __init__(self, plugin: str, catalog: Catalog) -> None:
        self._catalog, self._prefix = catalog, f"iceberg_{plugin.encode().hex()}_"
        self._lock = threading.RLock()
        self._scans: dict[tuple[Any, ...], Scan] = {}
        self._rows: dict[str, Source] = {}  # by the name that they are registered under
        self._wanted: dict[str, str] = {}  # that name, by the start of the statement that makes a source's view
        self._made: set[str] = set()
        self._has_restored = False

    def add_source(self, source: Any) -> Source:
        """Pin a source's table, for the view that dbt-duckdb is about to make."""
        given = options_in(source.get("iceberg"), "a source's meta.iceberg", _OPTIONS)
        options = {"table": f"{source.schema}.{source.identifier}", **given}
        # Given "view" in lower case, dbt-duckdb adds the rows to a dict that its other threads are looping over.
        kind = source.meta["materialization"] = source.get("materialization", "view").upper()
        with self._lock:
            name = self._wanted[f"CREATE OR REPLACE {kind} {source.table_name()}"] = self._name(options)
            return self._pin(name, options)

    def add_model(self, table: str, branch: str, scan: Scan) -> str:
        """The name to select a model's table by. A source on the same table keeps its own snapshot."""
        name = self._name({"table": table, "branch": branch, "is_model": True})
        with self._lock:
            self._rows[name] = Source(scan)
        return name

    def rows(self, cursor: Any) -> dict[str, Source]:
        """All that a view may select from, by name."""
        with self._lock:
            if not self._has_restored:
                self._restore(cursor)
                self._has_restored = True
            return dict(self._rows)

    def make(self, cursor: Any, sql: str) -> bool:
        """If `sql` is dbt-duckdb's statement for one of our sources, make the view in its place, and only once.

        It comes for every use of the source, and DuckDB fails one of two threads that replace a view at once.
        """
        found = _CREATION.fullmatch(sql)
        if not found or found[1] not in self._wanted:
            return False
        with self._lock:
            if found[1] not in self._made:
                cursor.execute(f"{found[1]} AS SELECT * FROM {self._wanted[found[1]]}")
                self._made.add(found[1])
        return True

    def _name(self, options: Mapping[str, Any]) -> str:
        """In hex, since DuckDB ignores the case of a name."""
        return self._prefix + json.dumps(options, sort_keys=True).encode().hex()

    def _restore(self, cursor: Any) -> None:
        """dbt announces only the sources that a selected node names, not those behind a view of an earlier run."""
        for (sql,) in cursor.execute("SELECT sql FROM duckdb_views() WHERE NOT internal AND NOT temporary").fetchall():
            for found in re.finditer(rf"\b{self._prefix}([0-9a-f]+)\b", sql):
                # A view that is left over must not stop the project. A query that does use it fails.
                with contextlib.suppress(
                    NoSuchTable, NoSuchNamespace, NoSuchSnapshot, InvalidArgument, UnsupportedFeature
                ):
                    self._pin(found[0], json.loads(bytes.fromhex(found[1])))

    def _pin(self, name: str, options: Mapping[str, Any]) -> Source:
        if name not in self._rows:
            table, branch = self._catalog.table(options["table"]), options.get("branch")
            key = table.name, None if branch == "main" else branch, options.get("snapshot_id")
            if key not in self._scans:
                self._scans[key] = table.scan(ref=key[1], snapshot_id=key[2])
            columns = as_list(options.get("columns"))
            self._rows[name] = Source(_exact(self._scans[key].select(columns) if columns else self._scans[key]))
        return self._rows[name]


def _exact(scan: Scan) -> Scan:
    """The scan, unless DuckDB would change its values."""
    for column in scan.schema:
        if "timestamp[ns, tz" in str(column.type):
            raise UnsupportedFeature(
                f"Column {column.name!r} holds nanoseconds with a time zone, which DuckDB would cut to microseconds. "
                "Name the other columns in the source's meta.iceberg.columns."
            )
    return scan


class Cursor:
    """A DuckDB cursor that has every pinned table registered before it runs a statement."""

    def __init__(self, cursor: Any, views: Views) -> None:
        self._cursor, self._views = cursor, views
        self._registered: dict[str, Source] = {}

    def __getattr__(self, name: str) -> Any:
        if name in ("query", "sql", "table", "view"):  # as Python models read. Before a fetch, it would end the result
            self._register()
        return getattr(self._cursor, name)

    def execute(self, sql: str, *bindings: Any) -> Any:
        """Run a statement, as DuckDB's `execute` does."""
        self._register()
        return self._cursor if self._views.make(self._cursor, sql) else self._cursor.execute(sql, *bindings)

    def _register(self) -> None:
        with in_dbts_words():
            pinned = self._views.rows(self._cursor)
        for name, rows in pinned.items():
            if self._registered.get(name) is not rows:
                self._cursor.register(name, rows)
                self._registered[name] = rows
