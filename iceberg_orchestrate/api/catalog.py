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
from ..run import FormatVersion, OnRerun, Run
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
from .table import Table
from .transaction import Audit, CatalogTransaction
from .writes import Consumed

logger = logging.getLogger("iceberg_orchestrate")

Name = str | Sequence[str]

_NEW_TABLE_PROPERTIES = {
    "write.parquet.compression-codec": "zstd",
    "write.metadata.delete-after-commit.enabled": "true",  # or the metadata folder grows by a file with every commit
}


def load_catalog(name: str | None = None, **properties: Any) -> Catalog:
    """Open a catalog.

    Its properties come from `.pyiceberg.yaml`, from `PYICEBERG_CATALOG__*` variables and from the arguments. If the
    default catalog is configured nowhere, it is a local one: SQLite and a folder under `$ICEBERG_ORCHESTRATE_HOME`.

    Args:
        name: The catalog's name in the configuration. By default, the default catalog.
        **properties: PyIceberg's catalog properties, such as `type`, `uri` and `warehouse`.

    Raises:
        ConfigurationError: No catalog of that name is configured, or a property is missing or wrong.
        MissingExtra: This kind of catalog needs a package that is not installed.

    Example:
        >>> from iceberg_orchestrate import load_catalog
        >>> load_catalog().list_tables()
        ['shop.orders']
    """
    return Catalog(open_backend(name, properties))


def open_table(location: str | os.PathLike[str], **properties: Any) -> Table:
    """Open a table without a catalog. It is read-only, and stays at the version that was opened.

    Args:
        location: A metadata file, or a table's folder that has a `version-hint.text`.
        **properties: Storage properties, such as `s3.endpoint`.

    Raises:
        NoSuchTable: There is no table at that location.

    Example:
        >>> from iceberg_orchestrate import open_table
        >>> open_table(orders.metadata_location).scan().count()
        2
    """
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
        logger.warning(
            "Any tables kept beside %s (__state_*, __files, __quarantine) could not be listed, and are not dropped: %s",
            owner.name,
            error,
        )
        return []


class Catalog:
    """An Iceberg catalog: its namespaces and tables. Get one from `load_catalog`.

    A table's name is "namespace.table", or a tuple of the parts. A catalog can be pickled, and shared by threads. Any
    call raises `CatalogError` if the catalog cannot be reached, or refuses the request.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __repr__(self) -> str:
        return f"Catalog({self.name!r})"

    @property
    def name(self) -> str:
        """The catalog's name."""
        return self._backend.name

    def create_table(
        self,
        name: Name,
        schema: Declaration,
        partition_by: Sequence[str] | None = None,
        sort_by: Sequence[str] | None = None,
        properties: Mapping[str, Any] | None = None,
        format_version: FormatVersion = 2,
        *,
        location: str | None = None,
        exist_ok: bool = False,
    ) -> Table:
        """Create an empty table, and its namespace if that is missing.

        Args:
            name: The table, as "namespace.table".
            schema: A `pyarrow.Schema`, or a list of dicts with `name`, `type` and optionally `required`, `key` and
                `doc`.
            partition_by: Columns or transforms, such as `["day(at)", "bucket(16, id)"]`.
            sort_by: The order of the rows in each file, such as `["region", "at desc"]`.
            properties: Iceberg table properties.
            format_version: The Iceberg format version: 1, 2 or 3.
            location: The table's folder. By default the catalog chooses it.
            exist_ok: Return an existing table as it is, also one that another process creates at the same time.

        Raises:
            AlreadyExists: The table exists, and `exist_ok` is false.
            UnknownColumn: `partition_by` or `sort_by` names a column that is not in the schema.
            UnsupportedFeature: The format version is unknown, or does not have one of the types.

        Example:
            >>> columns = [{"name": "id", "type": "long", "key": True}, {"name": "at", "type": "timestamptz"}]
            >>> catalog.create_table("shop.visits", columns, partition_by=["day(at)"])
            Table('shop.visits')
        """
        identifier = parse_identifier(name)
        if exist_ok and self.table_exists(identifier):
            return self.table(identifier)
        table = new_table(schema, partition_by, sort_by, properties, format_version, location)
        self._backend.ensure_namespace(identifier[:-1], {})
        with contextlib.suppress(AlreadyExists) if exist_ok else contextlib.nullcontext():
            self._backend.create_table(identifier, table)
        return self.table(identifier)

    def load_table(self, name: Name) -> Table:
        """Get a table, and check that it exists.

        Args:
            name: The table, as "namespace.table".

        Raises:
            NoSuchTable: The catalog has no such table.
        """
        table = self.table(name)
        table._handle.load()
        return table

    def table(self, name: Name) -> Table:
        """Get a table without asking the catalog. It need not exist yet, which suits a watcher.

        Args:
            name: The table, as "namespace.table".
        """
        return Table(Handle(self._backend, parse_identifier(name)))

    def table_exists(self, name: Name) -> bool:
        """Whether the catalog has this table.

        Args:
            name: The table, as "namespace.table".
        """
        try:
            self.load_table(name)
        except NoSuchTable:
            return False
        return True

    def list_tables(self, namespace: Name | None = None, *, recursive: bool = False) -> list[str]:
        """The full names of tables, sorted.

        Args:
            namespace: The namespace to list. By default, all of them.
            recursive: Also list the namespaces below it.

        Raises:
            NoSuchNamespace: The catalog has no such namespace.
        """
        top = () if namespace is None else parse_identifier(namespace, least=1)
        namespaces = self._below(top) if recursive or not top else [top]
        return sorted(dotted(table) for inside in namespaces if inside for table in self._backend.list_tables(inside))

    def register_table(self, name: Name, metadata_location: str | os.PathLike[str]) -> Table:
        """Add an existing Iceberg table to this catalog, without copying it. No other catalog may go on writing to it.

        Args:
            name: The table, as "namespace.table".
            metadata_location: The table's current `.metadata.json` file.

        Raises:
            AlreadyExists: The name is taken, or this catalog already has the table under another name.
        """
        identifier, location = parse_identifier(name), absolute_location(metadata_location)
        tables = (table for inside in self._below(()) if inside for table in self._backend.list_tables(inside))
        require_unregistered(self._backend, location, (table for table in tables if table != identifier))
        self._backend.ensure_namespace(identifier[:-1], {})
        self._backend.register_table(identifier, location)
        return self.table(identifier)

    def rename_table(self, name: Name, new_name: Name) -> Table:
        """Rename a table. Its files stay where they are.

        Its `__quarantine` and `__files` tables are renamed with it, and consumers that write to it keep their leases.

        Args:
            name: The table, as "namespace.table".
            new_name: Its new name. The namespace is created if it is missing.

        Raises:
            NoSuchTable: The catalog has no such table.
            AlreadyExists: The new name is taken.
        """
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
        """Remove a table from the catalog.

        The tables that this library keeps beside it are dropped too, and consumers that wrote to it lose their leases.

        Args:
            name: The table, as "namespace.table".
            purge: Also delete its data and metadata files. There is no way back.

        Raises:
            NoSuchTable: The catalog has no such table.
            UnsafeOperation: `purge` is true, and the table has `gc.enabled=false`.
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
        on_rerun: OnRerun = "skip",
        consumed: Consumed = None,
        audit: Audit | Mapping[str, Audit] = None,
    ) -> CatalogTransaction:
        """Change several tables in one commit: all of them change, or none does. Use it in a `with` block.

        Args:
            run: Identifies the write, so that a retry with the same `Run` is skipped.
            branch: The branch to write to. A new one starts from main.
            on_rerun: What a re-run (the same `Run` in another `generation`) does: "skip", "append" or "error".
            consumed: Consumer batches or checkpoints whose position is committed together with the rows.
            audit: Checks for every table, or a dict of them by table name. Nothing is published unless all pass.

        Raises:
            UnsupportedFeature: The catalog cannot do that. SQL catalogs can, and REST servers that offer it.

        Example:
            >>> archive = catalog.create_table("shop.archive", orders.schema)
            >>> with catalog.transaction() as change:
            ...     change.table("shop.archive").append(orders.scan("id = 1"))
            ...     change.table("shop.orders").delete("id = 1")
            >>> archive.scan().count(), orders.scan().count()
            (1, 1)
        """
        return CatalogTransaction(self._backend, run, branch, on_rerun, consumed, audit)

    def sql(self, text: str, parameters: Mapping[str, Any] | None = None) -> Rows:
        """Query tables in DuckDB's SQL. It needs the `sql` extra.

        Each table is pinned to its current snapshot now, and the query runs whenever the result is read.

        Args:
            text: One `select`, which names tables as `namespace.table` and parameters as `$name`.
            parameters: The value of each parameter.

        Raises:
            NoSuchTable: The query names a table that the catalog lacks.
            UnknownColumn: It names a column that its tables lack.
            InvalidArgument: It cannot run, or a parameter has no value.

        Example:
            >>> catalog.sql("select id from shop.orders where amount > $least", {"least": 20}).to_arrow().to_pylist()
            [{'id': 1}]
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
        """Make a table equal to a query's result, computing only what has changed in its sources where possible.

        The first call creates the table. It needs the `sql` extra.

        Args:
            name: The table, as "namespace.table".
            query: A query as for `sql`. Its tables are read from main.
            on: The columns that identify a row of the result. By default, those of the `group by`.
            parameters: The value of each `$name` in the query.
            run: Recorded in the snapshot. A retry just refreshes again.
            branch: The branch to write to. A new one starts from main.
            audit: Checks that each get a `Scan` of the staged table. If one fails, nothing is published.
            full_refresh: Compute everything, and overwrite the table.
            dry_run: Read no rows, and only report the strategy that a refresh would begin with.

        Raises:
            NoSuchTable: The query names a table that the catalog lacks.
            InvalidArgument: The query cannot run, or a parameter has no value.
            InvalidRows: Two rows of the result have the same values in `on`.

        Example:
            >>> query = "select region, sum(amount) as total from shop.orders group by region"
            >>> catalog.refresh("shop.revenue", query).strategy
            'full'
            >>> _ = orders.append([{"id": 3, "region": "north", "amount": 5}])
            >>> catalog.refresh("shop.revenue", query).strategy
            'incremental'
        """
        from ..sql.refresh import Refresh  # only here, as for `sql`
        from .refreshing import refresh_table

        asked, table = Refresh(parse_query(query), parameters, Rules.of(on).on), self.table(name)
        create = partial(self.create_table, name, properties={MADE: True}, exist_ok=True)
        handle = table._handle if dry_run else table._writable
        return refresh_table(handle, asked, create, run, branch, audit, full_refresh=full_refresh, dry_run=dry_run)

    def create_namespace(self, namespace: Name, properties: Mapping[str, Any] | None = None) -> None:
        """Create a namespace. It does nothing if the namespace exists.

        Args:
            namespace: Its name, with dots between the levels of a nested one.
            properties: Its properties.
        """
        self._backend.ensure_namespace(parse_identifier(namespace, least=1), as_properties(properties))

    def list_namespaces(self, parent: Name | None = None) -> list[str]:
        """The full names of the namespaces at one level, sorted.

        Args:
            parent: The namespace to look in. By default, the top level.
        """
        inside = () if parent is None else parse_identifier(parent, least=1)
        return sorted(map(dotted, self._backend.list_namespaces(inside)))

    def drop_namespace(self, namespace: Name) -> None:
        """Remove an empty namespace.

        Args:
            namespace: Its name.

        Raises:
            NoSuchNamespace: The catalog has no such namespace.
            NamespaceNotEmpty: It still holds tables.
        """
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
        """Run `Table.maintain` on every table in and below a namespace.

        Args:
            namespace: The namespace.
            policy: Thresholds and retention. By default, `MaintenancePolicy()`.
            executor: Runs the compaction elsewhere, such as `ray.ray_executor`. By default it runs in this process.
            dry_run: Report what would be done, and change nothing.
            run: Recorded in the snapshots that are made.
            progress: A function that is called with `(stage, done, total)`.

        Returns:
            A report for each table. One that fails stops no other, and has the cause in its report's `error`.
        """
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
        """Run `Table.erase` on every table in and below a namespace. There is no way back.

        Args:
            namespace: The namespace.
            where: A filter for the rows to erase.
            force: Go on although a tag, a lagging consumer or a Flink job needs a snapshot that has the rows.
            dry_run: Report what would be done, and change nothing.
            run: Recorded in the snapshots that are made.

        Returns:
            A result for each table. Check `complete` on each. A table that lacks a column of the filter is `skipped`.

        Raises:
            UnsafeOperation: A table refuses, as in `Table.erase`. All are checked first, so none was changed.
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
