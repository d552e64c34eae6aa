"""The tests of PostgreSQL that depend on the driver, with psycopg2; and the slow ones."""

import subprocess
import sys

import pytest

from iceberg_orchestrate import Query
from tests.engines.databases.following import made
from tests.engines.databases.test_postgres import (  # noqa: F401
    database,
    test_a_failure_amid_the_rows_writes_nothing,
    test_a_table_made_from_pythons_values_keeps_loading,
    test_cursors_of_many_types_are_compared_by_the_database,
    test_every_type_is_kept,
    test_the_users_text_stays_text,
    without_adbc,
)
from tests.support import duckdb_query, rows

LOAD = """
import sys
from iceberg_orchestrate import Query, load_catalog
if sys.argv[2] != "adbc":
    sys.modules["adbc_driver_postgresql.dbapi"] = None
sql = "SELECT n AS id, repeat('x', 1000) AS pad FROM generate_series(1, 2000000) n"
load_catalog().load_table("db.t").append(Query(sys.argv[1], sql, cursor="id", continues=sys.argv[3], chunk_rows=10000))
print(*[line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")])
"""


@pytest.fixture
def url(postgres, database, monkeypatch):  # noqa: F811
    without_adbc(monkeypatch)
    return postgres.replace("postgresql:", "postgresql+psycopg2:")


def test_a_million_ties(catalog, database, postgres):  # noqa: F811
    database.execute("CREATE TABLE t AS SELECT n % 400000 AS id, 1 AS at FROM generate_series(1, 1000000) n")
    query = Query(postgres, "SELECT * FROM t", cursor="at")
    table = made(catalog, query)
    database.execute("INSERT INTO t VALUES (7, 1), (-1, 1)")
    assert table.append(query).added_rows == 2
    assert table.append(query).snapshot_id is None
    counts = "SELECT id, count(*) FROM t GROUP BY id"
    assert rows(duckdb_query(table, counts)) == sorted(database.execute(counts))


@pytest.mark.parametrize("driver", ["adbc", "psycopg"])
def test_two_gigabytes_are_streamed(catalog, postgres, driver):
    table = made(catalog, Query(postgres, "SELECT 0 AS id, '' AS pad", cursor="id"))
    table.set_properties({"orchestrate.write.memory-bytes": 32 << 20, "write.parquet.row-group-size-bytes": 16 << 20})
    with pytest.raises(ValueError, match="continues") as refusal:
        table.append(Query(postgres, "SELECT 1 AS id", cursor="id"))
    command = [sys.executable, "-c", LOAD, postgres, driver, refusal.value.remedy.settings[1].value]
    assert int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) < 512 << 10, "KiB"
    assert rows(duckdb_query(table, "SELECT count(DISTINCT id), count(*) FROM t")) == [(2_000_001, 2_000_001)]
