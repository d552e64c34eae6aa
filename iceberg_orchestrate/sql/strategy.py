"""Choosing the cheapest way to refresh a table that is certainly right. It reads metadata only."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ..spec.history import PREVIOUS_WRITE_MS, ancestry, changes_rows, erases_rows, previous_write_tags
from ..spec.metadata import Snapshot, TableMetadata
from .columns import natural
from .result import RefreshStrategy
from .shapes import Opaque, Shape, Use
from .sources import Source

_FEW_ROWS = 10_000  # so few changes are never too many
_MAX_CHANGED_SHARE = 0.5


class Method(enum.Enum):
    """Each value says what is done."""

    NOTHING = "No source has changed."
    APPEND = "Rows were only appended, so the query ran on the new ones."
    COMBINE = "Rows were only appended, so their groups were combined with the stored ones."
    RECOMPUTE = "Only the keys that the changes touch were computed."
    FULL = ""


@dataclass(frozen=True)
class Choice:
    method: Method
    cause: str = ""  # of a full run

    @property
    def strategy(self) -> RefreshStrategy:
        named: dict[Method, RefreshStrategy] = {Method.NOTHING: "unchanged", Method.FULL: "full"}
        return named.get(self.method, "incremental")

    @property
    def reason(self) -> str:
        return self.cause or self.method.value


def full(cause: str) -> Choice:
    return Choice(Method.FULL, cause)


def choose(
    shape: Shape | Opaque,
    sources: Sequence[Source],
    source_of: Mapping[Use, Source],
    result: pa.Schema,
    table: pa.Schema,
) -> Choice:
    """For a table that holds the same query's result on the sources' earlier snapshots."""
    if lost := next((source for source in sources if source.changes is None), None):
        return full(f"It is not known what changed in {lost.state.name}: it was rolled back, expired or erased.")
    if not (changed := [source for source in sources if source.has_changed]):
        return Choice(Method.NOTHING)
    if isinstance(shape, Opaque):
        return full(f"The query {shape}.")
    only_gained = all(source.appended for source in changed)
    adds_up = only_gained and shape.adds_up([use for use in shape.uses if source_of[use].has_changed])
    if adds_up and shape.is_row_wise and shape.key is None:
        return Choice(Method.APPEND)
    if shape.key is None:
        cause = "The changes can reach earlier rows" if shape.is_row_wise else "The query has groups or windows"
        return full(
            f"{cause}, and the result has no key. To refresh incrementally, name the columns that identify a row, "
            "with on=."
        )
    if inexact := next((name for name in shape.key if not _is_exact(result.field(name).type)), None):
        return full(f"The key {inexact!r} is a floating-point number or a nested value.")
    if other := converted_column(result, table):
        return full(f"The table has another type for {other!r} than the query.")
    if adds_up and shape.combined_by is not None:
        return Choice(Method.COMBINE)
    if not shape.unit:
        return full("The query has a total or a window that spans all keys.")
    for source in changed:
        stored = source.head.count("total-records") if source.head else 0
        if source.changed_count > max(_FEW_ROWS, _MAX_CHANGED_SHARE * stored):
            return full(f"So much of {source.state.name} has changed that a full run is cheaper.")
    return Choice(Method.RECOMPUTE)


def converted_column(result: pa.Schema, table: pa.Schema) -> str | None:
    """One whose stored values may not compare as the query's do. A write never rounds an exact number."""

    def kind(field: pa.Field) -> str:
        return "number" if pa.types.is_integer(field.type) or pa.types.is_decimal(field.type) else str(field.type)

    return next(
        (f.name for f in natural(result) if f.name not in table.names or kind(f) != kind(table.field(f.name))), None
    )


def was_written_since(metadata: TableMetadata, head: Snapshot | None, key: str, at: tuple[int, ...]) -> bool:
    """Whether rows may have changed after the snapshot that stored the checkpoint `key`, at the position `at`."""
    oldest = None
    for oldest in ancestry(metadata, head):
        if key in oldest.summary:
            return False
        if changes_rows(oldest) or erases_rows(oldest):
            return True
    last_write_ms = previous_write_tags(metadata, oldest).get(PREVIOUS_WRITE_MS)
    return last_write_ms is None or int(last_write_ms) > at[1]


def _is_exact(kind: pa.DataType) -> bool:
    return not (pa.types.is_floating(kind) or pa.types.is_nested(kind))
