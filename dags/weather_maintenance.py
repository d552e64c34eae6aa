"""Every night, compact and expire each table in the namespace `weather`. Airflow's workers share the compaction."""

from iceberg_orchestrate import MaintenancePolicy
from iceberg_orchestrate.airflow import maintenance_dag

dag = maintenance_dag(
    "weather",
    dag_id="weather_maintenance",
    schedule="0 3 * * *",
    policy=MaintenancePolicy(min_input_files=2),
    is_paused_upon_creation=True,  # the namespace exists only once another DAG has written to it
    doc_md=__doc__,
    tags=["iceberg"],
)
