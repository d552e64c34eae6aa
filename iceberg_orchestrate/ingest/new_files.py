"""NewFiles: the files of a folder or a glob that a table has not loaded yet."""

from __future__ import annotations

import hashlib
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from datetime import datetime, timedelta
from typing import Any

from ..catalog.base import Handle
from ..errors import InvalidArgument, NoMatchingFiles, NoSuchTable, Remedy, Setting, UnsafeOperation, require_choice
from ..files.listing import ListedFile, is_open_for_writing, list_files, looks_the_same, names_in
from ..files.options import ReadOptions
from ..files.sources import Sources, each_source, url_of_source, without_secrets
from ..run import BAD_ROWS, ON_CHANGE, BadRows, OnChange
from ..spec.metadata import to_ms
from .feeds import Destination, Feed, Reading, Taken
from .file_load import FileLoad, Plan
from .file_record import KIND, Entry, read_record

logger = logging.getLogger("iceberg_orchestrate")

_QUIET_SECONDS = 1.0  # a fresh file in a store that shows unfinished files is watched for this long


@dataclass(frozen=True, repr=False, eq=False)
class NewFiles(Feed):
    """The files that a table has not loaded yet. Pass it to a write, or return it from an asset or a task.

    The list of loaded files is committed with the rows, so each file is loaded once. A file is known by its path, size
    and version. The write raises `UnreadableFile` for a file that cannot be read.

    Args:
        sources: Paths, folders, globs or fsspec URLs. They may match nothing.
        name: The name of the list of loaded files. Loads with the same name share it.
        on_change: What to do when a loaded file has changed. "error" raises `UnsafeOperation`, "skip" keeps its old
            rows, and "replace" swaps them for the new ones, which needs `file_column`.
        bad_rows: "fail" the load, or "quarantine" unreadable rows in the table `<table>__quarantine`.
        file_column: A text column that gets the path of each row's file.
        max_bad_share: With a quarantine, the share of a file's rows, from 0 to 1, above which the load still fails.
        max_files: The most files for one commit. A backlog then takes several.
        min_age: Younger files are left for a later load.
        loaded_until: For a table that already has rows. At a source's first load, files last modified up to this time
            are recorded as loaded without being read.
        options: How to read the files, as a `files.ReadOptions` or a dict.
        storage_options: fsspec's options for the URLs, such as credentials.

    Raises:
        InvalidArgument: An option has a value that cannot work.

    Example:
        >>> from datetime import timedelta
        >>> from pathlib import Path
        >>> from iceberg_orchestrate import NewFiles
        >>> _ = Path("monday.jsonl").write_text('{"id": 3, "region": "west"}')
        >>> landing = NewFiles("*.jsonl", min_age=timedelta(0))
        >>> [orders.append(landing).added_rows for run in range(2)]
        [1, 0]
    """

    sources: Sources
    _: KW_ONLY
    name: str = "files"
    on_change: OnChange = "error"
    bad_rows: BadRows = "fail"
    file_column: str | None = None
    max_bad_share: float | None = None
    max_files: int | None = None
    min_age: timedelta | None = None
    loaded_until: datetime | None = None
    options: ReadOptions | Mapping[str, Any] | None = None
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    _to_keep_rows = (
        "To keep them, say which files they came from: give loaded_until, the time up to which files are already in "
        "the table."
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "sources", tuple(each_source(self.sources)))
        if not isinstance(self.options, ReadOptions):
            object.__setattr__(self, "options", ReadOptions.from_mapping(self.options))
        _check(self)

    def __repr__(self) -> str:
        given = (f for f in fields(self)[1:] if f.repr and f.name != "options" and getattr(self, f.name) != f.default)
        return f"NewFiles({', '.join([repr(_label(self)), *(f'{f.name}={getattr(self, f.name)!r}' for f in given)])})"

    def _open(self, into: Destination) -> Reading:
        return _open(self, into, None)


@dataclass(frozen=True)
class _Backlog(Feed):
    """Files that were listed once. A load that went on listing would never end while files keep coming."""

    asked: NewFiles
    files: Sequence[ListedFile]

    def _open(self, into: Destination) -> Reading:
        return _open(self.asked, into, self.files)


@dataclass(frozen=True)
class Arrivals:
    """What a load would find. `key` is the same for as long as the same files wait for the same table."""

    files: tuple[str, ...]
    key: str


def arrivals(asked: NewFiles, target: Handle, branch: str) -> Arrivals | None:
    """For a sensor: it neither waits nor writes. A changed file that would fail the load counts, so that it shows."""
    try:
        state = target.load()
    except NoSuchTable:
        state = None
    value = Destination(target, state, branch, Taken.ADDED, None).checkpoint(KIND, asked.name, restarts=False).value
    known = read_record(target.backend, target.name, value)[1]
    new, changed = _compared(list_files(asked.sources, asked.storage_options), known)
    files = _finished(asked, new + (changed if asked.on_change != "skip" else []), may_wait=False)
    identity = repr([value and value["batch"], [(file.name, file.size, file.version) for file in files]])
    return Arrivals(tuple(f.name for f in files), hashlib.sha256(identity.encode()).hexdigest()[:32]) if files else None


def _open(asked: NewFiles, into: Destination, backlog: Sequence[ListedFile] | None) -> Reading:
    _require_fitting(asked, into)
    is_whole = into.taken is Taken.WHOLE
    # A write that replaces only some of the table's rows loads its files again, and leaves the others known.
    start = into.checkpoint(KIND, asked.name, restarts=is_whole and into.owns_all)
    known = read_record(into.handle.backend, into.handle.name, start.value)[1]
    listed = list_files(asked.sources, asked.storage_options) if backlog is None else backlog
    if not listed and not known and backlog is None and not is_whole:
        logger.warning("No file matches %s yet.", _label(asked))
    new, changed = (_as_known(listed, known), []) if is_whole else _compared(listed, known)
    may_be_there = not is_whole and (asked.loaded_until is not None or into.is_partitioned)
    unmet = [] if not may_be_there else new if start.value is None else _of_new_sources(asked, new, known)
    adopted = _adopted(asked, unmet)
    taken = {file.name for file in adopted}
    files = [file for file in new if file.name not in taken] + changed
    if backlog is None:
        files = _finished(asked, files, may_wait=True)
    if is_whole and known:
        _require_replaceable(into, new, files, known)
    if not is_whole:
        files = _without_refused_changes(asked, into, files, known)
    elif not files:
        raise NoMatchingFiles(
            f"No finished file matches {_label(asked)}, so an overwrite would leave no rows. Check the path, and that "
            "the files have arrived."
        )
    files.sort(key=lambda file: (file.modified or 0, file.name))
    count = len(files) if is_whole else asked.max_files or len(files)

    def without(names: set[str]) -> Feed:
        if is_whole and known:  # it has to look again for a loaded file that is being written
            return asked
        return _Backlog(asked, [file for file in (*adopted, *files) if file.name not in names])

    def relist() -> list[ListedFile]:
        return list_files(asked.sources, asked.storage_options)

    assert isinstance(asked.options, ReadOptions)
    plan = Plan(
        asked.name,
        asked.options,
        asked.file_column,
        asked.bad_rows == "quarantine",
        asked.max_bad_share,
        relist,
        without,
    )
    rest = _Backlog(asked, files[count:]) if files[count:] else None
    load = FileLoad(plan, into, start, known, files[:count], adopted, rest)
    load.knows_table, load.has_new_source = asked.loaded_until is not None, bool(unmet)
    return load


def _compared(listed: Sequence[ListedFile], known: Mapping[str, Entry]) -> tuple[list[ListedFile], list[ListedFile]]:
    """The new files, and the changed ones."""
    new, changed = [], []
    for file in _as_known(listed, known):
        if (entry := known.get(file.name)) is None:
            new.append(file)
        elif entry.version != file.version or entry.size != file.size:
            changed.append(file)
    return new, changed


def _as_known(listed: Sequence[ListedFile], known: Mapping[str, Entry]) -> list[ListedFile]:
    """A file that was loaded through another link keeps the name that it had then."""
    if all(file.name in known for file in listed):
        return list(listed)
    names = {entry.target or entry.file: entry.file for entry in known.values()}
    taken = {file.name for file in listed}
    return [
        file._replace(name=other)
        if file.name not in known and (other := names.get(file.target)) and other not in taken
        else file
        for file in listed
    ]


def _of_new_sources(asked: NewFiles, new: Sequence[ListedFile], known: Mapping[str, Entry]) -> list[ListedFile]:
    """Partitions and mapped tasks share a record, and each brings its own source to it on its own first load."""
    patterns = [names_in(source) for source in each_source(asked.sources)] if new else []
    met = [pattern for pattern in patterns if any(map(pattern.match, known))]
    return [f for f in new if any(p.match(f.name) for p in patterns) and not any(p.match(f.name) for p in met)]


def _adopted(asked: NewFiles, new: Sequence[ListedFile]) -> list[ListedFile]:
    if asked.loaded_until is None:
        return []
    if timeless := next((file for file in new if file.modified is None), None):
        raise InvalidArgument(
            f"The store does not tell when {timeless.name} was modified.", Remedy("Drop {}.", Setting("loaded_until"))
        )
    return [file for file in new if (file.modified or 0) * 1000 <= to_ms(asked.loaded_until, "loaded_until")]


def _finished(asked: NewFiles, files: Sequence[ListedFile], *, may_wait: bool) -> list[ListedFile]:
    """Without those that may still be written to. They stay new, so a later load takes them."""

    def time_left(file: ListedFile) -> float:
        least = (
            (0 if file.appears_whole else _QUIET_SECONDS) if asked.min_age is None else asked.min_age.total_seconds()
        )
        left = least - (now - (file.modified or 0))
        if least <= _QUIET_SECONDS and left > least:  # another machine's clock is ahead, so only watching tells
            return least if may_wait else 0
        return left

    now = time.time()
    left = {file.name: time_left(file) for file in files if file.size}
    watched = {name for name, seconds in left.items() if may_wait and 0 < seconds <= _QUIET_SECONDS}
    if watched:
        time.sleep(max(left[name] for name in watched))
    finished = [
        file
        for file in files
        if file.size
        and (looks_the_same(file) if file.name in watched else left[file.name] <= 0)
        and not is_open_for_writing(file)
    ]
    if may_wait and len(finished) < len(files):
        first = min({file.name for file in files} - {file.name for file in finished})
        why = "empty, too young or still being written"
        logger.warning(
            "%d file(s) are left for a later load, as they are %s: %s", len(files) - len(finished), why, first
        )
    return finished


def _without_refused_changes(
    asked: NewFiles, into: Destination, files: Sequence[ListedFile], known: Mapping[str, Entry]
) -> list[ListedFile]:
    if not (changed := [file.name for file in files if file.name in known]):
        return list(files)
    others = f", as have {len(changed) - 1:,} other(s)" if changed[1:] else ""
    what = f"{changed[0]} has changed since it was loaded into {into.handle.name}{others}."
    if asked.on_change == "skip":
        logger.warning("%s The table keeps the earlier rows.", what)
        return [file for file in files if file.name not in known]
    if asked.on_change == "error":
        choices = Setting("on_change", "replace"), Setting("file_column"), Setting("on_change", "skip")
        raise UnsafeOperation(
            f"{what} Nothing was written.", Remedy("Replace its rows, with {} and {}; or keep them, with {}.", *choices)
        )
    assert into.state
    column = into.state.metadata.schema.by_name.get(str(asked.file_column))
    for entry in (known[name] for name in changed):
        if entry.rows != 0 and (column is None or entry.column_id != column.id):
            raise UnsafeOperation(
                f"{entry.file} has changed, but its rows in {into.handle.name} cannot be found, since they were loaded "
                f"without the column {asked.file_column!r}. Nothing was written.",
                Remedy(
                    "Load every file again, in an overwrite or a run with {}; or keep its rows, with {}.",
                    *(Setting("full_refresh", True), Setting("on_change", "skip")),
                ),
            )
    return list(files)


def _require_replaceable(
    into: Destination, listed: Sequence[ListedFile], finished: Sequence[ListedFile], known: Mapping[str, Entry]
) -> None:
    """For an overwrite of some rows. The record goes on, so it must stay true of each file that it has."""
    if left_out := sorted(known.keys() & {file.name for file in listed} - {file.name for file in finished}):
        raise UnsafeOperation(
            f"{left_out[0]} was loaded before, and is now empty, too young or still being written, so this overwrite "
            "would drop its rows. Nothing was written. Try again once it is finished."
        )
    if into.by_partitions and (changed := _compared(finished, known)[1]):
        raise UnsafeOperation(
            f"{changed[0].name} has changed, and its earlier rows may be in partitions that this write keeps. Nothing "
            "was written. Overwrite the table, or the rows that pass a filter."
        )


def _require_fitting(asked: NewFiles, into: Destination) -> None:
    if asked.on_change == "replace" and into.taken in (Taken.CHANGES, Taken.EXTRACT):
        raise InvalidArgument(
            "A merge cannot replace a file's rows, since it cannot bring back those that the file has overwritten.",
            Remedy("Drop {}, and deliver a correction as a new file.", Setting("on_change", "replace")),
        )
    if into.taken is Taken.EXTRACT and asked.bad_rows == "quarantine":
        raise InvalidArgument(
            "This merge deletes the rows that its data lacks, so it would delete those whose line is quarantined.",
            Remedy("Use {}.", Setting("bad_rows", "fail")),
        )
    if into.taken is Taken.EXTRACT and asked.max_files != 1:
        raise InvalidArgument(
            "This merge deletes the rows that its data lacks, so each commit has to hold exactly one full extract, "
            "and there may be several new files.",
            Remedy("If each file is a whole extract, give {}.", Setting("max_files", 1)),
        )


def _label(asked: NewFiles) -> str:
    return ", ".join(without_secrets(url_of_source(source)) for source in each_source(asked.sources))


def _check(asked: NewFiles) -> None:
    def require(name: str, kinds: Any, holds: Any, what: str) -> None:
        value = getattr(asked, name)
        if value is not None and (not isinstance(value, kinds) or isinstance(value, bool) or not holds(value)):
            raise InvalidArgument(f"{value!r} cannot be used.", Remedy("{} must be {}.", Setting(name), what))

    if any(url.startswith(("http://", "https://")) for url in map(url_of_source, each_source(asked.sources))):
        raise InvalidArgument(
            "New files cannot be detected at an HTTP URL, since a web server lists no files and no versions. "
            "Download them to a folder, and name that."
        )
    require_choice("value for on_change", asked.on_change, ON_CHANGE)
    require_choice("value for bad_rows", asked.bad_rows, BAD_ROWS)
    require("name", str, lambda name: name.strip() and name.isprintable(), "printable text")
    require("file_column", str, str.strip, "the name of a column")
    require("max_files", int, lambda count: count > 0, "a whole number, 1 or more")
    require("max_bad_share", int | float, lambda share: 0 <= share <= 1, "a number from 0 to 1")
    require("min_age", timedelta, lambda age: age >= timedelta(0), "a timedelta, 0 or more")
    require("loaded_until", datetime, lambda moment: moment.tzinfo, "a time with a zone")
    if asked.on_change == "replace" and asked.file_column is None:
        raise InvalidArgument(
            "A file's rows can be replaced only if each row names its file.", Remedy("Give {}.", Setting("file_column"))
        )
    if asked.max_bad_share is not None and asked.bad_rows != "quarantine":
        raise InvalidArgument(
            "A limit on the share of bad rows needs a quarantine, since without one any bad row fails the load.",
            Remedy("Give {}.", Setting("bad_rows", "quarantine")),
        )
