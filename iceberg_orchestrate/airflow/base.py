"""What the operators share: the connection, rendered arguments, and how an outcome is handed on."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..errors import InvalidArgument, Setting
from ..run import Run
from .announcements import TableAddress, announce, announcement_label
from .compat import BaseOperator
from .connections import DEFAULT_CONN_ID, iceberg_catalog
from .lineage import operator_lineage
from .partitions import has_keyed_events
from .runs import map_index_of, run_of, tries_of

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

    def _load_table(self) -> Table:
        return iceberg_catalog(self.iceberg_conn_id).load_table(self.table)

    def _hand_on(self, context: Any, branch: str, outcome: dict[str, Any]) -> dict[str, Any]:
        """The outcome is the task's XCom and its outlets' event."""
        announce(context, self.outlets, TableAddress(self.iceberg_conn_id, self.table, branch), outcome)
        push_snapshot_id(self, context, outcome)
        return outcome


class CommitOperator(TableOperator):
    """One whose outcome is a step's."""

    publishes = False  # it brings other tasks' writes to its branch `into`
    _results: Sequence[StepResult] = ()

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        """The tables that it wrote, and those that it read."""
        return operator_lineage(self.iceberg_conn_id, self._results)

    def _writing_run(
        self,
        context: Any,
        tables: Iterable[str],
        branch: str,
        on_rerun: str = "skip",
        partition: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Run:
        """It names the task whose outlet will report the commit, so that no watcher does: this, or a publisher."""
        later = self.dag.get_task(self.task_id).get_flat_relatives(upstream=False) if branch != MAIN else ()
        reporters: list[tuple[str, Any, int]] = [(branch, self, map_index_of(context))]
        reporters += [(vars(task)["into"], task, -1) for task in later if getattr(task, "publishes", False)]
        announcers: dict[TableAddress, tuple[str, int]] = {}
        for table, (into, task, index) in itertools.product(tables, () if has_keyed_events(context) else reporters):
            if (address := TableAddress(self.iceberg_conn_id, table, into)).is_among(task.outlets):
                announcers.setdefault(address, (task.task_id, index))
        run = run_of(context, partition=partition, labels={**announcement_label(announcers), **(labels or {})})
        tries = tries_of(context)
        # Where a clear is meant to append again, what the tries before it did no longer matters.
        since = tries.first_since_clear_at if on_rerun == "append" else tries.first_at
        return replace(run, generation=tries.generation, first_attempt_at=since)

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
        "name": "load_name",
        "repartition": "alter_table=True",
        "table.delete()": "IcebergDeleteOperator",
        "table.update()": "IcebergUpdateOperator",
        "table.make_optional()": "IcebergAlterTableOperator(make_optional=...)",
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
                "parameters fills in the :names of a filter, but where= is not given as text. Give where=, or use "
                "sql_parameters for a query's values."
            )
        return where
    from ..spec.filter_parser import parse_filter

    return parse_filter(where, parameters)


def is_flag(value: object) -> bool:
    return str(value).strip().lower() in ("true", "false", "none", "")


def as_flag(name: str, value: object) -> bool:
    """A template renders False as the text "False", which Python takes for true."""
    if not is_flag(value):
        raise InvalidArgument(f"{name}={value!r} is neither true nor false. Give one of them.")
    return str(value).strip().lower() == "true"


def as_names(value: str | Sequence[str] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())
