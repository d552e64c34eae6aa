"""Exactly once: across retries, clears, mapped tasks and consumers."""

import pendulum
import pyarrow as pa
import pytest
from airflow.models import DagRun
from airflow.utils.session import create_session
from sqlalchemy import text

from iceberg_orchestrate import AlreadyWritten, ConsumerGap, HistoryExpired, InvalidArgument, UnsupportedFeature
from iceberg_orchestrate.airflow import IcebergWriteOperator, iceberg_asset
from iceberg_orchestrate.airflow.compat import AIRFLOW_3, task
from iceberg_orchestrate.commit.loop import commit
from tests.airflow_tests.inside.harness import HAS_STATE_STORES, dies_on_try, judged, new_dag, run
from tests.support import NOW, snapshots_of

if AIRFLOW_3:
    from airflow.sdk import task_group
else:
    from airflow.decorators import task_group

IDS = pa.schema([("id", pa.int64())])


def try_number(ti):
    return [{"id": ti.try_number}]


def test_a_task_that_dies_after_its_commit_leaves_one_copy(catalog, tmp_path):
    """C6. The retry does not even need its file."""
    source = tmp_path / "a.csv"
    source.write_text("id\n1\n2\n")
    with new_dag() as dag:
        IcebergWriteOperator(
            task_id="load",
            table="db.t",
            source=source,
            retries=1,
            post_execute=dies_on_try(1, then=source.unlink),
            outlets=[iceberg_asset("db.t", watch=AIRFLOW_3)],
        )
    done = run(dag)
    table = catalog.load_table("db.t")
    assert done.state == "success"
    assert judged(table) == [1, 2]
    (snapshot,), (event,) = snapshots_of(table), done.events()
    assert (event["snapshot_id"], event["added_rows"], event["skipped"]) == (str(snapshot.id), 2, True)


@pytest.mark.parametrize("record_is_lost", [False, True])
def test_a_retry_or_a_clear_does_not_guess_once_its_snapshot_is_expired(catalog, record_is_lost):
    """C7. Expiry before the first try, though, is no reason to refuse."""
    table = catalog.create_table("db.t", IDS)

    def compact_and_expire():
        table.append([{"id": 0}])
        table.append([{"id": 0}])
        table.compact()
        table.expire_snapshots(NOW, 1)

    def fails_at_first(ti):
        return [{"id": 7 // (ti.try_number - 1)}]

    compact_and_expire()
    with new_dag() as dag:
        early = IcebergWriteOperator(task_id="early", table="db.t", python_callable=fails_at_first, retries=1)
        early >> IcebergWriteOperator(
            task_id="load",
            table="db.t",
            python_callable=try_number,
            retries=1,
            post_execute=dies_on_try(1, then=compact_and_expire),
        )
    done = run(dag)
    done.error("load", HistoryExpired)
    if record_is_lost:
        with create_session() as session:
            records = "task_state_store" if HAS_STATE_STORES else "task_instance_history"
            session.execute(text(f"DELETE FROM {records} WHERE dag_id = :id"), {"id": dag.dag_id})
    done.clear("load").error("load", HistoryExpired)
    assert judged(table) == [0, 0, 0, 0, 1, 7]


def test_a_clear_repeats_an_overwrite_and_not_an_append(catalog):
    options = {
        "append": {},
        "overwrite": {"mode": "overwrite"},
        "again": {"on_rerun": "append"},
        "strict": {"on_rerun": "error"},
    }
    with new_dag() as dag:
        for name, chosen in options.items():
            common = {"python_callable": try_number, "retries": 1, "post_execute": dies_on_try(1, 3)}
            IcebergWriteOperator(task_id=name, table=f"db.{name}", **common, **chosen)
    done = run(dag)
    assert done.state == "success"
    assert all(judged(catalog.load_table(f"db.{name}")) == [1] for name in options)

    done.clear()
    found = {name: judged(catalog.load_table(f"db.{name}")) for name in options}
    assert found == {"append": [1], "overwrite": [3], "again": [1, 3], "strict": [1]}
    assert done.xcom("append")["skipped"]
    done.error("strict", AlreadyWritten)


def test_a_run_that_is_deleted_and_made_again_is_a_re_run(catalog, monkeypatch):
    monkeypatch.setattr(DagRun, "generate_run_id", staticmethod(lambda *_, **__: "manual__same"))
    versions = iter(range(1, 9))
    with new_dag() as dag:
        for mode in ("append", "overwrite"):
            IcebergWriteOperator(
                task_id=mode, table=f"db.{mode}", mode=mode, python_callable=lambda: [{"id": next(versions)}]
            )
    run(dag, pendulum.datetime(2026, 1, 1))
    appended = judged(catalog.load_table("db.append"))
    with create_session() as session:
        session.delete(session.query(DagRun).filter_by(dag_id=dag.dag_id).one())
    run(dag, pendulum.datetime(2026, 1, 2))  # dag.test() takes this for the run's start
    assert judged(catalog.load_table("db.append")) == appended
    assert judged(catalog.load_table("db.overwrite")) == [3]


def test_mapped_tasks_write_once_each_even_when_a_clear_changes_the_list(catalog):
    items = [2, 3]
    with new_dag() as dag:

        @task
        def listing():
            return items

        @task.iceberg(table="db.by_index")
        def by_index(item):
            return [{"id": item}]

        @task.iceberg(
            table="db.by_name", write_key="item/{{ task.op_kwargs.item }}", retries=1, post_execute=dies_on_try(1)
        )
        def by_name(item):
            return [{"id": item}]

        listed = listing()
        by_index.expand(item=listed)
        by_name.expand(item=listed)
    done = run(dag)
    assert done.state == "success"
    assert judged(catalog.load_table("db.by_index")) == judged(catalog.load_table("db.by_name")) == [2, 3]

    items[:] = [2, 1, 3]
    done.clear()
    assert done.states("by_index") == ["success", "failed", "failed"]
    assert "write_key" in done.error("by_index", AlreadyWritten)
    assert judged(catalog.load_table("db.by_index")) == [2, 3]
    assert judged(catalog.load_table("db.by_name")) == [1, 2, 3]


def test_without_history_a_cleared_mapped_append_needs_a_write_key(catalog):
    table = catalog.create_table("db.t", IDS, properties={"orchestrate.history": False})
    with new_dag() as dag:
        task.iceberg(table="db.t", task_id="load")(lambda item: [{"id": item}]).expand(item=[1])
    done = run(dag)
    done.clear()
    assert "Give each item a write_key" in done.error("load", UnsupportedFeature)
    assert judged(table) == [1]


def test_mapped_overwrites_may_not_erase_each_other(catalog):
    with new_dag() as dag:
        common = {"mode": "overwrite", "python_callable": lambda n: [{"id": n}]}
        IcebergWriteOperator.partial(task_id="same", table="db.same", **common).expand(op_args=[[1], [2]])
        own = {"where": "id = :n", "parameters": {"n": "{{ task.op_args[0] }}"}}
        IcebergWriteOperator.partial(task_id="own", table="db.own", **own, **common).expand(op_args=[[1], [2]])

        @task_group
        def group(n):
            IcebergWriteOperator(task_id="same", table="db.same", op_args=[n], **common)
            IcebergWriteOperator(
                task_id="own", table="db.own", op_args=[n], where="id = :n", parameters={"n": n}, **common
            )

        group.expand(n=[3])
    done = run(dag)
    assert "its own where=" in done.error("same", InvalidArgument)
    assert "its own where=" in done.error("group.same", InvalidArgument)
    assert not catalog.table_exists("db.same")
    assert judged(catalog.load_table("db.own")) == [1, 2, 3]


@pytest.fixture
def source(catalog):
    table = catalog.create_table("db.s", IDS)
    table.append([{"id": 1}, {"id": 2}])
    return table


def test_an_incremental_task_gets_only_what_is_new(catalog, source):
    seen = []
    with new_dag() as dag:

        @task.iceberg(table="db.t", consumes="db.s", consumer="c", max_rows=1, retries=1, post_execute=dies_on_try(1))
        def double(batch, factor):
            seen.append(batch.to_arrow()["id"].to_pylist())
            return [{"id": factor * n} for n in seen[-1]]

        double(factor=10)
    first = run(dag).xcom("double")
    assert (first["added_rows"], first["skipped"]) == (2, True), "the retry reports what the first try wrote"

    source.append([{"id": 3}])
    source.compact()
    source.append([{"id": 4}])
    assert run(dag).xcom("double")["added_rows"] == 2
    source.compact()
    assert run(dag).states("double") == ["skipped"]
    assert seen == [[1, 2], [3], [4]]
    assert judged(catalog.load_table("db.t")) == [10, 20, 30, 40]


def test_a_consumer_whose_start_another_engine_expired_is_offered_a_full_refresh(catalog, source):
    """O10. The snapshots go as Java's expiry takes them: a tag keeps only its own."""
    with new_dag(params={"refresh": False}) as dag:
        IcebergWriteOperator(
            task_id="copy", table="db.t", consumes="db.s", consumer="c", full_refresh="{{ params.refresh }}"
        )
    run(dag)
    lost = [source.append([{"id": n}]).snapshot_id for n in (3, 4, 5)][:2]
    commit(source._handle, lambda attempt: attempt.apply([{"action": "remove-snapshots", "snapshot-ids": lost}]))

    assert "full_refresh=True" in run(dag).error("copy", ConsumerGap)
    assert judged(catalog.load_table("db.t")) == [1, 2]
    assert run(dag, refresh=True).state == "success"
    assert judged(catalog.load_table("db.t")) == [1, 2, 3, 4, 5]


def test_changed_partitions_are_replaced_and_never_appended(catalog):
    source = catalog.create_table("db.s", pa.schema([("day", pa.int64()), *IDS]), ["day"])
    source.append([{"day": 1, "id": 1}, {"day": 2, "id": 2}])

    def copy(**options):
        with new_dag() as dag:
            IcebergWriteOperator(
                task_id="copy", table="db.t", consumes="db.s", consumer="c", reads="partitions", **options
            )
        return run(dag)

    copy()
    source.append([{"day": 1, "id": 3}])
    assert "would double their rows" in copy(mode="append").error("copy", InvalidArgument)
    assert copy().state == "success"
    assert judged(catalog.load_table("db.t"), "id") == [1, 2, 3]
