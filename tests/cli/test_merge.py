"""`load` as a merge, and `update`."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from tests.support import pyiceberg_rows, rows

FEED = "--on id --order-by lsn --delete-when \"op = 'd'\" --exclude op"


def test_a_feed_with_blank_deletes_is_rehearsed_and_makes_a_table_with_history(cli, save, catalog):
    save("columns.json", json.dumps([{"name": name, "type": "int", "required": True} for name in ("id", "lsn", "n")]))
    save("a.csv", "id,lsn,n,op\n1,1,10,c\n2,5,,d\n")
    line = f"{FEED} --history --track n --schema columns.json"
    found = cli(f"load db.t a.csv {line} --dry-run --output-format json").json
    assert [column["name"] for column in found["new_columns"]] == ["id", "lsn", "n", "valid_from", "valid_to"]
    assert catalog.list_tables() == []
    cli(f"load db.t a.csv {line}")
    save("b.csv", "id,lsn,n,op\n1,3,,d\n2,4,20,c\n")
    assert "would load 2 rows" in cli(f"load db.t b.csv {line} --dry-run").out
    assert cli(f"load db.t b.csv {line}").err == ""
    save("headless.csv", "3,1,30\n")
    cli("load db.t headless.csv --header-line 0 --on id --order-by lsn --history")
    assert rows(pyiceberg_rows(catalog.table("db.t"))) == [(1, 1, 10, 1, 3), (2, 4, 20, 4, 5), (3, 1, 30, 1, None)]
    assert "'n'" in cli(f"load db.t {line}", save("c.csv", "id,lsn,n,op\n9,1,,c\n"), code=4).err


@pytest.mark.parametrize(("scope", "at_stake", "left"), [("", 3, [1]), ("\"region = 'eu'\"", 2, [1, 2])])
def test_deleting_what_is_missing_asks_first(cli, save, orders, answer, scope, at_stake, left):
    save("a.csv", "id,region\n1,eu\n")
    line = f"load shop.orders a.csv --on id --delete-missing {scope}"
    assert cli(f"{line} --dry-run --output-format json").json["replaces_rows"] == at_stake
    questions = answer(False)
    cli(line, code=7)
    assert questions == [f"Delete up to {at_stake} rows of shop.orders that the files lack?"]
    assert rows(orders, "id") == [1, 2, 3]
    cli(f"{line} --yes")
    assert rows(orders, "id") == left


@pytest.mark.parametrize(
    ("text", "flags", "advice"),
    [
        ("id,region\n", "--delete-missing", "use `delete`"),
        ("id,region\n1,x\n", "--delete-missing ''", "filter"),
        ("id,region\n1,x\n1,y\n", "", "merge with --order-by"),
        ("id,region\n1,x\n", "--history", "as with --order-by updated_at"),
        ("id,region\n1,x\n", "--track region", "Use --history, or drop --track"),
        ("id,region\n1,x\n", "--history --order-by region", "Use --evolve-schema"),
        (
            "id,region,_change_type,_change_ordinal\n1,x,INSERT,0\n",
            "--history --order-by region",
            "--delete-when \"_change_type = 'DELETE'\"",
        ),
    ],
)
def test_a_refusal_names_the_flags(cli, save, orders, text, flags, advice):
    head = orders.snapshot().id
    assert advice in cli(f"load shop.orders {save('a.csv', text)} --on id {flags}", code=None).err
    assert orders.snapshot().id == head


@pytest.fixture
def typed(catalog):
    kinds = {"id": "int", "day": "date", "at": "timestamptz", "price": "decimal(9, 2)", "ok": "boolean", "s": "string"}
    table = catalog.create_table("db.t", [{"name": name, "type": kind} for name, kind in kinds.items()])
    table.append([{"id": 1, "s": "a"}, {"id": 2, "s": "b"}])
    return table


def test_an_update_reads_values_as_their_columns_types_and_happens_once(cli, typed):
    line = "update db.t --where 'id >= 2' --run-id u --set day=2026-03-01 --set at=2026-03-01T10:00+01:00"
    line += " --set price=1.5 --set ok=TRUE --set-null s"
    assert cli(f"{line} --dry-run").out == "db.t (dry run): would update up to 1 row.\n"
    cli(line, code=7)
    assert cli(f"{line} --yes --format json").json["updated_rows"] == 1
    typed.append([{"id": 3, "s": "c"}])
    assert "Nothing was updated" in cli(line).out
    cli("update db.t --where 'id = 1' --set s=007=x --yes")
    assert rows(pyiceberg_rows(typed)) == [
        (1, None, None, None, None, "007=x"),
        (2, date(2026, 3, 1), datetime(2026, 3, 1, 9, tzinfo=UTC), Decimal("1.50"), True, None),
        (3, None, None, None, None, "c"),
    ]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("", "Say what to change"),
        ("--set s=a --set-null s", "Keep one"),
        ("--set prise=1", "Did you mean 'price'"),
        ("--set id=1.5", "no rounding"),
        ("--set price=1.234", "no rounding"),
        ("--set id=3000000000", "'id'"),
        ("--set id=", "give a number"),
        ("--set ok=maybe", "type boolean"),
        ("--set at=2026-03-01T10:00", "give it a time zone"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_even_in_a_dry_run(cli, typed, flags, advice):
    error = cli(f"update db.t --where true --dry-run {flags}", code=None).err
    assert advice in error and "Unexpected" not in error
