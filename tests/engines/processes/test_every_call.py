"""Fail or kill a writer at every call that it makes, then retry it: each row ends up there exactly once."""

import itertools
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from iceberg_orchestrate import CatalogError, CommitUnknown, IcebergError, Run, StorageError, load_catalog
from iceberg_orchestrate.storage.cache import clear_caches
from iceberg_orchestrate.storage.locations import local_path
from tests.core.faults import CATALOG_CALLS, intercept
from tests.support import NOW, duckdb_query, metadata_of, rows, unreferenced_files

SCHEMA = pa.schema([("day", pa.int64()), ("n", pa.int64())])
RUN = Run("the same on every try")
NEW = [{"day": 1, "n": 1}, {"day": 3, "n": 9}]


def consume(catalog, table):
    if batch := catalog.load_table("db.source").consumer("copy", into=table).poll():
        table.append(batch, run=RUN, consumed=batch)


def transact(_, table):
    with table.transaction(run=RUN) as changes:
        changes.add_column("extra", "string")
        changes.delete("n = 1")
        changes.append([{"day": 3, "n": 9, "extra": "x"}])


OPERATIONS = {
    "create": lambda c, _: c.create_table("new.t", SCHEMA, exist_ok=True).append(NEW, run=RUN),
    "append": lambda _, t: t.append(NEW, run=RUN),
    "evolve": lambda _, t: t.append([{"day": 1, "n": 7, "extra": "x"}], run=RUN, evolve_schema=True),
    "overwrite": lambda _, t: t.overwrite(NEW, "n = 1 or day = 3", run=RUN),
    "overwrite_partitions": lambda _, t: t.overwrite_partitions(NEW, run=RUN),
    "upsert": lambda _, t: t.upsert([{"day": 3, "n": 1}, {"day": 3, "n": 9}], on=["n"], run=RUN),
    "delete": lambda _, t: t.delete("n = 1", run=RUN),
    "transaction": transact,
    "audit": lambda _, t: t.append(NEW[:1], run=RUN, audit=lambda _: True),
    "publish": lambda _, t: t.publish("staged"),
    "consume": consume,
    "rollback": lambda _, t: t.rollback(t.snapshot(ref="first").id),
    "compact": lambda _, t: t.compact(run=RUN),
    "rewrite_manifests": lambda _, t: t.rewrite_manifests(run=RUN),
    "expire": lambda _, t: t.expire_snapshots(NOW),
    "remove_orphans": lambda _, t: t.remove_orphan_files(NOW, allow_recent=True),
}


class Killed(BaseException):
    """From here on the process does nothing: every later call fails too, so no clean-up runs."""


class Fault:
    def __init__(self, at, kill):
        self.at, self.kill, self.count, self.struck = at, kill, itertools.count(), False

    def __call__(self, name, argument, moment):
        if self.struck and self.kill:
            raise Killed
        if next(self.count) == self.at:
            self.struck = True
            if (name, moment) == ("write", "before"):  # a write that is cut short leaves half a file
                path = Path(local_path(argument))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(b"Obj")
            lost = CommitUnknown if name == "_swap" else CatalogError if name in CATALOG_CALLS else StorageError
            raise Killed if self.kill else lost("injected")


def prepare(catalog):
    quick = {"commit.status-check.min-wait-ms": 0, "write.delete.mode": "merge-on-read"}
    table = catalog.create_table("db.t", SCHEMA, ["day"], properties=quick, format_version=3)
    table.append([{"day": 1, "n": 1}, {"day": 1, "n": 2}])
    table.create_tag("first")
    table.append([{"day": 4, "n": 5}], branch="staged")
    table.append([{"day": 2, "n": 3}])
    table.overwrite([{"day": 1, "n": 4}], "n > 2")
    Path(local_path(table.location), "data", "orphan.parquet").write_text("")
    catalog.create_table("db.source", SCHEMA, properties=quick).append(NEW)


def contents(catalog):
    """Reading every snapshot shows that no file that one needs is gone."""
    clear_caches()
    found = {}
    for name in catalog.list_tables():
        table = catalog.load_table(name)
        for snapshot_id in metadata_of(table).snapshots:
            table.scan(snapshot_id=snapshot_id).to_arrow()
        found |= {name: rows(table)} if table.snapshot() else {}
    return found


@pytest.mark.parametrize("kill", [False, True], ids=["failed", "killed"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_fault_at_any_call_and_a_retry_give_each_row_once(isolated_home, tmp_path, monkeypatch, name, kill):
    monkeypatch.setattr("os.fsync", lambda _: None)  # the process lives on, and so do its buffers
    catalog, saved = load_catalog(), tmp_path / "saved"
    prepare(catalog)
    table, before = catalog.load_table("db.t"), contents(catalog)
    shutil.copytree(isolated_home, saved)
    OPERATIONS[name](catalog, table)
    after = contents(catalog)
    assert rows(duckdb_query(table)) == after["db.t"]

    for at in itertools.count():
        catalog._backend._engine.dispose()
        shutil.rmtree(isolated_home)
        shutil.copytree(saved, isolated_home)
        clear_caches()
        fault, succeeded = Fault(at, kill), False
        try:
            with intercept(fault):
                OPERATIONS[name](catalog, table)
            succeeded = True
        except (IcebergError, Killed):
            assert fault.struck
        assert contents(catalog) in ([after] if succeeded else [before, after]), f"fault {at}"
        if not fault.struck:
            break
        OPERATIONS[name](catalog, table)
        table.remove_orphan_files(NOW, allow_recent=True)
        assert contents(catalog) == after, f"retry after fault {at}"
        assert not unreferenced_files(table)
    assert at >= 8
