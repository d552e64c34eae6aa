"""Tables that are declared in SQL: the operator, a folder of queries, and a schedule on their sources."""

from __future__ import annotations

import functools
import inspect
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InvalidArgument
from ..wording import in_the_words_of
from . import mapped
from .announcements import TableAddress
from .assets import iceberg_asset
from .base import MAIN, CommitOperator, TableOperator, as_flag, as_names, spelled
from .compat import AIRFLOW_3, Asset
from .connections import DEFAULT_CONN_ID, iceberg_catalog
from .lineage import query_lineage
from .runs import map_index_of

if TYPE_CHECKING:
    from ..api.transaction import Audit
    from ..sql.query_files import TextOrPath


class IcebergSQLOperator(CommitOperator):
    """Keep a table equal to a query over other Iceberg tables, as `Catalog.refresh` does. It needs the `sql` extra.

    The tables that it reads are the task's inlets, and its own is an outlet. If no row changes, the task succeeds
    without an asset event. A retry or a clear just refreshes again.

    Args:
        table: The table, as "namespace.table".
        sql: The query, or a `.sql` file beside the DAG file or in `template_searchpath`. It is not templated.
        on: The columns that identify a row of the result. By default, those of the `group by`.
        parameters: The value of each `$name` in the query. They are templated.
        full_refresh: Compute everything, and overwrite the table.
        branch: The branch to write to. A new one starts from main.
        source_branch: Read this branch of each source that has it.
        audit: Checks that each get a `Scan` of the staged table. If one fails, nothing is published.
        partition_by: The partitioning of a new table, such as `["day(at)"]`.
        sort_by: The sort order of a new table.
        table_properties: The properties of a new table.
        alter_table: Also apply those three to an existing table that differs.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.

    Example:
        >>> from iceberg_orchestrate.airflow import IcebergSQLOperator
        >>> query = "select region, sum(amount) as total from shop.orders group by region"
        >>> revenue = IcebergSQLOperator(task_id="revenue", table="shop.revenue", sql=query)
    """

    template_fields: Sequence[str] = (
        *TableOperator.template_fields,
        *("parameters", "branch", "source_branch", "full_refresh", "table_properties"),
    )
    shallow_copy_attrs: Sequence[str] = ("audit",)

    def __init__(
        self,
        *,
        sql: TextOrPath,
        on: str | Sequence[str] | None = None,
        parameters: Mapping[str, Any] | None = None,
        full_refresh: bool | str = False,
        branch: str = MAIN,
        source_branch: str = MAIN,
        audit: Audit = None,
        partition_by: str | Sequence[str] | None = None,
        sort_by: str | Sequence[str] | None = None,
        table_properties: Mapping[str, Any] | None = None,
        alter_table: bool = False,
        **kwargs: Any,
    ) -> None:
        from ..sql.lineage import table_names
        from ..sql.query_files import text_of

        super().__init__(**kwargs)
        dag: Any = self.get_dag()
        self.sql = text_of(sql, [Path(dag.fileloc).parent, *(dag.template_searchpath or ())] if dag else ["."])
        self.on, self.parameters, self.full_refresh = on, parameters, full_refresh
        self.branch, self.source_branch, self.audit = branch, source_branch, audit
        self.partition_by, self.sort_by = partition_by, sort_by
        self.table_properties, self.alter_table = table_properties, alter_table
        self.inlets = self._with_assets(self.inlets, table_names(self.sql), source_branch)
        self.outlets = self._with_assets(self.outlets, [self.table], branch)

    def _with_assets(self, given: Sequence[Any], tables: Sequence[str], branch: str) -> list[Any]:
        """One that is given stays as it is, with its watcher's settings. A template names no asset."""
        addresses = (TableAddress(self.iceberg_conn_id, table, branch) for table in tables)
        fixed = (
            to
            for to in addresses
            if all(isinstance(part, str) and "{" not in part for part in (to.conn_id, to.table, to.branch))
        )
        return [*given, *(_asset(to) for to in fixed if not to.is_among(given))]

    def execute(self, context: Any) -> dict[str, Any]:
        from ..sql.statement import parse_query
        from ..steps.options import output_from
        from ..steps.queries import has_changed_rows, query_feed
        from ..steps.step import Step

        if map_index_of(context) >= 0:
            problem = "makes the same table, so only the last would remain. Give each its own table=."
            mapped.require_own_share(self, ("table", "branch"), problem)
        with in_the_words_of(spelled):
            to = output_from(
                iceberg_catalog(self.iceberg_conn_id),
                self.table,
                run=self._writing_run(context, [self.table], self.branch),
                branch=self.branch,
                audit=self.audit,
                partition_by=self.partition_by,
                sort_by=self.sort_by,
                table_properties=self.table_properties,
                alter_table=as_flag("alter_table", self.alter_table),
            )
            feed = query_feed(to, parse_query(self.sql), self.parameters, as_names(self.on), self.source_branch)
            results = Step(lambda: [to], full_refresh=as_flag("full_refresh", self.full_refresh)).commit([(to, feed)])
        if not has_changed_rows(to, results[0]):
            # Airflow fires the outlets that this try's copy of the task has at its end. To skip the task instead
            # would also skip those after it, whose other sources may have changed.
            self.outlets = []
            return self._report(context, results) | {"changed": False}
        return self._report(context, results)

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        """The tables that it read and wrote, its query, and where each column comes from."""
        return query_lineage(self.iceberg_conn_id, self._results, self.sql)


def sql_tasks(
    folder: TextOrPath,
    *,
    namespace: str | None = None,
    per_table: Mapping[str, Mapping[str, Any]] | None = None,
    **arguments: Any,
) -> dict[str, IcebergSQLOperator]:
    """One `IcebergSQLOperator` for each `.sql` file in and below a folder, each after those whose tables it reads.

    Call it inside a DAG. `shop/revenue.sql` makes the table `shop.revenue`, which is also its task's id.

    Args:
        folder: The folder of queries. A relative path starts at the calling file.
        namespace: Put all tables in this namespace.
        per_table: Further arguments of the operator for single tables, by table name.
        **arguments: Arguments of the operator for all of them.

    Returns:
        The tasks, by table name.

    Raises:
        ConfigurationError: The queries form a cycle.
    """
    from ..sql.query_files import read_folder, with_options

    tasks: dict[str, IcebergSQLOperator] = {}
    for file, own in with_options(read_folder(_callers_folder() / folder, namespace), arguments, per_table):
        task = IcebergSQLOperator(table=file.table, sql=file.path, **{"task_id": file.table, **own})
        for source in (tasks[table] for table in file.reads if table in tasks):
            if source.branch not in (MAIN, task.source_branch):
                raise InvalidArgument(
                    f"{source.table} is written to the branch {source.branch!r}, where {file.table} would not read "
                    "it. Give that branch as source_branch= too."
                )
            source >> task
        tasks[file.table] = task
    return tasks


def sql_schedule(sql: TextOrPath, *, namespace: str | None = None, iceberg_conn_id: str = DEFAULT_CONN_ID) -> Any:
    """A schedule that starts a DAG whenever rows change in any table that some queries read.

    Args:
        sql: A query, a `.sql` file, or a folder of them. The tables that a folder makes itself do not count.
        namespace: The `namespace` that `sql_tasks` gets for the same folder.
        iceberg_conn_id: The Airflow connection of the catalog.

    Raises:
        InvalidArgument: The queries read no table.

    Example:
        >>> from airflow.sdk import DAG
        >>> from iceberg_orchestrate.airflow import sql_schedule
        >>> dag = DAG("count_orders", schedule=sql_schedule("select count(*) as orders from shop.orders"))
    """
    from ..sql.lineage import table_names
    from ..sql.query_files import read_folder, text_of

    beside = _callers_folder()
    if os.path.isdir(folder := os.path.join(beside, sql)):
        files = read_folder(folder, namespace)
        tables = sorted({table for file in files for table in file.reads} - {file.table for file in files})
    else:
        tables = list(table_names(text_of(sql, [beside])))
    if not tables:
        raise InvalidArgument(f"{sql!r:.80} reads no table that could start the DAG. Give it another schedule.")
    # SQL ignores the case of a name and an asset does not, and no catalog is asked while a DAG file is parsed.
    spellings = dict.fromkeys([*tables, *map(str.lower, tables)])
    return functools.reduce(operator.or_, (_asset(TableAddress(iceberg_conn_id, name, MAIN)) for name in spellings))


def _asset(to: TableAddress) -> Asset:
    return iceberg_asset(to.table, branch=to.branch, iceberg_conn_id=to.conn_id, watch=AIRFLOW_3)


def _callers_folder() -> Path:
    """Airflow parses a DAG file from any working directory."""
    return Path(inspect.stack(context=0)[2].filename).parent
