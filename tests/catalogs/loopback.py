"""HTTP servers on loopback for injecting faults and counting requests: a small REST catalog, and a proxy."""

import contextlib
import http.client
import json
import ssl
import subprocess
import threading
import time
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from iceberg_orchestrate.errors import CommitConflict
from iceberg_orchestrate.spec.metadata import new_table_metadata
from iceberg_orchestrate.spec.partitioning import PartitionSpec, SortOrder
from iceberg_orchestrate.spec.types import Schema
from iceberg_orchestrate.spec.updates import apply_updates, check_requirements

HANG_UP, STALL = "hang up", "stall"  # answers: close the connection, or hold it until the client gives up


@dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes
    began: float = field(default_factory=time.monotonic)
    ended: float = float("inf")

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def json(self):
        return json.loads(self.body or "{}")

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))


def error(status, kind="Injected", message="injected", **headers):
    return status, {"error": {"type": kind, "message": message, "code": status}}, headers


def self_signed(folder):
    """The paths of a certificate for 127.0.0.1 and of its key, and a server's context with both."""
    certificate, key = str(folder / "certificate.pem"), str(folder / "key.pem")
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    make += ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*make, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    tls.load_cert_chain(certificate, key)
    return certificate, key, tls


class Server:
    """A context manager. Subclasses give `respond`, which returns (status, JSON or bytes, headers)."""

    def __init__(self, tls=None):
        self.requests, self._faults, self._lock = [], [], threading.Lock()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.socket.listen(128)
        self._http.owner = self
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.uri = f"{'https' if tls else 'http'}://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def fail(self, method, ending, answer, times=1, applied=False):
        """Give `answer`, or what it returns, to the next requests that match. If `applied`, carry them out first."""
        self._faults += [(method, ending, answer, applied)] * times

    def sent(self, method, ending=""):
        return [request for request in self.requests if request.method == method and request.path.endswith(ending)]

    def answer(self, request):
        with self._lock:
            self.requests.append(request)
            fault = next((f for f in self._faults if f[0] == request.method and request.path.endswith(f[1])), None)
            if fault:
                self._faults.remove(fault)
        answer = self.respond(request) if fault is None or fault[3] else None
        return answer if fault is None else fault[2](request) if callable(fault[2]) else fault[2]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(int(headers.get("content-length", 0))))
        answer = self.server.owner.answer(request)
        request.ended = time.monotonic()
        with contextlib.suppress(OSError):
            if answer in (HANG_UP, STALL):
                self.close_connection = True
                self.rfile.read(1 if answer == STALL else 0)
                return
            status, body, headers = answer
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response_only(status)
            for name, value in ({"content-length": len(body)} | headers).items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = do_HEAD = serve


class Proxy(Server):
    """Passes requests on unchanged, Host included, so that their signatures hold."""

    def __init__(self, upstream, tls=None):
        super().__init__(tls)
        self._upstream = urlsplit(upstream).netloc
        self.before = self.refuses = lambda request: None

    def respond(self, request):
        self.before(request)
        if self.refuses(request):
            return 403, b"", {}
        request.headers.pop("expect", None)
        with contextlib.closing(http.client.HTTPConnection(self._upstream)) as connection:
            connection.request(request.method, request.target, request.body, request.headers)
            response = connection.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            headers.pop("transfer-encoding", None)
            return response.status, response.read(), headers


class FakeCatalog(Server):
    """Enough of the protocol to have something to break. What a real server does is tested on Java's."""

    def __init__(self, warehouse, tls=None):
        super().__init__(tls)
        self.warehouse, self.tables = warehouse, {}
        self.config = {"defaults": {}, "overrides": {}}
        self.with_table = dict  # gives what goes with a loaded table: config and storage-credentials
        self.tokens = None  # the valid bearer tokens, if any is needed
        self.token_lifetime = 3600
        self.quirk = lambda request: None  # may answer in the catalog's place
        self._swapping = threading.Lock()

    def respond(self, request):
        if request.path.endswith("/tokens"):
            self.tokens.append(f"issued-{uuid.uuid4()}")
            return 200, {"access_token": self.tokens[-1], "expires_in": self.token_lifetime}, {}
        shown = request.headers.get("authorization", "")
        if self.tokens is not None and shown.removeprefix("Bearer ") not in self.tokens:
            return error(401, "NotAuthorizedException", f"{shown} is not valid")
        if request.path.endswith("/v1/config"):
            return 200, self.config, {}
        if answer := self.quirk(request):
            return answer
        with self._swapping:
            return self._route(request, request.json)

    def _route(self, request, body):
        match request.method, list(map(unquote, request.path.partition("/namespaces")[2].split("/")[1:])):
            case "GET" | "DELETE", [_]:
                return 200, {}, {}
            case "GET", []:
                return 200, {"namespaces": [[name] for name, _ in self.tables if "parent" not in request.query]}, {}
            case "GET", [namespace, "tables"]:
                return 200, {"identifiers": [{"name": name} for inside, name in self.tables if inside == namespace]}, {}
            case "POST", [namespace, "tables"]:
                parts = Schema.from_json(body["schema"]), PartitionSpec.from_json(body["partition-spec"]), SortOrder()
                body["properties"].pop("format-version")  # as a server may
                metadata = new_table_metadata(
                    body.get("location") or f"{self.warehouse}/{body['name']}", *parts, body["properties"], 2
                )
                return self._store((namespace, body["name"]), metadata)
            case _, [namespace, "tables", name, *_] if (namespace, name) not in self.tables:
                return error(404, "NoSuchTableException")
            case "GET", [namespace, "tables", name]:
                metadata, location = self.tables[namespace, name]
                if request.headers.get("if-none-match") == (etag := location[-50:]):
                    return 304, b"", {}
                loaded = {"metadata": metadata.document, "metadata-location": location}
                return 200, loaded | self.with_table(), {"etag": etag}
            case "GET", [_, "tables", _, "credentials"]:
                return 200, {"storage-credentials": self.with_table().get("storage-credentials", [])}, {}
            case "POST", [namespace, "tables", name]:
                metadata = self.tables[namespace, name][0]
                try:
                    check_requirements(metadata, body["requirements"])
                except CommitConflict:
                    return error(409, "CommitFailedException")
                return self._store((namespace, name), apply_updates(metadata, body["updates"]))
            case "DELETE", [namespace, "tables", name]:
                del self.tables[namespace, name]
                return 204, b"", {}
        return error(400, "BadRequestException", "the fake has no such route")

    def _store(self, key, metadata):
        location = f"{metadata.location}/metadata/{uuid.uuid4()}.metadata.json"
        self.tables[key] = metadata, location
        return 200, {"metadata": metadata.document, "metadata-location": location}, {}
