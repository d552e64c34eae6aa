"""Storing an output: one snapshot, and what Dagster shows of it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import dagster as dg

from ..errors import IcebergError, InvalidArgument, UnknownColumn, UnsafeOperation
from ..steps.declarations import apply_declarations
from ..steps.incremental import default_mode, destination_for
from ..steps.versions import last_write, readable_branch
from ..steps.writing import Destination, Written, write
from ..write.results import WriteResult
from . import internals, reports, settings
from .audits import audits_of
from .inputs import FULL_REFRESH_TAG
from .partitions import partitions_of
from .runs import output_name, run_of
from .settings import Place

_SHOWN_FIRST = ("dagster/partition_row_count", "dagster/row_count", reports.SNAPSHOT_ID, "preview")


def store(context: dg.OutputContext, place: Place, data: object, preview_rows: int, webserver_url: str | None) -> None:
    if data is None:
        raise InvalidArgument("The output is None. Return rows, or annotate the function `-> None` to store nothing.")
    step = internals.Step.of(context)
    reads = step.reads if step else internals.Reads()
    given = settings.plain(context.output_metadata)
    given |= settings.plain(step.asset_metadata(context.asset_key)) if step and context.has_asset_key else {}
    metadata = _merged(settings.plain(context.definition_metadata), given)
    for message in settings.near_misses(given | metadata):
        internals.warn(context, message)
    preview_rows = settings.preview_rows(metadata, preview_rows)
    partitioning, keys = partitions_of(context, metadata) or (None, [])
    if reads.incremental:
        to = _incremental_destination(place, metadata, reads)
    else:
        to = settings.destination(place, metadata, "overwrite")
        to = replace(to, slices=partitioning.slices(keys) if partitioning else ())
    repartition = settings.updates(metadata, "partition_spec_update_mode")

    if reads.incremental and not reads.batches:
        context.log.info(f"Nothing is new, so nothing is written to {place.name}.")
        written = _unchanged(place)
    else:
        is_declared = _declare(place, to, repartition, before_write=True)
        run = run_of(context, keys, to.on_rerun, webserver_url)
        with _warnings_in_the_log(context):
            audit = audits_of(context, place, to)
            written = write(place.catalog, to, data, run=run, consumed=reads.batches, audit=audit)
        if not is_declared:
            _declare(place, to, repartition, before_write=False)
    if written.result.skipped:
        advice = " To append them again on a re-execution, set the metadata on_rerun to 'append'."
        message = f"An earlier attempt wrote these rows to {place.name}, so nothing is written now."
        internals.warn(context, message + advice * (to.mode == "append"))

    report = _outcome(written, reads) | reports.identity(place, written.result.head_id)
    report |= {reports.OUTPUT: output_name(context)} if step else {}
    try:
        report |= _description(context, place, to, written, len(keys), preview_rows) if written.table else {}
    except IcebergError as error:  # the rows are committed, so the step has succeeded
        internals.warn(context, f"{place.name} was written, but could not be described: {error}")
    shown = [key for key in (*_SHOWN_FIRST, *report) if key in report]
    context.add_output_metadata({key: report[key] for key in shown if key not in given or key.startswith("iceberg/")})


@contextmanager
def _warnings_in_the_log(context: dg.OutputContext) -> Iterator[None]:
    """Dagster shows only its own logger in a run's events. Other threads may be writing for other steps."""
    thread = threading.get_ident()

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.thread == thread:
                internals.warn(context, record.getMessage())

    logger, handler = logging.getLogger("iceberg_orchestrate"), Forward(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _merged(declared: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**declared, **{key: given[key] for key in settings.RUN_TIME_KEYS if key in given}}
    if "upsert_options" in given:
        merged["upsert_options"] = settings.upsert_options(declared) | settings.upsert_options(given)
    return merged


def _incremental_destination(place: Place, metadata: Mapping[str, Any], reads: internals.Reads) -> Destination:
    declared = settings.destination(place, metadata, default_mode(reads.incremental))
    to = destination_for(declared, reads.incremental, reads.batches)
    if to.mode == "append" and reads.batches and not reads.resumed and _has_rows(place):
        raise UnsafeOperation(
            f"{place.name} has rows, but no record of what they were made from, so appending the whole input could "
            f"double them. Rebuild it once, in a run with the tag {FULL_REFRESH_TAG}=true."
        )
    return to


def _has_rows(place: Place) -> bool:
    exists = place.catalog.table_exists(place.name)
    return exists and bool(place.table.scan(ref=readable_branch(place.table, place.branch)).plan_files())


def _unchanged(place: Place) -> Written:
    table = place.table if place.catalog.table_exists(place.name) else None
    head = table.snapshot(ref=readable_branch(table, place.branch)) if table else None
    return Written(place.name, table, place.branch, WriteResult(None, head_id=head.id if head else None))


def _declare(place: Place, to: Destination, repartition: bool, before_write: bool) -> bool:
    """False if it has to wait for a column that the write adds."""
    # These settings belong to the whole table, so a branch deployment leaves them to production.
    if place.resource.diverts_writes or not place.catalog.table_exists(place.name):
        return True
    try:
        apply_declarations(place.table, to, repartition=repartition)
    except UnknownColumn:
        if before_write and to.evolve_schema:
            return False
        raise
    return True


def _outcome(written: Written, reads: internals.Reads) -> dict[str, Any]:
    result = written.result
    counts = {"added": result.added_rows, "updated": result.updated_rows, "deleted": result.deleted_rows}
    outcome: dict[str, Any] = {f"iceberg/{name}_rows": count for name, count in counts.items()}
    outcome |= {"iceberg/skipped": True} if result.skipped else {}
    return outcome | ({"iceberg/inputs": dict(reads.snapshots)} if reads.snapshots else {})


def _description(
    context: dg.OutputContext, place: Place, to: Destination, written: Written, key_count: int, preview_rows: int
) -> dict[str, Any]:
    table, snapshot_id, step = place.table, written.result.head_id, internals.Step.of(context)
    metadata = reports.standard_metadata(place, snapshot_id)
    if snapshot_id is None:
        return metadata
    if newest := last_write(table, snapshot_id=snapshot_id):
        metadata |= {} if newest.snapshot_id == snapshot_id else {reports.LAST_WRITE_ID: str(newest.snapshot_id)}
        if step and context.has_asset_key:
            step.suggest_data_version(context.asset_key, str(newest.snapshot_id))
    owned = to.owned_rows(table.schema)
    if "dagster/row_count" not in metadata:
        metadata["dagster/row_count"] = table.scan(snapshot_id=snapshot_id).count()
    if key_count == 1:
        metadata["dagster/partition_row_count"] = table.scan(owned, snapshot_id=snapshot_id).count()
    return metadata | ({"preview": reports.preview(place, snapshot_id, owned, preview_rows)} if preview_rows else {})
