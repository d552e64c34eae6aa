"""The commands that take rows out of a table: delete and export."""

from __future__ import annotations

from typing import Any

import click

from ..errors import CommitUnknown
from .loading import new_run
from .options import (
    Session,
    as_of_option,
    branch_option,
    consent_options,
    format_option,
    in_session,
    pairs,
    snapshot_options,
    terms,
)
from .phrases import counted
from .terminal import confirm, progress_bar


@click.command()
@click.argument("table")
@click.option("--where", metavar="FILTER", required=True, help="The rows to delete; 'true' for all.")
@branch_option
@click.option("--run-id", metavar="ID", help="Names this delete, so that a retry with the same ID deletes no more.")
@click.option("--job", metavar="NAME", help="The job that the run belongs to.")
@click.option("--step", metavar="NAME", help="Tells apart several writes of one run to one table.")
@click.option("--generation", type=click.IntRange(0), default=0, metavar="N", help="Raise it to redo a run on purpose.")
@consent_options
@format_option()
@in_session
def delete(
    session: Session, table: str, where: str, branch: str, dry_run: bool, yes: bool, output_format: str, **names: Any
) -> None:
    """Delete the rows that pass a filter, in one commit.

    Earlier snapshots keep the rows until they expire, so `undo` can take it back.
    """
    from ..steps.table_changes import delete_rows, rows_to_delete
    from . import output

    opened, run = session.writable(table), new_run(**names)
    place = table if branch == "main" else f"{table} (branch {branch})"
    count = rows_to_delete(opened, where, branch, run) if dry_run or not yes else None
    if dry_run:
        record = {"table": table, "branch": branch, "dry_run": True, "deleted_rows": count or 0}
        outcome = "this run was done before" if count is None else f"would delete {counted(count, 'row')}"
        output.show_one(output_format, record | {"skipped": count is None}, f"{place} (dry run): {outcome}.")
        return
    if count:
        confirm(f"Delete {counted(count, 'row')} of {place}?", yes)
    try:
        done = delete_rows(opened, where, branch, run).to_json()
    except CommitUnknown as error:  # the id may be one that was made up here
        raise CommitUnknown(f"{error} To retry safely, repeat the command with --run-id {run.id}") from error
    if done["skipped"]:
        outcome = f"run {run.id} was done before, in snapshot {done['snapshot_id']}. Nothing was deleted."
    elif done["changed"]:
        outcome = f"deleted {counted(done['deleted_rows'], 'row')} in snapshot {done['snapshot_id']}, by run {run.id}"
    else:
        outcome = "no row passes the filter."
    output.show_one(output_format, done | {"run_id": run.id}, f"{place}: {outcome}")


@click.command()
@click.argument("table")
@click.argument("file")
@click.option("--where", metavar="FILTER", help="Only these rows.")
@click.option("--columns", metavar="A,B", multiple=True, callback=terms, help="Only these columns.")
@snapshot_options
@as_of_option
@click.option("--format", "file_format", type=click.Choice(["parquet", "csv"]), help="If FILE's suffix does not say.")
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
@click.option(
    "--storage-option", metavar="KEY=VALUE", multiple=True, callback=pairs, help="For fsspec, to write the file."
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
