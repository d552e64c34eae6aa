"""The package as users get it: in a new environment outside the checkout, from a wheel or from a git URL."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
UV = Path(sys.executable).parent / "uv"

LIBRARY = """
import sys
from pathlib import Path
import iceberg_orchestrate
from iceberg_orchestrate import Run, load_catalog

package = Path(iceberg_orchestrate.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists(), package
table = load_catalog().load_table("db.t")
for _ in range(2):
    table.append([{"id": 2, "name": "b"}], run=Run("once"))
table.upsert([{"id": 1, "name": "z"}], on=["id"])
table.compact()
"""

MISSING_EXTRAS = """
import importlib, importlib.util
from iceberg_orchestrate import MissingExtra, load_catalog

scan = load_catalog().load_table("db.t").scan()
attempts = {
    "dagster": lambda: importlib.import_module("iceberg_orchestrate.dagster"),
    "airflow": lambda: importlib.import_module("iceberg_orchestrate.airflow").IcebergWriteOperator,
    "pandas": scan.to_pandas,
    "polars": scan.to_polars,
}
for extra, attempt in attempts.items():
    assert importlib.util.find_spec(extra) is None, f"{extra} came without its extra"
    try:
        attempt()
    except MissingExtra as error:
        print(error)
"""

DAGSTER = """
import dagster as dg
import pyarrow as pa
from iceberg_orchestrate.dagster import IcebergIOManager

@dg.asset
def numbers() -> pa.Table:
    return pa.table({"id": [1, 2]})

@dg.asset
def out(numbers: pa.Table) -> pa.Table:
    return numbers.slice(1)

assert dg.materialize([numbers, out], resources={"io_manager": IcebergIOManager(namespace="db")}).success
"""

AIRFLOW = """
from airflow.sdk import DAG
from iceberg_orchestrate.airflow import IcebergWriteOperator

with DAG("installed"):
    IcebergWriteOperator(task_id="load", table="db.out", source="out.csv")
"""


@dataclass
class Site:
    """An environment, and an empty folder to work in."""

    folder: Path
    source: str

    def install(self, extra=""):
        constraints = ROOT / "constraints.txt"
        requirement = f"iceberg-orchestrate{extra} @ {self.source}"
        self._call(UV, "pip", "install", "--python", self.folder / "env", "--constraint", constraints, requirement)

    def run(self, program, *arguments, code=0):
        return self._call(self.folder / "env" / "bin" / program, *arguments, code=code)

    def command(self, line, code=0):
        return self.run("iceberg-orchestrate", *line.split(), code=code)

    def _call(self, *arguments, code=0):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "AIRFLOW", "DAGSTER_HOME"))}
        environment = inherited | {
            "ICEBERG_ORCHESTRATE_HOME": str(self.folder / "home"),
            "AIRFLOW_HOME": str(self.folder / "airflow"),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
        }
        done = subprocess.run(arguments, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == code, done.stdout[-4000:] + done.stderr[-4000:]
        return done


def wheel_url(folder):
    subprocess.run([UV, "build", "--quiet", "--wheel", "--out-dir", folder / "dist", ROOT], check=True)
    (wheel,) = (folder / "dist").glob("*.whl")
    return wheel.as_uri()


def git_url(_):
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    return f"git+{ROOT.as_uri()}@{head}"


def dagster_writes(site):
    site.run("python", "-c", DAGSTER)


def airflow_writes(site):
    (site.folder / "out.csv").write_text("id\n2\n")
    (site.folder / "airflow" / "dags").mkdir(parents=True)
    (site.folder / "airflow" / "dags" / "installed.py").write_text(AIRFLOW)
    site.run("airflow", "db", "migrate")
    site.run("airflow", "dags", "test", "installed")


@pytest.mark.parametrize("make_url", [wheel_url, git_url])
@pytest.mark.parametrize(("extra", "orchestrate"), [("airflow", airflow_writes), ("dagster", dagster_writes)])
def test_with_no_extras_and_then_with_one(tmp_path, make_url, extra, orchestrate):
    site = Site(tmp_path, make_url(tmp_path))
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, tmp_path / "env"], check=True)
    site.install()

    (tmp_path / "a.csv").write_text("id;name\n1;a\n")
    site.command("load db.t a.csv")
    site.run("python", "-c", LIBRARY)
    assert sorted(site.command("scan db.t --where id>0 --format csv").stdout.split()) == ["1,z", "2,b", "id,name"]
    site.command("health db --html page.html")
    assert "--ink" in (tmp_path / "page.html").read_text(encoding="utf-8")  # the style sheet is packaged

    advice = site.run("python", "-c", MISSING_EXTRAS).stdout
    advice += site.command("load db.t a.csv --format excel", code=2).stderr
    for missing in ("dagster", "airflow", "pandas", "polars", "excel"):
        assert f"pip install 'iceberg-orchestrate[{missing}]'" in advice

    site.install(f"[{extra}]")
    orchestrate(site)
    assert json.loads(site.command("scan db.out --format json").stdout) == [{"id": 2}]
    assert json.loads(site.command("history db.out --format json").stdout)[0]["orchestrator"] == extra
