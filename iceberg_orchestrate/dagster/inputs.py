"""Loading an input: the snapshot that its upstream wrote, the one that it asks for, the head, or what is new."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dagster as dg
import pyarrow as pa

from ..consume.consumer import Batch
from ..engines.forms import converter, wanted_type
from ..errors import InvalidArgument, NoSuchTable, require_choice
from ..run import READS
from ..scan.rows import NoRows
from ..scan.table_scan import Scan
from ..steps.inputs import Followed, Input, Pin
from ..steps.step import new_rows
from . import internals, keys, reports, settings
from .internals import Execution
from .partitions import partitions_of
from .resources import TableStore
from .runs import output_name
from .settings import Place
from .steps import op_table, step_of


def load(manager: TableStore, context: dg.InputContext) -> Any:
    own, upstream, execution = (
        settings.plain(context.definition_metadata),
        context.upstream_output,
        Execution.of(context),
    )
    declared = keys.input_settings(own, settings.plain(upstream.definition_metadata)) if upstream else own
    path = (
        context.asset_key.path
        if context.has_asset_key
        else [op_table(upstream, execution) if upstream else context.name]
    )
    place = settings.place_of(manager, list(path), declared)
    source = settings.input_from(place, own if upstream else {**own, "branch": None})
    if execution and context.has_asset_key:
        execution.attempt.read[context.asset_key] = place.address
    try:
        if execution and settings.is_incremental(own):
            return _load_new(context, execution, place, source, own["incremental"])
        return _load_whole(context, execution, place, source, declared)
    except NoSuchTable:
        raise NoSuchTable(
            f"This input is the table {place.name!r}, which the catalog {place.catalog.name!r} does not have. "
            "Materialize its asset first. If others write it, check the asset's metadata 'schema' and 'table'."
        ) from None


def _load_whole(
    context: dg.InputContext, execution: Execution | None, place: Place, source: Input, declared: Mapping[str, Any]
) -> Any:
    wanted = wanted_type(internals.annotation_of(context))
    if wanted is Batch:
        raise InvalidArgument("Only an incremental input is a Batch. Add the metadata 'incremental', or use a Scan.")
    convert = (lambda rows: rows) if wanted is Scan else converter(wanted)
    if partitions := partitions_of(context, declared):
        source = replace(source, slices=partitions[0].slices(partitions[1]), is_empty=not partitions[1])
    is_chosen = source.branch is not None or source.snapshot_id is not None
    if not is_chosen and (written := _written_upstream(context, execution, place)) is not None:
        is_inner = not context.has_asset_key and bool(execution and execution.is_inside_asset())
        number = written.get(reports.SNAPSHOT_ID)
        pin = Pin(number, written.get(reports.LAST_WRITE_ID, number)) if number else None
        source = replace(source, pin=pin, is_intermediate=is_inner, is_empty=source.is_empty or pin is None)
    try:
        scan = step_of(execution).read(source)
    except NoSuchTable:
        # An asset that depends on its own earlier partitions has none at first.
        is_own = execution is not None and context.has_asset_key and execution.materializes(context.asset_key)
        if wanted is Scan or not (source.is_empty or is_own):
            raise
        return convert(NoRows(pa.schema([])))
    snapshot_id = None if source.is_empty else scan.snapshot_id
    internals.note_input(context, reports.identity(place.name, source.branch or place.branch, snapshot_id))
    return convert(scan)


def _load_new(context: dg.InputContext, execution: Execution, place: Place, source: Input, reads: Any) -> Any:
    wanted = wanted_type(internals.annotation_of(context))
    require_choice("value for incremental", "rows" if reads is True else reads, READS)
    if wanted is Scan:
        raise InvalidArgument("An incremental input is not a Scan. To get it unread, annotate it as `Batch | None`.")
    convert = None if wanted is Batch else converter(wanted)
    followed = Followed(source, "rows" if reads is True else reads)
    polled = step_of(execution).follow(context.name, followed)
    snapshot_id = polled.batch.snapshot_id if polled.batch else None
    internals.note_input(context, reports.identity(place.name, source.branch or place.branch, snapshot_id))
    return polled.batch if convert is None else convert(new_rows(followed, polled))


def _written_upstream(context: dg.InputContext, execution: Execution | None, place: Place) -> dict[str, Any] | None:
    """What the upstream output reported, if it was stored by this run or by one that this run repeats."""
    upstream = context.upstream_output
    if execution is None or upstream is None or (context.has_asset_key and execution.materializes(context.asset_key)):
        return None
    wanted = reports.identity(place.name, place.branch, None) | {reports.OUTPUT: output_name(upstream)}
    return next((found for found in execution.stored_outputs() if wanted.items() <= found.items()), None)
