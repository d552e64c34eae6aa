"""Exactly-once Apache Iceberg tables for Dagster and Airflow.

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
    SchemaMismatch,
    StorageError,
    UnknownColumn,
    UnreadableFile,
    UnsafeOperation,
    UnsupportedFeature,
)
from .lazy import lazy_names
from .version import __version__

if TYPE_CHECKING:
    from .catalogs import Catalog, load_catalog, open_table
    from .consume.consumer import Batch
    from .maintenance.policy import MaintenancePolicy
    from .scan.table_scan import Scan
    from .spec.expressions import Expression, col
    from .spec.filter_parser import parse_filter
    from .spec.run import Run
    from .table import Table
    from .write.results import WriteResult

_MODULES = {
    "Batch": "consume.consumer",
    "Catalog": "catalogs",
    "Expression": "spec.expressions",
    "MaintenancePolicy": "maintenance.policy",
    "Run": "spec.run",
    "Scan": "scan.table_scan",
    "Table": "table",
    "WriteResult": "write.results",
    "col": "spec.expressions",
    "load_catalog": "catalogs",
    "open_table": "catalogs",
    "parse_filter": "spec.filter_parser",
}

__all__ = [
    "AlreadyExists",
    "AlreadyWritten",
    "AuditFailed",
    "Batch",
    "Catalog",
    "CatalogError",
    "CommitConflict",
    "CommitUnknown",
    "ConfigurationError",
    "ConsumerGap",
    "CorruptFile",
    "Expression",
    "HistoryExpired",
    "IcebergError",
    "InvalidArgument",
    "InvalidFilter",
    "InvalidRows",
    "MaintenancePolicy",
    "MissingExtra",
    "MissingFile",
    "NamespaceNotEmpty",
    "NoMatchingFiles",
    "NoSuchNamespace",
    "NoSuchSnapshot",
    "NoSuchTable",
    "NotAppendOnly",
    "Run",
    "Scan",
    "SchemaMismatch",
    "StorageError",
    "Table",
    "UnknownColumn",
    "UnreadableFile",
    "UnsafeOperation",
    "UnsupportedFeature",
    "WriteResult",
    "__version__",
    "col",
    "load_catalog",
    "open_table",
    "parse_filter",
]


__getattr__ = lazy_names(__name__, _MODULES)


def __dir__() -> list[str]:
    return sorted(__all__)
