"""The operator that writes: from files, a query, a function, or what is new in another table."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..errors import ConsumerGap, InvalidArgument, NoMatchingFiles, require_choice
from ..run import MODES, ON_RERUN, Run
from . import mapped
from .announcements import TableAddress, announcement_label
from .base import MAIN, TableOperator, as_flag, as_names, bound_filter, describe
from .compat import AirflowSkipException
from .connections import iceberg_catalog
from .lineage import TableVersion, operator_lineage
from .runs import data_interval, map_index_of, run_of, tries_of

if TYPE_CHECKING:
    from ..api.catalog import Catalog
    from ..api.table import Audit
    from ..consume.consumer import Batch
    from ..spec.expressions import Expression
    from ..steps.writing import Destination, Written


class IcebergWriteOperator(TableOperator):
    """Write rows to a table as one snapshot, exactly once. docs/airflow.md describes each argument.

    The rows come from `source` (files), `sql` or `python_callable`. With `consumes`, the function gets what is new in
    that table as `batch`. With `time_column`, the run's data interval is replaced.
    """

    template_fields: Sequence[str] = (
        *TableOperator.template_fields,
        *("mode", "branch", "where", "parameters", "write_key", "table_properties"),
        *("source", "read_options", "sql", "sql_conn_id", "sql_parameters", "op_args", "op_kwargs"),
        *("consumes", "consumer", "full_refresh"),
    )
    template_ext: Sequence[str] = (".sql",)
    template_fields_renderers = {"sql": "sql", "where": "sql", "op_args": "py", "op_kwargs": "py"}  # noqa: RUF012
    shallow_copy_attrs: Sequence[str] = ("python_callable", "op_kwargs", "audit")

    def __init__(
        self,
        *,
        source: Any = None,
        read_options: Any = None,
        if_no_files: str = "fail",
        sql: str | None = None,
        sql_conn_id: str | None = None,
        sql_parameters: Mapping[str, Any] | Sequence[Any] | None = None,
        chunk_rows: int = 50_000,
        python_callable: Callable[..., Any] | None = None,
        op_args: Sequence[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        consumes: str | None = None,
        consumer: str | None = None,
        reads: str = "rows",
        max_rows: int | None = None,
        full_refresh: bool | str = False,
        mode: str | None = None,
        time_column: str | None = None,
        where: str | Expression | None = None,
        parameters: Mapping[str, Any] | None = None,
        on: str | Sequence[str] | None = None,
        branch: str = MAIN,
        audit: Audit = None,
        evolve_schema: bool = False,
        timezone: str | None = None,
        on_rerun: str = "skip",
        write_key: str | None = None,
        schema: Any = None,
        partition_by: str | Sequence[str] | None = None,
        sort_by: str | Sequence[str] | None = None,
        table_properties: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source, self.read_options, self.if_no_files = source, read_options, if_no_files
        self.sql, self.sql_conn_id, self.sql_parameters, self.chunk_rows = sql, sql_conn_id, sql_parameters, chunk_rows
        self.python_callable, self.op_args, self.op_kwargs = python_callable, op_args or (), op_kwargs or {}
        self.consumes, self.consumer, self.reads = consumes, consumer, reads
        self.max_rows, self.full_refresh = max_rows, full_refresh
        self.mode, self.time_column, self.where, self.parameters, self.on = mode, time_column, where, parameters, on
        self.branch, self.audit, self.evolve_schema, self.timezone = branch, audit, evolve_schema, timezone
        self.on_rerun, self.write_key = on_rerun, write_key
        self.schema, self.partition_by, self.sort_by = schema, partition_by, sort_by
        self.table_properties = table_properties
        self._lineage: tuple[TableVersion | None, TableVersion | None, dict[str, Any]] = (None, None, {})
        self._check_arguments()

    def _check_arguments(self) -> None:
        """While the DAG is parsed, where a mistake shows at once."""
        origins = [self.source, self.sql, self.consumes if self.python_callable is None else self.python_callable]
        if sum(origin is not None for origin in origins) != 1:
            raise InvalidArgument(f"Task {self.task_id!r} needs exactly one of source, sql and python_callable.")
        if self.python_callable is not None and not callable(self.python_callable):
            raise InvalidArgument(f"python_callable={self.python_callable!r:.60} is not a function. Give one.")
        if self.sql is not None and self.sql_conn_id is None:
            raise InvalidArgument(f"Task {self.task_id!r} has a query and no database. Give sql_conn_id.")
        if not isinstance(self.chunk_rows, int) or self.chunk_rows < 1:
            raise InvalidArgument(f"chunk_rows={self.chunk_rows!r} lets no row through. Give 1 or more.")
        if (self.consumes is None) != (self.consumer is None):
            raise InvalidArgument(
                "consumes= and consumer= go together: the table to follow, and a name to keep the progress under. "
                "That name must outlast the task's, since a new one reads the whole table again."
            )
        if self.consumes is not None and self.time_column:
            raise InvalidArgument("What is new in a table is not a data interval. Drop time_column, or consumes.")
        require_choice("value for if_no_files", self.if_no_files, ("fail", "skip"))
        require_choice("value for on_rerun", self.on_rerun, ON_RERUN)
        if isinstance(self.mode, str) and "{" not in self.mode:
            self._chosen_mode()

    def _chosen_mode(self) -> str:
        if self.mode is None:
            from ..steps.incremental import default_mode

            return "upsert" if self.on else "overwrite" if self.time_column else default_mode([self.reads])
        require_choice("write mode", self.mode, MODES)
        if self.time_column and self.mode == "append":
            raise InvalidArgument(
                "time_column replaces the data interval, which an append cannot do. Drop one of them."
            )
        return self.mode

    def execute(self, context: Any) -> dict[str, Any]:
        catalog, destination = iceberg_catalog(self.iceberg_conn_id), self._destination(context)
        run = self._run(context, destination)
        if map_index_of(context) >= 0:
            self._check_mapped(context, catalog, destination, run)
        if self.time_column:
            self.log.info("This run owns the rows with %s from %s until %s.", self.time_column, *data_interval(context))
        read = None
        if self.consumes is None:
            written = self._write_once(context, catalog, destination, run)
        else:
            written, read = self._consume(context, catalog, destination, run)
        outcome = written.to_json()
        self.log.info("%s", describe(outcome))
        made = TableVersion.of(self.iceberg_conn_id, written.table, outcome["snapshot_id"]) if written.table else None
        self._lineage = (read, made, outcome)
        return self._hand_on(context, self.branch, outcome)

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        return operator_lineage(*self._lineage)

    def _destination(self, context: Any) -> Destination:
        from ..steps.slices import Windows
        from ..steps.writing import Destination

        column = self.time_column
        return Destination(
            table=self.table,
            mode=self._chosen_mode(),
            branch=self.branch,
            where=bound_filter(self.where, self.parameters),
            slices=[(Windows(column, (data_interval(context),), timezone=self.timezone),)] if column else (),
            on=as_names(self.on),
            on_rerun=self.on_rerun,
            evolve_schema=self.evolve_schema,
            timezone=self.timezone,
            schema=self.schema() if callable(self.schema) else self.schema,
            partition_by=None if self.partition_by is None else as_names(self.partition_by),
            sort_by=as_names(self.sort_by),
            properties=self.table_properties or {},
        )

    def _run(self, context: Any, destination: Destination) -> Run:
        labels = announcement_label(self._announcers(context))
        if map_index_of(context) >= 0:
            inputs = (self.source, self.sql, self.sql_parameters, self.op_args, self.op_kwargs)
            labels[mapped.INPUT_DIGEST] = mapped.input_digest(*inputs)
        interval = "/".join(moment.isoformat() for moment in data_interval(context)) if self.time_column else None
        run, tries = run_of(context, partition=interval, labels=labels), tries_of(context)
        return replace(
            run,
            key=run.key if self.write_key is None else str(self.write_key),
            generation=tries.generation,
            # Where a clear is meant to append again, what the tries before it did no longer matters.
            first_attempt_at=tries.first_since_clear_at if destination.on_rerun == "append" else tries.first_at,
        )

    def _announcers(self, context: Any) -> dict[TableAddress, tuple[str, int]]:
        """The tasks whose outlets will report this commit, so that watchers do not: this one, and its publishers."""
        from .refs import IcebergPublishOperator

        here = TableAddress(self.iceberg_conn_id, self.table, self.branch)
        found = {here: (self.task_id, map_index_of(context))} if here.is_among(self.outlets) else {}
        for later in self.dag.get_task(self.task_id).get_flat_relatives(upstream=False) if self.branch != MAIN else ():
            if isinstance(later, IcebergPublishOperator) and (there := replace(here, branch=later.into)).is_among(
                later.outlets
            ):
                found.setdefault(there, (later.task_id, -1))
        return found

    def _check_mapped(self, context: Any, catalog: Catalog, destination: Destination, run: Run) -> None:
        from ..steps.reruns import history_of

        is_keyed_by_index = self.write_key is None and self.on_rerun != "append"
        if self.consumes is not None:
            problem = "is the same consumer, so only one would get the rows. Give each its own consumer= or table=."
            mapped.require_own_share(self, ("table", "branch", "consumes", "consumer"), problem)
        elif destination.mode == "overwrite":
            problem = "overwrites the same rows, so only the last would remain. Give each its own where= or table=."
            mapped.require_own_share(self, ("table", "branch", "where", "parameters"), problem)
        elif destination.mode == "append" and is_keyed_by_index and context["dag_run"].clear_number:
            mapped.require_same_input(history_of(catalog, self.table, self.branch), run, self.task_id)

    def _write_once(self, context: Any, catalog: Catalog, destination: Destination, run: Run) -> Written:
        from ..steps.reruns import written_before
        from ..steps.writing import write

        # Asked first, so that a retry neither calls the function nor misses files that have been archived since.
        if earlier := written_before(catalog, destination, run):
            return earlier
        return write(catalog, destination, self._rows(context, catalog, destination), run=run, audit=self.audit)

    def _rows(self, context: Any, catalog: Catalog, destination: Destination) -> Any:
        from . import sources

        if self.python_callable is not None:
            return self._call(context)
        if self.sql is not None:
            return sources.query_rows(str(self.sql_conn_id), self.sql, self.sql_parameters, self.chunk_rows)
        schema = catalog.load_table(self.table).schema if catalog.table_exists(self.table) else destination.schema
        try:
            return sources.file_rows(self.source, schema, self.read_options)
        except NoMatchingFiles as error:
            if self.if_no_files == "skip":
                raise AirflowSkipException(str(error)) from None
            raise NoMatchingFiles(f"{error} To skip the task instead, pass if_no_files='skip'.") from None

    def _call(self, context: Any, batch: Batch | None = None) -> Any:
        from .sources import call

        if batch is not None:
            what = "all of" if batch.is_full else "what is new in"
            self.log.info("Reading %s %s, up to snapshot %s.", what, batch.table_name, batch.snapshot_id)
        if self.python_callable is None:
            return batch
        extra = {} if batch is None else {"batch": batch}
        rows = call(self.python_callable, self.op_args, {**self.op_kwargs, **extra}, context)
        if rows is None:
            raise InvalidArgument(f"The function of {self.task_id!r} returned None. Return its rows, or [] for none.")
        return rows

    def _consume(
        self, context: Any, catalog: Catalog, destination: Destination, run: Run
    ) -> tuple[Written, TableVersion | None]:
        from ..steps.draining import drain

        source = catalog.load_table(str(self.consumes))
        consumer = source.consumer(
            str(self.consumer), self.table, reads=self.reads, max_rows=self.max_rows, target_branch=self.branch
        )
        refresh = as_flag("full_refresh", self.full_refresh)
        try:
            written = drain(catalog, consumer, destination, partial(self._call, context), run, self.audit, refresh)
        except ConsumerGap as error:
            raise ConsumerGap(f"{error} In Airflow: run this task once with full_refresh=True.") from None
        if written is None:
            raise AirflowSkipException(f"Nothing is new in {source.name} for the consumer {self.consumer!r}.")
        return written, TableVersion.of(self.iceberg_conn_id, source, consumer.watermark)
