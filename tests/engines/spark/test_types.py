"""Every type and transform, in both directions."""

import itertools
import math
import operator
from collections import defaultdict

import pytest

from iceberg_orchestrate import UnsupportedFeature, col
from tests.engines.spark.every_type import PRIMITIVES, every_type, literal
from tests.engines.spark.judging import VERSIONS, agreed, create_with_spark, java_table, listed, plain

FLOATS = ("single", "wide")
ORDERED = [name for name in PRIMITIVES if name not in ("flag", *FLOATS)]
TRANSFORMS = {
    "identity": [name for name in PRIMITIVES if name not in ("triple", *FLOATS)],  # those have tests of their own
    "bucket": [f"bucket(7, {name})" for name in ORDERED],
    "truncate": [f"truncate(4, {name})" for name in ("small", "big", "cents", "money", "huge", "words", "blob")],
    # A column may have only one unit of time.
    "years": ["year(dated)", "month(clock)", "hour(moment)"],
    "months": ["month(dated)", "day(clock)", "year(moment)"],
    "days": ["day(dated)", "hour(clock)", "month(moment)"],
    "mixed": ["year(clock)", "day(moment)", "point.x", "bucket(3, point.label)"],
}
COMPARISONS = {"=": operator.eq, "<": operator.lt, ">=": operator.ge}


@pytest.fixture(scope="module")
def source(lake):
    """A table that Spark can copy every type from."""
    table = lake.create_table("types.source", every_type().schema)
    table.append(every_type())
    return table


def partitions_by_id(spark, table):
    """Each row's partition, as Spark finds it in the manifests."""
    return listed(spark.sql(f"SELECT id, _partition FROM {table.name}"))


@pytest.mark.parametrize("version", VERSIONS)
def test_spark_reads_every_type(spark, lake, name, version):
    table = lake.create_table(name, every_type().schema, format_version=version)
    table.append(every_type())
    assert agreed(spark, table) == listed(every_type())
    # Without nested columns Spark uses another reader, the vectorized one.
    assert agreed(spark, table, ["id", *PRIMITIVES]) == listed(every_type().select(["id", *PRIMITIVES]))


@pytest.mark.parametrize("file_format", ["parquet", "orc", "avro"])
@pytest.mark.parametrize("version", VERSIONS)
def test_we_read_and_compact_every_type(spark, lake, name, source, version, file_format):
    properties = {"write.format.default": file_format}
    table = lake.create_table(name, source.schema, properties=properties, format_version=version)
    for half in (0, 1):
        spark.sql(f"INSERT INTO {name} SELECT * FROM {source.name} WHERE id % 2 = {half}")
    assert set(table.inspect.files()["file_format"].to_pylist()) == {file_format.upper()}
    assert listed(table.scan()) == listed(table.scan().to_batches().read_all()) == listed(every_type())
    narrow = [{"id": 3, "point": {"label": ""}, "_pos": 1}, {"id": 4, "point": None, "_pos": 2}]
    assert listed(table.scan("small > 0", ["id", "point.label", "_pos"])) == narrow
    assert table.scan(columns=["_pos"]).to_arrow().num_rows == 6
    table.compact()
    assert table.inspect.files()["file_format"].to_pylist() == ["PARQUET"]
    assert agreed(spark, table) == listed(every_type())


@pytest.mark.parametrize("kind", TRANSFORMS)
@pytest.mark.parametrize("version", VERSIONS)
def test_both_put_each_row_in_the_same_partition(spark, lake, name, source, version, kind):
    ours, theirs = (
        lake.create_table(name + suffix, source.schema, TRANSFORMS[kind], format_version=version) for suffix in "ab"
    )
    ours.append(every_type())
    spark.sql(f"INSERT INTO {theirs.name} SELECT * FROM {source.name}")
    assert partitions_by_id(spark, ours) == partitions_by_id(spark, theirs)
    assert agreed(spark, ours) == listed(theirs.scan()) == listed(every_type())
    counts = ["partition", "record_count"]
    assert listed(ours.inspect.partitions().select(counts)) == listed(theirs.inspect.partitions().select(counts))
    for _, expression in conditions(column for column in PRIMITIVES if column in str(TRANSFORMS[kind])):
        assert ids(theirs.scan(expression)) == ids(source.scan(expression)), expression


def conditions(columns):
    """Each in Spark's SQL, and as our expression."""
    for column in columns:
        yield f"{column} IS NULL", col(column).is_null()
        yield f"{column} IS NOT NULL", col(column).is_not_null()
        for value, (sign, compare) in itertools.product(every_type()[column][:5], COMPARISONS.items()):
            # Spark, Java's planner and IEEE 754 each order NaN and -0.0 in their own way; Spark's UUIDs are text.
            is_edge = isinstance(value.as_py(), float) and not 0 < abs(value.as_py()) <= math.inf
            if not is_edge and (sign == "=" or column != "token"):
                yield f"{column} {sign} {literal(value)}", compare(col(column), value.as_py())


def ids(scan):
    return sorted(scan.to_arrow()["id"].to_pylist())


def statistics(table):
    files = table.inspect.files()["readable_metrics"].to_pylist()
    return {
        (file["id"]["lower_bound"], column, measure): plain(value)
        for file in files
        for column in PRIMITIVES
        for measure, value in file[column].items()
        if measure != "column_size"
    }


def test_our_statistics_are_those_that_java_writes(spark, lake, name, source):
    ours, theirs = (lake.create_table(name + suffix, source.schema) for suffix in "ab")
    for chosen in ([0, 5], [1, 2], [3, 4], [5]):
        ours.append(every_type().take(chosen))
        spark.sql(f"INSERT INTO {theirs.name} SELECT * FROM {source.name} WHERE id IN ({str(chosen)[1:-1]})")
    # Our bounds take in both zeros, and we give none for UUIDs that Java and other readers would order differently.
    on_purpose = {(0, "single", "upper_bound"): "0.0", (1, "single", "lower_bound"): "-0.0"}
    on_purpose |= {(1, "token", "lower_bound"): None, (1, "token", "upper_bound"): None}
    assert statistics(ours) == statistics(theirs) | on_purpose


@pytest.mark.parametrize(
    ("version", "partition_by", "columns"),
    [
        (2, [], list(PRIMITIVES)),
        (1, TRANSFORMS["identity"], TRANSFORMS["identity"]),
        (3, TRANSFORMS["bucket"], ORDERED),
        (2, TRANSFORMS["truncate"], ["small", "cents", "huge", "words", "blob"]),
        (3, TRANSFORMS["years"], ["dated", "clock", "moment"]),
        (1, TRANSFORMS["days"], ["dated", "clock", "moment"]),
    ],
    ids=["statistics", "identity", "bucket", "truncate", "years", "days"],
)
def test_spark_loses_no_row_when_it_prunes_our_files(spark, lake, name, source, version, partition_by, columns):
    # With no column statistics, only partition values and summaries can prune.
    properties = {"write.metadata.metrics.default": "none"} if partition_by else {}
    table = lake.create_table(name, source.schema, partition_by, properties=properties, format_version=version)
    for chosen in ([0, 5], [1, 2], [3, 4]):
        table.append(every_type().take(chosen))
    tested = [pair for pair in conditions(columns) if "bucket" not in str(partition_by) or " = " in pair[0]]
    found = defaultdict(list)
    for start in range(0, len(tested), 25):
        queries = [
            f"SELECT {number}, id FROM {name} WHERE {sql}" + (f" AND NOT isnan({column})" if column in FLOATS else "")
            for number, (sql, _) in enumerate(tested[start : start + 25], start)
            for column in sql.split()[:1]
        ]
        for number, row in spark.sql(" UNION ALL ".join(queries)).collect():
            found[number].append(row)
    expected = {sql: ids(source.scan(where & numeric(sql.split()[0]))) for sql, where in tested}
    assert {sql: sorted(found[number]) for number, (sql, _) in enumerate(tested)} == expected
    assert {sql: ids(table.scan(where & numeric(sql.split()[0]))) for sql, where in tested} == expected
    one_value = spark._jvm.org.apache.iceberg.expressions.Expressions.isNull(columns[0])
    planned = java_table(spark, table).newScan().filter(one_value).planFiles().iterator()
    assert len(list(planned)) == 1 < table.inspect.files().num_rows


def numeric(column):
    return ~col(column).is_nan() if column in FLOATS else col("id") >= 0


def test_partitions_of_floats(spark, lake, name):
    table = create_with_spark(spark, lake, name, "id int, single float, wide double", 2, "single, wide")
    values = [math.nan, -math.inf, 0.0, 1.5, None]
    table.append([{"id": number, "single": value, "wide": value} for number, value in enumerate(values)])
    spark.sql(f"INSERT INTO {name} SELECT id + 5, single, wide FROM {name}")
    assert spark.table(f"{name}.partitions").count() == table.inspect.partitions().num_rows == 5
    table.compact()
    assert len(agreed(spark, table)) == 10
    for condition, expected in {"isnan(wide)": 0, "single = 0.0": 2, "wide < 0": 1, "single IS NULL": 4}.items():
        assert sorted(row.id for row in spark.table(name).where(condition).collect()) == [expected, expected + 5]


def test_we_read_the_fixed_partition_values_that_java_encodes_in_its_own_way(spark, lake, name, source):
    table = lake.create_table(name, source.schema, ["triple", "token"])
    spark.sql(f"INSERT INTO {name} SELECT * FROM {source.name}")
    assert listed(table.scan()) == listed(every_type())
    assert ids(table.scan(col("triple") == b"\xff\xff\xff")) == [2]
    assert table.inspect.files()["record_count"].to_pylist() == [1] * 6


@pytest.mark.parametrize("file_format", ["parquet", "orc", "avro"])
def test_awkward_names(spark, lake, name, file_format):
    columns = "`a.b` int, a struct<`c d`: int>, `1 st` string, `größe` int"
    table = create_with_spark(spark, lake, name, columns, 2, "`1 st`, `größe`", **{"write.format.default": file_format})
    table.append([{"a.b": 1, "a": {"c d": 2}, "1 st": "x", "größe": 3}])
    spark.sql(f"INSERT INTO {name} VALUES (4, named_struct('c d', 5), 'y', 6)")
    assert len(agreed(spark, table)) == 2
    assert listed(table.scan(columns=["a.b"])) == [{"a.b": 1}, {"a.b": 4}]
    assert spark.sql(f"SELECT `a.b` FROM {name} WHERE `1 st` = 'x' AND `größe` = 3").collect() == [(1,)]


def test_an_orc_timestamp_beyond_arrow_is_refused_by_name(spark, lake, name):
    for suffix, metrics in (("a", "full"), ("b", "none")):
        properties = {"write.format.default": "orc", "write.metadata.metrics.default": metrics}
        table = create_with_spark(spark, lake, name + suffix, "id int, valid_to timestamp", 2, **properties)
        spark.sql(f"INSERT INTO {table.name} VALUES (1, TIMESTAMP '9999-12-31')")
        with pytest.raises(UnsupportedFeature, match=r"\.orc is an ORC file with a timestamp outside"):
            table.scan().to_arrow()
        assert listed(table.scan(columns=["id"])) == [{"id": 1}]
