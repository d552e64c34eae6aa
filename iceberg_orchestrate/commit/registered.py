"""Files that a write registers and did not make. Their names are not fresh, so a branch may have had them before."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections.abc import Callable, Hashable, Iterable
from functools import cache

from ..spec.history import ancestry, is_first
from ..spec.manifests import DATA, DataFile, Entry
from ..spec.metadata import Snapshot
from ..storage.locations import parse_location
from ..storage.manifest_reader import read_all_entries, read_manifest_list
from ..storage.state import TableState

REGISTERED = "orchestrate.registered-files"  # on a snapshot that adds such files


def identities(location: str, *, by_inode: bool, resolved: Callable[[str], str] = os.path.realpath) -> list[Hashable]:
    """Two locations that share one of these are the same file. The inode also shows hard links and second mounts."""
    scheme, authority, path = parse_location(location)
    if scheme != "file":
        return [(scheme, authority.lower(), posixpath.normpath(f"/{path.lstrip('/')}"))]
    folder, name = os.path.split(path)
    found: list[Hashable] = [os.path.join(resolved(folder), name)]
    with contextlib.suppress(OSError):
        if by_inode and (status := os.stat(path)).st_ino:
            found.append((status.st_dev, status.st_ino))
    return found


class FileSearch:
    """Looks for files in a branch's history. It keeps what it has ruled out, so that a retry reads only what is new."""

    def __init__(self, files: Iterable[DataFile]) -> None:
        self._wanted = {key: file for file in files for key in identities(file.path, by_inode=True)}
        self._sizes = {file.size_bytes for file in self._wanted.values()}
        self._not_in: set[str] = set()  # manifest lists and manifests
        self._not_old_in: set[str] = set()

    def first_in(self, state: TableState, head: Snapshot | None) -> DataFile | None:
        """One that `head` or a retained ancestor holds or has removed: a removed file's rows may live on in another."""
        return self._first(state, ancestry(state.metadata, head), lambda _: True, self._not_in)

    def first_anywhere(self, state: TableState) -> DataFile | None:
        """One that any retained snapshot names, be it on another branch or undone."""
        return self._first(state, state.metadata.snapshots.values(), lambda _: True, self._not_in)

    def first_before(self, state: TableState, head: Snapshot | None) -> DataFile | None:
        """One that may be from the expired part of the history. Expiry spares it while a tag or a branch needs it."""
        snapshots, history = state.metadata.snapshots, list(ancestry(state.metadata, head))
        if not history or is_first(state.metadata, history[-1]):
            return None

        def is_old(entry: Entry) -> bool:
            writer = snapshots.get(entry.snapshot_id)
            return writer is None or writer.position < history[-1].position

        others = snapshots.keys() - {snapshot.id for snapshot in history}
        return self._first(state, (snapshots[number] for number in others), is_old, self._not_old_in)

    def _first(
        self, state: TableState, snapshots: Iterable[Snapshot], counts: Callable[[Entry], bool], clear: set[str]
    ) -> DataFile | None:
        unread = [snapshot for snapshot in snapshots if snapshot.manifest_list not in clear]
        lists = state.storage.overlapped(lambda s: read_manifest_list(state, s), unread, state.metadata.location)
        manifests = {m.path: m for listed in lists for m in listed if m.content == DATA and m.path not in clear}
        resolved = cache(os.path.realpath)
        for _, entries in read_all_entries(state, manifests.values()):
            for *_, file in filter(counts, entries):
                for key in identities(file.path, by_inode=file.size_bytes in self._sizes, resolved=resolved):
                    if key in self._wanted:
                        return self._wanted[key]
        clear.update(manifests, (snapshot.manifest_list for snapshot in unread if snapshot.manifest_list))
        return None
