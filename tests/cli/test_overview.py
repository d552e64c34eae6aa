import csv
import io
import shutil
import sqlite3
from pathlib import Path

import pyarrow as pa

from iceberg_orchestrate import Run
from iceberg_orchestrate.storage.locations import local_path
from tests.support import NOW, pyiceberg_table, snapshots_of


def test_history_counts_rows_and_names_runs(cli, orders):
    orders.compact(run=Run("tidy"))
    orders.upsert([{"id": 1, "region": "uk"}, {"id": 4, "region": "uk"}], on=["id"], run=Run("fix"))
    undone = orders.delete("id = 2", run=Run("oops")).snapshot_id
    orders.undo("oops")
    found = cli("history shop.orders --format json").json
    assert [c["snapshot_id"] for c in found] == [str(s.snapshot_id) for s in pyiceberg_table(orders).snapshots()][::-1]
    keys = ("run_id", "added_rows", "updated_rows", "deleted_rows", "on_main", "refs")
    assert [tuple(commit[key] for key in keys) for commit in found[:4]] == [
        ("oops", 0, 0, 1, False, []),
        ("fix", 1, 1, 0, True, ["main"]),
        ("tidy", 0, 0, 0, True, []),
        ("r3", 1, 0, 0, True, []),
    ]
    assert f"{undone}*" in cli("history shop.orders").out
    assert cli("history shop.orders --ref main --limit 1 --format json").json == found[1:2]
    (row,) = csv.DictReader(io.StringIO(cli("history shop.orders --run-id r1 --format csv").out))
    assert (row["job"], row["parent_id"], row["snapshot_id"]) == ("nightly", "", found[-1]["snapshot_id"])


def test_files_agree_with_pyiceberg(cli, catalog):
    data = pa.table({"id": [1, 2, 3], "region": ["eu", "us", "eu"]})
    table = catalog.create_table("db.t", data.schema, partition_by=["region"])
    assert cli("files db.t --format json").json == []
    table.append(data)
    files = [task.file for task in pyiceberg_table(table).scan().plan_files()]
    found = cli("files db.t --format json").json
    assert {(f["path"], f["rows"], f["size_bytes"]) for f in found} == {
        (f.file_path, f.record_count, f.file_size_in_bytes) for f in files
    }
    assert [f["partition"] for f in cli("files db.t --where 'id = 3' --format json").json] == [{"region": "eu"}]


def test_describe_and_tables(cli, orders, catalog):
    orders.set_properties({"s3.secret-access-key": "pw", "source": "postgresql://app:hunter2@db/x"})
    catalog.create_table("other.deep.t", orders.schema)
    found = cli("describe shop.orders --format json").json
    assert (found["records"], found["snapshot_id"]) == (3, str(orders.snapshot().id))
    assert [(c["name"], c["type"]) for c in found["columns"]] == [("id", "long"), ("region", "string")]
    assert found["properties"]["s3.secret-access-key"] == "***"
    assert "postgresql://app:***@db/x" in cli("describe shop.orders").out
    assert [t["table"] for t in cli("tables --format json").json] == ["other.deep.t", "shop.orders"]
    assert [t["table"] for t in cli("tables other --format json").json] == ["other.deep.t"]
    assert "Did you mean 'shop'?" in cli("tables shpo", code=3).err


def test_one_broken_table_does_not_hide_the_others(cli, orders, catalog, isolated_home):
    broken = catalog.create_table("shop.broken", orders.schema)
    with sqlite3.connect(isolated_home / "catalog.db") as database:
        gone = f"{broken.location}/metadata/gone.metadata.json"
        database.execute("UPDATE iceberg_tables SET metadata_location = ? WHERE table_name = 'broken'", [gone])
    for command in ("tables", "health shop --html page.html", "maintain shop --yes"):
        shown = cli(command, code=1)
        assert "shop.orders" in shown.out
        assert "Error: shop.broken: " in shown.err
    assert "could not be read" in Path("page.html").read_text()


def test_a_folder_or_a_metadata_file_is_read_but_never_changed(cli, orders):
    Path("copy/metadata").mkdir(parents=True)
    shutil.copy(local_path(orders.metadata_location), "copy/metadata/v1.metadata.json")
    for location in ("copy", "./copy/", "copy/metadata/v1.metadata.json", orders.metadata_location):
        assert cli("scan --count", location).out == "3\n"
    cli("scan ./nowhere", code=3)
    for command in ("maintain copy -y", "undo copy r3 -y", "tag copy v1", "load copy a.csv"):
        assert "is a path" in cli(command, code=2).err
    assert len(snapshots_of(orders)) == 3


def test_lineage_crosses_tables_and_passes_over_maintenance(cli, orders, catalog):
    middle, top = (catalog.create_table(f"shop.{name}", orders.schema) for name in ("middle", "top"))
    read = orders.snapshot().id
    middle.append([{"id": 0}])
    middle.append([{"id": 1}], consumed=orders.consumer("c", into=middle).poll(), run=Run("m"))
    compacted = middle.compact().snapshot_id
    top.append([{"id": 1}])
    earlier = top.append([{"id": 2}], run=Run("t1", inputs={"shop.middle": compacted})).snapshot_id
    inputs = {"shop.middle": compacted, "shop.top": earlier, "elsewhere": 1, "shop.orders": 2}
    latest = top.append([{"id": 3}], run=Run("t2", inputs=inputs)).snapshot_id
    top.compact()

    def lineage(flags=""):
        found = cli(f"lineage shop.top --format json {flags}").json
        return [(o["depth"], o["table"], int(o["snapshot_id"]), o["status"]) for o in found]

    assert lineage() == [
        (0, "shop.top", latest, "ok"),
        (1, "elsewhere", 1, "no_table"),
        (1, "shop.middle", compacted, "ok"),
        (2, "shop.orders", read, "ok"),
        (1, "shop.orders", 2, "expired"),
        (1, "shop.top", earlier, "ok"),
        (2, "shop.middle", compacted, "repeated"),
    ]
    assert lineage(f"--snapshot-id {earlier} --depth 1")[1:] == [(1, "shop.middle", compacted, "deeper")]
    assert "\n   <- shop.orders" in cli("lineage shop.top").out
    top.expire_snapshots(NOW)
    assert lineage() == [(0, "shop.top", latest, "expired")]
