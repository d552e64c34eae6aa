"""The catalog as a Dagster resource."""

from collections.abc import Iterable, Mapping
from typing import Any

import dagster as dg
from pydantic import Field

from ..api.catalog import Catalog, load_catalog
from ..errors import ConfigurationError, did_you_mean
from ..spec.metadata import MAIN


class IcebergCatalogResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """An Iceberg catalog as a Dagster resource. With no arguments it is that of `load_catalog()`.

    Args:
        name: The catalog's name, as in `.pyiceberg.yaml`.
        properties: PyIceberg's catalog properties, as text. Give secrets as `dagster.EnvVar`, or the UI shows them.
        branch: For a branch deployment. Every write goes to this Iceberg branch, whatever an asset says, and reads use
            it where a table has it.
        protect_schema: With `branch`, refuse to change the schema of main's tables, which all branches share.

    Raises:
        ConfigurationError: An argument's name is unknown.

    Example:
        >>> from iceberg_orchestrate.dagster import IcebergCatalogResource, IcebergIOManager
        >>> preview = IcebergIOManager(catalog=IcebergCatalogResource(name="lake", branch="pr-128"))
    """

    name: str | None = Field(default=None, description="The catalog's name, as in .pyiceberg.yaml.")
    properties: dict[str, str] = Field(default={}, description="PyIceberg's catalog properties, such as uri.")
    branch: str | None = Field(
        default=None,
        description="Every write goes to this branch, whatever an asset says. Reads use it where a table has it.",
    )

    protect_schema: bool = Field(
        default=False, description="With a branch: refuse to change the schema of main's tables."
    )

    def __init__(self, **fields: Any) -> None:
        require_known_fields(type(self).__name__, fields, type(self).model_fields)
        super().__init__(**fields)

    def load(self) -> Catalog:
        """Open the `Catalog`. Its tables know nothing of this resource's `branch`, so pass that to each write."""
        return load_catalog(self.name, **self.properties)

    @property
    def diverts_writes(self) -> bool:
        """Whether writes go to a branch other than main."""
        return self.branch not in (None, "", MAIN)


class TableStore(dg.ConfigurableIOManager):
    """The IO manager's settings, for the modules that the IO manager itself is built on."""

    catalog: IcebergCatalogResource = Field(default_factory=IcebergCatalogResource)
    namespace: str | None = Field(default=None, description="By default an asset key's last prefix, or 'public'.")
    preview_rows: int = Field(default=5, description="How many rows a materialization shows. 0 shows none.")
    webserver_url: str | None = Field(default=None, description="With it, each snapshot links to its run.")

    def __init__(self, **fields: Any) -> None:
        require_known_fields(type(self).__name__, fields, type(self).model_fields)
        super().__init__(**fields if "catalog" in fields else {"catalog": IcebergCatalogResource(), **fields})


def require_known_fields(owner: str, given: Mapping[str, Any], known: Iterable[str]) -> None:
    """Dagster drops an unknown argument in silence, and a misspelt `branch` would then write to main."""
    for name in given.keys() - set(known):
        advice = did_you_mean(name, known)
        if name in IcebergCatalogResource.model_fields:
            advice = f"Give it as catalog=IcebergCatalogResource({name}=...)."
        raise ConfigurationError(f"{owner} has no argument {name!r}. {advice}")
