"""Maintenance, tags, publish and rollback."""

import os
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import pytest

from iceberg_orchestrate import (
    CommitConflict,
    IcebergError,
    InvalidArgument,
    MaintenancePolicy,
    NoSuchTable,
    Run,
    Table,
    UnsafeOperation,
)
from iceberg_orchestrate.airflow import (
    IcebergCompactOperator,
    IcebergExpireSnapshotsOperator,
    IcebergMaintenanceOperator,
    IcebergPublishOperator,
    IcebergRemoveOrphanFilesOperator,
    IcebergRewriteManifestsOperator,
    IcebergRollbackOperator,
    IcebergTagOperator,
    IcebergWriteOperator,
    maintenance_dag,
)
from tests.airflow_tests.inside.harness import dies_on_try, judged, new_dag, run
from tests.support import NOW, files_on_disk, metadata_of, snapshots_of

SCHEMA = pa.schema([("id", pa.int64()), ("p", pa.string())])
EAGER = MaintenancePolicy(min_input_files=2, older_than=NOW)


def fragmented(catalog, name, **options):
    """Two files in each of two partitions."""
    table = catalog.create_table(name, SCHEMA, ["p"], **options)
    for number in (1, 2):
        table.append([{"id": number, "p": p} for p in "ab"], run=Run(f"run-{number}"))
    return table


def test_each_action_does_its_work_and_keeps_the_rows(catalog):
    table = fragmented(catalog, "db.t")
    orphan = Path(min(files_on_disk(table, ".parquet"))).with_name("orphan.parquet")
    orphan.write_bytes(b"left by a crash")
    os.utime(orphan, (0, 0))
    with new_dag() as dag:
        (
            IcebergCompactOperator(task_id="rehearse", table="db.t", dry_run=True)
            >> IcebergRewriteManifestsOperator(task_id="manifests", table="db.t")
            >> IcebergCompactOperator(task_id="compact", table="db.t", where="p = :p", parameters={"p": "{{ 'a' }}"})
            >> IcebergExpireSnapshotsOperator(task_id="expire", table="db.t", older_than="{{ '2999-01-01T00:00Z' }}")
            >> IcebergRemoveOrphanFilesOperator(task_id="orphans", table="db.t")
            >> IcebergCompactOperator(task_id="missing", table="db.tt")
        )
    done = run(dag)
    assert (done.xcom("rehearse")["dry_run"], done.xcom("rehearse")["snapshot_ids"]) == (True, [])
    assert [done.xcom("manifests")[side]["manifests"] for side in ("before", "after")] == [2, 1]
    (snapshot,) = snapshots_of(table)
    assert done.xcom("compact")["snapshot_ids"] == [str(snapshot.id)]
    assert (snapshot.operation, snapshot.summary["orchestrate.step"]) == ("replace", "compact")
    assert done.xcom("orphans")["deleted_files"] == 1
    assert len(files_on_disk(table, ".parquet")) == 3
    assert judged(table, "id") == [1, 1, 2, 2]
    assert "db.tt" in done.error("missing", NoSuchTable)
    with pytest.raises(InvalidArgument, match="Did you mean 'ray'"):
        IcebergCompactOperator(task_id="compact", table="db.t", run_on="rayy")


def test_a_policy_maintains_a_table_or_a_namespace(catalog):
    single, good = fragmented(catalog, "one.t"), fragmented(catalog, "db.good")
    fragmented(catalog, "db.bad", properties={"orchestrate.maintenance.retain-last": "many"})
    with new_dag() as dag:
        IcebergMaintenanceOperator(task_id="table", table="one.t", policy=EAGER)
        IcebergMaintenanceOperator(task_id="namespace", namespace="db", policy=EAGER)
    done = run(dag)
    assert done.xcom("table")["actions"][0]["action"] == "compact"
    assert "1 of 2 tables" in done.error("namespace", IcebergError)
    assert len(files_on_disk(single, ".parquet")) == len(files_on_disk(good, ".parquet")) == 2


def test_the_namespace_dag_shares_out_a_compaction_and_isolates_failures(catalog, monkeypatch):
    good, unlucky = fragmented(catalog, "db.good"), fragmented(catalog, "db.sub.unlucky")
    fragmented(catalog, "db.bad", properties={"orchestrate.maintenance.retain-last": "many"})
    failures, run_compaction = [OSError("The disk is full.")], Table.run_compaction

    def flaky(table, unit):
        if table.name == unlucky.name and failures:
            raise failures.pop()
        return run_compaction(table, unit)

    monkeypatch.setattr(Table, "run_compaction", flaky)
    errors = {}

    def keep_error(context):
        errors[context["ti"].task_id, context["ti"].map_index] = str(context["exception"])

    options = {"dag_id": "shared", "schedule": None, "default_args": {"on_failure_callback": keep_error}}
    done = run(maintenance_dag("db", policy=MaintenancePolicy(min_input_files=2), **options))

    assert sorted(done.states("rewrite")) == ["failed", "success", "success", "success"]
    assert done.states("commit_and_expire") == ["failed", "success", "failed"]
    assert done.state == "failed"
    assert [s.operation for s in snapshots_of(good)] == ["append", "append", "replace"], "two units, one commit"
    assert (len(good.scan().plan_files()), len(unlucky.scan().plan_files())) == (2, 3)
    assert judged(good, "id") == judged(unlucky, "id") == [1, 1, 2, 2]
    assert errors["commit_and_expire", 0] == (
        "The maintenance of db.bad failed. Planning the compaction failed: The table property "
        "orchestrate.maintenance.retain-last cannot be 'many'. Correct it."
    )
    assert errors["commit_and_expire", 2] == (
        "The maintenance of db.sub.unlucky failed. 1 of 2 compaction units failed, and the others are committed. "
        "First cause: OSError: The disk is full."
    )


def test_units_beyond_the_map_length_wait_for_the_next_run(catalog, monkeypatch):
    table = fragmented(catalog, "db.t")
    monkeypatch.setenv("AIRFLOW__CORE__MAX_MAP_LENGTH", "1")
    done = run(maintenance_dag("db", dag_id="bounded", schedule=None, policy=EAGER))
    assert (done.state, done.states("rewrite"), len(table.scan().plan_files())) == ("success", ["success"], 3)


def test_the_namespace_dag_with_nothing_to_compact_and_with_no_namespace(catalog):
    table = catalog.create_table("db.t", SCHEMA)
    table.append([{"id": 1}])
    table.overwrite([{"id": 2}])
    catalog.create_namespace("empty")
    assert run(maintenance_dag("db", schedule=None, policy=EAGER)).state == "success"
    assert len(snapshots_of(table)) == 1
    assert run(maintenance_dag("empty", schedule=None)).state == "success"
    assert run(maintenance_dag("absent", schedule=None)).state == "failed"


def test_write_audit_publish_survives_a_retry_and_a_clear(catalog):
    table = fragmented(catalog, "db.t")
    with new_dag() as dag:
        stage = IcebergWriteOperator(
            task_id="stage",
            table="db.t",
            branch="wap",
            python_callable=lambda: [{"id": 3, "p": "a"}],
            post_execute=lambda context, result=None: context["ti"].try_number > 1 or table.append([{"id": 4}]),
        )
        publish = IcebergPublishOperator(
            task_id="publish",
            table="db.t",
            branch="wap",
            snapshot_id=stage.output["snapshot_id"],
            drop_branch=True,
            retries=1,
            post_execute=dies_on_try(1),
        )
        IcebergTagOperator(
            task_id="tag", table="db.t", tag="v1", snapshot_id=publish.output["snapshot_id"], max_age=timedelta(days=1)
        )
    done = run(dag)
    assert (done.state, done.xcom("publish")["added_rows"]) == ("success", 1)
    assert done.clear().state == "success"
    assert judged(table, "id") == [1, 1, 2, 2, 3, 4]
    head = table.snapshot().id
    assert {name: ref.snapshot_id for name, ref in metadata_of(table).refs.items()} == {"main": head, "v1": head}


@pytest.mark.parametrize("how", [{"mode": "append"}, {"mode": "overwrite", "where": "p = 'c'"}, {"on": "id"}])
def test_a_stage_that_is_corrected_and_cleared_leaves_no_trace_of_its_first_try(catalog, how):
    table, delivered = fragmented(catalog, "db.t"), [666, 3]
    start = table.snapshot().id

    def audit(context, result=None):
        assert not table.scan("id = 666", ref="wap").count()

    with new_dag() as dag:
        staged = {"table": "db.t", "branch": "wap"}
        rows = lambda: [{"id": delivered.pop(0), "p": "c"}]  # noqa: E731
        stage = IcebergWriteOperator(task_id="stage", python_callable=rows, **staged, **how)
        IcebergPublishOperator(task_id="publish", snapshot_id=stage.output["snapshot_id"], pre_execute=audit, **staged)
    done = run(dag)
    assert done.state == "failed"
    table.append([{"id": 4, "p": "c"}])
    assert done.clear().state == "success"
    assert judged(table, "id") == [1, 1, 2, 2, 3, *[4] * ("where" not in how)]
    assert 666 not in table.changes(start).changelog().to_arrow()["id"].to_pylist()


def test_only_the_audited_snapshot_is_published(catalog):
    table = fragmented(catalog, "db.t")
    audited = table.append([{"id": 3}], branch="wap").snapshot_id
    table.append([{"id": 666}], branch="wap")
    with new_dag() as dag:
        IcebergPublishOperator(task_id="publish", table="db.t", branch="wap", snapshot_id=str(audited))
    run(dag).error("publish", CommitConflict)
    assert judged(table, "id") == [1, 1, 2, 2]


def test_a_retried_rollback_keeps_what_was_written_meanwhile(catalog, monkeypatch):
    by_id, by_run, raced = (fragmented(catalog, f"db.{name}") for name in ("by_id", "by_run", "raced"))
    failures, roll_back = [OSError("The catalog is down.")], Table.rollback

    def flaky(table, *arguments, **options):
        if table.name == raced.name and failures:
            raced.append([{"id": 9}])
            raise failures.pop()
        return roll_back(table, *arguments, **options)

    def rollback(table, **target):
        die = dies_on_try(1, then=lambda: table.append([{"id": 9}]))
        IcebergRollbackOperator(task_id=table.name, table=table.name, retries=1, post_execute=die, **target)

    monkeypatch.setattr(Table, "rollback", flaky)
    with new_dag() as dag:
        rollback(by_id, snapshot_id=snapshots_of(by_id)[0].id)
        rollback(by_run, run_id="run-2")
        rollback(raced, snapshot_id=snapshots_of(raced)[0].id)
    done = run(dag)
    assert done.states(by_id.name) == done.states(by_run.name) == ["success"]
    assert judged(by_id, "id") == judged(by_run, "id") == [1, 1, 9]
    done.error(raced.name, UnsafeOperation)
    assert judged(raced, "id") == [1, 1, 2, 2, 9]
