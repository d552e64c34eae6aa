"""The IO manager. It finds the table behind an input or output, and hands over."""

from collections.abc import Mapping
from typing import Any

import dagster as dg
from pydantic import Field

from ..errors import InvalidArgument, NoSuchTable
from . import inputs, internals, outputs, settings
from .partitions import partitions_of
from .resources import IcebergCatalogResource, require_known_fields
from .runs import output_name
from .settings import Place


class IcebergIOManager(dg.ConfigurableIOManager):
    """Stores each output as one snapshot of an Iceberg table, once, and loads inputs by their type annotation."""

    catalog: IcebergCatalogResource = Field(default_factory=IcebergCatalogResource)
    namespace: str | None = Field(default=None, description="By default an asset key's last prefix, or 'public'.")
    preview_rows: int = Field(default=5, description="How many rows a materialization shows. 0 shows none.")
    webserver_url: str | None = Field(default=None, description="With it, each snapshot links to its run.")

    def __init__(self, **fields: Any) -> None:
        require_known_fields(type(self).__name__, fields, type(self).model_fields)
        super().__init__(**{"catalog": IcebergCatalogResource(), **fields})

    def handle_output(self, context: dg.OutputContext, obj: object) -> None:
        outputs.store(context, _output_place(self, context), obj, self.preview_rows, self.webserver_url)

    def load_input(self, context: dg.InputContext) -> Any:
        metadata, upstream = settings.plain(context.definition_metadata), context.upstream_output
        for message in settings.near_misses(metadata):
            internals.warn(context, message)
        declared = settings.plain(upstream.definition_metadata) if upstream else metadata
        if context.has_asset_key:
            source = place_of(self, list(context.asset_key.path), declared)
        else:
            source = place_of(self, [upstream.name if upstream else context.name], declared)
        step = internals.Step.of(context)
        try:
            if step is None or metadata.get("incremental") in (None, False):
                return inputs.load(context, source, declared)
            manager, output = _only_output(step)
            return inputs.load_new(context, step, source, _output_place(manager, output), output_name(output))
        except NoSuchTable:
            raise NoSuchTable(
                f"This input is the table {source.name!r}, which the catalog {source.catalog.name!r} does not have. "
                "Materialize its asset first. If others write it, check the asset's metadata 'schema' and 'table'."
            ) from None


def place_of(manager: IcebergIOManager, path: list[str], metadata: Mapping[str, Any]) -> Place:
    return Place.of(manager.catalog, settings.table_name(path, metadata, manager.namespace), metadata.get("branch"))


def _output_place(manager: IcebergIOManager, context: dg.OutputContext) -> Place:
    path = list(context.asset_key.path) if context.has_asset_key else [context.name]
    return place_of(manager, path, settings.plain(context.definition_metadata))


def _only_output(step: internals.Step) -> tuple[IcebergIOManager, dg.OutputContext]:
    if step.has_dynamic_output:  # the first of its commits would mark the whole input as consumed
        raise InvalidArgument("A step with an incremental input cannot have a dynamic output. Give it exactly one.")
    found = [(manager, output) for manager, output in step.outputs() if isinstance(manager, IcebergIOManager)]
    if len(found) != 1:
        raise InvalidArgument(
            f"An incremental input keeps its place in the step's Iceberg output, and this step has {len(found)}. "
            "Give it exactly one."
        )
    manager, output = found[0]
    if partitions_of(output, settings.plain(output.definition_metadata)):
        raise InvalidArgument(
            f"{output_name(output)} is partitioned, so its runs cannot share one place in an incremental input. "
            "Drop either its partitions or 'incremental'."
        )
    return manager, output
