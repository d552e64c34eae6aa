"""Bringing a table that exists in line with the partitioning, sort order and properties that a step declares."""

from __future__ import annotations

from ..api.table import Table
from ..errors import ConfigurationError
from ..spec.metadata import TableMetadata, as_properties
from ..spec.partitioning import build_sort_order, build_spec, describe_sort_order, describe_spec, parse_term
from .writing import Destination


def apply_declarations(table: Table, to: Destination, *, repartition: bool) -> None:
    """Commits only what differs. What is not declared is left alone, and no property is ever removed."""
    metadata = table._handle.load().metadata
    schema, current = metadata.schema, describe_spec(metadata.spec, metadata.schema)
    terms = to.partition_by
    if terms is None and repartition and to.slices:
        terms = _with_terms(metadata, [part.partition_term(table.schema) for part in to.slices[0]])
    wanted = current if terms is None else describe_spec(build_spec(terms, schema), schema)
    if set(wanted) != set(current):
        if not repartition:
            raise ConfigurationError(
                f"{table.name} is partitioned by {current}, but partition_by says {wanted}. Correct partition_by, or "
                "set partition_spec_update_mode to 'update' to change the table."
            )
        table.set_partitioning(wanted)
    order = describe_sort_order(build_sort_order(to.sort_by, schema), schema)
    if order and order != describe_sort_order(metadata.sort_order, schema):
        table.set_sort_order(order)
    declared = {key: value for key, value in as_properties(to.properties).items() if key != "format-version"}
    if changed := {key: value for key, value in declared.items() if metadata.properties.get(key) != value}:
        table.set_properties(changed)


def _with_terms(metadata: TableMetadata, terms: list[str]) -> list[str]:
    """The table's partitioning, with these terms in place of those that it has for the same columns."""

    def column(term: str) -> int:
        return parse_term(term, metadata.schema)[0].id

    taken = set(map(column, terms))
    return [term for term in describe_spec(metadata.spec, metadata.schema) if column(term) not in taken] + terms
