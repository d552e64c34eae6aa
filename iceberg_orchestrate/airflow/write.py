"""The operator that writes: from files, a query, a function, or what is new in another table."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ..errors import InvalidArgument, NoMatchingFiles, require_choice
from ..run import (
    MATCH_OUTSIDE,
    MERGE_OPTIONS,
    MODES,
    NEW_FILES_OPTIONS,
    ON_RERUN,
    READS,
    BadRows,
    MatchOutside,
    OnChange,
    OnRerun,
    Reads,
    Run,
    WriteMode,
)
from ..wording import in_the_words_of
from . import mapped, merges
from .base import MAIN, STEP_ARGUMENT, CommitOperator, TableOperator, as_flag, spelled
from .compat import AirflowSkipException, templatable
from .connections import iceberg_catalog
from .landing import require_no_template
from .runs import data_interval, map_index_of

if TYPE_CHECKING:
    from ..api.catalog import Catalog
    from ..api.transaction import Audit
    from ..consume.consumer import Batch
    from ..spec.expressions import Expression
    from ..steps.output import Output
    from ..steps.step import Step

# What can be said of each table that a task writes.
_PER_TABLE: tuple[str, ...] = (
    "mode",
    "time_column",
    "where",
    "parameters",
    "on",
    "match_outside",
    "audit",
    "timezone",
    "schema",
)
_PER_TABLE += ("evolve_schema", "replace_schema", "partition_by", "sort_by", "table_properties", "alter_table")
_PER_TABLE += MERGE_OPTIONS
_FLAGS = ("evolve_schema", "replace_schema", "alter_table", "history")


class IcebergWriteOperator(CommitOperator):
    """Write files, a database query or a function's rows to a table, exactly once. The first write creates the table.

    Give one of `source`, `sql` and `python_callable`, or only `consumes` to copy what is new in another table. A retry
    after the commit writes nothing. The XCom has the `snapshot_id` and the row counts. `@task.iceberg` takes the same
    arguments.

    Args:
        table: The table, as "namespace.table".
        source: Files, as a path, folder, glob, URL or `ObjectStoragePath`, or a list of them.
        read_options: A dict of the options of `files.ReadOptions`.
        if_no_files: Whether to "fail" or "skip" the task when a source matches no file.
        new_only: Load only the files that the table has not loaded, as `NewFiles` does, and skip if there are none.
        load_name: The name under which the table stores the loaded files, or the position of `cursor`.
        on_change: With `new_only`, for a loaded file that has changed: "error" (the default), "skip" or "replace".
        bad_rows: With `new_only`, for unreadable rows: "fail" (the default) or "quarantine".
        max_bad_share: With a quarantine, the share of a file's rows, from 0 to 1, above which the task still fails.
        file_column: With `new_only`, a text column that gets the path of each row's file. "replace" needs it.
        max_files: With `new_only`, the most files for one commit. The task goes on until none is left.
        min_age: With `new_only`, younger files are left for a later run.
        loaded_until: With `new_only` on a table that has rows, files last modified up to this time count as loaded.
        sql: A query on another database, or a `.sql` file.
        sql_conn_id: The Airflow connection of that database.
        sql_parameters: The query's values, in its driver's style.
        chunk_rows: How many rows the driver fetches at a time.
        cursor: A column of the query that only grows. Each run then loads only the new rows, as `Query` does.
        lookback: How far behind the cursor's newest value a transaction may still commit.
        continues: Lets an edited query keep its position. The error that refuses the edit gives the value.
        python_callable: A function that returns or yields the rows. An argument named `iceberg_step` gets its
            `StepContext`.
        op_args: The function's positional arguments.
        op_kwargs: Its keyword arguments.
        consumes: A table to read incrementally. The function gets what is new as `batch`, or with a list of tables as
            `batches`. In place of a name, a dict has `table` and any of `where`, `parameters`, `columns`, `branch` and
            `reads`.
        consumer: The name under which the target stores how far it has read. A new name reads everything again.
        reads: What a batch holds: the appended "rows", the "changelog", or all rows of the changed "partitions".
        max_rows: Cut a backlog into batches of about this size, each a call and a commit.
        full_refresh: Read all of the consumed tables, files or query again, and overwrite the task's rows.
        mode: "append", "overwrite", "overwrite_partitions", "upsert" or "merge". By default "merge" with one of its
            options, "upsert" with only `on`, "overwrite" with `time_column` or `reads="partitions"`, else "append".
        time_column: Replace the rows whose value in this column lies in the run's data interval, and refuse others.
        where: The rows that the task replaces. Data outside them is refused.
        parameters: The values of the `:names` in `where`, `delete_when` and `delete_missing`.
        on: The key columns of an upsert or a merge.
        order_by: Stored columns that order the changes of one key. The greatest wins.
        delete_when: A filter on the data. Rows that pass it delete their key.
        exclude: Columns of the data that a merge does not store.
        delete_missing: Delete the task's rows whose key is not in the data: all of them, or those that pass a filter.
        history: Keep every version of a row, between `valid_from` and `valid_to`.
        track: The columns whose change opens a new version.
        branch: The branch to write to. A new one starts from main.
        audit: Checks that each get a `Scan` of the staged table. If one fails, nothing is published.
        evolve_schema: Add new columns and widen types as the data needs, in the same commit.
        timezone: The zone of timestamps that have none, such as "Europe/Berlin".
        on_rerun: What a cleared append does if it had committed: "skip", "append" again, or "error".
        write_key: Identifies the write, in place of the DAG, run, task and map index.
        schema: A new table's columns: a list of dicts, a `pyarrow.Schema`, or a function that returns either.
        partition_by: The partitioning of a new table. By default it follows `time_column`.
        sort_by: The sort order of a new table.
        table_properties: The properties of a new table.
        alter_table: Also apply those four to an existing table that differs.
        replace_schema: With an overwrite of the whole table, give it the declared columns, or else the data's.
        match_outside: When a key matches a row outside `where` or the data interval: "warn", "allow" or "error".
        other_tables: Further tables of the same commit, each with its own options, such as `{"db.t": {"on": "id"}}`.
            The function then returns a dict of rows by table name.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.

    Raises:
        InvalidArgument: Arguments do not go together, or a choice is unknown. Most are checked when the DAG is parsed.

    Example:
        >>> from iceberg_orchestrate.airflow import IcebergWriteOperator
        >>> load = IcebergWriteOperator(
        ...     task_id="load",
        ...     table="shop.orders",
        ...     source="landing/{{ data_interval_start | ds }}/*.csv",
        ...     time_column="ordered_at",
        ... )
    """

    template_fields: Sequence[str] = (
        *TableOperator.template_fields,
        *("mode", "branch", "where", "parameters", "write_key", "table_properties", "replace_schema"),
        *("source", "read_options", "sql", "sql_conn_id", "sql_parameters", "op_args", "op_kwargs"),
        *("consumes", "consumer", "full_refresh", "other_tables"),
        *("delete_when", "delete_missing", "history", "load_name"),
    )
    template_ext: Sequence[str] = (".sql",)
    template_fields_renderers = {"sql": "sql", "where": "sql", "op_args": "py", "op_kwargs": "py"}  # noqa: RUF012
    shallow_copy_attrs: Sequence[str] = ("python_callable", "op_kwargs", "audit", "other_tables")

    def __init__(
        self,
        *,
        source: Any = None,
        read_options: Any = None,
        if_no_files: Literal["fail", "skip"] = "fail",
        new_only: bool = False,
        load_name: str | None = None,
        on_change: OnChange | None = None,
        bad_rows: BadRows | None = None,
        max_bad_share: float | None = None,
        file_column: str | None = None,
        max_files: int | None = None,
        min_age: timedelta | None = None,
        loaded_until: datetime | None = None,
        sql: str | None = None,
        sql_conn_id: str | None = None,
        sql_parameters: Mapping[str, Any] | Sequence[Any] | None = None,
        chunk_rows: int = 50_000,
        cursor: str | None = None,
        lookback: timedelta | float | None = None,
        continues: str | None = None,
        python_callable: Callable[..., Any] | None = None,
        op_args: Sequence[Any] | None = None,
        op_kwargs: Mapping[str, Any] | None = None,
        consumes: str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]] | None = None,
        consumer: str | None = None,
        reads: Reads = "rows",
        max_rows: int | None = None,
        full_refresh: bool | str = False,
        mode: WriteMode | str | None = None,  # or a template
        time_column: str | None = None,
        where: str | Expression | None = None,
        parameters: Mapping[str, Any] | None = None,
        on: str | Sequence[str] | None = None,
        order_by: str | Sequence[str] | None = None,
        delete_when: str | Expression | None = None,
        exclude: str | Sequence[str] | None = None,
        delete_missing: bool | str | Expression = False,
        history: bool | str = False,
        track: str | Sequence[str] | None = None,
        branch: str = MAIN,
        audit: Audit = None,
        evolve_schema: bool = False,
        timezone: str | None = None,
        on_rerun: OnRerun = "skip",
        write_key: str | None = None,
        schema: Any = None,
        partition_by: str | Sequence[str] | None = None,
        sort_by: str | Sequence[str] | None = None,
        table_properties: Mapping[str, Any] | None = None,
        alter_table: bool = False,
        replace_schema: bool | str = False,
        match_outside: MatchOutside = "warn",
        other_tables: Mapping[str, Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source, self.read_options, self.if_no_files = templatable(source), read_options, if_no_files
        self.new_only, self.load_name, self.on_change = new_only, load_name, on_change
        self.bad_rows, self.max_bad_share, self.file_column = bad_rows, max_bad_share, file_column
        self.max_files, self.min_age, self.loaded_until = max_files, min_age, loaded_until
        self.sql, self.sql_conn_id, self.sql_parameters, self.chunk_rows = sql, sql_conn_id, sql_parameters, chunk_rows
        self.cursor, self.lookback, self.continues = cursor, lookback, continues
        self.python_callable, self.op_args, self.op_kwargs = python_callable, op_args or (), op_kwargs or {}
        self.consumes, self.consumer, self.reads = consumes, consumer, reads
        self.max_rows, self.full_refresh = max_rows, full_refresh
        self.mode, self.time_column, self.where, self.parameters, self.on = mode, time_column, where, parameters, on
        self.order_by, self.delete_when, self.exclude = order_by, delete_when, exclude
        self.delete_missing, self.history, self.track = delete_missing, history, track
        self.branch, self.audit, self.evolve_schema, self.timezone = branch, audit, evolve_schema, timezone
        self.on_rerun, self.write_key = on_rerun, write_key
        self.schema, self.partition_by, self.sort_by = schema, partition_by, sort_by
        self.table_properties, self.alter_table, self.replace_schema = table_properties, alter_table, replace_schema
        self.match_outside, self.other_tables = match_outside, other_tables
        if on_rerun == "skip" and (new_only or hasattr(source, "loaded_until")):
            self.on_rerun = "append"  # the record keeps a clear from doubling a file, so it may take those that are new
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
        if self.cursor is not None and (self.sql is None or self.write_key is not None):
            raise InvalidArgument(
                "cursor needs a query in sql=, and cannot go with write_key, since the cursor's position already "
                "makes a retry safe. Give sql, and no write_key."
            )
        if not isinstance(self.chunk_rows, int) or self.chunk_rows < 1:
            raise InvalidArgument(f"chunk_rows={self.chunk_rows!r} is not a positive whole number. Give 1 or more.")
        if (self.consumes is None) != (self.consumer is None):
            raise InvalidArgument(
                "consumes= and consumer= go together: the table to read incrementally, and the name under which the "
                "progress is stored. Give both. Keep that name even if you rename the task, since a new one reads "
                "the whole table again."
            )
        if self.consumes is not None and self.time_column:
            raise InvalidArgument(
                "time_column replaces the run's data interval, but consumes reads new rows of any time, so they "
                "cannot go together. Drop time_column, or consumes."
            )
        if self.consumes is None and self.reads != READS[0]:
            raise InvalidArgument(
                f"reads={self.reads!r} only applies to a table that is read with consumes=. Give consumes, or drop "
                "reads."
            )
        if self.python_callable is None and (self.other_tables or isinstance(self.consumes, list | tuple)):
            raise InvalidArgument("Only a function can read or write several tables. Give python_callable.")
        if self.new_only and (self.source is None or self.write_key is not None):
            raise InvalidArgument(
                "new_only needs files in source=, and cannot go with write_key, since the list of loaded files "
                "already makes a retry safe. Give source, and no write_key."
            )
        if hasattr(self.source, "loaded_until"):  # a NewFiles
            require_no_template(self.source)
            for name in (name for name in (*NEW_FILES_OPTIONS, "write_key") if getattr(self, name) is not None):
                raise InvalidArgument(
                    f"source is a NewFiles, which has its own options and its own list of loaded files. Drop {name} "
                    "from the task."
                )
        require_choice("value for if_no_files", self.if_no_files, ("fail", "skip"))
        require_choice("value for on_rerun", self.on_rerun, ON_RERUN)
        for options in self._tables().values():
            for name in options:
                require_choice("option of a table", name, _PER_TABLE)
            require_choice("value for match_outside", options.get("match_outside", "warn"), MATCH_OUTSIDE)
            if isinstance(mode := options.get("mode"), str) and "{" not in mode:
                require_choice("write mode", mode, MODES)
            if options.get("time_column"):
                _require_no_append(mode)
            merges.check_merge(options)

    def _tables(self) -> dict[str, Mapping[str, Any]]:
        others = self.other_tables or {}
        if not isinstance(others, Mapping) or not all(isinstance(options, Mapping) for options in others.values()):
            raise InvalidArgument(
                "other_tables must be a dict of each table's options by its name, as in {'db.t': {'on': 'id'}}."
            )
        if str(self.table) in others:
            raise InvalidArgument(f"{self.table} is the task's own table. Leave it out of other_tables.")
        return {str(self.table): {name: getattr(self, name) for name in _PER_TABLE}, **others}

    def execute(self, context: Any) -> dict[str, Any]:
        from ..steps.draining import run_step
        from ..steps.options import followed_from

        with in_the_words_of(spelled):
            catalog, run = iceberg_catalog(self.iceberg_conn_id), self._run(context)
            outputs = [self._output(context, catalog, run, table, **given) for table, given in self._tables().items()]
            self._warn_of_idle_arguments()
            if map_index_of(context) >= 0:
                self._check_mapped(context, outputs[0])
                self._check_mapped_deletes(outputs)
            if self.time_column:
                self.log.info(
                    "This run's data interval covers the rows with %s from %s until %s.",
                    self.time_column,
                    *data_interval(context),
                )
            followed = followed_from(catalog, self.consumes, str(self.consumer), self.reads, self.max_rows)
            produce = partial(self._produce, context, catalog)
            results = run_step(outputs, produce, followed, as_flag("full_refresh", self.full_refresh))
        if results is None:
            place = (
                f" in {', '.join(followed)} for the consumer {self.consumer!r}" if followed else f" for {self.table}"
            )
            raise AirflowSkipException(f"Skipped: nothing is new{place}.")
        return self._report(context, results)

    def _output(self, context: Any, catalog: Catalog, run: Run, table: str, **given: Any) -> Output:
        from ..steps.actions import Overwrite
        from ..steps.options import output_from
        from ..steps.output import Sharing
        from ..steps.slices import Windows

        given = merges.with_bound_filters(given) | {name: as_flag(name, given.get(name)) for name in _FLAGS}
        if column := given.pop("time_column", None):
            _require_no_append(given.get("mode"))
            window = Windows(column, (data_interval(context),), timezone=given.get("timezone"))
            given |= {"slices": [(window,)], "default_action": Overwrite()}
        # A clear may have given out the items anew. A plain retry has not, and must not get past a refusal.
        is_cleared = context["ti"].max_tries > (self.retries or 0)
        sharing = Sharing(siblings=f"{self.task_id}[" if map_index_of(context) >= 0 and not is_cleared else None)
        return output_from(
            catalog, table, run=run, branch=self.branch, on_rerun=self.on_rerun, sharing=sharing, **given
        )

    def _warn_of_idle_arguments(self) -> None:
        """They are not refused, since a DAG's default_args may give them to every task."""
        for name, needs in {"read_options": "source", "sql_parameters": "sql", "max_rows": "consumes"}.items():
            if getattr(self, name) is not None and getattr(self, needs) is None:
                self.log.warning("%s has no effect without %s.", name, needs)

    def _run(self, context: Any) -> Run:
        tables, labels = self._tables(), {}
        if map_index_of(context) >= 0:
            inputs = (self.source, self.sql, self.sql_parameters, self.op_args, self.op_kwargs)
            labels[mapped.INPUT_DIGEST] = mapped.input_digest(*inputs)
        has_interval = any(options.get("time_column") for options in tables.values())
        interval = "/".join(moment.isoformat() for moment in data_interval(context)) if has_interval else None
        run = self._writing_run(context, tables, self.branch, self.on_rerun, interval, labels)
        return run if self.write_key is None else replace(run, key=str(self.write_key))

    def _check_mapped(self, context: Any, to: Output) -> None:
        from ..steps.retries import history_for

        is_keyed_by_index = self.write_key is None and self.on_rerun != "append"
        if self.consumes is not None:
            problem = "is the same consumer, so only one would get the rows. Give each its own consumer= or table=."
            mapped.require_own_share(self, ("table", "branch", "consumes", "consumer"), problem)
        elif to.chosen.replaces_all:
            problem = "overwrites the same rows, so only the last would remain. Give each its own where= or table=."
            mapped.require_own_share(self, ("table", "branch", "where", "parameters"), problem)
        elif to.chosen.appends and is_keyed_by_index and context["dag_run"].clear_number and to.run:
            history = history_for(to, "clearing a mapped append", "Give each item a write_key that names it.")
            mapped.require_same_input(history, to.run, self.task_id)

    def _check_mapped_deletes(self, outputs: Sequence[Output]) -> None:
        from ..steps.actions import Merge

        own = ("table", *merges.scope_arguments(self._tables()[str(self.table)]))
        for to in (to for to in outputs if isinstance(to.chosen, Merge) and to.chosen.replaces):
            problem = f"would delete the others' rows of {to.table}. Give each its own filter as delete_missing=."
            mapped.require_own_share(self, ("branch", *(own if to is outputs[0] else ["other_tables"])), problem)

    def _produce(self, context: Any, catalog: Catalog, step: Step, batches: Mapping[str, Batch | None]) -> list[Any]:
        from ..ingest.feeds import Feed
        from ..steps.options import new_files_from
        from . import sources

        for batch in filter(None, batches.values()):
            what = "all of" if batch.is_full else "what is new in"
            self.log.info("Reading %s %s, up to snapshot %s.", what, batch.table_name, batch.snapshot_id)
        if self.sql is not None:
            options = {name: getattr(self, name) for name in ("cursor", "lookback", "continues", "chunk_rows")}
            options |= {"parameters": self.sql_parameters or None, "name": self.load_name}
            return [sources.query_rows(str(self.sql_conn_id), self.sql, **options)]
        if isinstance(self.source, Feed):
            return [self.source]
        if self.source is not None:
            asked = {name: getattr(self, name) for name in NEW_FILES_OPTIONS}
            if feed := new_files_from(self.new_only, self.source, self.read_options, None, asked):
                return [feed]
            try:
                return [sources.file_rows(self.source, step.expected_schema(), self.read_options)]
            except NoMatchingFiles as error:
                if self.if_no_files == "skip":
                    raise AirflowSkipException(f"Skipped: {error}") from None
                raise NoMatchingFiles(f"{error} To skip the task instead, pass if_no_files='skip'.") from None
        if self.python_callable is None:
            return list(batches.values())
        rows = sources.call(self.python_callable, self.op_args, self._arguments(catalog, step, batches), context)
        tables = list(self._tables())
        if len(tables) > 1 and not (isinstance(rows, Mapping) and set(rows) == set(tables)):
            raise InvalidArgument(f"The function of {self.task_id!r} has to return a dict with the keys {tables}.")
        found = [rows[table] for table in tables] if len(tables) > 1 else [rows]
        if any(each is None for each in found):
            raise InvalidArgument(f"The function of {self.task_id!r} returned None. Return its rows, or [] for none.")
        return found

    def _arguments(self, catalog: Catalog, step: Step, batches: Mapping[str, Batch | None]) -> dict[str, Any]:
        from ..steps.context import StepContext
        from ..steps.inputs import Input

        given = dict(self.op_kwargs)
        if isinstance(self.consumes, list | tuple):
            given["batches"] = dict(batches)
        elif batches:
            (given["batch"],) = batches.values()
        if self.python_callable and STEP_ARGUMENT in inspect.signature(self.python_callable).parameters:
            given[STEP_ARGUMENT] = StepContext(step, lambda table, **choices: Input(catalog.table(table), **choices))
        return given


def _require_no_append(mode: object) -> None:
    if mode == "append":
        raise InvalidArgument("time_column replaces the data interval, which an append cannot do. Drop one of them.")
