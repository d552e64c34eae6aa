"""Tables that others write, as observable source assets."""

from collections.abc import Iterator, Sequence
from typing import Any

import dagster as dg

from ..errors import InvalidArgument
from ..steps.versions import version_of
from . import reports
from .settings import Place
from .sources import identifier, resource_keys, sources_of


def observable_tables(specs: dg.AssetSpec | Sequence[dg.AssetSpec], *, name: str | None = None) -> dg.AssetsDefinition:
    """Declare tables that others write as observable source assets.

    An observation's data version is the last snapshot that changed rows, so a compaction does not change it.

    Args:
        specs: An `AssetSpec` for each table, without partitions.
        name: The name of the op that observes them.

    Raises:
        InvalidArgument: One is not an `AssetSpec`, or is partitioned.

    Example:
        >>> import dagster as dg
        >>> from iceberg_orchestrate.dagster import observable_tables
        >>> prices = observable_tables(dg.AssetSpec("prices", metadata={"schema": "raw"}))
    """
    sources = {source.spec.key: source for source in sources_of(specs) if source.spec}
    declared = [specs] if isinstance(specs, dg.AssetSpec) else list(specs)
    if not declared or not all(isinstance(spec, dg.AssetSpec) for spec in declared):
        raise InvalidArgument("observable_tables takes AssetSpecs, such as AssetSpec(['db', 'orders']). Give one.")
    for spec in declared:
        if spec.partitions_def:
            raise InvalidArgument(
                f"{spec.key.to_user_string()} is partitioned, and a table has one version for all its partitions. "
                "Use snapshot_sensor with report_materializations=True, which tells them apart."
            )

    @dg.multi_observable_source_asset(  # type: ignore[untyped-decorator]
        specs=declared,
        name=name or f"observe_{identifier(declared[0].key.to_user_string())}",
        can_subset=True,
        required_resource_keys=resource_keys(sources.values()),
    )
    def observe(context: dg.AssetExecutionContext) -> Iterator[dg.ObserveResult]:
        for key in sorted(context.selected_asset_keys):
            version, metadata = observed(sources[key].place(context.resources))
            yield dg.ObserveResult(asset_key=key, data_version=dg.DataVersion(version), metadata=metadata)

    definition: dg.AssetsDefinition = observe
    return definition


def observed(place: Place) -> tuple[str, dict[str, Any]]:
    """The table's data version, and metadata."""
    version = version_of(place.table, place.branch)
    newest, metadata = version.last_write, reports.standard_metadata(place.catalog.name, version)
    metadata |= reports.identity(place.name, place.branch, version.snapshot_id)
    if newest is None:
        return "empty", metadata
    if newest.committed_at:
        metadata[reports.LAST_UPDATED] = dg.MetadataValue.timestamp(newest.committed_at)
    return str(newest.snapshot_id), metadata
