"""The recipes that need only the library. The others are in tests/engines/hosts and tests/wide/dbt."""

import re
from datetime import date

import pytest

from tests.core.warehouse_search import holding
from tests.support import ROOT, duckdb_query, pyiceberg_rows, rows, run_snippets


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def judged(table, *columns):
    found = rows(pyiceberg_rows(table), *columns)
    assert rows(duckdb_query(table), *columns) == found
    return found


def test_a_change_feed():
    assert judged(run_snippets("docs/recipes/change-feed.md")["customers"]) == [(1, "Oslo", 4)]


def test_history_is_the_table_on_the_page():
    shown = re.findall(
        r"^\| (\w+) \| (\d+) \| (\S+) \| ?(\S*) \|$", (ROOT / "docs/recipes/history.md").read_text(), re.M
    )
    prices = run_snippets("docs/recipes/history.md")["prices"]
    assert len(shown) == 4
    assert judged(prices, "item", "price", "valid_from", "valid_to") == [
        (item, int(price), date.fromisoformat(start), date.fromisoformat(end) if end else None)
        for item, price, start, end in shown
    ]


def test_new_files():
    names = run_snippets("docs/recipes/new-files.md")
    assert judged(names["orders"], "id", "amount") == [(1, 30), (2, 12), (3, 8), (4, 20)]
    assert pyiceberg_rows(names["quarantine"]).num_rows == 0


def test_a_database():
    names = run_snippets("docs/recipes/database.md")
    assert judged(names["orders"], "id", "status") == [(1, "paid"), (3, "open")]
    assert names["orders"].merge(names["changed"], on=["id"]).added_rows == 0  # the cursor goes on after the night


def test_an_api_with_a_checkpoint():
    names = run_snippets("docs/recipes/api-checkpoint.md")
    assert names["failures"] == []
    assert judged(names["events"]) == [1, 2, 3, 4, 5]


def test_erasure(catalog, isolated_home):
    run_snippets("docs/recipes/erasure.md")
    assert judged(catalog.load_table("crm.contacts")) == [(6, "six@example.org")]
    assert judged(catalog.load_table("crm.orders")) == [(6, 10)]
    assert holding(isolated_home, "six@example.org") and not holding(isolated_home, "seven@example.org")


def test_moving_from_pyiceberg():
    assert judged(run_snippets("docs/recipes/from-pyiceberg.md")["orders"]) == [(1, "paid"), (3, "open")]
