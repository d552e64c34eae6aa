"""HTTP to a REST catalog: its configuration, signing in, waiting when it is busy, and what a failure means."""

from __future__ import annotations

import contextlib
import email.utils
import logging
import os
import random
import ssl
import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

import httpx
import orjson

from ..errors import CatalogError, CommitUnknown, ConfigurationError, IcebergError, pass_on_if_interrupt
from ..spec.metadata import as_properties
from ..spec.types import Json
from ..storage.filesystems import is_true, number_in
from ..storage.redaction import raise_alone, redact
from ..version import __version__
from . import rest_auth
from .cloud_logins import LOGINS, Login
from .rest_resending import Resending

logger = logging.getLogger("iceberg_orchestrate")

_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError, httpx.UnsupportedProtocol)
_SIGN_IN_AGAIN = (401, 419)
_LONGEST_WAIT_SECONDS = 60
_JSON = {"content-type": "application/json"}
_ADVICE = {
    401: "Check the catalog's token or credential.",
    403: "Check what the catalog allows this user to do.",
    404: "Check the catalog's uri and warehouse.",
    419: "Give the catalog a new token, or a credential with which to get one.",
    429: "It is asking for fewer requests; try again later.",
}


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str] = field(repr=False)
    body: Json = field(repr=False)  # empty unless the answer was a JSON object
    text: str = field(repr=False)  # what went wrong; empty for a successful answer in JSON

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def in_doubt(self) -> bool:
        """Whether the server may have done, or may yet do, what it was asked."""
        return self.status >= 500 or self.status == 408

    @property
    def error_type(self) -> str:
        error = self.body.get("error")
        return str(error.get("type", "") if isinstance(error, dict) else error or "")

    @property
    def message(self) -> str:
        error = self.body.get("error")
        said = error.get("message") if isinstance(error, dict) else self.body.get("error_description")
        return ": ".join(filter(None, [self.error_type, str(said or "")])) or self.text


class _Connection:
    """What a forked child must not share with its parent."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.http: httpx.Client | None = None
        self.login: Login | None = None

    def __del__(self) -> None:
        if self.http:
            self.http.close()


class RestClient:
    """It does no I/O until it is used. Threads may share it."""

    def __init__(self, name: str, properties: Mapping[str, str]) -> None:
        self._name, self._given = name, properties
        self._settings, self._configured = dict(properties), False
        self._endpoints: list[str] | None = None
        self._key_lifetime: str | None = None  # of an Idempotency-Key, if the server heeds those
        self.root()
        self._connections: dict[int, _Connection] = {}
        self._token: tuple[str, float] | None = None  # one that expires, with the time at which to renew it
        self._secrets: deque[str] = deque(maxlen=16)  # what has been sent, beyond the properties

    @property
    def settings(self) -> Mapping[str, str]:
        """The server's defaults, then the user's properties, then the server's overrides."""
        with contextlib.nullcontext() if self._configured else self._connection().lock:
            if not self._configured:
                query = {"warehouse": self._given["warehouse"]} if self._given.get("warehouse") else {}
                url = f"{self.root()}/v1/config{_query_text(query)}"
                reply = self._signed_in("GET", url, b"", {}, None, Resending(is_harmless=True))
                defaults, overrides = reply.body.get("defaults") or {}, reply.body.get("overrides") or {}
                if not reply.ok or reply.text or not isinstance(defaults, dict) or not isinstance(overrides, dict):
                    raise self.failure(reply, "give its configuration")
                self._settings = as_properties(defaults) | dict(self._given) | as_properties(overrides)
                self._key_lifetime = reply.body.get("idempotency-key-lifetime")
                self._endpoints, self._configured = reply.body.get("endpoints") or None, True
        return self._settings

    def offers(self, endpoint: str) -> bool:
        """For one of those that the protocol assumes of a server which lists none."""
        return self.lists(endpoint) or self._endpoints is None

    def lists(self, endpoint: str) -> bool:
        _ = self.settings
        return endpoint in (self._endpoints or ())

    def request(
        self,
        method: str,
        path: str,
        body: Json | None = None,
        *,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        token: str | None = None,
        is_commit: bool = False,
    ) -> Reply:
        """`path` is below the prefix, and encoded. `token` is a table's own, to be tried before the catalog's.

        Raises CommitUnknown if a request that changes something got no answer.
        """
        url = self.url(path) + _query_text(query or {})
        content = b"" if body is None else orjson.dumps(body)
        rules = Resending(is_harmless=True) if method == "GET" else Resending.of_change(self._key_lifetime, is_commit)
        sent = {**(_JSON if content else {}), **rules.headers, **(headers or {})}
        return self._signed_in(method, url, content, sent, token, rules)

    def ask(self, url: str, body: Json, headers: Mapping[str, str], token: str | None) -> Reply:
        """A POST that changes nothing, to an address that the catalog has named."""
        return self._signed_in(
            "POST", url, orjson.dumps(body), {**_JSON, **headers}, token, Resending(is_harmless=True)
        )

    def url(self, path: str) -> str:
        prefix = self.settings.get("prefix", "").strip("/")
        return "/".join(filter(None, [self.root(), "v1", prefix, path]))

    def failure(self, reply: Reply, action: str, changes: bool = False) -> IcebergError:
        """The error for an answer that the caller has no better name for."""
        answer = self.quoted(reply)
        if reply.ok:
            answer += "; that is not what the REST protocol prescribes"
        if changes and (reply.in_doubt or reply.ok):
            return CommitUnknown(
                f"Catalog {self._name!r} may have failed to {action} ({answer}). Check whether the change was applied "
                "before retrying."
            )
        advice = _ADVICE.get(reply.status, "Check the request and the catalog's uri, or see the server's log.")
        return CatalogError(f"Catalog {self._name!r} did not {action} ({answer}). {advice}")

    def quoted(self, reply: Reply) -> str:
        """The server's own words."""
        said = " ".join(self.redact(reply.message).split())[:500].rstrip(".")
        return f"HTTP {reply.status}{f', {said}' if said else ''}"

    def redact(self, text: object) -> str:
        return redact(redact(text, self._settings, list(self._secrets)), self._given)

    def wait(self, reply: Reply | None, failures: int) -> None:
        asked = reply.headers.get("retry-after", "").strip() if reply else ""
        seconds = random.SystemRandom().uniform(0.1, 0.2) * 2 ** min(failures, 10)
        with contextlib.suppress(ValueError):
            seconds = (
                int(asked) if asked.isdecimal() else email.utils.parsedate_to_datetime(asked).timestamp() - time.time()
            )
        time.sleep(max(0.0, min(seconds, _LONGEST_WAIT_SECONDS)))

    def _signed_in(
        self, method: str, url: str, body: bytes, headers: Mapping[str, str], token: str | None, rules: Resending
    ) -> Reply:
        def send(authorization: str | None) -> Reply:
            if authorization and (secret := authorization.partition(" ")[2]) not in self._secrets:
                self._secrets.append(secret)
            every = self._headers() | ({"authorization": authorization} if authorization else {}) | dict(headers)
            return self._send(method, url, body, every, rules, rest_auth.wants_sigv4(self._settings))

        if token and (reply := send(f"Bearer {token}")).status not in _SIGN_IN_AGAIN:
            return reply
        reply = send(used := self._authorization())
        if reply.status in _SIGN_IN_AGAIN and (renewed := self._authorization(rejected=used)) != used:
            return send(renewed)
        return reply

    def _authorization(self, rejected: str | None = None) -> str | None:
        fixed = rest_auth.fixed_authorization(self._settings)
        grant, cloud = rest_auth.token_request(self._settings, self.root()), rest_auth.cloud_of(self._given)
        if grant is None and cloud is None:
            uri = urlsplit(self._given["uri"])
            return fixed or (uri.username and rest_auth.basic(unquote(uri.username), unquote(uri.password or "")))
        with self._connection().lock:
            if self._token is None and fixed and fixed != rejected:
                return fixed
            if self._token is None or self._token[0] == rejected or time.time() >= self._token[1]:
                self._token = self._new_token(grant) if grant else self._cloud_token(str(cloud))
            return self._token[0]

    def _cloud_token(self, cloud: str) -> tuple[str, float]:
        """By the user's own properties alone: a server must not choose which of this machine's logins it gets."""
        connection = self._connection()
        try:
            connection.login = connection.login or LOGINS[cloud](self._given)
            token, end = connection.login()
        except IcebergError:
            raise
        except Exception as error:
            pass_on_if_interrupt(error)
            said = " ".join(self.redact(f"{type(error).__name__}: {error}").split())[:1000].rstrip(".")
            raise_alone(
                CatalogError(
                    f"Catalog {self._name!r} got no token from {cloud.title()} ({said}). Check auth.{cloud}.* and this "
                    "machine's login."
                )
            )
        return f"Bearer {token}", time.time() + rest_auth.renew_after(end - time.time())

    def _new_token(self, grant: rest_auth.TokenRequest) -> tuple[str, float]:
        self._secrets.extend(value.partition(" ")[2] for value in grant.headers.values())
        headers = {name: value for name, value in self._headers().items() if name != "authorization"}
        headers |= {"content-type": "application/x-www-form-urlencoded", **grant.headers}
        asked_at = time.time()
        reply = self._send(
            "POST", grant.url, urlencode(grant.form).encode(), headers, Resending(is_harmless=True), False
        )
        if not reply.ok or not isinstance(token := reply.body.get("access_token"), str):
            said = "no access_token" if reply.ok else self.redact(reply.message)[:500]
            raise CatalogError(
                f"Catalog {self._name!r} got no OAuth2 token from {self.redact(grant.url)} (HTTP {reply.status}, "
                f"{said}). Check its credential, scope and oauth2-server-uri."
            )
        return f"Bearer {token}", asked_at + rest_auth.renew_after(rest_auth.token_lifetime(self._settings, reply.body))

    def _send(
        self, method: str, url: str, body: bytes, headers: dict[str, str], rules: Resending, signed: bool
    ) -> Reply:
        for name, value in headers.items():  # the HTTP library would quote the value in its error
            if not (value.isascii() and value.isprintable()):
                raise ConfigurationError(f"The {name} header of catalog {self._name!r} is not plain ASCII. Correct it.")
        retries, failures = self._number("rest.client.max-retries", 5), 0
        doubt: Reply | IcebergError | None = None  # from a try that may have had its effect, or may yet have it
        while True:
            outcome = self._send_once(method, url, body, headers, rules, signed)
            reply = outcome if isinstance(outcome, Reply) else None
            in_doubt = reply.in_doubt if reply else isinstance(outcome, CommitUnknown)
            if in_doubt:
                is_invited = reply is not None and reply.status == 503 and "retry-after" in reply.headers
                again, doubt = is_invited or rules.is_safe_in_doubt(), None if rules.is_harmless else outcome
            else:
                again = reply is None or (reply.status == 429 and not rules.is_commit)
            if failures >= retries or not again:
                final = outcome if doubt is None or (reply and rules.ends_doubt(reply.status)) else doubt
                return final if isinstance(final, Reply) else raise_alone(final)
            logger.debug("%s to catalog %r failed (%s), and is sent again", method, self._name, reply and reply.status)
            self.wait(reply, failures)
            failures += 1

    def _send_once(
        self, method: str, url: str, body: bytes, headers: dict[str, str], rules: Resending, signed: bool
    ) -> Reply | IcebergError:
        sent = rest_auth.sign(self._settings, method, url, headers, body) if signed else headers
        try:
            return _reply(self._http().request(method, url, content=body, headers=sent, timeout=self._timeout()))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            pass_on_if_interrupt(error)
            was_sent = not isinstance(error, (*_NOT_SENT, httpx.InvalidURL))
            return self._unanswered(url, error, in_doubt=was_sent and not rules.is_harmless)

    def _unanswered(self, url: str, error: Exception, in_doubt: bool) -> IcebergError:
        cause = self.redact(f"{url.partition('?')[0]} ({': '.join(filter(None, [type(error).__name__, str(error)]))})")
        if in_doubt:
            return CommitUnknown(f"Catalog {self._name!r} may have made the change, but gave no answer at {cause}.")
        return CatalogError(
            f"Catalog {self._name!r} gave no answer at {cause}. Check its uri, its certificate and that it is up; "
            "if it is slow, raise rest.client.socket-timeout-ms."
        )

    def root(self) -> str:
        """Without a user and password, which the HTTP library would log."""
        with contextlib.suppress(ValueError):
            uri = urlsplit(self._settings["uri"].strip())
            if uri.scheme in ("http", "https") and uri.hostname and uri.port != 0 and not uri.query:
                return f"{uri.scheme}://{uri.netloc.rpartition('@')[2]}{uri.path.rstrip('/')}"
        raise ConfigurationError(
            f"The uri of catalog {self._name!r} is not the address of a REST catalog. Give one like https://host/api."
        )

    def _headers(self) -> dict[str, str]:
        own = {"user-agent": f"iceberg-orchestrate/{__version__}", "x-iceberg-access-delegation": "vended-credentials"}
        if is_true(self._settings, "s3.remote-signing-enabled"):
            own["x-iceberg-access-delegation"] += ",remote-signing"
        settings = self._settings.items()
        own |= {k.lower().removeprefix("header."): v.strip() for k, v in settings if k.lower().startswith("header.")}
        return {name: value for name, value in own.items() if value}

    def _number(self, key: str, default: float) -> float:
        number = number_in(self._settings, key)
        return default if number is None else number

    def _timeout(self) -> httpx.Timeout:
        """As in Java, 0 means no limit."""
        connect = self._number("rest.client.connection-timeout-ms", 10_000) / 1000
        return httpx.Timeout(
            self._number("rest.client.socket-timeout-ms", 60_000) / 1000 or None, connect=connect or None
        )

    def _connection(self) -> _Connection:
        return self._connections.get(os.getpid()) or self._connections.setdefault(os.getpid(), _Connection())

    def _http(self) -> httpx.Client:
        connection = self._connection()
        if connection.http is None:
            with connection.lock:
                connection.http = connection.http or httpx.Client(verify=self._tls())
        return connection.http

    def _tls(self) -> Any:
        bundle, certificate = self._given.get("ssl.cabundle"), self._given.get("ssl.client.cert")
        try:
            context = ssl.create_default_context(cafile=bundle) if bundle else httpx.create_ssl_context()
            if certificate:
                context.load_cert_chain(certificate, self._given.get("ssl.client.key"))
        except OSError as error:
            raise ConfigurationError(
                f"The certificates of catalog {self._name!r} cannot be loaded: {error}. "
                "Set ssl.cabundle, ssl.client.cert and ssl.client.key to the paths of PEM files."
            ) from None
        return context


def _query_text(query: Mapping[str, str]) -> str:
    return f"?{urlencode(query, quote_via=quote)}" if query else ""  # SigV4 wants %20, not +


def _reply(response: httpx.Response) -> Reply:
    body = None
    with contextlib.suppress(ValueError):
        body = orjson.loads(response.content)
    if isinstance(body, dict):
        return Reply(response.status_code, response.headers, body, "" if response.is_success else response.text)
    # A successful answer that was cut short may hold credentials, so none of it is kept.
    return Reply(response.status_code, response.headers, {}, "no JSON" if response.is_success else response.text)
