"""Writing, compacting and reading on Ray, with workers killed while they write."""

from datetime import datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

from iceberg_orchestrate import InvalidArgument, InvalidRows, Run, SchemaMismatch
from iceberg_orchestrate.steps.maintenance import executor_named
from tests.core import merge_model
from tests.core.faults import Calls, intercept
from tests.steps import write
from tests.support import NOW, duckdb_query, pyiceberg_rows, rows, run_snippets, snapshots_of, unreferenced_files

SCHEMA = pa.schema([("id", pa.int64()), ("part", pa.int64())])
MERGED = pa.schema([("id", pa.int64()), ("lsn", pa.int64()), ("value", pa.string())])


def numbers(ray, count):
    return ray.data.range(count, override_num_blocks=6).map_batches(lambda batch: batch | {"part": batch["id"] % 3})


def totals(table):
    return rows(duckdb_query(table, "SELECT count(*), count(DISTINCT id), count(*) FILTER (id % 3 <> part) FROM t"))[0]


def test_workers_write_a_dataset_and_a_killed_one_loses_and_doubles_nothing(ray, catalog, kill_flag):
    destination, count = {"table": "db.t", "partition_by": ["part"]}, 2_400_000
    kill_flag.touch()
    table = write(catalog, destination, numbers(ray, count), run=Run("r")).table
    assert not kill_flag.exists() and unreferenced_files(table), "no worker was killed"
    assert write(catalog, destination, numbers(ray, count), run=Run("r")).result.skipped
    assert totals(table) == (count, count, 0)
    assert [snapshot.summary["orchestrate.run-id"] for snapshot in snapshots_of(table)] == ["r"]


def test_workers_compact_and_a_killed_one_loses_and_doubles_nothing(ray, catalog, kill_flag):
    table = catalog.create_table("db.t", SCHEMA, ["part"])
    for start in range(0, 30, 6):
        table.append([{"id": n, "part": n % 3} for n in range(start, start + 6)])
    kill_flag.touch()
    result = table.compact(executor=executor_named("ray"), run=Run("r"))
    assert not kill_flag.exists(), "no worker was killed"
    assert (result.before.data_files, result.after.data_files, len(result.snapshot_ids)) == (15, 3, 1)
    assert totals(table) == (30, 30, 0)
    assert table.remove_orphan_files(NOW, allow_recent=True).deleted_files == 1


def test_every_mode_and_typed_errors_from_workers(ray, catalog):
    from iceberg_orchestrate.ray import on_workers

    table = catalog.create_table("db.t", pa.schema([("id", pa.int64())]))
    with pytest.raises(InvalidArgument, match="on_workers"):
        table.append(numbers(ray, 6))
    with pytest.raises(SchemaMismatch, match="evolve_schema"):
        table.append(on_workers(numbers(ray, 6)))
    table.append(on_workers(numbers(ray, 6)), evolve_schema=True)
    with pytest.raises(InvalidRows):
        table.overwrite(on_workers(numbers(ray, 6)), "id < 3")
    table.overwrite(on_workers(numbers(ray, 2)), "id < 3")
    assert table.upsert(on_workers(numbers(ray, 7)), on=["id"]).added_rows == 2
    assert rows(pyiceberg_rows(table), "id") == list(range(7))


def test_the_values_of_pandas_blocks_are_converted_one_by_one(ray, catalog, caplog):
    def dataset(**columns):
        return ray.data.from_pandas(pd.DataFrame(columns))

    write(catalog, {"table": "db.t"}, dataset(id=[1], price=[Decimal("1.5")], at=[datetime(2026, 1, 1)]))
    table = write(catalog, {"table": "db.t"}, dataset(id=[2, 3], price=[Decimal("0.125"), 10**6])).table
    assert rows(pyiceberg_rows(table), "id", "price") == [(1, Decimal("1.5")), (2, Decimal("0.125")), (3, 10**6)]
    assert "only nulls for 'at'" in caplog.text
    with pytest.raises(SchemaMismatch, match="'at'"):
        write(catalog, {"table": "db.t"}, dataset(at=[datetime(2026, 1, 1), 5]))


def test_the_manuals_snippet(ray):
    assert rows(pyiceberg_rows(run_snippets("docs/distributed.md")["table"])) == sorted([*range(1000)] * 2)


def test_a_scan_as_a_dataset_applies_deletes_and_the_filter(ray, catalog):
    from iceberg_orchestrate.ray import read_dataset

    table = catalog.create_table(
        "db.t", SCHEMA, ["part"], properties={"write.delete.mode": "merge-on-read"}, format_version=3
    )
    table.append([{"id": n, "part": n % 3} for n in range(12)])
    table.delete("id = 4")
    assert sorted(row["id"] for row in read_dataset(table.scan("id > 2", ["id"])).take_all()) == [3, *range(5, 12)]
    assert read_dataset(table.scan(limit=5)).count() == 5
    assert read_dataset(table.scan("id > 99")).count() == 0


@pytest.mark.parametrize("history", [False, True])
def test_workers_merge_and_the_driver_touches_no_row_of_the_table(ray, catalog, kill_flag, history):
    from iceberg_orchestrate.ray import on_workers

    table = catalog.create_table("db.t", MERGED, properties={"orchestrate.write.memory-bytes": 100_000})
    events = [{"id": n * 7 % 501, "lsn": n * 13 % 6_000, "value": str(n), "op": "uuud"[n % 4]} for n in range(6_000)]
    options = {"on": "id", "order_by": "lsn", "delete_when": "op = 'd'", "exclude": "op", "history": history}
    for half in (events[:3_000], events[3_000:]):
        dataset, calls = ray.data.from_arrow([pa.Table.from_pylist(half[n::3]) for n in range(3)]), Calls()
        kill_flag.touch()
        with intercept(calls.record):
            table.merge(on_workers(dataset), evolve_schema=True, **options)
        assert not kill_flag.exists(), "no worker was killed"
        assert not [path for _, path in calls if str(path).startswith(f"{table.location}/data/")]
    assert rows(pyiceberg_rows(table)) == (merge_model.versions if history else merge_model.latest)(events)
    assert len(snapshots_of(table)) == 2


def test_a_tie_goes_to_the_later_block_and_a_workers_refusal_leaves_nothing(ray, catalog):
    from iceberg_orchestrate.ray import on_workers

    table = catalog.create_table("db.t", MERGED, properties={"orchestrate.write.memory-bytes": 2_000})
    blocks = [pa.table({"id": range(50), "lsn": [1] * 50, "value": [str(n)] * 50}) for n in range(4)]
    with pytest.raises(InvalidRows, match="repeat a key"):
        table.merge(on_workers(ray.data.from_arrow([blocks[0], blocks[1].slice(0, 1)])), "id")
    assert not unreferenced_files(table)
    table.merge(on_workers(ray.data.from_arrow(blocks)), "id", order_by="lsn")
    assert rows(pyiceberg_rows(table), "value") == ["3"] * 50
