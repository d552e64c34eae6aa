"""A merge's jobs as Ray tasks. Rows pass between them through the object store, and never reach the driver.

Ray runs a killed task again. Each try writes under new names, and only the files of the try that answered count.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import ray

from ..commit.scratch import Scratch
from ..errors import IcebergError
from ..storage.spill import Buckets, Hasher

T = TypeVar("T")
R = TypeVar("R")

_SHARE_BYTES = 128 << 20  # of the data. Each share writes its own files, so small data is not spread thin
_MAX_SHARES = 256


@contextlib.contextmanager
def our_errors() -> Iterator[None]:
    """Raise a worker's typed error as itself, not wrapped in Ray's."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, IcebergError):
            raise error.cause from None
        raise


@dataclass
class _Exchange:
    schema: pa.Schema
    hasher: Hasher
    parts: list[list[Any]] = field(default_factory=list)  # for each item with rows, a reference to each share's


@dataclass(frozen=True)
class RayWorkers:
    shares: int
    memory_bytes: int
    are_here: bool = False

    @staticmethod
    def for_dataset(dataset: Any, memory_bytes: int) -> tuple[RayWorkers, list[Any]]:
        """With references to its blocks, in the dataset's order, which settles ties."""
        ordered = dataset.map_batches(_as_it_is, batch_format=None, batch_size=None, zero_copy_batch=True)
        ordered.context.execution_options.preserve_order = True
        bundles = list(ordered.materialize().iter_internal_ref_bundles())
        shares = math.ceil(sum(bundle.size_bytes() for bundle in bundles) / min(_SHARE_BYTES, memory_bytes // 2 + 1))
        workers = RayWorkers(min(max(shares, 1), _MAX_SHARES), memory_bytes)
        return workers, [block for bundle in bundles for block in bundle.block_refs]

    def exchange(self, schema: pa.Schema, hasher: Hasher) -> _Exchange:
        return _Exchange(schema, hasher)

    def scatter(
        self, job: Callable[[T], Iterable[pa.Table]], items: Iterable[T], into: _Exchange, in_order: bool
    ) -> list[int]:
        task, shared = ray.remote(num_returns=self.shares + 1)(_scatter), ray.put((job, into.hasher, self.shares))
        results = [task.remote(shared, item) for item in items]
        with our_errors():
            counts: list[int] = ray.get([count for count, *_ in results])
        into.parts += [shares for (_, *shares), count in zip(results, counts, strict=True) if count]
        return counts

    def gather(
        self, job: Callable[[Sequence[Buckets], Scratch], R], sides: Sequence[_Exchange], scratch: Scratch
    ) -> list[R]:
        shares = [
            [(side.schema, side.hasher, [part[number] for part in side.parts]) for side in sides]
            for number in range(self.shares)
        ]
        return self.each(_WithShare(job, self.memory_bytes), shares, scratch)

    def each(self, job: Callable[[T, Scratch], R], items: Iterable[T], scratch: Scratch) -> list[R]:
        """All tasks are awaited even if one fails, so that the files of the others are known, and deleted."""
        task, shared = ray.remote(_run), ray.put(job)
        results, errors = [], []
        for reference in [task.remote(shared, item) for item in items]:
            result, error, files = ray.get(reference)
            scratch.files |= files
            results.append(result)
            errors += [error] if error else []
        if errors:
            raise errors[0]
        return results


@dataclass(frozen=True)
class _WithShare:
    job: Callable[[Sequence[Buckets], Scratch], Any]
    memory_bytes: int

    def __call__(self, share: list[tuple[pa.Schema, Hasher, list[Any]]], scratch: Scratch) -> Any:
        sides = [Buckets(schema, hasher, self.memory_bytes // 4) for schema, hasher, _ in share]
        for side, (_, _, references) in zip(sides, share, strict=True):
            for rows in (rows for reference in references for rows in ray.get(reference)):
                side.add(rows)
        return self.job(sides, scratch)


def _scatter(shared: tuple[Callable[[Any], Iterable[pa.Table]], Hasher, int], item: Any) -> tuple[Any, ...]:
    (job, hasher, shares), count = shared, 0
    parts: list[list[pa.Table]] = [[] for _ in range(shares)]
    for rows in job(item):
        # Not by the hash's top bits, which spread a share over its buckets.
        numbers = (hasher(rows) & np.uint64(0xFFFFFFFF)) % np.uint64(shares)
        order, sizes = np.argsort(numbers, kind="stable"), np.bincount(numbers.astype(np.int64), minlength=shares)
        for part, own in zip(parts, np.split(order, np.cumsum(sizes)[:-1]), strict=True):
            part += [rows.take(own)] if len(own) else []
        count += rows.num_rows
    return count, *parts


def _run(job: Callable[[Any, Scratch], Any], item: Any) -> tuple[Any, IcebergError | None, set[str]]:
    scratch = Scratch()
    try:
        return job(item, scratch), None, scratch.files
    except IcebergError as error:
        return None, error, scratch.files


def _as_it_is(block: Any) -> Any:
    return block
