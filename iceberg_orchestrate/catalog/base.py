"""What every catalog backend provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar
from urllib.parse import quote

from ..errors import (
    AlreadyExists,
    CommitConflict,
    ConfigurationError,
    InvalidArgument,
    MissingFile,
    NamespaceNotEmpty,
    NoSuchNamespace,
    NoSuchTable,
    Remedy,
    Setting,
    UnsupportedFeature,
)
from ..spec.metadata import TableMetadata, new_table_metadata
from ..spec.partitioning import PartitionSpec, SortOrder
from ..spec.types import Schema
from ..spec.updates import Requirement, Update
from ..storage.files import Storage
from ..storage.locations import absolute_location, is_written_once
from ..storage.state import TableState

Identifier: TypeAlias = tuple[str, ...]  # the namespace's levels and, for a table, its name
R = TypeVar("R")

MAX_REREADS = 25


def parse_identifier(name: str | Sequence[str], least: int = 2) -> Identifier:
    parts = tuple(name.split(".")) if isinstance(name, str) else tuple(name) if isinstance(name, tuple | list) else ()
    if len(parts) < least or not all(isinstance(p, str) and p.strip() and p.isprintable() for p in parts):
        form = "a table name. Write it as 'namespace.table'" if least == 2 else "a namespace. Write it as 'db' or 'a.b'"
        raise InvalidArgument(f"{name!r} is not {form}, with no empty part and no control character.")
    return parts


def dotted(identifier: Identifier) -> str:
    return ".".join(identifier)


def folder_name(name: str) -> str:
    """A name as one path segment, so that no name can lead out of the warehouse."""
    return "".join(c if c.isalnum() else quote(c, safe="") for c in name) if name.strip(".") else "%2E" * len(name)


def is_known(location: str, known_location: str) -> bool:
    return location == known_location and is_written_once(location)


@dataclass(frozen=True)
class NewTable:
    schema: Schema
    spec: PartitionSpec
    sort_order: SortOrder
    properties: Mapping[str, str]
    format_version: int
    location: str | None

    def metadata_at(self, location: str) -> TableMetadata:
        parts = self.schema, self.spec, self.sort_order, self.properties, self.format_version
        return new_table_metadata(location, *parts)


class TableCommit(NamedTuple):
    base: TableState
    requirements: Sequence[Requirement]
    updates: Sequence[Update]


class Backend(ABC):
    """Backends raise only our errors, with no secret in them, and pickle as their name and properties."""

    def __init__(self, name: str, properties: Mapping[str, str]) -> None:
        self.name = name
        self.properties = dict(properties)
        self.storage = Storage(self.properties)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def __reduce__(self) -> tuple[Callable[..., Backend], tuple[Any, ...]]:
        return type(self), (self.name, self.properties)

    @abstractmethod
    def load_table(self, identifier: Identifier) -> TableState:
        """The table as it is now. Raises NoSuchTable."""

    def load_if_changed(self, identifier: Identifier, known_location: str) -> TableState | None:
        """None if the table's metadata is surely still the known file. An idle table costs one call, no file read."""
        state = self.load_table(identifier)
        return None if is_known(state.metadata_location, known_location) else state

    def require_writable(self) -> None:  # noqa: B027
        """Raise if no commit could ever succeed, so that no data is written in vain."""

    @abstractmethod
    def commit(self, base: TableState, requirements: Sequence[Requirement], updates: Sequence[Update]) -> TableState:
        """One attempt, with no retry.

        Raises CommitConflict if another commit came first, and CommitUnknown if this one may have been applied.
        Any other IcebergError promises that it was not.
        """

    def require_transactions(self) -> None:
        """Raise unless `commit_together` can work, so that no data is written in vain."""
        raise self.no_transactions()

    def commit_together(self, commits: Sequence[TableCommit]) -> list[TableState]:
        """`commit` for several tables: all of them, or none."""
        raise self.no_transactions()

    @abstractmethod
    def create_table(self, identifier: Identifier, table: NewTable) -> TableState:
        """The namespace exists. Of several racers one wins, and the others get AlreadyExists."""

    @abstractmethod
    def register_table(self, identifier: Identifier, metadata_location: str) -> TableState: ...

    @abstractmethod
    def rename_table(self, identifier: Identifier, new_identifier: Identifier) -> None: ...

    @abstractmethod
    def drop_table(self, identifier: Identifier) -> None:
        """Remove the table from the catalog, and leave its data files."""

    def drop_for_purge(self, identifier: Identifier) -> bool:
        """The same, before the caller deletes its files. True if the catalog has promised to delete them itself."""
        self.drop_table(identifier)
        return False

    @abstractmethod
    def list_tables(self, namespace: Identifier) -> list[Identifier]:
        """The tables right inside a namespace. Raises NoSuchNamespace."""

    @abstractmethod
    def list_namespaces(self, parent: Identifier) -> list[Identifier]:
        """The namespaces right inside `parent`, which is () for the top."""

    @abstractmethod
    def ensure_namespace(self, namespace: Identifier, properties: Mapping[str, str]) -> None:
        """Create the namespace unless it exists. Safe in a race."""

    @abstractmethod
    def drop_namespace(self, namespace: Identifier) -> None:
        """Raises NoSuchNamespace or NamespaceNotEmpty."""

    def required_property(self, key: str, example: str) -> str:
        if not self.properties.get(key):
            raise ConfigurationError(
                f"Catalog {self.name!r} has no {key!r}. Set that property, for example to {example}."
            )
        return self.properties[key]

    def warehouse(self) -> str:
        return absolute_location(self.required_property("warehouse", "file:///data/warehouse or s3://bucket/warehouse"))

    def no_such_table(self, identifier: Identifier) -> NoSuchTable:
        return NoSuchTable(
            f"Catalog {self.name!r} has no table {dotted(identifier)!r}.",
            Remedy(
                "Check the name against {}, or create it with {}.",
                Setting("catalog.list_tables()"),
                Setting("catalog.create_table()"),
            ),
        )

    def no_such_namespace(self, namespace: Identifier) -> NoSuchNamespace:
        return NoSuchNamespace(
            f"Catalog {self.name!r} has no namespace {dotted(namespace)!r}.",
            Remedy("Check it against {}.", Setting("catalog.list_namespaces()")),
        )

    def table_exists(self, identifier: Identifier) -> AlreadyExists:
        return AlreadyExists(
            f"Catalog {self.name!r} already has {dotted(identifier)!r}. Load that table, or choose another name."
        )

    def no_transactions(self) -> UnsupportedFeature:
        return UnsupportedFeature(
            f"Catalog {self.name!r} ({self.properties.get('type', 'of this type')}) has no transactions over several "
            "tables. Nothing was written. Use a SQL catalog or a REST server that offers them, or write the tables one "
            "after the other."
        )

    def lost_race(self, base: TableState) -> CommitConflict:
        return CommitConflict(f"Another writer changed {base.name} first. Try again.")

    def namespace_not_empty(self, namespace: Identifier) -> NamespaceNotEmpty:
        return NamespaceNotEmpty(f"Namespace {dotted(namespace)!r} is not empty. Drop or move what it holds first.")


@dataclass(frozen=True)
class Handle:
    """A table's address. It holds no state, so whoever loads through it sees the table as it is now."""

    backend: Backend
    identifier: Identifier

    @property
    def name(self) -> str:
        return dotted(self.identifier)

    def load(self) -> TableState:
        return self.backend.load_table(self.identifier)

    def read(self, reader: Callable[[TableState], R]) -> R:
        """Read the current table. If an expiry deletes a file of that version meanwhile, read the newer one."""
        state = self.load()
        for _ in range(MAX_REREADS):
            try:
                return reader(state)
            except MissingFile:
                earlier, state = state, self.load()
                if state.metadata_location == earlier.metadata_location:
                    raise
        return reader(state)
