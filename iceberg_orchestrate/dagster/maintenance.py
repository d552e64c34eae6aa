"""A job that maintains tables, its schedule, and checks that say whether they need it."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import dagster as dg

from ..errors import InvalidArgument, require_choice
from ..maintenance.policy import MaintenancePolicy
from ..maintenance.results import Figures, MaintenanceResult
from ..run import Run
from ..steps.executors import EXECUTORS, executor_named
from . import internals
from .health_checks import FRESHNESS, HEALTH, checks_for, health_verdict
from .observation import observed
from .resources import IcebergCatalogResource
from .settings import Place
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
    run_on: str = "local",
    max_units: int = 8,
    io_manager_key: str | None = None,
) -> dg.Definitions:
    """Definitions to merge into yours, for tables by name, for assets, and for all tables in and below a namespace.

    Each table's compaction is spread over at most `max_units` steps, or over Ray tasks with `run_on="ray"`.
    The steps pass small values through files; give `io_manager_key` if they do not share a disk.
    """
    sources, policy = sources_of(tables, catalog), policy or MaintenancePolicy()
    require_choice("value for run_on", run_on, EXECUTORS)
    if not sources and not namespace:
        raise InvalidArgument("There is nothing to maintain. Give tables, assets or a namespace.")
    if not isinstance(policy, MaintenancePolicy):
        raise InvalidArgument(f"policy={policy!r:.80} is not a policy. Give a MaintenancePolicy.")
    if max_units < 1:
        raise InvalidArgument(f"max_units={max_units} lets no step run. Give 1 or more.")
    checks = [checks_for(source, policy, fresh_within) for source in sources if source.spec]
    if fresh_within is not None and not (checks and isinstance(fresh_within, timedelta) and fresh_within > timedelta()):
        raise InvalidArgument("fresh_within makes asset checks. Give assets to maintain, and a timedelta above zero.")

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

    def places(context: dg.OpExecutionContext) -> dict[str, Place]:
        listed = (
            catalog_of(catalog, context.resources).load().list_tables(namespace, recursive=True) if namespace else []
        )
        found: dict[tuple[str, str], tuple[str, Place]] = {}
        for label in [*by_label, *listed]:
            place = source_of(label).place(context.resources)
            if place.resource.diverts_writes:
                context.log.info(f"{place.name} is left alone: writes go to the branch {place.branch!r}.")
            elif source_of(label).spec and not place.catalog.table_exists(place.name):
                context.log.info(f"{place.name} does not exist yet.")
            else:
                found.setdefault((place.catalog.name, place.name), (label, place))
        return dict(found.values())

    @dg.op(
        name=f"{name}_plan",
        out={"labels": dg.Out(io_manager_key=store), "units": dg.DynamicOut(io_manager_key=store)},
        required_resource_keys=needs,
    )
    def plan(context: dg.OpExecutionContext) -> Iterator[Any]:
        """Finds the tables, and splits their compaction into units."""
        found = places(context)
        yield dg.Output(list(found), "labels")
        for key, label in _mapping_keys(list(found)).items() if run_on == "local" else ():
            try:
                units = found[label].table.plan_compaction(policy, max_units=max_units)
            except Exception as error:
                context.log.error(f"The compaction of {found[label].name} could not be planned: {error}")
                continue
            for number, unit in enumerate(units, 1):
                yield dg.DynamicOutput({"label": label, "unit": unit}, f"{key}_{number}", "units")

    @dg.op(name=f"{name}_compact", out=dg.Out(io_manager_key=store), required_resource_keys=needs)
    def compact(context: dg.OpExecutionContext, work: Any) -> Any:
        """Rewrites one unit's files, and commits nothing."""
        place = source_of(work["label"]).place(context.resources)
        try:
            return {"label": work["label"], "result": place.table.run_compaction(work["unit"])}
        except Exception as error:
            context.log.error(f"A part of {place.name} was not compacted, and will be tried once more: {error}")
            return {"label": None}

    @dg.op(name=f"{name}_gather", out=dg.DynamicOut(io_manager_key=store))
    def gather(labels: Any, done: Any) -> Iterator[Any]:
        """Sorts the rewritten files by table."""
        for key, label in _mapping_keys(labels).items():
            results = [each["result"] for each in done if each["label"] == label]
            yield dg.DynamicOutput({"label": label, "results": results}, key)

    @dg.op(name=f"{name}_finish", out=dg.Out(dg.Nothing, io_manager_key=store), required_resource_keys=needs)
    def finish(context: dg.OpExecutionContext, work: Any) -> Iterator[Any]:
        """Commits a table's compaction, then does whatever else its health calls for."""
        source = source_of(work["label"])
        place = source.place(context.resources)
        run = Run(context.run.run_id, orchestrator="dagster", job=name, step="maintain")
        actions = [place.table.commit_compaction(work["results"], run=run)] if work["results"] else []
        report = place.table.maintain(policy, executor=executor_named(run_on), run=run)
        actions += report.actions
        health = place.table.health(policy)
        metadata = _before_and_after(actions[0].before if actions else health.figures, health.figures, actions)
        context.log.info("\n".join(map(str, actions)) or f"{place.name}: nothing to do")
        if source.spec:
            tags = {internals.DATA_VERSION_TAG: observed(place)[0]}
            yield dg.AssetObservation(source.spec.key, "Table maintenance", metadata=metadata, tags=tags)
            yield dg.AssetCheckEvaluation(source.spec.key, HEALTH, **health_verdict(health))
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


def _before_and_after(before: Figures, after: Figures, actions: Sequence[MaintenanceResult]) -> Json:
    metadata: Json = {"summary": "; ".join(str(a).removeprefix(f"{a.table}: ") for a in actions) or "nothing to do"}
    for figure in ("data_files", "delete_files", "size_bytes", "manifests", "snapshots"):
        metadata |= {f"{figure}_before": asdict(before)[figure], f"{figure}_after": asdict(after)[figure]}
    return metadata | {"deleted_bytes": sum(action.deleted_bytes for action in actions)}
