"""An incremental consumer: it runs when anyone commits to `weather.hourly`, and gets only what changed.

The days that changed are computed again, so a day that is loaded twice is not counted twice. To rebuild the whole
table, trigger the DAG with `full_refresh`.
"""

from airflow.sdk import DAG, task
from nycflights import HOURLY, hourly_asset

with DAG(
    "weather_windy_hours",
    schedule=hourly_asset,
    params={"full_refresh": False},
    max_active_runs=1,
    doc_md=__doc__,
    tags=["iceberg"],
):

    @task.iceberg(
        table="weather.windy_hours",
        consumes=HOURLY,
        consumer="windy_hours",
        reads="partitions",
        full_refresh="{{ params.full_refresh }}",
    )
    def windy_hours(batch):
        import pyarrow.compute as pc

        return batch.to_arrow().filter(pc.field("wind_speed") >= 10).select(["origin", "time_hour", "wind_speed"])

    windy_hours()
