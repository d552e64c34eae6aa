import json
from pathlib import Path

import pytest

from iceberg_orchestrate import CatalogError, Run
from iceberg_orchestrate.catalog.sql import SqlBackend

LOOK = "watch shop.orders --cursor-file cursor --timeout 0 --format json"


@pytest.fixture
def between_polls(monkeypatch):
    """Runs the next of some steps each time that the command would sleep."""

    def arrange(*steps):
        remaining = iter(steps)
        monkeypatch.setattr("iceberg_orchestrate.cli.following.sleep", lambda _: next(remaining)())

    return arrange


def test_a_cursor_file_carries_on_from_call_to_call(cli, orders):
    assert cli(LOOK, code=9).out == ""
    written = orders.append([{"id": 4}], run=Run("r4")).snapshot_id
    event = cli(LOOK).json
    assert (event["snapshot_id"], event["run_ids"]) == (str(written), ["r4"])
    orders.compact()
    cli(LOOK, code=9)
    orders.undo("r4")
    assert cli(LOOK).json["reset"] == "rollback"
    Path("cursor").write_text("damaged")
    cli(LOOK, code=2)


def test_from_the_start_and_with_filters(cli, orders):
    assert "3 records written; run r1, r2, r3" in cli("watch shop.orders --from-start --once").out
    assert cli("watch shop.orders --from-start --once --where 'id = 2' --format json").json["run_ids"] == ["r2"]
    cli("watch shop.orders --from-start --timeout 0 --operation delete", code=9)
    cli("watch shop.orders --from-start --timeout 0 --min-rows 4", code=9)


def test_a_mistaken_filter_is_refused_before_any_write(cli, orders):
    assert "Did you mean 'region'?" in cli("watch shop.orders --where \"regoin = 'eu'\" --timeout 0", code=2).err


def test_it_waits_for_the_table_and_outlasts_an_outage(cli, orders, catalog, between_polls):
    outage = pytest.MonkeyPatch()

    def fail(*_):
        raise CatalogError("The catalog is down.")

    def interrupt():
        raise KeyboardInterrupt

    between_polls(
        lambda: catalog.create_table("shop.later", orders.schema).append([{"id": 1}], run=Run("a")),
        lambda: outage.setattr(SqlBackend, "load_if_changed", fail),
        lambda: outage.undo() or catalog.load_table("shop.later").append([{"id": 2}], run=Run("b")),
        interrupt,
    )
    shown = cli("watch shop.later --format json", code=130)
    assert [json.loads(line)["run_ids"] for line in shown.out.splitlines()] == [["a"], ["b"]]
    assert "does not exist yet" in shown.err
    assert "Warning: The catalog is down." in shown.err
