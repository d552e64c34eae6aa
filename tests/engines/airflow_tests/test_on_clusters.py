"""Airflow tasks on Ray and on Spark. Each engine gets an Airflow process of its own."""

import sys

import pytest

from tests.airflow_tests.launch import Outcomes, checks_in


@pytest.mark.parametrize("module", ["check_ray", "check_spark"])
def test_in_airflow(module, tmp_path):
    outcomes = Outcomes(sys.executable, tmp_path, [module])
    for check in checks_in(module):
        outcomes.require_passed(check)
