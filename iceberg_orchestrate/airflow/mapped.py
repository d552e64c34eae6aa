"""Guards for the two ways in which mapped writes lose or double rows."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any

from ..errors import AlreadyWritten, InvalidArgument
from ..run import JOB, RUN_ID, STEP, Run
from .base import MAIN

if TYPE_CHECKING:
    from ..spec.metadata import Snapshot

INPUT_DIGEST = "airflow.input-digest"  # a stored format: which item of the mapped list a snapshot came from


def require_own_share(operator: Any, fields: Sequence[str], problem: str) -> None:
    """Refuse a mapped task whose instances all have the same values in `fields`: none is mapped or templated."""
    declared = operator.dag.get_task(operator.task_id)
    if hasattr(declared, "partial_kwargs"):
        values = [{"branch": MAIN, **declared.partial_kwargs}.get(name) for name in fields]
    else:  # a task in a mapped group
        values = [getattr(declared, name) for name in fields]
    # By their text, since == on a filter makes another filter.
    if repr(values) == repr([getattr(operator, name) for name in fields]):
        raise InvalidArgument(f"Every mapped instance of {operator.task_id!r} {problem}")


def input_digest(*values: Any) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike | date) or hasattr(value, "samestore"):
            return str(value)
        return type(value).__name__  # its text may hold an address, which differs from try to try

    return hashlib.sha256(json.dumps(values, default=plain, skipkeys=True).encode()).hexdigest()[:16]


def require_same_input(history: Iterable[Snapshot], run: Run, task_id: str) -> None:
    """An append's key is its map index. If a clear has changed the mapped list, that key means other rows now."""
    digest = run.labels[INPUT_DIGEST]
    written = {
        summary[STEP]: summary[INPUT_DIGEST]
        for summary in (snapshot.summary for snapshot in history)
        if (summary.get(JOB), summary.get(RUN_ID)) == (run.job, run.id)
        and summary.get(STEP, "").startswith(f"{task_id}[")
        and INPUT_DIGEST in summary
    }
    if run.step in written and written[run.step] != digest:
        problem = f"{run.step} has already appended another item of the list"
    elif run.step not in written and (other := next((step for step in written if written[step] == digest), None)):
        problem = f"the item of {run.step} was already appended, by {other}"
    else:
        return
    raise AlreadyWritten(
        f"The mapped list changed when this run was cleared: {problem}. Nothing was written. Give each item a "
        "write_key that names it, or replace its rows with mode='overwrite' and where=."
    )
