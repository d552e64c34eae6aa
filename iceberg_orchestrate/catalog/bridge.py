"""Glue, Hive and other catalogs, through PyIceberg's catalog classes. Only the commit goes through PyIceberg."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import (
    AlreadyExists,
    CatalogError,
    CommitConflict,
    CommitUnknown,
    ConfigurationError,
    IcebergError,
    MissingExtra,
    UnsupportedFeature,
    import_extra,
)
from ..spec.updates import Requirement, Update
from ..storage.locations import absolute_location
from ..storage.metadata_files import read_metadata
from ..storage.redaction import raise_alone, redact
from ..storage.state import TableState
from .base import Backend, Identifier, NewTable, dotted
from .bridge_io import StorageIO, storage_for
from .succession import unlogged

_NEWEST_WRITABLE_VERSION = 2
_READ_ONLY = ("dynamodb", "bigquery")
_NESTED = ("auth.", "ssl.")  # PyIceberg wants these properties as nested dicts


class BridgeBackend(Backend):
    def __init__(self, name: str, properties: Mapping[str, str]) -> None:
        super().__init__(name, properties)
        self._errors = import_extra("pyiceberg.exceptions", "bridge")
        self._sessions: dict[int, _Session] = {}  # by process: a forked child must not use its parent's connections

    def require_writable(self) -> None:
        if (kind := self.properties.get("type", "").lower()) in _READ_ONLY:
            raise UnsupportedFeature(f"PyIceberg cannot commit to a {kind} catalog. Write through another kind.")

    def load_table(self, identifier: Identifier) -> TableState:
        with self._catalog(identifier) as catalog:
            table = catalog.load_table(identifier)
        return self._state(identifier, table)

    def commit(self, base: TableState, requirements: Sequence[Requirement], updates: Sequence[Update]) -> TableState:
        _require_writable_version(base.after(updates).metadata.format_version)
        protocol = import_extra("pyiceberg.table", "bridge").CommitTableRequest
        name = {"namespace": base.identifier[:-1], "name": base.identifier[-1]}
        with self._catalog(base.identifier) as catalog:
            request = protocol.model_validate({"identifier": name, "requirements": requirements, "updates": updates})
            table = catalog.load_table(base.identifier)
        if table.metadata_location != base.metadata_location:
            raise self.lost_race(base)
        with self._catalog(base.identifier, changes=True) as catalog:
            checked_here = isinstance(catalog, import_extra("pyiceberg.catalog", "bridge").MetastoreCatalog)
            required = (_Unchanged(table.metadata, self.lost_race(base)),) if checked_here else request.requirements
            try:
                location = catalog.commit_table(table, required, request.updates).metadata_location
            except (self._errors.CommitFailedException, ValueError):
                # Both are raised for a lost race, and for refusals that no further attempt would overcome.
                if catalog.load_table(base.identifier).metadata_location == base.metadata_location:
                    raise
                raise_alone(self.lost_race(base))
        try:
            metadata = read_metadata(base.storage, location)
        except IcebergError as error:  # which would promise that nothing was applied
            raise CommitUnknown(str(error)) from None
        base.storage.delete_all(unlogged(base, metadata))
        return TableState(base.identifier, metadata, location, base.storage)

    def create_table(self, identifier: Identifier, table: NewTable) -> TableState:
        _require_writable_version(table.format_version)
        schemas, specs, orders = (
            import_extra(f"pyiceberg.{module}", "bridge") for module in ("schema", "partitioning", "table.sorting")
        )
        with self._catalog(identifier, changes=True) as catalog:
            if catalog.table_exists(identifier):  # PyIceberg would leave a metadata file in that table's folder
                raise self.table_exists(identifier)
            created = catalog.create_table(
                identifier,
                schemas.Schema.model_validate(table.schema.to_json()),
                location=table.location and absolute_location(table.location),
                partition_spec=specs.PartitionSpec.model_validate(table.spec.to_json()),
                sort_order=orders.SortOrder.model_validate(table.sort_order.to_json()),
                properties={**table.properties, "format-version": str(table.format_version)},
            )
        return self._state(identifier, created)

    def register_table(self, identifier: Identifier, metadata_location: str) -> TableState:
        read_metadata(self.storage, metadata_location)  # for our own errors, if the file is missing or damaged
        with self._catalog(identifier, changes=True) as catalog:
            table = catalog.register_table(identifier, metadata_location)
        return self._state(identifier, table)

    def rename_table(self, identifier: Identifier, new_identifier: Identifier) -> None:
        try:
            with self._catalog(identifier, changes=True) as catalog:
                catalog.rename_table(identifier, new_identifier)
        except AlreadyExists:
            raise_alone(self.table_exists(new_identifier))

    def drop_table(self, identifier: Identifier) -> None:
        with self._catalog(identifier, changes=True) as catalog:
            catalog.drop_table(identifier)

    def list_tables(self, namespace: Identifier) -> list[Identifier]:
        with self._catalog(namespace, is_table=False) as catalog:
            if not (found := catalog.list_tables(namespace)):
                catalog.load_namespace_properties(namespace)  # raises if there is no such namespace
        return sorted((*namespace, table[-1]) for table in found)

    def list_namespaces(self, parent: Identifier) -> list[Identifier]:
        with self._catalog(parent, is_table=False) as catalog:
            found = [tuple(levels) for levels in catalog.list_namespaces(parent)]
            if parent and not found:
                catalog.load_namespace_properties(parent)
        return sorted(levels for levels in found if levels[:-1] == parent)

    def ensure_namespace(self, namespace: Identifier, properties: Mapping[str, str]) -> None:
        with self._catalog(namespace, is_table=False) as catalog:
            try:  # look first: a user who may create tables need not be allowed to create namespaces
                catalog.load_namespace_properties(namespace)
            except self._errors.NoSuchNamespaceError:
                with contextlib.suppress(self._errors.NamespaceAlreadyExistsError):
                    catalog.create_namespace(namespace, dict(properties))

    def drop_namespace(self, namespace: Identifier) -> None:
        with self._catalog(namespace, is_table=False, changes=True) as catalog:
            catalog.load_namespace_properties(namespace)
            catalog.drop_namespace(namespace)

    def _state(self, identifier: Identifier, table: Any) -> TableState:
        """Our own reading of the file, with whatever storage settings the catalog gave PyIceberg."""
        storage = storage_for(table.io.properties)
        return TableState(identifier, read_metadata(storage, table.metadata_location), table.metadata_location, storage)

    @contextlib.contextmanager
    def _catalog(self, identifier: Identifier, is_table: bool = True, changes: bool = False) -> Iterator[Any]:
        session = self._sessions.get(os.getpid()) or self._sessions.setdefault(os.getpid(), _Session())
        with session.lock:
            session.catalog = session.catalog or self._open()
            try:
                yield session.catalog
            except IcebergError:
                raise
            except Exception as error:
                raise_alone(self._translate(error, identifier, is_table, changes))

    def _translate(self, error: Exception, identifier: Identifier, is_table: bool, changes: bool) -> IcebergError:
        theirs = self._errors
        if isinstance(error, theirs.NoSuchTableError | theirs.NoSuchNamespaceError):
            return self.no_such_table(identifier) if is_table else self.no_such_namespace(identifier)
        if isinstance(error, theirs.TableAlreadyExistsError):
            return self.table_exists(identifier)
        if isinstance(error, theirs.NamespaceNotEmptyError):
            return self.namespace_not_empty(identifier)
        cause = redact(f"{type(error).__name__}: {error}", self.properties).rstrip(".")
        if isinstance(error, NotImplementedError):
            return UnsupportedFeature(f"PyIceberg cannot do this in catalog {self.name!r} ({cause}). Use Spark for it.")
        answer = getattr(error, "response", None)  # botocore's
        status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) if isinstance(answer, dict) else 0
        refusals = (ValueError, theirs.CommitFailedException, theirs.BadRequestError, theirs.ForbiddenError)
        # A ValueError may also come from decoding the answer to a change that was made.
        refused = status in (400, 401, 403) or type(error) in refusals
        return (CommitUnknown if changes and not refused else CatalogError)(
            f"Catalog {self.name!r} failed on {dotted(identifier)!r} ({cause}). Check its properties and permissions."
        )

    def _open(self) -> Any:
        settings: dict[str, Any] = {}
        for key, value in self.properties.items():
            *parents, last = key.split(".") if key.startswith(_NESTED) else [key]
            inside = settings
            for parent in parents:
                inside = inside.setdefault(parent, {})
            inside[last] = value
        settings["py-io-impl"] = f"{StorageIO.__module__}.{StorageIO.__name__}"
        try:
            return import_extra("pyiceberg.catalog", "bridge").load_catalog(self.name, **settings)
        except Exception as error:
            cause = redact(error, self.properties).rstrip(".")
            if isinstance(error, ImportError | self._errors.NotInstalledError):
                raise_alone(MissingExtra(f"Catalog {self.name!r} needs one of PyIceberg's own extras. {cause}."))
            raise_alone(ConfigurationError(f"PyIceberg cannot open {self.name!r}: {cause}. Check its properties."))


@dataclass(frozen=True)
class _Unchanged:
    """A requirement that makes PyIceberg's commit a compare-and-swap.

    The protocol's own miss a new tag beside an expiry, and PyIceberg fails them for a first write to a branch.
    """

    metadata: Any
    conflict: CommitConflict

    def validate(self, current: Any) -> None:
        if current != self.metadata:
            raise self.conflict


class _Session:
    """One call at a time: PyIceberg's Hive client has a single socket."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.catalog: Any = None


def _require_writable_version(format_version: int) -> None:
    if format_version > _NEWEST_WRITABLE_VERSION:
        raise UnsupportedFeature(
            f"PyIceberg, through which this catalog is reached, cannot write format version {format_version}. "
            "Use version 2, or the catalog's REST endpoint."
        )
