"""What became of an attempt whose answer was not a clear success.

A write is recognised by its snapshot. A ref that was moved may have been moved again since, so such a commit also
sets a receipt: a table property under a random name, which other writers carry along.
"""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..errors import CommitConflict, MissingFile
from ..spec.metadata import Snapshot, TableMetadata
from ..spec.updates import (
    Requirement,
    cannot_land,
    change_properties,
    check_requirements,
    may_have_expired,
    requirements_for,
    took_effect,
)
from ..storage.manifest_reader import live_entries, read_manifest_list
from ..storage.state import TableState
from .attempt import Attempt

R = TypeVar("R")

RECEIPT_PREFIX = "orchestrate.receipt."
_RECEIPTS_KEPT = 32


@dataclass(frozen=True, eq=False)
class Sent:
    """One table's attempt as it goes to the catalog."""

    attempt: Attempt
    requirements: list[Requirement]
    receipt: tuple[str, int] | None

    @staticmethod
    def of(attempt: Attempt) -> Sent:
        base, receipt = attempt.base.metadata, None
        if attempt.needs_receipt and any(not update["action"].endswith("-properties") for update in attempt.updates):
            held = _receipts(base)
            receipt = f"{RECEIPT_PREFIX}{uuid.uuid4().hex[:16]}", max(held.values(), default=0) + 1
            old = dict.fromkeys(key for key, number in held.items() if number <= receipt[1] - _RECEIPTS_KEPT)
            attempt.apply(change_properties(base, {receipt[0]: str(receipt[1]), **old}))
        return Sent(attempt, requirements_for(base, attempt.updates, attempt.read_refs), receipt)

    def has_landed(self, current: TableMetadata) -> bool:
        if self.receipt and self.receipt[0] in current.properties:
            return True
        shows_itself = self.receipt is None or bool(self._snapshots)
        return shows_itself and took_effect(self.attempt.base.metadata, self.attempt.updates, current)

    def cannot_land(self, current: TableMetadata) -> bool:
        """For one that does not show: whether it is proven never to have happened, and never to happen."""
        if self.receipt is None or self._snapshots:
            return cannot_land(self.attempt.base.metadata, self.attempt.updates, current)
        try:
            check_requirements(current, self.requirements)
        except CommitConflict:
            return not self.may_be_hidden(current)
        return False

    def may_be_hidden(self, current: TableMetadata) -> bool:
        """Whether it could have landed, and later commits have removed what would show that."""
        if self.receipt and max(_receipts(current).values(), default=0) < self.receipt[1] + _RECEIPTS_KEPT:
            return False
        if self.receipt and not self._snapshots:
            return True
        return may_have_expired(self.attempt.base.metadata, self.attempt.updates, current)

    def left_traces(self, state: TableState) -> bool:
        """Whether a refused attempt seems to have landed all the same, in a snapshot that is already expired."""
        current, own = state.metadata, {snapshot.id: snapshot for snapshot in self._snapshots}
        if not own or not self.may_be_hidden(current):
            return False
        if any(snapshot.parent_id in own for snapshot in current.snapshots.values()):
            return True
        if not all(state.storage.exists(str(snapshot.manifest_list)) for snapshot in own.values()):
            return True
        heads = {current.refs.get(update.get("ref-name", "")) for update in self.attempt.updates}
        with contextlib.suppress(MissingFile):
            lists = (read_manifest_list(state, current.snapshots[ref.snapshot_id]) for ref in heads if ref)
            newer = (m for listed in lists for m in listed if m.sequence_number >= self._snapshots[0].sequence_number)
            return any(entry.snapshot_id in own for entry in live_entries(state, newer))
        return False

    @property
    def leaves_proof(self) -> bool:
        """Otherwise all that shows is its effect, which another writer may have had too."""
        return bool(self.receipt or self._snapshots)

    @property
    def _snapshots(self) -> list[Snapshot]:
        return [Snapshot(update["snapshot"]) for update in self.attempt.updates if update["action"] == "add-snapshot"]


@dataclass(frozen=True, eq=False)
class Round(Generic[R]):
    """The attempts of one request, and what their operation returned. It is atomic, so one table can speak for all."""

    attempts: Sequence[Attempt]
    result: R
    parts: Mapping[int, Sent]  # by the table's index, for those that have updates

    @staticmethod
    def of(attempts: Sequence[Attempt], result: R) -> Round[R]:
        return Round(attempts, result, {index: Sent.of(each) for index, each in enumerate(attempts) if each.updates})

    def has_landed(self, states: Sequence[TableState]) -> bool:
        shown = {index: part.has_landed(states[index].metadata) for index, part in self.parts.items()}
        return all(shown.values()) or any(shown[index] for index, part in self.parts.items() if part.leaves_proof)

    def missing_from(self, states: Sequence[TableState]) -> list[str]:
        """The tables that surely do not have their part."""
        pairs = [(part, states[index]) for index, part in self.parts.items() if part.leaves_proof]
        return [s.name for part, s in pairs if not part.has_landed(s.metadata) and not part.may_be_hidden(s.metadata)]

    def cannot_land(self, states: Sequence[TableState]) -> bool:
        return any(part.cannot_land(states[index].metadata) for index, part in self.parts.items())

    def may_be_hidden(self, states: Sequence[TableState]) -> bool:
        return any(part.may_be_hidden(states[index].metadata) for index, part in self.parts.items())

    def left_traces(self, states: Sequence[TableState]) -> bool:
        return any(part.left_traces(states[index]) for index, part in self.parts.items())


def _receipts(metadata: TableMetadata) -> dict[str, int]:
    """They are numbered in the order of their commits, and only the newest are kept."""
    properties = metadata.properties.items()
    return {key: int(value) for key, value in properties if key.startswith(RECEIPT_PREFIX) and value.isdecimal()}
