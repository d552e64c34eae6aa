"""Assets that are declared in SQL."""

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg

from ..errors import ConfigurationError, IcebergError, InvalidArgument, require_choice
from ..spec.metadata import MAIN
from ..spec.partitioning import as_list
from ..sql.lineage import column_sources, table_names
from ..sql.query_files import TextOrPath, read_folder, text_of, with_options
from ..sql.statement import Statement, parse_query
from ..sql.tables import identifier_of, pin_tables
from ..steps.output import Output
from ..steps.slices import Windows
from ..wording import in_the_words_of
from . import keys, settings
from .internals import Execution, OtherAsset
from .partitions import partitions_of
from .resources import TableStore
from .sources import identifier
from .steps import output_of


def sql_asset(
    name: str | Sequence[str] | dg.AssetKey,
    query: TextOrPath,
    *,
    on: str | Sequence[str] | None = None,
    parameters: Mapping[str, Any] | None = None,
    sources: Mapping[str, Any] | None = None,
    **options: Any,
) -> dg.AssetsDefinition:
    """An asset whose table is kept equal to a query, as by `Catalog.refresh`. It needs the `sql` extra.

    It depends on the tables that the query reads. `shop.orders` is taken to be the asset `orders`, or `shop/orders` if
    this asset's key has a prefix. With time partitions, the query can use `$start`, `$end`, `$start_date` and
    `$end_date`.

    Args:
        name: The asset's key, or "namespace.table".
        query: The SQL, or the path of a `.sql` file.
        on: The columns that identify a row of the result. By default, those of the `group by`.
        parameters: The value of each `$name` in the query.
        sources: The asset behind each table for which that guess is wrong, by the table's name.
        **options: Arguments of `@dagster.asset`, such as `metadata` or `partitions_def`.

    Raises:
        InvalidArgument: The query does not parse, or the partitions are not by time, or go with `on`.

    Example:
        >>> from iceberg_orchestrate.dagster import sql_asset
        >>> revenue = sql_asset("revenue", "select region, sum(amount) as total from shop.orders group by region")
    """
    text = text_of(query)
    statement, metadata = parse_query(text), dict(options.pop("metadata", None) or {})
    if isinstance(name, str) and "." in name:
        metadata.setdefault("schema", name.rpartition(".")[0])
        name = name.split(".")
    key = dg.AssetKey.from_coercible(name).with_prefix(options.pop("key_prefix", None) or [])
    if (partitions := options.get("partitions_def")) is not None:
        if not isinstance(partitions, dg.TimeWindowPartitionsDefinition):
            raise InvalidArgument("An asset in SQL can only be partitioned by time. Give time partitions, or none.")
        if on:
            raise InvalidArgument("A partitioned run replaces all its rows, so on= would have no effect. Drop it.")
    deps = _dependencies(key, table_names(text), sources or {})
    # One in `deps` takes the place of ours, since it may have a partition mapping.
    upstream = {dep.asset_key: dep for dep in (*deps.values(), *map(_as_dep, options.pop("deps", None) or ()))}
    version = repr((statement.text.strip(), sorted((parameters or {}).items()), as_list(on)))
    defaults: dict[str, Any] = {
        "description": f"```sql\n{text.strip()}\n```",
        "kinds": {"iceberg", "duckdb"},
        "code_version": hashlib.sha256(version.encode()).hexdigest()[:16],
        "automation_condition": _when_rows_changed(),
    }

    def refresh(context: dg.AssetExecutionContext) -> dg.Output[Any]:
        from ..steps.queries import query_feed, uses_window  # only here, since Arrow's datasets are slow to import

        execution = Execution.behind(context)
        if not (outputs := execution.outputs()):
            raise ConfigurationError(
                f"The IO manager of {key.to_user_string()} is not an IcebergIOManager. Name one with io_manager_key=."
            )
        ((manager, output),) = outputs
        with in_the_words_of(keys.spelled, context.log.warning):
            to = output_of(manager, output, {})
            home_branch = to.branch if to.is_draft else MAIN
            wired = set(context.assets_def.dependency_keys)  # a loader may have given all keys a prefix since
            others = _assets_of({*deps}, execution, manager, context.asset_key)
            _require_wired(others, context.asset_key, wired, {*map(str.lower, sources or ())}, home_branch)
            if to.slices and not uses_window(statement):
                _warn_of_other_partitions(context, others)
            feed = query_feed(to, statement, parameters, as_list(on), home_branch, _windows(output))
            for source, missing in execution.missing_upstream_partitions().items() if to.slices else ():
                context.log.warning(
                    f"{len(missing)} partition(s) of {source.to_user_string()}, such as {missing[0]}, were never "
                    "materialized, so this run's rows may be incomplete. Materialize them, and then this again."
                )
            return dg.Output(feed, metadata=_column_lineage(to, statement, deps, wired))

    return dg.asset(refresh, key=key, deps=list(upstream.values()), metadata=metadata, **defaults | options)


def sql_assets(
    folder: TextOrPath,
    *,
    namespace: str | None = None,
    sources: Mapping[str, Any] | None = None,
    per_table: Mapping[str, Mapping[str, Any]] | None = None,
    **options: Any,
) -> list[dg.AssetsDefinition]:
    """One `sql_asset` for each `.sql` file in and below a folder.

    `shop/revenue.sql` is the table `shop.revenue` and the asset `shop/revenue`.

    Args:
        folder: The folder of queries.
        namespace: Put all tables in this namespace. The asset is then just `revenue`.
        sources: The asset behind a table that the queries read, by the table's name, as for `sql_asset`.
        per_table: Further arguments of `sql_asset` for single tables, by table name.
        **options: Arguments of `sql_asset` for all of them.

    Raises:
        ConfigurationError: The queries form a cycle.
    """
    files, assets = read_folder(folder, namespace), []
    known = _by_table(sources or {}, [table for file in files for table in file.reads])
    for file, own in with_options(files, options, per_table):
        schema, _, name = file.table.rpartition(".")
        own["metadata"] = {"schema": schema, **(options.get("metadata") or {}), **(own.get("metadata") or {})}
        own["sources"] = {t: known[t.lower()] for t in file.reads if t.lower() in known} | own.get("sources", {})
        assets.append(sql_asset([name] if namespace else [identifier(schema), name], file.path, **own))
        known[file.table.lower()] = assets[-1]
    return assets


def _by_table(sources: Mapping[str, Any], tables: Sequence[str]) -> dict[str, Any]:
    for table in sources:
        require_choice("table in sources", table.lower(), sorted({name.lower() for name in tables}))
    return {table.lower(): asset for table, asset in sources.items()}


def _dependencies(own: dg.AssetKey, tables: Sequence[str], sources: Mapping[str, Any]) -> dict[str, dg.AssetDep]:
    """By each table's name in lower case. The IO manager is not known yet, so keys are taken to be like `own`."""
    given, paths = _by_table(sources, tables), [list(map(identifier, table.split("."))) for table in tables]
    names = [own.path[-1], *(path[-1] for path in paths)]
    return {
        table.lower(): _as_dep(
            given.get(table.lower(), path[-1:] if len(own.path) == 1 and names.count(path[-1]) == 1 else path)
        )
        for table, path in zip(tables, paths, strict=True)
    }


def _as_dep(asset: Any) -> dg.AssetDep:
    return asset if isinstance(asset, dg.AssetDep) else dg.AssetDep(asset)


def _assets_of(
    tables: set[str], execution: Execution, manager: TableStore, own: dg.AssetKey
) -> list[tuple[str, OtherAsset]]:
    """The assets that write or stand for one of the tables, each with that table's name."""
    found = []
    for other in (other for other in execution.other_assets(own) if other.is_declared and other.has_same_manager):
        with contextlib.suppress(IcebergError):
            found.append(
                (settings.table_name(list(other.key.path), settings.plain(other.metadata), manager.namespace), other)
            )
    return [(table, other) for table, other in found if table.lower() in tables]


def _require_wired(
    others: Sequence[tuple[str, OtherAsset]], own: dg.AssetKey, deps: set[dg.AssetKey], chosen: set[str], branch: str
) -> None:
    """Otherwise the query could run before its source is written, and would not run again after that.

    Every writer counts. Of the assets that only stand for a table, one is enough, or the user's `chosen` one.
    """
    followed = chosen | {table.lower() for table, other in others if other.key in deps}
    for table, other in others:
        if not other.is_written and table.lower() in followed:
            continue
        metadata, label = settings.plain(other.metadata), other.key.to_user_string()
        if other.key not in deps:
            raise ConfigurationError(
                f"The query reads {table}, which the asset {label} {'writes' if other.is_written else 'stands for'}, "
                f"but {own.to_user_string()} does not depend on that. Give "
                f"sources={{{table!r}: {list(other.key.path)}}}, and any further writer in deps=."
            )
        if branch == MAIN and (written := metadata.get("branch") or MAIN) != MAIN:
            raise ConfigurationError(
                f"The asset {label} writes to the branch {written!r} of {table}, and the query reads main. Choose the "
                "branch for all assets, with IcebergCatalogResource(branch=...)."
            )


def _warn_of_other_partitions(context: dg.AssetExecutionContext, others: Sequence[tuple[str, OtherAsset]]) -> None:
    for table, other in others:
        if other.is_partitioned and context.assets_def.get_partition_mapping(other.key) is None:
            context.log.warning(
                f"The query reads all of {table}, but a change there runs only the partition of the same time again. "
                "Filter by $start and $end. If rows also come from other partitions, as a running total's do, drop "
                "partitions_def, or give the source as an AssetDep with a partition_mapping."
            )


def _windows(context: dg.OutputContext) -> list[Windows]:
    partitioning, owned = partitions_of(context, settings.plain(context.definition_metadata)) or (None, [])
    parts = [partitioning.dimensions[0].part([key]) for key in owned] if partitioning else []
    return [part for part in parts if isinstance(part, Windows)]


def _column_lineage(
    to: Output, statement: Statement, deps: Mapping[str, dg.AssetDep], wired: set[dg.AssetKey]
) -> dict[str, Any]:
    def key_of(table: str) -> dg.AssetKey:
        declared = deps[table].asset_key
        alike = (key for key in wired if key.path[-len(declared.path) :] == declared.path)
        return min(alike, key=lambda key: len(key.path), default=declared)

    pinned = pin_tables(to.handle.backend, statement.tables)
    columns = {".".join(identifier_of(name)).lower(): scan.schema.names for name, scan in pinned.items()}
    found = {
        name: [dg.TableColumnDep(key_of(table), column) for table, column in sources]
        for name, sources in column_sources(statement.text, columns).items()
    }
    return {"dagster/column_lineage": dg.TableColumnLineage(found)} if found else {}


def _when_rows_changed() -> dg.AutomationCondition[Any]:
    """Unlike `eager`, it goes by data versions, which follow the rows, and it also mends earlier partitions."""
    when = dg.AutomationCondition
    is_new = when.in_latest_time_window() & when.newly_missing()
    # A table must not hold some partitions of one query and some of another.
    is_outdated = when.code_version_changed() & (when.in_latest_time_window() | ~when.missing())
    is_due = is_new | is_outdated | when.any_deps_match(when.data_version_changed())
    # A change that comes just after a request may be too late for that run, so the request does not settle it.
    is_waiting = is_due.since(when.newly_requested() & ~is_due)
    # A table that others write is missing to Dagster for good.
    lacks_source = when.any_deps_missing().allow(dg.AssetSelection.all().materializable())
    is_busy = when.any_deps_in_progress() | when.any_deps_match(when.will_be_requested()) | when.in_progress()
    return (is_waiting & ~lacks_source & ~is_busy).with_label("source rows changed")
