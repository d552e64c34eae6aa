"""The commands that delete: each has a dry run, asks first, and does nothing when nobody says yes."""

import csv
import io

import pytest

from tests.support import duckdb_query, files_on_disk, metadata_of, pyiceberg_rows, rows, snapshots_of

TIDY = "--older-than 0 --min-input-files 2"


@pytest.fixture
def followed(orders, catalog):
    """A tag on the first snapshot, and a consumer that is one write behind."""
    orders.create_tag("first", snapshots_of(orders)[0].id)
    target = catalog.create_table("shop.totals", orders.schema)
    target.append([{"id": 1}], consumed=orders.consumer("totals", into=target).poll())
    orders.append([{"id": 4, "region": "us"}])
    return orders


@pytest.mark.parametrize(
    "command",
    [
        "rollback shop.orders first",
        "tag shop.orders first --delete",
        "consumers shop.orders --release totals",
        f"maintain shop {TIDY}",
    ],
)
def test_nothing_is_deleted_without_consent(cli, followed, answer, command):
    before = followed.metadata_location, files_on_disk(followed)
    assert "--yes" in cli(command, code=7).err
    assert "dry run" in cli(f"{command} --dry-run").out
    asked = answer(False)
    cli(command, code=7)
    assert (len(asked), followed.metadata_location, files_on_disk(followed)) == (1, *before)
    answer(True)
    cli(command)
    assert followed.metadata_location != before[0]


def test_rollback_and_undo(cli, orders):
    first, second, third = (str(snapshot.id) for snapshot in snapshots_of(orders))
    assert "later write" in cli("undo shop.orders r2 --yes", code=7).err
    cli("undo shop.orders r3", code=7)
    cli("undo shop.orders r9 --yes", code=3)
    plan = cli("undo shop.orders r3 --dry-run --format json").json
    assert (plan["snapshot_id"], plan["dropped_snapshot_ids"], len(rows(orders))) == (second, [third], 3)
    cli("undo shop.orders r3 --yes")
    assert rows(pyiceberg_rows(orders), "id") == [1, 2]
    cli(f"rollback shop.orders {first} --yes")
    assert "already" in cli(f"rollback shop.orders {first}").out
    assert rows(pyiceberg_rows(orders), "id") == [1]
    assert cli("undo shop.orders r1 --yes --format json").json["snapshot_id"] is None
    assert rows(pyiceberg_rows(orders)) == []


def test_a_write_that_lands_during_the_question_is_not_lost(cli, orders, answer):
    answer(lambda: orders.append([{"id": 4}]))
    assert "in the meantime" in cli(f"rollback shop.orders {snapshots_of(orders)[0].id}", code=5).err
    assert rows(orders, "id") == [1, 2, 3, 4]


def test_tags(cli, followed):
    head, first = str(followed.snapshot().id), str(snapshots_of(followed)[0].id)
    cli("tag shop.orders v1 --dry-run")
    assert [(t["name"], t["snapshot_id"]) for t in cli("tag shop.orders --format json").json] == [("first", first)]
    for flags in ("", "--dry-run"):
        assert "--replace" in cli(f"tag shop.orders first {flags}", code=7).err
        cli(f"tag shop.orders main {flags}", code=2)
    assert cli("tag shop.orders first --replace --max-age 2d --format json").json["snapshot_id"] == head
    assert metadata_of(followed).refs["first"].max_ref_age_ms == 2 * 86_400_000
    assert "Did you mean 'first'?" in cli("tag shop.orders frist --delete -y", code=3).err
    cli("tag shop.orders --delete", code=2)


def test_consumers(cli, followed):
    (lag,) = cli("consumers --format json").json
    assert (lag["table"], lag["consumer"], lag["target"]) == ("shop.orders", "totals", "shop.totals")
    assert (lag["snapshots_behind"], lag["snapshot_id"]) == (1, str(snapshots_of(followed)[2].id))
    cli("consumers shop.orders --release nobody -y", code=3)
    cli("consumers shop.orders --release totals -y")
    assert cli("consumers shop --format json").json == []


def test_health_calls_for_what_maintain_does(cli, orders):
    cli("health shop --check")
    assert "nothing to do" in cli("maintain shop").out  # and so there is nothing to ask
    assert "3 small data files" in cli(f"health shop.orders --check {TIDY}", code=8).out
    done = csv.DictReader(io.StringIO(cli(f"maintain shop.orders {TIDY} --no-expire -y --format csv").out))
    assert [(row["action"], row["rewritten_files"]) for row in done] == [("compact", "3")]
    (report,) = cli(f"maintain shop {TIDY} -y --format json").json
    assert [action["expired_snapshots"] for action in report["actions"]] == [3]
    assert cli(f"health {TIDY} --check --format json").json[0]["healthy"]
    assert (rows(duckdb_query(orders), "id"), len(files_on_disk(orders, ".parquet"))) == ([1, 2, 3], 1)


def test_a_flag_that_a_table_property_overrides_is_pointed_out(cli, orders):
    orders.set_properties({"history.expire.min-snapshots-to-keep": "2"})
    assert "retain_last to 2" in cli("maintain shop --older-than 0 --retain-last 1 -y").err
    assert len(snapshots_of(orders)) == 2
    assert "5d" in cli("maintain shop --older-than 5 -y", code=2).err
    cli("maintain shop --remove-orphans --orphans-older-than 1h -y", code=7)
    cli("maintain '' -y", code=2)  # an unset shell variable must not mean every table
