"""Values that a row does not give: noting which they are, and filling them in from the rows before."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ..kernels.arrays import Indices, nested, single, with_default
from ..spec.arrow_types import arrow_schema, member_names, plain_type
from ..spec.types import Field, Struct
from .patches import Patch

Mask = npt.NDArray[np.bool_]
Bits = npt.NDArray[np.uint8]  # for each row, a bit for each of `_members`, set if the row does not give that value


class Timeline(NamedTuple):
    """Runs of moments, each run one row's story."""

    rows: Indices  # the row that has each moment's values; -1 for a delete
    absent: Bits
    starts: Mask  # of a run
    is_past: Mask  # an earlier write has dealt with it, so its row has all values, also those that it did not give

    def at(self, moments: Indices) -> Timeline:
        return Timeline(self.rows[moments], self.absent[moments], self.starts[moments], self.is_past[moments])

    def givers(self, lacking: Mask) -> Indices:
        """For each moment, the last one up to it that is not lacking; or else the start of its run."""
        return np.maximum.accumulate(np.where(self.starts | ~lacking, np.arange(len(lacking)), 0))


def loosened(fields: tuple[Field, ...]) -> tuple[Field, ...]:
    return tuple(
        replace(f, required=False, type=Struct(loosened(f.type.fields)) if isinstance(f.type, Struct) else f.type)
        for f in fields
    )


def no_bits(count: int, fields: tuple[Field, ...]) -> Bits:
    return np.zeros((count, (len(_members(fields)) + 7) // 8), np.uint8)


def absent_in(patch: Patch, rows: pa.Table, fields: tuple[Field, ...], made_later: Collection[str] = ()) -> Bits:
    """`rows` are the patch's, in the fields' types. A struct that is given as null gives all its fields."""
    bits, numbers = no_bits(rows.num_rows, fields), _members(fields)

    def note(field: Field, path: tuple[str, ...], given: pa.DataType | None, values: pa.Array, lacking: Mask) -> None:
        if lacking.any():
            bits[:, numbers[field.id] // 8] |= lacking.view(np.uint8) << np.uint8(numbers[field.id] % 8)
        if not isinstance(field.type, Struct):
            return
        is_struct = given is not None and pa.types.is_struct(given)
        kinds = (
            {name: plain_type(given.field(name).type) for name in member_names(given)} if given and is_struct else {}
        )
        is_there = values.is_valid().to_numpy(zero_copy_only=False)
        for member, inner in zip(field.type.fields, single(values).flatten(), strict=True):
            own = patch.absent.get((*path, member.name), False) if member.name in kinds else True
            note(member, (*path, member.name), kinds.get(member.name), inner, lacking | (own & is_there))

    kinds = {f.name: plain_type(f.type) for f in patch.rows.schema}
    for f in (f for f in fields if f.name not in made_later):
        own = patch.absent.get((f.name,), False) if f.name in kinds else True
        note(f, (f.name,), kinds.get(f.name), rows.column(f.name), np.zeros(rows.num_rows, bool) | own)
    return bits


def as_column(bits: Bits) -> pa.Array:
    """So that they can be sorted and spilled with their rows."""
    buffer = pa.py_buffer(np.ascontiguousarray(bits).reshape(-1))
    return pa.Array.from_buffers(pa.binary(bits.shape[1]), len(bits), [None, buffer])


def as_bits(column: pa.Array | pa.ChunkedArray) -> Bits:
    array, width = single(column), column.type.byte_width
    if not len(array):
        return np.zeros((0, width), np.uint8)
    return np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width).reshape(-1, width)


def as_ids(column: pa.Array, fields: tuple[Field, ...]) -> pa.Array:
    """The stored form, which outlasts a change of schema: field ids with spaces between, or null for none."""
    distinct, ids = column.dictionary_encode(), np.array(list(_members(fields)))
    patterns = np.unpackbits(as_bits(distinct.dictionary), axis=1, count=len(ids), bitorder="little").view(bool)
    return pa.array([" ".join(map(str, ids[row])) or None for row in patterns], pa.string()).take(distinct.indices)


def from_ids(texts: pa.Array, fields: tuple[Field, ...]) -> pa.Array:
    distinct, ids = texts.fill_null("").dictionary_encode(), list(_members(fields))
    patterns = [np.isin(ids, list(map(int, text.split()))) for text in distinct.dictionary.to_pylist()]
    bits = np.packbits(np.array(patterns, bool).reshape(-1, len(ids)), axis=1, bitorder="little")
    return as_column(bits).take(distinct.indices)


def given_columns(absent: Bits, fields: tuple[Field, ...]) -> list[str]:
    """Those that any row gives."""
    numbers, always = _members(fields), np.unpackbits(np.bitwise_and.reduce(absent, axis=0), bitorder="little")
    return [f.name for f in fields if not always[numbers[f.id]]]


def gaps(absent: Bits) -> Iterator[tuple[int, Mask]]:
    """Each bit that any row has, with the rows that have it."""
    for number in np.flatnonzero(np.unpackbits(np.bitwise_or.reduce(absent, axis=0), bitorder="little")).tolist():
        yield number, (absent[:, number // 8] >> (number % 8) & 1).astype(bool)


def filled(rows: pa.Table, fields: tuple[Field, ...], timeline: Timeline, wanted: Indices) -> pa.Table:
    """The row as it is after each of the `wanted` moments.

    What nothing has given since the run's start or a delete is the column's default, or null. A list or a map is one
    value. A struct that is given as null is null, whatever it held.
    """
    numbers, last_past = _members(fields), timeline.givers(~timeline.is_past)[wanted]
    sources: dict[int, Indices] = {}
    for number, lacking in gaps(timeline.absent):
        givers = timeline.givers(lacking)[wanted]
        is_new = ~timeline.is_past[givers] & ~lacking[givers]
        past = np.where(timeline.is_past[last_past], timeline.rows[last_past], -1)
        sources[number] = np.where(is_new, timeline.rows[givers], past)

    def fill(values: pa.Array, field: Field) -> pa.Array:
        taken = sources.get(numbers[field.id], timeline.rows[wanted])
        result = values.take(pa.array(taken, mask=taken < 0))
        if field.write_default is not None:
            result = with_default(result, field, taken < 0)
        if not isinstance(field.type, Struct) or not any(numbers[n] in sources for n in _members(field.type.fields)):
            return result
        members = [fill(member, f) for member, f in zip(values.flatten(), field.type.fields, strict=True)]
        return nested(field.type, members, None, result.is_null())

    return pa.Table.from_arrays([fill(single(rows.column(f.name)), f) for f in fields], schema=arrow_schema(fields))


def _members(fields: tuple[Field, ...]) -> dict[int, int]:
    """By id, a number for each column, and for each field of a struct outside lists and maps."""

    def below(members: tuple[Field, ...]) -> Iterator[int]:
        for f in members:
            yield f.id
            yield from below(f.type.fields) if isinstance(f.type, Struct) else ()

    return {field_id: number for number, field_id in enumerate(below(fields))}
