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
    """The property brought up to date with a changed schema, if the table has one. Old names stay as aliases."""

    def update(entries: list[Json], fields: tuple[Field, ...]) -> list[Json]:
        owners = {f.name: f.id for f in fields}
        listed = {entry.get("field-id") for entry in entries}
        updated = []
        for entry in entries + [{"field-id": f.id, "names": []} for f in fields if f.id not in listed]:
            number = entry.get("field-id")
            names = [name for name in entry["names"] if owners.get(name, number) == number]
            field = next((f for f in fields if f.id == number), None)
            inner = update(entry.get("fields") or [], children(field.type)) if field else entry.get("fields")
            names += [field.name] if field and field.name not in names else []
            updated.append(entry | {"names": names} | ({"fields": inner} if inner else {}))
        return updated

    if parse_name_mapping(properties) is None:
        return {}
    return {PROPERTY: orjson.dumps(update(orjson.loads(properties[PROPERTY]), schema.fields)).decode()}
