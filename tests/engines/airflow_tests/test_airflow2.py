"""Airflow 2.11, in the environment that install.sh builds. It gets the same checks as Airflow 3."""

import json
import subprocess

import pytest

from examples.airflow_home import environment
from tests.airflow_tests.launch import ROOT, Outcomes, checks_in
from tests.engines.servers import postgres
from tests.support import duckdb_query, rows

MODULES = [
    f"check_{name}" for name in ("write", "once", "sensor", "upkeep", "tables", "steps", "connections", "postgres")
]

DAG_FILE = """
import os, signal
from datetime import datetime, timedelta
from airflow import DAG
from airflow.decorators import task

def die_on_first_try(context, result):
    if context["ti"].try_number == 1:
        os.kill(os.getpid(), signal.SIGKILL)

with DAG("load", schedule="@daily", start_date=datetime(2026, 1, 1)):
    @task.iceberg(table="db.t", retries=1, retry_delay=timedelta(0), post_execute=die_on_first_try, on_rerun="append")
    def load(ti=None):
        return [{"try_number": ti.try_number}]
    load()
"""


@pytest.fixture(scope="module")
def python():
    path = ROOT / ".engines/airflow2/bin/python"
    assert path.exists(), f"{path} is missing. Run tests/engines/airflow_tests/install.sh."
    return path


@pytest.fixture(scope="module")
def outcomes(python, tmp_path_factory):
    with postgres() as uri:
        variables = {"AIRFLOW_CONN_POSTGRES": "postgres://" + uri.partition("://")[2]}
        return Outcomes(python, tmp_path_factory.mktemp("airflow2"), MODULES, variables)


@pytest.mark.parametrize("check", checks_in(*MODULES))
def test_in_airflow_2(outcomes, check):
    outcomes.require_passed(check)


def test_a_worker_that_is_killed_after_its_commit_leaves_one_copy(python, catalog, tmp_path):
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags/load.py").write_text(DAG_FILE)
    variables = environment(tmp_path / "airflow", tmp_path / "dags")
    variables["PATH"] = f"{python.parent}:{variables['PATH']}"  # its executor starts `airflow`

    def airflow(*arguments):
        done = subprocess.run([python, "-m", "airflow", *arguments], env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    airflow("db", "migrate")
    listed = json.loads(airflow("providers", "list", "--output", "json").splitlines()[-1])
    assert "iceberg-orchestrate" in [provider["package_name"] for provider in listed]
    airflow("dags", "backfill", "load", "--start-date", "2026-01-01", "--end-date", "2026-01-01")
    assert len(list((tmp_path / "airflow/logs").rglob("attempt=*.log"))) == 2
    assert rows(duckdb_query(catalog.load_table("db.t"))) == [1]
