"""The commands about those who follow a table: watch and consumers."""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, get_args

import click

from ..errors import CatalogError, NoSuchSnapshot, NoSuchTable, StorageError, did_you_mean
from ..run import Operation
from .failures import Exit, exit_if_failed, explain, for_each
from .options import Session, branch_option, consent_options, duration, format_option, in_session, is_location
from .phrases import counted, lag_status
from .terminal import confirm, note

if TYPE_CHECKING:
    from ..api.table import Table
    from ..consume.watcher import Watcher
    from .output import Record, View

OPERATIONS: tuple[Operation, ...] = get_args(Operation)


@click.command()
@click.argument("table")
@branch_option
@click.option("--where", metavar="FILTER", help="Only changes that may touch these rows.")
@click.option(
    "--operation",
    "operations",
    type=click.Choice(OPERATIONS),
    multiple=True,
    help="Only snapshots of this operation. Repeatable.",
)
@click.option("--min-rows", type=click.IntRange(0), default=0, metavar="N", help="Wait until N rows were added.")
@click.option("--from-start", is_flag=True, help="Count what the table holds already as new.")
@click.option(
    "--cursor-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Keep the position in this file, and go on from it next time.",
)
@click.option("--once", is_flag=True, help="Stop after the first event.")
@click.option("--timeout", metavar="AGE", callback=duration, help="Stop after this long. 0 polls once.")
@click.option(
    "--interval", metavar="AGE", default="5s", callback=duration, show_default=True, help="The time between polls."
)
@format_option()
@in_session
def watch(
    session: Session,
    table: str,
    operations: tuple[Operation, ...],
    from_start: bool,
    cursor_file: Path | None,
    once: bool,
    timeout: timedelta | None,
    interval: timedelta,
    output_format: str,
    **choices: Any,
) -> None:
    """Print a line whenever a table's data changes.

    Maintenance is no change. A table that does not exist yet is waited for. If --timeout passes with no event, the
    exit code is 9.
    """
    if not interval:
        raise click.UsageError("--interval must be more than 0.")

    def watcher() -> Watcher:  # a folder is pinned when it is opened, so it is opened for each poll
        opened = session.table(table) if is_location(table) else session.catalog.table(table)
        return opened.watcher(operations=operations or OPERATIONS, **choices)

    try:  # a watcher looks at its filter only once there is a write
        session.table(table).scan(choices["where"])
    except NoSuchTable:
        if is_location(table):
            raise
        note(f"{table} does not exist yet. Waiting for it.")
    cursor = cursor_file.read_text(errors="replace").strip() if cursor_file and cursor_file.exists() else None
    if not cursor and not from_start:
        cursor = watcher().cursor_now()
        _store(cursor_file, cursor)
    deadline = monotonic() + (float("inf") if timeout is None else timeout.total_seconds())
    events, has_polled = 0, False
    while True:
        try:
            poll = watcher().poll(cursor or None)
        except (CatalogError, StorageError) as error:
            if not has_polled or monotonic() >= deadline:
                raise
            note(f"Warning: {explain(error, session)}")
        else:
            has_polled = True
            if poll.event and not _show_event(poll.event.to_json(), output_format, is_first=not events):
                return
            if poll.cursor != cursor:  # after the event is out: a crash repeats it, and never loses it
                _store(cursor_file, cursor := poll.cursor)
            events += poll.event is not None
        left = deadline - monotonic()
        if (once and events) or left <= 0:
            raise click.exceptions.Exit(0 if events else Exit.NO_EVENT)
        sleep(min(interval.total_seconds(), left))


def _store(path: Path | None, cursor: str) -> None:
    if path:
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            draft.write_text(f"{cursor}\n")
            draft.replace(path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None


def _show_event(event: Record, output_format: str, is_first: bool) -> bool:
    from . import output

    if output_format == "json":
        return output.show_json(event, indent=False)
    if output_format == "csv":
        return output.show_csv([event], list(event), header=is_first)
    facts = [f"reset ({event['reset']})" if event["reset"] else ", ".join(event["operations"]) or "whole table"]
    facts += [f"snapshot {event['snapshot_id']}"] if event["snapshot_id"] else []
    counts = {"written": event["added_rows"] + event["updated_rows"], "deleted": event["deleted_rows"]}
    facts += [f"{counted(count, 'record')} {verb}" for verb, count in counts.items() if count]
    facts += [counted(event["partition_count"], "partition")] if any(event["partitions"] or ()) else []
    facts += [f"run {', '.join(event['run_ids'])}"] if event["run_ids"] else []
    return output.say(f"{event['table']}: {'; '.join(facts)}")


@click.command()
@click.argument("target", required=False)
@click.option(
    "--release", metavar="NAME", help="Let expiry remove the snapshots that this retired consumer never read."
)
@consent_options
@format_option()
@in_session
def consumers(
    session: Session, target: str | None, release: str | None, dry_run: bool, yes: bool, output_format: str
) -> None:
    """List who reads a table, and how far behind they are.

    TARGET is a table or a namespace; by default, the whole catalog.
    """
    from ..maintenance.health import ConsumerLag
    from . import output

    failures: dict[str, str] = {}
    if release is None:
        found, failures = for_each(session, session.tables(target), _consumers_of)
        records = [record for some in found for record in some]
    elif target is None:
        raise click.UsageError("Name the table that the consumer reads.")
    else:
        records = _release(session.writable(target), release, None if dry_run else lambda text: confirm(text, yes))
    if release is not None and output_format == "table":
        for record in records:
            done = "(dry run): would release" if dry_run else "has released"
            output.say(f"{target} {done} the lease of {record['consumer']!r} into {record['target']}.")
        return
    view: View = {
        "table": "table",
        "consumer": "consumer",
        "into": "target",
        "status": lambda lag: lag_status(lag["snapshots_behind"], lag["seconds_behind"], lag["stale"]),
        "unread snapshots": "snapshots_behind",
        "unread rows": "rows_behind",
        "snapshot": "snapshot_id",
    }
    output.show(output_format, records, ("table", *ConsumerLag.__match_args__), view, "There are no consumers.")
    exit_if_failed(failures)


def _consumers_of(table: Table) -> list[Record]:
    from ..api.overview import consumers

    return [{"table": table.name, **vars(lag), "snapshot_id": str(lag.snapshot_id)} for lag in consumers(table)]


def _release(table: Table, name: str, ask: Callable[[str], None] | None) -> list[Record]:
    """With nobody to ask, it is a dry run."""
    everyone = _consumers_of(table)
    chosen = [lag for lag in everyone if name in (lag["consumer"], lag["lease"])]
    if not chosen:
        choices = [lag["consumer"] for lag in everyone]
        raise NoSuchSnapshot(f"{table.name} has no consumer {name!r}. {did_you_mean(name, choices)}")
    if ask:
        targets = ", ".join(lag["target"] for lag in chosen)
        ask(f"Release {name!r} (into {targets}), so that expiry may remove what it has not read?")
        table.release_lease(name)
    return chosen
