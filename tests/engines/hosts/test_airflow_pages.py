"""Airflow's tutorial and recipe run in Airflow's process: see airflow_pages.py."""

import sys

from tests.airflow_tests.launch import run_pytest


def test_the_pages_do_what_they_say(tmp_path):
    checks = ["tests/engines/hosts/airflow_pages.py", "--show-capture=no"]
    done = run_pytest(sys.executable, tmp_path, checks, capture_output=True, timeout=900)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2000:]
