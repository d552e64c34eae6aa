"""New files under a real scheduler and triggerer. The tests share them, and run in order."""

import json
from pathlib import Path

import pytest

from examples.airflow_servers import Deployment
from iceberg_orchestrate import load_catalog
from tests.engines.airflow_tests.running import FINISHED, RunningAirflow
from tests.engines.servers import free_port
from tests.ingest.landing import Landing


class Airflow(RunningAirflow):
    def arrivals(self):
        found = self.query("SELECT extra FROM asset_event ORDER BY id")
        return [[Path(file).name for file in json.loads(extra)["payload"]["files"]] for (extra,) in found]

    def reported(self):
        return [json.loads(value)["reported"] for (value,) in self.query("SELECT value FROM asset_state_store")]

    def ended(self, count):
        self.until(f"{count} runs ended", lambda: sum(state in FINISHED for state in self.runs("load")) >= count)
        return sorted(self.runs("load"))

    def settle(self, count):
        states = self.ended(count)
        self.until("the watcher saw that no file waits", lambda: self.reported() == [None])
        return states


@pytest.fixture(scope="module")
def landing(tmp_path_factory):
    return Landing(tmp_path_factory.mktemp("landing"))


def deliver(landing, name, *lines):
    """In one step, since a poll between the writing and the dating of a file would see two versions."""
    target = landing.folder / name
    target.parent.mkdir(exist_ok=True)
    Path(landing.put("unfinished", *lines)).replace(target)


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, landing):
    folder = tmp_path_factory.mktemp("deployment")
    (folder / ".pyiceberg.yaml").write_text("default-catalog: default\n")
    settings = {
        "LANDING": str(landing.folder),
        "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "300",
        "AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "360",
        "AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "15",  # until a dead triggerer's work is taken over
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ICEBERG_ORCHESTRATE_HOME", str(folder / "home"))
        patch.setenv("PYICEBERG_HOME", str(folder))
        catalog = load_catalog()
        servers = Deployment(folder / "airflow", free_port(), Path(__file__).parent / "dags", settings)
    with servers:
        running = Airflow(servers, catalog)
        running.until("the DAGs were parsed", lambda: running.call("GET", "/dags")["total_entries"] == 2)
        yield running


def test_a_file_starts_one_run(airflow, landing):
    deliver(landing, "orders/a.csv", 1)
    assert (airflow.settle(1), airflow.arrivals(), airflow.ids("db.t")) == (["success"], [["a.csv"]], [1])


def test_a_file_that_arrives_while_the_triggerer_is_dead_is_loaded(airflow, landing):
    airflow.servers.kill("triggerer")
    deliver(landing, "orders/b.csv", 2)
    airflow.servers.start("triggerer")
    assert (airflow.settle(2), airflow.arrivals()[1:], airflow.ids("db.t")) == (["success"] * 2, [["b.csv"]], [1, 2])


def test_a_rollback_makes_a_file_new_again(airflow):
    table = airflow.catalog.load_table("db.t")
    table.rollback(table.snapshot().parent_id)
    assert (airflow.settle(3), airflow.arrivals()[2:], airflow.ids("db.t")) == (["success"] * 3, [["b.csv"]], [1, 2])


def test_a_bad_file_fails_one_run_and_its_correction_starts_another(airflow, landing):
    deliver(landing, "orders/c.csv", "three,30")
    assert airflow.ended(4) == ["failed", *["success"] * 3]
    deliver(landing, "orders/c.csv", 3)
    assert airflow.settle(5) == ["failed", *["success"] * 4]
    assert (airflow.arrivals()[3:], airflow.ids("db.t")) == ([["c.csv"]] * 2, [1, 2, 3])


def test_a_deferred_sensor_wakes(airflow, landing):
    airflow.trigger("wait")
    airflow.until("the sensor was deferred", lambda: airflow.tasks("wait") == {"wait": ("deferred", 1)})
    deliver(landing, "late/a.csv", 1)
    assert airflow.finish("wait") == {"wait": ("success", 1)}
