import dagster as dg
import pyarrow.compute as pc
import pytest

from iceberg_orchestrate import AuditFailed
from iceberg_orchestrate.dagster import audit_check
from tests.dagster_tests.helpers import QUIET, constant, ids, judged, resources, run


def positive_check(seen):
    @audit_check(asset="t")
    def positive(staged):
        seen.append(sorted(staged.to_arrow()["id"].to_pylist()))
        return pc.all(pc.greater(staged.to_arrow()["id"], 0))

    return positive


def history(instance, name):
    key = dg.AssetCheckKey(dg.AssetKey("t"), name)
    return instance.event_log_storage.get_asset_check_execution_history(key, 10)


def test_a_passing_audit_runs_once_and_belongs_to_the_materialization(catalog, instance):
    seen = []

    run(constant(ids(1)), positive_check(seen), instance=instance)

    assert seen == [[1]] == [judged(catalog, "db.t")]
    (record,) = history(instance, "positive")
    assert record.status.value == "SUCCEEDED"
    assert record.evaluation.target_materialization_data is not None


def test_a_failing_audit_leaves_main_untouched_and_shows_in_dagster(catalog, instance):
    catalog.create_table("db.t", ids().schema).append(ids(1))

    with pytest.raises(AuditFailed) as failure:
        run(constant(ids(-1)), positive_check([]), instance=instance)

    assert judged(catalog, "db.t") == [1]
    assert catalog.table("db.t").scan(ref=failure.value.branch).to_arrow()["id"].to_pylist() == [-1]
    assert [record.status.value for record in history(instance, "positive")] == ["FAILED"]
    assert instance.get_latest_materialization_event(dg.AssetKey("t")) is None


def test_leaving_the_check_out_of_a_run_does_not_skip_the_audit(catalog):
    job = dg.define_asset_job("job", dg.AssetSelection.assets("t").without_checks())
    defs = dg.Definitions([constant(ids(-1))], asset_checks=[positive_check([])], jobs=[job], resources=resources())
    from_the_ui = defs.resolve_implicit_global_asset_job_def().get_subset(
        asset_selection={dg.AssetKey("t")}, asset_check_selection=set()
    )

    for each in (defs.resolve_job_def("job"), from_the_ui):
        with pytest.raises(AuditFailed):
            each.execute_in_process(QUIET)
    assert judged(catalog, "db.t") == []


def test_an_audit_sees_the_runs_partition_or_the_whole_table(catalog):
    catalog.create_table("db.t", ids().schema).append(ids(1))
    parts, seen = dg.StaticPartitionsDefinition(["1", "2"]), []

    @audit_check(asset="t", whole_table=True)
    def small(staged):
        return dg.AssetCheckResult(passed=False, severity=dg.AssetCheckSeverity.WARN, metadata={"n": staged.count()})

    asset = constant(ids(2), partitions_def=parts, metadata={"partition_expr": "id"})
    result = run(asset, positive_check(seen), small, partition_key="2")

    assert seen == [[2]]
    assert {e.metadata["n"].value for e in result.get_asset_check_evaluations() if not e.passed} == {2}
    assert judged(catalog, "db.t") == [1, 2]


@pytest.mark.parametrize("audit", [lambda staged: 1 / 0, lambda staged: staged.count()])
def test_an_audit_without_a_verdict_fails(catalog, instance, audit):
    with pytest.raises(AuditFailed):
        run(constant(ids(1)), audit_check(asset="t", name="broken")(audit), instance=instance)

    assert judged(catalog, "db.t") == []
    assert history(instance, "broken")[0].status.value == "FAILED"


def test_run_alone_it_checks_the_published_table(catalog):
    catalog.create_table("db.t", ids().schema).append(ids(-1))
    check = positive_check([])

    result = run(constant(ids(1)), check, selection=dg.AssetSelection.checks(check), raise_on_error=False)

    assert [evaluation.passed for evaluation in result.get_asset_check_evaluations()] == [False]
