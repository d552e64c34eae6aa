"""Digests of the write keys of main's expired appends, so that a re-run long after does not double their rows."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable

from ..spec.metadata import TableMetadata
from ..spec.updates import Update, change_properties

EXPIRED_KEYS = "orchestrate.expired-keys"

_WIDTH = 8  # characters, for 48 bits
_KEPT = 500  # the newest. Some catalogs copy table properties into a column of 4,000 characters


def remember_keys(metadata: TableMetadata, keys: Iterable[str]) -> list[Update]:
    """`keys` are given oldest first."""
    digests = list(dict.fromkeys([*_stored(metadata), *map(_digest, keys)]))
    return change_properties(metadata, {EXPIRED_KEYS: "".join(digests[-_KEPT:]) or None})


def was_expired(metadata: TableMetadata, key: str) -> bool:
    """False proves nothing: other engines' expiry leaves no digest."""
    return EXPIRED_KEYS in metadata.properties and _digest(key) in _stored(metadata)


def _stored(metadata: TableMetadata) -> list[str]:
    text = metadata.properties.get(EXPIRED_KEYS, "")
    return [text[start : start + _WIDTH] for start in range(0, len(text), _WIDTH)]


def _digest(key: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(key.encode()).digest())[:_WIDTH].decode()
