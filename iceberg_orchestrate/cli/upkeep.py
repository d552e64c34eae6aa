"""The commands health and maintain."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import IcebergError
from ..maintenance.policy import MaintenancePolicy
from .failures import Exit, exit_if_failed, explain, for_each
from .loading import new_run
from .mending import Commands
from .options import Session, catalog_name, combined, consent_options, duration, format_option, in_session, terms
from .phrases import BRANCH_KINDS, counted, span, worst_lag
from .terminal import confirm, note, progress_bar

if TYPE_CHECKING:
    from ..api.table import Table
    from ..maintenance.health import Health
    from ..maintenance.upkeep import MaintenanceReport
    from .output import Record, View

_DEFAULT = MaintenancePolicy()
_HEALTH_COUNTS = ("small_files", "expirable_snapshots", "reclaimable_files", "reclaimable_bytes")
_ACTION_COUNTS = ("rewritten_files", "added_files", "expired_snapshots", "deleted_files", "deleted_bytes")


def _policy_option(name: str, text: str, **settings: Any) -> Callable[[Any], Any]:
    """Unset, it is None, so that a flag that was given can be told from the policy's default."""
    default = getattr(_DEFAULT, name)
    if settings.get("callback") is duration:
        default = span(default.total_seconds()).replace(" ", "")
    text += f"  [default: {default}]" if default and default is not True else ""
    return click.option("--" + name.replace("_", "-"), name, default=None, help=text, **settings)


_COUNT: dict[str, Any] = {"type": click.IntRange(1), "metavar": "N"}
_AGE: dict[str, Any] = {"callback": duration, "metavar": "AGE"}
_policy_options = combined(
    _policy_option("older_than", "Expire snapshots older than this.", **_AGE),
    _policy_option("retain_last", "Keep at least N snapshots.", **_COUNT),
    _policy_option("min_input_files", "Compact a partition once it has N small files.", **_COUNT),
    _policy_option("target_file_size_bytes", "The size of compacted files.", **_COUNT),
    _policy_option(
        "strategy",
        "binpack combines small files; sort and zorder also reorder the rows.",
        type=click.Choice(["binpack", "sort", "zorder"]),
    ),
    _policy_option("sort_by", "The order for sort or zorder.", metavar="TERMS", multiple=True, callback=terms),
)


def _policy(flags: dict[str, Any], tables: list[Table]) -> MaintenancePolicy:
    given = {name: value for name, value in flags.items() if value is not None and value != ()}
    policy = MaintenancePolicy(**given)
    for table in tables if given else ():
        try:
            effective = policy.for_table(table.properties)
        except IcebergError:  # the work on this table meets it again, and reports it
            continue
        for name in (name for name in given if getattr(effective, name) != getattr(policy, name)):
            note(f"Warning: {table.name} has a property that sets {name} to {getattr(effective, name)}, and it wins.")
    return policy


@click.command()
@click.argument("target", required=False)
@click.option(
    "--html",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write an HTML page of charts to this file.",
)
@click.option("--check", is_flag=True, help="Exit with code 8 if a table needs attention.")
@_policy_options
@format_option()
@in_session
def health(
    session: Session, target: str | None, html: Path | None, check: bool, output_format: str, **flags: Any
) -> None:
    """Show what needs maintenance, and what that would free.

    TARGET is a table or a namespace; by default, the whole catalog. Only metadata is read.
    """
    from . import page

    tables = session.tables(target)
    policy, commands = _policy(flags, tables), Commands.of(session, target)
    if html:
        surveys, failures = for_each(session, tables, lambda table: page.survey(table, policy))
        found = [survey.health for survey in surveys]
        title = tables[0].name if len(tables) == 1 and target and "/" in target else target
        title = title or f"catalog {session.catalog.name}"
        html.write_text(page.render(title, surveys, failures, commands), encoding="utf-8")
    else:
        found, failures = for_each(session, tables, lambda table: table.health(policy))
    _show_health(found, output_format, commands)
    if html:
        note(f"Wrote {html}.")
    exit_if_failed(failures)
    if check and not all(table.healthy for table in found):
        raise click.exceptions.Exit(Exit.UNHEALTHY)


def _show_health(found: list[Health], output_format: str, commands: Commands) -> None:
    from ..maintenance.results import Figures
    from . import output

    if output_format == "json":
        documents = [table.to_json() for table in found]
        for table, document in zip(found, documents, strict=True):
            for finding, shown in zip(table.findings, document["findings"], strict=True):
                shown["command"] = commands.mending(table.table, finding)
        output.show_json(documents)
        return
    records = [
        vars(t) | vars(t.figures) | {"healthy": t.healthy, "findings": [f.kind for f in t.findings]} for t in found
    ]
    view: View = {
        "table": "table",
        "status": lambda table: "ok" if table["healthy"] else counted(len(table["findings"]), "finding"),
        "consumer lag": lambda table: worst_lag(table["consumers"]),
        "files": "data_files",
        "small": "small_files",
        "size": lambda table: output.Size(table["size_bytes"]),
        "snapshots": "snapshots",
        "can free": lambda table: output.Size(table["reclaimable_bytes"]),
    }
    keys = ("table", "healthy", *Figures.__match_args__, *_HEALTH_COUNTS, "findings")
    output.show(output_format, records, keys, view, "There are no tables to show.")
    for table in found if output_format == "table" else ():
        lines = list(_advice(table, commands))
        for line in ["", *lines] if lines else ():
            output.say(line)


def _advice(health: Health, commands: Commands) -> Iterator[str]:
    """The findings, each group followed by its command. Then the branches that writes have left, if still recent."""
    for command, findings in commands.grouped(health).items():
        yield from (f"{health.table}: {finding.message}" for finding in findings)
        yield from [f"  {command}"] if command else ()
    yield from (f"{health.table}: Note: expiry is held back. {reason}" for reason in health.held_back)
    if health.ignored_properties:
        yield f"{health.table}: Note: these properties are ignored: {', '.join(health.ignored_properties)}."
    for branch in health.branches:
        if branch.kind in BRANCH_KINDS and not branch.stale:
            about = f"{BRANCH_KINDS[branch.kind]}; idle for {span(branch.seconds_idle)}"
            yield f"{health.table}: Note: there is a branch {branch.name!r} ({about})."


@click.command()
@click.argument("target")
@_policy_options
@click.option("--compact/--no-compact", default=None, help="Rewrite small files.  [default: yes]")
@click.option("--expire/--no-expire", default=None, help="Expire old snapshots.  [default: yes]")
@_policy_option("remove_orphans", "Also delete the files that no snapshot uses.", is_flag=True)
@_policy_option("orphans_older_than", "With --remove-orphans: keep files younger than this.", **_AGE)
@consent_options
@format_option()
@in_session
def maintain(session: Session, target: str, dry_run: bool, yes: bool, output_format: str, **flags: Any) -> None:
    """Compact, expire and clean up, as far as `health` calls for it.

    TARGET is a table or a namespace. It shows its plan and asks first. A table's own properties win over the flags.
    """
    tables = session.tables(catalog_name(target))
    policy = _policy(flags, tables)
    if dry_run or yes:
        reports = _maintain(session, tables, policy, dry_run)
    else:
        plans = _maintain(session, tables, policy, dry_run=True)
        due = {plan.table: lines for plan in plans if (lines := _planned(plan))}
        for line in (line for lines in due.values() for line in lines):
            note(line)
        confirm(f"Maintain {counted(len(due), 'table')}? Deleted snapshots and files cannot be recovered.", not due)
        done = _maintain(session, [table for table in tables if table.name in due], policy, dry_run=False)
        reports = list(({plan.table: plan for plan in plans} | {report.table: report for report in done}).values())
    _show_reports(reports, output_format)
    failures = {report.table: report.error for report in reports if report.error}
    for report in reports:
        if left := sum(action.failed_deletes for action in report.actions):
            failures[report.table] = f"{counted(left, 'file')} could not be deleted. --remove-orphans will find them."
    exit_if_failed(failures)


def _planned(plan: MaintenanceReport) -> list[str]:
    """A dry run names no aged-out ref and counts no unused delete file, so there the findings speak for it."""
    lines = []
    for action in plan.actions:
        findings = [f for f in plan.health.findings if f.action == action.action] if plan.health else []
        if action.dropped_refs or not action.changed:
            lines += [f"{plan.table}: {finding.message}" for finding in findings]
        lines += [str(action)] * action.changed
    # Expiry that is only held back is nothing to ask about. The report says so anyway.
    return lines and lines + [str(action) for action in plan.actions if action.held_back and not action.changed]


def _maintain(
    session: Session, tables: list[Table], policy: MaintenancePolicy, dry_run: bool
) -> list[MaintenanceReport]:
    from ..maintenance.upkeep import MaintenanceReport

    run = new_run(job="maintain")

    def one(table: Table) -> MaintenanceReport:
        def report(stage: str, done: int, total: int) -> None:
            progress(f"{table.name}: {stage}", done, total)

        try:
            report("planning", 0, 1)
            return table.maintain(policy, dry_run=dry_run, run=run, progress=report)
        except IcebergError as error:
            if len(tables) == 1:
                raise
            return MaintenanceReport(table.name, error=explain(error, session))

    with progress_bar() as progress:
        return list(map(one, tables))


def _show_reports(reports: list[MaintenanceReport], output_format: str) -> None:
    from . import output

    if output_format == "json":
        output.show_json([report.to_json() for report in reports])
    elif output_format == "csv":
        actions: list[Record] = [action.to_json() for report in reports for action in report.actions]
        output.show_csv(actions, ("table", "action", "dry_run", *_ACTION_COUNTS, "failed_deletes", "snapshot_ids"))
    else:
        for line in (line for report in reports if not report.error for line in str(report).split("\n")):
            output.say(line)
