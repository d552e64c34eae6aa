"""The whole contract on every catalog that this library speaks itself."""

import pytest

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.steps.doctor import examine
from tests.catalogs import contract


@pytest.fixture(params=["sqlite", "postgres", "rest", "hadoop-disk", "hadoop-minio"])
def catalog(request, tmp_path):
    match request.param:
        case "sqlite":
            return load_catalog("lake", uri=f"sqlite:///{tmp_path}/catalog.db", warehouse=tmp_path / "warehouse")
        case "postgres":
            return load_catalog("lake", uri=request.getfixturevalue("postgres"), warehouse=tmp_path / "warehouse")
        case "rest":
            return load_catalog("lake", uri=request.getfixturevalue("rest_server"))
        case "hadoop-disk":
            return load_catalog("lake", type="hadoop", warehouse=tmp_path / "warehouse")
    minio = request.getfixturevalue("minio")
    return load_catalog("lake", type="hadoop", warehouse=f"s3://{minio.bucket}/{contract.unique()}", **minio.properties)


@pytest.fixture
def appends():
    return 10


def test_the_doctor_finds_nothing_wrong(catalog):
    before = catalog.list_namespaces()
    found = {verdict.check: verdict.outcome for verdict in examine(catalog, None) if verdict.outcome != "ok"}
    assert found == ({} if contract.has_transactions(catalog) else {"two tables": "limited"})
    assert catalog.list_namespaces() == before


class TestContract(contract.SingleWriter, contract.OwnCatalog, contract.Races, contract.MoreRaces):
    pass


@pytest.mark.parametrize("catalog", ["sqlite", "postgres"], indirect=True)
class TestSql(contract.SqlRaces):
    pass
