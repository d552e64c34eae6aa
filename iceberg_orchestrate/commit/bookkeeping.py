"""The table properties that only commits read and write."""

from __future__ import annotations

from ..spec.metadata import TableMetadata
from .expired_keys import ERASED_KEYS, EXPIRED_KEYS
from .key_ledger import LEDGER
from .outcome import RECEIPT_PREFIX


def shown_properties(metadata: TableMetadata) -> dict[str, str]:
    """Without those that mean nothing to a person, and that would be wrong on a table that they were copied to."""
    hidden = (RECEIPT_PREFIX, EXPIRED_KEYS, ERASED_KEYS, LEDGER)
    return {key: value for key, value in metadata.properties.items() if not key.startswith(hidden)}
