"""Where the heavy parts of a merge run: in this process, or on a cluster. Jobs must be able to be pickled."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from ..commit.scratch import Scratch
from ..storage.parallel import in_parallel
from ..storage.spill import Buckets, Hasher

T = TypeVar("T")
R = TypeVar("R")


class Workers(Protocol):
    """An exchange holds rows, spread by their hashes. Those with one hash keep the order in which they were put in."""

    @property
    def are_here(self) -> bool:
        """Whether jobs share this process's memory."""

    def exchange(self, schema: pa.Schema, hasher: Hasher) -> Any: ...

    def scatter(
        self, job: Callable[[T], Iterable[pa.Table]], items: Iterable[T], into: Any, in_order: bool
    ) -> list[int]:
        """Put each item's rows into an exchange, and return their numbers."""

    def gather(self, job: Callable[[Sequence[Buckets], Scratch], R], sides: Sequence[Any], scratch: Scratch) -> list[R]:
        """Run the job for each share of the hashes, with that share of each exchange."""

    def each(self, job: Callable[[T, Scratch], R], items: Iterable[T], scratch: Scratch) -> list[R]: ...


@dataclass(frozen=True)
class Here:
    memory_bytes: int
    threads: int
    are_here: bool = True

    def exchange(self, schema: pa.Schema, hasher: Hasher) -> Buckets:
        return Buckets(schema, hasher, self.memory_bytes // 4)

    def scatter(
        self, job: Callable[[T], Iterable[pa.Table]], items: Iterable[T], into: Buckets, in_order: bool
    ) -> list[int]:
        def run(item: T) -> int:
            count = 0
            for rows in job(item):
                into.add(rows)
                count += rows.num_rows
            return count

        return list(in_parallel(run, items, 1 if in_order else self.threads))

    def gather(
        self, job: Callable[[Sequence[Buckets], Scratch], R], sides: Sequence[Buckets], scratch: Scratch
    ) -> list[R]:
        return [job(sides, scratch)]

    def each(self, job: Callable[[T, Scratch], R], items: Iterable[T], scratch: Scratch) -> list[R]:
        return [job(item, scratch) for item in items]
