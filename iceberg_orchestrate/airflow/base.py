"""What the operators share: the connection, rendered arguments, and how an outcome is handed on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..errors import InvalidArgument, Setting
from .announcements import TableAddress, announce
from .compat import BaseOperator
from .connections import DEFAULT_CONN_ID, iceberg_catalog

if TYPE_CHECKING:
    from ..api.table import Table
    from ..spec.expressions import Expression
    from ..steps.result import StepResult

MAIN = "main"
STEP_ARGUMENT = "iceberg_step"  # a function that has it is given its StepContext
UI_COLOR = "#d6ecf8"


class TableOperator(BaseOperator):
    template_fields: Sequence[str] = ("table", "iceberg_conn_id")
    ui_color = UI_COLOR

    def __init__(self, *, table: str, iceberg_conn_id: str = DEFAULT_CONN_ID, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.table = table
        self.iceberg_conn_id = iceberg_conn_id
        self._results: Sequence[StepResult] = ()

    def _load_table(self) -> Table:
        return iceberg_catalog(self.iceberg_conn_id).load_table(self.table)

    def _hand_on(self, context: Any, branch: str, outcome: dict[str, Any]) -> dict[str, Any]:
        """The outcome is the task's XCom and its outlets' event."""
        announce(context, self.outlets, TableAddress(self.iceberg_conn_id, self.table, branch), outcome)
        push_snapshot_id(self, context, outcome)
        return outcome

    def _report(self, context: Any, results: Sequence[StepResult]) -> dict[str, Any]:
        """The first table's outcome and, if there are several, each under `tables`."""
        self._results, outcomes = results, [result.to_json() for result in results]
        for outcome in outcomes[::-1]:  # the first goes last, into the outlets that stand for no table
            announce(
                context, self.outlets, TableAddress(self.iceberg_conn_id, outcome["table"], outcome["branch"]), outcome
            )
        push_snapshot_id(self, context, outcomes[0])
        self.log.info("%s", " ".join(result.summary() for result in results))
        return outcomes[0] | ({"tables": {each["table"]: each for each in outcomes}} if outcomes[1:] else {})


def spelled(setting: Setting) -> str:
    """Most arguments of the operators have Python's names."""
    others = {
        "format_version": "table_properties={'format-version': 3}",
        "step": "write_key",
        "repartition": "alter_table=True",
    }
    return others.get(setting.name) or str(setting)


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
