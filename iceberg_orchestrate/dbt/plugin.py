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
    """One catalog. Its `config` in the profile may have `catalog`, a name, and `properties`, as for `load_catalog`."""

    def initialize(self, plugin_config: dict[str, Any]) -> None:
        """Open the catalog."""
        # dbt-duckdb mixes in the profile's settings for DuckDB. A misspelt key must not lead to the default catalog.
        own = {key: value for key, value in plugin_config.items() if key not in (self.creds.settings or {})}
        with in_dbts_words():
            given = options_in(own, "the plugin's config", ("catalog", "properties"))
            self._catalog = load_catalog(given.get("catalog"), **given.get("properties", {}))
        self._lock = threading.Lock()
        self._by_invocation: dict[str, Views] = {}

    def modify_cursor(self, cursor: Any) -> Any:
        """Let the cursor see the tables, also those that are pinned after it was opened."""
        return Cursor(cursor, self._views())

    def load(self, source_config: Any) -> Any:
        """Pin a source. No row is read until a query asks for it."""
        with in_dbts_words():
            return self._views().add_source(source_config)

    def store(self, target_config: Any) -> None:
        """Write a model's rows as one snapshot."""
        with in_dbts_words():
            write_model(self._catalog, self._views(), target_config)

    def _views(self) -> Views:
        """A program that calls dbt twice keeps the plugin, and must not keep the snapshots."""
        from dbt_common.invocation import get_invocation_id

        with self._lock:
            if (invocation := get_invocation_id()) not in self._by_invocation:
                self._by_invocation = {invocation: Views(self.name, self._catalog)}
            return self._by_invocation[invocation]
