"""iceberg_asset and its trigger, under Airflow's own manager of shared streams. Only the state store is a stand-in."""

import asyncio
import json
import threading

import pyarrow as pa
import pytest
from airflow.models import TaskInstance
from airflow.sdk import Asset
from airflow.triggers.shared_stream import SharedStreamManager
from airflow.utils.session import create_session

from iceberg_orchestrate import CatalogError, InvalidArgument
from iceberg_orchestrate.airflow import (
    IcebergPublishOperator,
    IcebergWriteOperator,
    asset_trigger,
    iceberg_asset,
    polling,
)
from tests.airflow_tests.inside.harness import dies_on_try, live_as_triggerer, new_dag, run

IDS = pa.schema([("id", pa.int64())])


class Store(dict):
    def set(self, key, value):
        assert threading.current_thread() is not threading.main_thread()
        self[key] = json.loads(json.dumps(value))


@pytest.fixture
def triggerer(monkeypatch):
    """Each call is one life of a triggerer: it runs the watcher for a few polls, and returns the events."""
    store, polls, poll, look = Store(), [], asset_trigger._Commits._poll, asset_trigger._look

    def counted(commits, state):
        polls.append(state)
        return poll(commits, state)

    def in_a_thread(*arguments):
        assert threading.current_thread() is not threading.main_thread()
        return look(*arguments)

    def state_in_database(dag_id, run_id, task_id, map_index):
        with create_session() as session:
            key = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "map_index": map_index}
            return next((ti.state or "" for ti in session.query(TaskInstance).filter_by(**key)), None)

    monkeypatch.setattr(asset_trigger, "asset_store", lambda name: store)
    monkeypatch.setattr(asset_trigger, "task_state", state_in_database)
    monkeypatch.setattr(asset_trigger._Commits, "_poll", counted)
    monkeypatch.setattr(asset_trigger, "_look", in_a_thread)

    async def live(events_are_stored):
        (watcher,) = iceberg_asset("db.t", poll_interval=0.01).watchers
        trigger = type(watcher.trigger)(**watcher.trigger.serialize()[1])
        manager, key, events = SharedStreamManager(), trigger.shared_stream_key(), []

        async def listen():
            async for event in trigger.filter_shared_stream(manager.subscribe(trigger_id=1, trigger=trigger, key=key)):
                events.append(event.payload)
                number = manager.bind_pending_event(trigger_id=1, key=key)
                manager.confirm_persisted([number] if events_are_stored else [])

        polls.clear()
        listening = asyncio.create_task(listen())
        while not listening.done() and (
            len(polls) < 4 or (events_are_stored and store.get(asset_trigger.STATE_KEY) != polls[-1])
        ):
            await asyncio.sleep(0.01)
        assert not listening.done(), listening.exception()
        listening.cancel()
        await manager.stop_all()
        return events

    return lambda events_are_stored=True: live_as_triggerer(live(events_are_stored))


def test_names_and_uris():
    plain, other = iceberg_asset("db.t"), iceberg_asset("a.b.c/d", branch="x y", iceberg_conn_id="Lake", watch=False)
    assert (plain.name, plain.uri) == ("db.t", "iceberg://iceberg_default/db.t")
    assert (other.name, other.uri, other.watchers) == ("Lake:a.b.c/d@x y", "iceberg://Lake/a.b.c%2Fd/x%20y", [])
    for table, options in [("t", {}), ("db.{{ ds }}", {}), ("db.t", {"poll_interval": 0})]:
        with pytest.raises(InvalidArgument):
            iceberg_asset(table, **options)


def test_a_commit_fires_a_compaction_does_not_and_a_rollback_is_a_reset(catalog, triggerer):
    """O8."""
    assert triggerer() == [], "the table is waited for"
    table = catalog.create_table("db.t", IDS)
    first = table.append([{"id": 1}]).snapshot_id
    assert [event["snapshot_id"] for event in triggerer()] == [str(first)]
    table.append([{"id": 2}, {"id": 3}])
    assert [event["added_rows"] for event in triggerer()] == [2]
    assert table.compact().snapshot_id
    assert triggerer() == []
    table.rollback(first)
    assert [(event["reset"], event["snapshot_id"]) for event in triggerer()] == [("rollback", str(first))]


def test_an_event_that_airflow_had_not_stored_comes_again_after_a_restart(catalog, triggerer):
    """O9."""
    catalog.create_table("db.t", IDS).append([{"id": 1}])
    (lost,) = triggerer(events_are_stored=False)
    assert triggerer() == [lost]
    assert triggerer() == []


def test_an_outage_does_not_stop_the_watcher(catalog, triggerer, monkeypatch):
    catalog.create_table("db.t", IDS).append([{"id": 1}])
    failures = [CatalogError("down")]

    def flaky(conn_id, properties):
        if failures:
            raise failures.pop()
        return catalog

    monkeypatch.setattr(polling, "open_catalog", flaky)
    assert len(triggerer()) == 1
    assert not failures


def test_each_commit_of_ours_is_reported_once(catalog, triggerer):
    """By the task's outlet if it has one and succeeds, and else by the watcher."""
    outlets, meanwhile = [iceberg_asset("db.t"), Asset("mine"), iceberg_asset("db.other")], []

    def load(**options):
        return IcebergWriteOperator(task_id="load", table="db.t", python_callable=lambda: [{"id": 1}], **options)

    with new_dag() as dag:
        load(outlets=outlets)
    done = run(dag)
    assert sorted(event.get("added_rows", 0) for event in done.events()) == [0, 1, 1], "db.other gets no figures"
    assert triggerer() == []

    with new_dag() as dag:
        load()
    snapshot_id = run(dag).xcom("load")["snapshot_id"]
    assert [event["snapshot_id"] for event in triggerer()] == [snapshot_id]

    with new_dag() as dag:
        load(outlets=outlets, post_execute=dies_on_try(1, then=lambda: meanwhile.append(triggerer())))
    done = run(dag)
    assert (done.state, done.events(), meanwhile) == ("failed", [], [[]])
    assert [event["run_ids"] for event in triggerer()] == [[done.run_id]]

    with new_dag() as dag:
        load(branch="wap") >> IcebergPublishOperator(
            task_id="publish", table="db.t", branch="wap", outlets=[Asset.ref(name="db.t")]
        )
    assert [event["added_rows"] for event in run(dag).events()] == [1]
    assert triggerer() == []


def test_commits_that_no_outlet_will_report_share_an_event(catalog, triggerer):
    with new_dag() as dag:
        options = {"python_callable": lambda: [{"id": 1}], "outlets": [iceberg_asset("db.t")]}
        for task_id, dying in {"first": [1], "second": [1], "healthy": []}.items():
            IcebergWriteOperator(task_id=task_id, table="db.t", post_execute=dies_on_try(*dying), **options)
    run(dag)
    assert [event["snapshot_count"] for event in triggerer()] == [2]
