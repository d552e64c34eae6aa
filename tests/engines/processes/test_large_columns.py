"""Over 2 GiB in one column, which is more than Arrow's 32-bit offsets reach. Each test needs about 5 GB of memory."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from tests.formats.foreign_files import add_file

ROWS, WIDTH = 22_000, 100_000
TEXT = pa.array([f"{i:02}" + "x" * (WIDTH - 2) for i in range(100)])
LISTS = pa.ListArray.from_arrays(np.arange(101), TEXT)


def data_of(chunk):
    """The rows share one chunk, so they take 10 MB. Each text starts with its id's last two digits."""
    return pa.table({"id": np.arange(ROWS), "doc": pa.chunked_array([chunk] * (ROWS // 100))})


def checked_ids(batches):
    ids = []
    for batch in batches:
        docs = batch["doc"].flatten() if pa.types.is_list(batch["doc"].type) else batch["doc"]
        assert pc.binary_length(docs).to_pylist() == [WIDTH] * len(batch)
        starts = pc.binary_slice(docs.view(pa.binary()), 0, 2).to_pylist()
        assert list(map(int, starts)) == [number % 100 for number in batch["id"].to_pylist()]
        ids += batch["id"].to_pylist()
    assert sorted(ids) == list(range(ROWS))
    return ids


def test_a_sorted_write_of_lists(catalog):
    data = data_of(LISTS)
    table = catalog.create_table("db.t", data.schema, sort_by=["id desc"])
    table.append(data)
    assert checked_ids(table.scan().to_batches()) == list(range(ROWS))[::-1]


def test_a_partitioned_write_sorted_by_the_large_column_with_room_for_all_of_it(catalog):
    data = data_of(TEXT)
    properties = {"orchestrate.write.memory-bytes": 64 << 30, "write.parquet.row-group-size-bytes": 8 << 30}
    table = catalog.create_table("db.t", data.schema, ["truncate(100000, id)"], ["doc"], properties)
    table.append(data.to_reader())
    digits = [number % 100 for number in checked_ids(table.scan().to_batches())]
    assert digits == sorted(digits)


def test_one_array_that_decodes_to_over_2_gib(catalog):
    docs = pa.DictionaryArray.from_arrays(pa.array(np.arange(ROWS) % 100), TEXT)
    table = catalog.create_table("db.t", data_of(TEXT).schema)
    table.append(pa.table({"id": np.arange(ROWS), "doc": docs}))
    checked_ids(table.scan().to_batches())


def test_a_z_order_by_the_large_column(catalog):
    data = data_of(TEXT)
    table = catalog.create_table("db.t", data.schema)
    table.append(data)
    table.compact(strategy="zorder", sort_by=["doc", "id"])
    ids = checked_ids(table.scan().to_batches())
    assert all(number < ROWS * 0.6 and number % 100 < 60 for number in ids[: ROWS // 5])


@pytest.mark.parametrize(
    ("name", "chunk"),
    [
        ("text.parquet", TEXT),
        ("lists.parquet", LISTS),
        ("large.parquet", TEXT.cast(pa.large_string())),
        ("dictionary.parquet", TEXT.dictionary_encode()),
        ("text.orc", TEXT),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_row_group_or_stripe_is_read_whole_with_a_filter_on_the_large_column(catalog, tmp_path, name, chunk):
    data, path = data_of(chunk), tmp_path / name
    if name.endswith(".parquet"):
        pq.write_table(data, path, compression="zstd", dictionary_pagesize_limit=64 << 20, write_statistics=False)
        assert pq.read_metadata(path).num_row_groups == 1
    elif hasattr(pyarrow.orc.ORCFile, "iter_batches"):
        pyarrow.orc.write_table(data, path, compression="zstd", stripe_size=8 << 30)
        assert pyarrow.orc.ORCFile(path).nstripes == 1
    else:
        pytest.skip("this version of Arrow reads ORC only a stripe at a time")
    inner = [{"field-id": 3, "names": ["element"]}]
    mapping = [{"field-id": 1, "names": ["id"]}, {"field-id": 2, "names": ["doc"], "fields": inner}]
    table = catalog.create_table("db.t", data.schema, properties={"schema.name-mapping.default": json.dumps(mapping)})
    add_file(table, path, ROWS)
    read = table.scan("id >= 0" if chunk is LISTS else "doc != 'y'").to_arrow()
    assert checked_ids(read.to_batches()) == list(range(ROWS))
