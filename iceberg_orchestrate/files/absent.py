"""Which values a file does not give, though the batches that are read from it have a null for them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ..kernels.arrays import Absent
from ..spec.arrow_types import member_names
from .chunks import Chunk
from .json_records import decode
from .layout import match_names


def absent_from_text(chunk: Chunk, own: Mapping[str, str], batch: pa.RecordBatch) -> Absent:
    """`own` has the file's name for each column that it has. An empty cell is given, and so is JSON's null."""
    absent: Absent = {(name,): np.ones(len(batch), bool) for name in batch.column_names if name not in own}
    columns = {name: batch[name] for name in own if _may_lack(batch[name])}
    records = chunk.records() if chunk.records and columns else None
    for name, column in columns.items():
        if records is not None:
            _note(absent, (name,), [own[name] not in record for record in records])
        if pa.types.is_struct(column.type):
            cells = chunk.columns[own[name]] if records is None else [record.get(own[name]) for record in records]
            _within(absent, (name,), column, cells if isinstance(cells, list) else cells.to_pylist())
    return absent


def absent_from_typed(given: Iterable[pa.Field], batch: pa.RecordBatch) -> Absent:
    """`given` is the file's columns, under the batch's names."""
    absent: Absent = {}

    def compare(fields: Iterable[pa.Field], values: pa.StructArray, above: tuple[str, ...]) -> None:
        types = {f.name: f.type for f in fields}
        for member, column in zip(values.type, values.flatten(), strict=True):
            if member.name not in types:
                _note(absent, (*above, member.name), values.is_valid().to_numpy(zero_copy_only=False))
            elif pa.types.is_struct(member.type) and pa.types.is_struct(types[member.name]):
                compare(types[member.name], column, (*above, member.name))

    compare(given, batch.to_struct_array(), ())
    return absent


def _may_lack(column: pa.Array) -> bool:
    return bool(column.null_count) or (pa.types.is_struct(column.type) and any(map(_may_lack, column.flatten())))


def _within(absent: Absent, path: tuple[str, ...], column: pa.StructArray, cells: list[Any]) -> None:
    objects = [
        None if not is_valid else decode(cell.strip())[0] if isinstance(cell, str) else cell
        for cell, is_valid in zip(cells, column.is_valid().to_pylist(), strict=True)
    ]
    written = dict.fromkeys(key for found in objects for key in found or ())
    keys = {name: key for key, name in match_names(written, member_names(column.type)).items()}
    for name, member in zip(member_names(column.type), column.flatten(), strict=True):
        key = keys.get(name)
        _note(absent, (*path, name), [found is not None and key not in found for found in objects])
        if pa.types.is_struct(member.type):
            _within(absent, (*path, name), member, [found and found.get(key) for found in objects])


def _note(absent: Absent, path: tuple[str, ...], lacking: Any) -> None:
    if (mask := np.asarray(lacking, bool)).any():
        absent[path] = mask
