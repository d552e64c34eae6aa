"""Comparing a table that exists with what a step declares. Each difference is mended, refused or reported."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace

from ..commit.attempt import Attempt
from ..commit.loop import commit
from ..errors import ConfigurationError, Remedy, Setting
from ..spec.arrow_types import arrow_schema, field_from_arrow
from ..spec.declared import doc_of, with_keys
from ..spec.evolution import merge
from ..spec.metadata import TableMetadata, as_properties
from ..spec.partitioning import build_sort_order, build_spec, describe_sort_order, describe_spec, parse_term
from ..spec.types import FLOATS, Primitive, Schema
from ..spec.updates import change_properties, change_sort_order
from ..storage.state import TableState
from ..write.alterations import partitioning_updates
from ..write.new_rows import schema_updates
from .output import Output

logger = logging.getLogger("iceberg_orchestrate")

_ALTER = Setting("alter_table", True)


def declare(to: Output, state: TableState) -> TableState:
    """Commits only what differs. What is not declared is left alone, and no column or property is ever removed.

    Raises UnknownColumn if a declaration names a column that the table does not have yet.
    """
    if to.is_draft:  # these belong to the whole table, and so to production
        if _other_partitioning(to, state.metadata) is not None:
            logger.warning(
                "%s keeps production's partitioning in a branch deployment, not the declared one, since all branches "
                "share it.",
                state.name,
            )
        return state
    _bring_in_line(to, trial := Attempt(state, {}))
    if trial.updates:
        state = commit(to.handle, lambda attempt: _bring_in_line(to, attempt), table_uuid=state.metadata.uuid).state
    if columns := list(_column_differences(to, state.metadata.schema)):
        remedy = Remedy("To change a column's type, overwrite the table with {}.", Setting("replace_schema", True))
        logger.warning("%s is not as declared: %s. %s", state.name, "; ".join(columns), remedy)
    if others := list(_layout_differences(to, state.metadata)):
        logger.warning("%s is not as declared: %s. %s", state.name, "; ".join(others), Remedy("{} changes it.", _ALTER))
    return state


def _bring_in_line(to: Output, attempt: Attempt) -> None:
    wanted = to.definition
    attempt.needs_receipt = True
    attempt.apply(schema_updates(attempt.metadata, _declared_schema(to, attempt.metadata)))
    if not wanted.alters:
        return
    metadata, schema = attempt.metadata, attempt.metadata.schema
    if (terms := _other_partitioning(to, metadata)) is not None:
        if not wanted.repartitions:
            raise ConfigurationError(
                f"{attempt.base.name} is partitioned by {describe_spec(metadata.spec, schema)}, but partition_by says "
                f"{terms}.",
                Remedy("Correct partition_by or, to change the table, use {}.", Setting("repartition", True)),
            )
        attempt.apply(partitioning_updates(metadata, terms))
    if _has_other_order(to, metadata):
        attempt.apply(change_sort_order(metadata, build_sort_order(wanted.sort_by, schema)))
    attempt.apply(change_properties(metadata, _properties(to)))


def _declared_schema(to: Output, metadata: TableMetadata) -> Schema:
    """Descriptions harm no reader, so they are always set. Columns and keys are if the table may be altered."""
    wanted, schema = to.definition, metadata.schema
    if wanted.schema is not None and wanted.alters and not to.replace_schema:
        schema = merge(schema, wanted.schema, metadata.last_column_id, metadata.format_version)
    docs = {hint.name: hint.doc for hint in wanted.hints} | {field.name: doc_of(field) for field in wanted.schema or ()}
    fields = (replace(f, extras={**f.extras, "doc": docs[f.name]}) if docs.get(f.name) else f for f in schema.fields)
    schema = replace(schema, fields=tuple(fields))
    can_be_key = [
        f.name for f in schema.fields if f.required and isinstance(f.type, Primitive) and f.type.name not in FLOATS
    ]
    keys = wanted.keys
    is_new_key = keys and set(keys) != {schema.by_id[number].name for number in schema.identifier_ids}
    return with_keys(schema, keys) if wanted.alters and is_new_key and set(keys) <= set(can_be_key) else schema


def _column_differences(to: Output, schema: Schema) -> Iterator[str]:
    fields, declared = {field.name: field for field in schema.fields}, to.definition.schema
    if to.replace_schema:
        return
    for column in declared or ():
        kind = str(field_from_arrow(column, 3).type)
        if (field := fields.get(column.name)) and str(field.type) not in (kind, kind.replace("_ns", "")):
            yield f"{column.name!r} is {field.type}, not {kind}"
    for hint in to.definition.hints:
        if (field := fields.get(hint.name)) and not hint.allows(str(field.type)):
            yield f"{hint.name!r} is {field.type}, not {hint.type}"
    if (keys := to.definition.keys) and set(keys) != {schema.by_id[number].name for number in schema.identifier_ids}:
        yield f"its key is not {keys}"
    required = [c.name for c in declared or () if not c.nullable] + [h.name for h in to.definition.hints if h.required]
    yield from (f"{name!r} allows nulls" for name in required if name in fields and not fields[name].required)


def _layout_differences(to: Output, metadata: TableMetadata) -> Iterator[str]:
    if to.definition.alters:
        return
    schema = metadata.schema
    if not (to.evolve_schema or to.replace_schema):
        yield from (f"it lacks {c.name!r}" for c in to.definition.schema or () if c.name not in schema.names)
    if _other_partitioning(to, metadata) is not None:
        yield f"it is partitioned by {describe_spec(metadata.spec, schema)}"
    if _has_other_order(to, metadata):
        yield f"it is sorted by {describe_sort_order(metadata.sort_order, schema)}"
    yield from (f"its {key} differs" for key, value in _properties(to).items() if metadata.properties.get(key) != value)


def _other_partitioning(to: Output, metadata: TableMetadata) -> list[str] | None:
    schema, terms = metadata.schema, to.definition.partition_by
    current = describe_spec(metadata.spec, schema)
    if terms is None and to.definition.repartitions and to.slices:
        own = [part.partition_term(arrow_schema(schema.fields)) for part in to.slices[0]]
        taken = {parse_term(term, schema)[0].id for term in own}
        terms = [term for term in current if parse_term(term, schema)[0].id not in taken] + own
    wanted = current if terms is None else describe_spec(build_spec(terms, schema), schema)
    return None if set(wanted) == set(current) else wanted


def _has_other_order(to: Output, metadata: TableMetadata) -> bool:
    order = describe_sort_order(build_sort_order(to.definition.sort_by, metadata.schema), metadata.schema)
    return bool(order) and order != describe_sort_order(metadata.sort_order, metadata.schema)


def _properties(to: Output) -> dict[str, str]:
    return {key: value for key, value in as_properties(to.definition.properties).items() if key != "format-version"}
