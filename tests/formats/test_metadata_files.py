"""Table metadata as other engines may leave it."""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pytest

from iceberg_orchestrate import InvalidArgument, UnsupportedFeature, load_catalog, open_table
from iceberg_orchestrate.storage.locations import local_path
from tests.support import NOW, duckdb_query, files_on_disk, metadata_of, pyiceberg_rows, rows, unreferenced_files

DATA = pa.table({"id": [1, 2], "part": ["a", "b"]})


def exercise(table):
    """Every kind of commit. It leaves the ids 2 and 3."""
    table.append(DATA)
    table.upsert([{"id": 3, "part": "b"}], on=["id"])
    table.delete("id = 1")
    table.compact()
    table.rewrite_manifests()
    table.add_column("extra", "string")
    table.set_sort_order(["id"])
    table.set_partitioning(["bucket(2, id)"])
    table.expire_snapshots(NOW)
    table.remove_orphan_files(NOW, allow_recent=True)


def test_gzip_metadata(catalog, tmp_path):
    table = catalog.create_table("db.t", DATA.schema, properties={"write.metadata.compression-codec": "gzip"})
    table.append(DATA)
    written = Path(local_path(table.metadata_location))
    assert written.name.endswith(".gz.metadata.json")
    assert json.loads(gzip.decompress(written.read_bytes()))["table-uuid"] == table.uuid
    assert rows(pyiceberg_rows(table), "id") == [1, 2]
    older_spelling = tmp_path / "v2.metadata.json.gz"
    older_spelling.write_bytes(written.read_bytes())
    assert rows(open_table(older_spelling), "id") == [1, 2]


@pytest.mark.parametrize("prefix", ["file://{}", "file:{}", "file://localhost{}", "FILE://{}", "{}", "", "file:"])
def test_every_spelling_of_a_local_path(catalog, edited, tmp_path, monkeypatch, prefix):
    """The last two are relative. Files named in two spellings are one file to expiry and orphan removal."""
    monkeypatch.chdir(tmp_path)
    folder = "a table 100%25"
    table = catalog.create_table("db.t", DATA.schema, ["part"], location=str(tmp_path / folder))
    table.append([{"id": 0, "part": "a"}])
    table = edited(table, lambda document: document.update(location=prefix.format(f"{tmp_path}/") + folder))
    exercise(table)
    assert rows(table, "id") == [0, 2, 3]
    assert unreferenced_files(table) == set()
    assert len(files_on_disk(table, ".parquet")) == len(list((tmp_path / folder).rglob("*.parquet"))) == 2


def test_what_we_do_not_know_survives_our_commits(catalog, edited):
    def places(document):
        schema = next(s for s in document["schemas"] if s["schema-id"] == document["current-schema-id"])
        spec = document["partition-specs"][0]
        return [
            *(document, document["schemas"][0], schema["fields"][0], spec, spec["fields"][0]),
            *(document["sort-orders"][0], document["snapshots"][0], document["refs"]["main"], document["refs"]["kept"]),
        ]

    def mark(document):
        for place in places(document):
            place["x-vendor"] = {"big": 2**63 - 1, "list": [None]}

    table = catalog.create_table("db.t", DATA.schema, ["part"])
    table.append([{"id": 0, "part": "a"}])
    table.create_tag("kept")
    table = edited(table, mark)
    exercise(table)
    table.upgrade_format(3)
    document = json.loads(Path(local_path(table.metadata_location)).read_text())
    assert [place.get("x-vendor") for place in places(document)] == [{"big": 2**63 - 1, "list": [None]}] * 9


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"format-version": 4}, "format version 4"),
        ({"encryption-keys": [{"key-id": "k", "encrypted-key-metadata": "AA=="}]}, "encrypted"),
        ({"properties": {"encryption.key-id": "k"}}, "encrypted"),
        (
            {"schemas": [{"schema-id": 0, "fields": [{"id": 1, "name": "a", "required": False, "type": "vector"}]}]},
            "'vector' is not a type",
        ),
    ],
)
def test_tables_that_are_refused_by_name(catalog, edited, change, named):
    with pytest.raises(UnsupportedFeature, match=named):
        edited(catalog.create_table("db.t", DATA.schema), lambda document: document.update(change))


def test_an_unknown_transform_allows_reading_only(catalog, edited):
    table = catalog.create_table("db.t", DATA.schema, ["bucket(1000, id)"])
    table.append(DATA)
    table.append(DATA)
    table = edited(table, lambda document: document["partition-specs"][0]["fields"][0].update(transform="hilbert"))
    assert rows(table.scan("id = 2"), "part") == ["b", "b"]
    assert table.inspect.partitions()["record_count"].to_pylist() == [2, 2]
    assert table.inspect.manifests().num_rows == 2
    before = files_on_disk(table)
    for write in (table.append, table.overwrite, table.overwrite_partitions, lambda data: table.upsert(data, ["id"])):
        with pytest.raises(UnsupportedFeature, match="'hilbert'"):
            write(DATA)
    with pytest.raises(UnsupportedFeature, match="'hilbert'"):
        table.delete("id = 1")
    assert files_on_disk(table) == before


@pytest.mark.parametrize("version", [1, 2])
def test_a_table_is_upgraded_on_request_only(catalog, version):
    merge_on_read = {"write.delete.mode": "merge-on-read", "write.merge.mode": "merge-on-read"}
    table = catalog.create_table("db.t", DATA.schema, properties=merge_on_read, format_version=version)
    exercise(table)
    for needs_v3 in ({"type": "timestamp_ns"}, {"type": "variant"}, {"type": "int", "default": 1}):
        with pytest.raises(UnsupportedFeature, match=r"upgrade_format\(3\)"):
            table.add_column("new", **needs_v3)
    with pytest.raises(InvalidArgument, match="upgrade_format"):
        table.set_properties({"format-version": 3})
    assert table.format_version == version
    assert table.inspect.files()["content"].to_pylist() == [0]

    table.upgrade_format(3)
    table.append([{"id": 4}])
    assert rows(duckdb_query(table), "id") == rows(pyiceberg_rows(table), "id") == [2, 3, 4]
    for other in (2, 4):
        with pytest.raises(InvalidArgument, match="cannot change"):
            table.upgrade_format(other)
    assert metadata_of(load_catalog().load_table("db.t")).format_version == 3
