"""What a refresh reports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..write.results import WriteResult


@dataclass(frozen=True)
class RefreshResult(WriteResult):
    """A write's result, and how it came about."""

    strategy: str = "unchanged"  # or "incremental" or "full"
    reason: str = ""
    sources: Mapping[str, str] = field(default_factory=dict)  # the snapshot of each that the table now reflects
