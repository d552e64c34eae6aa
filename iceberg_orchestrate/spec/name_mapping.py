"""The name mapping, which gives field ids to the columns of files that were written without them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

import orjson

from ..errors import ConfigurationError
from .types import Field, Json, Schema, children

PROPERTY = "schema.name-mapping.default"

# For each name: its field id, and the mapping of the fields inside it.
NameMapping: TypeAlias = Mapping[str, tuple[int | None, "NameMapping"]]


def parse_name_mapping(properties: Mapping[str, str]) -> NameMapping | None:
    def index(entries: list[Json]) -> NameMapping:
        return {name: (e.get("field-id"), index(e.get("fields") or [])) for e in entries for name in e["names"]}

    try:
        return index(orjson.loads(properties[PROPERTY])) if PROPERTY in properties else None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ConfigurationError(
            f"The table property {PROPERTY} is not a name mapping. Correct or remove it."
        ) from None


def follow_schema(properties: Mapping[str, str], schema: Schema) -> dict[str, str]:
    """The property brought up to date with a changed schema, if the table has one."""
    return complete_mapping(properties, schema) if PROPERTY in properties else {}


def complete_mapping(properties: Mapping[str, str], schema: Schema) -> dict[str, str]:
    """The property with every name of the schema that is still free. Old names stay as aliases.

    A name stays with the field that had it first. Java hands it to a later field of that name, which then shows the
    earlier one's values in every file without ids, under statistics that say otherwise.
    """

    def update(entries: list[Json], fields: tuple[Field, ...]) -> list[Json]:
        taken = {name for entry in entries for name in entry["names"]}
        listed = {entry.get("field-id") for entry in entries}
        fresh = [{"field-id": f.id, "names": []} for f in fields if f.id not in listed and f.name not in taken]
        by_id, updated = {f.id: f for f in fields}, []
        for entry in entries + fresh:
            field = by_id.get(entry.get("field-id", -1))
            inner = update(entry.get("fields") or [], children(field.type)) if field else entry.get("fields")
            names = entry["names"] + ([field.name] if field and field.name not in taken else [])
            updated.append(entry | {"names": names} | ({"fields": inner} if inner else {}))
        return updated

    entries = [] if parse_name_mapping(properties) is None else orjson.loads(properties[PROPERTY])
    return {PROPERTY: orjson.dumps(update(entries, schema.fields)).decode()}
