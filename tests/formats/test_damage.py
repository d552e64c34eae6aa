"""A damaged file gives an error that names it, and never fewer or other rows."""

import json
import re
from pathlib import Path

import fastavro
import pyarrow as pa
import pyarrow.orc
import pytest

from iceberg_orchestrate import CorruptFile, MissingFile, open_table
from iceberg_orchestrate.storage.locations import local_path
from tests.formats.foreign_files import add_file
from tests.support import NOW, files_on_disk, rows

KINDS = ["metadata.json", "manifest list", "manifest", "parquet", "puffin", "orc", "avro"]
MAPPING = json.dumps([{"field-id": 1, "names": ["id"]}])


@pytest.fixture
def table(catalog, tmp_path):
    data = pa.table({"id": range(100)})
    properties = {"write.delete.mode": "merge-on-read", "schema.name-mapping.default": MAPPING}
    table = catalog.create_table("db.t", data.schema, properties=properties, format_version=3)
    table.append(data)
    table.delete("id < 3")
    pyarrow.orc.write_table(data, tmp_path / "rows.orc")
    with open(tmp_path / "rows.avro", "wb") as file:
        schema = {"type": "record", "name": "r", "fields": [{"name": "id", "type": "long"}]}
        fastavro.writer(file, schema, data.to_pylist(), codec="deflate", sync_interval=100)
    for ending in ("orc", "avro"):
        add_file(table, tmp_path / f"rows.{ending}", 100)
    assert table.scan().to_arrow().num_rows == 297
    return table


def file_of(table, kind):
    locations = {
        "metadata.json": table.metadata_location,
        "manifest list": table.snapshot().manifest_list,
        "manifest": table.inspect.manifests()["path"][0].as_py(),
        **{file["file_format"].lower(): file["file_path"] for file in table.inspect.files().to_pylist()},
    }
    return Path(local_path(locations[kind]))


def damaged(content, kind):
    # Only a Puffin file's vectors are read, which come before its footer.
    end = content.index(b"PFA1", 4) if kind == "puffin" else len(content)
    cuts = {0, 1, 4, end // 3, end // 2, end - 17, end - 1}
    if content.startswith(b"Obj"):  # cut after a block, an Avro file is still well formed
        cuts |= {found.end() for found in re.finditer(re.escape(content[-16:]), content)} - {end}
    yield from (content[:cut] for cut in sorted(cuts))
    yield b"\xff" * len(content)
    yield content[:8] + bytes(len(content) - 24) + content[-16:]
    yield b"<Error><Code>SlowDown</Code></Error>"


@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_file_is_named(table, kind):
    path, location = file_of(table, kind), table.metadata_location
    for content in damaged(path.read_bytes(), kind):
        path.write_bytes(content)
        with pytest.raises(CorruptFile, match=re.escape(path.name)):
            open_table(location).scan().to_arrow()


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_file_is_named(table, kind):
    path = file_of(table, kind)
    path.unlink()
    with pytest.raises(MissingFile, match=re.escape(path.name)):
        table.scan().to_arrow()


def test_any_changed_byte_of_a_deletion_vector_is_noticed(table):
    path = file_of(table, "puffin")
    content = path.read_bytes()
    for position in range(4, content.index(b"PFA1", 4)):
        path.write_bytes(content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :])
        with pytest.raises(CorruptFile, match=re.escape(path.name)):
            table.scan().count()


@pytest.mark.parametrize("document", ["[]", "null", '{"format-version": 2}', '{"format-version": 2, "schemas": 7}'])
def test_json_that_is_not_table_metadata(tmp_path, document):
    (tmp_path / "v1.metadata.json").write_text(document)
    with pytest.raises(CorruptFile, match=r"v1\.metadata\.json"):
        open_table(tmp_path / "v1.metadata.json")


def test_a_cut_manifest_list_of_a_snapshot_that_added_nothing(catalog):
    table = catalog.create_table("db.t", pa.schema({"id": pa.int64()}))
    for number in (1, 2):
        table.append([{"id": number}])
    table.rewrite_manifests()
    path = Path(local_path(table.snapshot().manifest_list))
    content = path.read_bytes()
    path.write_bytes(content[: content.index(content[-16:]) + 16])
    with pytest.raises(CorruptFile, match=re.escape(path.name)):
        rows(table)


@pytest.mark.parametrize("kind", ["manifest list", "manifest"])
def test_orphan_removal_deletes_nothing_that_a_damaged_file_might_name(table, kind):
    path = file_of(table, kind)
    path.write_bytes(path.read_bytes()[:-20])
    before = files_on_disk(table)
    with pytest.raises(CorruptFile, match=re.escape(path.name)):
        table.remove_orphan_files(NOW, allow_recent=True)
    assert files_on_disk(table) == before
