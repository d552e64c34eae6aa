"""Triggers that an earlier version left in Airflow's database carry on."""

import pydoc

import pytest

from tests.airflow_tests.inside.check_assets import Store
from tests.airflow_tests.inside.harness import live_as_triggerer
from tests.compatibility.stored import FORMATS, properties, restored


def first_events(serialized, count, store=None):
    class_path, arguments = serialized
    trigger = pydoc.locate(class_path)(**arguments)
    trigger.asset_state_store = store

    async def listen():
        events = trigger.run()
        return [(await anext(events)).payload for _ in range(count)]

    return live_as_triggerer(listen())


@pytest.mark.parametrize("archive", FORMATS)
def test_saved_triggers_report_each_commit_once(archive, tmp_path, monkeypatch):
    monkeypatch.setenv("PYICEBERG_DEFAULT_CATALOG", "lake")
    for name, value in properties(tmp_path).items():
        monkeypatch.setenv(f"PYICEBERG_CATALOG__LAKE__{name.upper()}", value)
    monkeypatch.setattr("iceberg_orchestrate.airflow.asset_trigger.task_state", lambda *_: "failed")
    with restored(archive, tmp_path) as (_, cursors):
        saved = cursors["airflow"]
        events = first_events(saved["watcher"], 2, Store(saved["store"]))
        assert sorted((event["run_ids"], event["reset"]) for event in events) == [(["r1"], None), (["r2"], None)]
        assert first_events(saved["sensor"], 1)[0]["run_ids"] == ["r2"]
