"""Fitting data to a table's schema: convert when nothing is lost, and otherwise say what to do."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import InvalidArgument, Remedy, SchemaMismatch, Setting, did_you_mean
from ..kernels.arrays import default_array, nested, unnest
from ..kernels.common_types import MAX_PRECISION
from ..kernels.zones import as_clock_times, as_instants, require_zone
from ..spec.arrow_types import (
    arrow_schema,
    arrow_type,
    is_bytes,
    is_list,
    is_text,
    member_names,
    primitive_from_arrow,
    require_distinct_names,
    require_known_meaning,
)
from ..spec.arrow_versions import ARROW, is_bool8
from ..spec.types import FLOATS, SPATIAL, TIMESTAMPS, Field, List, Map, Primitive, Struct, Type, can_promote

_HALVES_AT_ONCE = 1 << 16  # they stay in the processor's cache
_EVOLVE = Setting("evolve_schema", True)
_ARROW_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)


def require_timezone(timezone: str | None) -> None:
    try:
        if timezone is not None:
            require_zone(timezone)
    except (pa.ArrowInvalid, TypeError):
        raise InvalidArgument(
            f"{timezone!r} is not a time zone. Give a name such as 'UTC' or 'Europe/Paris'."
        ) from None


def conform(rows: pa.Table, fields: tuple[Field, ...], timezone: str | None = None) -> pa.Table:
    """Columns are matched by name. One that the data lacks gets its write default, or nulls."""
    schema = arrow_schema(fields)
    for field in rows.schema:
        require_known_meaning(field)
    if not rows.schema.equals(schema) or any(f.required or not _takes_any_value(f.type) for f in fields):
        given = _by_name(rows.column_names, rows.columns, fields, "")
        columns = [
            pa.chunked_array(
                [_member(chunk, f, f.name, timezone) for chunk in given[f.name].chunks], arrow_type(f.type)
            )
            if f.name in given
            else _missing(f, f.name, rows.num_rows, rows.num_rows)
            for f in fields
        ]
        rows = pa.Table.from_arrays(columns, schema=schema)
    return rows.replace_schema_metadata()


def _takes_any_value(kind: Type) -> bool:
    """Whether every array of the right Arrow type is valid. A decimal or a time can lie outside its type's range."""
    return isinstance(kind, Primitive) and kind.name not in ("decimal", "time")


def _by_name(names: list[str], columns: Iterable[Any], fields: tuple[Field, ...], inside: str) -> dict[str, Any]:
    require_distinct_names(names, inside)
    known = {f.name for f in fields}
    if new := [name for name in names if name not in known]:
        hint = did_you_mean(new[0], [f.name for f in fields if f.name not in names])
        raise SchemaMismatch(
            f"The data has {'a column' if len(new) == 1 else 'columns'} that the table lacks: "
            f"{', '.join(repr(inside + name) for name in new[:10])}. {hint if hint.startswith('Did') else ''}".strip(),
            Remedy("To add new columns, use {}; or drop them from the data.", _EVOLVE),
        )
    return dict(zip(names, columns, strict=True))


def _missing(field: Field, name: str, length: int, present: int) -> pa.Array:
    if field.required and field.write_default is None and present:
        raise SchemaMismatch(f"The data lacks the required column {name!r}, of type {field.type}. Add it.")
    return default_array(field.type, field.write_default, length, "write-default")


def _member(array: pa.Array, field: Field, name: str, timezone: str | None, null_parents: int = 0) -> pa.Array:
    converted = convert(array, field.type, name, timezone)
    if field.required and converted.null_count > null_parents:
        raise SchemaMismatch(
            f"Column {name!r} is required, and the data has {converted.null_count - null_parents} null(s) in it.",
            Remedy("Fill or drop those rows, or allow nulls with {}.", Setting("table.make_optional()")),
        )
    return converted


def convert(array: pa.Array, wanted: Type, name: str, timezone: str | None) -> pa.Array:
    """One column's values in the wanted type. `name` is for errors."""
    kind, original = arrow_type(wanted), array.type
    if original == kind and _takes_any_value(wanted):
        return array
    array = _decoded(array)
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)

    def misfit(fix: str, remedy: Remedy | None = None) -> SchemaMismatch:
        return SchemaMismatch(f"Column {name!r} is {wanted} in the table and {original} in the data. {fix}", remedy)

    if isinstance(wanted, Primitive):
        return _primitive(array, wanted, kind, timezone, misfit)
    if isinstance(wanted, Struct) and pa.types.is_struct(array.type):
        given = _by_name(member_names(array.type), array.flatten(), wanted.fields, f"{name}.")
        members = [
            _member(given[f.name], f, f"{name}.{f.name}", timezone, array.null_count)
            if f.name in given
            else _missing(f, f"{name}.{f.name}", len(array), len(array) - array.null_count)
            for f in wanted.fields
        ]
        return nested(kind, members, None, array.is_null())
    if not is_list(array.type) and not pa.types.is_map(array.type):
        raise misfit("Give it the same nested type as the table's column.")
    offsets, parts = unnest(array)
    if isinstance(wanted, Map) and is_list(array.type) and pa.types.is_struct(parts[0].type):
        is_reversed = member_names(parts[0].type) == ["value", "key"]
        parts = parts[0].flatten()[:: -1 if is_reversed else 1]  # Polars gives a map as a list of pairs
    if isinstance(wanted, Map) and not len(parts[0]):  # only empty maps, which show no type
        parts = [pa.nulls(0)] * 2
    if not isinstance(wanted, List | Map) or len(parts) != len(wanted.fields):
        raise misfit("Give it the same nested type as the table's column.")
    members = [_member(part, f, f"{name}.{f.name}", timezone) for part, f in zip(parts, wanted.fields, strict=True)]
    return nested(kind, members, offsets, array.is_null())


def _decoded(array: pa.Array) -> pa.Array:
    if is_bool8(array.type):
        return pc.not_equal(array.storage, 0)
    if isinstance(array, pa.ExtensionArray):
        return _decoded(array.storage)
    if pa.types.is_dictionary(array.type):
        return _decoded(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(array.type):
        return _decoded(pc.run_end_decode(array))
    if pa.types.is_decimal(array.type) and array.type.bit_width < 128:  # few functions take these
        return array.cast(pa.decimal128(array.type.precision, array.type.scale))
    views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary(), pa.float16(): pa.float32()}
    plain = next((plain for view, plain in views.items() if array.type == view), None)
    if plain is None:
        return array
    return pa.array(array.to_pylist(), plain) if ARROW < 18 and plain != pa.float32() else array.cast(plain)


def _primitive(
    array: pa.Array, wanted: Primitive, kind: pa.DataType, timezone: str | None, misfit: Callable[..., Exception]
) -> pa.Array:
    have, name, types = array.type, wanted.name, pa.types
    is_number = types.is_integer(have) or types.is_floating(have) or types.is_decimal(have)
    try:
        if name in ("int", "long", "float", "double", "decimal") and is_number:
            return _number(array, wanted, kind, misfit)
        if (name in TIMESTAMPS or name == "date") and (types.is_timestamp(have) or types.is_date(have)):
            return _moment(array, wanted, kind, timezone, misfit)
        if name == "uuid" and (is_text(have) or is_bytes(have)):
            return pa.ExtensionArray.from_storage(kind, _uuid_bytes(array))
        is_binary = name in ("binary", "fixed") or name in SPATIAL
        same_family = {"string": is_text, "time": types.is_time, "boolean": types.is_boolean}.get(name)
        if (is_binary and is_bytes(have)) or (same_family and same_family(have)):
            if name == "time":
                array.validate(full=True)  # 24:00 is a time in SQL, and other readers take it for midnight
            return array.cast(kind)
    except (*_ARROW_ERRORS, ValueError) as error:
        problem = f"Converting it would change a value ({error})."
        if getattr(have, "unit", "") == "ns" and name in TIMESTAMPS and "lose data" in str(error):
            rounding = "Round it to microseconds. A new table keeps nanoseconds with {}."
            raise misfit(problem, Remedy(rounding, Setting("format_version", 3))) from None
        raise misfit(f"{problem} Correct or round the values first.") from None
    if name == "unknown":
        raise misfit("It has had only nulls so far.", Remedy("Give it the data's type with {}.", _EVOLVE))
    raise misfit(f"Convert it to {kind} first.")


def _number(array: pa.Array, wanted: Primitive, kind: pa.DataType, misfit: Callable[..., Exception]) -> pa.Array:
    have = array.type
    # Beyond 2^53 a float is a rounded integer: pandas makes those from a long column that has a null.
    if pa.types.is_floating(have) and wanted.name == "long" and (pc.max(pc.abs(array)).as_py() or 0) >= 2**53:
        raise misfit("Some values are too large for a float to have kept them exactly. Use pandas' Int64 type.")
    if wanted.name in FLOATS or (pa.types.is_floating(have) and wanted.name == "decimal"):
        converted = _through_floats(array, kind)
        if (changed := _changed(array, converted)).true_count:
            advice = _widening(have, wanted) or Remedy("Round it, or cast the column to {} yourself.", str(kind))
            raise misfit(f"The value {array.filter(changed)[0].as_py()} would change.", advice)
        return converted
    try:
        if wanted.name == "decimal":
            _require_digits(array, wanted)
        return (array.cast(pa.decimal256(76, 0)) if pa.types.is_integer(have) and wanted.precision else array).cast(
            kind
        )
    except pa.ArrowInvalid as error:
        if pa.types.is_integer(have) and wanted.name == "decimal":
            raise
        raise misfit(
            f"A value does not fit ({error}).", _widening(have, wanted) or _other_column(have, wanted)
        ) from None


def _require_digits(array: pa.Array, wanted: Primitive) -> None:
    """Arrow lets a decimal wrap round as it gains scale, and DuckDB exports 39 digits in a type of 38."""
    if pa.types.is_decimal128(array.type) and _lie_within(array, wanted.precision - wanted.scale + array.type.scale):
        return
    for end in pc.min_max(array).as_py().values():
        if end and Decimal(end).adjusted() >= wanted.precision - wanted.scale:
            raise pa.ArrowInvalid(f"{end} has too many digits before the point")


def _lie_within(decimals: pa.Array, digits: int) -> bool:
    """A quick proof from the 64-bit halves of each value, even of those under nulls. False proves nothing."""
    if not len(decimals) or not 0 < digits < 19:
        return False
    halves = np.frombuffer(decimals.buffers()[1], "<i8", 2 * len(decimals), 16 * decimals.offset)
    parts = (halves[start : start + _HALVES_AT_ONCE] for start in range(0, len(halves), _HALVES_AT_ONCE))
    limit = 10**digits
    return all(-limit < p.min() and p.max() < limit and np.array_equal(p[::2] >> 63, p[1::2]) for p in parts)


def _widening(have: pa.DataType, wanted: Primitive) -> Remedy | None:
    """Advice, if following it would make the column hold the data's type."""
    wider = primitive_from_arrow(have, 2)
    if wider and can_promote(wanted, wider, 2) and have != pa.uint64():
        return Remedy("Correct it, or widen the column: {}.", _EVOLVE)
    return None


def _other_column(have: pa.DataType, wanted: Primitive) -> Remedy:
    if have == pa.uint64():
        return Remedy("Correct it, or store the values in a column of type decimal(20, 0), which holds every uint64.")
    if wanted.name == "decimal" and wanted.precision < MAX_PRECISION:
        return Remedy(
            "Round it. A column's scale is fixed, but {} can raise its precision.", Setting("table.widen_column()")
        )
    return Remedy("Correct or round it, or store the values in a column of another type.")


def _through_floats(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Arrow rounds here without complaint. Through text, 0.1 is one tenth exactly."""
    by_text = pa.types.is_decimal(array.type) or pa.types.is_decimal(kind)
    return array.cast(pa.string()).cast(kind) if by_text else array.cast(kind, safe=False)


def _changed(array: pa.Array, converted: pa.Array) -> pa.Array:
    """Which values the conversion has rounded. One of the two types is a float."""
    if pa.types.is_floating(array.type) and pa.types.is_floating(converted.type):
        return pc.and_(pc.not_equal(converted.cast(array.type, safe=False), array), pc.equal(array, array))
    # A large float has more digits than its text, and may lie outside the other type. Python compares those exactly.
    floats = array if pa.types.is_floating(array.type) else converted
    large = pc.greater_equal(pc.abs(floats), 2.0 ** (53 if floats.type == pa.float64() else 24)).fill_null(False)
    pairs = zip(array.filter(large).to_pylist(), converted.filter(large).to_pylist(), strict=True)
    differ = pa.array([before != after for before, after in pairs], pa.bool_())
    back = _through_floats(pc.if_else(large, None, converted) if large.true_count else converted, array.type)
    return pc.replace_with_mask(pc.not_equal(back, array), large, differ)


def _moment(
    array: pa.Array, wanted: Primitive, kind: pa.DataType, timezone: str | None, misfit: Callable[..., Exception]
) -> pa.Array:
    if pa.types.is_date(array.type):
        if wanted.name == "date":
            return array.cast(kind)
        array = array.cast(pa.timestamp("ms"))
    zoned, wants_zone = array.type.tz is not None, "tz" in wanted.name
    if zoned != wants_zone and timezone is None:
        zone = Setting("timezone", "UTC")
        if wants_zone:
            remedy = Remedy("Say which zone it is in with {} (or another).", zone)
            raise misfit("A time without a zone is not a point in time.", remedy)
        raise misfit(
            "The zone would be lost.", Remedy("Say which zone's clock time to store with {} (or another).", zone)
        )
    if wants_zone and not zoned:
        array = as_instants(array, str(timezone))
    elif zoned and not wants_zone:
        array = as_clock_times(array, str(timezone))
    if wanted.name == "date" and pc.not_equal(array.cast(kind).cast(array.type), array).true_count:
        raise misfit("Some values have a time of day, which would be lost. Cast the column to a date first.")
    return array.cast(kind)


def _uuid_bytes(array: pa.Array) -> pa.Array:
    if is_bytes(array.type):
        return array.cast(pa.binary(16))
    distinct = array.dictionary_encode()
    return pa.array([uuid.UUID(text).bytes for text in distinct.dictionary.to_pylist()], pa.binary(16)).take(
        distinct.indices
    )
