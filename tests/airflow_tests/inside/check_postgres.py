"""A query from PostgreSQL. The caller starts the server, and gives its URI as the connection `postgres`."""

from datetime import UTC, datetime
from decimal import Decimal

from iceberg_orchestrate.airflow import IcebergWriteOperator
from tests.airflow_tests.inside.harness import new_dag, run
from tests.support import duckdb_query

# A cursor that is kept on the server shows in pg_cursors while its query runs.
QUERY = """
SELECT n, (n * n * 1.25)::numeric(12, 2) AS price, timestamptz '2026-03-01 12:00+02' AS at,
       (SELECT count(*) FROM pg_cursors) AS cursors
FROM generate_series(1, %(last)s::int) AS n
"""


def test_a_query_streams_from_the_server_and_keeps_its_types(catalog):
    with new_dag() as dag:
        IcebergWriteOperator(
            task_id="load",
            table="db.t",
            sql=QUERY,
            sql_conn_id="postgres",
            sql_parameters={"last": "{{ 1000 }}"},
            chunk_rows=7,
        )
    assert run(dag).state == "success"
    found = duckdb_query(catalog.load_table("db.t"), 'SELECT count(*), max(price), max("at"), min(cursors) FROM t')
    values = [column[0].as_py() for column in found.columns]
    assert values == [1000, Decimal("1250000.00"), datetime(2026, 3, 1, 10, tzinfo=UTC), 1]
