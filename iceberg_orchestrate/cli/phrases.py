"""Numbers in words, the same on the terminal and in the page."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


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
