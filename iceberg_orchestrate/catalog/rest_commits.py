"""A commit as REST servers need it spelt, and the likely reason when one refuses it."""

from __future__ import annotations

from collections.abc import Sequence

from ..spec.metadata import MAIN
from ..spec.updates import Update
from .abilities import REFS


def one_removal_each(updates: Sequence[Update]) -> list[Update]:
    """Servers on Iceberg 1.8 or older parse exactly one id in each remove-snapshots update."""
    return [
        part
        for update in updates
        for part in ([update | {"snapshot-ids": [n]} for n in update.get("snapshot-ids", ())] or [update])
    ]


def needs_every_ref(updates: Sequence[Update]) -> bool:
    """Java drops a tag whose snapshot is removed, and takes any sequence number from a snapshot with no parent."""
    return any(
        update["action"] == "remove-snapshots"
        or (update["action"] == "add-snapshot" and "parent-snapshot-id" not in update["snapshot"])
        for update in updates
    )


def advice_on_refusal(updates: Sequence[Update]) -> str:
    if ref := next((u["ref-name"] for u in updates if u.get("ref-name", MAIN) != MAIN), None):
        return (
            f"It sets {ref!r}, and some catalogs have no tags or branches. If so, write to main and set {REFS}=false."
        )
    if (count := sum(update["action"] == "add-snapshot" for update in updates)) > 1:
        return (
            f"It has {count} snapshots, and some catalogs, such as Databricks Unity, take only one in a commit. If so, "
            "make it one write (an overwrite or an upsert replaces rows in one snapshot), or commit each by itself."
        )
    return "Change what the server names, or run `iceberg-orchestrate doctor` to see what this catalog allows."
