"""The Airflows that most managed services run, under their pins. They get the same checks as the newest."""

import json
import subprocess

import pytest

from examples.airflow_home import environment
from tests.airflow_tests.launch import python_of
from tests.engines.airflow_tests.versions import checks_of, outcomes_by_version
from tests.support import duckdb_query, rows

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
def outcomes(tmp_path_factory):
    return outcomes_by_version(tmp_path_factory)


@pytest.mark.parametrize(("version", "check"), checks_of("2.11.0", "3.0.6"))
def test_in_airflow(outcomes, version, check):
    outcomes(version).require_passed(check)


def test_an_airflow_2_worker_that_is_killed_after_its_commit_leaves_one_copy(catalog, tmp_path):
    python = python_of("2.11.0")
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
