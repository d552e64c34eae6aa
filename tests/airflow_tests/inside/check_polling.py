"""Watchers and deferred sensors on one event loop, as in a triggerer, with catalogs that hang or change."""

import asyncio
import contextlib
import itertools
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow as pa
import pytest
from airflow.secrets.environment_variables import EnvironmentVariablesBackend

from iceberg_orchestrate import CatalogError, load_catalog
from iceberg_orchestrate.airflow import iceberg_asset, polling
from iceberg_orchestrate.airflow.sensor import IcebergSnapshotTrigger
from iceberg_orchestrate.catalog.sql import SqlBackend

IDS = pa.schema([("id", pa.int64())])
ANY_ROW = dict.fromkeys(("after", "run_id", "job", "step", "time_column")) | {"where": "id > 0", "parameters": {}}


@pytest.fixture
def lake(tmp_path, connection):
    """Points the connection at a new catalog, whose table db.t has this many rows."""
    folders = (tmp_path / str(number) for number in itertools.count())

    def point(conn_id, count):
        folder = next(folders)
        properties = {"type": "sql", "uri": f"sqlite:///{folder}/lake.db", "warehouse": f"file://{folder}"}
        table = load_catalog(conn_id, **properties).create_table("db.t", IDS)
        table.append([{"id": 1}] * count)
        connection(conn_id, "iceberg", extra=properties)
        return table

    return point


@pytest.fixture
def hanging(monkeypatch):
    """`hanging(table)` makes every request to that table's catalog hang, and gives the list of those that do."""
    over, load = threading.Event(), SqlBackend._pointer

    def hang(table):
        stuck = []

        def pointer(backend, identifier):
            if backend.properties == table._handle.backend.properties:
                stuck.append(identifier)
                over.wait()
            return load(backend, identifier)

        monkeypatch.setattr(SqlBackend, "_pointer", pointer)
        return stuck

    monkeypatch.setattr(polling, "SLOW_SECONDS", 0.02)
    yield hang
    over.set()


def watcher(conn_id, table="db.t"):
    return iceberg_asset(table, iceberg_conn_id=conn_id, poll_interval=0.01).watchers[0].trigger.run()


def sensor(conn_id, table="db.t"):
    return IcebergSnapshotTrigger(conn_id, table, ANY_ROW | {"branch": "main"}, 0.01).run()


def start(events):
    return asyncio.ensure_future(anext(events))


async def until(holds):
    while not holds():
        await asyncio.sleep(0.01)


def play(scenario):
    return asyncio.run(asyncio.wait_for(scenario(), 60))


def test_two_hundred_triggers_share_one_client_and_a_few_threads(lake, monkeypatch):
    lake("lake", 1)
    monkeypatch.setattr(polling, "SLOW_SECONDS", 50)
    clients, busy, peaks, load = set(), [], [], SqlBackend._pointer

    def pointer(backend, identifier):
        clients.add(backend)
        busy.append(None)
        peaks.append(len(busy))
        try:
            return load(backend, identifier)
        finally:
            busy.pop()

    monkeypatch.setattr(SqlBackend, "_pointer", pointer)

    async def scenario():
        return await asyncio.gather(*(start(kind("lake")) for kind in (watcher, sensor) * 100))

    assert len(play(scenario)) == 200
    assert len(clients) == 1
    assert max(peaks) <= polling.POLLS_AT_ONCE


def test_a_catalog_that_hangs_is_logged_and_delays_no_other_until_its_connection_is_corrected(lake, hanging, caplog):
    lake("healthy", 1)
    stuck = hanging(lake("silent", 2))

    async def scenario():
        waiting = [start(kind("silent")) for kind in (watcher, sensor) * 20]
        await until(lambda: "Catalog 'silent' has left 12 polls unanswered" in caplog.text)
        assert "Catalog 'silent' has not answered about db.t" in caplog.text
        assert (await anext(watcher("healthy"))).payload["added_rows"] == 1
        assert await anext(sensor("healthy"))
        assert len(stuck) <= polling.MAX_THREADS
        assert not any(each.done() for each in waiting)
        head = str(lake("silent", 3).snapshot().id)
        for event in itertools.islice(asyncio.as_completed(waiting), 40 - polling.MAX_THREADS):
            assert (await event).payload["snapshot_id"] == head

    play(scenario)


@pytest.mark.parametrize("kind", [watcher, sensor])
def test_a_poll_that_hangs_is_given_up_and_made_again(lake, hanging, monkeypatch, kind):
    load, table = SqlBackend._pointer, lake("lake", 1)
    head, stuck = str(table.snapshot().id), hanging(table)
    monkeypatch.setattr(polling, "DEADLINE_SECONDS", 0.1)

    async def scenario():
        event = start(kind("lake"))
        await until(lambda: stuck)
        monkeypatch.setattr(SqlBackend, "_pointer", load)
        return (await event).payload["snapshot_id"]

    assert play(scenario) == head


def test_a_poll_that_always_needs_longer_than_the_deadline_ends_at_last(lake, monkeypatch):
    lake("lake", 1)
    monkeypatch.setattr(polling, "SLOW_SECONDS", 0.01)

    async def scenario():
        first = polling.Poller("lake", "db.t", 30)
        await first.poll(repr)  # the connection has been read
        monkeypatch.setattr(polling, "DEADLINE_SECONDS", 0.02)
        poller = polling.Poller("lake", "db.t", 30)
        with pytest.raises(CatalogError, match=r"did not answer about db.t in 0.02 s"):
            await poller.poll(lambda _: threading.Event().wait(5))
        while True:
            with contextlib.suppress(CatalogError):
                return await poller.poll(lambda table: threading.Event().wait(0.1) or table.name)

    assert play(scenario) == "db.t"


def test_a_changed_connection_is_picked_up_and_one_that_cannot_be_read_is_kept(lake, monkeypatch, caplog):
    def down(*_, **__):
        raise TimeoutError

    async def scenario():
        lake("lake", 1)
        events = watcher("lake")
        assert (await anext(events)).payload["added_rows"] == 1
        moved = lake("lake", 2)
        assert (await anext(events)).payload["reset"] == "recreated"
        monkeypatch.setattr(EnvironmentVariablesBackend, "get_conn_value", down)
        event = start(events)
        await until(lambda: "Reading the connection 'lake' failed" in caplog.text)
        moved.append([{"id": 1}] * 3)
        assert (await event).payload["added_rows"] == 3

    play(scenario)


def test_a_request_to_airflow_runs_on_the_loop_and_outlives_its_trigger(lake):
    """Airflow 3.0 to 3.2 send it through asgiref, on a channel whose answers must all be read."""
    from asgiref.sync import async_to_sync

    async def scenario():
        loops, answer, read = [], asyncio.Event(), asyncio.Event()

        async def request():
            loops.append(asyncio.get_running_loop())
            await answer.wait()
            read.set()

        poller = polling.Poller("lake", "db.t", 30)
        asking = asyncio.create_task(poller.ask_airflow(lambda: async_to_sync(request)()))
        await until(lambda: loops)
        assert loops == [asyncio.get_running_loop()]
        asking.cancel()
        await asyncio.wait([asking], timeout=1)
        answer.set()
        await read.wait()

    play(scenario)


def test_with_no_state_store_a_start_reports_even_what_an_outlet_has(lake, monkeypatch):
    """It may be a restart, after a rollback to that commit."""
    from iceberg_orchestrate import Run
    from iceberg_orchestrate.airflow.announcements import TableAddress, announcement_label

    table, label = lake("lake", 1), announcement_label({TableAddress("lake", "db.t", "main"): ("load", -1)})
    monkeypatch.setattr("iceberg_orchestrate.airflow.asset_trigger.task_state", lambda *_: "success")

    async def scenario():
        table.append([{"id": 1}] * 2, run=Run("r1", job="dag", labels=label))
        events = watcher("lake")
        first = await anext(events)
        table.append([{"id": 1}] * 4, run=Run("r2", job="dag", labels=label))
        table.append([{"id": 1}] * 8)
        return [event.payload["added_rows"] for event in (first, await anext(events))]

    assert play(scenario) == [3, 8]


EXITS = """
import asyncio, threading
from iceberg_orchestrate.airflow.polling import Poller

async def main():
    hangs = threading.Event()
    poll = asyncio.create_task(Poller("lake", "db.t", 30).poll(lambda _: hangs.set() or threading.Event().wait()))
    while not hangs.is_set() and not poll.done():
        await asyncio.sleep(0.01)
    assert not poll.done()

asyncio.run(main())
"""


def test_a_poll_that_hangs_does_not_keep_the_process_from_exiting(lake):
    lake("lake", 1)
    subprocess.run([sys.executable, "-c", EXITS], check=True, timeout=120, cwd=Path(__file__).parents[3])
