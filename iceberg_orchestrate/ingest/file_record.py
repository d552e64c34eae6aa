"""Which files a table has loaded.

Each commit's files are a batch of rows in a companion table. A batch names the one before it, and the table's
checkpoint names the last. Only that chain counts: a batch of a loader that was killed, lost a race or was rolled back
is in no chain. A full refresh starts a new chain, whose first batch is its root.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from ..catalog.base import Backend, Handle
from ..commit.checkpoints import CHECKPOINT_PREFIX, companion_states
from ..errors import NoSuchNamespace, NoSuchTable, Remedy, Setting, UnsafeOperation
from ..scan.planning import plan_files
from ..scan.reading import read_tasks
from ..spec.binding import NEVER, AllOf, Bound, Test, bind
from ..spec.expressions import col
from ..spec.metadata import now_ms
from ..spec.types import Json, Primitive
from ..storage.collector import collector_paused
from ..storage.state import TableState
from ..write.companions import companion_name, open_companion, write_companion

KIND = "files"  # of the checkpoint
RECORD_PREFIX = f"{CHECKPOINT_PREFIX}{KIND}:"

_FULL_REFRESH = Setting("full_refresh", True)
_DAY_MS = 86_400_000


class Entry(NamedTuple):
    """One load of one file. The stored columns have these names, after an underscore."""

    file: str
    size: int
    version: str
    target: str | None  # where a link led
    column_id: int | None  # of the table's column that has the file's name in its rows
    rows: int | None  # None if they were in the table before there was a record
    bad_rows: int | None
    loaded_ms: int
    run_id: str | None
    batch: str
    parent: str | None


_NUMBERS = ("size", "column_id", "rows", "bad_rows", "loaded_ms")
_COLUMNS = {f"_{name}": Primitive("long" if name in _NUMBERS else "string") for name in (*Entry._fields, "root")}


@dataclass(frozen=True)
class Record:
    """The batches that share a root, whether they count or not."""

    batches: Mapping[str, Sequence[Entry]]

    def files_at(self, batch: str | None) -> dict[str, Entry] | None:
        """The newest entry for each file, in the chain that ends here. None if a batch of it is missing."""
        chain = []
        while batch is not None:
            if batch not in self.batches:
                return None
            chain.append(self.batches[batch])
            batch = chain[-1][0].parent
        return {entry.file: entry for entries in reversed(chain) for entry in entries}


def read_record(backend: Backend, owner: str, value: Json | None) -> tuple[Record, dict[str, Entry]]:
    """The record that a checkpoint's value names, and the files that count at that value."""
    if value is None:
        return Record({}), {}

    def read(companion: TableState) -> Record:
        batches: dict[str, list[Entry]] = {}
        schema = companion.metadata.schema
        fields = tuple(schema.column(f"_{name}").field for name in Entry._fields)
        bound = Test("in", schema.column("_root"), (value["root"],))
        for rows in read_tasks(companion, plan_files(companion, companion.metadata.head(), bound), fields, bound):
            for entry in map(Entry._make, zip(*map(_values, rows.columns), strict=True)):
                batches.setdefault(entry.batch, []).append(entry)
        return Record(batches)

    handle = Handle(backend, tuple(value["table"]))
    with contextlib.suppress(NoSuchTable, NoSuchNamespace):
        with collector_paused():
            record = handle.read(read)
        if (files := record.files_at(value["batch"])) is not None and len(files) == value["files"]:
            return record, files
    raise UnsafeOperation(
        f"It is not known which files {owner} has loaded, since the table {handle.name} was dropped, renamed or "
        "changed. Nothing was written.",
        Remedy("Restore that table; or load every file again, in an overwrite or a run with {}.", _FULL_REFRESH),
    )


def write_batch(backend: Backend, owner: TableState, start: Json | None, entries: Iterable[Entry], root: str) -> Json:
    """Returns the part of a checkpoint's value that names the companion."""
    name = tuple(start["table"]) if start else companion_name(owner, KIND)
    companion = open_companion(backend, owner, name, _COLUMNS, "the record of its files, and must not be changed")
    schema = pa.schema((key, pa.int64() if kind.name == "long" else pa.string()) for key, kind in _COLUMNS.items())
    columns = zip(*((*entry, root) for entry in entries), strict=True)
    rows = pa.Table.from_arrays([pa.array(c, f.type) for c, f in zip(columns, schema, strict=True)], schema=schema)
    write_companion(backend, companion, [rows], NEVER if start else abandoned(owner, companion))
    return {"table": list(companion.identifier), "uuid": companion.metadata.uuid}


def abandoned(owner: TableState, companion: TableState) -> Bound:
    """Chains that no branch and no rollback can reach. One of the last day may be a running loader's."""
    named = sorted({state["root"] for state in companion_states(owner.metadata) if "root" in state})
    schema = companion.metadata.schema
    is_old = Test("<", schema.column("_root"), (f"{now_ms() - _DAY_MS:011x}",))
    return AllOf((is_old, bind(~col("_root").isin(named), schema))) if named else NEVER


def _values(column: pa.ChunkedArray) -> list[object]:
    """Arrow makes Python objects several times as slowly as NumPy does, which has no null among its numbers."""
    if column.null_count == len(column):
        return [None] * len(column)
    is_plain = not column.null_count or not pa.types.is_integer(column.type)
    return column.to_numpy().tolist() if is_plain else column.to_pylist()  # type: ignore[no-any-return]
