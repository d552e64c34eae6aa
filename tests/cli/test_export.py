"""export."""

import os
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate import AlreadyExists
from iceberg_orchestrate.steps import export as exporting
from iceberg_orchestrate.storage.locations import local_path
from tests.cli.test_scan import typed  # noqa: F401
from tests.support import duckdb_connection, rows, snapshots_of


def judged(path):
    return rows(pa.table(duckdb_connection().execute(f"SELECT * FROM '{path}'").arrow()))


@pytest.fixture
def memory():
    store = fsspec.filesystem("memory")
    yield store
    store.rm("/exports", recursive=True)


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_load_reads_back_every_type(cli, typed, catalog, format):  # noqa: F811
    cli(f"export db.typed out.{format}")
    copy = catalog.create_table("db.copy", typed.schema, format_version=3)
    cli(f"load db.copy out.{format}")
    got = copy.scan().to_arrow()
    assert got.drop_columns("nan") == typed.scan().to_arrow().drop_columns("nan")
    assert got["nan"].is_nan().to_pylist() == [None, True]
    if format == "csv":
        assert Path("out.csv").read_bytes().decode() == cli("scan db.typed --format csv").out


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_rows_columns_and_snapshot_are_chosen(cli, orders, format):
    second = snapshots_of(orders)[1].id
    orders.create_tag("two", second)
    line = f"export shop.orders new/a.{format} --overwrite --output-format json"
    done = cli(f"{line} --ref two --columns region,id").json
    assert (done["snapshot_id"], done["rows"], done["size_bytes"]) == (str(second), 2, os.path.getsize(done["path"]))
    assert judged(done["path"]) == [("eu", 1), ("us", 2)]
    cli(f"{line} --where 'id > 1' --snapshot-id {second}")
    assert judged(done["path"]) == [(2, "us")]
    cli(f"{line} --where 'id > 9'")
    assert (judged(done["path"]), os.listdir("new")) == ([], [f"a.{format}"])


def test_small_files_share_a_row_group_up_to_a_limit(cli, orders, monkeypatch):
    monkeypatch.setattr(exporting, "_ROW_GROUP_ROWS", 2)
    cli("export shop.orders out --format parquet")
    footer = pq.read_metadata("out")
    assert [footer.row_group(index).num_rows for index in range(footer.num_row_groups)] == [2, 1]


@pytest.mark.parametrize("name", ["a [1]*.csv", "a [1]*.parquet"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_file_is_replaced_only_on_request_and_only_by_a_whole_one(cli, orders, request, tmp_path, is_remote, name):
    store = request.getfixturevalue("memory") if is_remote else fsspec.filesystem("file", auto_mkdir=True)
    folder = "/exports/[x]" if is_remote else f"{tmp_path}/[x]"
    url = f"{'memory://' * is_remote}{folder}/{name}"
    store.pipe_file(f"{folder}/{name}", b"precious")

    def content():
        assert store.ls(folder, detail=False) == [f"{folder}/{name}"]
        return store.cat_file(f"{folder}/{name}")

    assert "--overwrite" in cli("export shop.orders", url, code=7).err
    os.unlink(local_path(orders.scan("id = 2").plan_files()[0].path))
    cli("export shop.orders --overwrite", url, code=1)
    cli("export shop.orders", url.replace("a [1]", "b"), code=1)
    assert content() == b"precious"
    cli("export shop.orders --where 'id = 1' --overwrite", url)
    assert content().startswith((b"id,region\n1,eu\n", b"PAR1"))


def test_a_file_that_lands_meanwhile_is_kept(orders, tmp_path):
    path = tmp_path / "out" / "a.csv"
    with pytest.raises(AlreadyExists):
        exporting.export(orders.scan(), exporting.ExportFile(str(path)), before_naming=lambda _: path.write_text("x"))
    assert (path.read_text(), os.listdir(path.parent)) == ("x", ["a.csv"])


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("out.txt", 2, "give --format"),
        ("- --format csv", 2, "not a file"),
        ("folder --format csv --overwrite", 2, "is a folder"),
        ("nosuch://me:hunter22@/a.csv", 2, "No file system handles"),
        ("file/a.csv", 5, "Check the path"),
        ("a.csv --columns di", 2, "'di'"),
        ("a.csv --ref main --snapshot-id 1", 2, "--snapshot-id, --as-of and --ref"),
    ],
)
def test_refusals(cli, orders, save, arguments, code, words):
    os.mkdir(save("file", "").with_name("folder"))
    before = sorted(os.listdir())
    error = cli(f"export shop.orders {arguments}", code=code).err
    assert (words in error, "hunter22" in error, sorted(os.listdir())) == (True, False, before), error


def test_rows_that_csv_cannot_show_get_a_warning(cli, orders):
    orders.append([{"id": 4, "region": None}, {"id": 5, "region": " "}, {"id": 6, "region": ""}])
    assert cli("export shop.orders a.csv").err == ""
    assert "2 row(s) hold only nulls or spaces" in cli("export shop.orders b.csv --columns region").err
