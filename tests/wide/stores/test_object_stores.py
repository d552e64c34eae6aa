"""Azure's and Google's emulators, under a SQL catalog. PyIceberg, with its own use of adlfs and gcsfs, judges."""

import contextlib
import itertools
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qsl

import aiohttp
import httpx
import pytest
from azure.storage.blob import BlobServiceClient, generate_container_sas

from iceberg_orchestrate import Run, load_catalog
from iceberg_orchestrate.steps.doctor import examine
from iceberg_orchestrate.storage.files import Storage
from iceberg_orchestrate.storage.filesystems import open_filesystem
from iceberg_orchestrate.storage.locations import parse_location
from tests.catalogs.contract import SCHEMA, some, strays, unique
from tests.catalogs.loopback import Proxy, self_signed
from tests.catalogs.renewal import require_open_files_go_on
from tests.engines import servers
from tests.support import NOW, rows

ACCOUNT, KEY = "lab", "ZHVtbXk="
AZURE = f"abfss://lake@{ACCOUNT}.dfs.core.windows.net"


def answers(url):
    def ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False)

    return ready


def connection_string(endpoint):
    return f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={endpoint}/{ACCOUNT}"


@pytest.fixture(scope="module")
def azurite():
    program, port = servers.ENGINES / "azurite/node_modules/azurite/dist/src/blob/main.js", servers.free_port()
    command = ["node", program, "--blobHost", "127.0.0.1", "--blobPort", str(port)]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    endpoint, settings = f"http://127.0.0.1:{port}", {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with tempfile.TemporaryDirectory() as folder, servers._running(command, folder, answers(endpoint), settings):
        BlobServiceClient.from_connection_string(connection_string(endpoint)).create_container("lake")
        yield endpoint


@pytest.fixture(scope="module")
def google():
    port = servers.free_port()
    command = [Path(sys.executable).with_name("gcp-storage-emulator"), "start", "-H", "127.0.0.1", "--port", str(port)]
    command += ["--in-memory", "--default-bucket", "lake"]
    endpoint = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder, servers._running(command, folder, answers(endpoint)):
        yield endpoint


@pytest.fixture(params=["azurite", "google"])
def store(request):
    endpoint = request.getfixturevalue(request.param)
    if request.param == "azurite":
        return {"warehouse": f"{AZURE}/{unique()}", "adls.connection-string": connection_string(endpoint)}
    return {"warehouse": f"gs://lake/{unique()}", "gcs.service.host": endpoint, "gcs.no-auth": "true"}


def judged(table, store):
    from pyiceberg.table import StaticTable

    theirs = store | {"py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO", "gcs.oauth2.token": "anon"}
    return rows(StaticTable.from_metadata(table.metadata_location, theirs).scan().to_arrow(), "id")


@pytest.mark.parametrize("version", [2, 3])
def test_the_main_jobs(store, tmp_path, version):
    catalog = load_catalog("lake", uri=f"sqlite:///{tmp_path}/catalog.db", **store)
    on_read = {"write.delete.mode": "merge-on-read"} if version == 3 else {}
    table = catalog.create_table("db.t", SCHEMA, ["region"], properties=on_read, format_version=version)
    copy = catalog.create_table("db.copy", SCHEMA)
    for _ in range(2):
        table.append(some(1, 2, 3, region="a b/ü"), run=Run("first"))
    table.append(some(4, 5), audit=lambda scan: scan.count() == 5)
    copy.append(batch := table.consumer("copy", copy).poll(), consumed=batch)
    table.release_lease("copy")
    table.upsert(some(5, 6), on=["id"])
    table.delete("id = 2")
    table.overwrite(some(7, region="south"), "region = 'south'")
    assert judged(table, store) == [1, 3, 4, 5, 6, 7]
    table.compact()
    assert table.expire_snapshots(NOW).deleted_files > 0
    Storage(store).write(orphan := f"{table.location}/data/orphan.parquet", b"left by a crash")
    assert table.remove_orphan_files().paths == ()
    assert table.remove_orphan_files(NOW, allow_recent=True).paths == (orphan,)
    assert (judged(table, store), judged(copy, store), strays(table)) == ([1, 3, 4, 5, 6, 7], [1, 2, 3, 4, 5], set())
    location = table.location
    catalog.drop_table("db.t", purge=True)
    assert Storage(store).list_files(location) == []


def test_the_doctor(store, tmp_path):
    catalog = load_catalog("lake", uri=f"sqlite:///{tmp_path}/catalog.db", **store)
    assert [verdict for verdict in examine(catalog, None) if verdict.outcome != "ok"] == []
    assert Storage(store).list_files(store["warehouse"]) == []


def test_a_sas_token_that_ends_in_mid_file_and_outranks_the_environment(azurite, tmp_path, monkeypatch):
    def logins():
        for minutes in itertools.count(10):
            end = datetime.now(UTC) + timedelta(minutes=minutes)
            token = generate_container_sas(ACCOUNT, "lake", KEY, permission="racwdl", expiry=end)
            yield {f"adls.sas-token.{ACCOUNT}.dfs.core.windows.net": token}

    certificate, _, tls = self_signed(tmp_path)
    aiohttp.connector._SSL_CONTEXT_VERIFIED.load_verify_locations(certificate)  # adlfs has no setting for it
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection_string(f"http://127.0.0.1:{servers.free_port()}"))
    with Proxy(azurite, tls) as proxy:
        revoked = []
        proxy.refuses = lambda request: request.query["sig"] in revoked
        settings = {"adls.account-host": f"{proxy.uri.removeprefix('https://')}/{ACCOUNT}"}
        revoke = lambda login: revoked.append(dict(parse_qsl(*login.values()))["sig"])  # noqa: E731
        require_open_files_go_on(f"{AZURE}/{unique()}", settings, logins(), revoke)
    assert len({request.query["sig"] for request in proxy.requests}) >= 7


@pytest.mark.parametrize(
    "login",
    [
        {"adls.token": "token"},
        {"adls.account-key": KEY},
        {"adls.tenant-id": "tenant", "adls.client-id": "app", "adls.client-secret": "secret"},
        {},
    ],
)
def test_the_environments_connection_string_never_leads_to_another_account(monkeypatch, login):
    other = f"AccountName=logs;AccountKey={KEY};BlobEndpoint=http://127.0.0.1:1/logs"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", other)  # no request is sent
    filesystem, _ = open_filesystem(parse_location(f"{AZURE}/f"), login | {"adls.account-host": "127.0.0.1:2/lab"})
    assert filesystem.service_client.url.startswith("https://127.0.0.1:2/lab")
    assert filesystem.service_client.credential is not None


def test_a_google_token_that_ends_in_mid_file_and_is_shown_only_to_the_store(google, monkeypatch):
    monkeypatch.setattr("gcsfs.credentials._get_creds_from_raw_token", pytest.fail)  # which would ask Google
    with Proxy(google) as proxy:
        revoked = []
        proxy.refuses = lambda request: request.headers["authorization"] in revoked
        logins = ({"gcs.oauth2.token": f"token-{number}"} for number in itertools.count())
        revoke = lambda login: revoked.append(f"Bearer {login['gcs.oauth2.token']}")  # noqa: E731
        require_open_files_go_on(f"gs://lake/{unique()}", {"gcs.service.host": proxy.uri}, logins, revoke)
    assert len({request.headers["authorization"] for request in proxy.requests}) >= 8
