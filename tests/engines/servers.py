"""Real servers on loopback, each as a context manager. tests/engines/catalogs/install.sh installs them."""

import contextlib
import glob
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

ENGINES = Path(__file__).parents[2] / ".engines"
ACCESS_KEY, SECRET_KEY, REGION = "testkey", "testsecret123", "us-east-1"
_START_SECONDS = 120


@dataclass(frozen=True)
class S3Server:
    endpoint: str
    bucket: str = "lake"

    @property
    def properties(self):
        """For `load_catalog`, ours or PyIceberg's, whose default FileIO would ask AWS for the bucket's region."""
        return {
            "s3.endpoint": self.endpoint,
            "s3.access-key-id": ACCESS_KEY,
            "s3.secret-access-key": SECRET_KEY,
            "s3.region": REGION,
            "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO",
        }

    def client(self, service="s3"):
        import boto3

        keys = {"aws_access_key_id": ACCESS_KEY, "aws_secret_access_key": SECRET_KEY}
        return boto3.client(service, endpoint_url=self.endpoint, region_name=REGION, **keys)


@contextlib.contextmanager
def minio():
    """Yields an S3Server whose bucket exists."""
    program, port = _installed(ENGINES / "minio/bin/minio"), free_port()
    server = S3Server(f"http://127.0.0.1:{port}")
    settings = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
    settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    with tempfile.TemporaryDirectory(prefix="minio-") as folder:
        command = [program, "server", f"{folder}/data", "--address", f"127.0.0.1:{port}", "--quiet"]
        with _running(command, folder, _answers(f"{server.endpoint}/minio/health/cluster"), settings):
            server.client().create_bucket(Bucket=server.bucket)
            yield server


@contextlib.contextmanager
def moto():
    """Yields an S3Server that also stands in for Glue and STS. Its Glue does not detect races."""
    port = free_port()
    server = S3Server(f"http://127.0.0.1:{port}")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    ready = _answers(f"{server.endpoint}/moto-api/")
    with tempfile.TemporaryDirectory(prefix="moto-") as folder, _running(command, folder, ready):
        server.client().create_bucket(Bucket=server.bucket)
        yield server


@contextlib.contextmanager
def postgres(*settings):
    """Yields the URI of an empty database. A setting is such as "wal_level=logical"."""
    found = glob.glob("/usr/lib/postgresql/*/bin/initdb")
    programs, port = _installed(Path(max(found, default=ENGINES / "postgres/bin/initdb"))).parent, free_port()
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        if user:
            shutil.chown(folder, user)
        create = [programs / "initdb", "-D", "data", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(create, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)
        command = [programs / "postgres", "-D", "data", "-p", str(port), "-h", "127.0.0.1", "-k", "", "-F"]
        command += [f"--{setting}" for setting in settings]
        probe = [programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port), "-U", "postgres"]
        with _running(command, folder, lambda: subprocess.call(probe) == 0, user=user):
            yield f"postgresql://postgres@127.0.0.1:{port}/postgres"


@contextlib.contextmanager
def rest_server():
    """Yields the URI of Iceberg's Java REST server, whose warehouse is on local disk."""
    home, port = _installed(ENGINES / "rest/built-from").parent, free_port()
    uri = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory(prefix="rest-") as folder:
        java = ["java", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", f"{home}:{home}/jars/*"]
        with _running([*java, "LoopbackRestServer", str(port), folder], folder, _answers(f"{uri}/v1/config")):
            yield uri


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _installed(path):
    if not path.exists():
        raise RuntimeError(f"{path} is missing. Run tests/engines/catalogs/install.sh.")
    return path


def _answers(url):
    def ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False).is_success

    return ready


@contextlib.contextmanager
def _running(command, folder, ready, settings=None, user=None):
    log = Path(folder, "server.log")
    environment = os.environ | {"HOME": folder, "AWS_EC2_METADATA_DISABLED": "true"} | (settings or {})
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output, user=user)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.1)
        yield
    finally:
        process.send_signal(signal.SIGINT if "postgres" in str(command[0]) else signal.SIGTERM)  # or it awaits clients
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
