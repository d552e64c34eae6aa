"""The real servers of each Airflow 3 that has no state store. A version's tests share them, and run in order."""

import contextlib
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pytest

from examples.airflow_servers import Deployment
from iceberg_orchestrate import load_catalog
from tests.airflow_tests.launch import python_of
from tests.engines.airflow_tests.running import FINISHED, RunningAirflow
from tests.engines.servers import free_port

TABLES = [f"db.t{number}" for number in range(30)]


class Airflow(RunningAirflow):
    def events(self, name):
        return super().events(f"lake:{name}")

    def append_to_each(self, start):
        for number, name in enumerate(TABLES):
            self.catalog.load_table(name).append([{"id": start + number}])

    def require_followed(self):
        """Each table's head is in an event, and the consumer that those start has every row once."""
        for name in TABLES:
            head = str(self.catalog.load_table(name).snapshot().id)
            self.until(
                f"an event named the head of {name}",
                lambda name=name, head=head: any(head in str(event) for event in self.events(name)),
            )
        wanted = sorted(number for name in TABLES for number in self.ids(name))
        self.until(
            "the consumer had every row",
            lambda: self.catalog.table_exists("db.all") and len(self.ids("db.all")) >= len(wanted),
        )
        assert self.ids("db.all") == wanted
        assert "failed" not in self.runs("follow")


@contextlib.contextmanager
def deployed(version, folder):
    """The connection is in Airflow's database, so the triggerer has to ask for it."""
    (folder / ".pyiceberg.yaml").write_text("default-catalog: default\n")
    lake = {"type": "sql", "uri": f"sqlite:///{folder}/lake.db", "warehouse": f"file://{folder}/lake"}
    catalog = load_catalog("lake", **lake)
    for name in TABLES:
        catalog.create_table(name, pa.schema([("id", pa.int64())]))
    settings = {
        "ICEBERG_ORCHESTRATE_HOME": str(folder / "home"),
        "PYICEBERG_HOME": str(folder),
        "AIRFLOW__API__WORKERS": "1",
        "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "300",
        "AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "360",
        "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "10",
        "AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "15",  # until a dead triggerer's work is taken over
    }
    dags = Path(__file__).parent / "dags"
    with Deployment(folder / "airflow", free_port(), dags, settings, python_of(version)) as servers:
        running = Airflow(servers, catalog)
        running.add_connection("lake", lake)
        running.until("the DAGs were parsed", lambda: running.call("GET", "/dags")["total_entries"] >= 4)
        yield running


@pytest.fixture(scope="module")
def airflow(request, tmp_path_factory):
    with deployed(request.param, tmp_path_factory.mktemp(f"airflow-{request.param}")) as running:
        yield running


def on(*versions):
    return pytest.mark.parametrize("airflow", versions, indirect=True, scope="module")


# Tests are grouped by the place of their version in its list, so the one that has a test of its own comes first.
on_each = on("3.2.1", "3.1.8", "3.0.0")


@on_each
def test_thirty_tables_are_followed_through_a_restart_of_the_triggerer(airflow):
    airflow.append_to_each(0)
    airflow.require_followed()
    airflow.append_to_each(100)  # the triggerer dies while it is reporting these
    airflow.servers.kill("triggerer")
    airflow.append_to_each(200)
    airflow.servers.start("triggerer")
    airflow.require_followed()
    airflow.append_to_each(300)
    airflow.require_followed()
    assert len(airflow.ids("db.all")) == 120


@on_each
def test_a_killed_task_writes_once_and_its_commit_is_reported_once(airflow):
    """By its outlet if its retry succeeds, and else by the watcher. A clear then adds nothing."""
    before = {name: len(airflow.events(name)) for name in TABLES[:2]}
    airflow.trigger("produce")
    assert airflow.finish("produce") == {"retried": ("success", 2), "doomed": ("failed", 1)}
    airflow.require_followed()
    new = [[event.get("from_trigger", False) for event in airflow.events(name)[n:]] for name, n in before.items()]
    assert new == [[False], [True]]
    airflow.call("POST", "/dags/produce/dagRuns/manual/clear", {"dry_run": False})
    assert airflow.finish("produce") == {"retried": ("success", 3), "doomed": ("success", 2)}
    assert (airflow.ids("db.t0"), airflow.ids("db.t1")) == ([0, 100, 200, 300, 1001], [1, 101, 201, 301, 2001])


@on_each
def test_a_deferred_sensor_wakes(airflow):
    airflow.trigger("wait")
    airflow.until("the sensor was waiting", lambda: airflow.tasks("wait")["deferred"][0] in ("deferred", *FINISHED))
    assert airflow.tasks("wait") == {"deferred": ("deferred", 1)}
    airflow.catalog.load_table("db.t0").append([{"id": 3000}])
    assert airflow.finish("wait") == {"deferred": ("success", 1)}


@on_each
def test_with_no_default_connection_a_task_uses_the_default_catalog(airflow):
    airflow.trigger("by_default")
    assert airflow.finish("by_default") == {"load": ("success", 1)}
    assert list((airflow.servers.home.parent / "home").rglob("*.parquet"))


@on("3.2.1")
def test_a_partitioned_run_replaces_its_day_and_starts_a_plain_dag(airflow):
    def copied():
        return airflow.catalog.table_exists("db.days_copy") and airflow.ids("db.days_copy")

    hours = {1: (28, 22), 2: (28, 23), 3: (29, 21), 4: (29, 22)}  # on both sides of two midnights in Berlin
    table = airflow.catalog.create_table("db.days", pa.schema([("id", pa.int64()), ("at", pa.timestamp("us", "UTC"))]))
    table.append([{"id": n, "at": datetime(2026, 3, *at, tzinfo=UTC)} for n, at in hours.items()])
    airflow.until("the old rows were copied", lambda: copied() == [1, 2, 3, 4])
    airflow.call("PATCH", "/dags/partitioned", {"is_paused": False})
    airflow.until("the partition's run ended", lambda: set(airflow.runs("partitioned")) & set(FINISHED))
    assert airflow.ids("db.days") == [1, 4, 9]
    airflow.until("the plain DAG followed", lambda: copied() == [1, 4, 9])
