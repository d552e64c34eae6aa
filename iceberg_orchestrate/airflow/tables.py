"""Operators that create, alter, rename and drop a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..run import FormatVersion, Run
from .announcements import TableAddress, announce
from .base import MAIN, TableOperator, as_flag, as_names
from .connections import iceberg_catalog
from .notes import Note
from .runs import run_of, tries_of

Names = str | Sequence[str] | None


def _run(context: Any) -> Run:
    return replace(run_of(context), generation=tries_of(context).generation)


def _summary(outcome: Mapping[str, Any], done: str, otherwise: str = "") -> str:
    if outcome["skipped"]:
        return f"{outcome['table']}: an earlier try has done this, so nothing changed."
    return f"{outcome['table']}: {done if outcome['changed'] else otherwise}."


class IcebergCreateTableOperator(TableOperator):
    """Create an empty table. A retry recognises the table that it made.

    Args:
        table: The table, as "namespace.table".
        schema: A list of dicts with `name` and `type`, a `pyarrow.Schema`, or a function that returns either.
        partition_by: Columns or transforms, such as `["day(at)"]`.
        sort_by: The order of the rows in each file.
        table_properties: Iceberg table properties.
        format_version: The Iceberg format version: 1, 2 or 3.
        if_not_exists: Leave an existing table as it is. Otherwise the task fails.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.
    """

    template_fields: Sequence[str] = (*TableOperator.template_fields, "table_properties", "if_not_exists")

    def __init__(
        self,
        *,
        schema: Any,
        partition_by: Names = None,
        sort_by: Names = None,
        table_properties: Mapping[str, Any] | None = None,
        format_version: FormatVersion = 2,
        if_not_exists: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.schema, self.partition_by, self.sort_by = schema, partition_by, sort_by
        self.table_properties, self.format_version, self.if_not_exists = table_properties, format_version, if_not_exists

    def execute(self, context: Any) -> dict[str, Any]:
        """A retry knows the table that it made."""
        from ..steps.table_changes import create_table

        outcome = create_table(
            iceberg_catalog(self.iceberg_conn_id),
            self.table,
            self.schema() if callable(self.schema) else self.schema,
            partition_by=as_names(self.partition_by),
            sort_by=as_names(self.sort_by),
            properties=self.table_properties,
            format_version=self.format_version,
            if_not_exists=as_flag("if_not_exists", self.if_not_exists),
            run=_run(context),
        )
        self.log.info("%s", _summary(outcome, "created", "exists, and is left as it is"))
        return self._hand_on(context, MAIN, outcome)


class IcebergAlterTableOperator(TableOperator):
    """Change a table's columns, partitioning, sort order, properties and format version, in one commit.

    Columns are renamed before the other changes to them, so name them there by their new names.

    Args:
        table: The table, as "namespace.table".
        rename_columns: The new name of each column, by its old one.
        add_columns: A dict for each new column, with `name`, `type` and optionally `doc` and `default`.
        widen_columns: The wider type of each column, by its name.
        make_optional: Required columns that are to allow nulls.
        drop_columns: Columns to remove.
        partition_by: The partitioning of new files. An empty list removes it.
        sort_by: The sort order of new files. An empty list removes it.
        set_properties: Table properties to set.
        unset_properties: Table properties to remove.
        format_version: A higher Iceberg format version. There is no way back.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.
    """

    template_fields: Sequence[str] = (
        *TableOperator.template_fields,
        *("rename_columns", "add_columns", "widen_columns", "make_optional", "drop_columns"),
        *("partition_by", "sort_by", "set_properties", "unset_properties"),
    )

    def __init__(
        self,
        *,
        rename_columns: Mapping[str, str] | None = None,
        add_columns: Sequence[Mapping[str, Any]] | None = None,
        widen_columns: Mapping[str, Any] | None = None,
        make_optional: Names = None,
        drop_columns: Names = None,
        partition_by: Names = None,
        sort_by: Names = None,
        set_properties: Mapping[str, Any] | None = None,
        unset_properties: Names = None,
        format_version: FormatVersion | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.rename_columns, self.add_columns, self.widen_columns = rename_columns, add_columns, widen_columns
        self.make_optional, self.drop_columns = make_optional, drop_columns
        self.partition_by, self.sort_by, self.format_version = partition_by, sort_by, format_version
        self.set_properties, self.unset_properties = set_properties, unset_properties

    def execute(self, context: Any) -> dict[str, Any]:
        """A retry, or a clear with the same arguments, changes nothing more."""
        from ..steps.table_changes import TableChanges, alter_table

        changes = TableChanges(
            format_version=self.format_version,
            rename_columns=self.rename_columns or {},
            add_columns=self.add_columns or (),
            widen_columns=self.widen_columns or {},
            make_optional=as_names(self.make_optional),
            partition_by=None if self.partition_by is None else as_names(self.partition_by),
            sort_by=None if self.sort_by is None else as_names(self.sort_by),
            drop_columns=as_names(self.drop_columns),
            set_properties=self.set_properties or {},
            unset_properties=as_names(self.unset_properties),
        )
        outcome = alter_table(self._load_table(), changes, run=_run(context))
        self.log.info("%s", _summary(outcome, f"altered to {'; '.join(outcome['changes'])}", "nothing to change"))
        return self._hand_on(context, MAIN, outcome)


class IcebergRenameTableOperator(TableOperator):
    """Rename a table. Its files stay where they are.

    Args:
        table: The table, as "namespace.table".
        new_name: Its new name, which may be in another namespace.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.
    """

    template_fields: Sequence[str] = (*TableOperator.template_fields, "new_name")

    def __init__(self, *, new_name: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.new_name = new_name

    def execute(self, context: Any) -> dict[str, Any]:
        """An outlet may stand for the table by either name."""
        from ..steps.table_changes import rename_table

        outcome = rename_table(iceberg_catalog(self.iceberg_conn_id), self.table, self.new_name, run=_run(context))
        self.log.info("%s", _summary(outcome, f"renamed from {self.table}"))
        announce(context, self.outlets, TableAddress(self.iceberg_conn_id, self.new_name, MAIN), outcome)
        return self._hand_on(context, MAIN, outcome)


class IcebergDropTableOperator(TableOperator):
    """Remove a table from the catalog, or a branch from a table. A retry leaves alone what has taken the name since.

    Args:
        table: The table, as "namespace.table".
        branch: Drop only this branch.
        purge: Also delete the table's files. Without it no data file is deleted.
        if_exists: Succeed if there is nothing to drop.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.
    """

    template_fields: Sequence[str] = (*TableOperator.template_fields, "branch", "purge", "if_exists")

    def __init__(
        self, *, branch: str | None = None, purge: bool | str = False, if_exists: bool | str = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.branch, self.purge, self.if_exists = branch, purge, if_exists
        self._is_branch = branch is not None

    def execute(self, context: Any) -> dict[str, Any]:
        """A retry drops only what the first try saw, and never what has taken the name since."""
        from ..steps.table_changes import Drop

        # A template that renders to None must not turn the drop of a branch into that of its table.
        target = Drop(self.table, (self.branch or "") if self._is_branch else None, as_flag("purge", self.purge))
        catalog, tries = iceberg_catalog(self.iceberg_conn_id), tries_of(context)
        note = Note.of(context, self.iceberg_conn_id, target.table, target.branch)
        seen = note.read()
        was_tried = seen is not None if note.is_kept else tries.first_at is not None
        found = target.find(catalog, was_tried or as_flag("if_exists", self.if_exists))
        if seen and seen["generation"] == tries.generation:
            found = found if found and found.identity == seen["identity"] else None
        else:
            if found and tries.first_since_clear_at and not note.is_kept:
                found.require_unchanged_since(tries.first_since_clear_at, self.table)
            note.write({"generation": tries.generation, "identity": found and found.identity})
        if found:
            target.apply(catalog, found)
            self.log.info("Dropped %s%s.", target, ", and deleted its files" * target.purge)
        elif was_tried:
            self.log.info("Nothing was dropped: %s, as an earlier try saw it, is no longer there.", target)
        else:
            self.log.info("Nothing was dropped: %s does not exist.", target)
        return self._hand_on(context, self.branch or MAIN, target.outcome(found, skipped=was_tried and not found))
