"""A file that is encoded on several cores is the file that Arrow writes on one."""

import uuid
from decimal import Decimal
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate import StorageError
from iceberg_orchestrate.spec.arrow_versions import UUID
from iceberg_orchestrate.storage import parquet_threads
from iceberg_orchestrate.storage.locations import local_path
from iceberg_orchestrate.storage.parquet_threads import ThreadedWriter
from tests.support import duckdb_query, files_on_disk, needs_arrow, pyiceberg_rows

pytestmark = needs_arrow(18, "encoding one file on several cores")

COUNT = 600
MIXED = pa.table(
    {
        "id": range(COUNT),
        "text": [None if n % 7 == 0 else f"é{n % 50}" * (n % 4) for n in range(COUNT)],
        "amount": pa.array([Decimal(n - 300) / 100 for n in range(COUNT)], pa.decimal128(9, 2)),
        "ratio": [float("nan") if n == 5 else n / 3 for n in range(COUNT)],
        "flag": [n % 3 == 0 for n in range(COUNT)],
        "nothing": pa.nulls(COUNT, pa.string()),
        "key": pa.array([uuid.UUID(int=n).bytes for n in range(COUNT)], pa.binary(16)).cast(UUID),
        "point": [None if n % 9 == 0 else {"x": n, "tags": ["a"] * (n % 3)} for n in range(COUNT)],
        "pairs": pa.array([[("k", n)] * (n % 2) for n in range(COUNT)], pa.map_(pa.string(), pa.int64())),
    }
)
WIDE = pa.table({f"c{n}": np.arange(COUNT) * n for n in range(70)})


@pytest.fixture(autouse=True)
def two_cores():
    before = pa.cpu_count()
    pa.set_cpu_count(2)
    yield
    pa.set_cpu_count(before)


@pytest.fixture
def threaded():
    with (
        mock.patch.object(parquet_threads, "_WORTH_THREADS_BYTES", 0),
        mock.patch.object(ThreadedWriter, "close", autospec=True, side_effect=ThreadedWriter.close) as close,
    ):
        yield close


def only_file(table):
    (task,) = table.scan()._tasks()
    return Path(local_path(task.path)).read_bytes(), task.file._replace(path="")


@pytest.mark.parametrize(
    ("data", "properties"),
    [
        (MIXED, {}),
        (MIXED, {"write.parquet.row-group-limit": 30, "write.parquet.compression-codec": "gzip"}),
        (MIXED, {"write.parquet.stats-enabled.column.text": False, "write.parquet.page-size-bytes": 64}),
        (WIDE, {"write.parquet.row-group-limit": 250}),
    ],
)
def test_byte_for_byte(catalog, request, data, properties):
    alone, shared = (catalog.create_table(name, data.schema, properties=properties) for name in ("db.a", "db.b"))
    alone.append(data)
    close = request.getfixturevalue("threaded")
    shared.append(data)
    assert close.call_count == 1
    assert only_file(shared) == only_file(alone)
    assert duckdb_query(shared, "SELECT count(*) AS n FROM t")["n"].to_pylist() == [COUNT]


def test_files_still_end_at_their_target(catalog, threaded):
    table = catalog.create_table("db.t", WIDE.schema, properties={"write.target-file-size-bytes": 100_000})
    table.append(iter([WIDE] * 3))
    sizes = [file.size_bytes for file in table.scan().plan_files()]
    assert threaded.call_count == len(sizes) > 1 and max(sizes) < 125_000
    assert sorted(pyiceberg_rows(table)["c1"].to_pylist()) == sorted([*range(COUNT)] * 3)


def test_a_column_that_fails_leaves_nothing(catalog, threaded):
    def write_table(writer, rows, write=pq.ParquetWriter.write_table, **options):
        if "flag" in rows.column_names:
            raise OSError("no space left")
        write(writer, rows, **options)

    table = catalog.create_table("db.t", MIXED.schema)
    with mock.patch.object(pq.ParquetWriter, "write_table", write_table), pytest.raises(StorageError, match="no space"):
        table.append(MIXED)
    assert table.snapshot() is None and not files_on_disk(table, ".parquet")


@needs_arrow(24, "bloom filters")
def test_a_file_with_bloom_filters_is_written_on_one_core(catalog, threaded):
    table = catalog.create_table("db.t", WIDE.schema, properties={"write.parquet.bloom-filter-enabled.column.c1": True})
    table.append(WIDE)
    assert threaded.call_count == 0 and duckdb_query(table, "SELECT c2 FROM t WHERE c1 = 7")["c2"].to_pylist() == [14]
