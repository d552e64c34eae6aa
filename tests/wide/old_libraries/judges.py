"""A pytest plugin for the old environments, whose DuckDB and PyIceberg cannot work with Iceberg tables.

The judges of tests/support.py run in a process of .venv instead, so the newest libraries read what the old ones wrote.
"""

import functools
import io
import operator
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pyarrow as pa
import pytest
from sqlalchemy.pool import NullPool

from tests import support

_kept = []  # in the judge's process: what the tests hold a Remote for


class Remote:
    """An object in the judge's process."""

    def __init__(self, number):
        self._number = number

    def __getattr__(self, name):
        found = _ask(getattr, self, name, NotImplemented)
        if found is NotImplemented:
            raise AttributeError(name)
        return found

    def __eq__(self, other):
        return _ask(operator.eq, self, other)

    def __str__(self):
        return _ask(str, self)

    def __call__(self, *arguments, **options):
        return _ask(operator.call, self, *arguments, **options)

    def __getitem__(self, key):
        return _ask(operator.getitem, self, key)

    def __enter__(self):
        return _ask(getattr, self, "__enter__")()

    def __exit__(self, kind, error, _):
        return _ask(getattr, self, "__exit__")(kind, error, None)


class _Sender(pickle.Pickler):
    def persistent_id(self, value):
        if isinstance(value, Remote):
            return "kept", value._number
        if isinstance(value, pa.Table):
            sink = io.BytesIO()
            with pa.ipc.new_stream(sink, value.schema) as writer:
                writer.write_table(value)
            return "rows", sink.getvalue()
        is_theirs = callable(value) or type(value).__module__.startswith("pyiceberg")
        if __name__ == "__main__" and is_theirs and not isinstance(value, type | int | str):
            _kept.append(value)
            return "remote", len(_kept) - 1
        return None


class _Receiver(pickle.Unpickler):
    def persistent_load(self, reference):
        kind, content = reference
        if kind == "rows":
            return pa.ipc.open_stream(content).read_all()
        return _kept[content] if kind == "kept" else Remote(content)


@functools.cache
def _judge():
    command = [support.ROOT / ".venv/bin/python", "-m", __name__]
    return subprocess.Popen(command, cwd=support.ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _ask(function, *arguments, **options):
    _Sender(_judge().stdin).dump((os.getcwd(), function, arguments, options))
    _judge().stdin.flush()
    answer, failure = _Receiver(_judge().stdout).load()
    assert not failure, failure
    return answer


def _serve():
    while sys.stdin.buffer.peek(1):
        folder, function, arguments, options = _Receiver(sys.stdin.buffer).load()
        os.chdir(folder)
        try:
            if isinstance(function, str):
                function = getattr(support, function)
            answer = function(*arguments, **options), None
        except Exception as error:
            answer = None, f"The judge failed: {error!r}"
        _Sender(sys.stdout.buffer).dump(answer)
        sys.stdout.buffer.flush()


def _of_table(name, table, *arguments, **options):
    return _ask(name, SimpleNamespace(metadata_location=table.metadata_location), *arguments, **options)


def _pyiceberg_catalog(catalog):
    backend = SimpleNamespace(properties=dict(catalog._backend.properties))
    return _ask("pyiceberg_catalog", SimpleNamespace(name=catalog.name, _backend=backend))


@functools.cache
def _plain_duckdb():
    import duckdb

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("SET TimeZone = 'UTC'")
    return connection


def pytest_collection_modifyitems(items):
    for item in items:
        if item.name.endswith("[bridge]"):
            item.add_marker(pytest.mark.skip(reason="PyIceberg's SQL catalog needs SQLAlchemy 2"))


def pytest_configure():
    NullPool.checkedout = lambda _: 0  # SQLAlchemy 1.4's pool for SQLite keeps no connection, and so no count of them
    support.duckdb_connection, support.pyiceberg_catalog = _plain_duckdb, _pyiceberg_catalog
    for name in ("duckdb_query", "pyiceberg_rows", "pyiceberg_table"):
        setattr(support, name, functools.partial(_of_table, name))


if __name__ == "__main__":
    _serve()
