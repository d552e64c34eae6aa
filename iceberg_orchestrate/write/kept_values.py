"""An upsert's rows in the table's types, and filling in the values that they do not give."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ..kernels.arrays import Indices, nested, single, with_default
from ..spec.arrow_types import arrow_schema, plain_type
from ..spec.types import Field, Struct
from .conform import conform
from .patches import Patch

Path = tuple[str, ...]
Mask = npt.NDArray[np.bool_]


@dataclass(frozen=True)
class GivenRows:
    fields: tuple[Field, ...]  # the table's
    loose_fields: tuple[Field, ...]  # the same, but optional where a value is absent, since an update may omit it
    rows: pa.Table
    absent: Mapping[Path, Mask]

    @staticmethod
    def of(patches: Sequence[Patch], fields: tuple[Field, ...], timezone: str | None) -> GivenRows:
        absent: dict[Path, Mask] = {}
        total, start = sum(patch.rows.num_rows for patch in patches), 0
        for patch in patches:
            end = start + patch.rows.num_rows
            for path, mask in _absent_in(patch, list(patch.rows.schema), fields, ()) if end > start else ():
                absent.setdefault(path, np.zeros(total, bool))[start:end] = mask
            start = end
        loose = _loosened(fields, absent, ())
        parts = [conform(patch.rows, loose, timezone) for patch in patches]
        return GivenRows(fields, loose, pa.concat_tables(parts or [arrow_schema(loose).empty_table()]), absent)

    @property
    def names(self) -> list[str]:
        """The columns that any row gives."""
        return [f.name for f in self.fields if (f.name,) not in self.absent or not self.absent[f.name,].all()]

    def over(self, old: pa.Table, indices: Indices) -> pa.Table:
        """These rows, each with the absent values of the row of `old` at its place."""
        return self._filled(self.rows.take(indices), indices, conform(old, self.loose_fields) if self.absent else old)

    def inserted(self, chosen: Mask) -> pa.Table:
        """These rows, with the table's defaults or nulls for what is absent."""
        return self._filled(self.rows.filter(chosen), np.flatnonzero(chosen), None)

    def _filled(self, new: pa.Table, indices: Indices, old: pa.Table | None) -> pa.Table:
        if not self.absent:
            return new
        absent = {path: mask[indices] for path, mask in self.absent.items()}
        columns = [
            _overlaid(new.column(f.name), None if old is None else old.column(f.name), f, (f.name,), absent)
            for f in self.loose_fields
        ]
        return conform(pa.table(columns, schema=new.schema), self.fields)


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


def _loosened(fields: tuple[Field, ...], absent: Mapping[Path, Mask], above: Path) -> tuple[Field, ...]:
    def loosen(f: Field) -> Field:
        path = (*above, f.name)
        kind = Struct(_loosened(f.type.fields, absent, path)) if isinstance(f.type, Struct) else f.type
        return replace(f, type=kind, required=f.required and path not in absent)

    return tuple(map(loosen, fields))


def _overlaid(
    new: pa.Array | pa.ChunkedArray,
    old: pa.Array | pa.ChunkedArray | None,
    field: Field,
    path: Path,
    absent: Mapping[Path, Mask],
) -> pa.Array | pa.ChunkedArray:
    """A list or a map is one value. A struct that is given as null is null, whatever it held."""
    mask = absent.get(path)
    if old is not None and mask is not None and mask.all():
        return old
    if isinstance(field.type, Struct) and any(
        len(inner) > len(path) and inner[: len(path)] == path for inner in absent
    ):
        new, fields = single(new), field.type.fields
        olds = [None] * len(fields) if old is None else single(old).flatten()
        members = [
            _overlaid(member, before, f, (*path, f.name), absent)
            for member, before, f in zip(new.flatten(), olds, fields, strict=True)
        ]
        new = nested(field.type, members, None, new.is_null())
    if mask is None or not mask.any() or (old is None and field.write_default is None):
        return new
    if old is None:
        return with_default(single(new), field, mask)
    return pa.concat_arrays([single(new), single(old)]).take(np.arange(len(new)) + mask * len(new))
