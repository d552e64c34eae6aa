"""Reading, writing, listing and deleting files, on local disk or through fsspec."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from ..errors import IcebergError, MissingFile, StorageError, UnsupportedFeature
from .filesystems import open_filesystem
from .locations import local_path, parse_location
from .parallel import cpu_count, in_parallel
from .redaction import raise_alone, redact
from .remote_files import RemoteFile
from .remote_signing import Signer

T = TypeVar("T")
R = TypeVar("R")

logger = logging.getLogger("iceberg_orchestrate")

PLANNING_MODE = "scan-planning-mode"
_DELETE_TAG = "s3.delete.tags."
_READ_WHOLE_BELOW = 8 << 20  # one request for a small file, rather than one for its footer and more for its columns
_REMOTE_THREADS = 16
_COARSEST_CLOCK_NS = 2_000_000_000  # of the file systems that a local path may be on


class FileInfo(NamedTuple):
    location: str
    size_bytes: int
    modified_ms: int | None


@dataclass(frozen=True)
class Storage:
    """All file access goes through here. It can be pickled, and holds no connection of its own."""

    properties: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Gives further properties for a location, when a catalog hands out credentials that expire.
    vended: Callable[[str], Mapping[str, str]] | None = field(default=None, repr=False)
    signer: Signer | None = field(default=None, repr=False)  # for S3, where the catalog signs each request

    def read(self, location: str, offset: int = 0, length: int | None = None) -> bytes:
        with self.failures("read", location):
            if (path := local_path(location)) is not None:
                with open(path, "rb") as file:
                    file.seek(offset)
                    return file.read(length)
            filesystem, path = self._remote(location)
            return bytes(
                filesystem.cat_file(path, start=offset or None, end=None if length is None else offset + length)
            )

    @contextlib.contextmanager
    def open_input(self, location: str, size_bytes: int) -> Iterator[Any]:
        """A file that Arrow can read at any offset."""
        self.require_client_planning()
        with self.failures("read", location):
            if (path := local_path(location)) is not None:
                file = pa.OSFile(path)
            elif size_bytes < _READ_WHOLE_BELOW:
                file = pa.BufferReader(self.read(location))
            else:
                file = RemoteFile(partial(self._remote, location), "rb", cache_type="none")
        with file:
            yield file

    def write(self, location: str, data: bytes | pa.Buffer) -> None:
        """Write a file under a new name. When this returns, the file would survive a power cut."""
        with self.failures("write", location):
            if (path := local_path(location)) is not None:
                _write_local(path, data)
                _sync(os.path.dirname(path))
            else:
                filesystem, path = self._remote(location)
                filesystem.pipe_file(path, bytes(data))

    @contextlib.contextmanager
    def open_output(self, location: str) -> Iterator[Any]:
        """For a file too big for memory. Wrap writes to it in `failures`, and `flush` it before it is committed."""
        path = local_path(location)
        with self.failures("write", location):
            if path is not None:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                file = pa.BufferedOutputStream(pa.OSFile(path, "wb"), 1 << 16)
            else:
                file = RemoteFile(partial(self._remote, location), "wb")
        try:
            yield file
        except BaseException:
            with contextlib.suppress(Exception):
                file.close()
            raise
        with self.failures("write", location):
            file.close()

    def flush(self, locations: Iterable[str], existing_folder: str) -> None:
        """Make files from `open_output` survive a power cut, with the folders above them that may be new.

        Together and on threads, since the file system then commits its journal once for many.
        """
        paths = [path for path in map(local_path, locations) if path is not None]
        top, folders = local_path(existing_folder), set()
        for folder in paths:
            while folder != top and (folder := os.path.dirname(folder)) not in folders:
                if not (top and folder.startswith(top)) and not os.access(folder, os.R_OK | os.W_OK):
                    break  # above a write.data.path, where we cannot have made anything
                folders.add(folder)
        with self.failures("write", existing_folder):
            list(in_parallel(_sync, [*paths, *folders], min(len(paths) // 8, _REMOTE_THREADS)))

    def create_if_absent(self, location: str, data: bytes) -> bool:
        """Make the whole file appear at once, unless the name is taken. Of two racers exactly one gets True."""
        parsed = parse_location(location)
        if parsed.scheme not in ("file", "s3"):
            raise no_create_if_absent(f"{parsed.scheme}:// storage")
        with self.failures("write", location):
            try:
                if parsed.scheme == "file":
                    _put_into_place(parsed.path, data, os.link)  # a rename would replace a racer's file
                else:
                    filesystem, path = self._remote(location)
                    filesystem.pipe_file(path, data, mode="create")
            except OSError as error:
                if isinstance(error, FileExistsError) or _s3_code(error) == "PreconditionFailed":
                    return False
                no_links = parsed.scheme == "file" and error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)
                if no_links or _s3_code(error) == "NotImplemented":
                    raise_alone(no_create_if_absent(f"The storage at {redact(location, self.properties)}"))
                raise
            return True

    def replace(self, location: str, data: bytes) -> None:
        """Overwrite a file, so that a reader gets all of the old content or all of the new."""
        if (path := local_path(location)) is None:
            return self.write(location, data)
        with self.failures("write", location):
            return _put_into_place(path, data, os.replace)

    def make_folder(self, location: str, marker: str) -> None:
        """An object store has no empty folders, so there a file named `marker` stands for it."""
        if (path := local_path(location)) is None:
            return self.write(f"{location}/{marker}", b"")
        with self.failures("write", location):
            return _make_directories(path)

    def remove_empty_folders(self, location: str) -> None:
        """Those below a local folder, and then the folder itself, as far as they hold no file."""
        for folder, _, _ in os.walk(path, topdown=False) if (path := local_path(location)) else ():
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def exists(self, location: str) -> bool:
        with self.failures("find", location):
            if (path := local_path(location)) is not None:
                return os.path.exists(path)
            filesystem, path = self._remote(location)
            return bool(filesystem.exists(path))

    def is_folder(self, location: str) -> bool:
        with self.failures("find", location):
            if (path := local_path(location)) is not None:
                return os.path.isdir(path)
            filesystem, path = self._remote(location)
            return bool(filesystem.isdir(path))

    def delete(self, location: str) -> None:
        with contextlib.suppress(MissingFile), self.failures("delete", location):
            if (path := local_path(location)) is not None:
                os.unlink(path)
                return
            filesystem, path = self._remote(location)
            if tags := self._delete_tags(location):
                filesystem.put_tags(path, tags, mode="m")
            if self.may_delete(location):
                filesystem.rm_file(path)
            elif not tags:
                raise UnsupportedFeature(
                    f"s3.delete-enabled is false, so {redact(location, self.properties)} is not deleted. Remove it "
                    "another way, or set that property to true."
                )

    def may_delete(self, location: str) -> bool:
        """False where removal is left to the bucket's lifecycle rules."""
        if parse_location(location).scheme != "s3":
            return True
        return self._properties_for(location).get("s3.delete-enabled", "").strip().lower() != "false"

    def _delete_tags(self, location: str) -> dict[str, str]:
        """As in Java, an object gets them when it is to be deleted, for a lifecycle rule to go by."""
        properties = self._properties_for(location) if parse_location(location).scheme == "s3" else {}
        return {
            key.removeprefix(_DELETE_TAG): value for key, value in properties.items() if key.startswith(_DELETE_TAG)
        }

    def delete_all(self, locations: Iterable[str], progress: Callable[[int], object] | None = None) -> list[str]:
        """Delete what can be deleted, and return the rest: a leftover file harms nothing, and is an orphan."""

        def attempt(location: str) -> str | None:
            try:
                self.delete(location)
            except IcebergError as error:
                logger.log(logging.DEBUG if isinstance(error, UnsupportedFeature) else logging.WARNING, "%s", error)
                return location
            return None

        wanted, failed = list(locations), []
        threads = min(len(wanted) // 100 + 1, 4) if wanted and local_path(wanted[0]) else _REMOTE_THREADS
        for done, failure in enumerate(in_parallel(attempt, wanted, threads), 1):
            failed += [failure] if failure else []
            if progress:
                progress(done)
        return failed

    def list_files(self, location: str) -> list[FileInfo]:
        """Every file below a folder, each spelt with the folder's own prefix."""
        prefix = location.rstrip("/")
        with self.failures("list", location):
            if (path := local_path(location)) is not None:
                return list(_walk_local(path, prefix))
            filesystem, path = self._remote(prefix)
            start = len(filesystem._strip_protocol(path))
            return [
                FileInfo(prefix + name[start:], info["size"], _modified_ms(info))
                for name, info in filesystem.find(path, detail=True).items()
                if info["type"] == "file" and not name.endswith("/")
            ]

    def list_names(self, location: str) -> list[str]:
        """The names of the files and folders right inside a folder; none if there is no such folder."""
        with contextlib.suppress(MissingFile), self.failures("list", location):
            if (path := local_path(location)) is not None:
                return sorted(os.listdir(path)) if os.path.isdir(path) else []
            filesystem, path = self._remote(location)
            found = {name.rstrip("/") for name in filesystem.ls(path, detail=False)}
            return sorted(name.rpartition("/")[2] for name in found - {filesystem._strip_protocol(path)})
        return []

    def list_tagged(self, location: str, start: str) -> dict[str, str | None]:
        """The files in a folder whose names begin with `start`, in one listing.

        Each comes with a tag that changes when its content does, or None if the storage cannot promise that.
        """
        with contextlib.suppress(MissingFile), self.failures("list", location):
            if (path := local_path(location)) is not None:
                names = os.listdir(path) if os.path.isdir(path) else ()
                return {name: _local_tag(os.path.join(path, name)) for name in names if name.startswith(start)}
            filesystem, path = self._remote(location)
            if parse_location(location).scheme == "s3":
                found = filesystem.find(path, prefix=start, detail=True).values()
            else:
                found = filesystem.ls(path, detail=True)
            folder = f"{filesystem._strip_protocol(path)}/"
            tags = {i["name"].removeprefix(folder): i.get("ETag") or i.get("etag") for i in found}
            return {name: tag for name, tag in tags.items() if name.startswith(start) and "/" not in name}
        return {}

    def require_client_planning(self) -> None:
        """A server that plans scans itself may hide rows or columns, so we must not read its files directly."""
        if self.properties.get(PLANNING_MODE, "").lower() == "server":
            raise UnsupportedFeature(
                f"The catalog demands server-side scan planning for this table ({PLANNING_MODE}=server), which this "
                "library does not do. Use an engine that does, or have the catalog allow client-side planning."
            )

    def overlapped(
        self, function: Callable[[T], R], items: Iterable[T], near: str, local_threads: int = 1
    ) -> Iterator[R]:
        """`map` for small files: on threads where a request means waiting, and by default in turn on local disk."""
        return in_parallel(function, items, local_threads if local_path(near) is not None else _REMOTE_THREADS)

    def data_threads(self, near: str) -> int:
        """How many data files to work on at once."""
        return cpu_count() if local_path(near) is not None else max(cpu_count(), 8)

    @contextlib.contextmanager
    def failures(self, verb: str, location: str) -> Iterator[None]:
        """Turn whatever a file system raises into our errors, without its secrets."""
        try:
            yield
        except IcebergError:
            raise
        except Exception as error:
            shown = redact(location, self.properties)
            if isinstance(error, FileNotFoundError) and verb != "write":
                raise_alone(
                    MissingFile(
                        f"{shown} is not in storage. If its snapshot was just expired, read the table again; "
                        "otherwise check the location, or restore the file."
                    )
                )
            cause = redact(str(error) or type(error).__name__, self.properties)
            with contextlib.suppress(IcebergError):  # renewing the credentials may fail too
                cause = redact(cause, self._properties_for(location))
            raise_alone(
                StorageError(
                    f"Could not {verb} {shown}: {cause.rstrip('.')}. "
                    "Check the storage's credentials, permissions and free space, then try again."
                )
            )

    def _properties_for(self, location: str) -> Mapping[str, str]:
        return {**self.properties, **self.vended(location)} if self.vended else self.properties

    def _remote(self, location: str) -> tuple[Any, str]:
        return open_filesystem(parse_location(location), self._properties_for(location), self.signer)


def no_create_if_absent(storage: str) -> UnsupportedFeature:
    return UnsupportedFeature(
        f"{storage} has no create-if-absent that this library can rely on, so two writers could overwrite "
        "each other's commits. Nothing was written. Write through a SQL or REST catalog instead."
    )


def _s3_code(error: OSError) -> str | None:
    """S3's own name for a failure, which s3fs turns into a less exact errno."""
    code: str | None = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
    return code


def _sync(path: str) -> None:
    if os.name == "nt" and os.path.isdir(path):  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _make_directories(path: str) -> None:
    if not os.path.isdir(path):
        _make_directories(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path)
        _sync(os.path.dirname(path))


def _write_local(path: str, data: bytes | pa.Buffer) -> None:
    _make_directories(os.path.dirname(path))
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _put_into_place(path: str, data: bytes, move: Callable[[str, str], None]) -> None:
    temporary = os.path.join(os.path.dirname(path), f"{uuid.uuid4()}.tmp")
    try:
        _write_local(temporary, data)
        move(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
    _sync(os.path.dirname(path))


def _local_tag(path: str) -> str | None:
    """None for a file so young that another could yet take its place within the same tick of the clock."""
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(path)
        if time.time_ns() - status.st_mtime_ns > _COARSEST_CLOCK_NS:
            return f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    return None


def _walk_local(path: str, prefix: str) -> Iterator[FileInfo]:
    with contextlib.suppress(FileNotFoundError), os.scandir(path) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _walk_local(entry.path, f"{prefix}/{entry.name}")
            elif entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat()
                    yield FileInfo(f"{prefix}/{entry.name}", status.st_size, status.st_mtime_ns // 1_000_000)


def _modified_ms(info: Mapping[str, Any]) -> int | None:
    for key in ("LastModified", "last_modified", "mtime", "updated", "created"):
        if (value := info.get(key)) is not None:
            moment = datetime.fromisoformat(value) if isinstance(value, str) else value
            return int((moment.timestamp() if isinstance(moment, datetime) else moment) * 1000)
    return None
