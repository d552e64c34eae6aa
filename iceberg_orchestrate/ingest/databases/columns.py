"""A result's columns, and the conversions that the databases share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import SchemaMismatch
from ...kernels.common_types import MAX_PRECISION
from ...spec.arrow_types import field_from_arrow
from ...write.objects import Target, column_of

Values = Any  # one column of a chunk as it arrives: an Arrow array, or the driver's own values
Decoder = Callable[[Values], Any]

UNSCALED = pa.decimal128(MAX_PRECISION, 18)  # for a number whose type has no scale, as in Spark


@dataclass(frozen=True)
class Column:
    name: str
    sql: str  # what is selected for it
    kind: str  # values that are equal arrive as equal for as long as this stays. It is stored
    wire: pa.DataType | None  # the type that they arrive in. None for the driver's own values
    decode: Decoder


def cannot_keep(name: str, value: object, kind: object, advice: str = "") -> SchemaMismatch:
    return SchemaMismatch(
        f"Column {name!r} has the value {value!s:.80}, which {kind} cannot hold. Nothing was written. In the query, "
        f"{advice or 'replace such values'}; or cast the column to text, and load it into a column of strings."
    )


def require_all(name: str, values: pa.Array, is_kept: pa.Array, kind: object, advice: str = "") -> None:
    if is_kept.false_count:
        raise cannot_keep(name, values.filter(pc.invert(is_kept))[0].as_py(), kind, advice)


def parsed(name: str, kind: pa.DataType, text: pa.Array, advice: str = "") -> pa.Array:
    """Names the first value that Arrow refuses."""
    try:
        if pa.types.is_time(kind):
            return pc.binary_join_element_wise("1970-01-01 ", text, "").cast(pa.timestamp("us")).cast(kind)
        return text.cast(kind)
    except pa.ArrowInvalid:
        if len(text) == 1:
            raise cannot_keep(name, text[0].as_py(), kind, advice) from None
    half = len(text) // 2
    return pa.concat_arrays([parsed(name, kind, part, advice) for part in (text[:half], text[half:])])


def without_idle_zeros(numbers: pa.Array) -> pa.Array:
    return pc.if_else(pc.match_substring(numbers, "."), pc.utf8_rtrim(pc.utf8_rtrim(numbers, "0"), "."), numbers)


def decimals(name: str, precision: int | None, scale: int, wanted: pa.DataType | None) -> Decoder:
    """Of numbers that arrive as text."""
    if wanted is not None and pa.types.is_floating(wanted):
        return lambda text: _as_floats(name, wanted, text)
    if precision is not None and precision <= MAX_PRECISION:
        return lambda text: parsed(name, pa.decimal128(precision, scale), text)
    if wanted is not None and pa.types.is_integer(wanted):
        return lambda text: parsed(name, pa.int64(), without_idle_zeros(text), "round it")
    if wanted is not None and pa.types.is_decimal(wanted):
        return lambda text: _as_decimals(name, wanted, text)
    return (lambda text: _as_decimals(name, UNSCALED, text)) if precision is None else unchanged


def _as_decimals(name: str, kind: pa.DataType, text: pa.Array) -> pa.Array:
    """The digits are counted first, since Arrow lets too many of them wrap round."""
    text = without_idle_zeros(text)
    fits = pc.match_substring_regex(text, rf"^-?0*\d{{0,{kind.precision - kind.scale}}}(\.\d{{0,{kind.scale}}})?$")
    require_all(name, text, fits, kind, "round it, or cast it to a decimal with the scale that it needs")
    return text.cast(pa.decimal256(76, kind.scale)).cast(kind)


def _as_floats(name: str, kind: pa.DataType, text: pa.Array) -> pa.Array:
    floats = parsed(name, kind, text)
    for before, after in zip(text.to_pylist(), floats.cast(pa.string()).to_pylist(), strict=True):
        if before not in (None, "NaN") and Decimal(before) != Decimal(after):
            raise cannot_keep(name, before, kind, "cast it to a float")
    return floats


def widened(floats: pa.Array, wanted: pa.DataType | None) -> pa.Array:
    """A float of 32 bits goes into a double as it is printed, so that 0.1 stays 0.1."""
    return floats.cast(pa.string()).cast(wanted) if wanted == pa.float64() else floats


def as_booleans(name: str, numbers: pa.Array) -> pa.Array:
    require_all(name, numbers, pc.or_(pc.equal(numbers, 0), pc.equal(numbers, 1)), "a boolean")
    return pc.equal(numbers, 1)


def from_objects(name: str, kind: pa.DataType | None, timezone: str | None, values: Sequence[Any]) -> Any:
    """As a write takes Python values that are bound for a column of this type."""
    bound_for = None if kind is None else field_from_arrow(pa.field(name, kind), 3).type
    return column_of(values, Target((name,), bound_for, timezone))


def unchanged(values: Values) -> Values:
    return values
