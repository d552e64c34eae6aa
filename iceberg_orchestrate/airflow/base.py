"""What the operators share: the connection, rendered arguments, and how an outcome is handed on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..errors import InvalidArgument
from .announcements import TableAddress, announce
from .compat import BaseOperator
from .connections import DEFAULT_CONN_ID, iceberg_catalog

if TYPE_CHECKING:
    from ..api.table import Table
    from ..spec.expressions import Expression

MAIN = "main"
UI_COLOR = "#d6ecf8"


class TableOperator(BaseOperator):
    template_fields: Sequence[str] = ("table", "iceberg_conn_id")
    ui_color = UI_COLOR

    def __init__(self, *, table: str, iceberg_conn_id: str = DEFAULT_CONN_ID, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.table = table
        self.iceberg_conn_id = iceberg_conn_id

    def _load_table(self) -> Table:
        return iceberg_catalog(self.iceberg_conn_id).load_table(self.table)

    def _hand_on(self, context: Any, branch: str, outcome: dict[str, Any]) -> dict[str, Any]:
        """The outcome is the task's XCom and its outlets' event."""
        announce(context, self.outlets, TableAddress(self.iceberg_conn_id, self.table, branch), outcome)
        push_snapshot_id(self, context, outcome)
        return outcome


def push_snapshot_id(operator: BaseOperator, context: Any, outcome: Mapping[str, Any]) -> None:
    """Under a key of its own, so that `task.output["snapshot_id"]` can be another operator's argument."""
    if operator.do_xcom_push and outcome.get("snapshot_id"):
        context["ti"].xcom_push(key="snapshot_id", value=outcome["snapshot_id"])


def bound_filter(where: str | Expression | None, parameters: Mapping[str, Any] | None) -> Expression | None:
    if not isinstance(where, str):
        if parameters:
            raise InvalidArgument(
                "parameters are the values of the :names in where=, and there is no such text. Give where=, or, for "
                "a query's values, use sql_parameters."
            )
        return where
    from ..spec.filter_parser import parse_filter

    return parse_filter(where, parameters)


def as_flag(name: str, value: object) -> bool:
    """A template renders False as the text "False", which Python takes for true."""
    text = str(value).strip().lower()
    if text not in ("true", "false", "none", ""):
        raise InvalidArgument(f"{name}={value!r} is neither true nor false. Give one of them.")
    return text == "true"


def as_names(value: str | Sequence[str] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())


def describe(outcome: Mapping[str, Any]) -> str:
    """A write's outcome as one line for the task's log."""
    place = outcome["table"] + ("" if outcome["branch"] == MAIN else f" (branch {outcome['branch']})")
    if not outcome["changed"]:
        return f"{place}: nothing changed."
    counts = [f"{count:,} {kind}" for kind in ("added", "updated", "deleted") if (count := outcome[f"{kind}_rows"])]
    lead = "already written, in snapshot" if outcome["skipped"] else "snapshot"
    return f"{place}: {lead} {outcome['snapshot_id']}. Rows: {', '.join(counts) or 'none changed'}."
