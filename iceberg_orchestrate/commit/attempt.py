"""One try at a commit."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from ..spec.manifests import Manifest
from ..spec.metadata import TableMetadata
from ..spec.updates import Update
from ..storage.state import TableState


class Attempt:
    """An operation reads `state`, and adds its updates with `apply`."""

    def __init__(self, base: TableState, manifests: dict[Hashable, Manifest]) -> None:
        self.base = base
        # Written by any attempt so far, by content. A slow retry would lose to faster writers every time.
        self.manifests = manifests
        self.updates: list[Update] = []
        self.read_refs: set[str] = set()  # refs that must not move, beyond those that the updates set
        self.metadata_files: list[str] = []  # the new manifests and manifest lists of its snapshots
        self.content_files: set[str] = set()  # data and delete files that its snapshots add
        self.needs_receipt = False  # it must not run twice, and no new snapshot is sure to show that it ran
        self.catches_up = True  # a retry has to read what other writers have committed since; an append's need not
        self._state, self._applied = base, 0

    def apply(self, updates: Iterable[Update]) -> None:
        self.updates += updates

    @property
    def state(self) -> TableState:
        """The table with the updates so far."""
        self._state, self._applied = self._state.after(self.updates[self._applied :]), len(self.updates)
        return self._state

    @property
    def metadata(self) -> TableMetadata:
        return self.state.metadata
