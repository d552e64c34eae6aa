"""A daily load with catch-up, over three New York days that cross a change of the clocks.

Each run replaces its own day, whether that has 23, 24 or 25 hours. Clear any run, or trigger one again: no row is
doubled. Triggered by hand, it loads the weather that today's date, or the logical date, had in 2013.
"""

from datetime import datetime

import pendulum
from airflow.sdk import DAG, task
from airflow.timetables.events import EventsTimetable  # Airflow 3.3 cannot store the one in airflow.sdk
from nycflights import BY_DAY, HOURLY, hourly_asset, land, measurements

from iceberg_orchestrate.airflow import IcebergWriteOperator

NEW_YORK = "America/New_York"
NEAREST_WITH_DATA = {(2, 29): (2, 28), (12, 31): (12, 30)}

with DAG(
    "weather_daily",
    # Not a cron schedule with an end_date: Airflow runs no task of a run that is triggered after that date.
    schedule=EventsTimetable([pendulum.datetime(2013, 3, day, tz=NEW_YORK) for day in (9, 10, 11)]),
    start_date=pendulum.datetime(2013, 1, 1, tz=NEW_YORK),
    catchup=True,
    default_args={"retries": 2},
    doc_md=__doc__,
    tags=["iceberg"],
):

    @task(multiple_outputs=True)
    def deliver(dag_run=None):
        when = pendulum.instance(dag_run.logical_date or dag_run.run_after).in_timezone(NEW_YORK)
        date = (when.month, when.day)
        start = pendulum.datetime(2013, *NEAREST_WITH_DATA.get(date, date), tz=NEW_YORK)
        end = start.add(days=1)
        path = land(f"{start.date()}/weather.csv", lambda row: start <= datetime.fromisoformat(row["time_hour"]) < end)
        return {"path": path, "start": start.isoformat(), "end": end.isoformat()}

    day = deliver()
    # Where each run's rows lie in its data interval, time_column="time_hour" says all of this in one argument.
    IcebergWriteOperator(
        task_id="load",
        table=HOURLY,
        source=day["path"],
        mode="overwrite",
        where="time_hour >= :start and time_hour < :end",
        parameters={"start": day["start"], "end": day["end"]},
        partition_by=BY_DAY,
        schema=measurements,
        outlets=[hourly_asset],
    )
