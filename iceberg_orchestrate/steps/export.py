"""A scan as one Parquet or CSV file, which gets its name only once it is whole."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import IO, Any

import fsspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..engines.cells import concatenated, csv_lines
from ..errors import (
    AlreadyExists,
    IcebergError,
    InvalidArgument,
    Remedy,
    Setting,
    StorageError,
    pass_on_if_interrupt,
    require_choice,
)
from ..scan.table_scan import Scan
from ..spec.arrow_types import is_text
from ..storage.redaction import raise_alone, redact

logger = logging.getLogger("iceberg_orchestrate")

_SUFFIXES = {".parquet": "parquet", ".pq": "parquet", ".csv": "csv"}
_ROW_GROUP_BYTES, _ROW_GROUP_ROWS = 32 << 20, 1 << 20
_CSV_ROWS = 16_384


@dataclass(frozen=True)
class Exported:
    """What a finished file holds. `snapshot_id` is None for a table that has never been written."""

    table: str
    snapshot_id: str | None
    path: str
    format: str
    rows: int
    size_bytes: int
    sha256: str


@dataclass(frozen=True)
class ExportFile:
    """A local path or an fsspec URL. It is never taken for a glob. Without `format`, its suffix decides."""

    url: str = field(repr=False)
    format: str | None = None
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.url.strip() in ("", "-") or self.url.endswith("/") or self.url.startswith(("http://", "https://")):
            raise InvalidArgument(f"{self.name!r} is not a file that can be written. Name one, such as orders.csv.")
        chosen = self.format or _SUFFIXES.get(os.path.splitext(self.url)[1].lower())
        if chosen is None:
            raise InvalidArgument(
                f"The name {self.name!r} does not say which format to write.",
                Remedy("End it in .parquet or .csv, or give {}.", Setting("format")),
            )
        require_choice("format for an export", chosen, ("parquet", "csv"))
        object.__setattr__(self, "format", chosen)

    @property
    def name(self) -> str:
        """Fit for a message."""
        return self._without_secrets(self.url)

    def exists(self) -> bool:
        """Refuses a folder or a device, which an export must never take the place of."""
        with self._failures():
            filesystem, path = self._place
            if (found := filesystem.exists(path)) and not filesystem.isfile(path):
                raise InvalidArgument(f"{self.name} is a folder or a device. Name a file.")
            return bool(found)

    def holds(self, exported: Exported) -> bool:
        """Whether the file is that very export."""
        with self._failures():
            filesystem, path = self._place
            if not self.exists() or filesystem.size(path) != exported.size_bytes:
                return False
            checksum = hashlib.sha256()
            with filesystem.open(path, "rb") as file:
                while block := file.read(1 << 20):
                    checksum.update(block)
            return checksum.hexdigest() == exported.sha256

    @cached_property
    def _place(self) -> tuple[Any, str]:
        scheme, is_url, rest = self.url.partition("://")
        if not is_url or scheme in ("file", "local"):  # through a link, as a shell's > writes
            return fsspec.filesystem("file"), os.path.realpath(os.path.expanduser(rest if is_url else self.url))
        try:
            fsspec.get_filesystem_class(scheme.partition("::")[0])
        except (ValueError, ImportError) as error:
            problem = f"No file system handles {self.name} here ({self._without_secrets(error)})."
            raise InvalidArgument(f"{problem} Check the URL, or install the fsspec package for it.") from None
        filesystem, path = fsspec.core.url_to_fs(self.url, **self.storage_options)
        filesystem.invalidate_cache()  # a long-lived worker must see a file that has landed since
        return filesystem, path

    @property
    def _is_local(self) -> bool:
        return "file" in self._place[0].protocol

    @contextlib.contextmanager
    def _draft(self) -> Iterator[str]:
        """Beside the file, so that a rename is atomic, and hidden, so that `load` of the folder passes over it."""
        filesystem, path = self._place
        folder, slash, _ = path.rpartition("/")
        if folder and not filesystem.async_impl:  # an object store has no folders, and would make a bucket
            filesystem.makedirs(folder, exist_ok=True)
        draft = f"{folder}{slash}.{os.urandom(8).hex()}.partial"
        try:
            yield draft
        finally:
            try:
                filesystem.rm_file(draft)
            except Exception as error:  # usually because it has been moved
                pass_on_if_interrupt(error)

    def _publish(self, draft: str, overwrite: bool) -> None:
        filesystem, path = self._place
        if self._is_local and not overwrite:
            with contextlib.suppress(OSError):  # the name is taken, or the file system has no links
                return os.link(draft, path)  # a rename would replace a racer's file
        filesystem.invalidate_cache()
        if (exists := self.exists()) and not overwrite:
            raise self._taken()
        if self._is_local:
            if exists:
                shutil.copymode(path, draft)
            os.replace(draft, path)
        elif filesystem.async_impl or type(filesystem).mv is fsspec.AbstractFileSystem.mv:
            filesystem.cp_file(draft, path)  # their mv is this copy, after expanding globs
        else:
            filesystem.mv(draft, path)
        return None

    def _taken(self) -> AlreadyExists:
        remedy = Remedy("Choose another name, or replace it with {}.", Setting("overwrite", True))
        return AlreadyExists(f"{self.name} exists.", remedy)

    def _without_secrets(self, text: object) -> str:
        options = {key: str(value) for key, value in self.storage_options.items()}
        return redact(text, options | {key.replace("_", "-"): value for key, value in options.items()})

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        """File systems share no base class for their errors."""
        try:
            yield
        except IcebergError:
            raise
        except Exception as error:
            cause = self._without_secrets(error).rstrip(".") or type(error).__name__
            advice = "Check the path, the permissions and the free space."
            raise_alone(StorageError(f"The export to {self.name} failed: {cause}. {advice}"))


def export(
    scan: Scan,
    file: ExportFile,
    *,
    overwrite: bool = False,
    accept_identical: bool = False,
    before_naming: Callable[[Exported], object] = lambda exported: None,
    progress: Callable[[int], object] = lambda rows: None,
) -> Exported:
    """Stream the rows to the file. With `accept_identical`, one that has these very bytes already is no obstacle.

    `before_naming` lets a host note the result first, so that after a crash it can tell the file for its own.
    """
    if file.exists() and not (overwrite or accept_identical):
        raise file._taken()
    rows = 0

    def batches() -> Iterator[pa.RecordBatch]:
        nonlocal rows
        for batch in scan.to_batches():
            yield batch
            progress(rows := rows + len(batch))

    with file._failures(), file._draft() as draft:
        with file._place[0].open(draft, "wb") as raw:
            sink = _Measured(raw)
            (_write_csv if file.format == "csv" else _write_parquet)(sink, scan.schema, batches())
            if file._is_local:  # or a power cut could leave an empty file in place of the old one
                raw.flush()
                os.fsync(raw.fileno())
        snapshot_id = None if scan.snapshot_id is None else str(scan.snapshot_id)
        checksum = sink.checksum.hexdigest()
        exported = Exported(scan.table_name, snapshot_id, file.name, str(file.format), rows, sink.size, checksum)
        before_naming(exported)
        if not (accept_identical and file.holds(exported)):
            file._publish(draft, overwrite)
    return exported


class _Measured:
    """As much of a file as Arrow writes to."""

    closed = False

    def __init__(self, raw: IO[bytes]) -> None:
        self._raw, self.checksum, self.size = raw, hashlib.sha256(), 0

    def write(self, data: bytes) -> None:
        self._raw.write(data)
        self.checksum.update(data)
        self.size += len(data)


def _write_parquet(sink: _Measured, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    """Batches are gathered, or a table of small files would give a row group for each."""
    held: list[pa.RecordBatch] = []
    rows = size = 0
    with pq.ParquetWriter(sink, schema, compression="zstd") as writer:
        for batch in batches:
            held.append(batch)
            rows, size = rows + len(batch), size + batch.nbytes
            if rows >= _ROW_GROUP_ROWS or size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(held, schema))
                held, rows, size = [], 0, 0
        if rows:
            writer.write_table(pa.Table.from_batches(held, schema))


def _write_csv(sink: _Measured, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    sink.write(concatenated(csv_lines([pa.array([name]) for name in schema.names], for_terminal=False)))
    blank = 0
    for batch in batches:
        for start in range(0, len(batch), _CSV_ROWS):
            columns = batch.slice(start, _CSV_ROWS).columns
            sink.write(concatenated(csv_lines(columns, for_terminal=False)))
            blank += reduce(pc.and_, map(_is_blank, columns)).true_count
    if blank:
        logger.warning(
            "%s row(s) hold only nulls or spaces. A load of the CSV takes those for blank rows. Parquet keeps them.",
            f"{blank:,}",
        )


def _is_blank(column: pa.Array) -> pa.Array:
    return pc.utf8_is_space(column).fill_null(True) if is_text(column.type) else column.is_null()
