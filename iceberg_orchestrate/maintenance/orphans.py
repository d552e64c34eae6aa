"""Deleting files under a table's location that its metadata does not lead to."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from ..catalog.abilities import require_history
from ..catalog.base import Handle
from ..errors import CorruptFile, MissingFile, Remedy, Setting, UnsafeOperation, UnsupportedFeature
from ..spec.metadata import now_ms
from ..storage.files import FileInfo
from ..storage.locations import Location, parse_location
from ..storage.metadata_files import metadata_folder, read_metadata
from ..storage.state import TableState
from .expiry import cutoff_ms, require_gc
from .flink import uncommitted_files
from .reachability import every_file
from .results import Figures, MaintenanceResult, Progress

_DAY_MS = 86_400_000


def remove_orphan_files(
    handle: Handle, older_than: timedelta | datetime, allow_recent: bool, dry_run: bool, progress: Progress
) -> MaintenanceResult:
    now = now_ms()
    cutoff = cutoff_ms(older_than, now)
    if now - cutoff < _DAY_MS and not allow_recent:
        raise UnsafeOperation(
            "The files of a write that is still under way look like orphans, so files younger than a day are left.",
            Remedy(
                "Give a longer {}. If nothing is writing to the table, {} allows it.",
                Setting("older_than"),
                Setting("allow_recent", True),
            ),
        )
    listed_from = handle.load()
    # Its other branches and commits have files here that this one does not show.
    require_history(listed_from, "orphan removal", "Use the catalog's own garbage collection.")
    require_gc(listed_from, "orphan removal")
    progress("listing files", 0, 1)
    # List first and load after: then whatever was committed before the listing ended is known to be in use.
    listing = listed_from.storage.list_files(listed_from.metadata.location)
    progress("listing files", 1, 1)
    awaited = uncommitted_files(listed_from, listing, now)
    state, used, figures = handle.read(lambda state: (state, every_file(state), Figures.of(state)))
    if state.metadata.uuid != listed_from.metadata.uuid:
        raise UnsafeOperation(f"{state.name} was dropped and made anew while its files were listed. Run this again.")
    strays = unreferenced(state, listing, [*used, *awaited, f"{metadata_folder(state.metadata)}/version-hint.text"])
    spared = other_tables_metadata(state, strays)
    orphans = {
        file.location: file.size_bytes
        for file in strays
        if file.modified_ms is not None and file.modified_ms <= cutoff and file.location not in spared
    }
    report = lambda done: progress("deleting files", done, len(orphans))  # noqa: E731
    failed = set() if dry_run else set(state.storage.delete_all(orphans, report))
    deleted = sorted(orphans.keys() - failed)
    return MaintenanceResult(
        state.name,
        "remove_orphan_files",
        dry_run,
        figures,
        figures,
        deleted_files=len(deleted),
        deleted_bytes=sum(orphans[path] for path in deleted),
        failed_deletes=len(failed),
        paths=tuple(deleted),
    )


def unreferenced(state: TableState, listing: Sequence[FileInfo], used: Iterable[str]) -> list[FileInfo]:
    folder_identity = functools.cache(_folder_identity)

    def identity(location: str) -> tuple[Location, str]:
        folder, slash, name = location.rpartition("/")
        return folder_identity(folder + slash), name

    # Nearly every file is spelt as the metadata spells it, so that only the others need a closer look.
    in_use = set(used)
    root = state.metadata.location
    unknown = [f for f in listing if f.location not in in_use and not _is_hidden(f.location[len(root) :])]
    names = {file.location.rpartition("/")[2] for file in unknown}
    namesakes = {identity(location): location for location in in_use if location.rpartition("/")[2] in names}
    strays = [file for file in unknown if identity(file.location) not in namesakes]
    listed = {identity(file.location) for file in listing if file.location.rpartition("/")[2] in names}
    # A file in use that was not listed, and an unknown file of the same name: two spellings of one file?
    unmatched = {key[1]: location for key, location in namesakes.items() if key not in listed}
    for file in strays:
        if location := unmatched.get(file.location.rpartition("/")[2]):
            raise UnsafeOperation(
                f"The metadata of {state.name} names {location}, and the listing has {file.location}. They may be "
                "the same file, so nothing was deleted. Make the table's paths agree with its location first."
            )
    return strays


def _folder_identity(folder: str) -> Location:
    parsed = parse_location(folder)
    if parsed.scheme != "file":
        return parsed._replace(path="/".join(filter(None, parsed.path.split("/"))))
    return parsed._replace(path=os.path.realpath(parsed.path))


def _is_hidden(relative: str) -> bool:
    """As in Java: other tools keep their own files under such names. A partition folder may start like one."""
    *folders, name = relative.split("/")
    return name.startswith(("_", ".")) or any(f.startswith(("_", ".")) and "=" not in f for f in folders)


def other_tables_metadata(state: TableState, strays: Sequence[FileInfo]) -> set[str]:
    """Refuses if another table keeps rows here. The metadata of one without snapshots is only spared."""

    def is_foreign(location: str) -> bool:
        with contextlib.suppress(MissingFile, CorruptFile):  # a writer that was killed may leave half a file
            try:
                other = read_metadata(state.storage, location)
                if other.uuid == state.metadata.uuid:
                    return False
                if not other.snapshots:
                    return True
            except UnsupportedFeature:
                pass
            raise UnsafeOperation(
                f"The location of {state.name} also holds another table, whose files would be taken for orphans: "
                f"{location}. Nothing was deleted. Move that table or, if it was dropped, delete its metadata files."
            )
        return False

    candidates = [file.location for file in strays if ".metadata.json" in file.location.rpartition("/")[2]]
    verdicts = state.storage.overlapped(is_foreign, candidates, state.metadata.location)
    return {location for location, foreign in zip(candidates, verdicts, strict=True) if foreign}
