"""Keeps secrets out of messages."""

from __future__ import annotations

import re
from collections.abc import Mapping

_SECRET_KEY = re.compile(r"secret|password|token|credential|authorization|account-key|connection-string|api.?key", re.I)
_URL_PASSWORD = re.compile(r"(?<=://)([^/:@\s]*):([^\s]*)@")
_URL_PARAMETER = re.compile(r"(?i)([?&;][\w.-]*(?:password|pwd|secret|token|sig|signature|credential)=)([^&;\s'\"]+)")


def secrets_in(properties: Mapping[str, str]) -> list[str]:
    """Every secret value among the properties, passwords inside URIs included."""
    found: list[str] = []
    for key, value in properties.items():
        if _SECRET_KEY.search(key) and not key.endswith(("-enabled", "-ms", "-uri", "endpoint")):
            found += [value, value.partition(":")[2], value.partition(" ")[2]]  # "id:secret", "Bearer token"
        found += [match[2] for pattern in (_URL_PASSWORD, _URL_PARAMETER) for match in pattern.finditer(value)]
    return sorted({secret for secret in found if len(secret) >= 4}, key=len, reverse=True)


def redact(text: object, properties: Mapping[str, str]) -> str:
    shown = _URL_PARAMETER.sub(r"\1***", _URL_PASSWORD.sub(r"\1:***@", str(text)))
    for secret in secrets_in(properties):
        shown = shown.replace(secret, "***")
    return shown
