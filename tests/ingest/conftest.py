import pytest

from tests.ingest.landing import SCHEMA, Landing


@pytest.fixture
def landing(tmp_path):
    return Landing(tmp_path / "landing")


@pytest.fixture
def target(catalog):
    return catalog.create_table("db.t", SCHEMA)
