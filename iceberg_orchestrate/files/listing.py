"""Listing files with their sizes and versions, and telling whether one is still being written."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import re
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from ..errors import UnreadableFile
from ..storage.collector import collector_paused
from .sources import Entry, InputFile, Sources, each_source, expand, reported, url_of_source, without_secrets

_SAME_SCHEME = {"s3a": "s3", "s3n": "s3", "gcs": "gs", "az": "abfs", "abfss": "abfs"}
_WHOLE_OR_ABSENT = ("s3://", "gs://")  # stores that show a file only once its upload has ended
# The names that browsers, SFTP clients and Hadoop give a file until it is whole. It would load again under its own.
_UNFINISHED = (".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".inprogress", "._COPYING_")
_VERSIONS = ("ETag", "etag", "mtime", "CRC", "modificationTime", "modify", "last_modified", "created")
_TIMES = ("mtime", "LastModified", "last_modified", "modificationTime", "created")


class ListedFile(NamedTuple):
    name: str  # its URL without secrets, in one spelling; or its absolute path
    target: str  # the same, with links followed
    size: int
    version: str
    path: str
    filesystem: Any
    entry: Entry

    @property
    def input(self) -> InputFile:
        return InputFile(self.name, self.filesystem, self.path)

    @property
    def modified(self) -> float | None:
        """In seconds since 1970, if the store tells."""
        key = next((key for key in _TIMES if key in self.entry), "")
        moment = self.entry.get(key)
        if isinstance(moment, datetime):
            return moment.timestamp()
        return moment / (1000 if key == "modificationTime" else 1) if isinstance(moment, int | float) else None

    @property
    def appears_whole(self) -> bool:
        return self.name.startswith(_WHOLE_OR_ABSENT)


def list_files(sources: Sources, storage_options: Mapping[str, Any] | None) -> list[ListedFile]:
    """Sorted by name, and each once. A source may match nothing."""
    found: dict[str, ListedFile] = {}
    for source in each_source(sources):
        url, filesystem, matches = expand(source, storage_options or {})
        with collector_paused():
            for file in _listed(url, filesystem, matches):
                if file.target not in found or file.name == file.target:
                    found[file.target] = file
    _require_text_names(found.values())
    return sorted(found.values(), key=operator.itemgetter(0))


def _listed(url: str, filesystem: Any, matches: Iterable[tuple[str, str, Entry]]) -> Iterator[ListedFile]:
    unwanted = tuple(suffix for suffix in _UNFINISHED if not url.endswith(suffix))
    spellings = functools.cache(
        lambda folder: (os.path.normpath(folder or "/").rstrip("/"), os.path.realpath(folder or "/").rstrip("/"))
    )
    for address, path, entry in matches:
        if address.endswith(unwanted):
            continue
        if "://" in address:
            scheme, _, rest = without_secrets(address).partition("://")
            name = target = f"{_SAME_SCHEME.get(scheme, scheme)}://{rest}"
        else:
            folder, _, last = address.rpartition("/")
            plain, real = spellings(folder)
            name = address if plain == folder else f"{plain}/{last}"
            target = os.path.realpath(address) if entry.get("islink") else name if real == plain else f"{real}/{last}"
        yield ListedFile(name, target, entry["size"], _version(entry), path, filesystem, entry)


def _require_text_names(files: Iterable[ListedFile]) -> None:
    for name in (file.name for file in files if not file.name.isascii()):
        if name != name.encode(errors="replace").decode():
            raise UnreadableFile(f"The name {name!a} is not UTF-8, so it cannot be recorded. Rename the file.")


def names_in(source: Any) -> re.Pattern[str]:
    """Matches the names that a source's files have, or had. It asks no store, and its wildcards cross folders."""
    url = f"{source.protocol or 'file'}://{source.path}" if hasattr(source, "samestore") else url_of_source(source)
    scheme, _, rest = without_secrets(url).partition("://") if "://" in url else ("file", "", url)
    is_local = scheme in ("file", "local")
    name = os.path.abspath(os.path.expanduser(rest)) if is_local else f"{_SAME_SCHEME.get(scheme, scheme)}://{rest}"
    parts = re.split(r"(\*\*/|[*?]|\[[^/\]]+\])", name.rstrip("/"))  # every second is a wildcard
    wild = {"**/": ".*", "*": ".*", "?": "."}
    either = "(?:{}|.)"  # brackets stand for one character, or are part of a name
    pieces = (wild.get(p, either.format(re.escape(p))) if i % 2 else re.escape(p) for i, p in enumerate(parts))
    return re.compile("".join(pieces) + r"(?:/|\Z)", re.DOTALL)


def looks_the_same(file: ListedFile) -> bool:
    """Asks the store again. Some describe one file otherwise than they list it, so only a yes is certain."""
    with reported(file.name), contextlib.suppress(FileNotFoundError):
        file.filesystem.invalidate_cache(file.path)
        entry = file.filesystem.info(file.path)
        return (entry["size"], _version(entry)) == (file.size, file.version)
    return False


def is_open_for_writing(file: ListedFile) -> bool:
    """Linux tells, of a local file that we own: it refuses a read lease while any process can write to the file."""
    if sys.platform != "linux" or "://" in file.name or _is_remote(file.path):
        return False
    import fcntl

    try:
        with open(file.path, "rb") as opened:  # closing it ends the lease
            fcntl.fcntl(opened, fcntl.F_SETSIG, signal.SIGURG)  # the usual signal for a broken lease would kill us
            fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _is_remote(path: str) -> bool:
    """NFS and SMB refuse a lease for reasons of their own."""
    with contextlib.suppress(OSError):
        device = os.stat(path).st_dev
        return _file_system_of(f"{os.major(device)}:{os.minor(device)}").startswith(("nfs", "cifs", "smb"))
    return True


@functools.cache
def _file_system_of(device: str) -> str:
    with open("/proc/self/mountinfo") as mounts:
        return next((line.split(" - ")[1].split()[0] for line in mounts if line.split()[2] == device), "")


def _version(entry: Entry) -> str:
    if type(moment := entry.get("mtime")) is float:  # a local file, of which there may be very many
        return str(round(moment * 1e6))
    for key in _VERSIONS:
        if (value := entry.get(key)) is not None:
            return value.isoformat() if isinstance(value, datetime) else str(value).strip('"')
    return ""
