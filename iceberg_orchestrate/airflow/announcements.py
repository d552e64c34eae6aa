"""A table's address as an asset, and the agreement between outlets and watchers on who reports a commit."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from .compat import Asset
from .connections import DEFAULT_CONN_ID

# A stored format. On a snapshot: {asset URI: [task id, map index]}, the task whose outlet will report it.
ANNOUNCED_BY = "airflow.announced-by"

_SCHEME = "iceberg://"


@dataclass(frozen=True)
class TableAddress:
    """Its name and URI are stored formats: Airflow keeps an asset's events and its watcher's cursor under them."""

    conn_id: str
    table: str
    branch: str

    @property
    def name(self) -> str:
        catalog = "" if self.conn_id == DEFAULT_CONN_ID else f"{self.conn_id}:"
        return catalog + self.table + ("" if self.branch == "main" else f"@{self.branch}")

    @property
    def uri(self) -> str:
        parts = [self.conn_id, self.table] + ([] if self.branch == "main" else [self.branch])
        return _SCHEME + "/".join(quote(str(part), safe="") for part in parts)

    def is_among(self, outlets: Iterable[Any]) -> bool:
        # A reference to an asset has only its name or only its URI.
        return any(
            outlet.uri == self.uri if hasattr(outlet, "uri") else getattr(outlet, "name", None) == self.name
            for outlet in _assets(outlets)
        )


def announcement_label(announcers: Mapping[TableAddress, tuple[str, int]]) -> dict[str, str]:
    return {ANNOUNCED_BY: json.dumps({to.uri: by for to, by in announcers.items()})} if announcers else {}


def announcer(summary: Mapping[str, str], address: TableAddress) -> tuple[str, int] | None:
    try:
        task_id, map_index = json.loads(summary[ANNOUNCED_BY])[address.uri]
        return str(task_id), int(map_index)
    except (KeyError, TypeError, ValueError):  # any engine may write a summary
        return None


def announce(context: Any, outlets: Iterable[Any], address: TableAddress, outcome: Mapping[str, Any]) -> None:
    """Put the outcome in the event of every outlet but those that stand for another table."""
    for outlet in _assets(outlets):
        if address.is_among([outlet]) or not getattr(outlet, "uri", "").startswith(_SCHEME):
            event = context["outlet_events"][outlet]
            event.extra = {**event.extra, **outcome}


def _assets(outlets: Iterable[Any]) -> list[Any]:
    """Outlets may also hold aliases, and lineage objects of any kind."""
    kinds = ("AssetNameRef", "AssetUriRef")
    return [outlet for outlet in outlets if isinstance(outlet, Asset) or type(outlet).__name__ in kinds]
