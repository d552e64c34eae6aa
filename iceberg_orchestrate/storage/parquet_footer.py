"""A Parquet footer as plain values, and back. Arrow reads footers, but cannot change the offsets in one.

A footer is in Thrift's compact encoding, which says each value's type, so fields that we do not know pass through.
"""

from __future__ import annotations

import io
from typing import Any, NamedTuple, TypeAlias

MAGIC = b"PAR1"

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _STRUCT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 12


class Value(NamedTuple):
    kind: int
    content: Any  # a number, bytes, a Struct or, for a list, a Value with its items' kind and their contents


Struct: TypeAlias = dict[int, Value]  # by field id, ascending


def split_file(data: memoryview) -> tuple[memoryview, Struct]:
    """The pages of a whole file, and its footer."""
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    return data[len(MAGIC) : start], _read(io.BytesIO(data[start:-8]), _STRUCT)


def file_ending(footer: Struct) -> bytes:
    encoded = bytearray()
    _write(encoded, _STRUCT, footer)
    return bytes(encoded) + len(encoded).to_bytes(4, "little") + MAGIC


def structs_in(struct: Struct, field_id: int) -> list[Struct]:
    items: list[Struct] = struct[field_id].content.content
    return items


def list_of(structs: list[Struct]) -> Value:
    return Value(_LIST, Value(_STRUCT, structs))


def _read(stream: io.BytesIO, kind: int) -> Any:
    if kind in (_I16, _I32, _I64):
        return _read_signed(stream)
    if kind == _BINARY:
        return stream.read(_read_unsigned(stream))
    if kind == _LIST:
        count, item_kind = divmod(stream.read(1)[0], 16)
        return Value(
            item_kind, [_read(stream, item_kind) for _ in range(_read_unsigned(stream) if count == 15 else count)]
        )
    if kind != _STRUCT:
        return stream.read({_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}[kind])
    struct, number = {}, 0
    while head := stream.read(1)[0]:
        step, member_kind = divmod(head, 16)
        number = number + step if step else _read_signed(stream)
        # A field's kind is all there is of a boolean.
        struct[number] = Value(member_kind, b"" if member_kind in (_TRUE, _FALSE) else _read(stream, member_kind))
    return struct


def _write(out: bytearray, kind: int, content: Any) -> None:
    if kind in (_I16, _I32, _I64):
        out += varint(content << 1 ^ content >> 63)
    elif kind == _BINARY:
        out += varint(len(content)) + content
    elif kind == _LIST:
        item_kind, items = content
        out += bytes([min(len(items), 15) << 4 | item_kind]) + (varint(len(items)) if len(items) >= 15 else b"")
        for item in items:
            _write(out, item_kind, item)
    elif kind == _STRUCT:
        last = 0
        for number, member in content.items():
            is_near = 0 < number - last < 16
            out += (
                bytes([(number - last) << 4 | member.kind]) if is_near else bytes([member.kind]) + varint(number << 1)
            )
            _write(out, *member)
            last = number
        out.append(0)
    else:
        out += content


def varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def _read_unsigned(stream: io.BytesIO) -> int:
    byte = stream.read(1)[0]
    return byte if byte < 0x80 else byte & 0x7F | _read_unsigned(stream) << 7


def _read_signed(stream: io.BytesIO) -> int:
    number = _read_unsigned(stream)
    return number >> 1 ^ -(number & 1)
