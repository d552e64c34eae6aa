"""Why a catalog did not take a commit, when no other writer came first. In both cases nothing was changed."""

from __future__ import annotations

from ..errors import CatalogError, CommitConflict, Remedy


class Refused(CatalogError):
    """It will not take this commit. With `may_pass` it answered as if for a lost race, so a few more tries are due."""

    def __init__(
        self, cause: str = "", remedy: Remedy | None = None, *, words: str = "", may_pass: bool = False
    ) -> None:
        super().__init__(cause, remedy)
        self.words, self.may_pass = words, may_pass  # `words` are the catalog's own


class Busy(CommitConflict):
    """It asks for patience, or another client holds the table's lock."""
