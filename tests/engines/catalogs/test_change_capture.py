"""Changes that a real PostgreSQL decodes from its log end in an Iceberg table equal to the database's."""

import contextlib
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from iceberg_orchestrate import InvalidRows, unwrap_debezium
from tests.engines import servers
from tests.engines.catalogs.orders import MERGE, SCHEMA, SETTINGS, assert_mirrors, create_orders, writers
from tests.engines.catalogs.pgoutput import UNAVAILABLE, open_slot, text_of, transactions
from tests.support import rows


class Crash(Exception):
    pass


@pytest.fixture(scope="module")
def uri():
    with servers.postgres(*SETTINGS) as uri:
        yield uri


@pytest.fixture
def database(uri):
    with psycopg.connect(uri, autocommit=True) as database:
        yield database
        database.execute("DROP PUBLICATION feed; DROP TABLE orders")
        database.execute("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")


def every_event(database):
    return [event for _, events in transactions(database, None) for event in events]


def capture(table, database, crash=None):
    """One run of a job. It merges what is after its checkpoint, and only then lets the slot forget it."""
    mark = table.checkpoint("feed")
    done = mark.value["lsn"]
    new = [(end, events) for end, events in transactions(database, done) if end > (done or 0)]
    events = [event for _, events in new for event in events]

    def delivered():
        yield from events
        if crash == "before the commit":
            raise Crash

    if new:
        table.merge(unwrap_debezium(delivered()), **MERGE, consumed=mark.advanced_to({"lsn": new[-1][0]}))
        if crash == "after the commit":
            raise Crash
        database.execute("SELECT pg_replication_slot_advance('feed', %s)", [text_of(new[-1][0])])
    return events


@pytest.mark.parametrize("mode", ["copy-on-write", "merge-on-read"])
def test_batches_that_are_captured_while_writers_run_with_crashes_and_redelivery(catalog, uri, database, mode):
    create_orders(database, "DEFAULT")
    properties = {"format-version": 3, "write.merge.mode": mode} if mode == "merge-on-read" else {}
    table = catalog.create_table("db.orders", SCHEMA, properties=properties)
    with writers(uri, "DEFAULT") as wait_for:
        wait_for(10)
        batches = [open_slot(uri)]
        table.merge(unwrap_debezium(batches[0]), **MERGE, consumed=table.checkpoint("feed").advanced_to({"lsn": None}))
        for crash in [None, "before the commit", None, "after the commit", None, None]:
            wait_for(50)
            with contextlib.suppress(Crash):
                batches.append(capture(table, database, crash))
            table.merge(unwrap_debezium(batches[-2]), **MERGE)  # as a broker delivers old messages again
    batches.append(capture(table, database))
    assert_mirrors(table, database)

    changes = [json.loads(event)["payload"] for batch in batches[1:] for event in batch if event]
    positions = [change["source"]["lsn"] for change in changes]
    assert positions != sorted(positions), "no transactions overlapped"
    assert len(set(positions)) < len(positions), "no key changed"
    assert {UNAVAILABLE, None} <= {change["after"]["doc"] for change in changes if change["op"] == "u"}


@pytest.mark.parametrize("identity", ["FULL", "DEFAULT"])
def test_events_may_come_in_any_order_and_twice(catalog, uri, database, identity):
    create_orders(database, identity)
    with writers(uri, identity) as wait_for:
        wait_for(10)
        events = open_slot(uri)
        wait_for(300)
    events += every_event(database)
    rng = random.Random(0)
    events += rng.sample(events, len(events) // 3)
    rng.shuffle(events)
    table = catalog.create_table("db.orders", SCHEMA)
    for number in range(8):
        table.merge(unwrap_debezium(events[number::8]), **MERGE)
        if number == 4:
            table.compact()
    assert_mirrors(table, database)


def test_an_insert_that_is_logged_before_the_delete_that_it_waits_for(catalog, uri, database):
    create_orders(database, "DEFAULT")
    snapshot = open_slot(uri)
    with psycopg.connect(uri, autocommit=True) as second, ThreadPoolExecutor(1) as pool, psycopg.connect(uri) as first:
        first.execute("INSERT INTO orders VALUES (1, 10)")
        waiting = pool.submit(second.execute, "INSERT INTO orders VALUES (1, 20)")
        while not waiting.done() and not database.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall():
            time.sleep(0.01)
        first.execute("DELETE FROM orders WHERE id = 1")
    events = every_event(database)
    _, deleted, inserted = (json.loads(event)["payload"] for event in events if event)
    assert inserted["source"]["lsn"] < deleted["source"]["lsn"]

    table = catalog.create_table("db.orders", SCHEMA)
    table.merge(unwrap_debezium(reversed(snapshot + events)), **MERGE)
    assert (1, 20) in rows(table, "id", "quantity")
    assert_mirrors(table, database)


def test_a_new_key_without_its_large_value_is_refused(catalog, uri, database):
    create_orders(database, "DEFAULT")
    table = catalog.create_table("db.orders", SCHEMA)
    table.merge(unwrap_debezium(open_slot(uri)), **MERGE)
    before = rows(table)
    database.execute("UPDATE orders SET id = 1 WHERE id = 0")
    with pytest.raises(InvalidRows, match="event 3 creates a row without the value of 'doc'.*REPLICA IDENTITY FULL"):
        table.merge(unwrap_debezium(every_event(database)), **MERGE)
    assert rows(table) == before
