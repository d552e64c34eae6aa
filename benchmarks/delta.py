"""The same work by this library and by delta-rs, each time in a new process, as a task does it."""

import itertools
import shutil
import statistics
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable, WriterProperties, write_deltalake

from benchmarks import contenders
from benchmarks.contenders import in_new_process
from benchmarks.harness import OURS, PEER, Row, lineitem, timed, tpch
from tests.support import duckdb_query

ZSTD = WriterProperties(compression="ZSTD", compression_level=1)  # Arrow's level, and so ours
VECTORS = {"format_version": 3, "properties": {"write.merge.mode": "merge-on-read"}}


def _digest(rows):
    return rows.num_rows, pc.sum(rows[0]).as_py(), pc.sum(pc.binary_length(rows[-1])).as_py()


class Pair:
    """An Iceberg table and a Delta table with the same rows, in the same number of files."""

    def __init__(self, arena, schema, parts=(), **options):
        self.arena, number = arena, next(arena.numbers)
        self.table = arena.catalog.create_table(f"db.t{number}", schema, **options)
        self.folder = str(arena.folder / f"delta{number}")
        DeltaTable.create(self.folder, schema)
        theirs = DeltaTable(self.folder)
        for rows in parts:
            self.table.append(rows)
            write_deltalake(theirs, rows, mode="append", writer_properties=ZSTD)

    def seconds(self, action, path=None):
        ours = in_new_process(contenders.ours, action, str(self.arena.folder), self.table.name, path)
        theirs = in_new_process(contenders.delta_rs, action, self.folder, path)
        assert ours[1] == theirs[1], (ours, theirs)
        return ours[0], theirs[0]

    def check_and_drop(self):
        ends = [self.table.schema.names[0], self.table.schema.names[-1]]
        ours = _digest(duckdb_query(self.table, f"SELECT {', '.join(ends)} FROM t"))
        assert ours == _digest(DeltaTable(self.folder).to_pyarrow_table(columns=ends))
        self.arena.catalog.drop_table(self.table.name, purge=True)
        shutil.rmtree(self.folder)


def _saved(arena, rows):
    path = str(arena.folder / f"input{next(arena.numbers)}.arrow")
    with pa.ipc.new_file(path, rows.schema) as writer:
        writer.write_table(rows)
    return path


def _medians(pairs):
    return dict(zip((OURS, PEER), map(statistics.median, zip(*pairs, strict=True)), strict=True))


def _race(arena, new_pair, action, rows=None):
    path, times = rows and _saved(arena, rows), []
    for _ in range(2 * arena.repeats - 1):
        pair = new_pair()
        times.append(pair.seconds(action, path))
        pair.check_and_drop()
    return _medians(times)


def _slices(rows, size):
    return [rows.slice(start, size) for start in range(0, len(rows), size)]


def scattered_upsert():
    """1.5M rows in 15 parts, and 15,000 of them, changed."""
    base = lineitem().slice(0, 1_500_000)
    changed = base.take(np.random.default_rng(0).choice(len(base), 15_000, replace=False))
    return _slices(base, 100_000), changed.set_column(15, "l_comment", pa.repeat("changed", len(changed)))


def delta_appends(arena):
    for work, goal, rows in (
        ("Append 1.5M rows", 1.5, lineitem().slice(0, 1_500_000)),
        ("Append 750,000 rows of `orders`", None, tpch("orders")),
    ):
        yield Row(work, goal, _race(arena, partial(Pair, arena, rows.schema), "append", rows), "delta-rs")


def delta_upserts(arena):
    parts, changed = scattered_upsert()
    for work, goal, options in (
        ("Upsert 15,000 scattered keys into 1.5M rows in 15 files", 1.5, {}),
        ("The same, with deletion vectors on our side", 5, VECTORS),
    ):
        new_pair = partial(Pair, arena, changed.schema, parts, **options)
        yield Row(work, goal, _race(arena, new_pair, "upsert", changed), "delta-rs")


def delta_commits(arena):
    parts = _slices(lineitem().slice(0, 10_000), 100)
    pair = Pair(arena, lineitem().schema)
    theirs = DeltaTable(pair.folder)
    append = partial(write_deltalake, theirs, mode="append", writer_properties=ZSTD)
    times = [(timed(partial(pair.table.append, rows))[0], timed(partial(append, rows))[0]) for rows in parts]
    yield Row("100-row append, first 100 commits, in one process", None, _medians(times), "delta-rs")
    paths = itertools.repeat(_saved(arena, parts[0]), 3 * arena.repeats)
    yield Row("100-row append after those", None, _medians([pair.seconds("append", p) for p in paths]), "delta-rs")
    pair.check_and_drop()


def delta_compact(arena):
    parts = _slices(lineitem().slice(0, 1_000_000), 5000)
    new_pair = partial(Pair, arena, lineitem().schema, parts)
    yield Row("Compact 200 files, 1M rows", None, _race(arena, new_pair, "compact"), "delta-rs")


def delta_scan(arena):
    pair = Pair(arena, lineitem().schema, [lineitem()])
    yield Row("Scan 3M rows", None, _medians([pair.seconds("scan") for _ in range(3 * arena.repeats)]), "delta-rs")
    pair.check_and_drop()


RACES = {race.__name__: race for race in (delta_appends, delta_upserts, delta_commits, delta_compact, delta_scan)}
