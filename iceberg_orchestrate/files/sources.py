"""Finding input files, unpacking them and telling their format."""

from __future__ import annotations

import bz2
import glob
import gzip
import lzma
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from stat import S_ISDIR, S_ISREG
from typing import IO, Any, TypeAlias

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from ..errors import IcebergError, InvalidArgument, NoMatchingFiles, UnreadableFile, import_extra, pass_on_if_interrupt
from ..storage.collector import collector_paused

Source: TypeAlias = "str | os.PathLike[str]"
Sources: TypeAlias = "Source | Iterable[Source]"
Entry: TypeAlias = Mapping[str, Any]  # fsspec's details of a file

_EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure")),
}
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda raw: pa.CompressedInputStream(raw, "zstd"),
    rb"\x04\x22\x4d\x18": lambda raw: pa.CompressedInputStream(raw, "lz4"),
}
_SIGNATURES = {rb"PAR1[\x00-\x1f]": "parquet", rb"Obj\x01": "avro", rb"(?s)ORC.{0,99}[\x00-\x08]": "orc"}
_FOREIGN = {
    rb"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password. Save it as .xlsx or CSV",
    rb"%PDF-": "a PDF document. Export the data as CSV",
    rb"(?i)\s*<(\?xml|!doctype|html)": "an HTML or XML page, perhaps from a failed download. Export the data as CSV",
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive. Unpack it first",
    rb"```": "wrapped in a Markdown code fence. Remove the lines of backticks",
}
_SUFFIXES = {"ndjson": "jsonl", "tab": "tsv", "xlsx": "excel", "xlsm": "excel", "pq": "parquet"} | {
    name: name for name in ("csv", "tsv", "json", "jsonl", "parquet", "avro", "orc")
}


class _LocalFiles(LocalFileSystem):  # type: ignore[misc]
    """It lists only the details that we use, which takes a third of the time."""

    def ls(self, path: str, detail: bool = False, **options: Any) -> Any:
        if not detail or os.sep != "/" or not os.path.isdir(path):
            return super().ls(path, detail, **options)
        found = []
        with os.scandir(path) as children:
            for child in children:
                try:
                    status = child.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                kind = "file" if S_ISREG(status.st_mode) else "directory" if S_ISDIR(status.st_mode) else "other"
                found.append({"name": child.path, "type": kind, "size": status.st_size, "mtime": status.st_mtime})
        return found


@dataclass(frozen=True)
class InputFile:
    url: str
    filesystem: Any
    path: str

    @property
    def name(self) -> str:
        return without_secrets(self.url)

    @contextmanager
    def open(self, *, seekable: bool = False) -> Iterator[IO[bytes]]:
        """The decompressed bytes. Whatever goes wrong while they are read is reported against this file."""
        with reported(self.name), ExitStack() as stack:
            stream = raw = stack.enter_context(self.filesystem.open(self.path, "rb"))
            if not raw.seekable() or getattr(raw, "size", 0) is None:
                stream = raw = _spooled(raw, stack)
            start = raw.read(16)
            raw.seek(0)
            if start.startswith(b"PK\x03\x04"):
                stream = self._unzipped(raw, stack)
            for signature, decompress in _DECOMPRESSORS.items():
                if re.match(signature, start):
                    stream = stack.enter_context(decompress(raw))
            yield _spooled(stream, stack) if seekable and stream is not raw else stream

    def _unzipped(self, raw: IO[bytes], stack: ExitStack) -> IO[bytes]:
        archive = stack.enter_context(zipfile.ZipFile(raw))
        if "[Content_Types].xml" in archive.namelist():  # a workbook, which is read whole
            raw.seek(0)
            return raw
        members = [name for name in archive.namelist() if not name.endswith("/") and not _is_hidden(name)]
        if len(members) != 1:
            raise UnreadableFile(
                f"{self.name} is an archive of {len(members)} files. Say which to read: zip://*.csv::{self.name}"
            )
        return stack.enter_context(archive.open(members[0]))

    def detect_format(self, given: str | None) -> str:
        """The caller's word, else the file's signature, else its suffix, else its first character."""
        with self.open() as stream:
            start = stream.read(4096)
        if not start:
            raise UnreadableFile(f"{self.name} is empty, as a failed export leaves it. Replace it or leave it out.")
        if given:
            return given
        suffixes = [_SUFFIXES[s] for s in self.name.split("::")[0].lower().split(".")[1:][-2:] if s in _SUFFIXES]
        named = suffixes[-1] if suffixes else None
        if start.startswith(b"PK\x03\x04"):
            return "excel"
        for signature, found in _SIGNATURES.items():
            if re.match(signature, start):
                return found
        for signature, what in _FOREIGN.items():
            if re.match(signature, start):
                raise UnreadableFile(f"{self.name} is {what}.")
        is_json = re.match(rb'\s*(\[\s*[{\]]|\{\s*["}])', start.translate(None, b"\0\xef\xbb\xbf\xff\xfe"))
        return "json" if is_json and named in (None, "csv", "tsv") else named or "csv"


def find_files(sources: Sources, storage_options: Mapping[str, Any] | None = None) -> list[str]:
    """List the files that `read_files` would read, sorted and each once.

    Args:
        sources: Paths, folders, globs or fsspec URLs.
        storage_options: fsspec's options for the URLs, such as credentials.

    Raises:
        NoMatchingFiles: A source matches no file.
    """
    return [file.url for file in resolve(sources, storage_options)]


def resolve(sources: Sources, storage_options: Mapping[str, Any] | None) -> list[InputFile]:
    found: dict[str, InputFile] = {}
    for source in each_source(sources):
        url, filesystem, matches = expand(source, storage_options or {})
        if not matches:
            is_relative = "://" not in url and not os.path.isabs(os.path.expanduser(url))
            start = f" in {os.getcwd()}" if is_relative else ""  # a worker's folder is seldom the one people expect
            raise NoMatchingFiles(
                f"No file matches {without_secrets(url)}{start}. Check the path, and that the files have arrived."
            )
        for address, path, _ in matches:
            # A file that is reached twice, through a link or by two patterns, must not load twice.
            same = address if "://" in address else os.path.realpath(address)
            found.setdefault(same, InputFile(address, filesystem, path))
    return sorted(found.values(), key=lambda file: file.url)


def each_source(sources: Sources) -> list[Any]:
    is_one = isinstance(sources, str | bytes | os.PathLike) or not isinstance(sources, Iterable)
    if not (listed := [sources] if is_one else list(sources)):  # type: ignore[arg-type]
        raise NoMatchingFiles("No input file was given. Name a file, a folder or a glob.")
    return listed


@dataclass(frozen=True)
class _Location:
    """A URL with its file system's settings, as a UPath has them."""

    url: str
    storage_options: Mapping[str, Any] = field(repr=False)

    def __str__(self) -> str:
        return self.url


def _located(source: Any) -> Any:
    """Airflow's ObjectStoragePath spells its connection into its URL, and has credentials only in its file system."""
    if not hasattr(source, "samestore"):
        return source
    if source.protocol in ("", "file", "local"):
        return source.path
    return _Location(f"{source.protocol}://{source.path}", source.fs.storage_options)


def url_of_source(source: Any) -> str:
    if hasattr(source, "samestore"):  # without its file system, which would look up a connection
        return str(source)
    url = os.fspath(source) if isinstance(source, os.PathLike) and not hasattr(source, "storage_options") else source
    url = str(source) if hasattr(source, "storage_options") else url
    if not isinstance(url, str) or not url.strip():
        raise InvalidArgument(f"{source!r} is not a path or a URL. Name a file, a folder or a glob.")
    return url


def expand(source: Any, storage_options: Mapping[str, Any]) -> tuple[str, Any, list[tuple[str, str, Entry]]]:
    """The source's URL and file system; and for each file its URL, its path there, and what the listing says of it."""
    url = url_of_source(source := _located(source))
    storage_options = {**getattr(source, "storage_options", {}), **storage_options}  # a UPath brings credentials
    name = without_secrets(url)
    protocol = url.partition("://")[0] if "://" in url else "file"
    if protocol in _EXTRAS:
        import_extra(*_EXTRAS[protocol])
    with reported(name):
        if protocol in ("file", "local"):
            filesystem = _LocalFiles()
            path = filesystem._strip_protocol(url)
            if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
                raise UnreadableFile(f"{name} is a pipe or a device, which cannot be read twice. Save it to a file.")
            with collector_paused():
                return url, filesystem, [(match, match, entry) for match, entry in _matches(filesystem, path)]
        filesystem, path = fsspec.core.url_to_fs(url, **storage_options)
        filesystem.invalidate_cache()  # a long-lived worker must see files that have landed since
        if protocol in ("http", "https"):  # there "?" starts a query, and a page is no folder
            return url, filesystem, [(url, path, {})] if filesystem.isfile(path) else []
        return (
            url,
            filesystem,
            [(_url_of(match, url, path), match, entry) for match, entry in _matches(filesystem, path)],
        )


def _url_of(match: str, url: str, path: str) -> str:
    """The source's URL with its path replaced, so that a host, an account or an outer archive is kept."""
    inner, chain, outer = url.partition("::")
    inner, path = inner.rstrip("/"), path.strip("/")
    if match.strip("/") == path:
        return url
    if path and inner.endswith(path):
        return inner.removesuffix(path) + match.lstrip("/") + chain + outer
    return f"{url.partition('://')[0]}://{match}{chain}{outer}"


def _matches(filesystem: Any, path: str) -> list[tuple[str, Entry]]:
    if filesystem.isfile(path):
        return [(path, filesystem.info(path))]
    if filesystem.isdir(path):
        found: list[tuple[str, Entry]] = []
        for entry in filesystem.ls(path, detail=True):
            child = entry["name"].rstrip("/")
            if child != path.rstrip("/") and not _is_hidden(child.rpartition("/")[2]):
                found += [(child, entry)] if entry["type"] == "file" else _matches(filesystem, child)
        return found
    parts = path.split("/")
    # The first part with a wildcard that is not the very name of a folder, as "exports [old]" may be.
    wild = (i for i, part in enumerate(parts) if glob.has_magic(part))
    first = next((i for i in wild if not filesystem.isdir("/".join(parts[: i + 1]))), None)
    if first is None:
        return []
    root = "".join(f"{part}/" for part in parts[:first])
    # fsspec's globs have no escape, so a literal special character is matched by "?" and checked afterwards.
    matches = filesystem.glob(re.sub(r"[*?\[\]]", "?", root) + "/".join(parts[first:]), detail=True)
    wants_hidden = _is_hidden("/".join(parts[first:]))
    return [
        file
        for match, entry in matches.items()
        if match.startswith(root) and (wants_hidden or not _is_hidden(match.removeprefix(root)))
        for file in ([(match, entry)] if entry["type"] == "file" else _matches(filesystem, match))
    ]


def _is_hidden(relative_path: str) -> bool:
    """Dot files, the markers and work folders of Hadoop jobs, and Excel's lock files."""
    return "/." in (path := "/" + relative_path) or "/_" in path or "/~$" in path


def without_secrets(url: str) -> str:
    if "@" not in url and "?" not in url:
        return url
    return re.sub(r"(?<=://)[^/@]*:[^/@]*@", "", re.sub(r"(https?://[^?]*)\?.*", r"\1", url))


def _spooled(stream: IO[bytes], stack: ExitStack) -> IO[bytes]:
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    shutil.copyfileobj(stream, copy)
    copy.seek(0)
    return copy


@contextmanager
def reported(name: str) -> Iterator[None]:
    # File systems, codecs and format libraries share no base class for their errors, and a damaged length
    # field even shows as a MemoryError.
    try:
        yield
    except IcebergError:
        raise
    except FileNotFoundError as error:
        raise NoMatchingFiles(f"{name} does not exist. Check the path, and that the file has arrived.") from error
    except Exception as error:
        pass_on_if_interrupt(error)
        cause = without_secrets(" ".join(str(error).split()))[:300].rstrip(".") or type(error).__name__
        raise UnreadableFile(f"{name} cannot be read: {cause}. Check that it is whole and accessible.") from error
