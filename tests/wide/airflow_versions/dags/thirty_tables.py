"""The DAGs of test_deployments.py."""

import functools
import operator
import os
import signal
from datetime import timedelta

import pendulum
from airflow.sdk import DAG, task

from iceberg_orchestrate.airflow import IcebergSnapshotSensor, IcebergWriteOperator, iceberg_asset
from iceberg_orchestrate.airflow.compat import AIRFLOW_VERSION

LAKE = {"iceberg_conn_id": "lake"}
ASSETS = {f"db.t{number}": iceberg_asset(f"db.t{number}", poll_interval=2, **LAKE) for number in range(30)}


class DiesAfterItsFirstCommit(IcebergWriteOperator):
    def execute(self, context):
        outcome = super().execute(context)
        if context["ti"].try_number == 1:
            if AIRFLOW_VERSION == (3, 0):  # 3.0.0 does not retry a task that was killed
                raise RuntimeError("The worker is gone.")
            os.kill(os.getpid(), signal.SIGKILL)
        return outcome


with DAG("follow", schedule=functools.reduce(operator.or_, ASSETS.values()), max_active_runs=1):

    @task.iceberg(table="db.all", consumes=list(ASSETS), consumer="all", **LAKE)
    def gather(batches):
        return [row for batch in batches.values() if batch is not None for row in batch.to_arrow().to_pylist()]

    gather()

with DAG("produce"):
    for task_id, table, start, retries in [("retried", "db.t0", 1000, 1), ("doomed", "db.t1", 2000, 0)]:
        DiesAfterItsFirstCommit(
            task_id=task_id,
            table=table,
            python_callable=lambda start, ti: [{"id": start + ti.try_number}],
            op_args=[start],
            outlets=[ASSETS[table]],
            retries=retries,
            retry_delay=timedelta(0),
            **LAKE,
        )

with DAG("wait"):
    IcebergSnapshotSensor(
        task_id="deferred", table="db.t0", where="id = 3000", deferrable=True, poke_interval=1, **LAKE
    )

with DAG("by_default"):
    IcebergWriteOperator(task_id="load", table="db.t", python_callable=lambda: [{"id": 1}])

if AIRFLOW_VERSION >= (3, 2):
    from airflow.sdk import CronPartitionTimetable

    days = iceberg_asset("db.days", poll_interval=2, **LAKE)
    midnight = pendulum.datetime(2026, 3, 29, tz="Europe/Berlin")  # of a day with 23 hours

    with DAG(
        "partitioned",
        schedule=CronPartitionTimetable("0 0 * * *", timezone="Europe/Berlin"),
        start_date=midnight,
        end_date=midnight.add(hours=1),
        catchup=True,
        is_paused_upon_creation=True,
    ):
        IcebergWriteOperator(
            task_id="load",
            table="db.days",
            time_column="at",
            python_callable=lambda: [{"id": 9, "at": midnight}],
            outlets=[days],
            **LAKE,
        )

    with DAG("plain", schedule=days, max_active_runs=1):
        IcebergWriteOperator(
            task_id="copy", table="db.days_copy", consumes="db.days", consumer="copy", reads="partitions", **LAKE
        )
