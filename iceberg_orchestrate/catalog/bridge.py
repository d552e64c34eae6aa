"""Glue, Hive and other catalogs, through PyIceberg's catalog classes. Only the commit goes through PyIceberg."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import orjson

from ..errors import (
    AlreadyExists,
    CatalogError,
    CommitConflict,
    CommitUnknown,
    ConfigurationError,
    IcebergError,
    MissingExtra,
    NoSuchTable,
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
from .refusals import Busy, Refused
from .rest_access import Grant, TableAccess
from .rest_commits import one_removal_each
from .succession import unlogged

_NEWEST_WRITABLE_VERSION = 2
_READ_ONLY = ("dynamodb", "bigquery")
_NESTED = ("auth.", "ssl.")  # PyIceberg wants these properties as nested dicts
_VENDED = ("s3.", "client.", "gcs.", "adls.")
# Hive grants its lock in the order of asking, so one waiter that sleeps through its turn holds up all behind it.
_HIVE_DEFAULTS = {"lock-check-min-wait-time": "0.05", "lock-check-max-wait-time": "0.05", "lock-check-retries": "2000"}
_SECONDS_BETWEEN_LOCK_WARNINGS = 10


class BridgeBackend(Backend):
    def __init__(self, name: str, properties: Mapping[str, str]) -> None:
        super().__init__(name, properties)
        self._errors = import_extra("pyiceberg.exceptions", "bridge")
        self._sessions: dict[int, _Session] = {}  # by process: a forked child must not use its parent's connections

    def require_writable(self) -> None:
        if (kind := self.properties.get("type", "").lower()) in _READ_ONLY:
            raise UnsupportedFeature(
                f"PyIceberg cannot commit to a {kind} catalog. Write through a SQL or REST catalog."
            )

    def load_table(self, identifier: Identifier) -> TableState:
        with self._catalog(identifier) as catalog:
            table = catalog.load_table(identifier)
        return self._state(identifier, table)

    def commit(self, base: TableState, requirements: Sequence[Requirement], updates: Sequence[Update]) -> TableState:
        _require_writable_version(base.after(updates).metadata.format_version)
        protocol = import_extra("pyiceberg.table", "bridge").CommitTableRequest
        name = {"namespace": base.identifier[:-1], "name": base.identifier[-1]}
        with self._catalog(base.identifier) as catalog:
            checked_here = isinstance(catalog, import_extra("pyiceberg.catalog", "bridge").MetastoreCatalog)
            sent = updates if checked_here else one_removal_each(updates)
            request = protocol.model_validate({"identifier": name, "requirements": requirements, "updates": sent})
            table = catalog.load_table(base.identifier)
        if table.metadata_location != base.metadata_location:
            raise self.lost_race(base)
        with self._catalog(base.identifier, changes=True) as catalog:
            required = (_Unchanged(table.metadata, self.lost_race(base)),) if checked_here else request.requirements
            try:
                location = catalog.commit_table(table, required, request.updates).metadata_location
            except (self._errors.CommitFailedException, ValueError) as error:
                # Both are raised for a lost race, and for refusals that no further attempt would overcome.
                if catalog.load_table(base.identifier).metadata_location != base.metadata_location:
                    raise_alone(self.lost_race(base))
                if isinstance(error, ValueError):
                    raise
                raise_alone(self._not_taken(base, error))
        try:
            metadata = read_metadata(base.storage, location)
        except IcebergError as error:  # which would promise that nothing was applied
            raise CommitUnknown(str(error)) from None
        base.storage.delete_all(unlogged(base, metadata))
        return TableState(base.identifier, metadata, location, base.storage)

    def _not_taken(self, base: TableState, error: Exception) -> IcebergError:
        said = redact(error, self.properties).rstrip(".")
        if isinstance(error.__cause__, self._errors.WaitingForLockException):
            return Busy(
                f"Another client holds the metastore's lock on {base.name} ({said}), and nothing was written. Try "
                "again; if that client is gone, release its lock in the metastore."
            )
        return Refused(
            f"Catalog {self.name!r} refused the commit to {base.name}, which no other writer had changed ({said}). "
            "Nothing was written. Check its properties and permissions.",
            words=said,
            may_pass=True,
        )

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
        storage, grant = storage_for(table.io.properties), self._grant(table)
        if grant.config:
            storage = replace(storage, vended=TableAccess(grant, partial(self._renew, identifier)))
        return TableState(identifier, read_metadata(storage, table.metadata_location), table.metadata_location, storage)

    def _grant(self, table: Any) -> Grant:
        """PyIceberg mixes what a server vends into the properties that it was given."""
        found = ((key, value) for key, value in table.io.properties.items() if key.startswith(_VENDED))
        return Grant.from_json({"config": {key: value for key, value in found if self.properties.get(key) != value}})

    def _renew(self, identifier: Identifier, old: Grant) -> Grant:
        try:
            with self._catalog(identifier) as catalog:
                return self._grant(catalog.load_table(identifier))
        except NoSuchTable:  # a purge deletes files after the drop
            return old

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
        if type(error).__name__ == "InvalidOperationException":  # Hive's, from its checks before any change
            return CatalogError(
                f"Catalog {self.name!r} refused a change to {dotted(identifier)!r} ({cause}). For a change of columns, "
                "set hive.metastore.disallow.incompatible.col.type.changes=false in the metastore."
            )
        answer = getattr(error, "response", None)  # botocore's
        status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) if isinstance(answer, dict) else 0
        refusals = (ValueError, theirs.CommitFailedException, theirs.BadRequestError, theirs.ForbiddenError)
        # A ValueError may also come from decoding the answer to a change that was made.
        refused = status in (400, 401, 403) or type(error) in refusals
        return (CommitUnknown if changes and not refused else CatalogError)(
            f"Catalog {self.name!r} failed on {dotted(identifier)!r} ({cause}). Check its properties and permissions."
        )

    @property
    def _is_hive(self) -> bool:
        return self.properties.get("type", "").lower() == "hive" or self.properties.get("uri", "").startswith("thrift")

    def _open(self) -> Any:
        settings: dict[str, Any] = {}
        for key, value in (_HIVE_DEFAULTS | self.properties if self._is_hive else self.properties).items():
            *parents, last = key.split(".") if key.startswith(_NESTED) else [key]
            inside = settings
            for parent in parents:
                inside = inside.setdefault(parent, {})
            inside[last] = _as_given(value) if parents else value
        if "py-catalog-impl" in settings:  # PyIceberg refuses both, and Airflow's connections always have a type
            settings.pop("type", None)
        if self._is_hive:
            logging.getLogger("pyiceberg.catalog.hive").addFilter(_LOCK_WARNINGS)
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


class _LockWarnings(logging.Filter):
    """PyIceberg warns at each look at the lock, which is twenty times a second."""

    _last = float("-inf")

    def filter(self, record: logging.LogRecord) -> bool:
        if not str(record.msg).startswith("Wait on lock"):
            return True
        is_due = time.monotonic() - self._last >= _SECONDS_BETWEEN_LOCK_WARNINGS
        self._last = time.monotonic() if is_due else self._last
        return is_due


_LOCK_WARNINGS = _LockWarnings()


def _as_given(value: str) -> Any:
    """Properties hold a list as its JSON."""
    with contextlib.suppress(ValueError):
        return orjson.loads(value) if value.startswith("[") else value
    return value


def _require_writable_version(format_version: int) -> None:
    if format_version > _NEWEST_WRITABLE_VERSION:
        raise UnsupportedFeature(
            f"PyIceberg, through which this catalog is reached, cannot write format version {format_version}. "
            "Use version 2, or the catalog's REST endpoint."
        )
