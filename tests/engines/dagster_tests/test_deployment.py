import itertools
from datetime import UTC, datetime

import pyarrow as pa

from examples.dagster_project.demo import run_demo
from tests.engines.dagster_tests.deployment import REPOSITORY, Deployment
from tests.support import duckdb_query, files_on_disk, pyiceberg_catalog, pyiceberg_rows, rows, snapshots_of

DAYS = [f"2013-03-{day:02}" for day in range(3, 17)]
HOURS = 14 * 24 - 1  # the clocks go forward on the 10th


def test_a_real_deployment(catalog, tmp_path):
    readings, counts = catalog.table("db.readings"), catalog.table("db.counts")

    def commit_from_outside(day):
        evening = datetime(2013, 3, day + 1, 2, 30, tzinfo=UTC)  # still `day` in New York
        pyiceberg_catalog(catalog).load_table("db.readings").append(pa.table({"at": [evening]}))

    def sensor_runs():
        dagster.wait_for_quiet_sensor()
        return sorted(record.dagster_run.tags["dagster/partition"] for record in dagster.runs("count_job"))

    def is_maintained():
        # Again and again, since the daemon's own update of a schedule can undo a stop that comes during its tick.
        dagster.mutate("resetSchedule(scheduleSelector: $value)", "ScheduleSelector", schedule)
        return all(record.dagster_run.is_finished for record in dagster.runs("iceberg_maintenance"))

    with Deployment(tmp_path / "dagster") as dagster:
        dagster.start()

        # A backfill in parallel, into a table that does not exist yet.
        backfill = {"assetSelection": [{"path": ["readings"]}], "partitionNames": DAYS}
        dagster.mutate("launchPartitionBackfill(backfillParams: $value)", "LaunchBackfillParams", backfill)
        dagster.wait_for_runs(14)
        spans = sorted((record.start_time, record.end_time) for record in dagster.runs())
        assert any(later[0] < earlier[1] for earlier, later in itertools.pairwise(spans))
        assert sorted(s.summary["orchestrate.partition"] for s in snapshots_of(readings)) == DAYS
        assert all(s.summary["dagster-backfill-id"] for s in snapshots_of(readings))
        assert rows(duckdb_query(readings, 'SELECT count(*) a, count(DISTINCT "at") b FROM t')) == [(HOURS, HOURS)]

        # An outside commit starts one run, for its partition. A compaction starts none.
        dagster.mutate("startSensor(sensorSelector: $value)", "SensorSelector", REPOSITORY | {"sensorName": "watch"})
        assert sensor_runs() == []
        commit_from_outside(10)
        dagster.wait_for_runs(1, "count_job")
        assert readings.compact().changed
        assert sensor_runs() == ["2013-03-10"]

        # Commits just before the daemon dies, and while it is down, with a compaction between them.
        commit_from_outside(4)
        dagster.kill_daemon()
        commit_from_outside(12)
        assert readings.compact().changed
        commit_from_outside(10)
        dagster.start_daemon()
        dagster.wait_for_runs(4, "count_job")
        processed = ["2013-03-04", "2013-03-10", "2013-03-10", "2013-03-12"]
        assert sensor_runs() == processed
        counted = [("2013-03-04", 25), ("2013-03-10", 24), ("2013-03-10", 25), ("2013-03-12", 25)]
        assert rows(pyiceberg_rows(counts)) == counted

        launch = {"selector": REPOSITORY | {"jobName": "flaky_job"}}  # it is judged below
        dagster.mutate("launchRun(executionParams: $value)", "ExecutionParams", launch)

        # The schedule's job maintains both tables.
        schedule = REPOSITORY | {"scheduleName": "iceberg_maintenance_schedule"}
        dagster.mutate("startSchedule(scheduleSelector: $value)", "ScheduleSelector", schedule)
        dagster.wait_for("the schedule", lambda: dagster.runs("iceberg_maintenance"))
        dagster.wait_for("maintenance", is_maintained)
        maintenance_ids = {record.dagster_run.run_id for record in dagster.runs("iceberg_maintenance")}
        dagster.wait_for_runs(len(maintenance_ids), "iceberg_maintenance")
        assert sensor_runs() == processed

        # The daemon's retry of a run that was killed after its commit writes nothing.
        dagster.wait_for("the retry", lambda: sum(r.dagster_run.is_finished for r in dagster.runs("flaky_job")) == 2)
        killed, retry = (record.dagster_run for record in dagster.runs("flaky_job"))
        assert (killed.is_failure, retry.is_success) == (True, True)
        assert rows(pyiceberg_rows(catalog.table("other.flaky"))) == [killed.run_id]

    for table in (readings, counts):
        (snapshot,) = snapshots_of(table)
        assert snapshot.operation == "replace" and snapshot.summary["orchestrate.run-id"] in maintenance_ids
        assert len(files_on_disk(table, ".parquet")) == 1
    assert pyiceberg_rows(readings).num_rows == HOURS + 4
    assert rows(pyiceberg_rows(counts)) == counted


def test_the_demo_runs_twice_on_one_home(catalog, isolated_home, capsys):
    run_demo(isolated_home)
    first = capsys.readouterr().out
    run_demo(isolated_home)

    assert capsys.readouterr().out.splitlines()[:3] == first.splitlines()[:3]
    assert pyiceberg_rows(catalog.load_table("nyc.flights")).num_rows == 6552
