"""Random histories of a landing folder and its table, against a model in plain Python; and a fault at every call.

NEW_FILES_SEEDS makes a longer run.
"""

import contextlib
import itertools
import os
import random
import shutil
from unittest import mock

import pytest

from iceberg_orchestrate import AuditFailed, CommitConflict, IcebergError, NewFiles, Run, load_catalog
from iceberg_orchestrate.ingest.file_load import FileLoad
from iceberg_orchestrate.storage.cache import clear_caches
from tests.core.faults import intercept
from tests.engines.processes.test_every_call import Fault, Killed
from tests.ingest.landing import SCHEMA, Landing
from tests.support import NOW, metadata_of, pyiceberg_rows, rows, unreferenced_files

OPTIONS = {"on_change": "replace", "file_column": "origin", "bad_rows": "quarantine"}
QUICK = {"commit.status-check.min-wait-ms": 0, "commit.retry.min-wait-ms": 0}


@pytest.fixture(autouse=True)
def no_flush(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


def shown(catalog, suffix, *columns):
    return rows(catalog.table(f"db.t{suffix}"), *columns) if catalog.table_exists(f"db.t{suffix}") else []


def good_rows(files):
    return sorted((line, path) for path, lines in files.items() for line in lines if isinstance(line, int))


def check_logs(catalog, files):
    bad = [(path, n, line) for path, lines in files.items() for n, line in enumerate(lines, 2) if isinstance(line, str)]
    assert shown(catalog, "__quarantine", "file", "line", "text") == sorted(bad)
    assert shown(catalog, "__files", "file") == sorted(files)


class History:
    """`held` has what each branch holds: for each file, its lines as they were loaded."""

    def __init__(self, catalog, folder, seed):
        self.catalog, self.landing, self.random = catalog, Landing(folder), random.Random(seed)
        version = self.random.choice([1, 2, 3])
        self.table = catalog.create_table("db.t", SCHEMA, properties=QUICK, format_version=version)
        self.serial, self.folder, self.held, self.held_at = itertools.count(), {}, {"main": {}}, {}
        self.land()
        self.load()

    def land(self):
        lines = [n if self.random.random() < 0.7 else f"x{n},1" for n in itertools.islice(self.serial, 3)]
        lines = lines[: self.random.randint(0, 3)]
        self.folder[self.landing.put(f"{self.random.randint(0, 9)}.csv", *lines)] = lines

    def archive(self):
        if len(self.folder) > 1:
            os.remove(path := self.random.choice(sorted(self.folder)))
            del self.folder[path]

    def files(self):
        return NewFiles(self.landing.pattern, max_files=self.random.choice([None, 1, 2]), **OPTIONS)

    def load(self, branch="main", **options):
        self.table.append(self.files(), branch=branch, run=Run(str(self.random.randint(0, 3))), **options)
        if branch in metadata_of(self.table).refs:
            self.held[branch] = self.held.get(branch, self.held["main"]) | self.folder

    def load_after_a_kill(self):
        with contextlib.suppress(Killed, IcebergError), intercept(Fault(self.random.randint(0, 120), True)):
            self.table.append(self.files())
        self.load()

    def load_beside_a_rival(self):
        finish, due = FileLoad.finish, [self.load]
        with mock.patch.object(FileLoad, "finish", lambda *a: (due and due.pop()(), finish(*a))[1]):
            self.load()

    def audit(self):
        with contextlib.suppress(AuditFailed):
            self.load(audit=lambda _, passes=self.random.random() < 0.5: passes)  # noqa: B008

    def stage(self):
        self.load("staged")

    def publish(self):
        if "staged" in self.held:
            with contextlib.suppress(CommitConflict):
                if not self.table.publish("staged").skipped:
                    self.held["main"] = self.held["staged"]
            self.table.drop_branch("staged")
            del self.held["staged"]

    def refresh(self):
        self.table.overwrite(self.files())
        self.held["main"] = dict(self.folder)

    def roll_back(self):
        history = self.table.inspect.history().to_pylist()
        if earlier := sorted({h["snapshot_id"] for h in history if h["is_current_ancestor"]} & self.held_at.keys()):
            self.table.rollback(chosen := self.random.choice(earlier))
            self.held["main"] = self.held_at[chosen]

    def maintain(self):
        for table in map(self.catalog.table, self.catalog.list_tables()):
            if self.random.random() < 0.7:
                table.compact()
                table.expire_snapshots(NOW)
                table.remove_orphan_files(NOW, allow_recent=True)

    def check(self):
        self.held_at[self.table.snapshot().id] = self.held["main"]
        for branch, files in self.held.items():
            assert rows(self.table.scan(ref=branch), "id", "origin") == good_rows(files)
        check_logs(self.catalog, self.held["main"])


STEPS = [*["land"] * 6, "archive", "load", "load", "load_after_a_kill", "load_beside_a_rival", "audit"]
STEPS += ["stage", "publish", "refresh", "roll_back", "maintain"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("NEW_FILES_SEEDS", 2))))
def test_any_history_gives_each_row_once(catalog, tmp_path, seed):
    history = History(catalog, tmp_path / "landing", seed)
    for step in history.random.choices(STEPS, k=50):
        print(step)
        getattr(history, step)()
        history.check()
    assert rows(pyiceberg_rows(history.table), "id", "origin") == good_rows(history.held["main"])


@pytest.mark.parametrize(("kill", "first"), [(False, 0), (True, 4)], ids=["failed", "killed"])
def test_a_fault_at_any_call_and_a_retry_give_each_row_once(isolated_home, tmp_path, kill, first):
    """A load makes five commits, so the two kinds of fault take turns at some of its calls. EVERY_LINE=1 takes all."""
    catalog, landing, saved = load_catalog(), Landing(tmp_path / "landing"), tmp_path / "saved"
    table, files = catalog.create_table("db.t", SCHEMA, properties=QUICK), NewFiles(landing.pattern, **OPTIONS)
    before = {landing.put("a.csv", 1, "bad"): [1, "bad"]}
    table.append(files)
    for name in catalog.list_tables():
        catalog.table(name).set_properties(QUICK)
    after = {landing.put("a.csv", "worse", 2): ["worse", 2], landing.put("b.csv", 3): [3]}
    shutil.copytree(isolated_home, saved)
    for at in itertools.count() if os.environ.get("EVERY_LINE") else itertools.count(first, 9):
        catalog._backend._engine.dispose()
        shutil.rmtree(isolated_home)
        shutil.copytree(saved, isolated_home)
        clear_caches()
        with contextlib.suppress(IcebergError, Killed), intercept(fault := Fault(at, kill)):
            table.append(files)
        assert rows(table, "id", "origin") in (good_rows(before), good_rows(after)), f"fault {at}"
        table.append(files)
        assert rows(table, "id", "origin") == good_rows(after), f"retry after fault {at}"
        check_logs(catalog, after)
        if not fault.struck:
            break
    assert at > 50 and not unreferenced_files(table)
