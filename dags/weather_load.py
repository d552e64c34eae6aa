"""Load a year of weather, one mapped task for each airport. Then compact the table and expire its history.

Each task replaces its own airport's rows, so the DAG can run any number of times.
"""

from datetime import timedelta

from airflow.sdk import DAG, task
from nycflights import AIRPORTS, land

from iceberg_orchestrate.airflow import (
    IcebergCompactOperator,
    IcebergExpireSnapshotsOperator,
    IcebergWriteOperator,
    iceberg_catalog,
)

TABLE = "weather.year"

with DAG("weather_load", schedule=None, doc_md=__doc__, tags=["iceberg"]):

    @task
    def deliver():
        return [
            {
                "source": land(f"{origin}.csv", lambda row, origin=origin: row["origin"] == origin),
                "parameters": {"origin": origin},
            }
            for origin in AIRPORTS
        ]

    @task
    def history(run_id=None):
        """Each snapshot that this DAG run made, from the table itself, before expiry drops the old ones."""
        table = iceberg_catalog().load_table(TABLE)
        found, snapshot = [], table.snapshot()
        while snapshot.summary.get("orchestrate.run-id") == run_id:
            found.insert(0, {"snapshot_id": str(snapshot.id), **snapshot.summary})
            if snapshot.parent_id is None:
                break
            snapshot = table.snapshot(snapshot.parent_id)
        return found

    load = IcebergWriteOperator.partial(
        task_id="load",
        table=TABLE,
        mode="overwrite",
        where="origin = :origin",
        map_index_template="{{ task.parameters.origin }}",
    ).expand_kwargs(deliver())
    compact = IcebergCompactOperator(task_id="compact", table=TABLE)
    expire = IcebergExpireSnapshotsOperator(task_id="expire", table=TABLE, older_than=timedelta(0), retain_last=1)
    load >> compact >> history() >> expire
