"""The Hadoop catalog: folders are namespaces and tables, and a table's highest metadata/vN.metadata.json is current.

A commit creates the next vN if it is absent. That alone proves too little, because a name comes free again when an
old version is deleted or the table is dropped. So a commit also looks at the folder before and after.
"""

from __future__ import annotations

import contextlib
import gzip
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import orjson

from ..errors import (
    AlreadyExists,
    CommitUnknown,
    IcebergError,
    InvalidArgument,
    MissingFile,
    NamespaceNotEmpty,
    NoSuchTable,
    UnsupportedFeature,
)
from ..spec.metadata import TableMetadata
from ..spec.updates import Requirement, Update, cannot_land, took_effect
from ..storage.cache import Cache
from ..storage.files import no_create_if_absent
from ..storage.locations import absolute_location, local_path, parse_location
from ..storage.metadata_files import parsed_size, read_metadata
from ..storage.redaction import redact
from ..storage.state import TableState
from .base import MAX_REREADS, Backend, Identifier, NewTable, dotted
from .succession import VERSION_HINT, next_metadata, unlogged, version_of

logger = logging.getLogger("iceberg_orchestrate")

_NAMESPACE_MARKER = ".namespace"
_PROBE = ".create-if-absent"
_TABLE_FOLDERS = {"data", "metadata"}

# By location and the storage's tag, since the name alone may be used again.
_CACHE: Cache[TableMetadata] = Cache(64 << 20)


@dataclass(frozen=True, order=True)
class _Version:
    number: int
    location: str
    tag: str | None


class HadoopBackend(Backend):
    def __init__(self, name: str, properties: Mapping[str, str]) -> None:
        super().__init__(name, properties)
        self._root = self.warehouse()
        self._writable = False

    def require_writable(self) -> None:
        """Some S3 servers accept the condition on a PUT and ignore it. Only a try tells."""
        if not self._writable:
            probe = f"{self._root}/{_PROBE}"
            if self.storage.create_if_absent(probe, b"") and self.storage.create_if_absent(probe, b""):
                self.storage.delete_all([probe])
                raise no_create_if_absent(f"The storage at {redact(self._root, self.properties)}")
            self._writable = True

    def load_table(self, identifier: Identifier) -> TableState:
        for _ in range(MAX_REREADS):
            with contextlib.suppress(MissingFile):  # later commits may have retired the file since the listing
                return self._newest(identifier, self._versions(identifier))
        return self._newest(identifier, self._versions(identifier))

    def commit(self, base: TableState, requirements: Sequence[Requirement], updates: Sequence[Update]) -> TableState:
        metadata = next_metadata(base, requirements, updates)
        _require_plain_layout(metadata)
        self.require_writable()
        before = self._versions(base.identifier)
        if not before or not self._holds(before[-1], base):
            raise self.lost_race(base)
        # The base's codec, not the new one, so that all who race for this version race for one name.
        zipped = base.metadata.properties.get("write.metadata.compression-codec", "").lower() == "gzip"
        number = before[-1].number + 1
        location = f"{self._folder(base.identifier)}/metadata/v{number}{'.gz' if zipped else ''}.metadata.json"
        data = orjson.dumps(metadata.document)
        state = TableState(base.identifier, metadata, location, self.storage)
        try:
            created = self.storage.create_if_absent(location, gzip.compress(data, 1) if zipped else data)
            after = self._versions(base.identifier) if created else []
            newest = len(after) > 1 and after[-1].location == location and self._holds(after[-2], base)
            current = self._current(base.identifier) if created and not newest else None
        except IcebergError as error:
            raise CommitUnknown(str(error)) from None
        if not created:
            raise self.lost_race(base)
        if newest:
            _remember(after[-1], metadata)
        elif not (current and _has_logged(current, state)):
            self.storage.delete_all([location])  # it only found a name free, or it is obsolete by now
            evidence = base.metadata, updates, current or base.metadata
            if cannot_land(*evidence) and not took_effect(*evidence):
                raise self.lost_race(base)
            raise CommitUnknown(f"{base.name} was dropped, or moved on by many versions, during the commit.")
        self._tidy(base.identifier, number if newest else None, unlogged(base, metadata))
        return state

    def _current(self, identifier: Identifier) -> TableMetadata | None:
        with contextlib.suppress(NoSuchTable):
            return self.load_table(identifier).metadata
        return None

    def _holds(self, version: _Version, base: TableState) -> bool:
        with contextlib.suppress(MissingFile):
            if version.location == base.metadata_location:
                found, keys = self._read(version).document, ("table-uuid", "last-updated-ms", "refs")
                return all(found.get(key) == base.metadata.document.get(key) for key in keys)
        return False

    def _tidy(self, identifier: Identifier, hint: int | None, obsolete: Sequence[str]) -> None:
        """After a commit, which no failure here can undo."""

        def do(location: str | None) -> None:
            try:
                self._delete(location) if location else self._write_hint(identifier, hint or 0)
            except IcebergError as error:
                logger.warning("%s", error)

        doomed = obsolete if self.storage.may_delete(self._root) else ()
        list(self.storage.overlapped(do, [*([None] if hint else []), *doomed], self._root))

    def _write_hint(self, identifier: Identifier, number: int) -> None:
        location = f"{self._folder(identifier)}/metadata/{VERSION_HINT}"
        self._delete_checksum(location)
        self.storage.replace(location, str(number).encode())

    def _delete(self, location: str) -> None:
        self.storage.delete(location)
        self._delete_checksum(location)

    def _delete_checksum(self, location: str) -> None:
        """Hadoop keeps one beside each local file, and would reject the next file of that name by it."""
        folder, _, name = location.rpartition("/")
        if local_path(location) is not None:
            self.storage.delete(f"{folder}/.{name}.crc")

    def create_table(self, identifier: Identifier, table: NewTable) -> TableState:
        folder = self._folder(identifier)
        if table.location and parse_location(absolute_location(table.location)) != parse_location(folder):
            raise InvalidArgument(f"A Hadoop catalog keeps {dotted(identifier)!r} at {folder}. Leave `location` out.")
        return self._start(identifier, table.metadata_at(folder))

    def register_table(self, identifier: Identifier, metadata_location: str) -> TableState:
        # The numbering starts again, so the old log could name a file that is about to be written.
        document = read_metadata(self.storage, metadata_location).document
        return self._start(identifier, TableMetadata(document | {"metadata-log": []}))

    def _start(self, identifier: Identifier, metadata: TableMetadata) -> TableState:
        _require_plain_layout(metadata)
        self.require_writable()
        if self._versions(identifier):
            raise self.table_exists(identifier)
        tables, namespaces = self._contents(identifier)
        if tables or any(inner[-1] not in _TABLE_FOLDERS for inner in namespaces):
            raise InvalidArgument(f"{dotted(identifier)!r} is a namespace that is in use. Give the table another name.")
        location = f"{self._folder(identifier)}/metadata/v1.metadata.json"
        self._delete_checksum(location)
        created = self.storage.create_if_absent(location, orjson.dumps(metadata.document))
        state = self.load_table(identifier)  # a request that was sent twice may have lost to itself
        if state.metadata.uuid != metadata.uuid:
            if created:  # a racer's table is already so far on that its v1 was deleted
                self.storage.delete_all([location])
            raise self.table_exists(identifier)
        self._tidy(identifier, 1 if state.metadata_location == location else None, ())
        return state

    def rename_table(self, identifier: Identifier, new_identifier: Identifier) -> None:
        raise UnsupportedFeature(
            "A Hadoop table's name is its folder, so it cannot be renamed. Register it in a SQL or REST catalog."
        )

    def drop_table(self, identifier: Identifier) -> None:
        if not (versions := self._versions(identifier)):
            raise self.no_such_table(identifier)
        if not self.storage.may_delete(self._root):
            raise UnsupportedFeature(
                "A Hadoop catalog drops a table by deleting its metadata, and s3.delete-enabled is false. Nothing was "
                "changed. Set that property to true."
            )
        while versions:  # the newest goes last, so that no reader takes an older one for current
            older = [f"{self._folder(identifier)}/metadata/{VERSION_HINT}", *(v.location for v in versions[:-1])]
            list(self.storage.overlapped(self._delete, older, self._root))
            self._delete(versions[-1].location)
            dropped, versions = versions[-1], self._versions(identifier)
            if versions and versions[-1].number <= dropped.number:  # not a late commit, but a new table
                return

    def list_tables(self, namespace: Identifier) -> list[Identifier]:
        self._require_namespace(namespace)
        return self._contents(namespace)[0]

    def list_namespaces(self, parent: Identifier) -> list[Identifier]:
        self._require_namespace(parent)
        return self._contents(parent)[1]

    def ensure_namespace(self, namespace: Identifier, properties: Mapping[str, str]) -> None:
        if properties:
            raise UnsupportedFeature("A Hadoop catalog keeps no properties for a namespace. Leave them out.")
        self.require_writable()
        for depth in range(1, len(namespace) + 1):
            if self._versions(namespace[:depth]):
                raise AlreadyExists(f"{dotted(namespace[:depth])!r} is a table, not a namespace. Choose another name.")
        self.storage.make_folder(self._folder(namespace), _NAMESPACE_MARKER)

    def drop_namespace(self, namespace: Identifier) -> None:
        self._require_namespace(namespace)
        if any(self._contents(namespace)):
            raise self.namespace_not_empty(namespace)
        folder = self._folder(namespace)
        marker = f"{folder}/{_NAMESPACE_MARKER}"
        if left := [file.location for file in self.storage.list_files(folder) if file.location != marker]:
            raise NamespaceNotEmpty(
                f"Namespace {dotted(namespace)!r} still holds files, of a dropped table perhaps, such as {left[0]}. "
                "Delete or move them first."
            )
        self.storage.delete(marker)
        self.storage.remove_empty_folders(folder)

    def _require_namespace(self, namespace: Identifier) -> None:
        if namespace and self._kind(namespace) != "namespace":
            raise self.no_such_namespace(namespace)

    def _contents(self, namespace: Identifier) -> tuple[list[Identifier], list[Identifier]]:
        """The tables and the namespaces right inside a folder."""
        names = set(filter(_is_folder_name, self.storage.list_names(self._folder(namespace))))
        if namespace and self._is_remains(namespace, names):
            return [], []
        inside = [(*namespace, name) for name in sorted(names)]
        kinds = dict(zip(inside, self.storage.overlapped(self._kind, inside, self._root), strict=True))
        return [i for i in inside if kinds[i] == "table"], [i for i in inside if kinds[i] == "namespace"]

    def _kind(self, identifier: Identifier) -> str | None:
        folder = self._folder(identifier)
        names = set(self.storage.list_names(folder))
        if "metadata" in names and self._versions(identifier):
            return "table"
        if self._is_remains(identifier, names):
            return None
        return "namespace" if names or self.storage.is_folder(folder) else None

    def _is_remains(self, identifier: Identifier, names: set[str]) -> bool:
        """Whether a folder is what a dropped table leaves, rather than a namespace with a table called "metadata"."""
        if "metadata" not in names or not names <= _TABLE_FOLDERS:
            return False
        return all("." in name for name in self.storage.list_names(f"{self._folder(identifier)}/metadata"))

    def _folder(self, identifier: Identifier) -> str:
        """Names are used as they are, since that is where Java looks."""
        if not all(map(_is_folder_name, identifier)):
            raise InvalidArgument(
                f"{identifier!r} cannot be a path in a Hadoop catalog. Use names with no slash and no leading dot."
            )
        return "/".join([self._root, *identifier])

    def _versions(self, identifier: Identifier) -> list[_Version]:
        """Oldest first. The hint is written after the commit and may lag, so only a listing tells the newest."""
        folder = f"{self._folder(identifier)}/metadata"
        for _ in range(3):
            tags = self.storage.list_tagged(folder, "v")
            found = [_Version(n, f"{folder}/{name}", tags[name]) for name in tags if (n := version_of(name))]
            if found or VERSION_HINT not in tags:  # a listing can miss the files that come and go while it runs
                break
        return sorted(found)

    def _newest(self, identifier: Identifier, versions: Sequence[_Version]) -> TableState:
        if not versions:
            raise self.no_such_table(identifier)
        return TableState(identifier, self._read(versions[-1]), versions[-1].location, self.storage)

    def _read(self, version: _Version) -> TableMetadata:
        return _CACHE.get(version) or _remember(version, read_metadata(self.storage, version.location))


def _has_logged(current: TableMetadata, earlier: TableState) -> bool:
    """A version is deleted only once it has left the log, so one that is still in it was never made a second time."""
    wanted = parse_location(earlier.metadata_location), earlier.metadata.document["last-updated-ms"]
    logged = ((parse_location(e["metadata-file"]), e["timestamp-ms"]) for e in current.entries("metadata-log"))
    return current.uuid == earlier.metadata.uuid and wanted in logged


def _remember(version: _Version, metadata: TableMetadata) -> TableMetadata:
    if version.tag:
        _CACHE.put(version, metadata, parsed_size(metadata))
    return metadata


def _is_folder_name(name: str) -> bool:
    return not name.startswith(".") and not {"/", "\\"} & set(name)


def _require_plain_layout(metadata: TableMetadata) -> None:
    if "write.metadata.path" in metadata.properties:
        raise UnsupportedFeature("A Hadoop table keeps its metadata in its own folder. Leave write.metadata.path out.")
