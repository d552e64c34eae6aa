"""What merges remember, so that a late event finds its place: deletes, extracts, and events that left values
out or changed nothing.

They are rows of a companion table. Each batch is written there first, under a fresh id, and counts only once a
checkpoint of the table names it. So the memory belongs to a branch, and goes back with a rollback.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from ...catalog.base import Backend, Handle
from ...commit.checkpoints import MEMORY_PREFIX, Advance, document_at, is_lost, state_of
from ...errors import (
    ConfigurationError,
    NoSuchNamespace,
    NoSuchTable,
    Remedy,
    UnsafeOperation,
)
from ...kernels.arrays import as_type, cast_by_name, repeated, single, stored
from ...scan.planning import plan_files
from ...scan.reading import read_tasks
from ...spec.arrow_types import arrow_type
from ...spec.binding import AllOf, Bound, Test
from ...spec.metadata import Snapshot, now_ms
from ...spec.types import Field, Json, Primitive
from ...storage.state import TableState
from ..companions import COLUMNS, companion_name, follow_owner, new_batch_id, open_companion, write_companion
from ..kept_values import as_ids, from_ids, no_bits
from .group import Order
from .match import KeySet
from .shape import Shape

RETENTION_PROPERTY = "orchestrate.merge.remember-ms"

_PURPOSE = "the deletes that merges remember, and must not be changed"
_DAY_MS = 86_400_000
_MAX_BATCHES = 8  # that a checkpoint names. Beyond that the newest are written again as one
_BATCH, _EXTRACT, _LEFT_OUT, _WRITTEN = "_batch", "_extract", "_left_out", "_written_ms"
_OWN_COLUMNS = {_BATCH: "string", _EXTRACT: "string", _LEFT_OUT: "string", _WRITTEN: "long"}


class Batch(NamedTuple):
    id: str
    rows: int
    written_ms: int  # of its newest row


@dataclass(frozen=True)
class Recalled:
    """The memory at one snapshot."""

    stored: Json | None  # the checkpoint's state
    batches: tuple[Batch, ...]  # those that are not past their time, oldest first
    companion: TableState | None = field(compare=False)
    is_lost: bool = False


@dataclass
class Memory:
    """Of the merges of one table that have the same key and order columns."""

    backend: Backend
    owner: TableState
    shape: Shape
    started_ms: int = field(init=False)
    _folded: dict[tuple[Batch, ...], Batch] = field(default_factory=dict)
    _written_to: Handle | None = None

    def __post_init__(self) -> None:
        self.started_ms = now_ms()

    @property
    def key(self) -> str:
        ids = sorted(column.id for column in self.shape.keys), [column.id for column in self.shape.order]
        return MEMORY_PREFIX + hashlib.sha256(orjson.dumps(ids)).hexdigest()[:8]

    @property
    def retention_ms(self) -> int:
        if (value := self.owner.metadata.number(RETENTION_PROPERTY, 30 * _DAY_MS)) < 0:
            raise ConfigurationError(
                f"The property {RETENTION_PROPERTY} is {value}. Set it to 0 or more, or remove it."
            )
        return value

    def at(self, state: TableState, branch: str, head: Snapshot | None) -> Recalled:
        document = document_at(state.metadata, branch, head, self.key)
        found, forgets = state_of(document), self.shape.rules.afresh or not self.retention_ms
        if is_lost(document) and not forgets:
            raise self._gone("another engine rolled the table back or branched it, and those snapshots are expired")
        listed = () if forgets or not found else map(Batch._make, found["batches"])
        batches = tuple(batch for batch in listed if batch.written_ms >= self._cutoff_ms)
        if not found or not batches:
            return Recalled(found, (), None, is_lost(document))
        with contextlib.suppress(NoSuchTable, NoSuchNamespace):
            companion = follow_owner(Handle(self.backend, tuple(found["table"])), self.shape.schema)
            if companion.metadata.uuid == found["uuid"]:
                return Recalled(found, batches, companion)
        raise self._gone(f"its companion table {'.'.join(found['table'])} was dropped or renamed")

    def points(self, recalled: Recalled, keys: KeySet) -> Iterator[pa.Table]:
        """Those that may have an event's key. An extract also needs those of the keys that it lacks."""
        if recalled.companion is None:
            return
        schema, shape = recalled.companion.metadata.schema, self.shape
        columns = [schema.by_id[f.id] for f in self._copies(recalled.companion)]
        wants_all = shape.scope is not None and shape.rules.history
        by_key = () if wants_all else (keys.bound(columns[: len(shape.keys)]),)
        bound = AllOf((Test("null", schema.column(_EXTRACT)), *by_key))
        fields = (*self._copies(recalled.companion), schema.column(_LEFT_OUT).field)
        for rows in self._read(recalled.companion, recalled.batches, fields, bound):
            *copies, left_out = map(single, rows.columns)
            kinds = (arrow_type(column.primitive) for column in (*shape.keys, *shape.order))
            copies = [stored(cast_by_name(values, kind)) for values, kind in zip(copies, kinds, strict=True)]
            points = pa.Table.from_arrays([*copies, from_ids(left_out, shape.fields)], schema=shape.points)
            yield points if wants_all else points.filter(keys.may_have(shape.hash_points(points)))

    def extracts(self, recalled: Recalled, scope_name: str | None) -> list[Order]:
        if recalled.companion is None or scope_name is None:
            return []
        fields = self._copies(recalled.companion)[len(self.shape.keys) :]
        bound = Test("in", recalled.companion.metadata.schema.column(_EXTRACT), (scope_name,))
        parts = self._read(recalled.companion, recalled.batches, fields, bound)
        return sorted(
            {order for rows in parts for order in zip(*(stored(c).to_pylist() for c in rows.columns), strict=True)}
        )

    def write(self, recalled: Recalled, points: Iterable[pa.Table], stamp: Order | None) -> Batch:
        """A batch that nothing names yet. `stamp` is the order of an extract."""
        companion = recalled.companion or self._companion()
        self._written_to = Handle(self.backend, companion.identifier)
        fields = self._copies(companion)
        parts: Iterable[tuple[pa.Table, str | None]] = ((rows, None) for rows in points)
        if stamp is not None:
            values = [*[None] * len(self.shape.keys), *stamp, no_bits(1, self.shape.fields).tobytes()]
            extract = pa.Table.from_pylist([dict(zip(self.shape.points.names, values, strict=True))], self.shape.points)
            parts = itertools.chain(parts, [(extract, self.shape.scope_name)])

        def typed(rows: pa.Table, extract: str | None) -> pa.Table:
            copies = zip(fields, (*self.shape.keys, *self.shape.order), map(single, rows.columns), strict=False)
            columns = {
                f.name: cast_by_name(as_type(values, arrow_type(column.primitive)), arrow_type(f.type))
                for f, column, values in copies
            }
            columns[_LEFT_OUT] = as_ids(stored(rows.columns[-1]), self.shape.fields)
            columns[_EXTRACT] = repeated(pa.array([extract], pa.string()), rows.num_rows)
            return pa.table({**columns, _WRITTEN: np.full(rows.num_rows, self.started_ms)})

        return self._append(companion, itertools.starmap(typed, parts), self.started_ms)

    def is_written_beside(self, recalled: Recalled) -> bool:
        """False if the batch is in another companion than the one that the checkpoint has come to name."""
        return (
            not (recalled.companion and self._written_to)
            or recalled.companion.identifier == self._written_to.identifier
        )

    def advance(self, recalled: Recalled, new: Batch | None) -> Advance:
        end = recalled.stored if recalled.batches else None
        if new and self._written_to:
            companion = recalled.companion or self._written_to.load()
            batches = [list(batch) for batch in (*self._fewer(companion, recalled.batches), new)]
            end = {"table": list(companion.identifier), "uuid": companion.metadata.uuid, "batches": batches}
        return Advance(self.key, "record of deleted keys", recalled.stored, end, restarts=recalled.is_lost)

    @property
    def _cutoff_ms(self) -> int:
        return self.started_ms - self.retention_ms

    def _copies(self, companion: TableState) -> tuple[Field, ...]:
        """Its columns for our key and then our order."""
        ids = orjson.loads(companion.metadata.properties[COLUMNS])
        return tuple(companion.metadata.schema.fields[ids.index(c.id)] for c in (*self.shape.keys, *self.shape.order))

    def _read(
        self, companion: TableState, batches: Sequence[Batch], fields: tuple[Field, ...], bound: Bound
    ) -> Iterator[pa.Table]:
        schema = companion.metadata.schema
        named = Test("in", schema.column(_BATCH), tuple(sorted(batch.id for batch in batches)))
        bound = AllOf((named, Test(">=", schema.column(_WRITTEN), (self._cutoff_ms,)), bound))
        return read_tasks(companion, plan_files(companion, companion.metadata.head(), bound), fields, bound)

    def _fewer(self, companion: TableState, batches: tuple[Batch, ...]) -> tuple[Batch, ...]:
        """An older batch is taken along only if it is not much larger, so that a row is seldom written again."""
        if len(batches) < _MAX_BATCHES:
            return batches
        count = 2
        while count < len(batches) and batches[-count - 1].rows <= 2 * sum(batch.rows for batch in batches[-count:]):
            count += 1
        if (newest := batches[-count:]) not in self._folded:
            rows = self._read(companion, newest, companion.metadata.schema.fields, AllOf(()))
            self._folded[newest] = self._append(companion, rows, max(batch.written_ms for batch in newest))
        return (*batches[:-count], self._folded[newest])

    def _append(self, companion: TableState, parts: Iterable[pa.Table], written_ms: int) -> Batch:
        """The same commit deletes what is a day past its time. So batches that nothing names go too."""
        batch_id, written = new_batch_id(), companion.metadata.schema.column(_WRITTEN)

        def labelled(rows: pa.Table) -> pa.Table:
            columns = dict(zip(rows.column_names, rows.columns, strict=True))
            return pa.table(columns | {_BATCH: repeated(pa.array([batch_id]), rows.num_rows)})

        too_old = Test("<", written, ((self._cutoff_ms // _DAY_MS - 1) * _DAY_MS,))
        return Batch(batch_id, write_companion(self.backend, companion, map(labelled, parts), too_old), written_ms)

    def _companion(self) -> TableState:
        columns = (*self.shape.keys, *self.shape.order)
        kinds = {column.name: column.primitive for column in columns}
        kinds |= {name: Primitive(kind) for name, kind in _OWN_COLUMNS.items()}
        name = companion_name(self.owner, self.key.removeprefix(MEMORY_PREFIX))
        way_out = f"; or, to remember nothing, set {RETENTION_PROPERTY}=0"
        copies = [column.id for column in columns]
        open_companion(self.backend, self.owner, name, kinds, _PURPOSE, copies=copies, way_out=way_out)
        return follow_owner(Handle(self.backend, name), self.shape.schema)

    def _gone(self, cause: str) -> UnsafeOperation:
        return UnsafeOperation(
            f"The deletes that merges into {self.owner.name} remembered are gone: {cause}. A late event could bring a "
            "deleted row back, so nothing was written.",
            Remedy(
                "Rebuild the table; or, to go on without them, merge once with its property {}=0.", RETENTION_PROPERTY
            ),
        )
