"""TLS and SigV4, and faults between this library and Java's REST server."""

import hashlib
import hmac
import re
import ssl
from urllib.parse import quote

import pytest

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.errors import CatalogError
from tests.catalogs.contract import SCHEMA, agreed, new_table, some, strays, unique
from tests.catalogs.loopback import HANG_UP, FakeCatalog, Proxy, error, self_signed


@pytest.fixture
def proxy(rest_server):
    with Proxy(rest_server) as server:
        yield server


@pytest.mark.parametrize("applied", [True, False])
@pytest.mark.parametrize("answer", [error(504), error(409), HANG_UP], ids=["504", "409", "hang-up"])
def test_a_commit_whose_answer_is_spoilt_lands_once(proxy, answer, applied):
    table = new_table(load_catalog("lake", uri=proxy.uri), format_version=3)
    proxy.fail("POST", "/tables/t", answer, applied=applied)
    table.append(some(1))
    assert (agreed(table, "id"), strays(table)) == ([1], set())


def test_a_commit_that_a_gateway_sends_twice_lands_once(proxy):
    table = new_table(load_catalog("lake", uri=proxy.uri))
    proxy.fail("POST", "/tables/t", proxy.respond, applied=True)
    table.append(some(1))
    assert (agreed(table, "id"), strays(table)) == ([1], set())


def test_paging_and_etags(proxy):
    catalog, db = load_catalog("lake", uri=proxy.uri, **{"rest-page-size": 2}), unique()
    tables = [catalog.create_table(f"{db}.t{number}", SCHEMA) for number in range(5)]
    assert catalog.list_tables(db) == [table.name for table in tables]
    assert len(proxy.sent("GET", "/tables")) == 3
    cursor = tables[0].watcher().poll().cursor
    proxy.requests.clear()
    assert tables[0].watcher().poll(cursor).event is None
    assert [proxy.respond(request)[0] for request in proxy.requests] == [304]


def signature_of(request, secret):
    """Signature Version 4 worked out from the request as it arrived, without AWS's library."""
    scope, signed = re.search(
        r"Credential=[^/]+/(\S+), SignedHeaders=(\S+),", request.headers["authorization"]
    ).groups()
    query = "&".join(f"{quote(k, safe='')}={quote(v, safe='')}" for k, v in sorted(request.query.items()))
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in signed.split(";"))
    canonical = [request.method, quote(request.path), query, headers, signed, hashlib.sha256(request.body).hexdigest()]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    key = f"AWS4{secret}".encode()
    for part in [*scope.split("/"), "\n".join(["AWS4-HMAC-SHA256", request.headers["x-amz-date"], scope, digest])]:
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


def test_sigv4(proxy):
    login = {"client.access-key-id": "key", "client.secret-access-key": "secret", "client.session-token": "session"}
    signing = {"rest.sigv4-enabled": True, "rest.signing-region": "eu-west-1", "rest.signing-name": "glue"}
    catalog = load_catalog("lake", uri=proxy.uri, token="bearer", warehouse="1:a b/c", **login, **signing)
    catalog.create_table((db := unique(), "a b", "t+ü"), SCHEMA).append(some(1))
    assert catalog.list_tables(db, recursive=True) == [f"{db}.a b.t+ü"]
    for request in proxy.requests:
        assert "/eu-west-1/glue/aws4_request" in request.headers["authorization"]
        assert request.headers["authorization"].endswith(f"Signature={signature_of(request, 'secret')}")
        assert request.headers["original-authorization"] == "Bearer bearer"
        assert request.headers["x-amz-security-token"] == "session"


def test_tls_with_a_private_authority_and_a_client_certificate(tmp_path):
    certificate, key, tls = self_signed(tmp_path)
    tls.verify_mode = ssl.CERT_REQUIRED
    with FakeCatalog(f"file://{tmp_path}", tls) as server:
        with pytest.raises(CatalogError, match="CERTIFICATE_VERIFY_FAILED"):
            load_catalog("lake", uri=server.uri, **{"rest.client.max-retries": 0}).list_namespaces()
        catalog = load_catalog(
            "lake", uri=server.uri, ssl={"cabundle": certificate, "client": {"cert": certificate, "key": key}}
        )
        assert new_table(catalog).format_version == 2
