"""Hive's metastore on Derby, from pyspark's jars, and a Spark that uses it."""

import socket
import subprocess
from pathlib import Path

import pyspark
import pytest

from examples.spark_story import start_spark
from iceberg_orchestrate import load_catalog
from tests.engines import servers

pytest.register_assert_rewrite("tests.wide.jobs")


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    """The properties of a catalog in a running metastore."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run these through tests/wide/hive/test_hive.py."
    folder, port = tmp_path_factory.mktemp("hive"), servers.free_port()
    java = ["java", "-Xmx1g", "-XX:TieredStopAtLevel=1", "-cp", f"{Path(pyspark.__file__).parent}/jars/*"]
    options = {
        "hive.metastore.schema.verification": "false",
        "hive.metastore.warehouse.dir": f"file://{folder}/warehouse",
        "hive.async.log.enabled": "false",  # it needs a jar that pyspark lacks
        # Hive compares columns by position, and so would refuse to drop one from the middle.
        "hive.metastore.disallow.incompatible.col.type.changes": "false",
        "datanucleus.schema.autoCreateAll": "true",
        "datanucleus.connectionPoolingType": "HikariCP",
    }
    java += [f"-D{key}={value}" for key, value in options.items()]
    subprocess.run([*java, Path(__file__).with_name("LockTables.java")], cwd=folder, check=True, timeout=120)

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with servers._running([*java, "org.apache.hadoop.hive.metastore.HiveMetaStore", "-p", str(port)], folder, listens):
        yield {"type": "hive", "uri": f"thrift://127.0.0.1:{port}", "hive.hive2-compatible": "true"}


@pytest.fixture(scope="session")
def lake(settings):
    catalog = load_catalog("lake", **settings)
    catalog.create_namespace("db")
    return catalog


@pytest.fixture(scope="session")
def spark(settings, tmp_path_factory):
    """Runs a statement, and returns its rows as tuples."""
    hive = {"spark.sql.catalog.lake.type": "hive", "spark.sql.catalog.lake.uri": settings["uri"]}
    with start_spark(tmp_path_factory.mktemp("spark"), hive) as session:
        yield lambda sql: [tuple(row) for row in session.sql(sql).collect()]
