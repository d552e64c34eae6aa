"""The checks on the newest Airflow that `make test` has no time for."""

import sys

import pytest

from tests.airflow_tests.launch import Outcomes, checks_in
from tests.airflow_tests.test_provider import SLOW_MODULES


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return Outcomes(sys.executable, tmp_path_factory.mktemp("airflow"), SLOW_MODULES)


@pytest.mark.parametrize("check", checks_in(*SLOW_MODULES))
def test_in_airflow(outcomes, check):
    outcomes.require_passed(check)
