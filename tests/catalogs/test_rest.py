"""The REST client against a server that misbehaves on cue."""

import base64
import json
import pickle
from email.utils import formatdate
from urllib.parse import parse_qsl

import pytest

from iceberg_orchestrate import Run, load_catalog
from iceberg_orchestrate.errors import (
    CatalogError,
    CommitConflict,
    CommitUnknown,
    ConfigurationError,
    InvalidArgument,
    UnsupportedFeature,
)
from tests.catalogs.contract import SCHEMA, some
from tests.catalogs.loopback import HANG_UP, STALL, error
from tests.engines.servers import free_port
from tests.support import files_on_disk, rows, snapshots_of

pytestmark = pytest.mark.usefixtures("clock")

QUICK = {"commit.status-check.min-wait-ms": 0, "commit.retry.max-wait-ms": 0}
TABLE = "/namespaces/db/tables/t"


def table_on(server, **properties):
    return load_catalog("lake", uri=server.uri, **properties).create_table("db.t", SCHEMA, properties=QUICK)


def test_the_configuration_is_fetched_once_and_on_first_use(server):
    server.config = {
        "defaults": {"header.X-A": "default", "header.X-B": "default"},
        "overrides": {"header.X-C": "override", "prefix": "w/a%20b"},
    }
    catalog = load_catalog("lake", uri=f"{server.uri}/api/", warehouse="s3://a b", header={"X-B": "me", "X-C": "me"})
    assert server.requests == []
    catalog.create_table(("db", "in ner", "a/b"), SCHEMA).append(some(1))
    assert [request.query for request in server.sent("GET", "/api/v1/config")] == [{"warehouse": "s3://a b"}]
    last = server.requests[-1]
    assert last.path == "/api/v1/w/a%20b/namespaces/db%1Fin%20ner/tables/a%2Fb"
    assert [last.headers[f"x-{letter}"] for letter in "abc"] == ["default", "me", "override"]
    assert last.headers["x-iceberg-access-delegation"] == "vended-credentials"


def test_names_that_a_url_would_misread_are_refused(server):
    server.config["overrides"] = {"namespace-separator": "%2E"}
    for name in [("db", ".."), ("a.b", "t")]:
        with pytest.raises(InvalidArgument, match="Rename it"):
            load_catalog("lake", uri=server.uri).create_table(name, SCHEMA)
    assert server.sent("POST") == []


def test_pages_are_followed_even_through_an_empty_one(server):
    for names, token in [("ab", "x y+"), ("", "2"), ("c", None)]:
        listed = [{"namespace": ["db"], "name": name} for name in names]
        server.fail("GET", "/tables", (200, {"identifiers": listed, "next-page-token": token}, {}))
    catalog = load_catalog("lake", uri=server.uri, **{"rest-page-size": 2})
    assert catalog.list_tables("db") == ["db.a", "db.b", "db.c"]
    assert [r.query for r in server.sent("GET", "/tables")] == [
        {"pageToken": token, "pageSize": "2"} for token in ("", "x y+", "2")
    ]


def test_listings_that_would_never_end(server):
    catalog = load_catalog("lake", uri=server.uri)
    server.fail("GET", "/namespaces", (200, {"namespaces": [["a"], ["b"]]}, {}))  # it ignores `parent`
    assert catalog.list_namespaces("a") == []
    server.fail("GET", "/namespaces", (200, {"namespaces": [["a"]], "next-page-token": "1"}, {}), times=9)
    with pytest.raises(CatalogError, match="same page twice"):
        catalog.list_namespaces()


def test_a_parent_namespace_is_made_where_the_server_wants_it_first(server):
    server.fail("GET", "", (200, server.config, {}))
    server.fail("GET", "", error(404, "NoSuchNamespaceException"), times=2)
    server.fail("POST", "/namespaces", error(404, "NoSuchNamespaceException"))
    server.fail("POST", "/namespaces", (200, {}, {}), times=2)
    load_catalog("lake", uri=server.uri).create_namespace("a.b")
    assert [json.loads(r.body)["namespace"] for r in server.sent("POST")] == [["a", "b"], ["a"], ["a", "b"]]


def test_a_server_that_picks_its_own_format_version(server, caplog):
    catalog = load_catalog("lake", uri=server.uri)
    assert catalog.create_table("db.new", SCHEMA, format_version=3).format_version == 3
    assert catalog.create_table("db.old", SCHEMA, format_version=1).format_version == 2
    assert "made db.old with format version 2, and not 1" in caplog.text


def test_an_idle_poll_is_one_conditional_request(server):
    table = table_on(server)
    table.append(some(1))
    cursor = table.watcher().poll().cursor
    server.requests.clear()
    assert table.watcher().poll(cursor).event is None
    assert ["if-none-match" in request.headers for request in server.requests] == [True]


@pytest.mark.parametrize("uri", ["catalog.example", "http://", "ftp://127.0.0.1", "http://127.0.0.1:port"])
def test_a_uri_that_cannot_work(uri):
    with pytest.raises(ConfigurationError, match="not the address of a REST catalog"):
        load_catalog("lake", type="rest", uri=uri)


def test_a_server_that_is_down():
    catalog = load_catalog("lake", uri=f"http://127.0.0.1:{free_port()}")
    with pytest.raises(CatalogError, match="gave no answer at http://127.0.0.1.*ConnectError"):
        catalog.list_namespaces()


@pytest.mark.parametrize(
    "answer", [(404, b"<html>nginx</html>", {}), (200, b"<html>Sign in</html>", {}), (200, {"metadata": 3}, {})]
)
def test_a_gateways_page_is_not_taken_for_a_missing_table(server, answer):
    table = table_on(server)
    server.fail("GET", TABLE, answer)
    with pytest.raises(CatalogError, match=f"did not load 'db.t' .HTTP {answer[0]}"):
        table.watcher().poll()


@pytest.mark.parametrize("answer", [error(429), error(500), error(503), HANG_UP])
def test_a_read_is_repeated_a_bounded_number_of_times(server, answer):
    table = table_on(server, **{"rest.client.max-retries": 2})
    server.fail("GET", TABLE, answer, times=2)
    assert table.format_version == 2
    server.fail("GET", TABLE, answer, times=3)
    with pytest.raises(CatalogError):
        table.scan()


def test_retry_after_is_heeded_up_to_a_minute(server, clock):
    table = table_on(server)
    for asked in (formatdate(clock.now + 5, usegmt=True), 7, 9999):
        server.fail("GET", TABLE, error(429, retry_after=asked))
    server.fail("POST", TABLE, error(429, retry_after=3))
    table.append(some(1))
    assert clock.waits == [5, 7, 60, 3]
    assert rows(table, "id") == [1]


LOST = [error(500), error(502), error(503), error(504), error(408), HANG_UP, (200, b'{"metadata": {', {})]


@pytest.mark.parametrize("applied", [True, False])
@pytest.mark.parametrize("answer", [*LOST, error(409)], ids=lambda answer: str(answer[0]))
def test_a_failed_commit_lands_exactly_once(server, answer, applied):
    table = table_on(server)
    server.fail("POST", TABLE, answer, applied=applied)
    table.append(some(1))
    assert rows(table, "id") == [1]
    assert len(server.sent("POST", TABLE)) == (1 if applied else 2)


def test_a_commit_that_lands_and_then_times_out(server):
    table = table_on(server, **{"rest.client.socket-timeout-ms": 300})
    server.fail("POST", TABLE, STALL, applied=True)
    table.append(some(1))
    assert (rows(table, "id"), len(snapshots_of(table))) == ([1], 1)


@pytest.mark.parametrize("answer", LOST, ids=lambda answer: str(answer[0]))
def test_while_the_outcome_is_unknown_nothing_is_deleted(server, answer):
    table = table_on(server)
    server.fail("POST", TABLE, answer, times=4)
    with pytest.raises(CommitUnknown, match="Retry with the same Run"):
        table.append(some(1), run=Run("r"))
    server.respond(server.sent("POST", TABLE)[0])  # it arrives after all
    assert table.append(some(1), run=Run("r")).skipped
    assert rows(table, "id") == [1]


@pytest.mark.parametrize(
    ("status", "raised"), [(400, CatalogError), (403, CatalogError), (409, CatalogError), (429, CommitConflict)]
)
def test_a_refused_commit_leaves_no_file(server, status, raised):
    table = table_on(server)
    table.set_properties({"commit.retry.num-retries": 1})
    server.fail("POST", TABLE, error(status), times=2)
    with pytest.raises(raised, match=f"HTTP {status}, Injected"):
        table.append(some(1))
    assert files_on_disk(table) == set()


def test_a_stale_sequence_number_called_a_bad_request_is_retried(server):
    table = table_on(server)
    table.append(some(1))

    def overtaken(request):
        table.append(some(2), branch="side")
        return error(400, "ValidationException", "Cannot add snapshot with sequence number 2")

    server.fail("POST", TABLE, overtaken)
    table.append(some(3))
    assert (rows(table, "id"), table.snapshot().sequence_number) == ([1, 3], 3)


def test_a_create_is_never_sent_twice(server):
    server.fail("POST", "/tables", error(503), applied=True)
    with pytest.raises(CommitUnknown, match="may have failed to create 'db.t'"):
        table_on(server)
    assert len(server.sent("POST", "/tables")) == 1


def test_a_bearer_token(server):
    server.tokens = ["right-token"]
    table_on(server, token="right-token\n").append(some(1))
    with pytest.raises(CatalogError, match="HTTP 401.*Check the catalog's token"):
        table_on(server, token="wrong-token")


def test_oauth2_tokens_are_renewed_early_and_when_rejected(server, clock):
    server.tokens = []
    table = table_on(server, credential="me:a:b c", audience="lake")
    assert [dict(parse_qsl(r.body.decode())) for r in server.sent("POST", "/v1/oauth/tokens")] == [
        {"grant_type": "client_credentials", "client_id": "me", "client_secret": "a:b c"}
        | {"scope": "catalog", "audience": "lake"}
    ]
    clock.now += 3400
    table.append(some(1))
    assert len(server.tokens) == 2
    for status in (401, 419):
        server.fail("POST", TABLE, error(status))
        table.append(some(status))
    assert (len(server.tokens), rows(table, "id")) == (4, [1, 401, 419])


def test_oauth2_takes_over_from_a_token_and_may_have_its_own_server(server):
    server.tokens = ["first-token"]
    table = table_on(server, token="first-token", credential="me:x", **{"oauth2-server-uri": f"{server.uri}/o/tokens"})
    assert server.sent("POST", "/tokens") == []
    server.tokens.clear()
    table.append(some(1))
    assert len(server.sent("POST", "/o/tokens")) == 1


def test_pyicebergs_nested_auth_settings(server):
    me = "Basic " + base64.b64encode(b"me:p@ss").decode()
    table_on(server, auth={"type": "basic", "basic": {"username": "me", "password": "p@ss"}})
    load_catalog("lake", uri=server.uri.replace("//", "//me:p%40ss@")).load_table("db.t")
    assert {request.headers["authorization"] for request in server.requests} == {me}
    server.tokens = []
    oauth2 = {"client_id": "me", "client_secret": "p@ss", "token_url": f"{server.uri}/o/tokens"}
    table_on(server, auth={"type": "oauth2", "oauth2": oauth2})
    assert server.sent("POST", "/o/tokens")[0].headers["authorization"] == me
    with pytest.raises(UnsupportedFeature, match="'kerberos' is not supported"):
        table_on(server, auth={"type": "kerberos"})


def test_a_tables_own_token_is_used_for_its_commits_while_it_lasts(server):
    server.tokens = ["catalog-token", "table-token"]
    server.with_table = lambda: {"config": {"token": "table-token"}}
    table = table_on(server, token="catalog-token")
    table.append(some(1))
    server.tokens.pop()
    table.append(some(2))
    used = [request.headers["authorization"].split()[1] for request in server.sent("POST", TABLE)]
    assert used == ["table-token", "table-token", "catalog-token"]


def vend(server, clock, where):
    """Each answer brings the next key, good for an hour."""
    numbers = iter(range(1, 100))

    def with_table():
        expiry = str(int((clock.now + 3600) * 1000))
        config = {"s3.access-key-id": f"key-{next(numbers)}", "s3.session-token-expires-at-ms": expiry}
        wider = {"prefix": "s3://b", "config": config | {"s3.access-key-id": "wider"}}
        credentials = [{"prefix": "s3://b/t", "config": config}, wider]
        return {"config": config} if where == "config" else {"storage-credentials": credentials}

    server.with_table = with_table
    return table_on(server, **{"s3.access-key-id": "mine", "s3.session-token": "mine too"})._handle.load().storage


def key_for(storage, location="s3a://b/t/f"):
    return storage._properties_for(location)["s3.access-key-id"]


def test_the_longest_prefix_picks_the_vended_credentials(server, clock):
    storage = vend(server, clock, "storage-credentials")
    assert [key_for(storage, location) for location in ("s3://b/t/f", "s3://b/u", "s3://c")] == [
        "key-1",
        "wider",
        "mine",
    ]
    assert not storage._properties_for("s3://b/t/f")["s3.session-token"]


@pytest.mark.parametrize("where", ["config", "storage-credentials"])
def test_vended_credentials_are_renewed_before_they_end_also_in_a_worker(server, clock, where):
    storage = pickle.loads(pickle.dumps(vend(server, clock, where)))
    clock.now += 3000
    assert key_for(storage) == "key-1"
    clock.now += 400
    renewed = key_for(storage)
    assert renewed != "key-1" and key_for(storage) == renewed


def test_vended_credentials_serve_to_their_end_while_the_catalog_is_down(server, clock):
    storage = vend(server, clock, "storage-credentials")
    server.fail("GET", "", error(503, retry_after=0), times=99)
    clock.now += 3400
    assert key_for(storage) == "key-1"
    clock.now += 300
    with pytest.raises(CatalogError, match="HTTP 503"):
        key_for(storage)


@pytest.mark.parametrize("says_so", [True, False])
def test_a_server_without_transactions_is_refused_by_name(server, says_so):
    server.config["endpoints"] = ["GET /v1/{prefix}/namespaces"] if says_so else None
    server.fail("POST", "/transactions/commit", error(405))
    catalog = load_catalog("lake", uri=server.uri)
    tables = [catalog.create_table(name, SCHEMA) for name in ("db.t", "db.u")]
    with pytest.raises(UnsupportedFeature, match="no transactions"), catalog.transaction() as change:
        for table in tables:
            change.table(table.name).append(some(1))
    assert len(server.sent("POST", "/transactions/commit")) == (not says_so)
    assert not any(snapshots_of(table) or files_on_disk(table, ".parquet") for table in tables)
