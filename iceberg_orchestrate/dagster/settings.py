"""The metadata of an asset or output, read and checked. The keys that dagster-iceberg has mean the same here."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import dagster as dg

from ..api.catalog import Catalog
from ..api.table import Table
from ..errors import InvalidArgument, require_choice
from ..run import MODES, ON_RERUN
from ..spec.metadata import MAIN
from ..spec.partitioning import as_list
from ..steps.writing import Destination
from .resources import IcebergCatalogResource

RUN_TIME_KEYS = ("write_mode", "upsert_options")

_KEYS = (
    *RUN_TIME_KEYS,
    *("table", "schema", "branch", "partition_expr", "partition_by", "sort_by", "table_properties", "timezone"),
    *("schema_update_mode", "partition_spec_update_mode", "on_rerun", "preview_rows", "columns", "incremental"),
)
_COSTLY_TO_MISS = ("write_mode", "incremental")  # without them, rows are replaced or doubled
_UPSERT_OPTIONS = ("join_cols", "when_matched_update_all", "when_not_matched_insert_all")


@dataclass(frozen=True)
class Place:
    """Where an asset's rows are."""

    resource: IcebergCatalogResource
    catalog: Catalog
    name: str
    branch: str

    @staticmethod
    def of(resource: IcebergCatalogResource, name: str, branch: str | None = None) -> Place:
        chosen = resource.branch if resource.diverts_writes else branch
        return Place(resource, resource.load(), name, chosen or MAIN)

    @property
    def table(self) -> Table:
        return self.catalog.table(self.name)


def plain(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """Dagster hands over some metadata as the user wrote it, and some wrapped."""
    return {k: v.value if isinstance(v, dg.MetadataValue) else v for k, v in (metadata or {}).items()}


def table_name(path: list[str], metadata: Mapping[str, Any], namespace: str | None) -> str:
    """`path` is an asset's key, or an output's name."""
    name = _typed(metadata, "table", str, "a name such as 'db.orders'") or path[-1]
    if "table" in metadata and "." in name:
        return str(name)
    prefix = path[-2] if len(path) > 1 else "public"
    return f"{_typed(metadata, 'schema', str, 'the name of a namespace') or namespace or prefix}.{name}"


def near_misses(metadata: Mapping[str, Any]) -> Iterator[str]:
    """Metadata is free-form, so a key that only looks misspelt gets a warning, unless ignoring it would do harm."""
    for key in metadata.keys() - set(_KEYS):
        for meant in difflib.get_close_matches(key.casefold(), _KEYS, n=1, cutoff=0.89):
            message = f"The metadata key {key!r} means nothing to the Iceberg IO manager. Did you mean {meant!r}?"
            if meant in _COSTLY_TO_MISS and meant not in metadata:
                raise InvalidArgument(message)
            yield message


def destination(place: Place, metadata: Mapping[str, Any], default_mode: str) -> Destination:
    mode = _choice(metadata, "write_mode", (default_mode, *(mode for mode in MODES if mode != default_mode)))
    upsert = upsert_options(metadata) if mode == "upsert" else {}
    if mode == "upsert" and not upsert.get("join_cols"):
        raise InvalidArgument("An upsert needs its key. Add the metadata 'upsert_options': {'join_cols': ['id']}.")
    partition_by = names(metadata, "partition_by")
    return Destination(
        table=place.name,
        branch=place.branch,
        mode=mode,
        on=names(upsert, "join_cols") or (),
        update=_typed(upsert, "when_matched_update_all", bool, "True or False") is not False,
        insert=_typed(upsert, "when_not_matched_insert_all", bool, "True or False") is not False,
        on_rerun=_choice(metadata, "on_rerun", ON_RERUN),
        evolve_schema=updates(metadata, "schema_update_mode"),
        timezone=_typed(metadata, "timezone", str, "a name such as 'UTC'"),
        partition_by=partition_by,
        sort_by=names(metadata, "sort_by") or (),
        properties=_typed(metadata, "table_properties", Mapping, "a dict") or {},
    )


def upsert_options(metadata: Mapping[str, Any]) -> dict[str, Any]:
    given = metadata.get("upsert_options")
    given = given.model_dump() if given is not None and hasattr(given, "model_dump") else given
    options = _typed({"upsert_options": given}, "upsert_options", Mapping, "a dict") or {}
    for key in options:
        require_choice("key of upsert_options", key, _UPSERT_OPTIONS)
    return dict(options)


def updates(metadata: Mapping[str, Any], key: str) -> bool:
    return _choice(metadata, key, ("error", "update")) == "update"


def names(metadata: Mapping[str, Any], key: str) -> list[str] | None:
    given = _typed(metadata, key, str | list | tuple, "a list of columns")
    return None if given is None else list(as_list(given))


def preview_rows(metadata: Mapping[str, Any], default: int) -> int:
    given = _typed(metadata, "preview_rows", int, "a number")
    return max(0, default if given is None else int(given))


def _choice(metadata: Mapping[str, Any], key: str, choices: tuple[str, ...]) -> str:
    """The first choice is the default."""
    given = metadata.get(key, choices[0])
    value = getattr(given, "value", given)  # dagster-iceberg has enums for these
    require_choice(key, value, choices)
    return str(value)


def _typed(metadata: Mapping[str, Any], key: str, kind: Any, wanted: str) -> Any:
    value = metadata.get(key)
    if value is not None and not isinstance(value, kind):
        raise InvalidArgument(f"The metadata {key!r} cannot be {value!r:.80}. Give {wanted}.")
    return value
