"""`table.inspect`. The tests with Spark compare whole tables; these need no JVM."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from iceberg_orchestrate import NoSuchSnapshot, Run
from tests.support import NOW, pyiceberg_catalog, pyiceberg_table, rows

SCHEMA = pa.schema(
    {"id": pa.int32(), "ts": pa.timestamp("us", "UTC"), "price": pa.struct({"net": pa.decimal128(9, 2)})}
)


def order(number, day):
    return {"id": number, "ts": datetime(2026, 3, day, tzinfo=UTC), "price": {"net": Decimal(number) / 4}}


@pytest.fixture
def table(catalog):
    table = catalog.create_table("db.t", SCHEMA, ["day(ts)"], properties={"write.delete.mode": "merge-on-read"})
    table.append([order(1, 2), order(2, 2), order(3, 1)])
    table.append([order(4, 2)])
    return table


@pytest.mark.parametrize("which", ["snapshots", "history", "refs", "runs", "manifests", "files", "partitions"])
def test_an_empty_table_has_the_same_columns_and_no_rows(catalog, table, which):
    empty = getattr(catalog.create_table("db.empty", SCHEMA, ["day(ts)"]).inspect, which)()
    assert empty.num_rows == 0
    assert empty.schema == getattr(table.inspect, which)().schema


@pytest.mark.parametrize(
    ("which", "columns"),
    [
        ("snapshots", ["snapshot_id", "parent_id", "operation", "manifest_list"]),
        ("history", ["snapshot_id", "parent_id", "is_current_ancestor"]),
        ("refs", ["name", "type", "snapshot_id", "max_reference_age_in_ms", "min_snapshots_to_keep"]),
        ("manifests", ["path", "length", "added_snapshot_id", "added_data_files_count", "partition_summaries"]),
        ("files", ["file_path", "partition", "record_count", "value_counts", "lower_bounds", "split_offsets"]),
        ("partitions", ["partition", "record_count", "file_count", "last_updated_snapshot_id"]),
    ],
)
def test_pyiceberg_shows_the_same(table, which, columns):
    kept = table.snapshot().id
    table.append([order(5, 3)])
    table.create_branch("side", max_age=timedelta(days=1), retain_last=2)
    table.rollback(kept)
    theirs = getattr(pyiceberg_table(table).inspect, which)()
    assert rows(getattr(table.inspect, which)(), *columns) == rows(theirs, *columns) != []


def test_readable_metrics_are_values_of_the_current_types(table):
    table.widen_column("id", "long")
    table.rename_column("price.net", "gross")
    table.add_column("later", "string")
    metrics = table.inspect.files().sort_by([("record_count", "descending")])["readable_metrics"][0].as_py()
    assert {name: (m["lower_bound"], m["upper_bound"], m["value_count"]) for name, m in metrics.items()} == {
        "id": (1, 2, 2),
        "later": (None, None, None),
        "price.gross": (Decimal("0.25"), Decimal("0.50"), 2),
        "ts": (datetime(2026, 3, 2, tzinfo=UTC), datetime(2026, 3, 2, tzinfo=UTC), 2),
    }


def test_partitions_of_all_specs_share_one_struct(table):
    first = table.snapshot().parent_id
    table.upgrade_format(3)
    table.delete("id = 1")
    table.set_partitioning(["truncate(10, id)"])
    table.append([order(15, 2)])
    shown = ["partition", "spec_id", "record_count", "position_delete_record_count"]
    assert [tuple(row.values()) for row in table.inspect.partitions().select(shown).to_pylist()] == [
        ({"ts_day": None, "id_trunc": 10}, 1, 1, 0),
        ({"ts_day": date(2026, 3, 1), "id_trunc": None}, 0, 1, 0),
        ({"ts_day": date(2026, 3, 2), "id_trunc": None}, 0, 3, 1),
    ]
    assert table.inspect.partitions(str(first))["record_count"].to_pylist() == [1, 2]


def test_an_expired_snapshot(table):
    first = table.snapshot().parent_id
    table.expire_snapshots(NOW)
    assert table.inspect.partitions()["last_updated_snapshot_id"].to_pylist() == [None, table.snapshot().id]
    with pytest.raises(NoSuchSnapshot, match=str(first)):
        table.inspect.files(first)


def test_runs_name_each_writer(catalog):
    data = pa.table({"id": [1]})
    table = catalog.create_table("db.t", data.schema)
    table.append(data, run=Run("r1", orchestrator="airflow", job="dag", step="load", partition="p", generation=2))
    for summary in (
        {"dagster-run-id": "r2", "dagster-partition-key": "2026-03-01"},
        {"engine-name": "spark", "app-id": "r3"},
        {},
    ):
        pyiceberg_catalog(catalog).load_table("db.t").append(data, snapshot_properties=summary)
    shown = ["engine", "orchestrator", "job", "run_id", "step", "partition", "generation", "added_records"]
    assert [tuple(row.values()) for row in table.inspect.runs().select(shown).to_pylist()] == [
        ("iceberg-orchestrate", "airflow", "dag", "r1", "load", "p", "2", 1),
        (None, "dagster", None, "r2", None, "2026-03-01", None, 1),
        ("spark", None, None, "r3", None, None, None, 1),
        (None, None, None, None, None, None, None, 1),
    ]


@pytest.mark.parametrize("precision", [3, 38])
def test_a_truncated_decimal_may_have_more_digits_than_its_column(catalog, precision):
    lowest, filed_under = Decimal(f"-{'9' * (precision - 2)}.99"), Decimal(f"-1e{precision - 2}")
    data = pa.table({"d": pa.array([lowest, None], pa.decimal128(precision, 2))})
    table = catalog.create_table("db.t", data.schema, partition_by=["truncate(10, d)"])
    table.append(data)
    for listing in (table.inspect.files(), table.inspect.partitions()):
        assert {partition["d_trunc"] for partition in listing["partition"].to_pylist()} == {filed_under, None}
