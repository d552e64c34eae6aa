import os
from datetime import timedelta

import dagster as dg
import pytest

from iceberg_orchestrate import Catalog, CatalogError, InvalidArgument, MaintenancePolicy, Table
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


def verdicts_of(result):
    return {e.asset_key.to_user_string(): (e.passed, e.description) for e in result.get_asset_check_evaluations()}


def test_a_failed_unit_or_plan_fails_only_its_own_table_and_check(catalog, instance, monkeypatch):
    good, unlucky, bad = (fragmented(catalog, f"db.{name}") for name in ("good", "unlucky", "bad"))
    good.create_branch("old")
    good.append(ids(3))
    bad.set_properties({"orchestrate.maintenance.retain-last": "many"})
    unlucky.set_properties({"orchestrate.maintenance.compact": "true"})
    good.set_properties({"orchestrate.maintenance.stale-branch-after-ms": "0"})
    failures, run_compaction = [OSError("The disk is full.")], Table.run_compaction

    def flaky(table, unit):
        if table.name == unlucky.name and failures:
            raise failures.pop()
        return run_compaction(table, unit)

    monkeypatch.setattr(Table, "run_compaction", flaky)
    assets = [dg.AssetSpec(name) for name in ("good", "unlucky", "bad")]
    defs = merged(maintenance_definitions(assets, policy=POLICY), *assets)

    result = maintain(defs, instance=instance, raise_on_error=False)

    assert steps(result.get_step_failure_events()) == ["finish[bad]", "finish[unlucky]"]
    assert [len(table.scan().plan_files()) for table in (good, unlucky)] == [3, 3]
    assert [s.operation for s in snapshots_of(unlucky)] == ["replace"], "expiry went on"
    assert judged(catalog, "db.unlucky") == [1, 1, 2, 2]
    verdicts, again = verdicts_of(result), "\n\nCorrect the cause, and launch the job `iceberg_maintenance` again."
    assert verdicts["unlucky"] == (
        False,
        "The maintenance of db.unlucky failed. 1 of 2 compaction units failed, and the others are committed. "
        f"First cause: OSError: The disk is full.{again}",
    )
    assert verdicts["bad"] == (
        False,
        "The maintenance of db.bad failed. Planning the compaction failed: The table property "
        f"orchestrate.maintenance.retain-last cannot be 'many'. Correct it.{again}",
    )
    assert verdicts["good"][1].endswith("call `catalog.load_table('db.good').drop_branch('old')`.")
    key = dg.AssetCheckKey(dg.AssetKey("unlucky"), "iceberg_health")
    stored = instance.get_latest_asset_check_evaluation_record(key).evaluation
    assert (stored.passed, stored.severity) == (False, dg.AssetCheckSeverity.ERROR)


@pytest.mark.parametrize(("call", "passes"), [("list_tables", False), ("table_exists", True)])
def test_a_catalog_that_fails_before_any_plan_leaves_no_stale_check(catalog, monkeypatch, call, passes):
    """A table that could not be looked up gets its turn all the same."""
    fragmented(catalog, "db.t")
    asset = dg.AssetSpec("t")

    def down(*_, **__):
        raise CatalogError("The catalog is down.")

    monkeypatch.setattr(Catalog, call, down)
    options = {} if passes else {"namespace": "db"}
    result = maintain(merged(maintenance_definitions(asset, policy=POLICY, **options), asset), raise_on_error=False)

    passed, why = verdicts_of(result)["t"]
    assert (result.success, passed, "The catalog is down." in why) == (passes, passes, not passes)


def test_the_check_names_the_job_that_mends_it(catalog):
    fragmented(catalog, "db.t")
    asset = dg.AssetSpec("t")
    defs = merged(maintenance_definitions(asset, policy=MaintenancePolicy(min_input_files=2), name="tidy"), asset)
    assert verdicts_of(defs.resolve_implicit_global_asset_job_def().execute_in_process(QUIET))["t"] == (
        False,
        "4 small data files are under 75% of the target size of 512.0 MiB. A partition is compacted once it has 2. "
        "Launch the job `tidy`, or turn on its schedule.",
    )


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
        ({"tables": "db.t", "fresh_within": timedelta(hours=1)}, "needs assets among the tables"),
    ],
)
def test_mistakes_show_when_the_definitions_load(arguments, advice):
    with pytest.raises(InvalidArgument, match=advice):
        maintenance_definitions(**arguments)
