"""Schema, spec and ref changes by each of the two, as the other sees them."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from tests.engines.spark.judging import MERGE_ON_READ, VERSIONS, agreed, call, create_with_spark, listed
from tests.support import rows


def alter(spark, table, *clauses):
    for clause in clauses:
        spark.sql(f"ALTER TABLE {table.name} {clause}")


@pytest.mark.parametrize("by", ["us", "spark"])
@pytest.mark.parametrize("version", VERSIONS)
def test_schema_changes(spark, lake, name, version, by):
    columns = "id int NOT NULL, price decimal(5, 2), ratio float, gone string, inner struct<a: int, b: string>"
    table = create_with_spark(spark, lake, name, columns, version, "truncate(10, id), price")
    spark.sql(f"INSERT INTO {name} VALUES (1, -1.5, 0.5, 'old', named_struct('a', 1, 'b', 'x'))")
    table.append([{"id": 2, "price": Decimal("-1.5"), "ratio": 0.25, "gone": "old", "inner": {"a": 2, "b": "y"}}])
    before = table.snapshot().id
    if by == "us":
        for column, wider in {"id": "long", "price": "decimal(20, 2)", "ratio": "double"}.items():
            table.widen_column(column, wider)
        table.make_optional("id")
        table.drop_column("gone")
        table.add_column("gone", "string")
        table.rename_column("inner.a", "c")
        table.drop_column("inner.b")
        table.add_column("inner.a", "long")
    else:
        alter(spark, table, "ALTER COLUMN id TYPE bigint", "ALTER COLUMN price TYPE decimal(20, 2)")
        alter(spark, table, "ALTER COLUMN ratio TYPE double", "ALTER COLUMN id DROP NOT NULL", "DROP COLUMN gone")
        alter(spark, table, "ADD COLUMN gone string", "RENAME COLUMN inner.a TO c", "DROP COLUMN inner.b")
        alter(spark, table, "ADD COLUMN inner.a bigint")
    new = {"id": 2**40, "price": Decimal(10**17), "ratio": 0.1, "gone": "new", "inner": {"c": 3, "a": 4}}
    table.append([new])
    old = [
        {"id": n, "price": Decimal("-1.50"), "ratio": 0.5 / n, "gone": None, "inner": {"c": n, "a": None}}
        for n in (1, 2)
    ]
    expected = listed(pa.Table.from_pylist([*old, new], table.schema))
    assert agreed(spark, table) == expected
    table.rewrite_manifests()
    assert spark.table(name).where("id = 2 AND ratio < 0.3 AND price < 0").count() == 1
    assert rows(table.scan("id = 1 AND ratio > 0.3 AND price < 0"), "id") == [1]
    assert table.compact().snapshot_id
    assert agreed(spark, table) == expected
    assert [row["gone"] for row in agreed(spark, table, snapshot_id=before)] == ["old", "old"]


@pytest.mark.parametrize("version", VERSIONS)
def test_spec_changes_in_turn(spark, lake, name, version):
    properties = MERGE_ON_READ if version > 1 else {}
    table = create_with_spark(spark, lake, name, "id bigint, ts timestamp, region string", version, **properties)
    changes = [
        lambda: table.set_partitioning(["day(ts)", "region"]),
        lambda: alter(spark, table, "REPLACE PARTITION FIELD ts_day WITH hours(ts)"),
        lambda: table.set_partitioning(["region", "bucket(2, id)"]),
        lambda: alter(spark, table, "DROP PARTITION FIELD region"),
        lambda: table.set_partitioning(["day(ts)"]),
    ]
    for step, change in enumerate(changes):
        change()
        moment = datetime(2026, 3, 1 + step % 2, tzinfo=UTC)
        table.append([{"id": step * 4 + n, "ts": moment, "region": "north"} for n in (0, 1)])
        spark.sql(f"INSERT INTO {name} SELECT id + 2, ts, 'south' FROM {name} WHERE id >= {step * 4}")
    spark.sql(f"DELETE FROM {name} WHERE id % 4 = 3")
    table.delete("id IN (0, 9)")
    expected = agreed(spark, table)
    assert sorted(row["id"] for row in expected) == [n for n in range(20) if n % 4 != 3 and n not in (0, 9)]
    condition = "region = 'north' AND ts >= '2026-03-02T00:00:00Z'"
    assert (
        rows(spark.table(name).where(condition).toArrow(), "id") == rows(table.scan(condition), "id") == [4, 5, 12, 13]
    )
    assert listed(table.inspect.partitions()) == listed(spark.table(f"{name}.partitions"))

    table.compact()
    assert agreed(spark, table) == expected
    assert spark.table(f"{name}.files").count() == 2
    table.drop_column("region")  # which older specs still name
    table.append([{"id": 20}])
    assert len(agreed(spark, table)) == len(expected) + 1


def test_sort_orders(spark, lake, name):
    table = create_with_spark(spark, lake, name, "id int, word string", 2)
    alter(spark, table, "WRITE ORDERED BY word DESC NULLS FIRST, id")
    assert table.sort_by == ["word desc nulls first", "id"]
    table.append([{"id": n, "word": word} for n, word in enumerate(["a", None, "b", "a"])])
    assert [row.id for row in spark.sql(f"SELECT id FROM {name} ORDER BY _pos").collect()] == [1, 2, 0, 3]
    table.set_sort_order(["id desc"])
    spark.sql(f"INSERT OVERWRITE {name} VALUES (1, 'a'), (3, 'b'), (2, 'c')")
    assert table.scan().to_arrow()["id"].to_pylist() == [3, 2, 1]


def test_spark_applies_our_defaults(spark, lake, name):
    table = create_with_spark(spark, lake, name, "id int", 3)
    spark.sql(f"INSERT INTO {name} VALUES (1)")
    defaults = {
        "boolean": True,
        "long": -5,
        "double": 1.0,
        "decimal(12, 8)": Decimal("0.00000001"),
        "date": date(1969, 12, 31),
        "timestamp": datetime(2026, 3, 1, 9),
        "timestamptz": datetime(2026, 3, 1, 9, 0, 0, 5, UTC),
        "string": "it's",
        "binary": b"\x0a\xff",
    }
    for number, (kind, value) in enumerate(defaults.items()):
        table.add_column(f"c{number}", kind, default=value, required=number == 0)
    table.append([{"id": 2}])
    spark.sql(f"INSERT INTO {name} (id) VALUES (3)")
    filled = {f"c{number}": value for number, value in enumerate(defaults.values())}
    assert agreed(spark, table) == listed(pa.Table.from_pylist([{"id": n} | filled for n in (1, 2, 3)], table.schema))


@pytest.mark.parametrize("version", VERSIONS)
def test_branches_and_tags(spark, lake, name, version):
    table = create_with_spark(spark, lake, name, "id bigint", version)
    columns = ["id", *(["_row_id"] if version == 3 else [])]

    def ids(**version):
        return [row["id"] for row in agreed(spark, table, columns, **version)]

    table.append([{"id": 1}])
    table.create_tag("first", max_age=timedelta(days=9))
    table.create_branch("ours", retain_last=3, retain_for=timedelta(days=2))
    alter(spark, table, "CREATE BRANCH theirs RETAIN 7 DAYS WITH SNAPSHOT RETENTION 2 SNAPSHOTS")
    spark.sql(f"INSERT INTO {name}.branch_ours VALUES (2)")
    table.append([{"id": 3}], branch="theirs")
    table.append([{"id": 4}], branch="ours")
    assert [ids(), ids(ref="ours"), ids(ref="theirs")] == [[1], [1, 2, 4], [1, 3]]
    refs = listed(table.inspect.refs())
    assert refs == listed(spark.table(f"{name}.refs"))
    assert [ref["min_snapshots_to_keep"] for ref in refs] == [None, None, 3, 2]

    call(spark, "fast_forward", table, "branch => 'main', to => 'theirs'")
    table.publish("ours")
    assert ids() == [1, 2, 3, 4]
    staged = table.append([{"id": 5}], branch="theirs").snapshot_id
    call(spark, "cherrypick_snapshot", table, f"snapshot_id => {staged}")
    assert ids() == [1, 2, 3, 4, 5]
    table.rollback(table.snapshot(ref="first").id)
    assert ids() == ids(ref="first") == [1]
