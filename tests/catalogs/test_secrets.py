"""No secret reaches a log, an error, a traceback, a repr or a table's files, even if a server echoes it."""

import logging
import traceback
from pathlib import Path

import pytest

from iceberg_orchestrate import IcebergError, Run, load_catalog, open_table
from iceberg_orchestrate.storage.files import Storage
from iceberg_orchestrate.storage.redaction import redact
from tests.catalogs.contract import SCHEMA, some
from tests.catalogs.loopback import error
from tests.engines.servers import free_port
from tests.support import files_on_disk

MARK = "hunter2"
SECRET = f"{MARK}/+x"


@pytest.fixture
def told(caplog, clock):
    """Runs something that has to fail, and returns all that an orchestrator could show of it."""
    caplog.set_level(logging.DEBUG)

    def run(action):
        with pytest.raises(IcebergError) as caught:
            action()
        shown, failure = [caplog.text], caught.value
        while failure:  # Dagster follows __context__ even where a traceback hides it
            shown += [repr(failure), *traceback.format_exception(failure, chain=False)]
            failure = failure.__cause__ or failure.__context__
        return "\n".join(shown)

    return run


def echo(status):
    return lambda request: error(status, message=f"echo {request.headers} {request.body.decode()}")


@pytest.mark.parametrize(
    "login",
    [
        {"token": SECRET},
        {"token": f"{MARK}\nsecond line"},
        {"credential": f"me:{SECRET}"},
        {"header.Authorization": f"Bearer {SECRET}"},
        {"header.X-Api-Key": SECRET},
        {"auth": {"type": "basic", "basic": {"username": "me", "password": SECRET}}},
        {"auth": {"oauth2": {"client_id": "me", "client_secret": SECRET}}},
    ],
    ids=lambda login: next(iter(login)),
)
def test_a_rejected_login(server, told, login):
    server.fail("GET", "", echo(401))
    server.fail("POST", "", lambda request: (400, f"echo {request.headers} {request.body}".encode(), {}))
    shown = told(load_catalog("lake", uri=server.uri, **login).list_namespaces)
    assert MARK not in shown and "bWU6aHVudGVy" not in shown  # me:hunter, in Base64
    assert "***" in shown or "not plain ASCII" in shown


def test_an_issued_token_in_a_failed_commit(server, told):
    server.tokens = []
    catalog = load_catalog("lake", uri=server.uri, credential=f"me:{SECRET}")
    table = catalog.create_table("db.t", SCHEMA, properties={"commit.status-check.num-retries": 0})
    server.fail("POST", "/tables/t", echo(500))
    shown = told(lambda: table.append(some(1)))
    assert "Bearer ***" in shown and server.tokens[0] not in shown and MARK not in shown


def test_an_answer_with_credentials_that_is_cut_short(server, told):
    server.fail("GET", "/t", (200, f'{{"config": {{"s3.secret-access-key": "{SECRET}"'.encode(), {}))
    assert MARK not in told(lambda: load_catalog("lake", uri=server.uri).load_table("db.t"))


@pytest.mark.parametrize(
    "uri",
    [
        "http://me:{}@127.0.0.1:{}",
        "http://me:{}@127.0.0.1:x{}",
        "postgresql://me:{}@127.0.0.1:{}/db",
        "postgresql://127.0.0.1:{1}/db?password={0}",
        "postgresql://me:{}@127.0.0.1:x{}/db",
        "postgresql+nodriver://me:{}@127.0.0.1:{}/db",
    ],
)
def test_a_password_in_a_uri(told, uri):
    address = uri.format(MARK, free_port())
    assert MARK not in told(lambda: load_catalog("lake", uri=address).list_namespaces())


def test_a_broken_settings_file(told, tmp_path):
    (tmp_path / "settings/.pyiceberg.yaml").write_text(f"catalog:\n  lake:\n    token: [{MARK}\n  x")
    shown = told(load_catalog)
    assert MARK not in shown and "at line 4" in shown


def test_the_bridge(server, told):
    server.fail("GET", "", echo(403))
    catalog = load_catalog(
        "lake", uri=server.uri, token=SECRET, **{"py-catalog-impl": "pyiceberg.catalog.rest.RestCatalog"}
    )
    shown = told(catalog.list_namespaces)
    assert MARK not in shown and "Bearer ***" in shown


def test_a_file_system_that_quotes_vended_keys(told, monkeypatch):
    def refuse(_, path, **__):
        raise PermissionError(f"{SECRET} may not read {path}")

    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.cat_file", refuse)
    storage = Storage({}, lambda _: {"s3.session-token": SECRET})
    shown = told(lambda: storage.read("memory://bucket/file"))
    assert MARK not in shown and "*** may not read" in shown


def test_a_signed_location():
    with pytest.raises(IcebergError, match=r"no table at memory://bucket/table\?sig=\*\*\*\. "):
        open_table(f"memory://bucket/table?sig={MARK}")


def test_reprs_logs_and_files_after_a_write(server, caplog):
    caplog.set_level(logging.DEBUG)
    server.with_table = lambda: {"config": {"s3.secret-access-key": SECRET, "token": SECRET}}
    catalog = load_catalog("lake", uri=server.uri.replace("//", f"//me:{MARK}@"), **{"adls.account-key": SECRET})
    table = catalog.create_table("db.t", SCHEMA)
    result, state = table.append(some(1), run=Run("r")), table._handle.load()
    values = [catalog, catalog._backend, table, table._handle, table.scan(), table.watcher(), result, state]
    values += [state.storage.vended, state.storage.vended.grant, table.consumer("c", "db.u"), state.metadata.document]
    assert MARK not in repr(values) + caplog.text
    assert [MARK.encode() in Path(path).read_bytes() for path in files_on_disk(table)] == [False] * 3


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("adls.sas-token.account.dfs.core.windows.net", f"sv=1&sig={MARK}"),
        ("adls.connection-string", f"AccountName=a;AccountKey={MARK};"),
        ("adls.auth.shared-key.account.key", MARK),
        ("gcs.oauth2.token", MARK),
        ("s3.sse.key", MARK),
        ("s3.proxy-uri", f"http://me:{MARK}@proxy"),
        ("glue.secret-access-key", MARK),
    ],
)
def test_properties_that_hold_secrets(key, value):
    public = {"oauth2-server-uri": "public", "auth.oauth2.token_url": "public", "s3.region": "public"}
    assert redact(f"public {MARK}", public | {key: value}) == "public ***"
