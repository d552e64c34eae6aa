"""What a try leaves for the later tries of its task instance, where no table can hold it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

_KEY = "iceberg_orchestrate.note"  # a stored format: {"request": a digest, "value": the note}


@dataclass(frozen=True)
class Note:
    """It outlives retries and clears, and counts only for the same request. Older Airflows have nowhere to keep it."""

    store: Any
    request: str

    @staticmethod
    def of(context: Any, *request: object) -> Note:
        """The note of this task instance."""
        from ..steps.receipts import digest

        return Note(context.get("task_state_store"), digest(*request))

    @property
    def is_kept(self) -> bool:
        """Whether a missing note shows that no try got as far as writing one."""
        return self.store is not None

    def read(self) -> dict[str, Any] | None:
        """None if there is none."""
        stored = self.store.get(_KEY, {}) if self.is_kept else {}
        return dict(stored["value"]) if stored.get("request") == self.request else None

    def write(self, value: dict[str, Any]) -> None:
        """Call it before the work that it describes."""
        if self.is_kept:
            self.store.set(_KEY, {"request": self.request, "value": value})
