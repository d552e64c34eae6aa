"""The Avro schemas of manifests and manifest lists, with Java's record names: some readers accept no others."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import fastavro
import orjson

from ..spec.partitioning import PartitionSpec
from ..spec.types import TIMESTAMPS, Json, Primitive


class AvroSchema(NamedTuple):
    text: bytes  # for the file's header
    parsed: Any  # for fastavro


class EntrySchema(NamedTuple):
    """Avro writes a record's fields one after the other, so an entry can be encoded in parts."""

    text: bytes  # of the whole, for the file's header
    before: Any  # for fastavro: the fields before the statistics
    after: Any


def decimal_size(precision: int) -> int:
    return int(10**precision - 1).bit_length() // 8 + 1


def avro_name(name: str) -> str:
    """Escape as Java does. Letters outside ASCII are escaped too, since Avro's specification forbids them."""
    escaped = "".join(c if c.isascii() and (c.isalnum() or c == "_") else f"_x{ord(c):X}" for c in name)
    return f"_{escaped}" if escaped[0].isdigit() else escaped


def _field(number: int, name: str, kind: Any, required: bool = False) -> Json:
    if required:
        return {"name": name, "type": kind, "field-id": number}
    return {"name": name, "type": ["null", kind], "default": None, "field-id": number}


def _record(name: str, fields: list[Json]) -> Json:
    return {"type": "record", "name": name, "fields": fields}


def _list(element: int, kind: Any) -> Json:
    return {"type": "array", "items": kind, "element-id": element}


def _map(key: int, value: int, kind: str) -> Json:
    pair = _record(f"k{key}_v{value}", [_field(key, "key", "int", True), _field(value, "value", kind, True)])
    return {"type": "array", "items": pair, "logicalType": "map"}


def _primitive(kind: Primitive, named: set[str]) -> Any:
    if kind.name in ("decimal", "uuid", "fixed"):
        fixed_types: dict[str, tuple[str, int, Json]] = {
            "decimal": (
                f"decimal_{kind.precision}_{kind.scale}",
                decimal_size(kind.precision),
                {"logicalType": "decimal", "precision": kind.precision, "scale": kind.scale},
            ),
            "uuid": ("uuid_fixed", 16, {"logicalType": "uuid"}),
            "fixed": (f"fixed_{kind.length}", kind.length, {}),
        }
        name, size, logical = fixed_types[kind.name]
        if name in named:  # Avro defines a named type once
            return name
        named.add(name)
        return {"type": "fixed", "name": name, "size": size, **logical}
    if kind.name in TIMESTAMPS:
        unit = "nanos" if kind.name.endswith("_ns") else "micros"
        return {"type": "long", "logicalType": f"timestamp-{unit}", "adjust-to-utc": "tz" in kind.name}
    logical_types = {
        "date": {"type": "int", "logicalType": "date"},
        "time": {"type": "long", "logicalType": "time-micros"},
    }
    return "bytes" if kind.name == "binary" else logical_types.get(kind.name, kind.name)


def _prepare(schema: Json) -> AvroSchema:
    return AvroSchema(orjson.dumps(schema), fastavro.parse_schema(schema))


@lru_cache(maxsize=64)
def entry_schema(version: int, spec: PartitionSpec, types: tuple[Primitive, ...]) -> EntrySchema:
    named: set[str] = set()
    partition = [
        _field(f.id, avro_name(f.name), _primitive(kind, named))
        | ({} if avro_name(f.name) == f.name else {"iceberg-field-name": f.name})
        for f, kind in zip(spec.fields, types, strict=True)
    ]
    # Each field with the first and last format version that has it.
    file_fields = [
        (2, 3, _field(134, "content", "int", True)),
        (1, 3, _field(100, "file_path", "string", True)),
        (1, 3, _field(101, "file_format", "string", True)),
        (1, 3, _field(102, "partition", _record("r102", partition), True)),
        (1, 3, _field(103, "record_count", "long", True)),
        (1, 3, _field(104, "file_size_in_bytes", "long", True)),
        (1, 1, _field(105, "block_size_in_bytes", "long", True)),
        (1, 3, _field(108, "column_sizes", _map(117, 118, "long"))),
        (1, 3, _field(109, "value_counts", _map(119, 120, "long"))),
        (1, 3, _field(110, "null_value_counts", _map(121, 122, "long"))),
        (1, 3, _field(137, "nan_value_counts", _map(138, 139, "long"))),
        (1, 3, _field(125, "lower_bounds", _map(126, 127, "bytes"))),
        (1, 3, _field(128, "upper_bounds", _map(129, 130, "bytes"))),
        (1, 3, _field(131, "key_metadata", "bytes")),
        (1, 3, _field(132, "split_offsets", _list(133, "long"))),
        (2, 3, _field(135, "equality_ids", _list(136, "int"))),
        (1, 3, _field(140, "sort_order_id", "int")),
        (3, 3, _field(142, "first_row_id", "long")),
        (2, 3, _field(143, "referenced_data_file", "string")),
        (3, 3, _field(144, "content_offset", "long")),
        (3, 3, _field(145, "content_size_in_bytes", "long")),
    ]
    data_file = _record("r2", [field for first, last, field in file_fields if first <= version <= last])
    numbers = [_field(3, "sequence_number", "long"), _field(4, "file_sequence_number", "long")] if version > 1 else []
    head = [_field(0, "status", "int", True), _field(1, "snapshot_id", "long", version == 1)]
    whole = _record("manifest_entry", [*head, *numbers, _field(2, "data_file", data_file, True)])
    ids = [field["field-id"] for field in data_file["fields"]]
    before, after = [*head, *numbers, *data_file["fields"][: ids.index(108)]], data_file["fields"][ids.index(131) :]
    return EntrySchema(orjson.dumps(whole), *(fastavro.parse_schema(_record("part", part)) for part in (before, after)))


# The schemas of the fields between, in the order of those of Statistics.
STATISTICS_SCHEMAS = [
    fastavro.parse_schema(["null", {"type": "array", "items": _map(1, 2, kind)["items"]}])
    for kind in ("long", "long", "long", "long", "bytes", "bytes")
]


@lru_cache
def manifest_list_schema(version: int) -> AvroSchema:
    summary = [
        _field(509, "contains_null", "boolean", True),
        _field(518, "contains_nan", "boolean"),
        _field(510, "lower_bound", "bytes"),
        _field(511, "upper_bound", "bytes"),
    ]
    modern = version > 1
    sequence = [
        _field(517, "content", "int", True),
        _field(515, "sequence_number", "long", True),
        _field(516, "min_sequence_number", "long", True),
    ]
    statuses = list(enumerate(("added", "existing", "deleted")))
    files = [_field(504 + index, f"{status}_files_count", "int", modern) for index, status in statuses]
    rows = [_field(512 + index, f"{status}_rows_count", "long", modern) for index, status in statuses]
    partitions = [_field(507, "partitions", _list(508, _record("r508", summary)))]
    fields = [
        _field(500, "manifest_path", "string", True),
        _field(501, "manifest_length", "long", True),
        _field(502, "partition_spec_id", "int", True),
        *(sequence if modern else []),
        _field(503, "added_snapshot_id", "long", True),
        *(files + rows + partitions if modern else files + partitions + rows),
        _field(519, "key_metadata", "bytes"),
        *([_field(520, "first_row_id", "long")] if version > 2 else []),
    ]
    return _prepare(_record("manifest_file", fields))
