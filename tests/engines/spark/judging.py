"""Comparing what Spark sees with what we see."""

import datetime
import uuid

import pyarrow.parquet as pq

from iceberg_orchestrate.storage.locations import local_path

VERSIONS = (1, 2, 3)
LINEAGE = ["_row_id", "_last_updated_sequence_number"]
MERGE_ON_READ = {f"write.{kind}.mode": "merge-on-read" for kind in ("delete", "update", "merge")}


def plain(value):
    """In a form that tells -0.0 from 0.0, finds NaN equal to NaN, and does not care who made the value."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [plain(item) for item in value]
        is_map = value and isinstance(value, list) and isinstance(value[0], tuple)
        return sorted(items, key=repr) if is_map else items
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return str(value) if isinstance(value, float | uuid.UUID) else value


def listed(rows):
    """The rows of a Spark frame, a scan or an Arrow table, in an order of their own."""
    if hasattr(rows, "toArrow"):  # which itself fails on a required field of a struct that is null
        batches = rows._collect_as_arrow()
    else:
        batches = [rows.to_arrow() if hasattr(rows, "to_arrow") else rows]
    return sorted((plain(row) for batch in batches for row in batch.to_pylist()), key=repr)


def agreed(spark, table, columns=("*",), **version):
    """The rows that both read, having checked that they are the same. `version` is a ref= or a snapshot_id=."""
    as_of = "".join(f" VERSION AS OF {value!r}" for value in version.values())
    theirs = listed(spark.sql(f"SELECT {', '.join(columns)} FROM {table.name}{as_of}"))
    scan = table.scan(columns=list(columns), **version)
    assert listed(scan) == theirs
    assert scan.count() == len(theirs)
    return theirs


def create_with_spark(spark, lake, name, columns, version, partition_by="", **properties):
    settings = ", ".join(f"'{key}' = '{value}'" for key, value in {"format-version": version, **properties}.items())
    partitioning = f"PARTITIONED BY ({partition_by})" if partition_by else ""
    spark.sql(f"CREATE TABLE {name} ({columns}) USING iceberg {partitioning} TBLPROPERTIES ({settings})")
    return lake.load_table(name)


def call(spark, procedure, table, arguments=""):
    return spark.sql(f"CALL system.{procedure}(table => '{table.name}'{arguments and ', '}{arguments})").collect()


def java_table(spark, table):
    return spark._jvm.org.apache.iceberg.spark.Spark3Util.loadIcebergTable(spark._jsparkSession, table.name)


def written_by_spark(table):
    writers = [pq.read_metadata(local_path(task.path)).created_by for task in table.scan().plan_files()]
    return bool(writers) and all("parquet-mr" in writer for writer in writers)
