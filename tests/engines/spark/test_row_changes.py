"""Deletes, upserts and compactions by each of the two, read by the other."""

import pyarrow as pa
import pytest

from tests.engines.spark.judging import LINEAGE, MERGE_ON_READ, VERSIONS, agreed, call, create_with_spark, listed

COLUMNS = "id bigint, part int, note string"


def new_rows(ids, note):
    return [{"id": number, "part": number % 2, "note": note} for number in ids]


def insert_with_spark(spark, table, start, stop):
    spark.sql(f"INSERT INTO {table.name} SELECT id, int(id % 2), 'first' FROM range({start}, {stop}, 1, 1)")


def merge_with_spark(spark, table, ids, note):
    spark.sql(
        f"MERGE INTO {table.name} t USING (SELECT id, int(id % 2) AS part, '{note}' AS note FROM "
        f"(SELECT explode(array({str(ids)[1:-1]})) AS id)) s ON t.id = s.id "
        "WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT *"
    )


def notes(rows):
    assert len({row["id"] for row in rows}) == len(rows)
    return {row["id"]: row["note"] for row in rows}


def lineage(rows):
    return {row["id"]: tuple(row[column] for column in LINEAGE) for row in rows}


def delete_files(table):
    return [file for file in table.inspect.files().to_pylist() if file["content"]]


def without(model, *ids):
    return {number: note for number, note in model.items() if number not in ids}


@pytest.mark.parametrize(
    ("version", "file_format", "granularity"),
    [
        (2, "parquet", "file"),
        (2, "parquet", "partition"),
        (2, "orc", "partition"),
        (2, "avro", "partition"),
        (3, "parquet", "file"),
        (3, "orc", "file"),
        (3, "avro", "file"),
    ],
)
def test_we_work_on_top_of_sparks_merge_on_read(spark, lake, name, version, file_format, granularity):
    properties = MERGE_ON_READ | {"write.format.default": file_format, "write.delete.granularity": granularity}
    table = create_with_spark(spark, lake, name, COLUMNS, version, "part", **properties)
    columns = ["*", *(LINEAGE if version == 3 else [])]
    insert_with_spark(spark, table, 0, 10)
    insert_with_spark(spark, table, 10, 20)
    spark.sql(f"DELETE FROM {name} WHERE id IN (1, 2, 11, 12)")
    merge_with_spark(spark, table, [3, 14, 20], "merged")
    model = without(dict.fromkeys(range(20), "first"), 1, 2, 11, 12) | dict.fromkeys([3, 14, 20], "merged")
    assert {file["file_format"] for file in delete_files(table)} == {"PUFFIN" if version == 3 else file_format.upper()}
    assert notes(agreed(spark, table, columns)) == model

    table.upsert(new_rows([2, 3, 5], "ours"), on=["id"])  # deleted, merged and untouched by Spark
    table.delete("id IN (12, 16)")
    spark.sql(f"DELETE FROM {name} WHERE id IN (7, 18)")
    model = without(model, 7, 16, 18) | dict.fromkeys([2, 3, 5], "ours")
    before = agreed(spark, table, columns)
    assert notes(before) == model

    table.compact()
    assert delete_files(table) == []
    assert table.inspect.files().num_rows == 2
    assert agreed(spark, table, columns) == before


@pytest.mark.parametrize("version", VERSIONS)
def test_spark_reads_each_kind_of_write(spark, lake, name, version):
    table = create_with_spark(spark, lake, name, COLUMNS, version, "part")
    insert_with_spark(spark, table, 0, 6)
    steps = [
        (lambda: table.append(new_rows([6, 7], "added")), "first " * 6 + "added added"),
        (lambda: table.upsert(new_rows([0, 8], "up"), on=["id"]), "up " + "first " * 5 + "added added up"),
        (lambda: table.delete("id BETWEEN 2 AND 6"), "up first added up"),
        (lambda: spark.sql(f"UPDATE {name} SET note = 'spark' WHERE id = 8"), "up first added spark"),
        (lambda: table.overwrite(new_rows([1], "over"), where="id = 1"), "up over added spark"),
        (lambda: table.overwrite_partitions(new_rows([9], "odd")), "up spark odd"),
        (lambda: table.overwrite(new_rows([4], "all")), "all"),
        (lambda: table.delete("id = 4"), ""),
    ]
    for write, expected in steps:
        write()
        assert [note for _, note in sorted(notes(agreed(spark, table)).items())] == expected.split()


@pytest.mark.parametrize("properties", [{}, MERGE_ON_READ], ids=["copy-on-write", "deletion-vectors"])
def test_rows_keep_their_lineage(spark, lake, name, properties):
    schema = pa.schema({"id": pa.int64(), "part": pa.int32(), "note": pa.string()})
    table = lake.create_table(name, schema, ["part"], properties=properties, format_version=3)

    def seen():
        found = lineage(agreed(spark, table, ["*", *LINEAGE]))
        assert len({row_id for row_id, _ in found.values()} - {None}) == len(found)
        return found

    table.append(new_rows(range(8), "first"))
    insert_with_spark(spark, table, 8, 12)
    first = seen()
    assert {number: sequence for number, (_, sequence) in first.items()} == {n: 1 + (n >= 8) for n in range(12)}

    table.upsert([*new_rows([1, 8, 12], "ours"), *new_rows([2], "first")], on=["id"])
    table.delete("id IN (3, 4)")
    second = seen()
    assert second == without(first, 3, 4) | {1: (first[1][0], 3), 8: (first[8][0], 3), 12: (second[12][0], 3)}
    vectors = delete_files(table)
    assert len({file["referenced_data_file"] for file in vectors}) == len(vectors) == (3 if properties else 0)

    merge_with_spark(spark, table, [1, 5], "merged")  # on top of our vector, and of a row id that we wrote down
    third = seen()
    assert third == second | {1: (first[1][0], 5), 5: (first[5][0], 5)}

    for maintenance in (
        table.rewrite_manifests,
        lambda: table.compact(strategy="sort", sort_by=["id desc"]),
        lambda: call(spark, "rewrite_data_files", table, "options => map('rewrite-all', 'true')"),
    ):
        maintenance()
        assert seen() == third
    table.append(new_rows([13], "last"))
    assert seen()[13][0] > max(row_id for row_id, _ in third.values())


def test_a_large_deletion_vector(spark, lake, name):
    """Enough rows for each of Roaring's three containers, and for several row groups."""
    properties = MERGE_ON_READ | {"write.parquet.row-group-limit": 50_000}
    rows = pa.table({"id": range(200_000), "bucket": [number % 7 for number in range(200_000)]})
    table = lake.create_table(name, rows.schema, properties=properties, format_version=3)
    table.append(rows)
    table.delete("id = 5 OR id BETWEEN 70000 AND 120000 OR (id > 131072 AND bucket = 3)")
    spark.sql(f"DELETE FROM {name} WHERE id > 150000 AND bucket = 4")
    kept = [
        n
        for n in range(200_000)
        if not (n == 5 or 70_000 <= n <= 120_000 or (n > 131_072 and n % 7 == 3) or (n > 150_000 and n % 7 == 4))
    ]
    assert table.scan().to_arrow()["id"].to_pylist() == kept
    assert spark.sql(f"SELECT count(id), sum(id), sum(_row_id) FROM {name}").first() == (len(kept), *[sum(kept)] * 2)


@pytest.mark.parametrize("upgrader", ["we", "spark"])
def test_upgrades_from_v1_to_v3(spark, lake, name, upgrader):
    table = create_with_spark(spark, lake, name, COLUMNS, 1, "part")

    def upgrade(version):
        if upgrader == "we":
            table.upgrade_format(version)
        else:
            spark.sql(f"ALTER TABLE {name} SET TBLPROPERTIES ('format-version' = '{version}')")

    insert_with_spark(spark, table, 0, 8)
    table.append(new_rows(range(8, 16), "first"))
    oldest = table.snapshot().id
    upgrade(2)
    table.set_properties(MERGE_ON_READ | {"write.delete.granularity": "partition"})
    spark.sql(f"DELETE FROM {name} WHERE id IN (0, 1, 8, 9)")
    table.append(new_rows([16], "first"))
    upgrade(3)
    model = without(dict.fromkeys(range(17), "first"), 0, 1, 8, 9)
    unnumbered = agreed(spark, table, ["*", "_row_id"])
    assert notes(unnumbered) == model
    assert {row["_row_id"] for row in unnumbered} == {None}

    table.delete("id = 2")  # our vector takes in the position deletes of one file, which also name another
    numbered = agreed(spark, table, ["*", *LINEAGE])
    assert notes(numbered) == without(model, 2)
    assert len({row["_row_id"] for row in numbered} - {None}) == len(numbered)
    spark.sql(f"DELETE FROM {name} WHERE id = 11")
    table.compact()
    assert agreed(spark, table, ["*", *LINEAGE]) == [row for row in numbered if row["id"] != 11]
    assert delete_files(table) == []
    assert len(agreed(spark, table, snapshot_id=oldest)) == 16


@pytest.mark.parametrize("first_write", ["upsert", "compact"])
def test_a_rewrite_is_the_first_commit_after_an_upgrade(spark, lake, name, first_write):
    table = create_with_spark(spark, lake, name, COLUMNS, 2, "part")
    insert_with_spark(spark, table, 0, 4)
    table.append(new_rows([4], "first"))
    table.upgrade_format(3)
    table.upsert(new_rows([0], "ours"), on=["id"]) if first_write == "upsert" else table.compact()
    rows = agreed(spark, table, ["*", *LINEAGE])
    assert len({row["_row_id"] for row in rows} - {None}) == len(rows) == 5


def test_a_compaction_that_spark_overtakes_loses_none_of_its_deletes(spark, lake, name):
    table = create_with_spark(spark, lake, name, COLUMNS, 2, "part", **MERGE_ON_READ)
    for start in range(0, 24, 4):
        table.append(new_rows(range(start, start + 4), "first"))
    results = [table.run_compaction(unit) for unit in table.plan_compaction()]
    assert results
    spark.sql(f"DELETE FROM {name} WHERE id = 4")
    table.commit_compaction(results)
    assert notes(agreed(spark, table)) == without(dict.fromkeys(range(24), "first"), 4)
    counts = table.inspect.partitions().select(["partition", "file_count"])
    assert listed(counts) == [{"partition": {"part": 0}, "file_count": 6}, {"partition": {"part": 1}, "file_count": 1}]
