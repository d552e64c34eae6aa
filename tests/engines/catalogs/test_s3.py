"""S3 on MinIO, through a proxy that counts requests and spoils some."""

import pickle
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.errors import AlreadyWritten, NoMatchingFiles, StorageError, UnsupportedFeature
from iceberg_orchestrate.storage.cache import clear_caches
from iceberg_orchestrate.storage.files import Storage
from tests.catalogs.contract import SCHEMA, SHORT_LOG, agreed, new_table, some, strays, unique
from tests.catalogs.loopback import HANG_UP, FakeCatalog, Proxy
from tests.engines import servers
from tests.support import NOW, rows

ROLE = "arn:aws:iam::000000000000:role/writer"  # MinIO takes any


@pytest.fixture
def proxy(minio):
    with Proxy(minio.endpoint) as server:
        yield server


@pytest.fixture
def settings(minio, proxy):
    return minio.properties | {"s3.endpoint": proxy.uri, "warehouse": f"s3://{minio.bucket}/{unique()}"}


@pytest.fixture
def catalog(settings):
    return load_catalog("lake", uri="sqlite://", **settings)


@pytest.fixture
def hadoop(settings):
    return load_catalog("lake", type="hadoop", **settings)


def hold_until_together(proxy, method, ending, count):
    """Answer no matching request until `count` are waiting. The event tells whether that came about."""
    together, waiting = threading.Event(), []

    def before(request):
        if request.method == method and request.path.endswith(ending):
            waiting.append(request)
            if sum(held.ended == float("inf") for held in waiting) >= count:
                together.set()
            together.wait(max(0, waiting[0].began + 30 - time.monotonic()))

    proxy.before = before
    return together


def round_trips_of_an_append(table, proxy, *others):
    """The longest chain of requests of which each began after the one before had ended."""
    for server in (proxy, *others):
        server.requests.clear()
    hold_until_together(proxy, "PUT", ".avro", 2)  # so that a slow machine cannot hide that these two overlap
    table.append(some(9))
    chain, free_at = 0, 0
    for request in sorted((r for server in (proxy, *others) for r in server.requests), key=lambda r: r.ended):
        if request.began >= free_at:
            chain, free_at = chain + 1, request.ended
    return chain


def test_round_trips_with_a_sql_catalog(catalog, proxy):
    table = new_table(catalog, properties=SHORT_LOG)
    assert round_trips_of_an_append(table, proxy) == 3  # data, manifests, metadata
    clear_caches()
    assert round_trips_of_an_append(table, proxy) == 6  # also reads metadata and manifest list, and deletes a file


def test_round_trips_with_a_rest_catalog(settings, proxy):
    with FakeCatalog(settings["warehouse"]) as server:
        table = new_table(load_catalog("lake", uri=server.uri, **settings))
        table.append(some(1))
        assert round_trips_of_an_append(table, proxy, server) == 5  # three of them to the catalog
        clear_caches()
        assert round_trips_of_an_append(table, proxy, server) == 6


def test_round_trips_with_a_hadoop_catalog(hadoop, proxy):
    """Storage is the catalog too: two listings load the table, two guard the commit, and a write sets the hint."""
    table = new_table(hadoop)
    assert round_trips_of_an_append(table, proxy) == 8
    clear_caches()
    assert round_trips_of_an_append(table, proxy) == 10
    cursor = table.watcher().poll().cursor
    proxy.requests.clear()
    assert table.watcher().poll(cursor).event is None
    assert [request.query.get("list-type") for request in proxy.requests] == ["2"]


def test_reads_writes_and_deletes_overlap(catalog, proxy):
    table = new_table(catalog, partition_by=["id"])
    for number in range(8):
        table.append(some(number))

    def cold_read():
        clear_caches()
        assert len(rows(table)) == 24

    for method, ending, action in [
        ("PUT", ".parquet", lambda: table.append(some(*range(8, 24)))),
        ("GET", "-m0.avro", cold_read),
        ("GET", ".parquet", cold_read),
        ("DELETE", ".parquet", lambda: (table.delete("true"), table.expire_snapshots(NOW))),
    ]:
        together = hold_until_together(proxy, method, ending, 8)
        action()
        assert together.is_set(), (method, ending)
    assert strays(table) == set()


def test_a_big_file_is_read_in_ranges(catalog, proxy):
    noise = np.random.default_rng(0).integers(0, 2**62, (3, 500_000))
    data = pa.table(dict(zip("abc", noise, strict=True)))
    table = catalog.create_table("db.big", data.schema)
    table.append(data)
    assert table.scan(columns=["b"]).to_arrow()["b"].equals(data["b"])
    assert {"range" in request.headers for request in proxy.sent("GET", ".parquet")} == {True}


def test_a_file_spelt_s3a_is_no_orphan(catalog, settings):
    location = f"{settings['warehouse']}/t"
    table = new_table(catalog, location=location, properties={"write.data.path": location.replace("s3:", "s3a:")})
    table.append(some(1))
    assert table.remove_orphan_files(NOW, allow_recent=True).paths == ()
    assert agreed(table, "id") == [1]


def test_a_version_whose_answer_is_lost_counts_once(hadoop, proxy):
    table = new_table(hadoop)
    proxy.fail("PUT", "/v2.metadata.json", HANG_UP, applied=True)  # the S3 client sends it again, and loses to itself
    table.append(some(1))
    assert len(proxy.sent("PUT", "/v2.metadata.json")) == 2
    assert (agreed(table, "id"), strays(table)) == ([1], set())


@pytest.mark.parametrize("server", ["ignores", "refuses"])
def test_s3_without_create_if_absent_is_refused_before_any_data(hadoop, settings, proxy, server):
    name = new_table(hadoop).name
    if server == "ignores":
        proxy.fail("PUT", "", (200, b"", {}), times=9)
    else:
        proxy.fail("PUT", "", (501, b"<Error><Code>NotImplemented</Code></Error>", {}), times=9)
    with pytest.raises(UnsupportedFeature, match="has no create-if-absent"):
        load_catalog("lake", type="hadoop", **settings).load_table(name).append(some(1))
    assert proxy.sent("PUT", ".parquet") == []


def test_a_wrong_secret_is_a_clear_error(settings):
    storage = Storage(settings | {"s3.secret-access-key": "hunter2"})
    with pytest.raises(StorageError, match="Could not write s3://.*signature") as caught:
        storage.write(f"{settings['warehouse']}/file", b"")
    assert "hunter2" not in str(caught.value) and caught.value.__context__ is None


def test_a_role_is_assumed(minio, settings, proxy, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", minio.endpoint)
    table = new_table(load_catalog("lake", uri="sqlite://", **settings, **{"s3.role-arn": ROLE}))
    table.append(some(1))
    assert all("x-amz-security-token" in request.headers for request in proxy.requests)
    assert rows(table, "id") == [1]


def test_vended_credentials_are_the_only_login_and_are_renewed(minio, settings, proxy):
    issued = []

    def vend():
        keys = minio.client("sts").assume_role(RoleArn=ROLE, RoleSessionName="vended")["Credentials"]
        issued.append(keys["AccessKeyId"])
        config = {"s3.access-key-id": keys["AccessKeyId"], "s3.secret-access-key": keys["SecretAccessKey"]}
        config |= {"s3.session-token": keys["SessionToken"]}
        config |= {"s3.session-token-expires-at-ms": str(int(keys["Expiration"].timestamp() * 1000))}
        place = {"s3.endpoint": proxy.uri, "s3.region": servers.REGION}
        return {"config": place, "storage-credentials": [{"prefix": settings["warehouse"], "config": config}]}

    with FakeCatalog(settings["warehouse"]) as server:
        server.with_table = vend
        table = load_catalog("lake", uri=server.uri).create_table("db.t", SCHEMA)
        table.append(some(1))
        scan = pickle.loads(pickle.dumps(table.scan()))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("iceberg_orchestrate.catalog.rest_access.time", Later)
            assert rows(scan, "id") == [1]
    assert len(issued) > 1
    assert issued[0] in proxy.requests[0].headers["authorization"]
    assert issued[-1] in proxy.requests[-1].headers["authorization"]


class Later:
    @staticmethod
    def time():
        return time.time() + 3500


def test_add_files_by_name_folder_and_glob(catalog, minio):
    old, client = unique(), minio.client()
    names = ["one.parquet", "one.parquet.bak", "folder/g=a b/p", "folder/_SUCCESS", "x[1]/p", "deep/y/z.parquet"]
    for number, name in enumerate([*names, "deep/_temporary/z.parquet", "deep/y/z.csv"]):
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table({"id": [number]} | ({} if "=" in name else {"g": ["own"]})), sink)
        client.put_object(Bucket=minio.bucket, Key=f"{old}/{name}", Body=sink.getvalue().to_pybytes())
    table = catalog.create_table("db.t", pa.schema({"id": pa.int64(), "g": pa.string()}), ["g"])
    root = f"{minio.bucket}/{old}"
    table.add_files(f"s3://{root}/{source}" for source in ("one.parquet", "folder/", "x[1]/p", "deep/**/*.parquet"))
    assert rows(table) == [(0, "own"), (2, "a b"), (4, "own"), (5, "own")]
    with pytest.raises(AlreadyWritten, match=r"one\.parquet"):
        table.add_files(f"s3a://{root}/o*.parquet")
    with pytest.raises(NoMatchingFiles):
        table.add_files(f"s3://{root}/fold")
