"""new_files_asset, under Airflow's own manager of shared streams. Only the state store is a stand-in."""

import asyncio
import threading
from pathlib import Path

import pytest
from airflow.triggers.shared_stream import SharedStreamManager

from iceberg_orchestrate import InvalidArgument, NewFiles
from iceberg_orchestrate.airflow import files_trigger, new_files_asset
from iceberg_orchestrate.airflow import landing as places
from tests.airflow_tests.inside.check_assets import Store
from tests.airflow_tests.inside.harness import live_as_triggerer
from tests.ingest.landing import SCHEMA, Landing


@pytest.fixture
def landing(tmp_path):
    return Landing(tmp_path / "landing")


@pytest.fixture
def triggerer(monkeypatch, landing):
    """Each call is one life of a triggerer: it runs the watcher for a few polls, and returns each event's files."""
    store, polls, poll, look = Store(), [], files_trigger._Arrivals._poll, places.Landing.look

    def counted(stream, state):
        polls.append(state)
        return poll(stream, state)

    def in_a_thread(*arguments):
        assert threading.current_thread() is not threading.main_thread()
        return look(*arguments)

    asset = new_files_asset(landing.pattern, "db.t", poll_interval=0.01)
    monkeypatch.setattr(files_trigger, "asset_store", {asset.name: store}.__getitem__)
    monkeypatch.setattr(files_trigger._Arrivals, "_poll", counted)
    monkeypatch.setattr(places.Landing, "look", in_a_thread)

    async def live(events_are_stored):
        (watcher,) = asset.watchers
        trigger = type(watcher.trigger)(**watcher.trigger.serialize()[1])
        manager, key, events = SharedStreamManager(), trigger.shared_stream_key(), []

        async def listen():
            async for event in trigger.filter_shared_stream(manager.subscribe(trigger_id=1, trigger=trigger, key=key)):
                events.append([Path(file).name for file in event.payload["files"]])
                number = manager.bind_pending_event(trigger_id=1, key=key)
                manager.confirm_persisted([number] if events_are_stored else [])

        def is_saved():
            return store.get(files_trigger.STATE_KEY, {"reported": None}) == polls[-1]

        polls.clear()
        listening = asyncio.create_task(listen())
        while not listening.done() and (len(polls) < 4 or (events_are_stored and not is_saved())):
            await asyncio.sleep(0.01)
        assert not listening.done(), listening.exception()
        listening.cancel()
        await manager.stop_all()
        return events

    return lambda events_are_stored=True: live_as_triggerer(live(events_are_stored))


def test_one_event_for_the_same_files_and_none_lost_to_a_restart_or_a_rollback(catalog, landing, triggerer):
    assert triggerer() == []
    landing.put("a.csv", 1)
    assert triggerer(events_are_stored=False) == [["a.csv"]]
    assert [triggerer(), triggerer()] == [[["a.csv"]], []]

    table = catalog.create_table("db.t", SCHEMA)
    first = table.append(NewFiles(landing.pattern)).snapshot_id
    landing.put("b.csv", 2)
    assert triggerer() == [["b.csv"]]
    table.append([{"id": 3}])
    assert triggerer() == [], "another writer's commit changes nothing"
    table.append(NewFiles(landing.pattern))
    table.rollback(first)
    assert triggerer() == [["b.csv"]]


def test_each_source_and_record_is_an_asset_of_its_own():
    plain = new_files_asset("/in/*.csv", "db.t")
    assert (plain.name, plain.uri) == ("db.t/new-files-4455262a", "iceberg-files://watch/db.t%2Fnew-files-4455262a")
    assert new_files_asset(NewFiles("/in/*.csv"), "db.t").name == plain.name
    others = [("/out/*.csv", {}), ("/in/*.csv", {"load_name": "b"}), ("/in/*.csv", {"branch": "b"})]
    assert len({plain.uri, *(new_files_asset(source, "db.t", **options).uri for source, options in others)}) == 4
    for source, options in [("/in/{{ ds }}", {}), ([], {}), ("/in", {"on_change": "skipp"}), ("/in", {"min_age": 5})]:
        with pytest.raises(InvalidArgument):
            new_files_asset(source, "db.t", **options)
