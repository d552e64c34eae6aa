"""The provider, with real Airflow. The checks themselves are in inside/."""

import json
import subprocess
import sys

import pytest

from examples.airflow_home import DAGS, environment
from tests.airflow_tests.launch import Outcomes, checks_in

TOPICS = ("write", "once", "sensor", "upkeep", "tables", "steps", "connections", "assets", "stored", "dags", "guide")
TOPICS += ("polling", "partitions", "erasure", "merge", "new_files", "files_asset")
MODULES = [f"check_{topic}" for topic in TOPICS]

PARSE = """
import json, runpy, sys
from pathlib import Path
from airflow.sdk import DAG, BaseOperator, BaseSensorOperator, task
before = set(sys.modules)
import iceberg_orchestrate.airflow as provider
for name in provider.__all__:
    getattr(provider, name)
provider.new_files_asset("/landing/*.csv", "db.t")
provider.IcebergNewFilesSensor(task_id="wait", source="/landing/*.csv", table="db.t")
sys.path.append(sys.argv[1])
for path in Path(sys.argv[1]).glob("*.py"):
    runpy.run_path(path)
print(json.dumps([sorted(set(sys.modules) - before), sorted(sys.modules)]))
"""

# The slow ones run in tests/engines/airflow_tests/test_newest_version.py.
SLOW_MODULES = [f"check_{topic}" for topic in ("once", "sensor", "upkeep", "tables", "assets", "dags", "polling")]
SLOW_MODULES += ["check_new_files", "check_files_asset"]
QUICK_MODULES = [module for module in MODULES if module not in SLOW_MODULES]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return Outcomes(sys.executable, tmp_path_factory.mktemp("airflow"), QUICK_MODULES)


@pytest.mark.parametrize("check", checks_in(*QUICK_MODULES))
def test_in_airflow(outcomes, check):
    outcomes.require_passed(check)


def test_parsing_imports_nothing_heavy_and_opens_no_catalog(tmp_path, isolated_home):
    command = [sys.executable, "-c", PARSE, DAGS]
    output = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True, check=True).stdout
    added, loaded = json.loads(output.splitlines()[-1])
    assert not {"pyarrow", "numpy", "fastavro", "pandas", "pyiceberg"} & set(added)
    core = {name.removeprefix("iceberg_orchestrate.") for name in loaded if name.startswith("iceberg_orchestrate.")}
    light = {
        "errors",
        "lazy",
        "version",
        "spec",
        "run",
        "wording",
        "spec.expressions",
        "spec.merge_options",
        "maintenance",
        "maintenance.policy",
    }
    assert {name for name in core if not name.startswith("airflow")} <= light
    assert not isolated_home.exists()


def test_without_airflow_the_import_names_the_extra():
    program = "import sys; sys.modules['airflow'] = None; import iceberg_orchestrate.airflow"
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "MissingExtra" in error.splitlines()[-1]
    assert "iceberg-orchestrate[airflow]" in error
