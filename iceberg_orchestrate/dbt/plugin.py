"""What dbt-duckdb calls."""

from __future__ import annotations

import threading
from typing import Any

from ..api.catalog import load_catalog
from ..errors import import_extra
from .models import write_model
from .sources import Cursor, Views
from .words import in_dbts_words, options_in

_BasePlugin: Any = import_extra("dbt.adapters.duckdb.plugins", "dbt").BasePlugin


class Plugin(_BasePlugin):  # type: ignore[misc]
    """The dbt-duckdb plugin, which reads Iceberg tables as sources and writes models as snapshots.

    You do not call it: name the module `iceberg_orchestrate.dbt` under `plugins` in the dbt profile. Its `config` there
    may have `catalog`, a name, and `properties`, as for `load_catalog`.
    """

    def initialize(self, plugin_config: dict[str, Any]) -> None:
        """Open the catalog.

        Args:
            plugin_config: The plugin's `config` in the profile.
        """
        # dbt-duckdb mixes in the profile's settings for DuckDB. A misspelt key must not lead to the default catalog.
        own = {key: value for key, value in plugin_config.items() if key not in (self.creds.settings or {})}
        with in_dbts_words():
            given = options_in(own, "the plugin's config", ("catalog", "properties"))
            self._catalog = load_catalog(given.get("catalog"), **given.get("properties", {}))
        self._lock = threading.Lock()
        self._by_invocation: dict[str, Views] = {}

    def modify_cursor(self, cursor: Any) -> Any:
        """Let a cursor see the Iceberg tables, also those that are first used after it was opened.

        Args:
            cursor: dbt's DuckDB cursor.
        """
        return Cursor(cursor, self._views())

    def load(self, source_config: Any) -> Any:
        """Pin a source to one snapshot for this dbt command. No row is read until a query asks for it.

        Args:
            source_config: The source, as dbt-duckdb describes it.
        """
        with in_dbts_words():
            return self._views().add_source(source_config)

    def store(self, target_config: Any) -> None:
        """Write a model's rows as one snapshot.

        Args:
            target_config: The model, as dbt-duckdb describes it.
        """
        with in_dbts_words():
            write_model(self._catalog, self._views(), target_config)

    def _views(self) -> Views:
        """A program that calls dbt twice keeps the plugin, and must not keep the snapshots."""
        from dbt_common.invocation import get_invocation_id

        with self._lock:
            if (invocation := get_invocation_id()) not in self._by_invocation:
                self._by_invocation = {invocation: Views(self.name, self._catalog)}
            return self._by_invocation[invocation]
