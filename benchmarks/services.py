"""Work that involves more than the library: Dagster, and object storage with latency."""

import json
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from benchmarks.harness import FOLDER, duration, lineitem, print_table, scratch_folder, timed
from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.storage.cache import clear_caches
from tests.catalogs.loopback import Proxy
from tests.engines.servers import minio

DELAY = 0.020


def backfill(repeats):
    lineitem()
    uv, peer = Path(sys.executable).with_name("uv"), FOLDER / "dagster-iceberg"
    if not peer.exists():  # it pins an older PyIceberg, so it has an environment of its own
        import dagster

        packages = [
            "dagster-iceberg==0.3.14",
            f"dagster=={dagster.__version__}",
            "pyiceberg[sql-sqlite,pyiceberg-core]",
        ]
        subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, peer], check=True)
        subprocess.run([uv, "pip", "install", "--quiet", "--python", peer / "bin/python", *packages], check=True)
    seconds, outcomes = {"ours": [], "peer": []}, set()
    for library, python in [("ours", sys.executable), ("peer", peer / "bin/python")] * repeats:
        with scratch_folder() as folder:
            command = [
                python,
                "-W",
                "ignore",
                "-m",
                "benchmarks.backfill",
                library,
                folder,
                FOLDER / "lineitem.parquet",
            ]
            elapsed, *outcome = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        seconds[library].append(elapsed)
        outcomes.add(tuple(outcome))
    assert len(outcomes) == 1, outcomes
    ours, theirs = map(statistics.median, seconds.values())
    line = ["Dagster backfill of 30 days", duration(ours), duration(theirs), f"{theirs / ours:.1f}x"]
    print_table(["Work", "Ours", "dagster-iceberg 0.3.14", "Ratio"], [line])


def latency(repeats):
    lines = []
    with minio() as server, Proxy(server.endpoint) as proxy, scratch_folder() as folder:
        proxy.before, requests = lambda _: time.sleep(DELAY), proxy.requests
        properties = replace(server, endpoint=proxy.uri).properties
        catalog = load_catalog("lake", uri=f"sqlite:///{folder}/catalog.db", warehouse="s3://lake/tables", **properties)
        rows = lineitem().slice(0, 8400)
        small = catalog.create_table("db.small", rows.schema)
        wide = catalog.create_table("db.wide", rows.schema, ["month(l_shipdate)"])
        small.append(rows.slice(0, 100))
        works = {
            "100-row append": lambda: small.append(rows.slice(0, 100)),
            "Append into 83 partitions": lambda: wide.append(rows),
            "Scan of those files": lambda: wide.scan().to_arrow(),
            "Delete and expire them": lambda: (wide.delete("true"), wide.expire_snapshots(timedelta(0))),
        }
        measured = {name: [] for name in works}
        for name, work in list(works.items()) * repeats:
            clear_caches()
            requests.clear()
            measured[name].append((timed(work)[0], len(requests)))
        for name, pairs in measured.items():
            seconds, count = map(statistics.median, zip(*pairs, strict=True))
            lines.append([name, f"{count:.0f}", duration(count * DELAY), duration(seconds)])
    print_table(["MinIO, 20 ms added", "Requests", "Their delays, if one by one", "Time"], lines)
