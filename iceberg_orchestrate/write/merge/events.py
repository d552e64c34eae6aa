"""The data's rows as events: in the table's types, checked, and marked with what each one does."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidArgument, InvalidRows, Remedy, Setting
from ...kernels.arrays import single, values_of
from ...kernels.common_types import is_untyped
from ...kernels.row_filter import Mask, matches
from ...spec.arrow_types import field_from_arrow, with_fresh_ids
from ...spec.binding import ALWAYS, bind, columns_of
from ...spec.expressions import FALSE, TRUE, Expression, Junction, Not, Predicate
from ...spec.types import UNKNOWN, Schema
from ..conform import conform
from ..kept_values import absent_in, as_column, loosened
from ..new_rows import describe_row, outside_error, sample_row
from ..patches import Patch, patches_of
from .rules import CHANGE_ORDINAL, CHANGE_TYPE, HISTORY_COLUMNS, filter_columns
from .shape import Shape

# Of each kind that a changelog has, whether it removes a row. Spark has the last two.
_REMOVES = {"INSERT": False, "DELETE": True, "UPDATE_BEFORE": True, "UPDATE_AFTER": False}


def events_of(shape: Shape, data: Any) -> Iterator[pa.Table]:
    """`data` is a Patch, or a block that a worker was given."""
    for patch in [data] if isinstance(data, Patch) else patches_of(data, shape.schema, shape.conversion.timezone):
        if not patch.rows.num_rows and not shape.conversion.evolve_schema:
            conform(_stored_part(shape, patch).rows, shape.fields, shape.conversion.timezone)
        yield from (_events(shape, piece) for piece in patch.in_pieces())


def _events(shape: Shape, patch: Patch) -> pa.Table:
    given, rules = patch.rows, shape.rules
    kept = _stored_part(shape, patch)
    rows = conform(kept.rows, shape.fields, shape.conversion.timezone)
    _require_keys_and_order(shape, given, rows)
    deletes, sequence = np.zeros(rows.num_rows, bool), np.zeros(rows.num_rows, np.int64)
    if rules.reads_changelog:
        deletes, sequence = _changelog_marks(given)
    if rules.delete_when is not None:
        deletes = deletes | _passing(rules.delete_when, shape, given, rows)
    # A delete may give only its key. Whether the run owns the row shows once that is found.
    if shape.owned != ALWAYS and (strays := ~matches(shape.owned, rows) & ~deletes).any():
        sample = describe_row(rows, columns_of(shape.owned), int(strays.argmax()))
        raise outside_error(int(strays.sum()), rules.owned, sample)
    absent = absent_in(kept, rows, shape.fields, HISTORY_COLUMNS if rules.history else ())
    absent[deletes] = 0
    marks = as_column(absent), pa.array(deletes), pa.array(sequence)
    return pa.Table.from_arrays([*rows.columns, *marks], schema=shape.events)


def _stored_part(shape: Shape, patch: Patch) -> Patch:
    """A new column is added by the first part that shows its type, so a part before that may have it as nulls."""
    rules, names = shape.rules, shape.schema.names
    if rules.history and (
        own := [n for n in HISTORY_COLUMNS if n in patch.rows.column_names and n not in rules.exclude]
    ):
        raise InvalidArgument(
            f"A merge with history fills the column {own[0]!r} itself, and the data has one too. Nothing was written.",
            Remedy("Rename it in the data, or leave it out with {}.", Setting("exclude", own)),
        )
    new = [f for f in patch.rows.schema if f.name not in names and shape.conversion.evolve_schema]
    return patch.without([*rules.exclude, *(f.name for f in new if is_untyped(f.type))])


def _require_keys_and_order(shape: Shape, given: pa.Table, rows: pa.Table) -> None:
    for role, columns in (("key", () if shape.rules.matches_nulls else shape.keys), ("order", shape.order)):
        for column in columns:
            if (gaps := values_of(rows, column).is_null(nan_is_null=True)).true_count:
                row = pc.index(gaps, True).as_py()
                raise InvalidRows(
                    f"The {role} column {column.name!r} is missing, null or NaN in {gaps.true_count:,} row(s), such as "
                    f"{describe_row(rows, (*shape.keys, *shape.order), row)}. The whole row is "
                    f"{sample_row(given, row)}. Nothing was written. Fill or drop them."
                )


def _changelog_marks(given: pa.Table) -> tuple[Mask, Any]:
    """Which rows delete, and their sequence: by commit and, within one, deletes first. A frame may have any order."""
    try:
        kinds = pc.index_in(single(given.column(CHANGE_TYPE)).cast(pa.string()), value_set=pa.array(list(_REMOVES)))
        ordinals = single(given.column(CHANGE_ORDINAL)).cast(pa.int64())
        unknown = pc.index(pc.or_(kinds.is_null(), ordinals.is_null()), True).as_py()
    except (KeyError, pa.ArrowException):
        unknown = 0
    if unknown >= 0:
        raise InvalidRows(
            f"The data is a changelog, but the row {sample_row(given, unknown)} lacks a whole number in "
            f"{CHANGE_ORDINAL}, or one of {', '.join(_REMOVES)} in {CHANGE_TYPE}. Nothing was written. Pass both "
            "columns on unchanged."
        )
    removes = np.array(list(_REMOVES.values()))[kinds.to_numpy()]
    return removes, ordinals.to_numpy() * 2 + ~removes


def top_column(name: str, among: Collection[str]) -> str:
    return name if name in among else name.partition(".")[0]


def _passing(where: Expression, shape: Shape, given: pa.Table, rows: pa.Table) -> Mask:
    """A stored column is compared in the table's type, and an excluded one in the data's."""
    sources = {f.name: given if f.name in shape.rules.exclude else rows for f in given.schema}
    tops = {name: top_column(name, sources) for name in filter_columns(where)}
    columns = {
        top: sources[top].column(top) for top in tops.values() if top in sources and top in sources[top].schema.names
    }
    typed = pa.table({top: values for top, values in columns.items() if values.null_count < len(values)})
    fields = loosened(with_fresh_ids(tuple(field_from_arrow(f, 3) for f in typed.schema), itertools.count(1)))
    schema = Schema(fields)
    nulls = {name for name in tops if name not in schema.by_name or schema.by_name[name].field.type == UNKNOWN}
    return matches(bind(_with_nulls(where, nulls), schema), conform(typed, fields) if fields else given)


def _with_nulls(where: Expression, nulls: Collection[str], negated: bool = False) -> Expression:
    """The filter for a part of the data that has no value in some columns, and so shows no type for them."""
    if isinstance(where, Not):
        return Not(_with_nulls(where.operand, nulls, not negated))
    if isinstance(where, Junction):
        return replace(where, operands=tuple(_with_nulls(operand, nulls, negated) for operand in where.operands))
    if not isinstance(where, Predicate) or where.column not in nulls:
        return where
    # Any other test of a null fails, and so does its negation.
    return TRUE if where.operator == "null" or (negated and where.operator != "nan") else FALSE
