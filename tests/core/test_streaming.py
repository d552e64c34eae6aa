"""Streams of any length: one snapshot, few files, bounded memory."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate.storage.locations import local_path
from tests.support import duckdb_query, rows, snapshots_of, unreferenced_files

MEMORY = "orchestrate.write.memory-bytes"
SCHEMA = pa.schema([("part", pa.int64()), ("key", pa.int64()), ("n", pa.int64())])


def batches(count, size=10_000, keys=2**40, seen=lambda: None):
    random = np.random.default_rng(1)
    for start in range(0, count * size, size):
        seen()
        numbers = np.arange(start, start + size)
        key = pa.array(random.integers(0, keys, size), mask=numbers % 97 == 0)
        yield pa.record_batch([pa.array(numbers % 5), key, pa.array(numbers)], schema=SCHEMA)


def file_rows(task):
    return pq.read_table(local_path(task.path), partitioning=None)


def test_a_stream_far_over_the_budget_gives_one_file_for_each_partition(catalog):
    table = catalog.create_table("db.t", SCHEMA, ["part"], properties={MEMORY: 2 << 20})
    baseline, held = pa.total_allocated_bytes(), []
    stream = batches(200, seen=lambda: held.append(pa.total_allocated_bytes() - baseline))  # 48 MB
    table.append(pa.RecordBatchReader.from_batches(SCHEMA, stream))
    assert max(held) < 4 << 20
    assert (len(snapshots_of(table)), len(table.scan().plan_files())) == (1, 5)
    check = "SELECT count(*), count(DISTINCT n), count(*) FILTER (n % 5 <> part) FROM t"
    assert rows(duckdb_query(table, check)) == [(2_000_000, 2_000_000, 0)]


@pytest.mark.parametrize("keys", [2**40, 3])
@pytest.mark.parametrize("memory", [1 << 19, 1 << 30])
def test_files_roll_at_the_target_size_and_follow_the_sort_order(catalog, memory, keys):
    target = 100_000
    properties = {MEMORY: memory, "write.target-file-size-bytes": target}
    table = catalog.create_table("db.t", SCHEMA, ["truncate(3, part)"], ["key desc nulls first", "n"], properties)
    table.append(batches(20, keys=keys))
    everything = pa.Table.from_batches(batches(20, keys=keys)).to_pylist()
    by_partition = itertools.groupby(table.scan()._tasks(), key=lambda task: task.file.partition)
    for (partition,), tasks in ((key, list(tasks)) for key, tasks in by_partition):
        assert len(tasks) > 1
        assert all(0.8 * target < task.size_bytes < 1.25 * target for task in tasks[:-1])
        assert {task.file.sort_order_id for task in tasks} == {1}
        expected = [row for row in everything if row["part"] // 3 * 3 == partition]
        expected.sort(key=lambda row: (row["key"] is not None, -(row["key"] or 0), row["n"]))
        assert pa.concat_tables(map(file_rows, tasks)).to_pylist() == expected


def test_a_stream_that_is_already_in_order_merges_right(catalog):
    table = catalog.create_table("db.t", SCHEMA, sort_by=["n desc"], properties={MEMORY: 1 << 19})
    table.append(batches(20))
    assert table.scan().to_arrow()["n"].to_pylist() == list(range(199_999, -1, -1))


def test_nan_sorts_above_every_number(catalog):
    data = pa.table({"x": [1.0, None, float("nan"), float("inf")]})
    for name, order, expected in (("up", "x", "[None, 1.0, inf, nan]"), ("down", "x desc", "[nan, inf, 1.0, None]")):
        table = catalog.create_table(f"db.{name}", data.schema, sort_by=[order])
        table.append(data)
        assert str(table.scan().to_arrow()["x"].to_pylist()) == expected


@pytest.mark.parametrize("partition_by", [[], ["part"]])
def test_a_stream_that_fails_raises_its_own_error_and_leaves_nothing(catalog, partition_by):
    def failing():
        yield from batches(10)
        raise OSError("the source went away")

    properties = {MEMORY: 1 << 19, "write.target-file-size-bytes": 300_000}
    table = catalog.create_table("db.t", SCHEMA, partition_by, properties=properties)
    with pytest.raises(OSError, match="went away"):
        table.append(failing())
    assert table.snapshot() is None
    assert not unreferenced_files(table)
