"""The part of the contract that is quick and needs no server. tests/engines/catalogs runs all of it."""

import pytest

from iceberg_orchestrate import load_catalog
from tests.catalogs import contract


@pytest.fixture(params=["sqlite", "hadoop"])
def catalog(request, tmp_path):
    settings = {"type": "hadoop"} if request.param == "hadoop" else {"uri": f"sqlite:///{tmp_path}/catalog.db"}
    return load_catalog("lake", warehouse=str(tmp_path / "warehouse"), **settings)


@pytest.fixture
def appends():
    return 4


class TestContract(contract.SingleWriter, contract.OwnCatalog, contract.Races):
    pass
