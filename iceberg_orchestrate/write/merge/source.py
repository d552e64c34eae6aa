"""A merge's data, taken in once, however often the commit is tried."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidArgument, Remedy, SchemaMismatch, Setting, UnknownColumn, UnsafeOperation, did_you_mean
from ...spec.arrow_types import arrow_children, arrow_schema, arrow_type, plain_type
from ...spec.expressions import TRUE
from ...spec.metadata import TableMetadata
from ...spec.updates import Update
from ...storage.state import TableState
from ..conform import require_timezone
from ..data_files import memory_budget
from ..gaps import NullColumns
from ..kept_patches import KeptPatches
from ..kept_values import as_bits, given_columns
from ..new_rows import Conversion, evolution_for, evolving, sample_row
from ..patches import Patch, is_in_memory, patches_of
from ..sources import RemoteRows
from ..workers import Here, Workers
from .events import events_of, top_column
from .rules import CHANGE_COLUMNS, CHANGE_ORDINAL, CHANGE_TYPE, HISTORY_COLUMNS, Rules, filter_columns
from .shape import ABSENT, DELETES, Shape

logger = logging.getLogger("iceberg_orchestrate")


@dataclass(frozen=True)
class Source:
    """The parts are as the caller gave them, since the table's schema may change between attempts."""

    rules: Rules
    conversion: Conversion
    workers: Workers
    parts: Iterable[Any]
    schemas: tuple[pa.Schema, ...]  # of the columns to be stored
    first: Patch | None  # the first part with rows, if it is at hand

    def evolve(self, state: TableState) -> Iterator[list[Update]]:
        """The changes, one after the other, that the table as it is now needs for the data."""
        for schema in (*self.schemas, None):
            metadata = state.metadata
            updates = evolution_for(metadata, schema or _history_columns(metadata, self.rules), self.conversion)
            state = state.after(updates)
            yield updates

    def shape_in(self, state: TableState) -> Shape:
        sample = sample_row(self.first.rows, 0) if self.first else ""
        return Shape.of(state.name, state.metadata, self.rules, self.conversion, sample)

    def sample(self, state: TableState, limit: int) -> pa.Table | None:
        """The first rows that are no deletes, with the columns that they give. None if they are on other machines."""
        shape = self.shape_in(state)
        if self.first is None:
            return arrow_schema(shape.fields).empty_table() if self.workers.are_here else None
        (start,) = self.first.cut([self.first.rows.slice(0, limit)])
        events = pa.concat_tables(events_of(shape, start))
        rows = events.filter(pc.invert(events.column(DELETES)))
        given = given_columns(as_bits(rows.column(ABSENT)), shape.fields)
        return rows.select([name for name in given if name in start.rows.column_names])


def take_in(
    state: TableState, data: Any, rules: Rules, conversion: Conversion, *, warns: bool = True
) -> tuple[TableState, Source]:
    """All of the data, and the table as it has to be for that."""
    require_timezone(conversion.timezone)
    budget = memory_budget(state.metadata)
    remote = data.on_workers(budget) if isinstance(data, RemoteRows) else None
    if remote:
        patches: Iterator[Patch] = iter([Patch(pa.Table.from_batches([], data.schema))])
    else:
        patches = patches_of(data, state.metadata.schema, conversion.timezone)
    leading = list(itertools.islice(patches, 1))
    rules = _rules_for(state, rules, leading[0].rows.column_names if leading else [])
    kept, null_columns = KeptPatches(None if is_in_memory(data) else budget // 8), NullColumns()
    given: dict[pa.Schema, None] = {}
    stored: dict[pa.Schema, None] = {}

    def stored_parts() -> Iterator[Patch]:
        for patch in itertools.chain(map(list.pop, [leading] * len(leading)), patches):
            kept.add(patch)
            given[patch.rows.schema] = None
            yield patch.without(rules.exclude)

    for under, patch in evolving(state, stored_parts(), conversion):
        state, stored[patch.rows.schema] = under, None
        if warns and rules.delete_when is None:  # a batch of deletes may well have only nulls
            not_given = [path[0] for path, mask in patch.absent.items() if len(path) == 1 and mask.all()]
            null_columns.note(patch.rows.drop_columns(not_given))
    null_columns.warn(state.name, state.metadata.schema)
    state = state.after(evolution_for(state.metadata, _history_columns(state.metadata, rules), conversion))
    first = next((patch for patch in kept if patch.rows.num_rows), None)
    workers, parts = remote or (Here(budget, state.storage.data_threads(state.metadata.location)), kept)
    source = Source(rules, conversion, workers, parts, tuple(stored), first)
    source.shape_in(state)
    if first or (remote and any(map(len, given))):
        names = {name for schema in given for name in _names_in(list(schema))}
        _require_named_columns(source, names, state.metadata.schema.names)
        for name in (name for name in rules.exclude if warns and name not in names):
            logger.warning("The data has no column %r to exclude. %s", name, did_you_mean(name, sorted(names)))
    return state, source


def empty_extract_error(table: str) -> UnsafeOperation:
    return UnsafeOperation(
        f"The data has no rows, so deleting the rows that it lacks would empty {table}. Nothing was written.",
        Remedy("Check the extract. If the rows are really gone, use {}.", Setting("table.delete()")),
    )


def _rules_for(state: TableState, rules: Rules, columns: list[str]) -> Rules:
    found = rules.for_data(columns, state.metadata.schema.names)
    if not found.reads_changelog and CHANGE_TYPE in columns and CHANGE_ORDINAL in columns and rules.delete_when is None:
        remedy = Remedy("To apply the changes, drop that column or use {}.", Setting("exclude", list(CHANGE_COLUMNS)))
        logger.warning(
            "%s has the column %s, so a changelog's deletes are stored there as rows. %s",
            state.name,
            CHANGE_TYPE,
            remedy,
        )
    if found.reads_changelog and not rules.afresh:
        _require_fit_for_changelog(state.name, rules)
    if {"_op", "_lsn"} <= set(columns) and "_op" in rules.exclude and rules.delete_when is None:
        raise InvalidArgument(
            "The data has Debezium's events, and nothing says which are deletes, so those would be stored as rows.",
            Remedy("Use {}.", Setting("delete_when", "_op = 'd'")),
        )
    return found


def _require_fit_for_changelog(table: str, rules: Rules) -> None:
    if rules.scope == TRUE and not rules.is_whole_batch:
        raise InvalidArgument(
            f"A changelog has only the rows that changed, so all others would be deleted from {table}.",
            Remedy("Use {} only with a batch that is a full refresh.", Setting("delete_missing")),
        )
    if rules.follows_gap and rules.delete_missing is None and rules.insert:
        raise UnsafeOperation(
            f"A full refresh does not say which rows its source has lost, so they would stay in {table}.",
            Remedy("Delete them with {}, or with a filter there.", Setting("delete_missing", True)),
        )


def _history_columns(metadata: TableMetadata, rules: Rules) -> pa.Schema:
    order = metadata.schema.by_name.get(rules.order_by[0]) if rules.history else None
    return pa.schema((name, arrow_type(order.field.type)) for name in HISTORY_COLUMNS if order)


def _names_in(fields: list[pa.Field], inside: str = "") -> Iterator[str]:
    for field in fields:
        yield inside + field.name
        if pa.types.is_struct(kind := plain_type(field.type)):
            yield from _names_in(arrow_children(kind), f"{inside}{field.name}.")


def _require_named_columns(source: Source, names: set[str], table_columns: list[str]) -> None:
    """One part may lack a column, as dicts do. If all do, the name is wrong, and no row would be deleted."""
    rules = source.rules
    for name in () if rules.delete_when is None else filter_columns(rules.delete_when):
        if name not in names:
            sample = f" Its first row is {sample_row(source.first.rows, 0)}." if source.first else ""
            raise UnknownColumn(
                f"The filter for deletes, `{rules.delete_when}`, names {name!r}, and the data has no such column."
                f"{sample} Nothing was written. {did_you_mean(name, sorted(names))}"
            )
        if (top := top_column(name, table_columns)) not in (
            *table_columns,
            *rules.exclude,
        ) and name not in rules.exclude:
            raise SchemaMismatch(
                f"The data marks its deletes with {top!r}, a column that the table lacks. Nothing was written.",
                Remedy(
                    "Leave it out with {}, or add it with {}.",
                    Setting("exclude", [top]),
                    Setting("evolve_schema", True),
                ),
            )
