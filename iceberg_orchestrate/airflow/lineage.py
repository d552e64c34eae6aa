"""OpenLineage datasets. A table is named by its location, as Spark names it, with its catalog name as a symlink."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from ..spec.types import Field
    from ..steps.result import StepResult
    from ..steps.versions import TableVersion


def operator_lineage(conn_id: str, results: Sequence[StepResult], exported: Sequence[TableVersion] = ()) -> Any:
    from airflow.providers.openlineage.extractors import OperatorLineage
    from openlineage.client.event_v2 import InputDataset, OutputDataset
    from openlineage.client.facet_v2 import output_statistics_output_dataset as statistics

    outputs = []
    for result, version in ((done.result, done.version) for done in results if done.version):
        counts = statistics.OutputStatisticsOutputDatasetFacet(
            rowCount=result.added_rows + result.updated_rows, size=result.added_bytes, fileCount=result.added_files
        )
        outputs.append(OutputDataset(**_dataset(conn_id, version), outputFacets={"outputStatistics": counts}))
    read = results[0].inputs.values() if results else exported
    return OperatorLineage(inputs=[InputDataset(**_dataset(conn_id, version)) for version in read], outputs=outputs)


def query_lineage(conn_id: str, results: Sequence[StepResult], query: str) -> Any:
    """With the query, and the columns that each of the table's is made from."""
    from openlineage.client.facet_v2 import column_lineage_dataset as columns
    from openlineage.client.facet_v2 import sql_job

    from ..sql.lineage import column_sources

    lineage = operator_lineage(conn_id, results)
    lineage.job_facets["sql"] = sql_job.SQLJobFacet(query=query)
    for output, done in zip(lineage.outputs, results, strict=False):
        datasets = dict(zip(done.inputs, lineage.inputs, strict=True))
        known = {name: [field.name for field in version.fields] for name, version in done.inputs.items()}
        fields = {
            name: columns.Fields([columns.InputField(datasets[t].namespace, datasets[t].name, c) for t, c in sources])
            for name, sources in column_sources(query, known).items()
        }
        output.facets["columnLineage"] = columns.ColumnLineageDatasetFacet(fields)
    return lineage


def _dataset(conn_id: str, table: TableVersion) -> dict[str, Any]:
    from openlineage.client.facet_v2 import dataset_version_dataset, schema_dataset, symlinks_dataset

    from ..spec.types import children

    def column(field: Field) -> Any:
        inner = [column(child) for child in children(field.type)]
        kind = type(field.type).__name__.lower() if inner else str(field.type)
        return schema_dataset.SchemaDatasetFacetFields(
            name=field.name, type=kind, description=field.extras.get("doc"), fields=inner
        )

    alias = symlinks_dataset.Identifier(namespace=f"iceberg://{conn_id}", name=table.name, type="TABLE")
    facets = {
        "schema": schema_dataset.SchemaDatasetFacet(fields=[column(field) for field in table.fields]),
        "symlinks": symlinks_dataset.SymlinksDatasetFacet(identifiers=[alias]),
    }
    if table.snapshot_id:
        facets["version"] = dataset_version_dataset.DatasetVersionDatasetFacet(datasetVersion=str(table.snapshot_id))
    url = urlsplit(table.location)
    if url.scheme in ("", "file"):
        return {"namespace": "file", "name": url.path, "facets": facets}
    scheme = "s3" if url.scheme in ("s3a", "s3n") else url.scheme
    return {"namespace": f"{scheme}://{url.netloc}", "name": url.path.strip("/"), "facets": facets}
