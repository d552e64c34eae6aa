"""What only a real process shows: its imports, a closed pipe and a terminal."""

import contextlib
import os
import pty
import re
import subprocess
import sys

import pyarrow as pa
import pytest

from iceberg_orchestrate import Run
from tests.support import rows, snapshots_of

COMMAND = [sys.executable, "-m", "iceberg_orchestrate.cli"]


@pytest.fixture(autouse=True)
def shared_bytecode(monkeypatch, tmp_path_factory):
    """Where Python is told to keep no bytecode, each process would spend seconds compiling its imports."""
    if os.environ.get("PYTHONDONTWRITEBYTECODE") and not os.path.exists(pa.__cached__):
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE")
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))


def on_a_terminal(*arguments, typed=""):
    ours, theirs = pty.openpty()
    environment = os.environ | {"COLUMNS": "80", "TERM": "xterm", "PYTHONUTF8": "1"}
    with subprocess.Popen([*COMMAND, *arguments], stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as child:
        os.close(theirs)
        os.write(ours, typed.encode())
        shown = b""
        with contextlib.suppress(OSError):  # how Linux reports the end
            while chunk := os.read(ours, 65536):
                shown += chunk
    os.close(ours)
    assert child.returncode == 0, shown
    return shown.decode()


def test_help_imports_nothing_heavy():
    arguments = [sys.executable, "-X", "importtime", *COMMAND[1:], "load", "--help"]
    imported = set(
        re.findall(r"\| +(\w+)", subprocess.run(arguments, capture_output=True, text=True, check=True).stderr)
    )
    assert "click" in imported
    assert not imported & {"pyarrow", "numpy", "rich", "fsspec", "sqlalchemy", "httpx", "lark", "yaml", "pendulum"}


def test_a_closed_pipe_ends_a_scan_quietly(catalog):
    data = pa.table({"n": range(500_000)})
    catalog.create_table("db.t", data.schema).append(data)
    pipe = subprocess.PIPE
    with subprocess.Popen([*COMMAND, "scan", "db.t", "--format", "csv"], stdout=pipe, stderr=pipe) as child:
        assert [child.stdout.readline() for _ in range(2)] == [b"n\n", b"0\n"]
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)


def test_a_terminal_gets_text_that_fits(orders):
    orders.append([{"id": 4}], run=Run("[red]:ok:\x1bc", job="a-job-whose-name-is-too-long-for-the-rest-of-the-line"))
    shown = re.sub(r"\x1b\[[01]m", "", on_a_terminal("history", "shop.orders"))
    assert r"[red]:ok:\x1bc" in shown
    assert "\x1b" not in shown
    assert all(str(snapshot.id) in shown for snapshot in snapshots_of(orders))
    assert max(map(len, shown.splitlines())) <= 80
    assert "No room for" in shown


def test_maintain_shows_its_plan_asks_and_draws_progress(orders):
    shown = on_a_terminal("maintain", "shop", "--min-input-files", "2", typed="y\n")
    assert re.search(r"compact \(dry run\).*\[y/N\].*rewriting files.*3/3.*compact: 3 data files", shown, re.DOTALL)
    assert (rows(orders, "id"), len(orders.scan().plan_files())) == ([1, 2, 3], 1)
