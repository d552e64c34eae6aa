"""PostgreSQL's types.

The server is asked for each value in a form that no driver interprets: as text, or as the bytes of its `send`
function. So every driver gives the same rows, and none can round or drop what Python cannot hold.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...kernels.arrays import as_type, single
from ...spec.arrow_types import is_list, is_text
from ...spec.arrow_versions import UUID
from .columns import Column, Decoder, cannot_keep, decimals, from_objects, unchanged, widened

_DAY = 86_400_000_000
_EPOCH_DAYS = 10_957  # from 1970 until 2000, where PostgreSQL counts from
_TEXTS = ("text", "varchar", "bpchar", "name")
_PLAIN = {"bool": pa.bool_(), "int2": pa.int16(), "int4": pa.int32(), "int8": pa.int64(), "bytea": pa.binary()}
_SENT = {
    "float4": ("float4send", pa.float32()),
    "float8": ("float8send", pa.float64()),
    "uuid": ("uuid_send", UUID),
    "date": ("date_send", pa.date32()),
    "time": ("time_send", pa.time64("us")),
    "timestamp": ("timestamp_send", pa.timestamp("us")),
    "timestamptz": ("timestamptz_send", pa.timestamp("us", "UTC")),
}


class PgType(NamedTuple):
    """A row of pg_type."""

    name: str  # empty, unless it is built in
    spelling: str  # for a cast
    element: int  # of an array
    base: int  # of a domain
    base_modifier: int


@dataclass(frozen=True)
class Types:
    by_oid: Mapping[int, PgType]
    money_scale: int
    timezone: str | None

    def column(self, name: str, sql: str, oid: int, modifier: int, depth: int, wanted: pa.DataType | None) -> Column:
        """`depth` is the number of dimensions that an array was declared with."""
        kind, modifier = self._without_domains(oid, modifier)
        if not kind.element or (wanted is not None and is_text(wanted)):
            return self._scalar(name, sql, kind, modifier, wanted)
        element, modifier = self._without_domains(kind.element, modifier)
        if element.name == "box":  # whose arrays have another delimiter
            return self._scalar(name, sql, kind, modifier, wanted)
        levels = 0
        while wanted is not None and is_list(wanted):
            levels, wanted = levels + 1, wanted.value_type
        item = self._scalar(name, sql, element, modifier, None if wanted == pa.null() else wanted)
        if item.wire == pa.string():
            sql += "::numeric[]::text[]" if element.name == "money" and item.kind != "text" else "::text::text[]"
        elif element.name == "oid":
            sql += "::int8[]"
        decode = partial(_arrays, item, levels or max(depth, 1))
        return Column(name, f"array_send({sql})", f"array of {element.name} as {item.kind}", pa.binary(), decode)

    def _without_domains(self, oid: int, modifier: int) -> tuple[PgType, int]:
        kind = self.by_oid[oid]
        return self._without_domains(kind.base, kind.base_modifier) if kind.base else (kind, modifier)

    def _scalar(self, name: str, sql: str, of: PgType, modifier: int, wanted: pa.DataType | None) -> Column:
        # A cast to text would trim a char(n) and add a mask to an inet. IS NULL is also true of a row of nulls.
        printed = sql if of.name in _TEXTS else f"CASE WHEN num_nulls({sql}) = 0 THEN concat({sql}) END"
        text = Column(name, printed, "text", pa.string(), unchanged)
        wants_text = wanted is not None and is_text(wanted)
        if of.name == "numeric":
            decode = unchanged if wants_text else decimals(name, *_digits(modifier), wanted)
            return Column(name, f"{sql}::text", "decimal", pa.string(), decode)
        if wants_text:
            return text
        if of.name == "money":
            decode = decimals(name, 19, self.money_scale, wanted)
            return Column(name, f"{sql}::numeric::text", "decimal", pa.string(), decode)
        if of.name == "oid":
            return Column(name, f"{sql}::int8", "integer", pa.int64(), unchanged)
        if of.name in _PLAIN:
            return Column(name, sql, "integer" if of.name.startswith("int") else of.name, _PLAIN[of.name], unchanged)
        if of.name in _SENT:
            function, kind = _SENT[of.name]
            return Column(name, f"{function}({sql})", of.name, pa.binary(), partial(_received, name, kind, wanted))
        if of.name in ("json", "jsonb") and wanted is not None:
            return replace(text, decode=partial(_documents, name, wanted, self.timezone))
        return text


def _digits(modifier: int) -> tuple[int | None, int]:
    """A numeric's scale has 11 bits, and may be negative or greater than its precision."""
    if modifier < 4:
        return None, 0
    precision, scale = (modifier - 4) >> 16, (((modifier - 4) & 0x7FF) ^ 1024) - 1024
    return (precision - scale, 0) if scale < 0 else (max(precision, scale), scale)


def _received(name: str, kind: pa.DataType, wanted: pa.DataType | None, sent: pa.Array) -> pa.Array:
    if kind == UUID:
        return as_type(sent.cast(pa.binary(16)), UUID)
    numbers = _numbers(sent, f"{'f' if pa.types.is_floating(kind) else 'i'}{kind.bit_width // 8}")
    nulls = sent.is_null().to_numpy(zero_copy_only=False) if sent.null_count else None
    if pa.types.is_floating(kind):
        floats = pa.array(numbers, mask=nulls)
        return widened(floats, wanted) if kind == pa.float32() else floats
    if pa.types.is_time(kind):
        if (numbers == _DAY).any():
            raise cannot_keep(name, "24:00:00", "Iceberg's time")
        return pa.array(numbers, mask=nulls).view(kind)
    shift, limits = _EPOCH_DAYS * (1 if kind == pa.date32() else _DAY), np.iinfo(numbers.dtype)
    if (beyond := numbers[(numbers == limits.min) | (numbers > limits.max - shift)]).size:
        value = {limits.min: "-infinity", limits.max: "infinity"}.get(int(beyond[0]), "of a year after 294246")
        raise cannot_keep(name, value, kind, "replace it, as with nullif()")
    return pa.array(numbers + numbers.dtype.type(shift), mask=nulls).view(kind)


def _numbers(sent: pa.Array, code: str) -> Any:
    """From bytes in network order. A null is zero."""
    if not len(sent):
        return np.zeros(0, code)
    width = int(code[1:])
    fixed = (sent.fill_null(bytes(width)) if sent.null_count else sent).cast(pa.binary(width))
    return np.frombuffer(fixed.buffers()[1], f">{code}", len(fixed), fixed.offset * width).astype(code)


def _arrays(item: Column, depth: int, sent: pa.Array) -> pa.Array:
    """Each is its dimensions, a flag and a type; each dimension's size and first index; and its items with lengths."""
    items: list[bytes | None] = []
    lengths: list[list[int]] = [[] for _ in range(depth)]
    for value in sent.to_pylist():
        dimensions = int.from_bytes(value[:4]) if value else 0
        if not dimensions:
            lengths[0].append(0)
            continue
        shape, at, count = struct.unpack_from(f">{2 * dimensions}i", value, 12), 12 + 8 * dimensions, 1
        if dimensions != depth or set(shape[1::2]) != {1}:
            bounds = "".join(f"[{low}:{low + size - 1}]" for size, low in zip(shape[::2], shape[1::2], strict=True))
            advice = "give all arrays the dimensions that the table's lists have, counted from 1"
            raise cannot_keep(item.name, f"of an array{bounds}", f"a list of {depth} dimension(s)", advice)
        for level, size in zip(lengths, shape[::2], strict=True):
            level += [size] * count
            count *= size
        for _ in range(count):
            size = int.from_bytes(value[at : at + 4], signed=True)
            items.append(None if size < 0 else value[at + 4 : at + 4 + size])
            at += 4 + max(size, 0)
    values = single(item.decode(_as_wire(item.wire)(pa.array(items, pa.binary()))))
    for number in reversed(range(depth)):
        offsets = pa.array(np.cumsum([0, *lengths[number]]), pa.int32())
        values = pa.ListArray.from_arrays(
            offsets, values, mask=None if number or not sent.null_count else sent.is_null()
        )
    return values


def _as_wire(wire: Any) -> Decoder:
    """For an array's items, which are all sent as bytes."""
    if wire in (pa.string(), pa.binary()):
        return lambda sent: sent.cast(wire)
    code = f"i{max(wire.bit_width // 8, 1)}"
    return lambda sent: pa.array(_numbers(sent, code), mask=sent.is_null().to_numpy(zero_copy_only=False)).cast(wire)


def _documents(name: str, wanted: pa.DataType, timezone: str | None, text: pa.Array) -> Any:
    """JSON for a table that has a struct, a list or a number for it."""
    documents = [None if each is None else _completed(json.loads(each), wanted) for each in text.to_pylist()]
    return from_objects(name, wanted, timezone, documents)


def _completed(document: Any, kind: pa.DataType) -> Any:
    """A merge would keep the stored value of a key that the document has lost."""
    if not isinstance(document, dict) or not pa.types.is_struct(kind):
        return document
    return document | {field.name: _completed(document.get(field.name), field.type) for field in kind}
