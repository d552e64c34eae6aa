"""Tasks that hand their work to a real Ray cluster."""

from iceberg_orchestrate import MaintenancePolicy
from iceberg_orchestrate.airflow import IcebergCompactOperator, IcebergMaintenanceOperator
from iceberg_orchestrate.airflow.compat import task
from tests.airflow_tests.inside.check_upkeep import fragmented
from tests.airflow_tests.inside.harness import dies_on_try, judged, new_dag, run
from tests.engines.ray_tests.cluster import kill_flag, ray  # noqa: F401
from tests.support import snapshots_of


def test_workers_write_a_returned_dataset_once(catalog, ray, kill_flag):  # noqa: F811
    with new_dag() as dag:

        @task.iceberg(table="db.t", retries=1, post_execute=dies_on_try(1))
        def numbers():
            return ray.data.range(5)

        numbers()
    kill_flag.touch()
    done = run(dag)
    table = catalog.load_table("db.t")
    assert not kill_flag.exists(), "no worker wrote a file"
    assert (done.xcom("numbers")["skipped"], judged(table)) == (True, [0, 1, 2, 3, 4])
    assert [snapshot.summary["orchestrate.run-id"] for snapshot in snapshots_of(table)] == [done.run_id]


def test_one_option_moves_compaction_to_the_workers(catalog, ray, kill_flag):  # noqa: F811
    policy = MaintenancePolicy(min_input_files=2)
    for name, operator, options in (
        ("db.compacted", IcebergCompactOperator, {}),
        ("db.maintained", IcebergMaintenanceOperator, {"policy": policy}),
    ):
        table = fragmented(catalog, name)
        with new_dag() as dag:
            operator(task_id="upkeep", table=name, run_on="ray", **options)
        kill_flag.touch()
        done = run(dag)
        assert not kill_flag.exists(), "no worker wrote a file"
        assert (len(table.scan().plan_files()), judged(table, "id")) == (2, [1, 1, 2, 2])
        assert table.snapshot().summary["orchestrate.run-id"] == done.run_id
