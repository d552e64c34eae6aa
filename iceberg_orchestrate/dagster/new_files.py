"""A sensor on the files that a table has not loaded."""

import hashlib
from typing import Any

import dagster as dg

from ..errors import InvalidArgument
from ..ingest.new_files import NewFiles
from ..steps.arrivals import waiting_files
from . import reports
from .resources import IcebergCatalogResource
from .settings import Place
from .sources import TableOrAsset, identifier, resource_keys, sources_of

# A stored format. The sensor finds its own runs, and the files that each was for, by these tags.
_SENSOR = "iceberg/new_files_sensor"
_FILES = "iceberg/new_files_key"


def new_files_sensor(
    files: NewFiles,
    table: TableOrAsset,
    job: Any,
    *,
    name: str | None = None,
    catalog: IcebergCatalogResource | str | None = None,
    branch: str | None = None,
    minimum_interval_seconds: int = 30,
    default_status: dg.DefaultSensorStatus = dg.DefaultSensorStatus.STOPPED,
) -> dg.SensorDefinition:
    """A sensor that runs a job when there are files that a table has not loaded.

    It requests one run at a time. After a failed run, it waits until a file arrives, changes or goes.

    Args:
        files: The same `NewFiles` that the job loads.
        table: The asset that returns `files`, or its table's name.
        job: The job to run, or its name.
        name: The sensor's name. By default it is made from the job's.
        catalog: Where table names are looked up: an `IcebergCatalogResource`, or the resource key of one or of an
            `IcebergIOManager`. By default, the default catalog.
        branch: The branch that the files are loaded into. By default, the asset's.
        minimum_interval_seconds: The time between ticks.
        default_status: Whether the sensor starts stopped or running.

    Raises:
        InvalidArgument: `files` is no `NewFiles`, `table` is not one table, or the asset is partitioned.

    Example:
        >>> import dagster as dg
        >>> from iceberg_orchestrate import NewFiles
        >>> from iceberg_orchestrate.dagster import new_files_sensor
        >>> files = NewFiles("landing/*.csv")
        >>> @dg.asset
        ... def clicks():
        ...     return files
        >>> sensor = new_files_sensor(files, clicks, dg.define_asset_job("load_clicks", [clicks]))
    """
    sources = sources_of(table, catalog)
    if not isinstance(files, NewFiles):
        raise InvalidArgument(
            f"new_files_sensor needs a NewFiles, not a {type(files).__name__}. Give the asset's NewFiles(...)."
        )
    if len(sources) != 1:
        raise InvalidArgument("new_files_sensor watches one table. Of a multi-asset, give one of its specs.")
    if not isinstance(job, str) and not hasattr(job, "name"):
        raise InvalidArgument(f"{job!r:.80} is not a job. Make one with define_asset_job.")
    (source,) = sources
    _require_unpartitioned(source.spec)
    job_name = job if isinstance(job, str) else job.name
    sensor_name = name or f"{identifier(job_name)}_new_files_sensor"

    def evaluate(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        _require_unpartitioned(context.repository_def.get_job(job_name) if context.repository_def else job)
        place = source.place(context.resources)
        place = Place.of(place.resource, place.name, branch) if branch else place
        tags = {_SENSOR: sensor_name, reports.TABLE: place.name, reports.BRANCH: place.branch}
        # Asked before the files are listed, so that those which a run loads meanwhile start no other.
        last = next(iter(context.instance.get_runs(dg.RunsFilter(job_name=job_name, tags=tags), limit=1)), None)
        if last and not last.is_finished:
            return dg.SensorResult(skip_reason=f"Run {last.run_id} is still going.")
        if (waiting := waiting_files(files, place.table, place.branch)) is None:
            # The cursor names a run whose files no longer wait. If they come back, they are new again.
            return dg.SensorResult(skip_reason=f"No new file for {place.name}.", cursor=last.run_id if last else None)
        if last and last.tags.get(_FILES) == waiting.key and context.cursor != last.run_id:
            return dg.SensorResult(skip_reason=_left_by(last, waiting.files))
        # Dagster starts one run for a run key, ever. So a repeated tick has the same, and a later arrival has not.
        run_key = hashlib.sha256(f"{waiting.key}/{last.run_id if last else ''}".encode()).hexdigest()[:32]
        return dg.SensorResult([dg.RunRequest(run_key, tags=tags | {_FILES: waiting.key})])

    return dg.SensorDefinition(
        name=sensor_name,
        evaluation_fn=evaluate,
        job=None if isinstance(job, str) else job,
        job_name=job if isinstance(job, str) else None,
        required_resource_keys=resource_keys(sources),
        minimum_interval_seconds=minimum_interval_seconds,
        default_status=default_status,
        description=f"Watches for files that {source.label} has not loaded.",
    )


def _require_unpartitioned(definition: Any) -> None:
    if getattr(definition, "partitions_def", None):
        raise InvalidArgument(
            "A new file does not tell which partition to run. Load the files into an asset without partitions, and "
            "start the partitioned job with snapshot_sensor."
        )


def _left_by(run: dg.DagsterRun, files: tuple[str, ...]) -> str:
    step = (
        "Check that the job loads the same NewFiles into this table and branch."
        if run.is_success
        else "Correct the files, or re-execute the run."
    )
    return f"Run {run.run_id} did not load {len(files):,} file(s), such as {files[0]}, and nothing has changed. {step}"
