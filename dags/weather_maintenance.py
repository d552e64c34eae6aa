"""Every night, compact and expire each table in the namespace `weather`. Airflow's workers share the compaction."""

from nycflights import ensure_hourly

from iceberg_orchestrate import MaintenancePolicy
from iceberg_orchestrate.airflow import maintenance_dag

dag = maintenance_dag(
    "weather",
    dag_id="weather_maintenance",
    schedule="0 3 * * *",
    policy=MaintenancePolicy(min_input_files=2),
    is_paused_upon_creation=True,  # so that the other DAGs' small files and history can be looked at first
    doc_md=__doc__,
    tags=["iceberg"],
)
with dag:
    ensure_hourly() >> dag.get_task("list_tables")
