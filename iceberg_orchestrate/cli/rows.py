"""The commands that work on the rows that pass a filter: update, delete and export."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from ..errors import CommitUnknown
from ..run import Run
from .loading import new_run
from .options import (
    Session,
    as_of_option,
    branch_option,
    combined,
    consent_options,
    format_option,
    in_session,
    pairs,
    snapshot_options,
    terms,
)
from .phrases import counted
from .terminal import confirm, progress_bar

if TYPE_CHECKING:
    from ..steps.result import StepResult

_edit_options = combined(
    branch_option,
    click.option("--run-id", metavar="ID", help="Names this change, so that a retry with the same ID does no more."),
    click.option("--job", metavar="NAME", help="The job that the run belongs to."),
    click.option("--step", metavar="NAME", help="Tells apart several writes of one run to one table."),
    click.option(
        "--generation",
        type=click.IntRange(0),
        default=0,
        metavar="N",
        help="Counts deliberate re-runs: raise it to redo the same --run-id.",
    ),
    consent_options,
    format_option(),
)


@dataclass(frozen=True)
class _Edit:
    """A change of the rows that pass a filter. Both functions take the branch and the Run."""

    verb: str
    count: Callable[[str, Run], int | None]  # None if the run has done it before
    make: Callable[[str, Run], StepResult]
    if_idle: str
    count_is: str = ""  # how the count is qualified, if it is not exact


@click.command()
@click.argument("table")
@click.option(
    "--set",
    "values",
    metavar="COLUMN=VALUE",
    multiple=True,
    callback=pairs,
    help="A column's new value, which is read as the column's type. Repeatable.",
)
@click.option("--set-null", metavar="A,B", multiple=True, callback=terms, help="The columns to set to null.")
@click.option("--where", metavar="FILTER", required=True, help="The rows to update; 'true' for all.")
@_edit_options
@in_session
def update(
    session: Session, table: str, values: dict[str, str], set_null: tuple[str, ...], where: str, **flags: Any
) -> None:
    """Set columns to given values in the rows that pass a filter, in one commit.

    Earlier snapshots keep the old values until they expire, so `undo` can take it back.
    """
    from ..steps.updating import rows_to_update, update_rows

    if not (values or set_null):
        raise click.UsageError("Say what to change, with --set or --set-null.")
    if both := [name for name in set_null if name in values]:
        raise click.UsageError(f"{both[0]!r} is in both --set and --set-null. Keep one.")
    given = session.writable(table), values | dict.fromkeys(set_null), where
    count, make = partial(rows_to_update, *given), partial(update_rows, *given)
    _edit(table, _Edit("update", count, make, "no row changed.", "up to "), **flags)


@click.command()
@click.argument("table")
@click.option("--where", metavar="FILTER", required=True, help="The rows to delete; 'true' for all.")
@_edit_options
@in_session
def delete(session: Session, table: str, where: str, **flags: Any) -> None:
    """Delete the rows that pass a filter, in one commit.

    Earlier snapshots keep the rows until they expire, so `undo` can take it back.
    """
    from ..steps.table_changes import delete_rows, rows_to_delete

    opened = session.writable(table)
    count, make = partial(rows_to_delete, opened, where), partial(delete_rows, opened, where)
    _edit(table, _Edit("delete", count, make, "no row passes the filter."), **flags)


def _edit(table: str, edit: _Edit, branch: str, dry_run: bool, yes: bool, output_format: str, **names: Any) -> None:
    from . import output

    run, past = new_run(**names), f"{edit.verb}d"
    place = table if branch == "main" else f"{table} (branch {branch})"
    count = edit.count(branch, run) if dry_run or not yes else None
    rows = f"{edit.count_is if count else ''}{counted(count or 0, 'row')}"
    if dry_run:
        record = {"table": table, "branch": branch, "dry_run": True, f"{past}_rows": count or 0}
        outcome = "this run was done before" if count is None else f"would {edit.verb} {rows}"
        output.show_one(output_format, record | {"skipped": count is None}, f"{place} (dry run): {outcome}.")
        return
    if count:
        confirm(f"{edit.verb.capitalize()} {rows} of {place}?", yes)
    try:
        done = edit.make(branch, run).to_json()
    except CommitUnknown as error:  # the id may be one that was made up here
        raise CommitUnknown(f"{error} To retry safely, repeat the command with --run-id {run.id}") from error
    if done["skipped"]:
        outcome = f"run {run.id} was done before, in snapshot {done['snapshot_id']}. Nothing was {past}."
    elif done["changed"]:
        outcome = f"{past} {counted(done[f'{past}_rows'], 'row')} in snapshot {done['snapshot_id']}, by run {run.id}"
    else:
        outcome = edit.if_idle
    output.show_one(output_format, done | {"run_id": run.id}, f"{place}: {outcome}")


@click.command()
@click.argument("table")
@click.argument("file")
@click.option("--where", metavar="FILTER", help="Only these rows.")
@click.option("--columns", metavar="A,B", multiple=True, callback=terms, help="Only these columns.")
@snapshot_options
@as_of_option
@click.option(
    "--format",
    "file_format",
    type=click.Choice(["parquet", "csv"]),
    help="The file's format, if its suffix does not say.",
)
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
@click.option(
    "--storage-option",
    metavar="KEY=VALUE",
    multiple=True,
    callback=pairs,
    help="An fsspec option for FILE's URL, such as a credential.",
)
@format_option("--output-format")
@in_session
def export(
    session: Session,
    table: str,
    file: str,
    columns: tuple[str, ...],
    file_format: str | None,
    overwrite: bool,
    storage_option: dict[str, str],
    output_format: str,
    **at: Any,
) -> None:
    """Write a table's rows to a Parquet or CSV file.

    FILE is a path or a URL. It appears only once it is whole.
    """
    from ..maintenance.results import human_bytes
    from ..steps.export import ExportFile, export
    from . import output

    storage = {key: {"true": True, "false": False}.get(text.lower(), text) for key, text in storage_option.items()}
    target, rows = ExportFile(file, file_format, storage), session.table(table).scan(columns=columns or None, **at)
    with progress_bar() as progress:
        done = export(rows, target, overwrite=overwrite, progress=lambda count: progress("writing rows", count, 0))
    origin = f" of snapshot {done.snapshot_id}" if done.snapshot_id else ""
    outcome = f"exported {counted(done.rows, 'row')}{origin} to {done.path}, {human_bytes(done.size_bytes)}"
    output.show_one(output_format, vars(done), f"{done.table}: {outcome}.")
