"""python -m benchmarks.postgres_load LOADER URI FOLDER. It runs in dlt's environment too, so it imports late.

The time is that from no table to a committed one. A small load comes first, so that no import is counted.
"""

import json
import os
import sys
import time
from pathlib import Path

DLT_SETTINGS = {
    "connectorx": {"backend": "connectorx"},
    "connectorx, streamed": {"backend": "connectorx", "backend_kwargs": {"return_type": "arrow_stream"}},
    "connectorx, a query for each core": {
        "backend": "connectorx",
        "backend_kwargs": {"partition_on": "id", "partition_num": os.cpu_count()},
    },
    "pyarrow": {"backend": "pyarrow", "backend_kwargs": {"tz": "UTC"}},
}


def ours(uri, name, folder):
    import pyarrow as pa

    from iceberg_orchestrate import Query, load_catalog

    columns = {"id": pa.int64(), "customer": pa.int32(), "quantity": pa.int32(), "price": pa.decimal128(12, 2)}
    columns |= {"weight": pa.float64(), "paid": pa.bool_(), "status": pa.string(), "note": pa.string()}
    columns |= {"due": pa.date32(), "updated_at": pa.timestamp("us", "UTC")}
    catalog = load_catalog("lake", uri=f"sqlite:///{folder}/catalog.db", warehouse=str(folder))
    table = catalog.create_table(f"db.{name}", pa.schema(columns))
    table.append(Query(uri.replace("postgresql:", "postgresql+psycopg:"), f"select * from {name}"))


def theirs(uri, name, folder, settings):
    import dlt
    from dlt.sources.sql_database import sql_database

    source = sql_database(
        uri.replace("postgresql:", "postgresql+psycopg2:"), table_names=[name], chunk_size=100_000, **settings
    )
    destination = dlt.destinations.filesystem(folder.as_uri())
    pipeline = dlt.pipeline(name, str(folder / "pipelines"), destination=destination, dataset_name="db")
    pipeline.run(source, table_format="iceberg", loader_file_format="parquet")


def main(loader, uri, folder):
    for name in ("small", "t"):
        start = time.perf_counter()
        ours(uri, name, folder) if loader == "ours" else theirs(uri, name, folder, DLT_SETTINGS[loader])
        seconds = time.perf_counter() - start
    print(json.dumps([seconds, str(max(folder.glob("db/t/metadata/*.metadata.json")))]))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
