import logging

import pytest

from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture
def warnings(caplog):
    """Gives the library's warnings since it was last called."""

    def taken():
        found = [r for r in caplog.records if r.name.startswith("iceberg_orchestrate") and r.levelno == logging.WARNING]
        caplog.clear()
        return [record.getMessage() for record in found]

    return taken
