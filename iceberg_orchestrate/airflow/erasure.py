"""The operator for a person's right to be forgotten."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..errors import InvalidArgument
from .base import UI_COLOR, as_flag
from .compat import BaseOperator
from .connections import DEFAULT_CONN_ID, iceberg_catalog
from .runs import run_of

if TYPE_CHECKING:
    from ..spec.expressions import Expression


class IcebergEraseOperator(BaseOperator):
    """Erase rows for good, as `Table.erase` does. The task fails if the erasure is not complete.

    `where` and `parameters` may hold templates. They are rendered inside the task, so that Airflow neither stores nor
    shows them as rendered fields.

    Args:
        where: A filter for the rows to erase.
        table: The table, as "namespace.table".
        namespace: In place of `table`, every table in and below this namespace.
        parameters: The values of the `:names` in `where`.
        force: Go on although a tag, a lagging consumer or a Flink job needs a snapshot that has the rows.
        dry_run: Report what would be done, and change nothing.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.

    Raises:
        InvalidArgument: Both `table` and `namespace` are given, or neither.
    """

    template_fields: Sequence[str] = ("table", "namespace", "force", "iceberg_conn_id")
    ui_color = UI_COLOR

    def __init__(
        self,
        *,
        where: str | Expression,
        table: str | None = None,
        namespace: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        force: bool | str = False,
        dry_run: bool = False,
        iceberg_conn_id: str = DEFAULT_CONN_ID,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if (table is None) == (namespace is None):
            raise InvalidArgument(f"Task {self.task_id!r} needs either table or namespace.")
        self.table, self.namespace, self.iceberg_conn_id = table, namespace, iceberg_conn_id
        self.force, self.is_dry_run = force, dry_run  # BaseOperator has a method called dry_run
        self._where, self._parameters = where, dict(parameters or {})

    def execute(self, context: Any) -> dict[str, Any] | list[dict[str, Any]]:
        from ..maintenance.erasure_result import raise_if_incomplete
        from ..steps.erasure import EraseRequest

        where = self.render_template(self._where, context) if isinstance(self._where, str) else self._where
        parameters = self.render_template(self._parameters, context)
        request = EraseRequest(self.table, self.namespace, where, parameters, as_flag("force", self.force))
        is_dry_run = as_flag("dry_run", self.is_dry_run)
        results = request.carry_out(iceberg_catalog(self.iceberg_conn_id), run_of(context), is_dry_run)
        for result in results:
            self.log.info("%s", result)
        raise_if_incomplete(results)
        return [result.to_json() for result in results] if self.table is None else results[0].to_json()
