"""A task that returns a PySpark DataFrame."""

from examples.spark_story import our_catalog, start_spark
from iceberg_orchestrate.airflow.compat import task
from tests.airflow_tests.inside.harness import dies_on_try, judged, new_dag, run
from tests.engines.spark.judging import written_by_spark


def test_spark_writes_a_returned_frame_once(tmp_path, connection):
    lake = our_catalog(tmp_path)
    properties = dict(lake._backend.properties)
    connection("lake", "iceberg", host=properties.pop("uri"), extra=properties)
    with start_spark(tmp_path) as spark, new_dag() as dag:

        @task.iceberg(table="db.t", iceberg_conn_id="lake", retries=1, post_execute=dies_on_try(1))
        def numbers():
            return spark.range(3)

        numbers()
        done = run(dag)
    table = lake.load_table("db.t")
    assert (done.xcom("numbers")["skipped"], judged(table)) == (True, [0, 1, 2])
    assert written_by_spark(table)
    summary = table.snapshot().summary
    assert [summary[f"orchestrate.{key}"] for key in ("run-id", "job", "step")] == [done.run_id, dag.dag_id, "numbers"]
