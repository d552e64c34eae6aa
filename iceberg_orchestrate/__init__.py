"""Exactly-once Apache Iceberg tables for Dagster and Airflow.

Start with `load_catalog`, which gives a `Catalog`, whose tables are each a `Table`. The examples in this package use
the `catalog` and the table `orders` that the example of `Table` makes.

Names that need Arrow are imported on first use, so that parsing a DAG or asking for --help stays fast.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .errors import (
    AlreadyExists,
    AlreadyWritten,
    AuditFailed,
    CatalogError,
    CommitConflict,
    CommitUnknown,
    ConfigurationError,
    ConsumerGap,
    CorruptFile,
    HistoryExpired,
    IcebergError,
    InvalidArgument,
    InvalidFilter,
    InvalidRows,
    MissingExtra,
    MissingFile,
    NamespaceNotEmpty,
    NoMatchingFiles,
    NoSuchNamespace,
    NoSuchSnapshot,
    NoSuchTable,
    NotAppendOnly,
    QueryFailed,
    Remedy,
    SchemaMismatch,
    Setting,
    StorageError,
    UnknownColumn,
    UnreadableFile,
    UnsafeOperation,
    UnsupportedFeature,
)
from .lazy import lazy_names
from .version import __version__

if TYPE_CHECKING:
    from .api.catalog import Catalog, load_catalog, open_table
    from .api.table import Table
    from .api.transaction import CatalogTransaction, Transaction
    from .consume.checkpoint import Checkpoint
    from .consume.consumer import Batch, Consumer
    from .consume.watcher import Poll, TableEvent, Watcher
    from .ingest.debezium import unwrap_debezium
    from .ingest.new_files import NewFiles
    from .ingest.query import Query
    from .inspect.tables import Inspect
    from .maintenance.branches import BranchStatus
    from .maintenance.erasure_result import ErasureResult
    from .maintenance.health import ConsumerLag, Finding, Health
    from .maintenance.policy import MaintenancePolicy
    from .maintenance.results import Figures, MaintenanceResult
    from .maintenance.upkeep import MaintenanceReport
    from .run import Run
    from .scan.changes import Changes
    from .scan.rows import Rows
    from .scan.table_scan import PlannedFile, Scan
    from .spec.expressions import ColumnRef, Expression, col
    from .spec.filter_parser import parse_filter
    from .spec.metadata import Snapshot
    from .sql.result import RefreshResult
    from .steps.context import StepContext
    from .write.results import WriteResult

_MODULES = {
    "Batch": "consume.consumer",
    "BranchStatus": "maintenance.branches",
    "Catalog": "api.catalog",
    "CatalogTransaction": "api.transaction",
    "Checkpoint": "consume.checkpoint",
    "StepContext": "steps.context",
    "Changes": "scan.changes",
    "ColumnRef": "spec.expressions",
    "Consumer": "consume.consumer",
    "ConsumerLag": "maintenance.health",
    "ErasureResult": "maintenance.erasure_result",
    "Expression": "spec.expressions",
    "Figures": "maintenance.results",
    "Finding": "maintenance.health",
    "Health": "maintenance.health",
    "Inspect": "inspect.tables",
    "MaintenancePolicy": "maintenance.policy",
    "MaintenanceReport": "maintenance.upkeep",
    "MaintenanceResult": "maintenance.results",
    "NewFiles": "ingest.new_files",
    "PlannedFile": "scan.table_scan",
    "Poll": "consume.watcher",
    "RefreshResult": "sql.result",
    "Query": "ingest.query",
    "Rows": "scan.rows",
    "Run": "run",
    "Scan": "scan.table_scan",
    "Snapshot": "spec.metadata",
    "Table": "api.table",
    "TableEvent": "consume.watcher",
    "Transaction": "api.transaction",
    "Watcher": "consume.watcher",
    "WriteResult": "write.results",
    "col": "spec.expressions",
    "load_catalog": "api.catalog",
    "open_table": "api.catalog",
    "parse_filter": "spec.filter_parser",
    "unwrap_debezium": "ingest.debezium",
}

__all__ = [
    "AlreadyExists",
    "AlreadyWritten",
    "AuditFailed",
    "Batch",
    "BranchStatus",
    "Catalog",
    "CatalogError",
    "CatalogTransaction",
    "Changes",
    "Checkpoint",
    "ColumnRef",
    "CommitConflict",
    "CommitUnknown",
    "ConfigurationError",
    "Consumer",
    "ConsumerGap",
    "ConsumerLag",
    "CorruptFile",
    "ErasureResult",
    "Expression",
    "Figures",
    "Finding",
    "Health",
    "HistoryExpired",
    "IcebergError",
    "Inspect",
    "InvalidArgument",
    "InvalidFilter",
    "InvalidRows",
    "MaintenancePolicy",
    "MaintenanceReport",
    "MaintenanceResult",
    "MissingExtra",
    "MissingFile",
    "NamespaceNotEmpty",
    "NewFiles",
    "NoMatchingFiles",
    "NoSuchNamespace",
    "NoSuchSnapshot",
    "NoSuchTable",
    "NotAppendOnly",
    "PlannedFile",
    "Poll",
    "Query",
    "QueryFailed",
    "RefreshResult",
    "Remedy",
    "Rows",
    "Run",
    "Scan",
    "SchemaMismatch",
    "Setting",
    "Snapshot",
    "StepContext",
    "StorageError",
    "Table",
    "TableEvent",
    "Transaction",
    "UnknownColumn",
    "UnreadableFile",
    "UnsafeOperation",
    "UnsupportedFeature",
    "Watcher",
    "WriteResult",
    "__version__",
    "col",
    "load_catalog",
    "open_table",
    "parse_filter",
    "unwrap_debezium",
]


__getattr__ = lazy_names(__name__, _MODULES)


def __dir__() -> list[str]:
    return sorted(__all__)
