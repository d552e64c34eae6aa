"""The snippets of docs/dagster.md, run as one project."""

import os
import subprocess
import sys
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import dagster as dg
import pyarrow as pa
import pytest
from dagster.components.testing import create_defs_folder_sandbox

from iceberg_orchestrate import load_catalog
from tests.dagster_tests.helpers import QUIET, judged, run
from tests.support import run_snippets, snippets

CLICKS = pa.table({"action": ["look", "buy"]})


@pytest.fixture(scope="module")
def guide():
    return SimpleNamespace(**run_snippets("docs/dagster.md"))


def tick(defs, name, instance):
    with dg.build_sensor_context(instance, definitions=defs, resources=defs.resources) as context:
        return defs.resolve_sensor_def(name).evaluate_tick(context)


def test_the_python_snippets(catalog, instance, guide, tmp_path, monkeypatch):
    (defs,) = [value for value in vars(guide).values() if isinstance(value, dg.Definitions)]  # Dagster loads only one
    dg.Definitions.validate_loadable(defs)
    _, *loads = snippets("docs/dagster.md", "sh")[0].splitlines()  # the first line chooses a catalog; we have one
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    subprocess.run(["sh", "-ec", "\n".join(loads)], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    monkeypatch.chdir(tmp_path)
    os.utime("clicks.csv", (0, 0))  # a file of the last second may be unfinished
    assert len(tick(defs, guide.on_files.name, instance).run_requests) == 1

    everything = defs.resolve_implicit_global_asset_job_def().execute_in_process(QUIET, partition_key="2026-03-29")

    assert judged(catalog, "shop.revenue") == [("north", 30), ("south", 12)]
    assert judged(catalog, "shop.purchases") == [(2, "buy")]
    assert judged(catalog, "shop.landed_clicks") == [(1, "look"), (2, "buy")]
    assert tick(defs, guide.on_files.name, instance).run_requests == []
    assert {e.check_name for e in everything.get_asset_check_evaluations() if e.passed} == {
        "no_refunds",
        "iceberg_health",
        "iceberg_freshness",
    }
    assert len(tick(defs, guide.on_orders.name, instance).run_requests) == 1
    assert len(tick(defs, guide.on_clicks.name, instance).asset_events) == 1
    maintained = defs.resolve_job_def("iceberg_maintenance").execute_in_process(QUIET).get_step_success_events()
    assert sum(event.step_key.startswith("finish") for event in maintained) == 4

    with dg.build_schedule_context(instance, repository_def=defs.get_repository_def()) as context:
        (request,) = defs.resolve_schedule_def("iceberg_maintenance_freshness_schedule").evaluate_tick(context)[0]
    checked = defs.resolve_job_def("iceberg_maintenance_freshness").execute_in_process(QUIET, tags=request.tags)
    assert [evaluation.passed for evaluation in checked.get_asset_check_evaluations()] == [True, True]

    run(guide.orders, guide.sales, guide.daily_sales, resources=defs.resources, partition_key="2026-03-29")
    assert judged(catalog, "shop.sales") == [("north", 1), ("south", 1)]
    assert judged(catalog, "shop.daily_sales") == [(date(2026, 3, 29), 2)]

    run(guide.orders, resources={"io_manager": guide.preview}, partition_key="2026-03-30")
    assert [catalog.table("shop.orders").scan(ref=ref).count() for ref in ("main", "pr-128")] == [2, 4]


def test_the_component(tmp_path, monkeypatch, instance, guide):
    properties = {"uri": f"sqlite:///{tmp_path}/lake.db", "warehouse": str(tmp_path)}
    for name, value in properties.items():
        monkeypatch.setenv(f"LAKE_{name.upper()}", value)
    lake = load_catalog("lake", **properties)
    lake.create_table("raw.clicks", CLICKS.schema).append(CLICKS)
    (text,) = snippets("docs/dagster.md", "yaml")

    with create_defs_folder_sandbox() as sandbox:
        (sandbox.defs_folder_path / "lake").mkdir()
        (sandbox.defs_folder_path / "lake" / "defs.yaml").write_text(text)
        with sandbox.build_all_defs() as loaded:
            defs = dg.Definitions.merge(loaded, dg.Definitions([guide.purchases]))
            result = tick(defs, "on_clicks", instance)
            defs.resolve_job_def("on_clicks_job").execute_in_process(QUIET)
            maintained = defs.resolve_job_def("iceberg_maintenance").execute_in_process(QUIET)

        (sandbox.defs_folder_path / "lake" / "defs.yaml").write_text(text.replace("older_than", "older_then"))
        with pytest.raises(Exception, match="defs") as failure, sandbox.build_all_defs():
            pass

    assert "Did you mean 'older_than'" in str(failure.getrepr())
    assert (len(result.run_requests), len(result.asset_events)) == (1, 1)
    assert judged(lake, "shop.purchases") == ["buy"]
    assert {"finish[clicks]", "finish[shop_purchases]"} < {e.step_key for e in maintained.get_step_success_events()}
    assert guide.replacement(properties).catalog.load().list_tables() == ["raw.clicks", "shop.purchases"]


def test_the_page_on_steps(catalog):
    page = run_snippets("docs/steps.md", 2)  # the last block is Airflow's
    for _ in range(2):
        run(page["events"], page["order"])
    assert (judged(catalog, "db.events"), judged(catalog, "db.lines")) == ([1, 2, 3, 4], [(1, "tea")])
