"""A small warehouse as one version stored it, in a zip file. Its paths are in fsspec's memory://, so it works anywhere.

A new stored format gets a new file, and the old ones stay: python -m tests.compatibility.stored format-7.zip
"""

import contextlib
import json
import os
import sqlite3
import sys
import tempfile
import zipfile
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import dagster as dg
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from iceberg_orchestrate import NewFiles, Query, Run, load_catalog
from iceberg_orchestrate.dagster import IcebergCatalogResource, snapshot_sensor
from iceberg_orchestrate.steps.step import Step
from iceberg_orchestrate.storage.cache import clear_caches
from tests.steps import output, write

FOLDER = Path(__file__).parent
FORMATS = ["format-1.zip", "format-2.zip", "format-3.zip", "format-4.zip", "format-5.zip", "format-6.zip"]
WAREHOUSE = "memory://stored"
SCHEMA = pa.schema([("day", pa.date32()), ("n", pa.int64())])
MERGED = pa.schema([("id", pa.int64()), ("lsn", pa.int64()), ("v", pa.string())])
COUNTS = "select id, count(*) as n from db.landed group by id"
FEED = {"on": "id", "order_by": "lsn", "delete_when": "op = 'd'", "exclude": "op"}


def properties(folder):
    return {"uri": f"sqlite:///{folder}/stored.db", "warehouse": WAREHOUSE}


def row(day, n):
    return [{"day": date(2026, 3, day), "n": n}]


def run_of(day):
    return Run(f"2026-03-0{day}", orchestrator="cron", job="nightly/eu", step="load")


def dagster_tick(folder, cursor):
    days = dg.DailyPartitionsDefinition("2026-03-01", end_date="2026-03-09")
    report = dg.asset(name="report", partitions_def=days)(lambda: None)
    job, resource = (
        dg.define_asset_job("reports", [report]),
        IcebergCatalogResource(name="lake", properties=properties(folder)),
    )
    sensor = snapshot_sensor("db.source", job, catalog=resource, partition_expr="day")
    definitions = dg.Definitions([report], sensors=[sensor], jobs=[job])
    with (
        dg.DagsterInstance.ephemeral() as instance,
        dg.build_sensor_context(instance, cursor, definitions=definitions) as context,
    ):
        return sensor.evaluate_tick(context)


def save_branches(catalog):
    """What format 2 added: stored filters, undone writes, replaced tries, expired keys and receipts."""
    table = catalog.create_table("db.branches", SCHEMA)
    for day in (1, 2):
        table.append(row(day, day), run=run_of(day))
    table.expire_snapshots(older_than=table.snapshot().committed_at)
    table.append(row(3, 666), run=Run("bad"))
    table.append(row(4, 4), branch="has-bad")
    table.undo("bad")
    for generation, n in enumerate([666, 5]):
        table.overwrite(row(5, n), "day = '2026-03-05'", branch="staged", run=Run("fix", generation=generation))


def save_steps(catalog):
    """What format 3 added: checkpoints, also a cleared one, and the marks of a branch deployment."""
    for name in ("db.pages", "db.expired_pages"):
        table = catalog.create_table(name, SCHEMA)
        for page, api in enumerate(["old", "api"], 1):
            table.append(row(page, page), consumed=table.checkpoint(api).advanced_to({"page": page}))
        step = Step(lambda name=name: [output(catalog, name)], full_refresh=True)
        step.consume(step.checkpoint("api").advanced_to({"page": 3}))
        step.commit([(step.outputs[0], row(3, 3))])
    table.append(row(4, 4))
    table.expire_snapshots(older_than=table.snapshot().committed_at)
    for name in ("db.draft", "db.pages"):
        write(catalog, {"table": name, "branch": "pr", "is_draft": True, "evolve_schema": True}, [{"score": "high"}])


def save_written_keys(catalog):
    """What format 4 added, for catalogs without history."""
    table = catalog.create_table("db.no_history", SCHEMA, properties={"orchestrate.history": False})
    for day in (1, 2):
        table.append(row(day, day), run=run_of(day))
    table.expire_snapshots(older_than=table.snapshot().committed_at)


def save_merges(catalog):
    """What format 5 added: a merge's memory, and the marks of an erasure."""
    table, copy = (catalog.create_table(name, MERGED) for name in ("db.merged", "db.merged_copy"))
    table.merge(
        [{"id": 1, "lsn": 3, "v": "a"}, {"id": 9, "lsn": 3, "v": "erased"}], "id", order_by="lsn", delete_missing=True
    )
    table.merge([{"id": 2, "lsn": 5, "op": "d"}, {"id": 1, "lsn": 6, "op": "u"}], run=Run("feed"), **FEED)
    batch = table.consumer("copy", into=copy, reads="changelog").poll()
    copy.merge(batch, "id", consumed=batch)
    table.set_properties({"orchestrate.merge.remember-ms": 2**60})  # or it would not be there for later versions
    table.erase("id = 9")


def landed_files():
    options = {"on_change": "replace", "file_column": "v", "bad_rows": "quarantine", "min_age": timedelta(0)}
    return NewFiles(f"{WAREHOUSE}/landing/*.csv", **options)


def land(name, text):
    """Always with the same version, which the archive does not keep."""
    memory = fsspec.filesystem("memory")
    memory.pipe(f"/stored/landing/{name}", text.encode())
    memory.store[f"/stored/landing/{name}"].created = datetime(2026, 3, 1, tzinfo=UTC)


def tied_rows(count):
    """A query that needs no database file, whose path would be part of its position."""
    numbers = (
        "with recursive n(id) as (select 1 union all select id + 1 from n where id < {}) select id, 7 as lsn from n"
    )
    return Query("sqlite://", numbers.format(count), cursor="lsn")


def save_loads(catalog, folder):
    """What format 6 added: a record of files with its logs, queries' positions, added files, and a refresh."""
    land("a.csv", "id\n1\nbad\n")
    catalog.create_table("db.landed", MERGED).append(landed_files())
    for count in (3, 100):  # their fingerprints are in the checkpoint, and in a companion
        catalog.create_table(f"db.queried_{count}", MERGED).append(tied_rows(count))
    pq.write_table(pa.table({"id": [1]}), folder / "old.parquet")
    fsspec.filesystem("memory").pipe("/stored/old.parquet", (folder / "old.parquet").read_bytes())
    catalog.create_table("db.added", MERGED).add_files([f"{WAREHOUSE}/old.parquet"])
    catalog.refresh("db.refreshed", COUNTS)


def save(archive, folder):
    os.environ["AIRFLOW_HOME"] = str(folder / "airflow")  # importing Airflow writes there
    from tests.compatibility.airflow_state import saved_state

    catalog = load_catalog("lake", **properties(folder))
    source = catalog.create_table("db.source", SCHEMA, ["day"])
    for day in (1, 2):
        source.append(row(day, day), run=run_of(day))
    for name in ("db.in_summary", "db.in_mirror"):
        target = catalog.create_table(name, SCHEMA)
        batch = source.consumer("copy", into=target).poll()
        target.append(batch, consumed=batch)
    target.compact()
    target.expire_snapshots(older_than=target.snapshot().committed_at)
    assert target.inspect.snapshots().num_rows == 1
    cursors = {"watcher": source.watcher().poll().cursor, "dagster": dagster_tick(folder, None).cursor}
    cursors["airflow"] = saved_state(catalog, SCHEMA, row(1, 1))
    source.append(row(3, 3), run=run_of(3))
    save_branches(catalog)
    save_steps(catalog)
    save_written_keys(catalog)
    save_merges(catalog)
    save_loads(catalog, folder)
    with (
        zipfile.ZipFile(archive, "x", zipfile.ZIP_DEFLATED) as out,
        contextlib.closing(sqlite3.connect(folder / "stored.db")) as db,
    ):
        out.writestr("catalog.sql", "\n".join(db.iterdump()))
        out.writestr("cursors.json", json.dumps(cursors))
        for path, data in fsspec.filesystem("memory").cat("/stored", recursive=True, on_error="omit").items():
            out.writestr(path.lstrip("/"), data)


@contextlib.contextmanager
def restored(archive, folder):
    """Yields the catalog and the saved cursors."""
    clear_caches()
    memory = fsspec.filesystem("memory")
    with zipfile.ZipFile(FOLDER / archive) as saved, contextlib.closing(sqlite3.connect(folder / "stored.db")) as db:
        db.executescript(saved.read("catalog.sql").decode())
        memory.pipe({f"/{name}": saved.read(name) for name in saved.namelist() if name.startswith("stored/")})
        cursors = json.loads(saved.read("cursors.json"))
    try:
        yield load_catalog("lake", **properties(folder)), cursors
    finally:
        memory.rm("/stored", recursive=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        save(FOLDER / sys.argv[1], Path(scratch))
