"""Memory follows the size of rows once decoded, however small they are on disk, and wherever the large ones lie."""

import gzip
import io
import json
import os
from concurrent.futures import ProcessPoolExecutor
from operator import methodcaller

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.files import read_files
from iceberg_orchestrate.storage.chunks import convertible
from iceberg_orchestrate.storage.locations import local_path
from iceberg_orchestrate.storage.parquet_reader import ParquetRows
from tests.formats.foreign_files import add_file
from tests.support import process_context

MIB = 1 << 20
MEMORY = "orchestrate.write.memory-bytes"
SHORT, LONG, WIDTH = 60_000, 4_000, 50_000  # the long rows take 200 MB


def texts(short=0, long=LONG):
    """Short rows, then long ones that share one chunk, so that making them takes no memory."""
    chunk = pa.array([f"{i % 4}" * WIDTH for i in range(100)])
    return pa.chunked_array([pa.array(["a"] * short, pa.string()), *[chunk] * (long // 100)])


def each_in_a_list(column):
    return pa.chunked_array([pa.ListArray.from_arrays(np.arange(len(c) + 1), c) for c in column.chunks])


def numbers(short=0):
    chunk = pa.array([[0] * (WIDTH // 8)] * 100)
    return pa.chunked_array([pa.array([[]] * short, chunk.type), *[chunk] * (LONG // 100)])


def as_dictionary():
    return pa.DictionaryArray.from_arrays(np.arange(LONG, dtype="i4") % 4, texts().chunk(1)[:4])


def with_ids(column):
    return pa.table({"id": np.arange(len(column)), "doc": column})


def parquet(**options):
    return lambda rows, path: pq.write_table(rows, path, compression="zstd", write_batch_size=16, **options)


def orc(rows, path):
    pyarrow.orc.write_table(rows, path, compression="zstd", stripe_size=1 << 30, batch_size=64)


def avro(rows, path):
    fields = [{"name": "id", "type": "long"}, {"name": "doc", "type": "string"}]
    records = (row for batch in rows.to_batches() for row in batch.to_pylist())
    with path.open("wb") as file:
        fastavro.writer(file, {"type": "record", "name": "r", "fields": fields}, records, codec="zstandard")


DELTA = parquet(use_dictionary=False, column_encoding={"doc": "DELTA_BYTE_ARRAY"})
FILES = {
    "dictionary.parquet": (texts, parquet()),
    "dictionary_long_last.parquet": (lambda: texts(SHORT), parquet()),
    "plain_long_last.parquet": (lambda: texts(SHORT), parquet(use_dictionary=False)),
    "delta_long_last.parquet": (lambda: texts(SHORT), DELTA),
    "dictionary_type.parquet": (as_dictionary, parquet()),
    "in_lists_long_last.parquet": (
        lambda: pa.chunked_array([pa.nulls(SHORT, pa.list_(pa.string())), *each_in_a_list(texts()).chunks]),
        parquet(),
    ),
    "numbers_long_last.parquet": (lambda: numbers(SHORT), parquet()),
    "even.orc": (texts, orc),
    "long_last.orc": (lambda: texts(SHORT), orc),
    "long_last.avro": (lambda: texts(1000), avro),
}


def held_while_reading(batches, expected):
    """The most that Arrow held. The rows are compared on the way."""
    baseline, most, start = pa.total_allocated_bytes(), 0, 0
    for batch in batches:
        most = max(most, pa.total_allocated_bytes() - baseline)
        assert pa.Table.from_batches([batch]).equals(expected.slice(start, len(batch)))
        start += len(batch)
    assert start == len(expected)
    return most


def mapped_table(catalog, schema, partition_by=()):
    inner = [{"field-id": 3, "names": ["element"]}]
    mapping = [{"field-id": 1, "names": ["id"]}, {"field-id": 2, "names": ["doc"], "fields": inner}]
    properties = {"schema.name-mapping.default": json.dumps(mapping)}
    return catalog.create_table("db.t", schema, partition_by, properties=properties)


def peak_of(work):
    """The most that Arrow holds while a new process on two cores calls `work` with the table db.t."""
    with ProcessPoolExecutor(1, process_context()) as pool:
        return pool.submit(measured, dict(os.environ), work).result()


def measured(environment, work):
    os.environ.clear()
    os.environ.update(environment)
    pa.set_cpu_count(2)
    work(load_catalog().load_table("db.t"))
    return pa.default_memory_pool().max_memory()


def read_one_row(table):
    assert table.scan(limit=1).to_arrow().num_rows == 1


def append_wide_rows(table):
    table.append(pa.table({"id": [i * 7 % 200], "doc": [f"{i * 7 % 200:04}" * 150_000]}) for i in range(200))


@pytest.fixture(scope="module", params=FILES)
def tiny_file(request, tmp_path_factory):
    """A path, and the 200 MB of rows that it holds."""
    name = request.param
    if name.endswith(".orc") and not hasattr(pyarrow.orc.ORCFile, "iter_batches"):
        pytest.skip("this version of Arrow reads ORC only a stripe at a time")
    column, write = FILES[name]
    data, path = with_ids(column()), tmp_path_factory.mktemp("tiny") / name
    write(data, path)
    assert path.stat().st_size < MIB
    return path, with_ids(texts()) if column is as_dictionary else data


def test_a_file_that_is_tiny_on_disk_is_scanned_in_small_batches(catalog, tiny_file):
    path, data = tiny_file
    table = mapped_table(catalog, data.schema)
    add_file(table, path, len(data))
    assert held_while_reading(table.scan().to_batches(), data) < 80 * MIB


def test_a_file_that_is_tiny_on_disk_is_loaded_in_small_batches(tiny_file):
    path, data = tiny_file
    decoded = (batch.cast(data.schema) for batch in read_files(path))
    assert held_while_reading(decoded, data) < 80 * MIB


def test_compressed_text_is_loaded_in_small_batches(tmp_path):
    with gzip.open(tmp_path / "a.csv.gz", "wt", compresslevel=1) as file:
        file.writelines(["id,doc\n", *(f"{i},{'x' * WIDTH}\n" for i in range(1000))])
    sizes = [batch.nbytes for batch in read_files(tmp_path / "a.csv.gz")]
    assert sum(sizes) > 1000 * WIDTH
    assert max(sizes) < 16 * MIB


def test_files_that_are_read_ahead_share_one_budget(catalog, monkeypatch):
    data = with_ids(texts(long=400))
    table = catalog.create_table("db.t", data.schema)
    for _ in range(12):
        table.append(data)
    monkeypatch.setattr(pa, "cpu_count", lambda: 12)
    assert held_while_reading(table.scan().to_batches(), pa.concat_tables([data] * 12)) < 100 * MIB


def test_a_partition_value_that_the_file_lacks_counts_towards_a_batch(catalog, tmp_path):
    table = mapped_table(catalog, pa.schema({"id": pa.int64(), "doc": pa.string()}), ["doc"])
    pq.write_table(pa.table({"id": range(2000)}), tmp_path / "a.parquet")
    add_file(table, tmp_path / "a.parquet", 2000, ("x" * WIDTH,))
    batches = list(table.scan(columns=["id", "doc", "_pos"]).to_batches())
    assert max(batch.nbytes for batch in batches) < 20 * MIB
    read = pa.Table.from_batches(batches)
    assert read["id"].to_pylist() == read["_pos"].to_pylist() == list(range(2000))


@pytest.mark.parametrize(
    ("work", "left"),
    [
        pytest.param(methodcaller("compact"), range(LONG), id="binpack"),
        pytest.param(methodcaller("compact", strategy="sort", sort_by=["id desc"]), range(LONG), id="sort"),
        pytest.param(methodcaller("compact", strategy="zorder", sort_by=["doc", "id"]), range(LONG), id="zorder"),
        pytest.param(methodcaller("delete", "id = 0"), range(1, LONG), id="delete"),
        pytest.param(read_one_row, range(LONG), id="limit"),
    ],
)
def test_work_on_files_of_repeated_text_stays_near_the_budget(catalog, work, left):
    data = with_ids(texts())
    table = catalog.create_table("db.t", data.schema)
    table.append(data.slice(0, LONG - 100).to_reader())
    table.append(data.slice(LONG - 100))
    table.set_properties({MEMORY: 16 * MIB})
    assert peak_of(work) < 80 * MIB
    assert sorted(table.scan(columns=["id"]).to_arrow()["id"].to_pylist()) == list(left)


def test_row_groups_follow_the_size_of_their_own_rows(catalog):
    data = with_ids(texts(SHORT, 1000)).combine_chunks()
    table = catalog.create_table("db.t", data.schema, properties={"write.parquet.row-group-size-bytes": 4 * MIB})
    table.append(data)
    (task,) = table.scan().plan_files()
    file = pq.ParquetFile(local_path(task.path))
    sizes = [file.read_row_group(index).nbytes for index in range(file.num_row_groups)]
    assert all(3.5 * MIB < size < 4.5 * MIB for size in sizes[:-1])
    assert file.read().equals(data)


def test_pages_of_wide_rows_are_small(catalog):
    data = with_ids(pa.array([f"{i}" + "x" * 100_000 for i in range(900)]))
    catalog.create_table("db.t", data.schema).append(data)
    assert peak_of(read_one_row) < 60 * MIB


def test_a_merge_of_many_runs_of_wide_rows_stays_near_the_budget(catalog):
    table = catalog.create_table("db.t", with_ids(texts()).schema, sort_by=["id"], properties={MEMORY: 2 * MIB})
    assert peak_of(append_wide_rows) < 60 * MIB
    read = table.scan().to_arrow()
    assert read["id"].to_pylist() == list(range(200))
    assert [int(doc.as_py()[:4]) for doc in read["doc"]] == list(range(200))


@pytest.mark.parametrize("batch_bytes", [None, MIB])
def test_a_remote_row_group_is_fetched_once_although_its_dictionary_is_measured(tmp_path, batch_bytes):
    data = with_ids(each_in_a_list(texts(long=200))).append_column("noise", [np.random.default_rng(0).random(200)])
    pq.write_table(data, tmp_path / "a.parquet", row_group_size=100, compression="none")
    requests = []

    class Remote(io.FileIO):
        def read(self, size=-1):
            requests.append(size)
            return super().read(size)

    with Remote(tmp_path / "a.parquet") as source:
        file = ParquetRows(source, prefetch=True)
        requests.clear()
        parts = [rows for _, rows in file.read(data.column_names, None, batch_bytes)]
    assert pa.concat_tables(parts).equals(data)
    assert len(requests) == 2


@pytest.mark.parametrize("kind", ["dictionary", "view", "large", "runs", "in a list"])
def test_data_that_hides_its_size_is_converted_in_parts(kind):
    plain = texts(long=1000)
    shared = as_dictionary()[:1000]
    column = {
        "dictionary": lambda: shared,
        "view": lambda: pa.concat_arrays([pa.array(plain.chunk(1).to_pylist(), pa.string_view())] * 10),
        "large": lambda: pa.concat_arrays(plain.cast(pa.large_string()).chunks),
        "runs": lambda: pa.RunEndEncodedArray.from_arrays([1000], plain.chunk(1)[:1]),
        "in a list": lambda: pa.ListArray.from_arrays(np.arange(1001), shared),
    }[kind]()
    parts = list(convertible(with_ids(column)))
    assert max(map(len, parts)) * WIDTH < 36 * MIB
    assert pa.concat_tables(parts).equals(with_ids(column))
