"""The files that a write has made and the table does not own."""

from __future__ import annotations

from ..storage.files import Storage


class Scratch:
    """Data and delete files that no commit can have taken, so that deleting them is safe at any moment.

    Each is entered before its first byte is written. It leaves before a commit that names it is sent, and comes back
    only once that commit is proven to have failed. So an interrupt can leave an orphan, and never lose a file.
    """

    def __init__(self) -> None:
        self.files: set[str] = set()

    def add(self, location: str) -> str:
        self.files.add(location)
        return location

    def discard(self, storage: Storage) -> None:
        doomed, self.files = self.files, set()
        storage.delete_all(doomed)
