"""The commands that only read: scan, tables, describe, history, files and lineage."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from ..errors import InvalidArgument
from .failures import exit_if_failed, for_each
from .options import Session, as_of_option, format_option, in_session, snapshot_options, terms
from .phrases import counted, row_changes
from .terminal import note, progress_bar

if TYPE_CHECKING:
    from .output import Record, View

_PREVIEW_ROWS = 100
_LISTED = ("table", "records", "data_files", "size_bytes", "snapshots", "snapshot_id", "updated_at", "partition_by")
_LINEAGE_NOTES = {
    "expired": "expired",
    "no_table": "not in this catalog",
    "repeated": "inputs listed above",
    "deeper": "more with --depth",
}
COMMIT_VIEW: View = {
    "committed": "committed_at",
    "snapshot": "snapshot_id",
    "operation": "operation",
    "rows": row_changes,
    "run": "run_id",
}


def records_of(values: Iterable[Any]) -> list[Record]:
    return [vars(value) for value in values]


@click.command()
@click.argument("table")
@click.option("--where", metavar="FILTER", help="Only these rows: \"day >= '2026-03-01' AND region IN ('eu')\".")
@click.option("--columns", metavar="A,B", multiple=True, callback=terms, help="Only these columns.")
@click.option(
    "--limit",
    type=click.IntRange(0),
    metavar="N",
    help=f"At most N rows. With --format table, {_PREVIEW_ROWS} by default.",
)
@click.option("--count", is_flag=True, help="Print only the number of rows.")
@snapshot_options
@as_of_option
@format_option()
@in_session
def scan(
    session: Session,
    table: str,
    columns: tuple[str, ...],
    limit: int | None,
    count: bool,
    output_format: str,
    **at: Any,
) -> None:
    """Print a table's rows.

    TABLE is namespace.table, a metadata file or a table's folder, as for every command that only reads.
    """
    from . import output

    is_preview = output_format == "table" and limit is None and not count
    rows = session.table(table).scan(columns=columns or None, limit=_PREVIEW_ROWS + 1 if is_preview else limit, **at)
    if count:
        output.say(str(rows.count()))
    elif output_format == "table":
        found = rows.to_arrow()
        output.show_rows(found.slice(0, _PREVIEW_ROWS) if is_preview else found)
        if is_preview and len(found) > _PREVIEW_ROWS:
            note(f"These are the first {_PREVIEW_ROWS} rows. For more, pass --limit, or --format csv or json.")
    else:
        # A pipe may end on the same terminal, and its output would run into the bar.
        with progress_bar(sys.stdout.seekable() and not sys.stdout.isatty()) as progress:
            output.stream_rows(output_format, rows.to_batches(), lambda done: progress("writing rows", done, 0))


@click.command()
@click.argument("namespace", required=False)
@format_option()
@in_session
def tables(session: Session, namespace: str | None, output_format: str) -> None:
    """List the tables of a namespace, or of the whole catalog."""
    from ..api import overview
    from . import output

    found, failures = for_each(session, session.tables(namespace), overview.describe)
    view: View = {
        "table": "table",
        "records": "records",
        "files": "data_files",
        "size": lambda table: output.Size(table["size_bytes"]),
        "snapshots": "snapshots",
        "updated": "updated_at",
        "partitioned by": "partition_by",
    }
    records = [{key: table[key] for key in _LISTED} for table in found]
    output.show(output_format, records, _LISTED, view, "There are no tables to show. `load` creates one.")
    exit_if_failed(failures)


@click.command()
@click.argument("table")
@format_option()
@in_session
def describe(session: Session, table: str, output_format: str) -> None:
    """Show a table's columns, layout, size and properties.

    As CSV, it gives only the columns.
    """
    from ..api import overview
    from ..maintenance.results import human_bytes
    from . import output

    found = overview.describe(session.table(table))
    column_view = {"column": "name", "type": "type", "required": "required", "key": "key", "doc": "doc"}
    if output_format == "json":
        output.show_json(found)
        return
    if output_format == "csv":
        output.show_csv(found["columns"], list(column_view.values()))
        return
    files = counted(found["data_files"], "data file")
    files += f" and {counted(found['delete_files'], 'delete file')}" if found["delete_files"] else ""
    facts = {
        "table": found["table"],
        "location": found["location"],
        "format": f"version {found['format_version']}",
        "partitioned by": found["partition_by"],
        "sorted by": found["sort_by"],
        "size": f"{counted(found['records'], 'record')} in {files}, {human_bytes(found['size_bytes'])}",
        "snapshots": found["snapshots"],
    }
    for name, value in facts.items():
        if text := output.readable(value):
            output.say(f"{name:<16}{text}")
    properties = [{"property": key, "value": value} for key, value in found["properties"].items()]
    for records, view in (
        (found["columns"], column_view),
        (found["refs"], {"ref": "name", "type": "type", "snapshot": "snapshot_id", "committed": "committed_at"}),
        (properties, {"property": "property", "value": "value"}),
    ):
        if records:
            output.say()
            output.show_table(records, view)


@click.command()
@click.argument("table")
@click.option("--ref", metavar="NAME", help="Only the snapshots that lead to this branch or tag.")
@click.option("--run-id", metavar="ID", help="Only the snapshots of this run.")
@click.option("--limit", type=click.IntRange(0), metavar="N", help="Only the newest N.")
@format_option()
@in_session
def history(
    session: Session, table: str, ref: str | None, run_id: str | None, limit: int | None, output_format: str
) -> None:
    """List snapshots, with their rows and the runs that made them.

    The newest is first. Rows are added (+), updated (~) or deleted (-). A * marks a snapshot that is not on main:
    it was rolled back, or is on another branch.
    """
    from ..api import overview
    from . import output

    commits = [c for c in overview.history(session.table(table), ref) if run_id in (None, c.run_id)][:limit]
    view: View = {
        **COMMIT_VIEW,
        "snapshot": lambda commit: commit["snapshot_id"] + "*" * (not commit["on_main"]),
        "writer": lambda commit: overview.Commit(**commit).writer,
        "partition": "partition",
        "refs": "refs",
    }
    output.show(output_format, records_of(commits), overview.Commit.__match_args__, view, "There are no snapshots.")
    if output_format == "table" and not all(commit.on_main for commit in commits):
        note("* is not on main: it was rolled back, or is on another branch.")


@click.command()
@click.argument("table")
@click.option("--where", metavar="FILTER", help="Only the data files that a scan with this filter would read.")
@snapshot_options
@as_of_option
@format_option()
@in_session
def files(
    session: Session,
    table: str,
    where: str | None,
    snapshot_id: str | None,
    ref: str | None,
    as_of: datetime | None,
    output_format: str,
) -> None:
    """List a table's data and delete files."""
    from ..api import overview
    from . import output

    opened = session.table(table)
    planned, folder = opened.scan(where, None, snapshot_id, as_of, ref), f"{opened.location}/"
    found = overview.live_files(opened, planned.snapshot_id)
    if where is not None:
        needed = {task.path for task in planned.plan_files()}
        found = [file for file in found if file.path in needed]
    view: View = {
        "content": "content",
        "rows": "rows",
        "size": lambda file: output.Size(file["size_bytes"]),
        "partition": "partition",
        "path": lambda file: file["path"].removeprefix(folder),
    }
    output.show(output_format, records_of(found), overview.LiveFile.__match_args__, view, "There are no files.")


@click.command()
@click.argument("table")
@snapshot_options
@click.option(
    "--depth",
    type=click.IntRange(1),
    default=10,
    metavar="N",
    show_default=True,
    help="How many tables upstream to follow.",
)
@format_option()
@in_session
def lineage(
    session: Session, table: str, snapshot_id: str | None, ref: str | None, depth: int, output_format: str
) -> None:
    """Trace a snapshot back to the input snapshots that made it.

    It starts from the table's latest write, unless you name a snapshot.
    """
    from ..api.lineage import Origin, lineage
    from . import output

    if snapshot_id is not None and ref is not None:
        raise InvalidArgument("--snapshot-id and --ref each choose the snapshot. Give only one of them.")
    origins = lineage(session.table(table), lambda name: session.catalog.table(name), snapshot_id, ref or "main", depth)
    view: View = {
        "table": lambda origin: "   " * (origin["depth"] - 1) + "<- " * bool(origin["depth"]) + origin["table"],
        "snapshot": "snapshot_id",
        "note": lambda origin: _LINEAGE_NOTES.get(origin["status"]),
        "run": "run_id",
        "committed": "committed_at",
        "operation": "operation",
        "writer": "writer",
    }
    output.show(output_format, records_of(origins), Origin.__match_args__, view, "There are no snapshots.")
    if output_format == "table" and len(origins) == 1 and origins[0].status == "ok":
        note("This snapshot names no inputs. A write records them from its consumers, or from Run(inputs=...).")
