"""The bridge over PyIceberg's Glue catalog, on moto. moto accepts a stale version, so there is no race here."""

import pytest
from pyiceberg.catalog.glue import GlueCatalog
from pyiceberg.exceptions import CommitFailedException

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.errors import CatalogError, UnsupportedFeature
from tests.catalogs import contract
from tests.engines import servers
from tests.support import NOW, rows


@pytest.fixture
def catalog(moto, tmp_path):
    login = {"access-key-id": servers.ACCESS_KEY, "secret-access-key": servers.SECRET_KEY, "region": servers.REGION}
    glue = login | {"endpoint": moto.endpoint}
    return load_catalog("lake", type="glue", warehouse=f"file://{tmp_path}/warehouse", glue=glue, **moto.properties)


class TestContract(contract.SingleWriter):
    pass


def test_glue_lists_the_current_columns_for_athena(catalog, moto):
    table = contract.new_table(catalog, location=f"s3://{moto.bucket}/{contract.unique()}")
    table.rename_column("region", "area")
    table.append([{"id": 1, "area": "north", "amount": 1.5}], evolve_schema=True)
    entry = moto.client("glue").get_table(DatabaseName=table.name.partition(".")[0], Name="t")["Table"]
    columns = entry["StorageDescriptor"]["Columns"]
    current = [(c["Name"], c["Type"]) for c in columns if c["Parameters"]["iceberg.field.current"] == "true"]
    assert current == [("id", "bigint"), ("area", "string"), ("amount", "double")]
    assert entry["Parameters"]["metadata_location"] == table.metadata_location
    assert contract.agreed(table) == [(1, "north", 1.5)]


def test_a_commit_that_comes_between_our_look_and_pyicebergs(catalog):
    table = contract.new_table(catalog)
    first = table.append(contract.some(1)).snapshot_id
    table.overwrite(contract.some(2))

    def late_commit(*arguments):
        patch.undo()
        table.create_tag("keep", first)
        return GlueCatalog.commit_table(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GlueCatalog, "commit_table", late_commit)
        table.expire_snapshots(NOW)
    assert rows(table.scan(ref="keep"), "id") == [1]


def test_a_lasting_refusal_is_not_retried_as_a_conflict(catalog, monkeypatch):
    def refuse(*_):
        raise CommitFailedException("never")

    table = contract.new_table(catalog, properties={"commit.retry.num-retries": 2})
    monkeypatch.setattr(GlueCatalog, "commit_table", refuse)
    with pytest.raises(CatalogError, match="never"):
        table.append(contract.some(1))
    assert contract.strays(table) == set()


def test_an_upgrade_to_version_3_is_refused(catalog):
    table = contract.new_table(catalog)
    with pytest.raises(UnsupportedFeature, match="format version 3"):
        table.upgrade_format(3)
    assert table.format_version == 2
