"""Thirty daily partitions through Dagster, one run each. It runs as a script, in either library's environment."""

import json
import sys
import time
from datetime import date, timedelta

import dagster as dg
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.catalog import load_catalog


def io_manager(library, properties):
    if library == "ours":
        from iceberg_orchestrate.dagster import IcebergCatalogResource, IcebergIOManager

        return IcebergIOManager(catalog=IcebergCatalogResource(name="lake", properties=properties), namespace="db")
    from dagster_iceberg.config import IcebergCatalogConfig
    from dagster_iceberg.io_manager.arrow import PyArrowIcebergIOManager

    return PyArrowIcebergIOManager(name="lake", config=IcebergCatalogConfig(properties=properties), namespace="db")


def main(library, folder, source):
    properties = {"uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}"}
    catalog = load_catalog("lake", **properties)
    catalog.create_namespace("db")
    rows, days = pq.read_table(source), [date(1995, 1, 1) + timedelta(n) for n in range(30)]
    rows = rows.cast(pa.schema((f.name, pa.string() if f.type == pa.string_view() else f.type) for f in rows.schema))
    by_day = {day.isoformat(): rows.filter(pc.field("l_shipdate") == day) for day in days}

    @dg.asset(partitions_def=dg.DailyPartitionsDefinition("1995-01-01"), metadata={"partition_expr": "l_shipdate"})
    def shipments(context) -> pa.Table:
        return by_day[context.partition_key]

    resources, quiet = {"io_manager": io_manager(library, properties)}, {"console": {"config": {"log_level": "ERROR"}}}
    with dg.DagsterInstance.ephemeral() as instance:
        start = time.perf_counter()
        for day in by_day:
            dg.materialize([shipments], {"loggers": quiet}, instance, resources, partition_key=day)
        seconds = time.perf_counter() - start
    written = catalog.load_table("db.shipments").scan().to_arrow()
    print(json.dumps([seconds, written.num_rows, pc.sum(written["l_orderkey"]).as_py()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
