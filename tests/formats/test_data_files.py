"""Data files: those of other writers, and the types that need care in ours."""

import json
import shutil
import struct
import uuid
from contextlib import nullcontext
from datetime import UTC, datetime, time
from decimal import Decimal

import fastavro
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate import UnsupportedFeature, col
from iceberg_orchestrate.spec.arrow_versions import ARROW, UUID
from iceberg_orchestrate.spec.manifests import EQUALITY_DELETES
from iceberg_orchestrate.storage.locations import local_path
from tests.formats.foreign_files import add_file
from tests.support import (
    FOREIGN_TABLES,
    NOW,
    duckdb_connection,
    duckdb_query,
    files_on_disk,
    needs_arrow,
    pyiceberg_catalog,
    pyiceberg_rows,
    rows,
)

WRITERS = {"parquet": pq.write_table, "orc": pyarrow.orc.write_table}


def name_mapping(*names):
    return {"schema.name-mapping.default": json.dumps([{"field-id": i, "names": [n]} for i, n in enumerate(names, 1)])}


def write_avro(path, fields, records, **options):
    with open(path, "wb") as file:
        schema = {"type": "record", "name": "r", "namespace": "org.example", "fields": fields}
        fastavro.writer(file, schema, records, **options)


def only_file(table):
    (task,) = table.scan().plan_files()
    return pq.ParquetFile(local_path(task.path))


def test_defaults_fill_absent_columns_and_never_stored_nulls(catalog, edited):
    table = catalog.create_table("db.t", pa.schema({"id": pa.int64()}), format_version=3)
    table.append([{"id": 1}])
    table.add_column("state", "string", default="old")
    table = edited(table, lambda document: document["schemas"][-1]["fields"][1].update({"write-default": "new"}))
    table.append([{"id": 2}])
    table.append(pa.table({"id": [3], "state": pa.nulls(1, pa.string())}))
    expected = [(1, "old"), (2, "new"), (3, None)]
    assert rows(table) == rows(duckdb_query(table)) == expected
    assert [rows(table.scan(where), "id") for where in ("state = 'old'", "state IS NULL")] == [[1], [3]]
    table.compact()
    assert rows(only_file(table).read(["id", "state"])) == expected


def test_a_name_mapping_follows_renames(catalog, tmp_path):
    data = pa.table({"a": [1], "b": [2], "inner": [{"c": 3}]})
    pq.write_table(data, tmp_path / "plain.parquet")
    table = catalog.create_table("db.t", data.schema)
    pyiceberg_catalog(catalog).load_table("db.t").add_files([str(tmp_path / "plain.parquet")])
    table.rename_column("a", "first")
    table.rename_column("inner.c", "third")
    table.drop_column("b")
    table.add_column("later", "long")
    expected = [{"first": 1, "inner": {"third": 3}, "later": None}]
    assert table.scan().to_arrow().to_pylist() == pyiceberg_rows(table).to_pylist() == expected

    pq.write_table(pa.table({"first": [4], "later": [5]}), tmp_path / "newer.parquet")
    add_file(table, tmp_path / "newer.parquet", 1)
    assert rows(table, "first", "later") == [(1, None), (4, 5)]


@pytest.mark.parametrize("ending", WRITERS)
def test_a_file_without_ids_needs_a_name_mapping(catalog, tmp_path, ending):
    table = catalog.create_table("db.t", pa.schema({"id": pa.int64(), "part": pa.string()}), ["part"])
    path = tmp_path / f"plain.{ending}"
    WRITERS[ending](pa.table({"id": pa.array([7, 8], pa.int16())}), path)
    add_file(table, path, 2, ("north",))
    with pytest.raises(UnsupportedFeature, match="name mapping"):
        rows(table)
    table.set_properties(name_mapping("id", "part"))
    assert rows(table) == [(7, "north"), (8, "north")]
    assert rows(table.scan(columns=["part", "_pos"])) == [("north", 0), ("north", 1)]


@pytest.mark.parametrize("ending", ["orc", "avro"])
def test_positions_run_on_through_a_large_file(catalog, tmp_path, ending):
    data, path = pa.table({"id": range(70_000)}), tmp_path / f"large.{ending}"
    if ending == "orc":
        pyarrow.orc.write_table(data, path, stripe_size=4096)
        assert pyarrow.orc.ORCFile(path).nstripes > 1
    else:
        write_avro(path, [{"name": "id", "type": "long"}], data.to_pylist(), codec="snappy")
    properties = name_mapping("id") | {"write.delete.mode": "merge-on-read"}
    table = catalog.create_table("db.t", data.schema, properties=properties, format_version=3)
    add_file(table, path, data.num_rows)
    table.delete("id IN (5, 69000)")
    for read in (
        table.scan(columns=["id", "_pos"]).to_arrow(),
        table.scan(columns=["id", "_pos"]).to_batches().read_all(),
    ):
        assert read["id"] == read["_pos"]
        assert read["id"].to_pylist() == [n for n in range(70_000) if n not in (5, 69_000)]


def test_avro_types_that_spark_does_not_write(catalog, tmp_path):
    columns = {
        "clock": ({"type": "long", "logicalType": "time-micros"}, 1, pa.time64("us")),
        "coarse": ({"type": "long", "logicalType": "timestamp-millis"}, -1, pa.timestamp("us", "UTC")),
        "fine": ({"type": "long", "logicalType": "timestamp-nanos"}, 1000, pa.timestamp("ns")),
        "price": (
            {"type": "bytes", "logicalType": "decimal", "precision": 5, "scale": 2},
            b"\xff",
            pa.decimal128(9, 2),
        ),
        "suit": ({"type": "enum", "name": "suit", "symbols": ["A", "B"]}, "B", pa.string()),
        "again": (["null", "org.example.suit"], "A", pa.string()),
    }
    fields = [{"name": name, "type": c[0], "field-id": number} for number, (name, c) in enumerate(columns.items(), 1)]
    write_avro(tmp_path / "a.avro", fields, [{name: c[1] for name, c in columns.items()}], codec="zstandard")
    table = catalog.create_table("db.t", pa.schema({name: c[2] for name, c in columns.items()}), format_version=3)
    add_file(table, tmp_path / "a.avro", 1)
    moments = datetime(1969, 12, 31, 23, 59, 59, 999000, UTC), datetime(1970, 1, 1, microsecond=1)
    assert rows(table) == [(time(microsecond=1), *moments, Decimal("-0.01"), "B", "A")]


def test_an_avro_union_is_refused_by_name(catalog, tmp_path):
    write_avro(tmp_path / "a.avro", [{"name": "id", "type": ["long", "string"], "field-id": 1}], [{"id": 1}])
    table = catalog.create_table("db.t", pa.schema({"id": pa.int64()}))
    add_file(table, tmp_path / "a.avro", 1)
    with pytest.raises(UnsupportedFeature, match=r"a\.avro has an Avro union"):
        rows(table)


def test_equality_deletes_match_nulls_and_spare_later_rows(catalog, tmp_path):
    data = pa.table({"id": [1, 2, None], "note": ["old"] * 3})
    table = catalog.create_table("db.t", data.schema)
    table.append(data)
    write_avro(tmp_path / "d.avro", [{"name": "x", "type": ["null", "long"], "field-id": 1}], [{"x": 1}, {"x": None}])
    add_file(table, tmp_path / "d.avro", 2, content=EQUALITY_DELETES, equality_ids=[1])
    table.append([{"id": 1, "note": "new"}])
    assert rows(table) == [(1, "new"), (2, "old")]
    table.drop_column("id")
    table.compact()
    assert rows(table) == rows(pyiceberg_rows(table)) == ["new", "old"]


@pytest.mark.skipif(not FOREIGN_TABLES.is_dir(), reason="the folder of foreign tables is absent")
@pytest.mark.parametrize(("folder", "version"), [("mytable", 7), ("mytable_partitioned", 6)])
def test_compaction_applies_and_drops_foreign_equality_deletes(catalog, tmp_path, monkeypatch, folder, version):
    relative = f"data/persistent/equality_deletes/warehouse/mydb/{folder}"
    shutil.copytree(FOREIGN_TABLES / relative, tmp_path / relative)
    monkeypatch.chdir(tmp_path)
    table = catalog.register_table("db.t", f"{relative}/metadata/v{version}.metadata.json")
    expected = rows(duckdb_query(table))
    assert EQUALITY_DELETES in table.inspect.files()["content"].to_pylist()
    table.compact()
    table.expire_snapshots(NOW)
    assert set(table.inspect.files()["content"].to_pylist()) == {0}
    assert rows(table) == rows(duckdb_query(table)) == rows(pyiceberg_rows(table)) == expected != []


@needs_arrow(21, "Parquet's variant and spatial types")
def test_variants_and_shapes_survive_rewrites(catalog):
    table = catalog.create_table("db.t", pa.schema({"id": pa.int64()}), format_version=3)
    long_name = "é" * 100  # its length takes two bytes in the footer
    for name, kind in {long_name: "variant", "shape": "geometry", "area": "geography", "last": "long"}.items():
        table.add_column(name, kind)
    point = struct.pack("<BIdd", 1, 1, 1.0, 2.0)
    seven = {"metadata": b"\x01\x00\x00", "value": b"\x0c\x07"}
    given = [{"id": 1, long_name: seven, "shape": point, "area": point, "last": 5}, {"id": 2}, {"id": 3}]
    for part in (given[:1], given[1:]):
        table.append(pa.Table.from_pylist(part, table.schema))
    table.delete("id = 3")
    table.compact()
    assert rows(table) == [(1, seven, point, point, 5), (2, None, None, None, None)]
    footer = str(only_file(table).schema)
    assert all(annotation in footer for annotation in (f"{long_name} (Variant(1))", "(Geometry", "(Geography"))
    assert table.inspect.files()["readable_metrics"][0]["last"]["upper_bound"].as_py() == 5
    query = f'SELECT "{long_name}"::int FROM read_parquet(?)'
    assert duckdb_connection().execute(query, [local_path(table.scan().plan_files()[0].path)]).fetchall() == [
        (7,),
        (None,),
    ]


def test_no_statistic_on_uuids_misleads_a_reader_that_orders_them_as_signed(catalog):
    low, high = (uuid.UUID(f"{first}0000000-0000-4000-8000-000000000000") for first in "1e")
    data = pa.table({"key": pa.array([low.bytes, high.bytes], UUID), "tags": [[1], [2]], "id": [1, 2]})
    plain, partitioned = (catalog.create_table(f"db.t{len(by)}", data.schema, by) for by in ([], ["key"]))
    for table in (plain, partitioned):
        table.append(data)
        assert rows(table.scan(col("key") == high), "id") == [2]
        assert rows(duckdb_query(table, f"SELECT id FROM t WHERE key = '{high}'")) == [2]
        assert rows(pyiceberg_rows(table, selected_fields=("id",), row_filter="id = 2")) == [2]
    group = only_file(plain).metadata.row_group(0)
    assert [group.column(index).is_stats_set for index in range(3)] == [False, True, True]
    assert partitioned.inspect.manifests()["partition_summaries"].to_pylist() == [None]
    metrics = partitioned.inspect.files()["readable_metrics"].to_pylist()
    assert sorted(file["key"]["lower_bound"] for file in metrics) == [low, high]


@pytest.mark.parametrize("short", ["", "a"])
def test_text_too_long_for_parquets_statistics_is_still_found(catalog, short):
    table = catalog.create_table("db.t", pa.schema({"s": pa.string()}))
    table.append({"s": [short, "z" * 5000]})
    assert table.scan("s > 'y'").count() == duckdb_query(table, "SELECT * FROM t WHERE s > 'y'").num_rows == 1


def test_a_variant_is_written_or_else_refused_before_any_file(catalog):
    table = catalog.create_table("db.t", pa.schema({"id": pa.int64()}), format_version=3)
    table.add_column("v", "variant")
    with pytest.raises(UnsupportedFeature, match="'v' is a variant.*pyarrow 21") if ARROW < 21 else nullcontext():
        table.append([{"id": 1}])
    assert len(files_on_disk(table, ".parquet")) == (ARROW >= 21)


def test_required_fields_of_a_null_struct_are_written_as_nothing(catalog):
    def struct_of(**kinds):
        return pa.struct([pa.field(name, kind, False) for name, kind in kinds.items()])

    kind = struct_of(
        n=pa.int64(), text=pa.string(), key=UUID, tags=pa.list_(pa.int32()), inner=struct_of(ok=pa.bool_())
    )
    table = catalog.create_table("db.t", pa.schema({"id": pa.int64(), "s": kind, "many": pa.list_(kind)}))
    value = {"n": 7, "text": "x", "key": uuid.UUID(int=1), "tags": [1], "inner": {"ok": True}}
    table.append([{"id": 0}, {"id": 1}, {"id": 2, "s": value, "many": [None, value]}, {"id": 3}])
    table.append([{"id": 4}, {"id": 5, "many": []}])
    table.delete("id = 0")
    table.compact(min_input_files=2)
    assert rows(table) == [(1, None, None), (2, value, [None, value]), (3, None, None), (4, None, None), (5, None, [])]
    judged = duckdb_query(table, "SELECT id, s.n, s.inner.ok, many[2].text FROM t WHERE s IS NOT NULL")
    assert rows(judged) == [(2, 7, True, "x")]
    bounds = table.inspect.files()["readable_metrics"][0]["s.n"]
    assert (bounds["lower_bound"].as_py(), bounds["upper_bound"].as_py()) == (7, 7)
