"""Partitioned runs, which Airflow has from 3.2."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pendulum
import pyarrow as pa
import pytest
from airflow.models import DagRun
from airflow.sdk import Asset, CronPartitionTimetable, PartitionedAssetTimetable
from airflow.serialization.encoders import coerce_to_core_timetable
from airflow.timetables.base import TimeRestriction
from sqlalchemy import event

from iceberg_orchestrate import InvalidArgument
from iceberg_orchestrate.airflow import IcebergSnapshotSensor, IcebergWriteOperator, iceberg_asset
from iceberg_orchestrate.airflow.announcements import ANNOUNCED_BY
from iceberg_orchestrate.airflow.compat import AIRFLOW_VERSION
from iceberg_orchestrate.airflow.partitions import has_keyed_events
from iceberg_orchestrate.airflow.runs import data_interval
from tests.airflow_tests.inside.harness import judged, new_dag, run

BERLIN = "Europe/Berlin"
START = pendulum.datetime(2026, 1, 1, tz=BERLIN)


def run_partition(dag, key):
    """`dag.test()` takes no key."""

    def give_key(mapper, connection, dag_run):
        dag_run.partition_key = key

    event.listen(DagRun, "before_insert", give_key)
    try:
        return run(dag)
    finally:
        event.remove(DagRun, "before_insert", give_key)


def window(schedule, key, date=None):
    dag = new_dag(schedule=schedule, start_date=START)
    found = data_interval({"dag": dag, "dag_run": SimpleNamespace(partition_key=key), "partition_date": date})
    return [datetime.fromtimestamp(moment.timestamp(), UTC) for moment in found]


def test_a_run_replaces_its_partition_and_leaves_its_commit_to_the_watcher(catalog):
    def at(day, hour):
        return datetime(2026, 3, day, hour, tzinfo=UTC)

    table = catalog.create_table("db.t", pa.schema([("id", pa.int64()), ("at", pa.timestamp("us", "UTC"))]))
    table.append([{"id": n, "at": at(*when)} for n, when in enumerate([(1, 5), (1, 6), (2, 5), (2, 6)])])
    with new_dag(schedule=CronPartitionTimetable("0 6 * * *", timezone="UTC"), start_date=START) as dag:
        own = {"table": "db.t", "time_column": "at"}
        IcebergWriteOperator(
            task_id="load", python_callable=lambda: [{"id": 9, "at": at(1, 12)}], outlets=[iceberg_asset("db.t")], **own
        ) >> IcebergSnapshotSensor(task_id="wait", where="id = 9", timeout=0, **own)
        IcebergWriteOperator(
            task_id="by_key",
            table="db.keys",
            mode="overwrite",
            where="name = :key",
            parameters={"key": "{{ dag_run.partition_key }}"},
            python_callable=lambda dag_run: [{"name": dag_run.partition_key}],
        )
    assert run_partition(dag, "2026-03-01T06:00:00").state == "success"
    assert judged(table, "id") == [0, 3, 9]
    assert judged(catalog.load_table("db.keys")) == ["2026-03-01T06:00:00"]
    assert ANNOUNCED_BY not in table.snapshot().summary
    assert table.snapshot().summary["orchestrate.partition"] == "2026-03-01T06:00:00+00:00/2026-03-02T06:00:00+00:00"
    assert catalog.load_table("db.keys").snapshot().summary["orchestrate.partition"] == "2026-03-01T06:00:00"


@pytest.mark.parametrize(
    ("cron", "options", "first"),
    [
        ("0 0 * * *", {}, (3, 27)),
        ("0 0 * * *", {"key_format": "%Y-%m-%d"}, (10, 23)),
        ("0 6 * * 1-5", {"key_format": "%Y%m%d", "run_offset": -1}, (3, 26)),
        ("0 0 15 * *", {"key_format": "%Y-%m"}, (1, 1)),
        ("30 2 * * *", {}, (3, 26)),
        ("0 2 * * *", {}, (3, 26)),
        ("30 2 * * *", {}, (10, 22)),
        ("0 * * * *", {}, (3, 29)),
        ("0 * * * *", {}, (10, 25)),
    ],
)
def test_the_windows_of_a_schedule_are_from_each_of_its_partitions_to_the_next(cron, options, first):
    """The keys and times are those of Airflow's scheduler, across both changes of the clocks."""
    schedule, runs = CronPartitionTimetable(cron, timezone=BERLIN, **options), [None]
    since = TimeRestriction(pendulum.datetime(2026, *first, tz=BERLIN).in_timezone("UTC"), None, catchup=True)
    for _ in range(6):
        runs.append(
            coerce_to_core_timetable(schedule).next_dagrun_info_v2(last_dagrun_info=runs[-1], restriction=since)
        )
    for this, following in pairwise(runs[1:]):
        date = this.partition_date if AIRFLOW_VERSION >= (3, 3) else None
        assert window(schedule, this.partition_key, date) == [this.partition_date, following.partition_date]


@pytest.mark.parametrize(
    ("key", "start", "hours"),
    [
        ("2026", (2025, 12, 31, 23), 365 * 24),
        ("2026-Q2", (2026, 3, 31, 22), 91 * 24),
        ("2026-03", (2026, 2, 28, 23), 31 * 24 - 1),
        ("2026-03-02 (W10)", (2026, 3, 1, 23), 7 * 24),
        ("2026-10-25", (2026, 10, 24, 22), 25),
        ("2026-10-25T01", (2026, 10, 24, 23), 1),
        ("2026-10-25T02", (2026, 10, 25, 0), 2),
        ("2026-03-29T01", (2026, 3, 29, 0), 1),
        ("2026-03-29T03", (2026, 3, 29, 1), 1),
        ("2026-03-01T00:00:00", (2026, 2, 28, 23), 1 / 3600),
    ],
)
def test_any_other_key_stands_for_the_time_that_it_spells(key, start, hours):
    first = datetime(*start, tzinfo=UTC)
    assert window(PartitionedAssetTimetable(assets=Asset("up")), key) == [first, first + timedelta(hours=hours)]


def test_a_key_in_utc_that_names_another_local_day_comes_with_a_warning():
    schedule = CronPartitionTimetable("0 0 * * *", timezone=BERLIN, key_format="%Y-%m-%d")
    with mock.patch("iceberg_orchestrate.airflow.partitions.logger") as logger:
        start, _ = window(schedule, "2026-03-10")
    assert (start.day, logger.warning.called) == ((9, False) if AIRFLOW_VERSION >= (3, 3) else (10, True))


def test_a_key_that_is_not_one_span_of_time_is_refused():
    for key in ("north", "2026-13", "2026-03-01|north"):
        with pytest.raises(InvalidArgument, match="partition to be a time.*where="):
            window(None, key)
    daily = CronPartitionTimetable("0 0 * * *", timezone="UTC")
    hourly = CronPartitionTimetable("0 * * * *", timezone="UTC", key_format="%Y-%m-%d")
    for schedule, key in [(daily, "north"), (daily, "2026-03-01T07:00:00"), (hourly, "2026-03-01")]:
        with pytest.raises(InvalidArgument, match="not the key of exactly one run"):
            window(schedule, key)


def test_a_dag_whose_tasks_choose_their_partitions_leaves_its_commits_to_the_watcher():
    assert not has_keyed_events({"dag": new_dag()})
    if AIRFLOW_VERSION >= (3, 3):
        from airflow.sdk import PartitionedAtRuntime

        assert has_keyed_events({"dag": new_dag(schedule=PartitionedAtRuntime())})
