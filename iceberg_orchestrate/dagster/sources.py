"""The tables that a sensor or a maintenance job is given: names, or assets, whose IO manager knows the rest."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import dagster as dg

from ..catalog.base import parse_identifier
from ..errors import ConfigurationError
from . import internals, settings
from .io_manager import IcebergIOManager
from .resources import IcebergCatalogResource
from .settings import Place

TableOrAsset: TypeAlias = str | dg.AssetsDefinition | dg.AssetSpec | dg.SourceAsset
Tables: TypeAlias = TableOrAsset | Sequence[TableOrAsset]


@dataclass(frozen=True)
class Source:
    label: str  # the table's name, or the asset's key
    spec: dg.AssetSpec | None = None
    io_manager_key: str | None = None
    # For a name: a catalog, or the key of a resource that is or has one.
    catalog: IcebergCatalogResource | str | None = None

    @property
    def resource_key(self) -> str | None:
        return self.catalog if isinstance(self.catalog, str) else self.io_manager_key

    def place(self, resources: Any) -> Place:
        if self.spec is None:
            return Place.of(catalog_of(self.catalog, resources), self.label)
        manager = getattr(resources, self.io_manager_key or "")
        if not isinstance(manager, IcebergIOManager):
            raise ConfigurationError(
                f"The IO manager {self.io_manager_key!r} of the asset {self.label} is not an IcebergIOManager, so its "
                "table is not known. Give the table's name instead, or AssetSpec.with_io_manager_key(...)."
            )
        return settings.place_of(manager, list(self.spec.key.path), settings.plain(self.spec.metadata))


def sources_of(tables: Tables, catalog: IcebergCatalogResource | str | None = None) -> list[Source]:
    found: dict[str, Source] = {}
    for table in tables if isinstance(tables, list | tuple) and not isinstance(tables, dg.AssetSpec) else [tables]:
        if isinstance(table, str):
            parse_identifier(table)
            found[table] = Source(table, catalog=catalog)
            continue
        for spec, io_manager_key in internals.specs_of(table):
            found[spec.key.to_user_string()] = Source(spec.key.to_user_string(), spec, io_manager_key)
    return list(found.values())


def resource_keys(sources: Iterable[Source]) -> set[str]:
    return {source.resource_key for source in sources if source.resource_key}


def catalog_of(catalog: IcebergCatalogResource | str | None, resources: Any) -> IcebergCatalogResource:
    if not isinstance(catalog, str):
        resolved: IcebergCatalogResource = (catalog or IcebergCatalogResource()).process_config_and_initialize()
        return resolved
    found = getattr(resources, catalog)
    found = found.catalog if isinstance(found, IcebergIOManager) else found
    if not isinstance(found, IcebergCatalogResource):
        raise ConfigurationError(f"The resource {catalog!r} has no catalog. Name an Iceberg catalog or IO manager.")
    return found


def identifier(text: str) -> str:
    """As a part of a name that Dagster accepts."""
    return re.sub(r"[^A-Za-z0-9_]", "_", text)
