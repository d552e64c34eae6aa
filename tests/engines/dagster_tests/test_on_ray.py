import dagster as dg

from iceberg_orchestrate import MaintenancePolicy
from iceberg_orchestrate.dagster import maintenance_definitions
from tests.dagster_tests.helpers import QUIET, ids, judged, run
from tests.engines.ray_tests.cluster import kill_flag, ray  # noqa: F401


def test_assets_and_maintenance_on_ray(catalog, ray):  # noqa: F811
    from ray.data import Dataset

    source = catalog.create_table("db.source", ids().schema)
    source.append(ids(1))
    source.append(ids(2))

    @dg.asset
    def doubled(source: Dataset):
        return source.map(lambda row: {"id": row["id"] * 2})

    run(dg.AssetSpec("source"), doubled)
    upkeep = maintenance_definitions("db.source", policy=MaintenancePolicy(min_input_files=2), run_on="ray")
    result = upkeep.resolve_job_def("iceberg_maintenance").execute_in_process(QUIET)

    assert judged(catalog, "db.doubled") == [2, 4]
    assert not [event for event in result.get_step_success_events() if event.step_key.startswith("compact")]
    assert (len(source.scan().plan_files()), judged(catalog, "db.source")) == (1, [1, 2])
