"""Fail or kill a writer at every call that it makes, then retry it: each row ends up there exactly once."""

import itertools
import shutil
from pathlib import Path

import pytest

from iceberg_orchestrate import CatalogError, CommitUnknown, IcebergError, StorageError, load_catalog
from iceberg_orchestrate.storage.cache import clear_caches
from iceberg_orchestrate.storage.locations import local_path
from tests.core.faults import CATALOG_CALLS, intercept
from tests.engines.processes.operations import OPERATIONS, contents, halfway, is_companion, prepare, remembers
from tests.support import NOW, duckdb_query, rows, unreferenced_files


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


# The two merges make the same calls, and many, so each takes one kind of fault.
SHARED_OUT = {("merge", False), ("merge_with_history", True)}
CASES = [
    pytest.param(name, kill, id=f"{name}-{'killed' if kill else 'failed'}")
    for name, kill in itertools.product(OPERATIONS, [False, True])
    if (name, kill) not in SHARED_OUT
]


@pytest.mark.parametrize(("name", "kill"), CASES)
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
        assert contents(catalog) in ([after] if succeeded else [before, *halfway(name, before), after]), f"fault {at}"
        if not fault.struck:
            break
        OPERATIONS[name](catalog, table)
        tables = [table, *map(catalog.table, ["db.source", *filter(is_companion, catalog.list_tables("db"))])]
        for each in tables:
            each.remove_orphan_files(NOW, allow_recent=True)
        assert contents(catalog) == after, f"retry after fault {at}"
        assert not unreferenced_files(table) and not unreferenced_files(tables[1])
        # The first metadata file of a table whose creation was cut short is another table's, so it is spared.
        assert all("/metadata/00000-" in path for companion in tables[2:] for path in unreferenced_files(companion))
        assert remembers(name, table), f"late event after fault {at}"
    assert at >= 8
