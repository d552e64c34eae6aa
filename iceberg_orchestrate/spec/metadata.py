"""Table metadata: a read-only view of the JSON document.

The document itself is the value, so keys that we do not know survive our commits, and a table with a long history
costs nothing to load beyond the JSON parser. A document is never changed in place.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from ..errors import (
    ConfigurationError,
    InvalidArgument,
    NoSuchSnapshot,
    Remedy,
    SchemaMismatch,
    Setting,
    UnsupportedFeature,
    did_you_mean,
)
from .partitioning import FIRST_PARTITION_ID, Partition, PartitionField, PartitionSpec, SortOrder
from .types import ADDED_IN_V3, STRING, Column, Json, Primitive, Schema

MAIN = "main"
FORMAT_VERSIONS = (1, 2, 3)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def to_ms(moment: datetime, argument: str) -> int:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise InvalidArgument(
            f"{argument}={moment!r} is not a datetime with a time zone. Give one, for example with tzinfo=UTC."
        )
    return round(moment.timestamp() * 1e6) // 1000


def from_ms(milliseconds: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=milliseconds)


@dataclass(frozen=True, slots=True, repr=False)
class Snapshot:
    """One version of a table's rows. Get it from `Table.snapshot`."""

    document: Json

    def __repr__(self) -> str:
        return f"Snapshot({self.id}, {self.operation})"

    @property
    def id(self) -> int:
        """The snapshot's id."""
        return int(self.document["snapshot-id"])

    @property
    def parent_id(self) -> int | None:
        """The id of the snapshot before it, which may have been expired. None if it names none."""
        parent = self.document.get("parent-snapshot-id")
        return None if parent == -1 else parent

    @property
    def sequence_number(self) -> int:
        """Its place in the order of the table's commits. It is 0 in format version 1."""
        return self.document.get("sequence-number") or 0

    @property
    def timestamp_ms(self) -> int:
        """When it was made, in milliseconds since 1970."""
        return int(self.document["timestamp-ms"])

    @property
    def committed_at(self) -> datetime:
        """When it was made, in UTC."""
        return from_ms(self.timestamp_ms)

    @property
    def position(self) -> tuple[int, int]:
        """Orders the snapshots of one table. Format v1 has no sequence numbers, so there the time decides."""
        return self.sequence_number, self.timestamp_ms

    @property
    def summary(self) -> Mapping[str, str]:
        """Iceberg's counters, such as `added-records`, and the `orchestrate.*` keys that say which run wrote it."""
        return self.document.get("summary") or {}

    @property
    def operation(self) -> str:
        """Iceberg's "append", "overwrite" or "delete"; or "replace" for maintenance, which changes no row."""
        # Without a summary (format v1) assume the operation that promises least.
        return self.summary.get("operation", "overwrite")

    @property
    def manifest_list(self) -> str | None:
        """The location of its manifest list. Format version 1 allows None."""
        return self.document.get("manifest-list")

    def count(self, key: str) -> int:
        """A counter of the summary as a number, or 0 if the summary lacks it.

        Args:
            key: The counter, such as "added-records".
        """
        return int(self.summary.get(key, 0))


@dataclass(frozen=True)
class Ref:
    snapshot_id: int
    type: str  # "branch" or "tag"
    min_snapshots_to_keep: int | None = None
    max_snapshot_age_ms: int | None = None
    max_ref_age_ms: int | None = None

    def to_json(self) -> Json:
        return {key.replace("_", "-"): value for key, value in vars(self).items() if value is not None}

    @staticmethod
    def from_json(document: Json) -> Ref:
        limits = ("min-snapshots-to-keep", "max-snapshot-age-ms", "max-ref-age-ms")
        return Ref(document["snapshot-id"], document["type"].lower(), *map(document.get, limits))


@dataclass(frozen=True, eq=False, repr=False)
class TableMetadata:
    document: Json

    @staticmethod
    def from_json(document: Json) -> TableMetadata:
        """Raises KeyError, TypeError or ValueError for a document that is not table metadata."""
        version = document["format-version"]
        if version not in FORMAT_VERSIONS:
            raise UnsupportedFeature(
                f"The table has format version {version}; this library reads versions 1 to 3. Use a newer engine."
            )
        if document.get("encryption-keys") or "encryption.key-id" in (document.get("properties") or {}):
            raise UnsupportedFeature("The table is encrypted, which this library does not support. Use Spark for it.")
        metadata = TableMetadata(_with_modern_keys(document))
        # Touch what every operation needs, so that damage shows while the caller still knows the file's name.
        _ = metadata.location, metadata.schema, metadata.spec, metadata.sort_order, metadata.last_column_id
        for name, ref in metadata.refs.items():
            if ref.snapshot_id not in metadata.snapshots:
                raise ValueError(f"{name!r} points to snapshot {ref.snapshot_id}, which is not listed")
        return metadata

    @property
    def format_version(self) -> int:
        return int(self.document["format-version"])

    @property
    def uuid(self) -> str:
        return str(self.document.get("table-uuid") or "")

    @property
    def location(self) -> str:
        return str(self.document["location"]).rstrip("/")

    @property
    def last_sequence_number(self) -> int:
        return self.document.get("last-sequence-number") or 0

    @property
    def last_column_id(self) -> int:
        return int(self.document["last-column-id"])

    @property
    def last_partition_id(self) -> int:
        return int(self.document["last-partition-id"])

    @property
    def next_row_id(self) -> int:
        return self.document.get("next-row-id") or 0

    @property
    def properties(self) -> Mapping[str, str]:
        return self.document.get("properties") or {}

    def entries(self, key: str) -> list[Json]:
        """One of the document's optional lists, such as "snapshot-log" or "statistics"."""
        return self.document.get(key) or []

    @cached_property
    def schemas(self) -> dict[int, Schema]:
        return {schema.id: schema for schema in map(Schema.from_json, self.document["schemas"])}

    @property
    def schema(self) -> Schema:
        return self.schemas[self.document["current-schema-id"]]

    @cached_property
    def specs(self) -> dict[int, PartitionSpec]:
        return {spec.id: spec for spec in map(PartitionSpec.from_json, self.document["partition-specs"])}

    @property
    def spec(self) -> PartitionSpec:
        return self.specs[self.document["default-spec-id"]]

    @cached_property
    def sort_orders(self) -> dict[int, SortOrder]:
        return {0: SortOrder()} | {order.id: order for order in map(SortOrder.from_json, self.entries("sort-orders"))}

    @property
    def sort_order(self) -> SortOrder:
        return self.sort_orders[self.document["default-sort-order-id"]]

    @cached_property
    def snapshots(self) -> dict[int, Snapshot]:
        return {document["snapshot-id"]: Snapshot(document) for document in self.entries("snapshots")}

    @cached_property
    def refs(self) -> dict[str, Ref]:
        return {name: Ref.from_json(ref) for name, ref in self.document["refs"].items()}

    @property
    def branches(self) -> list[str]:
        """Main first, even before its first write."""
        return [MAIN, *(name for name, ref in self.refs.items() if ref.type == "branch" and name != MAIN)]

    def head(self, ref: str = MAIN) -> Snapshot | None:
        return self.snapshots[self.refs[ref].snapshot_id] if ref in self.refs else None

    def existing_head(self, ref: str) -> Snapshot | None:
        """Like `head`, but only main, which is empty before the first write, may be absent."""
        if ref != MAIN and ref not in self.refs:
            raise NoSuchSnapshot(f"The table has no branch or tag {ref!r}. {did_you_mean(str(ref), self.refs)}")
        return self.head(ref)

    def snapshot(self, snapshot_id: int | str) -> Snapshot:
        found = self.snapshots.get(int(snapshot_id)) if str(snapshot_id).removeprefix("-").isdecimal() else None
        if found is None:
            raise NoSuchSnapshot(
                f"The table has no snapshot {snapshot_id!r}; it may have been expired.",
                Remedy("{} lists those that it has.", Setting("table.inspect.snapshots()")),
            )
        return found

    def column_ever(self, field_id: int) -> Column | None:
        """A column as it is now or, if it was dropped, as it last was."""
        schemas = [self.schema, *reversed(self.schemas.values())]
        return next((schema.by_id[field_id] for schema in schemas if field_id in schema.by_id), None)

    def source_type(self, field: PartitionField) -> Primitive:
        column = self.column_ever(field.source_id)
        return column.primitive if column else STRING

    def partition_types(self, spec: PartitionSpec) -> tuple[Primitive, ...]:
        # An unknown transform's values are kept as they are read, which is also what happens to strings.
        return tuple(f.transform.result_type(self.source_type(f)) if f.transform.known else STRING for f in spec.fields)

    def describe_partition(self, spec_id: int, partition: Partition) -> dict[str, str]:
        fields = self.specs[spec_id].fields
        return {f.name: f.transform.describe(self.source_type(f), v) for f, v in zip(fields, partition, strict=True)}

    def number(self, key: str, default: int) -> int:
        return integer_property(self.properties, key, default)

    def flag(self, key: str, default: bool) -> bool:
        return self.properties[key].strip().lower() == "true" if key in self.properties else default


def integer_property(properties: Mapping[str, str], key: str, default: int) -> int:
    try:
        return int(properties.get(key, default))
    except ValueError:
        raise ConfigurationError(
            f"The property {key} is {properties[key]!r}, which is not a whole number. Set it to one, or remove it."
        ) from None


def as_properties(properties: Mapping[str, Any] | None) -> dict[str, str]:
    """Properties are text; True is spelt as Java reads it."""
    return {str(k): str(v).lower() if isinstance(v, bool) else str(v) for k, v in (properties or {}).items()}


def require_types_supported(schema: Schema, format_version: int) -> None:
    if twin := next((column for column in schema.by_id.values() if schema.by_name[column.name] is not column), None):
        raise SchemaMismatch(
            f"{twin.name!r} would name both a column and a struct's field, which Spark, Trino and Flink refuse. "
            "Rename one."
        )
    for column in schema.by_id.values() if format_version < 3 else ():
        kind = column.field.type
        needs_v3 = f"type {kind}" if isinstance(kind, Primitive) and kind.name in ADDED_IN_V3 else None
        if feature := needs_v3 or (column.field.initial_default is not None and "a default value"):
            raise UnsupportedFeature(
                f"Column {column.name!r} has {feature}, which needs format version 3, and the table has version "
                f"{format_version}.",
                Remedy(
                    "Create it with {}, or use {}.", Setting("format_version", 3), Setting("table.upgrade_format(3)")
                ),
            )


def new_table_metadata(
    location: str,
    schema: Schema,
    spec: PartitionSpec,
    order: SortOrder,
    properties: Mapping[str, str],
    format_version: int,
) -> TableMetadata:
    document: Json = {
        "format-version": format_version,
        "table-uuid": str(uuid.uuid4()),
        "location": location,
        **({"last-sequence-number": 0} if format_version > 1 else {}),
        "last-updated-ms": now_ms(),
        "last-column-id": max(schema.by_id),
        "current-schema-id": schema.id,
        "schemas": [schema.to_json()],
        "default-spec-id": spec.id,
        "partition-specs": [spec.to_json()],
        "last-partition-id": max((f.id for f in spec.fields), default=FIRST_PARTITION_ID - 1),
        "default-sort-order-id": order.id,
        "sort-orders": [order.to_json()],
        "properties": dict(properties),
        **({"next-row-id": 0} if format_version > 2 else {}),
        "refs": {},
        "snapshots": [],
        "snapshot-log": [],
        "metadata-log": [],
    }
    return TableMetadata(with_derived_keys(document))


def with_derived_keys(document: Json) -> Json:
    """Set the keys that only repeat others: the current snapshot, and format v1's single schema and spec."""
    version = document["format-version"]
    main = document["refs"].get(MAIN)
    derived = document | {"current-snapshot-id": main["snapshot-id"] if main else -1 if version < 3 else None}
    if version == 1:
        derived["schema"] = next(s for s in document["schemas"] if s["schema-id"] == document["current-schema-id"])
        spec = next(s for s in document["partition-specs"] if s["spec-id"] == document["default-spec-id"])
        derived["partition-spec"] = spec["fields"]
    else:
        derived.pop("schema", None)
        derived.pop("partition-spec", None)
    return derived


def _with_modern_keys(original: Json) -> Json:
    """Fill in what old writers leave out, so that nothing else has to know of them."""
    document = dict(original)
    if "schemas" not in document:
        document["schemas"] = [{"schema-id": 0} | document["schema"]]
        document["current-schema-id"] = document["schemas"][0]["schema-id"]
    if "partition-specs" not in document:
        document["partition-specs"] = [PartitionSpec.from_json({"fields": document["partition-spec"]}).to_json()]
        document["default-spec-id"] = 0
    if document.get("last-partition-id") is None:
        ids = [f.id for spec in document["partition-specs"] for f in PartitionSpec.from_json(spec).fields]
        document["last-partition-id"] = max(ids, default=FIRST_PARTITION_ID - 1)
    document.setdefault("sort-orders", [SortOrder().to_json()])
    document.setdefault("default-sort-order-id", 0)
    document["refs"] = dict(document.get("refs") or {})
    if document.get("current-snapshot-id") not in (None, -1):
        document["refs"].setdefault(MAIN, Ref(document["current-snapshot-id"], "branch").to_json())
    return document
