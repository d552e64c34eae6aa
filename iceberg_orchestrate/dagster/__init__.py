"""Dagster assets as Iceberg tables: an IO manager, sensors, checks and maintenance."""

from ..errors import import_extra

import_extra("dagster", "dagster")

from .audits import audit_check  # noqa: E402
from .component import IcebergComponent  # noqa: E402
from .erasure import erasure_job  # noqa: E402
from .io_manager import IcebergIOManager  # noqa: E402
from .maintenance import maintenance_definitions  # noqa: E402
from .new_files import new_files_sensor  # noqa: E402
from .observation import observable_tables  # noqa: E402
from .resources import IcebergCatalogResource  # noqa: E402
from .sensor import snapshot_sensor  # noqa: E402
from .sql_assets import sql_asset, sql_assets  # noqa: E402
from .steps import iceberg_step  # noqa: E402
from .together import published_together  # noqa: E402

__all__ = [
    "IcebergCatalogResource",
    "IcebergComponent",
    "IcebergIOManager",
    "audit_check",
    "erasure_job",
    "iceberg_step",
    "maintenance_definitions",
    "new_files_sensor",
    "observable_tables",
    "published_together",
    "snapshot_sensor",
    "sql_asset",
    "sql_assets",
]
