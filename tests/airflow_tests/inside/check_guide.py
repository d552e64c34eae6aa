"""Every Python block of docs/airflow.md, run as the DAG file that it claims to be."""

import runpy
import sqlite3
import subprocess
import sys
from pathlib import Path

import pendulum
from airflow.sdk.definitions._internal.contextmanager import DagContext

from iceberg_orchestrate import airflow as provider
from tests.airflow_tests.inside.harness import judged, run
from tests.support import snippets

GUIDE = (Path(__file__).parents[3] / "docs" / "airflow.md").read_text()


def test_the_guide_names_all_that_is_exported():
    assert [name for name in provider.__all__ if name not in GUIDE] == []


def dags_in(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(DagContext, "current_autoregister_module_name", "guide")
    dags = {}
    for number, block in enumerate(blocks):
        Path(f"block_{number}.py").write_text(block)
        DagContext.autoregistered_dags.clear()
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "guide", sys.modules[__name__])
            runpy.run_path(f"block_{number}.py")
        dags |= {dag.dag_id: dag for dag, _ in DagContext.autoregistered_dags}
    DagContext.autoregistered_dags.clear()
    return dags


def test_the_readmes_dag_runs(catalog, tmp_path, monkeypatch):
    dags = dags_in(snippets("README.md")[1:], tmp_path, monkeypatch)
    subprocess.run(["sh", "-ec", snippets("README.md", "sh")[1].splitlines()[0]], check=True)  # lands a file
    assert [run(dags["orders"]).state for _ in range(2)] == ["success"] * 2
    assert judged(catalog.load_table("shop.orders"), "amount") == [12, 30]
    assert judged(catalog.load_table("shop.revenue")) == [("north", 42)]


def test_the_page_on_steps(catalog, tmp_path, monkeypatch):
    dag = dags_in(snippets("docs/steps.md")[2:], tmp_path, monkeypatch)["load_order_pages"]
    assert [run(dag).state for _ in range(2)] == ["success"] * 2
    assert [judged(catalog.table(name), "order_id") for name in ("shop.heads", "shop.lines")] == [[1, 2]] * 2


def test_every_block_runs(catalog, tmp_path, monkeypatch, connection):
    dags = dags_in(snippets("docs/airflow.md"), tmp_path, monkeypatch)

    (make_files,) = [block for block in snippets("docs/airflow.md", "sh") if "landing/" in block]
    subprocess.run(["sh", "-ec", make_files], check=True)

    def succeeds(dag_id, when=None):
        assert run(dags.pop(dag_id), when).state == "success"

    def rows_of(name, columns="*"):
        return judged(catalog.load_table(f"shop.{name}"), columns)

    # A run that is triggered by hand has the last whole interval before its logical date.
    succeeds("load_orders", pendulum.datetime(2026, 3, 2))
    succeeds("find_big_orders")
    succeeds("wait_for_orders")
    assert (rows_of("orders", "id"), rows_of("big_orders", "id")) == ([1, 2], [2])

    succeeds("count_orders")
    assert rows_of("order_count") == [1]
    catalog.drop_table("shop.order_count")

    with sqlite3.connect("crm.db") as crm:
        crm.execute("CREATE TABLE customers AS SELECT 1 AS id, 'Ltd' AS name")
    connection("crm", "sqlite", host=str(tmp_path / "crm.db"))
    succeeds("load_customers")
    assert (rows_of("customers"), rows_of("targets")) == ([(1, "Ltd")], [("eu", 100)])

    succeeds("publish_prices")
    assert rows_of("prices") == [("tea", 3)]

    succeeds("land_orders")
    succeeds("wait_for_prices")
    assert (rows_of("landed_orders", "id"), rows_of("price_lists")) == ([1, 2], [("tea", 3)])

    for name in set(catalog.list_tables("shop")) - {"shop.prices"}:
        if catalog.table_exists(name):  # a record of files may go with its table
            catalog.drop_table(name)
    prices = catalog.load_table("shop.prices")
    prices.append([{"item": "milk", "price": 1}])
    succeeds("maintain_shop")
    assert (prices.snapshot().operation, rows_of("prices", "price")) == ("replace", [1, 3])
    assert not dags
