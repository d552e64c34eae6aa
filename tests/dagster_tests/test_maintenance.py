import os
from datetime import timedelta

import dagster as dg
import pytest

from iceberg_orchestrate import InvalidArgument, MaintenancePolicy
from iceberg_orchestrate.dagster import maintenance_definitions
from iceberg_orchestrate.storage.locations import local_path
from tests.dagster_tests.helpers import QUIET, constant, ids, judged, resources
from tests.support import NOW, files_on_disk, snapshots_of

POLICY = MaintenancePolicy(min_input_files=2, older_than=NOW)


def fragmented(catalog, name):
    table = catalog.create_table(name, ids().schema, ["id"])
    for _ in range(2):
        table.append(ids(1, 2))
    return table


def merged(upkeep, *assets, branch=None):
    defs = dg.Definitions.merge(dg.Definitions(assets, resources=resources(branch)), upkeep)
    dg.Definitions.validate_loadable(defs)
    return defs


def maintain(defs, **options):
    return defs.resolve_job_def("iceberg_maintenance").execute_in_process(QUIET, **options)


def steps(events):
    return sorted(event.step_key for event in events)


def test_compaction_fans_out_and_commits_once(catalog, instance):
    table, asset = fragmented(catalog, "db.t"), constant(None)
    defs = merged(maintenance_definitions([asset, constant(None, "unborn")], policy=POLICY), asset)

    result = maintain(defs, instance=instance)

    assert steps(result.get_step_success_events()) == ["compact[t_1]", "compact[t_2]", "finish[t]", "gather", "plan"]
    assert [(s.operation, s.summary["orchestrate.run-id"]) for s in snapshots_of(table)] == [("replace", result.run_id)]
    assert judged(catalog, "db.t") == [1, 1, 2, 2]
    assert len(files_on_disk(table, ".parquet")) == 2
    assert catalog.list_tables() == ["db.t"]
    shown = instance.fetch_observations(asset.key, limit=1).records[0].asset_observation.metadata
    figures = [shown[f"{name}_{when}"].value for name in ("data_files", "snapshots") for when in ("before", "after")]
    assert figures == [4, 2, 2, 1]
    assert [(e.check_name, e.passed) for e in result.get_asset_check_evaluations()] == [("iceberg_health", True)]
    assert steps(maintain(defs).get_step_success_events()) == ["finish[t]", "gather", "plan"]


def test_a_broken_table_of_a_namespace_stops_no_other(catalog):
    broken, sound, outside = (fragmented(catalog, name) for name in ("db.a-b", "db.a.b", "other.t"))
    os.remove(local_path(broken.scan().plan_files()[0].path))

    result = maintain(merged(maintenance_definitions(namespace="db", policy=POLICY)), raise_on_error=False)

    assert steps(result.get_step_failure_events()) == ["finish[db_a_b]"]
    assert [len(table.scan().plan_files()) for table in (sound, outside)] == [2, 4]


def test_a_branch_deployment_maintains_nothing(catalog):
    table = fragmented(catalog, "db.t")

    assert maintain(merged(maintenance_definitions("db.t", catalog="io_manager", policy=POLICY), branch="pr")).success

    assert len(snapshots_of(table)) == 2


def test_health_and_freshness_checks(catalog, monkeypatch):
    source = dg.AssetSpec("t")
    defs = merged(maintenance_definitions(source, policy=POLICY, fresh_within=timedelta(hours=6)), source)

    def verdicts():
        result = defs.resolve_implicit_global_asset_job_def().execute_in_process(QUIET)
        return {e.check_name.removeprefix("iceberg_"): e.passed for e in result.get_asset_check_evaluations()}

    assert verdicts() == {"health": True, "freshness": False}
    with monkeypatch.context() as past:
        past.setattr("time.time_ns", lambda: 10**18)
        table = fragmented(catalog, "db.t")
    assert verdicts() == {"health": False, "freshness": False}
    table.compact()
    table.expire_snapshots(NOW)
    assert verdicts() == {"health": True, "freshness": False}
    table.append(ids(2))
    table.compact()
    table.expire_snapshots(NOW)
    assert [snapshot.operation for snapshot in snapshots_of(table)] == ["replace"]
    assert verdicts() == {"health": True, "freshness": True}
    assert [(schedule.job_name, schedule.cron_schedule) for schedule in defs.schedules] == [
        ("iceberg_maintenance", "0 3 * * *"),
        ("iceberg_maintenance_freshness", "0 * * * *"),
    ]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({}, "nothing to maintain"),
        ({"tables": "db.t", "run_on": "rey"}, "Did you mean 'ray'"),
        ({"tables": "db.t", "fresh_within": timedelta(hours=1)}, "Give assets"),
    ],
)
def test_mistakes_show_when_the_definitions_load(arguments, advice):
    with pytest.raises(InvalidArgument, match=advice):
        maintenance_definitions(**arguments)
