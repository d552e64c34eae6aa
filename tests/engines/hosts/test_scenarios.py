"""One suite of scenarios through Dagster, Airflow and the command. It runs in Airflow's process: see scenarios.py."""

import sys

from tests.airflow_tests.launch import run_pytest


def test_every_host_gives_the_same_tables(tmp_path):
    done = run_pytest(sys.executable, tmp_path, ["tests/engines/hosts/scenarios.py"], capture_output=True, timeout=900)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2000:]
