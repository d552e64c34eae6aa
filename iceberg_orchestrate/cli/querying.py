"""The command that queries tables: sql."""

from __future__ import annotations

import sys

import click

from .options import Session, format_option, in_session, pairs
from .terminal import note, progress_bar

_PREVIEW_ROWS = 100


@click.command()
@click.argument("query")
@click.option(
    "--parameter",
    "parameters",
    metavar="NAME=VALUE",
    multiple=True,
    callback=pairs,
    help="The value of $NAME in the query, as text. Repeatable.",
)
@format_option()
@in_session
def sql(session: Session, query: str, parameters: dict[str, str], output_format: str) -> None:
    """Print the result of a query over any tables.

    QUERY is one SELECT in DuckDB's SQL, which names tables as namespace.table, or - to read it from standard input.
    """
    import pyarrow as pa

    from . import output

    batches = session.catalog.sql(sys.stdin.read() if query == "-" else query, parameters).to_batches()
    if output_format != "table":
        # A pipe may end on the same terminal, and its output would run into the bar.
        with progress_bar(sys.stdout.seekable() and not sys.stdout.isatty()) as progress:
            output.stream_rows(output_format, batches, lambda done: progress("writing rows", done, 0))
        return
    first = []
    for batch in batches:
        first.append(batch)
        if sum(map(len, first)) > _PREVIEW_ROWS:
            break
    found = pa.Table.from_batches(first, batches.schema)
    output.show_rows(found.slice(0, _PREVIEW_ROWS))
    if len(found) > _PREVIEW_ROWS:
        note(f"These are the first {_PREVIEW_ROWS} rows. For all, pass --format csv or json.")
