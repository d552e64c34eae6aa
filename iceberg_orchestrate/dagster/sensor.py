"""A sensor on the commits of Iceberg tables, whoever makes them."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import dagster as dg
import orjson

from ..consume.watcher import OPERATIONS, TableEvent
from ..errors import InvalidArgument, NoSuchTable, require_choice
from ..run import JOB, ORCHESTRATOR, Operation
from ..spec.expressions import Expression
from ..spec.filter_parser import as_expression
from ..spec.metadata import Snapshot
from ..spec.partitioning import as_list
from ..steps.versions import readable_branch, version_of
from . import internals, reports
from .changed_partitions import changed_keys, existing_keys, source_partitioning, target_keys
from .resources import IcebergCatalogResource
from .settings import Place
from .sources import Source, Tables, identifier, resource_keys, sources_of

_CURSOR_VERSION = 1
_MAX_PER_TICK = 200  # Dagster gives a tick a minute; the rest waits in the cursor
_WHOLE = ""  # stands for the partition key of something that has no partitions

# Why something has to run or be reported: the table, the snapshot as text, and the kind of reset, if any.
Cause = dict[str, Any]


@dataclass
class _Cursor:
    """Its JSON is a stored format. What is owed is kept here until its partition exists."""

    tables: dict[str, str] = field(default_factory=dict)  # each source's watcher cursor
    runs: dict[str, dict[str, Cause]] = field(default_factory=dict)  # by partition key, then by source
    materializations: dict[str, dict[str, Cause]] = field(default_factory=dict)  # by source, then by partition key
    version: int = _CURSOR_VERSION

    @staticmethod
    def parse(text: str | None) -> "_Cursor":
        try:
            cursor = _Cursor(**orjson.loads(text or "{}"))
            if cursor.version == _CURSOR_VERSION:
                return cursor
        except (ValueError, TypeError):
            pass
        raise InvalidArgument(f"{text!r:.100} is not a cursor that this version wrote. Reset the sensor's cursor.")


def snapshot_sensor(
    tables: Tables,
    job: Any = None,
    *,
    name: str | None = None,
    catalog: IcebergCatalogResource | str | None = None,
    partition_expr: str | Mapping[str, str] | None = None,
    report_materializations: bool = False,
    branch: str | None = None,
    operations: Sequence[Operation] = OPERATIONS,
    where: str | Expression | None = None,
    min_rows: int = 0,
    skip_existing: bool = False,
    minimum_interval_seconds: int = 30,
    default_status: dg.DefaultSensorStatus = dg.DefaultSensorStatus.STOPPED,
) -> dg.SensorDefinition:
    """A sensor that runs a job when a table's rows change, whoever wrote them.

    Maintenance starts no run, nor do the job's own writes. A partitioned job runs once for each changed partition.

    Args:
        tables: One or more assets or table names.
        job: The job to run, or its name.
        name: The sensor's name. By default it is made from the job's, or the first table's.
        catalog: Where table names are looked up: an `IcebergCatalogResource`, or the resource key of one or of an
            `IcebergIOManager`. By default, the default catalog.
        partition_expr: The watched table's column behind the job's partitions, or one for each dimension.
        report_materializations: Record the commits as materializations of the external assets among `tables`.
        branch: The branch to watch. By default the asset's, or main.
        operations: The snapshot operations that count, of "append", "overwrite" and "delete".
        where: Count only commits whose files may hold rows that pass this filter.
        min_rows: Wait until this many rows have been added or updated.
        skip_existing: Let the first tick ignore what the tables already hold.
        minimum_interval_seconds: The time between ticks.
        default_status: Whether the sensor starts stopped or running.

    Raises:
        InvalidArgument: There is no table, or neither `job` nor `report_materializations`, or an operation is unknown.

    Example:
        >>> from iceberg_orchestrate.dagster import snapshot_sensor
        >>> sensor = snapshot_sensor("shop.orders", job="revenue_job")
    """
    sources = sources_of(tables, catalog)
    _validate(sources, job, report_materializations, operations, where)
    job_name = job if job is None or isinstance(job, str) else job.name
    labels = ", ".join(source.label for source in sources)

    def is_own_write(snapshot: Snapshot) -> bool:
        """A job that writes a watched table would otherwise start itself for ever."""
        return bool(job_name) and (snapshot.summary.get(ORCHESTRATOR), snapshot.summary.get(JOB)) == (
            "dagster",
            job_name,
        )

    def evaluate(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        cursor, places, missing = _Cursor.parse(context.cursor), {}, []
        resolved = context.repository_def.get_job(job_name) if context.repository_def and job_name else job
        partitions = getattr(resolved, "partitions_def", None)
        for source in sources:
            place = source.place(context.resources)
            place = places[source.label] = Place.of(place.resource, place.name, branch) if branch else place
            watched = readable_branch(place.table, place.branch) if place.resource.diverts_writes else place.branch
            watcher = place.table.watcher(branch=watched, operations=operations, where=where, min_rows=min_rows)
            watcher = replace(watcher, ignore=is_own_write)
            poll = watcher.poll(cursor.tables.get(source.label) or (watcher.cursor_now() if skip_existing else None))
            cursor.tables[source.label] = poll.cursor
            if (event := poll.event) is None:
                exists = place.catalog.table_exists(place.name)
                missing += [] if exists else [f"{place.name} is not in the catalog {place.catalog.name!r} yet."]
                continue
            if job_name:
                keys: Mapping[str, int | None] = {_WHOLE: event.snapshot_id}
                if partitions:
                    keys = target_keys(context, event, source, job_name, partitions, partition_expr)
                for key, snapshot_id in keys.items():
                    cursor.runs.setdefault(key, {})[source.label] = _cause(event, snapshot_id)
            if report_materializations and source.spec and _is_external(context, source.spec):
                keys = {_WHOLE: event.snapshot_id}
                if source.spec.partitions_def:
                    keys = changed_keys(context, event, source_partitioning(source.spec))
                causes = {key: _cause(event, snapshot_id) for key, snapshot_id in keys.items()}
                cursor.materializations.setdefault(source.label, {}).update(causes)
        requests = [_run_request(key, causes) for key, causes in _take_due(context, cursor.runs, partitions)]
        events = [
            event
            for source in sources
            if source.spec and source.label in cursor.materializations
            for event in _materializations(
                context, source.spec, places[source.label], cursor.materializations[source.label]
            )
        ]
        reason = [f"Reported {len(events)} materializations." if events else f"No new rows in {labels}.", *missing]
        reason += [f"Waiting for {len(cursor.runs)} changed partition(s) to exist."] if cursor.runs else []
        return dg.SensorResult(
            run_requests=requests,
            skip_reason=None if requests else " ".join(reason),
            asset_events=list(events),
            cursor=orjson.dumps(asdict(cursor)).decode(),
        )

    return dg.SensorDefinition(
        name=name or f"{identifier(job_name or sources[0].label)}_snapshot_sensor",
        evaluation_fn=evaluate,
        job=None if isinstance(job, str) else job,
        job_name=job if isinstance(job, str) else None,
        required_resource_keys=resource_keys(sources),
        minimum_interval_seconds=minimum_interval_seconds,
        default_status=default_status,
        description=f"Watches {labels} for commits that change rows.",
    )


def _validate(sources: list[Source], job: Any, report: bool, operations: Sequence[str], where: Any) -> None:
    """Mistakes should show when the definitions load, not at the first commit."""
    if not sources:
        raise InvalidArgument("snapshot_sensor has no table to watch. Give a name, an asset, or a list of those.")
    if job is None and not report:
        raise InvalidArgument("This sensor would do nothing. Give it a job, or report_materializations=True.")
    if job is not None and not isinstance(job, str) and not hasattr(job, "name"):
        raise InvalidArgument(f"{job!r:.80} is not a job. Make one with define_asset_job.")
    if report and not any(source.spec for source in sources):
        raise InvalidArgument("Only an asset can have materializations. Give an AssetSpec in place of the name.")
    for operation in as_list(operations):
        require_choice("operation to watch", operation, OPERATIONS)
    as_expression(where)


def _is_external(context: dg.SensorEvaluationContext, spec: dg.AssetSpec) -> bool:
    """An asset that Dagster materializes reports for itself."""
    known = context.repository_def.assets_defs_by_key.get(spec.key) if context.repository_def else None
    return known is None or not known.is_materializable


def _cause(event: TableEvent, snapshot_id: int | None) -> Cause:
    # The event's key, had the poll ended at this snapshot: a repeated tick that sees more gives the same run key.
    key = event.key.replace(f"/{event.snapshot_id}/", f"/{snapshot_id}/")
    return {"table": event.table, "snapshot_id": str(snapshot_id or ""), "reset": event.reset, "key": key}


def _take_due(
    context: dg.SensorEvaluationContext, owed: dict[str, Any], partitions: internals.Partitions | None
) -> list[tuple[str, Any]]:
    due = list(owed) if partitions is None else existing_keys(context, partitions, sorted(owed.keys() - {_WHOLE}))
    return [(key, owed.pop(key)) for key in due[:_MAX_PER_TICK]]


def _run_request(partition_key: str, causes: Mapping[str, Cause]) -> dg.RunRequest:
    identity = orjson.dumps([partition_key, sorted(cause["key"] for cause in causes.values())])
    fields = {reports.TABLE: "table", reports.SNAPSHOT_ID: "snapshot_id", "iceberg/reset": "reset"}
    tags = {tag: ",".join(cause[name] or "" for cause in causes.values()) for tag, name in fields.items()}
    return dg.RunRequest(
        run_key=hashlib.sha256(identity).hexdigest()[:32],
        partition_key=partition_key or None,
        tags={tag: value for tag, value in tags.items() if value.strip(",")},
    )


def _materializations(
    context: dg.SensorEvaluationContext, spec: dg.AssetSpec, place: Place, owed: dict[str, Cause]
) -> Iterator[dg.AssetMaterialization]:
    for key, cause in _take_due(context, owed, spec.partitions_def):
        version = cause["snapshot_id"] or "empty"
        # Dagster stores asset events before the cursor, so a tick that is repeated after a crash finds its own.
        same = dg.AssetRecordsFilter(spec.key, asset_partitions=[key] if key else None)
        latest = [r.asset_materialization for r in context.instance.fetch_materializations(same, limit=1).records]
        if latest and latest[0] and (latest[0].tags or {}).get(internals.DATA_VERSION_TAG) == version:
            continue
        snapshot_id = int(cause["snapshot_id"]) if cause["snapshot_id"] else None
        metadata = reports.identity(place.name, place.branch, snapshot_id) | (
            {"iceberg/reset": cause["reset"]} if cause["reset"] else {}
        )
        with contextlib.suppress(NoSuchTable):
            metadata |= reports.standard_metadata(
                place.catalog.name, version_of(place.table, place.branch, snapshot_id)
            )
        tags = {internals.DATA_VERSION_TAG: version}
        yield dg.AssetMaterialization(spec.key, metadata=metadata, partition=key or None, tags=tags)
