"""The Dagster Component, by which a defs.yaml sets up the catalog, sensors and maintenance."""

from dataclasses import fields
from datetime import timedelta
from typing import Any

import dagster as dg
from pydantic import Field, TypeAdapter, ValidationError

from ..consume.watcher import OPERATIONS
from ..errors import InvalidArgument, require_choice
from ..maintenance.policy import MaintenancePolicy
from ..run import Operation, RunOn
from .io_manager import IcebergIOManager
from .maintenance import maintenance_definitions
from .resources import IcebergCatalogResource
from .sensor import snapshot_sensor
from .sources import TableOrAsset


class Catalog(dg.Model, dg.Resolvable):
    name: str | None = None
    properties: dict[str, str] = Field(default={}, description="PyIceberg's catalog properties.")
    branch: str | None = Field(default=None, description="Every write goes to this branch.")
    protect_schema: bool = False


class Sensor(dg.Model, dg.Resolvable):
    name: str
    tables: list[str] = Field(description="Names of tables, or keys of this component's sources.")
    job: str | None = Field(default=None, description="The name of the job to run.")
    selection: str | None = Field(default=None, description="The assets to materialize, in place of a job.")
    partition_expr: str | dict[str, str] | None = None
    report_materializations: bool = False
    branch: str | None = None
    operations: list[Operation | str] = Field(default=list(OPERATIONS))  # or templates
    where: str | None = None
    min_rows: int = 0
    skip_existing: bool = False
    minimum_interval_seconds: int = 30
    running: bool = Field(default=False, description="Whether it is on from the start.")


class Maintenance(dg.Model, dg.Resolvable):
    name: str = "iceberg_maintenance"
    tables: list[str] = Field(default=[], description="Names of tables, or keys of this component's sources.")
    namespace: str | None = None
    policy: dict[str, Any] = Field(default={}, description="The fields of MaintenancePolicy. An age is like '7 days'.")
    cron_schedule: str = "0 3 * * *"
    execution_timezone: str | None = None
    fresh_within: str | None = Field(default=None, description="An age, such as '2 days' or 'PT6H'.")
    run_on: RunOn | str = "local"  # or a template
    max_units: int = 8
    io_manager_key: str | None = None
    running: bool = Field(default=False, description="Whether the schedule is on from the start.")


class IcebergComponent(dg.Component, dg.Model, dg.Resolvable):
    """An Iceberg catalog with its IO manager, the tables that others write, sensors on them, and maintenance.

    Use it in a `defs.yaml`, as `type: iceberg_orchestrate.dagster.IcebergComponent`.

    Args:
        catalog: The arguments of `IcebergCatalogResource`.
        namespace: The namespace of the assets' tables. By default an asset key's last prefix, or "public".
        io_manager_key: The resource key that the IO manager gets.
        preview_rows: How many rows a materialization shows. 0 shows none.
        webserver_url: The address of Dagster's UI. With it, each snapshot links to its run.
        sources: Tables that others write, as asset specs.
        sensors: For each sensor, the arguments of `snapshot_sensor`. An asset `selection` may take the place of `job`,
            and `running` takes that of `default_status`.
        maintenance: The arguments of `maintenance_definitions`, with `running` in place of `default_status`.
    """

    catalog: Catalog | None = None
    namespace: str | None = None
    io_manager_key: str = "io_manager"
    preview_rows: int = 5
    webserver_url: str | None = None
    sources: list[dg.ResolvedAssetSpec] = Field(default=[], description="Tables that others write, as assets.")
    sensors: list[Sensor] = Field(default=[])
    maintenance: Maintenance | None = None

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        """Build the IO manager, assets, sensors and maintenance. Dagster calls it.

        Args:
            context: Dagster's load context.
        """
        manager = IcebergIOManager(
            catalog=IcebergCatalogResource(**(self.catalog or Catalog()).model_dump()),
            namespace=self.namespace,
            preview_rows=self.preview_rows,
            webserver_url=self.webserver_url,
        )
        specs = {spec.key.to_user_string(): spec.with_io_manager_key(self.io_manager_key) for spec in self.sources}

        def tables(names: list[str]) -> list[TableOrAsset]:
            return [specs.get(name, name) for name in names]

        own = dg.Definitions(
            assets=list(specs.values()),
            sensors=[_sensor(each, tables(each.tables), self.io_manager_key) for each in self.sensors],
            resources={self.io_manager_key: manager},
        )
        if self.maintenance is None:
            return own
        upkeep = _maintenance(self.maintenance, tables(self.maintenance.tables), self.io_manager_key)
        return dg.Definitions.merge(own, upkeep)


def _sensor(given: Sensor, tables: list[TableOrAsset], catalog: str) -> dg.SensorDefinition:
    if given.job and given.selection:
        raise InvalidArgument(f"The sensor {given.name} has both a job and a selection. Keep one.")
    return snapshot_sensor(
        tables,
        dg.define_asset_job(f"{given.name}_job", given.selection) if given.selection else given.job,
        catalog=catalog,
        default_status=dg.DefaultSensorStatus.RUNNING if given.running else dg.DefaultSensorStatus.STOPPED,
        **given.model_dump(exclude={"tables", "job", "selection", "running"}),
    )


def _maintenance(given: Maintenance, tables: list[TableOrAsset], catalog: str) -> dg.Definitions:
    for key in given.policy:
        require_choice("field of a maintenance policy", key, [field.name for field in fields(MaintenancePolicy)])
    return maintenance_definitions(
        tables,
        catalog=catalog,
        policy=_parsed(MaintenancePolicy, given.policy),
        fresh_within=None if given.fresh_within is None else _parsed(timedelta, given.fresh_within),
        default_status=dg.DefaultScheduleStatus.RUNNING if given.running else dg.DefaultScheduleStatus.STOPPED,
        **given.model_dump(exclude={"tables", "policy", "fresh_within", "running"}),
    )


def _parsed(kind: Any, value: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InvalidArgument(
            f"The maintenance setting {problem['input']!r} cannot be used: {problem['msg']}. "
            "An age is written like '7 days' or 'PT6H'."
        ) from None
