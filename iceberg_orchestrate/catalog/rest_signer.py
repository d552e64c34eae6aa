"""Remote signing: a REST catalog signs each S3 request for a table, and hands out no keys."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from ..storage.aws import first_of
from ..storage.remote_signing import Headers
from .rest_access import Grant, TableAccess
from .rest_client import Reply, RestClient

_BEFORE_THE_STANDARD_ROUTE = "v1/aws/s3/sign"


class _Catalog(Protocol):
    """A backend, which pickles where its client does not."""

    client: RestClient
    properties: dict[str, str]


@dataclass(frozen=True, eq=False, repr=False)
class RemoteSigner:
    catalog: _Catalog
    table_path: str
    access: TableAccess

    def __repr__(self) -> str:
        return f"RemoteSigner({hash(frozenset(self.catalog.properties.items()))}, {self.table_path!r})"

    def __call__(self, method: str, region: str, uri: str, headers: Headers) -> tuple[str, Headers]:
        request: dict[str, object] = {"method": method, "region": region, "uri": uri, "headers": headers}
        reply = self._ask(self.access.current(), request)
        if 400 <= reply.status < 500:  # Nessie's endpoints expire, and a table that was made anew has another
            reply = self._ask(self.access.renew(), request)
        signed_uri, signed = reply.body.get("uri"), reply.body.get("headers")
        if not reply.ok or not isinstance(signed_uri, str) or not isinstance(signed, dict):
            raise self.catalog.client.failure(reply, f"sign a {method} of {uri.partition('?')[0]}")
        return signed_uri, signed

    def _ask(self, grant: Grant, request: dict[str, object]) -> Reply:
        signing = grant.signing or {}
        headers = {name.lower(): ", ".join(values) for name, values in (signing.get("headers") or {}).items()}
        body = request | ({"properties": signing["properties"]} if signing.get("properties") else {})
        return self.catalog.client.ask(self._endpoint(grant), body, headers, grant.config.get("token"))

    def _endpoint(self, grant: Grant) -> str:
        client = self.catalog.client
        settings = {**client.settings, **grant.config}
        root = first_of(settings, "signer.uri", "s3.signer.uri")
        path = first_of(settings, "signer.endpoint", "s3.signer.endpoint")
        is_standard = grant.signing is not None or client.lists(
            "POST /v1/{prefix}/namespaces/{namespace}/tables/{table}/sign"
        )
        if not path and is_standard:
            return (root or client.root()).rstrip("/") + client.url(f"{self.table_path}/sign").removeprefix(
                client.root()
            )
        path = path or _BEFORE_THE_STANDARD_ROUTE
        return path if "://" in path else f"{(root or client.root()).rstrip('/')}/{path.lstrip('/')}"
