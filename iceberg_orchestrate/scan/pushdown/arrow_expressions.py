"""The parts of an Arrow dataset expression, which pyarrow shows only in the form that it pickles.

That form is an Arrow file of one row. Its columns hold the values, and its schema's metadata the tree, in prefix order.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from .conditions import Path


@dataclass(frozen=True)
class Call:
    """An argument is a Call, a column's path, or a value as an array of one."""

    function: str
    arguments: list[Call | Path | pa.Array] = field(default_factory=list)
    options: dict[str, pa.Array] = field(default_factory=dict)


def parts_of(expression: Any) -> Call | Path | pa.Array:
    """Raises ValueError for a form that is not known here."""
    _, (buffer,) = expression.__reduce__()
    values = pa.ipc.open_file(buffer).get_batch(0)
    entries, open_calls = _metadata(values.schema), [Call("")]
    for key, text in entries:
        call = open_calls[-1]
        if key == "call":
            open_calls.append(Call(text))
            call.arguments.append(open_calls[-1])
        elif key == "end":
            open_calls.pop()
        elif key == "literal":
            call.arguments.append(values.column(int(text)))
        elif key == "field_ref":
            call.arguments.append((text,))
        elif key == "nested_field_ref":
            call.arguments.append(tuple(next(entries)[1] for _ in range(int(text))))
        elif key == "options":
            options = values.column(int(text))
            call.options.update({member.name: options.field(member.name) for member in options.type})
        else:
            raise ValueError(f"it has a part of the kind {key!r}")
    (top,) = open_calls[0].arguments
    return top


def _metadata(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """`schema.metadata` drops repeated keys, so they are read from the FlatBuffer of Arrow's Message.fbs."""
    data: bytes = schema.serialize().to_pybytes()[8:]

    def number(at: int, form: str = "<I") -> int:
        return int(struct.unpack_from(form, data, at)[0])

    def follow(at: int) -> int:
        return at + number(at)

    def member(table: int, index: int) -> int:
        return follow(table + number(table - number(table, "<i") + 4 + 2 * index, "<H"))

    def text(at: int) -> str:
        return data[at + 4 : at + 4 + number(at)].decode()

    pairs = member(member(follow(0), 2), 2)  # Message.header, and that Schema's custom_metadata
    for index in range(number(pairs)):
        pair = follow(pairs + 4 + 4 * index)
        yield text(member(pair, 0)), text(member(pair, 1))
