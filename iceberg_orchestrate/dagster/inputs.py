"""Loading an input: the snapshot that its upstream wrote, the head, or what is new."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import dagster as dg
import pyarrow as pa

from ..consume.consumer import READS, Batch
from ..engines.forms import NoRows, converter, wanted_type
from ..errors import ConsumerGap, InvalidArgument, NoSuchSnapshot, NotAppendOnly, require_choice
from ..scan.rows import Rows
from ..scan.table_scan import Scan
from ..steps.slices import slices_filter
from ..steps.versions import last_write, readable_branch
from . import internals, reports, settings
from .partitions import partitions_of
from .runs import output_name
from .settings import Place

FULL_REFRESH_TAG = "iceberg/full_refresh"


def load(context: dg.InputContext, place: Place, upstream: Mapping[str, Any]) -> Any:
    wanted = wanted_type(internals.annotation_of(context))
    if wanted is Batch:
        raise InvalidArgument("Only an incremental input is a Batch. Add the metadata 'incremental', or use a Scan.")
    convert = (lambda rows: rows) if wanted is Scan else converter(wanted)
    table, partitions, written = place.table, partitions_of(context, upstream), _written_upstream(context, place)
    has_no_keys = partitions is not None and not partitions[1]
    is_empty = has_no_keys or (written is not None and reports.SNAPSHOT_ID not in written)
    if is_empty and wanted is not Scan and not place.catalog.table_exists(place.name):
        return convert(NoRows(pa.schema([])))
    snapshot_id = _pinned(place, written) if written and reports.SNAPSHOT_ID in written else None
    scan = table.scan(
        where=slices_filter(partitions[0].slices(partitions[1]), table.schema) if partitions and not is_empty else None,
        columns=settings.names(settings.plain(context.definition_metadata), "columns"),
        snapshot_id=snapshot_id,
        ref=None if snapshot_id else readable_branch(table, place.branch),
        limit=0 if is_empty else None,
    )
    _record(context, place, None if is_empty else scan.snapshot_id)
    return convert(scan)


def load_new(context: dg.InputContext, step: internals.Step, source: Place, target: Place, name: str) -> Any:
    """What the target has not consumed. The watermark moves in the commit of the step's output."""
    metadata, wanted = settings.plain(context.definition_metadata), wanted_type(context.dagster_type.typing_type)
    reads = "rows" if metadata["incremental"] is True else metadata["incremental"]
    require_choice("value for incremental", reads, READS)
    if wanted is Scan:
        raise InvalidArgument("An incremental input is not a Scan. To get it unread, annotate it as `Batch | None`.")
    convert = None if wanted is Batch else converter(wanted)
    table, columns = source.table, settings.names(metadata, "columns")
    branch = readable_branch(table, source.branch)
    consumer = table.consumer(
        name, target.table, reads=reads, columns=columns, branch=branch, target_branch=target.branch
    )
    try:
        batch = consumer.poll(full_refresh=is_full_refresh(step))
    except (ConsumerGap, NotAppendOnly) as error:
        raise type(error)(
            f"{error} In Dagster, a run with the tag {FULL_REFRESH_TAG}=true rebuilds the asset."
        ) from None
    step.reads.incremental.append(reads)
    step.reads.batches += [batch] if batch else []
    step.reads.resumed |= not batch.is_full if batch else consumer.watermark is not None
    _record(context, source, batch.snapshot_id if batch else None)
    if convert is None:
        return batch
    rows: Rows | None = batch
    if rows is None:
        scan = table.scan(columns=columns, ref=branch, limit=0)
        nothing = table.changes(scan.snapshot_id, scan.snapshot_id)
        rows = nothing.changelog(columns=columns) if reads == "changelog" else scan
    return convert(rows)


def is_full_refresh(step: internals.Step) -> bool:
    value = step.tags.get(FULL_REFRESH_TAG, "false").lower()
    require_choice(f"value for the tag {FULL_REFRESH_TAG}", value, ("true", "false"))
    return value == "true"


def _written_upstream(context: dg.InputContext, place: Place) -> dict[str, Any] | None:
    """What the upstream output reported, if it was stored by this run or by one that this run repeats."""
    step, upstream = internals.Step.of(context), context.upstream_output
    if step is None or upstream is None or (context.has_asset_key and step.materializes(context.asset_key)):
        return None
    wanted = reports.identity(place, None) | {reports.OUTPUT: output_name(upstream)}
    return next((found for found in step.stored_outputs() if wanted.items() <= found.items()), None)


def _pinned(place: Place, written: Mapping[str, Any]) -> int:
    snapshot_id = written[reports.SNAPSHOT_ID]
    try:
        place.table.snapshot(snapshot_id)
    except NoSuchSnapshot:
        head = place.table.snapshot(ref=readable_branch(place.table, place.branch))
        newest = head and last_write(place.table, snapshot_id=head.id)
        if head and newest and str(newest.snapshot_id) == written.get(reports.LAST_WRITE_ID, snapshot_id):
            return head.id  # only maintenance came after it, so the rows are the same
        raise NoSuchSnapshot(
            f"Snapshot {snapshot_id} of {place.name}, which the upstream step wrote, is expired, and the table has "
            "changed since. Run the upstream step again too, or start a new run, which reads the table as it is now."
        ) from None
    return int(snapshot_id)


def _record(context: dg.InputContext, place: Place, snapshot_id: int | None) -> None:
    internals.note_input(context, reports.identity(place, snapshot_id))
    if snapshot_id is not None and (step := internals.Step.of(context)):
        step.reads.snapshots[place.name] = str(snapshot_id)
