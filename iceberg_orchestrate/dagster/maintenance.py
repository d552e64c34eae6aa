"""A job that maintains tables, its schedule, and checks that say whether they need it."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import dagster as dg

from ..errors import IcebergError, InvalidArgument, require_choice
from ..maintenance.policy import MaintenancePolicy
from ..run import Run, RunOn
from ..steps.maintenance import EXECUTORS, TableMaintenance, before_and_after, raise_if_failed
from . import internals
from .health_checks import FRESHNESS, HEALTH, checks_for, failed_evaluations, health_verdict
from .observation import observed
from .resources import IcebergCatalogResource
from .sources import Source, Tables, catalog_of, identifier, resource_keys, sources_of

Json = dict[str, Any]


def maintenance_definitions(
    tables: Tables = (),
    *,
    namespace: str | None = None,
    catalog: IcebergCatalogResource | str | None = None,
    policy: MaintenancePolicy | None = None,
    name: str = "iceberg_maintenance",
    cron_schedule: str = "0 3 * * *",
    execution_timezone: str | None = None,
    default_status: dg.DefaultScheduleStatus = dg.DefaultScheduleStatus.STOPPED,
    fresh_within: timedelta | None = None,
    run_on: RunOn = "local",
    max_units: int = 8,
    io_manager_key: str | None = None,
) -> dg.Definitions:
    """A job that compacts tables and expires their snapshots, its schedule, and a health check for each asset.

    Args:
        tables: Assets, or table names.
        namespace: Also maintain every table in and below this namespace, as listed at each run.
        catalog: Where table names are looked up: an `IcebergCatalogResource`, or the resource key of one or of an
            `IcebergIOManager`. By default, the default catalog.
        policy: Thresholds and retention. By default, `MaintenancePolicy()`.
        name: The job's name.
        cron_schedule: When it runs.
        execution_timezone: The schedule's time zone.
        default_status: Whether the schedule starts stopped or running.
        fresh_within: Adds a check that each asset was written within this time, and a schedule that runs it.
        run_on: "local" compacts in Dagster steps, and "ray" in Ray tasks.
        max_units: The most compaction steps for one table.
        io_manager_key: An IO manager that passes small values between the steps. Give one if they share no disk.

    Returns:
        Definitions to merge into yours, with `Definitions.merge`.

    Raises:
        InvalidArgument: There is nothing to maintain, or an argument has a value that cannot work.

    Example:
        >>> from iceberg_orchestrate.dagster import maintenance_definitions
        >>> maintenance = maintenance_definitions(namespace="shop", cron_schedule="0 4 * * *")
    """
    sources, policy = sources_of(tables, catalog), policy or MaintenancePolicy()
    require_choice("value for run_on", run_on, EXECUTORS)
    if not sources and not namespace:
        raise InvalidArgument("There is nothing to maintain. Give tables, assets or a namespace.")
    if not isinstance(policy, MaintenancePolicy):
        raise InvalidArgument(f"policy={policy!r:.80} is not a policy. Give a MaintenancePolicy.")
    if max_units < 1:
        raise InvalidArgument(f"max_units={max_units} is not a positive number. Give 1 or more.")
    checks = [checks_for(source, policy, fresh_within, name) for source in sources if source.spec]
    if fresh_within is not None and not (checks and isinstance(fresh_within, timedelta) and fresh_within > timedelta()):
        raise InvalidArgument(
            "fresh_within adds asset checks, so it needs assets among the tables, and a timedelta above zero. Give "
            "both, or leave it out."
        )

    store = io_manager_key or f"{name}_io_manager"  # the default IO manager may well be the Iceberg one
    job = _job(name, sources, namespace, catalog, policy, run_on, max_units, store)
    when: Json = {"execution_timezone": execution_timezone, "default_status": default_status}
    jobs: list[Any] = [job]
    schedules = [dg.ScheduleDefinition(job=job, cron_schedule=cron_schedule, **when)]
    if fresh_within:  # a table goes stale when nothing runs, so this check needs runs of its own
        keys = [key for check in checks for key in check.check_keys if key.name == FRESHNESS]
        jobs.append(dg.define_asset_job(f"{name}_freshness", dg.AssetSelection.checks(*keys)))
        cron = "0 * * * *" if fresh_within >= timedelta(hours=2) else "*/5 * * * *"
        schedules.append(dg.ScheduleDefinition(job=jobs[-1], cron_schedule=cron, **when))
    resources = {} if io_manager_key else {store: dg.FilesystemIOManager()}
    return dg.Definitions(jobs=jobs, schedules=schedules, asset_checks=checks, resources=resources)


def _job(
    name: str,
    sources: list[Source],
    namespace: str | None,
    catalog: IcebergCatalogResource | str | None,
    policy: MaintenancePolicy,
    run_on: str,
    max_units: int,
    store: str,
) -> dg.JobDefinition:
    """A table that cannot be planned or compacted fails in its own last step, so that it stops no other table."""
    by_label = {source.label: source for source in sources}
    needs = resource_keys(sources) | ({catalog} if isinstance(catalog, str) else set())

    def source_of(label: str) -> Source:
        return by_label.get(label) or Source(label, catalog=catalog)

    def stages(context: dg.OpExecutionContext, label: str, table: str) -> TableMaintenance:
        return TableMaintenance(table, lambda: source_of(label).place(context.resources).table, policy)

    def tables(context: dg.OpExecutionContext) -> dict[str, str]:
        """Each label's table. One that cannot be looked up stays in, and so fails in its own last step."""
        listed = (
            catalog_of(catalog, context.resources).load().list_tables(namespace, recursive=True) if namespace else []
        )
        found: dict[object, tuple[str, str]] = {}
        for label in [*by_label, *listed]:
            try:
                place = source_of(label).place(context.resources)
                if place.resource.diverts_writes:
                    context.log.info(f"{place.name} is left alone: writes go to the branch {place.branch!r}.")
                elif source_of(label).spec and not place.catalog.table_exists(place.name):
                    context.log.info(f"{place.name} does not exist yet.")
                else:
                    found.setdefault((place.catalog.name, place.name), (label, place.name))
            except IcebergError:
                found[label] = (label, label)
        return dict(found.values())

    @dg.op(
        name=f"{name}_plan",
        out={"labels": dg.Out(io_manager_key=store), "units": dg.DynamicOut(io_manager_key=store)},
        required_resource_keys=needs,
    )
    def plan(context: dg.OpExecutionContext) -> Iterator[Any]:
        """Finds the tables, and splits their compaction into units."""
        try:
            found = tables(context)
        except Exception as error:
            yield from failed_evaluations(sources, error, name)
            raise
        planned = []
        for key, label in _mapping_keys(list(found)).items():
            work = {"label": label, "table": found[label]}
            outcome = stages(context, **work).plan(max_units) if run_on == "local" else {"units": []}
            planned.append(work | {"key": key, "plan_error": outcome.get("error")})
            for number, unit in enumerate(outcome["units"], 1):
                yield dg.DynamicOutput(work | {"unit": unit}, f"{key}_{number}", "units")
        yield dg.Output(planned, "labels")

    @dg.op(name=f"{name}_compact", out=dg.Out(io_manager_key=store), required_resource_keys=needs)
    def compact(context: dg.OpExecutionContext, work: Any) -> Any:
        """Rewrites one unit's files, and commits nothing."""
        result = stages(context, work["label"], work["table"]).rewrite(work["unit"])
        if "error" in result:  # were this step to fail, Dagster would skip the last step of every table
            context.log.error(f"A part of {work['table']} was not compacted: {result['error']}")
        return {"label": work["label"], "result": result}

    @dg.op(name=f"{name}_gather", out=dg.DynamicOut(io_manager_key=store))
    def gather(labels: Any, done: Any) -> Iterator[Any]:
        """Sorts the rewritten files by table."""
        for work in labels:
            results = [each["result"] for each in done if each["label"] == work["label"]]
            yield dg.DynamicOutput(work | {"results": results}, work["key"])

    @dg.op(name=f"{name}_finish", out=dg.Out(dg.Nothing, io_manager_key=store), required_resource_keys=needs)
    def finish(context: dg.OpExecutionContext, work: Any) -> Iterator[Any]:
        """Commits a table's compaction, then does whatever else its health calls for."""
        source, table = source_of(work["label"]), stages(context, work["label"], work["table"])
        run = Run(context.run.run_id, orchestrator="dagster", job=name, step="maintain")
        try:
            report = table.finish(work["results"], run, plan_error=work["plan_error"], run_on=run_on)
            context.log.info(str(report))
            raise_if_failed(report)
            place, metadata = source.place(context.resources), before_and_after(report)
            if source.spec:
                tags = {internals.DATA_VERSION_TAG: observed(place)[0]}
                verdict = health_verdict(place.table.health(policy), policy, name)
                yield dg.AssetObservation(source.spec.key, "Table maintenance", metadata=metadata, tags=tags)
                yield dg.AssetCheckEvaluation(source.spec.key, HEALTH, **verdict)
        except Exception as error:
            yield from failed_evaluations([source], error, name)
            raise
        yield dg.Output(None, metadata={"table": place.name, **metadata})

    @dg.job(name=name, description="Compacts Iceberg tables, and expires their old snapshots.")
    def job() -> None:
        labels, units = plan.alias("plan")()
        done = units.map(compact.alias("compact")).collect()
        gather.alias("gather")(labels, done).map(finish.alias("finish"))

    return job


def _mapping_keys(labels: Sequence[str]) -> dict[str, str]:
    """Dagster allows few characters, so two tables may come out the same."""
    keys: dict[str, str] = {}
    for label in labels:
        key = identifier(label)
        while key in keys:
            key += "_"
        keys[key] = label
    return keys
