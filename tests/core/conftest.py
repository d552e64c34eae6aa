import pytest

from tests.core.faults import Calls, intercept


@pytest.fixture
def calls():
    """Every storage and catalog call that the test makes from here on."""
    recorded = Calls()
    with intercept(recorded.record):
        yield recorded
