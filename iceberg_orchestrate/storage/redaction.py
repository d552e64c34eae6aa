"""Keeps secrets out of messages."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping
from typing import NoReturn
from urllib.parse import quote, quote_plus, unquote

from ..errors import pass_on_if_interrupt

_SECRET_KEY = re.compile(
    r"secret|passw|token|credential|authorization|cookie|connection-string"
    r"|(account|api|private|sse|cryption|subscription).?key",
    re.I,
)
_PUBLIC_KEY = re.compile(r"(enabled|-ms|uri|url|endpoint|provider)$|expires-at", re.I)
_URL_PASSWORD = re.compile(r"(?<=://)([^/:@\s]*):([^\s]*)@")
_URL_PARAMETER = re.compile(
    r"(?i)((?:^|[?&;])[\w.-]*(?:password|pwd|secret|token|sig|signature|credential|accountkey)=)([^&;\s'\"]+)"
)


def secrets_in(properties: Mapping[str, str]) -> list[str]:
    """Every secret value among the properties, passwords inside URIs included, as it is and as a URL spells it."""
    found: list[str] = []
    for key, value in properties.items():
        if _SECRET_KEY.search(key) and not _PUBLIC_KEY.search(key):
            found += [value, value.partition(":")[2], value.partition(" ")[2]]  # "id:secret", "Bearer token"
        found += [match[2] for pattern in (_URL_PASSWORD, _URL_PARAMETER) for match in pattern.finditer(value)]
    spellings = {spelt for s in found for spelt in (s, s.strip(), unquote(s), quote(s, safe=""), quote_plus(s))}
    return sorted((secret for secret in spellings if len(secret) >= 4), key=len, reverse=True)


def redact(text: object, properties: Mapping[str, str], more_secrets: Iterable[str] = ()) -> str:
    shown = str(text)
    for secret in (*filter(None, more_secrets), *secrets_in(properties)):
        shown = shown.replace(secret, "***")
    return _URL_PARAMETER.sub(r"\1***", _URL_PASSWORD.sub(r"\1:***@", shown))


def raise_alone(error: BaseException) -> NoReturn:
    """Raise with no link to the error being handled. `from None` only hides that one, and Dagster shows it anyway."""
    pass_on_if_interrupt(sys.exception())
    try:
        raise error from None
    finally:
        error.__context__ = None
