"""The code location of the end-to-end test."""

import os
import signal
from datetime import timedelta

import dagster as dg
import pyarrow as pa

from iceberg_orchestrate import MaintenancePolicy
from iceberg_orchestrate.dagster import IcebergIOManager, maintenance_definitions, snapshot_sensor

days = dg.DailyPartitionsDefinition("2013-03-03", end_date="2013-03-17", timezone="America/New_York")


@dg.asset(partitions_def=days, metadata={"partition_expr": "at", "partition_by": ["month(at)"]})
def readings(context: dg.AssetExecutionContext) -> pa.Table:
    start, end = (int(moment.timestamp()) for moment in context.partition_time_window)
    return pa.table({"at": pa.array(range(start * 10**6, end * 10**6, 3600 * 10**6), pa.timestamp("us", "UTC"))})


# It appends, so that a commit that was processed twice would show as a second row.
@dg.asset(partitions_def=days, metadata={"partition_expr": "day", "write_mode": "append", "partition_by": []})
def counts(context: dg.AssetExecutionContext, readings: pa.Table) -> pa.Table:
    return pa.table({"day": [context.partition_key], "readings": [readings.num_rows]})


@dg.asset(metadata={"schema": "other"})
def flaky(context: dg.AssetExecutionContext):
    """Its process is killed right after the commit, and the daemon retries the run."""
    yield dg.Output(pa.table({"run": [context.run.run_id]}))
    if context.run.parent_run_id is None:
        os.kill(os.getpid(), signal.SIGKILL)


flaky_job = dg.define_asset_job("flaky_job", [flaky])
count_job = dg.define_asset_job("count_job", [counts])

defs = dg.Definitions.merge(
    dg.Definitions(
        assets=[readings, counts, flaky],
        jobs=[count_job, flaky_job],
        sensors=[snapshot_sensor(readings, count_job, name="watch", skip_existing=True, minimum_interval_seconds=1)],
        resources={"io_manager": IcebergIOManager(namespace="db")},
        executor=dg.multiprocess_executor.configured({"max_concurrent": 2}),
    ),
    maintenance_definitions(
        namespace="db",
        policy=MaintenancePolicy(min_input_files=2, older_than=timedelta(0)),
        cron_schedule="* * * * *",
    ),
)
