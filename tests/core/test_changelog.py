"""A changelog has the same rows whether it is compared in memory or in temporary files."""

import random
import uuid
from collections import Counter
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from iceberg_orchestrate.scan import changelog
from iceberg_orchestrate.storage.spill import SpillFile

SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "name": pa.string(),
        "ratio": pa.float64(),
        "price": pa.decimal128(9, 2),
        "token": pa.binary(16),
        "tags": pa.list_(pa.string()),
        "place": pa.struct({"x": pa.int32(), "y": pa.string()}),
        "counts": pa.map_(pa.string(), pa.int32()),
    }
)
CHOICES = {
    "name": [None, "", "a"],
    "ratio": [None, 0.0, -0.0, float("nan")],
    "price": [None, Decimal("1.50")],
    "token": [None, uuid.UUID(int=1).bytes],
    "tags": [None, [], [None], ["a", "b"]],
    "place": [None, {"x": None, "y": None}, {"x": 1, "y": "b"}],
    "counts": [None, [], [("a", 1)]],
}


@pytest.fixture
def spills(monkeypatch):
    """The size of each block that went to disk."""
    sizes, write = [], SpillFile.write
    monkeypatch.setattr(SpillFile, "write", lambda file, plain: sizes.append(plain.size) or write(file, plain))
    return sizes


def rewritten(catalog, count):
    """A table whose second snapshot repeats, drops and slightly changes rows; and its changes."""
    rng = random.Random(0)
    old = [{"id": n // 2} | {name: rng.choice(values) for name, values in CHOICES.items()} for n in range(count)]
    old += old[: count // 10] * 2
    new = [row | {name: rng.choice(CHOICES[name])} for row in old for name in rng.choices(list(CHOICES))]
    new = rng.sample(new + new[: count // 5], count)
    table = catalog.create_table("db.t", SCHEMA)
    first = table.append(pa.Table.from_pylist(old, SCHEMA)).snapshot_id
    table.overwrite(pa.Table.from_pylist(new, SCHEMA))
    return table.changes(first), old, new


def counted(records):
    return Counter(repr([row[name] for name in SCHEMA.names]) for row in records)


def assert_is_the_difference(log, old, new):
    found = log.to_batches().read_all().to_pylist()
    gone, come = counted(old) - counted(new), counted(new) - counted(old)
    assert 0 < gone.total() < len(old)
    assert [row["_change_type"] for row in found] == ["DELETE"] * gone.total() + ["INSERT"] * come.total()
    assert counted(found[: gone.total()]) == gone
    assert counted(found[gone.total() :]) == come


@pytest.mark.parametrize(("limit", "value"), [("_GROUP_BYTES", 20_000), ("_GROUP_ROWS", 300)])
def test_a_rewrite_that_spills_gives_the_difference_with_deletes_first(catalog, monkeypatch, spills, limit, value):
    changes, old, new = rewritten(catalog, 1000)
    monkeypatch.setattr(changelog, limit, value)
    assert_is_the_difference(changes.changelog(), old, new)
    assert spills


def test_rows_that_only_share_a_hash_do_not_cancel(catalog, monkeypatch):
    changes, old, new = rewritten(catalog, 300)
    monkeypatch.setattr(changelog, "_GROUP_BYTES", 20_000)
    monkeypatch.setattr(changelog, "row_hashes", lambda columns: np.zeros(len(columns[0]), np.uint64))
    assert_is_the_difference(changes.changelog(), old, new)


def test_spilling_changes_nothing_about_a_filter_or_which_of_equal_rows_is_given(catalog, monkeypatch, spills):
    changes, old, new = rewritten(catalog, 600)
    log = changes.changelog("id < 200", ["name", "place.y", "_pos"])
    in_memory = log.to_arrow().to_pylist()
    assert not spills
    monkeypatch.setattr(changelog, "_GROUP_BYTES", 20_000)
    assert sorted(log.to_arrow().to_pylist(), key=repr) == sorted(in_memory, key=repr)
    assert_is_the_difference(
        changes.changelog("id < 200"), *([r for r in side if r["id"] < 200] for side in (old, new))
    )
    assert not changes.changelog("id < 0").to_arrow().num_rows


def test_a_small_change_keeps_the_order_of_its_rows(catalog):
    table = catalog.create_table("db.t", pa.schema({"id": pa.int64()}))
    first = table.append({"id": [9, 3, 7, 1, 5]}).snapshot_id
    table.overwrite({"id": [8, 7, 2, 6]})
    assert table.changes(first).changelog().to_arrow()["id"].to_pylist() == [9, 3, 1, 5, 8, 2, 6]
