"""What a table's properties ask of single Parquet columns."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..errors import ConfigurationError
from ..spec.arrow_versions import ARROW, BLOOM_FILTERS_FROM
from ..spec.column_properties import BLOOM_FILTER, BLOOM_FPP, BLOOM_NDV
from ..spec.metadata import TableMetadata
from ..spec.types import OPAQUE, Column, List, Map
from .parquet_metrics import Leaf


class BloomFilter(NamedTuple):
    path: str
    false_positives: float
    most_values: int  # distinct ones, in a row group
    one_per_row: bool  # whether a row group's length is a better guess, if it is less

    def option(self, rows: int) -> dict[str, Any]:
        return {
            "fpp": self.false_positives,
            "ndv": min(self.most_values, rows) if self.one_per_row else self.most_values,
        }


def path_in_file(column: Column) -> str:
    steps: dict[type, str] = {List: ".list", Map: ".key_value"}
    return ".".join(f.name + steps.get(type(f.type), "") for f in column.trail)


def bloom_filters(metadata: TableMetadata, leaves: tuple[Leaf, ...]) -> tuple[BloomFilter, ...]:
    """Parquet has none for booleans."""
    return tuple(
        _bloom_filter(metadata, leaf.column)
        for leaf in (leaves if ARROW >= BLOOM_FILTERS_FROM else ())
        if metadata.flag(BLOOM_FILTER + leaf.column.name, False) and leaf.kind.name not in {"boolean", *OPAQUE}
    )


def _bloom_filter(metadata: TableMetadata, column: Column) -> BloomFilter:
    key = BLOOM_FPP + column.name
    try:
        rate = float(metadata.properties.get(key, 0.01))
    except ValueError:
        rate = math.nan
    if not 0 < rate < 1:
        raise ConfigurationError(
            f"The property {key} is {metadata.properties[key]!r}. Set it to a number between 0 and 1, or remove it."
        )
    # Arrow takes no size. This is Parquet's formula for the bytes of a filter, solved for its values.
    room = positive_property(metadata, "write.parquet.bloom-filter-max-bytes", 1 << 20)
    fitting = min(max(1, int(-room * math.log1p(-(rate ** (1 / 8))))), 2**31 - 1)
    is_stated = BLOOM_NDV + column.name in metadata.properties
    values = min(fitting, positive_property(metadata, BLOOM_NDV + column.name, fitting))
    return BloomFilter(path_in_file(column), rate, values, not is_stated and not column.repeated)


def positive_property(metadata: TableMetadata, key: str, default: int) -> int:
    if (value := metadata.number(key, default)) < 1:
        raise ConfigurationError(f"The property {key} is {value}. Set it to a positive number, or remove it.")
    return value
