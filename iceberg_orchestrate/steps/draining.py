"""A step that turns all that is new in one table into rows of another, batch after batch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..api.catalog import Catalog
from ..api.table import Audit
from ..consume.consumer import Batch, Consumer
from ..errors import IcebergError
from ..run import GENERATION, WRITE_KEY, Run
from ..scan.changes import Changes
from ..spec.metadata import Snapshot
from ..write.results import result_of
from .incremental import destination_for
from .reruns import drop_earlier_tries, history_of
from .writing import Destination, Written, write


@dataclass(frozen=True)
class _Batches(Written):
    snapshots: tuple[Snapshot, ...] = ()

    def partitions(self) -> list[dict[str, str]]:
        with contextlib.suppress(IcebergError):
            return Changes(self.table._handle.load(), self.snapshots).partitions() if self.table else []
        return []


def drain(
    catalog: Catalog,
    consumer: Consumer,
    destination: Destination,
    transform: Callable[[Batch], Any],
    run: Run,
    audit: Audit = None,
    full_refresh: bool = False,
) -> Written | None:
    """Reports all that the run has written, in earlier tries too. None if nothing was new, then or now."""
    drop_earlier_tries(catalog, destination, run)
    # Only up to here, or a source that never pauses would keep the step from ending.
    goal = consumer._source.load().metadata.head(consumer.branch)
    last: Written | None = None
    while batch := consumer.poll(full_refresh and last is None):
        to = destination_for(destination, [consumer.reads], [batch])
        last = write(catalog, to, transform(batch), run=run, consumed=batch, audit=audit)
        if last.table is None or goal is None or batch._end.position >= goal.position:
            break
    mark = (run.write_key, str(run.generation))
    history = history_of(catalog, destination.table, destination.branch)
    own = [s for s in history if (s.summary.get(WRITE_KEY), s.summary.get(GENERATION)) == mark]
    if not own:
        return last
    table = catalog.table(destination.table)
    return _Batches(table.name, table, destination.branch, result_of(own, own[0], skipped=last is None), tuple(own))
