"""The catalog as a Dagster resource."""

from collections.abc import Iterable, Mapping
from typing import Any

import dagster as dg
from pydantic import Field

from ..api.catalog import Catalog, load_catalog
from ..errors import ConfigurationError, did_you_mean
from ..spec.metadata import MAIN


class IcebergCatalogResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """An Iceberg catalog. With no arguments it is the configured default, or else the embedded catalog."""

    name: str | None = Field(default=None, description="The catalog's name, as in .pyiceberg.yaml.")
    properties: dict[str, str] = Field(default={}, description="PyIceberg's catalog properties, such as uri.")
    branch: str | None = Field(
        default=None,
        description="Every write goes to this branch, whatever an asset says. Reads use it where a table has it.",
    )

    def __init__(self, **fields: Any) -> None:
        require_known_fields(type(self).__name__, fields, type(self).model_fields)
        super().__init__(**fields)

    def load(self) -> Catalog:
        """The catalog itself. Its tables know nothing of `branch`: pass that to each write."""
        return load_catalog(self.name, **self.properties)

    @property
    def diverts_writes(self) -> bool:
        return self.branch not in (None, "", MAIN)


def require_known_fields(owner: str, given: Mapping[str, Any], known: Iterable[str]) -> None:
    """Dagster drops an unknown argument in silence, and a misspelt `branch` would then write to main."""
    for name in given.keys() - set(known):
        advice = did_you_mean(name, known)
        if name in IcebergCatalogResource.model_fields:
            advice = f"Give it as catalog=IcebergCatalogResource({name}=...)."
        raise ConfigurationError(f"{owner} has no argument {name!r}. {advice}")
