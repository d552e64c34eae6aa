"""Locations, the properties of each kind of storage, and file access through fsspec."""

import os
import sys

import fsspec
import pytest

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.errors import ConfigurationError, MissingExtra, MissingFile, UnsupportedFeature
from iceberg_orchestrate.storage.files import Storage
from iceberg_orchestrate.storage.filesystems import filesystem_options
from iceberg_orchestrate.storage.locations import parse_location
from tests.catalogs.contract import SCHEMA, some, strays
from tests.support import NOW, rows

AZURE = "abfss://box@acct.dfs.core.windows.net/t/f"


def options(location, properties):
    return filesystem_options(parse_location(location), properties)[0]


@pytest.mark.parametrize(
    "spellings",
    [
        ["/w/t/a", "file:/w/t/a", "file:///w/t/a", "file://localhost/w/t/a", "FILE:/w//t/./a"],
        [os.path.abspath("w/a"), "w/a", "file:w/a", "file://w/a"],
        ["s3://b/a%20b", "s3a://b/a%20b", "s3n://b/a%20b"],
        ["gs://b/a", "gcs://b/a"],
        [AZURE, AZURE.replace("abfss", "abfs")],
    ],
)
def test_spellings_of_one_file(spellings):
    assert len(set(map(parse_location, spellings))) == 1
    assert parse_location(spellings[0]) != parse_location(f"{spellings[0]}%20")


@pytest.mark.parametrize(
    ("location", "path"),
    [
        ("s3a://b/t/f", "b/t/f"),
        ("gs://b/t/f", "b/t/f"),
        (AZURE, "box/t/f"),
        ("wasbs://box@acct.blob.core.windows.net/t/f", "box/t/f"),
        ("abfs://box/t/f", "box/t/f"),
        ("hdfs://node:8020/t/f", "/t/f"),
    ],
)
def test_paths(location, path):
    assert filesystem_options(parse_location(location), {})[1] == path


def test_s3_properties():
    client = {"client.access-key-id": "c", "client.secret-access-key": "cs", "client.session-token": "ct"}
    assert options("s3://b", client).items() >= {"key": "c", "secret": "cs", "token": "ct"}.items()
    own = {"s3.access-key-id": "k", "s3.secret-access-key": "s", "client.region": "eu-west-1"}
    own |= {"s3.path-style-access": "True", "s3.request-timeout": "1.5", "s3.sse.type": "kms", "s3.sse.key": "id"}
    found = options("s3://b", client | own)
    assert (found["key"], found["secret"], found.get("token")) == ("k", "s", None)
    assert found["client_kwargs"] == {"region_name": "eu-west-1"}
    assert found["config_kwargs"].items() >= {"read_timeout": 1.5, "s3": {"addressing_style": "path"}}.items()
    assert found["s3_additional_kwargs"] == {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "id"}


def test_azure_takes_the_token_of_the_locations_account():
    tokens = {"adls.sas-token.other.dfs.core.windows.net": "no", "adls.sas-token.acct.dfs.core.windows.net": "yes"}
    expected = {"account_name": "acct", "account_host": "acct.blob.core.windows.net", "sas_token": "yes"}
    for location in (AZURE, "wasb://box@acct.blob.core.windows.net/f"):
        assert options(location, tokens | {"adls.account-name": "other", "adls.account-key": "k"}) == expected
    shared = {"adls.auth.shared-key.account.name": "acct", "adls.auth.shared-key.account.key": "k"}
    assert options("abfs://box/f", shared) == {"account_name": "acct", "account_key": "k", "anon": False}


def test_gcs_and_hdfs_properties():
    gcs = {"gcs.project-id": "p", "gcs.oauth2.token": "t", "gcs.service.host": "http://127.0.0.1:1"}
    assert options("gs://b", gcs) == {"project": "p", "token": "t", "endpoint_url": "http://127.0.0.1:1"}
    hdfs = {"hdfs.host": "named", "hdfs.port": "9000", "hdfs.user": "me"}
    assert options("hdfs:///f", hdfs) == {"host": "named", "port": 9000, "user": "me"}
    assert options("hdfs://service/f", hdfs) == {"host": "service", "port": 0, "user": "me"}


@pytest.mark.parametrize(
    ("properties", "raised", "message"),
    [
        ({"s3.access-key-id": "k"}, ConfigurationError, "Set both"),
        ({"s3.connect-timeout": "soon"}, ConfigurationError, "s3.connect-timeout is 'soon'"),
        ({"s3.sse.type": "custom"}, UnsupportedFeature, "s3.sse.type=custom"),
        ({"s3.remote-signing-enabled": "true"}, UnsupportedFeature, "remote signing"),
    ],
)
def test_s3_properties_that_cannot_work(properties, raised, message):
    with pytest.raises(raised, match=message):
        options("s3://b", properties)


@pytest.mark.parametrize(
    ("scheme", "module", "extra"),
    [("s3a", "s3fs", "s3"), ("gs", "gcsfs", "gcs"), ("abfss", "adlfs", "azure"), ("wasb", "adlfs", "azure")],
)
def test_a_missing_file_system_names_its_extra(monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(fsspec, "registry", {})
    with pytest.raises(MissingExtra, match=rf"iceberg-orchestrate\[{extra}\]"):
        Storage().read(f"{scheme}://b/f")


def test_an_unknown_scheme():
    with pytest.raises(ConfigurationError, match="No file system handles s4://"):
        Storage().read("s4://b/f")


@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_any_fsspec_file_system_holds_tables(tmp_path, scheme):
    root, storage = f"{scheme}://{tmp_path}/warehouse", Storage()
    table = load_catalog("lake", uri="sqlite://", warehouse=root).create_table("db.t", SCHEMA, ["region"])
    table.append(some(1, 2))
    table.upsert(some(2, 3), on=["id"])
    table.expire_snapshots(NOW)
    storage.write(orphan := f"{root}/db/t/data/orphan", b"0123456789")
    assert (storage.read(orphan, 2, 3), storage.read(orphan, 8)) == (b"234", b"89")
    assert storage.list_names(table.location) == ["data", "metadata"]
    assert table.remove_orphan_files(NOW, allow_recent=True).paths == (orphan,)
    assert (rows(table, "id"), strays(table), storage.list_names(f"{root}/none")) == ([1, 2, 3], set(), [])
    with pytest.raises(MissingFile):
        storage.read(orphan)
