"""A Java REST catalog takes an erasure's commit, which adds snapshots and removes their parents at once."""

from iceberg_orchestrate import load_catalog
from tests.core.test_erasure import EMAIL, KEY, SCHEMA, WHERE, ZOE, ids, people
from tests.core.warehouse_search import holding
from tests.support import pyiceberg_rows, rows


def test_on_javas_rest_server(rest_server, tmp_path):
    catalog, folder = load_catalog("rest", uri=rest_server), tmp_path / "t"
    table = catalog.create_table("erasure.t", SCHEMA, ["email"], location=f"file://{folder}")
    table.append([*people("ann"), ZOE])
    table.append(people("bob"), branch="dev")
    table.create_tag("q1")
    consumer = table.consumer("copy", target := catalog.create_table("erasure.copy", SCHEMA))
    target.append(people("seen"), consumed=consumer.poll())
    assert holding(folder, EMAIL, KEY)
    assert table.erase(WHERE, force=True).complete and holding(folder, EMAIL, KEY) == []
    table.append(people("cat"))
    assert rows(pyiceberg_rows(table), "id") == ["ann", "cat"] and ids(table, "dev") == ["ann", "bob"]
    assert rows(consumer.poll(), "id") == ["cat"]
