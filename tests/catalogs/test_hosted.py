"""Where hosted REST catalogs differ from the reference server."""

import os
import pickle
import uuid

import pytest

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.errors import (
    AlreadyExists,
    CatalogError,
    CommitConflict,
    CommitUnknown,
    NoSuchNamespace,
    SchemaMismatch,
    UnsupportedFeature,
)
from tests.catalogs.contract import SCHEMA, some
from tests.catalogs.hosted import one_snapshot_each, updates_in
from tests.catalogs.loopback import HANG_UP, error
from tests.catalogs.test_rest import TABLE, key_for, table_on
from tests.support import NOW, files_on_disk, rows, snapshots_of

pytestmark = pytest.mark.usefixtures("clock")


def purges_asked(server):
    return [request.query.get("purgeRequested") for request in server.sent("DELETE")]


def test_a_plain_drop_says_that_it_is_no_purge(server):
    table = table_on(server)
    table.append(some(1))
    files = files_on_disk(table)
    load_catalog("lake", uri=server.uri).drop_table("db.t")
    assert purges_asked(server) == ["false"]
    assert files and all(map(os.path.exists, files))


@pytest.mark.parametrize(
    ("refusal", "asked"),
    [(None, ["true"]), (error(400, "InvalidInputException"), ["true", "false"]), (error(403), ["true", "false"])],
    ids=["only-promised", "glue", "polaris"],
)
def test_a_purge_deletes_the_files_whatever_the_server_does(server, tmp_path, refusal, asked):
    table_on(server).append(some(1))
    server.quirk = lambda request: refusal if request.query.get("purgeRequested") == "true" else None
    load_catalog("lake", uri=server.uri).drop_table("db.t", purge=True)
    assert (purges_asked(server), server.tables, list(tmp_path.rglob("*.parquet"))) == (asked, {}, [])


def test_a_plain_drop_does_not_turn_into_a_purge_where_only_that_is_offered(server):
    table = table_on(server)
    server.fail("DELETE", TABLE, error(400, message="S3 Tables only supports dropping tables with purge enabled."))
    with pytest.raises(UnsupportedFeature, match="only supports dropping.*purge=True"):
        load_catalog("lake", uri=server.uri).drop_table("db.t")
    assert (purges_asked(server), table.format_version) == (["false"], 2)


def test_flat_namespaces(server):
    table_on(server)
    catalog = load_catalog("lake", uri=server.uri)
    server.quirk = lambda request: error(400) if "parent" in request.query else None
    assert (catalog.list_tables(), catalog.list_namespaces("db")) == (["db.t"], [])
    server.fail("GET", "/namespaces/other", error(404, "NoSuchNamespaceException"))
    with pytest.raises(NoSuchNamespace):
        catalog.list_namespaces("other")


@pytest.mark.parametrize("given_by", ["namespace", "warehouse", None])
def test_a_server_that_picks_no_location(server, tmp_path, given_by):
    def glue(request):
        if request.method == "POST" and not request.json.get("location"):
            return error(400, "InvalidInputException", "Location information cannot be null")
        is_asked = request.path.endswith("/db") and given_by == "namespace"
        return (200, {"properties": {"location": f"file://{tmp_path}/db/"}}, {}) if is_asked else None

    server.quirk = glue
    catalog = load_catalog("lake", uri=server.uri, warehouse=f"file://{tmp_path}" if given_by == "warehouse" else "123")
    if given_by:
        assert catalog.create_table(("db", "../t"), SCHEMA).location == f"file://{tmp_path}/db/..%2Ft"
    else:
        with pytest.raises(CatalogError, match="needs a location.*cannot be null.*namespace"):
            catalog.create_table("db.t", SCHEMA)


@pytest.mark.parametrize("exist_ok", [False, True])
def test_a_409_to_a_create_is_not_taken_for_a_table_that_exists(server, exist_ok):
    server.fail("POST", "/tables", error(409, "FailedToSetProperties", "write.data.path is not supported"))
    with pytest.raises(CatalogError, match="HTTP 409.*write.data.path is not supported"):
        load_catalog("lake", uri=server.uri).create_table("db.t", SCHEMA, exist_ok=exist_ok)
    table_on(server)
    server.fail("POST", "/tables", error(409, "Whatever"))
    with pytest.raises(AlreadyExists):
        table_on(server)


def test_a_lasting_409_ends_after_five_tries_in_the_servers_words(server):
    table, server.quirk = table_on(server), one_snapshot_each
    with pytest.raises(CatalogError, match="multiple snapshots.*It has 2 snapshots") as raised:  # noqa: SIM117
        with table.transaction() as write:
            write.append(some(1))
            write.append(some(2))
    assert not isinstance(raised.value, CommitConflict)
    assert (len(server.sent("POST", TABLE)), files_on_disk(table)) == (5, set())


def test_409s_between_real_races_do_not_add_up_to_a_refusal(server):
    table, rivals = table_on(server), iter(range(10, 13))

    def overtaken(request):
        theirs, server._faults = server._faults, []
        table.append(some(next(rivals)))
        server._faults = theirs
        return error(409)

    for _ in range(3):
        server.fail("POST", TABLE, error(409), times=4)
        server.fail("POST", TABLE, overtaken)
    table.append(some(1))
    assert rows(table, "id") == [1, 10, 11, 12]


def test_a_partition_field_that_comes_between_keeps_a_column_from_its_name(server):
    table = table_on(server)

    def overtaken(request):
        table.set_partitioning(["bucket(4, id)"])
        return server.respond(request)

    server.fail("POST", TABLE, overtaken)
    with pytest.raises(SchemaMismatch, match="id_bucket"):
        table.add_column("id_bucket", "string")
    assert table.schema.names == ["id", "region"]


def test_each_removal_has_one_snapshot(server):
    table = table_on(server)
    for number in range(4):
        table.append(some(number))
    assert table.expire_snapshots(NOW).expired_snapshots == 3
    removals = [u["snapshot-ids"] for u in updates_in(server.sent("POST")[-1]) if "snapshot-ids" in u]
    assert (list(map(len, removals)), len(snapshots_of(table))) == ([1, 1, 1], 1)


@pytest.mark.parametrize("status", [404, 405, 501])
def test_a_route_that_the_server_lacks_is_no_missing_table(server, status):
    table, catalog = table_on(server), load_catalog("lake", uri=server.uri)
    server.fail("POST", "/rename", error(status, "NotFound", "Path not found"))
    with pytest.raises(UnsupportedFeature, match="cannot rename a table.*Path not found"):
        catalog.rename_table("db.t", "db.u")
    server.fail("POST", "/register", error(status, "NotFound", "Path not found"))
    with pytest.raises(UnsupportedFeature, match="cannot register a table"):
        catalog.register_table("db.u", f"{table.location}/other.metadata.json")


@pytest.mark.parametrize("applied", [False, True])
def test_a_503_that_says_when_is_waited_out(server, clock, applied):
    table = table_on(server)
    server.fail("POST", TABLE, error(503, retry_after=40), applied=applied)
    server.fail("POST", TABLE, error(503, retry_after=20), times=4)
    assert table.append(some(1)).added_rows == 1
    assert (clock.waits, rows(table, "id")) == ([40, 20, 20, 20, 20], [1])


@pytest.mark.parametrize("lifetime", [None, "PT30M"])
def test_a_refusal_of_the_second_sending_says_nothing_of_the_first(server, lifetime):
    server.config["idempotency-key-lifetime"] = lifetime
    table = table_on(server)
    server.fail("POST", TABLE, error(503, retry_after=1))
    server.fail("POST", TABLE, error(400), times=9)
    with pytest.raises(CommitUnknown):
        table.append(some(1))
    server.respond(server.sent("POST", TABLE)[0])  # it arrives after all
    assert rows(table, "id") == [1]


@pytest.mark.parametrize("lost", [HANG_UP, error(502)], ids=["hang-up", "502"])
def test_with_an_idempotency_key_a_change_is_sent_again_under_the_same_key(server, lost):
    server.config["idempotency-key-lifetime"] = "PT30M"
    server.fail("POST", "/tables", lost, times=2)
    table_on(server).append(some(1))
    keys = [request.headers["idempotency-key"] for request in server.sent("POST")]
    assert len(keys) == 4 and keys[0] == keys[1] == keys[2] != keys[3]
    assert {(uuid.UUID(key).version, uuid.UUID(key).variant) for key in keys} == {(7, uuid.RFC_4122)}
    assert not any("idempotency-key" in request.headers for request in server.sent("GET"))


@pytest.mark.parametrize("lifetime", [None, "PT10S", "soon"])
def test_without_a_key_that_lasts_a_change_is_sent_once(server, lifetime):
    server.config["idempotency-key-lifetime"] = lifetime
    server.fail("POST", "/tables", HANG_UP)
    with pytest.raises(CommitUnknown):
        table_on(server)
    assert len(server.sent("POST")) == 1


def test_keys_in_the_config_are_renewed_with_those_under_a_prefix(server, clock):
    def as_polaris():
        keys = {"s3.access-key-id": f"until-{clock.now + 3600}", "s3.secret-access-key": "secret"}
        keys["s3.session-token-expires-at-ms"] = str(int(clock.now + 3600) * 1000)
        return {"config": keys, "storage-credentials": [{"prefix": "s3://b/t", "config": keys}]}

    server.with_table = as_polaris
    storage = pickle.loads(pickle.dumps(table_on(server)._handle.load().storage))
    clock.now += 3500
    assert {key_for(storage, path) for path in ("s3://b/t/f", "s3://b/elsewhere")} == {f"until-{clock.now + 3600}"}


@pytest.mark.parametrize("where", ["table", "catalog"])
def test_a_table_that_only_the_server_may_plan_is_not_read(server, where):
    table_on(server).append(some(1, 2))
    server.with_table = lambda: {"config": {"scan-planning-mode": "server"} if where == "table" else {}}
    server.config["overrides"] = {"scan-planning-mode": "server"} if where == "catalog" else {}
    table = load_catalog("lake", uri=server.uri).load_table("db.t")
    scan = table.scan()
    for read in (scan.to_arrow, scan.plan_files, table.changes().appended().to_arrow, lambda: table.delete("true")):
        with pytest.raises(UnsupportedFeature, match="server-side scan planning"):
            read()
    assert table.append(some(3)).added_rows == 1
