"""Partition specs and sort orders, and the text that users write them in."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from ..errors import InvalidArgument, UnsupportedFeature, did_you_mean
from .transforms import IDENTITY, NAMES, VOID, Transform
from .types import Column, Json, Primitive, Schema

FIRST_PARTITION_ID = 1000

Partition: TypeAlias = tuple[Any, ...]  # one stored value for each field of a spec


@dataclass(frozen=True)
class PartitionField:
    source_id: int
    id: int
    name: str
    transform: Transform


@dataclass(frozen=True)
class PartitionSpec:
    fields: tuple[PartitionField, ...] = ()
    id: int = field(default=0, compare=False)

    @property
    def unpartitioned(self) -> bool:
        return all(f.transform == VOID for f in self.fields)

    def require_known_transforms(self) -> None:
        for f in self.fields:
            if not f.transform.known:
                raise UnsupportedFeature(
                    f"Partition field {f.name!r} uses the transform {str(f.transform)!r}, which this library does not "
                    "know. The table can be read; write it with an engine that knows the transform."
                )

    def to_json(self) -> Json:
        fields = [
            {"name": f.name, "transform": str(f.transform), "source-id": f.source_id, "field-id": f.id}
            for f in self.fields
        ]
        return {"spec-id": self.id, "fields": fields}

    @staticmethod
    def from_json(document: Json) -> PartitionSpec:
        fields = tuple(
            PartitionField(_source_id(f), f.get("field-id", FIRST_PARTITION_ID + i), f["name"], _transform(f))
            for i, f in enumerate(document["fields"])
        )
        return PartitionSpec(fields, document.get("spec-id", 0))


@dataclass(frozen=True)
class SortField:
    source_id: int
    transform: Transform = IDENTITY
    descending: bool = False
    nulls_first: bool = True


@dataclass(frozen=True)
class SortOrder:
    fields: tuple[SortField, ...] = ()
    id: int = field(default=0, compare=False)

    def to_json(self) -> Json:
        fields = [
            {
                "transform": str(f.transform),
                "source-id": f.source_id,
                "direction": "desc" if f.descending else "asc",
                "null-order": "nulls-first" if f.nulls_first else "nulls-last",
            }
            for f in self.fields
        ]
        return {"order-id": self.id, "fields": fields}

    @staticmethod
    def from_json(document: Json) -> SortOrder:
        fields = tuple(
            SortField(_source_id(f), _transform(f), f["direction"] == "desc", f["null-order"] == "nulls-first")
            for f in document["fields"]
        )
        return SortOrder(fields, document["order-id"])


def _source_id(document: Json) -> int:
    return int(document["source-id"] if "source-id" in document else document["source-ids"][0])


def _transform(document: Json) -> Transform:
    if len(document.get("source-ids", ())) > 1:  # no known transform takes several columns
        return Transform(f"{document['transform']} of several columns")
    return Transform.parse(document["transform"])


def as_list(texts: str | Iterable[str] | None) -> list[str]:
    """Accept one name where a list is meant, rather than its letters."""
    return [texts] if isinstance(texts, str) else list(texts or ())


def parse_term(text: str, schema: Schema) -> tuple[Column, Transform]:
    """Read "region", "day(ts)" or "bucket(16, id)"."""
    call = None if text in schema.by_name else re.fullmatch(r"\s*(\w+)\s*\((.*)\)\s*", text)
    name, transform = text, IDENTITY
    if call:
        function, name, size = call[1].lower(), call[2].strip(), 0
        function = function.removesuffix("s") if function[:-1] in NAMES else function  # Spark's days(ts)
        if function not in NAMES:
            raise InvalidArgument(f"{text!r} names no transform. {did_you_mean(function, NAMES)}")
        if sized := re.fullmatch(r"(?P<size>\d+)\s*,\s*(?P<name>.+)", name) or re.fullmatch(
            r"(?P<name>.+?)\s*,\s*(?P<size>\d+)", name
        ):
            name, size = sized["name"], int(sized["size"])
        transform = Transform(function, size)
        if not transform.known or size >= 2**31:
            raise InvalidArgument(
                f"{text!r} has the wrong arguments. Write day(ts), bucket(16, id) or truncate(4, name)."
            )
    column = schema.column(name)
    source = column.field.type
    if column.repeated or not isinstance(source, Primitive) or not transform.accepts(source):
        raise InvalidArgument(
            f"{text!r} cannot work: {transform.name} does not apply to {column.name!r}, of type {source}"
            f"{' inside a list or map' if column.repeated else ''}. Choose another column or transform."
        )
    return column, transform


def describe_spec(spec: PartitionSpec, schema: Schema) -> list[str]:
    """In the words that `build_spec` reads."""
    return [_describe_term(schema, f.source_id, f.transform) for f in spec.fields if f.transform != VOID]


def describe_sort_order(order: SortOrder, schema: Schema) -> list[str]:
    return [
        _describe_term(schema, f.source_id, f.transform)
        + " desc" * f.descending
        + (f" nulls {'first' if f.nulls_first else 'last'}" if f.nulls_first == f.descending else "")
        for f in order.fields
    ]


def _describe_term(schema: Schema, source_id: int, transform: Transform) -> str:
    column = schema.by_id[source_id].name if source_id in schema.by_id else f"dropped field {source_id}"
    if transform == IDENTITY:
        return column
    return f"{transform.name}({transform.size}, {column})" if transform.size else f"{transform.name}({column})"


def build_spec(
    terms: Sequence[str], schema: Schema, earlier: Sequence[PartitionSpec] = (), last_id: int = FIRST_PARTITION_ID - 1
) -> PartitionSpec:
    """A spec whose fields keep the ids and names that they had in earlier specs."""
    known = {(f.source_id, f.transform): f for spec in earlier for f in spec.fields}
    taken = {f.name for f in known.values()}
    fields: list[PartitionField] = []
    for text in terms:
        column, transform = parse_term(text, schema)
        chosen = known.get((column.id, transform))
        if chosen is None:
            suffix = {"identity": "", "truncate": "_trunc", "void": "_null"}.get(transform.name, f"_{transform.name}")
            name = _free_name(column.name + suffix, taken | (schema.by_name.keys() - {column.name}))
            last_id += 1
            chosen = known[column.id, transform] = PartitionField(column.id, last_id, name, transform)
            taken.add(name)
        if chosen in fields:
            raise InvalidArgument(f"{text!r} is in the partitioning twice. Name it once.")
        if _is_temporal(chosen) and any(_is_temporal(f) and f.source_id == column.id for f in fields):
            raise InvalidArgument(f"{column.name!r} is partitioned by two units of time. Keep only the finer one.")
        fields.append(chosen)
    return PartitionSpec(tuple(fields))


def keep_v1_positions(wanted: PartitionSpec, current: PartitionSpec, last_id: int) -> PartitionSpec:
    """Format v1 ties ids to positions: a dropped field stays as `void`, and new ones go at the end."""
    kept = [f if f in wanted.fields else replace(f, transform=VOID) for f in current.fields]
    for f in wanted.fields:
        if f not in kept:
            last_id += 1
            kept = [replace(k, name=f"{k.name}_{k.id}") if k.name == f.name else k for k in kept]
            kept.append(replace(f, id=last_id))
    return PartitionSpec(tuple(kept))


def build_sort_order(terms: Sequence[str], schema: Schema) -> SortOrder:
    """Read terms such as "id", "day(ts) desc" or "name asc nulls last"."""
    fields = []
    for text in terms:
        parts = re.fullmatch(r"(.*?)(?:\s+(asc|desc))?(?:\s+nulls\s+(first|last))?", text, re.IGNORECASE | re.DOTALL)
        assert parts
        term, direction, nulls = (text, None, None) if text in schema.by_name else parts.groups()
        column, transform = parse_term(term, schema)
        descending = (direction or "").lower() == "desc"
        fields.append(
            SortField(column.id, transform, descending, nulls.lower() == "first" if nulls else not descending)
        )
    return SortOrder(tuple(fields), 1 if fields else 0)


def _is_temporal(f: PartitionField) -> bool:
    return f.transform.name in ("year", "month", "day", "hour")


def _free_name(wanted: str, taken: set[str]) -> str:
    name, count = wanted, 1
    while name in taken:
        count += 1
        name = f"{wanted}_{count}"
    return name
