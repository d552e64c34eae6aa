"""The command erase, and expiry that is held back."""

import shutil
from pathlib import Path

from tests.support import files_on_disk, rows

WHERE = "region = 'us'"


def test_it_shows_its_plan_and_asks(cli, orders, answer):
    assert "--yes" in cli("erase shop.orders --where", WHERE, code=7).err
    assert "(dry run): 1 row erased, 2 snapshots expired" in cli("erase shop.orders --dry-run --where", WHERE).out
    assert rows(orders, "id") == [1, 2, 3]
    questions = answer(True)
    done = cli("erase shop.orders --where", WHERE)
    assert questions == ["Erase from 1 table? Rows and snapshots cannot be recovered."]
    assert done.out.startswith("shop.orders: erase: 1 row erased") and rows(orders, "id") == [1, 3]


def test_a_namespace_with_a_tag(cli, catalog, orders):
    catalog.create_table("shop.prices", [{"name": "price", "type": "long"}])
    orders.create_tag("q1")
    refused = cli("erase shop --where", WHERE, code=7).err
    assert "the tag 'q1'" in refused and "use --force" in refused
    done = cli("erase shop --yes --force --format json --where", WHERE).json
    assert [(t["table"], t["erased_rows"], bool(t["skipped"])) for t in done] == [
        ("shop.orders", 1, False),
        ("shop.prices", 0, True),
    ]


def test_it_fails_if_something_is_left(cli, orders):
    for path in map(Path, files_on_disk(orders, ".parquet")):
        shutil.copy(path, path.with_name(f"copy-{path.name}"))
    done = cli("erase shop.orders --yes --format csv --where", WHERE, code=1)
    assert "is not complete" in done.err and done.out.splitlines()[1].startswith("shop.orders,false,1,")


def test_no_mistake_shows_the_value(cli, orders):
    for mistake in (["region", "=", "secret"], ["region = secret"], ["id = 'secret'"], ["regio = 'secret'"]):
        done = cli("erase shop.orders --yes --debug --where", *mistake, code=2)
        assert "secret" not in done.out + done.err


def test_health_and_maintain_say_what_holds_expiry_back(cli, orders):
    orders.create_tag("q1")
    orders.append([{"id": 4, "region": "eu"}])
    for command in ("health shop.orders", "maintain shop.orders --yes", "maintain shop.orders"):
        assert "Kept 1 snapshot for the tag 'q1'." in cli(command, "--older-than", "0").out
