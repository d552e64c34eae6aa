"""What an erasure reports. Nothing in it shows a value of the filter."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..errors import IcebergError
from ..write.companions import QUARANTINE
from .words import counted

_SHOWN = 3


@dataclass(frozen=True)
class ErasureResult:
    """What `Table.erase` did. Check `complete`. It shows no value of the filter.

    Attributes:
        table: The table's name.
        dry_run: Whether nothing was changed, so that the figures are estimates.
        erased_rows: The number of live rows erased, on the branch that had the most.
        rewritten_files: The number of data and delete files that were taken off the branches.
        expired_snapshots: The number of snapshots that were expired.
        deleted_files: The number of files deleted from storage.
        snapshot_ids: The snapshots that it made.
        held_by: The tags, consumers and Flink jobs that `force` overrode or, in a dry run, would have to.
        remaining: A sentence for each thing that may still hold the values.
        copies: Its consumers' target tables and its quarantine. They were not searched, so erase them too.
        skipped: Why the table was not searched, or None.
        companions: A result for each table that this library keeps beside it, such as a merge's deleted keys.
    """

    table: str
    dry_run: bool
    erased_rows: int = 0
    rewritten_files: int = 0
    expired_snapshots: int = 0
    deleted_files: int = 0
    snapshot_ids: tuple[int, ...] = ()
    held_by: tuple[str, ...] = ()
    remaining: tuple[str, ...] = ()
    copies: tuple[str, ...] = ()
    skipped: str | None = None
    companions: tuple[ErasureResult, ...] = ()

    @property
    def complete(self) -> bool:
        """True if the check of storage found nothing left, in the table or in its companions."""
        return not self.remaining and all(companion.complete for companion in self.companions)

    @property
    def changed(self) -> bool:
        """Whether there was anything to erase."""
        own = self.rewritten_files or self.expired_snapshots or self.deleted_files
        return bool(own) or any(companion.changed for companion in self.companions)

    def to_json(self) -> dict[str, Any]:
        """The same as plain JSON values, with snapshot ids as text."""
        lists = {name: list(getattr(self, name)) for name in ("held_by", "remaining", "copies")}
        lists["snapshot_ids"] = [str(number) for number in self.snapshot_ids]
        lists["companions"] = [companion.to_json() for companion in self.companions]
        return vars(self) | lists | {"complete": self.complete}

    def __str__(self) -> str:
        start = f"{self.table}: erase{' (dry run)' * self.dry_run}:"
        figures = (
            f"{counted(self.erased_rows, 'row')} erased, {counted(self.expired_snapshots, 'snapshot')} expired, "
            f"{counted(self.deleted_files, 'file')} deleted"
        )
        is_found = self.rewritten_files or self.expired_snapshots or self.deleted_files or self.remaining
        parts = [
            f"{start} skipped. {self.skipped}"
            if self.skipped
            else f"{start} {figures if is_found else 'nothing found'}."
        ]
        if self.held_by:
            parts.append(f"{'Held by' if self.dry_run else 'Forced past'} {'; '.join(self.held_by)}.")
        if self.remaining:
            more = len(self.remaining) - _SHOWN
            parts += ["Not complete:", *self.remaining[:_SHOWN], *([f"And {more:,} more."] if more > 0 else [])]
        quarantine = self.table + QUARANTINE
        if targets := [name for name in self.copies if name != quarantine]:
            parts.append(f"Its consumers may have copied rows to {', '.join(targets)}.")
        if quarantine in self.copies:
            parts.append(f"The text of bad rows in {quarantine} was not searched.")
        return "\n".join([" ".join(parts), *map(str, self.companions)])


def raise_if_incomplete(results: Iterable[ErasureResult]) -> None:
    """Fail a task or a command, in the same words under every host, so that nobody takes the request for done."""
    if names := [result.table for result in results if not result.complete and not result.dry_run]:
        raise IcebergError(
            f"The erasure of {', '.join(names)} is not complete. Its result says what is left. Run it again later."
        )
