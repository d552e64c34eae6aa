"""`table.inspect` and the changelog against Spark's own, on one history that both wrote."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest

from iceberg_orchestrate import Run
from tests.engines.spark.every_type import every_type
from tests.engines.spark.judging import MERGE_ON_READ, VERSIONS, call, create_with_spark, listed
from tests.support import NOW

OF_A_SNAPSHOT = ("manifests", "files", "partitions")
TABLES = ("snapshots", "history", "refs", *OF_A_SNAPSHOT)


def shape(kind):
    """Names and types, without nullability. Spark shows fixed as binary."""
    if kind.num_fields:
        is_struct = pa.types.is_struct(kind)
        return [(kind.field(i).name if is_struct else "", shape(kind.field(i).type)) for i in range(kind.num_fields)]
    return "binary" if pa.types.is_fixed_size_binary(kind) else str(kind)


def assert_same(spark, table, which, *snapshot_id):
    theirs = spark.sql(f"SELECT * FROM {table.name}.{which}" + "".join(f" VERSION AS OF {n}" for n in snapshot_id))
    ours = getattr(table.inspect, which)(*snapshot_id)
    assert shape(pa.struct(ours.schema)) == shape(pa.struct(theirs.limit(0).toArrow().schema))
    assert listed(ours) == listed(theirs)


@pytest.mark.parametrize("version", VERSIONS)
def test_metadata_tables_of_a_shared_history(spark, lake, name, version):
    properties = MERGE_ON_READ if version > 1 else {}
    columns = "id bigint, ts timestamp, region string"
    table = create_with_spark(spark, lake, name, columns, version, "days(ts), region", **properties)
    for which in TABLES:
        assert_same(spark, table, which)
    moment = datetime(2026, 3, 1, tzinfo=UTC)
    table.append([{"id": n, "ts": moment, "region": "north" if n < 4 else None} for n in range(8)], run=Run("load"))
    spark.sql(f"INSERT INTO {name} SELECT id + 8, ts + INTERVAL 1 DAY, region FROM {name}")
    earlier = table.snapshot().id
    table.create_tag("earlier")
    table.delete("id = 0")
    table.rollback(earlier)
    spark.sql(f"DELETE FROM {name} WHERE id IN (1, 9)")
    table.set_partitioning(["month(ts)", "bucket(2, id)"])
    table.upsert([{"id": n, "ts": moment, "region": "south"} for n in (5, 20)], on=["id"])
    table.append([{"id": 21}], branch="side")
    for which in TABLES:
        assert_same(spark, table, which)
    for which in OF_A_SNAPSHOT:
        assert_same(spark, table, which, earlier)
    runs = table.inspect.runs().to_pylist()
    assert [(run["engine"], run["run_id"]) for run in runs[:2]] == [
        ("iceberg-orchestrate", "load"),
        ("spark", spark.sparkContext.applicationId),
    ]
    table.expire_snapshots(NOW)
    for which in TABLES:
        assert_same(spark, table, which)


@pytest.mark.parametrize(
    "partition_by",
    [[], ["flag", "cents", "huge", "dated", "clock", "moment", "words", "blob"], ["year(dated)", "hour(moment)"]],
    ids=["unpartitioned", "identity", "times"],
)
def test_metadata_tables_of_every_type(spark, lake, name, partition_by):
    data = every_type("token")  # Spark fails on its own table of files where that has to show a UUID
    table = lake.create_table(name, data.schema, partition_by)
    for number in range(6):
        table.append(data.slice(number, 1))
    spark.sql(f"INSERT INTO {name} SELECT * FROM {name}")
    for which in OF_A_SNAPSHOT:
        assert_same(spark, table, which)


@pytest.mark.parametrize("version", [2, 3])
def test_our_summaries_count_as_javas_do(spark, lake, name, version):
    def counters(table):
        summaries = (dict(summary) for summary in table.inspect.snapshots()["summary"].to_pylist())
        counted = ("added-", "deleted-", "removed-", "total-", "changed-")
        return [{k: v for k, v in s.items() if k.startswith(counted) and "size" not in k} for s in summaries]

    properties = MERGE_ON_READ if version == 3 else {}
    ours, theirs = (
        create_with_spark(spark, lake, name + suffix, "id bigint, part bigint", version, "part", **properties)
        for suffix in "ab"
    )
    ours.append([{"id": n, "part": n % 2} for n in range(8)])
    spark.sql(f"INSERT INTO {theirs.name} SELECT id, id % 2 FROM range(8)")
    for condition in ("id = 2", "id = 4", "part = 1"):
        ours.delete(condition)
        spark.sql(f"DELETE FROM {theirs.name} WHERE {condition}")
    assert counters(ours) == counters(theirs)
    assert ours.inspect.snapshots()["operation"] == theirs.inspect.snapshots()["operation"]


@pytest.mark.parametrize("version", VERSIONS)
def test_the_changelog_is_sparks(spark, lake, name, version):
    table = create_with_spark(spark, lake, name, "id bigint, part int, note string, tags array<int>", version, "part")

    def new_rows(ids, note):
        return [{"id": n, "part": n % 2, "note": note, "tags": [n, None]} for n in ids]

    table.append(new_rows([0, 1, 2, 3, 3, 3, 4], "first"))
    spark.sql(f"INSERT INTO {name} VALUES (5, 1, NULL, NULL), (6, 0, 'spark', array())")
    middle = table.snapshot().id
    table.upsert(new_rows([0, 7], "ours") + new_rows([2], "first"), on=["id"])
    table.compact()
    spark.sql(f"UPDATE {name} SET note = 'updated', part = 0 WHERE id = 1")
    table.overwrite(new_rows([3, 3], "first") + new_rows([9], "new"), where="part = 1")  # two of three are carried over
    call(spark, "rewrite_data_files", table, "options => map('rewrite-all', 'true')")
    table.delete("id = 4")
    late = table.snapshot().id
    spark.sql(f"DELETE FROM {name} WHERE part = 1")
    table.overwrite_partitions(new_rows([2, 8], "first"))

    for since, until, count in ((None, None, 26), (middle, late, 10)):
        options = f", options => map('start-snapshot-id', '{since}', 'end-snapshot-id', '{until}')" if since else ""
        call(spark, "create_changelog_view", table, f"changelog_view => 'changes'{options}")
        ours = listed(table.changes(since, until).changelog())
        assert ours == listed(spark.table("changes"))
        assert len(ours) == count
