"""What a refresh reports."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ..write.results import WriteResult

RefreshStrategy = Literal["incremental", "full", "unchanged"]


@dataclass(frozen=True)
class RefreshResult(WriteResult):
    """What `Catalog.refresh` did. It also has the fields of `WriteResult`.

    Attributes:
        strategy: "incremental", "full", or "unchanged" if there was nothing to compute.
        reason: Why that strategy was chosen.
        sources: For each table that the query reads, the id of the snapshot that the result reflects, as text.
    """

    strategy: RefreshStrategy = "unchanged"
    reason: str = ""
    sources: Mapping[str, str] = field(default_factory=dict)
