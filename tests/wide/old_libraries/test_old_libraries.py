"""The tests of the core, run again on the libraries that managed Airflow pins; and Spark reading what those write."""

import subprocess
from pathlib import Path

import pytest

from examples.spark_story import start_spark
from tests.support import ROOT

VERSIONS = sorted(path.stem for path in Path(__file__).parent.glob("arrow-*.txt"))
EVERYTHING = ["tests/core", "tests/cli", "tests/values", "tests/formats", "tests/files"]
EVERYTHING += ["tests/ingest/test_add_files.py", "tests/ingest/test_new_files.py"]
# What handles rows. The rest depends on SQLAlchemy, fsspec and fastavro, of which the first environment has the oldest.
ROWS = [f"tests/core/test_{name}.py" for name in ("rows", "scans", "evolution", "streaming", "pruning_property")]
ROWS += [f"tests/core/test_{name}.py" for name in ("merge", "spill", "changelog")]
ROWS += [f"tests/cli/test_{name}.py" for name in ("load", "scan", "export")]
ROWS += ["tests/values", "tests/formats", "tests/files", "tests/ingest/test_add_files.py"]

WRITE = """
import sys, uuid
from decimal import Decimal
from iceberg_orchestrate import load_catalog

low, high = uuid.UUID(int=1), uuid.UUID(int=2**128 - 1)
kinds = {"n": "int", "id": "uuid", "short": "decimal(9, 2)", "long": "decimal(18, 2)", "text": "string"}
columns = [{"name": name, "type": kind} for name, kind in kinds.items()]
catalog = load_catalog("lake", type="sql", uri=f"sqlite:///{sys.argv[1]}/catalog.db", warehouse=sys.argv[1])
table = catalog.create_table(sys.argv[2], columns)
for n, key, amount, text in [(1, low, Decimal("-1.25"), ""), (2, high, Decimal("300.5"), "z" * 5000)]:
    row = {"n": n, "id": key, "short": amount, "long": amount, "text": text, "ids": [key]}
    table.append([row] * 300, evolve_schema=True)
table.compact(min_input_files=2)
"""


def run(version, *arguments):
    python = ROOT / ".engines" / version / "bin/python"
    done = subprocess.run([python, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=1800)
    print(done.stdout, done.stderr)
    assert done.returncode == 0


@pytest.mark.parametrize("version", VERSIONS)
def test_the_suites(version):
    suites = EVERYTHING if version == VERSIONS[0] else ROWS
    run(version, "-m", "pytest", "-q", "-p", "tests.wide.old_libraries.judges", "-p", "no:cacheprovider", *suites)


def test_spark_reads_and_filters_what_they_write(tmp_path):
    high = "ffffffff-ffff-ffff-ffff-ffffffffffff"
    with start_spark(tmp_path) as spark:
        for version in VERSIONS:
            name = "db." + version.replace("-", "_")
            run(version, "-c", WRITE, tmp_path, name)
            for where in (f"id = '{high}'", f"ids[0] = '{high}'", "short > 0", "long = 300.5", "text > 'y'"):
                found = spark.sql(f"SELECT n, id, ids, short, long FROM {name} WHERE {where}").collect()
                assert [(r.n, r.id, r.ids, r.short, r.long) for r in found] == [(2, high, [high], 300.5, 300.5)] * 300
