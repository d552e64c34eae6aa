"""Signing in to a REST catalog: a bearer token, OAuth2 client credentials, HTTP Basic, and AWS SigV4."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..errors import CatalogError, ConfigurationError, IcebergError, UnsupportedFeature, import_extra
from ..storage.aws import aws_identity, current_keys, default_region, first_of
from ..storage.filesystems import is_true, number_in
from ..storage.redaction import raise_alone, redact
from .cloud_logins import LOGINS

_KINDS = ("none", "noop", "basic", "oauth2", "legacyoauth2", "sigv4", *LOGINS)
_JAVA_CLASSES = {"org.apache.iceberg.gcp.auth.googleauthmanager": "google"}
_RENEW_SECONDS_EARLY = 300


@dataclass(frozen=True)
class TokenRequest:
    """OAuth2's client credentials grant."""

    url: str
    form: Mapping[str, str] = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)


def renew_after(lifetime_seconds: float) -> float:
    """How long to use something that expires, so that what is begun with it can still end in time."""
    return lifetime_seconds - min(_RENEW_SECONDS_EARLY, lifetime_seconds / 2)


def basic(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def fixed_authorization(settings: Mapping[str, str]) -> str | None:
    """The Authorization header, as far as the properties give it."""
    kind = _kind(settings)
    if kind == "basic":
        user, password = (
            first_of(settings, f"auth.basic.{part}", f"rest.auth.basic.{part}") for part in ("username", "password")
        )
        if not user or not password:
            raise ConfigurationError(
                "Basic authentication needs auth.basic.username and auth.basic.password. Set both."
            )
        return basic(user, password)
    token = settings.get("token", "").strip()
    return f"Bearer {token}" if token and kind not in ("none", "noop", *LOGINS) else None


def cloud_of(settings: Mapping[str, str]) -> str | None:
    """The key in LOGINS, if tokens come from a cloud's own library."""
    return kind if (kind := _kind(settings)) in LOGINS else None


def token_request(settings: Mapping[str, str], root: str) -> TokenRequest | None:
    if _kind(settings) in ("none", "noop", "basic", *LOGINS):
        return None
    form, headers = {"grant_type": "client_credentials"}, {}
    nested = {key.removeprefix("auth.oauth2.").replace("_", "-"): v for key, v in settings.items() if "oauth2." in key}
    if "client-id" in nested:  # PyIceberg's newer form
        headers["authorization"] = basic(nested["client-id"], nested.get("client-secret", ""))
        form |= {"scope": nested["scope"]} if "scope" in nested else {}
    elif credential := settings.get("credential", "").strip():
        client, colon, secret = credential.partition(":")
        form |= {"client_id": client, "client_secret": secret} if colon else {"client_secret": credential}
        form |= {"scope": "catalog"} | {
            key: settings[key] for key in ("scope", "audience", "resource") if key in settings
        }
    else:
        return None
    url = nested.get("token-url") or settings.get("oauth2-server-uri") or "v1/oauth/tokens"
    return TokenRequest(url if "://" in url else f"{root}/{url.lstrip('/')}", form, headers)


def token_lifetime(settings: Mapping[str, str], answer: Mapping[str, object]) -> float:
    """In seconds. Where the server does not say, Java's default of an hour."""
    stated = str(answer.get("expires_in"))
    return float(stated) if stated.isdecimal() else (number_in(settings, "token-expires-in-ms") or 3_600_000) / 1000


def wants_sigv4(settings: Mapping[str, str]) -> bool:
    return _kind(settings) == "sigv4" or is_true(settings, "rest.sigv4-enabled")


def sign(settings: Mapping[str, str], method: str, url: str, headers: Mapping[str, str], body: bytes) -> dict[str, str]:
    """The headers with a SigV4 signature. As in Java, another Authorization header moves aside."""
    signers, requests = import_extra("botocore.auth", "s3"), import_extra("botocore.awsrequest", "s3")
    identity = aws_identity(settings, "rest")
    kept = {"original-authorization" if name == "authorization" else name: value for name, value in headers.items()}
    request = requests.AWSRequest(method, url, kept | {"x-amz-content-sha256": hashlib.sha256(body).hexdigest()}, body)
    try:
        if not (region := settings.get("rest.signing-region") or default_region(identity)):
            raise ConfigurationError("SigV4 needs a region. Set rest.signing-region.")
        service = settings.get("rest.signing-name", "execute-api")
        signers.SigV4Auth(current_keys(identity), service, region).add_auth(request)
    except IcebergError:
        raise
    except Exception as error:
        raise_alone(CatalogError(f"The request could not be signed: {redact(error, settings)}. Check the AWS login."))
    return {name.lower(): value for name, value in request.headers.items()}


def _kind(settings: Mapping[str, str]) -> str:
    kind = (first_of(settings, "auth.type", "rest.auth.type") or "oauth2").lower()
    if (kind := _JAVA_CLASSES.get(kind, kind)) not in _KINDS:
        raise UnsupportedFeature(
            f"The authentication type {kind!r} is not supported. Use none, basic, oauth2, sigv4, google or entra, "
            "or go through PyIceberg with py-catalog-impl=pyiceberg.catalog.rest.RestCatalog."
        )
    return kind
