"""A table as one load found it, with the means to read its files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..spec.metadata import TableMetadata
from ..spec.updates import Update, apply_updates
from .files import Storage


@dataclass(frozen=True)
class TableState:
    identifier: tuple[str, ...]
    metadata: TableMetadata
    metadata_location: str
    storage: Storage

    @property
    def name(self) -> str:
        return ".".join(self.identifier)

    def after(self, updates: Sequence[Update]) -> TableState:
        """The table as it would be. Nothing is committed."""
        return replace(self, metadata=apply_updates(self.metadata, updates)) if updates else self
