"""Registering existing Parquet files as a table's data files.

They are the user's, so none is ever entered in a Scratch, and no failure of the write can delete one.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from glob import has_magic
from typing import Any

from ..commit.attempt import Attempt
from ..commit.change import Change
from ..commit.registered import REGISTERED, FileSearch, identities
from ..commit.scratch import Scratch
from ..errors import AlreadyWritten, CommitConflict, InvalidArgument, MissingFile, NoMatchingFiles, UnsafeOperation
from ..files.sources import find_files
from ..spec.metadata import Snapshot, TableMetadata
from ..spec.name_mapping import complete_mapping, parse_name_mapping
from ..spec.updates import change_properties
from ..storage.files import Storage
from ..storage.locations import local_path
from ..storage.parallel import in_parallel
from ..storage.redaction import redact
from ..storage.state import TableState
from ..write.data_files import require_writable_spec
from ..write.steps import WriteStep
from .parquet_survey import Candidate, survey

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass
class AddFiles(WriteStep):
    """An append that is right only on a head that has never had its files."""

    candidates: Sequence[Candidate]
    registers_files = True
    _definition: tuple[object, ...] = field(default=(), init=False)
    _change: Change = field(default_factory=Change, init=False)
    _search: FileSearch = field(default_factory=lambda: FileSearch(()), init=False)
    _keepers: frozenset[int] = field(default=frozenset(), init=False)  # snapshots whose expiry may delete a file

    @staticmethod
    def of(sources: Paths, state: TableState, scratch: Scratch) -> AddFiles:
        """Finds the files and reads them, so that one that does not fit is refused before the commit begins."""
        step = AddFiles(scratch, _candidates(state.storage, sources))
        _require_no_other_tables(state, step.candidates)
        step._survey(state)
        with contextlib.suppress(MissingFile):  # an expiry is under way, so these snapshots must stay all the more
            if step._search.first_anywhere(state) is None:
                return step
        step._keepers = frozenset(state.metadata.snapshots)
        return step

    def prepare(self, attempt: Attempt, branch: str) -> None:
        """A rival may have changed what the files' names and values mean, and then they are read again."""
        self._survey(attempt.state)
        if not self._change.is_empty:
            attempt.apply(change_properties(attempt.metadata, _mapping_property(attempt.metadata)))

    def change_for(self, state: TableState, head: Snapshot | None) -> Change:
        """Asked on every attempt, so a rival that adds the same file is seen."""
        if file := self._search.first_in(state, head) or self._search.first_before(state, head):
            raise AlreadyWritten(
                f"{file.path} is in {state.name} already, or was until a later write removed or rewrote it. Adding it "
                "again could double its rows, so nothing was added. Leave it out or, to load its rows once more, "
                "append them."
            )
        if not self._keepers <= state.metadata.snapshots.keys():
            raise CommitConflict(
                f"Snapshots of {state.name} were expired during this write, and may have taken files with them that it "
                f"adds, such as {self.candidates[0].name}. Nothing was added. Try again once the expiry has finished."
            )
        return super().change_for(state, head)

    def compute(self, state: TableState, head: Snapshot | None) -> Change:
        """The files as last surveyed."""
        return self._change

    def _survey(self, state: TableState) -> None:
        metadata = state.metadata
        mapping = parse_name_mapping(_mapping_property(metadata)) or {}
        if (definition := (metadata.schema, metadata.spec.id, metadata.spec, mapping)) == self._definition:
            return
        require_writable_spec(metadata)
        threads = state.storage.data_threads(self.candidates[0].location)
        surveyed = in_parallel(lambda candidate: survey(state, mapping, candidate), self.candidates, threads)
        files = tuple(file for file in surveyed if file)
        self._change = Change(added=files, summary={REGISTERED: "true"} if files else {})
        self._definition, self._search, self.plan = definition, FileSearch(files), None


def _require_no_other_tables(state: TableState, candidates: Sequence[Candidate]) -> None:
    """A table's data folder also has rows that it has deleted, and our expiry would take files that it still needs."""
    own = local_path(state.metadata.location)
    own = f"file://{os.path.realpath(own)}" if own else state.metadata.location.rstrip("/")
    for folder in sorted({file.location.rpartition("/data/")[0] for file in candidates} - {"", own}):
        if any(".metadata.json" in file.location for file in state.storage.list_files(f"{folder}/metadata")):
            raise UnsafeOperation(
                f"{folder} is the folder of an Iceberg table, whose data files are not all its rows. Nothing was "
                "added. Append a scan of that table, or register it with catalog.register_table()."
            )


def _mapping_property(metadata: TableMetadata) -> dict[str, str]:
    return complete_mapping(metadata.properties, metadata.schema)


def _candidates(storage: Storage, sources: Any) -> list[Candidate]:
    several = isinstance(sources, Iterable) and not isinstance(sources, str | bytes | os.PathLike)
    found = [file for source in (sources if several else [sources]) for file in _named_by(storage, source)]
    if not found:
        raise NoMatchingFiles("No file was given to add. Name a Parquet file, a folder or a glob.")
    seen: dict[Hashable, Candidate] = {}
    for file in found:
        for key in identities(file.location, by_inode=True):
            if (first := seen.setdefault(key, file)) is not file:
                also = "" if first.name == file.name else f", also as {first.name}"
                raise InvalidArgument(
                    f"{file.name} is named twice{also}, which would double its rows. Nothing was added. Name it once."
                )
    return found


def _named_by(storage: Storage, source: Any) -> list[Candidate]:
    if not isinstance(source, str | os.PathLike) or not str(source).strip():
        raise InvalidArgument(f"{source!r:.80} is not a path or a URL. Name a Parquet file, a folder or a glob.")
    text = os.path.expanduser(str(source) if "://" in str(source) else source)  # a UPath has no local form
    if (local := local_path(text)) is None:
        return _remote(storage, text.rstrip("/"))
    # The link is followed now, so that the table's rows do not change when it is pointed elsewhere.
    paths = find_files(local if text.startswith("file:") else text)
    with storage.failures("read", text):
        return [Candidate(path, f"file://{os.path.realpath(path)}", os.path.getsize(path)) for path in paths]


def _remote(storage: Storage, url: str) -> list[Candidate]:
    """Listed with the table's own credentials, which its readers will need for these files too."""
    parts = url.split("/")
    first = next((index for index, part in enumerate(parts) if index > 2 and has_magic(part)), len(parts))
    listed, pattern = storage.list_files(url), ["**"]
    if not listed and first < len(parts):
        listed, pattern = storage.list_files("/".join(parts[:first])), [*parts[first:], "**"]
    else:
        first = len(parts)
    found = [file for file in sorted(listed) if _matches(file.location.split("/")[first:], pattern)]
    if not found:
        raise NoMatchingFiles(
            f"No file matches {redact(url, storage.properties)}. Check the path, and that the files have arrived."
        )
    return [Candidate(file.location, file.location, file.size_bytes) for file in found]


def _matches(names: Sequence[str], pattern: Sequence[str]) -> bool:
    """As on local disk, a wildcard passes over the markers and work folders of jobs, such as _SUCCESS."""
    if not names or not pattern:
        return not names and all(part == "**" for part in pattern)
    is_wanted = not names[0].startswith((".", "_")) or pattern[0].startswith((".", "_"))
    if pattern[0] == "**":
        return _matches(names, pattern[1:]) or (is_wanted and _matches(names[1:], pattern))
    return is_wanted and fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])
