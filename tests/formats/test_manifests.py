"""What strict readers (BigQuery, Redshift, Snowflake) need of our manifests, checked on the bytes."""

import json
import struct
from datetime import UTC, datetime

import fastavro
import pyarrow as pa
import pytest

from iceberg_orchestrate.storage.locations import local_path
from tests.support import metadata_of, pyiceberg_table, rows, snapshots_of

SCHEMA = pa.schema({"id": pa.int64(), "ts": pa.timestamp("us", "UTC"), "word": pa.string()})


def event(number, day, word):
    return {"id": number, "ts": datetime(2026, 3, day, 12, tzinfo=UTC), "word": word}


@pytest.fixture(params=[1, 2, 3])
def table(catalog, request):
    partition_by = ["day(ts)", "truncate(2, word)", "bucket(16, id)"]
    properties = {"write.delete.mode": "merge-on-read"}
    table = catalog.create_table("db.t", SCHEMA, partition_by, properties=properties, format_version=request.param)
    table.append([event(34, 1, "alpha"), event(34, 1, "also"), event(34, 1, "altar"), event(34, 5, "omega")])
    table.append([event(34, 9, None)])
    table.delete("word = 'also'")
    return table


def read_avro(location):
    with open(local_path(location), "rb") as file:
        reader = fastavro.reader(file)
        return reader.metadata, json.loads(reader.metadata["avro.schema"]), list(reader)


def nodes(schema):
    yield schema
    inner = schema if isinstance(schema, list) else []
    if isinstance(schema, dict):
        inner = [field["type"] for field in schema.get("fields", ())] + ([schema["items"]] if "items" in schema else [])
    for child in inner:
        yield from nodes(child)


def manifests_of(table):
    return read_avro(table.snapshot().manifest_list)[2]


def test_record_names_and_ids_are_javas(table):
    schemas = [read_avro(path)[1] for path in (table.snapshot().manifest_list, manifests_of(table)[0]["manifest_path"])]
    described = [node for node in nodes(schemas) if isinstance(node, dict)]
    records = {node["name"]: node["fields"] for node in described if node["type"] == "record"}
    pairs = {f"k{key}_v{key + 1}" for key in (117, 119, 121, 138, 126, 129)}
    assert records.keys() == {"manifest_file", "r508", "manifest_entry", "r2", "r102", *pairs}
    assert all("field-id" in field for fields in records.values() for field in fields)
    assert all("element-id" in n or n["logicalType"] == "map" for n in described if n["type"] == "array")
    assert all(len(node) > 1 for node in described)  # a primitive is "long", not {"type": "long"}

    assert next(field for field in records["r2"] if field["name"] == "partition")["type"]["type"] == "record"
    members = [(field["field-id"], field["type"][0], field["default"]) for field in records["r102"]]
    assert members == [(number, "null", None) for number in (1000, 1001, 1002)]


def test_totals_equal_what_the_manifests_hold(table):
    table.upsert([event(1, 5, "omega")], on=["word"])
    table.compact()
    table.rewrite_manifests()
    table.overwrite_partitions([event(34, 1, "alto")])
    table.delete("word IS NULL")
    for snapshot in snapshots_of(table):
        entries = (e for m in read_avro(snapshot.manifest_list)[2] for e in read_avro(m["manifest_path"])[2])
        live = [entry["data_file"] for entry in entries if entry["status"] != 2]
        data, deletes = ([f["record_count"] for f in live if f.get("content", 0) == kind] for kind in (0, 1))
        assert {key: int(value) for key, value in snapshot.summary.items() if key.startswith("total-")} == {
            "total-records": sum(data),
            "total-data-files": len(data),
            "total-delete-files": len(deletes),
            "total-position-deletes": sum(deletes),
            "total-equality-deletes": 0,
            "total-files-size": sum(f.get("content_size_in_bytes") or f["file_size_in_bytes"] for f in live),
        }


def test_manifest_headers(table):
    document, version = metadata_of(table).document, table.format_version
    for manifest in manifests_of(table):
        header = read_avro(manifest["manifest_path"])[0]
        assert json.loads(header["schema"]) == document["schemas"][0]
        assert json.loads(header["partition-spec"]) == document["partition-specs"][0]["fields"]
        assert (header["partition-spec-id"], header["schema-id"], header["format-version"]) == ("0", "0", str(version))
        assert header.get("content") == (["data", "deletes"][manifest["content"]] if version > 1 else None)


def test_partition_summaries_hold_transformed_bounds(table):
    def bounds(least, greatest):
        return struct.pack("<i", least), struct.pack("<i", greatest)

    table.rewrite_manifests()
    (manifest,) = (m for m in manifests_of(table) if not m.get("content"))
    assert [(s["contains_null"], s["lower_bound"], s["upper_bound"]) for s in manifest["partitions"]] == [
        (False, *bounds(20513, 20521)),
        (True, b"al", b"om"),
        (False, *bounds(3, 3)),  # the specification's hash of 34 is 2017239379
    ]
    assert len(list(pyiceberg_table(table).scan("id = 34 AND word = 'omega'").plan_files())) == 1


def test_a_column_can_be_dropped_once_format_v1_has_voided_its_partition_field(catalog):
    table = catalog.create_table("db.t", SCHEMA, ["word"], format_version=1)
    table.append([event(1, 1, "alpha")])
    table.set_partitioning([])
    table.drop_column("word")
    table.append([{"id": 2}])
    table.compact()
    assert rows(table, "id") == [1, 2]
