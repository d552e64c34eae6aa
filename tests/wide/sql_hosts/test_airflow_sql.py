"""IcebergSQLOperator, with real Airflow. The checks themselves are in tests/airflow_tests/inside/."""

import subprocess
import sys

import pytest

from examples.airflow_home import environment
from tests.airflow_tests.launch import Outcomes, checks_in

PARSE = """
import sys
from airflow.sdk import DAG, BaseOperator, BaseSensorOperator, task
before = set(sys.modules)
from iceberg_orchestrate.airflow import IcebergSQLOperator, sql_schedule
with DAG("d", schedule=sql_schedule("from db.s")):
    IcebergSQLOperator(task_id="t", table="db.t", sql="from db.s")
print(sorted({"pyarrow", "numpy", "pandas", "duckdb"} & (set(sys.modules) - before)))
"""

WITHOUT_EXTRA = """
import sys
sys.modules["duckdb"] = sys.modules["sqlglot"] = None
from iceberg_orchestrate import MissingExtra
from iceberg_orchestrate.airflow import sql_schedule
from iceberg_orchestrate.dagster import sql_asset
for declare in (lambda: sql_schedule("from db.s"), lambda: sql_asset("t", "from db.s")):
    try:
        declare()
    except MissingExtra as error:
        print("iceberg-orchestrate[sql]" in str(error))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return Outcomes(sys.executable, tmp_path_factory.mktemp("airflow"), ["check_sql"])


@pytest.mark.parametrize("check", checks_in("check_sql"))
def test_in_airflow(outcomes, check):
    outcomes.require_passed(check)


def printed(program, folder):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=environment(folder), capture_output=True, text=True, check=True).stdout.split()


def test_parsing_imports_nothing_heavy(tmp_path):
    assert printed(PARSE, tmp_path)[-1] == "[]"


def test_the_adapters_import_without_the_extra_and_then_name_it(tmp_path):
    assert printed(WITHOUT_EXTRA, tmp_path)[-2:] == ["True", "True"]
