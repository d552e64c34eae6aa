"""Java loads and reads what our unusual schema changes and table properties leave."""

from datetime import date, datetime

import pyarrow as pa
import pytest

from tests.engines.spark.judging import agreed, java_table, listed

ROW = {"id": 1, "region": "north", "ts": datetime(2026, 5, 1, 12)}
SCHEMA = pa.Table.from_pylist([ROW]).schema


@pytest.mark.parametrize("version", [1, 2])
def test_dropping_and_adding_again_what_an_old_spec_and_sort_order_use(spark, lake, name, version):
    table = lake.create_table(name, SCHEMA, ["region", "day(ts)"], ["ts"], format_version=version)
    table.append([ROW])
    table.set_partitioning([])
    table.set_sort_order([])
    table.append([ROW | {"id": 2}])
    table.drop_column("region")
    table.drop_column("ts")
    assert len(agreed(spark, table)) == 2
    table.append([{"id": 3, "region": 5, "region_2": 6, "ts_day": "Friday"}], evolve_schema=True)
    assert len(agreed(spark, table)) == 3
    table.set_partitioning(["region"])
    table.append([{"id": 4, "region": 5}])
    assert len(agreed(spark, table)) == 4
    assert listed(spark.sql(f"SELECT id FROM {name} WHERE region = 5")) == [{"id": 3}, {"id": 4}]


def test_a_date_that_no_file_holds_becomes_a_timestamp(spark, lake, name):
    table = lake.create_table(name, SCHEMA, format_version=3)
    table.append([ROW])
    table.add_column("d", "date", default=date(2026, 1, 2))
    table.widen_column("d", "timestamp")
    table.append([ROW | {"id": 2, "d": ROW["ts"]}])
    assert [row["d"] for row in agreed(spark, table, ["d"])] == ["2026-01-02T00:00:00", "2026-05-01T12:00:00"]
    assert listed(spark.sql(f"SELECT id FROM {name} WHERE d > TIMESTAMP_NTZ '2026-03-01 00:00:00'")) == [{"id": 2}]


@pytest.mark.parametrize(("shared", "by_partition"), [(True, True), (True, False), (False, True), (False, False)])
def test_the_object_storage_layout_is_javas(spark, lake, name, tmp_path, shared, by_partition):
    properties = {"write.object-storage.enabled": True, "write.object-storage.partitioned-paths": by_partition}
    properties |= {"write.data.path": f"file://{tmp_path}/shared/"} if shared else {}
    table = lake.create_table(name, SCHEMA, ["region"], properties=properties)
    table.append([ROW | {"region": "Île de/France"}])
    theirs = java_table(spark, table)
    task = theirs.newScan().planFiles().iterator().next()
    path = task.file().location()
    own_name = path[path.rindex("00000-0-") :]
    assert theirs.locationProvider().newDataLocation(task.spec(), task.partition(), own_name) == path


def test_java_finds_rows_through_our_bloom_filters_and_takes_the_renamed_properties(spark, lake, name):
    values = {"int": "7", "bigint": "7", "double": "0.5D", "string": "'é'", "binary": "X'00FF'"}
    values |= {"date": "DATE '2026-05-01'", "timestamp": "TIMESTAMP '2026-05-01 12:00:00'", "boolean": "true"}
    values |= {f"decimal({digits}, 2)": "-1.25" for digits in (5, 15, 30)}
    columns = ", ".join(f"CAST({value} AS {kind}) AS c{n}" for n, (kind, value) in enumerate(values.items()))
    data = spark.sql(f"SELECT {columns}, named_struct('ssn', 'x') AS who").toArrow()
    properties = {f"write.parquet.bloom-filter-enabled.column.{n}": True for n in [*data.column_names, "who.ssn"]}
    table = lake.create_table(
        name, data.schema, properties=properties | {"write.metadata.metrics.column.who.ssn": "none"}
    )
    table.rename_column("who", "person")
    table.append(data.rename_columns({"who": "person"}))
    tests = [f"c{n} = {value}" for n, value in enumerate(values.values())]
    assert len(spark.sql(f"SELECT * FROM {name} WHERE person.ssn = 'x' AND {' AND '.join(tests)}").collect()) == 1
    spark.sql(f"ALTER TABLE {name} SET TBLPROPERTIES ('owner.team' = 'data')")  # which checks the columns of metrics
    assert table.properties["write.metadata.metrics.column.person.ssn"] == "none"
