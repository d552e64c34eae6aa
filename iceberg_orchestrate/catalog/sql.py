"""The SQL catalog, in the tables that Java's JDBC catalog and PyIceberg use, so that all three share a database."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa

from ..errors import (
    AlreadyExists,
    CatalogError,
    CommitUnknown,
    ConfigurationError,
    IcebergError,
    InvalidArgument,
    MissingFile,
    import_extra,
)
from ..spec.updates import Requirement, Update
from ..storage.locations import absolute_location
from ..storage.metadata_files import read_metadata
from ..storage.redaction import raise_alone, redact
from ..storage.state import TableState
from .base import Backend, Identifier, NewTable, TableCommit, dotted, folder_name, is_known
from .sql_transaction import SqliteConnection, in_transaction
from .succession import next_metadata, unlogged, write_numbered

R = TypeVar("R")

_LAYOUT = sa.MetaData()
_TABLES = sa.Table(
    "iceberg_tables",
    _LAYOUT,
    sa.Column("catalog_name", sa.String(255), primary_key=True),
    sa.Column("table_namespace", sa.String(255), primary_key=True),
    sa.Column("table_name", sa.String(255), primary_key=True),
    sa.Column("metadata_location", sa.String(1000)),
    sa.Column("previous_metadata_location", sa.String(1000)),
    sa.Column("iceberg_type", sa.String(5)),  # absent in the older layout, which we use as it is
)
_NAMESPACES = sa.Table(
    "iceberg_namespace_properties",
    _LAYOUT,
    sa.Column("catalog_name", sa.String(255), primary_key=True),
    sa.Column("namespace", sa.String(255), primary_key=True),
    sa.Column("property_key", sa.String(255), primary_key=True),
    sa.Column("property_value", sa.String(1000)),
)
_SQLITE_BUSY_SECONDS = 60
_CONNECT_SECONDS = 30


class _PointerMoved(Exception):
    """Rolls back the pointers that the transaction has moved so far."""


class SqlBackend(Backend):
    def __init__(self, name: str, properties: Mapping[str, str]) -> None:
        super().__init__(name, properties)
        self._engine = _create_engine(self.required_property("uri", "sqlite:////data/catalog.db"))
        self._process = os.getpid()
        self._statements: dict[Identifier, tuple[Any, Any]] = {}
        self._typed: bool | None = None  # whether the layout has iceberg_type; known after the first connection

    def load_table(self, identifier: Identifier) -> TableState:
        return self._state_at(identifier, self._pointer(identifier))

    def load_if_changed(self, identifier: Identifier, known_location: str) -> TableState | None:
        location = self._pointer(identifier)
        return None if is_known(location, known_location) else self._state_at(identifier, location)

    def commit(self, base: TableState, requirements: Sequence[Requirement], updates: Sequence[Update]) -> TableState:
        return self.commit_together([TableCommit(base, requirements, updates)])[0]

    def require_transactions(self) -> None:
        """One transaction of the database moves every pointer."""

    def commit_together(self, commits: Sequence[TableCommit]) -> list[TableState]:
        moves = []
        for each, metadata in [(each, next_metadata(*each)) for each in commits]:
            location = write_numbered(self.storage, metadata, each.base.metadata_location)
            moves.append((each.base, TableState(each.base.identifier, metadata, location, self.storage)))
        (base, location), *others = [(old, new.metadata_location) for old, new in moves]
        if not self._swap(base, location, *others) and self._pointer(base.identifier) != location:
            self.storage.delete_all([new.metadata_location for _, new in moves])
            raise self.lost_race(base)
        self.storage.delete_all([file for old, new in moves for file in unlogged(old, new.metadata)])
        return [new for _, new in moves]

    def _swap(self, base: TableState, location: str, *others: tuple[TableState, str]) -> bool:
        def swap_all(connection: Any) -> None:
            # In the order of their names, so that two transactions never wait for each other.
            for old, new in sorted([(base, location), *others], key=lambda move: move[0].identifier):
                pointers = {"old": old.metadata_location, "new": new}
                if connection.execute(self._pointer_statements(old.identifier)[1], pointers).rowcount != 1:
                    raise _PointerMoved

        try:
            self._transaction(swap_all, CommitUnknown)
        except _PointerMoved:
            return False
        return True

    def create_table(self, identifier: Identifier, table: NewTable) -> TableState:
        location = absolute_location(table.location) if table.location else self._default_location(identifier)
        metadata_location = write_numbered(self.storage, table.metadata_at(location), None)
        try:
            return self.register_table(identifier, metadata_location)
        except AlreadyExists:
            self.storage.delete_all([metadata_location])
            raise

    def register_table(self, identifier: Identifier, metadata_location: str) -> TableState:
        metadata = read_metadata(self.storage, metadata_location)
        row = {"catalog_name": self.name, **_name_columns(identifier), "metadata_location": metadata_location}
        self._change(
            lambda: _TABLES.insert().values(row | ({"iceberg_type": "TABLE"} if self._typed else {})),
            taken=self.table_exists(identifier),
        )
        return TableState(identifier, metadata, metadata_location, self.storage)

    def rename_table(self, identifier: Identifier, new_identifier: Identifier) -> None:
        rename = _TABLES.update().values(_name_columns(new_identifier))
        if self._change(lambda: rename.where(self._is(identifier)), taken=self.table_exists(new_identifier)) != 1:
            raise self.no_such_table(identifier)

    def drop_table(self, identifier: Identifier) -> None:
        if self._change(lambda: _TABLES.delete().where(self._is(identifier))) != 1:
            raise self.no_such_table(identifier)

    def list_tables(self, namespace: Identifier) -> list[Identifier]:
        found = self._rows(lambda: sa.select(_TABLES.c.table_name).where(self._in(namespace)))
        names = sorted(name for (name,) in found)
        if not names:
            self.list_namespaces(namespace)  # raises if there is no such namespace
        return [(*namespace, name) for name in names]

    def list_namespaces(self, parent: Identifier) -> list[Identifier]:
        declared = sa.select(_NAMESPACES.c.namespace).where(_NAMESPACES.c.catalog_name == self.name)
        implied = sa.select(_TABLES.c.table_namespace).where(_TABLES.c.catalog_name == self.name)
        every = [tuple(name.split(".")) for (name,) in self._rows(lambda: sa.union(declared, implied))]
        within = [namespace for namespace in every if namespace[: len(parent)] == parent]
        if parent and not within:
            raise self.no_such_namespace(parent)
        return sorted({namespace[: len(parent) + 1] for namespace in within} - {parent})

    def ensure_namespace(self, namespace: Identifier, properties: Mapping[str, str]) -> None:
        if any("." in level for level in namespace):
            raise InvalidArgument(
                f"A level of the namespace {namespace!r} holds a dot, which separates levels. Rename it."
            )
        if self._namespace_properties(namespace):
            return
        owner = {"catalog_name": self.name, "namespace": dotted(namespace)}
        rows = [owner | {"property_key": k, "property_value": v} for k, v in {"exists": "true", **properties}.items()]
        with contextlib.suppress(AlreadyExists):
            self._change(_NAMESPACES.insert, rows, taken=AlreadyExists())

    def drop_namespace(self, namespace: Identifier) -> None:
        held = sa.select(_TABLES.c.table_name).where(self._in(namespace, views=True)).limit(1)
        if self.list_namespaces(namespace) or self._rows(lambda: held):
            raise self.namespace_not_empty(namespace)
        self._change(lambda: _NAMESPACES.delete().where(self._is_namespace(namespace)))

    def _pointer(self, identifier: Identifier) -> str:
        found = self._rows(lambda: self._pointer_statements(identifier)[0])
        if not found or not found[0][0]:
            raise self.no_such_table(identifier)
        return str(found[0][0])

    def _pointer_statements(self, identifier: Identifier) -> tuple[Any, Any]:
        """The statements that read and swap a table's pointer. Building one takes longer than running it."""
        if identifier not in self._statements:
            this, pointer = self._is(identifier), _TABLES.c.metadata_location
            pointers: dict[str, Any] = {
                "metadata_location": sa.bindparam("new"),
                "previous_metadata_location": sa.bindparam("old"),
            }
            swap = _TABLES.update().where(this, pointer == sa.bindparam("old")).values(pointers)
            self._statements[identifier] = sa.select(pointer).where(this), swap
        return self._statements[identifier]

    def _state_at(self, identifier: Identifier, location: str) -> TableState:
        while True:
            try:
                return TableState(identifier, read_metadata(self.storage, location), location, self.storage)
            except MissingFile:  # later commits may have retired the file since the pointer was read
                if location == (location := self._pointer(identifier)):
                    raise

    def _default_location(self, identifier: Identifier) -> str:
        folder = self._namespace_properties(identifier[:-1]).get("location")
        if folder:
            return f"{absolute_location(folder)}/{folder_name(identifier[-1])}"
        return "/".join([self.warehouse(), *map(folder_name, identifier)])

    def _namespace_properties(self, namespace: Identifier) -> dict[str, str]:
        query = sa.select(_NAMESPACES.c.property_key, _NAMESPACES.c.property_value).where(self._is_namespace(namespace))
        return {row[0]: row[1] for row in self._rows(lambda: query)}

    def _is_namespace(self, namespace: Identifier) -> Any:
        return sa.and_(_NAMESPACES.c.catalog_name == self.name, _NAMESPACES.c.namespace == dotted(namespace))

    def _in(self, namespace: Identifier, views: bool = False) -> Any:
        conditions = [_TABLES.c.catalog_name == self.name, _TABLES.c.table_namespace == dotted(namespace)]
        if self._typed and not views:
            conditions.append(sa.func.coalesce(_TABLES.c.iceberg_type, "TABLE") == "TABLE")
        return sa.and_(*conditions)

    def _is(self, identifier: Identifier) -> Any:
        return sa.and_(self._in(identifier[:-1]), _TABLES.c.table_name == identifier[-1])

    def _rows(self, query: Callable[[], Any]) -> Sequence[Any]:
        """Statements are given as functions, since they depend on the layout, which the first connection finds."""
        return self._transaction(lambda connection: list(connection.execute(query()).all()))

    def _change(
        self,
        statement: Callable[[], Any],
        values: Any = None,
        taken: IcebergError | None = None,
    ) -> int:
        """The number of rows that it changed, given only after COMMIT."""
        return int(self._transaction(lambda c: c.execute(statement(), values or {}).rowcount, taken=taken))

    def _transaction(
        self, work: Callable[[Any], R], failure: type[IcebergError] = CatalogError, taken: IcebergError | None = None
    ) -> R:
        """`taken` is what a duplicate key means, and `failure` what any other error does."""
        try:
            if self._process != os.getpid():  # a forked child must not use its parent's connections
                self._engine.dispose(close=False)
                self._process = os.getpid()
            if self._typed is None:
                self._typed = _prepare_layout(self._engine)
            return in_transaction(self._engine, work)
        except sa.exc.SQLAlchemyError as error:
            if taken is not None and isinstance(error, sa.exc.IntegrityError):
                raise_alone(taken)
            cause = redact(getattr(error, "orig", None) or error, self.properties).strip()
            raise_alone(
                failure(
                    f"The database of catalog {self.name!r} failed: {cause}. "
                    f"Check that {redact(self.properties['uri'], self.properties)} is reachable and writable."
                )
            )


def sqlite_uri(path: str) -> str:
    """SQLAlchemy decodes a path only from version 2.1, and the catalog must be the same file under every version."""
    for spelling in (path, path.replace("%", "%25").replace("?", "%3F")):
        if sa.engine.make_url(uri := f"sqlite:///{spelling}").database == path:
            return uri
    raise ConfigurationError(f"SQLAlchemy {sa.__version__} cannot open {path}. Choose a path with no '?' in it.")


def _name_columns(identifier: Identifier) -> dict[str, str]:
    return {"table_namespace": dotted(identifier[:-1]), "table_name": identifier[-1]}


def _create_engine(uri: str) -> Any:
    """Every transaction is ended before its connection goes back, and the pool's own reset would swallow a time-out."""
    try:
        url = sa.engine.make_url(uri)
        if url.get_backend_name() != "sqlite":
            if url.drivername in ("postgresql", "postgres", "postgresql+psycopg"):
                url = url.set(drivername=_postgres_driver(url.drivername))
                url = url.set(query={"connect_timeout": str(_CONNECT_SECONDS), **url.query})
            return sa.create_engine(url, pool_pre_ping=True, pool_reset_on_return=None)
        options: dict[str, Any] = {"connect_args": {"timeout": _SQLITE_BUSY_SECONDS, "check_same_thread": False}}
        options["connect_args"]["factory"] = SqliteConnection
        if url.database in (None, "", ":memory:"):
            options["poolclass"] = sa.pool.StaticPool
        elif not str(url.database).startswith("file:"):
            os.makedirs(os.path.dirname(os.path.abspath(str(url.database))), exist_ok=True)
        return sa.create_engine(url, pool_reset_on_return=None, **options)
    except IcebergError:
        raise
    except (sa.exc.ArgumentError, ValueError, ImportError, OSError) as error:
        raise_alone(
            ConfigurationError(
                f"The catalog's uri cannot be used: {redact(error, {'uri': uri, 'secret': uri})}. Give a SQLAlchemy "
                "URL whose driver is installed, such as sqlite:////data/catalog.db or postgresql://user@host/database."
            )
        )


def _postgres_driver(named: str) -> str:
    """A plain postgresql:// URL takes whichever driver is installed; SQLAlchemy 1.4 knows only psycopg2."""
    if named != "postgresql+psycopg":
        with contextlib.suppress(ImportError):
            import_extra("psycopg2", "postgres")
            return "postgresql+psycopg2"
    import_extra("psycopg", "postgres")
    return "postgresql+psycopg"


def _prepare_layout(engine: Any) -> bool:
    def create(table: Any) -> None:
        try:
            in_transaction(engine, lambda connection: table.create(connection, checkfirst=True))
        except sa.exc.DBAPIError:  # a racer may have made it first
            if not in_transaction(engine, lambda connection: sa.inspect(connection).has_table(table.name)):
                raise

    create(_TABLES)
    create(_NAMESPACES)
    columns = in_transaction(engine, lambda connection: sa.inspect(connection).get_columns(_TABLES.name))
    return any(column["name"].lower() == "iceberg_type" for column in columns)
