"""An incremental consumer: it runs when anyone commits to `weather.hourly`, and gets only what changed.

The days that changed are computed again, so a day that is loaded twice is not counted twice. Triggered by hand,
it rebuilds the whole table, unless you turn off `full_refresh`.
"""

from airflow.sdk import DAG, Param, task
from nycflights import HOURLY, ensure_hourly, hourly_asset

with DAG(
    "weather_windy_hours",
    schedule=hourly_asset,
    params={"full_refresh": Param(True, type="boolean", description="Only a run that is triggered by hand heeds it.")},
    max_active_runs=1,
    doc_md=__doc__,
    tags=["iceberg"],
):

    @task.iceberg(
        table="weather.windy_hours",
        consumes=HOURLY,
        consumer="windy_hours",
        reads="partitions",
        full_refresh="{{ params.full_refresh and dag_run.run_type == 'manual' }}",
    )
    def windy_hours(batch):
        import pyarrow.compute as pc

        return batch.to_arrow().filter(pc.field("wind_speed") >= 10).select(["origin", "time_hour", "wind_speed"])

    ensure_hourly() >> windy_hours()
