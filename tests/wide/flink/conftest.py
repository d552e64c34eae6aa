"""Flink in one Java process, which shares a SQLite catalog with this library."""

import json
import select
import subprocess
import time
import uuid

import pytest

from iceberg_orchestrate import load_catalog
from tests.engines.servers import ENGINES
from tests.support import snapshots_of

pytest.register_assert_rewrite("tests.wide.jobs")

HOME = ENGINES / "flink"
_PATIENCE_SECONDS = 120


class Flink:
    """The commands of Cluster.java. A table has one job at a time."""

    def __init__(self, process, log):
        self._process, self._log = process, log

    def __call__(self, action, table, **arguments):
        print(json.dumps({"do": action, "table": table.name, **arguments}), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], _PATIENCE_SECONDS)[0]:
            self._process.kill()  # or its late answer would be taken for the next one
        line = self._process.stdout.readline()
        assert line, f"Flink is gone:\n{self._log.read_text()[-4000:]}"
        if "error" in (answer := json.loads(line)):
            raise RuntimeError(answer["error"])
        return answer["result"]

    def read(self, table):
        return sorted(map(tuple, self("read", table)))

    def start(self, table, sink="FlinkSink", upsert=False, resume=None):
        return self("start", table, sink=sink, upsert=upsert, resume=resume)

    def commit(self, table, rows):
        """Send rows, take a checkpoint, wait until the sink has committed it, and return its path."""
        self("send", table, rows=rows)
        path = self("checkpoint", table)
        *_, job, name = path.split("/")
        wanted = {"flink.job-id": job, "flink.max-committed-checkpoint-id": name.removeprefix("chk-")}
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not any(wanted.items() <= snapshot.summary.items() for snapshot in snapshots_of(table)):
            self("check", table)
            assert time.monotonic() < deadline, f"{path} was not committed"
            time.sleep(0.02)
        return path


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("flink")


@pytest.fixture(scope="session")
def lake(folder):
    catalog = load_catalog("lake", uri=f"sqlite:///{folder}/catalog.db", warehouse=folder / "warehouse")
    catalog.create_namespace("db")
    return catalog


@pytest.fixture
def name():
    return f"db.t{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def flink(folder, lake):
    assert (HOME / "built-from").exists(), "Flink is missing. Run tests/wide/flink/install.sh."
    opened = [f"--add-opens=java.base/java.{part}=ALL-UNNAMED" for part in ("util", "util.concurrent", "lang", "nio")]
    java = ["java", "-Xmx1500m", "-XX:TieredStopAtLevel=1", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", *opened]
    command, log = [*java, "-cp", f"{HOME}:{HOME}/jars/*", "Cluster", folder], folder / "flink.log"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with log.open("wb") as errors, subprocess.Popen(command, cwd=folder, stderr=errors, **pipes) as process:
        try:
            yield Flink(process, log)
        finally:
            process.terminate()
