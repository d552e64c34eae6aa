"""Table properties whose key ends in a column's name."""

from __future__ import annotations

from collections.abc import Mapping

from .types import Schema

METRICS = "write.metadata.metrics.column."
BLOOM_FILTER = "write.parquet.bloom-filter-enabled.column."
BLOOM_FPP = "write.parquet.bloom-filter-fpp.column."
BLOOM_NDV = "write.parquet.bloom-filter-ndv.column."
STATISTICS = "write.parquet.stats-enabled.column."
DICTIONARY = "write.parquet.dict-encoding-enabled.column."
PREFIXES = (METRICS, BLOOM_FILTER, BLOOM_FPP, BLOOM_NDV, STATISTICS, DICTIONARY)


def follow_columns(properties: Mapping[str, str], before: Schema, after: Schema) -> dict[str, str | None]:
    """The changes that keep each property with its column. None removes one.

    A column that is replaced by another of its name leaves them to that one, so that hidden values stay hidden.
    """
    removed: dict[str, str | None] = {}
    moved: dict[str, str | None] = {}
    for key, value in properties.items():
        prefix = next((prefix for prefix in PREFIXES if key.startswith(prefix)), None)
        if prefix is None or (column := before.by_name.get(key.removeprefix(prefix))) is None:
            continue
        if now := after.by_id.get(column.id):
            if now.name != column.name:
                removed[key], moved[prefix + now.name] = None, value
        elif column.name not in after.by_name or after.by_name[column.name].id in before.by_id:
            removed[key] = None
    return removed | moved
