"""The Airflow provider. See docs/airflow.md.

Airflow imports this package while it is itself still being imported, to list its providers. So every name is imported
on first use, and the core only once a task runs.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..errors import import_extra
from ..lazy import lazy_names

import_extra("airflow", "airflow")

if TYPE_CHECKING:
    from .assets import iceberg_asset, new_files_asset
    from .connections import iceberg_catalog
    from .erasure import IcebergEraseOperator
    from .files_sensor import IcebergNewFilesSensor
    from .maintenance import (
        IcebergCompactOperator,
        IcebergExpireSnapshotsOperator,
        IcebergMaintenanceOperator,
        IcebergRemoveOrphanFilesOperator,
        IcebergRewriteManifestsOperator,
    )
    from .namespace_dag import maintenance_dag
    from .queries import IcebergSQLOperator, sql_schedule, sql_tasks
    from .refs import IcebergPublishOperator, IcebergRollbackOperator, IcebergTagOperator
    from .rows import IcebergDeleteOperator, IcebergExportOperator, IcebergUpdateOperator
    from .sensor import IcebergSnapshotSensor
    from .tables import (
        IcebergAlterTableOperator,
        IcebergCreateTableOperator,
        IcebergDropTableOperator,
        IcebergRenameTableOperator,
    )
    from .write import IcebergWriteOperator

_MODULES = {
    "IcebergAlterTableOperator": "tables",
    "IcebergCompactOperator": "maintenance",
    "IcebergCreateTableOperator": "tables",
    "IcebergDeleteOperator": "rows",
    "IcebergDropTableOperator": "tables",
    "IcebergEraseOperator": "erasure",
    "IcebergExpireSnapshotsOperator": "maintenance",
    "IcebergExportOperator": "rows",
    "IcebergMaintenanceOperator": "maintenance",
    "IcebergNewFilesSensor": "files_sensor",
    "IcebergPublishOperator": "refs",
    "IcebergRemoveOrphanFilesOperator": "maintenance",
    "IcebergRenameTableOperator": "tables",
    "IcebergRewriteManifestsOperator": "maintenance",
    "IcebergRollbackOperator": "refs",
    "IcebergSQLOperator": "queries",
    "IcebergSnapshotSensor": "sensor",
    "IcebergTagOperator": "refs",
    "IcebergUpdateOperator": "rows",
    "IcebergWriteOperator": "write",
    "iceberg_asset": "assets",
    "iceberg_catalog": "connections",
    "maintenance_dag": "namespace_dag",
    "new_files_asset": "assets",
    "sql_schedule": "queries",
    "sql_tasks": "queries",
}

__all__ = [
    "IcebergAlterTableOperator",
    "IcebergCompactOperator",
    "IcebergCreateTableOperator",
    "IcebergDeleteOperator",
    "IcebergDropTableOperator",
    "IcebergEraseOperator",
    "IcebergExpireSnapshotsOperator",
    "IcebergExportOperator",
    "IcebergMaintenanceOperator",
    "IcebergNewFilesSensor",
    "IcebergPublishOperator",
    "IcebergRemoveOrphanFilesOperator",
    "IcebergRenameTableOperator",
    "IcebergRewriteManifestsOperator",
    "IcebergRollbackOperator",
    "IcebergSQLOperator",
    "IcebergSnapshotSensor",
    "IcebergTagOperator",
    "IcebergUpdateOperator",
    "IcebergWriteOperator",
    "iceberg_asset",
    "iceberg_catalog",
    "maintenance_dag",
    "new_files_asset",
    "sql_schedule",
    "sql_tasks",
]


__getattr__ = lazy_names(__name__, _MODULES)


def __dir__() -> list[str]:
    return sorted(__all__)
