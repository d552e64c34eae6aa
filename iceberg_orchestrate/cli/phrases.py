"""Numbers in words, the same on the terminal and in the page."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..maintenance.words import counted as counted

if TYPE_CHECKING:
    from ..maintenance.health import ConsumerLag

BRANCH_KINDS = {"audit": "audit, failed or under way", "spark": "Spark write, failed or under way"}


def span(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"


def row_changes(commit: Mapping[str, Any]) -> str:
    signs = {"+": "added_rows", "~": "updated_rows", "-": "deleted_rows"}
    return " ".join(f"{sign}{commit[key]:,}" for sign, key in signs.items() if commit[key]) or "0"


def lag_status(snapshots: int | None, seconds: float, stale: bool) -> str:
    if snapshots is None:
        return "stale, off the history"
    return f"{'stale, ' * stale}{span(seconds)} behind" if snapshots else "up to date"


def worst_lag(consumers: Sequence[ConsumerLag]) -> str:
    """For a table's row: the consumer that is furthest behind, and how many more are. Empty if none is."""
    behind = [lag for lag in consumers if lag.snapshots_behind != 0]
    if not behind:
        return ""
    lag = max(behind, key=lambda lag: (lag.stale, lag.seconds_behind))
    more = f" (+{len(behind) - 1:,} more)" if len(behind) > 1 else ""
    return f"{lag.consumer}: {lag_status(lag.snapshots_behind, lag.seconds_behind, lag.stale)}{more}"
