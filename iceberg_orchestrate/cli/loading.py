"""The command load."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import click

from ..errors import CommitUnknown
from ..files.options import ReadOptions
from ..run import BAD_ROWS, MATCH_OUTSIDE, MODES, NEW_FILES_OPTIONS, ON_CHANGE, ON_RERUN, Run
from .options import (
    Session,
    branch_option,
    catalog_name,
    combined,
    consent_options,
    duration,
    format_option,
    in_session,
    moment,
    pairs,
    schema_file,
    terms,
)
from .phrases import counted, row_changes
from .terminal import can_ask, confirm, progress_bar

if TYPE_CHECKING:
    from ..steps.dry_run import Rehearsal
    from ..steps.output import Output
    from ..steps.result import StepResult

_READ_FIELDS = dataclasses.fields(ReadOptions)


def _read_option(field: dataclasses.Field[Any]) -> Callable[[Any], Any]:
    flag, text = "--" + field.name.replace("_", "-"), field.metadata["help"]
    if str(field.type).startswith("tuple"):
        return click.option(flag, multiple=True, help=f"{text} Repeatable.")
    metavar = "N" if str(field.type).startswith("int") else None
    return click.option(flag, is_flag=field.default is False, default=None, metavar=metavar, help=text)


@click.command()
@click.argument("table")
@click.argument("sources", metavar="FILE...", nargs=-1, required=True)
@click.option("--mode", type=click.Choice(MODES), help="How to write the rows. By default append or, with --on, merge.")
@click.option("--on", metavar="A,B", multiple=True, callback=terms, help="The key columns of an upsert or a merge.")
@click.option(
    "--order-by",
    metavar="A,B",
    multiple=True,
    callback=terms,
    help="In a merge, the row with the greatest value in these columns wins for each key.",
)
@click.option(
    "--delete-when", metavar="FILTER", help="In a merge, rows of the files that pass FILTER delete their key."
)
@click.option("--exclude", metavar="A,B", multiple=True, callback=terms, help="Columns that a merge does not store.")
@click.option(
    "--delete-missing",
    metavar="[FILTER]",
    is_flag=False,
    flag_value="true",
    help="Delete the table's rows, or those that pass FILTER, whose key is not in the files.",
)
@click.option("--history", is_flag=True, help="Keep every version of a row, in valid_from and valid_to.")
@click.option(
    "--track",
    metavar="A,B",
    multiple=True,
    callback=terms,
    help="With --history: the columns whose change opens a new version.",
)
@click.option("--where", metavar="FILTER", help="What an overwrite replaces. Every loaded row must pass it.")
@click.option("--evolve-schema", is_flag=True, help="Add the columns that the table lacks.")
@click.option(
    "--replace-schema", is_flag=True, help="With an overwrite of the whole table: give the table the files' columns."
)
@click.option(
    "--match-outside",
    type=click.Choice(MATCH_OUTSIDE),
    default="warn",
    help="What to do when an upsert's key matches a row outside --where.",
)
@branch_option
@click.option("--run-id", metavar="ID", help="Names this load, so that a retry with the same ID loads nothing more.")
@click.option("--job", metavar="NAME", help="The job that the run belongs to.")
@click.option("--step", metavar="NAME", help="Tells apart several loads of one run into one table.")
@click.option(
    "--generation",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Counts deliberate re-runs: raise it to redo the same --run-id.",
)
@click.option(
    "--on-rerun",
    type=click.Choice(ON_RERUN),
    default="skip",
    help="What an append does when its run is redone with --generation. By default, skip.",
)
@click.option(
    "--partition-by",
    metavar="TERMS",
    multiple=True,
    callback=terms,
    help="A new table's partitioning, such as day(ts),region.",
)
@click.option(
    "--sort-by", metavar="TERMS", multiple=True, callback=terms, help="A new table's sort order, such as 'id,ts desc'."
)
@click.option(
    "--format-version", type=click.IntRange(1, 3), default=2, metavar="N", help="A new table's Iceberg format version."
)
@click.option(
    "--table-property",
    "table_properties",
    metavar="KEY=VALUE",
    multiple=True,
    callback=pairs,
    help="A property of a new table. Repeatable.",
)
@click.option("--schema", metavar="FILE", callback=schema_file, help="A new table's columns, as JSON.")
@click.option("--alter-table", is_flag=True, help="Also apply the flags for a new table to an existing one.")
@click.option("--new-only", is_flag=True, help="Load only the files that the table has not loaded.")
@click.option(
    "--load-name", metavar="NAME", help="With --new-only: the name under which the loaded files are recorded."
)
@click.option(
    "--on-change", type=click.Choice(ON_CHANGE), help="With --new-only: what to do when a loaded file has changed."
)
@click.option(
    "--bad-rows",
    type=click.Choice(BAD_ROWS),
    help="With --new-only: fail on a row that cannot be read, or put it in TABLE__quarantine.",
)
@click.option("--max-bad-share", type=float, metavar="0..1", help="The share of a file's rows that may be quarantined.")
@click.option("--file-column", metavar="NAME", help="With --new-only: a column that gets the path of each row's file.")
@click.option(
    "--max-files", type=click.IntRange(1), metavar="N", help="With --new-only: the most files for one commit."
)
@click.option(
    "--min-age", metavar="DURATION", callback=duration, help="With --new-only: leave younger files for later."
)
@click.option(
    "--loaded-until",
    metavar="TIME",
    callback=moment,
    help="With --new-only: treat files last modified up to TIME as already loaded.",
)
@combined(*map(_read_option, _READ_FIELDS))
@click.option(
    "--storage-option",
    metavar="KEY=VALUE",
    multiple=True,
    callback=pairs,
    help="An fsspec option for the files' URLs, such as a credential.",
)
@consent_options
@format_option("--output-format")
@in_session
def load(
    session: Session,
    table: str,
    sources: tuple[str, ...],
    storage_option: dict[str, str],
    dry_run: bool,
    yes: bool,
    output_format: str,
    **flags: Any,
) -> None:
    """Write files to a table in one commit, creating it if need be.

    Each FILE is a path, a folder, a glob or a URL, of CSV, TSV, JSON, JSON Lines, Parquet, Avro, ORC or Excel.
    A bad row commits nothing, unless --new-only is given with --bad-rows quarantine.
    """
    from ..files import read_files
    from ..steps.dry_run import rehearse, rows_at_stake
    from ..steps.options import new_files_from, output_from
    from ..steps.step import Step
    from . import output

    given = {field.name: flags.pop(field.name) for field in _READ_FIELDS}
    options = ReadOptions.from_mapping({name: value for name, value in given.items() if value != ()})
    storage = {key: {"true": True, "false": False}.get(text.lower(), text) for key, text in storage_option.items()}
    asked = {name: flags.pop(name) for name in NEW_FILES_OPTIONS}
    feed = new_files_from(flags.pop("new_only"), sources, options, storage, asked)
    run = new_run(*map(flags.pop, ("run_id", "job", "step", "generation")))
    flags |= {name: flags[name] or None for name in ("partition_by", "track")}
    to = output_from(session.catalog, catalog_name(table), run=run, timezone=options.timezone, **flags)
    step = Step(lambda: [to])
    # In a script the mode itself is the consent: an overwrite deletes no file, and `undo` takes it back.
    at_stake = rows_at_stake(to) if dry_run or (can_ask() and not yes) else 0
    if at_stake and not dry_run:
        confirm(_question(to, table, at_stake), yes)

    def batches() -> Iterator[Any]:
        """A generator, so that a retry finds its first attempt even if the files have been moved since."""
        progress("checking files", 0, 0)
        rows = read_files(sources, schema=step.expected_schema(), options=options, storage_options=storage)
        rows.on_progress = lambda done: progress("loading rows", done, 0)
        yield rows  # whole, since its batches alone do not say which values the files lack

    with progress_bar() as progress:
        if dry_run:
            record, sentence = _rehearsed(to, rehearse(to, feed or batches()), at_stake)
        else:
            try:
                record, sentence = _written(step.commit([(to, feed or batches())])[0], run)
            except CommitUnknown as error:  # the id may be one that was made up here
                raise CommitUnknown(f"{error} To retry safely, repeat the command with --run-id {run.id}") from error
    output.show_one(output_format, record, sentence)
    if output_format == "table" and record.get("new_columns"):
        output.show_table(record["new_columns"], {"new column": "name", "type": "type"})


def new_run(run_id: str | None = None, job: str | None = None, step: str | None = None, generation: int = 0) -> Run:
    """Work that was given no id gets one of its own, so that `history` can show it and `undo` can name it."""
    chosen = os.urandom(8).hex() if run_id is None else run_id
    return Run(chosen, orchestrator="cli", job=job, step=step, generation=generation)


def _question(to: Output, table: str, rows: int) -> str:
    from ..steps.actions import Merge

    if not isinstance(to.chosen, Merge):
        return f"Replace {_replaced(to, rows)} of {table}?"
    return f"{'Close' if to.chosen.rules.history else 'Delete'} {_replaced(to, rows)} of {table} that the files lack?"


def _replaced(to: Output, rows: int) -> str:
    return f"{'' if to.chosen.replaces_all else 'up to '}{counted(rows, 'row')}"


def _written(written: StepResult, run: Run) -> tuple[dict[str, Any], str]:
    record = written.to_json() | {"run_id": run.id}
    if record["skipped"]:
        outcome = f"run {run.id} was loaded before, in snapshot {record['snapshot_id']}. Nothing was written."
    elif record["changed"]:
        outcome = f"{row_changes(record)} rows in snapshot {record['snapshot_id']}, by run {run.id}"
        outcome += _of_files(written.figures)
    elif written.is_idle:
        outcome = "no file is new."
    else:
        outcome = "no row changed." if written.state else "no table was created, since the files have no rows."
    return record, f"{written.table}: {outcome}"


def _of_files(figures: Mapping[str, int]) -> str:
    bad = f", with {counted(figures['bad_rows'], 'bad row')} set aside" if figures.get("bad_rows") else ""
    return f", from {counted(figures['loaded_files'], 'file')}{bad}" if figures else ""


def _rehearsed(to: Output, found: Rehearsal, at_stake: int) -> tuple[dict[str, Any], str]:
    columns = [{"name": name, "type": kind} for name, kind in found.new_columns]
    record = {"table": to.table, "dry_run": True, **vars(found), "new_columns": columns, "replaces_rows": at_stake}
    record |= record.pop("figures")
    outcome = f"would {'create the table and ' * found.creates_table}load {counted(found.rows, 'row')}"
    outcome += _of_files(found.figures)
    outcome += f", replacing {_replaced(to, at_stake)}" if at_stake else ""
    return record, f"{to.table} (dry run): {'this run was loaded before' if found.skipped else outcome}."
