"""Compaction units as Ray tasks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import ray

from ..catalog.base import Handle
from ..commit.scratch import Scratch
from ..maintenance.compaction_plan import CompactionUnit
from ..maintenance.compaction_units import CompactedUnit, run_unit
from .ray_workers import our_errors


def ray_executor(handle: Handle, units: Sequence[CompactionUnit]) -> Iterator[CompactedUnit]:
    """Compact on Ray. Pass this function as `executor=` to `compact` or `maintain`, which call it.

    Workers must reach the table's catalog and storage. Ray runs the unit of a killed worker again. Each try writes
    under new names, and only one try's files are committed.

    Args:
        handle: The table, which is sent to the workers with its catalog's properties.
        units: The groups of files to rewrite, each in one Ray task.

    Example:
        >>> from iceberg_orchestrate.ray import ray_executor
        >>> result = orders.compact(executor=ray_executor)
    """
    task = ray.remote(_run)
    pending = [task.remote(handle, unit) for unit in units]
    try:
        while pending:
            (finished,), pending = ray.wait(pending)
            with our_errors():
                done = ray.get(finished)
            yield done
    finally:
        for reference in pending:
            ray.cancel(reference)


def _run(handle: Handle, unit: CompactionUnit) -> CompactedUnit:
    return handle.read(partial(run_unit, unit=unit, scratch=Scratch()))
