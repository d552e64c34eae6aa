"""The Catalog facade, and the two ways in: `load_catalog` and `open_table`."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ..catalog.base import Backend, Handle, Identifier, NewTable, dotted, parse_identifier
from ..catalog.configuration import open_backend
from ..catalog.pinned import pin, require_writable
from ..catalog.registration import require_unregistered
from ..consume import leases
from ..errors import AlreadyExists, IcebergError, NoSuchTable, UnsupportedFeature, pass_on_if_interrupt
from ..maintenance.compaction import Executor
from ..maintenance.erasure import Erasing, erase_tables
from ..maintenance.erasure_result import ErasureResult
from ..maintenance.expiry import require_gc
from ..maintenance.policy import MaintenancePolicy
from ..maintenance.reachability import every_file
from ..maintenance.results import Progress
from ..maintenance.upkeep import MaintenanceReport
from ..run import Run
from ..scan.rows import Rows
from ..spec.arrow_types import schema_from_arrow
from ..spec.declared import Declaration, as_schema, key_names, require_nanoseconds_kept, with_keys
from ..spec.expressions import Expression
from ..spec.metadata import FORMAT_VERSIONS, MAIN, as_properties, require_types_supported
from ..spec.partitioning import as_list, build_sort_order, build_spec
from ..sql.columns import MADE
from ..sql.result import RefreshResult
from ..sql.statement import parse_query
from ..sql.tables import pin_tables
from ..storage.locations import absolute_location
from ..storage.redaction import redact
from ..storage.state import TableState
from ..write.companions import LOG_OF, STAGED, companion_name, companions_of, log_name, logs_of
from ..write.merge.rules import Rules
from .table import Consumed, Table
from .transaction import Audit, CatalogTransaction

logger = logging.getLogger("iceberg_orchestrate")

Name = str | Sequence[str]

_NEW_TABLE_PROPERTIES = {
    "write.parquet.compression-codec": "zstd",
    "write.metadata.delete-after-commit.enabled": "true",  # or the metadata folder grows by a file with every commit
}


def load_catalog(name: str | None = None, **properties: Any) -> Catalog:
    """A catalog by PyIceberg's property names, which may also come from .pyiceberg.yaml or PYICEBERG_CATALOG__*.

    If "default" is not configured it is embedded: SQLite and a folder under $ICEBERG_ORCHESTRATE_HOME.
    """
    return Catalog(open_backend(name, properties))


def open_table(location: str | os.PathLike[str], **properties: Any) -> Table:
    """A read-only table, pinned to a metadata file or to the current one in a folder with a version hint."""
    backend = pin(absolute_location(location), as_properties(properties))
    folder = backend.name.rpartition("/")[0].removesuffix("/metadata")
    table = Table(Handle(backend, (folder.rpartition("/")[2],)))
    table._handle.load()
    return table


def new_table(
    schema: Declaration,
    partition_by: Sequence[str] | None,
    sort_by: Sequence[str] | None,
    properties: Mapping[str, Any] | None,
    format_version: int,
    location: str | None = None,
) -> NewTable:
    """The checked definition that `create_table` gives to the catalog."""
    settings = _NEW_TABLE_PROPERTIES | as_properties(properties)
    version = {str(known): known for known in FORMAT_VERSIONS}.get(settings.pop("format-version", str(format_version)))
    if version is None:
        raise UnsupportedFeature("That format version is not supported. Choose 1, 2 or 3.")
    columns = with_keys(schema_from_arrow(declared := as_schema(schema), version), key_names(declared))
    require_nanoseconds_kept(declared, version)
    require_types_supported(columns, version)
    spec, order = build_spec(as_list(partition_by), columns), build_sort_order(as_list(sort_by), columns)
    return NewTable(columns, spec, order, settings, version, location)


def _may_delete(state: TableState, location: str) -> bool:
    """Of the servers that take on a purge, some delete nothing, and some allow no client to. One file tells which."""
    try:
        state.storage.delete(location)
    except IcebergError:
        return False
    return True


def _companions_to_drop(owner: Handle, state: TableState) -> list[Handle]:
    """The right to drop a table does not bring the right to list its namespace."""
    try:
        return [*companions_of(owner, state), *logs_of(owner.backend, state).values()]
    except IcebergError as error:
        logger.warning("If %s has companion tables, they were not found and are not dropped: %s", owner.name, error)
        return []


class Catalog:
    """Names are "namespace.table", or a tuple of the parts. It can be pickled and shared by threads."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __repr__(self) -> str:
        return f"Catalog({self.name!r})"

    @property
    def name(self) -> str:
        return self._backend.name

    def create_table(
        self,
        name: Name,
        schema: Declaration,
        partition_by: Sequence[str] | None = None,
        sort_by: Sequence[str] | None = None,
        properties: Mapping[str, Any] | None = None,
        format_version: int = 2,
        *,
        location: str | None = None,
        exist_ok: bool = False,
    ) -> Table:
        """Creates the namespace too. With `exist_ok` a table that is there is returned as it is, even in a race."""
        identifier = parse_identifier(name)
        if exist_ok and self.table_exists(identifier):
            return self.table(identifier)
        table = new_table(schema, partition_by, sort_by, properties, format_version, location)
        self._backend.ensure_namespace(identifier[:-1], {})
        with contextlib.suppress(AlreadyExists) if exist_ok else contextlib.nullcontext():
            self._backend.create_table(identifier, table)
        return self.table(identifier)

    def load_table(self, name: Name) -> Table:
        table = self.table(name)
        table._handle.load()
        return table

    def table(self, name: Name) -> Table:
        """A handle without a call to the catalog. The table need not exist yet, which suits a watcher."""
        return Table(Handle(self._backend, parse_identifier(name)))

    def table_exists(self, name: Name) -> bool:
        try:
            self.load_table(name)
        except NoSuchTable:
            return False
        return True

    def list_tables(self, namespace: Name | None = None, *, recursive: bool = False) -> list[str]:
        """The tables in a namespace or, with none given, in all of them."""
        top = () if namespace is None else parse_identifier(namespace, least=1)
        namespaces = self._below(top) if recursive or not top else [top]
        return sorted(dotted(table) for inside in namespaces if inside for table in self._backend.list_tables(inside))

    def register_table(self, name: Name, metadata_location: str | os.PathLike[str]) -> Table:
        """Adopt a table's files. Refused if this catalog has them already; no other may go on writing to them."""
        identifier, location = parse_identifier(name), absolute_location(metadata_location)
        tables = (table for inside in self._below(()) if inside for table in self._backend.list_tables(inside))
        require_unregistered(self._backend, location, (table for table in tables if table != identifier))
        self._backend.ensure_namespace(identifier[:-1], {})
        self._backend.register_table(identifier, location)
        return self.table(identifier)

    def rename_table(self, name: Name, new_name: Name) -> Table:
        """The files stay where they are. Its quarantine, its list of files and its writers' leases follow it."""
        identifier, new_identifier = parse_identifier(name), parse_identifier(new_name)
        state = self._backend.load_table(identifier)
        logs = logs_of(self._backend, state)
        staged = companions_of(Handle(self._backend, identifier), state) if LOG_OF in state.metadata.properties else []
        self._backend.ensure_namespace(new_identifier[:-1], {})
        self._backend.rename_table(identifier, new_identifier)
        for companion in staged:  # no checkpoint names a quarantine's companion, so it is found by its name alone
            name = companion_name(replace(state, identifier=new_identifier), STAGED)
            self._backend.rename_table(companion.identifier, name)
        for suffix, log in logs.items():
            self.rename_table(log.identifier, log_name(new_identifier, suffix))
        leases.follow_rename(self._backend, state, dotted(new_identifier))
        return self.table(new_identifier)

    def drop_table(self, name: Name, *, purge: bool = False) -> None:
        """Its companion tables, quarantine and list of files go too, and the leases of its writers end.

        With `purge`, every file that its metadata leads to goes.
        """
        identifier, state = parse_identifier(name), None
        with contextlib.suppress(*() if purge else (IcebergError,)):  # a table that cannot be read can be dropped
            state = self._backend.load_table(identifier)
        if purge and state:
            require_gc(state, "purging")
        files = every_file(state, missing_ok=True) if purge and state else []
        companions = _companions_to_drop(Handle(self._backend, identifier), state) if state else []
        if not purge:
            self._backend.drop_table(identifier)
        elif self._backend.drop_for_purge(identifier) and state and not _may_delete(state, files[0]):
            files = []
        if state:
            leases.end_leases(self._backend, state)
            state.storage.delete_all(files)
        for companion in companions:  # last, since a table that outlived its companion would merge wrongly
            with contextlib.suppress(NoSuchTable):
                self.drop_table(companion.identifier, purge=purge)

    def transaction(
        self,
        *,
        run: Run | None = None,
        branch: str = MAIN,
        on_rerun: str = "skip",
        consumed: Consumed = None,
        audit: Audit | Mapping[str, Audit] = None,
    ) -> CatalogTransaction:
        """Changes to several tables as one commit. SQL catalogs can do that, and REST servers that offer it.

        `audit` checks every table, or is a dict by table name. No table is published unless all checks pass.
        """
        return CatalogTransaction(self._backend, run, branch, on_rerun, consumed, audit)

    def sql(self, text: str, parameters: Mapping[str, Any] | None = None) -> Rows:
        """The rows of one query in DuckDB's SQL, which names tables as namespace.table and parameters as `$name`.

        Each table is pinned to its current snapshot now, and the query runs whenever the rows are read.
        """
        from ..sql.running import run_query  # only here, since Arrow's datasets are slow to import

        statement = parse_query(text)
        return run_query(statement, pin_tables(self._backend, statement.tables), parameters)

    def refresh(
        self,
        name: Name,
        query: str,
        *,
        on: str | Sequence[str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        run: Run | None = None,
        branch: str = MAIN,
        audit: Audit = None,
        full_refresh: bool = False,
        dry_run: bool = False,
    ) -> RefreshResult:
        """Make the table equal to the query's result, at a cost that follows what has changed in its sources.

        The first call creates the table. `on` names the columns that tell the result's rows apart, for a query whose
        GROUP BY does not. A dry run reads no rows, and reports the strategy that a refresh would begin with.
        """
        from ..sql.refresh import Refresh  # only here, as for `sql`
        from .refreshing import refresh_table

        asked, table = Refresh(parse_query(query), parameters, Rules.of(on).on), self.table(name)
        create = partial(self.create_table, name, properties={MADE: True}, exist_ok=True)
        handle = table._handle if dry_run else table._writable
        return refresh_table(handle, asked, create, run, branch, audit, full_refresh=full_refresh, dry_run=dry_run)

    def create_namespace(self, namespace: Name, properties: Mapping[str, Any] | None = None) -> None:
        """Does nothing if it exists."""
        self._backend.ensure_namespace(parse_identifier(namespace, least=1), as_properties(properties))

    def list_namespaces(self, parent: Name | None = None) -> list[str]:
        inside = () if parent is None else parse_identifier(parent, least=1)
        return sorted(map(dotted, self._backend.list_namespaces(inside)))

    def drop_namespace(self, namespace: Name) -> None:
        self._backend.drop_namespace(parse_identifier(namespace, least=1))

    def maintain(
        self,
        namespace: Name,
        policy: MaintenancePolicy | None = None,
        *,
        executor: Executor | None = None,
        dry_run: bool = False,
        run: Run | None = None,
        progress: Progress | None = None,
    ) -> list[MaintenanceReport]:
        """Maintain every table in and below a namespace. A table that fails has the cause in its report's `error`."""
        reports = []
        for inside in self._below(parse_identifier(namespace, least=1)):
            for table in map(self.table, self._backend.list_tables(inside)):
                try:
                    reports.append(
                        table.maintain(policy, executor=executor, dry_run=dry_run, run=run, progress=progress)
                    )
                except Exception as error:
                    pass_on_if_interrupt(error)
                    cause = redact(error if isinstance(error, IcebergError) else repr(error), self._backend.properties)
                    logger.error("Maintenance of %s failed: %s", table.name, cause)
                    reports.append(MaintenanceReport(table.name, error=cause))
        return reports

    def erase(
        self,
        namespace: Name,
        where: str | Expression,
        *,
        force: bool = False,
        dry_run: bool = False,
        run: Run | None = None,
    ) -> list[ErasureResult]:
        """`Table.erase` for every table in and below a namespace. One that lacks a column of the filter is `skipped`.

        All tables are checked first, so a refusal changes none.
        """
        if not dry_run:
            require_writable(self._backend)
        below = self._below(parse_identifier(namespace, least=1))
        handles = [
            Handle(self._backend, name) for inside in below for name in sorted(self._backend.list_tables(inside))
        ]
        return erase_tables(
            handles, where, Erasing(force, dry_run, run, partial(leases.committed_positions, self._backend))
        )

    def _below(self, namespace: Identifier) -> Iterator[Identifier]:
        yield namespace
        for child in self._backend.list_namespaces(namespace):
            yield from self._below(child)
