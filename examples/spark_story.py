"""Spark, DuckDB and this library take turns on one table, in one SQLite catalog.

`make test-engines` installs Spark and its jars. After that: python -m examples.spark_story
"""

import os
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
import duckdb_extensions
import pyarrow as pa
from pyspark.sql import SparkSession

from iceberg_orchestrate import Run, SchemaMismatch, load_catalog, open_table

JARS = Path(__file__).parents[1] / ".engines" / "spark"
REGIONS = ("east", "north", "west")


def our_catalog(folder):
    return load_catalog("lake", type="sql", uri=f"sqlite:///{folder}/catalog.db", warehouse=f"file://{folder}/tables")


def start_spark(folder, overrides=None):
    """A local Spark whose default catalog is the same file, under the same name, as `our_catalog(folder)`."""
    jars = sorted(map(str, JARS.glob("*.jar")))
    if not jars:
        raise FileNotFoundError(f"{JARS} holds no jars. Run tests/engines/spark/install.sh from the project root.")
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    os.environ["PYSPARK_PYTHON"] = sys.executable
    settings = {
        "spark.driver.extraClassPath": os.pathsep.join(jars),
        "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.lake.type": "jdbc",
        "spark.sql.catalog.lake.uri": f"jdbc:sqlite:{folder}/catalog.db",
        "spark.sql.catalog.lake.warehouse": f"file://{folder}/tables",
        "spark.sql.catalog.lake.cache-enabled": "false",  # or Spark sees others' commits up to 30 seconds late
        "spark.sql.defaultCatalog": "lake",
        "spark.sql.session.timeZone": "UTC",
        # The rest keeps a Spark for small data quick, quiet and on this machine.
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:ReservedCodeCacheSize=256m",
        "spark.driver.memory": "2g",
        "spark.log.level": "ERROR",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": f"{folder}/spark",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    return (
        SparkSession.builder.master("local[2]").appName("story").config(map=settings | (overrides or {})).getOrCreate()
    )


def load_days_with_spark(spark, first, last):
    """One order an hour, on these days of March 2026. An order's amount is its hour."""
    spark.range((first - 1) * 24, last * 24).selectExpr(
        "id",
        "timestampadd(HOUR, id, TIMESTAMP '2026-03-01') AS ts",
        "elt(id % 3 + 1, 'east', 'north', 'west') AS region",
        "id % 24 AS amount",
    ).writeTo("shop.orders").append()


def orders_of(day, zone):
    midnight = datetime(2026, 3, day, tzinfo=zone)
    return [
        {
            "id": (day - 1) * 24 + hour,
            "ts": midnight + timedelta(hours=hour),
            "region": REGIONS[hour % 3],
            "amount": hour,
        }
        for hour in range(24)
    ]


def sum_with_duckdb(table):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        for extension in ("avro", "iceberg"):
            duckdb_extensions.import_extension(extension, con=connection)
            connection.execute(f"LOAD {extension}")
        query = "SELECT region, sum(amount) FROM iceberg_scan(?) GROUP BY region ORDER BY region"
        return dict(connection.execute(query, [table.metadata_location]).fetchall())


def story(spark, catalog):
    """Each step, with what it showed."""
    spark.sql("CREATE NAMESPACE IF NOT EXISTS shop")
    spark.sql(
        "CREATE TABLE shop.orders (id bigint, ts timestamp, region string, amount bigint) "
        "USING iceberg PARTITIONED BY (days(ts))"
    )
    load_days_with_spark(spark, 1, 7)
    orders = catalog.load_table("shop.orders")
    yield "Spark loaded a week; we count", orders.scan().count()

    orders.append(orders_of(8, UTC), run=Run("2026-03-08", job="load-orders"))
    yield "We added a day; Spark counts", spark.table("shop.orders").count()

    try:
        orders.append(pa.Table.from_pylist(orders_of(9, zone=None)))
    except SchemaMismatch as refusal:
        yield "Timestamps without a zone are refused", str(refusal)

    yield "DuckDB sums by region", sum_with_duckdb(orders)

    pinned = orders.metadata_location
    load_days_with_spark(spark, 9, 9)
    yield "Spark added a day; the old metadata file still gives", open_table(pinned).scan().count()
    yield "and our handle gives", orders.scan().count()

    spark.sql("ALTER TABLE shop.orders RENAME COLUMN amount TO revenue")
    renamed = orders.scan("id IN (5, 175)", ["id", "revenue"]).to_arrow().sort_by("id")
    yield "Spark renamed a column; we read its old file and ours", renamed.to_pylist()

    spark.sql(
        "CREATE TABLE shop.daily USING iceberg AS "
        "SELECT date(ts) AS day, count(*) AS orders, sum(revenue) AS revenue FROM shop.orders GROUP BY day"
    )
    daily = catalog.load_table("shop.daily").scan().to_arrow().sort_by("day").to_pylist()
    yield "Spark built a daily table from everyone's rows", {str(row["day"]): row["revenue"] for row in daily}
    yield "The orders were written by", orders.inspect.runs()["engine"].to_pylist()


def main():
    with tempfile.TemporaryDirectory() as folder, start_spark(folder) as spark:
        for step, outcome in story(spark, our_catalog(folder)):
            print(f"{step}: {outcome}")


if __name__ == "__main__":
    main()
