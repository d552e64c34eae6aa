"""Reading ORC data files a stripe at a time, or in batches of a bounded size once decoded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from ..errors import Remedy, Setting, UnsupportedFeature
from ..kernels.arrays import table_of
from ..spec.arrow_types import FIELD_ID, arrow_children
from ..spec.manifests import DataFile
from .orc_batches import orc_tables

_GREATEST_MICROS = (2**63 - 1) // 1000  # that Arrow, which reads every ORC timestamp as nanoseconds, can hold


class OrcRows:
    def __init__(self, source: Any, file: DataFile) -> None:
        from pyarrow import orc  # not every build of pyarrow has it

        self._orc, self._file = orc.ORCFile(source), file
        self.schema = pa.schema(map(_with_ids, self._orc.schema))
        self.row_count = int(self._orc.nrows)

    def read(self, names: Sequence[str], wanted: object, batch_bytes: int | None) -> Iterator[tuple[int, pa.Table]]:
        if not names:
            yield 0, table_of([], pa.schema([]), self.row_count)
            return
        # Older versions of Arrow wrap such a timestamp around without a word, so the manifest's bounds are asked first.
        if any(self._overflows(self._orc.schema.field(name)) for name in names):
            raise self._out_of_range()
        start = 0
        try:
            for rows in orc_tables(self._orc, list(names), batch_bytes):
                yield start, rows
                start += rows.num_rows
        except pa.ArrowInvalid as error:
            if "out of range for nanosecond" in str(error):
                raise self._out_of_range() from None
            raise

    def _overflows(self, field: pa.Field) -> bool:
        attributes = field.metadata or {}
        if not pa.types.is_timestamp(field.type) or attributes.get(b"iceberg.timestamp-unit") == b"NANOS":
            return any(map(self._overflows, arrow_children(field.type)))
        number = int(attributes.get(b"iceberg.id", -1))
        bounds = (
            side.get(number, b"") for side in (self._file.statistics.lower_bounds, self._file.statistics.upper_bounds)
        )
        return any(abs(int.from_bytes(bound, "little", signed=True)) > _GREATEST_MICROS for bound in bounds)

    def _out_of_range(self) -> UnsupportedFeature:
        return UnsupportedFeature(
            f"{self._file.path} is an ORC file with a timestamp outside the years 1677 to 2262, which Arrow cannot "
            "read.",
            Remedy("Leave that column out of {}, or have Spark rewrite the file as Parquet.", Setting("columns")),
        )


def _with_ids(field: pa.Field) -> pa.Field:
    """Ids under the key that Parquet's have."""
    kind, inner = field.type, [_with_ids(child) for child in arrow_children(field.type)]
    if inner:
        kind = pa.struct(inner) if pa.types.is_struct(kind) else pa.map_(*inner) if len(inner) > 1 else pa.list_(*inner)
    number = (field.metadata or {}).get(b"iceberg.id")
    return pa.field(field.name, kind, field.nullable, None if number is None else {FIELD_ID: number})
