"""Operators for the rows that pass a filter: they update them, delete them, or export them to a file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

from ..errors import IcebergError, InvalidArgument
from ..wording import in_the_words_of
from .base import MAIN, CommitOperator, TableOperator, as_flag, as_names, bound_filter, spelled
from .compat import templatable
from .lineage import operator_lineage
from .notes import Note

if TYPE_CHECKING:
    from ..api.transaction import Audit
    from ..spec.expressions import Expression
    from ..steps.export import ExportFile
    from ..steps.versions import TableVersion


class IcebergDeleteOperator(CommitOperator):
    """Delete the rows that pass a filter, in one snapshot. A retry deletes nothing more.

    Args:
        table: The table, as "namespace.table".
        where: The rows to delete. The filter "true" deletes all.
        parameters: The values of the `:names` in `where`.
        branch: The branch to write to. A new one starts from main.
        audit: Checks that each get a `Scan` of the staged table. If one fails, nothing is published.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.
    """

    template_fields: Sequence[str] = (*TableOperator.template_fields, "where", "parameters", "branch")
    template_fields_renderers = {"where": "sql"}  # noqa: RUF012
    shallow_copy_attrs: Sequence[str] = ("audit",)

    def __init__(
        self,
        *,
        where: str | Expression,
        parameters: Mapping[str, Any] | None = None,
        branch: str = MAIN,
        audit: Audit = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.where, self.parameters, self.branch, self.audit = where, parameters, branch, audit

    def execute(self, context: Any) -> dict[str, Any]:
        """A retry finds its snapshot and deletes nothing more. A clear deletes what passes the filter by then."""
        from ..steps.table_changes import delete_rows

        if (where := bound_filter(self.where, self.parameters)) is None:
            raise InvalidArgument(f"Task {self.task_id!r} has no filter. To delete every row, give where='true'.")
        run = self._writing_run(context, [self.table], self.branch)
        return self._report(context, [delete_rows(self._load_table(), where, self.branch, run, self.audit)])


class IcebergUpdateOperator(CommitOperator):
    """Set columns to constant values in the rows that pass a filter, in one snapshot. A retry updates nothing more.

    Args:
        table: The table, as "namespace.table".
        values: The new value of each column. Text, such as a rendered template, is read as the column's type.
        where: The rows to update.
        parameters: The values of the `:names` in `where`.
        branch: The branch to write to. A new one starts from main.
        audit: Checks that each get a `Scan` of the staged table. If one fails, nothing is published.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.
    """

    template_fields: Sequence[str] = (*TableOperator.template_fields, "values", "where", "parameters", "branch")
    template_fields_renderers = {"where": "sql"}  # noqa: RUF012
    shallow_copy_attrs: Sequence[str] = ("audit",)

    def __init__(
        self,
        *,
        values: Mapping[str, Any],
        where: str | Expression,
        parameters: Mapping[str, Any] | None = None,
        branch: str = MAIN,
        audit: Audit = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.values, self.where, self.parameters, self.branch, self.audit = values, where, parameters, branch, audit

    def execute(self, context: Any) -> dict[str, Any]:
        """A retry finds its snapshot and updates nothing more. A clear updates what passes the filter by then."""
        from ..steps.updating import update_rows

        if (where := bound_filter(self.where, self.parameters)) is None:
            raise InvalidArgument(f"Task {self.task_id!r} has no filter. To update every row, give where='true'.")
        with in_the_words_of(spelled):
            run = self._writing_run(context, [self.table], self.branch)
            done = update_rows(self._load_table(), self.values, where, self.branch, run, self.audit)
        return self._report(context, [done])


class IcebergExportOperator(TableOperator):
    """Write a table's rows to one Parquet or CSV file, which appears only once it is complete.

    The XCom names the snapshot that was exported.

    Args:
        table: The table, as "namespace.table".
        path: A local path, a URL or an `ObjectStoragePath`.
        format: "parquet" or "csv". By default, the path's suffix decides.
        where: A filter on the rows.
        parameters: The values of the `:names` in `where`.
        columns: The columns to export.
        snapshot_id: Export this snapshot.
        ref: Export this branch or tag.
        as_of: Export the table as it was at this time.
        overwrite: Replace an existing file. Otherwise the task fails, unless its own earlier try wrote that file.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.
    """

    template_fields: Sequence[str] = (
        *TableOperator.template_fields,
        *("path", "where", "parameters", "columns", "snapshot_id", "ref", "as_of", "overwrite"),
    )
    template_fields_renderers = {"where": "sql"}  # noqa: RUF012

    def __init__(
        self,
        *,
        path: Any,
        format: Literal["parquet", "csv"] | None = None,
        where: str | Expression | None = None,
        parameters: Mapping[str, Any] | None = None,
        columns: str | Sequence[str] | None = None,
        snapshot_id: Any = None,
        ref: str | None = None,
        as_of: datetime | str | None = None,
        overwrite: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.format, self.overwrite = templatable(path), format, overwrite
        self.where, self.parameters, self.columns = where, parameters, columns
        self.snapshot_id, self.ref, self.as_of = snapshot_id, ref, as_of
        self._read: list[TableVersion] = []

    def execute(self, context: Any) -> dict[str, Any]:
        """A file that an earlier try made is kept and reported again, unless `overwrite` asks for a new one."""
        from ..steps.export import Exported, export
        from ..steps.versions import version_of

        table, file, overwrite = self._load_table(), self._file(), as_flag("overwrite", self.overwrite)
        where, columns = (
            bound_filter(self.where, self.parameters),
            None if self.columns is None else as_names(self.columns),
        )
        at = (self.snapshot_id, _moment(self.as_of), self.ref)
        note = Note.of(context, self.table, file.url, file.format, self.where, self.parameters, columns, at)
        noted = None if overwrite else note.read()
        if skipped := bool(noted and file.holds(Exported(**noted))):
            done = Exported(**noted or {})
        else:
            done = export(
                table.scan(where, columns, *at),
                file,
                overwrite=overwrite,
                accept_identical=not (overwrite or note.is_kept) and context["ti"].try_number > 1,
                before_naming=lambda exported: note.write(vars(exported)),
            )
        verb = "an earlier try exported" if skipped else "exported"
        self.log.info(
            "%s: %s %s row(s) of snapshot %s to %s.", self.table, verb, done.rows, done.snapshot_id, done.path
        )
        with contextlib.suppress(IcebergError):  # the file is there, so its report must not fail the task
            self._read = [version_of(table, snapshot_id=int(done.snapshot_id or 0))]
        return self._hand_on(context, self.ref or MAIN, {**vars(done), "skipped": skipped})

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        """The exported snapshot as an input."""
        return operator_lineage(self.iceberg_conn_id, [], self._read)

    def _file(self) -> ExportFile:
        """An ObjectStoragePath spells its connection into its URL, and has the credentials only in its file system."""
        from ..steps.export import ExportFile

        path = self.path
        if hasattr(path, "samestore"):
            return ExportFile(f"{path.protocol or 'file'}://{path.path}", self.format, path.fs.storage_options)
        if not isinstance(path, str | os.PathLike):
            raise InvalidArgument(f"path={path!r:.60} is not a path, a URL or an ObjectStoragePath. Give one.")
        return ExportFile(str(path), self.format)


def _moment(value: datetime | str | None) -> datetime | None:
    """A template renders a time as text."""
    try:
        return datetime.fromisoformat(value) if isinstance(value, str) else value
    except ValueError:
        raise InvalidArgument(f"as_of={value!r} is not a time. Write it as 2026-03-25T09:00Z.") from None
