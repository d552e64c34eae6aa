"""What is particular to the Hadoop catalog: its files, and names that come free again."""

import errno
import os
from pathlib import Path

import fsspec
import pytest

from iceberg_orchestrate import load_catalog, open_table
from iceberg_orchestrate.errors import (
    AlreadyExists,
    CommitUnknown,
    InvalidArgument,
    NamespaceNotEmpty,
    StorageError,
    UnsupportedFeature,
)
from iceberg_orchestrate.storage.files import Storage
from tests.catalogs.contract import SCHEMA, SHORT_LOG, some, strays
from tests.support import duckdb_connection, rows, snapshots_of


@pytest.fixture
def catalog(tmp_path):
    return load_catalog("lake", type="hadoop", warehouse=tmp_path / "warehouse")


@pytest.fixture
def table(catalog):
    created = catalog.create_table("db.t", SCHEMA, properties=SHORT_LOG | {"commit.status-check.min-wait-ms": 0})
    created.append(some(0))
    return created


@pytest.fixture
def folder(table, tmp_path):
    return tmp_path / "warehouse/db/t/metadata"


def around_the_next_create(before=lambda: None, after=lambda: None):
    """A writer that is held up just when it has looked, and creates its version."""

    def create_if_absent(*arguments):
        patch.undo()
        before()
        created = Storage.create_if_absent(*arguments)
        after()
        return created

    patch = pytest.MonkeyPatch()
    patch.setattr(Storage, "create_if_absent", create_if_absent)


def versions(folder):
    return sorted(path.name for path in folder.glob("v*.json"))


def test_other_engines_find_the_table_by_its_hint(table, folder):
    (folder / ".version-hint.text.crc").write_text("Hadoop's checksum of the earlier hint")
    table.append(some(1))
    assert versions(folder) == ["v2.metadata.json", "v3.metadata.json"]
    assert (folder / "version-hint.text").read_text() == "3"
    assert not list(folder.glob(".*"))
    total = duckdb_connection().execute("SELECT count(*) FROM iceberg_scan(?)", [str(folder.parent)]).fetchone()
    assert (total, rows(open_table(folder.parent), "id")) == ((2,), [0, 1])


@pytest.mark.parametrize("hint", ["1", "99", "rubbish", None])
def test_a_wrong_hint_misleads_nobody(table, folder, hint):
    (folder / "version-hint.text").write_text(hint) if hint else (folder / "version-hint.text").unlink()
    table.append(some(1))
    assert (rows(table, "id"), (folder / "version-hint.text").read_text()) == ([0, 1], "3")


def test_a_hint_that_cannot_be_written_does_not_fail_the_commit(table, folder, caplog):
    (folder / "version-hint.text").unlink()
    (folder / "version-hint.text").mkdir()
    table.append(some(1))
    assert rows(table, "id") == [0, 1] and "version-hint.text" in caplog.text


@pytest.mark.parametrize("overtaken_by", [1, 2, 3, 5])
def test_a_stale_writer_that_finds_its_version_deleted_does_not_lose_its_rows(table, folder, overtaken_by):
    around_the_next_create(before=lambda: [table.append(some(n + 1)) for n in range(overtaken_by)])
    table.append(some(99))
    assert rows(table, "id") == [*range(overtaken_by + 1), 99]
    assert strays(table) == set()


@pytest.mark.parametrize("overtaken_by", [1, 2, 5])
def test_a_writer_that_is_overtaken_after_its_commit_does_not_double_its_rows(table, folder, overtaken_by):
    around_the_next_create(after=lambda: [table.append(some(n + 1)) for n in range(overtaken_by)])
    table.append(some(99))
    assert rows(table, "id") == [*range(overtaken_by + 1), 99]
    assert (folder / "version-hint.text").read_text() == str(3 + overtaken_by)


def test_racers_do_not_both_win_by_different_codecs(table):
    around_the_next_create(before=lambda: table.set_properties({"write.metadata.compression-codec": "gzip"}))
    table.append(some(1))
    assert table.metadata_location.endswith("/v4.gz.metadata.json")
    assert rows(table, "id") == [0, 1]


@pytest.mark.parametrize("appends", [None, 0, 1])
def test_a_stale_writer_does_not_bring_a_dropped_table_back(catalog, table, appends):
    def drop():
        catalog.drop_table("db.t")
        if appends is not None:
            catalog.create_table("db.t", SCHEMA).append(some(*[7] * appends))

    around_the_next_create(before=drop)
    with pytest.raises(CommitUnknown):
        table.append(some(1))
    assert not catalog.table_exists("db.t") if appends is None else rows(table, "id") == [7] * appends


def test_a_late_create_does_not_take_a_deleted_first_version(catalog, table):
    def racer():
        other = catalog.create_table("db.u", SCHEMA, properties=SHORT_LOG)
        other.append(some(1))
        other.append(some(2))

    around_the_next_create(before=racer)
    with pytest.raises(AlreadyExists):
        catalog.create_table("db.u", SCHEMA)
    assert strays(catalog.load_table("db.u")) == set()


def test_a_create_that_lands_and_then_fails_is_found(table):
    def fail():
        raise StorageError("injected")

    around_the_next_create(after=fail)
    table.append(some(1))
    assert (rows(table, "id"), len(snapshots_of(table))) == ([0, 1], 2)


def test_an_old_version_of_the_same_name_size_and_time_is_not_served_from_the_cache(catalog):
    uuids = set()
    for _ in range(2):
        table = catalog.create_table("db.t", SCHEMA)
        os.utime(table.metadata_location.removeprefix("file://"), (1e9, 1e9))
        uuids.add(table.uuid)
        catalog.drop_table("db.t")
    assert len(uuids) == 2


def test_storage_without_create_if_absent_is_read_but_never_written(table, folder, tmp_path):
    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.pipe_file(f"{root}/db/t/metadata/v2.metadata.json", (folder / "v2.metadata.json").read_bytes())
    catalog = load_catalog("lake", type="hadoop", warehouse=root)
    assert rows(catalog.load_table("db.t"), "id") == [0]
    never_read = (pytest.fail("the data was read") for _ in [1])
    for write in (lambda: catalog.load_table("db.t").append(never_read), lambda: catalog.create_table("db.u", SCHEMA)):
        with pytest.raises(UnsupportedFeature, match="memory:// storage has no create-if-absent"):
            write()
    assert len(memory.find(root)) == 1
    memory.rm(root, recursive=True)


def test_a_mount_without_hard_links_is_refused(catalog, monkeypatch, tmp_path):
    def link(*_):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(os, "link", link)
    with pytest.raises(UnsupportedFeature, match="has no create-if-absent"):
        catalog.create_table("db.t", SCHEMA)
    assert list(Path(tmp_path / "warehouse").iterdir()) == []


def test_what_the_layout_cannot_hold_is_refused(catalog, table, tmp_path):
    catalog.create_table("db.inner.t", SCHEMA)
    for raised, name, options in [
        (InvalidArgument, ("db", ".."), {}),
        (InvalidArgument, ("db", "a/b"), {}),
        (InvalidArgument, "db.inner", {}),
        (InvalidArgument, "db.u", {"location": str(tmp_path)}),
        (AlreadyExists, "db.t.inside", {}),
        (UnsupportedFeature, "db.u", {"properties": {"write.metadata.path": str(tmp_path)}}),
    ]:
        with pytest.raises(raised):
            catalog.create_table(name, SCHEMA, **options)
    assert catalog.list_tables() == ["db.inner.t", "db.t"]


def test_dropping_a_namespace_deletes_no_data(catalog, table, folder):
    catalog.drop_table("db.t")
    with pytest.raises(NamespaceNotEmpty, match="still holds files"):
        catalog.drop_namespace("db")
    assert len(list(folder.parent.glob("data/*.parquet"))) == 1
