"""The standard table properties, those of Java's TableProperties, that this library does not heed."""

from __future__ import annotations

import pyarrow as pa

from .arrow_versions import ARROW, BLOOM_FILTERS_FROM, PAGE_ROW_LIMIT_FROM
from .column_properties import BLOOM_FILTER
from .metadata import TableMetadata
from .types import OPAQUE, Primitive

_ANY_VALUE = (
    *("read.split.", "read.parquet.", "read.orc.", "read.data-planning-mode", "read.delete-planning-mode"),
    *("write.spark.", "write.orc.", "write.avro.", "write.delete.parquet.", "write.delete.orc.", "write.delete.avro."),
    *("write.delete.format.default", "write.delete.target-file-size-bytes", "write.delete.granularity"),
    *("write.distribution-mode", "write.delete.distribution-mode", "write.update.distribution-mode"),
    *("write.merge.distribution-mode", "write.parquet.row-group-check-", "write.parquet.row-group-size-track-"),
    *("write.parquet.variant-inference-buffer-size", "write.parquet.bloom-filter-adaptive-enabled"),
    *("write.manifest.compression-level", "write.location-provider.impl", "write.object-storage.path"),
    *("write.folder-storage.path", "engine.hive.", "compatibility.snapshot-id-inheritance.enabled"),
    "encryption.data-key-length",
    *(("write.parquet.bloom-filter-",) if ARROW < BLOOM_FILTERS_FROM else ()),
    *(("write.parquet.page-row-limit",) if ARROW < PAGE_ROW_LIMIT_FROM else ()),
)
# For these, the value that describes what we do anyway.
_OUR_WAY = {
    "write.format.default": "parquet",
    "write.parquet.page-version": "v1",
    "write.parquet.shred-variants": "false",
    "write.manifest.compression-codec": "gzip",
    "write.summary.partition-limit": "0",
    "write.wap.enabled": "false",
    "write.upsert.enabled": "false",
    **{f"write.{kind}.isolation-level": "serializable" for kind in ("delete", "update", "merge")},
}
_BEFORE_DELETION_VECTORS = {f"write.{kind}.mode": "copy-on-write" for kind in ("delete", "update", "merge")}


def ignored_properties(metadata: TableMetadata) -> tuple[str, ...]:
    our_way = _OUR_WAY | (_BEFORE_DELETION_VECTORS if metadata.format_version < 3 else {})
    return tuple(
        key
        for key, value in sorted(metadata.properties.items())
        if key.startswith(_ANY_VALUE) or (key in our_way and value.strip().lower() != our_way[key])
    )


def unmet_demands(metadata: TableMetadata) -> list[str]:
    """A message for each ignored property that puts our files in the wrong place, or leaves something out of them.

    The others only tune another engine, or choose between forms that every reader takes.
    """
    properties, messages = metadata.properties, []
    if (key := "write.location-provider.impl") in properties:
        messages.append(
            f"The property {key} names a Java class, so files written here do not follow it. Remove it, and describe "
            "the layout with write.data.path and write.object-storage.enabled."
        )
    for key in ("write.object-storage.path", "write.folder-storage.path"):
        if key in properties and "write.data.path" not in properties:
            messages.append(f"The property {key} is deprecated and ignored. Set write.data.path instead.")
    filters = [key for key in sorted(properties) if key.startswith(BLOOM_FILTER) and metadata.flag(key, False)]
    for key in filters:
        column = metadata.schema.by_name.get(key.removeprefix(BLOOM_FILTER))
        if column is None or not isinstance(kind := column.field.type, Primitive) or kind.name in {"boolean", *OPAQUE}:
            messages.append(f"The property {key} names no column that can have a bloom filter. Correct or remove it.")
    if filters and ARROW < BLOOM_FILTERS_FROM:
        messages.append(
            f"Files written or compacted here get no bloom filter, although {', '.join(filters)} asks for one: that "
            f"needs pyarrow {BLOOM_FILTERS_FROM} or later, and this is {pa.__version__}. Upgrade pyarrow, or compact "
            "this table with Spark."
        )
    return messages
