"""Spark's maintenance on our tables, and ours on Spark's."""

import os
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pyarrow as pa
import pytest

from iceberg_orchestrate import ConsumerGap, Run
from iceberg_orchestrate.storage.locations import local_path
from tests.engines.spark.judging import MERGE_ON_READ, VERSIONS, agreed, call, create_with_spark, listed
from tests.support import NOW, files_on_disk, rows, unreferenced_files

SCHEMA = pa.schema({"id": pa.int64(), "part": pa.int32()})
EXPIRE_ALL = "older_than => TIMESTAMP '2200-01-01', retain_last => 1"
REWRITE_ALL = "options => map('rewrite-all', 'true')"


def batch(start, stop):
    return [{"id": number, "part": number % 2} for number in range(start, stop)]


def age_files(table):
    paths = files_on_disk(table)
    for path in paths:
        os.utime(path, (time.time() - 10 * 86_400,) * 2)
    return paths


def without_checksums(paths):
    """Hadoop's local file system puts a hidden .crc beside each file."""
    return {path for path in paths if not path.endswith(".crc")}


@pytest.mark.parametrize("version", VERSIONS)
def test_sparks_procedures_on_our_table(spark, lake, name, version):
    properties = MERGE_ON_READ if version == 3 else {}
    table = lake.create_table(name, SCHEMA, ["part"], ["id"], properties, version)
    for start in (0, 4, 8):
        table.append(batch(start, start + 4))
    table.create_tag("kept")
    table.delete("id IN (1, 6)")
    expected = [number for number in range(12) if number not in (1, 6)]

    stray = os.path.join(local_path(table.location), "data", "stray.parquet")
    with open(stray, "wb"):
        pass
    age_files(table)
    assert [local_path(row[0]) for row in call(spark, "remove_orphan_files", table)] == [stray]

    assert call(spark, "rewrite_manifests", table)[0].rewritten_manifests_count > 1
    assert rows(table, "id") == expected
    assert call(spark, "rewrite_data_files", table, f"strategy => 'sort', {REWRITE_ALL}")[0][:2] == (6, 2)
    assert rows(table, "id") == expected
    assert call(spark, "expire_snapshots", table, EXPIRE_ALL)[0].deleted_manifest_lists_count == 4
    assert rows(table, "id") == expected
    assert rows(table.scan(ref="kept"), "id") == list(range(12))
    assert without_checksums(unreferenced_files(table)) == set()
    table.append(batch(12, 13))
    assert len(agreed(spark, table)) == 11


@pytest.mark.parametrize("version", VERSIONS)
def test_our_maintenance_on_sparks_table(spark, lake, name, version):
    properties = MERGE_ON_READ if version > 1 else {}
    table = create_with_spark(spark, lake, name, "id bigint, part int", version, "part", **properties)
    for start in (0, 4):
        spark.sql(f"INSERT INTO {name} SELECT id, int(id % 2) FROM range({start}, {start + 4})")
    spark.sql(f"DELETE FROM {name} WHERE id = 3")
    tagged = table.snapshot().id
    spark.sql(f"ALTER TABLE {name} CREATE TAG audited")
    statistics = [call(spark, f"compute_{kind}_stats", table)[0][0] for kind in ("table", "partition")]
    before = files_on_disk(table)
    table.remove_orphan_files(NOW, allow_recent=True)
    assert files_on_disk(table) == before

    expected = agreed(spark, table)
    table.rewrite_manifests()
    table.compact()
    table.expire_snapshots(NOW)
    assert agreed(spark, table) == agreed(spark, table, snapshot_id=tagged) == expected
    assert all(os.path.exists(local_path(path)) for path in statistics)

    table.drop_tag("audited")
    table.expire_snapshots(NOW)
    # The table's statistics were carried over to the compacted snapshot, and the partitions' were not.
    assert [os.path.exists(local_path(path)) for path in statistics] == [True, False]
    assert without_checksums(unreferenced_files(table)) == set()
    spark.sql(f"INSERT INTO {name} VALUES (8, 0)")
    assert len(agreed(spark, table)) == 8


def test_neither_takes_the_others_oddly_named_files_for_orphans(spark, lake, name):
    properties = MERGE_ON_READ | {"write.metadata.compression-codec": "gzip"}
    table = create_with_spark(spark, lake, name, "id int, _word string", 2, "_word", **properties)
    words = ["a b", "100%", "%20", "a+b", "x/y=z", "é#?", "..", "12:30"]
    table.append([{"id": number, "_word": word} for word in words for number in (0, 1)])
    spark.sql(f"INSERT INTO {name} SELECT id + 2, _word FROM {name}")
    spark.sql(f"DELETE FROM {name} WHERE id IN (0, 2)")
    assert table.metadata_location.endswith(".gz.metadata.json")
    before = age_files(table)
    assert call(spark, "remove_orphan_files", table) == []
    table.remove_orphan_files()
    assert files_on_disk(table) == before
    assert agreed(spark, table) == listed(pa.table({"id": [1] * 8 + [3] * 8, "_word": words * 2}))


def test_both_append_at_once(spark, lake, name):
    properties = {"commit.retry.num-retries": 50, "commit.retry.max-wait-ms": 200}
    table = lake.create_table(name, SCHEMA, properties=properties, format_version=3)
    ours = []
    with ThreadPoolExecutor() as pool:
        for number in range(1, 6):
            theirs = pool.submit(spark.sql, f"INSERT INTO {name} VALUES ({-number}, 0)")
            for _ in range(20):  # bounded, since our quicker commits could make Spark lose every race
                if wait([theirs], timeout=0.02).done:
                    break
                ours.append(len(ours))
                table.append([{"id": ours[-1]}])
            theirs.result()
    found = agreed(spark, table, ["id", "_row_id"])
    assert sorted(row["id"] for row in found) == [*range(-5, 0), *ours]
    assert len({row["_row_id"] for row in found}) == len(found)


@pytest.mark.parametrize("version", [1, 2])
def test_a_watermark_outlives_sparks_maintenance(spark, lake, name, version):
    source, target = (lake.create_table(name + suffix, SCHEMA, format_version=version) for suffix in "st")
    consumer = source.consumer("copy", into=target)

    def consume(step):
        new = consumer.poll()
        target.append(new.to_arrow(), run=Run(step), consumed=new)
        return rows(new.to_arrow(), "id")

    source.append(batch(0, 2))
    assert consume("1") == [0, 1]
    spark.sql(f"INSERT INTO {source.name} VALUES (2, 0)")
    assert consume("2") == [2]
    watermark = consumer.watermark
    for table in (source, target):
        call(spark, "rewrite_data_files", table, REWRITE_ALL)
        call(spark, "expire_snapshots", table, EXPIRE_ALL)
    assert target.inspect.snapshots()["operation"].to_pylist() == ["replace"]
    assert consumer.watermark == watermark
    assert consumer.poll() is None

    source.append(batch(3, 4))
    assert consume("3") == [3]
    assert rows(target, "id") == [0, 1, 2, 3]

    # Spark keeps the leased snapshot but not those after it. That must not pass for "nothing new".
    source.append(batch(4, 5))
    source.append(batch(5, 6))
    call(spark, "expire_snapshots", source, EXPIRE_ALL)
    with pytest.raises(ConsumerGap):
        consumer.poll()


def test_a_retry_is_skipped_after_sparks_commits_and_not_after_its_rollback(spark, lake, name):
    table = lake.create_table(name, SCHEMA)
    start = table.append(batch(0, 1)).snapshot_id
    table.append(batch(1, 2), run=Run("nightly"))
    call(spark, "rewrite_data_files", table, REWRITE_ALL)
    assert table.append(batch(1, 2), run=Run("nightly")).skipped
    call(spark, "rollback_to_snapshot", table, f"snapshot_id => {start}")
    assert not table.append(batch(1, 2), run=Run("nightly")).skipped
    assert agreed(spark, table) == batch(0, 2)


@pytest.mark.parametrize("file_format", ["parquet", "orc"])
def test_files_that_spark_imported_without_field_ids(spark, lake, name, tmp_path, file_format):
    frame = spark.sql(
        "SELECT id, named_struct('a', id) AS inner, array(named_struct('b', id)) AS items, map('k', id) AS pairs, "
        "TIMESTAMP '2026-03-01 09:00:00.000001' AS moment, int(id % 2) AS part FROM range(0, 4, 1, 1)"
    )
    frame = frame.drop("moment") if file_format == "orc" else frame  # Spark cannot read that back once imported
    frame.write.partitionBy("part").format(file_format).save(str(tmp_path / "plain"))
    table = create_with_spark(spark, lake, name, frame.schema.toDDL().replace(" NOT NULL", ""), 2, "part")
    call(spark, "add_files", table, f"source_table => '`{file_format}`.`{tmp_path}/plain`'")
    assert listed(table.scan()) == listed(frame)
    table.rename_column("id", "key")
    table.rename_column("inner.a", "z")
    table.delete("key = 1")
    assert [(row["key"], row["inner"]) for row in agreed(spark, table)] == [(n, {"z": n}) for n in (0, 2, 3)]
