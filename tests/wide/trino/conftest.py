"""Trino on loopback, which shares a PostgreSQL catalog with this library."""

import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pytest
import trino as client
from trino.exceptions import TrinoQueryError

from iceberg_orchestrate import load_catalog
from tests.engines import servers

pytest.register_assert_rewrite("tests.wide.jobs")

HOME = servers.ENGINES / "trino"


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    with servers.postgres() as database:
        catalog = load_catalog("lake", uri=database, warehouse=tmp_path_factory.mktemp("warehouse"))
        catalog.create_namespace("db")  # Trino does not create a SQL catalog's own tables
        yield catalog


@pytest.fixture(scope="module")
def trino(lake):
    """Runs a statement, and returns its rows as tuples."""
    [server] = servers._installed(HOME).glob("trino-server-*")
    port, ours = servers.free_port(), lake._backend.properties
    files = {
        "config": {
            "node.environment": "test",
            "node.bind-ip": "127.0.0.1",
            "node.internal-address": "127.0.0.1",
            "http-server.http.port": port,
            "discovery.uri": f"http://127.0.0.1:{port}",
            "plugin.dir": server / "plugin",
            "web-ui.enabled": "false",
        },
        "catalog/lake": {
            "connector.name": "iceberg",
            "fs.hadoop.enabled": "true",
            "iceberg.expire-snapshots.min-retention": "0s",
            "iceberg.remove-orphan-files.min-retention": "0s",
            "iceberg.catalog.type": "jdbc",
            "iceberg.jdbc-catalog.catalog-name": "lake",
            "iceberg.jdbc-catalog.driver-class": "org.postgresql.Driver",
            "iceberg.jdbc-catalog.connection-url": f"jdbc:postgresql://{ours['uri'].partition('@')[2]}",
            "iceberg.jdbc-catalog.connection-user": "postgres",
            "iceberg.jdbc-catalog.default-warehouse-dir": ours["warehouse"],
        },
    }
    with tempfile.TemporaryDirectory(prefix="trino-") as folder:
        Path(folder, "etc/catalog").mkdir(parents=True)
        for name, settings in files.items():
            Path(folder, f"etc/{name}.properties").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        java = [HOME / "jdk/bin/java", "-Xmx3g", "-XX:TieredStopAtLevel=1", "-Djdk.attach.allowAttachSelf=true"]
        command = [*java, "-Dconfig=etc/config.properties", "-cp", f"{server}/lib/*", "io.trino.server.TrinoServer"]
        with servers._running(command, folder, lambda: "SERVER STARTED" in Path(folder, "server.log").read_text()):
            connection = client.dbapi.connect(host="127.0.0.1", port=port, user="test", catalog="lake")

            def query(sql):
                return [tuple(row) for row in connection.cursor().execute(sql).fetchall()]

            lake.create_table("db.ready", pa.schema({"id": pa.int64()})).append([{"id": 1}])
            _wait_for_its_worker(query)
            yield query


def _wait_for_its_worker(query):
    """The server takes queries some seconds before it has found itself as a node that can run them."""
    for _ in range(120):
        try:
            query("SELECT id FROM db.ready")
            return
        except TrinoQueryError as error:
            if error.error_name != "NO_NODES_AVAILABLE":
                raise
            time.sleep(0.5)
    raise RuntimeError("Trino has found no node to run queries on.")
