"""A real API server, DAG processor, scheduler and triggerer. The tests share them, and run in order."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from examples.airflow_home import DAGS
from examples.airflow_servers import Deployment
from iceberg_orchestrate import load_catalog
from tests.engines.airflow_tests.running import FINISHED, RunningAirflow
from tests.engines.servers import ACCESS_KEY, REGION, SECRET_KEY, free_port, minio
from tests.support import duckdb_query, rows

IDS = pa.schema([("id", pa.int64())])


class Airflow(RunningAirflow):
    def settle(self):
        """Until the watcher has stored all that it will say of db.events, and every run that it caused has ended."""
        head = str(self.catalog.load_table("db.events").snapshot().id)

        def is_seen():
            states = [json.loads(value) for (value,) in self.query("SELECT value FROM asset_state_store")]
            return any(json.loads(state["cursor"])["head"] == head and not state["promised"] for state in states)

        def is_consumed():
            waiting = self.query("SELECT 1 FROM asset_dag_run_queue WHERE target_dag_id = 'follow'")
            return not waiting and all(state in FINISHED for state in self.runs("follow"))

        self.until("the watcher reached the head", is_seen)
        self.until("the consumer caught up", is_consumed)
        assert set(self.runs("follow")) == {"success"}
        assert self.ids("db.copy") == self.ids("db.events")
        return len(self.events()), len(self.runs("follow"))


@pytest.fixture(scope="module")
def s3():
    with minio() as server:
        yield server


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, s3):
    folder = tmp_path_factory.mktemp("deployment")
    shutil.copytree(Path(__file__).parent / "dags", folder / "dags")
    for name in ("nycflights", "weather_daily", "weather_windy_hours"):
        shutil.copy(DAGS / f"{name}.py", folder / "dags")
    (folder / ".pyiceberg.yaml").write_text("default-catalog: default\n")
    lake = {"type": "sql", "uri": f"sqlite:///{folder}/lake.db", "warehouse": f"s3://{s3.bucket}/tables"}
    keys = {"login": ACCESS_KEY, "password": SECRET_KEY, "extra": {"endpoint_url": s3.endpoint, "region_name": REGION}}
    settings = {
        "AIRFLOW_CONN_LAKE": json.dumps({"conn_type": "iceberg", "extra": lake | {"storage_conn_id": "store"}}),
        "AIRFLOW_CONN_STORE": json.dumps({"conn_type": "aws", **keys}),
        "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "300",
        "AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "360",
        "AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "15",  # until a dead triggerer's work is taken over
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ICEBERG_ORCHESTRATE_HOME", str(folder / "home"))
        patch.setenv("PYICEBERG_HOME", str(folder))
        catalog, servers = load_catalog(), Deployment(folder / "airflow", free_port(), folder / "dags", settings)
    with servers:
        running = Airflow(servers, catalog)
        running.until("the DAGs were parsed", lambda: running.call("GET", "/dags")["total_entries"] == 7)
        yield running


def test_the_provider_is_listed_beside_the_official_one(airflow):
    names = {provider["package_name"] for provider in airflow.call("GET", "/providers")["providers"]}
    assert {"iceberg-orchestrate", "apache-airflow-providers-apache-iceberg"} <= names


def test_an_outside_commit_starts_the_consumer(airflow):
    airflow.catalog.create_table("db.events", IDS)
    airflow.outsider_appends("db.events", 1)
    assert airflow.settle() == (1, 1)
    assert airflow.events()[0]["payload"]["snapshot_id"] == str(airflow.catalog.load_table("db.events").snapshot().id)


def test_five_quick_commits_are_each_consumed_once(airflow):
    for number in range(2, 7):
        airflow.outsider_appends("db.events", number)
    airflow.settle()
    assert airflow.ids("db.copy") == [1, 2, 3, 4, 5, 6]
    assert sum(event["payload"]["snapshot_count"] for event in airflow.events()) == 6


def test_a_compaction_starts_nothing(airflow):
    before = airflow.settle()
    assert airflow.catalog.load_table("db.events").compact().snapshot_id
    assert airflow.settle() == before


def test_a_killed_triggerer_misses_nothing_and_repeats_nothing(airflow):
    events, runs = airflow.settle()
    airflow.servers.kill("triggerer")
    airflow.outsider_appends("db.events", 7)
    airflow.servers.start("triggerer")
    assert airflow.settle() == (events + 1, runs + 1)
    assert airflow.events()[-1]["payload"]["added_rows"] == 1


def test_our_own_commit_starts_one_run_though_its_worker_is_killed(airflow):
    events, runs = airflow.settle()
    airflow.trigger("produce")
    assert airflow.finish("produce") == {"append": ("success", 2), "overwrite": ("success", 1)}
    assert airflow.settle() == (events + 1, runs + 1)
    assert airflow.ids("db.events") == [1, 2, 3, 4, 5, 6, 7, 101]
    assert (airflow.events()[-1]["added_rows"], airflow.events()[-1]["skipped"]) == (1, True)


def test_a_cleared_append_adds_nothing_and_a_cleared_overwrite_runs_again(airflow):
    assert airflow.ids("db.latest") == [1]
    airflow.call("POST", "/dags/produce/dagRuns/manual/clear", {"dry_run": False})
    assert airflow.finish("produce") == {"append": ("success", 3), "overwrite": ("success", 2)}
    assert airflow.ids("db.events") == [1, 2, 3, 4, 5, 6, 7, 101]
    assert airflow.ids("db.latest") == [2]


def test_the_watcher_reports_the_commit_of_a_task_that_then_fails_for_good(airflow):
    events, runs = airflow.settle()
    airflow.trigger("doomed")
    assert airflow.finish("doomed") == {"append": ("failed", 1)}
    assert airflow.settle() == (events + 1, runs + 1)
    assert airflow.ids("db.copy")[-1] == 201


def test_deferred_and_rescheduled_sensors_wake(airflow):
    airflow.catalog.create_table("db.awaited", IDS)
    airflow.outsider_appends("db.awaited", 1)
    airflow.trigger("wait")
    waiting = {"deferred": ("deferred", 1), "rescheduled": ("up_for_reschedule", 1)}
    airflow.until("both sensors were waiting", lambda: airflow.tasks("wait") == waiting)
    airflow.outsider_appends("db.awaited", 2)
    assert airflow.finish("wait") == {"deferred": ("success", 1), "rescheduled": ("success", 1)}


def test_s3_is_written_with_another_connections_keys_which_the_log_hides(airflow, s3):
    airflow.trigger("indiscreet")
    assert airflow.finish("indiscreet") == {"load": ("success", 1)}
    (log,) = (airflow.servers.home / "logs" / "dag_id=indiscreet").rglob("*.log")
    assert "The key is ***" in log.read_text()
    assert SECRET_KEY not in log.read_text()
    stored = [item["Key"] for item in s3.client().list_objects_v2(Bucket=s3.bucket)["Contents"]]
    assert sum(key.endswith(".parquet") for key in stored) == 1


def test_the_example_caught_up_and_its_consumer_followed(airflow):
    def counts(name, where="true"):
        query = f"SELECT day(timezone('America/New_York', time_hour)), count(*) FROM t WHERE {where} GROUP BY 1"
        return airflow.catalog.table_exists(name) and rows(duckdb_query(airflow.catalog.load_table(name), query))

    airflow.until("three days were loaded", lambda: airflow.runs("weather_daily") == ["success"] * 3)
    assert counts("weather.hourly") == [(9, 72), (10, 69), (11, 72)]
    windy = counts("weather.hourly", "wind_speed >= 10")
    airflow.until("the windy hours were found", lambda: counts("weather.windy_hours") == windy)
