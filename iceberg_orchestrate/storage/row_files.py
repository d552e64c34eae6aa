"""Opening a data or delete file, whatever its format."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias

import pyarrow as pa

from ..errors import CorruptFile, UnsupportedFeature, pass_on_if_interrupt
from ..spec.arrow_versions import newer_arrow_needed
from ..spec.manifests import DataFile
from ..spec.pruning import Bounds
from ..spec.types import Column
from .avro_reader import AvroRows
from .files import Storage
from .orc_reader import OrcRows
from .parquet_reader import ParquetRows

# Whether to read a stretch of rows, given its first position, its length and the bounds of any column in it.
Wanted: TypeAlias = Callable[[int, int, Callable[[Column], Bounds]], bool]


class RowFile(Protocol):
    schema: pa.Schema  # with each field's id, if the file has one, as PARQUET:field_id
    row_count: int

    def read(
        self, names: Sequence[str], wanted: Wanted | None, batch_bytes: int | None
    ) -> Iterator[tuple[int, pa.Table]]:
        """Stretches of rows in order, each with its first position. `wanted` is a hint.

        They are about `batch_bytes` at most once decoded. Without it they are large, but each can be made one array.
        """


_READERS: dict[str, Callable[[Any, DataFile], RowFile]] = {
    "PARQUET": lambda source, _: ParquetRows(source, prefetch=not isinstance(source, pa.NativeFile)),
    "ORC": OrcRows,
    "AVRO": lambda source, file: AvroRows(source, file.path),
}


@contextmanager
def open_rows(storage: Storage, file: DataFile) -> Iterator[RowFile]:
    if file.key_metadata:
        raise UnsupportedFeature(f"{file.path} is encrypted, which this library does not support. Use Spark for it.")
    if file.format not in _READERS:
        raise UnsupportedFeature(f"{file.path} has the format {file.format}, which this library does not read.")
    with storage.open_input(file.path, file.size_bytes) as source:
        try:
            rows = _READERS[file.format](source, file)
            if rows.row_count != file.record_count:
                raise pa.ArrowInvalid(f"it holds {rows.row_count} rows, and its manifest says {file.record_count}")
            yield rows
        except (pa.ArrowException, OSError) as error:
            pass_on_if_interrupt(error)
            if isinstance(error, MemoryError):
                raise
            if getattr(error, "errno", None) or isinstance(error, FileNotFoundError):  # storage, not content
                with storage.failures("read", file.path):
                    raise
            if "LogicalType that is not recognized" in str(error):
                raise newer_arrow_needed(f"{file.path} has a variant, geometry or geography column", 21) from None
            raise CorruptFile(f"{file.path} cannot be decoded: {error}. Restore the file, or roll back.") from None
