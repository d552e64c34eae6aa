"""`Catalog.refresh`: making the table if need be, and committing what the refresh has computed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import asdict

import pyarrow as pa

from ..catalog.base import Handle
from ..commit.snapshots import require_ref_name, write_base
from ..errors import NoSuchTable
from ..ingest.feeds import Destination, Position, Taken, drain
from ..run import Run
from ..sql.refresh import Refresh
from ..sql.result import RefreshResult
from ..write.new_rows import Conversion
from ..write.pending import PendingWrite, commit_pending
from ..write.results import result_of
from .transaction import Audit


def refresh_table(
    handle: Handle,
    asked: Refresh,
    create: Callable[[pa.Schema], object],
    run: Run | None,
    branch: str,
    audit: Audit,
    *,
    full_refresh: bool,
    dry_run: bool,
) -> RefreshResult:
    require_ref_name(branch)
    checks = audit if audit is None or callable(audit) else list(audit)

    def once(_: object) -> tuple[RefreshResult, None]:
        try:
            state = handle.load()
        except NoSuchTable:
            state = None
        into = Destination(handle, state, branch, Taken.WHOLE if full_refresh else Taken.ADDED, None, run)
        with contextlib.closing(asked._begin(into, is_dry=dry_run)) as reading:
            result = result_of([], write_base(state.metadata, branch) if state else None)
            if not (dry_run or reading.is_empty):
                if state is None:
                    create(reading.schema)
                write = PendingWrite(handle, state or handle.load(), "append", run, branch, "skip", checks)
                try:
                    position = Position.held_by(write, reading)
                    assert position
                    reading.add_to(write, reading.rows, Conversion())
                    position.finish(write)
                    (result,) = commit_pending([write]).result
                finally:
                    write.discard()
            if not dry_run:
                reading.committed()
            how = reading.choice
            return RefreshResult(
                **asdict(result), strategy=how.strategy, reason=how.reason, sources=reading.inputs()
            ), None

    return drain(asked, once)[0]
