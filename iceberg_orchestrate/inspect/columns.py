"""Building a metadata table from one description for each column."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import pyarrow as pa

T = TypeVar("T")

# For each name: the column's type, and how to get its value from an item.
Columns: TypeAlias = Mapping[str, tuple[pa.DataType, Callable[[T], Any]]]

INT, LONG, TEXT, MOMENT = pa.int32(), pa.int64(), pa.string(), pa.timestamp("us", "UTC")


def tabulate(items: Iterable[T], columns: Columns[T]) -> pa.Table:
    listed = list(items)
    return pa.table({name: pa.array(map(get, listed), kind, size=len(listed)) for name, (kind, get) in columns.items()})
