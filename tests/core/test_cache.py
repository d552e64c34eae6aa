"""Caches stay within their bytes, and have no cliff."""

import tracemalloc

import pyarrow as pa
import pytest

from iceberg_orchestrate.storage import cache
from iceberg_orchestrate.storage.cache import Cache, clear_caches

ITEM = 99_600  # with what the cache adds, 100,000 bytes


@pytest.mark.parametrize(("items", "least"), [(100, 1.0), (105, 0.85), (120, 0.6), (200, 0.15)])
def test_passes_over_more_than_it_holds_still_find_much(items, least):
    held, found = Cache(100 * 100_000), 0
    for turn in range(11):
        for key in range(items):
            if held.get(key) is None:
                held.put(key, "value", ITEM)
            else:
                found += turn > 0
    assert found >= least * 10 * items
    assert sum(held.get(key) is not None for key in range(items)) == 100


def test_an_item_larger_than_the_cache_displaces_nothing():
    held = Cache(200_000)
    held.put("small", 1, ITEM)
    held.put("large", 2, 200_000)
    assert (held.get("small"), held.get("large")) == (1, None)


def test_the_sizes_that_caches_go_by_are_near_the_truth(catalog):
    data = pa.table({"p": range(20), **{f"c{n}": [f"text {n}"] * 20 for n in range(15)}})
    table = catalog.create_table("db.t", data.schema, ["p"])
    for number in range(12):
        table.append(data.slice(0, 20 if number < 3 else 1))

    def read_everything():
        for snapshot in table.inspect.snapshots()["snapshot_id"].to_pylist():
            table.scan("c1 > 'a'", snapshot_id=snapshot).plan_files()

    read_everything()
    clear_caches()
    tracemalloc.start()
    try:
        read_everything()
        counted, before = sum(each._bytes for each in cache._CACHES), tracemalloc.get_traced_memory()[0]
        clear_caches()
        freed = before - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 0.5 * counted < freed < 1.25 * counted
