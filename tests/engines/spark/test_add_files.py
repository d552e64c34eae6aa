"""Spark and DuckDB read a table that add_files made of the files of four writers."""

import math
from datetime import UTC, datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from tests.engines.spark.judging import LINEAGE, agreed, listed
from tests.support import duckdb_connection, duckdb_query, rows

# Each filter, the rows that pass it, and the files that are left to read.
FILTERS = {
    "id = 21": ([21], 1),
    "region = 'spark'": ([40, 41], 1),
    "region = 'polars' OR id = 10": ([10, 30, 31], 2),
    "name > 'a name that is longer than a bound 40'": ([41], 4),
    "price < 11 OR score = 20": ([10, 20], 2),
    "seen >= '2026-03-04T00:00:00+00:00'": ([40, 41], 1),
}


def data(number):
    ids = [number * 10, number * 10 + 1]
    return pa.table(
        {
            "id": pa.array(ids, pa.int32()),
            "name": [f"a name that is longer than a bound {n}" for n in ids],
            "price": pa.array(map(Decimal, ids), pa.decimal128(9, 2)),
            "score": [float(ids[0]), math.nan],
            "seen": [datetime(2026, 3, number, 12, tzinfo=UTC)] * 2,
            "tags": [["x", None], None],
        }
    )


def test_files_of_four_writers_in_hive_folders(spark, lake, name, tmp_path):
    folders = [tmp_path / "old" / f"region={writer}" for writer in ("pyarrow", "duckdb", "polars", "spark")]
    for folder in folders[:3]:
        folder.mkdir(parents=True)
    pq.write_table(data(1), folders[0] / "part.parquet")
    duckdb_connection().from_arrow(data(2)).write_parquet(str(folders[1] / "part.parquet"))
    pl.from_arrow(data(3)).write_parquet(folders[2] / "part.parquet")
    spark.createDataFrame(data(4)).coalesce(1).write.parquet(str(folders[3]))
    assert pq.read_metadata(next(folders[3].glob("*.parquet"))).schema.column(4).physical_type == "INT96"

    schema = data(1).schema.set(0, pa.field("id", pa.int64())).append(pa.field("region", pa.string()))
    table = lake.create_table(name, schema, ["region", "day(seen)"], format_version=3)
    assert table.add_files(tmp_path / "old").added_files == 4
    assert listed(table.scan(columns=data(1).schema.names)) == listed(pa.concat_tables(map(data, (1, 2, 3, 4))))
    assert listed(duckdb_query(table)) == listed(table.scan())
    assert sorted(row["_row_id"] for row in agreed(spark, table, ["*", *LINEAGE])) == list(range(8))
    for where, (ids, files) in FILTERS.items():
        assert sorted(row.id for row in spark.sql(f"SELECT id FROM {name} WHERE {where}").collect()) == ids, where
        assert rows(duckdb_query(table, f"SELECT id FROM t WHERE {where}")) == rows(table.scan(where), "id") == ids
        assert len(table.scan(where).plan_files()) == files, where

    # Both prune, or they would miss this file.
    (folders[0] / "part.parquet").rename(tmp_path / "away")
    assert [row.id for row in spark.sql(f"SELECT id FROM {name} WHERE id = 21").collect()] == [21]
    assert rows(duckdb_query(table, "SELECT id FROM t WHERE id = 21")) == [21]
    (tmp_path / "away").rename(folders[0] / "part.parquet")

    table.rename_column("name", "label")
    table.add_column("name", "string")
    spark.sql(f"REFRESH TABLE {name}")
    assert {(row["label"][:6], row["name"]) for row in agreed(spark, table)} == {("a name", None)}
