"""Other engines as judges, and small helpers that many tests share."""

import functools
import multiprocessing
import os
import re
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest

from iceberg_orchestrate.maintenance.reachability import every_file
from iceberg_orchestrate.spec.arrow_versions import ARROW
from iceberg_orchestrate.storage import manifest_reader
from iceberg_orchestrate.storage.cache import clear_caches
from iceberg_orchestrate.storage.locations import local_path

NOW = timedelta(0)  # as older_than: keep nothing for its age
ROOT = Path(__file__).parents[1]
FOREIGN_TABLES = ROOT.parent / "shared" / "foreign-tables"


def pyiceberg_catalog(catalog):
    """PyIceberg on the same database as one of our SQL catalogs."""
    from pyiceberg.catalog.sql import SqlCatalog

    properties = catalog._backend.properties
    return SqlCatalog(catalog.name, uri=properties["uri"], warehouse=properties["warehouse"])


def pyiceberg_table(table):
    from pyiceberg.table import StaticTable

    # Without the catalog's endpoint and FileIO, PyIceberg would ask AWS about a table in MinIO.
    properties = table._handle.backend.properties if hasattr(table, "_handle") else {}  # or just a local location
    store = {key: value for key, value in properties.items() if key.startswith(("s3.", "py-io"))}
    return StaticTable.from_metadata(table.metadata_location, store)


def pyiceberg_rows(table, **scan):
    return pyiceberg_table(table).scan(**scan).to_arrow()


@functools.cache
def duckdb_connection():
    import duckdb
    import duckdb_extensions

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name in ("avro", "httpfs", "iceberg"):
        duckdb_extensions.import_extension(name, con=connection)
        connection.execute(f"LOAD {name}")
    connection.execute("SET TimeZone = 'UTC'")
    return connection


def duckdb_query(table, sql="SELECT * FROM t"):
    """Run SQL in which `t` is the table."""
    query = f"WITH t AS (SELECT * FROM iceberg_scan(?)) {sql}"
    return pa.table(duckdb_connection().execute(query, [table.metadata_location]).arrow())


def rows(source, *columns):
    """The rows of a table, a scan or an Arrow table as sorted tuples; as plain values, if there is one column."""
    arrow = source.scan() if hasattr(source, "scan") else source
    arrow = arrow.to_arrow() if hasattr(arrow, "to_arrow") else arrow
    arrow = arrow.select(list(columns)) if columns else arrow
    found = sorted(zip(*(column.to_pylist() for column in arrow.columns), strict=True), key=_null_last)
    return [row[0] for row in found] if arrow.num_columns == 1 else found


def _null_last(row):
    return [(0, v) if isinstance(v, int | float) and v == v else (2 if v is None else 1, repr(v)) for v in row]


def metadata_of(table):
    return table._handle.load().metadata


def snapshots_of(table):
    return list(metadata_of(table).snapshots.values())


def snippets(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_snippets(page, count=None):
    """Run a page's Python blocks as one program, and return its names."""
    names = {"__name__": "manual"}
    for snippet in snippets(page)[:count]:
        exec(snippet, names)
    return names


def process_context():
    """Real processes that start at once, since the library is already imported in the server that forks them."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["iceberg_orchestrate.api.catalog", "iceberg_orchestrate.catalog.sql", "pandas", "pytest"]
    )
    return context


def files_on_disk(table, suffix=""):
    root = local_path(table.location)
    return {os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names if name.endswith(suffix)}


def unreferenced_files(table):
    return files_on_disk(table) - {local_path(location) for location in every_file(table._handle.load())}


def needs_arrow(version, for_what):
    """For tests/wide/old_libraries, which runs these tests on the versions that managed Airflow pins."""
    return pytest.mark.skipif(version > ARROW, reason=f"Arrow before {version} lacks {for_what}")


def manifests_as_columns():
    """While this is open, even the smallest manifest is read as those of large tables are."""
    clear_caches()
    return mock.patch.multiple(manifest_reader, COLUMNS_FROM_ENTRIES=1, COLUMNS_FROM_FILES=1)
