"""How a load learns which rows of its files were good, and which were set aside."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class BadRow:
    file: str  # InputFile.name
    line: int  # from 1: the line of the file where the row starts, or the row of a sheet
    text: str  # as in the file, without its line end; for Excel, its values as JSON
    reason: str  # one sentence, without the file and the line


class Tally(Protocol):
    def begin(self) -> None:
        """A pass over the files starts, so whatever was told before is void."""

    def good(self, file: str, rows: int) -> None:
        """May come several times for a file."""

    def bad(self, rows: Sequence[BadRow]) -> None:
        """Each bad row comes exactly once in a pass, in pieces of bounded size."""


class NoTally:
    def begin(self) -> None:
        pass

    def good(self, file: str, rows: int) -> None:
        pass

    def bad(self, rows: Sequence[BadRow]) -> None:
        pass
