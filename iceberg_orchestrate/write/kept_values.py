"""Values that a row does not give: noting which they are, and filling them in from the row before."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ..kernels.arrays import Indices, nested, single, with_default
from ..spec.arrow_types import arrow_schema, plain_type
from ..spec.types import Field, Struct
from .patches import Patch

Path = tuple[str, ...]
Mask = npt.NDArray[np.bool_]
Bits = npt.NDArray[np.uint8]  # for each row, a bit for each of `_paths`, set if the row does not give that value


def loosened(fields: tuple[Field, ...]) -> tuple[Field, ...]:
    return tuple(
        replace(f, required=False, type=Struct(loosened(f.type.fields)) if isinstance(f.type, Struct) else f.type)
        for f in fields
    )


def absent_type(fields: tuple[Field, ...]) -> pa.DataType:
    return pa.binary((len(_paths(fields)) + 7) // 8)


def absent_column(patch: Patch, fields: tuple[Field, ...]) -> pa.Array:
    """What each row does not give, as a column that can be sorted and spilled with it."""
    kind, paths, count = absent_type(fields), _paths(fields), patch.rows.num_rows
    bits = np.zeros((count, kind.byte_width), np.uint8)
    for path, mask in _absent_in(patch, list(patch.rows.schema), fields, ()):
        byte, bit = divmod(paths[path], 8)
        bits[:, byte] |= np.asarray(mask, np.uint8) << np.uint8(bit)
    return pa.Array.from_buffers(kind, count, [None, pa.py_buffer(bits.reshape(-1))])


def absent_bits(column: pa.Array | pa.ChunkedArray, whole_rows_before: int = 0) -> Bits:
    """For the column's rows, after so many that give everything."""
    array, width = single(column), column.type.byte_width
    bits = np.frombuffer(array.buffers()[1] or b"", np.uint8, len(array) * width, array.offset * width)
    return np.concatenate([np.zeros((whole_rows_before, width), np.uint8), bits.reshape(-1, width)])


def given_columns(absent: Bits, fields: tuple[Field, ...]) -> list[str]:
    """Those that any row gives."""
    paths, always = _paths(fields), np.unpackbits(np.bitwise_and.reduce(absent, axis=0), bitorder="little")
    return [f.name for f in fields if not always[paths[f.name,]]]


def filled(
    rows: pa.Table, absent: Bits, fields: tuple[Field, ...], order: Indices, starts: Mask, wanted: Indices
) -> pa.Table:
    """The rows at the `wanted` places of `order`, each with what it does not give from the nearest place before it.

    Nothing is carried into a place that `starts` marks: there a column's default, or null, fills the gap. A list or a
    map is one value. A struct that is given as null is null, whatever it held.
    """
    paths, places = _paths(fields), np.arange(len(order))
    anywhere = np.bitwise_or.reduce(absent, axis=0)
    gappy = {path for path, number in paths.items() if anywhere[number // 8] >> (number % 8) & 1}
    holders = {path[:length] for path in gappy for length in range(1, len(path))}

    def fill(values: pa.Array, field: Field, path: Path, lacking: Mask | None, has_parent: Mask | None) -> pa.Array:
        if path in gappy:
            own = (absent[:, paths[path] // 8] >> (paths[path] % 8) & 1).astype(bool)[order]
            own = own if has_parent is None else own & has_parent
            lacking = own if lacking is None else lacking | own
        givers = wanted if lacking is None else np.maximum.accumulate(np.where(starts | ~lacking, places, 0))[wanted]
        result = values.take(order[givers])
        if lacking is not None and field.write_default is not None:
            result = with_default(result, field, lacking[givers])
        if path not in holders or not isinstance(field.type, Struct):
            return result
        is_there = values.is_valid().to_numpy(zero_copy_only=False)[order]
        members = [
            fill(member, f, (*path, f.name), lacking, is_there)
            for member, f in zip(values.flatten(), field.type.fields, strict=True)
        ]
        return nested(field.type, members, None, result.is_null())

    columns = [fill(single(rows.column(f.name)), f, (f.name,), None, None) for f in fields]
    return pa.Table.from_arrays(columns, schema=arrow_schema(fields))


def _paths(fields: tuple[Field, ...]) -> dict[Path, int]:
    def below(members: tuple[Field, ...], above: Path) -> Iterator[Path]:
        for f in members:
            yield (*above, f.name)
            yield from below(f.type.fields, (*above, f.name)) if isinstance(f.type, Struct) else ()

    return {path: number for number, path in enumerate(below(fields, ()))}


def _absent_in(
    patch: Patch, given: Sequence[pa.Field], fields: tuple[Field, ...], above: Path
) -> Iterator[tuple[Path, Mask | bool]]:
    types = {f.name: plain_type(f.type) for f in given}
    for f in fields:
        path = (*above, f.name)
        if f.name not in types:
            yield path, True
            continue
        if path in patch.absent:
            yield path, patch.absent[path]
        if isinstance(f.type, Struct) and pa.types.is_struct(types[f.name]):
            yield from _absent_in(patch, list(types[f.name]), f.type.fields, path)
