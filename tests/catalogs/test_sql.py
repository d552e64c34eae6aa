"""The SQL catalog's database: both JDBC layouts, shared with PyIceberg, and failing."""

import contextlib
import sqlite3

import pytest
import sqlalchemy as sa

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.errors import AlreadyExists, CatalogError, CommitUnknown, NamespaceNotEmpty, NoSuchTable
from tests.catalogs.contract import SCHEMA, some
from tests.support import pyiceberg_catalog, rows

OLDER_LAYOUT = """
CREATE TABLE iceberg_tables (
    catalog_name VARCHAR(255) NOT NULL, table_namespace VARCHAR(255) NOT NULL, table_name VARCHAR(255) NOT NULL,
    metadata_location VARCHAR(1000), previous_metadata_location VARCHAR(1000),
    PRIMARY KEY (catalog_name, table_namespace, table_name))
"""


@pytest.fixture
def catalog(tmp_path):
    return load_catalog("lake", uri=f"sqlite:///{tmp_path}/catalog.db", warehouse=f"file://{tmp_path}/warehouse")


@pytest.fixture
def database(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "catalog.db", isolation_level=None)) as connection:
        yield connection


@pytest.mark.parametrize("made_by", ["older Java", "us", "PyIceberg"])
def test_one_database_shared_with_pyiceberg(catalog, database, made_by):
    if made_by == "older Java":
        database.execute(OLDER_LAYOUT)
    pyiceberg_catalog(catalog) if made_by == "PyIceberg" else catalog.list_namespaces()
    layout = database.execute("SELECT sql FROM sqlite_master").fetchall()
    assert ("iceberg_type" in str(layout)) == (made_by != "older Java") or made_by == "PyIceberg"

    theirs = pyiceberg_catalog(catalog)
    catalog.create_table("a.b.ours", SCHEMA).append(some(1))
    theirs.create_table("a.b.theirs", SCHEMA).append(some(1))
    for name in ("a.b.ours", "a.b.theirs"):
        theirs.load_table(name).append(some(2))
        catalog.load_table(name).upsert(some(2, 3), on=["id"])
        assert rows(theirs.load_table(name), "id") == rows(catalog.load_table(name), "id") == [1, 2, 3]
    catalog.rename_table("a.b.theirs", "a.b.renamed")
    assert sorted(map(".".join, theirs.list_tables("a.b"))) == catalog.list_tables() == ["a.b.ours", "a.b.renamed"]
    assert database.execute("SELECT sql FROM sqlite_master").fetchall() == layout


def test_a_view_is_not_a_table_and_an_untyped_row_is(catalog, database):
    table = catalog.create_table("db.t", SCHEMA)
    database.execute("UPDATE iceberg_tables SET iceberg_type = NULL")
    database.execute("INSERT INTO iceberg_tables VALUES ('lake', 'db', 'v', 'file:/v.json', NULL, 'VIEW')")
    table.append(some(1))
    assert catalog.list_tables() == ["db.t"]
    with pytest.raises(NoSuchTable):
        catalog.drop_table("db.v")
    with pytest.raises(AlreadyExists):
        catalog.create_table("db.v", SCHEMA)
    catalog.drop_table("db.t")
    with pytest.raises(NamespaceNotEmpty):
        catalog.drop_namespace("db")


def test_catalogs_in_one_database_are_apart(catalog):
    catalog.create_table("db.t", SCHEMA)
    assert load_catalog("other", **catalog._backend.properties).list_tables() == []


def test_a_name_cannot_lead_out_of_the_warehouse(catalog, tmp_path):
    assert catalog.create_table(("db", "../../t"), SCHEMA).location == f"file://{tmp_path}/warehouse/db/..%2F..%2Ft"
    catalog.create_namespace("placed", {"location": tmp_path / "elsewhere"})
    assert catalog.create_table("placed.t", SCHEMA).location == f"file://{tmp_path}/elsewhere/t"


def test_an_update_whose_commit_fails_is_no_success(catalog, database):
    table = catalog.create_table("db.t", SCHEMA, properties={"commit.status-check.min-wait-ms": 0})
    # A deferred constraint lets the UPDATE through, and fails the COMMIT.
    database.execute("CREATE TABLE absent (id PRIMARY KEY)")
    database.execute("CREATE TABLE needy (id REFERENCES absent DEFERRABLE INITIALLY DEFERRED)")
    database.execute("CREATE TRIGGER spoil AFTER UPDATE ON iceberg_tables BEGIN INSERT INTO needy VALUES (1); END")
    sa.event.listen(catalog._backend._engine, "checkout", lambda raw, *_: raw.execute("PRAGMA foreign_keys = ON"))
    with pytest.raises(CommitUnknown, match="FOREIGN KEY"):
        table.append(some(1))
    assert rows(table, "id") == []


def test_a_file_that_is_no_database(catalog, tmp_path):
    (tmp_path / "catalog.db").write_text("something else entirely")
    with pytest.raises(CatalogError, match="not a database.*catalog.db"):
        catalog.list_tables()
