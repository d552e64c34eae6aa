"""All 22 TPC-H queries, as DuckDB's extension has them, stay right while orders are added and deleted."""

import re

import duckdb
import duckdb_extensions
import pytest
import sqlglot

from iceberg_orchestrate import load_catalog
from tests.support import ROOT

TABLES = ("customer", "lineitem", "nation", "orders", "part", "partsupp", "region", "supplier")
KEYS = {"orders": "o_orderkey", "lineitem": "l_orderkey"}


def in_namespace(text):
    tree = sqlglot.parse_one(text, "duckdb")
    for table in tree.find_all(sqlglot.exp.Table):
        if table.name in TABLES:
            table.set("db", sqlglot.exp.to_identifier("tpch"))
    return tree.sql("duckdb")


def plain(table):
    """Sorted, and with floats as far as the order of a sum cannot change them."""
    rows = (tuple(f"{v:.9g}" if isinstance(v, float) else str(v) for v in row.values()) for row in table.to_pylist())
    return sorted(rows)


@pytest.fixture(scope="module")
def strategies(tmp_path_factory):
    """For each query: how it was refreshed after each change, and whether it was right then."""
    folder, judge = tmp_path_factory.mktemp("tpch"), duckdb.connect(config={"autoinstall_known_extensions": False})
    duckdb_extensions.import_extension("tpch", con=judge)
    judge.execute("load tpch; call dbgen(sf = 0.02); create schema tpch")
    queries = {number: in_namespace(text) for number, text in judge.execute("from tpch_queries()").fetchall()}
    catalog, found = load_catalog("tpch", uri=f"sqlite:///{folder}/c.db", warehouse=str(folder)), {}

    def add(name, where):
        rows = judge.sql(f"from main.{name} where {where}").to_arrow_table()
        judge.execute(f"create table if not exists tpch.{name} as from main.{name} limit 0")
        judge.execute(f"insert into tpch.{name} from main.{name} where {where}")
        catalog.create_table(f"tpch.{name}", rows.schema, exist_ok=True).append(rows)

    def refresh():
        for number, text in queries.items():
            result = catalog.refresh(f"results.q{number}", text)
            is_right = plain(catalog.table(f"results.q{number}").scan().to_arrow()) == plain(
                judge.sql(text).to_arrow_table()
            )
            found.setdefault(number, []).append((result.strategy, is_right, result.reason))

    for name in TABLES:
        add(name, f"{KEYS[name]} < 110000" if name in KEYS else "true")
    refresh()
    for name, key in KEYS.items():
        add(name, f"{key} >= 110000")
    refresh()
    for name, key in KEYS.items():
        judge.execute(f"delete from tpch.{name} where {key} < 5000")
        catalog.table(f"tpch.{name}").delete(f"{key} < 5000")
    refresh()
    return found


@pytest.mark.parametrize("number", range(1, 23))
def test_it_is_right_and_runs_as_the_manual_says(strategies, number):
    print(strategies[number])
    assert [is_right for _, is_right, _ in strategies[number]] == [True] * 3
    lines = re.findall(r"^\| ([\d, ]+) \| (\w+) \| (\w+) \|", (ROOT / "docs" / "sql.md").read_text(), re.MULTILINE)
    (stated,) = (list(ways) for numbers, *ways in lines if str(number) in numbers.split(", "))
    assert [strategy for strategy, _, _ in strategies[number][1:]] == stated
