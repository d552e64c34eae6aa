"""Variant, spatial, unknown and nanosecond columns, and time."""

import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate import UnsupportedFeature
from iceberg_orchestrate.storage.locations import local_path
from tests.engines.spark.judging import agreed, create_with_spark, java_table, listed
from tests.support import rows

DOCUMENTS = ["""'{"a":1,"b":[true,"x",null]}'""", "'null'", "NULL", "'1.5'"]


def footers(table):
    return [str(pq.ParquetFile(local_path(task.path)).schema) for task in table.scan().plan_files()]


@pytest.mark.parametrize("file_format", ["parquet", "avro"])
def test_variants_survive_our_rewrites(spark, lake, name, file_format):
    columns = "id int, doc variant, inner struct<doc: variant>, docs array<variant>, note string"
    table = create_with_spark(spark, lake, name, columns, 3, **{"write.format.default": file_format})
    for numbers in ((0, 1), (2, 3)):
        values = ", ".join(f"({number}, {DOCUMENTS[number]})" for number in numbers)
        spark.sql(
            f"INSERT INTO {name} SELECT id, doc, named_struct('doc', doc), array(doc, doc), 'first' "
            f"FROM (SELECT id, parse_json(text) AS doc FROM VALUES {values} AS given(id, text))"
        )

    def documents():
        query = f"SELECT id, to_json(doc), to_json(inner), to_json(docs), doc IS NULL FROM {name} ORDER BY id"
        return [tuple(row) for row in spark.sql(query).collect()]

    before = documents()
    assert [row[1] for row in before] == ['{"a":1,"b":[true,"x",null]}', "null", None, "1.5"]
    table.upsert([{"id": 0, "note": "ours"}], on=["id"])
    table.append([{"id": 4}])
    table.compact()
    assert documents()[:4] == before
    assert rows(table.scan("note = 'ours'"), "id") == [0]
    assert [footer.count("(Variant(1))") for footer in footers(table)] == [3]

    table.drop_column("docs")  # Spark's vectorized reader fails on any file with a list of variants, its own too
    table.overwrite(table.scan().to_arrow())
    for condition, expected in {"variant_get(doc, '$.a') IS NOT NULL": [0], "doc IS NOT NULL": [0, 1, 3]}.items():
        assert rows(spark.sql(f"SELECT id FROM {name} WHERE {condition}").toArrow()) == expected
    assert rows(table.scan("doc IS NULL"), "id") == [2, 4]


def test_a_shredded_variant_is_refused_by_name(spark, lake, name):
    table = create_with_spark(spark, lake, name, "id int, doc variant", 3, **{"write.parquet.shred-variants": "true"})
    for number in (1, 2):
        spark.sql(f"INSERT INTO {name} SELECT {number}, parse_json({DOCUMENTS[0]})")
    before = table.metadata_location
    for action in (table.scan().to_arrow, table.compact):
        with pytest.raises(UnsupportedFeature, match="'doc' is a shredded variant"):
            action()
    assert table.metadata_location == before
    assert rows(table.scan(columns=["id"])) == [1, 2]


def test_spatial_values_survive_in_both_directions(spark, lake, name):
    def point(x):
        return struct.pack("<BIdd", 1, 1, x, 45.0)

    spark.conf.set("spark.sql.geospatial.enabled", "true")
    table = create_with_spark(spark, lake, name, "id int, flat geometry(4326), round geography(4326)", 3)
    wkb = f"X'{point(1).hex()}'"
    spark.sql(f"INSERT INTO {name} SELECT 1, ST_SetSrid(ST_GeomFromWKB({wkb}), 4326), ST_GeogFromWKB({wkb})")
    table.append([{"id": 2, "flat": point(2), "round": point(2)}, {"id": 3}])
    table.compact()
    expected = [{"id": n, "flat": shape, "round": shape} for n, shape in enumerate([point(1), point(2), None], 1)]
    theirs = spark.sql(f"SELECT id, ST_AsBinary(flat) AS flat, ST_AsBinary(round) AS round FROM {name}")
    assert listed(theirs) == listed(table.scan()) == expected
    (footer,) = footers(table)
    assert "flat (Geometry" in footer and "round (Geography" in footer


def test_unknown_columns(spark, lake, name):
    data = pa.table({"id": [1], "later": pa.nulls(1)})
    table = lake.create_table(name, data.schema, format_version=3)
    table.append(data)
    spark.sql(f"INSERT INTO {name} VALUES (2, NULL)")
    assert agreed(spark, table) == [{"id": n, "later": None} for n in (1, 2)]
    table.widen_column("later", "string")
    table.append([{"id": 3, "later": "known"}])
    assert [row["later"] for row in agreed(spark, table)] == [None, None, "known"]


@pytest.mark.parametrize(
    "partition_by",
    [[], ["clock", "naive", "zoned"], ["bucket(5, clock)", "bucket(5, naive)", "day(naive)", "hour(zoned)"]],
    ids=["unpartitioned", "identity", "transforms"],
)
def test_java_reads_the_types_that_spark_lacks(spark, lake, name, partition_by):
    """Spark has no type for time or nanoseconds, so Iceberg's own Java reader judges."""
    nanoseconds = [-1, 1, 1_772_355_600_123_456_789]
    data = pa.table(
        {
            "clock": pa.array([0, 1, 86_399_999_999], pa.time64("us")),
            "naive": pa.array(nanoseconds, pa.timestamp("ns")),
            "zoned": pa.array(nanoseconds, pa.timestamp("ns", "UTC")),
        }
    )
    table = lake.create_table(name, data.schema, partition_by, format_version=3)
    for number in range(3):
        table.append(data.slice(number, 1))
    java, theirs = spark._jvm.org.apache.iceberg, java_table(spark, table)
    moments = ["1969-12-31T23:59:59.999999999", "1970-01-01T00:00:00.000000001", "2026-03-01T09:00:00.123456789"]
    for clock, moment, count in zip(["00:00", "00:00:00.000001", "23:59:59.999999"], moments, nanoseconds, strict=True):
        # Java gives a partition value in nanoseconds as the bare number.
        expected = (
            f"Record({clock}, {count}, {count})" if "naive" in partition_by else f"Record({clock}, {moment}, {moment}Z)"
        )
        for column, value in {"clock": clock, "naive": moment, "zoned": f"{moment}Z"}.items():
            scan = java.data.IcebergGenerics.read(theirs).where(java.expressions.Expressions.equal(column, value))
            assert [row.toString() for row in scan.build().iterator()] == [expected]
