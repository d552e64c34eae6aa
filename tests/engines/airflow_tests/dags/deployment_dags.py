"""The DAGs of test_deployment.py."""

import json
import os
import signal
from datetime import timedelta

from airflow.sdk import DAG

from iceberg_orchestrate.airflow import IcebergSnapshotSensor, IcebergWriteOperator, iceberg_asset

events = iceberg_asset("db.events", poll_interval=1)
RETRY = {"retries": 1, "retry_delay": timedelta(0)}


def die_on_first_try(context, result):
    if context["ti"].try_number == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def numbered(start):
    return lambda ti: [{"id": start + ti.try_number}]


with DAG("follow", schedule=events, max_active_runs=1):
    IcebergWriteOperator(task_id="copy", table="db.copy", consumes="db.events", consumer="copy")

with DAG("produce"):
    IcebergWriteOperator(
        task_id="append",
        table="db.events",
        python_callable=numbered(100),
        outlets=[events],
        post_execute=die_on_first_try,
        **RETRY,
    )
    IcebergWriteOperator(task_id="overwrite", table="db.latest", mode="overwrite", python_callable=numbered(0))

with DAG("doomed"):
    IcebergWriteOperator(
        task_id="append",
        table="db.events",
        python_callable=numbered(200),
        outlets=[events],
        post_execute=die_on_first_try,
    )

with DAG("wait"):
    IcebergSnapshotSensor(task_id="deferred", table="db.awaited", deferrable=True, poke_interval=1)
    IcebergSnapshotSensor(task_id="rescheduled", table="db.awaited", mode="reschedule", poke_interval=15)

with DAG("indiscreet"):

    def print_the_secret():
        print("The key is", json.loads(os.environ["AIRFLOW_CONN_STORE"])["password"])
        return [{"id": 1}]

    IcebergWriteOperator(task_id="load", table="db.t", python_callable=print_the_secret, iceberg_conn_id="lake")
