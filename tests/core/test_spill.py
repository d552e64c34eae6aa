"""The hash and the buckets that a merge and a changelog spill with."""

import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from iceberg_orchestrate.kernels.hashing import row_hashes
from iceberg_orchestrate.storage.spill import Buckets, in_groups

COLUMNS = [
    pa.array([1, None, -(2**63), 7]),
    pa.array([0.5, None, float("nan"), -1.0], pa.float32()),
    pa.array(["ab", None, "ba", "x" * (3 << 20)]),
    pa.array([b"\0", None, b"\0\0", b"\0\0\0"]),
    pa.array([Decimal("1.50"), None, Decimal("-1.50"), Decimal("2.00")]),
    pa.array([uuid.UUID(int=1).bytes, None, uuid.UUID(int=2).bytes, uuid.UUID(int=256).bytes], pa.binary(16)),
    pa.array([1, None, 2, 3], pa.timestamp("us", "UTC")),
    pa.array([[1, 2], None, [2, 1], [1, 2, None]]),
    pa.array([{"a": 1, "b": "x"}, None, {"a": 1, "b": None}, {"a": None, "b": "x"}]),
    pa.array([[("a", 1)], None, [("a", 2)], [("b", 1)]], pa.map_(pa.string(), pa.int32())),
]


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_a_hash_depends_on_the_value_and_not_on_its_place(column):
    hashes = row_hashes([column])
    assert len(set(hashes)) == 4
    assert [row_hashes([column.slice(n, 1)])[0] for n in range(4)] == list(hashes)
    assert list(row_hashes([column.take([3, 0, 0, 2])])) == list(hashes[[3, 0, 0, 2]])
    assert not len(row_hashes([column.slice(0, 0)]))


@pytest.mark.parametrize("group_bytes", [2_000, 100_000, 1 << 30])
def test_each_key_is_in_one_group_with_its_rows_in_order(group_bytes):
    keys = np.random.default_rng(0).integers(0, 3_000, 30_000)
    rows = pa.table({"key": keys.astype(str), "number": np.arange(len(keys))})
    sides = [Buckets(rows.schema, lambda r: row_hashes([r["key"].combine_chunks()]), 200_000) for _ in range(2)]
    sides[0].add(rows)
    sides[1].add(rows.slice(0, 100))
    for _ in range(2):
        groups = list(in_groups(sides, group_bytes))
        assert max(left.nbytes + right.nbytes for left, right in groups) <= group_bytes
        assert sum(len(set(left["key"].to_pylist())) for left, _ in groups) == len(set(keys))
        assert all(set(right["key"].to_pylist()) <= set(left["key"].to_pylist()) for left, right in groups)
        assert pa.concat_tables(left for left, _ in groups).sort_by("key") == rows.sort_by("key")
        assert sum(right.num_rows for _, right in groups) == 100
