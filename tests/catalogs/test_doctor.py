"""The doctor, on catalogs that are sound and on stand-ins that are not."""

import json

import pytest
from click.testing import CliRunner

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.cli.app import main
from iceberg_orchestrate.spec.metadata import TableMetadata, now_ms
from iceberg_orchestrate.steps import probes
from iceberg_orchestrate.steps.doctor import examine
from tests.catalogs.contract import SCHEMA, some
from tests.catalogs.hosted import Nessie, one_snapshot_each, without_refs
from tests.catalogs.loopback import error
from tests.support import rows

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(probes, "_RACES", 1)
    monkeypatch.setitem(probes._PROPERTIES, "commit.retry.max-wait-ms", "0")


def findings(*arguments, code=0, **properties):
    flags = [part for key, value in properties.items() for part in ("-p", f"{key}={value}")]
    result = CliRunner().invoke(main, ["doctor", "--format", "json", *flags, *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return {v["check"]: f"{v['outcome']}: {v['found']}" for v in json.loads(result.stdout) if v["outcome"] != "ok"}


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_it_touches_no_other_table_and_leaves_nothing(catalog, isolated_home):
    table = catalog.create_table("db.t", SCHEMA)
    table.append(some(1))
    before = sorted(isolated_home.joinpath("warehouse").rglob("*"))
    assert findings("db") == findings() == {}
    examination = examine(catalog, None)
    assert [next(examination).check for _ in range(3)][-1] == "storage"
    examination.close()  # as Ctrl-C does
    assert (catalog.list_namespaces(), catalog.list_tables(), rows(table, "id")) == (["db"], ["db.t"], [1])
    assert sorted(isolated_home.joinpath("warehouse").rglob("*")) == before


def test_hadoop(tmp_path):
    assert list(findings(type="hadoop", warehouse=tmp_path / "w")) == ["two tables"]
    assert load_catalog("lake", type="hadoop", warehouse=tmp_path / "w").list_namespaces() == []


@pytest.mark.parametrize("says_so", [True, False])
def test_nessie(tmp_path, says_so):
    with Nessie(f"file://{tmp_path}/w", says_so) as server:
        found = findings(uri=server.uri, code=0 if says_so else 8)
        assert findings(uri=server.uri, **{"orchestrate.history": False})["history"].startswith("limited")
    assert list(found) == ["history", "tags", "branches", "two tables"]
    assert ("Set orchestrate.history=false" in found["history"]) is not says_so
    assert (server.tables, files_in(tmp_path / "w")) == ({}, [])


def test_a_catalog_without_refs(server):
    server.quirk, server.config["endpoints"] = without_refs, ["GET /v1/{prefix}/namespaces"]
    found = findings(uri=server.uri, code=0)
    assert "Set orchestrate.refs=false" in found["tags"] and "must be 'main'" in found["branches"]


def test_unity(server):
    server.quirk = one_snapshot_each
    server.config["endpoints"] = ["GET /v1/{prefix}/namespaces"]
    found = findings(uri=server.uri)
    assert list(found) == ["transactions", "two tables"]
    assert found["transactions"].startswith("limited") and "multiple snapshots" in found["transactions"]


def test_a_catalog_that_checks_no_requirement(server, monkeypatch):
    monkeypatch.setattr("tests.catalogs.loopback.check_requirements", lambda *_: None)
    assert findings(uri=server.uri, code=8)["races"].startswith("failed: The catalog took a commit that was made on")


def test_a_catalog_that_drops_summary_keys_and_has_a_fast_clock(server, monkeypatch):
    def store(key, metadata, real=server._store):
        bare = [s | {"summary": {"operation": s["summary"]["operation"]}} for s in metadata.entries("snapshots")]
        return real(key, TableMetadata(metadata.document | {"snapshots": bare, "last-updated-ms": now_ms() + 600_000}))

    monkeypatch.setattr(server, "_store", store)
    found = findings(uri=server.uri, code=8)
    assert found["retries"].startswith("failed: A retried append doubled")
    assert found["clock"].startswith("failed: The catalog's clock is") and "ahead of" in found["clock"]


def test_a_wrong_login_stops_it_and_shows_no_secret(server):
    server.tokens = ["right-token"]
    found = findings(uri=server.uri, token="wrong-token", code=8)
    assert "HTTP 401" in found.pop("login") and "wrong-token" not in str(found)
    assert set(found.values()) == {"skipped: It needs 'login' to pass."}


def test_what_it_cannot_remove_is_named(server):
    server.quirk = lambda request: error(403) if request.method == "DELETE" else None
    assert "_0 is left, so drop it yourself" in findings("db", uri=server.uri, code=8)["clean-up"]
