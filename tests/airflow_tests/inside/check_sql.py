"""Tables that are declared in SQL."""

import pendulum
import pyarrow as pa
import pytest

from iceberg_orchestrate import AuditFailed, ConfigurationError, InvalidArgument
from iceberg_orchestrate.airflow import (
    IcebergPublishOperator,
    IcebergSQLOperator,
    iceberg_asset,
    sql_schedule,
    sql_tasks,
)
from iceberg_orchestrate.airflow.compat import AIRFLOW_3
from tests.airflow_tests.inside.harness import dies_on_try, judged, new_dag, run

TOTALS = "select region, sum(amount)::bigint as total from db.orders group by region"


@pytest.fixture
def orders(catalog):
    table = catalog.create_table(
        "db.orders", pa.schema({"region": pa.string(), "amount": pa.int64(), "day": pa.date32()})
    )
    table.append([{"region": "north", "amount": 1, "day": pendulum.date(2026, 3, 1)}])
    return table


def uris(assets):
    return [asset.uri.rpartition("/")[2] for asset in assets]


def test_an_unchanged_table_emits_no_event_and_holds_up_no_later_task(catalog, orders, tmp_path):
    names = catalog.create_table("db.names", pa.schema({"region": pa.string(), "name": pa.string()}))
    names.append([{"region": "north", "name": "N"}])
    (tmp_path / "regions.sql").write_text("select distinct region from db.orders")
    (tmp_path / "named.sql").write_text("select name from mart.regions join db.names using (region)")
    with new_dag() as dag:
        tasks = sql_tasks(tmp_path, namespace="mart")
    last = tasks["mart.named"]
    assert last.upstream_task_ids == {"mart.regions"}
    assert (uris(last.inlets), uris(last.outlets)) == (["db.names", "mart.regions"], ["mart.named"])

    def announced():
        outcome = run(dag)
        assert [outcome.states(name) for name in tasks] == [["success"]] * 2
        tables = sorted(event["table"] for event in outcome.events())
        assert tables == sorted(name for name in tasks if outcome.xcom(name)["changed"])
        return tables

    assert announced() == ["mart.named", "mart.regions"]
    assert announced() == []
    orders.append([{"region": "north", "amount": 2}])
    names.append([{"region": "north", "name": "Nord"}])
    assert announced() == ["mart.named"]
    assert judged(catalog.table("mart.named")) == ["N", "Nord"]


def test_a_retry_reports_the_commit_of_the_try_that_died_and_a_clear_refreshes_again(catalog, orders):
    with new_dag() as dag:
        IcebergSQLOperator(
            task_id="t", table="db.t", sql="select amount from db.orders", retries=1, post_execute=dies_on_try(1)
        )
    outcome = run(dag)
    assert [event["added_rows"] for event in outcome.events()] == [1]
    orders.append([{"region": "north", "amount": 2}])
    assert outcome.clear().xcom("t")["strategy"] == "incremental"
    assert (judged(catalog.table("db.t")), len(outcome.events())) == ([1, 2], 2)


def test_a_clear_announces_the_commit_of_a_task_that_had_failed_for_good(orders):
    with new_dag() as dag:
        IcebergSQLOperator(task_id="t", table="db.t", sql=TOTALS, post_execute=dies_on_try(1))
    outcome = run(dag)
    assert (outcome.states("t"), outcome.events()) == (["failed"], [])
    assert [event["strategy"] for event in outcome.clear().events()] == ["unchanged"]


def test_a_staged_refresh_is_published_also_if_nothing_was_new(catalog, orders):
    with new_dag() as dag:
        staged = IcebergSQLOperator(task_id="t", table="db.t", sql=TOTALS, branch="stage")
        checked = staged.output["snapshot_id"]
        IcebergPublishOperator(task_id="p", table="db.t", branch="stage", snapshot_id=checked, drop_branch=True)
    assert [run(dag).state for _ in range(2)] == ["success"] * 2
    orders.append([{"region": "north", "amount": 2}])
    assert (run(dag).state, judged(catalog.table("db.t"))) == ("success", [("north", 3)])


def test_parameters_are_rendered_and_bound(catalog, orders):
    text = "x' or true --.sql"
    with new_dag(params={"region": text}) as dag:
        IcebergSQLOperator(
            task_id="t",
            table="db.t",
            sql="select $region as asked, amount from db.orders where day = $day and region <> $region",
            parameters={"region": "{{ params.region }}", "day": "{{ ds }}"},
        )
    with pytest.raises(InvalidArgument, match="not filled in"):
        IcebergSQLOperator(task_id="u", table="db.u", sql="from db.orders where region = '{{ ds }}'")
    assert run(dag, pendulum.datetime(2026, 3, 1)).state == "success"
    assert judged(catalog.table("db.t")) == [(text, 1)]


def test_an_audit_and_mapped_instances_of_one_table_stop_the_write(catalog, orders):
    with new_dag() as dag:
        IcebergSQLOperator(task_id="audited", table="db.t", sql=TOTALS, audit=lambda rows: rows.count() > 1)
        IcebergSQLOperator.partial(task_id="mapped", table="db.t", sql=TOTALS).expand(parameters=[{"a": 1}])
    outcome = run(dag)
    assert outcome.error("audited", AuditFailed)
    assert "its own table=" in outcome.error("mapped", InvalidArgument)
    assert catalog.table("db.t").scan().count() == 0


def test_a_schedule_has_any_source_that_the_folder_does_not_make(tmp_path):
    (folder := tmp_path / "mart").mkdir()
    (folder / "totals.sql").write_text(TOTALS)
    (folder / "named.sql").write_text("from mart.totals join db.names using (region)")
    schedule = sql_schedule(folder)
    assert type(schedule).__name__.endswith("Any")
    assert uris(schedule.objects) == ["db.names", "db.orders"]
    assert sql_schedule(folder / "totals.sql") == sql_schedule(TOTALS) == iceberg_asset("db.orders", watch=AIRFLOW_3)
    assert uris(sql_schedule("from DB.Orders").objects) == ["DB.Orders", "db.orders"]

    beside = {"sql_schedule": sql_schedule}
    exec(compile("found = sql_schedule('mart')", tmp_path / "dag.py", "exec"), beside)
    assert uris(beside["found"].objects) == uris(schedule.objects)

    with new_dag(template_searchpath=[str(folder)]):
        assert IcebergSQLOperator(task_id="t", table="db.t", sql="totals.sql").sql == TOTALS
        with pytest.raises(InvalidArgument, match="source_branch"):
            sql_tasks(folder, branch="audit")
        (folder / "totals.sql").write_text("from mart.named")
        with pytest.raises(ConfigurationError, match="cycle"):
            sql_tasks(folder)


def test_openlineage_gets_the_sources_and_their_columns(catalog, orders):
    from airflow.providers.openlineage.extractors import ExtractorManager
    from openlineage.client.serde import Serde

    found = []

    def extract(context, result=None):
        extractor = ExtractorManager().get_extractor_class(context["ti"].task)(context["ti"].task)
        found.append(extractor.extract_on_complete(context["ti"]))

    with new_dag() as dag:
        IcebergSQLOperator(task_id="t", table="db.t", sql=TOTALS, post_execute=extract)
    run(dag)

    (output,), (read,) = (map(Serde.to_dict, side) for side in (found[0].outputs, found[0].inputs))
    assert read["facets"]["version"]["datasetVersion"] == str(orders.snapshot().id)
    (source,) = output["facets"]["columnLineage"]["fields"]["total"]["inputFields"]
    assert (source["name"], source["field"]) == (read["name"], "amount")
    assert found[0].job_facets["sql"].query == TOTALS
