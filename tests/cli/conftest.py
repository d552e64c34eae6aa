import json
import shlex
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pytest
from click.testing import CliRunner

from iceberg_orchestrate import Run
from iceberg_orchestrate.cli.app import main


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)  # a bare NaN is not JSON


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command line in this process, in the test's folder, and checks its exit code. None is any failure."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more, code=0):
        arguments = [*shlex.split(line), *map(str, more)]
        result = CliRunner().invoke(main, arguments, prog_name="iceberg-orchestrate", catch_exceptions=False)
        assert result.exit_code == code or (code is None and result.exit_code), result.output
        return Outcome(result.exit_code, result.stdout_bytes.decode(), result.stderr)

    return run


@pytest.fixture
def save(tmp_path):
    def write(name, text):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return Path(name)

    return write


@pytest.fixture
def answer(monkeypatch):
    """Puts a person at the terminal. `reply` is a flag, or a function that gives one. Returns the questions asked."""

    def seat(reply):
        questions = []

        def confirm(question, **_):
            questions.append(question)
            return reply() if callable(reply) else reply

        monkeypatch.setattr("iceberg_orchestrate.cli.terminal.can_ask", lambda: True)
        monkeypatch.setattr("iceberg_orchestrate.cli.loading.can_ask", lambda: True)
        monkeypatch.setattr("click.confirm", confirm)
        return questions

    return seat


@pytest.fixture
def orders(catalog):
    """Three runs, r1 to r3, of one row each."""
    table = catalog.create_table("shop.orders", pa.schema({"id": pa.int64(), "region": pa.string()}))
    for number, region in enumerate(["eu", "us", "eu"], 1):
        table.append([{"id": number, "region": region}], run=Run(f"r{number}", orchestrator="cron", job="nightly"))
    return table
