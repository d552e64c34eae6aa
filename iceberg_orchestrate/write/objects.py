"""Python values as Arrow arrays, at every depth.

Arrow would take a column's type from its first value and bend the others to it. So values are sorted by kind here,
Arrow is only ever given one kind and its type, and kinds that share a column are each converted as `conform` does.
"""

from __future__ import annotations

import decimal
import uuid
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from decimal import Decimal
from functools import reduce
from itertools import chain, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import SchemaMismatch
from ..kernels.arrays import Absent, with_default
from ..kernels.common_types import MAX_PRECISION, common_type
from ..spec.arrow_types import MAX_NESTING, primitive_from_arrow
from ..spec.arrow_versions import UUID
from ..spec.types import DOUBLE, FLOAT, INT, LONG, UNKNOWN, List, Map, Primitive, Struct, Type, children
from .conform import convert
from .python_kinds import LISTS, family_of, plain_values

_USUAL_SCALE = 18  # as Spark gives to Python's decimals
_MAX_DEPTH = 2 * MAX_NESTING
_UNROUNDED = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
_NONE = type(None)
_SIMPLE = {bool: pa.bool_(), str: pa.string(), bytes: pa.binary(), date: pa.date32()}


@dataclass(frozen=True)
class Target:
    """The column, or the part of one, that values are bound for."""

    path: tuple[str, ...]
    type: Type | None  # None if the table does not have it
    timezone: str | None = None
    from_pandas: bool = False
    absent: Absent | None = None  # collects the keys that dicts lack. None inside lists and maps

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def nan_is_null(self) -> bool:
        """NaN is a value of floating-point columns. In the others it can only mean that there is none."""
        return self.from_pandas or self.type not in (None, FLOAT, DOUBLE)

    def member(self, name: str) -> Target:
        kind = next((f.type for f in children(self.type or UNKNOWN) if f.name == name and f.type != UNKNOWN), None)
        return Target((*self.path, name), kind, self.timezone, self.from_pandas, self.absent)

    def refusal(self, problem: str) -> SchemaMismatch:
        return SchemaMismatch(f"Column {self.name[:200]!r} {problem}")


class _TooLarge(Exception):
    """One Arrow array holds at most 2 GiB of text."""


def column_of(values: Sequence[Any], target: Target) -> pa.Array | pa.ChunkedArray:
    try:
        return _array(values, target)
    except _TooLarge:
        pass
    middle = len(values) // 2
    if middle:
        masks: list[Absent] = [{}, {}]
        halves = values[:middle], values[middle:]
        first, last = (column_of(half, replace(target, absent=mask)) for half, mask in zip(halves, masks, strict=True))
        if first.type == last.type:
            for path in masks[0] | masks[1] if target.absent is not None else ():
                parts = [mask.get(path, np.zeros(len(half), bool)) for half, mask in zip(halves, masks, strict=True)]
                target.absent[path] = np.concatenate(parts)  # type: ignore[index]
            return pa.chunked_array([first, last])
    raise target.refusal("holds more than 2 GiB. Pass the rows as an iterator of smaller parts.")


def name_of(key: Any) -> str:
    """A dict's key as the name of a column or a field."""
    name = str.__str__(key) if isinstance(key, str) else str(key)  # an enum of strings has another str()
    if name.encode(errors="replace").decode() != name:
        raise SchemaMismatch(f"The column name {name!r} is not valid Unicode. Rename it.")
    return name


def by_key(records: Sequence[dict[Any, Any]]) -> dict[Any, list[Any]]:
    """The values of every key that some record has, with None where one lacks it."""
    return {key: list(map(dict.get, records, repeat(key))) for key in dict.fromkeys(chain.from_iterable(records))}


def note_absent(records: Sequence[dict[Any, Any] | None], names: Mapping[Any, str], target: Target) -> None:
    """`names` has the column for each key. None in place of a record gives all its values, as null."""
    if target.absent is None or all(record is None or len(record) == len(names) for record in records):
        return
    for key, name in names.items():
        lacking = np.array([record is not None and key not in record for record in records], bool)
        if lacking.any():
            target.absent[(*target.path, name)] = lacking


def _array(values: Sequence[Any], target: Target) -> pa.Array:
    if len(target.path) > _MAX_DEPTH:
        raise target.refusal(f"is nested more than {_MAX_DEPTH} deep, or contains itself. Flatten it.")
    classes = set(map(type, values)) - {_NONE}
    if (quick := _from_numpy(values, classes, target)) is not None:
        return quick
    values, classes = plain_values(values, classes, as_records=isinstance(target.type, Struct))
    families = set(map(family_of, classes))
    among_others = target.type is None and not families <= {int, float}
    if float in families and len(families) > 1 and (target.nan_is_null or among_others):
        values = [None if isinstance(value, float) and value != value else value for value in values]
        classes = set(map(type, values)) - {_NONE}
        families = set(map(family_of, classes))
    if not families:
        return pa.nulls(len(values))
    if families == {int, float}:
        try:
            return _typed(values, pa.float64(), target)
        except SchemaMismatch:  # Arrow refuses an integer that a double may round
            pass
    if isinstance(target.type, Map) and families <= {dict, list}:
        return _maps(values, target)
    if families == {int, Decimal}:
        return _decimals(values, target)
    if len(families) == 1 and not families & {datetime, pa.Scalar}:
        return _of_family(families.pop(), values, target)
    return _by_kind(values, classes, target)


def _by_kind(values: Sequence[Any], classes: set[type], target: Target) -> pa.Array:
    families = {cls: family_of(cls) for cls in classes}
    if set(families.values()) == {datetime}:
        offsets = {value.utcoffset() is None for value in values if value is not None}
        if len(offsets) == 1:
            return _typed(values, pa.timestamp("us", None if offsets.pop() else "UTC"), target)
    if Decimal in families.values():
        families = {cls: Decimal if family is int else family for cls, family in families.items()}
    rows: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, value in enumerate(values):
        if value is not None:
            rows[_kind_of(value, families[type(value)])].append(index)
    alone = replace(target, absent=None)
    arrays = [_of_family(kind, [values[index] for index in indices], alone) for kind, indices in rows.items()]
    positions = np.full(len(values), -1)
    positions[list(chain.from_iterable(rows.values()))] = np.arange(sum(map(len, arrays)))
    whole = arrays[0] if len(arrays) == 1 else pa.concat_arrays(_in_one_type(arrays, target))
    return whole.take(pa.array(positions, mask=positions < 0))


def _kind_of(value: Any, family: type) -> Any:
    if family is datetime:
        return pa.timestamp("us", None if value.utcoffset() is None else "UTC")
    return value.type if family is pa.Scalar else family


def _in_one_type(arrays: list[pa.Array], target: Target) -> list[pa.Array]:
    """In the column's type, or else in the wider one that `evolve_schema` would give it."""
    kind = target.type or primitive_from_arrow(reduce(common_type, (array.type for array in arrays)), 3)
    advice = f"Convert them to {kind if target.type else 'one type'} first."
    for candidate in (kind, _widened(kind)) if isinstance(kind, Primitive) else ():
        try:
            return [convert(array, candidate, target.name, target.timezone) for array in arrays]
        except SchemaMismatch as error:
            advice = str(error) if target.type and candidate is kind else advice
            if not target.type:
                break
    mixed = " and ".join(str(array.type) for array in arrays[:4])
    raise SchemaMismatch(f"The values of column {target.name!r} do not share one type: {mixed} are mixed. {advice}")


def _widened(kind: Primitive) -> Primitive:
    if kind.name == "decimal":
        return replace(kind, precision=MAX_PRECISION)
    return {INT: LONG, FLOAT: DOUBLE}.get(kind, kind)


def _of_family(family: Any, values: Sequence[Any], target: Target) -> pa.Array:
    """Every value is None or of this family, which may also be an Arrow type."""
    if isinstance(family, pa.DataType) or family in _SIMPLE:
        return _typed(values, _SIMPLE.get(family, family), target)
    if family in _BUILDERS:
        return _BUILDERS[family](values, target)
    raise target.refusal(
        f"holds a value of the class {family.__name__}, which Iceberg has no type for. "
        "Convert it to a number, text, bytes, a date, a time, a list or a dict first."
    )


def _typed(values: Sequence[Any], kind: pa.DataType, target: Target) -> pa.Array:
    try:
        array = pa.array(values, kind, from_pandas=target.nan_is_null and pa.types.is_floating(kind))
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise target.refusal(f"holds a value that cannot be stored ({error}). Correct it.") from None
    if isinstance(array, pa.ChunkedArray):
        raise _TooLarge
    return array


def _from_numpy(values: Sequence[Any], classes: set[type], target: Target) -> pa.Array | None:
    """Numbers of one NumPy type keep it, and so do arrays of them, which are not taken apart."""
    if len(classes) != 1:
        return None
    (cls,) = classes
    if issubclass(cls, np.generic) and _is_plain_number(np.dtype(cls)):
        return _typed(values, pa.from_numpy_dtype(cls), target)
    if cls is np.ndarray and not isinstance(target.type, Map):
        arrays = [value for value in values if value is not None]
        if {(a.dtype, a.ndim) for a in arrays} == {(arrays[0].dtype, 1)} and _is_plain_number(arrays[0].dtype):
            items = pa.array(np.concatenate(arrays), from_pandas=target.member("element").nan_is_null)
            return _listed(values, items)
    return None


def _is_plain_number(dtype: np.dtype[Any]) -> bool:
    return dtype.isnative and (dtype.kind in "iu" or dtype in (np.float32, np.float64))


def _integers(values: Sequence[Any], target: Target) -> pa.Array:
    try:
        return pa.array(values, pa.int64())
    except (OverflowError, pa.ArrowInvalid):
        pass
    if target.type not in (FLOAT, DOUBLE):
        return _decimals(values, target if target.type else replace(target, type=Primitive("decimal", MAX_PRECISION)))
    if any(value is not None and (value.bit_length() > 1023 or float(value) != value) for value in values):
        raise target.refusal(f"is {target.type} in the table, which would round an integer. Use a decimal column.")
    return pa.array([None if value is None else float(value) for value in values], pa.float64())


def _decimals(values: Sequence[Any], target: Target) -> pa.Array:
    """In the column's type if it holds them, and with room for later values if the column is new."""
    numbers = [None if value is None or _is_missing(value, target) else value for value in values]
    if not all(_UNROUNDED.is_finite(number) for number in numbers if number is not None):
        raise target.refusal("holds a Decimal that is NaN or infinite. Replace it with None, or use floats.")
    numbers = [None if number is None else _UNROUNDED.normalize(number) for number in numbers]
    present = list(filter(None, numbers))
    digits = max(max(map(Decimal.adjusted, present), default=0) + 1, 0) if present else 0
    scale = max(-min((number.as_tuple().exponent for number in present), default=0), 0)
    if digits + scale > MAX_PRECISION:
        raise target.refusal(
            f"needs {digits:,} digit(s) before the point and {scale:,} after it, and a decimal has {MAX_PRECISION} "
            "in all. Round the values, or store them as text."
        )
    kind, precision = target.type, max(digits + scale, 1)
    if kind is None:
        usual = digits < MAX_PRECISION - _USUAL_SCALE and scale <= _USUAL_SCALE
        precision, scale = MAX_PRECISION, _USUAL_SCALE if usual else scale + (MAX_PRECISION - precision) // 2
    elif isinstance(kind, Primitive) and kind.name == "decimal" and scale <= kind.scale <= MAX_PRECISION - digits:
        precision, scale = max(kind.precision, digits + kind.scale), kind.scale
    # Through the wide type: Arrow counts a digit before the point of zero, and a column may have none there.
    return _typed(numbers, pa.decimal256(76, scale), target).cast(pa.decimal128(precision, scale))


def _is_missing(value: int | Decimal, target: Target) -> bool:
    return target.from_pandas and isinstance(value, Decimal) and value.is_nan()


def _times(values: Sequence[Any], target: Target) -> pa.Array:
    if any(value is not None and value.tzinfo is not None for value in values):
        raise target.refusal(
            "holds a time of day with a zone, and Iceberg's time has none. Bring the times into one zone and remove "
            "their tzinfo, or store them as text."
        )
    return _typed(values, pa.time64("us"), target)


def _uuids(values: Sequence[Any], target: Target) -> pa.Array:
    raw = _typed([None if value is None else value.bytes for value in values], pa.binary(16), target)
    return pa.ExtensionArray.from_storage(UUID, raw)


def _structs(values: Sequence[Any], target: Target) -> pa.Array:
    target = target if isinstance(target.type, Struct) else replace(target, type=None)
    columns = by_key([{} if value is None else value for value in values])
    if odd := [key for key in columns if not isinstance(key, str)]:
        raise target.refusal(
            f"holds a dict with the key {odd[0]!r:.60}, and a struct's fields have names. Use text for the keys, or "
            "create the column as a map."
        )
    if not columns:
        return pa.array(values, pa.struct([]))
    names = {key: name_of(key) for key in columns}
    note_absent(values, names, target)
    members = [_array(items, target.member(names[key])) for key, items in columns.items()]
    if target.absent is None and isinstance(target.type, Struct):  # no write will hear what these records lack
        defaults = {f.name: f for f in target.type.fields if f.write_default is not None}
        for index, key in enumerate(columns):
            if field := defaults.get(names[key]):
                lacking = np.array([value is not None and key not in value for value in values], bool)
                given = convert(members[index], field.type, target.member(field.name).name, target.timezone)
                members[index] = with_default(given, field, lacking)
    return pa.StructArray.from_arrays(members, list(names.values()), mask=_nulls(values))


def _lists(values: Sequence[Any], target: Target) -> pa.Array:
    inside = replace(target, absent=None, type=target.type if isinstance(target.type, List) else None)
    return _listed(values, _array(list(chain.from_iterable(filter(None, values))), inside.member("element")))


def _maps(values: Sequence[Any], target: Target) -> pa.Array:
    """As lists of pairs, which may have a null key for `conform` to refuse."""
    keys: list[Any] = []
    items: list[Any] = []
    for value in filter(None, values):
        pairs = None if isinstance(value, dict) else [_pair(entry, target) for entry in value]
        keys += value if pairs is None else (key for key, _ in pairs)
        items += value.values() if pairs is None else (item for _, item in pairs)
    inside = replace(target, absent=None)
    members = [_array(keys, inside.member("key")), _array(items, inside.member("value"))]
    return _listed(values, pa.StructArray.from_arrays(members, ["key", "value"]))


def _pair(entry: Any, target: Target) -> Any:
    if isinstance(entry, Mapping):
        entry = [entry["key"], entry["value"]] if entry.keys() == {"key", "value"} else list(entry.values())
    if not isinstance(entry, LISTS) or len(entry) != 2:
        raise target.refusal(f"is {target.type} in the table. Give it dicts, or lists of (key, value) pairs.")
    return entry


def _listed(values: Sequence[Any], items: pa.Array) -> pa.Array:
    offsets = np.cumsum([0, *(0 if value is None else len(value) for value in values)])
    if offsets[-1] >= 2**31:
        raise _TooLarge
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=_nulls(values))


def _nulls(values: Sequence[Any]) -> pa.Array | None:
    mask = pa.array([value is None for value in values], pa.bool_())
    return mask if mask.true_count else None


_BUILDERS: dict[type, Callable[[Sequence[Any], Target], pa.Array]] = {
    int: _integers,
    float: lambda values, target: _typed(values, pa.float64(), target),
    Decimal: _decimals,
    time: _times,
    uuid.UUID: _uuids,
    dict: _structs,
    list: _lists,
}
