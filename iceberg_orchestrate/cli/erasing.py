"""The command erase."""

from __future__ import annotations

import click

from .loading import new_run
from .options import Session, catalog_name, consent_options, format_option, in_session
from .phrases import counted
from .terminal import confirm, note

_CSV_KEYS = ("table", "dry_run", "erased_rows", "expired_snapshots", "deleted_files", "complete", "skipped")


# Click would quote the words that it does not expect, and they may be the parts of a filter without its quotes.
@click.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
@click.argument("target")
@click.option("--where", metavar="FILTER", required=True, help="The rows to erase. Its values are never shown.")
@click.option("--force", is_flag=True, help="Go on although a tag, a lagging consumer or a Flink job needs the rows.")
@consent_options
@format_option()
@in_session
def erase(session: Session, target: str, where: str, force: bool, dry_run: bool, yes: bool, output_format: str) -> None:
    """Remove rows from every branch and snapshot, and their values from storage.

    TARGET is a table or a namespace. It shows its plan and asks first. There is no way back.
    """
    from ..maintenance.erasure_result import raise_if_incomplete
    from ..steps.erasure import EraseRequest
    from . import output

    if click.get_current_context().args or target.startswith("-"):
        raise click.UsageError("There are unknown arguments. Check the flags, and put the whole filter in quotes.")
    catalog, run = session.catalog, new_run(job="erase")
    is_table = "." in catalog_name(target) and catalog.table_exists(target)
    session.tables(target)  # it names the nearest table or namespace, if this is neither
    request = EraseRequest(target if is_table else None, None if is_table else target, where, force=force)
    if not (dry_run or yes):
        plans = request.carry_out(catalog, run, dry_run=True)
        for line in (line for plan in plans for line in str(plan).split("\n")):
            note(line)
        is_refused = not force and any(each.held_by for plan in plans for each in (plan, *plan.companions))
        tables = counted(sum(not plan.skipped for plan in plans), "table")
        confirm(f"Erase from {tables}? Rows and snapshots cannot be recovered.", is_refused)
    results = request.carry_out(catalog, run, dry_run)
    if output_format == "json":
        output.show_json([result.to_json() for result in results])
    elif output_format == "csv":
        output.show_csv([each.to_json() for result in results for each in (result, *result.companions)], _CSV_KEYS)
    else:
        for line in (line for result in results for line in str(result).split("\n")):
            output.say(line)
    raise_if_incomplete(results)
