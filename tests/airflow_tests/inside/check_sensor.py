"""IcebergSnapshotSensor, in its three modes."""

from datetime import UTC, datetime

import pendulum
import pyarrow as pa
import pytest

from iceberg_orchestrate import HistoryExpired, InvalidArgument, InvalidFilter, Run, UnknownColumn, col
from iceberg_orchestrate.airflow import IcebergSnapshotSensor, sensor
from iceberg_orchestrate.airflow.compat import AIRFLOW_VERSION
from iceberg_orchestrate.steps.waiting import Awaited
from tests.airflow_tests.inside.harness import new_dag, run
from tests.support import NOW

if AIRFLOW_VERSION >= (3, 2):
    from airflow.sdk import CronDataIntervalTimetable
else:
    from airflow.timetables.interval import CronDataIntervalTimetable

SCHEMA = pa.schema([("id", pa.int64()), ("ts", pa.timestamp("us", "UTC"))])
MODES = {"poke": {}, "reschedule": {"mode": "reschedule"}, "deferrable": {"deferrable": True}}


@pytest.fixture
def after_each_look(monkeypatch):
    """The world moves one step each time that the sensor has found nothing."""

    def script(*steps):
        left, look = list(steps), sensor._look

        def look_and_move(table, wanted):
            found = look(table, wanted)
            if found is None:
                left.pop(0)()
            return found

        monkeypatch.setattr(sensor, "_look", look_and_move)
        return left

    return script


@pytest.mark.parametrize("mode", MODES)
def test_it_waits_past_old_data_and_a_compaction_for_a_new_commit(catalog, after_each_look, mode):
    """O8."""
    table = catalog.create_table("db.t", SCHEMA)
    table.append([{"id": 1}])
    table.append([{"id": 2}])
    left = after_each_look(table.compact, lambda: table.append([{"id": 3}], run=Run("theirs")))
    with new_dag() as dag:
        IcebergSnapshotSensor(task_id="wait", table="db.t", poke_interval=0, **MODES[mode])
    found = run(dag).xcom("wait")
    assert not left
    assert (found["snapshot_id"], found["added_rows"], found["run_ids"]) == (str(table.snapshot().id), 1, ["theirs"])


@pytest.mark.parametrize("mode", ["poke", "deferrable"])
def test_it_waits_for_the_table_and_then_for_rows_in_its_interval(catalog, after_each_look, mode):
    def add(day, number):
        return lambda: catalog.load_table("db.t").append([{"id": number, "ts": datetime(2026, 3, day, tzinfo=UTC)}])

    left = after_each_look(lambda: catalog.create_table("db.t", SCHEMA, ["day(ts)"]), add(2, 7), add(1, 6), add(1, 7))
    daily = CronDataIntervalTimetable("@daily", timezone="UTC")
    with new_dag(schedule=daily, start_date=pendulum.datetime(2026, 1, 1)) as dag:
        wanted = {"time_column": "ts", "where": "id = :n", "parameters": {"n": "{{ 3 + 4 }}"}}
        IcebergSnapshotSensor(task_id="wait", table="db.t", poke_interval=0, **wanted, **MODES[mode])
    assert run(dag, pendulum.datetime(2026, 3, 2)).state == "success"
    assert not left


def test_it_waits_for_a_given_run(catalog, after_each_look):
    table = catalog.create_table("db.t", SCHEMA)

    def by(run_id, job, step):
        return lambda: table.append([{"id": 1}], run=Run(run_id, job=job, step=step))

    left = after_each_look(
        by("r1", "up", "load"),
        by("r2", "other", "load"),
        by("r2", "up", "loader"),
        lambda: table.compact(run=Run("r2", job="up", step="load")),
        by("r2", "up", "load[3]"),
    )
    with new_dag() as dag:
        IcebergSnapshotSensor(task_id="wait", table="db.t", run_id="r{{ 2 }}", job="up", step="load", poke_interval=0)
    assert run(dag).xcom("wait")["snapshot_id"] == str(table.snapshot().id)
    assert not left


def test_it_times_out_and_names_mistakes(catalog, after_each_look):
    catalog.create_table("db.t", SCHEMA).append([{"id": 1}])
    with new_dag() as dag:
        IcebergSnapshotSensor(task_id="late", table="db.t", timeout=0, soft_fail=True)
        IcebergSnapshotSensor(task_id="no_time", table="db.t", after="None")
        with pytest.raises(InvalidFilter, match="parameters"):
            IcebergSnapshotSensor(task_id="expression", table="db.t", where=col("id") == 1, dag=new_dag())
    done = run(dag)
    assert done.states("late") == ["skipped"]
    assert "neither a snapshot id nor" in done.error("no_time", InvalidArgument)

    after_each_look(lambda: catalog.create_table("db.later", SCHEMA).append([{"id": 1}]))
    with new_dag() as dag:
        IcebergSnapshotSensor(task_id="typo", table="db.later", where="idd = 1", deferrable=True)
    assert "Did you mean 'id'" in run(dag).error("typo", UnknownColumn)


def test_what_counts_as_after(catalog):
    table = catalog.create_table("db.t", SCHEMA)
    first, second = (str(table.append([{"id": n}]).snapshot_id) for n in (1, 2))
    table.append([{"id": 3}], branch="staged")
    now = table.snapshot(ref="staged").committed_at.isoformat()
    assert Awaited(after=first).find(table).snapshot_id == int(second)
    assert Awaited(after=second).find(table) is Awaited(after=now).find(table) is None

    published = table.publish("staged").snapshot_id
    assert Awaited(after=now).find(table).snapshot_id == published, "it is new to main, however long it was staged"

    table.rollback(second)
    assert Awaited(after=str(published)).find(table) is None, "a rollback brings no data"
    table.drop_branch("staged")
    table.compact()
    table.expire_snapshots(NOW, 1)
    assert Awaited(after=second).find(table) is Awaited(after=now).find(table) is None
    assert Awaited(after="2020-01-01T00:00Z").find(table).snapshot_id == int(second), "expired, but not forgotten"
    with pytest.raises(HistoryExpired, match="after a time"):
        Awaited(after=first).find(table)
