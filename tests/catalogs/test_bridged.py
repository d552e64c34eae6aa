"""The bridge over PyIceberg's own SQL and REST catalogs."""

import json
import logging
import pickle
import time
from datetime import UTC, datetime

import pytest
from pyiceberg.catalog.rest.auth import AuthManager
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.exceptions import CommitFailedException, WaitingForLockException

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.errors import CatalogError, CommitConflict, HistoryExpired
from iceberg_orchestrate.storage.files import Storage
from tests.catalogs.contract import SCHEMA, some
from tests.catalogs.test_rest import QUICK, key_for, table_on
from tests.support import NOW, files_on_disk, rows

REST = {"py-catalog-impl": "pyiceberg.catalog.rest.RestCatalog", "type": "rest"}  # Airflow always sets a type


@pytest.fixture
def table(tmp_path):
    place = {"uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": f"file://{tmp_path}/warehouse"}
    catalog = load_catalog("lake", **place, **{"py-catalog-impl": "pyiceberg.catalog.sql.SqlCatalog"})
    return catalog.create_table("db.t", SCHEMA, properties=QUICK)


class InvalidOperationException(Exception):
    """Hive's own needs Thrift."""


def fail_commits(monkeypatch, times, cause):
    real, left = SqlCatalog.commit_table, [times]

    def commit(*arguments):
        if left[0]:
            left[0] -= 1
            raise CommitFailedException("the metastore's words") from cause
        return real(*arguments)

    monkeypatch.setattr(SqlCatalog, "commit_table", commit)


@pytest.mark.parametrize(("times", "cause"), [(4, None), (12, WaitingForLockException())], ids=["version", "lock"])
def test_a_busy_metastore_is_tried_again(table, monkeypatch, times, cause):
    fail_commits(monkeypatch, times, cause)
    table.append(some(1))
    assert rows(table, "id") == [1]


@pytest.mark.parametrize(("cause", "raised"), [(None, CatalogError), (WaitingForLockException(), CommitConflict)])
def test_a_metastore_that_never_gives_in_is_quoted(table, monkeypatch, cause, raised):
    table.set_properties({"commit.retry.num-retries": 8})
    fail_commits(monkeypatch, 99, cause)
    with pytest.raises(raised, match="the metastore's words"):
        table.append(some(1))
    assert files_on_disk(table, ".parquet") == files_on_disk(table, ".avro") == set()


def test_hive_gets_quick_looks_at_its_lock_and_few_warnings(monkeypatch, caplog):
    given = {}
    monkeypatch.setattr("pyiceberg.catalog.load_catalog", lambda name, **settings: given.update(settings))
    load_catalog("lake", uri="thrift://127.0.0.1:1", **{"lock-check-retries": 7})._backend._open()
    assert (given["lock-check-max-wait-time"], given["lock-check-retries"]) == ("0.05", "7")
    for _ in range(20):
        logging.getLogger("pyiceberg.catalog.hive").warning("Wait on lock for db.t")
    assert len(caplog.records) == 1


def test_hives_refusal_of_a_change_of_columns_names_its_setting(table, monkeypatch):
    def refuse(*_):
        raise InvalidOperationException("The following columns have types incompatible with the existing columns")

    monkeypatch.setattr(SqlCatalog, "commit_table", refuse)
    with pytest.raises(CatalogError, match="types incompatible.*disallow.incompatible.col.type.changes=false"):
        table.drop_column("id")


def test_time_travel_into_the_gap_that_pyicebergs_expiry_leaves(table):
    moments = []
    for number in range(4):
        table.append(some(number))
        if number == 0:
            table.create_tag("first")
        time.sleep(0.003)
        moments.append(datetime.now(UTC))
        time.sleep(0.003)
    table.expire_snapshots(NOW, retain_last=2)
    with pytest.raises(HistoryExpired, match="not known which was current"):
        table.scan(as_of=moments[1])
    assert [table.scan(as_of=moment).count() for moment in moments[2:]] == [3, 4]


class Scoped(AuthManager):
    def __init__(self, scopes):
        self.scopes = scopes

    def auth_header(self):
        return f"Bearer {'+'.join(self.scopes)}"


def test_a_list_reaches_a_custom_login_as_a_list(server):
    server.tokens = ["a+b"]
    auth = {"type": "custom", "impl": f"{__name__}.Scoped", "custom": {"scopes": ["a", "b"]}}
    assert load_catalog("lake", uri=server.uri, auth=auth, **REST).list_namespaces() == []


def test_vended_credentials_are_renewed_also_in_a_worker(server, clock):
    table_on(server)
    metadata, location = server.tables["db", "t"]
    Storage().write(location, json.dumps(metadata.document).encode())

    def keys():
        end = int(clock.now + 3600)
        config = {"s3.access-key-id": f"until-{end}", "s3.session-token-expires-at-ms": str(end * 1000)}
        return {"storage-credentials": [{"prefix": metadata.location, "config": config}]}

    server.with_table = keys
    catalog = load_catalog("lake", uri=server.uri, **REST, **{"s3.session-token": "my own"})
    storage = pickle.loads(pickle.dumps(catalog.table("db.t")._handle.load().storage))
    clock.now += 3500
    assert key_for(storage) == f"until-{int(clock.now + 3600)}"
    assert not storage._properties_for("s3://b/t/f")["s3.session-token"]
    server.with_table = lambda: {"config": {"s3.region": "eu-west-1"}}
    own = {"s3.access-key-id": "mine", "s3.session-token": "my own"}
    storage = load_catalog("lake", uri=server.uri, **REST, **own).table("db.t")._handle.load().storage
    assert storage._properties_for("s3://b/t/f").items() >= (own | {"s3.region": "eu-west-1"}).items()
