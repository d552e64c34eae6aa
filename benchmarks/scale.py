"""Whether cost follows the change: ten times the size, a year of commits, and streams larger than memory."""

import itertools
import multiprocessing
import os
import statistics
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.contenders import peak_bytes
from benchmarks.harness import FOLDER, duration, lineitem, print_table, scratch_catalog, timed
from iceberg_orchestrate import MaintenancePolicy, Run, col
from iceberg_orchestrate.storage.cache import clear_caches
from iceberg_orchestrate.storage.locations import local_path

NOW = timedelta(0)
WEEK = 7 * 24


def _by_rows(catalog, factor):
    rows = lineitem().slice(0, 290_000 * factor)
    table = catalog.create_table("db.t", rows.schema, ["year(l_shipdate)"])
    yield "append", lambda: table.append(rows)
    for _ in range(2):  # as in the race of scans, or this would measure the system's cost of fresh memory
        table.scan().to_arrow()
    yield "scan", lambda: table.scan().to_arrow()
    new = rows.take(list(range(0, len(rows), 100)))
    new = new.set_column(15, "l_comment", pa.repeat("changed", len(new)))
    yield "upsert of 1%", lambda: table.upsert(new, on=["l_orderkey", "l_linenumber"])
    yield "delete", lambda: table.delete("l_linenumber = 3")
    yield "sorted compaction", lambda: table.compact(strategy="sort", sort_by=["l_partkey"])


def _by_files(catalog, factor):
    rows = lineitem().slice(0, 10_000 * factor)
    rows = rows.append_column("part", pa.array([n % (150 * factor) for n in range(len(rows))]))
    table = catalog.create_table("db.t", rows.schema, ["part"])
    table.append(rows)
    yield "append", lambda: table.append(rows)
    yield "plan", lambda: table.scan("l_quantity > 10").plan_files()
    yield "overwrite of one partition", lambda: table.overwrite(rows.filter(pc.field("part") == 7), col("part") == 7)
    yield "health", table.health
    yield "compaction", table.compact
    yield "expiry", lambda: table.expire_snapshots(NOW)
    yield "orphan removal", table.remove_orphan_files


def _by_snapshots(catalog, factor):
    rows = lineitem().slice(0, 100)
    table, target = (catalog.create_table(name, rows.schema) for name in ("db.t", "db.target"))
    for number in range(100 * factor):
        table.append(rows, run=Run(str(number)))
    yield "append", lambda: table.append(rows, run=Run("last"))
    yield "watcher's first poll", lambda: table.watcher().poll()
    yield "consumer's first poll", table.consumer("c", into=target).poll
    yield "health", table.health
    yield "expiry", lambda: table.expire_snapshots(NOW)


def tenfold(repeats):
    """Each operation starts with nothing cached."""
    lines = []
    for grows, operations in (("rows", _by_rows), ("files", _by_files), ("snapshots", _by_snapshots)):
        seconds = {}
        for factor in (1, 10) * repeats:
            with scratch_catalog() as catalog:
                for name, work in operations(catalog, factor):
                    clear_caches()
                    seconds.setdefault(name, {1: [], 10: []})[factor].append(timed(work)[0])
        for name, times in seconds.items():
            small, large = map(statistics.median, times.values())
            lines.append([grows, name, duration(small), duration(large), f"{large / small:.1f}x"])
    print_table(["Ten times the", "Operation", "Before", "After", "Growth (at most 12x)"], lines)


def _hours(catalog, name):
    """An append for each hour and maintenance for each day, as the seconds that they took and the metadata's size.

    The clock cannot be sped up, so five days of retention are given as that many snapshots.
    """
    policy = MaintenancePolicy(older_than=NOW, retain_last=5 * 25)
    rows, start = lineitem().slice(0, 100), datetime(2026, 1, 1, tzinfo=UTC)
    table = catalog.create_table(name, rows.schema.append(pa.field("at", pa.timestamp("us", "UTC"))), ["day(at)"])
    for hour in itertools.count():
        batch = rows.append_column("at", pa.repeat(start + timedelta(hours=hour), 100))
        commit = timed(partial(table.append, batch, run=Run(str(hour))))[0]
        size = os.path.getsize(local_path(table.metadata_location))
        yield commit, size, timed(partial(table.maintain, policy))[0] if hour % 24 == 23 else None


def _figures_of_a_week(table, week):
    commits, sizes, upkeep = zip(*week, strict=True)
    folder = sum(path.stat().st_size for path in Path(local_path(table.location), "metadata").iterdir())
    return statistics.median(commits), max(sizes), folder, statistics.median(filter(None, upkeep))


def year():
    """One table's second week takes turns with another's last, since a machine's speed drifts over minutes."""
    with scratch_catalog() as catalog:
        ages = {"db.young": 2 * WEEK, "db.old": 8760}
        lives = [_hours(catalog, name) for name in ages]
        for life, hours in zip(lives, ages.values(), strict=True):
            list(itertools.islice(life, hours - WEEK))
        weeks = zip(*([next(life) for life in lives] for _ in range(WEEK)), strict=True)
        early, late = map(_figures_of_a_week, map(catalog.table, ages), weeks)
        assert [catalog.table(name).scan().count() for name in ages] == [100 * hours for hours in ages.values()]
    names = ("Commit time", "Metadata file", "Metadata folder", "Daily maintenance")
    show = (duration, lambda n: f"{n / 1024:.0f} KiB", lambda n: f"{n / 2**20:.1f} MiB", duration)
    lines = [[name, f(a), f(b), f"{b / a:.2f}x"] for name, f, a, b in zip(names, show, early, late, strict=True)]
    print_table(["8,760 hourly appends", "Second week", "Last week", "Growth"], lines)


def _stream(gigabytes):
    sent = 0
    while True:
        for batch in pq.ParquetFile(FOLDER / "lineitem.parquet", pre_buffer=False).iter_batches(65_536):
            if sent >= gigabytes * 10**9:
                return
            sent += batch.nbytes
            yield batch


def peak_of(work, *arguments):
    seconds, rows = timed(lambda: work(*arguments))
    return rows, seconds, peak_bytes()


def _append(table, gigabytes):
    return table.append(_stream(gigabytes)).added_rows


def _sort(table):
    return table.compact(strategy="sort", sort_by=["l_partkey", "l_orderkey"]).after.records


def memory():
    """Each in a process of its own, whose peak resident size counts, the interpreter and libraries included."""
    lines = []
    with scratch_catalog() as catalog:
        months = catalog.create_table("db.months", lineitem().schema, ["month(l_shipdate)"])
        single = catalog.create_table("db.single", lineitem().schema)
        _append(single, 2)
        for name, table, arguments in (
            ("A 10 GB stream into 84 partitions", months, (_append, months, 10)),
            ("Sorted compaction of a 2 GB partition", single, (_sort, single)),
        ):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                rows, seconds, peak = pool.apply(peak_of, arguments)
            assert rows == table.scan().count()
            lines.append(
                [name, f"{rows:,}", len(table.scan().plan_files()), duration(seconds), f"{peak / 10**6:.0f} MB"]
            )
    print_table(["Work", "Rows", "Files", "Time", "Peak memory (under 1 GB)"], lines)
