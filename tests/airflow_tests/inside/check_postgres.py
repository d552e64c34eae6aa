"""PostgreSQL as source and as catalog. The caller starts the server, and gives its URI as the connection `postgres`."""

import asyncio
import os
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import sqlalchemy as sa

from iceberg_orchestrate.airflow import IcebergWriteOperator, iceberg_catalog
from iceberg_orchestrate.airflow.polling import Poller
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


def test_two_hundred_polled_tables_hold_a_handful_of_connections(connection, tmp_path):
    uri = "postgresql://" + os.environ["AIRFLOW_CONN_POSTGRES"].partition("://")[2]
    connection("lake", "iceberg", extra={"type": "sql", "uri": uri, "warehouse": f"file://{tmp_path}"})
    iceberg_catalog("lake").create_table("db.t0", pa.schema([("id", pa.int64())])).append([{"id": 1}])

    async def poll_all():
        pollers = [Poller("lake", f"db.t{number}", 30) for number in range(200)]
        polls = await asyncio.gather(*(each.poll(lambda table: table.watcher().poll()) for each in pollers))
        assert [bool(poll.event) for poll in polls] == [True] + [False] * 199
        with sa.create_engine(uri).connect() as database:
            clients = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"
            return database.execute(sa.text(clients)).scalar()

    assert asyncio.run(poll_all()) <= 8, "the pollers' five, this one, and two of earlier clients"
