"""The checks of new files on the Airflows that most managed services run."""

import pytest

from tests.airflow_tests.launch import Outcomes, checks_in, python_of


@pytest.fixture(scope="module", params=["2.11.0", "3.0.6"])
def outcomes(request, tmp_path_factory):
    return Outcomes(python_of(request.param), tmp_path_factory.mktemp(request.param), ["check_new_files"])


@pytest.mark.parametrize("check", checks_in("check_new_files"))
def test_in_airflow(outcomes, check):
    outcomes.require_passed(check)
