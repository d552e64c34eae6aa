"""Tables that Spark and other writers made, read where they are."""

import datetime
import decimal
import json
import uuid

import pytest

from iceberg_orchestrate import open_table
from tests.support import FOREIGN_TABLES

pytestmark = pytest.mark.skipif(not FOREIGN_TABLES.is_dir(), reason="the folder of foreign tables is absent")

CASES = json.loads((FOREIGN_TABLES / "expected.json").read_text()) if FOREIGN_TABLES.is_dir() else []


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    return value.hex() if isinstance(value, bytes) else value


def in_any_order(rows):
    return sorted(json.dumps(row, sort_keys=True) for row in rows)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["metadata"].removeprefix("data/persistent/")[:70])
def test_reads_the_expected_rows(case, monkeypatch):
    monkeypatch.chdir(FOREIGN_TABLES)
    scan = open_table(case["metadata"]).scan()
    found = scan.to_arrow()
    assert found.num_rows == scan.count() == scan.to_batches().read_all().num_rows == case["row_count"]
    if "rows" in case:
        assert in_any_order(plain(found.to_pylist())) == in_any_order(case["rows"])
    else:
        assert {name: found[name].null_count for name in found.column_names} == case["null_counts"]
