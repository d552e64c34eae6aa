"""Ray Datasets into tables, and scans as Ray Datasets."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from ray.data import Datasink, Datasource, ReadTask
from ray.data.block import BlockMetadata

from ..commit.scratch import Scratch
from ..scan.table_scan import Scan
from ..spec.expressions import Expression
from ..spec.manifests import DataFile
from ..storage.state import TableState
from ..write.new_rows import Conversion, write_new_rows
from ..write.patches import patches_of
from ..write.sources import RemoteRows
from ..write.workers import Workers
from .ray_workers import RayWorkers, our_errors

_ROWS_PER_TASK = 1_000_000  # each task writes its own files, so small blocks are bundled


def on_workers(dataset: Any) -> RemoteRows:
    """A Ray Dataset as the data of any write. Ray's workers write the files, and the driver commits them once.

    Args:
        dataset: A `ray.data.Dataset`. Its workers must reach the table's storage.

    Example:
        >>> import ray
        >>> from iceberg_orchestrate.ray import on_workers
        >>> result = orders.append(on_workers(ray.data.range(1000)))
    """
    return _DatasetRows(dataset)


def read_dataset(scan: Scan) -> Any:
    """A scan as a Ray Dataset. Each worker reads some of the files, and applies their deletes and the filter.

    Args:
        scan: The rows to read, from `Table.scan`.

    Example:
        >>> from iceberg_orchestrate.ray import read_dataset
        >>> dataset = read_dataset(orders.scan("amount > 20"))
    """
    if scan._after_limit is not None:  # only one reader can tell which rows the limit takes
        return ray.data.from_arrow(scan.to_arrow())
    dataset = ray.data.read_datasource(_ScanSource(scan))
    return dataset if scan._limit is None else dataset.limit(scan._limit)


@dataclass
class _DatasetRows(RemoteRows):
    dataset: Any

    @property
    def schema(self) -> pa.Schema:
        block = next(iter(self.dataset.limit(1).iter_batches(batch_format=None)), None)
        first = None if block is None else next(patches_of(block, with_absent=False)).rows
        known = self.dataset.schema() if first is None else None
        if known is not None and isinstance(known.base_schema, pa.Schema):
            return known.base_schema
        return pa.schema([]) if first is None else first.schema

    def __iter__(self) -> Iterator[Any]:
        yield from self.dataset.iter_batches(batch_format=None, batch_size=None)

    def on_workers(self, memory_bytes: int) -> tuple[Workers, Sequence[Any]]:
        return RayWorkers.for_dataset(self.dataset, memory_bytes)

    def write_files(
        self, state: TableState, scratch: Scratch, timezone: str | None, within: Expression
    ) -> list[DataFile]:
        sink = _FileSink(state, timezone, within)
        with our_errors():
            self.dataset.write_datasink(sink)
        for file in sink.files:
            scratch.add(file.path)
        return sink.files


@dataclass
class _FileSink(Datasink):  # type: ignore[misc]
    """Ray keeps one result for each task, however often it ran. A killed try's files are never heard of: orphans."""

    state: TableState
    timezone: str | None
    within: Expression
    files: list[DataFile] = field(default_factory=list)

    @property
    def min_rows_per_write(self) -> int:
        return _ROWS_PER_TASK

    def write(self, blocks: Iterable[Any], ctx: Any) -> tuple[DataFile, ...]:
        """A block is an Arrow table or a pandas frame, and is converted as any other is."""
        scratch, conversion = Scratch(), Conversion(timezone=self.timezone)
        try:
            return write_new_rows(self.state, 0, iter(blocks), scratch, conversion, self.within, warns=False).files
        except BaseException:
            scratch.discard(self.state.storage)
            raise

    def on_write_complete(self, write_result: Any) -> None:
        self.files = [file for files in write_result.write_returns for file in files]


class _ScanSource(Datasource):  # type: ignore[misc]
    def __init__(self, scan: Scan) -> None:
        super().__init__()
        self._scan, self._tasks = scan, scan.plan_files()

    def estimate_inmemory_data_size(self) -> int:
        return sum(task.size_bytes for task in self._tasks) * 4  # Parquet seldom compresses less than that

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        step = max(1, math.ceil(len(self._tasks) / parallelism))
        shares = [self._tasks[start : start + step] for start in range(0, len(self._tasks), step)] or [[]]
        return [
            ReadTask(
                partial(_read, self._scan.of_files(share)),
                BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=[t.path for t in share]),
                schema=self._scan.schema,
            )
            for share in shares
        ]


def _read(scan: Scan) -> Iterator[pa.Table]:
    empty = True
    for batch in scan.to_batches():
        empty = False
        yield pa.Table.from_batches([batch])
    if empty:
        yield scan.schema.empty_table()
