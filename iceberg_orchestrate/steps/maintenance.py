"""A table's maintenance, spread over an orchestrator's tasks: plan, rewrite each unit, and finish.

The stages pass plain JSON. None of them raises: a failure is an "error" in what it returns, and `finish` reports them
all. So one unit or table stops no other, and what succeeded is committed.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from ..api.table import Table
from ..errors import IcebergError, import_extra, pass_on_if_interrupt, require_choice
from ..maintenance import upkeep
from ..maintenance.compaction import Executor
from ..maintenance.policy import MaintenancePolicy
from ..maintenance.results import MaintenanceResult, no_progress
from ..maintenance.upkeep import MaintenanceReport
from ..run import Run, RunOn
from ..storage.redaction import redact

logger = logging.getLogger("iceberg_orchestrate")

Json = dict[str, Any]

EXECUTORS: tuple[RunOn, ...] = get_args(RunOn)
NO_RESULT = "Its task ended without a result. See that task's log."  # the cause, for a task that was killed


def executor_named(name: str) -> Executor | None:
    """The value for `executor=` of `Table.compact`, `Table.maintain` and `Catalog.maintain`."""
    require_choice("executor", name, EXECUTORS)
    if name == "local":
        return None
    import_extra("ray", "ray")
    from ..engines.ray_compaction import ray_executor

    return ray_executor


@dataclass(frozen=True)
class TableMaintenance:
    """The stages for one table. Each opens it anew, since reaching the catalog can fail like the rest."""

    name: str
    open_table: Callable[[], Table]
    policy: MaintenancePolicy

    def plan(self, max_units: int) -> Json:
        """The "units" for `rewrite`. With an "error" there are none."""
        return {"units": []} | self._attempt(lambda t: {"units": t.plan_compaction(self.policy, max_units=max_units)})

    def rewrite(self, unit: Json) -> Json:
        """Write one unit's files, and commit nothing. Gives its result for `finish`, or an "error"."""
        return self._attempt(lambda table: table.run_compaction(unit))

    def finish(
        self, results: Sequence[Json], run: Run, *, plan_error: str | None, waiting: int = 0, run_on: str = "local"
    ) -> MaintenanceReport:
        """Commit the units that succeeded as one snapshot, and do the rest of the policy.

        `waiting` units were planned and left for the next run. The report's `error` has the failures of all stages.
        """
        done = [result for result in results if "error" not in result]
        causes = [result["error"] for result in results if "error" in result]
        committed: list[MaintenanceResult] = []

        def commit_and_go_on(table: Table) -> Json:
            committed.extend([table.commit_compaction(done, run=run)] if done else [])
            # What a complete compaction leaves is small. The work of a missing unit may be too much for this task.
            may_compact = not (plan_error or causes or waiting)
            executor = executor_named(run_on)
            rest = upkeep.maintain(table._writable, self.policy, executor, False, run, no_progress, may_compact)
            return {"report": rest}

        outcome = self._attempt(commit_and_go_on)
        problems = [f"Planning the compaction failed: {plan_error}"] if plan_error else []
        if causes:
            others = ", and the others are committed" if committed else ""
            problems += [f"{len(causes)} of {len(results)} compaction units failed{others}. First cause: {causes[0]}"]
        if outcome.get("error") not in (None, plan_error):
            problems += [f"{'Finishing then failed too: ' if problems else ''}{outcome['error']}"]
        report: MaintenanceReport = outcome.get("report") or MaintenanceReport(self.name)
        return replace(report, actions=(*committed, *report.actions), error=" ".join(problems) or None)

    def _attempt(self, work: Callable[[Table], Json]) -> Json:
        table = None
        try:
            return work(table := self.open_table())
        except Exception as error:
            pass_on_if_interrupt(error)
            is_ours = isinstance(error, IcebergError)
            text = str(error) if is_ours else f"{type(error).__name__}: {error}"
            cause = redact(text, table._handle.backend.properties if table else {})
            logger.error("%s: %s", self.name, cause, exc_info=not is_ours and cause == text)  # a traceback has no mask
            return {"error": cause}


def share_out(plans: Iterable[Json], room: int) -> tuple[list[Json], Json]:
    """The units of all tables as one list of at most `room`. And by table: its "shares" of it, and units "waiting"."""
    work: list[Json] = []
    shares, waiting = {}, {}
    for planned in plans:
        table, taken = planned["table"], planned["units"][: room - len(work)]
        shares[table] = list(range(len(work), len(work) + len(taken)))
        work += [{"table": table, "number": number, "unit": unit} for number, unit in enumerate(taken, 1)]
        if left := len(planned["units"]) - len(taken):
            waiting[table] = left
            logger.warning("%s: %d units wait for the next run, since a run has at most %d.", table, left, room)
    return work, {"shares": shares, "waiting": waiting}


def before_and_after(report: MaintenanceReport) -> Json:
    """A report that has no error, as flat values for a UI."""
    actions = report.actions
    values: Json = {"summary": "; ".join(str(a).removeprefix(f"{a.table}: ") for a in actions) or "nothing to do"}
    for figure in ("data_files", "delete_files", "size_bytes", "manifests", "snapshots"):
        values |= {f"{figure}_{when}": getattr(getattr(report, when), figure) for when in ("before", "after")}
    return values | {"deleted_bytes": sum(action.deleted_bytes for action in actions)}


def raise_if_failed(report: MaintenanceReport) -> None:
    """Fail the table's last task, in the same words under every orchestrator."""
    if report.error:
        raise IcebergError(f"The maintenance of {report.table} failed. {report.error}")
