"""Write-audit-publish: stage a month on a branch, check it, and only then let readers see it.

February 2013 holds a wind speed of 1,048 mph. Trigger the DAG with `month` 2: the audit fails, and main is untouched.
"""

from datetime import timedelta

from airflow.sdk import DAG, Param, task
from nycflights import land

from iceberg_orchestrate.airflow import (
    IcebergPublishOperator,
    IcebergTagOperator,
    IcebergWriteOperator,
    iceberg_asset,
    iceberg_catalog,
)

TABLE = "weather.checked"
BRANCH = "audit-{{ run_id }}"

with DAG(
    "weather_audited",
    schedule=None,
    params={"month": Param(1, type="integer", minimum=1, maximum=12)},
    doc_md=__doc__,
    tags=["iceberg"],
):

    @task
    def deliver(params=None):
        month = str(params["month"])
        return land(f"month-{month}.csv", lambda row: row["month"] == month)

    @task
    def audit(snapshot_id, params=None):
        from iceberg_orchestrate import col

        too_fast = (col("month") == params["month"]) & (col("wind_speed") > 200)
        if count := iceberg_catalog().load_table(TABLE).scan(too_fast, snapshot_id=snapshot_id).count():
            raise ValueError(f"Rows with a wind speed above 200 mph: {count}.")

    stage = IcebergWriteOperator(
        task_id="stage",
        table=TABLE,
        source=deliver(),
        branch=BRANCH,
        mode="overwrite",
        where="month = :month",
        parameters={"month": "{{ params.month }}"},
        partition_by="month",
    )
    publish = IcebergPublishOperator(
        task_id="publish",
        table=TABLE,
        branch=BRANCH,
        snapshot_id=stage.output["snapshot_id"],
        drop_branch=True,
        outlets=[iceberg_asset(TABLE)],
    )
    audit(stage.output["snapshot_id"]) >> publish
    IcebergTagOperator(
        task_id="tag",
        table=TABLE,
        tag="month-{{ params.month }}",
        snapshot_id=publish.output["snapshot_id"],
        max_age=timedelta(days=90),
        replace=True,
    )
