"""Where the fingerprints of a window are kept: in the checkpoint while they are few, and else in a companion table."""

from __future__ import annotations

import base64
import contextlib

import numpy as np
import pyarrow as pa

from ...catalog.base import Backend, Handle
from ...commit.checkpoints import companion_states
from ...errors import NoSuchNamespace, NoSuchTable, UnsafeOperation
from ...kernels.arrays import repeated, single
from ...scan.planning import plan_files
from ...scan.reading import read_tasks
from ...spec.binding import AllOf, Test
from ...spec.types import Json, Primitive
from ...storage.state import TableState
from ...write.companions import companion_name, new_batch_id, open_companion, write_companion
from ..feeds import LOAD_ANEW
from .fingerprints import NONE, WIDTH, Fingerprints

_MAX_INLINE = 64
_BATCH, _FINGERPRINT = "_batch", "_fingerprint"
_COLUMNS = {_BATCH: Primitive("string"), _FINGERPRINT: Primitive("fixed", length=WIDTH)}
_PURPOSE = "fingerprints of the newest rows that queries have loaded, and must not be changed"
_GRACE_MS = 86_400_000  # for another loader, between writing its batch and the commit that names it


def recall(backend: Backend, value: Json) -> Fingerprints:
    """Those that a checkpoint's value names."""
    if "table" not in value:
        return np.frombuffer(base64.b64decode(value["rows"]), NONE.dtype)
    parts = [NONE]
    with contextlib.suppress(NoSuchTable, NoSuchNamespace):
        companion = Handle(backend, tuple(value["table"])).load()
        if companion.metadata.uuid == value["uuid"]:
            schema = companion.metadata.schema
            bound = Test("in", schema.column(_BATCH), (value["batch"],))
            tasks = plan_files(companion, companion.metadata.head(), bound)
            for rows in read_tasks(companion, tasks, (schema.column(_FINGERPRINT).field,), bound):
                if len(found := single(rows.column(0))):
                    parts.append(np.frombuffer(found.buffers()[1], NONE.dtype, len(found), found.offset * WIDTH))
    if sum(map(len, parts)) != value["count"]:
        raise UnsafeOperation(
            f"The table {'.'.join(value['table'])}, which records the newest rows that this query has loaded, was "
            "dropped, renamed or changed. Rows could be doubled, so nothing was written.",
            LOAD_ANEW,
        )
    return np.concatenate(parts)


def keep(backend: Backend, owner: TableState, rows: Fingerprints, opened_ms: int) -> Json:
    """The keys of a checkpoint's value that name them. `owner` was loaded at `opened_ms`."""
    if len(rows) <= _MAX_INLINE:
        return {"rows": base64.b64encode(rows.tobytes()).decode()}
    name, batch = companion_name(owner, "_query"), new_batch_id()
    companion = open_companion(backend, owner, name, _COLUMNS, _PURPOSE, partition_by=[_BATCH])
    column = companion.metadata.schema.column(_BATCH)
    named = {state["batch"] for state in companion_states(owner.metadata) if isinstance(state.get("batch"), str)}
    is_old = Test("<", column, (f"{max(opened_ms - _GRACE_MS, 0):011x}",))
    unneeded = AllOf((is_old, Test("not in", column, tuple(sorted({batch, *named})))))
    values = pa.Array.from_buffers(pa.binary(WIDTH), len(rows), [None, pa.py_buffer(rows.tobytes())])
    table = pa.table({_BATCH: repeated(pa.array([batch]), len(rows)), _FINGERPRINT: values})
    write_companion(backend, companion, [table], unneeded)
    return {"table": list(name), "uuid": companion.metadata.uuid, "batch": batch, "count": len(rows)}
