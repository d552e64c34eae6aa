"""Ingestion: a PostgreSQL table against dlt, and a poll of known files against listing them."""

import json
import os
import statistics
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import fsspec
import psycopg
import pyarrow as pa

from benchmarks.harness import duration, in_turn, print_table, scratch_catalog, scratch_folder
from benchmarks.postgres_load import DLT_SETTINGS
from iceberg_orchestrate import NewFiles
from iceberg_orchestrate.storage.cache import clear_caches
from tests.engines.servers import ENGINES, postgres
from tests.support import duckdb_query

ROWS = 1_000_000
FILES = 100_000
FILES_IN_A_FOLDER = 1000
DLT = ENGINES / "dlt/bin/python"
DLT_ENVIRONMENT = {"RUNTIME__DLTHUB_TELEMETRY": "false", "DO_NOT_TRACK": "1", "RUNTIME__LOG_LEVEL": "ERROR"}

SOURCE = f"""
create table t (
    id bigint primary key, customer integer, quantity integer, price numeric(12, 2), weight double precision,
    paid boolean, status varchar(16), note text, due date, updated_at timestamptz
);
insert into t
select n, n * 7919 % 50021, n % 50, n * 104729 % 1000003 / 100.0, n * 31 % 4001 / 8.0, n % 3 = 0,
    (array['open', 'paid', 'shipped', 'returned'])[n % 4 + 1], case when n % 10 > 0 then 'order ' || md5(n::text) end,
    date '2020-01-01' + (n % 2000)::int, timestamptz '2026-01-01 00:00Z' + n * interval '1.000001 second'
from generate_series(1::bigint, {ROWS}) n;
create table small as select * from t limit 100;
"""
# Every column, weighted by its row, in SQL that PostgreSQL and DuckDB share but for the microseconds of a time.
DIGEST = """
select count(*), count(distinct id), sum(id * customer), sum(id * quantity), sum(id * price),
    sum(id * (weight * 8)::bigint), sum(id * paid::int), sum(id * ascii(status) * length(status)), count(note),
    sum(id * ascii(md5(note))), sum(id * (due - date '2020-01-01')), sum({microseconds})
from t
"""


def _load(loader, uri, expected):
    with scratch_folder() as folder:
        python = sys.executable if loader == "ours" else DLT
        command = [python, "-W", "ignore", "-m", "benchmarks.postgres_load", loader, uri, folder]
        environment = os.environ | DLT_ENVIRONMENT | {"DLT_DATA_DIR": str(folder / "dlt")}
        seconds, location = json.loads(
            subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout
        )
        digest = DIGEST.format(microseconds="epoch_us(updated_at)")
        found = duckdb_query(SimpleNamespace(metadata_location=location), digest)
        assert tuple(column[0].as_py() for column in found.columns) == expected, (loader, found, expected)
    return seconds


def from_postgres(repeats):
    """Each load has a process of its own, and DuckDB checks its table against PostgreSQL's."""
    if not DLT.exists():
        raise RuntimeError(f"{DLT} is missing. Run benchmarks/install_dlt.sh.")
    seconds = {loader: [] for loader in ("ours", *DLT_SETTINGS)}
    with postgres() as uri, psycopg.connect(uri, autocommit=True) as connection:
        connection.execute(SOURCE)
        connection.execute("vacuum analyze")  # or the first reader would pay for it
        expected = connection.execute(DIGEST.format(microseconds="extract(epoch from updated_at) * 1000000")).fetchone()
        for loader in list(seconds) * repeats:
            seconds[loader].append(_load(loader, uri, expected))
    theirs = {loader: statistics.median(times) for loader, times in seconds.items()}
    ours = theirs.pop("ours")
    lines = []
    for loader, peer in sorted(theirs.items(), key=lambda pair: pair[1]):
        goal = "" if lines else f"2x{'' if peer / ours >= 2 else ', missed'}"
        lines.append([loader, duration(ours), duration(peer), f"{peer / ours:.1f}x", goal])
    print_table([f"{ROWS:,} rows from PostgreSQL: dlt's backend", "Ours", "dlt", "Ratio", "Goal"], lines)


def poll(repeats):
    """On local disk only, since MinIO takes many minutes to store the files. They are recorded without being read."""
    filesystem = fsspec.filesystem("file")
    with scratch_folder() as folder, scratch_catalog() as catalog:
        for number in range(FILES):
            path = folder / f"{number // FILES_IN_A_FOLDER:03d}" / f"{number:06d}.csv"
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"id\n{number}\n")
        table, pattern = catalog.create_table("db.t", pa.schema([("id", pa.int64())])), f"{folder}/**/*.csv"

        def load():
            return table.append(NewFiles(pattern, min_age=timedelta(0)))

        def polling():
            clear_caches()  # as in a task's new process
            return load, lambda result: known.scan().count() if result.snapshot_id is None else result

        def listing():
            return lambda: filesystem.glob(pattern, detail=True), len

        table.append(NewFiles(pattern, loaded_until=datetime.now(UTC), min_age=timedelta(0)))
        known = catalog.table("db.t__files")
        ours, bare = in_turn({"poll": polling, "list": listing}, {"poll": repeats, "list": repeats}).values()
        (folder / "000" / "late.csv").write_text("id\n-1\n")
        assert (load().added_rows, duckdb_query(table)["id"].to_pylist()) == (1, [-1])
    goal = f"1.5x{'' if ours <= 1.5 * bare else ', missed'}"
    line = ["Local disk", duration(ours), duration(bare), f"{ours / bare:.2f}x", goal]
    print_table([f"A poll of {FILES:,} known files", "Ours", "Listing them", "Ratio", "Goal"], [line])
