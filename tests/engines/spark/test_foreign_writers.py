"""Tables that Java's own writers, PyIceberg and DuckDB make. Spark judges what we read, and what we then write."""

import uuid
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.storage.locations import local_path
from tests.core.warehouse_search import holding
from tests.engines.servers import rest_server
from tests.engines.spark.judging import MERGE_ON_READ, agreed, create_with_spark, java_table, listed
from tests.support import duckdb_connection, pyiceberg_catalog

COLUMNS = "id int, region string, note string"


class Java:
    """Writes rows and equality deletes through Iceberg's Java API, as Flink and Kafka Connect do."""

    def __init__(self, spark, table, file_format="parquet"):
        self.spark, self.table, self.file_format = spark, table, file_format
        self.api = spark._jvm.org.apache.iceberg

    def deletes(self, keys, partition=(), spec_id=None):
        """A file that deletes the older rows which equal one of `keys`. Those are dicts with the same columns."""
        table = java_table(self.spark, self.table)
        schema = table.schema().select(list(keys[0]))
        ids = self.spark.sparkContext._gateway.new_array(self.spark._jvm.int, len(keys[0]))
        for number, column in enumerate(keys[0]):
            ids[number] = schema.findField(column).fieldId()
        factory = self._factory(table).equalityFieldIds(ids).equalityDeleteRowSchema(schema).build()
        writer = factory.newEqualityDeleteWriter(*self._target(table, partition, spec_id))
        return self._write(writer, schema, keys).toDeleteFile()

    def rows(self, rows, partition=()):
        table = java_table(self.spark, self.table)
        writer = self._factory(table).build().newDataWriter(*self._target(table, partition, None))
        return self._write(writer, table.schema(), rows).toDataFile()

    def commit(self, *deletes, rows=None):
        delta = java_table(self.spark, self.table).newRowDelta()
        for file in deletes:
            delta.addDeletes(file)
        (delta.addRows(rows) if rows else delta).commit()

    def _factory(self, table):
        file_format = self.api.FileFormat.fromString(self.file_format)
        return (
            self.api.data.GenericFileWriterFactory.Builder(table)
            .dataFileFormat(file_format)
            .deleteFileFormat(file_format)
        )

    def _target(self, table, partition, spec_id):
        spec = table.spec() if spec_id is None else table.specs()[spec_id]
        values = self.api.data.GenericRecord.create(spec.partitionType()) if partition else None
        for position, value in enumerate(partition):
            values.set(position, value)
        file = table.io().newOutputFile(f"{table.location()}/data/{uuid.uuid4()}.{self.file_format}")
        return self.api.encryption.EncryptedFiles.plainAsEncryptedOutput(file), spec, values

    def _write(self, writer, schema, rows):
        for row in rows:
            record = self.api.data.GenericRecord.create(schema)
            for column, value in row.items():
                record.setField(column, value)
            writer.write(record)
        writer.close()
        return writer


def insert(spark, table, values):
    spark.sql(f"INSERT INTO {table.name} SELECT /*+ COALESCE(1) */ * FROM VALUES {values}")


def notes(spark, table, column="note"):
    """Every row has a note of one letter. These are the ones that both we and Spark read."""
    return "".join(sorted(row[column] for row in agreed(spark, table)))


def delete_kinds(table):
    return set(table.inspect.files()["content"].to_pylist()) - {0}


def compacted_notes(spark, table):
    before = agreed(spark, table)
    assert table.compact().changed
    assert agreed(spark, table) == before and not delete_kinds(table)
    return "".join(sorted(row["note"] for row in before))


@pytest.mark.parametrize("file_format", ["parquet", "avro", "orc"])
def test_a_null_in_the_key_matches_only_a_null_and_later_rows_stay(spark, lake, name, file_format):
    table = create_with_spark(spark, lake, name, COLUMNS, 2)
    java = Java(spark, table, file_format)
    insert(
        spark, table, "(1, 'n', 'a'), (1, NULL, 'b'), (NULL, 'n', 'c'), (NULL, NULL, 'd'), (0, '', 'e'), (2, 's', 'f')"
    )
    java.commit(java.deletes([{"id": 1, "region": None}, {"id": None, "region": None}]))
    assert notes(spark, table) == "acef"

    # An upsert: the delete does not reach the row that is committed with it.
    java.commit(java.deletes([{"id": 2}, {"id": None}]), rows=java.rows([{"id": 2, "region": "s", "note": "g"}]))
    table.append([{"id": 1, "region": None, "note": "h"}])
    assert notes(spark, table) == "aegh"
    assert listed(table.scan("id is null or id = 2", ["note"])) == [{"note": "g"}]
    assert compacted_notes(spark, table) == "aegh"


def test_a_delete_reaches_its_own_partition_and_a_global_one_reaches_all(spark, lake, name):
    table = create_with_spark(spark, lake, name, COLUMNS, 2)
    java = Java(spark, table)
    insert(spark, table, "(1, 'n', 'a'), (2, 'n', 'b')")
    spark.sql(f"ALTER TABLE {name} ADD PARTITION FIELD region")
    insert(spark, table, "(1, 'n', 'c'), (2, 'n', 'd'), (1, 's', 'e'), (2, 's', 'f'), (1, NULL, 'g'), (3, NULL, 'h')")
    java.commit(java.deletes([{"id": 1}], ["n"]), java.deletes([{"id": 1}], [None]))
    assert notes(spark, table) == "abdefh"  # `a` is in a file of the spec without partitions

    java.commit(java.deletes([{"id": 2}], spec_id=0))
    assert notes(spark, table) == "aeh"
    assert table.compact(where="region = 's'").changed  # the global delete has to stay for the other partitions
    assert notes(spark, table) == "aeh"
    assert compacted_notes(spark, table) == "aeh"


@pytest.mark.parametrize("version", [2, 3])
def test_a_merge_on_equality_deletes_beside_position_deletes_or_vectors(spark, lake, name, version):
    table = create_with_spark(spark, lake, name, COLUMNS, version, "region", **MERGE_ON_READ)
    java = Java(spark, table)
    insert(spark, table, ", ".join(f"({number}, 'n', '{note}')" for number, note in enumerate("abcdef", 1)))
    spark.sql(f"DELETE FROM {name} WHERE id IN (1, 2)")
    java.commit(java.deletes([{"id": 2}, {"id": 3}, {"id": 4}], ["n"]))
    assert (notes(spark, table), delete_kinds(table)) == ("ef", {1, 2})

    events = [{"id": number, "region": "n", "note": note} for number, note in [(1, "x"), (3, "y"), (5, "z")]]
    result = table.merge(events, on=["id"])
    assert (result.added_rows, result.updated_rows, notes(spark, table)) == (2, 1, "fxyz")
    java.commit(java.deletes([{"id": 5}], ["n"]))
    assert compacted_notes(spark, table) == "fxy"


def test_the_key_is_renamed_widened_added_and_dropped(spark, lake, name):
    table = create_with_spark(spark, lake, name, COLUMNS, 2)
    java = Java(spark, table)
    insert(spark, table, "(1, 'n', 'a'), (2, 's', 'b'), (3, 'n', 'c')")
    java.commit(java.deletes([{"id": 1}]), java.deletes([{"region": "s"}]))
    for change in ("RENAME COLUMN id TO number", "ALTER COLUMN number TYPE bigint", "ADD COLUMN id int"):
        spark.sql(f"ALTER TABLE {name} {change}")
    assert notes(spark, table) == "c"

    insert(spark, table, "(4, 'n', 'd', 1), (5, 's', 'e', 2), (6, 'n', 'f', 3)")
    java.commit(java.deletes([{"id": None}, {"id": 2}]))  # a file from before the column has nulls in it
    assert notes(spark, table) == "df"

    spark.sql(f"ALTER TABLE {name} DROP COLUMN region")
    assert notes(spark, table) == "df"
    assert compacted_notes(spark, table) == "df"


def test_an_equality_delete_that_overtakes_our_compaction_still_applies(spark, lake, name):
    table = create_with_spark(spark, lake, name, COLUMNS, 2)
    java = Java(spark, table)
    insert(spark, table, "(1, 'n', 'a'), (2, 'n', 'b')")
    insert(spark, table, "(3, 'n', 'c')")
    java.commit(java.deletes([{"id": 1}]))
    results = [table.run_compaction(unit) for unit in table.plan_compaction()]
    java.commit(java.deletes([{"id": 2}]))
    assert table.commit_compaction(results).changed
    assert notes(spark, table) == "c"


def test_an_erasure_reaches_the_keys_in_equality_deletes(spark, lake, name):
    table = create_with_spark(spark, lake, name, "email string, note string", 2)
    java = Java(spark, table)
    insert(spark, table, "('zoe@x.test', 'a'), ('ann@x.test', 'b'), ('eve@x.test', 'c')")
    java.commit(java.deletes([{"email": "zoe@x.test"}, {"email": "ann@x.test"}]))
    assert table.erase("email = 'zoe@x.test'").complete
    assert holding(local_path(table.location), "zoe@x.test") == []
    assert notes(spark, table) == "c"


def merged_and_compacted_notes(spark, table):
    """Of a table in which the id 1 is deleted, and 3 is not."""
    result = table.merge([{"id": 1, "region": "n", "note": "x"}, {"id": 3, "region": "n", "note": "y"}], on=["id"])
    assert (result.added_rows, result.updated_rows) == (1, 1)
    table.append([{"id": 9, "region": "n", "note": "z"}])
    return compacted_notes(spark, table)


@pytest.mark.parametrize("version", [1, 2])
def test_a_table_of_pyiceberg(spark, lake, name, version):
    def data(*rows):
        return pa.Table.from_pylist([dict(zip(("id", "region", "note"), row, strict=True)) for row in rows])

    first = data((1, "n", "a"), (2, "s", "b"), (3, "n", "c"), (4, None, "d"))
    theirs = pyiceberg_catalog(lake).create_table(name, first.schema, properties={"format-version": str(version)})
    theirs.append(first)
    with theirs.update_spec() as spec:
        spec.add_identity("region")
    theirs.append(data((5, "n", "e"), (6, None, "f")))
    theirs.delete("id = 1")
    theirs.upsert(data((2, "s", "g")), ["id"])
    more = {"price": Decimal("1.50"), "day": date(2026, 3, 1), "tags": ["t", None], "at": {"x": 0.5}}
    wide = pa.Table.from_pylist([{"id": 7, "region": "s", "note": "h", **more}])
    with theirs.update_schema() as schema:
        schema.union_by_name(wide.schema)
    theirs.append(wide)

    table = lake.load_table(name)
    assert notes(spark, table) == "cdefgh"
    assert merged_and_compacted_notes(spark, table) == "defghxyz"
    assert listed(theirs.refresh().scan().to_arrow()) == agreed(spark, table)


@pytest.fixture(scope="module")
def duckdb_catalog():
    """DuckDB writes only through a REST catalog."""
    with rest_server() as uri, duckdb_connection().cursor() as duckdb:
        duckdb.execute(f"ATTACH '' AS rest (TYPE iceberg, ENDPOINT '{uri}', AUTHORIZATION_TYPE 'none')")
        duckdb.execute("CREATE SCHEMA rest.db")
        yield duckdb, load_catalog("rest", uri=uri)
        duckdb.execute("DETACH rest")


@pytest.mark.parametrize("version", [2, 3])
def test_a_table_of_duckdb(spark, lake, name, duckdb_catalog, version):
    (duckdb, rest), theirs = duckdb_catalog, f"rest.db.v{version}"
    columns = "id int, region text, note text, price decimal(9, 2), day date, tags text[], place struct(x double)"
    duckdb.execute(f"CREATE TABLE {theirs} ({columns}) WITH ('format-version' = '{version}')")
    for values in ("(1, 'n', 'a'), (2, 's', 'b'), (3, 'n', 'c'), (4, NULL, 'd')", "(5, 'n', 'e'), (6, 's', 'f')"):
        duckdb.execute(
            f"INSERT INTO {theirs} SELECT *, 1.5, '2026-03-01', ['t', NULL], {{x: 0.5}} FROM (VALUES {values})"
        )
    duckdb.execute(f"DELETE FROM {theirs} WHERE id IN (1, 5)")
    duckdb.execute(f"UPDATE {theirs} SET note = 'g' WHERE id = 2")

    table = lake.register_table(name, rest.load_table(f"db.v{version}").metadata_location)
    assert (notes(spark, table), delete_kinds(table)) == ("cdfg", {1})
    assert ("PUFFIN" in table.inspect.files()["file_format"].to_pylist()) == (version == 3)
    assert merged_and_compacted_notes(spark, table) == "dfgxyz"
