"""A second REST catalog that is the real thing. It loses racing commits, which makes it a patient for the doctor."""

import socket
import tempfile

import pytest

from iceberg_orchestrate import Run, load_catalog
from iceberg_orchestrate.errors import UnsupportedFeature
from iceberg_orchestrate.steps.doctor import examine
from tests.catalogs.contract import SCHEMA, agreed, some
from tests.engines import servers
from tests.support import NOW


def port_with_grpc():
    """Each of its servers also listens 10,000 higher."""
    while True:
        with socket.socket() as probe:
            if (port := servers.free_port()) < 55_000 and probe.connect_ex(("127.0.0.1", port + 10_000)):
                return port


@pytest.fixture(scope="module")
def catalog():
    ports = {
        name: port_with_grpc() for name in ("master.port", "volume.port", "filer.port", "s3.port", "s3.port.iceberg")
    }
    s3 = servers.S3Server(f"http://127.0.0.1:{ports['s3.port']}", "warehouse")
    with tempfile.TemporaryDirectory() as folder:
        command = [servers.ENGINES / "seaweedfs/bin/weed", "server", f"-dir={folder}", "-ip=127.0.0.1"]
        command += ["-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none", "-filer", "-s3"]
        command += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.preStopSeconds=0"]
        command += [f"-filer.localSocket={folder}/f.sock", f"-s3.localSocket={folder}/s.sock"]
        command += [f"-{name}={port}" for name, port in ports.items()]
        uri = f"http://127.0.0.1:{ports['s3.port.iceberg']}"
        login = {"AWS_ACCESS_KEY_ID": servers.ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": servers.SECRET_KEY}
        with servers._running(command, folder, servers._answers(f"{s3.endpoint}/healthz"), login):
            s3.client("s3tables").create_table_bucket(name=s3.bucket)
            signing = {"rest.sigv4-enabled": True, "rest.signing-region": servers.REGION, "rest.signing-name": "s3"}
            signing |= {"rest.access-key-id": servers.ACCESS_KEY, "rest.secret-access-key": servers.SECRET_KEY}
            yield load_catalog("lake", uri=uri, warehouse=f"s3://{s3.bucket}", **signing, **s3.properties)


def test_one_writer(catalog):
    table = catalog.create_table("db.t", SCHEMA)
    for _ in range(2):
        table.append(some(1, 2), run=Run("first"))
    table.upsert(some(2, 3), on=["id"], audit=lambda scan: scan.count() == 3)
    table.append(some(4))
    table.compact()
    assert table.expire_snapshots(NOW).expired_snapshots == 3
    with pytest.raises(UnsupportedFeature, match="cannot rename"):
        catalog.rename_table("db.t", "db.u")
    assert agreed(table, "id") == [1, 2, 3, 4]


def test_the_doctor_finds_the_lost_commits(catalog):
    verdicts = {verdict.check: verdict for verdict in examine(catalog, None)}
    lacking = {check: verdict.outcome for check, verdict in verdicts.items() if verdict.outcome != "ok"}
    assert lacking == {"races": "failed", "two tables": "limited"}, verdicts
    assert "simultaneous commits, and lost" in verdicts["races"].found
    assert not any("doctor" in name for name in catalog.list_namespaces())
