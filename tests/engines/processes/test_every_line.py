"""Interrupt every kind of commit at each line: the table stays readable, and a retry leaves each row once.

A line is interrupted the first time that it runs before the pointer moves, and again after each move. By default that
is each line of the modules that own files or talk to the catalog, and every sixteenth of the rest, which only compute.
A merge makes three commits, so the two merges take turns at every eighth of those. EVERY_LINE=1 takes them all.
"""

import contextlib
import os
import sqlite3
from pathlib import Path

import pytest

import iceberg_orchestrate
from iceberg_orchestrate import IcebergError, load_catalog
from iceberg_orchestrate.catalog.sql import SqlBackend
from iceberg_orchestrate.maintenance.reachability import every_file
from iceberg_orchestrate.storage.locations import local_path
from tests.core.faults import each_line, is_unlocked
from tests.engines.processes.operations import MERGES, OPERATIONS, contents, halfway, is_companion, prepare, remembers
from tests.support import duckdb_query, rows

PACKAGE = Path(iceberg_orchestrate.__file__).parent
OWNERS = (
    "commit/loop",
    "commit/scratch",
    "catalog/sql",
    "api/transaction",
    "write/pending",
    "write/audit",
    "maintenance/compaction.py",
)
OWNERS = tuple(str(PACKAGE / name) for name in OWNERS)
STRIDE = 1 if os.environ.get("EVERY_LINE") else 16


class TimedOut(Exception):
    """What a handler of SIGALRM may raise. Unlike the other two, `except Exception` catches it."""


INTERRUPTS = (KeyboardInterrupt, SystemExit, TimedOut)


class Saved:
    """A home folder that can be put back quickly."""

    def __init__(self, home, catalog):
        self.home, self.database = home, Path(catalog._backend._engine.url.database)
        self.files = {path: path.read_bytes() for path in self.listing()}
        self.copy = sqlite3.connect(":memory:")
        with contextlib.closing(sqlite3.connect(self.database)) as live:
            live.backup(self.copy)

    def listing(self):
        return {Path(folder, name) for folder, _, names in os.walk(self.home) for name in names} - {self.database}

    def restore(self):
        present = self.listing()
        for path in present - self.files.keys():
            path.unlink()
        for path in self.files.keys() - present:
            path.write_bytes(self.files[path])
        with contextlib.closing(sqlite3.connect(self.database)) as live:
            self.copy.backup(live)


def quick_contents(catalog, known):
    """As `contents`, but it only looks for the older snapshots' files, and reads each version's rows once."""
    found = {}
    for name in catalog.list_tables():
        table = catalog.table(name)
        state = table._handle.load()
        assert all(os.path.exists(local_path(location)) for location in every_file(state))
        for label, ref in [] if is_companion(name) else [(name, "main"), ("staged", "staged")]:
            if head := state.metadata.head(ref):
                if (version := (head.manifest_list, state.metadata.schema)) not in known:
                    known[version] = rows(table.scan(ref=ref))
                found[label] = known[version]
    return found


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # one that strikes in a finalizer
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_interrupt_at_any_line_and_a_retry_give_each_row_once(isolated_home, monkeypatch, name):
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr("pyarrow.cpu_count", lambda: 1)  # only the main thread gets signals, so it does all the work
    swaps, swap = [], SqlBackend._swap
    monkeypatch.setattr(SqlBackend, "_swap", lambda *arguments: (swaps.append(None), swap(*arguments))[1])
    catalog = load_catalog()
    prepare(catalog)
    table, before, saved = catalog.load_table("db.t"), contents(catalog), Saved(isolated_home, catalog)

    def run(hook):
        saved.restore()
        swaps.clear()
        with each_line([PACKAGE], lambda line: hook((*line, len(swaps)))):
            OPERATIONS[name](catalog, table)

    points = {}
    run(lambda _: None)  # what is imported, built or decoded only once is no part of a commit
    after = contents(catalog)
    assert rows(duckdb_query(table)) == after["db.t"]
    run(lambda _: None)
    run(points.setdefault)
    chosen = [point for index, point in enumerate(points) if point[0].startswith(OWNERS) or index % STRIDE == 0]
    if name in MERGES and STRIDE > 1:
        chosen = chosen[8 * list(MERGES).index(name) :: 16]

    struck, known = [], {}
    for index, point in enumerate(chosen):

        def interrupt(reached, point=point, kind=INTERRUPTS[index % 3]):
            if reached == point:
                struck.append(point)
                raise kind

        try:
            run(interrupt)
            allowed = [after]
        except (*INTERRUPTS, IcebergError):
            assert struck[-1:] == [point], point
            assert is_unlocked(catalog), point  # while the exception still holds its frames
            allowed = [before, *halfway(name, before), after]
        assert quick_contents(catalog, known) in allowed, point
        OPERATIONS[name](catalog, table)
        assert quick_contents(catalog, known) == after, point
        assert index == len(chosen) - 1 or remembers(name, table), point
    assert contents(catalog) == after and remembers(name, table)
    assert len(struck) > 0.95 * len(chosen) > 20
    print(f"{name}: {len(struck)} interrupts, of {len(points)} points")
