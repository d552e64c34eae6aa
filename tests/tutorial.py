"""Follows a tutorial as its reader does: saves its files, types its commands, clicks, and compares what is printed."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from click.testing import CliRunner

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.cli.app import main
from tests.support import ROOT, duckdb_query, pyiceberg_rows, rows, snapshots_of

_DONE = "the command ended with"
_PARTS = re.compile(
    r"```sh\n(?P<command>[^`]*)```(?:\n\n```text\n(?P<shown>[^`]*)```)?"
    r"|```python\n(?P<file># (?P<path>[^\s,]+)(?P<continued>, continued)?\n[^`]*)```"
    r"|\*\*(?P<label>[^*]+)\*\*"
)
# Times, snapshot ids and run ids, which differ from reader to reader.
_VARIES = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\dZ|\b\d{12,}\b|\b[0-9a-f]{8}\b\S*|\b(asset_triggered|manual)__\S+")


class Terminal(contextlib.AbstractContextManager):
    """One bash with job control, as in a terminal. What it has started ends with it."""

    def __init__(self, folder, variables):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        # Tests that run as a background job ignore SIGINT. Dagster would inherit that, and then ignore SIGTERM too.
        session = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
        self._bash = subprocess.Popen(["bash"], cwd=folder, env=variables, text=True, **session, **pipes)
        self._started = set()
        self.run("set -m")

    def run(self, commands):
        """Whether every command succeeded, and what they printed."""
        self._started |= set(psutil.Process(self._bash.pid).children(recursive=True))
        self._bash.stdin.write(f"failed=0; trap failed=1 ERR\n{{\n{commands}\n}} < /dev/null\necho {_DONE} $failed\n")
        self._bash.stdin.flush()
        printed = ""
        while _DONE not in (line := self._bash.stdout.readline()):
            assert line, f"The shell has ended.\n{printed}"
            printed += line
        return line.split()[-1] == "0", printed

    def still_running(self, after_seconds=0):
        _, alive = psutil.wait_procs(self._started, after_seconds)
        return [process for process in alive if _is_running(process)]

    def __exit__(self, *error):
        self.run(":")
        for process in self.still_running():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._bash.kill()
        self._bash.wait()


def _is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


class Reader:
    """A subclass stands for the orchestrator. `labels` has what to do where the page names a button or a status."""

    patience_seconds = 0

    def __init__(self, page, terminal, folder):
        self.text, self.terminal, self.folder = (ROOT / "docs" / "tutorials" / page).read_text(), terminal, folder
        self.labels, self.last_saved = {}, None

    def follow(self):
        parts = list(_PARTS.finditer(self.text))
        assert sum(part[0].count("```") for part in parts) == self.text.count("```"), "A block would not be run."
        for part in parts:
            print(time.strftime("%X"), part[0].strip("`*\n").replace("\n", " ")[:100], flush=True)
            if part["label"]:
                self.labels[part["label"]]()
            elif part["file"]:
                self.save(self.folder / part["path"], part["file"], bool(part["continued"]))
            elif part["shown"]:
                self.look(part["command"], part["shown"])
            else:
                self.type(part["command"])

    def save(self, path, text, is_continued):
        path.write_text(f"{path.read_text()}\n\n{text}" if is_continued else text)
        self.last_saved = path

    def type(self, commands):
        succeeded, printed = self.terminal.run(commands)
        assert succeeded, f"{commands}\n{printed}"

    def look(self, command, shown):
        def is_shown():
            printed = self.output_of(command)
            assert _words(printed) == _words(shown), f"{command}\n{printed}"

        self.wait_until(is_shown)

    def output_of(self, command):
        return self.terminal.run(command)[1]

    def wait_until(self, check):
        deadline = time.monotonic() + self.patience_seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(AssertionError):
                return check()
            time.sleep(5)
        return check()


def _words(text):
    return [_VARIES.sub("…", line).split() for line in text.splitlines()]


def new_users_variables():
    ours = ("AIRFLOW", "DAGSTER_HOME", "ICEBERG_ORCHESTRATE", "PYTHON", "PYTEST", "VIRTUAL_ENV")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {"no_proxy": "127.0.0.1"}


def check_tables(folder: Path, monkeypatch):
    """What both tutorials leave behind, as other engines read it."""
    monkeypatch.setenv("ICEBERG_ORCHESTRATE_HOME", str(folder / "lake"))
    orders, customers, revenue, payouts = (
        load_catalog().load_table(f"shop.{name}") for name in ("orders", "customers", "revenue", "payouts")
    )
    for read in (pyiceberg_rows, duckdb_query):
        assert rows(read(orders)) == [(1, 1, 30), (2, 2, 12), (3, 1, 8)]
        assert rows(read(customers), "name", "country") == [("Ada", "Norway"), ("Bo", "Denmark")]
        assert rows(read(revenue)) == [("Denmark", 1, 12), ("Norway", 2, 38)]
        assert rows(read(payouts)) == [(1, 5)]
    assert len(orders.scan().plan_files()) == len(snapshots_of(payouts)) == 1


def save_files(page, folder):
    """Save each block of a recipe whose first line is a comment with the name of its file."""
    for text, path in re.findall(r"```\w+\n((?:#|--) (\S+\.\w+)\n[^`]*)```", (ROOT / page).read_text()):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


class ReaderWithoutServers(Reader):
    """It is installed already, and `run_what_is_due` does in this process what the servers would start."""

    def type(self, commands):
        if "pip install" in commands:
            commands = "mkdir shop && cd shop"
        elif "kill -9" in commands:
            assert int((self.folder / "task.pid").read_text()) == os.getpid()
            return
        left_out = re.compile(r"&$|^airflow db migrate|^kill ")
        super().type("\n".join(":" if left_out.search(line) else line for line in commands.splitlines()))

    def look(self, command, shown):
        self.run_what_is_due()
        super().look(command, shown)

    def output_of(self, command):
        program, *arguments = shlex.split(command)
        assert program == "iceberg-orchestrate"
        return CliRunner().invoke(main, arguments).output


def installed_variables():
    """As if the tutorial's install had given the environment of these tests."""
    return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def die_instead_of_hanging(monkeypatch):
    """Returns the list of hangs so far."""
    sleep, hangs = time.sleep, []

    def sleep_or_die(seconds):
        if seconds == 600:
            hangs.append(seconds)
            raise ConnectionError("The worker is gone.")
        sleep(seconds)

    monkeypatch.setattr(time, "sleep", sleep_or_die)
    return hangs
