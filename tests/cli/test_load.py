import dataclasses
import datetime as dt
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate import CatalogError, CommitUnknown
from iceberg_orchestrate.catalog.sql import SqlBackend
from iceberg_orchestrate.cli import following, loading
from iceberg_orchestrate.consume.watcher import OPERATIONS
from iceberg_orchestrate.files import ReadOptions
from iceberg_orchestrate.run import MODES
from tests.support import files_on_disk, pyiceberg_rows, rows, snapshots_of

START = [(1, "eu"), (2, "us"), (3, "eu")]


def test_a_new_table_gets_its_layout_and_pyiceberg_reads_it(cli, save, catalog):
    save("a.csv", "id;zip;day\n1;00123;03/04/2024\n")
    cli("load db.t a.csv --date-order dmy --partition-by 'bucket(4, id),month(day)' --sort-by zip --table-property a=b")
    table = catalog.load_table("db.t")
    assert rows(pyiceberg_rows(table)) == [(1, "00123", dt.date(2024, 4, 3))]
    assert (table.partition_by, table.sort_by, table.properties["a"]) == (["bucket(4, id)", "month(day)"], ["zip"], "b")


def test_a_retry_loads_once_even_after_its_file_was_moved(cli, save, orders):
    file = save("a.csv", "id,region\n4,eu\n")
    first = cli("load shop.orders a.csv --run-id night --output-format json").json
    file.unlink()
    again = cli("load shop.orders a.csv --run-id night --output-format json").json
    assert (first["skipped"], again["skipped"]) == (False, True)
    assert first["snapshot_id"] == again["snapshot_id"] == str(orders.snapshot().id)
    assert "loaded before" in cli("load shop.orders a.csv --run-id night --dry-run").out
    assert rows(orders, "id") == [1, 2, 3, 4]


def test_an_unknown_outcome_names_the_run_to_retry_with(cli, save, orders):
    save("a.csv", "id,region\n4,eu\n")
    orders.set_properties({"commit.status-check.min-wait-ms": 1})
    real_commit = SqlBackend.commit

    def go_down(*_):
        raise CatalogError("The catalog is down.")

    def commit_and_go_down(*arguments):
        real_commit(*arguments)
        outage.setattr(SqlBackend, "load_table", go_down)
        raise CommitUnknown("No answer came.")

    with pytest.MonkeyPatch.context() as outage:
        outage.setattr(SqlBackend, "commit", commit_and_go_down)
        advice = re.search("--run-id .*", cli("load shop.orders a.csv", code=6).err)[0]
    assert "loaded before" in cli(f"load shop.orders a.csv {advice}").out
    assert rows(orders, "id") == [1, 2, 3, 4]


def test_steps_generations_and_unnamed_loads_are_not_retries(cli, save, orders):
    save("a.csv", "id,region\n4,eu\n")
    for flags in ("", "", "--run-id n --step a", "--run-id n --step b"):
        cli(f"load shop.orders a.csv {flags}")
    assert "--on-rerun append" in cli("load shop.orders a.csv --run-id n --step a --generation 1").err
    cli("load shop.orders a.csv --run-id n --step a --generation 1 --on-rerun error", code=7)
    assert rows(orders, "id").count(4) == 4
    cli("load shop.orders a.csv --run-id ''", code=2)  # an unset shell variable


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--mode overwrite", [(2, "eu")]),
        ("--mode overwrite --where \"region = 'eu'\"", [(2, "eu"), (2, "us")]),
        ("--mode upsert --on id", [(1, "eu"), (2, "eu"), (3, "eu")]),
        ("--branch staging", START),
    ],
)
def test_modes(cli, save, orders, flags, expected):
    save("a.csv", "ID,Region\n2,eu\n")
    cli(f"load shop.orders a.csv {flags}")
    assert rows(pyiceberg_rows(orders)) == expected


def test_an_overwrite_asks_a_person_first(cli, save, orders, answer):
    save("a.csv", "id,region\n9,eu\n")
    asked = answer(False)
    cli("load shop.orders a.csv --mode overwrite --where \"region = 'eu'\"", code=7)
    assert asked == ["Replace 2 rows of shop.orders?"]
    assert rows(orders) == START
    cli("load shop.orders a.csv --mode overwrite --yes")
    assert (rows(orders), len(asked)) == ([(9, "eu")], 1)


def test_a_dry_run_checks_every_row_and_writes_nothing(cli, save, orders, catalog):
    save("a.csv", "id,region,note\n4,eu,x\n5,us,y\n")
    before = files_on_disk(orders)
    assert "--evolve-schema" in cli("load shop.orders a.csv --dry-run", code=4).err
    cli("load shop.orders a.csv --dry-run --evolve-schema --where 'id = 4'", code=4)
    cli("load db.new a.csv --dry-run --partition-by nope", code=2)
    for last_id, problem in (("4", "repeat a key"), ("", "missing, null or NaN")):
        save("keys.csv", f"id,region\n4,eu\n{last_id},us\n")
        assert problem in cli("load shop.orders keys.csv --dry-run --mode upsert --on id", code=4).err
    assert "would load 2 rows" in cli("load shop.orders keys.csv --dry-run --mode upsert --on region").out
    plan = cli("load shop.orders a.csv --dry-run --evolve-schema --mode overwrite --output-format json").json
    assert (plan["rows"], plan["replaces_rows"], plan["new_columns"]) == (2, 3, [{"name": "note", "type": "string"}])
    assert "would create the table and load 2 rows" in cli("load db.new a.csv --dry-run").out
    assert (files_on_disk(orders), catalog.list_tables()) == (before, ["shop.orders"])


def test_a_bad_row_commits_nothing_and_its_error_names_the_flag(cli, save, orders):
    save("a.csv", "id,region\n4,eu\n")
    save("date_order.csv", "id,region\n5,eu\nnull_values,us\n")
    error = cli("load shop.orders a.csv date_order.csv", code=4).err
    assert re.fullmatch(r"Error: .*/date_order.csv, line 3, column 'id': 'null_values' .* to --null-values .*\n", error)
    assert len(snapshots_of(orders)) == 3
    cli("load shop.orders nothing-*.csv", code=3)


def test_warnings_are_shown_and_null_values_can_be_set(cli, save, catalog):
    save("a.csv", "n,country\n1,NA\nNA,DE\n")
    assert re.match("Warning: .*Set --null-values to NA", cli("load db.kept a.csv").err)
    assert cli("load db.nulls a.csv --null-values NA").err == ""
    assert rows(catalog.load_table("db.kept")) == [(1, "NA"), (None, "DE")]
    assert rows(catalog.load_table("db.nulls")) == [(1, None), (None, "DE")]


def test_the_timezone_reaches_typed_files_too(cli, catalog):
    table = catalog.create_table("db.t", pa.schema({"at": pa.timestamp("us", "UTC")}))
    pq.write_table(pa.table({"at": [dt.datetime(2024, 7, 1, 12)]}), "a.parquet")
    assert "--timezone UTC" in cli("load db.t a.parquet", code=4).err
    cli("load db.t a.parquet --timezone Europe/Paris")
    assert rows(table) == [dt.datetime(2024, 7, 1, 10, tzinfo=dt.UTC)]


def test_the_flags_follow_the_library(cli):
    text = " ".join(cli("load --help").out.split())
    for field in dataclasses.fields(ReadOptions):
        assert f"--{field.name.replace('_', '-')} " in text
        assert field.metadata["help"][:20] in text
    assert (loading.MODES, following.OPERATIONS) == (MODES, OPERATIONS)
