"""The metadata of an asset or output, read and checked. The keys that dagster-iceberg has mean the same here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dagster as dg

from ..api.catalog import Catalog
from ..api.table import Table
from ..errors import InvalidArgument, require_choice
from ..run import MODES, ON_RERUN
from ..spec.expressions import Expression
from ..spec.metadata import MAIN
from ..spec.partitioning import as_list
from ..steps.actions import MERGE, UPSERT, Overwrite
from ..steps.hints import ColumnHint
from ..steps.inputs import Input
from ..steps.options import output_from
from ..steps.output import Output
from .resources import IcebergCatalogResource, TableStore

_UPSERT_OPTIONS = ("join_cols", "when_matched_update_all", "when_not_matched_insert_all", "match_outside")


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

    @property
    def address(self) -> tuple[str, str, str]:
        return self.catalog.name, self.name, self.branch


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


def place_of(manager: TableStore, path: list[str], metadata: Mapping[str, Any]) -> Place:
    return Place.of(manager.catalog, table_name(path, metadata, manager.namespace), metadata.get("branch"))


def is_incremental(metadata: Mapping[str, Any]) -> bool:
    return plain(metadata).get("incremental") not in (None, False)


def input_from(place: Place, metadata: Mapping[str, Any]) -> Input:
    return Input(
        place.table,
        where=_typed(metadata, "where", str | Expression, "a filter"),
        columns=names(metadata, "columns"),
        branch=_typed(metadata, "branch", str, "the name of a branch or tag"),
        snapshot_id=_typed(metadata, "snapshot_id", str | int, "a snapshot's id"),
        home_branch=place.branch,
    )


def output(place: Place, metadata: Mapping[str, Any], declared: Mapping[str, Any], given: Mapping[str, Any]) -> Output:
    """`metadata` is what `declared` and, at run time, `given` come to."""
    mode = _choice(metadata, "write_mode", MODES) if "write_mode" in metadata else None
    options = _upsert_options(declared) | _upsert_options(given)
    if (
        "write_mode" in given and "upsert_options" not in given and mode not in (UPSERT, MERGE)
    ):  # they wait for another run
        options = {}
    flags = {"update": "when_matched_update_all", "insert": "when_not_matched_insert_all"}
    schema_mode = _choice(metadata, "schema_update_mode", ("error", "update", "replace"))
    rules = [(c, not c.constraints.nullable) for c in getattr(metadata.get("dagster/column_schema"), "columns", ())]
    return output_from(
        place.catalog,
        place.name,
        mode=mode,
        on=names(options, "join_cols"),
        upsert={name: _typed(options, key, bool, "True or False") is not False for name, key in flags.items()}
        if options
        else None,
        match_outside=options.get("match_outside", "warn"),
        schema=metadata.get("table_schema"),
        hints=[ColumnHint(c.name, c.type, must, must and c.constraints.unique, c.description) for c, must in rules],
        partition_by=names(metadata, "partition_by"),
        sort_by=names(metadata, "sort_by"),
        table_properties=_typed(metadata, "table_properties", Mapping, "a dict"),
        alter_table=True,
        repartition=_choice(metadata, "partition_spec_update_mode", ("error", "update")) == "update",
        default_action=Overwrite(),
        branch=place.branch,
        on_rerun=_choice(metadata, "on_rerun", ON_RERUN),
        evolve_schema=schema_mode == "update",
        replace_schema=schema_mode == "replace",
        timezone=_typed(metadata, "timezone", str, "a name such as 'UTC'"),
        is_draft=place.resource.diverts_writes,
        protects_schema=place.resource.protect_schema,
    )


def _upsert_options(metadata: Mapping[str, Any]) -> dict[str, Any]:
    given = metadata.get("upsert_options")
    given = given.model_dump() if given is not None and hasattr(given, "model_dump") else given
    options = _typed({"upsert_options": given}, "upsert_options", Mapping, "a dict") or {}
    for key in options:
        require_choice("key of upsert_options", key, _UPSERT_OPTIONS)
    return dict(options)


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
