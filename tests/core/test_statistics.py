"""Other engines' statistics files through maintenance. tests/wide/trino has Trino judge them."""

from pathlib import Path

import pyarrow as pa
import pytest

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.catalog.sql import SqlBackend
from iceberg_orchestrate.commit.loop import commit
from iceberg_orchestrate.errors import CatalogError, CommitConflict, CommitUnknown
from iceberg_orchestrate.spec.updates import set_statistics
from iceberg_orchestrate.storage.locations import local_path
from tests.support import NOW, metadata_of, pyiceberg_table, rows


def analyzed(catalog):
    """A table of two files, and the path of its statistics."""
    properties = {"commit.status-check.min-wait-ms": 0}
    table = catalog.create_table("db.t", pa.schema([("n", pa.int64())]), properties=properties)
    table.append([{"n": 1}])
    head = table.snapshot(table.append([{"n": 2}]).snapshot_id)
    path = Path(local_path(table.location), "metadata", "query.stats")
    path.write_text("sketch")
    blob = {"type": "apache-datasketches-theta-v1", "snapshot-id": head.id, "sequence-number": 2, "fields": [1]}
    file = {"snapshot-id": head.id, "statistics-path": str(path), "file-size-in-bytes": 6}
    file |= {"file-footer-size-in-bytes": 1, "blob-metadata": [blob | {"properties": {"ndv": "2"}}]}
    commit(table._handle, lambda attempt: attempt.apply([set_statistics(file)]))
    return table, path


def described(table):
    return {file.snapshot_id: file for file in pyiceberg_table(table).metadata.statistics}


def refuse_statistics(patch, error):
    real, refused = SqlBackend.commit_together, []

    def send(backend, commits):
        if any(update["action"] == "set-statistics" for update in commits[0].updates):
            refused.append(error)
            raise error("injected")
        return real(backend, commits)

    patch.setattr(SqlBackend, "commit_together", send)
    return refused


@pytest.mark.parametrize("kind", ["sql", "hadoop", "bridge"])
def test_statistics_follow_rewrites_and_outlive_expiry(tmp_path, kind):
    settings = {"type": "hadoop"} if kind == "hadoop" else {"uri": f"sqlite:///{tmp_path}/catalog.db"}
    settings |= {"py-catalog-impl": "pyiceberg.catalog.sql.SqlCatalog"} if kind == "bridge" else {}
    check_that_statistics_last(load_catalog("lake", warehouse=f"file://{tmp_path}/warehouse", **settings))


def check_that_statistics_last(catalog):
    table, path = analyzed(catalog)
    [original] = described(table).values()
    for rewrite in (table.rewrite_manifests, table.compact):
        head = rewrite().snapshot_id
        assert described(table)[head] == original.model_copy(update={"snapshot_id": head})
        assert table.expire_snapshots(NOW).changed
        assert list(described(table)) == [head] and path.exists()
    table.remove_orphan_files(NOW, allow_recent=True)
    assert path.exists()


def test_statistics_are_not_passed_off_as_those_of_other_rows(catalog):
    table, path = analyzed(catalog)
    table.append([{"n": 3}])
    table.compact()
    table.expire_snapshots(NOW)
    assert not described(table) and not path.exists()


def test_expiry_carries_what_a_rewrite_did_not(catalog):
    table, path = analyzed(catalog)
    with pytest.MonkeyPatch.context() as patch:
        refuse_statistics(patch, CatalogError)
        rewritten = table.compact().snapshot_id
    table.append([{"n": 3}])
    before = table.metadata_location
    estimate = table.expire_snapshots(NOW, retain_last=2, dry_run=True)
    assert table.metadata_location == before
    assert table.expire_snapshots(NOW, retain_last=2).paths == estimate.paths
    assert list(described(table)) == [rewritten] and path.exists()


@pytest.mark.parametrize("error", [CatalogError, CommitConflict, CommitUnknown])
def test_a_catalog_that_refuses_statistics_fails_no_maintenance(catalog, monkeypatch, caplog, error):
    table, _ = analyzed(catalog)
    refused = refuse_statistics(monkeypatch, error)
    assert table.compact().after.data_files == 1
    assert 1 <= len(refused) <= 8 and "statistics of db.t were not carried over" in caplog.text
    assert table.expire_snapshots(NOW).expired_snapshots == 2
    assert rows(table) == [1, 2] and not metadata_of(table).entries("statistics")
