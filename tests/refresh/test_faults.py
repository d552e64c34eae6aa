"""Fail or kill a refresh at its calls, then run it again. EVERY_LINE=1 takes every call, and not a sample."""

import contextlib
import itertools
import os
import shutil

import pyarrow as pa
import pytest

from iceberg_orchestrate import IcebergError, load_catalog
from iceberg_orchestrate.storage.cache import clear_caches
from tests.core.faults import intercept
from tests.engines.processes.test_every_call import Fault, Killed
from tests.support import rows


@pytest.mark.parametrize(
    ("query", "kill"),
    [("from s.t", True), ("select k, count(*) as n from s.t group by k", False)],
    ids=["append", "combine"],
)
def test_a_fault_and_a_retry_count_each_row_once(isolated_home, tmp_path, monkeypatch, query, kill):
    monkeypatch.setattr("os.fsync", lambda _: None)
    catalog, saved, quick = load_catalog(), tmp_path / "saved", {"commit.status-check.min-wait-ms": 0}
    source = catalog.create_table("s.t", pa.schema({"k": pa.int64()}), properties=quick)
    source.append([{"k": 1}])
    catalog.refresh("t.out", query)
    (target := catalog.table("t.out")).set_properties(quick)
    source.append([{"k": 1}, {"k": 2}])
    before, after = rows(target), rows(catalog.sql(query).to_arrow())
    shutil.copytree(isolated_home, saved)
    for at in itertools.count(0, 1 if os.environ.get("EVERY_LINE") else 7):
        catalog._backend._engine.dispose()
        shutil.rmtree(isolated_home)
        shutil.copytree(saved, isolated_home)
        clear_caches()
        with contextlib.suppress(IcebergError, Killed), intercept(fault := Fault(at, kill)):
            catalog.refresh("t.out", query)
        assert rows(target) in (before, after), f"fault {at}"
        assert catalog.refresh("t.out", query).strategy != "full"
        assert rows(target) == after, f"retry after fault {at}"
        if not fault.struck:
            break
    assert at > 20
