"""Watching, failing and interleaving the calls that reach storage and the catalog's database."""

import contextlib
import sqlite3
import sys
import threading

import pytest

from iceberg_orchestrate.catalog.sql import SqlBackend
from iceberg_orchestrate.storage.files import Storage

STORAGE_CALLS = ("read", "write", "delete", "exists", "list_files", "flush")
STORAGE_CONTEXTS = ("open_input", "open_output")
CATALOG_CALLS = ("_pointer", "_swap")


@contextlib.contextmanager
def intercept(hook):
    """`hook(name, argument, moment)` runs "before" and "after" each call, and may raise."""

    def wrap(name, original):
        def call(self, argument, *rest, **options):
            hook(name, argument, "before")
            result = original(self, argument, *rest, **options)
            hook(name, argument, "after")
            return result

        @contextlib.contextmanager
        def enter(self, argument, *rest):
            hook(name, argument, "before")
            with original(self, argument, *rest) as file:
                yield file
            hook(name, argument, "after")

        return enter if name in STORAGE_CONTEXTS else call

    with pytest.MonkeyPatch.context() as patch:
        for owner, names in ((Storage, STORAGE_CALLS + STORAGE_CONTEXTS), (SqlBackend, CATALOG_CALLS)):
            for name in names:
                patch.setattr(owner, name, wrap(name, getattr(owner, name)))
        yield


class Calls(list):
    def record(self, name, argument, moment):
        if moment == "before":
            self.append((name, argument))

    def paths(self, name, containing=""):
        return [argument for called, argument in self if called == name and containing in argument]

    def manifests_read(self):
        return [p for p in self.paths("read") if p.endswith(".avro") and "/snap-" not in p]


@contextlib.contextmanager
def just_before_commit(rival, times=1):
    """Run `rival` after a write has been prepared, right before it moves the table's pointer."""
    left, inside = [times], threading.local()

    def hook(name, _, moment):
        if (name, moment) == ("_swap", "before") and left[0] and not getattr(inside, "rival", False):
            left[0] -= 1
            inside.rival = True
            try:
                rival()
            finally:
                inside.rival = False

    with intercept(hook):
        yield
    assert left[0] < times, "the write never tried to commit"


@contextlib.contextmanager
def answer_lost(error, meanwhile=lambda: None, when=lambda: True):
    """The first commit after which `when()` holds is applied, `meanwhile` runs, and its caller gets `error`."""
    real, pending = SqlBackend.commit_together, [True]

    def commit(*arguments):
        state = real(*arguments)
        if pending and when():
            pending.clear()
            meanwhile()
            raise error("injected")
        return state

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SqlBackend, "commit_together", commit)
        yield


@contextlib.contextmanager
def each_line(folders, hook):
    """`hook((file, line))` runs before each line that this thread runs in those folders, and may raise."""
    folders = tuple(map(str, folders))

    def in_frame(frame, event, _):
        if event == "line":
            hook((frame.f_code.co_filename, frame.f_lineno))
        return in_frame

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: in_frame if frame.f_code.co_filename.startswith(folders) else None)
    try:
        yield
    finally:
        sys.settrace(before)


def is_unlocked(catalog):
    """Whether another process could commit to this SQLite catalog right now."""
    with contextlib.closing(sqlite3.connect(catalog._backend._engine.url.database, timeout=0)) as other:
        try:
            other.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError:
            return False
    return True
