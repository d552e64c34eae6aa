"""What delete files say: which positions of a data file are gone, and which keys."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..errors import CorruptFile
from ..kernels.arrays import Indices, single, values_of
from ..kernels.row_keys import KeyIndex
from ..spec.arrow_types import arrow_schema
from ..spec.manifests import EQUALITY_DELETES, POSITION_DELETES, Entry
from ..spec.types import DELETED_PATH, DELETED_POSITION, Column, Field, Struct
from ..storage.cache import Cache
from ..storage.locations import is_written_once
from ..storage.puffin import read_deletion_vector
from ..storage.state import TableState
from .file_reader import read_file
from .planning import FileTask

# One delete file often applies to many data files.
_POSITIONS: Cache[Mapping[str, Indices]] = Cache(96 << 20)
_KEYS: Cache[KeyIndex] = Cache(96 << 20)


class DeletedKeys(NamedTuple):
    columns: tuple[Column, ...]  # as they are to be read from the data file, under names of their own
    keys: KeyIndex


def deleted_positions(state: TableState, task: FileTask) -> Indices:
    """Sorted, and each once."""
    parts = [
        read_deletion_vector(state.storage, delete.file)
        if delete.file.is_deletion_vector
        else _positions_by_path(state, delete).get(task.path, np.empty(0, np.int64))
        for delete in task.deletes
        if delete.file.content == POSITION_DELETES
    ]
    return np.unique(np.concatenate(parts)) if parts else np.empty(0, np.int64)


def deleted_keys(state: TableState, task: FileTask) -> list[DeletedKeys]:
    return [_keys(state, delete) for delete in task.deletes if delete.file.content == EQUALITY_DELETES]


def key_fields(columns: Iterable[Column]) -> tuple[Field, ...]:
    return tuple(dict.fromkeys(column.trail[0] for column in columns))


def _positions_by_path(state: TableState, delete: Entry) -> Mapping[str, Indices]:
    positions = _POSITIONS.get(delete.file.path)
    if positions is None:
        rows = _read_whole(state, delete, (DELETED_PATH, DELETED_POSITION))
        if any(column.null_count for column in rows.columns):
            raise CorruptFile(f"{delete.file.path} is not a valid position delete file. Restore it, or roll back.")
        paths = single(rows.column(0)).dictionary_encode()
        codes = paths.indices.to_numpy()
        grouped = rows.column(1).to_numpy()[np.argsort(codes, kind="stable")]
        positions = dict(
            zip(paths.dictionary.to_pylist(), np.split(grouped, np.cumsum(np.bincount(codes))), strict=False)
        )
        if is_written_once(delete.file.path):
            _POSITIONS.put(delete.file.path, positions, grouped.nbytes + 400 * len(positions))
    return positions


def _keys(state: TableState, delete: Entry) -> DeletedKeys:
    columns = tuple(_key_column(state, delete, number) for number in delete.file.equality_ids or [-1])
    cache_key = delete.file.path, columns
    index = _KEYS.get(cache_key)
    if index is None:
        rows = _read_whole(state, delete, key_fields(columns))
        index = KeyIndex([values_of(rows, column) for column in columns])
        if is_written_once(delete.file.path):
            _KEYS.put(cache_key, index, index.nbytes)
    return DeletedKeys(columns, index)


def _key_column(state: TableState, delete: Entry, field_id: int) -> Column:
    """An equality delete applies even after its column is dropped, and its name given to another."""
    column = state.metadata.column_ever(field_id)
    if column is None:
        raise CorruptFile(f"{delete.file.path} deletes by field {field_id}, which no schema has. Restore the metadata.")
    trail: Sequence[Field] = [column.field]
    for parent in reversed(column.trail[:-1]):
        trail = [replace(parent, type=Struct((trail[0],))), *trail]
    return Column((replace(trail[0], name=f"\0key {field_id}"), *trail[1:]))


def _read_whole(state: TableState, delete: Entry, fields: tuple[Field, ...]) -> pa.Table:
    parts = [rows for _, rows in read_file(state, delete, fields, None, None)]
    return pa.concat_tables(parts) if parts else arrow_schema(fields).empty_table()
