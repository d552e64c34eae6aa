"""The DAGs of test_deployment.py."""

import os

from airflow.sdk import DAG

from iceberg_orchestrate.airflow import IcebergNewFilesSensor, IcebergWriteOperator, new_files_asset

LANDING = os.environ["LANDING"]

with DAG("load", schedule=new_files_asset(f"{LANDING}/orders", "db.t", poll_interval=1), max_active_runs=1):
    IcebergWriteOperator(task_id="load", table="db.t", source=f"{LANDING}/orders", new_only=True)

with DAG("wait"):
    IcebergNewFilesSensor(task_id="wait", table="db.u", source=f"{LANDING}/late", deferrable=True, poke_interval=1)
