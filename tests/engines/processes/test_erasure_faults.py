"""Fail or kill an erasure at every call that it makes, then run it again: the value is gone, and no other row."""

import itertools
import shutil

import pyarrow as pa
import pytest

from iceberg_orchestrate import IcebergError, load_catalog
from iceberg_orchestrate.spec.manifests import EQUALITY_DELETES
from iceberg_orchestrate.storage.cache import clear_caches
from tests.core.faults import intercept
from tests.core.test_erasure import EMAIL, KEY, SCHEMA, WHERE, ZOE, ids, people, write_deletes
from tests.core.warehouse_search import holding
from tests.engines.processes.test_every_call import Fault, Killed
from tests.formats.foreign_files import add_file
from tests.support import duckdb_query, rows


@pytest.mark.parametrize("kill", [False, True], ids=["failed", "killed"])
def test_a_fault_at_any_call_and_a_second_run_leave_no_trace(isolated_home, tmp_path, monkeypatch, kill):
    monkeypatch.setattr("os.fsync", lambda _: None)  # the process lives on, and so do its buffers
    catalog, saved = load_catalog(), tmp_path / "saved"
    table = catalog.create_table("db.t", SCHEMA, properties={"commit.status-check.min-wait-ms": 1})
    table.append([*people("ann", "bob"), ZOE, ZOE | {"id": "live"}])
    path = write_deletes(table, "keys.parquet", {("id", 1): [KEY, "bob"]})  # only her row tells that it is her key
    add_file(table, path, 2, content=EQUALITY_DELETES, equality_ids=[1])
    consumer = table.consumer("copy", target := catalog.create_table("db.count", pa.schema([("n", pa.int64())])))
    target.append([{"n": 2}], consumed=consumer.poll())
    shutil.copytree(isolated_home, saved)

    for at in itertools.count():
        catalog._backend._engine.dispose()
        shutil.rmtree(isolated_home)
        shutil.copytree(saved, isolated_home)
        clear_caches()
        fault = Fault(at, kill)
        try:
            with intercept(fault):
                result = table.erase(WHERE)
            assert not result.complete or not holding(isolated_home, EMAIL, KEY), f"fault {at}"
        except (IcebergError, Killed):
            assert fault.struck
        assert ids(table) in (["ann", "live"], ["ann"]), f"fault {at}"
        if not fault.struck:
            break
        result = table.erase(WHERE)
        assert holding(isolated_home, EMAIL, KEY) == [], f"second run after fault {at}"
        assert all("cannot be checked" in text for text in result.remaining), f"fault {at}"  # half a file
        assert ids(table) == ["ann"] and consumer.poll() is None
    assert at >= 60 and rows(duckdb_query(table), "id") == ["ann"]
