"""The commands that move or name snapshots: tag, rollback and undo."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING

import click

from ..errors import NoSuchSnapshot, did_you_mean
from .options import Session, branch_option, consent_options, duration, format_option, in_session
from .phrases import counted, span
from .reading import COMMIT_VIEW, records_of
from .terminal import confirm

if TYPE_CHECKING:
    from ..steps.reverting import Reversal
    from .output import View


@click.command()
@click.argument("table")
@click.argument("name", required=False)
@click.option("--snapshot-id", metavar="ID", help="Tag this snapshot, not the current one.")
@click.option("--max-age", metavar="AGE", callback=duration, help="Let expiry drop it once its snapshot is this old.")
@click.option("--replace", is_flag=True, help="Move the tag if it exists.")
@click.option("--delete", is_flag=True, help="Delete the tag.")
@consent_options
@format_option()
@in_session
def tag(
    session: Session,
    table: str,
    name: str | None,
    snapshot_id: str | None,
    max_age: timedelta | None,
    replace: bool,
    delete: bool,
    dry_run: bool,
    yes: bool,
    output_format: str,
) -> None:
    """Name a snapshot, which keeps it from expiry; or list the tags."""
    from ..api import overview
    from ..steps.dry_run import rehearse_tag
    from . import output

    creating = snapshot_id is not None or max_age is not None or replace
    if name is None and (creating or delete):
        raise click.UsageError("Name the tag.")
    if creating and delete:
        raise click.UsageError("--delete cannot go with --snapshot-id, --max-age or --replace.")
    opened = session.table(table) if name is None else session.writable(table)
    tags = {ref.name: ref for ref in overview.refs(opened) if ref.type == "tag"}
    if name is None:
        view: View = {"tag": "name", "snapshot": "snapshot_id", "committed": "committed_at"}
        view = {**view, "max age": lambda ref: ref["max_age_ms"] and span(ref["max_age_ms"] / 1000)}
        keys = overview.NamedRef.__match_args__
        output.show(output_format, records_of(tags.values()), keys, view, "There are no tags.")
        return
    if delete:
        if name not in tags:
            raise NoSuchSnapshot(f"{table} has no tag {name!r}. {did_you_mean(name, tags)}")
        tagged = tags[name].snapshot_id
        if not dry_run:
            confirm(f"Delete the tag {name!r}, so that expiry may remove snapshot {tagged}?", yes)
            opened.drop_tag(name)
    elif dry_run:
        tagged = str(rehearse_tag(opened, name, snapshot_id, replace))
    else:
        tagged = str(opened.create_tag(name, snapshot_id, max_age=max_age, replace=replace))
    record = {"table": table, "tag": name, "snapshot_id": tagged, "deleted": delete, "dry_run": dry_run}
    outcome = f"{'would be' if dry_run else 'is'} {'deleted from' if delete else 'on'} snapshot {tagged}"
    output.show_one(output_format, record, f"{table}{' (dry run)' * dry_run}: the tag {name!r} {outcome}.")


@click.command()
@click.argument("table")
@click.argument("snapshot")
@branch_option
@consent_options
@format_option()
@in_session
def rollback(
    session: Session, table: str, snapshot: str, branch: str, dry_run: bool, yes: bool, output_format: str
) -> None:
    """Put a table back to an earlier snapshot.

    SNAPSHOT is an id from `history`, or a tag. The later snapshots can be read by id until they expire.
    """
    from ..steps.reverting import plan_rollback

    opened = session.writable(table)
    tagged = opened.snapshot(ref=snapshot)
    _revert(table, plan_rollback(opened, tagged.id if tagged else snapshot, branch), dry_run, yes, output_format)


@click.command()
@click.argument("table")
@click.argument("run_id")
@click.option("--job", metavar="NAME", help="Whose run it is, if several jobs have used the id.")
@branch_option
@consent_options
@format_option()
@in_session
def undo(
    session: Session,
    table: str,
    run_id: str,
    job: str | None,
    branch: str,
    dry_run: bool,
    yes: bool,
    output_format: str,
) -> None:
    """Take back all that a run wrote to a table.

    RUN_ID is a run from `history`. It is refused if another run has written since. Afterwards the run can load again.
    """
    from ..steps.reverting import plan_undo

    _revert(table, plan_undo(session.writable(table), run_id, branch, job), dry_run, yes, output_format)


def _revert(table: str, plan: Reversal, dry_run: bool, yes: bool, output_format: str) -> None:
    from . import output

    dropped, target = records_of(plan.dropped), None if plan.target_id is None else str(plan.target_id)
    place = f"snapshot {target}" if target else "no rows"
    change = f"{plan.branch} back to {place}, dropping {counted(len(dropped), 'snapshot')}"
    if dropped and not dry_run:
        if not yes:
            output.show_table(dropped, COMMIT_VIEW, as_note=True)
        confirm(f"{table}: put {change}?", yes)
        plan.apply()
    record = {"table": table, "branch": plan.branch, "snapshot_id": target, "dry_run": dry_run}
    sentence = f"{table} (dry run): would put {change}." if dry_run else f"{table}: put {change}."
    output.show_one(
        output_format,
        {**record, "dropped_snapshot_ids": [commit.snapshot_id for commit in plan.dropped]},
        sentence if dropped else f"{table}: {plan.branch} is already at {place}.",
    )
    if dropped and dry_run and output_format == "table":
        output.show_table(dropped, COMMIT_VIEW)
