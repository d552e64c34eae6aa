"""Asset checks that run before the rows are published."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import dagster as dg

from ..errors import AuditFailed, InvalidArgument
from ..scan.table_scan import Scan
from ..steps.output import Output
from ..write.audit import Check
from . import internals, reports

_KEY = "iceberg/audit"

AuditFunction = Callable[[Scan], Any]


@dataclass(frozen=True)
class Audit:
    function: AuditFunction
    whole_table: bool


def audit_check(
    *, asset: Any, name: str | None = None, description: str | None = None, whole_table: bool = False
) -> Callable[[AuditFunction], dg.AssetChecksDefinition]:
    """Like `@asset_check`, but the check runs before the rows are published, and a failure keeps them out.

    The function gets a `Scan` of the staged rows, and returns a bool or an `AssetCheckResult`, or raises. A failure
    with the severity `WARN` still publishes. Once it is in your `Definitions`, it runs on every write of the asset,
    even in a run that does not select it.

    Args:
        asset: The asset to guard, or its key.
        name: The check's name. By default, the function's.
        description: Its description. By default, the function's docstring.
        whole_table: Scan the whole table, and not only the run's partitions.

    Example:
        >>> from iceberg_orchestrate.dagster import audit_check
        >>> @audit_check(asset="orders")
        ... def no_refunds(staged):
        ...     return staged.filter("amount < 0").count() == 0
    """

    def decorate(function: AuditFunction) -> dg.AssetChecksDefinition:
        key = dg.AssetCheckKey(dg.AssetKey.from_coercible_or_definition(asset), name or function.__name__)

        @dg.asset_check(
            asset=asset,
            name=key.name,
            blocking=True,
            description=description or function.__doc__,
            metadata={_KEY: internals.wrap_object(Audit(function, whole_table))},
        )
        def check(context: dg.AssetCheckExecutionContext, rows: Scan) -> dg.AssetCheckResult:
            # After a write, this step ties the audit's verdict to the materialization. Alone, it checks the table.
            for done in reversed(internals.check_evaluations(context)):
                if done.asset_check_key == key:
                    return dg.AssetCheckResult(
                        passed=done.passed, severity=done.severity, description=done.description, metadata=done.metadata
                    )
            return _as_result(function(rows))

        return check

    return decorate


def audits_of(context: dg.OutputContext, to: Output, verdicts: list[dg.AssetCheckEvaluation]) -> list[Check]:
    execution = internals.Execution.of(context)
    if execution is None or not context.has_asset_key:
        return []

    def reporting(spec: dg.AssetCheckSpec, audit: Audit) -> Check:
        def check(staged: Scan) -> bool:
            if to.slices and not audit.whole_table:
                staged = to.catalog.table(to.table).scan(to.owned_rows(staged.schema), snapshot_id=staged.snapshot_id)
            try:
                result = _as_result(audit.function(staged))
            except Exception as error:
                report(dg.AssetCheckResult(passed=False, description=f"{type(error).__name__}: {error}"), staged)
                raise
            report(result, staged)
            return result.passed or result.severity == dg.AssetCheckSeverity.WARN

        def report(result: dg.AssetCheckResult, staged: Scan) -> None:
            metadata = reports.identity(to.table, to.branch, staged.snapshot_id) | dict(result.metadata)
            facts = result.passed, metadata, None, result.severity, result.description
            verdicts.append(dg.AssetCheckEvaluation(spec.asset_key, spec.name, *facts))

        check.__name__ = spec.name
        return check

    specs = execution.check_specs(context.asset_key)
    found = ((spec, internals.unwrap_object(spec.metadata.get(_KEY))) for spec in specs)
    return [reporting(spec, audit) for spec, audit in found if isinstance(audit, Audit)]


@contextmanager
def verdicts_reported(execution: internals.Execution | None) -> Iterator[list[dg.AssetCheckEvaluation]]:
    """They are stored once the outcome is known, so that a failed one can say where its rows are."""
    verdicts: list[dg.AssetCheckEvaluation] = []
    failure = None
    try:
        yield verdicts
    except AuditFailed as error:
        failure = error
        raise
    finally:
        for verdict in verdicts:
            if failure and not verdict.passed:
                place = f" The rows are on the branch {failure.branch!r}." if failure.branch else ""
                note = f"Nothing was published, and {verdict.metadata[reports.BRANCH].value!r} is untouched.{place}"
                staged = {"iceberg/audit_branch": dg.MetadataValue.text(failure.branch)}
                description = f"{verdict.description or ''} {note}".strip()
                verdict = internals.changed(verdict, description=description, metadata={**verdict.metadata, **staged})
            if execution:
                execution.report_check(verdict)


def _as_result(outcome: Any) -> dg.AssetCheckResult:
    if isinstance(outcome, dg.AssetCheckResult):
        return outcome
    outcome = outcome.as_py() if hasattr(outcome, "as_py") else outcome.item() if hasattr(outcome, "item") else outcome
    if outcome is not None and not isinstance(outcome, bool):
        raise InvalidArgument(f"An audit returned {outcome!r:.80}. Return True, False or an AssetCheckResult.")
    return dg.AssetCheckResult(passed=outcome is not False)
