"""Google's and Microsoft's own libraries, against token servers on loopback."""

import json
import pickle
import sys
from pathlib import Path
from urllib.parse import parse_qsl

import jwt
import pytest

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.errors import CatalogError, MissingExtra
from tests.catalogs.contract import some
from tests.catalogs.loopback import Server, self_signed
from tests.catalogs.test_rest import table_on


class Issuer(Server):
    """Its tokens are those that the catalog accepts."""

    def __init__(self, catalog, tls=None):
        super().__init__(tls)
        self.tokens = catalog.tokens = []

    def respond(self, request):
        kind = {"content-type": "application/json"}
        if request.path.endswith("openid-configuration"):
            places = {
                "token_endpoint": "/tenant/token",
                "authorization_endpoint": "/tenant/in",
                "issuer": "/tenant/v2.0",
            }
            return 200, {name: self.uri + path for name, path in places.items()}, kind
        if b"wrong-secret" in request.body:
            return 401, {"error": "invalid_client", "error_description": "wrong-secret is not known"}, kind
        self.tokens.append(f"issued-{len(self.requests)}")
        return 200, {"access_token": self.tokens[-1], "expires_in": 3600, "token_type": "Bearer"}, kind

    def forms(self):
        return [dict(parse_qsl(request.body.decode())) for request in self.sent("POST")]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return self_signed(tmp_path_factory.mktemp("tls"))


@pytest.mark.filterwarnings("ignore:The load_credentials_from")  # of files from others; these are the user's own
@pytest.mark.parametrize("spelling", ["pyiceberg", "java", "default"])
def test_google(server, certificate, tmp_path, monkeypatch, clock, spelling):
    with Issuer(server) as issuer:
        key = {"type": "service_account", "client_email": "robot@project.example", "project_id": "project"}
        key |= {"private_key": Path(certificate[1]).read_text(), "token_uri": f"{issuer.uri}/token"}
        (path := tmp_path / "key.json").write_text(json.dumps(key))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path if spelling == "default" else tmp_path / "none"))
        settings = {
            "pyiceberg": {"auth": {"type": "google", "google": {"credentials_path": path, "scopes": ["a", "b"]}}},
            "java": {
                "rest.auth.type": "google",
                "gcp.auth.credentials-json": json.dumps(key),
                "gcp.auth.scopes": "a,b",
            },
            "default": {"auth.type": "google", "auth.google.scopes": "a b"},
        }
        table = table_on(server, **settings[spelling])
        table.append(some(1))
        (form,) = issuer.forms()
        assert jwt.decode(form["assertion"], options={"verify_signature": False})["scope"] == "a b"
        issuer.tokens.clear()  # revoked
        table.append(some(2))
        clock.now += 3500
        table.append(some(3))
        assert len(issuer.forms()) >= 3
        assert pickle.loads(pickle.dumps(table)).scan().count() == 3


@pytest.mark.parametrize("from_environment", [False, True])
def test_entra(server, certificate, monkeypatch, from_environment):
    with Issuer(server, certificate[2]) as issuer:
        entra = {"authority": issuer.uri, "disable_instance_discovery": True, "connection_verify": certificate[0]}
        login = {"tenant_id": "tenant", "client_id": "app", "client_secret": "right-secret"}
        for name, value in login.items() if from_environment else ():
            monkeypatch.setenv(f"AZURE_{name.upper()}", value)
        entra |= {"scopes": ["api://lake/.default"]} | ({} if from_environment else login)
        table_on(server, auth={"type": "entra", "entra": entra}).append(some(1))
        (form,) = issuer.forms()
        assert (form["client_id"], form["scope"]) == ("app", "api://lake/.default")
        with pytest.raises(CatalogError, match=r"no token from Entra.*\*\*\* is not known"):
            table_on(server, auth={"type": "entra", "entra": entra | login | {"client_secret": "wrong-secret"}})


def test_a_server_cannot_ask_for_this_machines_login(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.auth", None)
    server.config["overrides"] = {"auth.type": "google"}
    table_on(server)
    assert not any("authorization" in request.headers for request in server.requests)


@pytest.mark.parametrize(("cloud", "module"), [("google", "google.auth"), ("entra", "azure.identity")])
def test_a_missing_library_names_its_extra(server, monkeypatch, cloud, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtra, match=rf"iceberg-orchestrate\[{cloud}\]"):
        load_catalog("lake", uri=server.uri, auth={"type": cloud}).list_namespaces()
