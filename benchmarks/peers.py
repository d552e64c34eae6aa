"""The same work by this library and by each peer, on one SQLite catalog and local disk."""

import itertools
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.contenders import KEY, in_new_process, our_plan, pyiceberg_plan
from benchmarks.harness import OURS, PEER, WITHOUT_FAST, Row, digest, in_turn, lineitem, timed
from iceberg_orchestrate.storage.cache import clear_caches
from iceberg_orchestrate.storage.locations import local_path
from tests.engines.spark.judging import java_table
from tests.support import duckdb_connection, duckdb_query, pyiceberg_catalog

BARE = "bare pyarrow"
SELECTIVE = "l_orderkey = 600001"  # statistics alone decide it, so every manifest is read


class Arena:
    def __init__(self, catalog, folder, spark, repeats):
        self.catalog, self.folder, self.spark, self.repeats = catalog, folder, spark, repeats
        self.theirs, self.numbers = pyiceberg_catalog(catalog), itertools.count()

    def new_table(self, partition_by=()):
        return self.catalog.create_table(f"db.t{next(self.numbers)}", lineitem().schema, partition_by)

    def contents(self, table):
        """As DuckDB reads them, whoever wrote them."""
        return digest(duckdb_query(table, "SELECT l_orderkey, l_quantity, l_comment FROM t"))

    def race(self, contenders, is_brief=False):
        """Brief work varies most, so it gets three times the turns. Spark's is never brief."""
        turns = dict.fromkeys(contenders, self.repeats * (3 if is_brief else 1))
        return in_turn(contenders, turns | {"Spark": self.repeats if self.spark else 0})

    def writer(self, work_on, partition_by=(), base=None):
        """A contender that works on a new table, which is checked and then dropped."""

        def prepare():
            table = self.new_table(partition_by)
            if base is not None:
                table.append(base)

            def check(_):
                found = self.contents(table)
                self.catalog.drop_table(table.name, purge=True)
                return found

            return work_on(table), check

        return prepare

    def cached_in_spark(self, rows):
        """Spark starts from its own memory, as the others start from Arrow's."""
        path = str(self.folder / f"input{next(self.numbers)}.parquet")
        pq.write_table(rows, path, row_group_size=250_000)
        self.spark.catalog.clearCache()
        frame = self.spark.read.parquet(path).cache()
        frame.count()
        return frame

    def bare_write(self, parts):
        def write(numbered):
            path = self.folder / f"bare{numbered[0]}.parquet"
            pq.write_table(numbered[1], path, compression="zstd")
            return path

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(write, enumerate(parts)))


def bare_contents(paths):
    found = digest(pa.concat_tables(pq.read_table(p, columns=["l_orderkey", "l_quantity", "l_comment"]) for p in paths))
    for path in paths:
        path.unlink()
    return found


def small_appends(arena):
    """One table each, and one commit each in turn."""
    tables = {name: arena.new_table() for name in (OURS, PEER, "Polars", *(["Spark"] if arena.spark else []))}
    theirs, polars = (arena.theirs.load_table(tables[name].name) for name in (PEER, "Polars"))
    prepared = {
        OURS: lambda rows: partial(tables[OURS].append, rows),
        PEER: lambda rows: partial(theirs.append, rows),
        "Polars": lambda rows: partial(pl.from_arrow(rows).lazy().sink_iceberg, polars.refresh(), mode="append"),
        "Spark": lambda rows: arena.spark.createDataFrame(rows).coalesce(1).writeTo(tables["Spark"].name).append,
    }
    seconds = {name: [] for name in tables}
    for number, name in itertools.product(range(510), tables):
        seconds[name].append(timed(prepared[name](lineitem().slice(number * 100, 100)))[0])
    assert len(set(map(arena.contents, tables.values()))) == 1
    for work, reach, part in (("first 100 snapshots", 4, slice(100)), ("at 500 snapshots", 15, slice(490, 510))):
        yield Row(f"100-row append, {work}", reach, {name: statistics.median(s[part]) for name, s in seconds.items()})


def large_appends(arena):
    for work, reach, count, unit in (
        ("Append 3M rows", 1.3, None, None),
        ("Append 3M rows into 84 partitions", 1.3, None, "month"),
        ("Append 1M rows into 2,526 partitions", 6, 1_000_000, "day"),
    ):
        yield Row(work, reach, _append(arena, lineitem().slice(0, count), unit))


def _append(arena, rows, unit):
    def split():
        if unit is None:
            return [rows.slice(0, len(rows) // 2), rows.slice(len(rows) // 2)]
        keys = pc.floor_temporal(rows["l_shipdate"], unit=unit).cast(pa.int32()).to_numpy()
        ordered, (_, counts) = rows.take(np.argsort(keys, kind="stable")), np.unique(keys, return_counts=True)
        return [ordered.slice(end - count, count) for end, count in zip(np.cumsum(counts), counts, strict=True)]

    def pyiceberg(table):
        theirs = arena.theirs.load_table(table.name)
        return lambda: theirs.append(rows)

    def polars(table):
        theirs, lazy = arena.theirs.load_table(table.name), pl.from_arrow(rows).lazy()
        return lambda: lazy.sink_iceberg(theirs, mode="append")

    def duckdb():
        """It writes a new table outside any catalog, with Snappy and no partitions, whatever it is asked for."""
        folder, connection = arena.folder / f"duckdb{next(arena.numbers)}", duckdb_connection()
        connection.register("given", rows)
        copy = partial(connection.execute, "COPY given TO ? (FORMAT iceberg)", [str(folder)])
        return copy, lambda _: bare_contents(list(folder.rglob("*.parquet")))

    frame = arena.spark and arena.cached_in_spark(rows)
    terms = [f"{unit}(l_shipdate)"] if unit else []
    return arena.race(
        {
            OURS: arena.writer(lambda table: lambda: table.append(rows), terms),
            PEER: arena.writer(pyiceberg, terms),
            BARE: lambda: (lambda: arena.bare_write(split()), bare_contents),
            **({} if unit else {"DuckDB": duckdb}),
            "Polars": arena.writer(polars, terms),
            "Spark": arena.writer(lambda table: frame.writeTo(table.name).append, terms),
        }
    )


def scan(arena):
    table = arena.new_table()
    theirs = arena.theirs.load_table(table.name)
    theirs.append(lineitem())  # the peer's files, so that nobody reads a layout made for it
    paths = [local_path(task.path) for task in table.scan().plan_files()]
    readers = {
        OURS: lambda: table.scan().to_arrow(),
        PEER: lambda: theirs.scan().to_arrow(),
        BARE: lambda: pa.concat_tables(pq.ParquetFile(path).read() for path in paths),
        "DuckDB": lambda: duckdb_query(table),
        "Polars": lambda: pl.scan_iceberg(theirs).collect(),
        "Spark": lambda: arena.spark.table(table.name).toArrow(),
    }

    def warmed(name, read):
        """Fresh memory from the system can cost more than the scan, and chance decides who pays for it."""
        for _ in range(1 if name == "Spark" else 2):
            read()
        return read, lambda rows: digest(rows.to_arrow() if isinstance(rows, pl.DataFrame) else rows)

    seconds = arena.race({name: partial(warmed, name, read) for name, read in readers.items()}, is_brief=True)
    yield Row("Scan 3M rows", 1.8, seconds)


def upsert_rows():
    """A table's rows, and 500 that change some of them and 500 that are new."""
    base = lineitem().slice(0, 200_000)
    changed = base.take(np.random.default_rng(0).choice(len(base), 500, replace=False))
    changed = changed.set_column(15, "l_comment", pa.repeat("changed", 500))
    return base, pa.concat_tables([changed, lineitem().slice(200_000, 500)])


def upsert(arena):
    base, rows = upsert_rows()

    def pyiceberg(table):
        theirs = arena.theirs.load_table(table.name)
        return lambda: theirs.upsert(rows, join_cols=KEY)

    def spark(table):
        arena.cached_in_spark(rows).createOrReplaceTempView("s")
        merge = f"MERGE INTO {table.name} t USING s ON {' AND '.join(f't.{key} = s.{key}' for key in KEY)}"
        return lambda: arena.spark.sql(f"{merge} WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *")

    def bare():
        (path,) = arena.bare_write([base])
        kept = lambda: pq.read_table(path).join(rows.select(KEY), KEY, join_type="left anti")  # noqa: E731
        return lambda: arena.bare_write([pa.concat_tables([kept(), rows])]), bare_contents

    contenders = {OURS: lambda table: lambda: table.upsert(rows, on=KEY), PEER: pyiceberg, "Spark": spark}
    writers = {name: arena.writer(work, base=base) for name, work in contenders.items()}
    seconds = arena.race(writers | {BARE: bare}, is_brief=True)
    yield Row("Upsert 1,000 rows, two-column key, into 200,000", 10, seconds)


def compact(arena):
    from zamboni import CatalogSession, CompactionConfig, TableCompactor

    table = arena.new_table()
    for start in range(0, 1_000_000, 2000):
        table.append(lineitem().slice(start, 2000))
    table.rewrite_manifests()
    fragmented = table.snapshot().id
    paths = [local_path(task.path) for task in table.scan().plan_files()]
    session = CatalogSession.from_catalog(arena.theirs, threads=pa.cpu_count())

    def from_the_start(work):
        def check(_):
            assert len(table.scan().plan_files()) <= 10  # a peer may leave a few
            return arena.contents(table)

        def prepare():
            table.rollback(fragmented)
            clear_caches()
            return work, check

        return prepare

    seconds = arena.race(
        {
            OURS: from_the_start(table.compact),
            PEER: from_the_start(lambda: TableCompactor(session, table.name, CompactionConfig()).execute()),
            BARE: lambda: (lambda: arena.bare_write([pq.read_table(paths)]), bare_contents),
            "Spark": from_the_start(
                lambda: arena.spark.sql(f"CALL system.rewrite_data_files('{table.name}')").collect()
            ),
        }
    )
    yield Row("Compact 500 files, 1M rows", 1.5, seconds, "iceberg-zamboni")


def plan(arena):
    from pyiceberg.manifest import clear_manifest_cache

    table, where = arena.new_table(["day(l_shipdate)"]), "l_orderkey > 100000"
    for start in range(0, 1_200_000, 100_000):
        table.append(lineitem().slice(start, 100_000))
    assert table.snapshot().count("total-data-files") > 30_000

    def in_java():
        iceberg = arena.spark._jvm.org.apache.iceberg
        loaded = java_table(arena.spark, table)
        tasks = loaded.newScan().filter(iceberg.expressions.Expressions.greaterThan("l_orderkey", 100000)).planFiles()
        return iceberg.relocated.com.google.common.collect.Iterables.toArray(
            tasks, arena.spark._jvm.Object._java_lang_class
        )

    def contenders(cold):
        def prepare(work, path_of):
            if cold:
                clear_caches()
                clear_manifest_cache()
            else:
                work()
            return work, lambda tasks: frozenset(map(path_of, tasks))

        theirs = lambda: list(arena.theirs.load_table(table.name).scan(where).plan_files())  # noqa: E731
        return {
            OURS: lambda: prepare(lambda: table.scan(where).plan_files(), lambda task: task.path),
            PEER: lambda: prepare(theirs, lambda task: task.file.file_path),
            "Spark": lambda: prepare(in_java, lambda task: task.file().location()),
        }

    arguments, runs = (str(arena.folder), table.name, SELECTIVE), {OURS: [], WITHOUT_FAST: [], PEER: []}
    for _, name in itertools.product(range(2 * arena.repeats - 1), runs):
        prepare = pyiceberg_plan if name == PEER else our_plan
        runs[name].append(in_new_process(prepare, *arguments, without_fast=name == WITHOUT_FAST))
    assert len({files for each in runs.values() for _, files, _ in each}) == 1
    seconds = {name: statistics.median(run[0] for run in each) for name, each in runs.items()}
    yield Row("Plan a selective filter over 30,000 files, in a new process", 4, seconds)
    yield Row("The same, without `fast`", None, {OURS: seconds[WITHOUT_FAST], PEER: seconds[PEER]})
    yield Row("Plan nearly all of those files, with nothing cached", 0.7, arena.race(contenders(cold=True)))
    yield Row("The same plan again in that process", 5, arena.race(contenders(cold=False)))
    clear_caches()


RACES = {race.__name__: race for race in (small_appends, large_appends, scan, upsert, compact, plan)}
