"""create, alter, rename, drop and delete."""

import pyarrow as pa
import pytest

from iceberg_orchestrate import Run
from iceberg_orchestrate.steps.table_changes import TableChanges, alter_table
from tests.support import duckdb_query, files_on_disk, metadata_of, pyiceberg_rows, pyiceberg_table, rows, snapshots_of

CREATE = (
    "create db.t --column id:int --column at:timestamptz --column 'a b:struct<x: decimal(9, 2), y: list<string>>' "
    "--key id --required at --doc 'id=a=b: c' --partition-by 'day(at),bucket(4, id)' --sort-by 'id desc' "
    "--table-property owner=me"
)


def test_create_declares_all_that_a_table_has(cli, save, catalog):
    assert cli(f"{CREATE} --format-version 1 --format json").json == {
        "table": "db.t",
        "changed": True,
        "skipped": False,
    }
    judge = pyiceberg_table(catalog.load_table("db.t"))
    assert [(f.name, f.required, f.doc) for f in judge.schema().fields] == [
        ("id", True, "a=b: c"),
        ("at", True, None),
        ("a b", False, None),
    ]
    assert (judge.schema().identifier_field_names(), str(judge.schema().find_type("a b.x"))) == (
        {"id"},
        "decimal(9, 2)",
    )
    assert [str(f.transform) for f in judge.spec().fields] == ["day", "bucket[4]"]
    assert [f.direction.value for f in judge.sort_order().fields] == ["desc"]
    assert (judge.properties["owner"], judge.format_version) == ("me", 1)

    described = cli("describe db.t --format json")
    cli("create db.copy --schema", save("t.json", described.out))
    assert cli("describe db.copy --format json").json["columns"] == described.json["columns"]

    assert "--if-not-exists" in cli("create db.t --column x:long", code=7).err
    assert not cli("create db.t --column x:long --if-not-exists --format json").json["changed"]
    assert catalog.load_table("db.t").schema.names == ["id", "at", "a b"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "--column or --schema"),
        ("--column id", "NAME:TYPE"),
        ("--column id:long --column id:int", "named twice"),
        ("--column id:lnog", "Did you mean 'long'?"),
        ("--column id:long --key di", "--key names 'di'"),
        ("--column id:double --key id", "cannot be a key"),
        ("--column id:long --partition-by day", "'day'"),
        ("--column at:timestamp_ns", "--format-version 3"),
        ("--schema nothing.json", "cannot be read"),
        ("--schema cut.json", "is not JSON"),
        ("--schema names.json", "holds no list of columns"),
        ("--schema typo.json", "Did you mean 'required'?"),
        ("--schema typo.json --key id", "cannot go with"),
    ],
)
def test_a_refused_create_leaves_nothing(cli, save, catalog, flags, words):
    save("cut.json", "[{")
    save("names.json", '["id"]')
    save("typo.json", '[{"name": "id", "type": "long", "requird": true}]')
    assert words in cli(f"create db.t {flags}", code=None).err
    assert catalog.list_tables() == []


def test_alter_makes_every_change_in_one_commit(cli, catalog):
    cli("create db.t --column id:int --column a:string --column old:string --required a --sort-by old")
    table = catalog.load_table("db.t")
    table.append([{"id": 1, "a": "x", "old": "y"}])
    table.set_properties({"gone": "1"})
    line = (
        "alter db.t --rename-column a=b --make-optional b --widen-column id:long --add-column 'tags:list<string>' "
        "--doc tags=Labels --partition-by b --sort-by id --drop-column old --set-property k=v --unset-property gone"
    )
    before, versions = table.metadata_location, len(files_on_disk(table, ".metadata.json"))
    assert "would rename 'a' to 'b'; add 'tags';" in cli(f"{line} --dry-run").out
    assert "--yes" in cli(line, code=7).err
    assert "'nope'" in cli(f"{line} --drop-column nope --yes", code=2).err
    assert table.metadata_location == before

    cli(f"{line} --yes")
    assert len(files_on_disk(table, ".metadata.json")) == versions + 1
    assert duckdb_query(table).to_pylist() == [{"id": 1, "b": "x", "tags": None}]
    assert (table.schema.field("id").type, table.schema.field("b").nullable) == (pa.int64(), True)
    assert metadata_of(table).schema.column("tags").field.extras["doc"] == "Labels"
    assert (table.partition_by, len(table.sort_by)) == (["b"], 1)
    assert (table.properties["k"], "gone" in table.properties) == ("v", False)

    assert "nothing to change" in cli("alter db.t --set-property k=v").out
    cli("alter db.t --unpartitioned --unsorted")
    assert (table.partition_by, table.sort_by) == ([], [])
    assert "--format-version 3" in cli("alter db.t --add-column 'ns:list<timestamp_ns>'", code=1).err
    cli("alter db.t --format-version 3", code=7)
    cli("alter db.t --format-version 3 --add-column ns:timestamp_ns --yes")
    assert (table.format_version, table.schema.field("ns").type) == (3, pa.timestamp("ns"))
    for flags in ("", "--partition-by ''", "--unsorted --sort-by id", "--add-column 'd:decimal(50, 2)'", "--doc id=x"):
        cli(f"alter db.t {flags}", code=2)


def test_a_runs_receipt_outlasts_other_commits_and_their_number_is_bounded(orders):
    swap = TableChanges(rename_columns={"id": "x", "region": "id", "x": "region"})
    alter_table(orders, swap, run=Run("swap"))
    for number in range(34):
        orders.create_tag(f"t{number}")
    assert alter_table(orders, swap, run=Run("swap"))["skipped"]
    assert orders.schema.names == ["region", "id"]
    for number in range(34):
        alter_table(orders, TableChanges(set_properties={"n": number}), run=Run(f"r{number}"))
    assert sum(".receipt.run." in key for key in metadata_of(orders).properties) == 32
    assert not [key for key in orders.properties if "receipt" in key]


def test_rename(cli, orders, catalog):
    cli("create shop.other --column id:long")
    cli("rename shop.orders shop.other", code=7)
    cli("rename shop.order shop.new", code=3)
    cli("rename shop.orders shop.orders", code=2)
    cli("rename shop.orders archive.orders")
    assert catalog.list_tables() == ["archive.orders", "shop.other"]
    assert rows(pyiceberg_rows(catalog.load_table("archive.orders")), "id") == [1, 2, 3]


def test_only_a_purge_deletes_files(cli, orders, catalog, isolated_home):
    files = files_on_disk(orders)
    assert "would drop the table, deleting its files" in cli("drop shop.orders --purge --dry-run").out
    cli("drop shop.orders", code=7)
    location = cli("drop shop.orders --yes --format json").json["metadata_location"]
    assert (catalog.list_tables(), files <= set(map(str, isolated_home.rglob("*")))) == ([], True)
    assert "--if-exists" in cli("drop shop.orders --yes", code=3).err
    assert "nothing to drop" in cli("drop shop.orders --if-exists").out
    assert rows(catalog.register_table("shop.orders", location), "id") == [1, 2, 3]
    cli("drop shop.orders --purge --yes")
    assert not files & set(map(str, isolated_home.rglob("*")))


def test_a_branch_is_dropped_and_never_its_table(cli, orders):
    orders.create_branch("dev")
    orders.create_tag("v1")
    for flags, code in {"main": 2, "v1": 2, "''": 3, "dve": 3, "dev --purge": 2}.items():
        cli(f"drop shop.orders --yes --branch {flags}", code=code)
    cli("drop shop.orders --branch dev --yes")
    cli("drop shop.orders --branch dev --if-exists")
    assert (set(pyiceberg_table(orders).refs()), rows(orders, "id")) == ({"main", "v1"}, [1, 2, 3])


def test_a_table_that_took_the_name_during_the_question_is_not_dropped(cli, orders, catalog, answer):
    def replace_it():
        catalog.rename_table("shop.orders", "shop.old")
        catalog.create_table("shop.orders", pa.schema({"id": pa.int64()})).append([{"id": 9}])
        return True

    answer(replace_it)
    assert "changed meanwhile" in cli("drop shop.orders --purge", code=7).err
    assert rows(orders) == [9]


def test_delete_counts_asks_and_happens_once(cli, orders, answer):
    line = "delete shop.orders --where \"region = 'eu'\" --run-id d --job tidy"
    assert cli(f"{line} --dry-run --format json").json["deleted_rows"] == 2
    cli(line, code=7)
    for where in ("''", "'id ='", "'nope = 1'"):
        cli(f"delete shop.orders --yes --where {where}", code=2)
    assert len(snapshots_of(orders)) == 3
    questions = answer(True)
    done = cli(f"{line} --format json").json
    assert (done["deleted_rows"], done["snapshot_id"]) == (2, str(orders.snapshot().id))
    assert (questions, orders.snapshot().summary["orchestrate.job"]) == (["Delete 2 rows of shop.orders?"], "tidy")

    orders.append([{"id": 4, "region": "eu"}])
    assert "done before" in cli(f"{line} --dry-run").out
    assert "done before" in cli(line).out
    assert rows(duckdb_query(orders), "id") == [2, 4]
    cli(f"{line} --generation 1 --yes")
    assert "no row passes" in cli("delete shop.orders --where 'id = 9'").out
    cli("delete shop.orders --where true --branch dev --yes")
    assert (rows(duckdb_query(orders), "id"), orders.scan(ref="dev").count()) == ([2], 0)
