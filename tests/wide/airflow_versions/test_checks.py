"""The provider's checks on the Airflows that CI has no time for. 3.0.0 has no `dag.test()`, and is only deployed."""

import pytest

from tests.engines.airflow_tests.versions import checks_of, outcomes_by_version


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return outcomes_by_version(tmp_path_factory)


@pytest.mark.parametrize(("version", "check"), checks_of("2.10.3", "2.11.2", "3.1.8", "3.2.1"))
def test_in_airflow(outcomes, version, check):
    outcomes(version).require_passed(check)
