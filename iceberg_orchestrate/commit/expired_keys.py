"""Digests of write keys whose snapshots are gone.

Those of main's expired appends keep a re-run long after from doubling rows. Those that an erasure expired, which may be
seconds old, keep any retry from bringing the erased rows back.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable

from ..spec.metadata import TableMetadata
from ..spec.updates import Update, change_properties

EXPIRED_KEYS = "orchestrate.expired-keys"
ERASED_KEYS = "orchestrate.erased-keys"  # each with its generation

_WIDTH = 8  # characters, for 48 bits
_KEPT = 500  # the newest. Some catalogs copy table properties into a column of 4,000 characters


def remember_keys(metadata: TableMetadata, keys: Iterable[str], name: str = EXPIRED_KEYS) -> list[Update]:
    """`keys` are given oldest first."""
    digests = list(dict.fromkeys([*_stored(metadata, name), *map(_digest, keys)]))
    return change_properties(metadata, {name: "".join(digests[-_KEPT:]) or None})


def was_expired(metadata: TableMetadata, key: str) -> bool:
    """False proves nothing: other engines' expiry leaves no digest."""
    return EXPIRED_KEYS in metadata.properties and _digest(key) in _stored(metadata, EXPIRED_KEYS)


def remember_erased(metadata: TableMetadata, tries: Iterable[tuple[str, str]]) -> list[Update]:
    """Keys with their generations, oldest first."""
    return remember_keys(metadata, map("\n".join, tries), ERASED_KEYS)


def was_erased(metadata: TableMetadata, key: str, generation: str) -> bool:
    return ERASED_KEYS in metadata.properties and _digest(f"{key}\n{generation}") in _stored(metadata, ERASED_KEYS)


def _stored(metadata: TableMetadata, name: str) -> list[str]:
    text = metadata.properties.get(name, "")
    return [text[start : start + _WIDTH] for start in range(0, len(text), _WIDTH)]


def _digest(key: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(key.encode()).digest())[:_WIDTH].decode()
