"""A daily load with catch-up, over New York days that cross a change of the clocks.

`time_column` makes each run replace its own day, whether that has 23, 24 or 25 hours. Clear any run, or backfill:
no row is doubled.
"""

from datetime import datetime

import pendulum
from airflow.sdk import DAG, CronDataIntervalTimetable, task
from nycflights import HOURLY, hourly_asset, land

from iceberg_orchestrate.airflow import IcebergWriteOperator

NEW_YORK = "America/New_York"

with DAG(
    "weather_daily",
    schedule=CronDataIntervalTimetable("@daily", timezone=NEW_YORK),
    start_date=pendulum.datetime(2013, 3, 9, tz=NEW_YORK),
    end_date=pendulum.datetime(2013, 3, 11, tz=NEW_YORK),
    catchup=True,
    default_args={"retries": 2},
    doc_md=__doc__,
    tags=["iceberg"],
):

    @task
    def deliver(ds=None, data_interval_start=None, data_interval_end=None):
        start, end = data_interval_start, data_interval_end
        return land(f"{ds}/weather.csv", lambda row: start <= datetime.fromisoformat(row["time_hour"]) < end)

    def measurements():
        """A day's file cannot show every column's type: one without rain has only whole numbers for `precip`."""
        import pyarrow as pa

        counts = [(name, pa.int32()) for name in ("year", "month", "day", "hour")]
        names = ("temp", "dewp", "humid", "wind_dir", "wind_speed", "wind_gust", "precip", "pressure", "visib")
        readings = [(name, pa.float64()) for name in names]
        return pa.schema([("origin", pa.string()), *counts, *readings, ("time_hour", pa.timestamp("us", "UTC"))])

    IcebergWriteOperator(
        task_id="load",
        table=HOURLY,
        source=deliver(),
        time_column="time_hour",
        schema=measurements,
        outlets=[hourly_asset],
    )
