"""Encoding manifests and manifest lists in the shape that Java writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import orjson

from ..errors import InvalidRows, UnsupportedFeature
from ..spec.manifests import ADDED, DATA, DELETED, DELETES, EXISTING, DataFile, Entry, FieldSummary, Manifest
from ..spec.metadata import TableMetadata
from ..spec.types import FLOATS, Json, Primitive
from ..spec.values import to_bytes, unscaled
from .avro import encode, encode_container
from .manifest_schemas import avro_name, decimal_size, entry_schema, manifest_list_schema

_V1_BLOCK_SIZE = 64 << 20  # required by format v1, and read by nobody


def encode_manifest(
    metadata: TableMetadata, location: str, entries: Sequence[Entry], snapshot_id: int, sequence_number: int
) -> tuple[Manifest, bytes]:
    """One manifest of entries that share a spec, and are all data or all deletes."""
    first = entries[0].file
    spec, version = metadata.specs[first.spec_id], metadata.format_version
    spec.require_known_transforms()
    types = metadata.partition_types(spec)
    content = DATA if first.content == DATA else DELETES
    header = {
        "schema": orjson.dumps(_schema_for(metadata, first.spec_id)).decode(),
        "schema-id": str(metadata.schema.id),
        "partition-spec": orjson.dumps(spec.to_json()["fields"]).decode(),
        "partition-spec-id": str(spec.id),
        "format-version": str(version),
        **({"content": "data" if content == DATA else "deletes"} if version > 1 else {}),
    }
    schema = entry_schema(version, spec, types)
    members = [(avro_name(f.name), kind) for f, kind in zip(spec.fields, types, strict=True)]
    data = encode_container(schema.text, header, [encode(schema.parsed, _record(e, members)) for e in entries])
    by_status = [[e.file.record_count for e in entries if e.status == status] for status in (ADDED, EXISTING, DELETED)]
    live_numbers = [e.sequence_number for e in entries if e.status != DELETED and e.sequence_number is not None]
    counts: list[Any] = [*map(len, by_status), *map(sum, by_status)]
    summaries = [_summarize(kind, [e.file.partition[i] for e in entries]) for i, kind in enumerate(types)]
    manifest = Manifest(
        location,
        len(data),
        spec.id,
        content,
        sequence_number,
        min([*live_numbers, sequence_number]),
        snapshot_id,
        *counts,
    )
    return replace(manifest, partitions=None if any(map(_misleads, types, summaries)) else tuple(summaries)), data


def encode_files(metadata: TableMetadata, files: Sequence[DataFile]) -> bytes:
    """Files of one spec as a manifest that no snapshot lists, for a worker to hand to whoever commits them."""
    return encode_manifest(metadata, "", [Entry(ADDED, 0, None, None, f) for f in files], 0, 0)[1] if files else b""


def encode_manifest_list(version: int, snapshot: Json, manifests: Sequence[Manifest]) -> bytes:
    numbers: dict[str, str] = {
        key: str(snapshot[key]) for key in ("sequence-number", "first-row-id") if key in snapshot
    }
    header = {
        "snapshot-id": str(snapshot["snapshot-id"]),
        "parent-snapshot-id": str(snapshot.get("parent-snapshot-id", "null")),
        **numbers,
        "format-version": str(version),
    }
    schema = manifest_list_schema(version)
    for manifest in manifests:
        if version not in manifest.encoded:
            manifest.encoded[version] = encode(schema.parsed, _list_record(manifest))
    return encode_container(schema.text, header, [manifest.encoded[version] for manifest in manifests])


def _schema_for(metadata: TableMetadata, spec_id: int) -> Json:
    """Readers bind the header's spec to the header's schema, so it must hold even a source that was dropped."""
    sources = {f.source_id for f in metadata.specs[spec_id].fields}
    schemas = [metadata.schema, *reversed(metadata.schemas.values())]
    return next((schema for schema in schemas if sources <= schema.by_id.keys()), metadata.schema).to_json()


def _pairs(file: DataFile, values: Mapping[int, Any]) -> Any:
    if not values and file.content != DATA:
        return None
    # Naming the union's branch saves fastavro from validating the whole array to find it.
    return ("array", [{"key": key, "value": value} for key, value in values.items()])


def _record(entry: Entry, members: list[tuple[str, Primitive]]) -> Json:
    file, statistics = entry.file, entry.file.statistics
    if file.key_metadata:
        raise UnsupportedFeature(f"{file.path} is encrypted, which this library does not support. Use Spark for it.")
    partition = {name: _partition_value(kind, v) for (name, kind), v in zip(members, file.partition, strict=True)}
    return {
        "status": entry.status,
        "snapshot_id": entry.snapshot_id,
        "sequence_number": entry.sequence_number,
        "file_sequence_number": entry.file_sequence_number,
        "data_file": {
            "content": file.content,
            "file_path": file.path,
            "file_format": file.format,
            "partition": partition,
            "record_count": file.record_count,
            "file_size_in_bytes": file.size_bytes,
            "block_size_in_bytes": _V1_BLOCK_SIZE,
            "column_sizes": _pairs(file, statistics.column_sizes),
            "value_counts": _pairs(file, statistics.value_counts),
            "null_value_counts": _pairs(file, statistics.null_counts),
            "nan_value_counts": _pairs(file, statistics.nan_counts),
            "lower_bounds": _pairs(file, statistics.lower_bounds),
            "upper_bounds": _pairs(file, statistics.upper_bounds),
            "split_offsets": file.split_offsets,
            "equality_ids": file.equality_ids,
            "sort_order_id": file.sort_order_id,
            "first_row_id": file.first_row_id,
            "referenced_data_file": file.referenced_data_file,
            "content_offset": file.content_offset,
            "content_size_in_bytes": file.content_size,
        },
    }


def _partition_value(kind: Primitive, value: Any) -> Any:
    if value is None or kind.name != "decimal":
        return value
    try:
        return unscaled(value, kind.scale).to_bytes(decimal_size(kind.precision), "big", signed=True)
    except OverflowError:
        raise InvalidRows(f"The partition value {value} does not fit {kind}. Widen the column's precision.") from None


def _summarize(kind: Primitive, values: list[Any]) -> FieldSummary:
    ordered = [value for value in values if value is not None and value == value]
    nulls, nans = None in values, any(value != value for value in values)
    if not ordered:
        return FieldSummary(nulls, nans, None, None)
    least, greatest = min(ordered), max(ordered)
    if kind.name in FLOATS:  # -0.0 comes before 0.0
        least, greatest = least or -0.0, greatest or 0.0
    return FieldSummary(nulls, nans, to_bytes(kind, least), to_bytes(kind, greatest))


def _misleads(kind: Primitive, summary: FieldSummary) -> bool:
    """Java orders UUIDs as signed numbers and others do not. Across zero no bounds suit both, so none are given."""
    return kind.name == "uuid" and (summary.lower_bound or b"") < b"\x80" <= (summary.upper_bound or b"")


def _list_record(manifest: Manifest) -> Json:
    summaries = manifest.partitions
    return {
        "manifest_path": manifest.path,
        "manifest_length": manifest.length,
        "partition_spec_id": manifest.spec_id,
        "content": manifest.content,
        "sequence_number": manifest.sequence_number,
        "min_sequence_number": manifest.min_sequence_number,
        "added_snapshot_id": manifest.snapshot_id,
        "added_files_count": manifest.added_files,
        "existing_files_count": manifest.existing_files,
        "deleted_files_count": manifest.deleted_files,
        "added_rows_count": manifest.added_rows,
        "existing_rows_count": manifest.existing_rows,
        "deleted_rows_count": manifest.deleted_rows,
        "partitions": None if summaries is None else [summary._asdict() for summary in summaries],
        "key_metadata": manifest.key_metadata,
        "first_row_id": manifest.first_row_id,
    }
