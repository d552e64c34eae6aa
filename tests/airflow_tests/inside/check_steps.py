"""Several tables in one task, and in one publish. tests/engines/hosts has what Airflow shares with the other hosts."""

import logging

import pendulum
import pyarrow as pa
import pytest
from airflow.timetables.interval import CronDataIntervalTimetable

from iceberg_orchestrate import InvalidArgument, Run
from iceberg_orchestrate.airflow import IcebergPublishOperator, IcebergRollbackOperator, IcebergWriteOperator
from iceberg_orchestrate.airflow.compat import task
from tests.airflow_tests.inside.harness import dies_on_try, judged, new_dag, run

SCHEMA = pa.schema([("id", pa.int64())])


def test_a_task_follows_two_tables_and_writes_two_in_one_commit(catalog):
    first, second, lookup = (catalog.create_table(f"db.{name}", SCHEMA) for name in ("first", "second", "lookup"))
    first.append([{"id": 1}, {"id": -1}])
    lookup.append([{"id": 100}])
    with new_dag() as dag:

        @task.iceberg(
            table="db.all",
            other_tables={"db.count": {"mode": "upsert", "on": "id", "schema": [{"name": "id", "type": "int"}]}},
            consumes=[{"table": "db.first", "where": "id > :least", "parameters": {"least": 0}}, "db.second"],
            consumer="c",
            retries=1,
            post_execute=dies_on_try(1),
        )
        def merge(batches, iceberg_step):
            rows = [batch.to_arrow() for batch in batches.values() if batch]
            return {"db.all": rows, "db.count": iceberg_step.read("db.lookup").to_arrow()}

        merge()
    run(dag)
    second.append([{"id": 2}])
    outcome = run(dag).xcom("merge")
    assert (judged(catalog.table("db.all")), judged(catalog.table("db.count"))) == ([1, 2], [100])
    assert {name: each["skipped"] for name, each in outcome["tables"].items()} == {"db.all": True, "db.count": True}
    assert all(
        name in catalog.table("db.count").snapshot().summary["orchestrate.inputs"] for name in catalog.list_tables()[2:]
    )


def test_staged_tables_are_published_together_or_not_at_all(catalog):
    tables = [catalog.create_table(name, SCHEMA) for name in ("db.head", "db.lines")]
    rivals = [lambda: tables[1].append([{"id": 0}])]
    with new_dag() as dag:
        staged = [
            IcebergWriteOperator(
                task_id=table.name, table=table.name, python_callable=lambda: [{"id": 1}], mode="overwrite", branch="x"
            )
            for table in tables
        ]
        IcebergPublishOperator(
            task_id="publish",
            table=[table.name for table in tables],
            snapshot_id=[each.output["snapshot_id"] for each in staged],
            branch="x",
            drop_branch=True,
            pre_execute=lambda _: rivals and rivals.pop()(),
        )
    outcome = run(dag)
    assert (outcome.state, tables[0].snapshot(), judged(tables[1])) == ("failed", None, [0])
    assert outcome.clear().state == "success"
    assert [judged(table) for table in tables] == [[1], [1]]


def test_a_checkpoint_appends_page_after_page_within_a_data_interval(catalog):
    noon = pendulum.datetime(2026, 3, 1, 12)

    def page(iceberg_step):
        mark = iceberg_step.checkpoint("api")
        iceberg_step.consume(mark.advanced_to(number := (mark.value or 0) + 1))
        return [{"id": number, "at": noon}]

    for _ in range(2):
        with new_dag(
            schedule=CronDataIntervalTimetable("@daily", timezone="UTC"), start_date=noon.start_of("day")
        ) as dag:
            options = {"retries": 1, "post_execute": dies_on_try(1)}
            IcebergWriteOperator(task_id="t", table="db.t", time_column="at", python_callable=page, **options)
        assert run(dag, noon.add(days=1)).state == "success"
    assert judged(catalog.table("db.t"), "id") == [1, 2]


def test_an_undo_names_its_dag_when_the_run_id_is_shared(catalog):
    table = catalog.create_table("db.t", SCHEMA)
    for number, job in enumerate(["eu", "us"]):
        table.append([{"id": number}], run=Run("scheduled", orchestrator="airflow", job=job))
    with new_dag() as dag:
        vague = IcebergRollbackOperator(task_id="vague", table="db.t", run_id="scheduled")
        options = {"trigger_rule": "all_done", "retries": 1, "post_execute": dies_on_try(1)}
        vague >> IcebergRollbackOperator(task_id="named", table="db.t", run_id="scheduled", job="us", **options)
    outcome = run(dag)
    assert "job='us'" in outcome.error("vague", InvalidArgument)
    assert (outcome.states("named"), judged(table)) == (["success"], [0])


def test_a_repeated_task_says_so_last(catalog, monkeypatch):
    lines = []
    monkeypatch.setattr(IcebergWriteOperator, "log", logging.getLogger("check"), raising=False)
    monkeypatch.setattr(logging.getLogger("check"), "info", lambda text, *values: lines.append(text % values))
    with new_dag() as dag:
        options = {"retries": 1, "post_execute": dies_on_try(1)}
        IcebergWriteOperator(task_id="t", table="db.t", python_callable=lambda: [{"id": 1}], **options)
    run(dag)
    assert lines[-1].startswith("db.t: skipped, since it was already written")


def test_an_option_that_would_be_ignored_is_refused_when_the_dag_is_parsed():
    for options in ({"reads": "partitions"}, {"other_tables": {"db.u": {"branch": "x"}}}):
        with new_dag(), pytest.raises(InvalidArgument):
            IcebergWriteOperator(task_id="t", table="db.t", python_callable=list, **options)
