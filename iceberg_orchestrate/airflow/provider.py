"""The entry point by which Airflow finds this provider."""

from __future__ import annotations

from typing import Any


def get_provider_info() -> dict[str, Any]:
    # No connection type: "iceberg" belongs to Airflow's own Iceberg provider, and we read the same connections.
    return {
        "package-name": "iceberg-orchestrate",
        "name": "Iceberg Orchestrate",
        "description": "Exactly-once writes, sensors, asset scheduling and maintenance for Apache Iceberg tables",
        "task-decorators": [{"name": "iceberg", "class-name": f"{__package__}.decorator.iceberg_task"}],
    }
