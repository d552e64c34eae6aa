"""Arrow columns as CSV and JSON text, a column at a time. Each spelling is exact, and is one that `load` reads."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from ..spec.arrow_versions import is_uuid
from .escapes import UNSAFE, printable

_TEXT = pa.large_string()
_UNSAFE = "[" + re.sub(r"[^-]", lambda match: f"\\x{{{ord(match[0]):x}}}", UNSAFE) + "]"  # in Arrow's regex syntax


def json_text(value: Any, indent: bool = False) -> str:
    """Unsafe characters are escaped, even those that JSON allows, so the text is fit for a terminal."""
    text = orjson.dumps(value, option=orjson.OPT_INDENT_2 if indent else 0).decode()
    return re.sub(f"(?!\n)[{UNSAFE}]", lambda match: f"\\u{ord(match[0]):04x}", text)


def as_text(array: pa.Array) -> pa.Array:
    """Nulls stay null. Nested values become JSON."""
    kind, types = array.type, pa.types
    if is_uuid(kind):
        return _each(array, str)
    if types.is_interval(kind):  # this and the next come only from a query
        return _each(array, lambda span: f"P{span.months}M{span.days}DT{Decimal(span.nanoseconds) / 10**9:f}S")
    if types.is_fixed_size_list(kind):
        return _nested(array.cast(pa.list_(kind.value_field)))
    if types.is_nested(kind):
        return _nested(array)
    if types.is_binary(kind) or types.is_fixed_size_binary(kind):
        return _each(array, lambda data: base64.b64encode(data).decode())
    if types.is_timestamp(kind):
        naive = _without_zero_fraction(_calendar_text(array.cast(pa.timestamp(kind.unit)), kind.unit))
        return _joined(pc.replace_substring(naive, " ", "T"), "+00:00" if kind.tz else "")
    if types.is_date(kind):
        return _calendar_text(array, "D")
    text = array.cast(_TEXT)
    if types.is_time(kind):
        return _without_zero_fraction(text)
    if types.is_decimal(kind):
        return _where(text, "E", lambda number: format(Decimal(number), "f"))
    if types.is_floating(kind):
        text = pc.if_else(pc.match_substring_regex(text, r"^-?\d+$"), _joined(text, ".0"), text)
        return pc.replace_substring(pc.replace_substring(text, "nan", "NaN"), "inf", "Infinity")
    return text


def as_json(array: pa.Array) -> pa.Array:
    """JSON has no NaN, and most parsers would round a decimal, so those are strings."""
    kind, types, text = array.type, pa.types, as_text(array)
    if types.is_floating(kind):
        text = pc.if_else(pc.is_finite(array), text, _joined('"', text, '"'))
    elif not (types.is_nested(kind) or types.is_integer(kind) or types.is_boolean(kind)):
        text = _json_string(text)
    return text.fill_null("null")


def json_objects(names: Sequence[str], columns: Sequence[pa.Array]) -> pa.Array:
    parts: list[Any] = []
    for name, column in zip(names, columns, strict=True):
        parts += [f"{',' if parts else '{'}{json_text(name)}:", as_json(column)]
    return _joined(*parts, "}")


def csv_lines(columns: Sequence[pa.Array], for_terminal: bool) -> pa.Array:
    """A null is an empty field, and an empty string is two quotes."""
    parts = []
    for text in map(as_text, columns):
        text = _where(text, _UNSAFE, printable) if for_terminal else text
        needs_quotes = pc.match_substring_regex(text, r'[",\r\n]|^$')
        if needs_quotes.true_count:
            text = pc.if_else(needs_quotes, _joined('"', pc.replace_substring(text, '"', '""'), '"'), text)
        parts += [text.fill_null(""), ","]
    return _joined(*parts[:-1], "\n")


def concatenated(texts: pa.Array, separator: str = "") -> bytes:
    whole = pa.LargeListArray.from_arrays([0, len(texts)], texts)
    return bytes(pc.binary_join(whole, pa.scalar(separator, _TEXT))[0].as_buffer())


def _nested(array: pa.Array) -> pa.Array:
    if pa.types.is_struct(array.type):
        names = [field.name for field in array.type]
        text = json_objects(names, array.flatten()) if names else pa.scalar("{}", _TEXT)
    else:
        first, last = array.offsets[0].as_py(), array.offsets[-1].as_py()
        values = array.values.slice(first, last - first)  # those of a slice are still the whole array's
        if pa.types.is_map(array.type):
            keys, items = values.flatten()
            opening, members, closing = "{", _joined(_json_string(as_text(keys)), ":", as_json(items)), "}"
        else:
            opening, members, closing = "[", as_json(values), "]"
        lists = pa.LargeListArray.from_arrays(pc.subtract(array.offsets, first), members)
        text = _joined(opening, pc.binary_join(lists, pa.scalar(",", _TEXT)), closing)
    return pc.if_else(array.is_valid(), text, pa.scalar(None, _TEXT))


def _json_string(text: pa.Array) -> pa.Array:
    escaped = pc.replace_substring(pc.replace_substring(text, "\\", "\\\\"), '"', '\\"')
    coded = _where(escaped, _UNSAFE, lambda value: re.sub(f"[{UNSAFE}]", lambda m: json_text(m[0])[1:-1], value))
    return _joined('"', coded, '"')


def _calendar_text(array: pa.Array, unit: Any) -> pa.Array:
    """Arrow prints a remark with the stored number for a year beyond 32767, which some engines use for infinity."""
    return _where(array.cast(_TEXT), "^<", lambda remark: str(np.datetime64(int(remark.split()[-1][:-1]), unit)))


def _without_zero_fraction(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"\.0+$", "")


def _joined(*parts: pa.Array | str) -> pa.Array:
    """Null where a part is null."""
    return pc.binary_join_element_wise(*(pa.scalar(p, _TEXT) if isinstance(p, str) else p for p in (*parts, "")))


def _each(array: pa.Array, spell: Callable[[Any], str]) -> pa.Array:
    """Through Python, for what Arrow has no kernel for."""
    return pa.array([None if value is None else spell(value) for value in array.to_pylist()], _TEXT)


def _where(text: pa.Array, pattern: str, spell: Callable[[str], str]) -> pa.Array:
    chosen = pc.match_substring_regex(text, pattern).fill_null(False)
    return pc.replace_with_mask(text, chosen, _each(text.filter(chosen), spell)) if chosen.true_count else text
