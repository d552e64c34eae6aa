"""The index of a pandas frame, as pandas describes it in an Arrow schema, and so in a Parquet or Feather footer."""

from __future__ import annotations

import logging
import re
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

logger = logging.getLogger("iceberg_orchestrate")

_UNNAMED = re.compile(r"__index_level_\d+__|__null_dask_index__")


@dataclass(frozen=True)
class PandasIndex:
    """As in a frame, a named index is data and an unnamed one is not."""

    unnamed: tuple[str, ...] = ()  # columns that hold an index without a name of its own
    with_data: bool = False  # whether those are more than row numbers
    ranges: dict[str, range] = field(default_factory=dict)  # a named RangeIndex, which has no column

    @staticmethod
    def of(schema: pa.Schema, wanted: Container[str]) -> PandasIndex:
        """`wanted` is the table's columns. One that is named like an unnamed index goes on being filled from it."""
        try:
            levels: list[Any] = list((schema.pandas_metadata or {}).get("index_columns", ()))
            ranges = {
                str(level["name"]): range(level["start"], level["stop"], level["step"])
                for level in levels
                if isinstance(level, dict) and level["name"] is not None and str(level["name"]) not in schema.names
            }
        except (ValueError, TypeError, LookupError, AttributeError):  # not what pandas writes
            return PandasIndex()
        unnamed = [f for f in schema if f.name in levels and _UNNAMED.fullmatch(f.name) and f.name not in wanted]
        with_data = len(unnamed) > 1 or any(not pa.types.is_integer(f.type) for f in unnamed)
        return PandasIndex(tuple(f.name for f in unnamed), with_data, ranges)


def range_column(numbers: range) -> pa.Array:
    return pa.array(np.arange(len(numbers), dtype=np.int64) * numbers.step + numbers.start)


def warn_of_dropped_index(place: str, name: str | None = None) -> None:
    what = "has no name of its own" if name is None else f"{name!r} cannot be restored"
    logger.warning(
        "%s: the pandas index %s, so its values are not written. To keep them, make them a column of the frame, as "
        "reset_index() does.",
        place,
        what,
    )
