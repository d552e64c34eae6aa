"""Which of an orchestrator's partitions some snapshots changed.

The question is put with the same filters that a run reads and writes its partitions by, so the two cannot disagree.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeAlias

import pyarrow as pa

from ..errors import HistoryExpired, MissingFile, NotAppendOnly
from ..kernels.row_filter import matches
from ..scan.changes import Changes
from ..scan.table_scan import bind_filter
from ..spec.arrow_types import arrow_schema
from ..spec.expressions import Expression
from .slices import Slice, slices_filter

SlicesOf: TypeAlias = Callable[[Sequence[str]], Sequence[Slice]]

# A sensor has about a minute. Past this, file statistics alone decide, which may name too many keys but never too few.
_MAX_BYTES_READ = 64 << 20


def may_be_touched(changes: Changes, keys: Sequence[str], slices_of: SlicesOf) -> list[str]:
    """By metadata alone. It is fastest when neighbouring keys stand for neighbouring values."""
    return _halving(changes, keys, slices_of, changes.may_touch)


def touched_by(changes: Changes, keys: Sequence[str], slices_of: SlicesOf) -> dict[str, int]:
    """Each key whose rows changed, with the newest snapshot that changed them."""
    found: dict[str, int] = {}
    left, budget = may_be_touched(changes, keys, slices_of), _MAX_BYTES_READ
    for one in reversed(changes._one_by_one()):
        (snapshot,) = one.snapshots
        suspects = may_be_touched(one, left, slices_of)
        size = snapshot.count("added-files-size") + snapshot.count("removed-files-size")
        # A file may span keys that it has no rows of, and a rewrite carries over rows that did not change.
        if 0 < size <= budget and suspects and len(may_be_touched(one, keys, slices_of)) > 1:
            budget -= size
            suspects = _confirmed(one, suspects, slices_of)
        found |= dict.fromkeys(suspects, snapshot.id)
        left = [key for key in left if key not in found]
    return {key: found[key] for key in keys if key in found}


def _confirmed(changes: Changes, keys: Sequence[str], slices_of: SlicesOf) -> list[str]:
    columns, schema = [part.column for part in slices_of(keys[:1])[0]], changes._state.metadata.schema
    with contextlib.suppress(HistoryExpired, MissingFile):
        try:
            rows: pa.Table = changes.appended(columns=columns).to_arrow()
        except NotAppendOnly:
            if changes.snapshots[0].count("added-delete-files"):  # their size says nothing of the data behind them
                return list(keys)
            rows = changes.changelog(columns=columns).to_arrow()
        return _halving(changes, keys, slices_of, lambda where: bool(matches(bind_filter(where, schema), rows).any()))
    return list(keys)


def _halving(
    changes: Changes, keys: Sequence[str], slices_of: SlicesOf, has_any: Callable[[Expression], bool]
) -> list[str]:
    schema = arrow_schema(changes._state.metadata.schema.fields)

    def search(part: Sequence[str]) -> list[str]:
        if not part or not has_any(slices_filter(slices_of(part), schema)):
            return []
        middle = len(part) // 2
        return search(part[:middle]) + search(part[middle:]) if middle else list(part)

    return search(keys)
