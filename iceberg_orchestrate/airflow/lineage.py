"""OpenLineage datasets. A table is named by its location, as Spark names it, with its catalog name as a symlink."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ..errors import IcebergError

if TYPE_CHECKING:
    from ..api.table import Table
    from ..spec.types import Field


@dataclass(frozen=True)
class TableVersion:
    """Taken while the task runs, so that reporting it needs no call to the catalog."""

    conn_id: str
    name: str
    location: str
    fields: tuple[Field, ...]
    snapshot_id: str | None

    @staticmethod
    def of(conn_id: str, table: Table, snapshot_id: object) -> TableVersion | None:
        try:
            metadata = table._handle.load().metadata
        except IcebergError:  # the write is committed, so its report must not fail it
            return None
        version = None if snapshot_id is None else str(snapshot_id)
        return TableVersion(conn_id, table.name, metadata.location, metadata.schema.fields, version)


def operator_lineage(read: TableVersion | None, written: TableVersion | None, outcome: Mapping[str, Any]) -> Any:
    from airflow.providers.openlineage.extractors import OperatorLineage
    from openlineage.client.event_v2 import InputDataset, OutputDataset
    from openlineage.client.facet_v2 import output_statistics_output_dataset as statistics

    outputs = []
    if written:
        counts = statistics.OutputStatisticsOutputDatasetFacet(
            rowCount=outcome["added_rows"] + outcome["updated_rows"],
            size=outcome["added_bytes"],
            fileCount=outcome["added_files"],
        )
        outputs.append(OutputDataset(**_dataset(written), outputFacets={"outputStatistics": counts}))
    inputs = [InputDataset(**_dataset(read))] if read else []
    return OperatorLineage(inputs=inputs, outputs=outputs)


def _dataset(table: TableVersion) -> dict[str, Any]:
    from openlineage.client.facet_v2 import dataset_version_dataset, schema_dataset, symlinks_dataset

    from ..spec.types import children

    def column(field: Field) -> Any:
        inner = [column(child) for child in children(field.type)]
        kind = type(field.type).__name__.lower() if inner else str(field.type)
        return schema_dataset.SchemaDatasetFacetFields(name=field.name, type=kind, fields=inner)

    alias = symlinks_dataset.Identifier(namespace=f"iceberg://{table.conn_id}", name=table.name, type="TABLE")
    facets = {
        "schema": schema_dataset.SchemaDatasetFacet(fields=[column(field) for field in table.fields]),
        "symlinks": symlinks_dataset.SymlinksDatasetFacet(identifiers=[alias]),
    }
    if table.snapshot_id:
        facets["version"] = dataset_version_dataset.DatasetVersionDatasetFacet(datasetVersion=table.snapshot_id)
    url = urlsplit(table.location)
    if url.scheme in ("", "file"):
        return {"namespace": "file", "name": url.path, "facets": facets}
    scheme = "s3" if url.scheme in ("s3a", "s3n") else url.scheme
    return {"namespace": f"{scheme}://{url.netloc}", "name": url.path.strip("/"), "facets": facets}
