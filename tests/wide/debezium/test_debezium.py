"""Real Debezium reads a real PostgreSQL, and its messages end in an Iceberg table equal to the database's."""

import contextlib
import json
import subprocess
import time

import psycopg
import pyarrow as pa
import pytest

from iceberg_orchestrate import UnsupportedFeature
from iceberg_orchestrate.ingest.debezium import unwrap_debezium
from iceberg_orchestrate.spec.arrow_versions import UUID
from tests.engines import servers
from tests.engines.catalogs.orders import MERGE, SCHEMA, SETTINGS, assert_mirrors, create_orders, writers
from tests.support import pyiceberg_rows, rows

HOME = servers.ENGINES / "debezium"
WITHOUT_SCHEMAS = {
    "converter.schemas.enable": "false",
    "decimal.handling.mode": "string",
    "time.precision.mode": "isostring",
}
# Each column's type in PostgreSQL and in Iceberg, and a value.
PLAIN = {
    "flag": ("boolean", pa.bool_(), "true"),
    "ratio": ("real", pa.float32(), "0.25"),
    "measure": ("float8", pa.float64(), "0.1"),
    "price": ("numeric(38, 10)", pa.decimal128(38, 10), "-1234567890123456789012345678.0123456789"),
    "amount": ("numeric", pa.decimal128(20, 5), "-0.125"),
    "day": ("date", pa.date32(), "'1969-07-20'"),
    "hour": ("time", pa.time64("us"), "'23:59:59.999999'"),
    "coarse": ("timestamp(3)", pa.timestamp("us"), "'1969-07-20 20:17:40.123'"),
    "fine": ("timestamp", pa.timestamp("us"), "'2026-03-01 01:02:03.456789'"),
    "zoned": ("timestamptz", pa.timestamp("us", "UTC"), "'2026-03-01 01:02:03.456789+05:30'"),
}
ENCODED = {"token": ("uuid", UUID, "gen_random_uuid()"), "endless": ("float8", pa.float64(), "'-Infinity'")}
LARGE = {
    "doc": ("text", pa.string(), "repeat('é', 3000)"),
    "words": ("text[]", pa.list_(pa.string()), "array[repeat('a', 3000), NULL]"),
    "numbers": ("int[]", pa.list_(pa.int32()), "array_fill(7, array[1500])"),
    "longs": ("bigint[]", pa.list_(pa.int64()), "array_fill(7, array[1500])"),
}
LARGE_ENCODED = {
    "blob": ("bytea", pa.binary(), "decode(repeat('ff00', 3000), 'hex')"),
    "blobs": ("bytea[]", pa.list_(pa.binary()), "array[decode(repeat('ff00', 3000), 'hex')]"),
    "tokens": ("uuid[]", pa.list_(UUID), "array_fill(gen_random_uuid(), array[500])"),
}


@pytest.fixture
def uri():
    with servers.postgres(*SETTINGS) as uri:
        yield uri


@pytest.fixture
def database(uri):
    with psycopg.connect(uri, autocommit=True) as database:
        yield database


@contextlib.contextmanager
def debezium(database, folder, settings):
    """Yields once the snapshot is out. When the block ends, the list holds every message."""
    settings = {
        "name": "feed",
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "offset.storage": "org.apache.kafka.connect.storage.MemoryOffsetBackingStore",
        "database.hostname": "127.0.0.1",
        "database.port": database.info.port,
        "database.user": "postgres",
        "database.dbname": "postgres",
        "topic.prefix": "shop",
        "plugin.name": "pgoutput",
        "provide.transaction.metadata": "true",
        "heartbeat.interval.ms": 200,
        "skipped.operations": "none",
        "converter.replace.null.with.default": "false",
    } | settings
    properties, output, log = folder / "connector.properties", folder / "events", folder / "log"
    properties.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    output.touch()

    def wait_for(text):
        deadline = time.monotonic() + 120
        while text not in output.read_bytes():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.2)

    command = ["java", "-Xmx512m", "-cp", f"{HOME}:{HOME}/jars/*", "Capture", properties, output]
    with log.open("wb") as errors, subprocess.Popen(command, stdin=subprocess.PIPE, stderr=errors) as process:
        messages = []
        wait_for(b'"snapshot":"last"')
        yield messages
        database.execute("SELECT pg_logical_emit_message(true, 'the end', '')")
        wait_for(b'"prefix":"the end"')
    messages += output.read_bytes().splitlines()


@pytest.mark.parametrize(("identity", "order"), [("DEFAULT", iter), ("FULL", reversed)])
def test_writers_that_run_during_the_snapshot_and_after(catalog, uri, database, tmp_path, identity, order):
    create_orders(database, identity)
    with contextlib.ExitStack() as capturing, writers(uri, identity, lead=100_000) as wait_for:
        messages = capturing.enter_context(debezium(database, tmp_path, {}))
        wait_for(1000)
    assert {row["_op"] for row in unwrap_debezium(messages)} == set("rcud")
    positions = [row["_lsn"] for row in unwrap_debezium(messages)]
    assert positions == sorted(positions)

    table, size = catalog.create_table("db.orders", SCHEMA), len(messages) // 10
    for start in order(range(0, len(messages), size)):
        table.merge(unwrap_debezium(messages[start : start + size]), **MERGE)
    assert_mirrors(table, database)


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        (PLAIN | ENCODED | LARGE | LARGE_ENCODED, {}),
        (PLAIN | ENCODED | LARGE | LARGE_ENCODED, {"unavailable.value.placeholder": "hex:6e2f61"}),
        (PLAIN | LARGE, {"time.precision.mode": "isostring"}),
        ({"flag": PLAIN["flag"], "measure": PLAIN["measure"]} | LARGE, WITHOUT_SCHEMAS),
    ],
    ids=["defaults", "own placeholder", "times as text", "without schemas"],
)
def test_types_fillers_and_placeholders(catalog, database, tmp_path, columns, settings):
    definitions = ", ".join(f"{name} {kind} NOT NULL" for name, (kind, _, _) in columns.items())
    database.execute(f"CREATE TABLE t (id int PRIMARY KEY, note text DEFAULT 'none', {definitions})")
    for name in columns.keys() & (LARGE | LARGE_ENCODED):
        database.execute(f"ALTER TABLE t ALTER {name} SET STORAGE EXTERNAL")
    values = ", ".join(value for _, _, value in columns.values())
    database.execute(f"INSERT INTO t VALUES (1, 'read', {values}), (2, 'read', {values})")
    with debezium(database, tmp_path, settings) as messages:
        database.execute(f"INSERT INTO t VALUES (3, NULL, {values}), (4, 'created', {values})")
        database.execute("UPDATE t SET note = 'updated' WHERE id IN (1, 4); DELETE FROM t WHERE id = 2")
    options = {"unavailable_value": settings.get("unavailable.value.placeholder", "__debezium_unavailable_value")}
    updates = [row for row in unwrap_debezium(messages, **options) if row["_op"] == "u"]
    assert [columns.keys() - row.keys() for row in updates] == [columns.keys() & (LARGE | LARGE_ENCODED)] * 2

    schema = {"id": pa.int32(), "note": pa.string()} | {name: kind for name, (_, kind, _) in columns.items()}
    expected = database.execute("SELECT * FROM t ORDER BY id").fetchall()
    for name, batches in {"at_once": [messages], "one_by_one": [[message] for message in messages]}.items():
        table = catalog.create_table(f"db.{name}", pa.schema(schema | {"_lsn": pa.string()}))
        for batch in batches:
            table.merge(unwrap_debezium(batch, **options), **MERGE)
        assert rows(pyiceberg_rows(table), *schema) == expected


def test_without_schemas_other_types_come_as_text(database, tmp_path):
    database.execute("CREATE TABLE t (id int PRIMARY KEY, price numeric(9, 2), day date, at timestamp, blob bytea)")
    database.execute("INSERT INTO t VALUES (1, 1.5, '2026-03-01', '2026-03-01 01:02:03.5', 'abc')")
    with debezium(database, tmp_path, WITHOUT_SCHEMAS) as messages:
        pass
    (row,) = unwrap_debezium(messages)
    assert list(row.values())[:5] == [1, "1.50", "2026-03-01Z", "2026-03-01T01:02:03.5Z", "YWJj"]


def test_an_incremental_snapshot_sorts_among_the_changes(database, tmp_path):
    database.execute("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0)")
    database.execute("CREATE TABLE signals (id varchar(42) PRIMARY KEY, type varchar(32), data varchar(2048))")
    settings = {"signal.data.collection": "public.signals", "converter.schemas.enable": "false"}
    with debezium(database, tmp_path, settings) as messages:
        database.execute("UPDATE t SET n = 1")
        request = json.dumps({"data-collections": ["public.t"]})
        database.execute("INSERT INTO signals VALUES ('1', 'execute-snapshot', %s)", [request])
        deadline = time.monotonic() + 120
        while b'"snapshot":"incremental"' not in (tmp_path / "events").read_bytes() and time.monotonic() < deadline:
            time.sleep(0.2)
        database.execute("UPDATE t SET n = 2")
    found = list(unwrap_debezium(message for message in messages if b'"table":"signals"' not in message))
    assert [(row["_op"], row["n"]) for row in found] == [("r", 0), ("u", 1), ("r", 1), ("u", 2)]
    assert [row["_lsn"] for row in found] == sorted({row["_lsn"] for row in found})


def test_a_truncate_is_refused(database, tmp_path):
    create_orders(database, "DEFAULT")
    with debezium(database, tmp_path, {}) as messages:
        database.execute("TRUNCATE orders")
    with pytest.raises(UnsupportedFeature, match="is a truncate"):
        list(unwrap_debezium(messages))
