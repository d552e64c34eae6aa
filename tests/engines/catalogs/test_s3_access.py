"""MinIO without keys of one's own: remote signing, keys that end in mid-file, and deletes that are switched off."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials

from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.errors import CatalogError, UnsupportedFeature
from tests.catalogs.contract import SCHEMA, SHORT_LOG, some, unique
from tests.catalogs.loopback import FakeCatalog, Proxy, error
from tests.catalogs.renewal import require_open_files_go_on
from tests.engines import servers
from tests.support import NOW, rows

DIALECTS = {
    "/v1/namespaces/db/tables/t/sign": {
        "remote-signing-config": {"properties": {"a": "b"}, "headers": {"X-Table": ["t"]}}
    },
    "/signer/s3sign/1": {"config": {"s3.signer": "S3V4RestSigner", "s3.signer.endpoint": "signer/s3sign/1"}},
    "/v1/aws/s3/sign": {"config": {"s3.remote-signing-enabled": "true"}},
}


def signed(request):
    asked = request.json
    unsigned = AWSRequest(asked["method"], asked["uri"], {name: ", ".join(v) for name, v in asked["headers"].items()})
    unsigned.context["client_config"] = Config(s3={"payload_signing_enabled": False})
    S3SigV4Auth(Credentials(servers.ACCESS_KEY, servers.SECRET_KEY), "s3", asked["region"]).add_auth(unsigned)
    headers = {name: [value] for name, value in unsigned.headers.items()}
    return 200, {"uri": asked["uri"], "headers": headers | {"Cache-Control": ["no-cache"]}}, {}


@pytest.fixture
def signing(minio):
    """A catalog that signs at `route`, and a client of it that has no keys."""
    with FakeCatalog(f"s3://{minio.bucket}/{unique()}") as server:
        server.tokens, server.route = ["catalog-token"], "/v1/aws/s3/sign"
        server.with_table = lambda: DIALECTS[server.route]
        server.quirk = lambda request: signed(request) if request.path == server.route else None
        place = {"s3.endpoint": minio.endpoint, "s3.region": servers.REGION}
        yield server, load_catalog("lake", uri=server.uri, token="catalog-token", **place)


def count_rows(table):
    return table.scan().to_arrow().num_rows


def keys_in(minio, table):
    prefix = table.location.removeprefix(f"s3://{minio.bucket}/")
    return {entry["Key"] for entry in minio.client().list_objects_v2(Bucket=minio.bucket, Prefix=prefix)["Contents"]}


@pytest.mark.parametrize("route", DIALECTS)
def test_the_main_jobs_with_remote_signing(signing, minio, route):
    server, catalog = signing
    server.route = route
    table = catalog.create_table("db.t", SCHEMA, ["region"])
    table.append(some(1, 2, region="a b/ü+"))
    table.upsert(some(2, 3), on=["id"])
    table.append(some(4))
    table.compact()
    before = keys_in(minio, table)
    assert table.expire_snapshots(NOW).deleted_files == len(before - keys_in(minio, table)) > 0
    assert table.remove_orphan_files(NOW, allow_recent=True).deleted_files == 0
    assert rows(table, "id") == [1, 2, 3, 4]
    last = server.sent("POST", route)[-1]
    assert (last.json.get("properties"), last.headers.get("x-table")) == (
        ({"a": "b"}, "t") if "/t/" in route else (None, None)
    )


def test_a_file_of_several_parts_is_signed_and_read_in_another_process(signing):
    data = pa.table({"a": np.random.default_rng(0).random(8_000_000)})
    table = signing[1].create_table("db.t", data.schema)
    table.append(data)
    assert any("uploadId" in request.json["uri"] for request in signing[0].sent("POST", "/sign"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(count_rows, table).result() == data.num_rows


def test_a_signer_that_has_moved_is_found_again_and_one_that_refuses_is_quoted(signing):
    server, catalog = signing
    table = catalog.create_table("db.t", SCHEMA)
    table.append(some(1))
    scan, server.route = table.scan(), "/signer/s3sign/1"
    assert rows(scan, "id") == [1]
    server.fail("POST", server.route, error(403, "Forbidden", "not this table's path"), times=99)
    with pytest.raises(CatalogError, match="did not sign a PUT.*not this table's path"):
        table.append(some(2))


def test_keys_that_end_in_mid_file(minio):
    def logins():
        while True:
            role = {"RoleArn": "arn:aws:iam::000000000000:role/writer", "RoleSessionName": "test"}
            keys = minio.client("sts").assume_role(**role)["Credentials"]
            names = {
                "access-key-id": "AccessKeyId",
                "secret-access-key": "SecretAccessKey",
                "session-token": "SessionToken",
            }
            yield {f"s3.{name}": keys[theirs] for name, theirs in names.items()}

    with Proxy(minio.endpoint) as proxy:
        revoked = []
        proxy.refuses = lambda request: any(key in request.headers["authorization"] for key in revoked)
        settings = {"s3.endpoint": proxy.uri, "s3.region": servers.REGION}
        revoke = lambda login: revoked.append(login["s3.access-key-id"])  # noqa: E731
        require_open_files_go_on(f"s3://{minio.bucket}/{unique()}", settings, logins(), revoke)
        sizes = [len(request.body) for request in proxy.sent("PUT")]
    assert len(sizes) == 3 and sizes[0] == sizes[1], "Cloudflare R2 takes only parts of equal size"


@pytest.mark.parametrize("kind", [{"uri": "sqlite://"}, {"type": "hadoop"}], ids=["sql", "hadoop"])
@pytest.mark.parametrize("tags", [{}, {"s3.delete.tags.state": "gone"}], ids=["left", "tagged"])
def test_with_deletes_switched_off_no_object_goes(minio, kind, tags):
    settings = minio.properties | {"warehouse": f"s3://{minio.bucket}/{unique()}", "s3.delete-enabled": False} | tags
    catalog = load_catalog("lake", **kind, **settings)
    table = catalog.create_table("db.t", SCHEMA, properties=SHORT_LOG)
    table.append(some(1))
    (first,) = (key for key in keys_in(minio, table) if key.endswith(".parquet"))
    table.overwrite(some(2))
    before, result = keys_in(minio, table), table.expire_snapshots(NOW)
    assert before <= keys_in(minio, table) and rows(table, "id") == [2]
    assert (result.deleted_files > 0, result.failed_deletes > 0) == (bool(tags), not tags)
    found = minio.client().get_object_tagging(Bucket=minio.bucket, Key=first)["TagSet"]
    assert found == [{"Key": "state", "Value": "gone"}] * len(tags)
    if "type" in kind:
        with pytest.raises(UnsupportedFeature, match="s3.delete-enabled is false"):
            catalog.drop_table("db.t")
