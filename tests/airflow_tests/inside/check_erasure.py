"""The erase operator."""

from airflow.models.renderedtifields import RenderedTaskInstanceFields
from airflow.utils.session import create_session

from iceberg_orchestrate import InvalidFilter, UnsafeOperation
from iceberg_orchestrate.airflow import IcebergEraseOperator
from tests.airflow_tests.inside.harness import judged, new_dag, run
from tests.core.test_erasure import EMAIL, SCHEMA, ZOE, people
from tests.core.warehouse_search import holding


def test_it_erases_and_airflow_shows_no_value(catalog, isolated_home):
    table = catalog.create_table("db.t", SCHEMA)
    table.append([*people("ann"), ZOE])
    table.create_tag("q1")
    subject = {"where": "email = :email", "parameters": {"email": "{{ dag_run.conf.email }}"}}
    with new_dag() as dag:
        [
            IcebergEraseOperator(task_id="held", table="db.t", **subject),
            IcebergEraseOperator(task_id="unquoted", table="db.t", where="email = {{ dag_run.conf.email }}"),
        ] >> IcebergEraseOperator(
            task_id="forced", namespace="db", force="{{ true }}", trigger_rule="all_done", **subject
        )
    outcome = run(dag, email=EMAIL)

    assert "the tag 'q1'" in outcome.error("held", UnsafeOperation)
    assert EMAIL not in outcome.error("unquoted", InvalidFilter)
    (result,) = outcome.xcom("forced")
    assert (result["table"], result["erased_rows"], result["complete"]) == ("db.t", 1, True)
    assert judged(table, "id") == ["ann"] and holding(isolated_home, EMAIL) == []
    with create_session() as session:
        fields = [row.rendered_fields for row in session.query(RenderedTaskInstanceFields).filter_by(dag_id=dag.dag_id)]
    assert fields and EMAIL not in repr([fields, result])
