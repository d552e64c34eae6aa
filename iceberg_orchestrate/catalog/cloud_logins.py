"""Bearer tokens from Google and from Microsoft Entra, each through its maker's library."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Mapping
from datetime import UTC
from typing import Any, TypeAlias

import orjson

from ..errors import import_extra

# Gives a token, and the time at which it ends. Each call asks for a new one, as far as the library allows that.
Login: TypeAlias = Callable[[], tuple[str, float]]

_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_ENTRA_SCOPE = "https://storage.azure.com/.default"
_ASSUMED_LIFETIME_SECONDS = 900


def google_login(settings: Mapping[str, str]) -> Login:
    """A key file, a key's JSON, or else Application Default Credentials."""
    auth, transport = import_extra("google.auth", "google"), import_extra("google.auth.transport.requests", "google")
    given = _below(settings, "gcp.auth.") | _below(settings, "auth.google.")
    scopes = _scopes(given.get("scopes", _GOOGLE_SCOPE))
    if path := given.get("credentials_path"):
        credentials, _ = auth.load_credentials_from_file(path, scopes=scopes)
    elif text := given.get("credentials_json"):
        credentials, _ = auth.load_credentials_from_dict(orjson.loads(text), scopes=scopes)
    else:
        credentials, _ = auth.default(scopes=scopes)

    def login() -> tuple[str, float]:
        credentials.refresh(transport.Request())
        end = credentials.expiry and credentials.expiry.replace(tzinfo=UTC).timestamp()
        return credentials.token, end or time.time() + _ASSUMED_LIFETIME_SECONDS

    return login


def entra_login(settings: Mapping[str, str]) -> Login:
    """An application's secret, or else Azure's default chain. The other settings are that credential's arguments."""
    identity, given = import_extra("azure.identity", "entra"), _below(settings, "auth.entra.")
    scopes = _scopes(given.pop("scopes", _ENTRA_SCOPE))
    arguments: dict[str, Any] = {k: {"true": True, "false": False}.get(v.lower(), v) for k, v in given.items()}
    kind = identity.ClientSecretCredential if "client_secret" in given else identity.DefaultAzureCredential
    credential = kind(**arguments)

    def login() -> tuple[str, float]:
        token = credential.get_token(*scopes)
        return token.token, token.expires_on

    return login


LOGINS: Mapping[str, Callable[[Mapping[str, str]], Login]] = {"google": google_login, "entra": entra_login}


def _below(settings: Mapping[str, str], prefix: str) -> dict[str, str]:
    return {k.removeprefix(prefix).replace("-", "_"): v for k, v in settings.items() if k.startswith(prefix) and v}


def _scopes(text: str) -> list[str]:
    """A list, which properties hold as JSON; or names between commas, as in Java."""
    return re.findall(r'[^\s,"\[\]]+', text)
